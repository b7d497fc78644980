"""A service's lines in the audit log."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Self

from hedgerow.errors import DataError

_SECONDS = 1.0


class Tally:
    """Adds up counts, and records them within a second. A signed line for each request would come
    to gigabytes a day. Once a line cannot be written, `add` raises, so that nothing is scored."""

    def __init__(self, record: Callable[..., None], attempt: str) -> None:
        self._record, self._attempt = record, attempt
        self._counts = Counter[str]()
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._failure: DataError | None = None
        self._timer: threading.Timer | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._flush()

    def add(self, **counts: int) -> None:
        with self._lock:
            if self._timer is None:
                self._timer = threading.Timer(_SECONDS, self._flush)
                self._timer.daemon = True
                self._timer.start()
            if self._failure:
                raise self._failure
            self._counts.update(counts)

    def _flush(self) -> None:
        with self._writing:
            with self._lock:
                if self._timer:
                    self._timer.cancel()
                counts, self._timer = +self._counts, None
            try:
                if counts:
                    self._record("scored", self._attempt, **counts)
            except DataError as error:
                self._failure = DataError("Its audit log cannot be written.", private=str(error))
                return
            with self._lock:
                self._counts, self._failure = self._counts - counts, None
