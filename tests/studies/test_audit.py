"""The audit from end to end. Each inference is shown to work where there is something to find."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import hedgerow as hr
from hedgerow.cli.main import app
from hedgerow.crypto import paillier, rlwe
from hedgerow.data.read import read_table
from hedgerow.data.roles import Roles
from hedgerow.federation.channel import Event
from hedgerow.models.trees.tree import shape_of
from hedgerow.mpc import private_matrix
from hedgerow.mpc.engine import Revealed
from hedgerow.mpc.two_party import TwoPartyEngine
from hedgerow.protocols.vertical.sealed import ensemble
from hedgerow.runtime.jobs import training_job
from hedgerow.studies.audit import equations, parametric, reconstruction, run, scoring, split_sums
from hedgerow.studies.audit.deployment import (
    COORDINATOR,
    OPEN,
    BoundedView,
    Sample,
    open_tables,
    record,
)
from hedgerow.studies.audit.labels import Labels
from hedgerow.studies.audit.reconstruction import rebuild_rows
from hedgerow.studies.audit.vertical import TreeSums, track_candidates
from tests.helpers import patients, scatter

pytestmark = pytest.mark.slow
LABELS = "Labels from the model"
PRIVATE = f"{LABELS}, under an epsilon of 1"


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(reconstruction, "N_STEPS", 20)
    monkeypatch.setattr(equations, "_MAX_STEPS", 500)
    monkeypatch.setattr(split_sums, "_MAX_TRIES", 150)


def measurements(n=1200, width=6, noise=0.7):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n, width))).add_prefix("x")
    return frame.assign(y=frame.x0 + frame.x1 + noise * rng.normal(size=n) > 0)


def halves(frame, *partner):
    frame = frame.assign(id=range(len(frame)))
    return {"bank": frame.drop(columns=list(partner)), "telco": frame[["id", *partner]]}


def trial_of(frame, model, parties=(COORDINATOR,), rules=None, label="y", **values):
    job = training_job(model, values, Roles(label=label), None)
    tables, deployment = open_tables(job, [frame])
    return record(Sample.draw(job, tables), rules or deployment, parties)


def finding(result, name, observer=""):
    exact = [found for found in result.findings if found.inference == name]
    named = exact or [found for found in result.findings if name in found.inference]
    return next(found for found in named if observer in found.observer)


def only(monkeypatch, word, model, tables, **options):
    """A vertical audit, with just the inferences whose names have this word."""
    every = run._vertical
    monkeypatch.setattr(run, "_vertical", lambda *a: (p for p in every(*a) if word in p[0].name))
    return hr.audit(model, tables, "y", id="id", **options)


@cache
def boosted():
    return hr.audit(hr.BoostingClassifier(40), patients(n=1200), "y")


def test_the_models_own_leak_comes_first_and_falls_under_an_epsilon():
    result = boosted()
    exact, private = finding(result, LABELS), finding(result, PRIVATE)
    assert (exact.outcome, exact.source, exact.from_model) == ("succeeds", "model", True)
    assert exact.result > 0.99 > 0.96 > exact.guess
    assert private.result < private.guess + 0.05
    assert finding(result, "Membership").result > 0.9
    assert result.verdict.startswith("The model itself gives away most of the labels")
    assert "--epsilon" in result.verdicts["model"]
    assert finding(result, "shuffled sums").guess == exact.result


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("held back", "fixed blocks"),
        ("Names as the label", "as a label"),
        ("rare flag", "as a weight"),
        ("Matching", "as an id"),
        ("sample of one row", "round's sample"),
        ("warm start", "did not help to train"),
    ],
)
def test_a_job_that_singles_people_out_is_refused_and_its_control_succeeds(name, words):
    found = finding(boosted(), name)
    assert (found.outcome, found.source, found.control) == ("refused", "options", 1)
    assert words in found.refusal


def test_the_command_keeps_the_model_and_the_messages_apart(tmp_path):
    measurements().to_csv(tmp_path / "rows.csv", index=False)
    page = tmp_path / "audit.html"
    arguments = ["audit", str(tmp_path / "rows.csv"), "--label", "y", "--model", "tree"]
    (tmp_path / "policy.toml").write_text("min_leaf = 1")  # so that the messages tell more
    arguments += ["--min-leaf", "1", "--depth", "4", "--policy", str(tmp_path / "policy.toml")]
    done = CliRunner().invoke(app, [*arguments, "--json", "--report", str(page)])
    result, printed = json.loads(done.stdout), CliRunner().invoke(app, arguments).stdout
    (shuffled,) = (found for found in result["findings"] if "shuffled" in found["inference"])
    assert (len(result["sites"]), result["job"]) == (3, "tree, joint")
    assert abs(result["rows"] - 600) < 10
    assert shuffled["result"] > 0.99 > 0.9 > shuffled["guess"]
    assert result["verdicts"]["messages"].startswith("The messages tell more than the model alone")
    for text in (page.read_text().lower(), printed.lower()):
        assert 0 < text.index("what the model itself gives") < text.index("what the messages add")


def test_a_bootstrap_keeps_the_sums_from_being_matched():
    def gain(bootstrap):
        trial = trial_of(
            measurements(), "forest", n_estimators=1, bootstrap=bootstrap, max_features=1.0
        )
        known = Labels(trial.result, trial.sample, trial.sample.trained)
        found = split_sums.read_forest_sums(trial.views[COORDINATOR], known)
        return found.result - found.guess

    assert gain(bootstrap=True) == 0
    assert gain(bootstrap=False) > 0


def test_categories_totals_give_more_to_whoever_knows_their_rounding():
    trial = trial_of(
        patients(n=1200), "boosting", [COORDINATOR, "site1"], n_estimators=150, max_depth=1
    )
    view, digest = trial.views[COORDINATOR], split_sums.sites_digest(trial.views["site1"])
    known = Labels(trial.result, trial.sample, trial.sample.trained)
    found = split_sums.read_category_totals(view, known, digest)
    assert found.control > found.result >= found.guess
    assert "rounding" in found.control_name


def test_the_sites_keep_the_users_study_and_policy():
    frame = measurements().assign(name=[f"person {n}" for n in range(1200)]).drop(columns="y")
    study = {"label": "ill", "derive": {"ill": "x0 + x1 > 0"}, "subsets": {"some": "x2 > -1"}}
    policy = hr.Policy(min_leaf=30, forbidden_columns=("x5",))
    with pytest.warns(UserWarning, match="is left out"):
        result = hr.audit(hr.LogisticRegression(), frame, study=study, subset="some", policy=policy)
    assert "forbidden_columns" in result.refusal
    assert "refuse the job" in result.verdict
    assert result.rows == pytest.approx((frame.x2 > -1).sum() / 2, abs=5)
    for name in ("offset", "models' means"):
        assert (finding(result, name).outcome, finding(result, name).control) == ("refused", 1)


def test_the_rows_that_secret_blocks_hold_back_are_known_for_marking():
    job = training_job("boosting", {"n_estimators": 2}, Roles(label="y", validation=0.2), None)
    tables, deployment = open_tables(job, [measurements()])
    trials = [record(Sample.draw(job, tables), deployment, []) for _ in range(2)]
    assert all(found.sample.trained.sum() == found.result.record.rows for found in trials)
    assert (trials[0].sample.trained != trials[1].sample.trained).any()


def test_only_a_plain_hessian_gives_records_away():
    rng = np.random.default_rng(0)
    wards = {name: rng.choice(list("abcdefghijklmnopqrst"), 2000) for name in ("ward", "town")}
    trial = trial_of(measurements(2000, 4).assign(**wards), "linear")
    view = trial.views[COORDINATOR]
    found = parametric.read_hessian(view, trial.result, trial.sample)
    assert list(parametric.hessians(view, 1 + trial.result.design.width))
    assert found.result < 0.05 < 0.95 < found.control


def test_cox_shows_no_lone_deaths_risk():
    result = hr.audit(hr.CoxRegression(), patients("aft", 4000), "y", event="event")
    found = finding(result, "sums of risks")
    assert found.result < 0.2 < 0.9 < found.control
    assert not any("epsilon of 1" in found.inference for found in result.findings)


@pytest.mark.parametrize("model", [{"kernel": "linear"}, {"kernel": "rbf"}], ids=str)
@pytest.mark.filterwarnings("ignore:The sites allow")
def test_an_svms_gradients_are_for_sites_alone(model):
    trial = trial_of(measurements(600, 12), "svm", [COORDINATOR, "site1"], **model)
    known = Labels(trial.result, trial.sample, trial.sample.trained)
    coordinator, site = (parametric.read_gradients(v, known, "it") for v in trial.views.values())
    assert coordinator.result == coordinator.guess
    assert "more equations" in site.sentence and "more equations" not in coordinator.sentence


def test_steps_of_k_means_differ_by_a_row_only_without_the_floor():
    def read(rules):
        frame = measurements(900, 8).drop(columns="y")
        trial = trial_of(frame, "kmeans", ["site1"], rules, "", n_clusters=3, tol=0)
        return parametric.read_steps(trial.views["site1"], trial.result, trial.sample, "a site")

    with pytest.warns(UserWarning, match="jittered"):
        protected = read(None)
    assert protected.result == 0 < protected.control
    assert read(OPEN).result > 0


@pytest.mark.parametrize(
    ("model", "loss", "options"),
    [
        (hr.ForestRegressor(4), "squared_error", {"validation": 0.2}),
        (hr.ForestClassifier(4, strategy="local", bootstrap=False), "softmax", {}),
        (hr.BoostingClassifier(6, strategy="cyclic", learning_rate=0.3), "softmax", {}),
        (hr.BoostingRegressor(10, loss="aft"), "aft", {"event": "event"}),
        (hr.BoostingRegressor(10, loss="poisson"), "poisson", {"sample_weight": "age"}),
        (hr.MLPClassifier(max_iter=2), "logistic", {}),
    ],
    ids=["forest", "local", "cyclic", "aft", "weights", "perceptron"],
)
def test_other_kinds_of_job(model, loss, options):
    result = hr.audit(model, patients(loss, 800), "y", **options)
    found = finding(result, LABELS)
    assert found.control > 0.99 and found.result >= found.guess > 0
    assert not [note for note in result.notes if "failed" in note]
    assert bool(result.refusal) == (getattr(model, "strategy", "joint") != "joint")
    assert not hasattr(model, "model_")


def test_a_private_job_reads_each_cell_alone_and_needs_its_ledger():
    columns = {f"x{n}": {"range": [-4, 4]} for n in range(3)} | {"y": {"categories": [False, True]}}
    model = hr.BoostingClassifier(5, epsilon=1, schema={"columns": columns})
    result = hr.audit(model, measurements(width=3), "y")
    members, score, ledger = (finding(result, n) for n in ("Membership", "One row", "budget twice"))
    assert members.result < 0.6 < 0.8 < members.control
    assert (score.result, score.control) == (0.5, 1)
    assert (ledger.outcome, ledger.control) == ("refused", 1)
    assert "private = true" in result.notes[0]


def test_a_vertical_regression_is_safe_from_all_but_an_invented_table():
    tables = halves(measurements(1000), "x1", "x2", "x3")
    result = hr.audit(hr.LogisticRegression(), tables, "y", id="id")
    for name in ("held back", "forbidden", "covariance"):
        assert (finding(result, name).outcome, finding(result, name).control) == ("refused", 1)
    for name in ("partner's feature", "Each partner's term"):
        assert finding(result, name).outcome == "fails"
    invented = [finding(result, name) for name in ("own coefficients", "cells from scores")]
    assert [found.source for found in invented] == ["invented"] * 2
    assert invented[0].outcome == "succeeds"
    assert invented[1].result < 0.45 and invented[1].control > 0.9
    assert "max_vertical_jobs" in result.verdicts["invented"]

    strict = hr.Policy(max_vertical_jobs=2, max_scores_per_person=1)
    limited = hr.audit(hr.LogisticRegression(), tables, "y", id="id", policy=strict)
    assert all(found.result < 0.4 for found in limited.findings if found.source == "invented")


def test_sealing_hides_nodes_and_the_histogram_of_a_lone_column():
    tables = halves(measurements(800, 3, noise=0.1), "x2")
    result = hr.audit(hr.BoostingClassifier(4, max_depth=3, max_bins=8), tables, "y", id="id")
    nodes = finding(result, "node membership")
    assert nodes.result < 0.7 < 0.85 < nodes.control
    assert finding(result, "histogram").result == 0
    assert finding(result, "lone column").outcome == "refused"
    assert finding(result, "lone column").control == 1


def test_a_lone_columns_shuffled_sums_would_sort_back_into_its_histogram(monkeypatch):
    monkeypatch.setattr(ensemble, "would_sort_back", lambda *_: False)
    tables = halves(measurements(800, 3, noise=0.1), "x2")
    model = hr.BoostingClassifier(1, max_depth=1, max_bins=8)
    assert finding(only(monkeypatch, "histogram", model, tables), "histogram").result >= 0.5


def test_secureboost_and_buckets_show_more_than_the_model(monkeypatch):
    monkeypatch.setattr(paillier, "KEY_BITS", 384)
    monkeypatch.setattr(paillier, "EXPONENT_BITS", 64)
    tables = halves(measurements(600, 7), "x2", "x3", "x4", "x5", "x6")
    encrypted = hr.BoostingClassifier(20, protocol="secureboost", max_bins=7)
    result = hr.audit(encrypted, tables, "y", id="id")
    assert finding(result, "node membership").outcome == "succeeds"
    assert finding(result, "bins").gains
    buckets = hr.BoostingClassifier(3, protocol="buckets", epsilon=20)
    assert finding(hr.audit(buckets, tables, "y", id="id"), "bins").result > 0.95


def two_party(monkeypatch, model, frame, partner, word, **options):
    model.set_params(protocol="two-party")
    return only(monkeypatch, word, model, halves(frame, *partner), **options)


def without_rlwe_pads(monkeypatch):
    made = rlwe.Query.__init__

    def unpadded(query, *arguments):
        made(query, *arguments)
        for array in (query._secrets, query.c0s, query.pads):
            array[:] = 0

    monkeypatch.setattr(rlwe.Query, "__init__", unpadded)


def without_ot_masks(monkeypatch):
    def known_ots(engine, *counts):
        return [np.zeros((count, 2), np.uint64) for count in counts]

    monkeypatch.setattr(TwoPartyEngine, "random_ots", known_ots)


@pytest.mark.parametrize(
    ("weaken", "leaks"),
    [(None, []), (without_rlwe_pads, ["Labels"]), (without_ot_masks, ["columns"])],
)
def test_two_party_messages_add_nothing_unless_their_pads_are_removed(monkeypatch, weaken, leaks):
    if weaken:
        weaken(monkeypatch)
    frame = measurements(1200, 5, noise=1)
    frame["y"] = frame.iloc[:, :5].sum(axis=1) + np.random.default_rng(1).normal(size=1200) > 0
    model = hr.BoostingClassifier(4, max_depth=3)
    result = two_party(monkeypatch, model, frame, ["x2", "x3", "x4"], "masked shares")
    assert len(result.findings) == 2 and not result.refusal
    for name in leaks:
        assert finding(result, name).gains
    assert leaks or [found.outcome for found in result.findings] == ["fails"] * 2


@pytest.mark.parametrize("is_padded", [True, False])
def test_two_party_regression_hides_the_labels_unless_its_pads_are_removed(monkeypatch, is_padded):
    if not is_padded:
        monkeypatch.setattr(private_matrix, "ternary", lambda *a: 0 * rlwe.ternary(*a))
    frame, partner = measurements(600), ["x1", "x2", "x3"]
    result = two_party(monkeypatch, hr.LinearRegression(), frame, partner, "masked shares")
    assert finding(result, "Labels").gains != is_padded
    assert not (is_padded and finding(result, "columns").gains)


def test_node_totals_give_a_lone_flag_away_so_that_partner_refuses(monkeypatch):
    frame = measurements(1200, 3).assign(flag=np.random.default_rng(1).random(1200) < 0.4)
    frame["y"] = frame.x0 + frame.x1 + frame.flag + np.random.default_rng(2).normal(size=1200) > 0
    result = two_party(monkeypatch, hr.BoostingClassifier(20), frame, ["flag"], "totals")
    found = finding(result, "columns from the nodes' totals")
    assert found.result > found.guess + 0.1 and found.from_model
    assert "allow_few_columns" in result.refusal


def test_node_totals_give_the_flags_of_the_few_who_have_all_the_weight(monkeypatch):
    frame = measurements(2000, 8).assign(flag=np.random.default_rng(1).random(2000) < 0.5)
    frame["y"] = frame.x0 + 2 * frame.flag + 3 * np.random.default_rng(2).normal(size=2000)
    frame["weight"] = np.where(frame.index < 220, 1, 1e-4)
    model = hr.BoostingRegressor(30, max_depth=3, learning_rate=0.3, min_samples_leaf=5)
    options = {"sample_weight": "weight", "policy": hr.Policy(min_leaf=5, allow_few_columns=True)}
    result = two_party(monkeypatch, model, frame, ["flag"], "totals", **options)
    assert "allow_weights" in result.refusal
    assert finding(result, "most exposed").gains


def test_a_two_party_audit_sends_its_other_jobs_by_the_same_protocol():
    model = hr.ForestClassifier(3, max_depth=3, protocol="two-party")
    result = hr.audit(model, halves(measurements(800), "x1", "x2", "x3"), "y", id="id")
    assert (result.job, result.notes) == ("forest, two-party", [])
    for name in ("held back", "forbidden", "lone column"):
        assert (finding(result, name).outcome, finding(result, name).control) == ("refused", 1)


def test_sealed_horizontal_boosting_shows_node_totals_and_no_split_sums():
    model = hr.BoostingClassifier(3, max_depth=2, protocol="sealed")
    result = hr.audit(model, measurements(900), "y")
    assert result.job == "boosting, sealed"
    assert "more equations" in finding(result, "nodes' totals").sentence
    assert not [found for found in result.findings if "shuffled" in found.inference]
    for name in ("held back", "Names as", "rare flag", "sample of one row", "warm start"):
        assert (finding(result, name).outcome, finding(result, name).control) == ("refused", 1)


def test_a_view_skips_a_revealed_value_only_if_it_repeats_a_total():
    view, total = BoundedView(), np.arange(3)
    for step, content in [("total", [total]), *(("own", Revealed("", x)) for x in (total, -total))]:
        view(Event(step, content))
    assert [seen.values.tolist() for seen in view.messages(Revealed)] == [[0, -1, -2]]


def test_bad_input_is_refused():
    with pytest.raises(hr.DataError, match="needs 200 rows"):
        hr.audit(hr.BoostingClassifier(), measurements(100), "y")
    with pytest.raises(hr.SettingError, match="tables themselves"):
        hr.audit(hr.BoostingClassifier(), scatter(measurements()), "y")
    with pytest.raises(hr.DataError, match="'z'"):
        hr.audit(hr.BoostingClassifier(), measurements(), "z")


def test_a_view_stops_growing():
    sites, view = scatter(measurements()), BoundedView()
    sites.observer, view.room = view, 100_000
    hr.TreeClassifier().fit(sites, "y")
    assert 0 < sum(np.asarray(found[0]).nbytes for found in view.totals()) < 200_000
    assert view.room < -50_000


def test_a_persons_rows_stay_in_one_half():
    frame = measurements(600).assign(who=np.arange(600) // 3)
    job = training_job("boosting", {}, Roles(label="y", person="who"), None)
    inside = Sample.draw(job, {"only": read_table(frame)}).inside.reshape(-1, 3)
    assert (inside == inside[:, :1]).all()
    assert inside.mean() == pytest.approx(0.5, abs=0.02)


def test_auc_and_its_error_match_scikit_learn_and_the_bootstrap():
    rng = np.random.default_rng(0)
    truth = rng.random(400) < 0.3
    scores = (truth + rng.normal(size=400)).round(1)
    score = scoring.auc(truth, scores)
    again = [scoring.auc(truth[r], scores[r]).value for r in rng.integers(400, size=(200, 400))]
    assert score.value == pytest.approx(roc_auc_score(truth, scores))
    assert np.linalg.norm(score.influence) == pytest.approx(np.std(again), rel=0.2)


def test_a_candidate_is_followed_through_shuffles():
    rng, trees = np.random.default_rng(0), []
    sides = rng.random((3, 200)) < [[0.2], [0.5], [0.8]]
    for _ in range(30):
        nodes, terms = rng.integers(8, size=200), rng.normal([[0], [3]], size=(2, 200))
        shuffled = rng.permutation(sides)
        sums = {n: terms[:, nodes == n] @ shuffled[:, nodes == n].T for n in range(8)}
        trees.append(TreeSums(nodes, terms, sums))
    tracks = track_candidates(trees).T
    assert ((tracks[np.argsort(tracks.mean(axis=1))] > 0.5) == sides).mean() > 0.98


@pytest.mark.parametrize(("min_leaf", "has_floor"), [(20, True), (4, False)])
def test_a_node_with_few_odd_rows_out_is_not_split(min_leaf, has_floor):
    model = hr.TreeClassifier(min_samples_leaf=min_leaf).fit(measurements(3000), "y")
    (tree,) = model.model_.trees
    shape, rows = shape_of(tree), np.array(tree.rows)
    positives = shape.add_up((rows * np.array(tree.value))[shape.leaves].round())
    assert (np.minimum(positives, rows - positives)[shape.parents].min() >= 4) == has_floor


def test_trees_with_counts_and_single_rows_give_rows_away(monkeypatch):
    monkeypatch.setattr(reconstruction, "N_STEPS", 600)
    trial = trial_of(
        measurements(width=4), "boosting", rules=OPEN, n_estimators=10, strategy="bagging"
    )
    found = rebuild_rows(trial.sample, OPEN)
    assert found.control > found.result + 0.1
