"""A small sketch of a set of rows, which tells whether two sets differ by only a few.

Each row's keyed hash falls in a bucket, which keeps a count and a sum. So the order of rows does
not matter, equal rows count, and shards' sketches add up. Each column has a smaller sketch of its
own, for comparing tables that no longer have the same columns.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.batches import by_columns
from hedgerow.data.encoding import as_float32
from hedgerow.data.fingerprint import hash_texts, mix
from hedgerow.data.reading.asked import How
from hedgerow.data.reading.infer import infer
from hedgerow.data.table import Column, Table, fold
from hedgerow.native import kernel

Buckets = NDArray[np.uint64]  # a count and a sum in each row
Names = tuple[str, ...]  # folded and sorted
ROW_BUCKETS, COLUMN_BUCKETS = 2048, 64


@dataclass(frozen=True)
class Sketch:
    rows: dict[Names, Buckets]  # of whole rows, as far as these columns go
    columns: dict[str, Buckets]
    texts: frozenset[str]  # the columns whose cells are not numbers, dates or booleans

    @property
    def names(self) -> Names:
        return tuple(sorted(self.columns))

    @property
    def n_rows(self) -> int:
        return int(self.rows[self.names][:, 0].sum())

    def digest(self) -> str:
        return hashlib.sha256(self.rows[self.names].tobytes()).hexdigest()

    def to_bytes(self) -> bytes:
        columns = {name: self.columns[name].astype("<u8").tobytes() for name in self.names}
        rows = self.rows[self.names].astype("<u8").tobytes()
        return msgspec.msgpack.encode((rows, columns, sorted(self.texts)))

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Sketch":
        rows, columns, texts = msgspec.msgpack.decode(stored)
        by_name = {name: np.frombuffer(its, "<u8").reshape(-1, 2) for name, its in columns.items()}
        whole = np.frombuffer(rows, "<u8").reshape(-1, 2)
        return cls({tuple(columns): whole}, by_name, frozenset(texts))

    def __add__(self, other: "Sketch") -> "Sketch":
        """Of two shards, sketched with the same arguments."""
        return Sketch(
            {names: its + other.rows[names] for names, its in self.rows.items()},
            {name: its + other.columns[name] for name, its in self.columns.items()},
            self.texts | other.texts,
        )

    def shared(self, earlier: "Sketch") -> set[str]:
        """The columns that both have, and read alike."""
        return (self.columns.keys() & earlier.columns.keys()) - (self.texts ^ earlier.texts)

    def distance(self, earlier: "Sketch", floor: int) -> int:
        """A lower bound on the rows gained, lost or edited, which is close while they are few."""
        shared, both = self.shared(earlier), self.columns.keys() & earlier.columns.keys()
        by_column = {name: _distance(self.columns[name], earlier.columns[name]) for name in both}
        net = abs(self.n_rows - earlier.n_rows)
        if net and 2 * [*by_column.values()].count(net) > len(both):
            return net  # the other columns may have been rewritten, as a date of export is
        if len(shared) == len(earlier.columns):
            return _distance(self.rows[earlier.names], earlier.rows[earlier.names])
        return max(
            [net, *(its for name, its in by_column.items() if name in shared or its < floor)]
        )


def readable_names(table: Table) -> Names:
    return tuple(sorted(fold(n) for n in table.names if isinstance(table.stored(n), Column)))


def sketch_rows(table: Table, key: bytes, column_sets: Sequence[Names]) -> Sketch:
    """The first of `column_sets` has all the columns of the others."""
    hashes = {names: np.zeros(table.n_rows, np.uint64) for names in column_sets}
    members = {names: set(names) for names in column_sets}
    columns, texts = {}, set()
    for few in by_columns(table, column_sets[0]):
        for name in few.names:
            words, is_text = _words(few[name], key)
            columns[name] = np.zeros((COLUMN_BUCKETS, 2), np.uint64)
            _mix_into(columns[name], words, hash_texts([name], key)[0])
            for names, its in hashes.items():
                if name in members[names]:
                    its += words
            if is_text:
                texts.add(name)
    rows = {names: np.zeros((ROW_BUCKETS, 2), np.uint64) for names in column_sets}
    for names, its in hashes.items():
        _mix_into(rows[names], its, np.uint64(0))
    return Sketch(rows, columns, frozenset(texts))


def _words(column: Column, key: bytes) -> tuple[NDArray[np.uint64], bool]:
    """A word for each cell, which is the same whether or not a job has asked for it as text."""
    if column.kind != "text":
        return _bits(column.values), False
    with suppress(ValueError):
        return _bits(np.array([*column.levels, "nan"], np.float64))[column.values], False
    if isinstance(typed := infer(column, How(usual=None)), Column) and typed.kind != "text":
        return _bits(typed.values), False
    by_level = hash_texts(map(fold, column.levels), key)
    return np.append(by_level, _bits(np.array([np.nan])))[column.values], True


def _bits(values: NDArray[Any]) -> NDArray[np.uint64]:
    floats = as_float32(values) + np.float32(0)  # -0 becomes 0
    floats[np.isnan(floats)] = np.nan
    return floats.view(np.uint32).astype(np.uint64)


@kernel
def _mix_into(buckets: Buckets, words: NDArray[np.uint64], key: np.uint64) -> None:
    """Replaces each word with its hash, and adds that to its bucket."""
    last = np.uint64(len(buckets) - 1)
    for i in range(words.size):
        words[i] = word = mix(words[i] ^ key)
        buckets[word & last, 0] += np.uint64(1)
        buckets[word & last, 1] += word


def _distance(one: Buckets, other: Buckets) -> int:
    counts, sums = (one - other).view(np.int64).T
    swapped = np.count_nonzero((counts == 0) & (sums != 0))
    return int(max(counts[counts > 0].sum(), -counts[counts < 0].sum()) + swapped)
