"""The report of `train`: for every kind of model, and with nothing that the coordinator lacked."""

import html
import re
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import hedgerow as hr
from hedgerow.cli.main import app
from hedgerow.report.exposure import exposure_of, exposures
from hedgerow.runtime.options import MODELS
from hedgerow.runtime.registry import methods_for
from hedgerow.studies.variants import TITLES
from tests.helpers import patients

DOCS = Path(__file__).parents[2] / "docs"
N_ROWS = 1237


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    whole = patients(n=N_ROWS).drop(columns="admitted")
    for number, name in enumerate("abc"):
        whole[number::3].to_csv(folder / f"{name}.csv", index=False)
    matched = whole.assign(id=np.arange(N_ROWS))[:300]
    matched[["id", "age", "smoker", "y"]].to_csv(folder / "clinic.csv", index=False)
    matched[["id", "dose", "marker", "ward"]].to_csv(folder / "lab.csv", index=False)
    (folder / "schema.toml").write_text(
        "[columns]\nage.range = [0, 100]\ndose.range = [-4, 4]\nmarker.range = [0, 20]\n"
        'ward.categories = ["east", "north", "south", "west"]\n'
        'smoker.categories = [false, true]\ny.categories = ["no", "yes"]\n'
    )
    return folder


def text_of(page):
    body = page.read_text().partition("</style>")[2]
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", body)).split())


@pytest.fixture
def report(folder, tmp_path):
    def report(options, command="train"):
        names = ["clinic", "lab"] if "--id" in options else "abc"
        files = [f"{folder / name}.csv" for name in names]
        schema = ["--schema", str(folder / "schema.toml")] * (names == "abc" and "--eps" in options)
        outputs = ["--out", str(tmp_path / "model"), "--report", str(tmp_path / "page.html")]
        arguments = [command, *files, *schema, *outputs, *options.split()]
        assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
        return text_of(tmp_path / "page.html")

    return report


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ("--trees 3 --validation 0.2", ["3 trees to predict y", "AUC", "Learning curve", "age <"]),
        ("--trees 3 --strategy worst-first", ["each site's loss", "no rows were held back"]),
        ("--trees 2 --depth 2 --protocol sealed", ["Sealed training", "no histogram"]),
        ("--model tree --depth 2", ["1 tree to", "y = yes", "totals count rows"]),
        ("--model forest --trees 3 --strategy local", ["own trees", "share of the splits"]),
        ("--model linear", ["logistic regression", "Odds ratio", "95% interval"]),
        ("--model svm --max-iter 3", ["near the margin"]),
        ("--model mlp --max-iter 2 --hidden 4", ["excite each unit"]),
        ("--model linear --epsilon 1", ["epsilon 1 and delta", "Coefficients"]),
        ("--model forest --trees 2 --epsilon 1", ["Differentially private"]),
    ],
)
@pytest.mark.slow
def test_each_kind_of_model_has_a_report(report, options, phrases):
    text = report(f"--label y {options}")
    assert [phrase for phrase in [*phrases, "kB received"] if phrase not in text] == []
    assert "Calibration" not in text


def test_clusters_are_reported_with_their_centres(report):
    text = report("--model kmeans --clusters 2 --drop y")
    assert "3 sites trained 2 clusters." in text
    assert "Centres" in text


def test_coefficients_are_those_of_the_saved_model(report, tmp_path):
    text = report("--label y --model linear")
    age = hr.load(tmp_path / "model").summary()["age"]
    assert f"age {age.coefficient:.3g} {age.standard_error:.3g} {age.low:.3g} to" in text


def test_a_private_run_reports_no_exact_figure(report, tmp_path):
    exact = [f"{N_ROWS:,} rows", " Time ", "Which columns matter"]
    control = report("--label y --trees 2")
    assert all(phrase in control for phrase in exact)
    text = report("--label y --trees 2 --epsilon 0.001")
    noisy = hr.load(tmp_path / "model").n_rows_
    assert f"about {noisy:,} row" in text
    assert not any(phrase in text.replace(f"about {noisy:,} row", "") for phrase in exact)


@pytest.mark.parametrize(
    "options",
    [
        "--trees 2 --depth 2 --bins 8 --increasing dose",
        "--trees 2 --depth 2 --protocol buckets --epsilon 4",
        "--trees 2 --depth 2 --protocol two-party",
        "--model linear",
    ],
)
@pytest.mark.slow
def test_a_vertical_run_names_no_sites_columns_or_classes(report, tmp_path, options):
    private = re.compile(r"\b(age|smoker|dose|marker|ward|north)\b")
    text = report(f"--label y --id id --validation 0.2 {options}")
    assert ". Site lab had 300 ids" in text
    assert "loss lower is better" in text
    assert not private.search(text)
    # The names were within reach, in the parts, and a page that may show them does.
    assert private.search((tmp_path / "model" / "lab.json").read_text())
    assert private.search(report("--label y --trees 1 --out " + str(tmp_path / "other")))


def test_a_report_cannot_replace_the_model_or_come_from_a_dry_run(report, tmp_path):
    with pytest.raises(hr.SettingError, match="cannot be the model"):
        report(f"--label y --report {tmp_path / 'model'}")
    with pytest.raises(hr.SettingError, match="only with train"):
        report("--label y", command="check")


def test_every_way_of_training_says_who_learns_what_and_where_the_manual_does():
    ways = [
        (method, model, partition == "vertical")
        for model in MODELS
        for partition in ("horizontal", "vertical")
        for method in methods_for(model, partition)
    ]
    assert {method for method, *_ in ways} == set(TITLES) - {"alone", "pooled"}
    used = [exposure_of(*way) for way in ways]
    for name, exposure in exposures().items():
        assert exposure in used
        page, _, anchor = exposure.page.partition("#")
        headings = re.findall("^#+ (.*)", (DOCS / page).read_text(), re.MULTILINE)
        assert anchor in [heading.lower().replace(" ", "-") for heading in headings], name


def test_the_ways_said_to_need_consent_are_those_that_a_default_policy_lacks():
    needing = {name for name, exposure in exposures().items() if exposure.needs_consent}
    assert needing == set(TITLES) - {"alone", "pooled", "private", *hr.Policy().strategies}
