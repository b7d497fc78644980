"""Finding rows by their canonical ids, where an id that repeats names no row."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.ids import Ids, _hash

ABSENT, REPEATED = -1, -2


def _hashes(ids: Ids) -> NDArray[np.uint64]:
    hashes = np.empty(len(ids), np.uint64)
    _hash(ids.data, ids.offsets, hashes)
    return hashes


class IdIndex:
    """A sorted array of hashes, which takes 16 bytes a row besides the ids."""

    def __init__(self, ids: Ids) -> None:
        self._repeated = frozenset(np.unique(ids.firsts[ids.is_repeat]).tolist())
        rows = np.flatnonzero(~ids.is_repeat & ~ids.blank())
        hashes = _hashes(ids)[rows]
        order = np.argsort(hashes)
        self._rows, self._hashes = rows[order], hashes[order]
        self.ids, self.n_repeated = Ids(ids.data, ids.offsets), len(self._repeated)

    def find(self, texts: Sequence[str]) -> NDArray[np.int64]:
        """Each id's row, or ABSENT, or REPEATED."""
        encoded = [text.encode(errors="surrogatepass") for text in texts]
        data = np.frombuffer(bytearray().join(encoded), np.uint8)
        hashes = _hashes(Ids(data, np.cumsum([0, *map(len, encoded)])))
        spans = map(slice, *(self._hashes.searchsorted(hashes, s) for s in ("left", "right")))
        rows = (
            next((row for row in self._rows[span] if self.ids[row] == text), ABSENT)
            for text, span in zip(texts, spans, strict=True)
        )
        return np.array([REPEATED if row in self._repeated else row for row in rows], np.int64)
