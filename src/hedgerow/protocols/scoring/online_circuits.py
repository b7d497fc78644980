"""The circuits of scoring on request. Each gives its batch circuit's scores, to the bit.

Trees of any protocol become inner products between the label holder and the partner with the most
splits, the *receiver*. Any other partner, a *helper*, hands those two its shares of the leaves
once, under a mask. For each row it gives them XOR shares of its bits, and each term has a variant
for every combination of those, as in `label_led`.

Those two together could read the helper's bits, as they cannot in a sealed batch. So where a third
party can deal, sealed trees with several partners use the batch's own circuit. Sealed reasons
always do.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.keys import derive
from hedgerow.crypto.keystream import Keystream
from hedgerow.data.encoding import encode_table, finite
from hedgerow.data.table import Table
from hedgerow.federation.messages import Array, Message, expect
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.models.contributions import Contributions
from hedgerow.models.vertical.label_led import LabelLedPart
from hedgerow.models.vertical.linear import LinearPart, score_step
from hedgerow.models.vertical.reasons import Declared, Grouping, ReasonTerms, linear_contributions
from hedgerow.models.vertical.sealed import EnsembleStructure, Part
from hedgerow.mpc import gates
from hedgerow.mpc.engine import Engine, SiteEngine
from hedgerow.mpc.rings import Words, batches, pack, words
from hedgerow.protocols.scoring.bilinear import InnerProducts
from hedgerow.protocols.scoring.joint import Groupings, NodeSizes
from hedgerow.protocols.scoring.label_led import Forward, Masked
from hedgerow.protocols.scoring.regression import GroupTerms, MaskedTerms, masked_terms
from hedgerow.protocols.scoring.routing import Routing
from hedgerow.protocols.scoring.sealed import RESULT_BITS, SealedCircuit, SealedReasons
from hedgerow.protocols.vertical.columns import OwnColumns
from hedgerow.protocols.vertical.label_led.link import Link, expect_bits

Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]
Prepared = NDArray[Any]  # with a column for each row
MAX_ROWS = 1000  # in a request, and in a batch of requests
_BATCH_WORDS = 1 << 20
# A site's factors of the terms whose words the label holder has, its factors of those whose words
# the receiver has, and its constant.
Side = tuple[NDArray[Any], NDArray[Any], Words]


class Deal(Message):
    """To the coordinator: these many rows need a sealed model's scores, or its reasons."""

    n_rows: Annotated[int, msgspec.Meta(ge=1, le=MAX_ROWS)]
    is_for_reasons: bool


class LeafShares(Message):
    shares: Array


class OnlineCircuit:
    """One site's. `groups` are its study's, for reasons."""

    def __init__(self, part: Any, has_reasons: bool, groups: Declared) -> None:
        self.part, self.has_reasons, self._groups = part, has_reasons, groups

    def prepare(self, table: Table) -> Prepared:
        """The site's inputs. It needs no link."""
        raise NotImplementedError

    def open(self, link: Link) -> None:
        """Set up, once, with the other sites."""
        raise NotImplementedError

    def evaluate(self, prepared: Prepared, with_reasons: bool) -> Prepared:
        """At the label holder, the totals that `scores` and `contributions` take."""
        raise NotImplementedError

    def scores(self, totals: Prepared) -> Floats:
        """(outputs, rows), without the offsets of trees."""
        raise NotImplementedError

    def contributions(self, totals: Prepared, scores: Floats, table: Table) -> Contributions:
        raise NotImplementedError


def circuit_for(
    part: Any, has_reasons: bool, groups: Declared, has_dealer: bool = False
) -> OnlineCircuit:
    if isinstance(part, LinearPart):
        return _Terms(part, has_reasons, groups)
    is_dealt = has_dealer and len(part.outline.sites) > 2 and not isinstance(part, LabelLedPart)
    return (_DealtTrees if is_dealt else _Trees)(part, has_reasons, groups)


