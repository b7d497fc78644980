import json
import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog
from scipy.stats import chi2_contingency

import hedgerow as hr
from hedgerow.disclosure import tables as module
from hedgerow.federation.floor import Floor
from hedgerow.federation.messages import Message
from hedgerow.statistics import crosstab
from tests.deployment.consortium import hedgerow
from tests.helpers import scatter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
POLICY = hr.Policy(actions=("stats",))
SCHEMA = {
    "columns": {
        "ward": {"categories": ["east", "icu", "west"]},
        "ill": {"categories": ["no", "yes"]},
        "stage": {"range": [1, 4]},
        "dose": {"range": [0, 1000]},
    }
}


def visits(n=3000):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "ward": random.choice(["east", "icu", "west", None], n),
            "ill": random.choice(["no", "yes"], n),
            "smoker": random.random(n) < 0.3,
            "stage": random.choice([1, 2, 3, 4, np.nan], n),
            "dose": random.gamma(2, size=n),
            "patient": np.arange(n),
        }
    )


def with_counts(counts):
    """A table whose columns a and b have these counts."""
    counts = np.array(counts)
    a, b = np.indices(counts.shape).reshape(2, -1).repeat(counts.ravel(), axis=1)
    return pd.DataFrame({"a": [f"a{i}" for i in a], "b": [f"b{j}" for j in b]})


def sites_of(frame, policy=POLICY, **options):
    return hr.simulate([frame[start::3] for start in range(3)], policy=policy, **options)


def as_array(table):
    return np.array(table.counts, float)


def by_pandas(frame, index, columns):
    def labels(column):
        text = column.astype(str).str.lower().str.removesuffix(".0")
        return text.where(column.notna(), "(blank)")

    return pd.crosstab(labels(frame[index]), labels(frame[columns]))


def feasible_range(published, margins, cell):
    """The least and the most rows that a cell can have, by linear programming."""
    n, m = published.shape
    equations = np.vstack([np.kron(np.eye(n), np.ones(m)), np.kron(np.ones(n), np.eye(m))])
    bounds = [(0, None) if np.isnan(count) else (count, count) for count in published.ravel()]
    goal = np.arange(n * m) == np.ravel_multi_index(cell, (n, m))
    return tuple(
        round(sign * linprog(sign * goal, A_eq=equations, b_eq=margins, bounds=bounds).fun)
        for sign in (1, -1)
    )


@pytest.mark.parametrize(
    "names", [("ward", "ill"), ("ill", "ward"), ("stage", "smoker"), ("ward", "stage")]
)
def test_counts_are_those_of_pandas(names):
    frame = visits()
    table, expected = hr.crosstab(scatter(frame), *names), by_pandas(frame, *names)
    found = table.to_frame()
    assert found.shape == expected.shape
    pd.testing.assert_frame_equal(found, expected.loc[found.index, found.columns], False)
    assert (table.notes, table.noise) == ([], 0)
    assert hr.crosstab(frame, *names) == table


def test_numbers_are_in_order_and_blanks_last():
    frame = visits().replace({"stage": {4: 10}})
    assert hr.crosstab(frame, "STAGE", "ill").index == ["1", "2", "3", "10", "(blank)"]


def test_a_value_that_is_written_like_a_label_has_a_line_of_its_own():
    frame = visits().replace({"ward": {"icu": "(blank)"}})
    assert hr.crosstab(frame, "ward", "ill").index == ["(blank)", "east", "west", "((blank))"]


def test_sites_may_write_flags_differently_and_have_other_columns():
    frame = visits()
    parts = [frame[:900], frame[900:].assign(ill=frame.ill == "yes", extra=1)]
    found = hr.crosstab(hr.simulate(parts), "ward", "ill")
    assert found.counts == hr.crosstab(frame, "ward", "ill").counts


def test_a_floor_of_one_shows_every_cell():
    counts = [[0, 3], [1, 50]]
    sites = sites_of(with_counts(counts), hr.Policy(actions=("stats",), min_leaf=1))
    table = hr.crosstab(sites, "a", "b")
    assert table.counts == counts
    assert [note[:25] for note in table.notes] == ["Some cells expect under 5"]


