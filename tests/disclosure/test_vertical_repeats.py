"""What a party gains by repeating a vertical job with other settings, and what stops it."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq, least_squares
from scipy.special import expit

import hedgerow as hr
from hedgerow.data.read import read_table
from hedgerow.disclosure.draws import SIMULATED_SECRET, split_rows, with_units
from hedgerow.federation.floor import Floor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
N = 600
RNG = np.random.default_rng(0)
CELLS = pd.DataFrame({name: RNG.choice(list("abc"), N) for name in ("job", "town")})
Y = (RNG.random(N) < 0.15 + 0.3 * (CELLS.job == "a") + 0.3 * (CELLS.town == "b")).to_numpy() * 1


def federation(policy, partner=CELLS, y=Y):
    by_site = {"bank": pd.DataFrame({"y": y}), "telco": partner}
    by_site = {site: own.assign(id=range(N)) for site, own in by_site.items()}
    return hr.simulate(by_site, id="id", policy=policy)


def positives_by_cell(fits):
    """The partner's estimate, from each fit's score equations, and the truth."""
    columns = fits[0][2].design.matrix(read_table(CELLS))
    cells, cell_of, sizes = np.unique(columns, axis=0, return_inverse=True, return_counts=True)
    terms = [cells @ part.head.coefficients[0] for _, _, part in fits]
    design = np.column_stack([np.ones(len(cells)), cells]).T

    def solve(intercepts):
        left, right = [], []
        for (weight, ridge, part), term, intercept in zip(fits, terms, intercepts, strict=True):
            p = expit(term + intercept)
            left.append(design * (weight * (1 - p) + p))
            right.append(design @ (sizes * p) + ridge * np.r_[0, part.head.coefficients[0]])
        left, right = np.vstack(left), np.concatenate(right)
        counts = np.linalg.lstsq(left, right, 1e-9)[0]
        return counts, left @ counts - right

    def start(weight, term):
        share = weight * Y.mean() / (weight * Y.mean() + 1 - Y.mean())
        return brentq(lambda b: sizes @ expit(term + b) - share * N, -20, 20)

    starts = [start(fit[0], term) for fit, term in zip(fits, terms, strict=True)]
    intercepts = least_squares(lambda b: solve(b)[1], starts, xtol=1e-14, ftol=1e-14).x
    return np.rint(solve(intercepts)[0]), np.bincount(cell_of.ravel(), Y)


@pytest.mark.parametrize(
    "jobs",
    [[(1, 1), (3, 1), (0.3, 5), (8, 20)], [(4, 1), (4, 10), (4, 30), (4, 100)]],
    ids=["class weights", "penalties under one class weighting"],
)
@pytest.mark.parametrize("is_safe", [True, False], ids=["as built", "control"])
def test_class_weights_do_not_show_the_positives_of_each_cell(jobs, is_safe):
    sites, fits = federation(hr.Policy(min_rows_per_parameter=10 * is_safe)), []
    for weight, ridge in jobs:
        model = hr.LogisticRegression(
            C=1 / ridge, class_weight={1: weight} if weight != 1 else None
        )
        if is_safe and fits:
            with pytest.raises(hr.PolicyError, match="must be the only one"):
                model.fit(sites, "y")
        else:
            fits.append((weight, ridge, model.fit(sites, "y").model_.parts["telco"]))
    estimate, truth = positives_by_cell(fits)
    assert (estimate == truth).mean() < 0.5 if is_safe else (estimate == truth).all()


def test_a_fit_with_class_weights_can_be_repeated():
    sites = federation(hr.Policy())
    first, second = (hr.LogisticRegression(class_weight="balanced").fit(sites, "y") for _ in "12")
    np.testing.assert_allclose(first.open().coef_, second.open().coef_, atol=1e-4)


@pytest.mark.parametrize("is_safe", [True, False], ids=["as built", "control"])
def test_penalties_do_not_show_the_label_holders_column_in_each_cell(is_safe):
    """The partner is even given the label holder's coefficients, which it could search for."""
    rng = np.random.default_rng(1)
    cells = pd.DataFrame({name: rng.choice(list("abcd"), N) for name in "pq"})
    flag = (rng.random(N) < 0.4) * 1
    y = rng.random(N) < expit(2 * flag - 2 + 1.5 * (cells.p == "a") + (cells.q == "b"))
    by_site = {"bank": pd.DataFrame({"y": y, "flag": flag}), "telco": cells}
    by_site = {site: own.assign(id=range(N)) for site, own in by_site.items()}
    sites = hr.simulate(by_site, id="id", policy=hr.Policy(min_rows_per_parameter=10 * is_safe))
    left, right = [], []
    for number, ridge in enumerate([0.5, 3, 10, 20, 40, 100]):
        model = hr.LogisticRegression(C=1 / ridge)
        if is_safe and number >= 2:
            with pytest.raises(hr.PolicyError, match="may have two penalties"):
                model.fit(sites, "y")
            continue
        part = model.fit(sites, "y").model_.parts["telco"]
        columns = part.design.matrix(read_table(cells))
        _, first, cell_of, sizes = np.unique(columns, True, True, True, axis=0)
        design = np.column_stack([np.ones(len(first)), columns[first]]).T
        low, high = (model.open().predict_proba(cells.assign(flag=k))[first, 1] for k in (0, 1))
        left.append(np.hstack([design * (high - low), -np.eye(len(design))]))
        right.append(-design @ (sizes * low) - ridge * np.r_[0, part.head.coefficients[0]])
    estimate = np.linalg.lstsq(np.vstack(left), np.concatenate(right))[0][: len(first)]
    exact = np.rint(estimate) == np.bincount(cell_of.ravel(), flag)
    assert exact.mean() < 0.5 if is_safe else exact.all()


