"""Options that do not apply, policies that do not consent, and messages that do not fit."""

import numpy as np
import pytest

import hedgerow as hr
from hedgerow.errors import HedgerowError
from tests.helpers import Wiretap, patients, scatter
from tests.label_led.eavesdropping import observed, overheard
from tests.vertical.parties import divide, small

FRAME = patients(n=150)
SECUREBOOST = {"protocol": "secureboost", "share_first_tree": True, "min_samples_leaf": 20}
BUCKETS = {"protocol": "buckets", "epsilon": 4}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"protocol": "paillier"}, "must be one of"),
        ({"protocol": "buckets"}, "needs epsilon"),
        (BUCKETS | {"epsilon": 0}, "Bad value for epsilon"),
        (BUCKETS | {"epsilon": np.nan}, "Bad value for epsilon"),
        (BUCKETS | {"mechanism": "laplace"}, "Bad value for mechanism"),
        (BUCKETS | {"gradient_sampling": True}, "only to the protocol 'secureboost'"),
        (SECUREBOOST | {"epsilon": 1}, "only to the protocol 'buckets'"),
        ({"share_first_tree": True}, "only to the protocol 'secureboost'"),
        (SECUREBOOST | {"gradient_sampling": True}, "subsample below 1"),
        (SECUREBOOST | {"max_depth": 11}, "at most 10"),
    ],
)
def test_options_that_do_not_apply_are_refused(options, complaint):
    with pytest.raises(hr.SettingError, match=complaint):
        small(**options).fit(divide(FRAME), "y")


def test_the_protocols_need_an_id_and_a_loss_that_they_have():
    with pytest.raises(hr.SettingError, match="matched by an id"):
        small(**SECUREBOOST).fit(scatter(FRAME), "y")
    with pytest.raises(hr.SettingError, match="does not take a survival task"):
        small("squared_error", **SECUREBOOST).set_params(loss="aft").fit(divide(FRAME), "age")


@pytest.mark.parametrize(
    ("options", "policy", "complaint"),
    [
        (SECUREBOOST, {}, 'adding "secureboost" to strategies'),
        (BUCKETS, {"strategies": ("secureboost",)}, 'adding "buckets" to strategies'),
        (BUCKETS | {"epsilon": 5}, {"strategies": ("buckets",)}, "max_column_epsilon is 4"),
        (BUCKETS, {"strategies": ("buckets",), "max_row_epsilon": 11}, "would take 12"),
        (BUCKETS, {"strategies": ("buckets",), "forbidden_columns": ("dose",)}, "ask the site"),
    ],
)
def test_a_partner_refuses_before_it_sends_anything(options, policy, complaint):
    sites = divide(FRAME, policy={"telco": hr.Policy(**policy)})
    tap = Wiretap(sites)
    with pytest.raises(hr.PolicyError, match=complaint):
        small(**options).fit(sites, "y")
    assert len(tap.received["telco"]) == 1 and b"dose" not in tap.everything()


def test_scoring_needs_consent_enough_trees_and_room_under_the_cap():
    model = small(**BUCKETS).fit(divide(FRAME), "y")
    policy = {"strategies": ("buckets",), "allow_few_columns": True}
    for more, complaint in [
        ({"actions": ("predict",)}, 'adding "predict"'),
        ({"allow_few_trees": True, "max_scored_rows": 149}, "allow_few_trees"),
        ({"max_scored_rows": 150}, "max_scored_rows = 150"),
    ]:
        with pytest.raises(hr.PolicyError, match=complaint):
            model.predict(divide(FRAME, policy={"telco": hr.Policy(**policy)}))
        policy |= more
    assert len(model.predict(divide(FRAME, policy={"telco": hr.Policy(**policy)}))) == 150


def test_the_coordinator_sees_only_ciphertexts():
    sites = divide(FRAME)
    tap = Wiretap(sites)
    with observed(sites) as heard:
        small(**BUCKETS).fit(sites, "y")
    (report,) = heard.of("bank", "Report")
    assert report.buckets[0].tobytes() not in tap.everything()
    assert b"Report" not in tap.everything() and b"Fetch" in tap.everything()


@pytest.mark.parametrize(
    ("kind", "field", "change"),
    [
        ("IdCount", "count", lambda sent: sent - 1),
        ("OprfBaseOt", "point", lambda _: bytes(32)),
        ("OprfExtension", "matrix", lambda sent: sent[1:]),
        ("OprfQuery", "rows", lambda sent: sent[1:]),
        ("Tags", "words", lambda sent: sent[:, :2]),
        ("Tags", "words", lambda sent: sent[::-1]),
        ("Common", "is_common", lambda sent: sent * 0),
        ("Common", "is_common", lambda sent: sent[1:]),
        ("Start", "key", lambda sent: sent[:8]),
        ("Start", "n_trees", lambda _: 1),
        ("NewTree", "tree", lambda _: 10**9),
        ("NewTree", "sampled", lambda sent: sent * 0),
        ("NewTree", "columns", lambda sent: sent[1:]),
        ("Gradients", "ciphertexts", lambda sent: sent[1:]),
        ("Gradients", "ciphertexts", lambda sent: sent | ~sent),
        ("Ranking", "order", lambda sent: sent * 0),
        ("Sums", "groups", lambda _: [(10**9, 0)]),
        ("Sums", "compressed", lambda sent: sent[:, :1]),
        ("Choices", "choices", lambda sent: [(node, [10**6]) for node, _ in sent]),
        ("Choices", "choices", lambda sent: [(99, places) for _, places in sent]),
        ("Route", "goes_left", lambda sent: ~sent),
        ("Descend", "parents", lambda _: [5]),
        ("Descend", "wanted", lambda _: [0]),
        ("Commit", "n_trees", lambda _: 10**9),
        ("Finish", "trees", lambda _: [[1, -1]]),
        ("Finish", "trees", lambda _: []),
        ("Report", "buckets", lambda sent: sent + 16),
        ("Report", "shares", lambda sent: sent + float("nan")),
        ("Report", "first_rows", lambda sent: sent * 0),
        ("BucketSplits", "columns", lambda sent: [9] * len(sent)),
        ("BucketSplits", "cuts", lambda sent: [14] * len(sent)),
        ("BaseOt", "point", lambda _: bytes(32)),
        ("Extension", "matrix", lambda sent: sent[1:]),
        ("Corrections", "words", lambda sent: sent[1:]),
        ("Shares", "totals", lambda sent: sent[1:]),
    ],
)
@pytest.mark.slow
def test_a_message_that_does_not_fit_ends_the_job_with_a_plain_error(kind, field, change):
    def alter(message):
        if type(message).__name__ == kind:
            setattr(message, field, change(getattr(message, field)))

    options = BUCKETS | {"epsilon": 30} if kind in ("Report", "BucketSplits") else SECUREBOOST
    sites = divide(FRAME)
    with overheard(alter), pytest.raises(HedgerowError) as caught:
        small(n_estimators=2, **options).fit(sites, "y").predict(sites)
    assert "Stopped by" not in str(caught.value)
