"""Growing trees by secure aggregation of shuffled split sums, for boosting and for forests.

The coordinator runs the grower on a `SecureSplitSource`, and each site runs a `SplitServer`.

1. The coordinator broadcasts a `Level`: the splits chosen last, and the nodes to try next.
2. Each site makes those splits. For each node, it sums its rows on the left of every candidate.
3. It shuffles the node's sums by a fresh permutation that all sites share and the coordinator
   lacks. One site adds bounded noise (`disclosure.perturbation`).
4. Secure aggregation adds the sites' sums. The coordinator scores the totals without knowing
   which column or threshold each is, and chooses the best by its place. In boosting it also gets
   each node's row count, G, H and sum of |g|, without noise. The next level follows.
5. After the last, the sites count the leaves' rows among themselves, and prune the small ones
   (`disclosure.leaves`).
6. They add up each leaf's precise sums, in boosting under a secret factor, and only now say which
   candidates the splits were.

The two base classes hold those steps. Their subclasses pack the sums of the two kernels: gradient
histograms for boosting, and random thresholds for forests.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.keystream import Keystream
from hedgerow.disclosure.leaves import hear_pruning, prune_jointly
from hedgerow.disclosure.perturbation import (
    Perturbation,
    max_noise,
    max_pair_noise,
    noise_deviations,
)
from hedgerow.errors import DataError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.messages import Array, Message, expect, require
from hedgerow.federation.secure_sum import Form, Integers, Residues, width_of
from hedgerow.federation.shuffle import Shuffle, checked_nodes
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.models.trees.candidates import HESSIAN_BITS, Splits, unpack
from hedgerow.models.trees.coarsening import MOST_HALVINGS, RoundCandidates
from hedgerow.models.trees.forest import TreeBatch
from hedgerow.models.trees.gradients import HistogramTrees, node_totals
from hedgerow.models.trees.grower import PrunedTrees, Pruner, TreeShape
from hedgerow.models.trees.newton import DIVERGED, Choice, SplitSums
from hedgerow.models.trees.thresholds import Cuts, ForestContext, NodeBatch

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
Parts = Sequence[tuple[Form, Any]]  # one message of a secure aggregation
Bits = Annotated[int, msgspec.Meta(ge=1, le=32)]
Widths = list[tuple[Bits, Bits]]  # for each node, what its gradient and Hessian sums need
Chosen = TypeVar("Chosen")
_FULL_WIDTH = (64 - HESSIAN_BITS, HESSIAN_BITS)
_MESSAGE_WORDS = 1 << 19  # of histogram sums, unless a single node has more
_MESSAGE_LEAF_SUMS = 1 << 20


class Level(Message):
    """Make the splits in `choices`. Then, unless `is_last`, send the next nodes' split sums."""

    choices: list[Any]

    @property
    def is_last(self) -> bool:
        raise NotImplementedError


class SecureSplitSource(ABC, Generic[Chosen]):
    """The coordinator's side, for one batch of trees. A subclass adds `split_sums`."""

    def __init__(self, sites: CoordinatorChannel) -> None:
        self._sites = sites
        self._unsent: list[Chosen] = []  # choices go out with the next level

    def split(self, choices: list[Chosen]) -> None:
        self._unsent = choices

    def _send(self, level: Level) -> None:
        self._sites.broadcast(level)
        self._unsent = []

    def _finish(
        self, last: Level, grown: TreeShape, n_sums: int, extra: Sequence[Form] = ()
    ) -> tuple[PrunedTrees, list[Any]]:
        """Steps 5 and 6. Also returns the totals of any `extra` forms in the last message."""
        self._send(last)
        shape, origins = hear_pruning(self._sites, grown)
        messages = [forms for _, forms in _leaf_messages(shape, n_sums + 1)]
        messages[-1] += extra
        totals = [self._sites.total(*forms) for forms in messages]
        leaf_sums, repeated = (np.concatenate([parts[i] for parts in totals]) for i in (0, 1))
        splits, dissent = np.divmod(repeated, len(self._sites.names))
        require(self._are_splits(splits) and not dissent.any(), "the sites made different splits")
        return PrunedTrees(shape, origins, leaf_sums, splits), totals[-1][2:]

    @abstractmethod
    def _are_splits(self, splits: Indices) -> bool:
        """Whether these numbers all stand for candidates."""


