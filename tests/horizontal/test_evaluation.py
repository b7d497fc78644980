"""Federated metrics are those of all the rows together."""

import numpy as np
import pytest
from sklearn import metrics

import hedgerow as hr
from hedgerow.models.metrics import NAMES
from tests.helpers import cut, estimator, fit, patients, scatter


def plain(found):
    return {name: value for name, value in found.items() if name in ("rows", *NAMES)}


def trained(loss, **parameters):
    return fit(estimator(loss, **parameters), patients(loss)), patients(loss, 3000, seed=1)


@pytest.mark.parametrize(
    "parameters",
    [{"n_estimators": 1}, {"n_estimators": 30}, {"n_estimators": 30, "learning_rate": 1e-4}],
    ids=["many ties", "few ties", "scores close together"],
)
def test_binary_metrics_when_sites_hold_one_class_each(parameters):
    model, rows = trained("logistic", **parameters)
    measured = model.evaluate(hr.simulate(rows.assign(site=rows.y), site_column="site"))
    truth, scores = rows.y == "yes", model.decision_function(rows)
    false, true, _ = metrics.roc_curve(truth, scores)
    assert plain(measured) == {
        "rows": 3000,
        "auc": pytest.approx(metrics.roc_auc_score(truth, scores), abs=0.001),
        "ks": pytest.approx(np.abs(true - false).max(), abs=0.015),  # a band's share of a class
        "log_loss": pytest.approx(metrics.log_loss(truth, model.predict_proba(rows))),
        "accuracy": pytest.approx(metrics.accuracy_score(rows.y, model.predict(rows))),
    }


def test_one_class_everywhere_gives_no_auc():
    model, rows = trained("logistic")
    assert set(plain(model.evaluate(rows[rows.y == "no"]))) == {"rows", "log_loss", "accuracy"}


def test_multiclass_metrics():
    model, rows = trained("softmax")
    assert plain(model.evaluate(cut(rows.sort_values("y"), 10, 500))) == pytest.approx(
        {
            "rows": 3000,
            "log_loss": metrics.log_loss(rows.y, model.predict_proba(rows)),
            "accuracy": metrics.accuracy_score(rows.y, model.predict(rows)),
        }
    )


@pytest.mark.parametrize(
    ("loss", "power"), [("squared_error", None), ("huber", None), ("poisson", 1), ("tweedie", 1.5)]
)
def test_regression_metrics(loss, power):
    model, rows = trained(loss)
    predicted = model.predict(rows)
    expected = {
        "rows": 3000,
        "rmse": metrics.root_mean_squared_error(rows.y, predicted),
        "mae": metrics.mean_absolute_error(rows.y, predicted),
        "r2": metrics.r2_score(rows.y, predicted),
    }
    if power:
        expected["deviance"] = metrics.mean_tweedie_deviance(rows.y, predicted, power=power)
    assert plain(model.evaluate(cut(rows.sort_values("y"), 10, 500))) == pytest.approx(expected)
    assert model.evaluate(scatter(rows)) == model.evaluate(rows)


def test_concordance_is_over_pairs_within_a_site_and_says_so():
    model, rows = trained("aft")
    rows = rows[:500]
    time, event, risk = rows.y.to_numpy(), rows.event.to_numpy(), model.predict(rows)
    first = event[:, None] & ((time[:, None] < time) | (time[:, None] == time) & ~event)
    marks = (1 + np.sign(risk[:, None] - risk)) / 2
    assert model.evaluate(rows)["concordance"] == pytest.approx(marks[first].mean())

    site = np.arange(500) < 200
    within = marks[first & (site[:, None] == site)].mean()
    assert model.evaluate(cut(rows, 200))["within_site_concordance"] == pytest.approx(within)


def test_a_class_that_the_model_never_met_is_refused():
    model, rows = trained("logistic")
    with pytest.raises(hr.DataError, match=r"site2.*not the model's classes"):
        model.evaluate(hr.simulate([rows, rows.assign(y="perhaps")]))
