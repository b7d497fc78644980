"""What each side can infer from a request, with controls in which a mask is missing."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import chisquare

import hedgerow as hr
from benchmarks.serving import round_trips
from hedgerow.crypto.keystream import Keystream
from hedgerow.data.read import read_table
from hedgerow.federation.channel import View
from hedgerow.mpc.rings import unpack
from hedgerow.protocols.scoring import online_circuits
from hedgerow.protocols.scoring.bilinear import InnerProducts, Transfers
from hedgerow.protocols.scoring.online_circuits import circuit_for
from hedgerow.protocols.scoring.routing import Routing
from tests.serving.lending import partners, requests, trained
from tests.vertical.parties import looks_uniform


def views(protocol, n_rows=400):
    """What each site hears from the other for one request, and its true factors of the terms."""
    model, by_site = trained(protocol)
    rows = [row for row in requests(by_site) if row["id"] % 5][:n_rows]
    with hr.serve(model, partners(by_site)) as service:
        service.holder.observer = view = View()
        service.score(rows)
    heard = {
        site: [e.content for e in view if e.peer and e.step == step]
        for site, step in [("bank", "received"), ("telco", "sent")]
    }
    truths = {}
    for site, part in model.parts.items():
        table = read_table(by_site[site].set_index("id").loc[[row["id"] for row in rows]])
        bits, words, _ = (routing := Routing(part))(circuit_for(part, False, {}).prepare(table))
        (nodes,) = routing.terms(0)
        truths[site] = (words if part.label else bits)[:, nodes]
    return heard, truths, view


def transfers(messages):
    return [message for message in messages if isinstance(message, Transfers)]


@pytest.mark.parametrize("protocol", ["buckets", pytest.param("sealed", marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_masked", [True, False])
def test_the_label_holder_learns_no_branch(protocol, is_masked, monkeypatch):
    trained(protocol)
    if not is_masked:  # the OTs in stock all have the choice 0
        draw = Keystream.draw
        clear = lambda s, shape, dtype=np.uint64: draw(s, shape, dtype) * (dtype != np.uint8)  # noqa: E731
        monkeypatch.setattr(Keystream, "draw", clear)
    heard, truths, _ = views(protocol)
    assert {type(message).__name__ for message in heard["bank"]} == {"Found", "Transfers"}
    bits = truths["telco"].ravel()
    agreement = np.mean(unpack(transfers(heard["bank"])[0].flips, len(bits)) == bits)
    assert abs(agreement - 0.5) < 2.5 / np.sqrt(len(bits)) if is_masked else agreement == 1
    assert all(looks_uniform(a) for t in transfers(heard["bank"]) for a in t.corrections)


@pytest.mark.parametrize("protocol", ["buckets", pytest.param("sealed", marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_masked", [True, False])
def test_the_partner_learns_the_ids_and_nothing_of_the_rows(protocol, is_masked, monkeypatch):
    trained(protocol)
    if not is_masked:
        no_pads = lambda _self, _keys, _use, shapes: [np.zeros(s, np.uint64) for s in shapes]  # noqa: E731
        monkeypatch.setattr(InnerProducts, "_pads", no_pads)
    heard, truths, _ = views(protocol)
    assert {type(message).__name__ for message in heard["telco"]} == {"Ask", "Transfers", "Stop"}
    first, *_ = sent = transfers(heard["telco"])
    # A term's word is zero where the label holder's own splits keep the row from it.
    words, corrections = truths["bank"], first.corrections[0][:, :, 0]
    assert 0 < np.mean(words == 0) < 1
    assert np.mean(corrections == words) == (not is_masked)
    assert looks_uniform(corrections) == is_masked
    assert all(looks_uniform(message.flips[:-1]) for message in sent if len(message.flips) > 99)


@pytest.mark.slow
@pytest.mark.parametrize("has_dealer", [True, False])
def test_with_a_third_party_no_two_sites_hold_a_sealed_models_leaves(has_dealer, monkeypatch):
    """Without one, the label holder and the main partner have all the shares between them."""
    model, by_site = trained("sealed", "classes", 3, "trees")
    leaves, routing = {}, online_circuits.Routing
    flat = lambda part: np.array([x for tree in part.leaf_shares for x in tree], np.uint64)  # noqa: E731
    seen = lambda part: leaves.update({part.site: flat(part)}) or routing(part)  # noqa: E731
    monkeypatch.setattr(online_circuits, "Routing", seen)
    if not has_dealer:
        monkeypatch.setattr(online_circuits, "_DealtTrees", online_circuits._Trees)
    with hr.serve(model, partners(by_site)) as service:
        service.holder.observer = view = View()
        service.score(requests(by_site)[:9])
    held = {site: flat(part) for site, part in model.parts.items()}
    whole, held = sum(held.values()), held | leaves
    are_read = any((held["bank"] + held[site] == whole).all() for site in partners(by_site))
    has_bits = any(type(event.content).__name__ == "Forward" for event in view)
    assert are_read == has_bits == (not has_dealer)


def test_two_parties_need_two_round_trips():
    assert round_trips(views("buckets", 1)[2]) == 2


def pair():
    queues, secret = (SimpleQueue(), SimpleQueue()), SimpleNamespace(pair_secret=lambda _: b"key")

    def end(side):
        link = SimpleNamespace(is_holder=not side, coordinator=secret)
        link.send = lambda _peer, message: queues[side].put(message)
        link.receive = lambda *_: queues[1 - side].get(timeout=60)
        return InnerProducts(link, "")

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(end, (0, 1)))


def rounded(ends, totals, n_bits):
    """The totals are shared at random between the two constants."""
    ours, n = Keystream().draw((len(totals), 1)), len(totals)
    nothing = [np.empty((n, 0), bool)], [np.empty((n, 0, 1), np.uint64)]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ends[1].contribute, *nothing, [totals.view(np.uint64)[:, None] - ours], n_bits)
        return ends[0].totals(*nothing, [ours], n_bits)[:, 0]


def test_rounding_is_exact_on_both_sides_of_every_edge():
    ends = pair()
    for n_bits in (0, 1, 10, 22):
        edges = np.array([-(2**62), -3, -1, 0, 1, 2**61]) >> n_bits << n_bits
        totals = np.add.outer(edges + (1 << n_bits >> 1), np.arange(-3, 4)).ravel().repeat(5)
        expected = totals + (1 << n_bits >> 1) >> n_bits << n_bits
        assert (rounded(ends, totals, n_bits) == expected).all()


@pytest.mark.parametrize("is_rotated", [True, False])
def test_rounding_shows_nothing_of_the_dropped_bits(is_rotated, monkeypatch):
    """The case that comes out clear says how near the total was to an edge, unless it is moved."""
    ends, seen, split = pair(), [], np.hsplit
    monkeypatch.setattr(np, "hsplit", lambda cases, n: seen.append(cases) or split(cases, n))
    if not is_rotated:
        draw = ends[1]._random.draw
        ends[1]._random.draw = lambda shape, *more: draw(shape, *more) * (shape != (600, 1, 1))
    for low in (511, 512, 0):
        rounded(ends, np.full(600, 7168 + low), 10)
        is_clear = seen[-1][:, :11] == 0
        assert (chisquare(is_clear.sum(axis=0)).pvalue > 1e-9) == is_rotated
        assert looks_uniform(seen[-1][np.tile(~is_clear, 2)])
