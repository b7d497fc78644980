"""What every site does around either protocol: match rows, keep a checkpoint, store its part."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

import msgspec

from hedgerow.data.table import Table
from hedgerow.errors import ProtocolError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.job import Vault
from hedgerow.federation.messages import Message, Token, require
from hedgerow.models.rounds import EarlyStopping
from hedgerow.models.trees.candidates import Layout
from hedgerow.models.vertical.label_led import SCORE_BITS, LabelLedOutline, LabelLedPart
from hedgerow.models.vertical.sealed import Label, NodeOwners, Split, TreeRecord, part_name
from hedgerow.protocols.vertical.alignment import SiteRoles, feature_kinds, remember_rows
from hedgerow.protocols.vertical.columns import OwnColumns, choose_features
from hedgerow.protocols.vertical.job import (
    SiteCheckpoint,
    check_rows,
    checkpoint_name,
    table_checksum,
)
from hedgerow.protocols.vertical.label_led.job import LabelLedJob
from hedgerow.protocols.vertical.label_led.link import Link
from hedgerow.protocols.vertical.label_led.matching import intersect
from hedgerow.protocols.vertical.points import count_stumps

OutputCount = Annotated[int, msgspec.Meta(ge=1, le=256)]


class Finish(Message):
    """The label holder's last message: the model's name, and the trees that it keeps."""

    name: Token
    n_outputs: OutputCount
    trees: list[NodeOwners]


class Checkpoint(SiteCheckpoint, frozen=True):
    """A site's state after some rounds. Only the label holder has the fields after `splits`."""

    FORMAT: ClassVar[str] = "two-party checkpoint"

    splits: tuple[dict[int, Split], ...] = ()  # the site's own, by tree and node
    trees: tuple[TreeRecord, ...] = ()
    totals: bytes = b""  # of each row's leaves so far, in the order of the site's own table
    stopping: EarlyStopping = msgspec.field(default=EarlyStopping(), name="judge")
    metrics: dict[str, float] = msgspec.field(default_factory=dict)  # of the best round


class Training:
    """One site's context for a run. Making it runs the private set intersection.

    `table` has the common rows in the order that all sites share, and `rows` their places in the
    site's own table. Only the label holder has the `overlap`.
    """

    def __init__(
        self,
        job: LabelLedJob,
        site_roles: SiteRoles,
        run: str,
        table: Table,
        coordinator: SiteChannel,
        vault: Vault,
    ) -> None:
        self.job, self.site_roles, self.vault, self._run = job, site_roles, vault, run
        self.coordinator, self.floor = coordinator, coordinator.floor
        self.link = Link(coordinator, coordinator.names[site_roles.label_holder])
        self.public_columns = dict(zip(coordinator.names, site_roles.columns, strict=True))
        ids = job.ids(table, coordinator.name)
        self.rows, self.overlap = intersect(self.link, ids, self.floor)
        self.table = table.take(self.rows)
        remember_rows(job, self.table, vault)
        count_stumps(job, self.table, vault)

    def layout(self, sites: Sequence[str]) -> Layout:
        """Of a histogram of these sites' columns, in this order."""
        if columns := [column for site in sites for column in self.public_columns[site]]:
            return SiteRoles(0, [columns]).layout(self.job.settings.max_bins)
        return Layout([], [], [], [])

    def restore(self) -> Checkpoint:
        """The state of an interrupted run, or else that of a new one."""
        job, table = self.job, self.table
        check_rows(table.n_rows)
        checksum = table_checksum(table, job.used_columns(table.names))
        if state := Checkpoint.recall(self.vault, self._run, checksum):
            return state
        kinds = feature_kinds(job, table, self.coordinator.name)
        features = choose_features(table, kinds, job.settings.max_bins, self.floor.rows)
        return Checkpoint(checksum, features)

    def save(self, state: Checkpoint) -> None:
        self.vault.put(checkpoint_name(self._run), state)

    def store_part(
        self, finish: Finish, state: Checkpoint, label: Label | None = None
    ) -> LabelLedOutline:
        """Store this site's part of the finished model, and discard its checkpoint."""
        job, trees, name = self.job, finish.trees, part_name(finish.name)
        splits = (state.splits + ({},) * len(trees))[: len(trees)]
        columns = OwnColumns(state.features, self.table)
        require(self.vault.get(name, LabelLedPart) is None, "another model has that name")
        leaves = [[0] * tree.count(-1) for tree in trees]
        if label:
            leaves = [[leaf % 2**64 for leaf in tree.leaves] for tree in state.trees[: len(trees)]]
        try:
            outline = LabelLedOutline(
                name=finish.name,
                sites=self.coordinator.names,
                label_holder=self.site_roles.label_holder,
                id_columns=job.id_columns,
                roles=job.roles,
                settings=job.settings,
                n_outputs=finish.n_outputs,
                score_bits=SCORE_BITS,
                trees=trees,
                protocol=job.protocol,
            )
            part = LabelLedPart(
                outline=outline,
                site=self.coordinator.name,
                features=state.features,
                splits=list(splits),
                leaf_shares=leaves,
                label=label,
                n_varying=columns.n_varying(splits),
                distinct=columns.varying(splits),
                entropy=round(columns.entropy(splits), 1),
                lineage=self.site_roles.lineage(job),
            )
        except ValueError:
            raise ProtocolError("The finished model does not fit this site's splits.") from None
        require(0 < outline.n_rounds <= job.settings.n_estimators, "the model has other rounds")
        self.vault.put(name, part)
        self.vault.discard(checkpoint_name(self._run))
        return outline