def test_rare_values_are_pooled():
    frame = with_counts([[100, 100], [60, 60], *[[8, 8]] * 4])
    table = hr.crosstab(scatter(frame), "a", "b")
    assert (table.index, table.counts[-1]) == (["a0", "a1", "(other)"], [32, 32])
    assert "(other) holds the values of under 20 rows" in repr(table)


def test_a_few_rare_rows_join_the_category_that_stats_withholds():
    frame = with_counts([[100, 100], [60, 60], [80, 80], [3, 2]])
    assert hr.crosstab(frame, "a", "b").counts == [[100, 100], [63, 62], [80, 80]]
    assert list(hr.stats(sites_of(frame)).columns["a"].categories) == ["a0", "a2"]


@pytest.mark.parametrize("is_protected", [True, False], ids=["protected", "control"])
def test_no_small_cell_follows_from_the_margins_that_stats_gives(is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(module, "suppressed", lambda is_small, _counts: is_small)
    frame = with_counts([[3, 80, 90], [70, 60, 50], [90, 40, 200]])
    sites = scatter(frame)  # with no noise, which would only help
    columns = hr.stats(sites).columns
    margins = [n for name in "ab" for _, n in sorted(columns[name].categories.items())]
    table = hr.crosstab(sites, "a", "b")
    least, most = feasible_range(as_array(table), margins, (0, 0))
    assert (least == 0 and most >= 20) if is_protected else least == most == 3
    assert np.isnan(as_array(table)).sum() == (4 if is_protected else 1)
    assert "suppressed" in table.notes[0]


@pytest.mark.parametrize("seed", range(4))
def test_every_small_cell_could_be_empty_or_reach_the_floor(seed):
    random, n_tested = np.random.default_rng(seed), 0
    while n_tested < 40:
        scales = np.outer(*(random.lognormal(1.8, 0.8, n) for n in random.integers(2, 7, 2)))
        counts = random.poisson(scales * random.lognormal(0, 0.7, scales.shape))
        margins = np.concatenate([counts.sum(axis=1), counts.sum(axis=0)])
        is_hidden = module.suppressed(counts < 20, counts) if margins.min() >= 20 else np.True_
        for cell in () if is_hidden.all() else np.argwhere(counts < 20):
            least, most = feasible_range(np.where(is_hidden, np.nan, counts), margins, cell)
            assert least == 0 and most >= 20, counts
            n_tested += 1


def test_none_and_too_few_look_alike():
    def seen(n_in_cell, n_rare, n_blank):
        frame = with_counts([[n_in_cell, 80, 90], [170, 160, 150], [290, 240, 200], [n_rare, 0, 0]])
        frame = pd.concat([frame, pd.DataFrame({"a": [None] * n_blank, "b": ["b1"] * n_blank})])
        table = hr.crosstab(sites_of(frame), "a", "b")
        return table.index, table.columns, np.isnan(as_array(table)).tolist(), table.notes

    assert seen(0, 0, 0) == seen(19, 0, 0) == seen(1, 7, 0) == seen(0, 0, 12)


def test_a_transposed_or_repeated_table_shows_nothing_new():
    sites = sites_of(with_counts([[3, 50, 50], [50, 50, 50], [50, 50, 50]]))
    table = hr.crosstab(sites, "a", "b")
    assert hr.crosstab(sites, "a", "b") == table
    np.testing.assert_array_equal(as_array(hr.crosstab(sites, "b", "a")).T, as_array(table))


def test_where_the_floor_binds_counts_have_a_little_noise_and_reach_it():
    counts = np.full((8, 8), 20) + 40 * np.eye(8, dtype=int)
    with pytest.warns(UserWarning, match="noise with a standard deviation of 2.5"):
        found = as_array(hr.crosstab(sites_of(with_counts(counts)), "a", "b"))
    assert found.min() == 20
    assert 0 < np.abs(found - counts).max() < 12


@pytest.mark.parametrize("is_protected", [True, False], ids=["protected", "control"])
def test_tables_on_a_subset_and_the_whole_do_not_differ_by_a_small_cell(is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(module, "_NOISE_SHARE", 0)
    outside = np.random.default_rng(0).integers(1, 4, (6, 6))
    parts = with_counts(np.full((6, 6), 60)).assign(age=50), with_counts(outside).assign(age=10)
    sites = sites_of(pd.concat(parts), study={"subsets": {"adults": "age >= 18"}})
    whole, adults = (as_array(hr.crosstab(sites, "a", "b", subset=s)) for s in (None, "adults"))
    share_recovered = (whole - adults == outside).mean()
    assert share_recovered < 0.3 if is_protected else share_recovered == 1


def test_equal_cells_do_not_show_that_nobody_is_outside_a_subset():
    outside = np.diag([5] * 6)
    parts = with_counts(np.full((6, 6), 60)).assign(age=50), with_counts(outside).assign(age=10)
    sites = sites_of(pd.concat(parts), study={"subsets": {"adults": "age >= 18"}})
    whole, adults = (as_array(hr.crosstab(sites, "a", "b", subset=s)) for s in (None, "adults"))
    assert (whole == adults)[outside == 0].mean() < 0.4


def test_a_coordinating_sites_rows_do_not_count():
    own, other = with_counts(np.full((3, 3), 50)), with_counts([[2, 30, 30], *[[30] * 3] * 2])
    policy = hr.Policy(actions=("stats",), allow_coordinating_site=True)
    sites = hr.simulate({"hub": own, "leeds": other, "york": other}, policy=policy)
    assert hr.crosstab(sites, "a", "b").counts[0][0] is not None
    for site in sites.sites.values():
        site.coordinating_site = "hub"
    assert hr.crosstab(sites, "a", "b").counts[0][0] is None


def test_the_coordinator_learns_no_total_and_no_other_column():
    sites = sites_of(visits())
    with sites.observe() as view:
        hr.crosstab(sites, "ward", "ill")
    assert not view.totals()
    assert "smoker" not in repr(view.messages(Message))


@pytest.mark.parametrize(
    ("options", "column", "error", "words"),
    [
        ({"policy": hr.Policy()}, "ill", hr.PolicyError, 'adding "stats" to actions'),
        (
            {"policy": hr.Policy(actions=("stats",), forbidden_columns=("ill",))},
            "ill",
            hr.PolicyError,
            "'ill' is in forbidden_columns",
        ),
        ({"study": {"person": "patient"}}, "patient", hr.PolicyError, "is the person"),
        ({}, "dose", hr.PolicyError, "needs two values with 20 rows"),
        ({"policy": None}, "dose", hr.DataError, "derive bands"),
        ({}, "absent", hr.DataError, "no column 'absent'"),
        ({}, "WARD", hr.SettingError, "two different columns"),
    ],
)
def test_refusals(options, column, error, words):
    with pytest.raises(error, match=words):
        hr.crosstab(sites_of(visits(), **options), "ward", column)


def test_other_forbidden_columns_are_no_obstacle_and_tables_count_against_the_quota():
    policy = hr.Policy(actions=("stats",), forbidden_columns=("dose",), max_fits=1)
    sites = sites_of(visits(), policy)
    hr.crosstab(sites, "ward", "ill")
    with pytest.raises(hr.PolicyError, match="quota"):
        hr.crosstab(sites, "ward", "smoker")


@pytest.mark.parametrize("names", [("ward", "ill"), ("stage", "ward")])
def test_private_counts_are_within_their_stated_noise(names):
    frame = visits()
    table = hr.crosstab(sites_of(frame), *names, epsilon=1, schema=SCHEMA)
    expected = by_pandas(frame, *names)
    found = table.to_frame().loc[expected.index, expected.columns]
    assert 0 < np.abs(found - expected).to_numpy().max() < 6 * table.noise
    assert table.privacy.epsilon == 1
    assert table.noise < 10


def test_a_private_table_is_charged_to_the_ledger():
    sites = sites_of(visits(), hr.Policy(actions=("stats",), privacy={"budget": 1.2}))
    with pytest.raises(hr.SettingError, match="list its categories in the schema"):
        hr.crosstab(sites, "ward", "dose", epsilon=1, schema=SCHEMA)  # which costs nothing
    hr.crosstab(sites, "ward", "ill", epsilon=1, schema=SCHEMA)
    with pytest.raises(hr.PolicyError, match="budget"):
        hr.crosstab(sites, "ward", "ill", epsilon=1, schema=SCHEMA)


def test_a_persons_many_rows_count_as_one_under_an_epsilon():
    frame = visits().assign(ward="east", ill="no", patient=np.arange(3000) // 30)
    table = hr.crosstab(frame, "ward", "ill", epsilon=2, schema=SCHEMA, person="patient")
    assert table.counts[0][0] == pytest.approx(100, abs=6 * table.noise)


def test_the_command(tmp_path):
    path, schema = tmp_path / "visits.csv", tmp_path / "schema.toml"
    with_counts([[3, 80, 90], [70, 60, 50], [90, 40, 2000]]).to_csv(path, index=False)
    command = ["stats", path, "--crosstab", "a", "b"]
    with warnings.catch_warnings(action="error"):
        shown = hedgerow(*command).out
    assert ["a2", "90", "40", "2,000"] in [line.split() for line in shown.splitlines()]
    assert "are suppressed (*)" in shown
    assert json.loads(hedgerow(*command, "--json").out)["counts"][0] == [None, None, 90]
    assert "does not apply" in hedgerow(*command, "--drop", "a").err

    schema.write_text('[columns.a]\ncategories = ["a0"]\n[columns.b]\ncategories = ["b0", "b1"]\n')
    assert "Differentially private" in hedgerow(*command, "--epsilon", 1, "--schema", schema).out


def test_the_test_is_scipy_s():
    frame = visits()
    expected = chi2_contingency(by_pandas(frame, "ward", "stage"))
    test = hr.crosstab(scatter(frame), "ward", "stage").test
    assert (test.statistic, test.p_value) == pytest.approx(expected[:2])
    assert (test.degrees_of_freedom, test.p_low) == (expected.dof, None)
    banded = hr.crosstab(sites_of(frame), "ward", "stage").test
    assert banded.p_low <= expected.pvalue <= banded.p_value
    assert hr.crosstab(sites_of(frame), "ward", "ill", epsilon=1, schema=SCHEMA).test is None


def released_test(counts):
    counts = np.array(counts)
    hidden = module.suppressed(counts < 20, counts)
    found = module.Tabulated(counts, counts, counts < 20, hidden, counts)
    return hidden.any(), crosstab.pearson_test(found, Floor(20, binds=True))


@pytest.mark.parametrize("is_protected", [True, False], ids=["protected", "control"])
def test_the_test_and_the_margins_do_not_give_a_cell(is_protected, monkeypatch):
    """Goes through every 2 x 2 table with some margins, and counts those that look alike."""
    if not is_protected:
        monkeypatch.setattr(crosstab, "_BAND_ROWS", 1e-3)
        monkeypatch.setattr(crosstab, "_FEWEST_VALUES", 0)
    fewest = []
    for cases in range(41, 90, 4):
        seen = [
            released_test([[x, 210 - x], [cases - x, 390 - cases + x]]) for x in range(cases + 1)
        ]
        alike = Counter(seen)
        fewest += [alike[view] for view in seen[:20]]
        for x, (is_hidden, test) in enumerate(seen):
            exact = chi2_contingency([[x, 210 - x], [cases - x, 390 - cases + x]], correction=False)
            assert test.p_low * 0.9999 <= exact.pvalue <= test.p_value * 1.0001
            assert is_hidden or (test.p_value < 0.05) == (exact.pvalue < 0.05)
    assert min(fewest) >= 5 if is_protected else np.median(fewest) == 1
