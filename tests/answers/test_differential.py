"""A part of benchmarks/differential.py, in which every kind of table meets every model."""

import numpy as np
import pytest

from benchmarks.differential import KINDS, MODELS, check_clusters, check_model, check_regression

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_is_as_good_as_the_pooled_tools(kind, model):
    tasks = ["binary", "amount"] + ["count"] * (model not in ("svm", "mlp"))
    task = tasks[(KINDS.index(kind) + MODELS.index(model)) % len(tasks)]
    if model == "svm" and kind in ("many levels", "rare outcome"):
        pytest.skip("scikit-learn's is slow on so many rows")
    assert not check_model(kind, task, model, seed=0)


@pytest.mark.parametrize("kind", KINDS)
def test_clusters_are_as_tight_as_scikit_learns(kind):
    assert not check_clusters(kind, seed=0)


@pytest.mark.parametrize("task", ["binary", "amount", "count", "survival"])
def test_regressions_give_the_pooled_estimates_and_intervals(task):
    kinds = [kind for kind in KINDS if kind != "many levels" or task == "binary"]
    faults, covered = zip(*(check_regression(kind, task, seed=0) for kind in kinds), strict=True)
    assert not any(faults)
    ours, theirs = np.concatenate(covered).mean(axis=0)
    assert ours >= max(theirs - 0.04, 0.8)
