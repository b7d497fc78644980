"""`predict --reasons`, on files and on real sites."""

import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from tests.deployment.consortium import Consortium, hedgerow
from tests.reasons.lending import BANK, GROUPS, customers, tables

FRAME = customers()
STUDY = 'id = "id"\n[reasons]\n' + "".join(f"{name} = {own}\n" for name, own in GROUPS.items())
PLAYERS = {*BANK, "telco.bills", "telco.usage"}


def run(*arguments):
    outcome = hedgerow(*arguments)
    assert not outcome.failed, outcome.err
    return outcome


def assert_explained(path, players):
    table = pd.read_csv(path)
    assert set(table.reason_1) == players
    scores = table.filter(regex="contribution|base").sum(axis=1)
    np.testing.assert_allclose(1 / (1 + np.exp(-scores)), table.probability_yes, atol=1e-6)
    return table


@pytest.mark.slow
def test_a_sites_copy_takes_a_background_or_enough_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = FRAME[[*BANK, "y"]]
    hr.BoostingClassifier(5, max_depth=3).fit(frame, "y").model_.for_sites().save("copy.json")
    frame.to_csv("all.csv", index=False)
    frame[:9].to_csv("few.csv", index=False)
    predict = "predict", "copy.json", "--reasons", 2, "--out", "p.csv"
    assert "no node sizes" in run(*predict, "all.csv").err
    everyone = assert_explained("p.csv", set(BANK))
    assert "--background" in hedgerow(*predict, "few.csv").err
    run(*predict, "few.csv", "--background", "all.csv")  # which replaces its own output
    pd.testing.assert_frame_equal(pd.read_csv("p.csv"), everyone[:9])
    unasked = hedgerow(
        "predict", "copy.json", "few.csv", "--background", "all.csv", "--out", "q.csv"
    )
    assert "only with --reasons" in unasked.err


def test_files_with_one_study_and_an_id_that_the_partner_repeats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bank, telco = tables(FRAME).values()
    bank.to_csv("bank.csv", index=False)
    telco.to_csv("telco.csv", index=False)
    (tmp_path / "study.toml").write_text('label = "y"\n' + STUDY)
    run(
        "train",
        "bank.csv",
        "telco.csv",
        "--id",
        "id",
        "--label",
        "y",
        "--model",
        "linear",
        "--out",
        "m",
    )
    pd.concat([telco, telco[telco.id == 1]]).to_csv("telco.csv", index=False)
    bank.drop(columns="y").to_csv("bank.csv", index=False)  # as applicants come
    options = "--study", "study.toml", "--reasons", 4, "--out", "p.csv"
    for _ in range(2):
        with pytest.warns(UserWarning, match="'telco' has some ids more than once"):
            run("predict", "m", "bank.csv", "telco.csv", *options)
    table = assert_explained("p.csv", PLAYERS)
    assert ((table.source == "own") == ((table.id % 5 == 0) | (table.id == 1))).all()
    (tmp_path / "m" / "telco.json").unlink()
    assert "give its part: m/bank.json" in hedgerow("summary", "m").err


@pytest.mark.slow
def test_two_real_parties(tmp_path):
    bank, telco = tables(FRAME).values()
    with Consortium(tmp_path, ["telco"]) as pair:
        bank.to_csv(own := tmp_path / "bank.csv", index=False)
        telco.to_csv(pair.files["telco"], index=False)
        pair.write_roster("federation.toml", pair.port, ["hub", "telco"])
        (study := tmp_path / "study.toml").write_text(STUDY)
        (policy := tmp_path / "policy.toml").write_text(
            'actions = ["train", "predict"]\nallow_reasons = true'
        )
        pair.start_process("telco", "--study", study, "--policy", policy)
        sizes = "--trees", 10, "--depth", 3, "--bins", 8, "--learning-rate", 0.5
        run(
            "train",
            own,
            *pair.as_hub,
            "--id",
            "id",
            "--label",
            "y",
            *sizes,
            "--out",
            tmp_path / "m",
        )
        run(
            "predict",
            tmp_path / "m",
            own,
            *pair.as_hub,
            "--reasons",
            4,
            "--out",
            tmp_path / "p.csv",
        )
    assert assert_explained(tmp_path / "p.csv", PLAYERS).source.value_counts()["own"] == 160
