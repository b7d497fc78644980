import csv

import numpy as np
import pandas as pd
import pytest

from hedgerow.data.write import write_table
from hedgerow.errors import DataError


def written_rows(path, columns):
    write_table(path, columns)
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("name", ["it's [1].csv", "out.csv.gz", "out.tsv", "out.parquet"])
def test_values_round_trip(name, tmp_path):
    rng = np.random.default_rng(0)
    wide = rng.normal(size=(1000, 2)) * 10.0 ** rng.integers(-30, 30, (1000, 2))
    columns = {"double": wide[:, 0], "single": wide[:, 1].astype(np.float32)}
    columns |= {"id": 2**60 + np.arange(1000), 'a "b", c': rng.choice(['é,"', "x\ny"], 1000)}
    path = tmp_path / name
    write_table(path, columns)
    if name.endswith(".parquet"):
        frame = pd.read_parquet(path)
    else:
        frame = pd.read_csv(path, sep="\t" if "tsv" in name else ",", converters={"double": float})
    assert list(frame) == list(columns)
    for header, values in columns.items():
        np.testing.assert_array_equal(frame[header].to_numpy().astype(values.dtype), values)
    assert list(tmp_path.iterdir()) == [path]


def test_missing_values_are_empty(tmp_path):
    columns = {"a": np.array([np.nan, 1.5, 2]), "b": np.array([None, "x", np.nan], object)}
    assert written_rows(tmp_path / "t.csv", columns)[1:] == [["", ""], ["1.5", "x"], ["2.0", ""]]
    write_table(tmp_path / "t.parquet", columns)
    assert pd.read_parquet(tmp_path / "t.parquet").isna().sum().tolist() == [1, 2]


def test_formulas_stay_text_and_labels_are_unchanged(tmp_path):
    formulas = ["=1+1", "+A1", "-1+2", "@SUM(A1)", " =A1", "\tx"]
    labels = ["<=50K", "-1", "+1", "-0.5", "-", "+", "a=b"]
    rows = written_rows(tmp_path / "t.csv", {"=name": np.array(formulas + labels)})
    assert [cell for (cell,) in rows] == ["'=name", *(f"'{cell}" for cell in formulas), *labels]


def test_headers_that_differ_only_in_case_are_refused(tmp_path):
    columns = {"probability_a": np.zeros(1), "probability_A": np.ones(1)}
    with pytest.raises(DataError, match="letter case"):
        write_table(tmp_path / "t.csv", columns)


def test_a_failure_leaves_the_old_file(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("old")
    with pytest.raises(DataError, match="one length"):
        write_table(path, {"a": np.zeros(1), "b": np.zeros(2)})
    assert path.read_text() == "old"
