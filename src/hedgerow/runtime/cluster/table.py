"""A site's table on its cluster: jobs on its shards, and prediction on its partitions."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import KIND_WORDS, are_compatible
from hedgerow.data.parsing import Marks
from hedgerow.data.read import read_table
from hedgerow.data.source import Source
from hedgerow.data.study import Study
from hedgerow.data.table import Column, Kind, Table, TableMetadata, Unreadable, fold
from hedgerow.disclosure.scope import Scope
from hedgerow.errors import DataError, SettingError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.job import Job
from hedgerow.privacy.releases import Releases
from hedgerow.protocols.horizontal.regression import LinearJob
from hedgerow.runtime.cluster import driver
from hedgerow.runtime.cluster.connection import (
    Cluster,
    ClusterError,
    current_cluster,
    divide,
    inputs,
    is_on_cluster,
    read_group,
)
from hedgerow.runtime.cluster.driver import RemoteShard, call_each
from hedgerow.runtime.cluster.worker import Failure, ReadPlan, ShardSummary
from hedgerow.runtime.policy import Policy
from hedgerow.runtime.registry import spec_of
from hedgerow.runtime.sources import LoadedTable

_COVERED = (
    "The site's table is on Dask, which covers joint boosting, joint forests, linear models, "
    "k-means, evaluation and statistics, for sites with the same columns and with no epsilon. "
    "For this job, read the table without Dask."
)
Predict = Callable[[Table], NDArray[Any]]
_POLL_SECONDS = 0.5


class _RemoteColumn(Column):
    """Only its kind is here, so nothing can quietly compute on no rows."""

    def __init__(self, kind: Kind, n_rows: int) -> None:
        vars(self).update(kind=kind, levels=(), _n_rows=n_rows)

    @property
    def values(self) -> NDArray[Any]:
        raise SettingError(_COVERED)

    @property
    def n_rows(self) -> int:
        return vars(self)["_n_rows"]


class ShardedTable(Table):
    """The columns' names and kinds are here, and the rows are on the workers."""

    def __init__(self, shards: Sequence[RemoteShard]) -> None:
        summaries = {shard: found for shard in shards if (found := shard.summary()).columns}
        if not summaries:
            raise DataError("The table has no rows of data. Check the filter that made it.")
        n_rows = sum(summary.n_rows for summary in summaries.values())
        super().__init__(_merged_columns(list(summaries.values()), n_rows), n_rows)
        self.metadata = TableMetadata(replaced=next(iter(summaries.values())).replaced)
        # `keep` may have emptied some. If it has emptied all, one still takes part.
        self._shards = [shard for shard, s in summaries.items() if s.n_rows] or [*summaries][:1]

    def serve(
        self,
        job: Job,
        coordinator: SiteChannel,
        scope: Scope,
        secret: bytes,
        releases: Releases | None = None,
    ) -> Any:
        return driver.serve(job, self._shards, coordinator, scope, secret, releases)

    def each(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return call_each(self._shards, function, arguments)


def each_shard(table: Table, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """`function(rows, *arguments)` where the rows are: on each worker, or once in this process."""
    if isinstance(table, ShardedTable):
        return table.each(function, *arguments)
    return [function(table, *arguments)]


class ClusterTable(LoadedTable):
    """Its shards stay on the workers from job to job, until they must be read again."""

    def __init__(
        self, source: object, policy: Policy | None, cluster: Cluster, study: Study | None = None
    ) -> None:
        if policy and policy.randomise:
            raise SettingError(
                "A policy with [randomise] does not go with Dask, since the site must keep an "
                "answer for every cell. Read the table without Dask."
            )
        super().__init__(source, policy, study=study)
        self._cluster = cluster

    def admit(self, job: Job) -> None:
        if not spec_of(job).on_dask:
            raise SettingError(_COVERED)
        if isinstance(job, LinearJob) and job.settings.stratify:
            raise SettingError(
                "The site's table is on Dask, and stratified Cox regression needs its rows in one "
                "place. Leave out --stratify, or set stratify=False."
            )
        if isinstance(job, LinearJob) and job.settings.random_intercept:
            raise SettingError(
                "The site's table is on Dask, and a random intercept needs its rows in one place."
            )

    def _read(self, as_text: Collection[str], marks: Marks | None) -> ShardedTable:
        self._table = None  # which frees the workers' memory first
        workers = self._cluster.workers()
        plan = ReadPlan(
            self._preparation, self.study, tuple(as_text), Source(self._settled_source()).of(None)
        )
        self._cluster.check_versions()
        pairs = zip(workers, divide(self._source, len(workers)), strict=False)
        return ShardedTable([RemoteShard(self._cluster, *pair, plan) for pair in pairs])


def cluster_table(
    source: object, policy: Policy | None, dask: Any = None, study: Study | None = None
) -> ClusterTable | None:
    """None for a table that the site reads itself. `dask` is a `Cluster`, or what names one."""
    if dask is None and not is_on_cluster(source):
        return None
    if not isinstance(dask, Cluster):
        dask = current_cluster() if dask is None else Cluster(dask)
    return ClusterTable(source, policy, dask, study)


def _merged_columns(
    summaries: Sequence[ShardSummary], n_rows: int
) -> dict[str, Column | Unreadable]:
    folded = [{fold(name): kind for name, kind in summary.columns.items()} for summary in summaries]
    for columns in folded:
        if odd := columns.keys() ^ folded[0].keys():
            raise DataError(
                "The table's partitions do not all have the same columns.",
                private=f"(They differ in {min(odd)!r}.)",
            )
    return {
        name: _merged([columns[fold(name)] for columns in folded], n_rows)
        for name in summaries[0].columns
    }


def _merged(by_shard: Sequence[Kind | Unreadable], n_rows: int) -> Column | Unreadable:
    if faults := [kind for kind in by_shard if isinstance(kind, Unreadable)]:
        return faults[0]
    kinds = sorted({kind for kind in by_shard if isinstance(kind, str) and kind != "empty"})
    if not all(are_compatible(kinds[0], kind) for kind in kinds):
        return Unreadable(
            f"holds {KIND_WORDS[kinds[0]]} in some of the table's partitions, and "
            f"{KIND_WORDS[kinds[-1]]} in others. Write them alike, drop it, or declare it "
            "categorical."
        )
    return _RemoteColumn(kinds[-1] if kinds else "empty", n_rows)  # "number" comes after "boolean"


class _Prediction:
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
    """Predictions in the order of the rows, a partition at a time. Only they leave the workers.
    These are plain tasks, which Dask repeats if a worker is lost."""
    from distributed import KilledWorker

    cluster.workers()
    cluster.check_versions()
    client, groups = cluster.client, divide(source)
    # As a task of its own, the model travels to each worker once.
    job = client.submit(_Prediction, predict, tuple(as_text), Source(source).of(None), pure=False)
    tasks = [
        client.submit(_Prediction.run, job, parts, pure=False) for parts in inputs(client, groups)
    ]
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
