"""What a statistic must define. To add one, put a subclass in a module of this package."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import msgspec

from hedgerow.data.roles import Named
from hedgerow.data.schema import Schema
from hedgerow.data.table import Kind, Table
from hedgerow.errors import SettingError, escaped
from hedgerow.federation.channel import SiteChannel
from hedgerow.protocols.horizontal.dp.aggregator import GaussianMechanism, NoisyAggregator


class Statistic(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    """A statistic's parameters, which travel in the job, and its exact and private algorithms.

    The job does the rest: it meets each site's study, policy and quotas, lines up the columns, runs
    on Dask, and opens the privacy ledger.
    """

    result_type: ClassVar[type]  # of `compute`, as the coordinator decodes it

    @property
    def named_columns(self) -> Sequence[str]:
        """The only columns that it uses. If it names none, it gets all that the job may see."""
        return ()

    @property
    def named(self) -> Named:
        """The columns that it gives a role, which the study must declare."""
        return []

    def at_site(self, declared_groups: tuple[str, ...], is_subset: bool) -> Self:
        """The statistic, completed from the site's study and the job."""
        return self

    def compute(
        self, table: Table, kinds: Mapping[str, Kind], coordinator: SiteChannel, thin: Sequence[str]
    ) -> Any:
        """The exact statistic, which every site works out alike from hidden totals. The result is
        all that the coordinator learns, so this applies its disclosure control.

        `table` may be one shard of a site's rows, so it must go into nothing but sums. In the
        `thin` columns, the job's subset differs from another declared set by only a few values.
        """
        raise NotImplementedError

    def check_schema(self, schema: Schema) -> None:
        """Refuse a private job before any site pays for it. A statistic with a private form
        overrides this and the two methods below."""
        raise SettingError("This statistic cannot be computed under an epsilon.")

    def coordinate_private(self, aggregator: NoisyAggregator) -> Any:
        """The differentially private statistic, from noisy totals."""
        raise NotImplementedError

    def serve_private(self, mechanism: GaussianMechanism) -> None:
        """A site's side of `coordinate_private`."""
        raise NotImplementedError


def as_text(lines: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    """A result's table and notes, as Python prints them."""
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    table = [
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for label, *cells in lines
    ]
    return escaped("\n".join([*table, *notes]))
