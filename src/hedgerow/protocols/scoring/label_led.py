"""Joint prediction with a SecureBoost or noisy-buckets model, by oblivious transfer (OT).

As in Fed-EINI (Chen et al., 2021), no site learns a path or one tree's value.

Let a node's *default* be the leaf that a row reaches from there if it follows the label holder's
splits and goes right at all others. A tree's value is its root's default, plus a term for each
partner's node at which the row goes left: the left child's default less the right's. So a score is
a sum of terms, each a product of one factor from every site:

- the label holder's is that difference, or 0 if its own splits keep the row from the node;
- a partner's is a bit, which says whether its own splits let the row reach the left child.

Correlated OTs give the label holder, as sender, and one partner, as receiver, additive shares of
every term. More OTs find the carry out of the low bits of their totals, so that the receiver can
return its share of each score rounded to the nearest step.

Reasons are another such sum, in which the label holder's factor has a word for each player.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import log2
from typing import Any

import numpy as np
from msgspec import UNSET
from numpy.typing import NDArray

from hedgerow.crypto import ot
from hedgerow.crypto.keys import derive
from hedgerow.crypto.keystream import Keystream
from hedgerow.data.ids import Ids
from hedgerow.data.table import Table
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Vault
from hedgerow.federation.messages import Array, Message, expect
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.models.contributions import Contributions
from hedgerow.models.rounds import FEW_TREES
from hedgerow.models.vertical.label_led import SCORE_BITS, Buckets, LabelLedOutline, LabelLedPart
from hedgerow.models.vertical.reasons import Declared, ReasonTerms
from hedgerow.mpc.gates import DIGIT_BITS, digits_of
from hedgerow.mpc.ot import BaseOt, Corrections, Extension, Replies
from hedgerow.mpc.rings import Words, batches, pack
from hedgerow.protocols.scoring.joint import Groupings, JointScoringJob, NodeSizes, SiteSession
from hedgerow.protocols.scoring.sealed import RESULT_BITS, FlatTrees
from hedgerow.protocols.scoring.session import Circuit
from hedgerow.protocols.vertical.alignment import Overlap
from hedgerow.protocols.vertical.columns import OwnColumns
from hedgerow.protocols.vertical.label_led.link import Link, expect_bits, relay
from hedgerow.protocols.vertical.label_led.matching import intersect

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]
_LEAST_ENTROPY = 28  # bits: a score has about 11, and noisy buckets give away many more
_DROPPED_BITS = SCORE_BITS - RESULT_BITS  # a whole number of digits
# Every pair of a carry's share and a digit: the rows of the lookup table for one digit's carry.
_CARRIES, _DIGITS = np.divmod(np.arange(2 << DIGIT_BITS, dtype=np.uint64)[:, None], 1 << DIGIT_BITS)
_BATCH_CELLS = 1 << 22  # rows times nodes; an OT counts for four nodes


class Masked(Message):
    """A helper's factors, under masks that the label holder knows."""

    factors: Array


class Forward(Message):
    box: memoryview  # a `Masked` for the receiver, which the label holder passes on and cannot read


class Shares(Message):
    """The receiver's shares of rounded scores."""

    totals: Array


class Delivered(Message):
    overlap: Overlap


class LabelLedScoringJob(JointScoringJob, kw_only=True, tag="TwoPartyScoringJob"):
    PART = LabelLedPart

    outline: LabelLedOutline | None = None
    part: LabelLedPart | None = None

    def demands(self, columns: Sequence[str]) -> Demands:
        assert self.part is not None
        outline = self.part.outline
        return replace(
            self.demands_of(columns, outline.protocol.name),
            shows_leaves=outline.n_rounds < FEW_TREES and self.part.label is None,
            shows_bins=self.shows_bins,
        )

    @property
    def shows_bins(self) -> bool:
        """A buckets label holder knows the leaves and the cuts, so it can list the combinations
        of the partners' buckets that give a score. They must far outnumber the possible scores,
        which they never do for reasons, with a number for each player."""
        part = self.part
        if part is None or self.partners_columns is None:
            return False
        if not isinstance(part.outline.protocol, Buckets):
            return False
        if self.reasons:
            return True
        a_column = log2(part.outline.settings.max_bins)  # at most
        own = part.n_used_columns * a_column if part.entropy is UNSET else part.entropy
        return own + self.n_other_partners * a_column < _LEAST_ENTROPY * part.outline.n_outputs


def coordinate(job: JointScoringJob, sites: CoordinatorChannel, hooks: Hooks) -> Overlap:
    """The coordinator has no step of its own, not even in matching."""
    assert job.outline is not None
    job.check_sites(sites.names)
    if job.sizes:
        sites.tell(job.outline.label_site, NodeSizes(job.sizes))
    return relay(sites, job.outline.label_site, hooks, Delivered).overlap


