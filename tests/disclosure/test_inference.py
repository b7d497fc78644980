"""What robust errors, contrasts, a log-likelihood and a random intercept tell of one row."""

from itertools import combinations, combinations_with_replacement

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import eigvalsh
from scipy.special import expit, gammaln
from scipy.stats import poisson

import hedgerow as hr
from hedgerow.disclosure import basis, sandwich
from hedgerow.federation.secure_sum import as_floats
from hedgerow.protocols.horizontal import inference
from hedgerow.protocols.horizontal.regression import Fitted
from tests.classical.regressions import guarded
from tests.classical.visits import COLUMNS, visits
from tests.disclosure.test_basis import encoded, lone_rows, people, readings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
either = pytest.mark.parametrize("is_protected", [True, False], ids=["protected", "control"])


def errors_of(model):
    return np.array([row.standard_error for row in model.summary().estimates], float)


def by_site(frame, columns, **options):
    return hr.simulate([rows[columns] for _, rows in frame.groupby("site")], **options)


@either
def test_the_coordinator_reads_no_residual_in_a_sandwich(is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(basis, "random_basis", lambda _stream, size: np.eye(size))
    frame, like = (people(seed).assign(y=lambda f: np.sin(f.index)) for seed in (0, 1))
    with (sites := guarded(frame)).observe() as view:
        model = hr.LinearRegression(errors="robust").fit(sites, "y")
    rows, others = encoded(model, frame), encoded(model, like)
    squares = ((frame.y - model.predict(frame)) / frame.y.std(ddof=0)).to_numpy() ** 2
    size, sums = rows.shape[1], as_floats(view.totals()[-1][0])[0, 1:]
    bread, meat = sums[: size**2].reshape(size, size), basis._symmetric(sums[size**2 :], size)
    lone = lone_rows(rows)
    best = max(
        np.corrcoef([seen[pair] for pair in lone], squares[[*lone.values()]])[0, 1]
        for seen in readings(meat, others.T @ others)
    )
    assert best < 0.7 if is_protected else best > 0.999
    # In one basis, the two matrices would have these invariants.
    invariants = eigvalsh(rows.T * squares @ rows, rows.T @ rows)
    seen = np.sort(np.abs(np.linalg.eigvals(np.linalg.solve(bread, meat))))
    assert np.allclose(seen, invariants, rtol=0.05) != is_protected


@either
def test_robust_errors_do_not_show_an_outliers_columns(is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(sandwich, "_DOMINANCE", np.inf)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(3000, 9)), columns=[*"abcdefgh", "y"]).assign(w=1)
    frame.loc[0, "y"] = 60
    robust = hr.LinearRegression().fit(guarded(frame), "y", sample_weight="w")
    likeness = np.corrcoef(errors_of(robust)[1:] ** 2, frame.iloc[0, :8] ** 2)[0, 1]
    assert abs(likeness) < 0.7 if is_protected else likeness > 0.95
    if is_protected:  # and the outlier still widens them, about as in the usual errors
        usual = errors_of(hr.LinearRegression().fit(guarded(frame.drop(columns="w")), "y"))
        assert "outweighs" in robust.notes_[0]
        assert ((errors_of(robust) > 0.95 * usual) & (errors_of(robust) < 1.4 * usual)).all()


def test_outliers_with_too_few_other_residuals_leave_no_errors():
    counts = np.zeros(len(sandwich._BANDS), int)
    counts[[30, 40, 50]] = 19, 1, 1
    assert sandwich._dominant(counts, floor=20) == (0, 1)
    assert sandwich._dominant(counts, floor=19)[0] == 2.0**9  # below both outliers


@either
def test_renamed_columns_get_no_fresh_blur(is_protected, monkeypatch):
    if not is_protected:
        usual, rng = sandwich._sketches, np.random.default_rng(0)
        monkeypatch.setattr(sandwich, "_sketches", lambda *x: rng.permuted(usual(*x), axis=1))
    rng, at = np.random.default_rng(0), np.arange(600)
    frame = pd.DataFrame({"a": at < 25, "b": (at >= 24) & (at < 49), "y": rng.random(600) < 0.4})
    sites, found = guarded(frame * 1), []
    for name, factor in [("a", 1), ("I(1 * a)", 1), ("I(2 * a)", 2), ("I(1 - a)", -1)]:
        model = hr.LogisticRegression(formula=f"y ~ {name} + b", contrasts={name: factor, "b": 1})
        found.append(model.fit(sites).summary().contrasts[0].standard_error)
    assert (np.ptp(found) < 1e-3 * found[0]) == is_protected


@either
def test_a_level_of_two_people_gets_no_clustered_error(is_protected):
    frame = visits(600)
    frame.loc[:29, ["ward", "person", "site", "age", "smoker"]] = "rare", -1, 0, 60, 0
    frame.loc[:14, "person"] = -2
    frame.loc[:14, "amount"] += 30
    policy = hr.Policy(min_leaf=20 if is_protected else 1)
    sites = by_site(frame, [*COLUMNS, "amount", "person"], policy=policy)
    summary = hr.LinearRegression().fit(sites, "amount", person="person").summary()
    error, gap = (
        summary["ward=rare"].standard_error,
        frame.amount[:15].mean() - frame.amount[15:30].mean(),
    )
    assert summary["age"].standard_error
    if is_protected:
        assert error is None and "under 20 people: 'ward=rare'" in repr(summary)
    else:
        others = summary["ward=north"].standard_error ** 2 / 2
        assert np.sqrt(8 * (error**2 - others)) == pytest.approx(gap, rel=0.1)


