"""Each column's information value. The label holder learns those values, and no bin or count.

After matching, each partner bins its columns. Ring-LWE histograms give it and the label holder
shares of each bin's positives, from which `mpc.information` works out the values. Every column has
the same number of bins, some of them empty. The coordinator relays, and gets the result.
"""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from hedgerow.crypto.rlwe import Public
from hedgerow.data.fingerprint import mix_each, salt
from hedgerow.data.table import Table
from hedgerow.disclosure.bins import merging_notes, own_bins
from hedgerow.errors import DataError, PolicyError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Vault
from hedgerow.federation.messages import Message, require
from hedgerow.models.trees.binning import bin_rows
from hedgerow.models.vertical.label_led import TwoParty
from hedgerow.mpc.histogram import SharedHistograms
from hedgerow.mpc.information import information_values, shared_information_values
from hedgerow.mpc.ot_gates import split_fields
from hedgerow.mpc.rings import batches, words
from hedgerow.mpc.two_party import TwoPartyEngine
from hedgerow.protocols.vertical import alignment
from hedgerow.protocols.vertical.columns import OwnColumns, choose_features
from hedgerow.protocols.vertical.job import VerticalJob, check_rows
from hedgerow.protocols.vertical.label_led.link import Link, relay
from hedgerow.protocols.vertical.label_led.matching import intersect
from hedgerow.protocols.vertical.labels import own_target, require_variety
from hedgerow.protocols.vertical.overlap import strategy_of
from hedgerow.protocols.vertical.splitting import counted_rows

Bins = NDArray[np.uint8]  # (columns, rows)
_SLOTS = 32  # bins of a column, with one for blanks and one for rare categories
_COLUMNS_AT_ONCE = 16
_NOISE_BITS = 32  # below a count, in a histogram's word


class ScreeningJob(VerticalJob, kw_only=True):
    settings: None = None
    protocol: TwoParty | None = None
    bins: Annotated[int, Meta(ge=2, lt=_SLOTS)] = 10  # of a column of numbers, besides its blanks

    def demands(self, columns: Sequence[str]) -> Demands:
        used, strategy = self.used_columns(columns), strategy_of(self.protocol)
        return Demands("train", used, strategy=strategy, shows_ids=True)


class ColumnValue(Struct, frozen=True, forbid_unknown_fields=True):
    site: str
    column: str
    information_value: Annotated[float, Meta(ge=0)]


class ShownNames(Message):
    names: list[Annotated[str, Meta(max_length=1000)]]


class LabelsDigest(Message):
    """Under the label holder's secret, so it shows only whether the labels are an earlier job's."""

    digest: Annotated[int, Meta(ge=0)]


class Screened(Message):
    label_site: str
    rows: Annotated[int, Meta(ge=1)]
    common: Annotated[int, Meta(ge=1)]
    floor: Annotated[int, Meta(ge=1)]
    columns: list[ColumnValue]


def coordinate(job: ScreeningJob, sites: CoordinatorChannel, hooks: Hooks) -> Screened:
    holder = sites.names[alignment.assign_roles(job, sites).label_holder]
    if not job.protocol:
        alignment.match_rows(sites, sites.floor)
    return relay(sites, holder, hooks, Screened)


