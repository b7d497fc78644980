"""Contributions under ordinary models, against other implementations and the definition."""

import numpy as np
import pytest
import xgboost
from msgspec.structs import replace

import hedgerow as hr
from hedgerow.data.read import read_table
from hedgerow.estimators.loading import estimator_for
from tests.helpers import FEATURES, cut, estimator, patients
from tests.privacy.common import schema
from tests.reasons.exact import shapley

FRAME = patients()


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_boosting_equals_xgboosts_contributions(loss, tmp_path):
    frame = patients(loss)
    model = estimator(loss, 10, max_depth=6, min_samples_leaf=5).fit(frame, "y")
    model.export(tmp_path / "model.json")
    booster = xgboost.Booster(model_file=tmp_path / "model.json")
    kinds = {"feature_names": booster.feature_names, "feature_types": booster.feature_types}
    matrix = xgboost.DMatrix(model.encode(frame), enable_categorical=True, **kinds)
    theirs = booster.predict(matrix, pred_contribs=True).reshape(len(frame), -1, len(FEATURES) + 1)
    explained = hr.explain(model, frame)
    np.testing.assert_allclose(explained.values, theirs[..., :-1], atol=1e-5)
    np.testing.assert_allclose(explained.base, theirs[..., -1], atol=1e-5)


@pytest.mark.slow
def test_a_deep_forest_equals_the_shap_package():
    shap = pytest.importorskip("shap")
    frame = patients("squared_error")[["age", "dose", "admitted", "y"]]
    model = hr.ForestRegressor(5, min_samples_leaf=1).fit(frame, "y")
    assert max(tree.depth() for tree in model.model_.trees) > 12

    def as_arrays(tree, weight):
        left = tree.left_children()
        return {
            "children_left": left,
            "children_right": np.where(left < 0, -1, left + 1),
            "children_default": left,
            "features": np.array(tree.feature),
            "thresholds": np.nextafter(np.float32(tree.value), -np.inf).astype(float),  # for <=
            "values": weight * np.array(tree.value)[:, None],
            "node_sample_weight": np.array(tree.rows, float),
        }

    trees = list(map(as_arrays, model.model_.trees, model.model_.weights))
    explainer = shap.TreeExplainer({"trees": trees}, feature_perturbation="tree_path_dependent")
    theirs = explainer.shap_values(model.encode(frame), check_additivity=False)
    np.testing.assert_allclose(hr.explain(model, frame).values[:, 0], theirs, atol=1e-6)


def test_a_sites_copy_is_weighted_by_the_background():
    model = estimator("logistic").fit(FRAME, "y")
    copy = estimator_for(model.model_.for_sites())
    with pytest.raises(hr.SettingError, match="need a background"):
        hr.explain(copy, FRAME)
    explained = hr.explain(copy, FRAME[:20], background=FRAME)
    base, values = shapley(model.model_, FRAME[:20], [[name] for name in FEATURES])
    np.testing.assert_allclose(explained.values, values, atol=1e-9)
    np.testing.assert_allclose(explained.base, base, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "loss"),
    [
        *(
            (estimator("logistic", 3, strategy=s), "logistic")
            for s in ("bagging", "cyclic", "worst-first", "shared-leaves")
        ),
        (estimator("logistic", 3, epsilon=1, schema=schema()), "logistic"),
        (hr.ForestClassifier(3, epsilon=1, schema=schema()), "logistic"),
        (hr.ForestClassifier(3), "softmax"),
        (hr.ForestClassifier(3, strategy="local"), "logistic"),
        (hr.TreeRegressor(strategy="local", combine="merge", max_depth=3), "squared_error"),
        (estimator("tweedie"), "tweedie"),
    ],
)
def test_every_kind_of_trees_adds_up_from_a_small_background(model, loss):
    """Thirty rows leave many nodes empty."""
    frame = patients(loss)
    copy = estimator_for(model.fit(cut(frame, 200, 400), "y").model_.for_sites())
    explained = hr.explain(copy, frame, background=frame[:30])
    scores = copy.model_.scores(read_table(frame)).T + copy.model_.offset
    np.testing.assert_allclose(explained.scores, scores, atol=1e-5)
    np.testing.assert_allclose(explained.base[0], scores[:30].mean(axis=0), atol=1e-5)


def test_a_regressions_terms_are_measured_from_the_background():
    frame = patients("softmax")
    model = hr.LogisticRegression().fit(frame, "y")
    explained = hr.explain(model, frame, background=frame)
    np.testing.assert_allclose(explained.scores, model.decision_function(frame), atol=1e-9)
    np.testing.assert_allclose(explained.values.mean(axis=0), 0, atol=1e-9)
    moved = hr.explain(model, frame.assign(ward="east"), background=frame).values - explained.values
    assert np.abs(moved).max(axis=(0, 1)).nonzero()[0].tolist() == [FEATURES.index("ward")]


def test_reasons_are_what_raises_the_likeliest_class_most():
    values = np.array([[[0.0, 0], [1, 2], [3, -4]], [[5, -1], [0, 0], [0, 0]]])
    reasons = hr.Contributions(("a", "b"), np.zeros((2, 3)), values).reasons(3)
    assert [reasons[f"reason_{k}"].tolist() for k in (1, 2, 3)] == [
        ["b", "a"],
        ["a", "b"],
        [None] * 2,
    ]
    assert reasons["contribution_2"].tolist() == [1, -1]


def test_what_has_no_reasons_is_refused():
    with pytest.raises(hr.SettingError, match="trees and regressions"):
        hr.explain(hr.KMeans(2).fit(FRAME[["age", "dose"]]), FRAME)
    model = estimator("logistic", 1).fit(FRAME, "y")
    for reasons in (0, -1, 10**9, 1.5, True):
        with pytest.raises(hr.SettingError, match="from 1 to"):
            hr.predict(model, FRAME, reasons=reasons)
    no_trees = estimator_for(replace(model.model_, trees=()))
    assert not hr.explain(no_trees, FRAME).values.any()


def test_a_formulas_terms_are_its_reasons():
    model = hr.LogisticRegression(formula="y ~ bs(age, df=4) + smoker * dose + marker")
    columns = hr.predict(model.fit(FRAME, "y"), FRAME, reasons=1, background=FRAME)
    assert {"bs(age, df = 4)", "dose", None} <= set(columns["reason_1"])
    assert (np.isnan(columns["base_value"]) == FRAME.marker.isna()).all()
