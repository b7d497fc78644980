"""Offsets in boosting. The oracle is XGBoost with `base_margin`, and then the pooled model."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import xgboost
from msgspec.structs import replace
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from scipy.special import expit

import hedgerow as hr
from hedgerow.models import losses
from hedgerow.models.offsets import best_constant
from hedgerow.models.settings import ForestSettings
from hedgerow.protocols.horizontal.setup import offsets as screening

FEATURES = list("abcdefgh")
OBJECTIVES = {
    "logistic": "binary:logistic",
    "squared_error": "reg:squarederror",
    "poisson": "count:poisson",
    "tweedie": "reg:tweedie",
    "gamma": "reg:gamma",
}
SCHEMA = {"columns": {name: {"range": [0, 9]} for name in [*FEATURES, "y"]}}
slow = pytest.mark.slow
EVERY_LOSS = [name if name == "poisson" else pytest.param(name, marks=slow) for name in OBJECTIVES]


def policies(loss="poisson", n=2000, seed=0):
    """The offset is far from zero, and partly follows the feature c. Trees that were grown without
    it would count that part twice."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(n, len(FEATURES))).round(2), columns=FEATURES)
    rows["o"] = rng.normal(3 + 0.6 * rows.c, 0.6)
    score = rows.o - 3 + 0.6 * rows.a + 0.8 * (rows.b > 0)
    labels = {
        "logistic": lambda: (rng.random(n) < expit(score)).astype(int),
        "poisson": lambda: rng.poisson(np.exp(score)),
        "tweedie": lambda: rng.gamma(rng.poisson(np.exp(score / 2)), np.exp(score / 2)),
        "gamma": lambda: rng.gamma(4, np.exp(score) / 4),
    }
    return rows.assign(y=labels.get(loss, lambda: rng.normal(score, 0.5))())


def booster(loss="poisson", n_estimators=10, **parameters):
    parameters = {"max_depth": 2, "learning_rate": 0.3} | parameters
    if loss == "logistic":
        return hr.BoostingClassifier(n_estimators, **parameters)
    return hr.BoostingRegressor(n_estimators, loss=loss, **parameters)


def means(model, rows, **options):
    if hasattr(model, "predict_proba"):
        return model.predict_proba(rows, **options)[:, 1]
    return model.predict(rows, **options)


def mean_loss(model, rows, predicted):
    loss = model.model_.loss
    link = {"log": np.log, "logit": lambda p: np.log(p / (1 - p))}.get(loss.link, np.asarray)
    return loss.value(rows.y.to_numpy(float), link(predicted)[None]).mean()


def by_rows(rows, **rules):
    return hr.simulate({"leeds": rows[:700], "york": rows[700:1500], "hull": rows[1500:]}, **rules)


def by_columns(rows, **rules):
    rows = rows.assign(id=np.arange(len(rows)))
    own = rows.drop(columns=FEATURES[1:])
    return hr.simulate({"bank": own, "telco": rows[["id", *FEATURES[1:]]]}, id="id", **rules)


ROWS = policies()


@pytest.fixture(scope="module")
def pooled():
    return booster().fit(ROWS, "y", offset="o")


@pytest.mark.parametrize("loss", EVERY_LOSS)
def test_it_is_as_good_as_xgboost_with_a_base_margin(loss):
    rows, test = policies(loss), policies(loss, 5000, seed=1)
    model = booster(loss, 30).fit(rows, "y", offset="o")
    (base,) = model.model_.base
    settings = {"objective": OBJECTIVES[loss], "max_depth": 2, "eta": 0.3, "nthread": 1}
    training = xgboost.DMatrix(rows[FEATURES], rows.y, base_margin=rows.o + base)
    peer = xgboost.train(settings, training, 30)
    expected = peer.predict(xgboost.DMatrix(test[FEATURES], base_margin=test.o + base))
    own = mean_loss(model, test, means(model, test))
    assert own < 1.03 * mean_loss(model, test, expected)
    assert means(model, test).mean() == pytest.approx(expected.mean(), rel=0.03)
    blind = booster(loss, 30).fit(rows, "y", drop="o")
    assert own < 0.95 * mean_loss(model, test, means(blind, test))


