"""A rule, an expression or a model takes no code for a flag, and no id for a missing value."""

import logging

import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.data.preparation import Preparation
from hedgerow.errors import DataError, HedgerowError

from .test_spellings import MODES, chosen, column, command, kept, people, write

__all__ = ["write"]


def recoded(source, mapping, marks=None):
    text = Preparation(recode={"a": mapping}).read(source, ["a"], marks)["a"]
    return [text.levels[code] for code in text.values]


@MODES
@pytest.mark.parametrize(
    ("mapping", "cells", "expected"),
    [
        ({"1": "no", "2": "yes"}, "yes no", "yes no"),
        ({"1": "no", "2": "yes"}, "1 2 yes N", "no yes yes N"),
        ({"0": "yes", "1": "no"}, "0 1 yes no", "yes no yes no"),
        ({"0": "well", "1": "ill"}, "TRUE FALSE", "ill well"),
        ({"no": "yes", "yes": "no"}, "Y N", "no yes"),
    ],
)
def test_a_code_in_recode_is_no_flag(write, mapping, cells, expected, marks):
    assert recoded(column(write, cells), mapping, marks) == expected.split()


def test_codes_are_refused_for_a_column_of_flags(write):
    path = column(write, "yes no")
    with pytest.raises(DataError, match="as the table has them"):
        recoded(path, {"1": "never", "2": "ever"})
    for rule in ({"one_of": [1, 2]}, {"none_of": [1, 2]}):
        with pytest.raises(DataError, match="as the table has them"):
            kept(path, **rule)
    for expression in ("a = 2", "a IN ('1', '2')", "CASE a WHEN 1 THEN false WHEN 2 THEN true END"):
        with pytest.raises(DataError, match="Name the code"):
            chosen(path, expression)


@pytest.mark.parametrize("cells", ["J N", "X NA", "X N", "Checked Unchecked", "si no", "ja nein"])
@pytest.mark.parametrize("word", ["yes", "Y", True, 1])
def test_an_opt_out_in_unknown_words_is_never_kept(write, cells, word, caplog):
    path = column(write, cells)
    for rule in ({"none_of": [word]}, {"none_of": [word, "NA"]}, {"one_of": [word]}):
        with pytest.raises(DataError, match="as the table has them"):
            kept(path, **rule)
    with pytest.raises(DataError, match="Name the code"):
        chosen(path, f"a <> {word!r}")
    assert kept(path, none_of=cells.split()[:1]) == [1]
    with caplog.at_level(logging.WARNING):
        assert 0 not in kept(path, {}, none_of=[word])
    assert "neither yes nor no" in caplog.text


@pytest.mark.parametrize(
    ("cells", "word"), [("ja yes no", "yes"), ("X Y N", "yes"), ("nein no yes", "no")]
)
def test_an_opt_out_in_two_languages_is_never_kept(write, cells, word):
    with pytest.raises(DataError, match="as the table has them"):
        kept(column(write, cells), none_of=[word])
    assert kept(column(write, cells), {}, none_of=[word]) == [2]
    assert kept(column(write, cells), none_of=[word, cells.split()[0]]) == [2]


@MODES
@pytest.mark.parametrize("cells", ["N S E", "NO SE DK", "no mild severe", "1 2 3a", "F M X"])
def test_a_code_that_looks_like_a_flag_leaves_out_only_itself(write, cells, marks):
    path, code = column(write, cells), cells.split()[0]
    source = {"row": [0, 1, 2], "a": cells.split()} if code == "1" else path
    assert kept(source, marks, none_of=[code]) == [1, 2]
    assert chosen(source, f"a = '{code}'", marks) == [0]


@MODES
@pytest.mark.parametrize(
    ("cells", "listed"),
    [("N U", "yes"), ("0 NA", "yes"), ("7 8", 1), ("A7 A8", "A1"), ("M M", "F"), ("F F", "T")],
)
def test_an_opt_out_may_be_absent(write, cells, listed, marks):
    assert kept(column(write, cells), marks, none_of=[listed]) == [0, 1]


