"""Every option against every way of training: it changes the job, or it is refused."""

import re
import shlex

import pytest
import typer
from sklearn.base import clone

import hedgerow as hr
from hedgerow.cli.parsing import option_names, with_groups
from hedgerow.cli.reference import EQUIVALENTS
from hedgerow.cli.request import Request, TrainingCommand
from hedgerow.errors import SettingError
from hedgerow.estimators.loading import ESTIMATORS
from hedgerow.estimators.parameters import documented
from hedgerow.runtime.options import MODELS
from tests.deployment.consortium import hedgerow
from tests.helpers import patients

SCHEMA = """columns.x.range = [1, 2]
columns.y.range = [0, 9]
"""
CLASSES = SCHEMA.replace("range = [0, 9]", 'categories = ["no", "yes"]')
PRIVATE = "--epsilon 1 --schema schema.toml"

# Each option with a value that is not its default, and then any option that it needs.
TRIALS = """
    --event e | --weight w | --offset o | --drop d | --categorical x | --validation 0.2
    --person p | --patience 3 + --validation 0.2 | --seed 7 | --task poisson | --balance-classes
    --positive no | --strategy bagging | --combine all | --keep-trees 3 + --combine random
    --test t | --id k | --label-site a | --protocol two-party | --share-first-tree
    --mechanism distance | --gradient-sampling + --subsample 0.5
    --epsilon 2 + --schema schema.toml | --schema other.toml | --delta 1e-7 | --honest-sites 1
    --site-epsilon a=0.5 | --max-rows-per-person 3 + --person p
    --loss huber | --criterion squared_error | --trees 7 | --trees-per-round 2 | --depth 3
    --bins 9 | --learning-rate 0.3 | --min-leaf 5 | --subsample 0.5 | --column-share 0.5
    --l1 2 | --l2 2 | --increasing x | --decreasing x | --solver lbfgs | --max-iter 9
    --stratify + --event e | --clusters 3 | --starts 2 | --no-scale | --batch-size 9
    --kernel rbf | --cost 2 | --gamma 2 + --kernel rbf | --components 9 + --kernel rbf | --tube 0.3
    --hidden 9 | --activation tanh | --entry t + --event e | --subset s
    --max-features 2 | --class-weight yes=2 | --no-bootstrap | --huber-delta 2 + --loss huber
    --tweedie-power 1.2 + --loss tweedie | --aft-scale 2 + --event e | --alpha 0.1 | --tol 0.1
    --l1-ratio 0.5 + --alpha 0.1 | --init 1,2 + --clusters 1
    --max-no-improvement 3 + --batch-size 9
    --formula y~x | --errors robust | --family gamma | --contrast x | --test-term x
    --no-random-intercept | --no-reml + --random-intercept | --no-test-hazards + --event e
    --blanks complete | --imputations 3 + --blanks impute | --auxiliary z + --blanks impute
    --propensity arm.json | --estimand att + --propensity arm.json
    --stabilised + --propensity arm.json
    --base-points 500 | --base-odds 20 | --points-to-double 40
"""
PLAIN = "drop categorical validation weight person min-leaf seed"
TREES = f"{PLAIN} task balance-classes class-weight depth bins column-share max-features"
FOREST = f"{TREES} criterion no-bootstrap"
AMOUNTS = "loss huber-delta tweedie-power"
LOSSES = f"{AMOUNTS} event aft-scale"
BOOSTING = f"{TREES} trees learning-rate subsample l1 l2 increasing decreasing patience"
LINEAR = f"{PLAIN} task balance-classes class-weight offset l2 max-iter cost alpha"
ANALYSIS = (
    "formula errors family contrast test-term no-random-intercept no-reml no-test-hazards blanks "
    "imputations auxiliary propensity estimand stabilised"
)
POINTS = "base-points base-odds points-to-double"
SCORECARD = " ".join({*BOOSTING.split(), *POINTS.split()} - {"task", "depth"})
VERTICAL = "id label-site test"
NOISY = "drop validation epsilon schema delta honest-sites site-epsilon person max-rows-per-person"
TAKES = {
    "": f"{BOOSTING} {LOSSES} offset trees-per-round strategy id epsilon",
    "--strategy cyclic": f"{BOOSTING} {LOSSES} strategy",
    "--strategy worst-first": f"{BOOSTING} {LOSSES} strategy",
    "--strategy shared-leaves": f"{BOOSTING} {LOSSES} strategy",
    "--model forest": f"{FOREST} trees id epsilon",
    "--model extra-trees": f"{FOREST} trees id epsilon",
    "--model tree": f"{FOREST} id epsilon",
    "--model forest --strategy local": f"{FOREST} trees combine keep-trees",
    "--model linear": f"{LINEAR} {ANALYSIS} event entry stratify l1 l1-ratio solver id epsilon",
    "--model scorecard": f"{SCORECARD} strategy id epsilon",
    "--id i --model scorecard --protocol secureboost": (
        f"{SCORECARD} {VERTICAL} gradient-sampling share-first-tree protocol"
    ),
    "--id i --model scorecard --protocol buckets --epsilon 4": f"{SCORECARD} {VERTICAL} mechanism",
    f"{PRIVATE} --model scorecard": f"{NOISY} {POINTS} positive seed trees bins learning-rate",
    "--model svm": f"{PLAIN} balance-classes class-weight max-iter tol kernel cost gamma "
    "components tube",
    "--model mlp": f"{PLAIN} l2 max-iter learning-rate batch-size hidden activation patience tol",
    "--model kmeans": f"{PLAIN} max-iter batch-size clusters starts no-scale epsilon tol init "
    "max-no-improvement",
    "--id i": f"{BOOSTING} {VERTICAL} offset trees-per-round tweedie-power protocol",
    "--id i --model forest": f"{FOREST} {VERTICAL} trees protocol",
    "--id i --model linear": f"{LINEAR} {VERTICAL} protocol no-random-intercept",
    "--id i --protocol secureboost": (
        f"{BOOSTING} {VERTICAL} offset trees-per-round {AMOUNTS} gradient-sampling "
        "share-first-tree protocol"
    ),
    "--id i --protocol buckets --epsilon 4": (
        f"{BOOSTING} {VERTICAL} offset trees-per-round mechanism {AMOUNTS}"
    ),
    PRIVATE: f"{NOISY} task seed trees depth bins learning-rate",
    f"{PRIVATE} --model forest": f"{NOISY} task seed trees depth bins min-leaf",
    f"{PRIVATE} --model tree": f"{NOISY} task depth bins min-leaf",
    f"{PRIVATE} --model linear": f"{NOISY} task l2 cost alpha max-iter min-leaf",
    f"{PRIVATE} --model kmeans": f"{NOISY} seed max-iter clusters no-scale init",
}

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command(cls=TrainingCommand)
@with_groups()
def build(context: typer.Context, request: Request):
    context.obj.append(request.job())


