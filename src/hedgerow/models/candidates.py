"""Every split that a node could make, listed in one canonical order.

A histogram has a slot for each bin of each column. A candidate's left side is a run of slots:
a column's lowest bins (for categories, the first in the tree's order), with or without its
missing bin in front. So the candidates' left-hand sums are running sums over `slots`.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.fingerprint import salt, uniform
from hedgerow.models.binning import Bins
from hedgerow.models.settings import BoostingSettings
from hedgerow.native import kernel

Indices = NDArray[np.int64]
Groups = list[tuple[int, int]]  # each one's size, and its monotone constraint
HESSIAN_BITS = 32  # a histogram word is (gradient << 32) + Hessian
_SMOOTHING = 25  # Hessian steps, about ten rows, that draw a small category towards the middle


class Layout:
    """What stays the same from tree to tree.

    `precedence` lists the columns in the order that breaks ties, and `signs` gives each
    column's monotone constraint. Candidates are grouped by their column's owner and sign.
    """

    def __init__(
        self,
        bins: Sequence[Bins],
        is_categorical: Sequence[bool],
        signs: Sequence[int],
        precedence: Sequence[int],
        owners: Indices | None = None,
    ) -> None:
        self.has_missing = np.array([column.has_missing for column in bins], bool)
        self.signs = np.array(signs, np.int64)
        self.precedence = np.array(precedence, np.int64)
        self.owners = np.zeros(len(bins), np.int64) if owners is None else owners
        self._is_categorical = np.array(is_categorical, bool)
        self._arrange(np.array([column.n_codes + 1 for column in bins], np.int64))

    def _arrange(self, sizes: Indices) -> None:
        self.sizes = sizes
        self.offsets = np.cumsum(sizes) - sizes
        self.missing_slots = self.offsets + sizes - 1
        self.n_slots = int(sizes.sum())
        self.slot_columns = np.repeat(np.arange(len(sizes)), sizes)
        is_category = self._is_categorical[self.slot_columns]
        is_category[self.missing_slots] = False
        self.category_slots = np.flatnonzero(is_category)
        self._listing: tuple[bytes, Listing] | None = None
        self._halves: dict[int, tuple[tuple[int, ...], Layout | None]] = {}

    def has_more_cuts(self, limit: int) -> NDArray[np.bool_]:
        """For each column, whether it is numeric and has more cuts than this."""
        return (self.sizes - 2 > limit) & ~self._is_categorical

    def halved(self, limit: int, spared: tuple[int, ...]) -> "Layout":
        """With half the cuts in the columns that have more than `limit`, and are not `spared`."""
        if limit not in self._halves or self._halves[limit][0] != spared:
            is_halved, half = self.has_more_cuts(limit), None
            is_halved[list(spared)] = False
            if is_halved.any():
                half = copy.copy(self)
                half._arrange((self.sizes - 2 >> is_halved) + 2)
            self._halves[limit] = spared, half
        return self._halves[limit][1] or self

    def candidates(self, columns: NDArray[np.bool_], category_order: Indices) -> "Candidates":
        """For trees that may use `columns`. A row of `category_order` is one tree's reordering
        of `category_slots`, each within its own column."""
        if self._listing is None or self._listing[0] != columns.tobytes():
            self._listing = columns.tobytes(), self._list(columns)
        listing = self._listing[1]
        slots = np.empty((len(category_order), len(listing.places)), np.uint32)
        slots[:] = listing.places
        slots[:, listing.on_category] = category_order[:, listing.category_ranks]
        return Candidates(self, listing, slots)

    def _list(self, allowed: NDArray[np.bool_]) -> "Listing":
        ordered = self.precedence[allowed[self.precedence]]
        group = 3 * self.owners + self.signs % 3
        ordered = ordered[np.argsort(group[ordered], kind="stable")]
        columns = ordered.repeat(2)  # two runs each: without the missing bin, and with it
        leads = np.tile([0, 1], len(ordered))
        lengths = np.where(leads > self.has_missing[columns], 0, self.sizes[columns] - 2 + leads)
        starts = np.cumsum(lengths) - lengths
        run = np.repeat(np.arange(len(columns)), lengths)
        column, cut = columns[run], np.arange(len(run)) - starts[run] - leads[run]
        _, firsts, sizes = np.unique(group[column], return_index=True, return_counts=True)
        places = np.where(cut < 0, self.missing_slots[column], self.offsets[column] + cut)
        on_category = np.flatnonzero(self._is_categorical[column] & (cut >= 0))
        return Listing(
            column=column,
            cut=cut,
            run_start=starts[run],
            places=places,
            on_category=on_category,
            category_ranks=self.category_slots.searchsorted(places[on_category]),
            runs=np.append(starts, len(run)),
            groups=list(zip(sizes.tolist(), self.signs[column[firsts]].tolist(), strict=True)),
        )

    def sample_columns(self, settings: BoostingSettings, number: int) -> NDArray[np.bool_]:
        """The columns that a round may use. Every party draws them alike."""
        n_columns = len(self.sizes)
        if settings.max_features == 1:
            return np.ones(n_columns, bool)
        key = salt("columns", settings.random_state, number)
        draws = uniform(np.arange(n_columns, dtype=np.uint64), key)
        kept = np.argsort(draws)[: max(1, round(settings.max_features * n_columns))]
        allowed = np.zeros(n_columns, bool)
        allowed[self.precedence[kept]] = True
        return allowed

    def order_categories(self, gradients: Indices, hessians: Indices) -> Indices:
        """Order by mean gradient, from (trees, category slots) coarse totals."""
        columns = np.broadcast_to(self.slot_columns[self.category_slots], gradients.shape)
        return self.category_slots[np.lexsort((gradients / (hessians + _SMOOTHING), columns))]

    def is_category_order(self, order: Indices) -> bool:
        slots = self.category_slots
        return bool(
            (np.sort(order) == slots).all()
            and (self.slot_columns[order] == self.slot_columns[slots]).all()
        )


@dataclass(frozen=True)
class Splits:
    """Candidates that were chosen. A number goes left if its bin is `cut` or less."""

    column: Indices
    cut: Indices
    missing_left: NDArray[np.bool_]
    goes_left: NDArray[np.bool_]  # (splits, 256), by bin

    def take(self, places: Indices) -> "Splits":
        return Splits(*(its[places] for its in vars(self).values()))


@dataclass(frozen=True)
class Listing:
    """The arrays are by candidate up to `runs`: where each run starts, and the last one ends."""

    column: Indices
    cut: Indices
    run_start: Indices
    places: Indices  # the slot that each adds to its run, before categories are reordered
    runs: Indices
    groups: Groups
    on_category: Indices  # the candidates that add a category
    category_ranks: Indices  # for each of those, its place in an order of categories


@dataclass(frozen=True)
class Candidates:
    layout: Layout
    listing: Listing
    slots: NDArray[np.uint32]  # (trees, candidates): the slot that each adds to its run

    def __len__(self) -> int:
        return self.slots.shape[1]

    @property
    def groups(self) -> Groups:
        return self.listing.groups

    def splits(self, chosen: Indices, trees: Indices, left_is_larger: NDArray[np.bool_]) -> Splits:
        """Where training met no missing value, one that comes later follows the larger side."""
        layout, column = self.layout, self.listing.column[chosen]
        goes_left = np.zeros((len(chosen), 256), bool)
        offsets, starts = layout.offsets[column], self.listing.run_start[chosen]
        _mark_runs(self.slots, trees, starts, chosen, offsets, goes_left)
        missing = np.arange(len(chosen)), layout.sizes[column] - 1
        goes_left[missing] |= left_is_larger > layout.has_missing[column]
        return Splits(column, self.listing.cut[chosen], goes_left[missing], goes_left)

    def left_sums(
        self,
        histograms: NDArray[np.int64],
        rows: Indices,
        trees: Indices,
        orders: NDArray[np.uint32],
        hessian_bits: Indices | None = None,
        out: NDArray[Any] | None = None,
    ) -> NDArray[Any]:
        """(nodes, candidates) sums for some `rows` of `histograms`, each listed in its own order,
        and repacked so that the Hessian takes only its `hessian_bits`. `out` may be wider."""
        sums = np.empty(orders.shape, np.int64) if out is None else out
        if hessian_bits is None:
            hessian_bits = np.full(len(rows), HESSIAN_BITS)
        scratch = np.empty(len(self), np.int64)
        runs = self.listing.runs
        _left_sums(histograms, rows, trees, self.slots, runs, orders, hessian_bits, scratch, sums)
        return sums


def unpack(words: NDArray[np.int64], hessian_bits: Any = HESSIAN_BITS) -> tuple[Indices, Indices]:
    return words >> hessian_bits, words & ((1 << hessian_bits) - 1)


@kernel
def _mark_runs(
    slots: NDArray[np.uint32],
    trees: Indices,
    starts: Indices,
    chosen: Indices,
    offsets: Indices,
    goes_left: NDArray[np.bool_],
) -> None:
    for split in range(chosen.size):
        for c in range(starts[split], chosen[split] + 1):
            goes_left[split, slots[trees[split], c] - offsets[split]] = True


@kernel
def _left_sums(
    histograms: NDArray[np.int64],
    rows: Indices,
    trees: Indices,
    slots: NDArray[np.uint32],
    runs: Indices,
    orders: NDArray[np.uint32],
    hessian_bits: Indices,
    scratch: NDArray[np.int64],
    sums: NDArray[Any],
) -> None:
    for node in range(rows.size):
        histogram, its_slots = histograms[rows[node]], slots[trees[node]]
        for run in range(runs.size - 1):
            running = 0
            for c in range(np.uint64(runs[run]), np.uint64(runs[run + 1])):
                running += histogram[its_slots[c]]
                scratch[c] = running
        shift = hessian_bits[node]
        for c in range(scratch.size if shift != HESSIAN_BITS else 0):
            scratch[c] = (scratch[c] >> HESSIAN_BITS << shift) + (scratch[c] & 0xFFFFFFFF)
        order, out = orders[node], sums[node]
        for c in range(scratch.size):
            out[c] = scratch[order[c]]