LEVELS = pd.DataFrame({"level": np.repeat(list("zcba"), [1, 25, 200, N - 226])})
AMOUNTS = RNG.normal(size=N)


@pytest.mark.parametrize("is_vertical", [True, False], ids=["vertical", "horizontal"])
def test_a_job_cannot_move_the_threshold_for_merging_levels(is_vertical):
    """Row 0 joins one level at 20 and another at 26, so two fits differ by that row."""

    def columns(policy, minimum):
        model = hr.LinearRegression(min_samples_leaf=minimum)
        if is_vertical:
            design = (
                model.fit(federation(policy, LEVELS, AMOUNTS), "y").model_.parts["telco"].design
            )
        else:
            parts = [LEVELS.assign(y=AMOUNTS)[k::3] for k in range(3)]
            design = model.fit(hr.simulate(parts, policy=policy), "y").model_.design
        return design.matrix(read_table(LEVELS))

    def leverage(*designs):
        both = np.column_stack([np.ones(N), *designs])
        return both[0] @ np.linalg.pinv(both, 1e-9)[:, 0]

    assert leverage(columns(None, 20), columns(None, 26)) > 0.999
    assert leverage(columns(hr.Policy(), 20)) < 0.05
    with pytest.raises(hr.PolicyError, match="which a job cannot raise"):
        columns(hr.Policy(), 26)


