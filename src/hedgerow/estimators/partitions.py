"""What estimators do with a Dask data frame, whose rows must stay on the cluster's workers."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from numbers import Real
from typing import Any, TypeVar, cast

from hedgerow.data.reading.asked import Asked
from hedgerow.data.reading.read_frames import read_frame
from hedgerow.data.source import bare
from hedgerow.data.table import Table
from hedgerow.errors import SettingError
from hedgerow.runtime.cluster.connection import current_cluster, is_dask, is_on_cluster
from hedgerow.runtime.cluster.prediction import predict_on

Method = TypeVar("Method", bound=Callable[..., Any])
STAYS_ON_CLUSTER = (
    "This would bring the whole Dask frame into one process. If it fits there, call .compute() "
    "first; if not, use map_partitions."
)


def heading(frame: Any) -> Table:
    """The frame's columns, with no rows."""
    return cast(Table, read_frame(bare(frame)._meta, Asked()))


def with_series(
    frame: Any, columns: Mapping[str, Any], name_for: Callable[[str, Any, Table], str]
) -> tuple[Any, dict[str, Any]]:
    """The frame with the label, weight and so on that were given as series, and all their names."""
    names = dict(columns)
    for role, values in columns.items():
        if is_dask(values, "Series"):
            names[role] = name_for(role, values, heading(frame))
            frame = frame.assign(**{names[role]: values})
        elif not (values is None or isinstance(values, str | Real)):
            raise SettingError(
                f"With a Dask frame, give the {role} as a column's name or a Dask series."
            )
    return frame, names


def by_partition(method: Method) -> Method:
    """For a method that gives an answer for each row: it runs where a Dask frame's rows are."""

    @wraps(method)
    def anywhere(self: Any, X: Any, *arguments: Any, **options: Any) -> Any:
        if not is_on_cluster(X):
            return method(self, X, *arguments, **options)
        on_table = partial(_call, self, method.__name__, arguments, options)
        return predict_on(current_cluster(), X, on_table, self._ordinary().text_columns)

    return cast(Method, anywhere)


def _call(estimator: Any, name: str, arguments: Any, options: Any, table: Table) -> Any:
    return getattr(estimator, name)(table, *arguments, **options)
