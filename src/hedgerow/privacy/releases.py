"""A site's record of its exact releases, and the quotas on them.

Enough exact models or scores tell everything, and two releases on nearly the same rows show their
difference. So a site counts its jobs and each person's scores, and remembers its sets of rows.
Everything is recorded before it is released. Differentially private jobs are in the ledger instead.
"""

import hashlib
import math
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import partial
from typing import Literal, NamedTuple, get_args

import msgspec
import numpy as np

from hedgerow.data.fingerprint import hash_texts
from hedgerow.data.table import Table, fold
from hedgerow.errors import PolicyError
from hedgerow.files import PathLike
from hedgerow.privacy.database import Database, now
from hedgerow.privacy.row_sketch import Names, Sketch, readable_names, sketch_rows

JobKind = Literal["fits", "evaluations and statistics", "vertical jobs"]
Sketcher = Callable[[bytes, Sequence[Names]], Sketch]  # `sketch_rows`, given its table
Reading = tuple[str, bool, bool]  # a feature; whether it is text; whether the job asked for that
SCORING_DAYS = 30
FREE_RETRIES = 5  # for each time that a job is counted
_SCORE = np.dtype([("person", "<u8"), ("second", "<u4")])
_MODEL = np.dtype([*_SCORE.descr, ("model", "<u8")])
_PAGE_BITS = 10  # scores are kept in pages, so that a small request reads few of them
_REFUSAL = "Its policy refuses the job."


class Quotas(NamedTuple):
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
    """For the site's owner alone."""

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


