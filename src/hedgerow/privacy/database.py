"""The SQLite files in which a site records what it has released.

SQLite gives commits that survive a crash, and locks that hold between processes.
"""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import ClassVar

from hedgerow.errors import DataError
from hedgerow.files import PathLike, sync_folder

_LOCK_SECONDS = 60


class Database:
    """With no `path`, it lasts as long as this object. The file is made on first use.

    One that `is_simulated` does not wait for the disk: it survives a crash, but not a power cut.
    """

    NOUN: ClassVar[str]
    APPLICATION: ClassVar[bytes]
    VERSION: ClassVar[int]
    TABLES: ClassVar[tuple[str, ...]]

    def __init__(self, path: PathLike | None = None, *, is_simulated: bool = False) -> None:
        self.path, self._is_simulated = None if path is None else Path(path), is_simulated
        self._memory: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def __del__(self) -> None:
        if self._memory:
            self._memory.close()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._connection() as database, database:
                database.execute("BEGIN IMMEDIATE")
                self._prepare(database)
                yield database
        except sqlite3.Error as error:
            raise DataError(
                f"The {self.NOUN} cannot be used, so nothing is released.",
                private=f"{self.path}: {error}. If it is damaged, restore it from a backup.",
            ) from None

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """A file is opened afresh each time, or its removal would go unnoticed."""
        if self.path is None:
            self._memory = self._memory or sqlite3.connect(
                ":memory:", isolation_level=None, check_same_thread=False
            )
            yield self._memory
            return
        if not self.path.exists():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
            sync_folder(self.path.parent)
        with closing(sqlite3.connect(self.path, _LOCK_SECONDS, isolation_level=None)) as database:
            # A write-ahead log would be faster, but a copy of the file alone could miss commits.
            database.execute("PRAGMA journal_mode = TRUNCATE")
            database.execute(f"PRAGMA synchronous = {'OFF' if self._is_simulated else 'FULL'}")
            yield database

    def _prepare(self, database: sqlite3.Connection) -> None:
        application, version, n_tables = database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not n_tables:
            for statement in self.TABLES:
                database.execute(statement)
            database.execute(f"PRAGMA application_id = {int.from_bytes(self.APPLICATION)}")
            database.execute(f"PRAGMA user_version = {self.VERSION}")
        elif application != int.from_bytes(self.APPLICATION):
            raise sqlite3.DatabaseError(f"it is not a Hedgerow {self.NOUN}")
        elif version != self.VERSION:
            raise DataError(
                f"The {self.NOUN} is in version {version} of its format, and this Hedgerow "
                f"reads version {self.VERSION}. Upgrade Hedgerow."
            )


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
