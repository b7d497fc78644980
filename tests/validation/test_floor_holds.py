"""No table of a validation shows a cell under the floor, alone or less another."""

from itertools import combinations, product

import msgspec
import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.protocols.horizontal import scored_rows, validation
from tests.validation.oracles import POLICY, cohort, fitted, hospitals

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MODEL = fitted()


def counts_above(result, group):
    """From a decision curve, the (non-cases, cases) above each threshold that an analyst who knows
    the scores can work out. That is the rows above it, and one equation."""
    points = [point for point in result.decision_curve if point.group == group]
    return {point.threshold: point.net_benefit for point in points}


def cells(result, rows, by):
    """Every count that follows from the tables: for any union of groups whose counts above two
    thresholds are known, directly or as the whole less the other groups."""
    risks, groups = MODEL.predict_proba(rows)[:, 1], result.groups
    known = {group: {0.0, 1.0, *counts_above(result, group)} for group in [None, *groups]}
    for group in known:  # the calibration curve's edges, from its bins' sizes
        own = np.sort(risks if group is None else risks[rows[by] == group])
        sizes = np.cumsum([p.rows for p in result.calibration_curve if p.group == group])[:-1]
        for size in sizes:
            assert any(own[size - 1] < threshold < own[size] for threshold in known[group])
    for size in range(1, len(groups) + 1):
        for union in combinations(groups, size):
            others = [known[group] for group in groups if group not in union]
            edges = set.intersection(*map(known.get, union)) | known[None].intersection(*others)
            chosen = rows[by].isin(union)
            for label in (0, 1):
                yield from np.histogram(risks[chosen & (rows.y == label)], sorted(edges))[0]


def unrelated_edges(below, fewest, allowed):
    """Each set of rows keeps to the floor, and takes no notice of the others."""
    merged = validation.validation.merged_edges
    everywhere = [np.union1d(edges, [0, below.shape[1] - 1]) for edges in allowed]
    return [merged(own, np.max(fewest), e) for own, e in zip(below, everywhere, strict=True)]


@pytest.mark.parametrize("is_control", [True, False], ids=["control", "protected"])
def test_groups_and_curves_leave_no_small_cell(is_control, monkeypatch):
    if is_control:
        monkeypatch.setattr(validation, "_nested", unrelated_edges)
    smallest = []
    for seed, by in product(range(2), ["ward", "sex"]):
        rows = cohort(2500, seed, -0.5)
        result = MODEL.validate(hospitals(rows, MODEL, groups=[by]), by=by)
        assert {point.group for point in result.decision_curve} == {None, *rows[by]}
        smallest.append(min(cells(result, rows, by)))
    assert (min(smallest) < 20) == is_control


@pytest.mark.parametrize("min_leaf", [1, 20], ids=["control", "protected"])
def test_the_accuracy_less_the_curve_leaves_no_few_rows(min_leaf):
    rows, policy = cohort(3000, 5), msgspec.structs.replace(POLICY, min_leaf=min_leaf)
    result = MODEL.validate(hospitals(rows, MODEL, policy))
    risks = MODEL.predict_proba(rows)[:, 1]
    between = [
        abs((risks > p.threshold).sum() - (risks > 0.5).sum()) for p in result.decision_curve
    ]
    assert any(0 < n < 20 for n in between) == (min_leaf == 1)


def test_the_coordinator_gets_no_total_beyond_the_plain_metrics():
    sites = hospitals(cohort(900), MODEL)
    with sites.observe() as view:
        MODEL.validate(sites, by="sex")
    (means,), (bands, _) = view.totals()
    assert len(means) == 3 and bands.sum(axis=1).min() >= 20


def test_a_group_with_few_cases_is_merged():
    rows = cohort(1200, 6)
    rows.loc[(rows.ward == "west") & (rows.y == 1) & (rows.index > 100), "y"] = 0
    result = MODEL.validate(hospitals(rows, MODEL, groups=["ward"]), by="ward")
    assert result.groups == ["east", "north or west"]
    assert "merged" in " ".join(result.notes)
    assert MODEL.evaluate(rows, by="ward")["west"]["events"] < 20  # one's own table
    with pytest.raises(hr.PolicyError, match="two or more groups"):
        MODEL.evaluate(hospitals(rows[rows.ward != "north"], MODEL, groups=["ward"]), by="ward")


