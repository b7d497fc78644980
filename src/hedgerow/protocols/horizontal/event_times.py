"""Life tables from hidden totals, for Kaplan-Meier curves and Cox regression. Sites run this alike.

Times are mapped to positions: whole numbers if all events lie on a grid, such as whole days, and
otherwise float32 values. A cell of positions holds its upper edge, but not its lower.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.roles import numbers
from hedgerow.data.table import Table
from hedgerow.disclosure.cells import counted_values, counter, search
from hedgerow.errors import DataError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.query import AnySite, HiddenAggregator
from hedgerow.federation.secure_sum import exact_square_sum, exact_sum
from hedgerow.models.design import Floats
from hedgerow.models.glm.cox import FollowUp
from hedgerow.models.trees.binning import Cells
from hedgerow.protocols.horizontal.parametric import ExactSums

Mask = NDArray[np.bool_]
Counts = NDArray[np.int64]
_MULTIPLES = (1, 2, 3, 4, 5, 6, 7, 10, 12, 14, 24, 28, 30, 60, 90, 91, 100, 180, 365, 3600, 86400)
_DIVISORS = (2, 4, 7, 10, 12, 24, 30, 52, 100, 365, 1000, 10_000)
_MONTH, _YEAR = Fraction("30.4375"), Fraction("365.25")
_STEPS = sorted(
    [*map(Fraction, _MULTIPLES), _MONTH, _YEAR, _YEAR / 4]
    + [1 / Fraction(divisor) for divisor in (*_DIVISORS, _MONTH, _YEAR)],
    reverse=True,
)
_SLACK = 1.5e-7  # of a position, which may have been stored in 32 bits
_LONGEST_GRID = 1 << 20
_FAR = 256  # times that are this many deviations from 0 are counted from a nearer origin
_WIDE_KEYS = 1 << 24  # the keys of a cell whose edges are a factor of four apart


def follow_up(labels: Floats, table: Table, entry: Any) -> tuple[FollowUp, Mask]:
    """Each row's follow-up, and whether it is ever at risk.

    `labels` has times and events, and `entry` may name a column of delayed entries (left
    truncation). A row that enters at 0 is at risk from the start, even for events at 0.
    """
    exits, failed = labels[:, 0], labels[:, 1] > 0
    if not entry:
        return FollowUp(exits, failed), np.ones(len(exits), bool)
    entries = numbers(table, entry, "entry")
    if (entries > exits).any():
        raise DataError(
            f"The entry column {entry!r} is later than the label in some rows. The label is the "
            "time at which follow-up ends, on the same scale as the entry, and not its length."
        )
    entries = np.where(entries > 0, entries, -np.inf)
    return FollowUp(exits, failed, entries), entries < exits


def note_never_at_risk(coordinator: SiteChannel, entry: Any, is_at_risk: Mask) -> None:
    if entry and HiddenAggregator(coordinator).ask(AnySite([not is_at_risk.all()])).any():
        coordinator.notes.append(
            f"Rows whose follow-up ends at their entry, {entry!r}, are never at risk, and add "
            "nothing, even if they end in an event."
        )


@dataclass(frozen=True)
class TimeScale:
    """The sites' common map from times to positions."""

    origin: float
    step: Fraction | None  # of the grid, if all events lie on one

    @classmethod
    def agree(cls, coordinator: SiteChannel, rows: FollowUp) -> "TimeScale":
        times, hidden = rows.exits, HiddenAggregator(coordinator)
        sums = [len(times), exact_sum(times, "times"), exact_square_sum(times, "times")]
        events = np.unique(times[rows.failed])

        def off_grid(origin: float) -> AnySite:
            return AnySite([not _is_whole((events - origin) / float(step)) for step in _STEPS])

        (n_rows, total, squares), misfits = hidden.ask_all(ExactSums(sums), off_grid(0))
        count = n_rows or 1
        mean = total / count
        deviation, origin = math.sqrt(max(float(squares / count - mean**2), 0)), 0.0
        if mean > _FAR * deviation > 0:
            origin = roundest(float(mean) - 64 * deviation, float(mean) - 8 * deviation)
            misfits = hidden.ask(off_grid(origin))
        return cls(origin, next(compress(_STEPS, ~misfits), None))

    def positions(self, times: Floats) -> Floats:
        """Moving a time back to the grid changes no event's risk set."""
        if self.step is None:
            return np.where(times > -np.inf, _next(_below(times - self.origin)), times)
        steps = (times - self.origin) / float(self.step)
        return np.floor(steps * (1 + _SLACK * np.sign(steps)))

    def place(self, rows: FollowUp) -> FollowUp:
        entries = None if rows.entries is None else self.positions(rows.entries)
        return FollowUp(self.positions(rows.exits), rows.failed, entries)

    def times(self, positions: Any) -> Floats:
        step = self.step or Fraction(1)
        return self.origin + np.asarray(positions, float) * step.numerator / step.denominator

    def just_before(self, positions: Floats) -> Floats:
        """A time that no row at each position precedes, however its own was rounded."""
        return self.times(positions - 2 * _SLACK * np.abs(positions))

    def between(self, low: float, high: float) -> float:
        """A round position that has `low` before it, and is not after `high`; on a grid, half a
        step more, so that it is no event's time."""
        if self.step is not None:
            return max(roundest(low, high), low) // 1 + 0.5
        return roundest(low + (high - low) / 64, high)


