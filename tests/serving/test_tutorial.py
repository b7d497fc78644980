"""docs/lending.md on real processes."""

import re

import pandas as pd
import pytest

from tests.deployment.reader import follow


@pytest.mark.slow
def test_from_keygen_to_a_served_decision(tmp_path):
    printed = follow("lending.md", tmp_path)
    assert "The lift is" in printed["screen"] and "roaming" not in printed["screen"]
    assert 0.7 < float(re.search(r"^auc +(\S+)", printed["train"], re.MULTILINE)[1]) < 0.78
    assert "debt_ratio" in printed["summary"] and "late_bills" not in printed["summary"]
    scores = pd.read_csv(tmp_path / "scores.csv", float_precision="round_trip")
    assert scores.source.value_counts().to_dict() == {"joint": 600, "own": 400}
    status, answer = printed["curl"]
    (decision,) = answer["predictions"]
    assert (status, decision["source"], decision["reason_1"]) == (200, "joint", "debt_ratio")
    assert decision["points"] == scores.points[1] == pytest.approx(520, abs=15)
    assert re.search(r"debt_ratio .* large", printed["drift"])
    assert "The logs agree." in printed["verify-log"]
