"""Building text columns: each distinct string is tidied once, however many rows hold it."""

import unicodedata
from collections.abc import Hashable, Sequence
from itertools import accumulate, compress, count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.table import Column

BLANK = frozenset([""])


def tidy(text: str) -> str:
    """Trim, and write each accented letter in one way. Fixed-width exports pad with NUL."""
    return unicodedata.normalize("NFC", text.strip().strip("\0").strip())


def factorize(cells: Sequence[Hashable]) -> tuple[NDArray[np.int32], list[Any]]:
    """Each cell's place among the distinct cells, and those in order of first appearance."""
    distinct = list(dict.fromkeys(cells))
    if len(distinct) == len(cells):
        return np.arange(len(cells), dtype=np.int32), distinct
    places = dict(zip(distinct, count()))
    return np.fromiter(map(places.__getitem__, cells), np.int32, len(cells)), distinct


def text_column(cells: Sequence[str | None], missing: frozenset[str] = BLANK) -> Column:
    """Always of kind "text", even if no level is left."""
    codes, written = factorize(cells)
    letters = "".join(filter(None, written))  # a million ids are looked over in one go
    is_tidy = letters.isascii() and letters.isprintable() and " " not in letters
    levels = written if is_tidy else [cell and tidy(cell) for cell in written]
    if not is_tidy and levels != written:  # tidying may have made some alike
        merged, levels = factorize(levels)
        codes = merged[codes]
    kept = ~np.fromiter(map((missing | {None}).__contains__, levels), bool, len(levels))
    renumbered = np.where(kept, np.cumsum(kept, dtype=np.int32) - 1, np.int32(-1))
    return Column("text", renumbered[codes], tuple(compress(levels, kept.tolist())))


def joined_text(parts: Sequence[Column]) -> Column:
    if len(parts) == 1:
        return parts[0]
    merged = text_column([level for part in parts for level in (*part.levels, "")])
    stops = accumulate(len(part.levels) + 1 for part in parts)
    # A missing value's -1 takes the blank at the end of its part's levels.
    codes = [
        merged.values[stop - len(part.levels) - 1 : stop][part.values]
        for part, stop in zip(parts, stops, strict=True)
    ]
    return Column("text", np.concatenate([merged.values[:0], *codes]), merged.levels)