@pytest.mark.parametrize(
    ("cells", "word"), [("F F", 0), ("F F", "no"), ("T T", 1), ("0 1", "F"), ("N Y", "F")]
)
def test_a_lone_f_or_t_is_no_flag_in_a_rule(write, cells, word):
    path = column(write, cells)
    for rule in ({"one_of": [word]}, {"none_of": [word]}):
        with pytest.raises(DataError, match="as the table has them"):
            kept(path, **rule)
    with pytest.raises(DataError, match="as the table has them"):
        recoded(path, {str(word): "new"})
    with pytest.raises(DataError, match="Name the code"):
        chosen(path, f"a = {word!r}")


def test_a_lone_f_is_no_flag_to_a_model():
    model = hr.BoostingClassifier(2).fit(people(0), "y")
    with pytest.raises(DataError, match="'smoker' holds text"):
        model.predict({"x": [1], "smoker": ["F"]})
    both = model.predict_proba({"x": [1, 1], "smoker": ["F", "T"]})
    np.testing.assert_array_equal(both, model.predict_proba({"x": [1, 1], "smoker": [0, 1]}))
    model.set_params(categorical_features=["smoker"]).fit(people(0), "y")
    with pytest.warns(UserWarning, match="does not know"):
        model.predict({"x": [1], "smoker": ["F"]})
    assert np.isnan(model.encode({"x": [1, 1], "smoker": ["F", "M"]})[:, 1]).all()


@pytest.mark.filterwarnings("ignore:.*seldom or never")
def test_a_site_of_women_is_not_a_site_of_zeros():
    tables = [people(0), people(1, ("F", "F"))]
    model = hr.BoostingClassifier(1, categorical_features=["smoker"])
    assert "F" in model.fit(hr.simulate(tables), "y").model_.features[1].categories
    study = {"label": "y", "columns": {"smoker": {"categories": [0, 1]}}}
    with pytest.raises(HedgerowError, match="does not list"):
        hr.BoostingClassifier(1).fit(hr.simulate(tables, study=study))


CONDITIONS = ["a", "a AND row >= 0", "NOT NOT a", "CASE WHEN a THEN true END", "if(a, true, false)"]
CONDITIONS += ["a IS TRUE", "a = true", "a::BOOLEAN", "coalesce(a, false)"]


@pytest.mark.parametrize("expression", CONDITIONS)
@pytest.mark.slow
def test_a_condition_takes_only_flags(write, expression):
    for cells in ("1 2", "1 0 9", "J N"):
        with pytest.raises(DataError, match="Name the code"):
            chosen(column(write, cells), expression)
    assert chosen(column(write, "1 2 0"), expression, {}) == [0]
    for cells in ("1 0 NA", "Y N U", "T F"):
        assert chosen(column(write, cells), expression) == [0]


@MODES
@pytest.mark.parametrize("listed", [".", "NA", ""])
def test_keep_knows_a_point_for_missing(write, listed, marks):
    for source in (column(write, "5 . NA"), {"row": [0, 1, 2], "a": [5, None, None]}):
        assert kept(source, marks, none_of=[listed]) == [0]
        assert kept(source, marks, one_of=[listed]) == [1, 2]


@MODES
@pytest.mark.parametrize("listed", ["2024-02-01", "01/02/2024", "1/2/2024"])
@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M", "%d/%m/%Y %H:%M", "%d/%m/%Y", None])
@pytest.mark.slow
def test_keep_finds_any_time_on_a_day_in_the_declared_order(write, listed, form, marks):
    frame = pd.DataFrame(
        {"row": [0, 1], "a": pd.to_datetime(["2024-02-01 10:00", "2024-01-02 00:00"])}
    )
    source = hr.Source(write(frame.to_csv(date_format=form)) if form else frame, day_first=True)
    assert kept(source, marks, none_of=[listed]) == [1]
    assert kept(source, marks, one_of=[listed]) == [0]
    assert kept(source, marks, one_of=["2024-01-02 10:00"]) == []


