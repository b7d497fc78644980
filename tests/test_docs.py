"""The manual's and the docstrings' code runs, links lead somewhere, and everything is named."""

import doctest
import functools
import inspect
import re
import shlex
import shutil
import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import pytest
import typer

import hedgerow as hr
from hedgerow.cli.main import app
from hedgerow.cli.reference import commands, reference
from hedgerow.data.study import KEYS
from hedgerow.runtime import identity, jobs
from hedgerow.runtime.roster import Roster

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: (path, path.read_text("utf-8"))
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
TUTORIALS = "lending.md", "hospital-study.md"
PROGRAM = typer.main.get_command(app)
# These wait for other parties, or read what only those make. They are parsed, and not run.
NEEDS_OTHERS = re.compile(
    r"(site|serve|verify-log|score (deal|offer|ask)|nvflare (site|server|predict)) "
    r"|(train|check|predict|evaluate|overlap|screen|stats) .*--(federation|dask) "
)
SCHEMA = """[columns]
age.range = [0, 120]
cost.range = [0, 1000]
days.range = [0, 5000]
patient_id.range = [0, 1000]
""" + "".join(
    f"{name}.categories = [false, true]\n"
    for name in ["treated", "died", "disease", "ill", "outcome", "readmitted"]
)


def patients(n=450):
    random = np.random.default_rng(0)
    age = random.integers(18, 90, n)
    labels = ["disease", "ill", "outcome", "readmitted"]
    return pd.DataFrame(
        {
            "patient_id": np.arange(n),
            "age": age,
            "cost": random.gamma(3, age).round(2),
            "treated": random.random(n) < 0.5,
            "days": random.exponential(30_000 / age).round() + 1,
            "died": random.random(n) < 0.8,
        }
        | {label: age + random.normal(0, 25, n) > 55 for label in labels}
    )


def customers(n=200):
    """The tables of the organisations that share people, by name."""
    random = np.random.default_rng(0)

    def table(key, *columns):
        return pd.DataFrame({key: np.arange(n)} | {name: random.normal(size=n) for name in columns})

    bank, clinic = table("customer", "income", "spend"), table("patient", "age", "target")
    for label in ("default", "defaulted"):
        bank[label] = bank.income + random.normal(size=n) < 0
    calls = table("customer", "calls", "texts")
    others = {"shop": table("customer", "basket"), "lab": table("patient", "s1", "s3", "s5")}
    return {"bank": bank, "telco": calls, "phone": calls, "clinic": clinic, **others}


PATIENTS = patients()
THIRDS = [PATIENTS[start::3] for start in range(3)]


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """A folder with the files that the manual takes for granted."""
    folder = tmp_path_factory.mktemp("manual")
    tables = {"all": PATIENTS.assign(hospital=np.resize(["a", "b", "c"], len(PATIENTS)))}
    tables |= dict.fromkeys(["new_patients", "new", "rows"], PATIENTS[:20])
    for names in ("leeds york hull", "leeds_test york_test hull_test", "north south west", "a b c"):
        tables |= dict(zip(names.split(), THIRDS, strict=True))
    for name, table in customers().items():
        tables |= {name: table, f"{name}_may": table}
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    THIRDS[2].to_parquet(folder / "hull.parquet")
    THIRDS[0].to_csv(folder / "kiel.csv", index=False, sep=";", decimal=",", encoding="cp1252")
    with closing(sqlite3.connect(folder / "clinic.db")) as database:
        PATIENTS.to_sql("patients", database)
    hr.BoostingClassifier(2, max_depth=2).fit(PATIENTS, "disease").save(folder / "model.json")
    (folder / "schema.toml").write_text(SCHEMA)
    (folder / "policy.toml").write_text("privacy.budget = 3")
    for party in ("hub", "leeds", "york", "hull"):
        identity.generate(party, folder)
    roster = next(code for _, code in BLOCK.findall(PAGES["deployment.md"][1]) if "[sites]" in code)
    (folder / "federation.toml").write_text(roster)
    return folder


