"""The number of ids that all sites have. No site learns which they are.

Two sites alone count on secret shares. A third party counts the sites' tokens, and tells them only
the answer. Where the floor binds, a count that is within the floor of an earlier answer is given as
that answer. A refusal in its place would itself tell that an added id is common.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated

from msgspec import Meta

from hedgerow.data.ids import canonical_ids
from hedgerow.data.table import Table
from hedgerow.errors import SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.federation.job import Demands, Hooks, Vault
from hedgerow.federation.messages import Message, require
from hedgerow.models.vertical.label_led import TwoParty
from hedgerow.protocols.vertical import alignment
from hedgerow.protocols.vertical.alignment import MAX_IDS, Overlap, require_common
from hedgerow.protocols.vertical.job import VerticalJob
from hedgerow.protocols.vertical.label_led import matching
from hedgerow.protocols.vertical.label_led.link import Link, relay

Count = Annotated[int, Meta(ge=0, le=MAX_IDS)]


class OverlapJob(VerticalJob, kw_only=True):
    settings: None = None
    protocol: TwoParty | None = None

    def demands(self, columns: Sequence[str]) -> Demands:
        return Demands("train", self.id_columns, strategy=strategy_of(self.protocol))


class EarlierAnswers(Message):
    counts: Annotated[list[Count], Meta(max_length=10_000)]


class OverlapCount(Message):
    """How many ids the sites share.

    Attributes
    ----------
    common : int
        The number of ids that every site has.
    ids : dict of str to int
        The number of distinct ids at each site.
    notes : list of str
        Such as that `common` is an earlier answer, and so may not be exact.
    """

    common: Count
    ids: dict[str, Count]
    notes: list[str] = []  # noqa: RUF012


def strategy_of(protocol: TwoParty | None) -> str:
    return protocol.name if protocol else "sealed"


def coordinate(job: OverlapJob, sites: CoordinatorChannel, hooks: Hooks) -> OverlapCount:
    _check_sites(job, sites.names)
    if job.protocol:
        return relay(sites, sites.names[0], hooks, OverlapCount)
    found = alignment.intersection(sites)[1]
    earlier = [n for told in sites.gather(EarlierAnswers).values() for n in told.counts]
    common = _answer(
        sites.floor, earlier, lambda least: found.common >= least, lambda: found.common
    )
    sites.broadcast(answer := OverlapCount(common, found.ids))
    return answer


def serve(job: OverlapJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    _check_sites(job, names := coordinator.names)
    floor, ids = coordinator.floor, canonical_ids(table, job.id_columns).distinct()
    earlier = EarlierAnswers(vault.releases.overlaps(names))
    if job.protocol:
        link = Link(coordinator, names[0])
        rows, (pair,) = matching.begin(link, ids, floor)
        vault.releases.starts_afresh()  # the other's list may be new at each attempt
        pair.send(earlier)
        earlier = EarlierAnswers(earlier.counts + pair.receive(EarlierAnswers).counts)
        counter = pair.cardinality()
        count = counter.count()
        common = _answer(
            floor, earlier.counts, lambda n: counter.at_least(count, n), lambda: counter.open(count)
        )
        sizes = {coordinator.name: len(rows), pair.name: pair.n_theirs}
        require(common <= MAX_IDS, "more ids are common than a site may have")
        answer = OverlapCount(common, {name: sizes[name] for name in names})
    else:
        alignment.send_tokens(coordinator, ids, floor)
        vault.releases.starts_afresh()
        coordinator.send(earlier)
        answer = coordinator.receive(OverlapCount)
        require(list(answer.ids) == names, "the answer is for other sites")
    vault.releases.overlaps(names, answer.common)
    if job.protocol and coordinator.name == names[0]:
        coordinator.send(answer)
    coordinator.notes += Overlap(answer.common, answer.ids).remarks()
    if floor.protects_rows and answer.common in earlier.counts:
        coordinator.notes.append(
            f"The count is within {floor.rows - 1} of an earlier answer, which is given again."
        )


def _answer(
    floor: Floor, earlier: Iterable[int], at_least: Callable[[int], bool], exact: Callable[[], int]
) -> int:
    """The answer settles every comparison that is made on the way to it."""
    if not floor.protects_rows:
        return exact()
    if not at_least(floor.rows):
        require_common(floor, 0)
    nearest = next((n for n in sorted(set(earlier)) if not at_least(n + floor.rows)), None)
    return nearest if nearest and at_least(max(nearest - floor.rows + 1, 0)) else exact()


def _check_sites(job: OverlapJob, names: Sequence[str]) -> None:
    if len(names) < 2:
        raise SettingError("Matching rows by id needs two sites or more.")
    if job.protocol and len(names) > 2:
        raise SettingError(
            f"With no third party, ids are counted between two sites, and there are {len(names)}. "
            "Count with each partner, or use the protocol 'sealed' and a third party."
        )
