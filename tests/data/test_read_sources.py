import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import narwhals as nw
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hedgerow.data.read import read_column, read_table
from hedgerow.errors import DataError
from tests.data.cells import content, contents

SHARED = Path(__file__).parents[3] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real data sets are absent")

DATA = {
    "key": ["a", "b", "c"],
    "count": [1, None, -3],
    "share": [0.1, None, 2.5],
    "price": [Decimal("1.10"), None, Decimal("20.00")],
    "flag": [True, None, False],
    "word": [" Yes", None, "no"],
    "day": [date(1970, 1, 3), None, date(1969, 12, 31)],
    "iso": ["1970-01-03", None, "1969-12-31"],
    "moment": [datetime(1970, 1, 2, 6), None, datetime(2024, 1, 1)],
    "clock": [time(6), None, time(18)],
    "nothing": [None, None, None],
}
EXPECTED = {
    "key": ("text", ["a", "b", "c"]),
    "count": ("number", [1, None, -3]),
    "share": ("number", [0.1, None, 2.5]),
    "price": ("number", [1.1, None, 20]),
    "flag": ("boolean", [1, None, 0]),
    "word": ("text", ["Yes", None, "no"]),
    "day": ("date", [2, None, -1]),
    "iso": ("date", [2, None, -1]),
    "moment": ("date", [1.25, None, 19723]),
    "clock": ("number", [0.25, None, 0.75]),
    "nothing": ("empty", [None, None, None]),
}


def saved(path, write):
    write(path)
    return path


def workbook(path, *sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def rows_of(data):
    return [list(data), *zip(*data.values(), strict=True)]


SOURCES = {
    "dict": lambda data, _: data,
    "pandas": lambda data, _: pd.DataFrame(data),
    "pandas objects": lambda data, _: pd.DataFrame(data, dtype=object),
    "pandas nullable": lambda data, _: pd.DataFrame(data, dtype=object).convert_dtypes(),
    "pandas arrow": lambda data, _: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda data, _: pl.DataFrame(data),
    "polars lazy": lambda data, _: pl.LazyFrame(data),
    "pyarrow": lambda data, _: pa.table(data),
    "narwhals": lambda data, _: nw.from_native(pl.DataFrame(data)),
    "csv": lambda data, folder: saved(folder / "t.csv", pd.DataFrame(data, dtype=object).to_csv),
    "polars csv": lambda data, folder: saved(folder / "t.csv", pl.DataFrame(data).write_csv),
    "parquet": lambda data, folder: saved(
        folder / "t[1].parquet", lambda path: pq.write_table(pa.table(data), path)
    ),
    "xlsx": lambda data, folder: workbook(folder / "t.xlsx", rows_of(data)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_table(source, tmp_path):
    assert contents(read_table(SOURCES[source](DATA, tmp_path))) == EXPECTED


@pytest.mark.parametrize("source", sorted(set(SOURCES) - {"pandas", "pandas nullable", "xlsx"}))
def test_ids_keep_every_digit(source, tmp_path):
    data = {"key": ["a", "b", "c"], "ID": [2**60 + 1, None, 7]}
    table = read_table(SOURCES[source](data, tmp_path), as_text=["id"])
    assert content(table["id"]) == ("text", [str(2**60 + 1), None, "7"])


@pytest.mark.parametrize("source", sorted(set(SOURCES) - {"csv", "polars csv", "pandas nullable"}))
def test_whole_floats_are_ids_only_while_exact(source, tmp_path):
    data = {"small": [7.0, 0.5], "large": [7.0, 2.0**60], "price": [Decimal("10.00"), None]}
    table = read_table(SOURCES[source](data, tmp_path), as_text=list(data))
    assert content(table["small"]) == ("text", ["7", "0.5"])
    assert content(table["price"]) == ("text", ["10", None])
    with pytest.raises(DataError, match="too large"):
        table["large"]


def test_nullable_pandas_ids_keep_every_digit():
    frame = pd.DataFrame({"id": pd.array([2**60 + 1, None], "Int64")})
    assert read_table(frame, as_text=["id"])["id"].levels == (str(2**60 + 1),)


def test_zones_durations_and_categoricals(tmp_path):
    frame = pd.DataFrame(
        {
            "at": pd.to_datetime(["1970-01-02 15:00", None]).tz_localize("Asia/Tokyo"),
            "stay": [timedelta(hours=36), None],
            "grade": pd.Categorical([3, 1], categories=[1, 2, 3]),
        }
    )
    expected = {
        "at": ("date", [1.25, None]),
        "stay": ("number", [1.5, None]),
        "grade": ("text", ["3", "1"]),
    }
    polars = pl.from_pandas(frame.assign(grade=pd.Categorical(["3", "1"])))
    parquet = saved(tmp_path / "t.parquet", frame.set_axis([5, 9]).to_parquet)
    for source in [frame, frame.astype({"at": object}), pa.table(frame), polars, parquet]:
        assert contents(read_table(source)) == expected


def test_strings_in_frames_stay_text():
    assert content(read_column(["1", "NA", "true", " "])) == ("text", ["1", "NA", "true", None])


@pytest.mark.parametrize("wrap", [np.asarray, pd.DataFrame, pl.DataFrame])
def test_floats_are_not_copied(wrap):
    source = wrap(np.random.default_rng(0).random((100, 3), np.float32))
    first = source[:, 0] if wrap is np.asarray else source[source.columns[0]].to_numpy()
    table = read_table(source)
    assert table[table.names[0]].values.dtype == np.float32
    assert np.shares_memory(table[table.names[0]].values, first)


def test_unnamed_columns_are_numbered():
    rows = [[1, "a"], [None, "b"]]
    expected = {"x0": ("number", [1, None]), "x1": ("text", ["a", "b"])}
    for source in [rows, np.array(rows, object), pd.DataFrame(rows)]:
        assert contents(read_table(source)) == expected


def test_structured_arrays():
    array = np.array([(1, b"a")], [("n", "i4"), ("s", "S1")])
    assert contents(read_table(array)) == {"n": ("number", [1]), "s": ("text", ["a"])}


@pytest.mark.parametrize("wrap", [list, np.array, pd.Series, pd.Index, pl.Series, pa.array])
def test_read_column(wrap):
    assert content(read_column(wrap([1, 2, 5]))) == ("number", [1, 2, 5])
    assert content(read_column(wrap(["no", "yes"]))) == ("text", ["no", "yes"])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.zeros(3), "2 dimensions"),
        (np.zeros((0, 3)), "no rows"),
        (np.zeros((1, 20_001)), "limit"),
        ([[1], [1, 2]], "differ in length"),
        ({"a": [1], "b": [1, 2]}, "differ in length"),
        (7, "not a table"),
    ],
)
def test_what_is_no_table_is_refused(source, cause):
    with pytest.raises(DataError, match=cause):
        read_table(source)