def test_two_groupings_that_differ_by_a_few_rows_are_refused():
    rows = cohort(900).assign(gender=lambda rows: rows.sex.where(rows.index > 3, "f"))
    with pytest.raises(hr.PolicyError, match="another declared column"):
        MODEL.evaluate(hospitals(rows, MODEL, groups=["sex", "gender"]), by="sex")


@pytest.mark.parametrize("is_control", [True, False], ids=["control", "protected"])
def test_the_whole_less_a_subset_gives_no_exact_cell(is_control, monkeypatch):
    """A tree's few scores give both curves the same edges."""
    if is_control:
        monkeypatch.setattr(validation, "_most_noise", lambda _: 0)
    tree, rows = fitted(hr.TreeClassifier(max_depth=3, min_samples_leaf=60)), cohort(6000, 7)
    rows["old"] = (rows.index < 40) * 1
    sites = hospitals(rows, tree, subsets={"young": "old = 0"})
    whole, young = (tree.validate(sites, subset=name) for name in (None, "young"))
    assert "events" not in young.metrics()
    old, n_right = rows[:40], []
    for threshold in counts_above(whole, None).keys() & counts_above(young, None).keys():
        found = (
            6000 * counts_above(whole, None)[threshold]
            - 5960 * counts_above(young, None)[threshold]
        )
        treated = old.y[tree.predict_proba(old)[:, 1] > threshold]
        n_right.append(abs(found - np.where(treated, 1, threshold / (threshold - 1)).sum()) < 0.01)
    assert len(n_right) >= 4
    assert all(n_right) if is_control else np.mean(n_right) < 0.5


def test_a_group_that_is_nearly_a_subset_is_refused():
    rows = cohort(900).assign(n=np.arange(900))
    sites = hospitals(rows, MODEL, subsets={"most_women": "sex = 'f' AND n > 5"})
    with pytest.raises(hr.PolicyError, match="or from a subset"):
        MODEL.evaluate(sites, by="sex")


@pytest.mark.parametrize("is_control", [True, False], ids=["control", "protected"])
@pytest.mark.parametrize("lost", ["blank", "undefined", "in a group", "at a site", "by a subset"])
@pytest.mark.slow
def test_two_evaluations_do_not_differ_by_one_row(lost, is_control, monkeypatch):
    """The first row is a woman's, at the first site. Where others are lost too, they are not."""
    if is_control:
        monkeypatch.setattr(scored_rows, "draw_rows", lambda *_: ([False], None))
    rows = cohort(900).assign(c=1.0)
    rows.loc[0, "sex"], by, subset = "f", {"in a group": "sex", "at a site": "site"}.get(lost), None
    others = rows.index[(rows.sex == "m") & (rows.index % 3 == 1)][:40]
    if lost == "by a subset":
        by, subset = "sex", "kept"
    rows.loc[[0, *others[: 40 * bool(by)]], "c"] = -1 if lost == "undefined" else np.nan
    training = cohort(800, 99).assign(c=np.linspace(0.5, 2, 800))
    part = MODEL if subset else hr.LogisticRegression(formula="y ~ a + log(c)").fit(training)
    sites = hospitals(rows, [MODEL, part], subsets={"kept": "c > 0"} if subset else {})
    results = [MODEL.validate(sites, by=by), part.validate(sites, by=by, subset=subset)]
    group = {"sex": "f", "site": sites.names[0]}.get(by)
    whole, fewer = (result.metrics(group)["rows"] for result in results)
    assert whole - fewer == 1 if is_control else 20 <= whole - fewer <= 23
    assert "at random" in " ".join(results[1].notes)


def test_a_formula_is_evaluated_on_the_rows_that_it_was_fitted_to():
    for n_blanks in (3, 80):
        rows = cohort(900).assign(b=lambda rows: rows.b.where(rows.index >= n_blanks))  # noqa: B023
        sites = hospitals(rows)
        model = hr.LogisticRegression(formula="y ~ a + b").fit(sites)
        found = model.evaluate(sites)
        assert found["rows"] == model.model_.record.rows
        assert found["calibration_slope"] == pytest.approx(1, abs=0.002)
    assert sum(group["rows"] for group in model.evaluate(sites, by="sex").values()) == 820


def test_sites_are_named_only_with_every_sites_consent():
    parts = {name: cohort(300, seed)[["a", "b", "y"]] for seed, name in enumerate("pqr")}
    policies = dict.fromkeys("pq", POLICY) | {"r": hr.Policy(actions=("train", "evaluate"))}
    with pytest.raises(hr.PolicyError, match="allow_site_folds"):
        hr.leave_site_out(hr.LogisticRegression(), hr.simulate(parts, policy=policies), "y")