@pytest.mark.parametrize(
    "loss", [losses.Logistic(), losses.Poisson(), losses.Tweedie(1.5), losses.Gamma()]
)
@pytest.mark.parametrize("start", [-30, 0, 30])
def test_the_base_score_is_the_best_constant_from_any_start(loss, start):
    rows = policies(loss.name, 200)
    labels, offsets, weights = rows.y.to_numpy(float), 3 * rows.o.to_numpy(), abs(rows.c.to_numpy())
    best = minimize_scalar(lambda base: weights @ loss.value(labels, base + offsets[None]))
    assert best_constant(loss, labels, offsets, weights, start) == pytest.approx(best.x, abs=1e-5)


def test_class_weights_count_in_the_base_score():
    rows = policies("logistic")
    model = booster("logistic", 1, class_weight={1: 5}).fit(rows, "y", offset="o")
    residuals = expit(model.model_.base[0] + rows.o) - rows.y
    assert np.average(residuals, weights=1 + 4 * rows.y) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("loss", ["squared_error", pytest.param("huber", marks=slow)])
def test_with_no_link_it_is_taken_off_the_label_however_large(loss):
    rows = policies(loss)
    rows = rows.assign(o=rows.o * 1e9, y=rows.y - rows.o + rows.o * 1e9)
    model = booster(loss).fit(rows, "y", offset="o")
    plain = booster(loss).fit(rows.assign(y=rows.y - rows.o), "y", drop="o")
    assert model.model_.base == plain.model_.base
    assert np.abs(model.predict(rows) - rows.o - plain.predict(rows)).mean() < 0.06
    assert model.evaluate(rows)["rmse"] == pytest.approx(0.5, rel=0.1)


@slow
def test_survival_takes_it_as_a_risk():
    rows = policies("squared_error").assign(y=lambda rows: np.exp(-rows.y), died=True)
    model = booster("aft", aft_scale=0.5).fit(rows, "y", event="died", offset="o")
    assert np.std(model.predict(rows) + np.log(rows.y)) == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize("loss", EVERY_LOSS)
def test_joint_training_gives_the_pooled_model(loss):
    rows = policies(loss).assign(held=lambda rows: rows.index % 5 == 0)
    joint, one = (
        booster(loss, trees_per_round=2).fit(sites, "y", offset="o", validation="held")
        for sites in (by_rows(rows), rows)
    )
    assert joint.model_.digest() == one.model_.digest()
    held = rows[rows.held]
    expected = mean_loss(one, held, means(one, held))
    assert joint.validation_losses_.min() == pytest.approx(expected, rel=0.05)
    assert joint.evaluate(by_rows(rows)) == pytest.approx(one.evaluate(rows), rel=0.02)


def test_a_warm_start_equals_one_run_and_keeps_the_offset(pooled):
    model = booster(n_estimators=4, warm_start=True).fit(ROWS, "y", offset="o")
    with pytest.raises(hr.SettingError, match="needs the offset 'o'"):
        model.set_params(n_estimators=10).fit(ROWS, "y", drop="o")
    assert model.fit(ROWS, "y", offset="o").model_.digest() == pooled.model_.digest()


def test_an_interrupted_job_resumes(pooled, tmp_path):
    def interrupt(done, total):
        if done == 5:
            raise KeyboardInterrupt

    options = {"offset": "o", "checkpoint": tmp_path / "checkpoint"}
    with pytest.raises(KeyboardInterrupt):
        booster().fit(by_rows(ROWS), "y", progress=interrupt, **options)
    resumed = booster().fit(by_rows(ROWS), "y", resume=True, **options)
    assert resumed.model_.digest() == pooled.model_.digest()


