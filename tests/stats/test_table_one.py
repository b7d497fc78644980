import json

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.weightstats import DescrStatsW

import hedgerow as hr
from hedgerow.disclosure import groups, tables
from hedgerow.federation.messages import Message
from hedgerow.statistics import table_one as module
from tests.deployment.consortium import hedgerow
from tests.helpers import patients, scatter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = patients(n=1500).assign(stage=lambda rows: rows.age % 4, w=lambda rows: 1 + rows.age / 50)
CONTROL = pytest.mark.parametrize("is_protected", [True, False], ids=["protected", "control"])


def sites_of(frame, **study):
    parts = [frame[start::3] for start in range(3)]
    return hr.simulate(parts, study={"groups": ["y"]} | study)


def test_figures_are_those_of_pandas():
    table = hr.stats(scatter(ROWS), by="y")
    assert (list(table.groups), table.notes) == (["no", "yes"], [])
    no, yes = (rows for _, rows in ROWS.groupby("y"))
    found = table.groups["yes"].columns
    assert table.groups["yes"].rows == len(yes)
    for name in ["age", "dose", "marker", "smoker", "stage"]:
        column, spread = found[name], ((no[name].var() + yes[name].var()) / 2) ** 0.5
        assert column.count == yes[name].count()
        assert (column.mean, column.std) == pytest.approx((yes[name].mean(), yes[name].std()))
        assert column.difference == pytest.approx((yes[name].mean() - no[name].mean()) / spread)
    for share, value in found["marker"].quantiles.items():
        assert value == pytest.approx(
            np.nanquantile(yes.marker, share, method="inverted_cdf"), 0.01
        )
    before, after = (r.ward.fillna("(blank)").value_counts(normalize=True) for r in (no, yes))
    spreads = np.sqrt((before * (1 - before) + after * (1 - after)) / 2)
    assert found["ward"].shares == pytest.approx(after.to_dict())
    assert found["ward"].differences == pytest.approx(((after - before) / spreads).to_dict())
    assert table.to_frame().query("group == 'yes' and level == 'east'").share.item() == (
        pytest.approx(after["east"])
    )


def test_weights():
    table = hr.stats(scatter(ROWS), by="y", weight="w", columns=["ward", "dose"])
    group, rows = table.groups["yes"], ROWS[ROWS.y == "yes"]
    assert list(group.columns) == ["ward", "dose"]
    assert group.effective_rows == pytest.approx(rows.w.sum() ** 2 / (rows.w**2).sum(), rel=1e-3)
    assert group.columns["dose"].mean == pytest.approx(DescrStatsW(rows.dose, rows.w).mean)
    assert group.columns["dose"].std ** 2 == pytest.approx(np.cov(rows.dose, aweights=rows.w))
    share = np.average(rows.ward == "east", weights=rows.w)
    assert group.columns["ward"].shares["east"] == pytest.approx(share)


def test_under_a_study_counts_are_the_cross_tabulation_s_in_its_order_and_means_are_exact():
    listed = {"y": {"categories": ["yes", "no"]}, "stage": {"categories": [3, 2, 1, 0]}}
    sites = sites_of(ROWS.assign(w=np.where(ROWS.y == "no", 2, 3)), columns=listed, weight="w")
    table, weighted = hr.stats(sites, by="y"), hr.stats(sites, by="y", weight="w")
    assert list(table.groups) == ["yes", "no"]
    assert table.groups["no"].columns["age"].mean == pytest.approx(ROWS.age[ROWS.y == "no"].mean())
    for name in ["ward", "smoker", "stage"]:
        counts = hr.crosstab(sites, name, "y").to_frame()
        for title, group in table.groups.items():
            assert list(group.columns[name].categories.items()) == list(counts[title].items())
            # Equal weights do not take the noise off.
            shares = weighted.groups[title].columns[name].shares
            assert shares == pytest.approx(group.columns[name].shares)
    assert (list(counts.index), list(counts.columns)) == (list("3210"), ["yes", "no"])