@pytest.mark.parametrize("way", ["share", "validation", "sample_weight"])
@pytest.mark.parametrize("is_safe", [True, False], ids=["as built", "control"])
def test_fits_with_and_without_some_rows_do_not_show_a_categorys_lone_member(way, is_safe):
    """A category's residuals add up to its partner's terms. So two fits differ by the terms of the
    rows held back, once the categories with none have given the ratio of the partner's slopes."""
    rng, n = np.random.default_rng(2), 2000
    town = np.minimum(np.arange(n) // 25, 20)
    age = rng.normal(size=n)
    own = pd.DataFrame({"id": range(n), "town": [f"t{k}" for k in town]})
    own["y"] = age + rng.normal(size=n)
    units = with_units(read_table(own), SIMULATED_SECRET, "bank", ["id"])
    held = split_rows(units, Floor(20, is_safe), share=0.05).validates
    roles = {"validation": 0.05}
    if way != "share":
        own["r"], roles = held if way == "validation" else 1.0 * ~held, {way: "r"}
    by_site = {"bank": own, "telco": pd.DataFrame({"id": range(n), "age": age})}
    sites = hr.simulate(by_site, id="id", policy=hr.Policy() if is_safe else None)

    def totals(rows, **roles):
        part = hr.LinearRegression().fit(sites, "y", **roles).model_.parts["bank"]
        return np.bincount(town, rows * (own.y - part.scores(read_table(own))[0]))

    whole, sizes = totals(1, drop=["r"] * ("r" in own)), np.bincount(town, held)
    if is_safe and way != "share":
        with pytest.raises(hr.PolicyError, match="weigh the rows alike"):
            totals(~held, **roles)
        return
    rest = totals(~held, **roles)
    read = whole - np.median((whole / rest)[sizes == 0]) * rest
    truth, is_alone = np.bincount(town, held * age), sizes == 1
    assert is_alone.sum() >= 3
    assert (abs(np.corrcoef(read[is_alone], truth[is_alone])[0, 1]) > 0.9999) != is_safe
    if is_safe:
        assert totals(1, **roles) == pytest.approx(whole, abs=1e-4)


TOWN = np.minimum(np.arange(2000) // 25, 40)
AGE = np.random.default_rng(3).normal(size=len(TOWN))
REFUSED = {True: partial(pytest.raises, hr.PolicyError, match="the rows alike"), False: nullcontext}


def towns(is_safe, **columns):
    """Forty towns of 25 people and a large one, and a partner with one column."""
    own = pd.DataFrame({"id": range(len(TOWN)), "town": [f"t{k:02}" for k in TOWN], **columns})
    by_site = {"bank": own, "telco": own[["id"]].assign(age=AGE)}
    policy = hr.Policy(min_rows_per_parameter=10 * is_safe)
    return hr.simulate(by_site, id="id", policy=policy), read_table(own)


def lone_members_read(first, second, marked):
    """Each has a figure for every town, and they agree but for the `marked` rows' terms."""
    sizes = np.bincount(TOWN, marked)
    line = np.polyfit(second[sizes == 0], first[sizes == 0], 1)
    read, truth = first - np.polyval(line, second), np.bincount(TOWN, marked * AGE)
    return abs(np.corrcoef(read[sizes == 1], truth[sizes == 1])[0, 1])


@pytest.mark.parametrize("label", ["y", "z"], ids=["the same label", "another"])
@pytest.mark.parametrize("is_safe", [True, False], ids=["as built", "control"])
def test_least_squares_after_class_weights_does_not_show_a_towns_lone_positive(label, is_safe):
    y = (np.random.default_rng(4).random(len(TOWN)) < expit(0.3 * AGE - 3)) * 1
    (sites, own), ridge = towns(is_safe, y=y, z=y), 3000
    model = hr.LogisticRegression(C=1 / ridge, class_weight={1: 2}).fit(sites, "y", drop="z")
    with REFUSED[is_safe]():
        plain = hr.LinearRegression().fit(sites, label, drop=list({"y", "z"} - {label}))
    if is_safe:
        return
    part = model.model_.parts["bank"]
    p, columns = expit(part.scores(own)[0]), np.c_[np.ones(len(y)), part.design.matrix(own)]
    penalties = np.linalg.solve(columns[::25][:41].T, ridge * np.r_[0, part.head.coefficients[0]])
    weighted = (np.bincount(TOWN, (1 + y) * (y - p)) - penalties) / (p * (1 - p))[::25][:41]
    sums = np.bincount(TOWN, y - plain.model_.parts["bank"].scores(own)[0])
    assert lone_members_read(weighted, sums, y) > 0.99


@pytest.mark.parametrize("is_safe", [True, False], ids=["as built", "control"])
def test_fits_with_and_without_an_offset_do_not_show_a_towns_lone_short_stay(is_safe):
    rng = np.random.default_rng(5)
    is_short = rng.random(len(TOWN)) < 0.04
    offsets = np.log(0.5) * is_short
    y = rng.poisson(np.exp(1 + 0.15 * AGE + offsets))
    sites, own = towns(is_safe, y=y, stay=offsets)

    def ratios(taken_off, **roles):
        part = hr.PoissonRegressor().fit(sites, "y", **roles).model_.parts["bank"]
        return np.bincount(TOWN, y) / np.bincount(TOWN, np.exp(part.scores(own)[0] - taken_off))

    first = ratios(offsets, offset="stay")
    with REFUSED[is_safe]():
        assert lone_members_read(first, ratios(0, drop="stay"), is_short) > 0.95
    with REFUSED[is_safe]():
        hr.LinearRegression().fit(sites, "y", offset="stay")


def test_an_offset_under_squared_loss_weighs_no_rows():
    sites, _ = towns(True, y=AGE + AGE[::-1], before=np.sin(TOWN + AGE))
    for roles in ({"offset": "before"}, {"drop": "before"}):
        assert hr.LinearRegression().fit(sites, "y", **roles).n_rows_ == len(TOWN)


def test_another_label_does_not_permit_other_training_rows():
    bank = pd.DataFrame({"y": Y, "z": Y[::-1], "held": np.arange(N) % 3 == 0})
    by_site = {"bank": bank.assign(id=range(N)), "telco": CELLS.assign(id=range(N))}
    sites = hr.simulate(by_site, id="id", policy=hr.Policy())
    hr.LinearRegression().fit(sites, "y", drop=["z", "held"])
    assert hr.LinearRegression().fit(sites, "z", drop=["y", "held"]).n_rows_ == N
    with pytest.raises(hr.PolicyError, match="weigh the rows alike"):
        hr.LinearRegression().fit(sites, "z", drop="y", validation="held")


@pytest.mark.parametrize("kind", [hr.LinearRegression, hr.LogisticRegression, hr.PoissonRegressor])
def test_the_validation_loss_is_still_that_of_a_fit_without_the_blocks(kind):
    units = read_table(pd.DataFrame({"id": range(N)}))
    units = with_units(units, SIMULATED_SECRET, "bank", ["id"])
    held = split_rows(units, Floor(20, True), share=0.3).validates
    by_site = {"bank": pd.DataFrame({"y": Y, "held": held}), "telco": CELLS}
    sites = hr.simulate({site: own.assign(id=range(N)) for site, own in by_site.items()}, id="id")
    expected = kind().fit(sites, "y", validation="held").validation_metrics_
    model = kind(validation_fraction=0.3).fit(federation(hr.Policy()), "y")
    assert model.validation_metrics_ == pytest.approx(expected, rel=1e-4)
    assert model.n_rows_ == N and "fitted to all rows" in " ".join(model.notes_)