@pytest.mark.parametrize(
    ("cell", "listed"), [("01/02/2024", "2024-02-01"), ("2024-02-01", "01/02/2024")]
)
def test_keep_refuses_a_date_in_no_known_order(write, cell, listed):
    with pytest.raises(DataError, match="day_first"):
        kept(column(write, cell), none_of=[listed])
    assert kept(column(write, cell), {}, none_of=[listed]) == []


def test_an_expression_does_not_miss_a_day_for_its_times(write):
    path = column(write, "2024-02-01T10:00 2024-02-02T00:00")
    with pytest.raises(DataError, match="write a::DATE"):
        chosen(path, "a IN ('2024-02-01')")
    assert chosen(path, "a::DATE = '2024-02-01'") == chosen(path, "a < '2024-02-02'") == [0]
    assert chosen(column(write, "2024-02-01 NA"), "a = '2024-02-01'") == [0]


@MODES
@pytest.mark.parametrize("more", ["", " V3000"])
def test_a_code_keeps_its_zeros_in_an_expression(write, more, marks):
    path = column(write, "0389 389 0380 4019 4280 2500 2724 5849 5990 486" + more)
    assert chosen(path, "a = '0389'", marks) == kept(path, marks, one_of=["0389"]) == [0]
    assert chosen(path, "a = '389'") == [1]
    for expression in ("a LIKE '038%'", "a[:3] = '038'", "a BETWEEN '0380' AND '0389'"):
        assert chosen(path, expression, marks) == [0, 2]
    with pytest.raises(DataError, match="Column 'a'"):
        chosen(path, "a = '0389' OR a > 5000")


def test_a_padded_code_finds_its_number_only_where_zeros_were_lost(write):
    assert chosen(column(write, "389 401"), "a = '0389'") == [0]
    assert chosen(column(write, "389 0401"), "a = '0389'") == []


@pytest.mark.parametrize("form", ["{}", "{},0", "{},00"])
@pytest.mark.parametrize("study", ["", 'label = "y"\nid = "id"\n[ids]\nid = "code"'])
@pytest.mark.slow
def test_every_id_is_matched(write, tmp_path, form, study):
    frame = people(0).assign(id=range(200))
    ours = write(frame[["id", "smoker", "y"]].to_csv(index=False), "a.csv")
    theirs = frame[["x"]].assign(id=frame.id.map(form.format))
    theirs = write(theirs.to_csv(index=False, sep=";", decimal=","), "b.csv")
    options = ["--study", write(study, "study.toml")] if study else ["--label", "y"]
    options += ["--id", "id", "--missing", 9, "--trees", 1, "--out", tmp_path / "model"]
    result = command("train", ours, theirs, *options)
    assert result.exit_code == 0 and "200 rows" in result.output, result.output


