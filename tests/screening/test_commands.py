"""On files, and on real sites with a third party or with none."""

import json

import pandas as pd
import pytest

import hedgerow as hr
from tests.deployment.consortium import Consortium, hedgerow
from tests.screening.lenders import common, loans, tables

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LOANS = loans(700)
BANK, TELCO = tables(LOANS, own=("income", "age", "bad", "recent")).values()
ROLES = ["--id", "id", "--label", "bad", "--person", "id"]
STUDIES = {
    "bank": {"id": "id", "person": "id", "label": "bad", "validation": "recent"},
    "telco": {"id": "id", "shown": {"calls": "usage"}},
}


def printed(*arguments):
    outcome = hedgerow(*arguments, "--json")
    assert not outcome.failed, outcome.err
    return json.loads(outcome.out)


@pytest.fixture
def files(tmp_path):
    BANK.to_csv(tmp_path / "bank.csv", index=False)
    TELCO.to_csv(tmp_path / "telco.csv", index=False)
    return [tmp_path / "bank.csv", tmp_path / "telco.csv"]


def test_overlap_and_screen_on_files(files, tmp_path):
    assert printed("overlap", *files, "--id", "id") == {
        "common": 560,
        "ids": {"bank": 700, "telco": 560},
        "notes": [],
    }
    assert "560 ids in common" in hedgerow("overlap", *files, "--id", "id").out
    for _ in range(2):  # it replaces its own output
        shown = hedgerow("screen", *files, *ROLES, "--no-lift", "--out", tmp_path / "values.csv")
        assert not shown.failed and "calls" in shown.out
    assert len(pd.read_csv(tmp_path / "values.csv")) == 6
    assert "--id" in hedgerow("overlap", *files).err
    assert "--label" in hedgerow("screen", *files, "--id", "id").err
    assert "an input" in hedgerow("screen", *files, *ROLES, "--out", files[0]).err


@pytest.mark.slow
@pytest.mark.parametrize("has_third_party", [False, True])
def test_on_real_sites(has_third_party, tmp_path):
    with Consortium(tmp_path, ["bank", "telco"] if has_third_party else ["telco"]) as parties:
        TELCO.to_csv(tmp_path / "telco.csv", index=False)
        BANK.to_csv(tmp_path / "bank.csv", index=False)
        where, options = parties.as_hub, {}
        if has_third_party:
            parties.start_thread("bank", study=STUDIES["bank"])
        else:
            parties.write_roster("federation.toml", parties.port, ["hub", "telco"])
            study = tmp_path / "study.toml"
            study.write_text(
                "".join(f'{key} = "{name}"\n' for key, name in STUDIES["bank"].items())
            )
            where = [tmp_path / "bank.csv", *where, "--study", study]
            options = {"coordinating_site": "hub"}
        policy = hr.Policy(allow_repeated_ids=True)
        parties.start_thread("telco", policy, study=STUDIES["telco"], **options)

        assert printed("overlap", *where, "--id", "id")["common"] == 560
        found = printed("screen", *where, *ROLES, "--trees", 4, "--depth", 2)
        theirs = [column["column"] for column in found["columns"] if column["site"] == "telco"]
        assert theirs[0] == "usage" and sorted(theirs[1:]) == ["column_3", "column_4"]
        assert found["rows"] == len(common(LOANS))
        assert found["lift"]["low"] < found["lift"]["estimate"] < found["lift"]["high"]
        small = ["--trees", 3, "--depth", 2, "--bins", 8, "--drop", "telco.column_3"]
        trained = printed(
            "train", *where, *ROLES, *small, "--test", "recent", "--out", tmp_path / "model"
        )
        assert (
            trained["test"]["rows"] == common(LOANS).recent.sum() == found["rows"] - trained["rows"]
        )
        assert trained["test"]["auc"] > 0.6 and {"ks", "calibration_slope"} < trained["test"].keys()
