"""Regression with no third party, against pooled fits. It must pass the dealer's tests too."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import hedgerow as hr
from hedgerow.protocols.vertical.linear import two_party, two_party_circuits
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.storage import FolderStorage
from tests.deployment.consortium import Consortium
from tests.helpers import needs_real_data, outputs
from tests.vertical.linear import cases, test_fits, test_guards
from tests.vertical.linear.cases import KINDS, assert_agrees, customers, pooled, sites_of
from tests.vertical.linear.test_linear_commands import TRAINING, estimates
from tests.vertical.parties import tables
from tests.vertical.test_commands import run

every_task = pytest.mark.parametrize("task", KINDS)
ROWS = np.arange(800)


@pytest.fixture(autouse=True)
def with_no_third_party(monkeypatch):
    always = property(lambda _: "two-party", lambda *_: None)
    monkeypatch.setattr(Federation, "default_protocol", always, raising=False)
    monkeypatch.setattr(cases, "PRECISION", (2e-3, 5))


@every_task
@pytest.mark.slow
def test_coefficients_errors_and_scores(task):
    frame = customers(task)
    sites = sites_of(frame)
    model = KINDS[task]().fit(sites, "y")
    assert model.model_.overview.details["protocol"] == "two-party"
    assert_agrees(model.summary(), pooled(frame, task))
    assert outputs(model, sites) == pytest.approx(outputs(model.open(), frame), rel=3e-3)


@pytest.mark.slow
@every_task
def test_weights_offsets_and_validation_in_many_batches(task, monkeypatch):
    monkeypatch.setattr(two_party_circuits, "_LINK_ROWS", 3000)
    monkeypatch.setattr(two_party_circuits, "_CELLS", 5000)
    rng, n = np.random.default_rng(1), 5000
    frame = customers(task, n).assign(
        weight=rng.uniform(0.2, 3, n), exposure=rng.normal(1, 0.3, n), held=np.arange(n) < 999
    )
    sites = sites_of(frame, policy=hr.Policy())
    model = KINDS[task]().fit(sites, "y", "weight", offset="exposure", validation="held")
    kept, held = frame[~frame.held], frame[frame.held]
    assert_agrees(model.summary(), pooled(kept, task, kept.weight, kept.exposure))
    assert not model.notes_
    loss, share = {
        "regression": (metrics.mean_squared_error, 0.5),
        "binary": (metrics.log_loss, 1),
        "poisson": (metrics.mean_poisson_deviance, 0.5),
    }[task]
    expected = share * loss(held.y, outputs(model.open(), held), sample_weight=held.weight)
    assert model.validation_metrics_["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Site .* of its columns")
@pytest.mark.parametrize(
    ("test", "arguments"),
    [
        *(
            (test_fits.test_a_small_category_with_a_great_effect_and_large_counts, [k])
            for k in KINDS
        ),
        *((test_fits.test_a_column_at_two_sites, [task]) for task in KINDS),
        *((test_fits.test_a_category_without_events, [task]) for task in ("binary", "poisson")),
        *((test_fits.test_ridge_with_collinear_columns, case) for case in test_fits.RIDGES),
        (test_fits.test_validation_rows_are_judged_and_not_fitted, ["binary"]),
        (test_fits.test_class_weights, []),
        pytest.param(
            test_fits.test_credit_default_under_the_default_policy, [], marks=needs_real_data
        ),
        (test_fits.test_counts_from_one_to_millions, []),
        (test_fits.test_a_share_held_back, []),
        (test_fits.test_a_great_code_among_small_values, []),
        (test_fits.test_complete_separation, []),
        (test_guards.test_a_fit_that_a_partners_column_saturates_is_refused, []),
        (test_guards.test_scoring_with_few_partner_columns_needs_consent, []),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value[:1]),
)
def test_as_with_a_dealer(test, arguments):
    test(*arguments)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Site .* of its columns")
@pytest.mark.parametrize("has_columns", ["a", "b"])
def test_one_site_has_all_the_columns(has_columns):
    frame = customers().assign(id=ROWS)
    by_site = {"a": frame[["id"]].assign(k=1), "b": frame[["id", "y"]]}
    by_site[has_columns] = frame if has_columns == "b" else frame.drop(columns="y")
    model = hr.LogisticRegression().fit(hr.simulate(by_site, id="id"), "y")
    assert_agrees(model.summary(), pooled(customers(), "binary"))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["regression", "binary"])
def test_nearly_collinear_columns_at_two_sites(task):
    frame = customers(task)
    frame["tenure"] = frame.debt + 1e-3 * np.random.default_rng(0).normal(size=800)
    assert_agrees(KINDS[task]().fit(sites_of(frame), "y").summary(), pooled(frame, task))


@pytest.mark.slow
def test_a_validation_row_far_out_costs_no_precision():
    frame = customers("regression").assign(held=ROWS < 100)
    frame.loc[0, "debt"] = 1e5
    model = hr.LinearRegression().fit(sites_of(frame), "y", validation="held")
    assert_agrees(model.summary(), pooled(frame[100:], "regression"))
    expected = metrics.mean_squared_error(frame.y[:100], model.open().predict(frame[:100])) / 2
    assert model.validation_metrics_["loss"] == pytest.approx(expected, rel=1e-4)
    frame.loc[0, "debt"] = 1e7
    with pytest.raises(hr.DataError, match="standard deviations from the training rows"):
        hr.LinearRegression().fit(sites_of(frame), "y", validation="held")


@pytest.mark.slow
def test_a_share_held_back_under_the_floor_is_fitted_again():
    with pytest.warns(UserWarning, match="model is fitted to all rows"):
        model = hr.LinearRegression(validation_fraction=0.25).fit(
            sites_of(customers("regression"), policy=hr.Policy()), "y"
        )
    assert_agrees(model.summary(), pooled(customers("regression"), "regression"))
    assert model.validation_metrics_["loss"] == pytest.approx(300**2 / 2, rel=0.3)


@pytest.mark.slow
def test_a_partners_columns_are_checked_on_the_rows_that_train():
    frame, held = customers("regression"), (ROWS > 0) & (ROWS < 200)
    by_site = tables(frame.assign(held=held), own=("y", "held"))
    telco = by_site["telco"].sort_index()

    def fit(column):
        sites = hr.simulate(
            by_site | {"telco": telco.assign(x=column)}, id="id", policy=hr.Policy()
        )
        return hr.LinearRegression().fit(sites, "y", validation="held")

    with pytest.raises(hr.PolicyError, match="'telco' single out a few"):
        fit(np.where(ROWS < 200, 1 + np.cos(ROWS), 1e-3 * np.sin(ROWS)))
    with pytest.warns(UserWarning, match="'telco' left out 1"):
        fit((ROWS < 200) * 1)


@pytest.mark.slow
def test_a_count_beyond_the_link_is_refused():
    frame = customers("poisson", 3000)[["debt", "age"]].assign(y=np.arange(3000) % 2, exposure=0)
    frame.loc[0, "exposure"] = 9
    frame.loc[0, ["debt", "age"]] = frame[["debt", "age"]].mean()
    with pytest.raises(hr.DataError, match="over 20 times the largest label"):
        hr.PoissonRegressor().fit(sites_of(frame), "y", offset="exposure")


def test_weights_that_would_be_rounded_away_are_refused():
    frame = customers("regression").assign(weight=np.where(ROWS < 3, 1e7, 1))
    with pytest.raises(hr.DataError, match="would round them away"):
        hr.LinearRegression().fit(sites_of(frame), "y", "weight")
    frame["weight"] = np.where(ROWS < 3, 1e-7, 1)
    model = hr.LinearRegression().fit(sites_of(frame), "y", "weight")
    assert_agrees(model.summary(), pooled(frame, "regression", frame.weight))


def test_refusals(monkeypatch):
    frame = customers()
    with pytest.raises(hr.SettingError, match="is for two sites, and there are 3"):
        hr.LogisticRegression().fit(sites_of(frame, 3), "y")
    with pytest.raises(hr.DataError, match="did not settle"):
        hr.LogisticRegression(max_iter=1).fit(sites_of(frame), "y")
    monkeypatch.setattr(two_party, "MAX_WIDTH", 3)
    with pytest.raises(hr.DataError, match="3 columns at a site"):
        hr.LogisticRegression().fit(sites_of(frame), "y")


@pytest.mark.slow
def test_real_sites_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.undo()
    frame, policy = customers(), hr.Policy(actions=("train", "predict"))
    options = [*TRAINING, "--protocol", "two-party"]
    with Consortium(tmp_path, ["bank", "telco"]) as consortium:
        for name, table in tables(frame).items():
            table.to_csv(consortium.files[name], index=False)
            consortium.start_thread(name, policy, vault=FolderStorage(tmp_path / name, policy))
        run("check", *consortium.as_hub, *options)
        run("train", *consortium.as_hub, *options, "--out", tmp_path / "hub")
        run("evaluate", tmp_path / "hub", *consortium.as_hub)
    (part,), (found,) = (tmp_path / "telco").glob("part-*"), tmp_path.glob("*/metrics-*")
    assert (found.parent.name, json.loads(found.read_text())["rows"]) == ("bank", 800)
    tenure = pd.Series(estimates(part)["tenure"])
    assert tenure.p_value == pytest.approx(pooled(frame, "binary").pvalues.tenure, rel=0.02)


@pytest.mark.slow
def test_it_is_the_default_when_the_label_holder_coordinates(tmp_path, monkeypatch):
    monkeypatch.undo()
    frame, policy = customers("poisson"), hr.Policy(actions=("train", "predict"))
    with Consortium(tmp_path, ["bank", "telco"]) as consortium:
        roster, files = consortium.roster, consortium.files
        roster.write_text(roster.read_text().replace("hub.crt", "bank.crt"))
        for name, table in tables(frame).items():
            table.to_csv(files[name], index=False)
        consortium.start_thread("telco", policy, vault=FolderStorage(tmp_path / "telco", policy))
        as_bank = [files["bank"], "--federation", roster, "--key", consortium.key("bank")]
        run("train", *as_bank, *TRAINING, "--task", "poisson", "--out", tmp_path / "model")
        run("predict", tmp_path / "model", *as_bank, "--out", tmp_path / "scores.csv")
    oracle, debt = pooled(frame, "poisson"), estimates(tmp_path / "model" / "bank.json")["debt"]
    assert debt["standard_error"] == pytest.approx(oracle.bse.debt, rel=1e-3)
    scores = pd.read_csv(tmp_path / "scores.csv").prediction
    assert scores.to_numpy() == pytest.approx(oracle.fittedvalues.to_numpy(), rel=3e-3)
