"""Description and the survival tests at real sites give what simulated sites do."""

import json
import warnings

import msgspec
import numpy as np
import pytest

import hedgerow as hr
from tests.deployment.consortium import Consortium
from tests.stats.cohorts import cohort

pytestmark = pytest.mark.slow
ROWS = cohort("days").drop(columns="site").sort_values("x")
ROWS["dose"] = np.where(ROWS.x > -0.5, np.sin(ROWS.y), np.nan)  # which one shard lacks
STUDY = """
label = "y"
event = ["event", "cause"]
groups = ["treated", "ward"]
subsets = {high = "x > 0"}
"""


def analyses(sites, read=float):
    model = hr.CoxRegression(test_hazards=True)
    with warnings.catch_warnings(action="ignore"):
        table = hr.stats(sites, by="treated")
        model.fit(sites, "y", event="event", drop=["cause", "dose"])
        found = [
            [table.groups[[*table.groups][1]].columns[name] for name in ("x", "dose")],
            hr.crosstab(sites, "ward", "treated").test,
            hr.correlations(sites, ["x", "y", "dose"]),
            hr.correlations(sites, ["x", "y", "dose"], method="spearman"),
            hr.kaplan_meier(sites, "y", "event", by="ward"),
            hr.cumulative_incidence(sites, "y", "cause", by="treated"),
            model.summary().hazards,
        ]
    return json.loads(msgspec.json.encode(found), parse_float=read)


def roughly(text):
    return pytest.approx(float(text), rel=2e-3)


def test_real_sites(tmp_path):
    (study := tmp_path / "study.toml").write_text(STUDY)
    (policy := tmp_path / "policy.toml").write_text('actions = ["train", "stats"]')
    with Consortium(tmp_path) as consortium:
        for at, name in enumerate(consortium.names):
            ROWS[at::3].to_csv(consortium.files[name], index=False)
            consortium.start_process(name, "--study", study, "--policy", policy)
        with consortium.listen() as sites:
            found = analyses(sites)
        assert found == analyses(hr.simulate(consortium.files, study=study), roughly)
