"""The jobs that carry any statistic: exactly, under disclosure control, or with an epsilon."""

import operator
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import UNSET, Raw, UnsetType

from hedgerow.data.deriving import subset_columns
from hedgerow.data.roles import NO_LABEL, Named, Roles, without
from hedgerow.data.table import Table
from hedgerow.errors import SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Action, Demands, Hooks, Job, Vault
from hedgerow.federation.messages import Message, decode, encode
from hedgerow.protocols.horizontal.dp.aggregator import GaussianMechanism, NoisyAggregator
from hedgerow.protocols.horizontal.dp.job import PrivateJob, job_fields, take_privacy
from hedgerow.protocols.horizontal.setup.columns import agree_on_columns, share_columns
from hedgerow.statistics.statistic import Statistic
from hedgerow.statistics.summary import ColumnSummaries

if TYPE_CHECKING:
    AnyStatistic = Statistic
else:  # a closed union: a site decodes the statistics of this package, and no others
    for _module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        import_module(f"{__package__}.{_module.name}")
    AnyStatistic = reduce(operator.or_, Statistic.__subclasses__())
_DEFAULT = ColumnSummaries()


class StatisticsJob(Job, kw_only=True):
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    # Those in which the subset differs from other sets by a few values. Each site fills them in.
    thin_columns: tuple[str, ...] = ()
    statistic: AnyStatistic | UnsetType = UNSET  # the summary of every column, if unset
    declared_groups: tuple[str, ...] | UnsetType = UNSET  # each site fills them in from its study

    def __post_init__(self) -> None:
        _check_drop(self)

    @property
    def named(self) -> Named:
        return (self.statistic or _DEFAULT).named

    @property
    def named_features(self) -> Sequence[str]:
        return [*self.categorical, *_named_columns(self)]

    def demands(self, columns: Sequence[str]) -> Demands:
        return Demands("stats", _named_columns(self) or without(columns, self.drop))

    def text_columns(self) -> Sequence[str]:
        return self.categorical


class Summarised(Message):
    summary: Raw  # of the statistic's `result_type`


def coordinate(job: StatisticsJob, sites: CoordinatorChannel, hooks: Hooks) -> Any:
    agree_on_columns(sites, job.drop)
    return decode(sites.conclusion(Summarised).summary, (job.statistic or _DEFAULT).result_type)


def serve(job: StatisticsJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    kinds = share_columns(coordinator, _used_part(job, table), job.drop)
    statistic = (job.statistic or _DEFAULT).at_site(job.declared_groups or (), bool(job.subset))
    result = statistic.compute(table, kinds, coordinator, job.thin_columns)
    coordinator.conclude(Summarised(Raw(encode(result))))


class PrivateStatisticsJob(PrivateJob, kw_only=True):
    action: ClassVar[Action] = "stats"
    statistic: AnyStatistic | UnsetType = UNSET

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_drop(self)
        if len(without(_named_columns(self), self.special)) < len(_named_columns(self)):
            raise SettingError("The person's column cannot also be one of the statistic's.")
        (self.statistic or _DEFAULT).check_schema(self.privacy.schema)

    @property
    def named_features(self) -> Sequence[str]:
        return _named_columns(self)

    def features(self, columns: Sequence[str]) -> list[str]:
        named = _named_columns(self)
        return without(super().features(columns), without(columns, named) if named else ())

    def demands(self, columns: Sequence[str]) -> Demands:
        demands, named = super().demands(columns), _named_columns(self)
        return replace(demands, columns=[*self.special, *named]) if named else demands


def coordinate_private(job: PrivateStatisticsJob, sites: CoordinatorChannel, hooks: Hooks) -> Any:
    return (job.statistic or _DEFAULT).coordinate_private(NoisyAggregator(job, sites, hooks))


def serve_private(
    job: PrivateStatisticsJob, table: Table, coordinator: SiteChannel, vault: Vault
) -> None:
    mechanism = GaussianMechanism(job, _used_part(job, table), coordinator, vault)
    (job.statistic or _DEFAULT).serve_private(mechanism)


def statistics_job(
    values: Mapping[str, Any],
    person: str | None,
    drop: tuple[str, ...],
    categorical: tuple[str, ...],
    aliases: Mapping[str, str],
    statistic: Statistic | UnsetType = UNSET,
) -> StatisticsJob | PrivateStatisticsJob:
    """Private if `values`, which are those of `Privacy` or None, have an epsilon."""
    given = {name: value for name, value in values.items() if value is not None}
    if privacy := take_privacy(given, person, aliases):
        roles = Roles(label=NO_LABEL, drop=drop, categorical=categorical)
        return PrivateStatisticsJob(
            statistic=statistic, **job_fields(privacy, roles, None, aliases)
        )
    if person is not None:
        raise SettingError(f"{aliases.get('person', 'person')} applies only with an epsilon.")
    return StatisticsJob(drop=drop, categorical=categorical, statistic=statistic)


def _named_columns(job: StatisticsJob | PrivateStatisticsJob) -> Sequence[str]:
    return (job.statistic or _DEFAULT).named_columns


def _check_drop(job: StatisticsJob | PrivateStatisticsJob) -> None:
    if job.drop and _named_columns(job):
        raise SettingError("Dropping columns does not apply to a statistic that names its own.")


def _used_part(job: StatisticsJob | PrivateStatisticsJob, table: Table) -> Table:
    """The policy has not been asked about other columns, so not even their names may leave."""
    table = table.without(*subset_columns(table))
    if not _named_columns(job):
        return table
    return table.without(*without(table.names, job.demands(table.names).columns))
