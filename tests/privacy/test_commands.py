"""Schemas and the commands, on files and on real sites."""

import json
import tomllib

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import hedgerow as hr
from hedgerow.data.read import read_column
from hedgerow.data.schema import Domain, Schema
from hedgerow.runtime.agent import SiteSetup, open_site
from tests.deployment.consortium import Consortium, hedgerow, tables

SCHEMA = """
[columns.age]
range = [18, 90]
[columns.dose]
range = [-4, 4]
[columns.ward]
categories = ["east", "north", "west"]
[columns.ill]
categories = ["no", "yes"]
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema.toml").write_text(SCHEMA)
    for name, table in tables().items():
        table.to_csv(f"{name}.csv", index=False)


PRIVATE = ["--label", "ill", "--epsilon", "1", "--schema", "schema.toml"]
FILES = ["leeds.csv", "york.csv", "hull.csv"]


def test_train_reports_its_guarantee_and_leaves_only_the_model(tmp_path):
    before = set(tmp_path.iterdir())
    options = ["--delta", "1e-6", "--site-epsilon", "york=0.5", "--validation", "20%"]
    done = hedgerow("train", *FILES, *PRIVATE, *options, "--out", "model.json", "--json")
    report = json.loads(done.out)
    assert (report["epsilon"], report["delta"], report["site_epsilons"]) == (1, 1e-6, {"york": 0.5})
    assert "accuracy" in report["validation"]
    assert set(tmp_path.iterdir()) - before == {tmp_path / "model.json"}
    done = hedgerow("train", *FILES, *PRIVATE, "--out", "model.json")
    assert "epsilon 1 and delta 1e-05 for each row" in done.out


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--label", "ill", "--epsilon", "1"], "--epsilon needs --schema"),
        ([*PRIVATE, "--max-rows-per-person", "2"], "applies only with --person"),
        ([*PRIVATE, "--site-epsilon", "york"], "SITE=EPSILON"),
        ([*PRIVATE, "--validation", "0.1", "--patience", "3"], "Leave out --patience"),
        ([*PRIVATE, "--min-leaf", "3"], "--min-leaf does not apply"),
        ([*PRIVATE, "--out", "schema.toml"], "also an input"),
    ],
)
def test_misfits_are_refused_by_their_option_s_name(options, complaint):
    done = hedgerow("train", *FILES, "--out", "model.json", *options)
    assert done.failed and complaint in done.err


def test_real_sites_keep_their_ledgers_by_their_keys(tmp_path):
    (tmp_path / "policy.toml").write_text("[privacy]\nbudget = 1.2")
    with Consortium(tmp_path) as consortium:

        def vault(name, out):
            setup = consortium.files[name], consortium.roster, consortium.key(name)
            setup = SiteSetup(*setup, tmp_path / "policy.toml", tmp_path / out, label=("ill",))
            return open_site(setup)[0].vault

        agents = [consortium.start_thread(n, vault=vault(n, "one")) for n in consortium.names]
        assert not hedgerow("check", *consortium.as_hub, *PRIVATE).failed
        assert not hedgerow("train", *consortium.as_hub, *PRIVATE, "--out", "model.json").failed
        agents[1].stop()
        consortium.start_thread("york", vault=vault("york", "another"))
        check = hedgerow("check", *consortium.as_hub, *PRIVATE)
        assert check.failed and check.out.count("privacy budget") == 3
    shown = hedgerow("ledger", "--key", "york.key", "--policy", "policy.toml", "--json")
    report = json.loads(shown.out)
    assert report["epsilon"] == pytest.approx(1) and 0.5 < report["left"] < 0.7
    assert [job["job"] for job in report["jobs"]] == ["train boosting"]
    assert "Spent in all: epsilon 1 at" in hedgerow("ledger", "york.ledger").out
    assert "epsilon 0 at" in hedgerow("ledger", "--key", "hub.key").out
    assert hedgerow("ledger", "yrok.ledger").failed


def test_a_draft_has_every_column_and_no_value_and_must_be_filled_in(tmp_path):
    names = ['a "b".c', "né\\", "when", "flag"]
    rows = [[123456, "Zebedee", "2021-03-04", True], [654321, "Zuleika", "2021-03-05", False]]
    pd.DataFrame(rows, columns=names).to_csv("odd.csv", index=False)
    assert not hedgerow("schema", "odd.csv", "--out", "draft.toml").failed
    text = (tmp_path / "draft.toml").read_text()
    blanks = [{"range": []}, {"categories": []}, {"range": []}, {"categories": [False, True]}]
    assert tomllib.loads(text)["columns"] == dict(zip(names, blanks, strict=True))
    assert not any(value in text for value in ("123456", "Zebedee", "2021"))
    with pytest.raises(hr.SettingError, match="has not been filled in"):
        Schema.of("draft.toml")
    assert "exists" in hedgerow("schema", "odd.csv", "--out", "draft.toml").err


@pytest.mark.parametrize(
    "entry",
    [
        "range = [2, 1]",
        "range = [0, inf]",
        "range = [0, nan]",
        "range = [0, 1, 2]",
        "range = [0, 2020-01-01]",
        "ranges = [0, 1]",
        'categories = ["a", "A"]',
        "categories = []",
        "range = [0, 1]\ncategories = [0, 1]",
    ],
)
def test_a_bad_entry_is_refused_by_its_column(tmp_path, entry):
    (tmp_path / "bad.toml").write_text(f"[columns.age]\n{entry}")
    with pytest.raises(hr.SettingError, match=r"bad\.toml cannot be used: column 'age'"):
        Schema.of("bad.toml")


def test_cells_are_fitted_one_by_one():
    cells = read_column(["5", "-3", "1e9", "many", None, "1.0"])
    assert_array_equal(Domain((0, 10)).fit(cells).values, [5, 0, 10, np.nan, np.nan, 1])
    assert Domain(categories=("MANY", 5)).fit(cells).values.tolist() == [1, -1, -1, 0, -1, -1]
    assert Domain(categories=(5, 1)).fit_label(cells).values.tolist() == [0, -1, -1, -1, -1, 1]