def test_prediction_takes_the_column_or_its_values(pooled, tmp_path):
    pooled.save(tmp_path / "model.json")
    model, expected = hr.load(tmp_path / "model.json"), pooled.predict(ROWS)
    assert_array_equal(model.predict(ROWS[FEATURES], offset=ROWS.o), expected)
    assert_allclose(model.predict(ROWS, offset=ROWS.o + np.log(2)), 2 * expected, rtol=1e-6)
    arrays = booster().fit(ROWS[FEATURES].to_numpy(), ROWS.y.to_numpy(), offset=ROWS.o.to_numpy())
    own = mean_loss(pooled, ROWS, arrays.predict(ROWS[FEATURES].to_numpy(), ROWS.o))
    assert own == pytest.approx(mean_loss(pooled, ROWS, expected), rel=0.03)


def test_a_model_without_one_stores_none(tmp_path):
    booster(n_estimators=1).fit(ROWS, "y").save(tmp_path / "model.json")
    assert "offset_column" not in (tmp_path / "model.json").read_text()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS.drop(columns="o"), "'o'"),
        (ROWS.assign(o=ROWS.o.where(ROWS.index != 3)), "offset column 'o' is blank"),
        (ROWS.assign(o=np.exp(ROWS.o)), "logarithm of the exposure"),
    ],
)
def test_a_bad_offset_is_an_error_wherever_it_is_read(pooled, rows, message):
    for read in (
        pooled.predict,
        pooled.evaluate,
        lambda rows: hr.score_privately(pooled, rows),
        lambda rows: booster().fit(rows, "y", offset="o"),
    ):
        with pytest.raises(hr.HedgerowError, match=message):
            read(rows)


@pytest.mark.parametrize("loss", EVERY_LOSS)
def test_exports_and_private_scoring_use_it(loss, tmp_path):
    rows = policies(loss)
    model, rows = booster(loss).fit(rows, "y", offset="o"), rows[:20]
    expected, matrix = means(model, rows), model.encode(rows[FEATURES])
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    by_onnx = session.run(None, {"features": matrix, "o": rows.o.to_numpy()})[-1]
    with pytest.warns(UserWarning, match="Pass 'o' as base_margin"):
        model.export(tmp_path / "model.json")
    peer = xgboost.Booster(model_file=tmp_path / "model.json")
    private = hr.score_privately(model, rows)
    for predicted in (
        by_onnx,
        peer.inplace_predict(matrix, base_margin=rows.o.to_numpy()),
        private.probabilities if loss == "logistic" else private.predictions,
    ):
        assert_allclose(predicted.reshape(20, -1)[:, -1], expected, rtol=1e-5, atol=1e-5)
    if loss == "logistic":
        with pytest.raises(hr.SettingError, match="offset cannot reveal the class alone"):
            hr.score_privately(model, rows, reveal="class")


@slow
@pytest.mark.parametrize(
    ("protocol", "loss"),
    [
        ("secureboost", "poisson"),
        *(("buckets", loss) for loss in OBJECTIVES),
        *((p, loss) for p in ("two-party", "sealed") for loss in ("squared_error", "poisson")),
        ("sealed", "gamma"),
        ("sealed", "logistic"),
    ],
)
def test_vertical_training_is_as_good_as_pooled(protocol, loss, tmp_path):
    rows, test = policies(loss, 800), policies(loss, 2000, seed=1)
    options = {"buckets": {"epsilon": 20}, "secureboost": {"share_first_tree": True}}
    model = booster(loss, 6, protocol=protocol, max_bins=16, **options.get(protocol, {}))
    model.fit(by_columns(rows), "y", offset="o").save(tmp_path / "model")
    model, one = hr.load(tmp_path / "model"), booster(loss, 6, max_bins=16)
    assert model.protocol == protocol
    expected = mean_loss(one.fit(rows, "y", offset="o"), test, means(one, test))
    opened = model.open()
    assert mean_loss(one, test, means(opened, test)) < 1.03 * expected
    assert means(opened, rows).mean() == pytest.approx(means(one, rows).mean(), rel=0.03)
    few = test[:100]
    assert_allclose(means(model, by_columns(few)), means(opened, few), rtol=2e-3, atol=2e-3)
    metric = "log_loss" if loss == "logistic" else "rmse"
    joint = model.evaluate(by_columns(few))[metric]
    assert joint == pytest.approx(opened.evaluate(few)[metric], rel=2e-3)
    for bad in (few.drop(columns="o"), few.assign(o=few.o.where(few.index != 3))):
        with pytest.raises(hr.HedgerowError, match=r"lacks a column|'o'"):
            means(model, by_columns(bad))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (hr.ForestRegressor(), "model 'forest'"),
        (hr.TreeRegressor(), "model 'tree'"),
        (hr.SVR(), "model 'svm'"),
        *(
            (booster(strategy=name), f"strategy '{name}'")
            for name in ("bagging", "cyclic", "worst-first", "shared-leaves")
        ),
        (booster(epsilon=1, schema=SCHEMA), "offset"),
        (hr.BoostingClassifier(), "more than two classes"),
    ],
)
def test_the_rest_refuse_it_by_name(model, message):
    with pytest.raises(hr.HedgerowError, match=message) as raised:
        model.fit(by_rows(ROWS.assign(y=ROWS.y % 3)), "y", offset="o")
    assert "offset" in str(raised.value)