def serve(job: LabelLedScoringJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    assert job.part is not None
    is_told = job.reasons and job.part.label
    sizes = coordinator.receive_own(NodeSizes, MAX_MESSAGE_BYTES).trees if is_told else []

    def explain(link: Link, part: LabelLedPart, rows: Table, scores: Any) -> Contributions | None:
        reasons = _Reasons(link, part, rows, job.groups or {}, sizes)
        role = _role(link, reasons)
        shares = [role.evaluate(batch) for batch in batches(rows.n_rows, role.batch_rows)]
        if isinstance(role, _Sender):
            return reasons.terms.contributions(role.totals(shares), scores, rows)
        role.finish(shares)
        return None

    serve_linked(job, table, coordinator, vault, score_circuit, explain)


def score_circuit(link: Link, part: LabelLedPart, rows: Table) -> Circuit:
    return _role(link, _Terms(part, OwnColumns(part.features, rows)))


def _role(link: Link, terms: "_Sum") -> Circuit:
    role = (
        _Sender if link.is_holder else _Receiver if terms.part.site == terms.receiver else _Helper
    )
    return role(link, terms)


def serve_linked(
    job: JointScoringJob,
    table: Table,
    coordinator: SiteChannel,
    vault: Vault,
    circuit: Callable[[Link, Any, Table], Circuit],
    explain: Callable[[Link, Any, Table, Any], Contributions | None],
) -> None:
    """A site's session with no third party, for any kind of model."""
    link, overlap = Link(coordinator, job.part.outline.label_site), None

    def match(ids: Ids) -> Indices:
        nonlocal overlap
        rows, overlap = intersect(link, ids)
        return rows

    SiteSession(
        job, table, coordinator, vault, partial(circuit, link), partial(explain, link), match
    ).run()
    if overlap:
        coordinator.send(Delivered(overlap))


class _Sum(ABC):
    """A sum of terms, which all sites know, and this site's factors of them.

    The partner with a part in the most terms is the `receiver`. Others that have a part are
    `helpers`, and send it their factors under masks that the label holder knows. So a term has one
    *variant* for each combination of the masked factors on its path, and each variant takes an OT.
    """

    lanes: tuple[int, ...] = ()  # the shape of the label holder's factor, for a term and a row

    def __init__(
        self, part: LabelLedPart, columns: OwnColumns, on_path: Flags, outputs: Indices
    ) -> None:
        """`on_path` is (sites, terms): whether a partner has a part. `outputs` has each term's."""
        self.part, self.columns, outline = part, columns, part.outline
        counts = on_path.sum(axis=1)
        ranked = [site for site in np.argsort(-counts, kind="stable").tolist() if counts[site]]
        self.receiver = outline.sites[ranked[0]] if ranked else None
        self.helpers = [outline.sites[site] for site in ranked[1:]]

        helps = on_path[ranked[1:]].astype(np.int64)
        self._place_values = helps << np.cumsum(helps, axis=0) >> 1
        n_variants = 1 << helps.sum(axis=0)
        self._firsts, self._n_variants = np.cumsum(n_variants) - n_variants, int(n_variants.sum())
        outputs = outputs.repeat(n_variants)
        self._by_output = [np.flatnonzero(outputs == k) for k in range(outline.n_outputs)]
        n_cells = max(sum(map(len, outline.trees)), (4 + sum(self.lanes)) * self._n_variants)
        self.batch_rows = max(1, _BATCH_CELLS // n_cells)

    @abstractmethod
    def partner_factors(self, rows: slice) -> Flags:
        """(terms, rows)"""

    @abstractmethod
    def holder_factors(self, rows: slice) -> tuple[Words, Words]:
        """(terms, rows) factors and (outputs, rows) constants, each with any `lanes`."""

    def by_variant(self, factors: NDArray[Any], masked: list[Flags]) -> NDArray[Any]:
        """(variants, rows): each factor in the variant that the helpers' masked factors select,
        and zero in the others. All factors are (terms, rows)."""
        if not masked:
            return factors
        variants = self._firsts[:, None]
        for place_values, bits in zip(self._place_values, masked, strict=True):
            variants = variants + place_values[:, None] * bits
        spread = np.zeros((self._n_variants, *factors.shape[1:]), factors.dtype)
        spread[variants, np.arange(factors.shape[1])] = factors
        return spread

    def totals(self, products: Words) -> Words:
        """(outputs, rows), from (variants, rows)."""
        return np.stack([products[variants].sum(axis=0) for variants in self._by_output])


class _Reasons(_Sum):
    """Every player's Shapley value. Making it runs the set-up."""

    def __init__(
        self, link: Link, part: LabelLedPart, rows: Table, declared: Declared, sizes: Any
    ) -> None:
        own = Groupings.of(part, declared)
        if link.is_holder:
            agreed = Groupings.joined([own, *(link.receive(p, Groupings) for p in link.partners)])
            link.broadcast(agreed.unnamed())
        else:
            link.send(link.holder, own)
            agreed = link.receive(link.holder, Groupings).confirmed(own)
        self.terms = ReasonTerms(part.outline, agreed.by_site, agreed.n_columns, part, sizes)
        self.lanes = (self.terms.n_lanes,)
        columns = OwnColumns(part.features, rows)
        super().__init__(part, columns, self.terms.on_path, self.terms.outputs)

    def partner_factors(self, rows: slice) -> Flags:
        return self.terms.bits(self.columns.encoded, rows)

    def holder_factors(self, rows: slice) -> tuple[Words, Words]:
        return self.terms.words(self.columns.encoded, rows)


class _Terms(_Sum):
    """The score, with a term for each of the partners' splits."""

    def __init__(self, part: LabelLedPart, columns: OwnColumns) -> None:
        outline = part.outline
        self._trees = trees = FlatTrees(outline)
        self._splits, self._leaves = trees.splits(part), trees.leaves(part)
        self._nodes = np.flatnonzero((trees.owners >= 0) & (trees.owners != outline.label_holder))
        on_path = np.equal.outer(range(len(outline.sites)), trees.owners)
        on_path[outline.label_holder] = False
        for level in reversed(trees.levels):
            for side in (0, 1):
                on_path[:, trees.left[level] + side] |= on_path[:, level]
        tree_of_term = np.searchsorted(trees.roots, self._nodes, side="right") - 1
        super().__init__(part, columns, on_path[:, self._nodes], tree_of_term % outline.n_outputs)

    def partner_factors(self, rows: slice) -> Flags:
        return self._route(rows)[0][self._trees.left[self._nodes]]

    def holder_factors(self, rows: slice) -> tuple[Words, Words]:
        """(terms, rows) factors, and the (outputs, rows) sums of the roots' defaults."""
        trees, nodes, (reaches, goes_left) = self._trees, self._nodes, self._route(rows)
        defaults = self._leaves[:, None].repeat(reaches.shape[1], axis=1)
        for level in trees.levels:
            left = trees.left[level]
            defaults[level] = np.where(goes_left[level], defaults[left], defaults[left + 1])
        factors = reaches[nodes] * (defaults[trees.left[nodes]] - defaults[trees.left[nodes] + 1])
        by_round = defaults[trees.roots].reshape(-1, len(self._by_output), reaches.shape[1])
        return factors, by_round.sum(axis=0)

    def _route(self, rows: slice) -> tuple[Flags, Flags]:
        """(nodes, rows): where this site's splits let each row go, and where they send it left."""
        trees, encoded = self._trees, self.columns.encoded
        reaches = np.ones((len(trees.owners), rows.stop - rows.start), bool)
        goes_left, goes_right = np.zeros_like(reaches), np.zeros_like(reaches)
        for node, split in self._splits.items():
            goes_left[node] = split.goes_left(encoded[split.feature][rows])
        goes_right[list(self._splits)] = ~goes_left[list(self._splits)]
        for level in reversed(trees.levels):
            reaches[trees.left[level]] = reaches[level] & ~goes_right[level]
            reaches[trees.left[level] + 1] = reaches[level] & ~goes_left[level]
        return reaches, goes_left


class _Sender:
    """The label holder's circuit. If no partner has a split, it scores alone."""

    def __init__(self, link: Link, terms: _Sum) -> None:
        self._link, self._terms, self.batch_rows = link, terms, terms.batch_rows
        self._masks = [_mask_stream(link, helper, terms) for helper in terms.helpers]
        if terms.receiver:
            self._ot = ot.Sender(link.receive(terms.receiver, BaseOt).point)
            link.send(terms.receiver, Replies(self._ot.replies))

    def evaluate(self, rows: slice) -> Words:
        link, terms = self._link, self._terms
        if not terms.receiver:
            return terms.holder_factors(rows)[1]
        link.progress(rows.start, terms.columns.n_rows)
        for helper in terms.helpers:
            link.send(terms.receiver, link.receive(helper, Forward))
        factors, defaults = terms.holder_factors(rows)
        # A term counts in the variant that the receiver selects if every helper's factor is 1.
        ones = [~_masks(stream, factors.shape[:2]) for stream in self._masks]
        products = self._send(terms.receiver, terms.by_variant(factors, ones), *terms.lanes)
        return defaults + terms.totals(products)

    def finish(self, batches: Sequence[Words]) -> NDArray[np.float64]:
        part = self._terms.part
        assert part.label is not None
        return part.label.scores(self.totals(batches), part.outline.score_bits)

    def totals(self, batches: Sequence[Words]) -> Indices:
        """Rounded, and in fixed point."""
        totals = np.ascontiguousarray(np.hstack(batches))
        if receiver := self._terms.receiver:
            totals += 1 << _DROPPED_BITS >> 1
            for shares in _rounding_batches(totals):
                carry = np.zeros_like(shares)  # its lowest bit is an XOR share
                for digits in digits_of(shares, _DROPPED_BITS):
                    table = digits + _DIGITS + (carry & 1 ^ _CARRIES) >> DIGIT_BITS
                    carry = self._send(receiver, table).sum(axis=0)
                theirs = expect(self._link.receive(receiver, Shares).totals, np.uint64, len(shares))
                shares[:] = theirs + _rounded(shares, carry)
        return totals.view(np.int64)

    def _send(self, receiver: str, words: Words, *lanes: int) -> Words:
        """Shares of these words times the receiver's bits."""
        corrections, shares = self._link.receive(receiver, Extension).answer(
            self._ot, words, *lanes
        )
        self._link.send(receiver, corrections)
        return shares


class _Receiver:
    """The circuit of the partner with the most splits, step for step with `_Sender`."""

    def __init__(self, link: Link, terms: _Sum) -> None:
        self._link, self._terms, self.batch_rows = link, terms, terms.batch_rows
        self._ot = ot.Receiver()
        link.send(link.holder, BaseOt(self._ot.base_point))
        self._ot.finish_base_ots(link.receive(link.holder, Replies).points)

    def evaluate(self, rows: slice) -> Words:
        link, terms = self._link, self._terms
        factors, masked = terms.partner_factors(rows), []
        for helper in terms.helpers:
            message = link.open(helper, link.receive(link.holder, Forward).box, Masked)
            masked.append(expect_bits(message.factors, *factors.shape))
        return terms.totals(self._receive(terms.by_variant(factors, masked), *terms.lanes))

    def finish(self, batches: Sequence[Words]) -> None:
        for shares in _rounding_batches(np.hstack(batches)):
            carry = np.zeros_like(shares)
            for digits in digits_of(shares, _DROPPED_BITS):
                carry = self._receive((digits == _DIGITS) & (carry & 1 == _CARRIES)).sum(axis=0)
            self._link.send(self._link.holder, Shares(_rounded(shares, carry)))

    def _receive(self, bits: Flags, *lanes: int) -> Words:
        """Shares of these bits times the sender's words."""
        matrix, pads = self._ot.extend(bits, *lanes)
        self._link.send(self._link.holder, Extension(matrix))
        return self._link.receive(self._link.holder, Corrections).apply(pads, bits)


class _Helper:
    """Any other partner's circuit. One that has no split sends nothing."""

    def __init__(self, link: Link, terms: _Sum) -> None:
        self._link, self._terms, self.batch_rows = link, terms, terms.batch_rows
        self._masks = _mask_stream(link, link.holder, terms)

    def evaluate(self, rows: slice) -> Words:
        link, terms = self._link, self._terms
        if terms.receiver and terms.part.site in terms.helpers:
            factors = terms.partner_factors(rows)
            masked = Masked(pack(factors ^ _masks(self._masks, factors.shape)))
            link.send(link.holder, Forward(link.seal(terms.receiver, masked)))
        return np.empty(0, np.uint64)

    def finish(self, batches: Sequence[Words]) -> None:
        pass


def _rounding_batches(shares: Words) -> list[Words]:
    """Views of the flattened shares."""
    size = max(1, _BATCH_CELLS // (4 * len(_DIGITS)))
    return [shares.ravel()[span] for span in batches(shares.size, size)]


def _rounded(shares: Words, carry: Words) -> Words:
    """Shares of the scores without their low bits, given shares of the carry out of those."""
    dropped = np.uint64(_DROPPED_BITS)
    return (shares >> dropped) + carry << dropped


def _mask_stream(link: Link, peer: str, terms: _Sum) -> Keystream:
    """Scores and reasons must not share masks."""
    use = "reason masks" if terms.lanes else "factor masks"
    return Keystream(derive(link.coordinator.pair_secret(peer), use))


def _masks(stream: Keystream, shape: tuple[int, ...]) -> Flags:
    return stream.draw(shape, np.uint8) >= 128