def test_a_few_large_clusters_are_refused():
    frame = visits(900)
    frame["person"] = np.where(frame.index < 600, -1 - frame.site, frame.person)
    sites = by_site(frame, ["ward", "case", "person"], policy=hr.Policy())
    assert frame.person.nunique() > 150
    with sites.observe() as view, pytest.raises(hr.PolicyError, match="need 20 people"):
        hr.LogisticRegression(errors="robust").fit(sites, "case", person="person")
    assert not any(isinstance(each.wanted, basis.Sandwich) for each in view.messages(basis.Request))


@pytest.mark.slow
@either
def test_every_contrast_does_not_give_the_row_in_which_two_flags_meet(is_protected, monkeypatch):
    """The variances of all pairs' sums make the covariance matrix. Its inverse has that row's
    curvature, which follows from its age."""
    if not is_protected:
        monkeypatch.setattr(inference, "blurred", lambda _, meat, *__: meat)
    names, misses = ["(intercept)", "age", "a", "b"], []
    pairs = list(combinations(range(4), 2))
    for seed in range(8):
        rng, at = np.random.default_rng(seed), np.arange(600)
        frame = pd.DataFrame(
            {"age": rng.normal(size=600), "a": at < 25, "b": (at >= 24) & (at < 49)}
        )
        frame["y"] = rng.random(600) < expit(frame.age - 1)
        model = hr.LogisticRegression(contrasts=[{names[i]: 1, names[j]: 1} for i, j in pairs])
        model.contrasts += names
        sites = hr.simulate({f"{seed}{k}": frame[k::3] for k in range(3)}, policy=hr.Policy())
        found = np.square([x.standard_error for x in model.fit(sites, "y").summary().contrasts])
        covariance = np.diag(found[6:])
        for (i, j), total in zip(pairs, found, strict=False):
            covariance[i, j] = covariance[j, i] = (total - found[6 + i] - found[6 + j]) / 2
        chances = model.predict_proba(frame.assign(a=True, b=True))
        curvatures = chances.prod(axis=1)
        misses.append((np.linalg.inv(covariance)[2, 3] - curvatures[24]) / curvatures.std())
    typical = np.sqrt(np.mean(np.square(misses)))  # a guess of the mean would give 1
    assert typical > 1 if is_protected else typical < 0.2


@either
def test_a_log_likelihood_does_not_give_the_largest_counts(is_protected, monkeypatch):
    """For someone who knows every column, and every label but those of five like rows. The
    coefficients give their total, and the log-likelihood the sum of their log factorials."""
    if not is_protected:
        monkeypatch.setattr(inference, "round", lambda x, *_: x, raising=False)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": np.arange(300) % 2, "y": rng.poisson(60, 300)})
    frame.loc[[0, 2, 4, 6, 8], "y"] = truth = 49, 54, 58, 63, 71
    model = hr.PoissonRegressor().fit(guarded(frame), "y")
    known = poisson.logpmf(frame.y, model.predict(frame)).sum() + gammaln(np.add(truth, 1)).sum()
    four = np.array([*combinations_with_replacement(range(40, 72), 4)])
    fives = np.column_stack([four, sum(truth) - four.sum(axis=1)])
    fives = fives[fives[:, 4] >= fives[:, 3]]
    misses = np.abs(known - gammaln(fives + 1).sum(axis=1) - model.summary().log_likelihood)
    n_candidates = (misses < (0.005 if is_protected else 1e-7)).sum()
    assert n_candidates >= 5 if is_protected else n_candidates == 1


def test_a_sites_own_intercept_stays_there():
    frame = visits(600, n_sites=3)
    with pytest.raises(hr.PolicyError, match="allow_site_folds"):
        hr.LinearRegression(random_intercept=True).fit(guarded(frame[["age", "amount"]]), "amount")
    policy = hr.Policy(allow_site_folds=True)
    sites = by_site(frame, [*COLUMNS, "amount"], policy=policy)
    with sites.observe() as view:
        model = hr.LinearRegression(random_intercept=True).fit(sites, "amount")
    heads = [model.model_.head, *(message.head for message in view.messages(Fitted))]
    assert len(heads) == 4 and not any(head.own_intercept for head in heads)
    own = model.at_site("site1")
    shift = own.summary().parameters["own_intercept"]
    assert np.allclose(own.predict(frame) - model.predict(frame), shift) and abs(shift) > 1
    assert own.model_.digest() == model.model_.digest()
    small = by_site(
        frame.assign(site=frame.site.where(frame.index > 5, 9)),
        ["age", "amount"],
        policy=policy,
    )
    with pytest.raises(hr.PolicyError, match="each site must have at least 20 rows"):
        model.fit(small, "amount")
