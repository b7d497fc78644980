"""Several trees for each output in one round, each on its own sample of rows and columns.

A lane is one tree for each output. The classes here set lanes side by side and look like a single
`Shard` and a single `Candidates` with more trees, so that all lanes grow in the same exchanges.
Tree `t` is output `t % outputs` of lane `t // outputs`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.fingerprint import salt
from hedgerow.errors import ProtocolError
from hedgerow.models.boosting.shard import Rounding, Shard
from hedgerow.models.boosting.thinning import Halving, Thinning
from hedgerow.models.candidates import Candidates, Layout, Splits
from hedgerow.models.settings import BoostingSettings

Indices = NDArray[np.int64]
_SIGNS = (0, 1, -1)  # in the order of a listing's groups


def in_lanes(shard: Shard, n_lanes: int) -> Shard:
    """What grows a round's trees on the shard, and adds them to its scores."""
    return shard if n_lanes == 1 else cast(Shard, ShardLanes(shard, n_lanes))


def round_candidates(
    layout: Layout, settings: BoostingSettings, number: int, order: Indices, spared: Sequence[int]
) -> Thinning:
    """For all the trees of a round. The `order` of categories has a row for each output."""
    n_lanes = settings.trees_per_round
    columns = [layout.sample_columns(settings, number * n_lanes + lane) for lane in range(n_lanes)]
    if n_lanes == 1:
        return Halving(layout, columns[0], order, spared, salt(settings.random_state, number))
    lanes = CandidateLanes([layout.candidates(its, order) for its in columns])
    return Thinning(cast(Candidates, lanes))


class ShardLanes:
    """Nodes are numbered as in one `Shape` of all the trees; each lane keeps its own numbers."""

    def __init__(self, shard: Shard, n_lanes: int) -> None:
        self._lanes = [shard.twin() for _ in range(n_lanes)]
        self._n_outputs = len(shard.scores)
        self._leaves = np.empty(0, np.int64)

    def start(
        self, leaf_values: NDArray[np.float32], rounding: Rounding
    ) -> tuple[Indices, Indices]:
        """Lanes share their gradients, so the sizes in units come once, for each output."""
        if len(leaf_values):
            for lane, these, _ in self._by_lane(self._leaves):
                lane.add(leaf_values[these])
        started = [
            lane.start(leaf_values[:0], replace(rounding, key=salt(rounding.key, "lane", number)))
            for number, lane in enumerate(self._lanes)
        ]
        roots = np.arange(len(self._lanes) * self._n_outputs)
        self._lane_of, self._own_number = np.divmod(roots, self._n_outputs)
        self.first_node = 0
        self.histograms = np.concatenate([lane.histograms for lane in self._lanes])
        return started[0][0], np.concatenate([in_steps for _, in_steps in started])

    def split(self, parents: Indices, splits: Splits) -> None:
        children = np.empty((len(parents), 2), np.int64)
        for lane, these, own in self._by_lane(parents):
            lane.split(own, splits.take(these))
            n_nodes = np.count_nonzero(self._lane_of == self._lane_of[parents[these[0]]])
            children[these] = n_nodes + np.arange(2 * len(these)).reshape(-1, 2)
        self.first_node = len(self._lane_of)
        self._lane_of = np.append(self._lane_of, self._lane_of[parents].repeat(2))
        self._own_number = np.append(self._own_number, children)

    def descend(self, nodes: Indices, grain: None = None) -> None:
        shape = len(self._lane_of) - self.first_node, self.histograms.shape[1]
        self.histograms = np.empty(shape, np.int64)
        for lane, these, own in self._by_lane(nodes):
            lane.descend(own)
            self.histograms[nodes[these] - self.first_node] = lane.histograms[own - lane.first_node]

    def sizes(self, nodes: Indices) -> Indices:
        sizes = np.empty(len(nodes), np.int64)
        for lane, these, own in self._by_lane(nodes):
            sizes[these] = lane.sizes(own)
        return sizes

    def weighed(self, nodes: Indices) -> Indices:
        sums = np.empty((len(nodes), 3), np.int64)
        for lane, these, own in self._by_lane(nodes):
            sums[these] = lane.weighed(own)
        return sums

    def category_totals(self, layout: Layout) -> Indices:
        return self._lanes[0].category_totals(layout)

    def leaf_sums(self, leaves: Indices) -> Indices:
        self._leaves, sums = leaves, np.empty((len(leaves), 3), np.int64)
        for lane, these, own in self._by_lane(leaves):
            sums[these] = lane.leaf_sums(own)
        return sums

    def _by_lane(self, nodes: Indices) -> Iterator[tuple[Shard, Indices, Indices]]:
        """Each lane that has any of `nodes`, their places in that list, and its own numbers."""
        for number, these in _grouped(self._lane_of[nodes]):
            yield self._lanes[number], these, self._own_number[nodes[these]]


