"""Finding rows by their canonical ids, where an id that repeats names no row."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.ids import Ids, _hash


def hashes_of(ids: Ids) -> NDArray[np.uint64]:
    hashes = np.empty(len(ids), np.uint64)
    _hash(ids.data, ids.offsets, hashes)
    return hashes


def _without_repeats(ids: Ids) -> tuple[Ids, int]:
    """With a blank for every row whose id another has too; and how many such ids there were."""
    if not len(repeated := np.unique(ids.firsts[ids.is_repeat])):
        return ids, 0
    is_kept, lengths = ~np.isin(ids.firsts, repeated), np.diff(ids.offsets)
    offsets = np.concatenate([[0], np.cumsum(lengths * is_kept)])
    return Ids(ids.data[is_kept.repeat(lengths)], offsets), len(repeated)


class IdIndex:
    """A sorted array of hashes, which takes 16 bytes a row besides the ids."""

    def __init__(self, ids: Ids) -> None:
        self.ids, self.n_repeated = _without_repeats(ids)
        hashes = hashes_of(self.ids)
        self._rows = np.argsort(hashes)
        self._hashes = hashes[self._rows]

    def find(self, texts: Sequence[str]) -> NDArray[np.int64]:
        """Each id's row, or -1."""
        encoded = [text.encode(errors="surrogatepass") for text in texts]
        data = np.frombuffer(bytearray().join(encoded), np.uint8)
        hashes = hashes_of(Ids(data, np.cumsum([0, *map(len, encoded)])))
        spans = map(slice, *(self._hashes.searchsorted(hashes, s) for s in ("left", "right")))
        rows = (
            next((row for row in self._rows[span] if self.ids[row] == text), -1) if text else -1
            for text, span in zip(texts, spans, strict=True)
        )
        return np.fromiter(rows, np.int64, len(texts))