class Releases(Database):
    """With no `quotas`, nothing is counted or refused."""

    NOUN, APPLICATION, VERSION = "record of releases", b"HdgR", 1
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

    def require_room(self, kind: JobKind, identity: object) -> None:
        """Refuse as `job` would, and count nothing."""
        if self.quotas:
            with self._transaction() as database:
                if not _unfinished(database, _hashed(identity)):
                    self._require_room(database, kind)

    @contextmanager
    def job(self, kind: JobKind, identity: object) -> Iterator[None]:
        """Count the job in this block, unless it retries an unfinished one. Its `identity` is all
        that this site knows its answers to depend on, in plain values."""
        if not self.quotas:
            yield
            return
        name = _hashed(identity)
        with self._transaction() as database:
            if is_retry := _unfinished(database, name):
                database.execute("UPDATE jobs SET retries = retries - 1 WHERE identity = ?", [name])
            else:
                self._count(database, kind, name)
        self._serving.retry = (kind, name) if is_retry else None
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

    def count_scores(self, ids: Iterable[str], model: str | None = None) -> None:
        """One score for each of these canonical ids, or a refusal and none.

        A `model` that uses this site's columns is counted too, since two models' scores may differ
        by one column's term.
        """
        if not self.quotas:
            return
        people = np.sort(hash_texts(ids, self._secret()))
        new = np.empty(len(people), _SCORE)
        new["person"], new["second"] = people, int(time.time())
        pages, starts = np.unique(people >> np.uint64(64 - _PAGE_BITS), return_index=True)
        by_pages = np.split(new, starts[1:])
        with self._transaction() as database:
            most = 0
            for page, added in zip(pages.tolist(), by_pages, strict=False):
                found = database.execute("SELECT entries FROM scores WHERE page = ?", [page])
                entries = np.concatenate([*(_recent(its) for (its,) in found), added])
                scored, asked = np.sort(entries["person"]), added["person"]
                counts = scored.searchsorted(asked, "right") - scored.searchsorted(asked)
                most = max(most, int(counts.max()))
                database.execute("REPLACE INTO scores VALUES (?, ?)", (page, entries.tobytes()))
            if most > self.quotas.max_scores_per_person:
                raise PolicyError(
                    f"{_REFUSAL} Somebody would be scored too often in {SCORING_DAYS} days; "
                    f"max_scores_per_person = {most} would permit it."
                )
            if model is None:
                return
            database.execute(
                "CREATE TABLE IF NOT EXISTS models (page INTEGER PRIMARY KEY, entries BLOB)"
            )
            key = int(_hashed(model)[:16], 16)
            by_page = zip(pages.tolist(), by_pages, strict=False)
            most = max((_add_model(database, *its, key) for its in by_page), default=0)
            if most > self.quotas.max_models_per_person:
                raise PolicyError(
                    f"{_REFUSAL} Somebody would be scored by {most} different models in "
                    f"{SCORING_DAYS} days, which can show the label holder this site's values. Use "
                    f"the earlier model, or wait; max_models_per_person = {most} would permit it."
                )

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

    def check_rows(
        self,
        table: Table,
        subset: str = "",
        *,
        sketcher: Sketcher | None = None,
        is_dry_run: bool = False,
    ) -> str:
        """Remember the rows that a job is about to use, with all their columns, or refuse them.

        Returns their digest. A table that is not in this process needs a `sketcher`.
        """
        if not self.quotas:
            return ""
        sketcher, names = sketcher or partial(sketch_rows, table), readable_names(table)
        while True:  # the slow part is outside the lock, so another process may get in between
            with self._transaction() as database:
                earlier = _released(database, subset)
            narrower = {its.names for its in earlier if set(its.names) < set(names)}
            new = sketcher(self._secret(), [names, *narrower])
            with self._transaction() as database:
                if len(_released(database, subset)) != len(earlier):
                    continue
                if any(its.digest() == new.digest() for its in earlier):
                    return new.digest()
                few = _too_near(new, earlier, self.quotas.min_leaf)
                entry = RowSet(now(), subset, new.n_rows, few, bool(few))
                if few or not is_dry_run:
                    database.execute(
                        "DELETE FROM row_sets WHERE is_waiting AND subset = ?", [subset]
                    )
                    database.execute(
                        "INSERT INTO row_sets VALUES (?, ?, ?, ?, ?, ?)",
                        (*astuple(entry), new.to_bytes()),
                    )
            if not few:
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
            waiting = [its for its in _row_sets(database) if its.is_waiting]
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
            pages = [_recent(its) for (its,) in database.execute("SELECT entries FROM scores")]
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

    def _count(self, database: sqlite3.Connection, kind: JobKind, name: str) -> None:
        self._require_room(database, kind)
        database.execute("UPDATE jobs SET retries = 0 WHERE identity = ?", [name])
        database.execute("INSERT INTO jobs VALUES (?, ?, ?, ?)", (kind, now(), name, FREE_RETRIES))

    def _require_room(self, database: sqlite3.Connection, kind: JobKind) -> None:
        assert self.quotas
        (setting, most), used = self.quotas.of(kind), _n_jobs(database, kind)
        if used >= most:
            raise PolicyError(
                f"{_REFUSAL} Its quota of {kind} is used up; {setting} = {used + 1} would permit "
                "one more."
            )

    def _secret(self) -> bytes:
        """Kept here, so that a new signing key does not make every person and row a new one."""
        with self._transaction() as database:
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
    earlier, new = _recent(found[0] if found else b"", _MODEL), np.empty(len(scores), _MODEL)
    new["person"], new["second"], new["model"] = scores["person"], scores["second"], model
    is_asked, is_other = np.isin(earlier["person"], new["person"]), earlier["model"] != model
    entries = np.concatenate([earlier[is_other | ~is_asked], new])
    database.execute("REPLACE INTO models VALUES (?, ?)", (page, entries.tobytes()))
    counts = np.unique(earlier["person"][is_asked & is_other], return_counts=True)[1]
    return int(counts.max(initial=0)) + 1


def _recent(page: bytes, kind: np.dtype = _SCORE) -> np.ndarray:
    entries = np.frombuffer(page, kind)
    return entries[entries["second"] > time.time() - SCORING_DAYS * 86_400]


def _too_near(new: Sketch, earlier: Sequence[Sketch], floor: int) -> int:
    """The few rows by which `new` differs from an earlier set, or 0. A difference that the owner
    has accepted is not put again merely because the table has other columns."""
    distances = [(new.distance(its, floor), new.shared(its)) for its in earlier]
    accepted = [columns for distance, columns in distances if not distance]
    few = (
        distance
        for distance, columns in distances
        if 0 < distance < floor and not any(columns and columns <= its for its in accepted)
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
    return [Sketch.from_bytes(its) for (its,) in found]
