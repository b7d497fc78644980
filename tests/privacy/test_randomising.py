"""Randomising at the source."""

import math
import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

import hedgerow as hr
from hedgerow.errors import DataError, SettingError
from hedgerow.runtime.agent import SiteSetup, open_site
from hedgerow.runtime.sources import LoadedTable
from tests.deployment.consortium import Consortium
from tests.helpers import patients

STORED = Path(__file__).parent / "stored"
COLOURS = {"epsilon": 1, "categories": ["red", "green", "blue"]}


def seen(table, rule, path=None, as_text=()):
    """Column x, as a job at a newly started site would see it."""
    policy = hr.Policy(randomise={"x": rule}).validated()
    column = LoadedTable(table, policy, path)(as_text)["x"]
    return np.array([*column.levels, None])[column.values] if column.levels else column.values


def people(n=300):
    return pd.DataFrame({"id": np.arange(n), "x": np.resize(COLOURS["categories"], n)})


def test_categories_are_reported_with_the_chances_of_randomised_response():
    table = pd.DataFrame({"x": np.repeat(["Red", None, "purple"], 6000)})
    red, blank, stray = seen(table, COLOURS).reshape(3, -1)
    for answers, odds in [(red, [math.e, 1, 1]), (blank, [1, 1, 1]), (stray, [1, 1, 1])]:
        counts = [np.sum(answers == colour) for colour in COLOURS["categories"]]
        assert stats.chisquare(counts, np.divide(odds, sum(odds)) * 6000).pvalue > 1e-7
    kept = seen(table, COLOURS | {"keep_blanks": True})
    assert_array_equal(pd.isna(kept), np.arange(18000) >= 6000)


def test_numbers_are_clipped_and_get_laplace_noise():
    table = pd.DataFrame({"x": np.repeat([-80, 1e30, np.nan], 1500)})
    rule = {"epsilon": 4, "range": [-100, 0]}
    for answers, centre in zip(seen(table, rule).reshape(3, -1), [-80, 0, -50], strict=True):
        assert stats.kstest(answers, stats.laplace(centre, 25).cdf).pvalue > 1e-7
        assert stats.kstest(answers, stats.laplace(centre, 12).cdf).pvalue < 1e-7
    clipped = seen(table[::10], rule | {"clip": True})
    assert (clipped.min(), clipped.max()) == (-100, 0)


@pytest.mark.parametrize(
    ("values", "rule", "kind"),
    [
        ([0, 1], {"categories": [0, 1]}, "number"),
        ([True, False], {"categories": [False, True]}, "boolean"),
        (pd.to_datetime(["2020-03-01"]), {"range": [date(2020, 1, 1), date(2021, 1, 1)]}, "date"),
    ],
)
def test_a_column_keeps_its_kind_and_at_a_large_epsilon_its_values(values, rule, kind):
    table = pd.DataFrame({"x": values})
    policy = hr.Policy(randomise={"x": rule | {"epsilon": 100}}).validated()
    column, truth = LoadedTable(table, policy)([])["x"], LoadedTable(table, None)([])["x"]
    assert column.kind == kind
    assert column.values == pytest.approx(truth.values, abs=80 * (kind == "date"))


def test_a_cell_gets_one_answer_however_it_is_read_and_after_a_restart(tmp_path):
    table, path = pd.DataFrame({"x": np.arange(300) % 3}), tmp_path / "answers"
    rule = {"epsilon": 1, "categories": [0, 1, 2]}
    first = seen(table, rule, path)
    assert_array_equal(seen(table, rule, path, ["x"]).astype(float), first)
    assert (seen(table, rule | {"epsilon": 2}, path) != first).any()
    assert_array_equal(seen(pd.concat([table, table]), rule, path)[:300], first)
    assert (seen(table, rule, tmp_path / "other") != first).any()
    assert path.stat().st_mode & 0o077 == 0