class SplitServer(ABC):
    """A site's side, for one batch of trees."""

    def __init__(
        self, coordinator: SiteChannel, trees: HistogramTrees | TreeBatch, noise: Perturbation
    ) -> None:
        self._coordinator, self._leaves, self._noise = coordinator, trees, noise
        self._shuffler = Keystream(coordinator.common_key())

    def serve(
        self, max_depth: int, min_leaf: int, counts_weights: bool, extra: Parts = ()
    ) -> Pruner:
        """Answer for at most `max_depth` levels, then for the leaves, and return their pruner.

        If `counts_weights`, the floor goes by effective rows. `extra` joins the last message.
        """
        coordinator, trees = self._coordinator, self._leaves
        for depth in range(max_depth + 1):
            level = self._receive(depth)
            require(level.is_last or depth < max_depth, "the trees are too deep")
            if level.choices or (depth and not level.is_last):
                self._noise.split(*self._split(level))
            if level.is_last:
                break
            for parts in self._shuffled_sums(level, are_roots=not depth):
                coordinator.contribute(*parts)

        pruner, n_sizes = trees.pruner(), 3 if counts_weights else 1
        prune_jointly(coordinator, pruner, lambda n: trees.weight_totals(n)[:, :n_sizes], min_leaf)
        leaf_sums, splits = self._leaf_sums(pruner)
        splits = coordinator.once(splits)
        for these, (of_leaves, of_splits) in _leaf_messages(pruner.shape, leaf_sums.shape[1]):
            last = extra if these.stop >= len(leaf_sums) else ()
            coordinator.contribute((of_leaves, leaf_sums[these]), (of_splits, splits[these]), *last)
        return pruner

    @abstractmethod
    def _receive(self, depth: int) -> Level:
        """Step 1."""

    @abstractmethod
    def _split(self, level: Any) -> tuple[Indices, Indices]:
        """Check and make the level's splits. Returns their nodes, and which candidate each is."""

    @abstractmethod
    def _shuffled_sums(self, level: Any, *, are_roots: bool) -> Iterator[Parts]:
        """Steps 2 and 3, for the level's nodes."""

    @abstractmethod
    def _leaf_sums(self, pruner: Pruner) -> tuple[Indices, Indices]:
        """Step 6: each leaf's sums and rows, and each split's candidate."""