@pytest.fixture
def small_jobs(monkeypatch):
    """The manual trains a hundred trees, where two show as well that a line works."""
    usual = jobs._settings

    def smaller(*arguments):
        settings = usual(*arguments)
        most = {"n_estimators": 2, "max_depth": 2, "max_bins": 8, "n_components": 16}
        return msgspec.structs.replace(
            settings,
            **{
                name: min(value, limit)
                for name, limit in most.items()
                if (value := getattr(settings, name, None))
            },
        )

    monkeypatch.setattr(jobs, "_settings", smaller)


@pytest.fixture
def simulated_listening(monkeypatch):
    signature = inspect.signature(hr.listen)

    @functools.wraps(hr.listen)
    def listen(*arguments, **options):
        if key := signature.bind(*arguments, **options).arguments.get("id"):
            return hr.simulate(["bank.csv", "telco.csv"], id=key, folder="kept")
        return hr.simulate(THIRDS)

    monkeypatch.setattr(hr, "listen", listen)


def assumed_names():
    """What examples take for granted. The Dask example guards its cluster by __name__."""
    names = {"__name__": "manual", "hr": hr, "all_rows": pd.read_csv("all.csv")}
    names |= {"sites": hr.simulate(THIRDS), "test_sites": hr.simulate(THIRDS)}
    names |= {"york_frame": THIRDS[1], "new_patients": PATIENTS[:20]}
    return names | {"X": PATIENTS[["age"]], "y": PATIENTS.cost}


def command_lines(block):
    """As typed: with every [optional part], and with files in place of FILE..."""
    block = block.replace("\\\n", " ").replace("FILE...", "leeds.csv york.csv hull.csv")
    lines = re.findall(r"(?:^|&& )hedgerow (.*)", block, re.MULTILINE)
    return [shlex.split(re.sub(r"[\[\]]", "", line), comments=True) for line in lines]


def parse(words):
    command = PROGRAM
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    command.make_context("hedgerow", words)


def run(words, printed):
    if NEEDS_OTHERS.match(" ".join(words)):
        parse(words)
        return
    if words[0] == "keygen":
        for file in Path().glob(f"{words[1]}.[kc][er][yt]"):
            file.unlink()
    if words[0] == "schema":
        Path("schema.toml").unlink()
    heads = re.findall(r"Head: (\w+)", printed)
    words = [heads[-1] if word == "HASH" else word for word in words]
    assert not PROGRAM.main(words, "hedgerow", standalone_mode=False)
    if words[0] == "schema":
        Path("schema.toml").write_text(SCHEMA)  # as its reader fills it in


def load(text):
    Path("shown.toml").write_text(text)
    keys = tomllib.loads(text)
    reader = Roster.load if "sites" in keys else hr.Policy.load
    if set(keys) <= set(KEYS):
        Path("study.toml").write_text(text)
        reader = hr.Study.of
    reader("shown.toml")


@pytest.mark.usefixtures("small_jobs", "simulated_listening")
@pytest.mark.parametrize(  # the tutorials have tests of their own, on real sites
    "page", [name for name, (_, text) in PAGES.items() if "```" in text and name not in TUTORIALS]
)
@pytest.mark.slow
def test_a_pages_code_runs_from_top_to_bottom(page, examples, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(examples, tmp_path / "work"))
    names = assumed_names()
    printed = ""
    for language, code in BLOCK.findall(PAGES[page][1]):
        if language == "python":
            program = compile(code, page, "exec")
            if "import dask" not in code:
                exec(program, names)
        elif language == "toml":
            load(code)
        else:
            for words in command_lines(code):
                run(words, printed)
                printed += capsys.readouterr().out


def test_a_wrong_line_would_be_noticed():
    with pytest.raises(Exception, match="No such option"):
        run(command_lines("hedgerow site a.csv --federation f --key k [--polcy p]")[0], "")


def anchors(text):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    path, text = PAGES[page]
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", text)):
        file, _, anchor = target.partition("#")
        yield target, (path.parent / file).resolve() if file else path, anchor


