"""A forest's candidates: for each node, a few columns, and a ladder of cuts up each.

A node's box is the range of ranks that its ancestors leave open in each column. A number's rank
is its bin, and a category's is its place in the tree's order. A ladder's cuts are evenly spaced
across the box, from a random start; where the box has no more ranks than that, all are tried.
Draws depend on the tree's key and the path to the node, so all sites make them alike.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.fingerprint import GOLDEN_GAMMA, mix, mix_each
from hedgerow.models.candidates import Layout, Splits
from hedgerow.native import kernel

Indices = NDArray[np.int64]
Keys = NDArray[np.uint64]
# (nodes, columns, 5): the column, its lowest rank, the pace, the phase and the highest cell.
# A rank falls in cell ((rank - lowest) * pace + phase) >> PACE_BITS.
Ladders = NDArray[np.int32]
PACE_BITS = 16
_MISSING_RANK = 1 << 14  # past the end of any ladder


class Cuts(NamedTuple):
    """Chosen candidates. Ranks up to `rank` go left: for categories, from `lowest`, where the box
    begins. If only missing values do, `rank` is -1."""

    column: Indices
    lowest: Indices
    rank: Indices
    missing_left: NDArray[np.bool_]

    def packed(self) -> Indices:
        return (self.column << 17) + (self.lowest << 9) + (self.rank + 1 << 1) + self.missing_left

    @classmethod
    def unpacked(cls, words: Indices) -> "Cuts":
        return cls(words >> 17, words >> 9 & 255, (words >> 1 & 255) - 1, (words & 1).astype(bool))


class Ranking:
    """`table` is (orders, columns, 256) ranks by bin. Trees take the orders in turn."""

    def __init__(self, layout: Layout, category_order: Indices) -> None:
        self._missing_bins = layout.sizes - 1
        self.table = np.tile(
            np.arange(256, dtype=np.int16), (len(category_order), len(layout.sizes), 1)
        )
        columns = layout.slot_columns[layout.category_slots]
        offsets, self._is_categorical = layout.offsets[columns], np.zeros(len(layout.sizes), bool)
        self._is_categorical[columns] = True
        for ranks, order in zip(self.table, category_order, strict=True):
            ranks[columns, order - offsets] = layout.category_slots - offsets
        self.table[:, np.arange(len(layout.sizes)), self._missing_bins] = _MISSING_RANK

    def splits(self, cuts: Cuts, trees: Indices) -> Splits:
        goes_left = np.empty((len(trees), 256), bool)
        orders = trees % len(self.table)
        # Pruning may bring rows from below a node's box, and a threshold sends those left.
        lowest = cuts.lowest * self._is_categorical[cuts.column]
        _mark_left(self.table, orders, cuts.column, lowest, cuts.rank, goes_left)
        goes_left[np.arange(len(trees)), self._missing_bins[cuts.column]] = cuts.missing_left
        return Splits(cuts.column, cuts.rank, cuts.missing_left, goes_left)


class Frontier:
    """The boxes and random keys of the newest level's nodes, which are numbered from `first`."""

    def __init__(self, layout: Layout, root_keys: Keys) -> None:
        self._layout, self.keys, self.first = layout, root_keys, 0
        self._boxes = np.zeros((len(root_keys), len(layout.sizes), 2), np.int16)
        self._boxes[:, :, 1] = layout.sizes - 2

    def ladders(self, nodes: Indices, n_columns: int, n_cuts: int) -> Ladders:
        layout, ladders = self._layout, np.empty((len(nodes), n_columns, 5), np.int32)
        _draw(
            nodes - self.first, self.keys, self._boxes, layout.precedence, layout.has_missing,
            n_cuts, np.empty_like(layout.precedence), ladders,
        )  # fmt: skip
        return ladders

    def cuts(self, ladders: Ladders, n_cuts: int, places: Indices, candidates: Indices) -> Cuts:
        """What these candidates are, of the nodes at these places in `ladders`."""
        ladder, rung = np.divmod(candidates, n_cuts)
        column, lowest, pace, phase, top = ladders[places, ladder].astype(np.int64).T
        missing_left = self._layout.has_missing[column] & (rung >= n_cuts // 2)
        cell = np.where(missing_left, rung - n_cuts // 2 - 1, rung)
        rank = lowest + ((cell + 1 << PACE_BITS) - 1 - phase) // pace
        return Cuts(column, lowest, np.where((cell < 0) | (cell >= top), -1, rank), missing_left)

    def descend(self, parents: Indices, cuts: Cuts) -> None:
        places, lefts = parents - self.first, 2 * np.arange(len(parents))
        self.first += len(self.keys)
        sides = self.keys[places, None] + np.array([1, 2], np.uint64)
        self.keys = mix_each(sides.ravel())
        self._boxes = boxes = self._boxes.take(places.repeat(2), axis=0)
        boxes[lefts, cuts.column, 1] = cuts.rank
        boxes[lefts + 1, cuts.column, 0] = np.maximum(cuts.lowest, cuts.rank + 1)


@kernel
def _draw(
    places: Indices,
    keys: Keys,
    boxes: NDArray[np.int16],
    precedence: Indices,
    has_missing: NDArray[np.bool_],
    n_cuts: int,
    pool: Indices,
    ladders: Ladders,
) -> None:
    """Columns that the box has used up are drawn last. A column with missing values has half as
    many cuts, since each is tried with those values on either side."""
    for node in range(places.size):
        place, n_open, n_closed = places[node], 0, 0
        for column in precedence:
            if boxes[place, column, 1] + has_missing[column] > boxes[place, column, 0]:
                pool[n_open] = column
                n_open += 1
            else:
                n_closed += 1
                pool[pool.size - n_closed] = column
        state = keys[place]
        for i in range(ladders.shape[1]):
            state += GOLDEN_GAMMA
            bits = mix(state)
            pick = i + (np.int64(bits >> np.uint64(32)) * max(n_open - i, 0) >> 32)
            column, pool[pick] = pool[pick], pool[i]
            lowest = boxes[place, column, 0]
            gaps = max(boxes[place, column, 1] - lowest, 0)
            wanted = n_cuts // 2 if has_missing[column] else n_cuts
            pace = (wanted << PACE_BITS) // gaps if gaps > wanted else 1 << PACE_BITS
            phase = np.int64(bits & np.uint64((1 << PACE_BITS) - 1))
            ladders[node, i, 0], ladders[node, i, 1] = column, lowest
            ladders[node, i, 2], ladders[node, i, 3] = pace, phase
            ladders[node, i, 4] = (gaps * pace + phase) >> PACE_BITS


@kernel
def _mark_left(
    table: NDArray[np.int16],
    orders: Indices,
    columns: Indices,
    lowest: Indices,
    highest: Indices,
    goes_left: NDArray[np.bool_],
) -> None:
    for split in range(len(goes_left)):
        by_bin, out = table[orders[split], columns[split]], goes_left[split]
        first, last = np.int16(lowest[split]), np.int16(highest[split])
        for code in range(256):
            out[code] = (first <= by_bin[code]) & (by_bin[code] <= last)
