"""Ordinary tables and settings on which a model could be wrong without a word."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import mean_poisson_deviance, roc_auc_score

import hedgerow as hr
from hedgerow.data.roles import Roles
from hedgerow.estimators.loading import estimator_for
from hedgerow.runtime.jobs import training_job
from hedgerow.runtime.vertical_model import VerticalModel
from tests.helpers import outputs, patients, scatter

RANGES = {"a": {"range": [-4, 4]}, "b": {"range": [-4, 4]}}


def two_columns(n=1500, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n, 2)), columns=["a", "b"])
    return frame.assign(y=(rng.logistic(size=n) < 2 * frame.a + frame.b).astype(int))


def by_columns(frame, theirs):
    frame = frame.assign(id=np.arange(len(frame)))
    return hr.simulate([frame.drop(columns=theirs), frame[["id", *theirs]]], id="id")


def flags(n=6000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame((rng.random((n, 8)) < 0.08).astype(int)).add_prefix("flag")
    risk = 1 / (1 + np.exp(3.5 - frame.iloc[:, :5].sum(axis=1)))
    return frame.assign(y=(rng.random(n) < risk).astype(int)), risk


@pytest.mark.parametrize(
    "model",
    [
        hr.ForestClassifier(20),
        hr.ForestClassifier(20, strategy="local"),
        hr.BoostingClassifier(40, max_depth=2, subsample=0.5),
        hr.BoostingClassifier(40, max_depth=2, validation_fraction=0.2),
    ],
    ids=str,
)
def test_equal_rows_are_drawn_apart(model):
    frame, risk = flags()
    chances = model.fit(scatter(frame, 2), "y").predict_proba(frame)[:, 1]
    assert chances.mean() == pytest.approx(frame.y.mean(), rel=0.1)
    assert roc_auc_score(frame.y, chances) > roc_auc_score(frame.y, risk) - 0.03


def test_a_tree_separates_eight_rows():
    x, y = np.array([[2, 3, 4, 5, 50, 60, 70, 80]]).T, [0] * 4 + [1] * 4
    assert hr.TreeClassifier(min_samples_leaf=1).fit(x, y).predict(x).tolist() == y


@pytest.mark.parametrize("how", ["joint", "local", "sealed", "private"])
@pytest.mark.slow
def test_a_forest_gives_rare_events_a_positive_rate(how):
    frame = two_columns()
    frame["y"] = np.random.default_rng(1).poisson(np.where(frame.a > 0.5, 0.5, 0.002))
    schema = {"columns": RANGES | {"y": {"range": [0, 5]}}}
    options = {"local": {"strategy": "local"}, "private": {"epsilon": 8, "schema": schema}}
    values = {"n_estimators": 10, "max_depth": 4, **options.get(how, {})}
    sites = by_columns(frame, ["b"]) if how == "sealed" else scatter(frame)
    job = training_job("forest", values, Roles(label="y"), "poisson", id_columns=sites.id_columns)
    model = sites.run(job).result
    if how == "sealed":
        model = VerticalModel.collect(model, sites).open()
    rates = estimator_for(model).predict(frame)
    assert np.isfinite(mean_poisson_deviance(frame.y, rates)) and rates.min() > 1e-3
    assert rates.mean() == pytest.approx(frame.y.mean(), rel=0.5 if how == "private" else 0.1)


@pytest.mark.parametrize(
    ("model", "is_vertical"),
    [
        (hr.BoostingClassifier(5, max_depth=3), False),
        (hr.BoostingClassifier(5, max_depth=3, strategy="bagging"), False),
        (hr.BoostingClassifier(3, max_depth=2), True),
        (hr.ForestClassifier(5), False),
        (hr.SVC(kernel="linear"), False),
        (hr.MLPClassifier((4,), max_iter=5), False),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_scale_of_weights_does_not_matter(model, is_vertical):
    frame = two_columns(600)
    weights = 1.0 + (frame.b > 0)

    def predictions(scale):
        weighted = frame.assign(w=weights * scale)
        model.fit(by_columns(weighted, ["b"]) if is_vertical else scatter(weighted), "y", "w")
        if isinstance(model, hr.SVC):
            return model.decision_function(frame)
        return outputs(model.open() if is_vertical else model, frame)

    assert np.abs(predictions(2.0**-12) - predictions(64)).mean() < (0.035 if is_vertical else 1e-6)


def test_an_epsilon_honours_settings_that_equal_the_usual_ones():
    frame = two_columns()
    private = {"epsilon": 4, "schema": {"columns": RANGES | {"y": {"categories": [0, 1]}}}}
    for model in hr.BoostingClassifier(100, **private), hr.ForestClassifier(100, **private):
        assert model.fit(frame, "y").n_iter_ == 100
    assert (
        hr.BoostingClassifier(max_depth=6, **private).fit(frame, "y").model_.settings.max_depth == 6
    )
    tree = hr.TreeClassifier(min_samples_leaf=20, **private).fit(frame, "y")
    assert tree.model_.settings.min_samples_leaf == 20


@pytest.mark.parametrize("strategy", ["joint", "bagging", "cyclic", "worst-first", "shared-leaves"])
def test_a_loaded_model_is_the_same_estimator(strategy, tmp_path):
    sites = scatter(two_columns(600))
    model = hr.BoostingClassifier(3, max_depth=2, strategy=strategy).fit(sites, "y")
    model.save(tmp_path / "model.json")
    loaded = hr.load(tmp_path / "model.json")
    assert (loaded.strategy, loaded.trees_per_round) == (strategy, 1)
    assert loaded.fit(sites, "y").model_.digest() == model.model_.digest()


def test_an_export_follows_the_files_ending(tmp_path):
    onnx = pytest.importorskip("onnx")
    hr.BoostingClassifier(2).fit(two_columns(200), "y").export(tmp_path / "model.ONNX")
    assert onnx.load(tmp_path / "model.ONNX", format="protobuf").producer_name == "hedgerow"


@pytest.mark.filterwarnings("ignore:Rare categories")
@pytest.mark.parametrize("counts", [(100, 120, 0), (150, 120, 0), (60, 60, 300)])
def test_the_reference_level_is_stable_and_real(counts):
    arms = [*np.repeat(["control", "drug", None], counts), *(f"rare {n}" for n in range(200))]
    frame = pd.DataFrame({"arm": arms, "y": np.random.default_rng(0).normal(size=len(arms))})
    summary = hr.LinearRegression().fit(scatter(frame), "y").summary()
    assert "Reference levels: 'arm=control'." in summary.notes
    means = frame.groupby("arm").y.mean()
    assert summary["arm=drug"].coefficient == pytest.approx(means["drug"] - means["control"])


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_private_summary_gives_contrasts_and_its_epsilon(n_classes):
    rng, n = np.random.default_rng(0), 20_000
    arm = rng.integers(3, size=n)
    scores = np.outer(np.array([-1, 0, 0.5])[arm], range(n_classes)) + rng.gumbel(
        size=(n, n_classes)
    )
    frame = pd.DataFrame({"arm": np.array(list("abc"))[arm], "y": scores.argmax(axis=1)})
    columns = {"arm": {"categories": list("abc")}, "y": {"categories": list(range(n_classes))}}
    # Noise alone can put a few rows in the level of blanks.
    model = hr.LogisticRegression(epsilon=8, schema={"columns": columns}, min_samples_leaf=50)
    private = model.fit(frame, "y").summary()
    exact = hr.LogisticRegression().fit(frame, "y").summary().columns()
    assert private.columns()["term"] == exact["term"]
    assert_allclose(private.columns()["coefficient"], exact["coefficient"], atol=0.25)
    assert "epsilon 8" in str(private) and "'arm=a'" in str(private)


@pytest.mark.parametrize("options", [{}, {"protocol": "buckets", "epsilon": 4}], ids=str)
@pytest.mark.slow
def test_early_stopping_keeps_enough_trees_to_be_scored(options):
    frame = two_columns(600).assign(held=np.arange(600) % 3 == 0)
    frame["y"] ^= frame.held  # so that the first tree is the best
    model = hr.BoostingClassifier(30, max_depth=2, learning_rate=1, n_iter_no_change=2, **options)
    model.fit(by_columns(frame, ["b"]), "y", validation="held")
    assert 10 <= model.n_iter_ < 30
    assert np.argmin(model.validation_losses_) < 9


def test_one_extreme_value_leaves_poisson_metrics_finite():
    frame = patients("poisson")[["age", "dose", "y"]].astype(float)
    model = hr.PoissonRegressor().fit(frame, "y")
    frame.loc[0, "age"] = 999_999
    metrics = model.evaluate(scatter(frame))
    assert np.isfinite(list(metrics.values())).all() and metrics["deviance"] > 1e9


@pytest.mark.slow
def test_noisy_buckets_leave_the_mean_risk_right():
    rng, n = np.random.default_rng(0), 30_000
    trouble = rng.normal(size=(n, 1))
    frame = pd.DataFrame(rng.poisson(np.exp(1.5 * trouble - 3), (n, 3))).add_prefix("late")
    frame = frame.clip(upper=3).assign(age=rng.normal(size=n))
    frame["y"] = (rng.logistic(size=n) < 1.5 * frame.iloc[:, :3].sum(axis=1) - 3.8).astype(int)
    model = hr.BoostingClassifier(20, max_depth=3, learning_rate=0.3, protocol="buckets", epsilon=4)
    model.fit(by_columns(frame, ["late0", "late1", "late2"]), "y")
    # Uncorrected it is 0.8. Corrected, it varies with the noise, which no seed fixes.
    assert 0.88 < model.open().predict_proba(frame)[:, 1].mean() / frame.y.mean() < 1.25


@pytest.mark.slow
def test_noisy_buckets_leave_the_mean_of_a_skewed_amount_right():
    rng, n = np.random.default_rng(0), 20_000
    frame = pd.DataFrame(rng.normal(size=(n, 9))).add_prefix("x")
    frame["y"] = np.exp(frame.iloc[:, :8].sum(axis=1) / 8**0.5)
    model = hr.BoostingRegressor(50, learning_rate=0.2, protocol="buckets", epsilon=4)
    model.fit(by_columns(frame, list(frame.columns[:8])), "y")
    ratio = model.open().predict(frame).mean() / frame.y.mean()
    assert ratio == pytest.approx(1, abs=0.05)


def test_equal_rows_of_a_light_stratum_are_still_split():
    rng = np.random.default_rng(0)
    flags = pd.DataFrame(rng.random((10_000, 2)) < 0.1, columns=["sampled", "exposed"])
    means, weights = 2.0 * flags.sampled - 4.0 * flags.exposed, np.where(flags.sampled, 1000, 1)
    model = hr.BoostingRegressor().fit(flags, means, sample_weight=weights)
    assert np.abs(model.predict(flags) - means).max() < 0.01