class _Terms(OnlineCircuit):
    """A regression's. The totals are the score, and then the partners' groups' terms."""

    def prepare(self, table: Table) -> Prepared:
        terms = self.part.scores(table)
        if self.part.label or not self.has_reasons:
            return terms
        own = GroupTerms.of(self.part, self._groups, table)
        self._groupings = [own.groups]
        return np.vstack([terms, own.steps.view(np.int64)])

    def open(self, link: Link) -> None:
        self._link, self._n_batches = link, 0

    def evaluate(self, prepared: Prepared, with_reasons: bool) -> Prepared:
        link, part, n_rows = self._link, self.part, prepared.shape[1]
        if not link.is_holder:
            self._n_batches += 1
            masked = masked_terms(link.coordinator, part, prepared[:1], self._n_batches.to_bytes(8))
            link.send(link.holder, MaskedTerms(masked))
            if with_reasons:
                link.send(link.holder, GroupTerms(self._groupings[0], words(prepared[1:])))
            return prepared
        total, theirs = np.zeros((1, n_rows), np.uint64), list[tuple[Grouping, Floats]]()
        for site in link.partners:
            total += expect(link.receive(site, MaskedTerms).steps, np.uint64, 1, n_rows)
            theirs += [link.receive(site, GroupTerms).read(part, n_rows)] if with_reasons else []
        self._groupings = [groups for groups, _ in theirs]
        step = score_step(part.outline.unit, len(part.outline.sites))
        return np.vstack([prepared + total.view(np.int64) * step, *(terms for _, terms in theirs)])

    def scores(self, totals: Prepared) -> Floats:
        return totals[:1]

    def contributions(self, totals: Prepared, scores: Floats, table: Table) -> Contributions:
        ends = np.cumsum([len(groups.names) for groups in self._groupings])
        theirs = list(zip(self._groupings, np.split(totals[1:], ends[:-1]), strict=True))
        return linear_contributions(self.part, table, theirs, scores)


