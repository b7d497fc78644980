"""What the floor and secret draws keep from each party while vertical trees are trained."""

import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.crypto import paillier
from hedgerow.data.read import read_table
from hedgerow.disclosure.draws import SIMULATED_SECRET, split_rows, with_units
from hedgerow.errors import HedgerowError
from hedgerow.federation.floor import Floor
from hedgerow.protocols.vertical.alignment import Common
from hedgerow.protocols.vertical.label_led import secureboost
from hedgerow.protocols.vertical.label_led.matching import Tags
from tests.helpers import patients
from tests.label_led.eavesdropping import overheard
from tests.vertical.parties import divide, forest, small, tables

pytestmark = pytest.mark.filterwarnings("ignore:Site .* has merged", "ignore:Rows are held back")
FRAME = patients()
POLICY = hr.Policy(strategies=("sealed", "secureboost", "buckets"), allow_gradient_sampling=True)
SECUREBOOST = {"protocol": "secureboost", "share_first_tree": True}
PROTOCOLS = pytest.mark.parametrize(
    "protocol", [{}, SECUREBOOST, {"protocol": "buckets", "epsilon": 4}], ids=str
)


@pytest.fixture(autouse=True)
def small_keys(monkeypatch):
    monkeypatch.setattr(paillier, "KEY_BITS", 384)
    monkeypatch.setattr(paillier, "EXPONENT_BITS", 64)


def stump(**parameters):
    return small(n_estimators=1, max_depth=1, **parameters)


def refusal(model, sites, *roles, **named):
    with pytest.raises(hr.PolicyError) as caught:
        model.fit(sites, "y", *roles, **named)
    return caught.value.public


def test_a_validation_column_with_a_few_cases_is_refused():
    late = (FRAME.y == "yes").cumsum().le(3) | ((FRAME.y == "no") & (FRAME.index < 200))
    frame = FRAME.assign(late=late)
    assert "in the validation rows" in refusal(
        stump(), divide(frame, policy=POLICY), validation="late"
    )
    assert stump().fit(divide(frame), "y", validation="late").validation_metrics_["rows"] > 20


def test_one_person_cannot_be_held_back():
    """The validation loss of a model that has hardly moved tells a lone row's class."""
    frame = FRAME.assign(y=np.random.default_rng(0).random(600) < 0.3)
    table = with_units(read_table(tables(frame)["bank"]), SIMULATED_SECRET, "bank", ["id"])
    held = {s: split_rows(table, Floor(), share=0.002, seed=s).validates for s in range(50)}
    aimed = {seed: rows.argmax() for seed, rows in held.items() if rows.sum() == 1}

    def ask(seed, share=0.002):
        return stump(validation_fraction=share, random_state=seed, learning_rate=1e-3)

    read = [ask(seed).fit(divide(frame), "y").validation_losses_[0] > 0.7 for seed in aimed]
    assert read == list(frame.y[list(aimed.values())]) and 0 < sum(read) < len(read)

    sites = divide(frame, policy=POLICY)
    assert all("fixed blocks" in refusal(ask(seed), sites) for seed in list(aimed)[:3])
    sizes = {ask(0, s).fit(sites, "y").validation_metrics_["rows"] for s in (0.1, 0.1017, 0.11)}
    assert len(sizes) == 1 and min(sizes) >= 20


@pytest.mark.parametrize(
    "model",
    [
        small(n_estimators=4, max_depth=1, subsample=0.5),
        small(n_estimators=4, max_depth=1, subsample=0.5, **SECUREBOOST),
        forest(n_estimators=4, max_depth=1),
    ],
)
def test_a_sample_follows_from_the_seed_only_with_the_label_holders_secret(model):
    def sizes(**secrets):
        sites = divide(FRAME)
        for name, secret in secrets.items():
            sites.sites[name].secret = secret
        return [rows[0] for rows in model.fit(sites, "y").model_.overview.rows]

    assert sizes() == sizes(telco=b"another") != sizes(bank=b"another")