def _leaf_messages(shape: TreeShape, width: int) -> Iterator[tuple[slice, list[Form]]]:
    """Runs of leaves' sums and rows, and of splits' numbers. Every site repeats the numbers, so
    their totals divide by the number of sites."""
    leaves, splits = range(len(shape.leaves)), range(len(shape.parents))
    size = max(1, _MESSAGE_LEAF_SUMS // width)
    for these in (slice(start, start + size) for start in leaves[::size]):
        yield these, [Integers((len(leaves[these]), width)), Integers((len(splits[these]),))]


def _are_below(values: Indices, limit: int) -> bool:
    return bool(((values >= 0) & (values < limit)).all())


# Boosting: packed gradient pairs, from histograms.


class Grow(Level):
    """A level of boosted trees, whose sums travel in only so many bits."""

    choices: list[Choice]
    nodes: list[int]
    widths: Widths
    halvings: Annotated[int, msgspec.Meta(ge=0, le=MOST_HALVINGS)]  # of the bins

    @property
    def is_last(self) -> bool:
        return False


class Close(Level):
    """The last splits of boosted trees."""

    choices: list[Choice]

    @property
    def is_last(self) -> bool:
        return True


class HistogramSource(SecureSplitSource[Choice]):
    """The `GradientSource` of joint boosting.

    `label_steps` is (outputs, 2): how many steps one label changes a gradient and a Hessian by.
    """

    def __init__(
        self, sites: CoordinatorChannel, candidates: RoundCandidates, label_steps: Floats
    ) -> None:
        super().__init__(sites)
        self._candidates = candidates
        deviations = noise_deviations(sites.floor, label_steps.max(axis=0))[2]
        self._gradient_noise, self._hessian_noise = max_pair_noise(deviations)
        self._rows_per_step = 0.0  # of the Hessian, at the roots
        self._gradient_bits: dict[int, int] = {}  # by node; enough for any subset of its rows
        self._choices: list[Choice] = []

    def split_sums(self, nodes: Indices, totals: Indices | None) -> Iterator[SplitSums]:
        listed, are_roots = nodes.tolist(), totals is None
        # Sites send the roots' sums unasked.
        widths = [_FULL_WIDTH] * len(nodes) if totals is None else self._ask(listed, totals)
        candidates = self._candidates.level.candidates
        hessian_bits = np.array([bits for _, bits in widths])
        for parts in _pair_messages(widths, len(candidates), are_roots=are_roots):
            sums = self._sites.total(*(form for _, form in parts))
            for (these, _), pairs in zip(parts, sums, strict=True):
                rows, magnitudes, packed, *of_roots = pairs[:, len(candidates) :].T
                both = np.column_stack(unpack(packed, hessian_bits[these]))
                if are_roots:
                    if not _are_below(of_roots[0], 1 << 31):
                        raise DataError(DIVERGED)
                    self._rows_per_step = rows.sum() / max(both[:, 1].sum(), 1)
                # The gradients of either sign add up to no more than this.
                bounds = (magnitudes + np.abs(both[:, 0])) // 2 + self._gradient_noise + 1
                for node, bound in zip(listed[these], bounds.tolist(), strict=True):
                    self._gradient_bits[node] = bound.bit_length() + 1
                yield SplitSums(pairs, hessian_bits[these], candidates.groups, both, rows)

    def split(self, choices: list[Choice]) -> None:
        super().split(choices)
        self._choices += choices

    def finish(
        self, grown: TreeShape, extra: Sequence[Form]
    ) -> tuple[PrunedTrees, Splits, list[Any]]:
        """The pruned trees, their splits, and the totals of the `extra` forms."""
        trees, totals = self._finish(Close(self._unsent), grown, 2, extra)
        shape, kept = trees.shape, grown.kept_splits(trees.shape, trees.origins)
        left_is_larger = np.array([choice.left_is_larger for choice in self._choices], bool)[kept]
        splits = self._candidates.full.splits(
            trees.splits, shape.tree[shape.parents], left_is_larger
        )
        return trees, splits, totals

    def _ask(self, nodes: list[int], totals: Indices) -> Widths:
        n_trees = len(self._candidates.full.slots)
        parents = (self._choices[(node - n_trees) // 2].node for node in nodes)
        # A total that is known has noise, and so has each candidate. One that the noise makes
        # negative wraps to more than the total, and is never chosen.
        hessians = (totals[:, 1] + 3 * self._hessian_noise).tolist()
        widths = [
            (self._gradient_bits[parent], hessian.bit_length())
            for parent, hessian in zip(parents, hessians, strict=True)
        ]
        halvings = self._candidates.halvings_for(totals[:, 1].mean() * self._rows_per_step)
        self._candidates.coarsen(halvings)
        self._send(Grow(self._unsent, nodes, widths, halvings))
        return widths

    def _are_splits(self, splits: Indices) -> bool:
        return _are_below(splits, len(self._candidates.full))


class HistogramServer(SplitServer):
    """Answers a `HistogramSource`, for trees whose roots' histograms are built.

    For each tree, `magnitudes` is the sum of its absolute quantised gradients and Hessians, which
    shows overflow, and `label_steps` is as for the source. `leaf_sums` takes the pruned trees.
    """

    def __init__(
        self,
        coordinator: SiteChannel,
        trees: HistogramTrees,
        noise: Perturbation,
        magnitudes: Indices,
        label_steps: Floats,
        leaf_sums: Callable[[Pruner], Indices],
    ) -> None:
        super().__init__(coordinator, trees, noise)
        self._sum_leaves = leaf_sums
        self._trees, self._magnitudes, self._label_steps = trees, magnitudes, label_steps

    def _receive(self, depth: int) -> Level:
        if depth:
            return self._coordinator.receive(Grow, Close)
        n_trees = self._trees.shape.n_trees  # the round itself has asked for the roots
        return Grow([], list(range(n_trees)), [_FULL_WIDTH] * n_trees, 0)

    def _split(self, level: Grow | Close) -> tuple[Indices, Indices]:
        trees, candidates, wanted = self._trees, self._trees.candidates, None
        parents, chosen = self._shuffle.resolve(level.choices)
        chosen = candidates.in_full(chosen)
        if isinstance(level, Grow):
            children = range(len(trees.shape), len(trees.shape) + 2 * len(parents))
            checked_nodes(sorted(level.nodes), children)
            require(len(level.widths) == len(level.nodes), "each node needs its widths")
            require(level.halvings >= candidates.level.halvings, "cuts cannot come back")
            candidates.coarsen(level.halvings)
            wanted = np.array(level.nodes)
        left_is_larger = np.array([choice.left_is_larger for choice in level.choices])
        trees.split(parents, chosen, left_is_larger, wanted)
        return parents, chosen

    def _leaf_sums(self, pruner: Pruner) -> tuple[Indices, Indices]:
        return self._sum_leaves(pruner), self._trees.kept_splits(pruner)

    def _shuffled_sums(self, level: Grow, *, are_roots: bool) -> Iterator[Parts]:
        nodes, candidates = np.array(level.nodes), self._trees.candidates.level.candidates
        (histograms, places), trees = self._trees.histograms(nodes), self._trees.shape.tree[nodes]
        hessian_bits = np.array([bits for _, bits in level.widths])
        gradients, hessians = node_totals(histograms, places, candidates.layout)
        packed = (gradients << hessian_bits) + hessians
        totals = [self._trees.sizes(nodes), histograms[places, -1], packed]
        totals += [self._magnitudes] * are_roots
        self._shuffle = Shuffle(self._shuffler, nodes, candidates.groups)

        def fill(these: slice, pairs: NDArray[Any]) -> NDArray[Any]:
            for column, total in enumerate(totals, len(candidates)):
                pairs[:, column] = total[these]
            orders, bits = self._shuffle.orders[these], hessian_bits[these]
            candidates.left_sums(histograms, places[these], trees[these], orders, bits, pairs)
            label_steps = self._label_steps[trees[these]]
            self._noise.add_to_pairs(pairs, nodes[these], orders, bits, label_steps)
            return pairs

        for parts in _pair_messages(level.widths, len(candidates), are_roots=are_roots):
            yield [(form, fill(these, form.empty())) for these, form in parts]


def _pair_messages(
    widths: Widths, n_candidates: int, *, are_roots: bool
) -> Iterator[list[tuple[slice, Residues]]]:
    """For each message of a level, its runs of nodes that travel at one width.

    After a node's candidates come its number of rows, the sum of its absolute gradients, which may
    need 32 bits, and its exact totals. A root adds that sum for gradients and Hessians together.
    """
    length = n_candidates + (4 if are_roots else 3)
    per_message = max(1, _MESSAGE_WORDS // length)
    for first in range(0, len(widths), per_message):
        needs = [max(32, width_of(g + h)) for g, h in widths[first : first + per_message]]
        # Nodes come largest first. Letting no width rise keeps the runs few.
        never_rising = list(accumulate(reversed(needs), max))[::-1]
        parts, start = [], first
        for bits, run in groupby(never_rising):
            count = len(list(run))
            parts.append((slice(start, start + count), Residues((count, length), bits)))
            start += count
        yield parts


# Forests: counts and sums of labels, at random thresholds.


class Search(Level):
    """A level of a forest's trees. It has too many nodes to list, so they travel as arrays."""

    choices: list[Array]  # for each batch of the level before
    batches: list[NodeBatch]

    @property
    def is_last(self) -> bool:
        return not self.batches


class ThresholdSource(SecureSplitSource[Indices]):
    """The `ForestSource` of a joint forest."""

    def __init__(
        self, sites: CoordinatorChannel, context: ForestContext, has_integer_labels: bool
    ) -> None:
        super().__init__(sites)
        self._context, self._has_integer_labels = context, has_integer_labels

    def split_sums(self, nodes: Indices, batches: list[NodeBatch]) -> Iterator[Indices]:
        self._send(Search(self._unsent, batches))
        return (self._sites.total(_batch_form(self._context, batch))[0] for batch in batches)

    def max_noise(self, label_steps: Floats) -> Indices:
        label_steps = label_steps * self._has_integer_labels
        return max_noise(noise_deviations(self._sites.floor, label_steps)[2])

    def finish(self, grown: TreeShape) -> PrunedTrees:
        return self._finish(Search(self._unsent, []), grown, self._context.n_sums)[0]

    def _are_splits(self, splits: Indices) -> bool:
        (columns, _, ranks, _), sizes = Cuts.unpacked(splits), self._context.layout.sizes
        return _are_below(columns, len(sizes)) and bool((ranks < sizes[columns] - 2).all())


class ThresholdServer(SplitServer):
    """Answers a `ThresholdSource`."""

    def __init__(
        self,
        coordinator: SiteChannel,
        trees: TreeBatch,
        noise: Perturbation,
        context: ForestContext,
    ) -> None:
        super().__init__(coordinator, trees, noise)
        self._trees, self._context = trees, context
        self._n_places: list[int] = []  # in each batch of the level before

    def _receive(self, depth: int) -> Level:
        return self._coordinator.receive(Search, limit=MAX_MESSAGE_BYTES)

    def _split(self, level: Search) -> tuple[Indices, Indices]:
        choices = level.choices
        require(choices and len(choices) == len(self._n_places), "each batch needs its splits")
        for places, limit in zip(choices, self._n_places, strict=True):
            is_listed = _are_below(expect(places, np.int64, None), limit)
            require(is_listed, "a split is not among the candidates")
        require(any(map(len, choices)), "a level has no splits")
        return self._trees.split(choices)

    def _leaf_sums(self, pruner: Pruner) -> tuple[Indices, Indices]:
        return self._trees.leaf_sums(pruner)

    def _shuffled_sums(self, level: Search, *, are_roots: bool) -> Iterator[Parts]:
        context, self._n_places = self._context, []
        self._check(level.batches)
        for batch in level.batches:
            orders = self._shuffler.permutations(len(batch.nodes), context.n_columns * batch.n_cuts)
            sums = self._trees.split_sums(batch, orders)
            if not are_roots:
                label_steps = 1 / (context.scale.spread * batch.rounding[:, 1])
                self._noise.add_to_counts(
                    sums, batch.nodes, orders, None if context.n_classes else label_steps
                )
            self._n_places.append(orders.size)
            yield [(_batch_form(context, batch), sums)]

    def _check(self, batches: list[NodeBatch]) -> None:
        context, level = self._context, self._trees.level
        most_cuts = context.n_cuts(np.array([context.scale.rows]))[0]
        for batch in batches:
            size = len(expect(batch.nodes, np.int64, None))
            fits = batch.n_cuts <= most_cuts and 0 < size <= context.batch_size(batch.n_cuts)
            require(fits, "a batch has the wrong size")
            rounding = expect(batch.rounding, float, 0 if context.n_classes else size, 2)
            can_round = np.isfinite(rounding).all() and (rounding[:, 1] > 0).all()
            require(can_round, "labels cannot be rounded so")
        places = np.concatenate([batch.nodes for batch in batches]) - level.start
        is_proper = _are_below(places, len(level)) and np.bincount(places).max() == 1
        require(is_proper, "those nodes are not on this level")


def _batch_form(context: ForestContext, batch: NodeBatch) -> Residues:
    return Residues((len(batch.nodes), *context.sums_shape(batch.n_cuts)), batch.bits)
