"""Recognising Hedgerow's own output files by their content."""

import csv
import glob
import gzip
import io
import re
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

MODEL, TREES, EXPORT, REPORT = "model", "file of trees", "export", "report"
PREDICTIONS, SUMMARY, CURVES = "table of predictions", "summary", "table of survival"
STATISTICS, VALIDATION = "table of statistics", "table of validation"
SCREENING = "table of information values"

_OPENING_BYTES = 1 << 22
_STORED = re.compile(rb'\{\s*"format":\s*"hedgerow ([a-z -]+)"')
_SIGNS = {
    # XGBoost itself sorts the keys of the booster. In ONNX, the second field is the producer.
    EXPORT: re.compile(
        rb'\{"learner":.*?"gradient_booster":\{"name":"gbtree"|\x08.\x12\x08hedgerow', re.S
    ),
    REPORT: re.compile(rb"<!DOCTYPE html>\s.{,400}<title>Hedgerow: ", re.S),
}
_PREDICTED = re.compile(
    r"(probability|survival)_.*|source|points|(reason|contribution)_\d+|base_value", re.S
)
_HEADERS = {  # with a line break after each column's name
    SUMMARY: re.compile(
        r"term\n(outcome\n)?coefficient\nstandard_error\nstatistic\np_value\nlow\nhigh\n"
        r"|column\n(cluster \d+\n)+"
        r"|column\nbin\npoints\nlow\nhigh\n(source\n)?"
    ),
    CURVES: re.compile(
        r"(group\n)?time\nat_risk\nevents\nsurvival\nlow\nhigh\n"
        r"|(group\n)?cause\ntime\nincidence\nstandard_error\nlow\nhigh\n"
    ),
    VALIDATION: re.compile(
        r"(group\n|site\n)?(outcome\n)?((against\n)?metric\nestimate\nstandard_error\nlow\nhigh\n"
        r"|rows\npredicted\nobserved\nlow\nhigh\n|threshold\nnet_benefit\ntreat_all\ntreat_none\n"
        r"|metric\nsites\nscale\nestimate\n(\w*(low|high)\n)+tau\ni_squared\np_value\n)"
    ),
    SCREENING: re.compile(r"site\ncolumn\ninformation_value\n"),
    STATISTICS: re.compile(
        r"(group\n)?column\nlevel\ncount\nshare\nmean\nstd\n(quantile_\d+\n)+(difference\n)?"
        r"|column\nstability_index\nby_chance\nshift\n"
        r"|row_value\ncolumn_value\ncount\n"
        r"|first\nsecond\nrows\ncorrelation\nlow\nhigh\np_value\n"
        r"|column\nlevel\n(\w+_before\n){3}(\w+_after\n){3}"
    ),
}


def kind_of(path: Path, ids: Collection[str] = ()) -> str | None:
    """The kind of output, or None if it is not Hedgerow's. Predictions may begin with `ids`."""
    with path.open("rb") as file:
        opening = file.read(_OPENING_BYTES)
    if stored := _STORED.match(opening):
        name = stored[1].decode()
        return {"classical model": MODEL, "trees": TREES}.get(name, name)
    for kind, sign in _SIGNS.items():
        if sign.match(opening):
            return kind
    header = _header(path)
    if "prediction" in header:
        place = header.index("prediction")
        before, after = header[:place], header[place + 1 :]
        is_ours = all(map(_PREDICTED.fullmatch, after))
        # Anybody's table may end with a column called prediction.
        has_ids = {name.casefold() for name in before} <= {name.casefold() for name in ids}
        if is_ours and (has_ids or (len(before) == 1 and set(after) - {"source"})):
            return PREDICTIONS
    names = "".join(f"{name}\n" for name in header)
    return next((kind for kind, form in _HEADERS.items() if form.fullmatch(names)), None)


def id_columns(path: Path) -> list[str]:
    """The columns before "prediction" in a table of predictions."""
    header = _header(path)
    return header[: header.index("prediction")] if "prediction" in header else []


def _header(path: Path) -> list[str]:
    """The column names of a file such as `write_table` writes. Empty for any other file."""
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return _parquet_header(path)
    with suppress(gzip.BadGzipFile, EOFError, zlib.error, UnicodeDecodeError, csv.Error):
        with gzip.open(path) if magic.startswith(b"\x1f\x8b") else path.open("rb") as table:
            line = table.readline(_OPENING_BYTES).decode()
        readings = (next(csv.reader(io.StringIO(line), delimiter=sep), []) for sep in ",\t")
        return max(readings, key=len)
    return []


def _parquet_header(path: Path) -> list[str]:
    import duckdb

    with suppress(duckdb.Error), duckdb.connect() as database:
        pattern = glob.escape(str(path.absolute()))
        found = database.execute("SELECT name FROM parquet_schema(?)", [pattern]).fetchall()
        return [name for (name,) in found[1:]]
    return []