def test_equal_rows_are_drawn_independently():
    frame = pd.DataFrame({"a": np.arange(1000) % 2, "b": 1, "y": np.arange(1000) % 4 < 1})
    model = forest(n_estimators=8, max_depth=1).fit(divide(frame), "y")
    assert [rows[0] for rows in model.model_.overview.rows] == pytest.approx([632] * 8, abs=60)


@PROTOCOLS
def test_a_sample_rests_on_the_floor(protocol):
    sites = divide(FRAME, policy=POLICY)
    assert "sample must have at least 20" in refusal(stump(subsample=0.01, **protocol), sites)
    model = small(n_estimators=12, max_depth=1, subsample=0.035, **protocol)

    def least(sites):
        return min(rows[0] for rows in model.fit(sites, "y").model_.overview.rows)

    assert least(divide(FRAME)) < 20 <= least(sites)


@PROTOCOLS
@pytest.mark.slow
def test_sets_and_classes_rest_on_the_floor_and_none_looks_like_too_few(protocol):
    def refused(*roles, y=FRAME.y, w=1, v=False, **named):
        sites = divide(FRAME.assign(y=y, w=w, v=v), own=("y", "w", "v"), policy=POLICY)
        return refusal(stump(**protocol), sites, *roles, **named)

    row = np.arange(600)
    assert refused(y=row < 0) == refused(y=row < 1) == refused(y=row < 19)
    assert refused(v=row < 0, validation="v") == refused(v=row < 19, validation="v")
    assert "The training set" in refused("w", w=np.where(row < 5, 1e4, 1))


def test_a_class_cannot_be_weighted_away():
    """A SecureBoost partner is told which rows have weight, and those would be the other class."""
    model, sites = stump(class_weight={"no": 0}, **SECUREBOOST), divide(FRAME)
    with sites.observe("telco") as view:
        model.fit(sites, "y")
    assert np.unpackbits(view.messages(secureboost.NewTree)[0].sampled).sum() == sum(
        FRAME.y == "yes"
    )
    consenting = hr.Policy(strategies=POLICY.strategies, allow_class_weights=True)
    assert "classes" in refusal(model, divide(FRAME, policy=consenting))


@pytest.mark.parametrize(("protocol", "answer"), [({}, Common), (SECUREBOOST, Tags)])
@pytest.mark.parametrize("n_strangers", [0, 40])
def test_a_short_list_of_ids_is_no_test_of_membership(protocol, answer, n_strangers):
    def outcome(suspect, policy):
        ids = [suspect, *range(1000, 1000 + n_strangers)]
        own = tables(FRAME) | {"bank": pd.DataFrame({"id": ids, "y": "yes"})}
        sites = hr.simulate(own, id="id", policy=policy)
        with sites.observe("bank") as view, pytest.raises(HedgerowError) as caught:
            stump(**protocol).fit(sites, "y")
        heard = [e for e in view if e.step == "received" and isinstance(e.content, answer)]
        return caught.value.public, len(heard)

    assert outcome(7, None) != outcome(700, None)
    assert outcome(7, {"telco": POLICY}) == outcome(700, {"telco": POLICY})
    assert outcome(7, {"telco": POLICY})[1] == 0


@PROTOCOLS
@pytest.mark.slow
def test_a_job_on_nearly_the_same_people_needs_the_partners_consent(protocol, tmp_path):
    def sites(n_people):
        own = tables(FRAME)
        own["bank"] = own["bank"][:n_people]
        return hr.simulate(own, id="id", policy={"telco": POLICY}, folder=tmp_path)

    model = stump(**protocol)
    assert [model.fit(sites(n), "y").n_rows_ for n in (600, 600, 500)] == [600, 600, 500]
    assert "nearly" in refusal(model, sites(599))
    sites(599).vaults["telco"].releases.accept_rows()
    assert model.fit(sites(599), "y").n_rows_ == 599


