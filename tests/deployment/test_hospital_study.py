"""docs/hospital-study.md on real processes, against the pooled tools on the tidied files."""

import json

import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from tests.deployment.reader import follow
from tests.report.test_analysis import text_of

FLAGS = ["diabetes", "treated", "complication", "died"]


def pooled(folder):
    kiel = pd.read_csv(folder / "kiel.csv", sep=";")
    tables = [
        pd.read_csv(folder / "leeds.csv"),
        pd.read_csv(folder / "york.csv", skiprows=3),
        pd.read_csv(folder / "hull.tsv", sep="\t", na_values=[-999]),
        kiel.assign(age=kiel.Alter, sex=kiel.Geschlecht, creatinine=kiel.creatinine / 88.4),
    ]
    table = pd.concat([each[tables[0].columns] for each in tables], ignore_index=True).dropna()
    table[FLAGS] = table[FLAGS].astype(str).isin(["yes", "Y", "1", "True"]).astype(int)
    return table.assign(sex=table.sex.str.lower().str[0] == "m")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:It appears your weights")
def test_from_keygen_to_a_report(tmp_path):
    from lifelines import CoxPHFitter
    from statsmodels.formula.api import logit

    printed = follow("hospital-study.md", tmp_path)
    assert "creatinine" not in printed["check"]

    table = pooled(tmp_path)
    chance = logit("treated ~ age + sex + diabetes + np.log(creatinine)", table).fit().predict()
    table["weight"] = 1 / np.where(table.treated, chance, 1 - chance)
    cox = CoxPHFitter().fit(table, "days", "died", weights_col="weight", formula="treated")
    effect = hr.load(tmp_path / "Effect_on_survival.json").summary()["treatedyes"]
    assert effect.coefficient == pytest.approx(cox.params_.treated, abs=0.002)

    # The figures that the page quotes.
    page = text_of(tmp_path / "report.html")
    assert "0.573 (0.465 to 0.706)" in page and "0.804 (0.707 to 0.914)" in page
    left_out = json.loads(printed["leave-site-out"])
    assert left_out["sites"].keys() == {"leeds", "york", "hull", "kiel"}
    assert left_out["pooled"]["auc"]["estimate"] == pytest.approx(0.68, abs=0.015)
    assert left_out["pooled"]["calibration_slope"]["estimate"] == pytest.approx(1, abs=0.1)
