"""What the coordinator can see. Each test has a control, in which the protection is taken away."""

from collections import defaultdict
from itertools import combinations

import msgspec
import numpy as np
import pandas as pd
import pytest

import hedgerow as hr
from hedgerow.crypto.keystream import Keystream
from hedgerow.federation import channel, handshake, wire
from hedgerow.federation.channel import SiteChannel
from hedgerow.models.trees.candidates import HESSIAN_BITS, unpack
from hedgerow.models.trees.tree import Tree
from hedgerow.protocols.horizontal.job import SiteRows
from hedgerow.protocols.horizontal.trees import joint_boosting
from hedgerow.protocols.horizontal.trees.joint_boosting import Round
from hedgerow.protocols.horizontal.trees.splits import Grow
from tests.helpers import LOSSES, NoPad, Wiretap, bodies, estimator, fit, patients, scatter

SECRET = "zanzibar-fever"
CONCLUSIONS = {
    "Compared",
    "Counted",
    "Shown",
    "Validated",
    "Coding",
    "Quartiles",
    "Pruned",
    "Ranked",
    "Summarised",
    "Done",
}
JOBS = {
    "logistic": lambda sites: fit(
        estimator("logistic", 2, validation_fraction=0.2, class_weight="balanced"), sites
    ),
    "huber": lambda sites: fit(estimator("huber", 2), sites).evaluate(sites),
    "aft": lambda sites: fit(estimator("aft", 2), sites).evaluate(sites),
    "stats": lambda sites: hr.stats(sites),
}


@pytest.fixture(params=[True, False], ids=["protected", "control"])
def protected(request):
    return request.param


def masked_vectors(messages):
    """The bytes of each contribution to a secure sum."""
    return [
        np.frombuffer(b"".join(raw.data for part in body["parts"] for *_, raw in part), np.uint8)
        for body in bodies(messages)
        if body["type"] in ("MaskedSum", "HiddenSum")
    ]


@pytest.mark.parametrize("job", JOBS)
def test_no_site_vector_arrives_unmasked(job, protected, monkeypatch):
    plain, masked = defaultdict(list), SiteChannel._masked

    def noting(own, parts, pad=()):
        planes = [plane for form, values in parts for plane in form.mask(values, [], 1)]
        plain[own.name].append(np.frombuffer(b"".join(map(bytes, planes)), np.uint8))
        return masked(own, parts, pad)

    monkeypatch.setattr(SiteChannel, "_masked", noting)
    if not protected:
        monkeypatch.setattr(handshake, "neighbours", lambda *_: [])
        monkeypatch.setattr(channel, "Keystream", NoPad)
    sites = scatter(patients(job if job in LOSSES else "logistic"))
    tap = Wiretap(sites)
    JOBS[job](sites)

    for name, messages in tap.received.items():
        kinds = {body["type"] for body in bodies(messages)}
        assert kinds <= {"KeyShare", "Relayed", "Columns", "MaskedSum", "HiddenSum", *CONCLUSIONS}
        pairs = list(zip(masked_vectors(messages), plain[name], strict=True))
        # One byte in 256 matches by chance.
        exposed = [(seen == own).sum() > 6 + len(own) / 32 for seen, own in pairs if len(own) > 6]
        assert len(exposed) > 10
        assert not any(exposed) if protected else all(exposed)


def test_masks_do_not_come_from_the_seed(protected, monkeypatch):
    if not protected:
        monkeypatch.setattr(handshake, "Keystream", lambda _key: Keystream(bytes(16)))
        monkeypatch.setattr(SiteChannel, "_fresh_context", lambda _self: bytes(32))
    sites, runs = scatter(patients()), []
    tap = Wiretap(sites)
    for _ in range(2):
        fit(estimator("logistic", 1, random_state=0), sites)
        runs.append(masked_vectors(tap.received["site1"])[-2])  # the last is padded afresh
        tap.received["site1"].clear()
    assert (runs[0] != runs[1]).any() == protected


@pytest.mark.parametrize("job", ["logistic", "stats"])
def test_a_rare_category_is_never_named(job, protected):
    frame = patients()
    frame.loc[:18, "ward"] = SECRET
    policy = hr.Policy(actions=("train", "stats"), min_leaf=20 if protected else 1)
    sites = hr.simulate([frame[:200], frame[200:400], frame[400:]], policy=policy)
    tap = Wiretap(sites)
    with sites.observe("site3") as view:
        result = JOBS[job](sites)

    # A name would be spelt as the sum of each of its bytes over its rows.
    letters = np.array(list(SECRET.encode()), np.int64)
    totals = [part for parts in view.totals() for part in parts if isinstance(part, np.ndarray)]
    is_summed = any(
        (n * letters).tobytes() in total.tobytes() for total in totals for n in range(1, 20)
    )
    seen = tap.everything() + msgspec.json.encode(getattr(result, "model_", result))
    assert b"north" in seen or b"south" in seen
    assert (is_summed, SECRET.encode() in seen) == (not protected, not protected)


