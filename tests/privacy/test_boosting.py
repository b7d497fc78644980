"""Private boosting, as its users see it."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer

import hedgerow as hr
from benchmarks.accuracy import datasets
from benchmarks.privacy import schema_of, three_sites
from hedgerow.models.dp.gradients import bounded_derivatives
from hedgerow.models.losses import Gamma
from hedgerow.models.model import Model
from hedgerow.privacy.accountant import get_epsilon
from tests.helpers import REAL_DATA, needs_real_data, outputs, patients, scatter
from tests.privacy.common import FEATURES, LABELS, booster, schema, seeded_noise

STORED = Path(__file__).parent / "stored"


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    seeded_noise(monkeypatch)


@pytest.mark.parametrize("depth", [{}, {"max_depth": 3}])
@pytest.mark.parametrize("loss", LABELS)
@pytest.mark.slow
def test_it_learns_and_is_an_ordinary_model(loss, depth, tmp_path):
    train, test = patients(loss, 6000), patients(loss, 2000, seed=1)
    model = booster(loss, 2, **depth).fit(scatter(train), "y")
    floor = {"logistic": 0.8, "softmax": 0.68, "squared_error": 0.7, "poisson": 0.15}[loss]
    assert model.score(test.drop(columns="y"), test.y) > floor
    assert model.n_rows_ == pytest.approx(6000, abs=150)
    importances = dict(zip(model.feature_names_in_, model.feature_importances_, strict=True))
    assert importances["age"] > 3 * importances["admitted"]
    assert model.rules().startswith("if ")

    model.save(tmp_path / "model.json")
    loaded = hr.load(tmp_path / "model.json")
    assert (loaded.privacy_.epsilon, loaded.privacy_.delta, loaded.epsilon) == (2, 1e-5, 2)
    model.export(tmp_path / "exported.json")
    exported = xgboost.Booster(model_file=tmp_path / "exported.json")
    ours = outputs(loaded, test)
    ours = ours[:, 1] if loss == "logistic" else ours
    assert_allclose(exported.inplace_predict(model.encode(test)), ours, rtol=1e-5, atol=1e-5)


def test_probabilities_of_a_rare_class_are_not_biased():
    table = patients(n=20_000)
    table["y"] = np.where((table.y == "yes") & (table.index % 8 == 0), "yes", "no")
    chances = booster().fit(table, "y").predict_proba(table)[:, 1]
    assert chances.mean() == pytest.approx((table.y == "yes").mean(), rel=0.08)


def test_a_pair_of_columns_is_found_unless_the_depth_is_one():
    table = patients("squared_error", 10_000)
    table["y"] = table.age / 20 * np.where(table.ward == "east", -1, 1) + 2.0 * table.smoker
    errors = [
        booster("squared_error", **depth).fit(table, "y").evaluate(table)["rmse"]
        for depth in ({}, {"max_depth": 1})
    ]
    assert errors[0] < errors[1] / 2


def test_a_range_stretched_by_an_outlier_loses_little():
    table = patients(n=8000)
    stretched = {"columns": schema()["columns"] | {"dose": {"range": [-5, 50_000]}}}
    usual, wide = (booster(schema=s).fit(table, "y").evaluate(table) for s in (schema(), stretched))
    assert wide["auc"] > usual["auc"] - 0.02


def test_labels_far_from_zero_keep_their_precision():
    table = patients("squared_error", 5000)
    table["y"] += 1e6
    columns = FEATURES | {"y": {"range": [1e6 - 20, 1e6 + 20]}}
    model = booster("squared_error", 3, schema={"columns": columns}).fit(table, "y")
    assert model.model_.offset and model.evaluate(table)["r2"] > 0.7


@pytest.mark.parametrize("epsilon", [0.001, 1000])
@pytest.mark.parametrize("loss", LABELS)
def test_a_tiny_table_gives_a_model_at_any_epsilon(loss, epsilon):
    table = patients(loss, 3)
    model = booster(loss, epsilon, validation_fraction=0.3).fit(hr.simulate([table]), "y")
    assert np.isfinite(outputs(model, table)).all()


@pytest.mark.parametrize(("loss", "metric"), [("logistic", "auc"), ("squared_error", "rmse")])
def test_validation_metrics_are_near_the_true_ones(loss, metric):
    table = patients(loss, 10_000).assign(test=lambda frame: frame.index % 2 == 0)
    model = booster(loss, 4).fit(scatter(table), "y", validation="test")
    true = model.evaluate(table[table.test])
    assert metric in model.validation_metrics_
    for name, value in model.validation_metrics_.items():
        assert value == pytest.approx(true[name], rel=0.1)


def test_a_large_table_gets_a_smaller_delta():
    table = pd.DataFrame({"age": np.arange(120_000) % 70 + 20, "y": "no"})
    sites = hr.simulate([table])
    assert booster().fit(sites, "y").privacy_.delta == 1e-6
    assert sites.vaults["site1"].ledger.spent() < 0.9  # at 1e-5
    assert booster(delta=1e-4).fit(sites, "y").privacy_.delta == 1e-4


@pytest.mark.parametrize(
    ("parameters", "roles", "complaint"),
    [
        ({"schema": None}, {}, "epsilon needs schema"),
        ({"epsilon": None}, {}, "schema applies only with epsilon"),
        ({"epsilon": 0}, {}, "Bad value for epsilon"),
        ({"epsilon": float("nan")}, {}, "Bad value for epsilon"),
        ({"delta": 0.5}, {}, "Bad value for delta"),
        ({"n_iter_no_change": 5}, {}, "Early stopping does not apply"),
        ({"subsample": 0.5}, {}, "subsample does not apply"),
        ({"class_weight": "balanced"}, {}, "class_weight does not apply"),
        ({"strategy": "bagging"}, {}, "joint"),
        ({"site_epsilons": {"paris": 0.5}}, {}, "no such site"),
        ({"site_epsilons": {"local": 2}}, {}, "cannot be more"),
        ({"max_rows_per_person": 2}, {}, "applies only with person"),
        ({"categorical_features": ["age"]}, {}, "list its values"),
        ({"schema": {"columns": FEATURES}}, {}, "'y' is not in the schema"),
        ({"schema": {"columns": {"y": LABELS["logistic"]}}}, {}, "'age' is not in the schema"),
        ({"schema": schema("poisson")}, {}, "list the categories"),
        ({}, {"sample_weight": "age"}, "weight does not apply"),
    ],
)
def test_what_cannot_be_private_is_refused(parameters, roles, complaint):
    with pytest.raises(hr.SettingError, match=complaint):
        booster(**parameters).fit(patients(), "y", **roles)


@pytest.mark.parametrize("loss", ["gamma", "tweedie", "huber"])
def test_a_loss_with_no_bounded_gradient_is_refused_by_name_before_anything_is_spent(loss):
    sites = hr.simulate([patients("poisson").assign(y=lambda table: table.y + 1)])
    with pytest.raises(hr.SettingError, match=f"the loss '{loss}'"):
        hr.BoostingRegressor(loss=loss, epsilon=1, schema=schema("poisson")).fit(sites, "y")
    assert not sites.vaults["site1"].ledger.entries()


def test_a_subclass_of_a_supported_loss_does_not_inherit_its_bound():
    with pytest.raises(hr.SettingError, match="the loss 'gamma'"):
        bounded_derivatives(Gamma(), np.ones(1), np.zeros((1, 1)), clip=1, mean_count=1)


def test_a_stricter_site_s_epsilon_holds_at_the_smaller_delta():
    table = pd.DataFrame({"age": np.arange(110_000) % 70 + 20, "y": "no"})
    sites = hr.simulate({"large": table, "strict": table[:10]})
    guarantee = booster(site_epsilons={"strict": 0.3}).fit(sites, "y").privacy_
    (entry,) = sites.vaults["strict"].ledger.entries()
    assert (guarantee.delta, guarantee.site_epsilons) == (1e-6, {"strict": 0.3})
    assert 0.29 < get_epsilon(entry.cost, 1e-6) <= 0.3 + 1e-8


def test_a_small_wide_table_is_learnt_though_its_counts_are_swamped():
    table = load_breast_cancer(as_frame=True).frame
    columns = {name: {"range": [0, 2 * values.max()]} for name, values in table.items()}
    model = booster(epsilon=0.5, schema={"columns": columns | {"target": {"categories": [0, 1]}}})
    assert model.fit(scatter(table), "target").evaluate(table)["auc"] > 0.85


def test_cross_validation_is_refused():
    with pytest.raises(hr.SettingError, match="validation rows"):
        hr.cross_validate(booster(), scatter(patients()), "y")


def test_a_stored_private_model_opens():
    model = Model.load(STORED / "private_model_v1.json")
    assert str(model.record.privacy) == "epsilon 2 and delta 1e-05 for each row; 1 at 'site1'"
    assert hr.load(STORED / "private_model_v1.json").evaluate(patients())["auc"] > 0.85


@needs_real_data
def test_adult_meets_its_targets():
    _, spec, _, train, test = next(datasets(SimpleNamespace(shared=REAL_DATA.parent)))
    sites, public = three_sites(train), schema_of(pd.concat([train, test]), spec)
    for epsilon, target in [(0.1, 0.885), (0.5, 0.908), (1, 0.915)]:
        model = booster(epsilon=epsilon, schema=public).fit(sites, spec["label"])
        assert model.evaluate(test)["auc"] >= target