def test_the_overall_column_is_the_summary():
    frame = ROWS.assign(dose=ROWS.dose.mask(ROWS.index < 3), lone=1.0 * (ROWS.index < 2))
    sites = sites_of(frame)
    table, summary = hr.stats(sites, by="y"), hr.stats(sites)
    assert table.lines()[0] == ["y", "no", "yes", "(overall)", "SMD"]
    assert table.to_frame().query("group == '(overall)'")["count"].iloc[0] == summary.rows
    for name, found in table.overall.columns.items():
        known = summary.columns[name]
        assert (found.mean, found.std) == pytest.approx((known.mean, known.std))
        assert found.count == (None if name == "dose" else known.count)
        assert known.categories.items() <= found.categories.items()
        assert found.categories or found.quantiles == known.quantiles
    assert hr.stats(frame, by="y", weight="w").overall is None


def three_groups():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": np.repeat(list("abc"), 300), "x": rng.normal(size=900)})
    frame["x"] += (frame.y == "a") * 1.0
    return frame, rng


@CONTROL
def test_a_few_values_do_not_follow_from_the_whole_less_the_other_groups(is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(module, "_with_complement", lambda is_few, *_: is_few)
        monkeypatch.setattr(tables, "rounded", lambda value, _: value)
    frame, _ = three_groups()
    frame.loc[1:299, "x"] = np.nan
    sites = sites_of(frame)
    whole = hr.stats(sites).columns["x"]
    shown = [g.columns["x"] for g in hr.stats(sites, by="y").groups.values()]
    count = whole.count - sum(column.count or 0 for column in shown)
    total = whole.count * whole.mean - sum((c.count or 0) * (c.mean or 0) for c in shown)
    assert (count == 1) != is_protected
    assert (total == pytest.approx(frame.x[0], abs=0.5)) != is_protected


@CONTROL
@pytest.mark.slow
def test_a_few_blanks_do_not_follow_from_the_means(is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(tables, "rounded", lambda value, _: value)
    frame, n_right = three_groups()[0][:600], 0
    for n_blank in range(3, 9):
        sites = sites_of(
            frame.assign(x=frame.x.mask((frame.index < n_blank) | (frame.index > 550)))
        )
        whole = hr.stats(sites).columns["x"]
        a, b = (g.columns["x"] for g in hr.stats(sites, by="y").groups.values())
        assert a.count is b.count is None
        n_right += round(300 - whole.count * (whole.mean - b.mean) / (a.mean - b.mean)) == n_blank
    assert n_right <= 2 if is_protected else n_right == 6


@CONTROL
def test_a_flag_s_means_do_not_give_a_small_cell(is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(tables, "suppressed", lambda is_small, _: is_small)
        monkeypatch.setattr(tables, "_NOISE_SHARE", 0)
    frame, _ = three_groups()
    frame["x"] = 1.0 * ((frame.index % 300) < np.repeat([4, 100, 150], 300))
    shown = [g.columns["x"] for g in hr.stats(sites_of(frame), by="y").groups.values()]
    assert (round(254 - sum(300 * (column.mean or 0) for column in shown)) == 4) != is_protected


@CONTROL
@pytest.mark.parametrize("other", ["group", "subset", "union"])
@pytest.mark.slow
def test_another_grouping_does_not_differ_by_a_row(other, is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(
            module, "require_apart", lambda *arguments: [False] * len(arguments[-1])
        )
    frame, _ = three_groups()
    n_groups = 2 if other == "union" else 1
    frame["z"] = np.where(frame.index <= 300 * n_groups, "in", "out")
    study = {"groups": ["y", "z"]} if other == "group" else {"subsets": {"near": "z = 'in'"}}
    sites = sites_of(frame, **study)
    if is_protected:
        with pytest.raises(hr.PolicyError, match="or from a subset, by fewer than 20 rows"):
            hr.stats(sites, by="y")
        return
    near = (
        hr.stats(sites, by="z").groups["in"] if other == "group" else hr.stats(sites, subset="near")
    )
    means = [group.columns["x"].mean for group in hr.stats(sites, by="y").groups.values()]
    found = near.rows * near.columns["x"].mean - 300 * sum(means[:n_groups])
    assert found == pytest.approx(frame.x[300 * n_groups])


@CONTROL
@pytest.mark.slow
def test_several_groupings_do_not_combine_to_a_row(is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(groups, "_combine_to_few", lambda *_: False)
    frame, rng = three_groups()
    flags = {"one": frame.y == "a", "two": frame.y == "b", "either": frame.index <= 600}
    frame = frame.assign(**flags, sex=rng.random(900) < 0.5, rare=frame.index % 41 == 0)
    sites = sites_of(frame, groups=[*flags, "sex", "rare"])
    assert all(hr.stats(sites, by=by, columns="x").groups for by in ("sex", "rare"))

    def total(by):
        group = hr.stats(sites, by=by, columns="x").groups["true"]
        return group.rows * group.columns["x"].mean

    if is_protected:
        for by in flags:
            with pytest.raises(hr.PolicyError, match="by fewer than 20 rows"):
                total(by)
    else:
        assert total("either") - total("one") - total("two") == pytest.approx(frame.x[600])


@CONTROL
def test_a_group_within_a_subset_does_not_differ_by_a_row(is_protected, monkeypatch):
    if not is_protected:
        monkeypatch.setattr(tables, "rounded", lambda value, _: value)
    frame, _ = three_groups()
    frame["kept"] = (frame.index > 0) & (frame.index < 800)
    sites = sites_of(frame, subsets={"most": "kept"})
    whole, most = (
        hr.stats(sites, by="y", subset=s).groups["a"].columns["x"] for s in (None, "most")
    )
    found = 300 * whole.mean - 299 * most.mean
    assert (found == pytest.approx(frame.x[0], abs=0.01)) != is_protected


def test_the_coordinator_learns_no_total_and_no_other_column():
    sites = sites_of(ROWS, subsets={"old": "age > 60"})
    with sites.observe() as view:
        hr.stats(sites, by="y", columns=["age", "ward"])
    assert not view.totals()
    assert "smoker" not in repr(view.messages(Message))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"by": "ward"}, hr.PolicyError, "does not declare 'ward' as a group"),
        ({"by": "y", "weight": "w"}, hr.PolicyError, "does not declare 'w' as a weight"),
        ({"by": "dose"}, hr.PolicyError, "needs two values with 20 rows"),
        ({"by": "y", "columns": "absent"}, hr.DataError, "no column 'absent'"),
        ({"weight": "w"}, hr.SettingError, "only with by"),
        ({"by": 3}, hr.SettingError, "by"),
        (
            {"by": "y", "epsilon": 1, "schema": {"columns": {"age": {"range": [0, 99]}}}},
            hr.SettingError,
            "epsilon",
        ),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        hr.stats(sites_of(ROWS, groups=["y", "dose"]), **options)


@pytest.mark.slow
def test_the_commands_print_and_replace_their_tables(tmp_path):
    path, out = tmp_path / "rows.csv", tmp_path / "table.csv"
    ROWS.to_csv(path, index=False)
    for options, words, header in [
        (["--by", "y"], "age: median [quartiles]", "difference"),
        ([], "commonest", "quantile_95"),
        (["--crosstab", "y", "ward"], "Pearson's test", "count"),
        (["--correlations", "spearman", "--column", "age", "--column", "w"], "1.000", "p_value"),
    ] * 2:
        assert words in hedgerow("stats", path, *options, "--out", out).out
        assert pd.read_csv(out).columns[-1] == header
    found = json.loads(hedgerow("stats", path, "--by", "y", "--json").out)["groups"]["no"]
    assert found["columns"]["age"]["mean"] == pytest.approx(ROWS.age[ROWS.y == "no"].mean())
    assert "only one of" in hedgerow("stats", path, "--by", "y", "--correlations", "pearson").err
    assert "--correlations" in hedgerow("stats", path, "--correlations", "kendall").err