def hessians_seen(model, sites):
    """For each node, the Hessians in its split sums as shares of its own, and its rows."""
    with sites.observe() as view:
        fit(model, sites)
    seen, widths = [], []
    for step, content, _ in view:
        if isinstance(content, Round) and content.grows:
            widths = [(HESSIAN_BITS, 4)]
        elif isinstance(content, Grow):
            widths = [(hessian_bits, 3) for _, hessian_bits in content.widths]
        elif step == "total" and widths:
            for pairs in (node for part in content for node in part):
                bits, n_totals = widths.pop(0)
                hessians = unpack(pairs, bits)[1]
                seen.append((hessians[:-n_totals] / hessians[-n_totals:][2], pairs[-n_totals]))
    return seen


def test_every_node_has_its_split_sums_in_an_order_of_its_own(protected, monkeypatch):
    def unshuffled(_stream, count, length):
        return np.tile(np.arange(length, dtype=np.uint32), (count, 1))

    if not protected:
        monkeypatch.setattr(Keystream, "permutations", unshuffled)
    frame = pd.DataFrame(np.random.default_rng(0).random((1000, 6)), columns=list("abcdef"))
    sites = scatter(frame.assign(y=frame.a))
    model = estimator("squared_error", 2, max_depth=2, min_samples_leaf=4)
    seen = hessians_seen(model, sites) + hessians_seen(model, sites)

    # In canonical order, Hessian sums climb through each column in every node alike.
    assert len(seen) == 2 * 2 * 3
    likeness = [np.corrcoef(a, b)[0, 1] for (a, _), (b, _) in combinations(seen, 2)]
    assert max(likeness) < 0.25 if protected else min(likeness) > 0.5


def test_equal_hessians_do_not_count_rows(protected, monkeypatch):
    if not protected:
        monkeypatch.setattr(joint_boosting, "_STEP_FRACTIONS", np.array([0.5, 0.5]))
        monkeypatch.setattr("hedgerow.disclosure.perturbation.FRESH_SHARE", 0)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": np.arange(100).repeat(10), "noise": rng.random(1000)})
    frame["y"] = rng.normal(size=1000)
    ((shares, rows),) = hessians_seen(estimator("squared_error", 1, max_depth=1), scatter(frame))
    is_whole = np.isclose(shares * rows, np.round(shares * rows), rtol=0, atol=1e-6)
    assert is_whole.mean() < 0.2 if protected else is_whole.all()


def test_sites_never_hear_node_statistics(protected, monkeypatch):
    if not protected:
        monkeypatch.setattr(Tree, "without_statistics", lambda tree: tree)
    sites, copies = scatter(patients()), []
    sites.sites["site2"].keep = copies.append
    tap = Wiretap(sites)
    model = fit(estimator("logistic", 2, warm_start=True), sites)
    fit(model.set_params(n_estimators=3), sites).evaluate(sites)

    assert all(tree.rows and tree.gain for tree in model.model_.trees)
    assert any(tree.rows or tree.gain for tree in copies[-1].trees) != protected
    assert ("'gain'" in str(bodies(tap.sent["site2"]))) != protected
    assert [t.value for t in copies[-1].trees] == [t.value for t in model.model_.trees]


@pytest.mark.parametrize(
    ("column", "value", "roles"),
    [
        ("y", SECRET, {}),
        ("y", -987654.0, {}),
        ("y", 9.87654e40, {}),
        ("age", SECRET, {}),
        ("extra", SECRET, {"sample_weight": "extra"}),
        ("extra", -987654.0, {"sample_weight": "extra"}),
        ("extra", SECRET, {"validation": "extra"}),
        ("extra", 987654.0, {"validation": "extra"}),
    ],
)
def test_an_error_about_a_cell_names_the_column_and_not_the_value(column, value, roles):
    good = patients("poisson", 100).assign(extra=1.0)
    bad = good.astype({column: object if value == SECRET else float})
    bad.loc[3, column] = value
    sites = hr.simulate({"leeds": good, "york": bad})
    tap = Wiretap(sites)
    with pytest.raises(hr.DataError, match=column) as caught:
        fit(estimator("poisson"), sites, **roles)
    assert "york" in str(caught.value)
    assert SECRET.encode() not in tap.everything()
    assert b"87654" not in tap.everything()


@pytest.mark.parametrize("error", [KeyError(SECRET), hr.DataError("A bad cell.", private=SECRET)])
def test_the_private_part_of_an_error_stays_at_its_site(error, protected, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(SiteRows, "agree", fail)
    if not protected:
        monkeypatch.setattr(wire, "public_reason", str)
    sites = scatter(patients(n=60))
    tap = Wiretap(sites)
    with pytest.raises(type(error)):
        fit(estimator("logistic"), sites)
    assert bodies(tap.received["site1"], "Abort")
    assert (SECRET.encode() in tap.everything()) != protected
