"""Joint prediction with sealed trees, whose splits are private and whose leaves are secret-shared.

Trees are evaluated from the leaves up, a level of all trees in each round, with the multiplexer
`value = right + goes_left * (left - right)` on shares. No party learns a path or one tree's value.

For reasons, each partner in turn multiplies the shared leaves by its bits of `ReasonTerms`. The
label holder's weights then combine the products, and it learns only the rounded totals.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.table import Table
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Vault
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.models.contributions import Contributions
from hedgerow.models.rounds import FEW_TREES
from hedgerow.models.vertical.reasons import WEIGHT_BITS, Declared, ReasonTerms
from hedgerow.models.vertical.sealed import EnsembleStructure, Part, Split, shape_of
from hedgerow.mpc import gates, rings
from hedgerow.mpc.engine import DealerEngine, Engine, SiteEngine
from hedgerow.mpc.rings import BITS, Z64, Words, pack
from hedgerow.protocols.scoring.joint import (
    CoordinatorSession,
    Groupings,
    JointScoringJob,
    NodeSizes,
    SiteSession,
)
from hedgerow.protocols.vertical.alignment import Overlap
from hedgerow.protocols.vertical.columns import OwnColumns
from hedgerow.protocols.vertical.two_party.protocol import BITS_PER_LEAF

Indices = NDArray[np.int64]
RESULT_BITS = 10  # after the point. Finer scores would spell out which leaves were added.
_BATCH_WORDS = 1 << 21  # nodes times rows, in memory at a time


class SealedScoringJob(JointScoringJob, kw_only=True, tag="ScoringJob"):
    PART = Part

    outline: EnsembleStructure | None = None
    part: Part | None = None

    def demands(self, columns: Sequence[str]) -> Demands:
        assert self.part is not None
        part = self.part
        # Each leaf's size is an equation in the partner's bits, as in two-party training.
        needed = BITS_PER_LEAF * sum(map(len, part.leaf_shares)) * bool(part.n_used_columns)
        return replace(
            self.demands_of(columns, "sealed"),
            shows_leaves=part.outline.n_rounds < FEW_TREES,
            shows_sizes=self.shows_reasons and (part.training_bits or 0) < needed,
        )


def coordinate(job: SealedScoringJob, sites: CoordinatorChannel, hooks: Hooks) -> Overlap:
    def circuit() -> SealedCircuit:
        assert job.outline is not None
        return SealedCircuit(DealerEngine(sites, job.outline.sites), job.outline)

    def explain(n_rows: int) -> None:
        assert job.outline is not None
        engine = DealerEngine(sites, job.outline.sites)
        SealedReasons(engine, job.outline, sizes=job.sizes or []).totals([], n_rows)

    return CoordinatorSession(job, sites, hooks, circuit, explain).run()


def serve(job: SealedScoringJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    def circuit(part: Part, rows: Table) -> SealedCircuit:
        engine = SiteEngine(coordinator, part.outline.sites)
        return SealedCircuit(engine, part.outline, part, OwnColumns(part.features, rows))

    def explain(part: Part, rows: Table, scores: Any) -> Contributions | None:
        engine = SiteEngine(coordinator, part.outline.sites)
        reasons = SealedReasons(engine, part.outline, part, job.groups or {})
        totals = reasons.totals(OwnColumns(part.features, rows).encoded, rows.n_rows)
        return reasons.terms.contributions(totals, scores, rows) if part.label else None

    SiteSession(job, table, coordinator, vault, circuit, explain).run()


class FlatTrees:
    """All of a model's nodes in one sequence, in which a right child follows its sibling.

    `levels` has the splits at each depth, deepest first. A leaf's owner is -1.
    """

    def __init__(self, outline: EnsembleStructure) -> None:
        shapes = [shape_of(tree) for tree in outline.trees]
        self.roots = np.cumsum([0, *map(len, shapes)])[:-1]
        self.owners = np.concatenate(outline.trees)
        placed = list(zip(self.roots, shapes, strict=True))
        self.left = np.concatenate([root + shape.left for root, shape in placed])
        self.levels = [
            np.concatenate([root + s.levels[depth] for root, s in placed if depth < len(s.levels)])
            for depth in reversed(range(max(len(shape.levels) for shape in shapes)))
        ]

    def splits(self, part: Part) -> dict[int, Split]:
        """The site's own, by node."""
        return {
            root + node: split
            for root, splits in zip(self.roots.tolist(), part.splits, strict=True)
            for node, split in splits.items()
        }

    def leaves(self, part: Part) -> Words:
        """The site's share of each node's value, which is zero for a split."""
        shares = np.zeros(len(self.owners), np.uint64)
        by_leaf = [share for tree in part.leaf_shares for share in tree]
        shares[self.owners < 0] = np.array(by_leaf, np.uint64)
        return shares