def serve(job: ScreeningJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    floor, site = coordinator.floor, coordinator.name
    roles = alignment.accept_roles(job, table, coordinator)
    link, ids = Link(coordinator, coordinator.names[roles.label_holder]), job.ids(table, site)
    find = alignment.find_common_rows
    rows = intersect(link, ids, floor)[0] if job.protocol else find(coordinator, ids, floor)
    vault.releases.starts_afresh()  # the labels may be new at each attempt
    check_rows(len(rows))
    alignment.remember_rows(job, table := table.take(rows), vault)
    counted = counted_rows(job, table, floor)
    names, binned = _binned(job, table, counted, coordinator)
    if not link.is_holder:
        _require_same_labels(link.receive(link.holder, LabelsDigest).digest, table, vault)
        link.send(link.holder, ShownNames(names))
        _shared_values(link.engine(), len(names), binned, np.zeros(len(rows), bool))
        return

    target = own_target(job, table, floor)
    if target.task != "binary":
        raise DataError(f"Information values need a label of two classes, unlike {target.name!r}.")
    is_positive = target.labels(table) == 1
    if floor.binds:
        require_variety(floor, target, is_positive.astype(float), counted.astype(float))
    link.broadcast(LabelsDigest(_digest(table, is_positive) if floor.protects_rows else 0))
    own = information_values(np.stack([_sizes(binned[:, is_positive == k]) for k in (0, 1)]))
    values = {site: (names, own)}
    for partner in link.partners:
        theirs = link.receive(partner, ShownNames).names
        n_columns = len(roles.columns[coordinator.names.index(partner)])
        require(len(theirs) == n_columns, "a partner has named other columns than it offered")
        values[partner] = theirs, _shared_values(link.engine(partner), n_columns, None, is_positive)
    columns = [
        ColumnValue(owner, name, round(value, 4))
        for owner, (shown, found) in values.items()
        for name, value in zip(shown, found.tolist(), strict=True)
    ]
    n_ids = len(rows) - int(ids.is_repeat[rows].sum())
    coordinator.send(Screened(site, len(rows), n_ids, floor.rows, columns))


def _digest(table: Table, flags: NDArray[np.bool_] | bool) -> int:
    return int(mix_each(mix_each(table.units ^ salt("screened")) ^ flags).sum() >> np.uint64(1))


def _require_same_labels(labels: int, common: Table, vault: Vault) -> None:
    """Two labels that differ in one person give that person's weight of evidence in every column.
    A partner cannot tell how near two labels are, so it serves one on each set of rows."""
    rows = f"labels screened on {_digest(common, False)}"
    if vault.releases.parameters_left(rows, (rows, labels), 0) < 0:
        raise PolicyError(
            "Its policy refuses the job. It has screened these rows against other labels, and the "
            "two could show one person's values; min_rows_per_parameter = 0 would permit it."
        )
    vault.releases.count_parameters(rows, (rows, labels), 1, common.n_rows)


def _binned(
    job: ScreeningJob, table: Table, counted: NDArray[np.bool_], coordinator: SiteChannel
) -> tuple[list[str], Bins]:
    """This site's features, by the names that it shows, in bins that each reach the floor."""
    assert job.own_names
    floor, kinds = coordinator.floor.rows, alignment.feature_kinds(job, table, coordinator.name)
    if not (features := choose_features(table, kinds, _SLOTS, floor)):
        return [], np.empty((0, table.n_rows), np.uint8)
    encoded = OwnColumns(features, table).encoded
    bins = [
        own_bins(feature, column[counted], job.bins + 1, floor)
        for feature, column in zip(features, encoded, strict=True)
    ]
    if merging_notes(features, bins, floor):
        coordinator.notes.append(
            f"Site {coordinator.name!r} has merged categories or blanks of under {floor} rows, or "
            f"all but the {_SLOTS - 2} commonest categories. A column with one bin has the value 0."
        )
    binned = bin_rows(encoded, bins)
    coordinator._observe("own", ("bins", dict(zip(kinds, binned, strict=True))))
    shown = job.own_names.shown  # a site that coordinates tells only itself
    return [name if coordinator.coordinates else shown[name] for name in kinds], binned


def _sizes(binned: Bins) -> NDArray[np.int64]:
    sizes = [np.bincount(column, minlength=_SLOTS) for column in binned]
    return np.array(sizes, np.int64).reshape(-1, _SLOTS)


def _shared_values(
    engine: TwoPartyEngine, n_columns: int, binned: Bins | None, is_positive: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """The partner gives its bins, and the label holder its labels."""
    n_rows, values = len(is_positive), np.zeros(n_columns)
    totals = np.maximum(np.bincount(is_positive, minlength=2), 1).tolist()
    for some in batches(n_columns, _COLUMNS_AT_ONCE):
        own = np.empty((0, n_rows), np.uint8) if binned is None else binned[some]
        public = Public(engine.common_stream().draw(2).tobytes(), n_rows)
        sizes = [np.zeros(0, np.int64), np.full(some.stop - some.start, _SLOTS)]
        histograms = SharedHistograms(engine, public, sizes, np.ascontiguousarray(own.T))
        (noisy,) = histograms.query(words(is_positive[None] * 2**_NOISE_BITS), reusable=False)
        raised = noisy.sums + engine.constant(np.uint64(1 << _NOISE_BITS - 2))
        positives = split_fields(engine, raised, [_NOISE_BITS, 64 - _NOISE_BITS], [0, 64])[1]
        positives = positives.reshape(-1, _SLOTS)
        negatives = -positives if binned is None else words(_sizes(own)) - positives
        values[some] = shared_information_values(engine, np.stack([negatives, positives]), totals)
    return values