COMMAND = typer.main.get_command(app)


def job_of(line):
    """None if it is refused."""
    jobs = []
    label = "" if "kmeans" in line else "--label y"
    try:
        COMMAND.main(shlex.split(f"{line} {label}"), standalone_mode=False, obj=jobs)
    except SettingError:
        return None
    return jobs[0]


def trials():
    for trial in re.split(r"[|\n]", TRIALS.strip()):
        option, _, needed = trial.partition("+")
        yield option.split()[0].removeprefix("--"), option, needed


def test_every_option_is_tried():
    names = {name.split("/")[-1].removeprefix("--") for name in option_names(Request).values()}
    assert {name for name, _, _ in trials()} == names - {"label", "model"}


@pytest.mark.parametrize("way", TAKES)
@pytest.mark.slow
def test_an_option_changes_the_job_or_is_refused(way, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    schema = CLASSES if "scorecard" in way else SCHEMA
    (tmp_path / "schema.toml").write_text(schema)
    (tmp_path / "other.toml").write_text(schema.replace("2", "3"))
    hr.LogisticRegression().fit(patients()[["age", "smoker"]], "smoker").save("arm.json")
    taken = set()
    for name, option, needed in trials():
        if option.strip() not in way and (job := job_of(f"{way} {needed} {option}")):
            assert job != job_of(f"{way} {needed}"), f"--{name} is ignored"
            taken.add(name)
    has_classes = "kmeans" not in way and PRIVATE not in way  # whose schema has a range for y
    general = [*["subset"] * ("--id" not in way), *["positive"] * has_classes]
    assert taken == {*TAKES[way].split(), *general}


@pytest.mark.parametrize("model", MODELS)
def test_help_shows_the_options_that_some_way_of_training_takes(model, capsys):
    COMMAND.main(["--model", model, "--help"], standalone_mode=False)
    shown = set(re.findall(r"^  (?:--[\w-]+ / )?--([\w-]+)", capsys.readouterr().out, re.MULTILINE))
    family = "forest" if model in ("extra-trees", "tree") else model
    ways = [
        way
        for way in TAKES
        if re.findall(r"--model (\S+)", way) in ([family], [] if family == "boosting" else None)
    ]
    taken = {name for way in ways for name in TAKES[way].split()} - (
        {"trees"} if model == "tree" else set()
    )
    general = {"help", "model", "label", "subset", "positive", "task", "strategy"}
    assert shown - general == taken - general


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_parameter_has_an_option(estimator):
    own = {entry.parameter.name for entry in documented(estimator) if not entry.option}
    assert own <= EQUIVALENTS.keys()


@pytest.mark.parametrize(
    ("line", "estimator"),
    [
        ("--loss huber --huber-delta 2", hr.BoostingRegressor(loss="huber", huber_delta=2)),
        (
            "--class-weight a=2 --class-weight b=1",
            hr.BoostingClassifier(class_weight={"a": 2, "b": 1}),
        ),
        (
            "--model forest --criterion gini --no-bootstrap --max-features log2",
            hr.ForestClassifier(bootstrap=False, max_features="log2"),
        ),
        ("--model linear --cost 4 --l1-ratio 0.25", hr.LogisticRegression(4, l1_ratio=0.25)),
        ("--model linear --alpha 0.1", hr.LinearRegression(0.1)),
        ("--model svm --kernel rbf --gamma auto --tol 0.1", hr.SVC(gamma="auto", tol=0.1)),
        (
            "--model kmeans --clusters 2 --init 1,2 --init=-3,4",
            hr.KMeans(2, init=[[1, 2], [-3, 4]]),
        ),
        (
            "--model mlp --hidden 4 --hidden 2 --patience 3",
            hr.MLPClassifier((4, 2), n_iter_no_change=3),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_command_and_an_estimator_make_the_same_settings(line, estimator):
    _, job = estimator._job(hr.Federation([]), None if "kmeans" in line else "y")
    assert job_of(line).settings == job.settings


def test_a_loaded_logistic_regression_restates_alpha_as_the_same_penalty(tmp_path):
    table, path = tmp_path / "rows.csv", tmp_path / "model.json"
    patients()[["age", "dose", "y"]].to_csv(table, index=False)
    hedgerow("train", table, "--label", "y", "--model", "linear", "--alpha", 0.1, "--out", path)
    loaded = hr.load(path)
    assert clone(loaded).fit(table, "y").coef_ == pytest.approx(loaded.coef_, rel=1e-3)