class SealedCircuit:
    """At a site, or at the dealer, which has no part and no columns."""

    def __init__(
        self,
        engine: Engine,
        outline: EnsembleStructure,
        part: Part | None = None,
        columns: OwnColumns | None = None,
    ) -> None:
        self._engine, self._outline, self._columns = engine, outline, columns
        self._trees = trees = FlatTrees(outline)
        self._splits = trees.splits(part) if part else {}
        self._leaves = trees.leaves(part) if part else Z64.zeros(trees.owners.shape)
        self._label = part.label if part else None
        self.batch_rows = max(8, _BATCH_WORDS // max(map(len, [trees.roots, *trees.levels])))

    def evaluate(self, rows: slice) -> Words:
        engine, trees, n_rows = self._engine, self._trees, rows.stop - rows.start
        if self._columns is None:  # the dealer needs only the shape of each selection
            for level in trees.levels:
                shares = Z64.blank((len(level), n_rows))
                gates.select(engine, trees.owners[level], BITS.blank((0, 0)), shares)
            return Z64.blank((self._outline.n_outputs, n_rows))
        below, values = trees.roots[:0], Z64.zeros((0, n_rows))  # the last level's splits
        for level in trees.levels:
            left, right = (self._values(trees.left[level] + side, below, values) for side in (0, 1))
            own = [self._splits[node] for node in level.tolist() if node in self._splits]
            goes_left = self._columns.goes_left(own, rows)
            left -= right
            right += gates.select(engine, trees.owners[level], goes_left, left)
            below, values = level, right
        by_tree = self._values(trees.roots, below, values)
        return by_tree.reshape(-1, self._outline.n_outputs, n_rows).sum(axis=0)

    def finish(self, batches: Sequence[Words]) -> NDArray[Any] | None:
        """All that a site sends is masked by its own dealt shares, which the label holder lacks."""
        engine, shares, score_bits = self._engine, np.hstack(batches), self._outline.score_bits
        rounded = gates.round_to_nearest(engine, shares.ravel(), score_bits - RESULT_BITS)
        totals = engine.reveal(rounded.reshape(shares.shape), self._outline.label_holder, "scores")
        return self._label.scores(totals.view(np.int64), score_bits) if self._label else None

    def _values(self, nodes: Indices, below: Indices, values: Words) -> Words:
        """Shares of (nodes, rows) values. Each node is a leaf, or among the splits `below`."""
        is_split = self._trees.owners[nodes] >= 0
        shares = np.repeat(self._leaves[nodes, None], values.shape[1], axis=1)
        shares[is_split] = values[np.searchsorted(below, nodes[is_split])]
        return shares


class SealedReasons:
    """At a site, with its study's groups, or at the dealer, with the nodes' sizes. Making one runs
    the set-up, after which it serves any number of tables."""

    def __init__(
        self,
        engine: Engine,
        outline: EnsembleStructure,
        part: Part | None = None,
        declared: Declared | None = None,
        sizes: Sequence[list[int]] = (),
    ) -> None:
        self._engine, self._outline = engine, outline
        channel, holder = engine.channel, outline.label_site
        own = Groupings.of(part, declared or {}) if part else Groupings(0, {})
        heard = engine.collect(Groupings, own.unnamed, MAX_MESSAGE_BYTES)
        if isinstance(channel, CoordinatorChannel):
            agreed = Groupings.joined(heard)
            channel.broadcast(agreed)
            channel.relay(MAX_MESSAGE_BYTES)  # the names, which only the label holder can read
            channel.tell(holder, NodeSizes(list(sizes)))
        elif channel.name == holder:
            channel.receive(Groupings, limit=MAX_MESSAGE_BYTES)
            partners = [site for site in outline.sites if site != holder]
            named = channel.exchange({}, Groupings, partners, MAX_MESSAGE_BYTES)
            agreed = Groupings.joined([own, *named.values()])
            sizes = channel.receive_own(NodeSizes, MAX_MESSAGE_BYTES).trees
        else:
            agreed = channel.receive(Groupings, limit=MAX_MESSAGE_BYTES).confirmed(own)
            channel.exchange({holder: own}, Groupings, [])
        self.terms = ReasonTerms(outline, agreed.by_site, agreed.n_columns, part, sizes)

    def totals(self, encoded: Sequence[NDArray[Any]], n_rows: int) -> Indices:
        """(outputs, rows, players), rounded like scores. Only the label holder's mean anything."""
        engine, outline = self._engine, self._outline
        by_batch = rings.batches(n_rows, self.terms.batch_rows)
        shares = np.hstack([self._shares(encoded, rows) for rows in by_batch])
        dropped = outline.score_bits + WEIGHT_BITS - RESULT_BITS
        rounded = gates.round_to_nearest(engine, shares.ravel(), dropped).reshape(shares.shape)
        return engine.reveal(rounded, outline.label_holder, "reasons").view(np.int64) >> WEIGHT_BITS

    def _shares(self, encoded: Sequence[NDArray[Any]], rows: slice) -> Words:
        engine, terms, holder = self._engine, self.terms, self._outline.label_holder
        n_rows = rows.stop - rows.start
        products = terms.leaf_shares[:, None].repeat(n_rows, axis=1)
        for site, has_part in enumerate(terms.on_path):
            if n_terms := int(has_part.sum()):
                own = BITS.blank((0, 0))
                if site == engine.number:
                    own = pack(terms.bits(encoded, rows)[has_part])
                owners = np.full(n_terms, site)
                products[has_part] = gates.select(engine, owners, own, products[has_part])
        weights = Z64.blank((terms.n_terms, n_rows, terms.n_lanes))
        if engine.number == holder:
            weights = terms.words(encoded, rows)[0]
        n_outputs = self._outline.n_outputs
        return gates.private_dot(engine, holder, weights, products, terms.outputs, n_outputs)
