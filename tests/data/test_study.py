"""The study file, and its expressions."""

import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.data import expressions
from hedgerow.data.deriving import subset_rows
from hedgerow.data.read import read_table
from hedgerow.data.study import Study, draft, schema_of
from hedgerow.runtime.sources import LoadedTable

CSV = """id,n,x,zip,smoker,start,stop,word
007,45,0.1,01234,yes,2020-01-01,2020-01-31,12
7,9,-1,98765,no,2020-03-01,2021-03-01,twelve
8,,2.5,,,,2020-01-01,many
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "t.csv").write_text(CSV)
    return tmp_path / "t.csv"


def cells(column):
    text = column.as_text()
    return [text.levels[code] if code >= 0 else None for code in text.values]


@pytest.mark.parametrize("marks", [None, {}], ids=["exact", "cell by cell"])
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("n // 10", ["4", "0", None]),
        ("CASE WHEN N > 10 THEN 'high' ELSE 'low' END", ["high", "low", "low"]),
        ("x = 0.1", ["true", "false", "false"]),
        ("round(ln(x))", ["-2", None, "1"]),  # a row's error stays in its row
        ("substr(zip, 1, 2)", ["01", "98", None]),
        ("id || '/' || n", ["007/45", "7/9", None]),
        ("smoker = 'yes'", ["true", "false", None]),
        ("smoker AND x > 0", ["true", "false", None]),
        ("date_diff('day', start, stop)", ["30", "365", None]),
        ("start >= '2020-02-01'", ["false", "true", None]),
        ("make_date(2000 + n, 1, 1)", ["2045-01-01", "2009-01-01", None]),
        ("list_sum(list_transform([1, 2], lambda k: k * x))::INT", ["0", "-3", "8"]),
        ("1 -- one", ["1", "1", "1"]),
    ],
)
def test_expressions(file, expression, expected, marks):
    study = Study(id="id", derive={"new": expression})
    assert cells(LoadedTable(file, None, study=study)((), marks)["new"]) == expected


@pytest.mark.parametrize(
    "expression",
    [
        "(SELECT max(n) FROM cells)",
        "n IN (SELECT 1)",
        "avg(n)",
        "lag(n) OVER ()",
        "row_number() OVER ()",
        "COLUMNS(*)",
        "*",
        "#1",
        "$1",
        "unnest([1, 2])",
        "random()",
        "now()",
        "age(start)",
        "current_setting('threads')",
        "getenv('HOME')",
        "read_text('t.csv')",
        "n FROM 't.csv'",
        "n, x",
        "n; SELECT 1",
        "n) + (1",
        "n UNION SELECT 1",
        "n AS m",
        "error(word)",
        "cells.n",
        "",
    ],
)
def test_an_expression_reaches_nothing_but_its_own_row(expression):
    with pytest.raises(hr.SettingError, match=r"\[derive\] new: "):
        Study(derive={"new": expression})


def test_the_database_is_locked_too(file):
    with expressions._locked() as database:
        for statement in (f"FROM '{file}'", "SET enable_external_access = true"):
            with pytest.raises(Exception, match=r"disabled|locked"):
                database.execute(statement).fetchall()


@pytest.mark.parametrize(
    ("study", "words"),
    [
        ({"lable": "n"}, "no key 'lable'; the nearest is 'label'"),
        ({"version": 2, "new": 1}, "Upgrade Hedgerow"),
        ({"label": 3}, "`label` must be a column's name"),
        ({"label": "n", "person": "N"}, "can have no other role"),
        ({"columns": {"n": {"range": [0, 1], "label": "n"}}}, "Move it to the top"),
        ({"columns": {"n": {"range": [1, 0]}}}, "column 'n'"),
        ({"person": "smokr"}, "'smokr' in `person`.*Did you mean 'smoker'"),
        ({"columns": {"m": {"range": [0, 1]}}}, r"'m' in \[columns\]"),
        ({"derive": {"a": "rowid"}}, r"'rowid' in \[derive\] a"),
        ({"derive": {"a": "current_date"}}, "'current_date' in"),
        ({"derive": {"a": "b", "b": "n"}}, r"'b' in \[derive\] a"),
        ({"derive": {"a": "[n, x]"}}, r"\[derive\] a cannot be worked out.*gives a DOUBLE\[\]"),
        ({"derive": {"a": "sqrt(start)"}}, "No function matches"),
        ({"subsets": {"a": "n + 1"}}, "must give true or false"),
    ],
)
def test_a_fault_is_found_as_the_site_starts(file, study, words):
    with pytest.raises(hr.HedgerowError, match=words):
        LoadedTable(file, None, study=Study.of(study)).checked()


def test_how_a_job_reads_a_column_changes_no_derived_value(file):
    study = Study(derive={"n": "n * 2", "big": "x > 1"}, subsets={"few": "n < 20"})
    read = LoadedTable(file, None, study=study)
    for as_text in ((), ("n", "x")):
        table = read(as_text)
        assert (table["n"].kind == "text") == bool(as_text)
        assert cells(table["n"]) == ["90", "18", None]
        assert cells(table["big"]) == ["false", "false", "true"]
        assert subset_rows(table, "few").tolist() == [False, True, False]


def test_a_rows_error_carries_no_cell_to_the_coordinator(caplog):
    frame = pd.DataFrame({"word": ["hush"] + ["1", "2"] * 50, "y": np.arange(101.0)})
    sites = hr.simulate([frame], study={"label": "y", "derive": {"word": "word::INT"}})
    with sites.observe() as view:
        assert hr.BoostingRegressor(1).fit(sites).n_rows_ == 101
    assert "hush" in caplog.text and "hush" not in repr(list(view.messages(object)))


def test_a_draft_copies_no_value_and_serves_exact_jobs_as_it_is(file, tmp_path):
    text = draft(read_table(file).without("word"), Study(label="smoker", person="id"))
    assert not any(cell in text for cell in ("007", "98765", "2020-03-01"))
    (tmp_path / "study.toml").write_text(text)
    study = Study.of(tmp_path / "study.toml")
    assert study == Study(label="smoker", person="id")
    assert schema_of(tmp_path / "study.toml") == study.schema
