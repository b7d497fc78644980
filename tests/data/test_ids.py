import re

import numpy as np
import pytest

from hedgerow.data import ids
from hedgerow.data.ids import canonical_ids
from hedgerow.data.table import Column, Table
from hedgerow.errors import DataError, SettingError


def text(*cells):
    levels = tuple(dict.fromkeys(cell for cell in cells if cell is not None))
    codes = [-1 if cell is None else levels.index(cell) for cell in cells]
    return Column("text", np.array(codes, np.int32), levels)


def key(*columns):
    table = Table({f"part{i}": column for i, column in enumerate(columns)})
    return canonical_ids(table, table.names)


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("7.0", "7"),
        (" 7.000\N{NO-BREAK SPACE}", "7"),
        ("-70.0", "-70"),
        ("0.0", "0"),
        ("1,0", "1"),
        ("9007199254740991.0", "9007199254740991"),
        ("Jose\N{COMBINING ACUTE ACCENT}", "Jos\N{LATIN SMALL LETTER E WITH ACUTE}"),
    ],
)
def test_spellings_of_one_id_are_merged(written, canonical):
    assert key(text(written, canonical)).text() == [canonical, canonical]


def test_everything_else_is_left_as_written():
    cells = ["007", "007.0", "+7", "7.", "7,000", "1.10", "1.0.0", "ab", "AB", "a b", "1e234567"]
    cells += ["12E+3", "9007199254740993", "1" * 400, "\N{FULLWIDTH DIGIT SEVEN}", "a\0", "\ud800"]
    cells += ["\N{COMBINING ACUTE ACCENT}", "Nan", "-"]
    assert key(text(*cells)).text() == cells


def test_number_like_text_follows_the_documented_patterns():
    rng = np.random.default_rng(0)
    alphabet = list("00017..,+-eEx")
    cells = {"".join(rng.choice(alphabet, rng.integers(1, 7))) for _ in range(20_000)}
    scientific = re.compile(r"-?\d([.,]\d+[eE][+-]?|[.,]?[eE][+-])\d+")
    damaged = sorted(filter(scientific.fullmatch, cells))
    sound = sorted(cells.difference(damaged))

    def column(levels):
        return Column("text", np.arange(len(levels), dtype=np.int32), tuple(levels))

    expected = [re.sub(r"^(-?(0|[1-9]\d*))(\.0+|,(?!000$)0+)$", r"\1", cell) for cell in sound]
    assert key(column(sound)).text() == expected
    with pytest.raises(DataError, match=f"In {len(damaged)} of its rows"):
        key(column(damaged))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_numbers_match_the_same_ids_as_text(dtype):
    numbers = Column("number", np.array([7, -3, 16_000_000, np.nan], dtype))
    assert key(numbers).text() == key(text("7.0", "-3", "16000000", None)).text()


def test_dates_match_the_same_ids_as_text():
    assert key(Column("date", np.array([365.0]))).text() == ["1971-01-01"]


@pytest.mark.parametrize(
    "column",
    [
        text("1", "1.23457E+15"),
        text("1", "1,23457E+15"),
        text("1", "1.23457E15"),
        text("1", "1e+16"),
        text("1", "9007199254740992.0"),
        Column("number", np.array([1, 2**53 + 1], np.float64)),
        Column("number", np.array([1, -(2**24) - 1], np.float32)),
    ],
)
def test_ids_that_may_have_lost_digits_are_refused(column):
    with pytest.raises(DataError, match=r"Id column 'part0'.* In 1 of its rows") as caught:
        key(column)
    assert re.findall(r"\d+", caught.value.public) == ["0"]


def test_a_key_with_any_blank_part_is_blank():
    made = key(text("a", None, "b", " ", "NULL", "c"), text("1", "2", "", "4", "5", "6.0"))
    assert made.blank().tolist() == [False, True, True, True, True, False]
    assert made.text() == ["a\x1f1", "", "", "", "", "c\x1f6"]
    made.refuse_repeats()


@pytest.mark.parametrize("n_rows", [0, 3])
def test_an_empty_column_is_all_blank(n_rows):
    made = key(Column("empty", np.full(n_rows, np.nan)))
    assert made.text() == [""] * n_rows
    made.refuse_repeats()


def test_composite_keys_cannot_run_together():
    key(text("ab", "a", "a,b", "a"), text("c", "bc", "c", "b,c")).refuse_repeats()
    with pytest.raises(DataError, match="U\\+001F"):
        key(text("a\x1fb"), text("c"))


def test_repeats_are_refused_with_a_count_and_quoted_only_in_private():
    made = key(text("K-481", "7", "K-481", "7.0", "K-481", "other", None, None))
    with pytest.raises(DataError, match="2 ids are repeated, in 5 rows") as caught:
        made.refuse_repeats()
    assert "K-481" in str(caught.value)
    assert "K-481" not in caught.value.public


def test_equal_hashes_alone_are_not_repeats(monkeypatch):
    monkeypatch.setattr(ids, "_hash", lambda data, offsets, hashes: hashes.fill(0))
    key(text("a", "b", None, None)).refuse_repeats()


def test_id_columns_must_be_named_and_present():
    table = Table({"id": text("a")})
    with pytest.raises(SettingError):
        canonical_ids(table, [])
    with pytest.raises(DataError, match="customer"):
        canonical_ids(table, ["customer"])
