"""Scorecards: the printed table gives the model's points, under every protocol."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss, roc_auc_score

import hedgerow as hr
from hedgerow.data.encoding import Feature
from hedgerow.models.scorecard import _test
from hedgerow.protocols.vertical.points import GapShares
from tests.helpers import patients, scatter

BANK, TELCO = ["age", "ward", "y"], ["dose", "marker", "smoker", "admitted"]
RANGES = {"age": [20, 90], "dose": [-4, 4], "marker": [0, 20]}
SCHEMA = {name: {"range": ends} for name, ends in RANGES.items()} | {
    "ward": {"categories": ["east", "north", "south", "west"]},
    "y": {"categories": ["no", "yes"]},
}


def by_hand(card, frame):
    """As a clerk would add up the table."""
    total = np.full(len(frame), card.bins[0].points)
    for line in card.bins[1:]:
        cells = frame[line.column]
        if cells.dtype == object:
            is_in = cells.fillna("(blank)").isin(line.bin.split(", "))
        elif line.bin == "(blank)":
            is_in = cells.isna()
        else:
            if cells.dtype.kind == "M":
                cells = (cells - pd.Timestamp(0)).dt.days
            low = -np.inf if line.low is None else line.low
            high = np.inf if line.high is None else line.high
            is_in = cells.astype(np.float32).between(low, high, inclusive="left")
        total += is_in.to_numpy() * line.points
    return total


def two_companies(frame, partner_rows=slice(None), **options):
    frame = frame.assign(id=np.arange(len(frame)))
    tables = {"bank": frame[["id", *BANK]], "telco": frame[["id", *TELCO]][partner_rows]}
    return hr.simulate(tables, id="id", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"n_estimators": 40},
        {"epsilon": 5, "schema": {"columns": SCHEMA}},
        pytest.param({"n_estimators": 10, "protocol": "sealed"}, marks=pytest.mark.slow),
        pytest.param({"n_estimators": 10, "strategy": "bagging"}, marks=pytest.mark.slow),
    ],
    ids=lambda options: "-".join(options),
)
def test_the_table_adds_up_to_the_scaled_log_odds(options, tmp_path):
    frame = patients(n=1500)
    frame = frame[list(SCHEMA)] if "epsilon" in options else frame
    scale = {"base_points": 500, "base_odds": 20, "points_to_double": 40}
    hr.ScorecardClassifier(**options, **scale).fit(scatter(frame), "y").save(tmp_path / "m.json")
    model = hr.load(tmp_path / "m.json")
    good, bad = model.predict_proba(frame).T
    assert_allclose(model.predict_points(frame), 500 + 40 * np.log2(good / bad / 20))
    assert_allclose(by_hand(model.summary(), frame), model.predict_points(frame), atol=0.01)
    assert roc_auc_score(frame.y == "no", model.predict_points(frame)) > 0.8
    assert model.get_params() | scale == model.get_params()


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["sealed", "two-party", "secureboost", "buckets"])
def test_each_company_sees_its_own_bins_and_the_two_tables_add_up(protocol):
    frame = patients(n=1200)
    sites = two_companies(frame, slice(1000))
    epsilon = 8 if protocol == "buckets" else None
    model = hr.ScorecardClassifier(12, protocol=protocol, epsilon=epsilon).fit(sites, "y")
    bank, telco = model.summary("bank"), model.summary("telco")
    assert {line.column for line in bank.bins[1:]} == set(BANK) - {"y"}
    assert {"dose"} <= {line.column for line in telco.bins[1:]} <= set(TELCO)
    scored = hr.predict(model, sites)
    joint = by_hand(bank, frame) + by_hand(telco, frame)
    assert_allclose(joint, by_hand(model.summary(), frame), atol=0.01)
    expected = np.where(scored["source"] == "own", by_hand(bank.own, frame), joint)
    assert_allclose(scored["points"], expected, atol=0.05)
    assert (scored["source"] == "own").sum() == 200 and telco.own is None


@pytest.mark.slow
def test_a_partner_is_sent_the_points_of_its_own_stumps_and_no_others():
    sites = two_companies(patients(n=1200))
    with sites.observe("telco") as view:
        model = hr.ScorecardClassifier(12, protocol="two-party").fit(sites, "y")
    ((*gaps, base),) = (message.words for message in view.messages(GapShares))
    assert 0 < len(gaps) == sum(map(len, model.model_.parts["telco"].splits)) < 12
    assert base == 0


def test_points_are_monotone_where_asked():
    frame = patients(n=1500)
    free, bound = (
        hr.ScorecardClassifier(40, monotonic_cst=signs).fit(frame, "y").summary().to_frame()
        for signs in (None, {"dose": 1})
    )
    for table, only_falls in (free, False), (bound, True):
        steps = np.diff(table.points[table.column == "dose"][:-1])
        assert len(steps) > 1 and (steps < 0).all() == only_falls


def test_a_rare_class_in_a_risky_bin_does_not_overshoot():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"arrears": rng.random(20_000) < 0.004, "x": rng.normal(size=20_000)})
    chances = np.where(frame.arrears, 0.5, 0.002)
    defaults = rng.random(20_000) < chances
    found = hr.ScorecardClassifier().fit(frame, defaults).predict_proba(frame)[:, 1]
    assert log_loss(defaults, found) < 1.02 * log_loss(defaults, chances)
    assert found[frame.arrears].mean() == pytest.approx(defaults[frame.arrears].mean(), abs=0.02)


def test_an_edge_next_to_zero_is_printed_as_zero():
    rng = np.random.default_rng(0)
    late = rng.choice([0, 1, 2, 3], 3000, p=[0.7, 0.002, 0.198, 0.1])
    frame = pd.DataFrame({"late": late, "y": rng.random(3000) < np.where(late, 0.6, 0.1)})
    card = hr.ScorecardClassifier(1).fit(frame, "y").summary()
    assert [line.bin for line in card.bins[1:]] == ["<= 0", "> 0", "(blank)"]


@pytest.mark.parametrize("arrange", [scatter, pytest.param(two_companies, marks=pytest.mark.slow)])
def test_good_customers_never_get_the_fewest_points_for_their_place_in_the_alphabet(arrange):
    frame = patients(n=600)
    is_bad = (frame.y == "yes") & (frame.index % 2 == 0)
    worded = frame.assign(y=np.where(is_bad, "bad", "good"))
    with pytest.raises(hr.SettingError, match="bad outcome"):
        hr.ScorecardClassifier(3).fit(arrange(worded), "y")
    named = hr.ScorecardClassifier(3).fit(arrange(worded), "y", positive="bad")
    rarer = hr.ScorecardClassifier(3).fit(arrange(worded.replace({"bad": "late"})), "y")
    assert (named.classes_[1], rarer.classes_[1]) == ("bad", "late")


def test_a_private_scorecards_bad_outcome_is_the_schemas_second():
    frame = patients(n=600)[list(SCHEMA)].replace({"yes": "bad", "no": "good"})
    schema = {"columns": SCHEMA | {"y": {"categories": ["good", "bad"]}}}
    card = hr.ScorecardClassifier(3, epsilon=5, schema=schema).fit(scatter(frame), "y")
    assert card.classes_[1] == "bad"


@pytest.mark.parametrize("arrange", [scatter, pytest.param(two_companies, marks=pytest.mark.slow)])
def test_a_policy_tells_a_scorecard_from_other_boosting(arrange):
    def train(model):
        frame, policy = patients(n=900), hr.Policy(models=(model,))
        if arrange is scatter:
            sites = hr.simulate([frame[at::3] for at in range(3)], policy=policy)
        else:
            sites = arrange(frame, policy=policy)
        hr.ScorecardClassifier(3).fit(sites, "y")

    train("scorecard")
    with pytest.raises(hr.PolicyError, match='adding "scorecard"'):
        train("boosting")


def test_by_command(hedgerow):
    patients().to_csv("loans.csv", index=False)
    hedgerow("train loans.csv --label y --model scorecard --points-to-double 40 --out card.json")
    assert "40 more double them" in hedgerow("summary card.json").out
    for _ in range(2):  # each output replaces its own kind
        printed = hedgerow("summary card.json --json --out card.csv").out
        hedgerow("predict card.json loans.csv --out scores.csv")
    assert json.loads(printed)["scale"]["points_to_double"] == 40
    assert list(pd.read_csv("card.csv")) == ["column", "bin", "points", "low", "high"]
    points = hr.load("card.json").predict_points("loans.csv")
    assert_allclose(pd.read_csv("scores.csv").points, points)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [("softmax", {}, "3 classes"), ("logistic", {"base_odds": 0}, "base_odds")],
)
def test_what_a_scorecard_cannot_be_is_refused(loss, options, message):
    with pytest.raises(hr.HedgerowError, match=message):
        hr.ScorecardClassifier(**options).fit(patients(loss), "y")


@pytest.mark.parametrize(
    ("edge", "text"), [(5.3500004, "<= 5.35"), (6.6499996, "< 6.65"), (9_999_999, "< 9999999")]
)
def test_an_edge_is_printed_without_float32s_noise(edge, text):
    assert _test(Feature("x", "number"), "<", float(np.float32(edge))) == text