@pytest.mark.parametrize("way", ["alone", "sites", "column", "study", "derived", "renamed"])
def test_a_code_for_missing_is_no_blank_person(write, way):
    frame = people(0).assign(who=np.arange(200) // 2, site=[8, 9] * 100)
    source = hr.Source(write(frame.to_csv(index=False)), missing=9)
    options = {
        "column": {"site_column": "site"},
        "study": {"study": {"label": "y", "person": "who"}},
        "derived": {"study": {"label": "y", "person": "key", "derive": {"key": "'p' || who"}}},
        "renamed": {"policy": write('min_sites = 1\n[rename]\nwho = "key"', "policy.toml")},
    }.get(way, {})
    tables = source if way == "column" else [source]
    sites = source if way == "alone" else hr.simulate(tables, **options)
    person = "key" if way in ("derived", "renamed") else "who"
    model = hr.BoostingClassifier(1).fit(sites, "y", person=person, validation=0.3)
    assert model.n_rows_ % 2 == 0
    assert model.model_.features[0].usual.missing == (9,)


@MODES
@pytest.mark.parametrize("rule", ["{ min = 1 }", '{ none_of = ["NA"] }'])
def test_keep_sees_a_person_who_has_a_code_for_missing(write, rule, marks):
    policy = write(f"min_sites = 1\n[keep]\na = {rule}", "policy.toml")
    source = hr.Source(column(write, "8 9 NA"), missing=9)
    sites = hr.simulate([source], study={"person": "a"}, policy=policy)
    assert sites.sites["site"].read((), marks)["a"].levels == ("8", "9")


def test_f_is_a_flag_in_a_subset_that_has_no_t():
    study = {"label": "y", "subsets": {"clean": "NOT smoker"}}
    study["columns"] = {"smoker": {"categories": ["no", "yes"]}}
    sites = hr.simulate([people(seed, ("F", "T")) for seed in range(3)], study=study)
    model = hr.BoostingClassifier(1).fit(sites, subset="clean")
    assert model.model_.features[1].categories == ("no",)


@pytest.mark.parametrize("other", ["New\xa0York", "\uff2eew York"])
@pytest.mark.parametrize("strategy", ["joint", "local"])
def test_a_no_break_space_or_a_wide_letter_makes_no_other_value(other, strategy):
    plain, odd = people(1, ("Leeds", "New York")), people(1, ("Leeds", other))
    model = hr.ForestClassifier(2, strategy=strategy)
    model.fit(hr.simulate([people(0, ("Leeds", "New York")), odd]), "y")
    assert len(model.model_.features[1].categories) == 2
    np.testing.assert_array_equal(model.predict_proba(odd), model.predict_proba(plain))
    table = {"row": [0, 1], "a": [other, "Leeds"]}
    assert kept(table, one_of=["New York"]) == chosen(table, "a = 'New York'") == [0]


def test_a_count_of_only_ones_and_twos_can_be_unchecked(write, tmp_path):
    hr.BoostingClassifier(1).fit(people(0), "y").save(tmp_path / "m.json")
    rows = write(people(1, (1, 2)).to_csv())
    words = "predict", tmp_path / "m.json", rows, "--out", tmp_path / "p.csv"
    assert "unless it is a count" in str(command(*words).exception)
    assert command(*words, "--study", write('unchecked = ["smoker"]', "s.toml")).exit_code == 0


@pytest.mark.parametrize("other", [0, 3])
def test_a_count_of_mostly_ones_and_twos_is_not_refused(other):
    counts = people(1).assign(smoker=np.resize([1, 2] * 20 + [other], 200))
    model = hr.BoostingClassifier(1).fit(people(0), "y")
    with pytest.warns(UserWarning, match="unless it is a count"):
        assert len(model.predict(counts)) == 200
    with pytest.warns(UserWarning, match="unless it is a count"):
        model.fit(hr.simulate([people(0), counts]), "y")


@pytest.mark.parametrize("cells", [("F", "F"), ("F", "T")])
def test_a_private_job_tells_its_site_of_a_lone_f(cells, caplog):
    columns = {"x": {"range": [0, 9]}, "smoker": {"categories": [0, 1]}}
    schema = {"columns": columns | {"y": {"categories": [0, 1]}}}
    hr.BoostingClassifier(1, epsilon=1, schema=schema).fit(people(0, cells), "y")
    assert ("only one of T and F" in caplog.text) == ("T" not in cells)


def test_a_site_in_several_letter_cases_is_one_site():
    rows = pd.DataFrame({"at": ["leeds", "Leeds", "York", "Leeds", "LEEDS "] * 20, "x": range(100)})
    sites = hr.simulate(rows, site_column="at")
    assert list(sites.names) == ["Leeds", "York"]
