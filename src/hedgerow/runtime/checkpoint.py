"""A job's latest state: always in memory, and on disk often enough to lose little."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from hedgerow.errors import DataError, SettingError
from hedgerow.federation.job import Hooks, Job, State
from hedgerow.files import PathLike
from hedgerow.stored import retrieve, store, version_of

log = logging.getLogger(__name__)
FORMAT_VERSION = 2  # the same fields as 1, whose rows were drawn and binned in other ways
_WORK_PER_WRITE = 30  # writing takes at most about this small a part of the time


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    job: msgspec.Raw  # not its hash, which a later release's new settings would change
    sites: list[str]
    state: msgspec.Raw


class Checkpoint(Hooks):
    """`sites` are those that the next attempt needs."""

    def __init__(
        self,
        job: Job,
        sites: list[str],
        path: PathLike | None,
        on_progress: Callable[[int, int], None] | None,
    ) -> None:
        self.sites = self._state_sites = sites
        self.setbacks = 0  # lost connections since the job last got any further
        self._furthest = 0
        self._job, self._on_progress = job.for_sites(), on_progress
        self._path = None if path is None else Path(path)
        self._state: Any = None
        self._written: Any = None
        self._next_write = 0.0
        self._version = FORMAT_VERSION

    @property
    def has_state(self) -> bool:
        return self._state is not None

    @property
    def roster_shrank(self) -> bool:
        return self.sites != self._state_sites

    @property
    def is_from_version_1(self) -> bool:
        return self._version == 1

    def start_again(self, reason: str) -> None:
        log.warning("%s is from an earlier Hedgerow. %s The job starts again.", self._path, reason)
        self._state = self._written = None
        self._version = FORMAT_VERSION

    def resume(self) -> None:
        """Take up the file's state. With no file, the job simply starts."""
        if self._path is None:
            raise SettingError("Resuming needs the path of a checkpoint.")
        if not self._path.exists():
            return
        self._version = min(version_of(self._path), FORMAT_VERSION)
        stored = retrieve(self._path, "checkpoint", self._version, _Stored)
        if not self._is_this_job(stored.job) or not set(stored.sites) <= set(self.sites):
            raise SettingError(
                f"{self._path} is from a job with other settings or sites. "
                "Repeat the original options, or train again without resuming."
            )
        self.sites = self._state_sites = stored.sites
        self._state = self._written = stored.state

    def restore(self, kind: type[State]) -> State | None:
        if isinstance(self._state, msgspec.Raw):
            try:
                return msgspec.json.decode(self._state, type=kind)
            except msgspec.DecodeError as error:
                raise DataError(f"{self._path} is damaged: {error}") from None
        return self._state

    def save(self, state: Any) -> None:
        is_due = self.roster_shrank or time.monotonic() >= self._next_write
        self._state, self._state_sites, self._version = state, self.sites, FORMAT_VERSION
        if is_due:
            self.flush()

    def progress(self, done: int, total: int) -> None:
        if done > self._furthest:
            self._furthest, self.setbacks = done, 0
        if self._on_progress:
            self._on_progress(done, total)

    def flush(self) -> None:
        if self._path is None or self._state is self._written:
            return
        began = time.monotonic()
        state = msgspec.Raw(msgspec.json.encode(self._state))
        stored = _Stored(msgspec.Raw(msgspec.json.encode(self._job)), self._state_sites, state)
        store(self._path, "checkpoint", FORMAT_VERSION, stored, private=True)
        self._written = self._state
        self._next_write = began + _WORK_PER_WRITE * (time.monotonic() - began)

    def _is_this_job(self, stored: msgspec.Raw) -> bool:
        try:
            return msgspec.json.decode(stored, type=type(self._job)) == self._job
        except msgspec.DecodeError:
            return False
