"""Federated heavy hitters: the values of a text column that reach the floor, from hidden totals.

Sites count values in a prefix tree of their hashes. A node with enough rows is expanded until a
checksum shows that it holds one value. Only such values are then spelt out, as each byte's sum over
their rows. Every site runs this alike, while the coordinator awaits a conclusion.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.fingerprint import hash_texts, mix_each
from hedgerow.data.table import Column, fold
from hedgerow.data.values import (
    DOMINANT_SHARE,
    canonical,
    distinct,
    is_numeral,
    places_of,
    zeros_count,
)
from hedgerow.disclosure.cells import RADIX, RADIX_BITS, count_parts, parts_of, require_few_cells
from hedgerow.errors import DataError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.messages import require
from hedgerow.federation.query import hidden_sum
from hedgerow.federation.secure_sum import Integers, Residues
from hedgerow.models.trees.binning import MAX_CODES

MAX_NAME_BYTES = 1 << 21  # of all names together
Words = NDArray[np.uint64]
_HALF = np.uint64(32)


@dataclass(frozen=True)
class Category:
    name: str  # in its canonical form, if its rows spell it in several ways
    rows: int
    usual: str | None = field(default=None, compare=False)  # as nearly all its rows write it


class HeavyHitters(NamedTuple):
    """One column's values that have enough rows, as yet unnamed, in order of their hashes."""

    hashes: Words
    rows: NDArray[np.int64]
    other_rows: int  # of all its other values
    is_cut_short: bool  # there were more values than the search was to look for
    lengths: NDArray[np.int64] | None = None  # summed over each one's rows, if the search has those


class HashedValues:
    """A column's distinct values at this site, in order of their hashes."""

    def __init__(self, column: Column) -> None:
        text = column.as_text()
        hashes = hash_texts(map(canonical, text.levels))
        self._texts, self._order = text.levels, np.argsort(hashes)
        present = text.values[~text.missing()].astype(np.intp)
        self._hashes = hashes = hashes[self._order]
        self._rows = np.bincount(present, minlength=len(hashes))[self._order]
        halves = hashes >> _HALF, hashes & np.uint64(0xFFFFFFFF)
        terms = np.column_stack([np.ones_like(hashes), *halves, mix_each(hashes)]).view(np.int64)
        self._running = np.zeros((len(hashes) + 1, 4), np.int64)  # which wraps around
        np.cumsum(terms * self._rows[:, None], axis=0, out=self._running[1:])

    def sums(self, lows: Words, bits: int) -> NDArray[np.int64]:
        """For each cell of 2**bits hashes: the sums over its rows of the hash's two halves and of a
        checksum, which show whether it holds one value, and then the rows in each of its parts."""
        starts = self._hashes.searchsorted(lows)
        stops = self._hashes.searchsorted(lows + np.uint64((1 << bits) - 1), "right")
        running = self._running
        parts = count_parts(self._hashes, lows, bits - RADIX_BITS, running[:, 0])
        return np.hstack([running[stops, 1:] - running[starts, 1:], parts.reshape(-1, RADIX)])

    def lengths(self, lows: Words, bits: int) -> NDArray[np.int64]:
        """For each cell, the sum over its rows of the room that their value takes."""
        sizes = np.array([_length(self._texts[at]) for at in self._order], np.int64) * self._rows
        running, last = np.append(0, sizes.cumsum()), lows + np.uint64((1 << bits) - 1)
        return (
            running[self._hashes.searchsorted(last, "right")]
            - running[self._hashes.searchsorted(lows)]
        )

    def has_twins(self, names: Sequence[str]) -> bool:
        """Whether this site has two of these that differ only in their zeros."""
        return zeros_count(set(map(canonical, names)) & set(map(canonical, self._texts)))

    def spellings(self, hashed: np.uint64) -> list[tuple[str, int]]:
        """Of one value, each with its rows."""
        first, stop = self._hashes.searchsorted(hashed), self._hashes.searchsorted(hashed, "right")
        return [(self._texts[self._order[at]], int(self._rows[at])) for at in range(first, stop)]


