"""A site's record of its exact releases, and the quotas on them.

Enough exact models or scores allow a reconstruction attack (Dinur and Nissim, 2003), and two
releases on nearly the same rows allow a differencing attack. So a site counts its jobs and each
person's scores, and keeps a sketch of each set of rows that it has used. Everything is recorded
before it is released. Differentially private jobs are in the ledger instead.
"""

import hashlib
import math
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.batches import by_columns
from hedgerow.data.encoding import as_float32
from hedgerow.data.fingerprint import hash_texts, mix
from hedgerow.data.reading.inference import ColumnSpec, infer
from hedgerow.data.table import Column, Table, fold
from hedgerow.errors import PolicyError
from hedgerow.files import PathLike
from hedgerow.native import kernel
from hedgerow.privacy.database import Database, now

JobKind = Literal["fits", "evaluations and statistics", "vertical jobs"]
Names = tuple[str, ...]  # of columns, folded and sorted
Buckets = NDArray[np.uint64]  # a count and a sum in each row
Sketcher = Callable[[bytes, Sequence[Names]], "Sketch"]  # `sketch_rows`, given its table
Reading = tuple[str, bool, bool]  # a feature; whether it is text; whether the job asked for that
ROW_BUCKETS, COLUMN_BUCKETS = 2048, 64
SCORING_DAYS = 30
FREE_RETRIES = 5  # for each time that a job is counted
TREES_PER_JOB = 1000  # a larger ensemble tells more, and counts as several
_SCORE = np.dtype([("person", "<u8"), ("second", "<u4")])
_MODEL = np.dtype([*_SCORE.descr, ("model", "<u8")])
_PAGE_BITS = 10  # scores are kept in pages, so that a small request reads few of them
_REFUSAL = "Its policy refuses the job."


class Quotas(NamedTuple):
    """The limits of a site's policy that this record enforces."""

    max_fits: int
    max_vertical_jobs: int
    max_scores_per_person: int
    min_leaf: int
    min_rows_per_parameter: float = 10
    max_models_per_person: int = 1
    max_column_epsilon: float = math.inf
    max_row_epsilon: float | None = None

    def of(self, kind: JobKind) -> tuple[str, int]:
        setting = "max_vertical_jobs" if kind == "vertical jobs" else "max_fits"
        return setting, getattr(self, setting)


@dataclass(frozen=True)
class RowSet:
    """A set of rows that a job has used, or was refused. For the site's owner alone."""

    first_seen: str
    subset: str
    rows: int
    differs_by: int  # from the earlier set that it is too near, or 0
    is_waiting: bool  # for the owner to agree

    def question(self) -> str:
        which = f"The subset {self.subset!r}" if self.subset else "The set of rows"
        return (
            f"{which} differs from one that earlier jobs used by about {self.differs_by} of its "
            f"{self.rows:,} rows. Comparing their results can reveal those rows."
        )


