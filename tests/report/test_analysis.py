"""A study's results on one page."""

import re
from html import unescape
from pathlib import Path

import numpy as np
import pytest

import hedgerow as hr
from hedgerow.report.analysis import section_of
from hedgerow.report.charts import Forest, ForestLine, digits
from tests.cli.test_commands import hedgerow  # noqa: F401
from tests.helpers import patients

STUDY = """
label = ["ill", "y"]
event = "event"
groups = ["smoker"]

[subsets]
older = "age >= 40"
"""


def cohort(n=900, seed=0):
    frame = patients("aft", n, seed).drop(columns="admitted")
    return frame.assign(ill=patients("logistic", n, seed).y)


def text_of(path):
    body = Path(path).read_text().split("<body>")[1]
    return unescape(" ".join(re.sub("<[^>]*>", " ", body).split()))


def test_a_forest_plot_has_each_terms_ratio_and_interval_on_a_log_axis():
    model = hr.LogisticRegression(formula="ill ~ age + smoker").fit(cohort(300))
    forest, age = section_of(model).model.forest, model.summary()["age"]
    assert [line.name for line in forest.lines] == model.summary().columns()["term"][1:]
    assert forest.lines[0][1:4] == pytest.approx(np.exp([age.coefficient, age.low, age.high]))
    places = [forest.axis.at(x) for x in (1 / 1.1, 1, 1.1)]
    assert forest.mark == 1 and places[1] == pytest.approx(np.mean(places), abs=0.01)


@pytest.mark.parametrize("ends", [(1, 1), (0.98, 1.01), (0, 1e300), (3, 7), (1e-9, 1e-8)])
def test_an_axis_of_ratios_has_a_tick_at_one_and_few_others(ends):
    axis = Forest.of([ForestLine("x", ends[0], *ends)], 1, are_ratios=True).axis
    assert 1 in axis.ticks and len(axis.ticks) <= 7
    assert 0 <= axis.at(ends[0]) <= axis.at(ends[1]) <= 100


@pytest.mark.slow
def test_commands_results_make_one_page_with_a_methods_paragraph(hedgerow):  # noqa: F811
    for seed, name in enumerate("abc"):
        cohort(seed=seed).to_csv(f"{name}.csv", index=False)
    Path("study.toml").write_text(STUDY)
    sites = "a.csv b.csv c.csv --study study.toml"
    formula = "ill ~ age + smoker + marker"
    hedgerow(f"train {sites} --model linear --formula '{formula}' --subset older --out Risk.json")
    commands = {
        "Table_1": f"stats {sites} --by smoker",
        "Wards": f"stats {sites} --crosstab ward smoker",
        "Survival": f"survival {sites} --label y --event event --by smoker",
        "Validation": f"evaluate Risk.json {sites} --by smoker --curves",
        "Sites": f"leave-site-out {sites} --model linear --formula '{formula}'",
    }
    for name, command in commands.items():
        Path(f"{name}.json").write_text(hedgerow(f"{command} --json").out)
    files = " ".join(f"{name}.json" for name in [*commands, "Risk"])
    for _ in range(2):
        hedgerow(f"report {files} --study study.toml --out page.html")

    model, text = hr.load("Risk.json").model_, text_of("page.html")
    for heading in [
        "Table 1",
        "Kaplan-Meier curves",
        "Log-rank",
        "Calibration",
        "Decision curve",
        "a new site",
    ]:
        assert heading in text
    methods = text.split("Methods")[-1]
    assert f"({formula}), using {model.record.rows:,} rows of the subset older" in methods
    assert f"{model.cases.excluded} rows were excluded" in methods
    assert model.digest()[:16] in methods and "older is age >= 40" in methods

    Path("other.json").write_text(hedgerow(f"stats {sites} --json").out)
    for file in "other.json", "a.csv":
        assert "is no model" in hedgerow(f"report {file} --out page.html", succeeds=False).err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_weighted_curves_and_cox_models_left_out_are_described_rightly():
    sites = hr.simulate([cohort(300, seed) for seed in range(3)])
    propensity = hr.LogisticRegression(formula="smoker ~ age").fit(sites)
    method = section_of(hr.kaplan_meier(sites, "y", "event", propensity=propensity)).method
    assert "robust" in method and "propensity weights" in method and "Greenwood" not in method
    left_out = hr.leave_site_out(hr.CoxRegression(formula="Surv(y, event) ~ age"), sites)
    assert "within site concordance" in section_of(left_out).forests


def test_estimates_keep_three_digits():
    assert [*map(digits, [2.5, 0.69, -0.002, 99.99, 1234.5, None])] == [
        "2.50", "0.690", "-0.002", "100", "1,234", ""
    ]  # fmt: skip


def test_what_a_report_cannot_show_is_refused(tmp_path):
    with pytest.raises(hr.SettingError, match="cannot show a list"):
        hr.write_report({"Numbers": [1, 2]}, tmp_path / "page.html")
