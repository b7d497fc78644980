"""Sealed training from the command line."""

import json

import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.runtime.checkpoint import Checkpoint
from tests.deployment.consortium import hedgerow
from tests.helpers import patients
from tests.vertical.parties import tables

FRAME = patients()
TRAINING = ["--id", "id", "--label", "y", "--trees", 4, "--depth", 3, "--bins", 16]


def run(*arguments):
    outcome = hedgerow(*arguments)
    assert not outcome.failed, outcome.err
    return outcome


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, by_site = tmp_path_factory.mktemp("sites"), tables(FRAME)
    by_site["bank"].to_csv(folder / "bank.csv", index=False)
    by_site["telco"].query("id >= 10").to_parquet(folder / "telco.parquet", index=False)
    return [folder / "bank.csv", folder / "telco.parquet"]


@pytest.fixture(scope="module")
def model(files):
    folder = files[0].parent / "model"
    run("train", *files, *TRAINING, "--out", folder)
    return folder


def assert_predicts_as_opened(predictions, model):
    assert list(predictions) == ["id", "prediction", "probability_no", "probability_yes", "source"]
    assert predictions.id.astype(int).tolist() == list(range(600))
    assert predictions.source.tolist() == ["own"] * 10 + ["joint"] * 590
    assert predictions.notna().all(axis=None)
    expected = hr.load(model).open().predict_proba(FRAME[10:])[:, 1]
    assert predictions.probability_yes[10:].to_numpy() == pytest.approx(expected, abs=1e-3)


def test_train_reports_by_site_and_leaves_only_the_model(files, tmp_path):
    report = json.loads(run("train", *files, *TRAINING, "--out", tmp_path / "m", "--json").out)
    assert (report["rows"], report["trees"], report["task"]) == (590, 4, "binary")
    assert [site["ids"] for site in report["by_site"].values()] == [600, 590]
    assert sum(site["importance"] for site in report["by_site"].values()) == pytest.approx(1)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_predict_from_files_in_another_order(files, model, tmp_path):
    outcome = run("predict", model, *files[::-1], "--out", tmp_path / "p.csv")
    assert "No joint score for 10 ids at 'bank'" in outcome.err
    assert_predicts_as_opened(pd.read_csv(tmp_path / "p.csv"), model)


def test_predict_from_files_with_other_names(files, model, tmp_path):
    renamed = [tmp_path / f"{name}{file.suffix}" for name, file in zip("za", files, strict=True)]
    for file, copy in zip(files, renamed, strict=True):
        copy.write_bytes(file.read_bytes())
    run("predict", model, *renamed[::-1], "--out", tmp_path / "p.parquet")
    assert_predicts_as_opened(pd.read_parquet(tmp_path / "p.parquet"), model)


def test_files_that_do_not_fit_the_sites(files, model):
    assert "one file for each" in hedgerow("evaluate", model, files[0]).err
    assert "Name the files after the sites" in hedgerow("evaluate", model, files[0], files[0]).err


def test_evaluate_and_open(files, model, tmp_path):
    joint = json.loads(run("evaluate", model, *files, "--json").out)
    run("open", model, "--out", tmp_path / "opened.json")
    FRAME[10:].to_csv(tmp_path / "joined.csv", index=False)
    opened = run("evaluate", tmp_path / "opened.json", tmp_path / "joined.csv", "--json")
    assert joint["log_loss"] == pytest.approx(json.loads(opened.out)["log_loss"], abs=1e-3)
    assert (joint["rows"], joint["unmatched_rows"]) == (590, 10)


def test_export_needs_the_opened_model(model, tmp_path):
    assert "hedgerow open" in hedgerow("export", model, "--out", tmp_path / "x.json").err


@pytest.mark.slow
def test_a_process_for_each_site(files, tmp_path):
    run("train", *files, *TRAINING, "--out", tmp_path / "m", "--transport", "grpc")
    run("predict", tmp_path / "m", *files, "--out", tmp_path / "p.csv", "--transport", "grpc")
    assert_predicts_as_opened(pd.read_csv(tmp_path / "p.csv"), tmp_path / "m")


def test_an_interrupted_command_resumes_from_its_last_tree(files, tmp_path, monkeypatch):
    reached = []

    def stop_once(checkpoint, done, _total):
        if len(checkpoint.sites) == 1:  # the label holder's own model
            return
        reached.append(done)
        if reached == [0, 1, 2]:
            raise hr.RemoteError("Stopped.")

    monkeypatch.setattr(Checkpoint, "progress", stop_once)
    arguments = "train", *files, *TRAINING, "--out", tmp_path / "m"
    assert "--resume" in hedgerow(*arguments).err
    run(*arguments, "--resume")
    assert reached == [0, 1, 2, 2, 3, 4]
    assert [path.name for path in tmp_path.iterdir()] == ["m"]