def test_a_stored_forest_cannot_have_one(pooled):
    with pytest.raises(ValueError, match="do not fit together"):
        replace(pooled.model_, settings=ForestSettings())


def guarded(divide, rows):
    study = {"label": "y", "offset": "o"} | ({"id": "id"} if divide is by_columns else {})
    return divide(rows, study=study)


def aimed(loss, value):
    rows = policies(loss)
    return rows.assign(o=(rows.o - 3).where(rows.index != 7, value))


@slow
def test_an_offset_cannot_aim_the_gamma_base_score_at_one_label(monkeypatch):
    """The best constant is the logarithm of the mean of label / exp(offset)."""
    rows = aimed("gamma", -25)

    def inferred():
        model = booster("gamma", 1).fit(guarded(by_rows, rows), "y", offset="o")
        return len(rows) * np.exp(model.model_.base[0] - 25)

    with pytest.raises(hr.PolicyError, match="offset 'o' leaves a say"):
        inferred()
    monkeypatch.setattr(screening, "require_rows", lambda *_: None)
    assert inferred() == pytest.approx(rows.y[7], rel=1e-4)


@pytest.mark.parametrize("divide", [by_rows, by_columns])
@pytest.mark.parametrize(
    ("loss", "rows", "message"),
    [
        ("poisson", aimed("poisson", 25), "leaves a say"),
        ("tweedie", aimed("tweedie", -35), "leaves a say"),
        ("squared_error", ROWS.assign(o=ROWS.y.where(ROWS.index > 2, -1)), "less the offset"),
    ],
)
def test_an_offset_that_leaves_the_fit_to_a_few_rows_is_refused(divide, loss, rows, message):
    with pytest.raises(hr.PolicyError, match=message):
        booster(loss).fit(guarded(divide, rows), "y", offset="o")


def test_an_offset_that_is_unusual_in_a_few_rows_is_refused():
    rows = ROWS.assign(o=0.5 * (ROWS.index == 7))
    with pytest.raises(hr.PolicyError, match="offset 'o'"):
        booster().fit(guarded(by_rows, rows), "y", offset="o")


@slow
def test_where_it_weighs_labels_each_leaf_has_the_floor_in_effective_rows(monkeypatch):
    """A tenth of the rows weigh 400 times as much as the rest, which the whole table can bear."""
    rows = policies("gamma")
    rows["y"] *= np.exp((offsets := -6.0 * (rows.index % 10 == 0)) - rows.o)
    rows["o"] = offsets

    def fewest():
        model = booster("gamma", 1, max_depth=5).fit(guarded(by_rows, rows), "y", offset="o")
        weights = np.exp(-rows.o).groupby(model.predict(rows, offset=0))
        return weights.agg(lambda w: w.sum() ** 2 / (w @ w)).min()

    assert fewest() > 9
    monkeypatch.setattr(screening, "label_weights", lambda *_: None)
    assert fewest() < 5
