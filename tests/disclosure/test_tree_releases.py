"""What leaves' sums, near jobs and large ensembles of trees would give away."""

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import hedgerow as hr
from hedgerow.protocols.horizontal.trees.joint_boosting import Round
from hedgerow.studies.audit.split_sums import boosted_rounds

with_control = pytest.mark.parametrize("is_safe", [True, False], ids=["as built", "control"])


def table(n=900, share=0.5):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n, 3))).add_prefix("x")
    return frame.assign(y=(rng.random(n) < 2 * share * expit(frame.x0)).astype(int))


def sites_of(frame, policy=None, **roles):
    parts = [frame[at::3] for at in range(3)]
    return hr.simulate(parts, policy=policy or hr.Policy(), study={"label": "y", **roles})


def rounds_of(model, sites):
    with sites.observe() as view:
        model.fit(sites, "y")
    return boosted_rounds(view)


def forget_history(monkeypatch):
    rounding = Round.rounding
    monkeypatch.setattr(Round, "rounding", lambda self, *a: rounding(replace(self, history=0), *a))


@with_control
def test_a_regression_does_not_show_a_classifiers_leaf_factors(is_safe, monkeypatch):
    """Under squared loss a leaf's Hessian is its size, so its factor shows."""
    if not is_safe:
        forget_history(monkeypatch)
    frame = table()
    sites, factors = sites_of(frame), []
    for model, hessian in (hr.BoostingRegressor, 1), (hr.BoostingClassifier, frame.y.var(ddof=0)):
        (seen,) = rounds_of(model(1, l2_regularization=0), sites)
        _, sums, rows = seen.closing[0][:10].T
        factors.append(sums * seen.order.units[1] / (hessian * rows))
    error = np.abs(np.diff(factors, axis=0)).mean()
    assert error > 0.02 if is_safe else error < 1e-6


@with_control
@pytest.mark.slow
def test_nearly_equal_learning_rates_do_not_differ_by_one_rows_rounding(is_safe, monkeypatch):
    """With the same draws the noise cancels. Where one row rounds otherwise, the sums that change
    show its bin in every column. Opposite constraints tell the columns apart."""
    if not is_safe:
        forget_history(monkeypatch)
    monkeypatch.setattr("hedgerow.studies.audit.split_sums._MAX_ROUNDS", 100)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.permutation(1000) // 20 for name in ("up", "down")})
    sites = sites_of(frame.assign(y=rng.random(1000) < expit((frame.up - frame.down) / 30)))

    def by_bin(rate):
        signs = {"up": 1, "down": -1}
        model = hr.BoostingClassifier(100, max_depth=1, learning_rate=rate, monotonic_cst=signs)
        roots = [seen.shuffled[0][2:] for seen in rounds_of(model, sites)]
        pairs = np.reshape(roots, (100, 2, 2, -1))  # round, gradient or Hessian, column, cut
        return np.diff(np.take_along_axis(pairs, pairs[:, 1:].argsort(), axis=-1), prepend=0)

    changes = np.abs(by_bin(0.01) - by_bin(0.01001))
    cells = {tuple(cell) for cell in changes[(changes.sum(axis=-1) == 1).all(axis=-1)].argmax(-1)}
    assert cells <= set(zip(frame.up, frame.down, strict=True))
    assert not cells if is_safe else len(cells) > 8


@with_control
@pytest.mark.parametrize(
    "protocol", [{}, pytest.param({"protocol": "sealed"}, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.filterwarnings("ignore:Splits that left")
def test_a_forests_leaf_does_not_give_its_one_cases_weight(is_safe, protocol, monkeypatch):
    if not is_safe:
        monkeypatch.setattr("hedgerow.disclosure.perturbation._LEAF_SPREAD", 0)
    frame = table(share=0.06).assign(w=np.random.default_rng(1).uniform(0.5, 1.5, 900))
    sites = sites_of(frame, weight="w")
    with sites.observe() as view:
        hr.ForestClassifier(10, **protocol).fit(sites, "y", sample_weight="w")
    totals = [np.asarray(part) for parts in view.totals() for part in parts]
    leaves = [sums for sums in totals if sums.shape[1:] == (3,) and sums.max() > 2**30][-1]
    weights = leaves[:, 1] / 2**30 * frame.w.mean()
    named = frame.y[np.abs(weights[:, None] - frame.w.to_numpy()).min(axis=0) < 1e-8]
    assert named.empty if is_safe else len(named) >= 3 and named.all()


def test_a_large_ensemble_counts_as_several_fits():
    sites = sites_of(table(120), hr.Policy(max_fits=3))
    with pytest.raises(hr.PolicyError, match="max_fits = 100 would permit"):
        hr.BoostingClassifier(1000, trees_per_round=100).fit(sites, "y")
    hr.ForestClassifier(1001, max_depth=1).fit(sites, "y")
    hr.TreeClassifier().fit(sites, "y")
    with pytest.raises(hr.PolicyError, match="used up"):
        hr.TreeClassifier().fit(sites, "y")


def companies(n, **policy):
    rng = np.random.default_rng(0)
    telco = pd.DataFrame(rng.normal(size=(n, 20))).add_prefix("x").assign(id=range(n))
    bank = pd.DataFrame({"id": range(n), "y": (rng.random(n) < 0.5).astype(int)})
    tables = {"bank": bank, "telco": telco}
    return bank.y, telco, hr.simulate(tables, id="id", policy=hr.Policy(**policy))


@with_control
@pytest.mark.slow
def test_a_partners_points_cannot_be_so_many_that_they_give_the_labels(is_safe):
    """The labels are random, and the partner has every column."""
    labels, telco, sites = companies(100, min_rows_per_parameter=10 * is_safe)
    card = hr.ScorecardClassifier(60, learning_rate=1, max_bins=8)
    if is_safe:
        with pytest.raises(hr.PolicyError, match="room for 10 trees"):
            card.fit(sites, "y")
        card.set_params(n_estimators=10)
    found = roc_auc_score(labels, card.fit(sites, "y").open().predict_proba(telco)[:, 1])
    assert found < 0.9 if is_safe else found > 0.95


@pytest.mark.slow
def test_scorecards_stumps_add_up_over_jobs():
    *_, sites = companies(100, min_rows_per_parameter=25)
    for n_trees in (2, 3):  # the second has the first's stumps
        hr.ScorecardClassifier(n_trees, max_bins=8).fit(sites, "y")
    with pytest.raises(hr.PolicyError, match="room for 1 trees"):
        hr.ScorecardClassifier(2, max_bins=4).fit(sites, "y")
