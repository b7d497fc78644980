"""The one canonical form of ids, in which sites compare them.

A missed match loses a row, but a false match joins two people's records. So only spellings that
surely mean the same id are merged:

- Outer white space is dropped, and text is put in Unicode normal form C.
- A whole number loses a fraction of zeros: "7.0", "7,0" and the number 7 are "7", but "7,000" may
  be thousands. No id goes through a float, so digits are never rounded.
- Nothing else changes. "007" is not "7", "+7" is not "7", "ab" is not "AB", "1.10" is not "1.1".
  A study may say more, by declaring an `IdKind`.
- An empty cell is blank, and so are the words that programs write for one, such as "NULL" and
  "nan". A key with any blank part is blank, and a blank matches nothing.
- Ids that seem to have lost digits are refused: "1.23457E+15", and whole numbers that are stored
  or written as floats and are too large for a float to hold exactly. A spreadsheet that wrote zeros
  in place of the digits after the fifteenth leaves no such trace.
- The parts of a composite key are joined by the unit separator, U+001F, which no part may contain.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.table import Column, Table, fold
from hedgerow.data.values import canonical
from hedgerow.errors import DataError, SettingError
from hedgerow.native import kernel

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int64]

SEPARATOR = "\x1f"
BLANK_WORDS = frozenset(
    ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None", "\\N"]
)

_SEPARATOR = ord(SEPARATOR)
_ZERO, _NINE, _POINT, _COMMA, _PLUS, _MINUS, _LOWER_E, _UPPER_E = b"09.,+-eE"
_PADDING = re.compile(r"^(?:\+(?=[0-9]))?([^0-9]*)0+(?=[0-9])|^\+(?=[0-9])")


class IdKind(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a study says that an id column holds."""

    kind: Literal["phone", "email", "code"]
    region: str | None = None  # of phone numbers that have no country code, such as "GB"

    def __post_init__(self) -> None:
        if self.region is not None:
            import phonenumbers

            if self.kind != "phone" or self.region.upper() not in phonenumbers.SUPPORTED_REGIONS:
                raise ValueError('A region is for phone numbers, and is a code such as "GB"')

    def forms(self, texts: Sequence[str]) -> list[str]:
        """Normalise each id. One that is not of this kind stays as it is."""
        form = {"phone": self._phone, "email": _address, "code": _code}[self.kind]
        return [text if text.strip() in BLANK_WORDS else form(text) for text in texts]

    def _phone(self, text: str) -> str:
        """E.164. A column that was read as numbers has lost its "+" or its leading zeros."""
        import phonenumbers  # which is slow to load

        plain, possible = canonical(text), []
        region = self.region and self.region.upper()
        for written in (plain, "+" + plain.removeprefix("00"), "0" + plain):
            try:
                number = phonenumbers.parse(written, region)
            except phonenumbers.NumberParseException:
                continue
            form = phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.E164)
            form += f";ext={number.extension}" if number.extension else ""
            if phonenumbers.is_valid_number(number):
                return form
            possible += [form] * phonenumbers.is_possible_number(number)
        return possible[0] if possible else text


def _address(text: str) -> str:
    return fold(text).removeprefix("mailto:")


def _code(text: str) -> str:
    """ "000042" is "42", and "AB007" is "ab7"."""
    return _PADDING.sub(lambda match: match[1] or "", canonical(text))


@dataclass(frozen=True)
class Ids:
    """Canonical ids in UTF-8: row `i` is `data[offsets[i] : offsets[i + 1]]`, empty if blank."""

    data: Bytes
    offsets: Offsets
    may_repeat: bool = False  # as a label holder's may, if it has several rows for a customer

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> str:
        row = range(len(self))[row]
        return _decode(self.data[self.offsets[row] : self.offsets[row + 1]].tobytes())

    def blank(self) -> NDArray[np.bool_]:
        return self.offsets[:-1] == self.offsets[1:]

    def text(self) -> list[str]:
        """Every row's id; a blank is ""."""
        raw = self.data.tobytes()
        return [_decode(raw[start:end]) for start, end in pairwise(self.offsets.tolist())]

    @cached_property
    def firsts(self) -> Offsets:
        """For each row, the first that has its id. Blanks are not ids, so each is its own."""
        hashes, firsts = np.empty(len(self), np.uint64), np.arange(len(self))
        _hash(self.data, self.offsets, hashes)
        ordered = np.sort(hashes[~self.blank()])
        shared = ordered[1:][ordered[1:] == ordered[:-1]]
        # Equal hashes only make rows suspects; their text decides.
        suspects = np.flatnonzero(np.isin(hashes, shared) & ~self.blank())
        if len(suspects):
            raw, seen = self.data.tobytes(), dict[bytes, int]()
            spans = np.column_stack([suspects, self.offsets[suspects], self.offsets[suspects + 1]])
            firsts[suspects] = [seen.setdefault(raw[a:b], row) for row, a, b in spans.tolist()]
        return firsts

    @property
    def is_repeat(self) -> NDArray[np.bool_]:
        return self.firsts != np.arange(len(self))

    def distinct(self) -> "Ids":
        """With a blank in place of each id that an earlier row has."""
        if not (is_repeat := self.is_repeat).any():
            return self
        lengths = np.diff(self.offsets)
        offsets = np.concatenate([[0], np.cumsum(lengths * ~is_repeat)])
        return Ids(self.data[(~is_repeat).repeat(lengths)], offsets)

    def refuse_repeats(self) -> None:
        """Raise DataError if two rows have the same id, unless they may."""
        if self.may_repeat or not len(repeats := self.firsts[self.is_repeat]):
            return
        n_ids = len(np.unique(repeats))
        subject = "1 id is" if n_ids == 1 else f"{n_ids:,} ids are"
        example = self[int(repeats.min())].replace(SEPARATOR, ", ")
        raise DataError(
            "Ids must not repeat. Keep one row for each id, or add a column to the id that "
            "tells the rows apart. A label holder may have several rows for an id, if the job "
            "names that column as the person too.",
            private=f"{subject} repeated, in {len(repeats) + n_ids:,} rows. "
            f"One is {example[:80]!r}.",
        )