class _Trees(OnlineCircuit):
    """The totals are each output's sum of leaves, and then its players' values."""

    def prepare(self, table: Table) -> Prepared:
        prepared = np.empty((len(self.part.features), table.n_rows), np.float32)
        for out, column in zip(prepared, encode_table(self.part.features, table), strict=True):
            out[:] = finite(column)
        return prepared

    def open(self, link: Link) -> None:
        part, outline, self._link = self.part, self.part.outline, link
        self._is_shared = not isinstance(part, LabelLedPart)
        if self.has_reasons and self._is_shared:
            engine = SiteEngine(link.coordinator, outline.sites)
            self._dealt = SealedReasons(engine, outline, part, self._groups)
            self._reasons = self._dealt.terms
        elif self.has_reasons:
            self._reasons = self._agree_on_terms()
        self._open_scores()

    def _open_scores(self) -> None:
        part, outline, link = self.part, self.part.outline, self._link
        owners = np.concatenate(outline.trees)
        splits = {site: np.sum(owners == outline.sites.index(site)) for site in link.partners}
        self._receiver, *others = sorted(splits, key=lambda site: (-splits[site], site))
        self._helpers = [site for site in others if splits[site]]
        # As in a batch, a score that no partner has a part in is not rounded.
        is_rounded = self._is_shared or splits[self._receiver] > 0
        self._dropped_bits = outline.score_bits - RESULT_BITS if is_rounded else 0
        self._masks = {
            helper: Keystream(derive(link.coordinator.pair_secret(peer), "helper's masks"))
            for helper in others
            if (peer := {link.holder: helper, helper: link.holder}.get(part.site))
        }
        part = self._with_helpers_leaves(others) if self._is_shared else part
        self._routing = Routing(part)
        self._forward = self._routing.terms(outline.label_holder)
        backward = self._routing.terms(outline.sites.index(self._receiver))
        self._backward = backward if self._is_shared else [nodes[:0] for nodes in backward]
        blank = np.full((len(part.features), 1), np.nan, np.float32)  # to load the kernels now
        self._score_factors(blank)
        if self.has_reasons:
            self._reason_factors(blank)
        if part.site in (link.holder, self._receiver):
            self._products = InnerProducts(link, self._receiver if link.is_holder else link.holder)

    def evaluate(self, prepared: Prepared, with_reasons: bool) -> Prepared:
        totals = self._score_totals(prepared, with_reasons and not self._is_shared)
        if not (with_reasons and self._is_shared):
            return totals
        if self._link.is_holder:
            self._link.coordinator.send(Deal(prepared.shape[1], is_for_reasons=True))
        values = self._dealt.totals(list(np.ascontiguousarray(prepared)), prepared.shape[1])
        return np.vstack([totals, *values.transpose(0, 2, 1)]) if self._link.is_holder else totals

    def _score_totals(self, prepared: Prepared, with_terms: bool) -> Prepared:
        n_words = len(self._routing.owners)
        if with_terms:
            n_words += self._reasons.n_terms * self._reasons.n_lanes
        by_batch, batch_rows = [], max(1, _BATCH_WORDS // (n_words << len(self._helpers)))
        for rows in batches(prepared.shape[1], batch_rows):
            sides = self._score_factors(prepared[:, rows])
            sides += self._reason_factors(prepared[:, rows]) if with_terms else []
            by_batch.append(self._totals(sides))
        return np.vstack(by_batch).T

    def scores(self, totals: Prepared) -> Floats:
        label, outline = self.part.label, self.part.outline
        return label.scores(totals[: outline.n_outputs], outline.score_bits)

    def contributions(self, totals: Prepared, scores: Floats, table: Table) -> Contributions:
        n_outputs = self.part.outline.n_outputs
        values = totals[n_outputs:].reshape(n_outputs, -1, table.n_rows).transpose(0, 2, 1)
        return self._reasons.contributions(values, scores, table)

    def _with_helpers_leaves(self, helpers: Sequence[str]) -> Any:
        """The part, with the leaves shared between the label holder and the receiver alone."""
        link, part = self._link, self.part
        shares = np.array([share for tree in part.leaf_shares for share in tree], np.uint64)
        for helper in helpers:
            if part.site == helper:
                masked = LeafShares(shares - self._masks[helper].draw(len(shares)))
                link.send(link.holder, Forward(link.seal(self._receiver, masked)))
            elif link.is_holder:
                link.send(self._receiver, link.receive(helper, Forward))
                shares += self._masks[helper].draw(len(shares))
            elif part.site == self._receiver:
                heard = link.open(helper, link.receive(link.holder, Forward).box, LeafShares)
                shares += expect(heard.shares, np.uint64, len(shares))
        by_tree = np.split(shares, np.cumsum(list(map(len, part.leaf_shares)))[:-1])
        return msgspec.structs.replace(part, leaf_shares=[tree.tolist() for tree in by_tree])

    def _agree_on_terms(self) -> ReasonTerms:
        link, own, sizes = self._link, Groupings.of(self.part, self._groups), []
        if link.is_holder:
            sizes = link.coordinator.receive_own(NodeSizes, MAX_MESSAGE_BYTES).trees
            agreed = Groupings.joined([own, *(link.receive(s, Groupings) for s in link.partners)])
            link.broadcast(agreed.unnamed())
        else:
            link.send(link.holder, own)
            agreed = link.receive(link.holder, Groupings).confirmed(own)
        return ReasonTerms(self.part.outline, agreed.by_site, agreed.n_columns, self.part, sizes)

    def _score_factors(self, prepared: Prepared) -> list[Side]:
        """One for each output."""
        bits, values, constants = self._routing(prepared)
        forward = values[:, :, None] if self._link.is_holder else bits
        backward = values[:, :, None] if self.part.site == self._receiver else bits
        return [
            (forward[:, self._forward[k]], backward[:, self._backward[k]], constants[:, k : k + 1])
            for k in range(constants.shape[1])
        ]

    def _reason_factors(self, prepared: Prepared) -> list[Side]:
        terms, n_rows = self._reasons, prepared.shape[1]
        encoded, n_outputs = list(np.ascontiguousarray(prepared)), self.part.outline.n_outputs
        factors: NDArray[Any]
        if self._link.is_holder:
            factors, constants = terms.words(encoded, slice(0, n_rows))
        else:
            factors = terms.bits(encoded, slice(0, n_rows))
            constants = np.zeros((n_outputs, n_rows, terms.n_lanes), np.uint64)
        none = np.empty((n_rows, 0), bool)
        backward = constants[0][:, None][:, :0] if self.part.site == self._receiver else none
        return [
            (factors[terms.outputs == output].swapaxes(0, 1), backward, constant)
            for output, constant in enumerate(constants)
        ]

    def _totals(self, sides: Sequence[Side]) -> NDArray[np.int64]:
        """(rows, all the sides' lanes), at the label holder."""
        link, site, nothing = self._link, self.part.site, np.empty((0, 0), np.int64)
        factors = [own for forward, backward, _ in sides for own in (forward, backward)]
        shape = len(factors[0]), sum(own.shape[1] for own in factors)
        if site in self._helpers:
            masked = np.hstack(factors) ^ (self._masks[site].draw(shape, np.uint8) >= 128)
            link.send(link.holder, Forward(link.seal(self._receiver, Masked(pack(masked)))))
        if site not in (link.holder, self._receiver):
            return nothing
        spans = list(pairwise(np.cumsum([0, *(own.shape[1] for own in factors)])))
        for helper in self._helpers:  # a term counts where the two sites' bits agree
            if link.is_holder:
                link.send(self._receiver, link.receive(helper, Forward))
                bits = self._masks[helper].draw(shape, np.uint8) < 128
            else:
                heard = link.open(helper, link.receive(link.holder, Forward).box, Masked)
                bits = expect_bits(heard.factors, *shape)
            factors = [
                _variants(own, bits[:, first:last])
                for own, (first, last) in zip(factors, spans, strict=True)
            ]
        forward, backward, constants = factors[::2], factors[1::2], [side[2] for side in sides]
        if link.is_holder:
            return self._products.totals(backward, forward, constants, self._dropped_bits)
        self._products.contribute(forward, backward, constants, self._dropped_bits)
        return nothing


class _DealtTrees(_Trees):
    def _open_scores(self) -> None:
        self._scores: DealtScores | None = None  # the dealer makes its own at the first request

    def _score_totals(self, prepared: Prepared, with_terms: bool) -> Prepared:
        channel, outline, n_rows = self._link.coordinator, self.part.outline, prepared.shape[1]
        if self._link.is_holder:
            channel.send(Deal(n_rows, is_for_reasons=False))
        if self._scores is None:
            self._scores = DealtScores(SiteEngine(channel, outline.sites), outline, self.part)
        return self._scores.totals(list(np.ascontiguousarray(prepared)), n_rows)


class DealtScores:
    """The batch's circuit of sealed trees, for any number of requests, at a site or the dealer."""

    def __init__(
        self, engine: Engine, outline: EnsembleStructure, part: Part | None = None
    ) -> None:
        self._engine, self._outline, self._columns = engine, outline, OwnColumns([], Table({}, 0))
        self._circuit = SealedCircuit(engine, outline, part, self._columns if part else None)

    def totals(self, encoded: list[NDArray[Any]], n_rows: int) -> NDArray[np.int64]:
        """(outputs, rows). Only the label holder's mean anything."""
        engine, outline, circuit = self._engine, self._outline, self._circuit
        self._columns.encoded, self._columns.n_rows = encoded, n_rows
        shares = np.hstack([circuit.evaluate(rows) for rows in batches(n_rows, circuit.batch_rows)])
        rounded = gates.round_to_nearest(engine, shares.ravel(), outline.score_bits - RESULT_BITS)
        totals = engine.reveal(rounded.reshape(shares.shape), outline.label_holder, "scores")
        return totals.view(np.int64)


def _variants(factors: NDArray[Any], bits: Flags) -> NDArray[Any]:
    """Twice the terms: each factor is in the half that its bit names, and the other has zero."""
    chosen = np.tile(bits, factors.shape[1] // max(bits.shape[1], 1))
    chosen = chosen if factors.ndim == 2 else chosen[:, :, None]
    return np.hstack([factors * chosen, factors * ~chosen])