@dataclass(frozen=True)
class Sketch:
    """A linear sketch of a multiset of rows, which tells whether two differ by only a few.

    Each row's keyed hash falls in a bucket, which keeps a count and a sum. So the order of rows
    does not matter, equal rows count, and shards' sketches add up. Each column has a smaller sketch
    of its own, for comparing tables that no longer have the same columns.
    """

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
        by_name = {name: np.frombuffer(raw, "<u8").reshape(-1, 2) for name, raw in columns.items()}
        whole = np.frombuffer(rows, "<u8").reshape(-1, 2)
        return cls({tuple(columns): whole}, by_name, frozenset(texts))

    def __add__(self, other: "Sketch") -> "Sketch":
        """Of two shards, sketched with the same arguments."""
        return Sketch(
            {names: buckets + other.rows[names] for names, buckets in self.rows.items()},
            {name: buckets + other.columns[name] for name, buckets in self.columns.items()},
            self.texts | other.texts,
        )

    def shared(self, earlier: "Sketch") -> set[str]:
        """The columns that both have, and read alike."""
        return (self.columns.keys() & earlier.columns.keys()) - (self.texts ^ earlier.texts)

    def distance(self, earlier: "Sketch", floor: int, has_ids: bool = False) -> int:
        """A lower bound on the rows gained, lost or edited, which is close while they are few.

        A flag differs little between any two sets of about one size, such as folds. So where ids
        tell the rows apart, only columns of many values can outvote them.
        """
        shared, both = self.shared(earlier), self.columns.keys() & earlier.columns.keys()
        by_column = {name: _distance(self.columns[name], earlier.columns[name]) for name in both}
        net = abs(self.n_rows - earlier.n_rows)
        least = COLUMN_BUCKETS // 4 * has_ids
        votes = [by_column[n] for n in both if np.count_nonzero(self.columns[n][:, 0]) >= least]
        if net and 2 * votes.count(net) > len(votes):
            return net  # the other columns may have been rewritten, as a date of export is
        if len(shared) == len(earlier.columns):
            return _distance(self.rows[earlier.names], earlier.rows[earlier.names])
        return max([net, *(n for name, n in by_column.items() if name in shared or n < floor)])


def readable_names(table: Table) -> Names:
    return tuple(sorted(fold(n) for n in table.names if isinstance(table.stored(n), Column)))


def sketch_rows(table: Table, key: bytes, column_sets: Sequence[Names]) -> Sketch:
    """The first of `column_sets` has all the columns of the others."""
    hashes = {names: np.zeros(table.n_rows, np.uint64) for names in column_sets}
    members = {names: set(names) for names in column_sets}
    columns, texts = {}, set()
    for batch in by_columns(table, column_sets[0]):
        for name in batch.names:
            words, is_text = _words(batch[name], key)
            columns[name] = np.zeros((COLUMN_BUCKETS, 2), np.uint64)
            _mix_into(columns[name], words, hash_texts([name], key)[0])
            for names, row_hashes in hashes.items():
                if name in members[names]:
                    row_hashes += words
            if is_text:
                texts.add(name)
    rows = {names: np.zeros((ROW_BUCKETS, 2), np.uint64) for names in column_sets}
    for names, row_hashes in hashes.items():
        _mix_into(rows[names], row_hashes, np.uint64(0))
    return Sketch(rows, columns, frozenset(texts))


def _words(column: Column, key: bytes) -> tuple[NDArray[np.uint64], bool]:
    """A word for each cell, which is the same whether or not a job has asked for it as text."""
    if column.kind != "text":
        return _bits(column.values), False
    with suppress(ValueError):
        return _bits(np.array([*column.levels, "nan"], np.float64))[column.values], False
    if isinstance(typed := infer(column, ColumnSpec(usual=None)), Column) and typed.kind != "text":
        return _bits(typed.values), False
    by_level = hash_texts(map(fold, column.levels), key)
    return np.append(by_level, _bits(np.array([np.nan])))[column.values], True


def _bits(values: NDArray[Any]) -> NDArray[np.uint64]:
    _widen(as_float32(values).view(np.uint32), words := np.empty(len(values), np.uint64))
    return words


@kernel
def _widen(bits: NDArray[np.uint32], words: NDArray[np.uint64]) -> None:
    """Floats' bit patterns, with one for both zeros and one for every NaN."""
    for i in range(bits.size):
        size = bits[i] & 0x7FFFFFFF
        words[i] = 0x7FC00000 if size > 0x7F800000 else bits[i] * (size > 0)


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