class _Part(NamedTuple):
    """One column of a key: row `i` is `lengths[i]` bytes of `data` from `starts[i]`."""

    data: Bytes
    starts: Offsets
    lengths: Offsets


def canonical_ids(table: Table, names: Sequence[str], may_repeat: bool = False) -> Ids:
    """The id of each row, made of the named columns in the order given."""
    if not names:
        raise SettingError("Name at least one id column.")
    parts = [_canonical_part(table[n], n, table.metadata.id_kinds.get(fold(n))) for n in names]
    present = np.logical_and.reduce([part.lengths > 0 for part in parts])
    lengths = (sum(part.lengths + 1 for part in parts) - 1) * present
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    data = np.full(offsets[-1], _SEPARATOR, np.uint8)
    places = offsets[:-1].copy()
    for part in parts:
        _copy(part.data, part.starts, part.lengths * present, data, places)
        places += part.lengths + 1
    return Ids(data, offsets, may_repeat)


def _decode(raw: bytes) -> str:
    return raw.decode(errors="surrogatepass")


def _canonical_part(column: Column, name: str, kind: IdKind | None) -> _Part:
    if column.kind == "number":
        exact_below = 2.0 ** (np.finfo(column.values.dtype).nmant + 1)
        too_large = column.values[np.abs(column.values) >= exact_below]
        if len(too_large):
            raise _rounded(name, len(too_large), str(too_large[0]))
    column = column.as_text()
    if kind:
        _canonical_part(column, name, None)  # which refuses ids that have lost digits
        column = Column("text", column.values, tuple(kind.forms(column.levels)))
    # One buffer for all levels spares a Python call for each. The empty level at the end is the one
    # that the code for missing, -1, picks.
    joined = SEPARATOR.join([*map(str.strip, column.levels), "", ""])
    raw = unicodedata.normalize("NFC", joined).encode(errors="surrogatepass")
    data = np.frombuffer(raw, np.uint8)
    ends = np.flatnonzero(data == _SEPARATOR)
    if len(ends) != len(column.levels) + 1:
        raise DataError(f"Id column {name!r} holds the control character U+001F. Remove it.")
    starts = np.concatenate([[0], ends[:-1] + 1])
    lengths = ends - starts

    rounded = np.zeros(len(starts), np.bool_)
    _tidy_numbers(data, starts, lengths, rounded)
    damaged = column.values[rounded[column.values]]
    if len(damaged):
        raise _rounded(name, len(damaged), column.levels[damaged[0]])

    short = np.flatnonzero((lengths > 0) & (lengths <= max(map(len, BLANK_WORDS))))
    lengths[[i for i in short.tolist() if column.levels[i].strip() in BLANK_WORDS]] = 0
    return _Part(data, starts[column.values], lengths[column.values])


def _rounded(name: str, count: int, example: str) -> DataError:
    return DataError(
        f"Id column {name!r} holds a floating-point number that may have lost digits. Export the "
        "column again from its source, as text or as integers.",
        private=f"In {count:,} of its rows it does. One is {example[:80]!r}.",
    )


@kernel
def _tidy_numbers(
    data: Bytes, starts: Offsets, lengths: Offsets, rounded: NDArray[np.bool_]
) -> None:
    """Shorten "7.0" to "7", and mark what a float has rounded. A separator follows each text."""
    for level in range(len(starts)):
        start, end = starts[level], starts[level] + lengths[level]
        first_digit = start + (data[start] == _MINUS)
        at, whole = first_digit, 0.0
        while _ZERO <= data[at] <= _NINE:
            whole = 10 * whole + (data[at] - _ZERO)
            at += 1
        point, all_zeros = at, True
        if not first_digit < point < end:
            continue
        if data[point] == _POINT or data[point] == _COMMA:
            at += 1
            while _ZERO <= data[at] <= _NINE:
                all_zeros &= data[at] == _ZERO
                at += 1
        has_fraction, one_digit = at > point + 1, point == first_digit + 1

        if at == end:
            padded = data[first_digit] == _ZERO and not one_digit  # no float is written "007.0"
            grouped = data[point] == _COMMA and at == point + 4
            if has_fraction and all_zeros and not grouped and not padded:
                lengths[level] = point - start
                rounded[level] = whole >= 2.0**53
        elif one_digit and (data[at] == _LOWER_E or data[at] == _UPPER_E):
            signed = data[at + 1] == _PLUS or data[at + 1] == _MINUS
            at = exponent = at + 1 + signed
            while _ZERO <= data[at] <= _NINE:
                at += 1
            # With neither a fraction nor a sign, "1e234567" is more likely hexadecimal.
            rounded[level] = exponent < at == end and (has_fraction or signed)


@kernel
def _copy(source: Bytes, starts: Offsets, lengths: Offsets, target: Bytes, places: Offsets) -> None:
    for row in range(len(starts)):
        start, place = np.uint64(starts[row]), np.uint64(places[row])
        for i in range(np.uint64(lengths[row])):
            target[place + i] = source[start + i]


@kernel
def _hash(data: Bytes, offsets: Offsets, hashes: NDArray[np.uint64]) -> None:
    """FNV-1a, which is quick and not secret."""
    for row in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325)
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            state = (state ^ np.uint64(data[at])) * np.uint64(0x100000001B3)
        hashes[row] = state