@pytest.mark.parametrize("protocol", [{}, SECUREBOOST], ids=str)
@pytest.mark.parametrize("odd", [np.nan, 99.0, "rare"])
@pytest.mark.slow
def test_a_few_odd_cells_have_no_bin_and_the_user_is_told(protocol, odd):
    """Twelve people have an odd cell and a huge label, which a split on their bin would show."""
    row = np.arange(600)
    usual = np.array(["a", "b"], object)[row % 2] if odd == "rare" else row % 2
    frame = pd.DataFrame(
        {"a": row % 3, "x": np.where(row < 12, odd, usual), "y": 50.0 * (row < 12)}
    )
    frame["y"] += np.random.default_rng(0).normal(size=600)

    def highest(min_leaf):
        model = small("squared_error", 1, learning_rate=1, min_samples_leaf=min_leaf, **protocol)
        sites = divide(frame, policy=hr.Policy(strategies=POLICY.strategies, min_leaf=min_leaf))
        return model.fit(sites, "y").open().predict(frame).max(), model.notes_

    assert highest(10)[0] > 25
    value, notes = highest(20)
    assert value < 10
    assert odd == 99 or ("has merged" in " ".join(notes) and "'x'" not in " ".join(notes))


@PROTOCOLS
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.slow
def test_every_leaf_value_rests_on_the_floor(protocol, is_weighted):
    weights = np.random.default_rng(0).lognormal(0, 0.8 * is_weighted, 600)
    frame = FRAME.assign(w=2 ** np.rint(np.log2(weights)))
    model = small(n_estimators=8, max_depth=4, learning_rate=1, **protocol)
    opened = model.fit(divide(frame, own=("y", "w"), policy=POLICY), "y", "w").open().model_
    assert min(min(tree.rows) for tree in opened.trees) >= 20
    if protocol:  # where a leaf of too few effective rows stays, with an ancestor's value
        return
    one = stump(**protocol).set_params(max_depth=4)
    scores = (
        one.fit(divide(frame, own=("y", "w"), policy=POLICY), "y", "w").open().predict_proba(frame)
    )
    sizes = frame.w.groupby(scores[:, 1]).agg(lambda w: w.sum() ** 2 / (w @ w))
    assert len(sizes) > 2 and sizes.min() >= 20 - 1e-6


@pytest.mark.parametrize(
    ("kind", "meddle", "complaint"),
    [
        (secureboost.NewTree, lambda it: it.sampled[1:].fill(0), "at least 20 rows"),
        (secureboost.Descend, lambda it: it.route.goes_left[1:].fill(0), "too few rows"),
    ],
)
def test_a_secureboost_partner_checks_the_sizes_for_itself(kind, meddle, complaint):
    def alter(message):
        if isinstance(message, secureboost.NewTree) and kind is secureboost.NewTree:
            message.sampled = message.sampled.copy()
        if isinstance(message, secureboost.Descend):
            message.route.goes_left = message.route.goes_left.copy()
        if isinstance(message, kind):
            meddle(message)

    sites = divide(FRAME, policy={"telco": POLICY})
    with overheard(alter), pytest.raises(HedgerowError, match=f"'telco'.*{complaint}"):
        small(**SECUREBOOST).fit(sites, "y")


def test_a_secureboost_partners_bins_rest_on_each_trees_sample():
    def n_candidates(subsample):
        own = tables(FRAME)
        sites = hr.simulate(own | {"telco": own["telco"][["id", "dose"]]}, id="id", policy=POLICY)
        with sites.observe("bank") as view:
            model = stump(subsample=subsample, **SECUREBOOST).fit(sites, "y")
        ((size, _),) = view.messages(secureboost.Sums)[0].groups
        return size, model.model_.overview.rows[0][0]

    size, rows = n_candidates(0.15)
    assert 1 < size <= rows // 20 < n_candidates(1)[0]