class Releases(Database):
    """With no `quotas`, nothing is counted or refused."""

    NOUN, APPLICATION = "record of releases", b"HdgR"
    TABLES = (
        "CREATE TABLE site (secret BLOB)",
        "CREATE TABLE jobs (kind TEXT, began TEXT, identity TEXT, retries INT)",
        "CREATE TABLE scores (page INTEGER PRIMARY KEY, entries BLOB)",
        "CREATE TABLE parameters (identity TEXT PRIMARY KEY, model TEXT, count INT)",
        "CREATE TABLE readings (name TEXT, is_text INT, is_asked INT,"
        " UNIQUE (name, is_text, is_asked))",
        "CREATE TABLE row_sets (first_seen TEXT, subset TEXT, rows INT, differs_by INT,"
        " is_waiting INT, sketch BLOB)",
    )

    def __init__(
        self,
        path: PathLike | None = None,
        quotas: Quotas | None = None,
        *,
        is_simulated: bool = False,
    ) -> None:
        super().__init__(path, is_simulated=is_simulated)
        self.quotas = quotas
        self.ask: Callable[[str], bool] = lambda _question: False  # the owner, about a set of rows
        self._serving = threading.local()  # simulated jobs may run side by side

    def require_room(self, kind: JobKind, identity: object, weight: int = 1) -> None:
        """Refuse as `job` would, and count nothing."""
        if self.quotas:
            with self._transaction() as database:
                if not _unfinished(database, _hashed(identity)):
                    self._require_room(database, kind, weight)

    @contextmanager
    def job(self, kind: JobKind, identity: object, weight: int = 1) -> Iterator[None]:
        """Count the job in this block `weight` times, unless it retries an unfinished one. Its
        `identity` is all that this site knows its answers to depend on, in plain values."""
        if not self.quotas:
            yield
            return
        name = _hashed(identity)
        with self._transaction() as database:
            if is_retry := _unfinished(database, name):
                database.execute("UPDATE jobs SET retries = retries - 1 WHERE identity = ?", [name])
            else:
                self._count(database, kind, name, weight)
        self._serving.retry = (kind, name, weight) if is_retry else None
        try:
            yield
        finally:
            self._serving.retry = None
        with self._transaction() as database:
            database.execute("UPDATE jobs SET retries = 0 WHERE identity = ?", [name])

    def starts_afresh(self) -> None:
        """A vertical retry that resumes nothing is counted: the others' columns may be new."""
        if retry := getattr(self._serving, "retry", None):
            self._serving.retry = None
            with self._transaction() as database:
                self._count(database, *retry)

    def count_scores(self, ids: Iterable[str], model: str | None = None, weight: int = 1) -> None:
        """`weight` scores for each of these canonical ids, or a refusal and none.

        A `model` that uses this site's columns is counted too, since two models' scores may differ
        by one column's term.
        """
        if not self.quotas:
            return
        ids = list(ids)
        with self._transaction() as database:
            people = np.sort(hash_texts(ids, _secret(database))).repeat(weight)
            new = np.empty(len(people), _SCORE)
            new["person"], new["second"] = people, int(time.time())
            pages, starts = np.unique(people >> np.uint64(64 - _PAGE_BITS), return_index=True)
            by_pages, most = np.split(new, starts[1:]), 0
            for page, added in zip(pages.tolist(), by_pages, strict=False):
                found = database.execute("SELECT entries FROM scores WHERE page = ?", [page])
                entries = np.concatenate([*(_recent(stored) for (stored,) in found), added])
                scored, asked = np.sort(entries["person"]), added["person"]
                counts = scored.searchsorted(asked, "right") - scored.searchsorted(asked)
                most = max(most, int(counts.max()))
                database.execute("REPLACE INTO scores VALUES (?, ?)", (page, entries.tobytes()))
            if most > self.quotas.max_scores_per_person:  # the count may be of others' enquiries
                raise PolicyError(
                    f"{_REFUSAL} Somebody would be scored too often in {SCORING_DAYS} days. Leave "
                    "them out, or ask for a higher max_scores_per_person.",
                    private=f"max_scores_per_person = {most} would permit it.",
                )
            if model is None:
                return
            database.execute(
                "CREATE TABLE IF NOT EXISTS models (page INTEGER PRIMARY KEY, entries BLOB)"
            )
            key = int(_hashed(model)[:16], 16)
            by_page = zip(pages.tolist(), by_pages, strict=False)
            most = max((_add_model(database, *page, key) for page in by_page), default=0)
            if most > self.quotas.max_models_per_person:
                raise PolicyError(
                    f"{_REFUSAL} Somebody would be scored by too many models in {SCORING_DAYS} "
                    "days, which can show the label holder this site's values. Use the earlier "
                    "model, wait, or ask for a higher max_models_per_person.",
                    private=f"They are {most} different models; max_models_per_person = {most} "
                    "would permit it.",
                )

    def overlaps(self, sites: Sequence[str], new: int | None = None) -> list[int]:
        """The counts of common ids that have been released to these sites, with any `new` one."""
        if not self.quotas:
            return []
        name = _hashed(sorted(sites))
        with self._transaction() as database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS overlaps (sites TEXT, count INT, UNIQUE (sites, count))"
            )
            if new is not None:
                database.execute("INSERT OR IGNORE INTO overlaps VALUES (?, ?)", (name, new))
            found = database.execute("SELECT count FROM overlaps WHERE sites = ?", [name])
            return [count for (count,) in found]

    def formula_terms(self, outcome: str, sites: str, new: Sequence[bytes] = ()) -> list[bytes]:
        """The terms of all the formulas fitted to an outcome by these sites, in order."""
        if not self.quotas or not self.quotas.min_rows_per_parameter:
            return []
        with self._transaction() as database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS terms (fits TEXT, term BLOB, UNIQUE (fits, term))"
            )
            name = _hashed([outcome, sites])
            database.executemany(
                "INSERT OR IGNORE INTO terms VALUES (?, ?)", [(name, term) for term in new]
            )
            found = database.execute("SELECT term FROM terms WHERE fits = ? ORDER BY rowid", [name])
            return [term for (term,) in found]

    def parameters_left(self, model: str, identity: object, n_rows: float) -> float:
        """How many random features a job may have on so many rows, after the others of that kind
        of `model`. Jobs with one `identity` have the same features."""
        if not self.quotas:
            return math.inf
        with self._transaction() as database:
            return self._parameters_left(database, model, _hashed(identity), n_rows)

    def count_parameters(self, model: str, identity: object, count: int, n_rows: float) -> None:
        if not self.quotas:
            return
        with self._transaction() as database:
            if count > self._parameters_left(database, model, name := _hashed(identity), n_rows):
                raise PolicyError(
                    f"{_REFUSAL} It has too many parameters, which a lower min_rows_per_parameter "
                    "would permit."
                )
            database.execute(
                "INSERT INTO parameters VALUES (?, ?, ?) ON CONFLICT (identity)"
                " DO UPDATE SET count = max(count, excluded.count)",
                (name, model, count),
            )

    def read_otherwise(self, readings: Sequence[Reading]) -> list[str]:
        """The columns that one job has asked to read as categories, and another read as numbers."""
        if not self.quotas:
            return []
        with self._transaction() as database:
            earlier = set(database.execute("SELECT * FROM readings"))
        return [
            name
            for name, is_text, is_asked in readings
            if is_text == is_asked and (fold(name), not is_text, not is_asked) in earlier
        ]

    def remember_readings(self, readings: Sequence[Reading]) -> None:
        if self.quotas:
            with self._transaction() as database:
                rows = [(fold(name), *flags) for name, *flags in readings]
                database.executemany("INSERT OR IGNORE INTO readings VALUES (?, ?, ?)", rows)

    def complete_sets(self, new: Sequence[object] = ()) -> list[Any]:
        """The sets of complete cases behind exact results, by their conditions. `new` are added."""
        if not self.quotas:
            return []
        with self._transaction() as database:
            database.execute("CREATE TABLE IF NOT EXISTS complete_sets (conditions BLOB UNIQUE)")
            rows = [(msgspec.json.encode(conditions),) for conditions in new]
            database.executemany("INSERT OR IGNORE INTO complete_sets VALUES (?)", rows)
            found = database.execute("SELECT conditions FROM complete_sets")
            return [tuple(map(tuple, msgspec.json.decode(stored))) for (stored,) in found]

    def check_rows(
        self,
        table: Table,
        subset: str = "",
        *,
        sketcher: Sketcher | None = None,
        is_dry_run: bool = False,
        has_ids: bool = False,
    ) -> str:
        """Remember the rows that a job is about to use, with all their columns, or refuse them.

        Returns their digest. A table that is not in this process needs a `sketcher`.
        """
        if not self.quotas:
            return ""
        sketcher, names = sketcher or partial(sketch_rows, table), readable_names(table)
        while True:  # the slow part is outside the lock, so another process may get in between
            with self._transaction() as database:
                earlier, secret = _released(database, subset), _secret(database)
            narrower = {old.names for old in earlier if set(old.names) < set(names)}
            new = sketcher(secret, [names, *narrower])
            with self._transaction() as database:
                if len(_released(database, subset)) != len(earlier):
                    continue
                if any(old.digest() == new.digest() for old in earlier):
                    return new.digest()
                differs_by = _too_near(new, earlier, self.quotas.min_leaf, has_ids)
                entry = RowSet(now(), subset, new.n_rows, differs_by, bool(differs_by))
                if differs_by or not is_dry_run:
                    database.execute(
                        "DELETE FROM row_sets WHERE is_waiting AND subset = ?", [subset]
                    )
                    database.execute(
                        "INSERT INTO row_sets VALUES (?, ?, ?, ?, ?, ?)",
                        (*astuple(entry), new.to_bytes()),
                    )
            if not differs_by:
                return new.digest()
            if is_dry_run or not self.ask(entry.question()):
                raise PolicyError(
                    f"{_REFUSAL} The rows are nearly, but not quite, those of an earlier job. Its "
                    "owner can permit them with `hedgerow ledger --accept-rows`.",
                    private=entry.question(),
                )
            with self._transaction() as database:
                database.execute(
                    "UPDATE row_sets SET is_waiting = 0 WHERE subset = ? AND sketch = ?",
                    (subset, new.to_bytes()),
                )

    def accept_rows(self) -> list[RowSet]:
        """The owner's consent to the sets of rows that are waiting for it, which are returned."""
        with self._transaction() as database:
            waiting = [rows for rows in _row_sets(database) if rows.is_waiting]
            database.execute("UPDATE row_sets SET is_waiting = 0 WHERE is_waiting")
        return waiting

    def row_sets(self) -> list[RowSet]:
        with self._transaction() as database:
            return _row_sets(database)

    def jobs(self) -> dict[JobKind, int]:
        with self._transaction() as database:
            return {kind: _n_jobs(database, kind) for kind in get_args(JobKind)}

    def parameters(self) -> int:
        with self._transaction() as database:
            return int(database.execute("SELECT total(count) FROM parameters").fetchone()[0])

    def scores(self) -> dict[int, int]:
        """How many people have lately been scored once, twice, and so on."""
        with self._transaction() as database:
            pages = [
                _recent(stored) for (stored,) in database.execute("SELECT entries FROM scores")
            ]
        people = np.concatenate([np.empty(0, _SCORE), *pages])["person"]
        counts = np.bincount(np.unique(people, return_counts=True)[1])
        return {times: n_people for times, n_people in enumerate(counts.tolist()) if n_people}

    def _parameters_left(
        self, database: sqlite3.Connection, model: str, name: str, n_rows: float
    ) -> float:
        if not self.quotas or not self.quotas.min_rows_per_parameter:
            return math.inf
        others = database.execute(
            "SELECT total(count) FROM parameters WHERE model = ? AND identity != ?", (model, name)
        )
        return n_rows // self.quotas.min_rows_per_parameter - others.fetchone()[0]

    def _count(self, database: sqlite3.Connection, kind: JobKind, name: str, weight: int) -> None:
        self._require_room(database, kind, weight)
        database.execute("UPDATE jobs SET retries = 0 WHERE identity = ?", [name])
        entries = [(kind, now(), name, FREE_RETRIES)] * weight
        database.executemany("INSERT INTO jobs VALUES (?, ?, ?, ?)", entries)

    def _require_room(self, database: sqlite3.Connection, kind: JobKind, weight: int) -> None:
        assert self.quotas
        (setting, most), used = self.quotas.of(kind), _n_jobs(database, kind)
        if used >= most:
            raise PolicyError(
                f"{_REFUSAL} Its quota of {kind} is used up; {setting} = {used + 1} would permit "
                "one more."
            )
        if used + weight > most:
            raise PolicyError(
                f"{_REFUSAL} It counts as {weight} {kind}, one for each {TREES_PER_JOB:,} trees. "
                f"Grow fewer; {setting} = {used + weight} would permit it."
            )