@pytest.mark.parametrize("is_control", [True, False], ids=["control", "protected"])
@pytest.mark.slow
def test_the_total_less_the_sites_shows_no_small_site(is_control, monkeypatch):
    if is_control:
        monkeypatch.setattr(validation, "_withheld", lambda counts, n: counts.min(axis=1) < n)
    sizes = {"p": (400, 0), "q": (300, 0), "r": (200, 0), "s": (100, -3)}
    parts = {n: cohort(size, size, shift)[["a", "b", "y"]] for n, (size, shift) in sizes.items()}
    result = hr.leave_site_out(hr.LogisticRegression(), hr.simulate(parts, policy=POLICY), "y")
    shown = sum(result.sites.metrics(name)["events"] for name in result.sites.groups)
    assert (pd.concat(parts).y.sum() - shown < 20) == is_control
    assert is_control or (result.sites.groups == ["p", "q"] and "'r', 's'" in result.notes[-1])


@pytest.mark.slow
@pytest.mark.parametrize("min_leaf", [1, 20], ids=["control", "protected"])
def test_a_sites_totals_do_not_name_the_labels_of_a_small_set(min_leaf):
    """The site knows every score. It lists all labellings that fit the sum of the cases' scores,
    by meeting in the middle, and takes the one that best fits the other sums too."""
    rows = cohort(40, 8).assign(y=np.random.default_rng(0).permutation(40) % 2)
    sites = hospitals(rows, MODEL, msgspec.structs.replace(POLICY, min_leaf=min_leaf))
    with sites.observe("site1") as view:
        MODEL.evaluate(sites)
    seen = np.array(
        [float(x) for (part, *_) in view.totals() if isinstance(part, list) for x in part]
    )
    scores, risks = MODEL.decision_function(rows), MODEL.predict_proba(rows)[:, 1]
    scaled, truth = (scores - scores.mean()) / scores.std(), rows.y.to_numpy()

    def sums(labels):
        losses, squares = np.logaddexp(0, scores) - labels * scores, (labels - risks) ** 2
        ratio = labels.sum(axis=-1, keepdims=True) / risks.sum()
        spreads = [((t - t.mean(axis=-1, keepdims=True)) / 40) ** 2 for t in (losses, squares)]
        others = [(labels - risks) * scaled, ((labels - ratio * risks) / risks.sum()) ** 2]
        return np.array([losses, squares, *spreads, *others]).sum(axis=-1).T

    # Which total is which is no secret, so the true sums may serve to find them.
    found = seen[np.abs(seen[:, None] - sums(truth)).argmin(axis=0)]
    noise = np.abs(found - sums(truth)) + 1e-12  # and the site is told how far off each is
    halves = np.arange(1 << 20)[:, None].astype(np.uint32) >> np.arange(20, dtype=np.uint32) & 1
    first, second = (halves @ (scores[at : at + 20] + 1000) for at in (0, 20))
    order = np.argsort(second)
    wanted = np.logaddexp(0, scores).sum() - found[0] + 20_000 - first
    places = np.searchsorted(second[order], wanted - 1e-10).clip(max=len(order) - 1)
    near = np.argsort(np.abs(second[order][places] - wanted))[:20_000]
    candidates = np.hstack([halves[near], halves[order[places[near]]]]).astype(float)
    best = candidates[(((sums(candidates) - found) / noise) ** 2).sum(axis=1).argmin()]
    right = np.mean(best == truth)
    assert right == 1 if min_leaf == 1 else right < 0.85


def test_sites_are_groups_only_with_consent_and_small_ones_are_merged():
    parts = {"p": cohort(400), "q": cohort(200, 1), "r": cohort(100, 2, -3)}
    found = MODEL.evaluate(hr.simulate(parts, policy=POLICY, models=MODEL), by="site")
    assert {name: each["rows"] for name, each in found.items()} == {"p": 400, "q or r": 300}
    usual = hr.Policy(actions=("evaluate",))
    with pytest.raises(hr.PolicyError, match="allow_site_folds"):
        MODEL.evaluate(hr.simulate(parts, policy=usual, models=MODEL), by="site")
    with pytest.raises(hr.PolicyError, match="does not declare 'site'"):
        MODEL.evaluate(hospitals(cohort(300).assign(site="lung"), MODEL), by="site")