def common_categories(
    coordinator: SiteChannel, columns: Iterable[Column], most: int = MAX_CODES - 1
) -> list[tuple[list[Category], int]]:
    """For each column: its commonest values that reach the floor, in alphabetical order, and the
    rows of its other values. The caller leaves out rows that do not count towards the floor."""
    values = list(map(HashedValues, columns))
    found = find_values(coordinator, values, coordinator.floor.rows)
    found = [_commonest(hitters, most) for hitters in found]
    named = spell_out(coordinator, values, found)
    return [(names, hitters.other_rows) for names, hitters in zip(named, found, strict=True)]


def find_values(
    coordinator: SiteChannel,
    columns: Sequence[HashedValues],
    fewest: int,
    most: float = np.inf,
    expects_few: bool = False,
) -> list[HeavyHitters]:
    """Each column's values of `fewest` rows or more. A search ends early past `most` values.

    One that `expects_few` begins a level down, and finds the names' lengths on the way. That saves
    two round trips.
    """
    top, roots = 64 - RADIX_BITS * expects_few, np.zeros(1, np.uint64)
    pending = dict.fromkeys(range(len(columns)), parts_of(roots, top)[0] if expects_few else roots)
    pure: list[list[tuple[int, ...]]] = [[] for _ in columns]
    other_rows, is_cut_short = [0] * len(columns), [False] * len(columns)
    for bits in range(top, 0, -RADIX_BITS):
        if not pending:
            break
        ends = np.cumsum([len(lows) for lows in pending.values()])
        require_few_cells(ends[-1])
        own = np.vstack([columns[number].sums(lows, bits) for number, lows in pending.items()])
        terms, counts = own[:, :3], own[:, 3:]
        if expects_few:
            lengths = [columns[number].lengths(lows, bits) for number, lows in pending.items()]
            terms = np.column_stack([terms, np.concatenate(lengths)])
        sums, counts = coordinator.hidden_total(
            (Residues(terms.shape), terms), (Integers(counts.shape, 32), counts)
        )
        require(counts.min() >= 0, "the sites' sums do not add up")
        rows = counts.sum(axis=1)
        high, low = (sums[:, :2] // np.maximum(rows, 1)[:, None]).astype(np.uint64).T
        hashes = high << _HALF | low
        is_pure = (rows >= fewest) & (sums[:, 2] == mix_each(hashes).view(np.int64) * rows)
        counts[is_pure] = 0
        asked, pending = pending.items(), {}
        for (number, lows), end in zip(asked, ends.tolist(), strict=True):
            at = slice(end - len(lows), end)
            figures = hashes, rows, sums[:, -1] * expects_few
            pure[number] += zip(*(x[at][is_pure[at]].tolist() for x in figures), strict=True)
            is_large = counts[at] >= fewest
            is_cut_short[number] = len(pure[number]) + is_large.sum() > most
            is_large &= not is_cut_short[number]
            other_rows[number] += int(counts[at][~is_large].sum())
            if is_large.any():
                pending[number] = parts_of(lows, bits - RADIX_BITS)[is_large]
    found = []
    for values, others, is_short in zip(pure, other_rows, is_cut_short, strict=True):
        hashes = np.array(sorted(hashed for hashed, *_ in values), np.uint64)
        rows, room = np.array([rest for _, *rest in sorted(values)], np.int64).reshape(-1, 2).T
        found.append(
            HeavyHitters(hashes, rows, others, bool(is_short), room if expects_few else None)
        )
    return found


def spell_out(
    coordinator: SiteChannel, columns: Sequence[HashedValues], found: Sequence[HeavyHitters]
) -> list[list[Category]]:
    """The names of what was found in each column, in alphabetical order."""
    held = [own.spellings(h) for own, f in zip(columns, found, strict=True) for h in f.hashes]
    if not held:
        return [[] for _ in found]
    sizes = np.concatenate([hitters.rows for hitters in found])
    if known := [hitters.lengths for hitters in found if hitters.lengths is not None]:
        lengths = np.concatenate(known) // sizes
    else:
        own = [sum(rows * _length(text) for text, rows in spellings) for spellings in held]
        lengths = hidden_sum(coordinator, own) // sizes
    require(lengths.min() >= 0, "the sites' sums do not add up")
    if lengths.sum() > MAX_NAME_BYTES:
        raise DataError("The common values of the text columns are too long. Drop free text.")

    letters = np.zeros((2, lengths.sum()), np.int64)  # folded, and as written
    for sums, spellings in zip(np.split(letters, np.cumsum(lengths), axis=1), held, strict=False):
        for text, rows in spellings:
            for out, form in zip(sums, (canonical(text), text.strip()), strict=True):
                raw = np.frombuffer(form.encode()[: len(out)], np.uint8)
                out[: len(raw)] += rows * raw.astype(np.int64)
    letters = hidden_sum(coordinator, letters)
    named = map(_category, np.split(letters, np.cumsum(lengths), axis=1), sizes.tolist())
    spelt = [
        sorted((next(named) for _ in hitters.hashes), key=lambda category: fold(category.name))
        for hitters in found
    ]
    return _merged(coordinator, columns, spelt)


def _merged(
    coordinator: SiteChannel, columns: Sequence[HashedValues], spelt: Sequence[list[Category]]
) -> list[list[Category]]:
    """One category for Y and yes, and for 01 and 1 unless some site has both."""
    names = [[category.name for category in column] for column in spelt]
    keeps_zeros = np.zeros(len(names), bool)
    if doubtful := [at for at, written in enumerate(names) if zeros_count(written)]:
        own = np.array([columns[at].has_twins(names[at]) for at in doubtful], np.int64)
        keeps_zeros[doubtful] = hidden_sum(coordinator, own) > 0
    merged = []
    for categories, written, keeps in zip(spelt, names, keeps_zeros.tolist(), strict=True):
        kept = distinct(written, keeps)
        rows = np.bincount(
            np.array(places_of(written, kept), np.intp), [c.rows for c in categories], len(kept)
        )
        chosen = [categories[written.index(name)] for name in kept]
        merged.append(
            [
                replace(c, rows=int(n), usual=c.usual if c.rows >= DOMINANT_SHARE * n else None)
                for c, n in zip(chosen, rows, strict=True)
            ]
        )
    return merged


def _commonest(found: HeavyHitters, most: int) -> HeavyHitters:
    kept = np.sort(np.argsort(-found.rows, kind="stable")[:most])
    other_rows = found.other_rows + int(found.rows.sum() - found.rows[kept].sum())
    return HeavyHitters(found.hashes[kept], found.rows[kept], other_rows, found.is_cut_short)


def _category(sums: NDArray[np.int64], rows: int) -> Category:
    folded, written = (
        bytes(raw.astype(np.uint8)).decode(errors="replace").rstrip("\0") for raw in sums // rows
    )
    is_alike = canonical(written) == folded and not (sums % rows).any()
    if is_alike:
        return Category(written, rows, written)
    return Category(folded, rows, _usual_case(folded, sums[1] / rows))


def _usual_case(folded: str, means: NDArray[np.float64]) -> str | None:
    """From the mean of each written byte, which lies between its small and its capital form."""
    small, large = (np.array(list(text.encode())) for text in (folded, folded.upper()))
    if not len(small) == len(large) <= len(means):
        return None
    means = means[: len(small)]
    nearest = np.where(abs(means - large) < abs(means - small), large, small)
    text = bytes(nearest.tolist()).decode(errors="replace")
    is_usual = (abs(means - nearest) <= (1 - DOMINANT_SHARE) * abs(large - small)).all()
    return text if is_usual and canonical(text) == folded else None


def _length(text: str) -> int:
    """Room for any spelling: a few capitals take a byte more than their small letters."""
    key = canonical(text)
    return sum(1 if letter.isascii() else 4 for letter in key) + len(".0") * is_numeral(key)