def _secret(database: sqlite3.Connection) -> bytes:
    """Kept here, so that a new signing key does not make every person and row a new one."""
    if not (found := database.execute("SELECT secret FROM site").fetchone()):
        database.execute("INSERT INTO site VALUES (?)", found := (secrets.token_bytes(16),))
    return found[0]


def _hashed(identity: object) -> str:
    return hashlib.sha256(msgspec.json.encode(identity)).hexdigest()


def _unfinished(database: sqlite3.Connection, name: str) -> bool:
    found = database.execute("SELECT 1 FROM jobs WHERE identity = ? AND retries > 0", [name])
    return bool(found.fetchone())


def _n_jobs(database: sqlite3.Connection, kind: JobKind) -> int:
    return database.execute("SELECT count(*) FROM jobs WHERE kind = ?", [kind]).fetchone()[0]


def _add_model(database: sqlite3.Connection, page: int, scores: np.ndarray, model: int) -> int:
    """The most models that any of these people has now been scored by."""
    found = database.execute("SELECT entries FROM models WHERE page = ?", [page]).fetchone()
    people = np.unique(scores["person"])
    earlier, new = _recent(found[0] if found else b"", _MODEL), np.empty(len(people), _MODEL)
    new["person"], new["second"], new["model"] = people, scores["second"][0], model
    is_asked, is_other = np.isin(earlier["person"], new["person"]), earlier["model"] != model
    entries = np.concatenate([earlier[is_other | ~is_asked], new])
    database.execute("REPLACE INTO models VALUES (?, ?)", (page, entries.tobytes()))
    counts = np.unique(earlier["person"][is_asked & is_other], return_counts=True)[1]
    return int(counts.max(initial=0)) + 1