@dataclass(frozen=True)
class LifeTable:
    """A histogram of one group's positions over all sites: its occupied cells, in order."""

    low: Floats
    high: Floats
    events: Counts
    counted: Counts  # the events that count towards the floor
    censored: Counts
    entering: Counts
    ties: Floats  # the chance that two rows in the cell have one position

    @classmethod
    def of(cls, cells: Cells, scale: TimeScale) -> "LifeTable":
        low, top = cells.value_ranges()
        high = np.minimum(_next(top), 1e38) * (np.abs(top) > 1e-44)
        if scale.step is None:
            ties = 1.0 * ((cells.low == cells.high) | (high == 0))
        else:
            low, high = np.floor(low), np.floor(high)
            ties = 1 / np.maximum(high - low, 1)
        events, counted, censored, entering = cells.counts.T
        return cls(low, high, events, counted, censored, entering, ties)

    @property
    def is_point(self) -> Mask:
        """Whether a cell has one position, its upper edge."""
        return self.ties == 1

    @property
    def at_start(self) -> Counts:
        """The rows at risk as each cell begins."""
        return (self.events + self.censored - self.entering)[::-1].cumsum()[::-1]

    @property
    def at_risk(self) -> Floats:
        """The expected size of each cell's risk set. Of tied rows, events come first."""
        earlier = (1 - self.ties) / 2 * (self.entering - self.censored)
        return np.maximum(self.at_start + earlier, np.maximum(self.events, 1))

    def own_counts(self, positions: Floats) -> Counts:
        """This site's rows in each cell. The positions must be among those that it was made of."""
        return np.diff(np.searchsorted(np.sort(positions), self.high, "right"), prepend=0)

    def has_wide_ends(self, fewest: int) -> Mask:
        """The first and the last cell with events, if it is much wider than the events near it."""
        held, is_wide = np.flatnonzero(self.events), np.zeros(len(self.low), bool)
        for order in (held, held[::-1]) if len(held) else ():
            reached = int(np.searchsorted(np.cumsum(self.events[order]), fewest))
            outer, inner = order[0], order[min(reached, len(order) - 1)]
            span = self.high[max(outer, inner)] - self.low[min(outer, inner)]
            is_wide[outer] |= self.high[outer] - self.low[outer] > span / 4
        return is_wide


def find_life_tables(
    coordinator: SiteChannel,
    scale: TimeScale,
    groups: Sequence[FollowUp],
    fewest: int,
    most_points: int,
    needs_refining: Callable[[LifeTable], Mask],
) -> list[LifeTable]:
    """A life table for each group of rows, whose times are positions.

    Cells that have `fewest` events, and their share of `most_points`, are subdivided until they are
    points. So are those that `needs_refining` picks.
    """

    def columns(rows: FollowUp) -> list[NDArray[np.float32]]:
        events = rows.exits[rows.failed]
        kinds = events, counted_values(coordinator, events), rows.exits[~rows.failed], rows.late
        return list(map(_below, kinds))

    def is_worth_refining(_number: int, cells: Cells) -> Mask:
        table = LifeTable.of(cells, scale)
        chosen = table.events >= max(fewest, table.events.sum() / most_points)
        chosen |= cells.high - cells.low >= _WIDE_KEYS
        chosen |= table.has_wide_ends(fewest) | needs_refining(table)
        return chosen & (table.events > 0) & ~table.is_point

    count = counter(list(map(columns, groups)))
    histograms = search(coordinator, len(groups), count, is_worth_refining, coarsest=0)
    return [LifeTable.of(cells, scale) for cells in histograms]


def roundest(low: float, high: float) -> float:
    """The decimal with the fewest digits in a range."""
    if not low < high or low <= 0 <= high:
        return float(high) if low >= high else 0.0
    first = math.ceil(math.log10(max(abs(low), abs(high))))
    above, below = float(low).as_integer_ratio()  # whole numbers are exact, and quick
    for power in range(first, first - 16, -1):
        unit, parts = (10**power, 1) if power >= 0 else (1, 10**-power)
        for divisor in (parts, 2 * parts):
            if (decimal := -(-above * divisor // (below * unit)) * unit / divisor) <= high:
                return decimal
    return float(high)


def _is_whole(steps: Floats) -> bool:
    sizes = np.abs(steps)
    return bool(
        ((np.abs(steps - np.rint(steps)) <= _SLACK * sizes) & (sizes < _LONGEST_GRID)).all()
    )


def _below(values: Floats) -> NDArray[np.float32]:
    """The greatest float32 that is less than each."""
    nearest = values.astype(np.float32)
    return np.where(nearest < values, nearest, np.nextafter(nearest, np.float32(-np.inf)))


def _next(values: NDArray[Any]) -> Floats:
    with np.errstate(over="ignore"):
        return np.nextafter(values.astype(np.float32), np.float32(np.inf)).astype(np.float64)
