"""Predicting on a cluster, a partition at a time. Only the predictions leave the workers."""

from collections.abc import Callable, Collection
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.read import read_table
from hedgerow.data.source import Source
from hedgerow.data.table import Table
from hedgerow.errors import DataError
from hedgerow.runtime.cluster.connection import Cluster, ClusterError
from hedgerow.runtime.cluster.partitions import divide, inputs, read_group
from hedgerow.runtime.cluster.turns import Failure

Predict = Callable[[Table], NDArray[Any]]
_POLL_SECONDS = 0.5


class _Job:
    def __init__(self, predict: Predict, as_text: Collection[str], declarations: Source) -> None:
        self._predict, self._as_text, self._declarations = predict, as_text, declarations

    def _read(self, source: object) -> Table:
        return read_table(self._declarations.of(source), as_text=self._as_text)

    def run(self, parts: Any) -> NDArray[Any] | Failure | None:
        try:
            table = read_group(parts, self._read)
            return None if table is None else self._predict(table)
        except Exception as error:
            return Failure.of(error)


def predict_on(
    cluster: Cluster, source: object, predict: Predict, as_text: Collection[str]
) -> NDArray[Any]:
    """In the order of the rows. These are plain tasks, which Dask repeats if a worker is lost."""
    from distributed import KilledWorker

    cluster.workers()
    cluster.check_versions()
    client, groups = cluster.client, divide(source)
    # As a task of its own, the model travels to each worker once.
    job = client.submit(_Job, predict, tuple(as_text), Source(source).of(None), pure=False)
    tasks = [client.submit(_Job.run, job, parts, pure=False) for parts in inputs(client, groups)]
    try:
        results = [_result(task, cluster) for task in tasks]
    except KilledWorker:
        raise ClusterError("Dask's workers keep being lost. Use smaller partitions.") from None
    except CancelledError:
        raise ClusterError("The Dask scheduler was lost. Predict again.") from None
    for group, result in zip(groups, results, strict=True):
        if isinstance(result, Failure):
            raise result.error(group.description)
    if not (pieces := [result for result in results if result is not None]):
        raise DataError("The table has no rows of data. Check the filter that made it.")
    return np.concatenate(pieces)


def _result(task: Any, cluster: Cluster) -> Any:
    """Left to itself, Dask would wait for ever on a cluster that has lost all its workers."""
    while not task.done():
        with suppress(TimeoutError):
            task.exception(_POLL_SECONDS)
        if not task.done():
            cluster.workers()
    return task.result()