def test_faults_in_one_column_wait_until_it_is_fetched(tmp_path):
    arrow = pa.table({"nested": [{"k": [1]}] * 2, "a": [1, 2], "A": [3, 4], "good": [5, 6]})
    parquet = saved(tmp_path / "t.parquet", lambda path: pq.write_table(arrow, path))
    for source in [arrow, arrow.to_pandas(), parquet]:
        table = read_table(source)
        assert content(table["good"]) == ("number", [5, 6])
        for name, cause in [("nested", "not supported"), ("a", "more than once")]:
            with pytest.raises(DataError, match=cause):
                table[name]
    with pytest.raises(DataError, match="mixes numbers"):
        read_column([1, 2.5, "about 3"])


def test_a_sheet_laid_out_for_people(tmp_path):
    rows = [["Report"], [], [None, "n", None, "who"], [None, 1.5, None, "a"], []]
    rows += [[None, "2", None, "b"], [None, "#N/A", None, "c"]]
    table = read_table(workbook(tmp_path / "t.xlsx", rows))
    assert contents(table) == {"n": ("number", [1.5, 2, None]), "who": ("text", ["a", "b", "c"])}
    for sheets, cause in [
        ([[*rows, [None, 3.5, None, "Total"]]], "totals"),
        ([rows, rows], "2 sheets with data. Name one with --sheet"),
        ([], "empty"),
    ]:
        with pytest.raises(DataError, match=cause):
            read_table(workbook(tmp_path / "t.xlsx", *sheets))


def test_files_are_read_on_several_threads_at_once(tmp_path):
    paths = [SOURCES[kind](DATA, tmp_path) for kind in ("csv", "parquet", "xlsx")] * 3
    with ThreadPoolExecutor(4) as pool:
        assert all(contents(table) == EXPECTED for table in pool.map(read_table, paths))


def test_files_need_no_frame_library_and_pandas_needs_no_pyarrow(tmp_path):
    paths = [SOURCES[kind](DATA, tmp_path) for kind in ("csv", "parquet", "xlsx")]
    script = """
import sys
from hedgerow.data.read import read_table
assert not {"duckdb", "python_calamine"} & set(sys.modules)
for path in sys.argv[1:]:
    read_table(path)
assert not {"pandas", "polars", "pyarrow", "narwhals"} & set(sys.modules)
sys.modules["pyarrow"] = None
import pandas
assert read_table(pandas.DataFrame({"a": ["x", None]}))["a"].levels == ("x",)
"""
    subprocess.run([sys.executable, "-c", script, *paths], check=True)


@needs_shared
@pytest.mark.parametrize("path", sorted(SHARED.glob("*.parquet")), ids=lambda path: path.stem)
def test_real_data_reads_alike_from_parquet_csv_and_pandas(path, tmp_path):
    frame = pd.read_parquet(path)
    whole = read_table(path)
    for name in frame:
        np.testing.assert_array_equal(whole[name].missing(), frame[name].isna())
    expected = contents(whole.take(slice(500)))
    assert contents(read_table(frame[:500])) == expected
    assert contents(read_table(saved(tmp_path / "t.csv", frame[:500].to_csv))) == expected


@needs_shared
@pytest.mark.parametrize("path", sorted(SHARED.glob("heart_raw/*")), ids=lambda path: path.stem)
def test_raw_hospital_files_need_only_a_header(path, tmp_path):
    with pytest.raises(DataError, match="Add a header"):
        read_table(path)
    named = tmp_path / "t.csv"
    named.write_text(",".join("abcdefghijklmn") + "\n" + path.read_text())
    table = read_table(named)
    values = np.column_stack([table[name].values for name in table.names])
    np.testing.assert_array_equal(values, np.genfromtxt(path, delimiter=","))


def test_a_list_of_numpy_strings_is_text():
    assert contents(read_table({"a": list(np.array(["x", "y"]))})) == {"a": ("text", ["x", "y"])}


def test_a_point_beside_decimal_commas_in_a_workbook_is_not_guessed(tmp_path):
    rows = [["cost", "days", "age"], ["2,5", 877, 1.234], ["1.234,5", "1.671", 40]]
    table = read_table(workbook(tmp_path / "t.xlsx", rows))
    assert table["cost"].values.tolist() == [2.5, 1234.5]
    assert table["age"].values.tolist() == [1.234, 40]
    with pytest.raises(DataError, match="decimals or thousands"):
        table["days"]