def _recent(page: bytes, kind: np.dtype = _SCORE) -> np.ndarray:
    entries = np.frombuffer(page, kind)
    return entries[entries["second"] > time.time() - SCORING_DAYS * 86_400]


def _too_near(new: Sketch, earlier: Sequence[Sketch], floor: int, has_ids: bool) -> int:
    """The few rows by which `new` differs from an earlier set, or 0. A difference that the owner
    has accepted is not put again merely because the table has other columns."""
    distances = [(new.distance(old, floor, has_ids), new.shared(old)) for old in earlier]
    accepted = [columns for distance, columns in distances if not distance]
    few = (
        distance
        for distance, columns in distances
        if 0 < distance < floor and not any(columns and columns <= known for known in accepted)
    )
    return min(few, default=0)


def _row_sets(database: sqlite3.Connection) -> list[RowSet]:
    found = database.execute(
        "SELECT first_seen, subset, rows, differs_by, is_waiting FROM row_sets"
    )
    return [RowSet(a, b, c, d, bool(is_waiting)) for a, b, c, d, is_waiting in found]


def _released(database: sqlite3.Connection, subset: str) -> list[Sketch]:
    found = database.execute(
        "SELECT sketch FROM row_sets WHERE subset = ? AND NOT is_waiting", [subset]
    )
    return [Sketch.from_bytes(stored) for (stored,) in found]