def test_rows_that_move_are_refused_unless_they_have_an_id(tmp_path):
    table, path = people(), tmp_path / "answers"
    seen(table, COLOURS, path)
    with pytest.raises(DataError, match="an id"):
        seen(table[1:], COLOURS, path)

    rule = COLOURS | {"id": "id"}
    first = seen(table, rule, path)
    assert_array_equal(seen(table[::-2], rule, path), first[::-2])
    changed = seen(table.assign(x="red"), rule, path)
    assert_array_equal(changed[::3], first[::3])
    assert (changed == "red").mean() > 0.4
    assert_array_equal(seen(table, rule, path), first)
    assert len(set(seen(table.assign(id=7, x="red"), rule))) == 3  # a repeated id shares no noise


def test_stored_answers_are_given_again_and_damaged_ones_stop_the_site(tmp_path):
    path = Path(shutil.copy(STORED / "answers_v1.json", tmp_path))
    answers = seen(people(12), COLOURS | {"id": "id"}, path)
    assert "".join(answer[0] for answer in answers) == "rgggrbrgbrrb"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DataError, match="nothing is released"):
        seen(people(12), COLOURS, path)


def test_jobs_see_only_the_answers():
    table, rule = patients(n=4000), {"epsilon": 1, "categories": ["yes", "no"]}
    table["y"] = np.where(table.age >= 55, "yes", "no")
    policy = hr.Policy(actions=("train", "stats"), min_sites=1, randomise={"y": rule})
    sites = hr.simulate([table], policy=policy)
    assert hr.stats(sites) == hr.stats(sites, categorical="y")
    chances = hr.TreeClassifier(max_depth=1).fit(sites, "y").predict_proba(table)[:, 1]
    assert chances.max() == pytest.approx(math.e / (1 + math.e), abs=0.06)

    table = table.assign(id=table.index)
    halves = {"holder": table[["id", "dose", "y"]], "partner": table[["id", "age"]]}
    sites = hr.simulate(halves, id="id", policy={"holder": policy})
    joint = hr.BoostingClassifier(8, max_depth=1, learning_rate=0.7, max_bins=16).fit(sites, "y")
    chances = joint.open().predict_proba(table)[:, 1]
    assert chances[table.age > 62].mean() == pytest.approx(math.e / (1 + math.e), abs=0.08)


def test_a_real_site_keeps_its_answers_by_its_key(tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text("[randomise.age]\nepsilon = 1\nrange = [18, 90]")
    with Consortium(tmp_path) as consortium:
        setup = consortium.files["york"], consortium.roster, consortium.key("york"), policy
        one, other = (
            open_site(SiteSetup(*setup, tmp_path / out, label=("ill",)))[0].read([])["age"].values
            for out in "ab"
        )
    assert_array_equal(one, other)
    assert one.min() < 0 and (tmp_path / "york.answers").exists()


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        ("epsilon = 1", "either a range or categories"),
        ("epsilon = 0\nrange = [0, 1]", "epsilon"),
        ("epsilon = 1\nrange = [1, 0]", "lowest, highest"),
        ("epsilon = 1\ncategories = ['a']", "two or more"),
        ("epsilon = 1\ncategories = ['a', 'b']\nclip = true", "only to a range"),
        ("epsilon = 1\nrange = [0, 1]\nid = 'X'", "cannot be a rule's id"),
    ],
)
def test_a_bad_rule_is_refused(tmp_path, rule, complaint):
    (tmp_path / "policy.toml").write_text(f"[randomise.x]\n{rule}")
    with pytest.raises(SettingError, match=complaint):
        hr.Policy.load(tmp_path / "policy.toml")


def test_a_stray_word_among_numbers_counts_as_a_blank(tmp_path):
    (tmp_path / "site.csv").write_text("x,y\n" + "0,1\n" * 50 + "many,1\n")
    answers = seen(tmp_path / "site.csv", {"epsilon": 100, "range": [0, 1]})
    assert answers == pytest.approx([0] * 50 + [0.5], abs=0.24)


def test_a_misspelt_column_is_refused_since_it_would_protect_nothing():
    with pytest.raises(DataError, match="no column 'x'"):
        seen(people().rename(columns={"x": "colour"}), COLOURS)
