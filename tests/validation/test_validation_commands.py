"""`evaluate`, `leave-site-out` and `recalibrate` on files."""

import json
from pathlib import Path

import pandas as pd
import pytest

import hedgerow as hr
from tests.cli.test_commands import hedgerow  # noqa: F401
from tests.validation.oracles import cohort, fitted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS, FILES = cohort(900, 1, -0.5), "p.csv q.csv r.csv"
STUDY = 'label = "y"\ngroups = ["sex"]\n[subsets]\nwomen = "sex = \'f\'"\n'


@pytest.fixture
def run(hedgerow):  # noqa: F811
    for start, name in enumerate(FILES.split()):
        ROWS[start::3].to_csv(name, index=False)
    fitted().save("m.json")
    Path("study.toml").write_text(STUDY)
    return hedgerow


@pytest.mark.slow
def test_evaluate_by_group_with_curves_and_tables(run):
    plain = json.loads(run(f"evaluate m.json {FILES} --json").out)
    assert {"brier", "calibration_slope", "calibration_intercept", "auc_low"} < plain.keys()
    assert plain == hr.load("m.json").evaluate(hr.simulate(FILES.split()))
    found = json.loads(run(f"evaluate m.json {FILES} --by sex --curves --json").out)
    assert found["groups"] == hr.load("m.json").evaluate(hr.simulate(FILES.split()), by="sex")
    assert found["auc_high"] == plain["auc_high"] and found["gaps"][0]["against"] == "f"
    for table, name in [("gaps", "against"), ("decision", "net_benefit"), ("metrics", "low")]:
        out = run(f"evaluate m.json {FILES} --by sex --table {table} --out t.csv").out
        assert name in pd.read_csv("t.csv") and "Gaps between groups" in out
    assert "only with --by" in run("evaluate m.json p.csv --table gaps --out t.csv", False).err
    assert "only with --out" in run("evaluate m.json p.csv --table gaps", False).err


@pytest.mark.slow
def test_leave_site_out(run):
    line = f"leave-site-out {FILES} --model linear --label y"
    found = json.loads(run(f"{line} --json --out t.csv").out)
    assert list(found["sites"]) == list(pd.read_csv("t.csv").site.unique()) == ["p", "q", "r"]
    assert "Pooled by random effects" in run(f"{line} --table pooled --out t.csv").out
    saved = pd.read_csv("t.csv", index_col="metric")
    assert saved.prediction_low["auc"] == pytest.approx(found["pooled"]["auc"]["prediction_low"])
    assert "needs a label" in run(f"leave-site-out {FILES} --model kmeans", False).err


def test_recalibrate_on_a_subset_of_the_study(run):
    line = "recalibrate m.json p.csv --out own.json --subset women"
    found = json.loads(run(f"{line} --study study.toml --json").out)
    women = ROWS[::3].query("sex == 'f'")
    assert found == pytest.approx(
        {"rows": len(women), **fitted().recalibrate(women).recalibration_}
    )
    assert hr.load("own.json").evaluate(women)["calibration_slope"] == pytest.approx(1)
    assert "slope 1." in run("recalibrate m.json p.csv --out own.json --intercept-only").out
    assert "in a study" in run(line, False).err
    assert "also an input" in run("recalibrate m.json p.csv --out m.json", False).err


@pytest.mark.slow
def test_processes_over_grpc_give_the_same(run):
    line = f"evaluate m.json {FILES} --study study.toml --by sex --curves --json"
    near, far = (json.loads(run(line + how).out) for how in ("", " --transport grpc"))
    for name in "fm":  # each process has a secret of its own
        assert far["groups"][name] == pytest.approx(near["groups"][name], abs=0.01)
    assert len(far["decision_curve"]) == len(near["decision_curve"]) > 3