def test_links_and_anchors_resolve():
    broken = [
        f"{page}: {target}"
        for page in PAGES
        for target, file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file.read_text("utf-8")))
    ]
    assert not broken


def test_every_page_is_linked_to():
    linked = {file.name for page in PAGES for _, file, _ in links(page) if file.name != page}
    orphans = set(PAGES) - linked - {"README.md"}
    assert not orphans


MANUAL = "\n".join(text for _, text in PAGES.values())
OPTION = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
SPELLINGS = [
    {*option.opts, *option.secondary_opts}
    for _, command in commands(PROGRAM)
    for option in command.params
    if option.param_type_name == "option"
]


def test_every_command_and_option_is_mentioned():
    assert not [
        name for name, _ in commands(PROGRAM) if not re.search(rf"(hedgerow |`){name}\b", MANUAL)
    ]
    mentioned = set(OPTION.findall(MANUAL))
    assert not {min(spellings) for spellings in SPELLINGS if not spellings & mentioned}


def test_every_option_in_the_prose_exists():
    quoted = re.findall(r"`([^`]+)`", BLOCK.sub("", MANUAL))
    ours = [text for text in quoted if text.startswith(("--", "hedgerow ", *PROGRAM.commands))]
    known = {"--help", "--version", "--nthreads"}.union(*SPELLINGS)  # the last is Dask's
    unknown = set(OPTION.findall(" ".join(ours))) - known
    assert not unknown


def test_the_reference_is_current():
    remedy = "Run: python -m hedgerow.cli.reference > docs/reference.md"
    assert PAGES["reference.md"][1] == reference(), remedy


# Users are given these, and never make one.
RESULTS = {
    "Balance", "Drift", "Scorecard", "SiteValidation", "Validation",
    "Audit", "ColumnSummary", "Comparison", "CrossTable", "Federation", "Guarantee",
    "ChiSquared", "Correlations", "CumulativeIncidence", "TableOne",
    "LedgerStatement", "PrivateScores", "RegressionSummary", "SurvivalCurve",
    "Screening", "Service", "TableSummary", "TreeChain",
}  # fmt: skip
CALLED = [name for name in hr.__all__ if name not in RESULTS and not name.endswith("Error")]


def undocumented(function):
    text = inspect.cleandoc(function.__doc__ or "")
    entries = re.findall(
        r"^(\S[^:\n]*)", text.partition("Parameters\n----------\n")[2], re.MULTILINE
    )
    named = {name.strip(" *\\") for entry in entries for name in entry.split(",")}
    named |= set(re.findall(r"`(\w+)`", text)) if not entries and "\n" not in text else set()
    parameters = inspect.signature(function).parameters
    return [name for name in parameters if name not in {"self", *named} and name[0] != "_"]


def test_the_stub_exports_all_that_it_imports():
    stub = Path(hr.__file__).with_suffix(".pyi").read_text()
    assert sorted(re.findall(r'"(\w+)"', stub.partition("__all__")[2])) == hr.__all__
    assert (
        hr.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    )


@pytest.mark.parametrize("name", hr.__all__)
def test_a_public_name_documents_every_parameter(name):
    public = getattr(hr, name)
    assert public.__doc__ and not public.__doc__.startswith(f"{public.__name__}(")
    if name not in CALLED:
        return
    assert not undocumented(public)
    assert ">>> " in public.__doc__
    if hasattr(public, "fit"):
        methods = inspect.getmembers(public, inspect.isfunction)
        ours = [m for n, m in methods if n[0] != "_" and m.__module__.startswith("hedgerow")]
        assert not {m.__name__: missing for m in ours if (missing := undocumented(m))}


@pytest.mark.usefixtures("small_jobs", "simulated_listening")
@pytest.mark.parametrize("name", CALLED)
@pytest.mark.slow
def test_a_docstrings_example_runs(name, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(examples, tmp_path / "work"))
    example = doctest.DocTestParser().get_doctest(
        getattr(hr, name).__doc__, assumed_names(), name, None, 0
    )
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed
