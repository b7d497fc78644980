"""A site's own columns: binned where they lie, and turned into its private splits."""

import copy
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.msgpack import encode
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.checks import with_profiles
from hedgerow.data.encoding import LARGEST, Feature, encode_table, finite
from hedgerow.data.fingerprint import mix_each
from hedgerow.data.table import Column, Kind, Table
from hedgerow.disclosure.bins import bin_sums, merging_notes, own_bins, require_splits, settle_bins
from hedgerow.errors import DataError
from hedgerow.federation.channel import SiteChannel
from hedgerow.models.trees.binning import Bins, bin_rows, own_categories
from hedgerow.models.vertical.sealed import Split
from hedgerow.mpc.rings import Bits, pack
from hedgerow.protocols.vertical.job import VerticalJob

Reach = NDArray[np.bool_]  # (columns, bins): where a site's own splits still allow a node's rows
FEW_COLUMNS = 3  # with fewer at its partners, the label holder can all but read them off a score
_VARYING_SHARE = 0.05  # of the rows, which a column must set apart if it is to count
_UNDETERMINED = 0.1  # as between normal columns with a correlation of 0.995
_ENOUGH_COLUMNS = 64  # to count
_VARYING_ROWS = 10_000  # are enough to tell


def choose_features(
    table: Table, kinds: Mapping[str, Kind], n_bins: int, floor: int
) -> tuple[Feature, ...]:
    """A site's features. Categories are those that reach the floor, in a random order."""
    features = (
        _categorical(name, table[name], n_bins - 2, floor)
        if kind == "text"
        else Feature(name, kind)
        for name, kind in kinds.items()
    )
    return with_profiles(features, table.metadata.usual)


@contextmanager
def privately() -> Iterator[None]:
    """For work whose errors name a column, which other parties must not hear."""
    try:
        yield
    except DataError as error:
        raise DataError("A column does not suit the model.", private=str(error)) from None


def distinct_columns(columns: Iterable[NDArray[Any]]) -> list[int]:
    """The places of the encoded columns that no other determines, as it does a copy on any scale,
    under other names or in bands. Of equivalent ones, the first.

    As in Chatterjee's correlation, a column is determined by another if it hardly changes between
    rows that are neighbours in the other's order.
    """
    kept: dict[int, tuple[NDArray[np.intp], NDArray[np.intp]]] = {}  # ranks, and the rows by rank
    rows = None
    for place, column in enumerate(columns):
        if rows is None:  # shuffled, so that ties are in no other column's order
            rows = np.random.default_rng(0).permutation(len(column))[:_VARYING_ROWS]
        ranks = np.unique(column[rows], return_inverse=True)[1]
        if not any(_follows(ranks, order) for _, order in kept.values()):
            order = np.argsort(ranks, kind="stable")
            kept = {at: other for at, other in kept.items() if not _follows(other[0], order)}
            kept[place] = ranks, order
        if len(kept) == _ENOUGH_COLUMNS:
            break
    return list(kept)


def _follows(ranks: NDArray[np.intp], order: NDArray[np.intp]) -> bool:
    return bool(abs(np.diff(ranks[order])).sum() <= _UNDETERMINED * abs(np.diff(ranks)).sum())


class OwnColumns:
    """A site's features, encoded for its splits to be applied to."""

    def __init__(self, features: Sequence[Feature], table: Table) -> None:
        self.features, self.n_rows = features, table.n_rows
        with privately():
            self.encoded = encode_table(features, table)

    def goes_left(self, splits: Sequence[Split], rows: slice = slice(None)) -> Bits:
        """A row of packed bits for each split."""
        bits = np.empty((len(splits), -(-len(range(self.n_rows)[rows]) // 8)), np.uint8)
        for out, split in zip(bits, splits, strict=True):
            out[:] = pack(split.goes_left(self.encoded[split.feature][rows]))
        return bits

    def n_varying(self, trees: Sequence[Mapping[int, Split]]) -> int:
        """How many columns the trees really use.

        One counts if its splits set rows apart from those that the columns before leave together,
        or, past `FEW_COLUMNS`, from each other. Only `distinct_columns` count.
        """
        cells, count = np.zeros(1, np.intp), 0
        for own in self._cells(trees).values():
            if count == 0 or count >= FEW_COLUMNS:  # by then few rows are left together
                cells = np.zeros_like(own)
            keys = cells * len(own) + own
            _, finer, sizes = np.unique(keys, return_inverse=True, return_counts=True)
            largest = np.zeros(cells.max() + 1, np.intp)
            np.maximum.at(largest, cells, sizes[finer])
            if largest.sum() <= (1 - _VARYING_SHARE) * len(cells):
                cells, count = finer, count + 1
        return count

    def varying(self, trees: Sequence[Mapping[int, Split]]) -> list[int]:
        """The distinct columns whose own splits set enough rows apart."""
        cells = self._cells(trees).items()
        return [
            at for at, own in cells if np.bincount(own).max() <= (1 - _VARYING_SHARE) * len(own)
        ]

    def entropy(self, trees: Sequence[Mapping[int, Split]]) -> float:
        """In bits, of the cells into which the trees divide each column, summed over columns."""
        shares = (np.bincount(cells) / len(cells) for cells in self._cells(trees).values())
        return sum(float(p @ np.log2(1 / p)) for p in shares)

    def _cells(self, trees: Sequence[Mapping[int, Split]]) -> dict[int, NDArray[np.intp]]:
        """For each distinct column that is split, numbers for the rows that stay together."""
        rows = slice(None, None, -(-self.n_rows // _VARYING_ROWS))
        by_column: dict[int, dict[bytes, Split]] = defaultdict(dict)
        for split in (split for splits in trees for split in splits.values()):
            by_column[split.feature][encode(split)] = split
        used, cells = sorted(by_column), {}
        for column in (used[at] for at in distinct_columns(self.encoded[f] for f in used)):
            values = self.encoded[column][rows]
            keys = np.zeros(len(values), np.uint64)
            for split in by_column[column].values():
                keys = mix_each(keys) ^ split.goes_left(values)
            cells[column] = np.unique(keys, return_inverse=True)[1]
        return cells


class BinnedColumns(OwnColumns):
    """Every column has `n_bins` bins, the last for missing values. Those it has no use for stay
    empty, and the others each have `floor` rows: of those with `weights`, if there are any."""

    def __init__(
        self,
        features: Sequence[Feature],
        table: Table,
        n_bins: int,
        floor: int,
        weights: NDArray[np.float64] | None = None,
    ) -> None:
        super().__init__(features, table)
        self._n_bins, self._floor = n_bins, floor
        rows = slice(None) if weights is None else weights > 0
        uneven = weights[rows] if weights is not None and np.ptp(weights[rows]) else None
        self._unpadded = [
            own_bins(feature, column[rows], n_bins, floor, uneven)
            for feature, column in zip(features, self.encoded, strict=True)
        ]
        self._guesses: dict[int, tuple[Bins, NDArray[np.float64]]] = {}  # of bins' sizes, by column
        self._has_blanks = [bool(np.isnan(column).any()) for column in self.encoded]
        self._fill(self._unpadded)

    def on_sample(self, sampled: NDArray[np.bool_]) -> "BinnedColumns":
        """With bins merged until each has the floor's number of these rows."""
        settled, coarser = [], copy.copy(self)
        for feature, column, bins in zip(self.features, self.encoded, self._unpadded, strict=True):
            draft = Bins(bins.thresholds, has_missing=True)
            sums = bin_sums(draft, column[sampled], None)
            settled.append(settle_bins(feature, draft, sums, self._floor))
        coarser._fill(settled)
        return coarser

    def merge(self, is_small: Reach, shrink: float) -> bool:
        """Merge the bins that have too few training rows, and say whether there were any.

        Their sizes are unknown, so each is taken to have just over half the floor. The other bins
        of such a column are taken to be smaller than before by the factor `shrink`.
        """
        is_small = is_small & self.root_reach & (self.root_reach.sum(axis=1) > 1)[:, None]
        for at in np.flatnonzero(is_small.any(axis=1)).tolist():
            column, codes = self.encoded[at], self._columns[at]
            first = Bins(self._unpadded[at].thresholds, has_missing=True)
            draft, sizes = self._guesses.get(at) or (first, bin_sums(first, column, None)[0])
            bins = np.zeros(len(sizes), np.intp)  # the present one of each of the draft's
            bins[bin_rows([column], [draft])[0]] = codes
            totals = np.maximum(np.bincount(bins, sizes)[bins], 1e-300)
            sizes = sizes * np.where(is_small[at, bins], 0.6 * self._floor / totals, shrink)
            self._guesses[at] = draft, sizes
            sums = np.stack([sizes, sizes])
            self._unpadded[at] = settle_bins(self.features[at], draft, sums, self._floor)
        if is_small.any():
            self._fill(self._unpadded)
        return bool(is_small.any())

    def report(self, job: VerticalJob, coordinator: SiteChannel) -> None:
        """Say what the floor has changed. Other parties hear it, so only the job names columns."""
        features, bins = self.features, self._unpadded
        require_splits(coordinator.floor, features, bins, job.named_features)
        if merging_notes(features, bins, self._floor):
            coordinator.notes.append(
                f"Site {coordinator.name!r} has merged categories or blanks of under {self._floor} "
                "rows, or left out a column that cannot be split into parts of that size."
            )
        if any(f.pools_rare and len(f.categories) == self._n_bins - 2 for f in features):
            coordinator.notes.append(
                f"Site {coordinator.name!r} has merged all but the {self._n_bins - 2} commonest "
                "categories of a column. More bins (max_bins, or --bins) keep more, up to 254."
            )

    def _fill(self, bins: Sequence[Bins]) -> None:
        self._bins = [_padded(own, self._n_bins) for own in bins]
        self._columns = np.empty((0, self.n_rows), np.uint8)
        if self.features:
            self._columns = bin_rows(self.encoded, self._bins)
        self.binned = np.ascontiguousarray(self._columns.T)
        sizes = [np.bincount(column, minlength=256) for column in self._columns]
        self._sizes = np.array(sizes).reshape(-1, 256)
        self.root_reach: Reach = self._sizes[:, : self._n_bins] > 0

    def narrow(self, reach: Reach, split: Split | None) -> tuple[Reach, Reach]:
        """For a node's children. Another site's split, given as None, rules nothing out."""
        if split is None:
            return reach, reach
        left, right = reach.copy(), reach.copy()
        goes_left = split.goes_left(self._examples[split.feature])
        left[split.feature] &= goes_left
        right[split.feature] &= ~goes_left
        return left, right

    @cached_property
    def _examples(self) -> NDArray[np.float32]:
        """A value from each bin of each column."""
        examples = np.zeros(self.root_reach.shape, np.float32)
        for out, bins, values in zip(examples, self._columns, self.encoded, strict=True):
            out[bins] = finite(values)
        return examples

    def split(self, column: int, cut: int, goes_left: NDArray[np.bool_]) -> Split:
        """The candidate that sends the bins marked in `goes_left` to the left."""
        feature, bins = self.features[column], self._bins[column]
        goes_left = goes_left.copy()
        bins.route_merged(goes_left)
        missing_left = bool(goes_left[bins.n_codes])
        if not self._has_blanks[column]:  # one that comes later goes where most rows do
            missing_left = bool(2 * self._sizes[column][goes_left].sum() >= self.n_rows)
        if feature.kind == "text":
            codes = np.flatnonzero(goes_left[: feature.n_codes]).tolist()
            return Split(column, missing_left, left_categories=codes)
        return Split(column, missing_left, bins.thresholds[cut] if cut >= 0 else -LARGEST)


def _categorical(name: str, column: Column, limit: int, floor: int) -> Feature:
    feature = own_categories(name, column, limit, floor)
    # Other parties may see codes or sets of them, so a code must not hint at a name or a size.
    shuffled = secrets.SystemRandom().sample(feature.categories, len(feature.categories))
    return replace(feature, categories=tuple(shuffled))


def _padded(bins: Bins, n_bins: int) -> Bins:
    return replace(
        bins,
        thresholds=bins.thresholds + (LARGEST,) * (n_bins - 1 - bins.n_codes),
        merged=tuple(code if code < bins.n_codes else n_bins - 1 for code in bins.merged),
    )
