"""Reading data frames and their series.

pandas is read directly, because Narwhals refuses its duplicate labels and cannot see inside its
object columns. Every other library goes through Narwhals.
"""

import sys
from decimal import Decimal
from operator import attrgetter
from typing import Any

import numpy as np

from hedgerow.data.reading.arrays import from_array, from_categories, from_objects, unsupported
from hedgerow.data.reading.asked import Asked, How
from hedgerow.data.reading.header import assemble, check_width
from hedgerow.data.table import Column, Table, Unreadable
from hedgerow.errors import DataError

_PYTHON_NUMBER = r"-?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:e[+-][0-9]{1,3})?|inf)"  # not 007


def read_frame(source: Any, asked: Asked) -> Table | None:
    """None if `source` is not a data frame."""
    dask: Any = sys.modules.get("dask.dataframe")
    if dask and isinstance(source, dask.DataFrame):
        return read_frame(with_own_types(source.compute()), asked)
    if _is_pandas(source, "DataFrame"):
        check_width(source.shape[1])
        names = [name if isinstance(name, str) else f"x{i}" for i, name in enumerate(source)]
        columns = [
            _from_pandas(series, asked.of(name))
            for name, (_, series) in zip(names, source.items(), strict=True)
        ]
        return assemble(names, columns, len(source), asked)

    import narwhals as nw

    try:
        frame = nw.from_native(source, pass_through=True)
    except nw.exceptions.DuplicateError:
        raise DataError("More than one column has the same name. Rename all but one.") from None
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, nw.DataFrame):
        return None
    if frame.implementation.is_pandas():
        return read_frame(frame.to_native(), asked)
    check_width(len(frame.columns))
    columns = [_from_narwhals(s, asked.of(s.name)) for s in frame.iter_columns()]
    return assemble(frame.columns, columns, len(frame), asked)


def with_own_types(frame: Any) -> Any:
    """Dask turns a pandas column of objects into strings, even if they were numbers."""
    frame = frame.copy(deep=False)
    for place, (_, series) in enumerate(frame.items()):
        if series.dtype == "string" and len(cells := series.dropna()):
            if cells.str.fullmatch(_PYTHON_NUMBER).all():
                cast: Any = Decimal  # which keeps every digit of an id
            elif cells.isin(["True", "False"]).all():
                cast = "True".__eq__
            else:
                continue
            values = series.to_numpy(object, na_value=None)
            frame.isetitem(place, np.array([its and cast(its) for its in values], object))
    return frame


def read_series(source: Any, how: How) -> Column | Unreadable | None:
    """None if `source` is not a series."""
    if _is_pandas(source, "Series", "Index", "api.extensions.ExtensionArray"):
        return _from_pandas(sys.modules["pandas"].Series(source, copy=False), how)

    import narwhals as nw

    if (pyarrow := sys.modules.get("pyarrow")) and isinstance(source, pyarrow.Array):
        source = pyarrow.chunked_array([source])
    series = nw.from_native(source, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return None
    if series.implementation.is_pandas():
        return _from_pandas(series.to_native(), how)
    return _from_narwhals(series, how)


def _is_pandas(source: Any, *class_names: str) -> bool:
    pandas = sys.modules.get("pandas")  # if it is not imported, `source` cannot be from it
    return pandas is not None and isinstance(source, attrgetter(*class_names)(pandas))


def _from_pandas(series: Any, how: How) -> Column | Unreadable:
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return from_array(series.to_numpy(), how)
    if dtype.name.startswith(("category", "dictionary")):  # the second is PyArrow's
        return from_categories(series.astype(object).tolist(), how)
    if dtype.name.startswith("period"):
        return _from_pandas(series.dt.to_timestamp(), how)
    if getattr(dtype, "tz", None):
        return _from_pandas(series.dt.tz_convert(None), how)
    if dtype.name.startswith("Sparse"):
        return _from_pandas(series.sparse.to_dense(), how)
    if dtype.kind in "biuf":
        filled = series.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0).item())
        return from_array(np.ma.array(filled, mask=series.isna().to_numpy()), how)
    return from_objects(series.to_numpy(object, na_value=None).tolist(), how)


def _from_narwhals(series: Any, how: How) -> Column | Unreadable:
    import narwhals as nw

    dtype = series.dtype
    if dtype.is_nested():
        return unsupported(str(dtype))
    if dtype in (nw.Categorical, nw.Enum):
        return from_categories(series.to_list(), how)
    if dtype == nw.Datetime and dtype.time_zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    if dtype.is_float() or dtype in (nw.Date, nw.Datetime, nw.Duration):
        return from_array(series.to_numpy(), how)
    if dtype == nw.Boolean or (dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)):
        filled = series.fill_null(False if dtype == nw.Boolean else 0).to_numpy()
        return from_array(np.ma.array(filled, mask=series.is_null().to_numpy()), how)
    return from_objects(series.to_list(), how)