class CandidateLanes:
    """Bags must be alike in size, so each group of a lane's candidates is padded to the longest
    lane's. Padding has nothing on its left, and the grower never takes such a split."""

    def __init__(self, lanes: Sequence[Candidates]) -> None:
        self._lanes, self.layout = lanes, lanes[0].layout
        self._n_outputs = len(lanes[0].slots)
        by_sign = [{sign: size for size, sign in lane.groups} for lane in lanes]
        sizes = np.array([[its.get(sign, 0) for sign in _SIGNS] for its in by_sign])
        widths = sizes.max(axis=0)
        self.groups = [(int(n), sign) for n, sign in zip(widths, _SIGNS, strict=True) if n]
        within = np.concatenate([np.arange(width) for width in widths])
        is_real = within < sizes.repeat(widths, axis=1)
        # For each tree, each place's candidate in its lane's list, or -1 for padding.
        self.slots = np.where(is_real, is_real.cumsum(axis=1) - 1, -1).repeat(self._n_outputs, 0)

    def __len__(self) -> int:
        return int(self.slots.shape[1])

    def splits(self, chosen: Indices, trees: Indices, left_is_larger: NDArray[np.bool_]) -> Splits:
        own = self.slots[trees, chosen]
        if (own < 0).any():
            raise ProtocolError("A split is on a column that its tree may not use.")
        lanes, outputs = np.divmod(trees, self._n_outputs)
        places = [np.flatnonzero(lanes == number) for number in range(len(self._lanes))]
        parts = [
            lane.splits(own[these], outputs[these], left_is_larger[these])
            for lane, these in zip(self._lanes, places, strict=True)
        ]
        return _combine(parts, np.argsort(np.concatenate(places)))

    def left_sums(
        self,
        histograms: NDArray[np.int64],
        rows: Indices,
        trees: Indices,
        orders: NDArray[np.uint32],
        hessian_bits: Indices,
        out: NDArray[Any],
    ) -> NDArray[Any]:
        lanes, outputs = np.divmod(trees, self._n_outputs)
        for number, these in _grouped(lanes):
            lane = self._lanes[number]
            in_order = np.tile(np.arange(len(lane), dtype=np.uint32), (len(these), 1))
            sums = np.zeros((len(these), len(lane) + 1), np.int64)  # padding reads the last
            lane.left_sums(
                histograms, rows[these], outputs[these], in_order, hessian_bits[these], sums
            )
            listed = self.slots[number * self._n_outputs][orders[these]]
            out[these, : len(self)] = np.take_along_axis(sums, listed, axis=1)
        return out


def _grouped(keys: Indices) -> Iterator[tuple[int, Indices]]:
    return ((key, np.flatnonzero(keys == key)) for key in np.unique(keys).tolist())


def _combine(parts: Sequence[Splits], places: Indices) -> Splits:
    """Those `places` of the parts laid end to end."""
    columns = ([getattr(part, field.name) for part in parts] for field in fields(Splits))
    return Splits(*(np.concatenate(column)[places] for column in columns))
