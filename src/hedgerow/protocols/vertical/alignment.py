"""The start of every vertical job: the sites' roles, and the alignment of their rows.

Roles. The sites say who holds the label, and the kinds of their columns. No name or value is sent.

Rows. A server-aided private set intersection finds the ids that all sites have. Sites send sorted
pseudorandom tokens of their ids under a key that only they have, and the coordinator tells each
which of its tokens are common. For training, it first holds their number against the floor.

Repeats. A label holder's ids may repeat. It matches each once, and then tells its partners how many
rows each common id has. They repeat their own rows as often.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.psi import SortedTokens, intersect, tokenise
from hedgerow.data.fingerprint import fingerprints, mix_each
from hedgerow.data.ids import Ids
from hedgerow.data.roles import without
from hedgerow.data.table import Kind, Table, fold
from hedgerow.disclosure.floor import effective_rows
from hedgerow.errors import DataError, PolicyError, SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.federation.job import Vault
from hedgerow.federation.messages import Array, Message, encode, expect, require
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.models.trees.binning import Bins
from hedgerow.models.trees.candidates import Layout
from hedgerow.mpc.rings import pack, unpack
from hedgerow.protocols.vertical.job import MAX_BUCKETS, VerticalJob

# All that others know of a column: whether it is categorical, and its monotone constraint.
PublicColumn = tuple[bool, Literal[-1, 0, 1]]
# That a site has repeated ids, or consents to another's. It is left out otherwise.
Repeats = Literal["has", "takes"] | msgspec.UnsetType
Indices = NDArray[np.int64]
Digest = Annotated[bytes, msgspec.Meta(max_length=32)]
_DECLARED = "A site with a study holds only the labels that it declares."
MAX_IDS = 50_000_000  # at one site; their tokens must fit one message
NO_FLOOR = Floor()  # marks scoring, which may be of one person whom a partner lacks
SPELLING = (
    "Check that they write ids alike: letter case, a + and leading zeros count, unless each site's "
    "study declares the kind of id under [ids]."
)


# Roles


class Offer(Message):
    """What a site brings to a job."""

    has_label: bool
    kinds: Annotated[list[PublicColumn], msgspec.Meta(max_length=MAX_BUCKETS)]
    named: list[str]  # which of the columns that the job names this site has
    hash: Digest = b""  # of its table, where the floor binds


class SiteRoles(Message):
    """Which site holds the label, and what is public of each site's columns."""

    label_holder: int
    columns: list[list[PublicColumn]]  # by site
    hashes: tuple[Digest, ...] = ()

    def lineage(self, job: VerticalJob) -> str | msgspec.UnsetType:
        """The same for models that one job has trained on the same tables."""
        if not all(self.hashes):
            return msgspec.UNSET
        public = msgspec.structs.replace(job.for_sites(), own_names=msgspec.UNSET)
        return hashlib.sha256(encode((public, self.hashes))).hexdigest()[:32]

    def layout(self, n_bins: int) -> Layout:
        """Of all the sites' columns. Every one has all the bins, so that its size says nothing."""
        is_categorical, signs = zip(*(c for own in self.columns for c in own), strict=True)
        owners = np.repeat(range(len(self.columns)), [len(own) for own in self.columns])
        bins = [Bins((0.0,) * (n_bins - 2), has_missing=True)] * len(owners)
        return Layout(bins, is_categorical, signs, range(len(owners)), owners)


def assign_roles(job: VerticalJob, sites: CoordinatorChannel) -> SiteRoles:
    offers = sites.gather(Offer)
    if problems := disagreements(job, offers):
        raise DataError("\n".join(problems))
    holder = [offer.has_label for offer in offers.values()].index(True)
    digests = tuple(offer.hash for offer in offers.values())
    roles = SiteRoles(holder, [offer.kinds for offer in offers.values()], digests)
    sites.broadcast(roles)
    return roles


def accept_roles(job: VerticalJob, table: Table, coordinator: SiteChannel) -> SiteRoles:
    own = offer(job, table, coordinator.name)
    if coordinator.floor.binds:
        names = job.used_columns(table.names)
        names += without(job.roles.special, names) if own.has_label else []  # even if dropped
        digest = _digest(table, [name for name in names if name in table], coordinator.floor.rows)
        own = msgspec.structs.replace(own, hash=digest)
    coordinator.send(own)
    roles = coordinator.receive(SiteRoles)
    number = coordinator.names.index(coordinator.name)
    require(
        len(roles.columns) == len(coordinator.names) > 1
        and roles.label_holder in range(len(roles.columns))
        and (roles.label_holder == number) == own.has_label
        and roles.columns[number] == own.kinds
        and roles.hashes[number : number + 1] == (own.hash,)
        and 0 < max(map(len, roles.columns)) * job.n_bins <= MAX_BUCKETS,
        "the roles are not what the sites offered",
    )
    return roles


def _digest(table: Table, names: list[str], floor: int) -> bytes:
    """Under the site's secret units, so that it shows only whether the table is an earlier one."""
    hashes = table.units ^ fingerprints(table, names)
    for name in sorted(names):
        if table[name].kind != "text":  # fingerprints have only a float32's digits
            hashes = mix_each(hashes) ^ table[name].values.astype(float).view(np.uint64)
    return hashlib.sha256(encode((int(mix_each(hashes).sum()), floor))).digest()


def offer(job: VerticalJob, table: Table, site: str) -> Offer:
    signs = {fold(job.column(name)): sign for name, sign in job.constraints.items()}
    columns = [
        (kind == "text", signs.get(fold(name), 0))
        for name, kind in feature_kinds(job, table, site).items()
    ]
    if any(is_text and sign for is_text, sign in columns):
        raise SettingError("A monotone constraint names a column of text.")
    if len(columns) * job.n_bins > MAX_BUCKETS:
        raise DataError(
            f"{len(columns):,} columns of {job.n_bins} bins are over the limit of "
            f"{MAX_BUCKETS:,} bins at a site. Use fewer bins, or drop columns."
        )
    known = [name for name in job.named_columns if job.column(name) in table]
    return Offer(holds_label(job, table, site), columns, known)


def holds_label(job: VerticalJob, table: Table, site: str) -> bool:
    return job.holds_label(table, site)


def feature_kinds(job: VerticalJob, table: Table, site: str) -> dict[str, Kind]:
    if job.settled_kinds is not None:
        return job.settled_kinds
    special = job.roles.special if holds_label(job, table, site) else []
    names = without(table.names, [*job.id_columns, *job.dropped, *special])
    return {name: table[name].kind for name in names}


def disagreements(job: VerticalJob, offers: Mapping[str, Offer]) -> list[str]:
    known = [name for offer in offers.values() for name in offer.named]
    problems = [f"No site has a column {name!r}." for name in without(job.named_columns, known)]
    holders = [name for name, offer in offers.items() if offer.has_label]
    if len(offers) < 2:
        problems.append("Matching rows by id needs two sites or more.")
    if not holders:
        where = f"Site {job.label_site!r} has no" if job.label_site else "No site has a"
        problems.append(f"{where} label column {job.roles.label!r}. {_DECLARED}")
    if len(holders) > 1:
        problems.append(
            f"Sites {holders[0]!r} and {holders[1]!r} both have a column {job.roles.label!r}. "
            "Say whose is the label, with --label-site (in Python, label_site=)."
        )
    if not any(offer.kinds for offer in offers.values()):
        problems.append("No columns are left to learn from.")
    return problems


# Rows


class Tokens(Message):
    tokens: Array
    repeats: Repeats = msgspec.UNSET


class Common(Message):
    is_common: Array  # a bit for each token
    repeats_at: str | msgspec.UnsetType = msgspec.UNSET  # the site that has repeated ids


class RowsPerId(Message):
    """From that site to the others, for each common id."""

    counts: Array


class MatchedRows(Message):
    """From that site to the coordinator."""

    rows: Annotated[int, msgspec.Meta(ge=0, le=MAX_IDS)]


@dataclass(frozen=True)
class Overlap:
    """The size of the intersection, and of each site's set of ids."""

    common: int
    ids: dict[str, int]  # how many each site has
    repeated: int | msgspec.UnsetType = msgspec.UNSET  # rows of common ids, after the first of each

    @property
    def rows(self) -> int:
        return self.common + (self.repeated or 0)

    def require(self, floor: Floor) -> list[str]:
        """Returns a note, with no count, if the overlap is suspiciously small."""
        if floor is NO_FLOOR:
            return []
        require_common(floor, self.common)
        if not self.common:
            counts = ", ".join(f"{name!r} has {count:,}" for name, count in self.ids.items())
            raise DataError(
                f"The sites have 0 ids in common. {SPELLING}", private=f"Of ids, {counts}."
            )
        return self.remarks()

    def remarks(self) -> list[str]:
        if 2 * self.common >= min(self.ids.values()):
            return []
        return [f"Under half of even the smallest site's ids are in common. {SPELLING}"]


def require_common(floor: Floor, n_ids: int) -> None:
    """Of a list of ids, or of the common ones. Without it, one id would be a test of membership."""
    if floor.binds and n_ids < floor.rows:
        raise PolicyError(
            f"The job needs at least {floor.rows} ids that every site has. {SPELLING} Bring "
            "more rows, or ask the sites for a lower min_leaf."
        )


def own_tokens(key: bytes, ids: Ids, floor: Floor, limit: int = MAX_IDS) -> SortedTokens:
    """Of each distinct id, with its first row."""
    if len(ids) > limit:
        raise DataError(f"The table has more rows than the limit of {limit:,}.")
    ids.refuse_repeats()
    distinct = ids.distinct()
    tokens = tokenise(key, distinct.data, distinct.offsets)
    require_common(floor, len(tokens.rows))
    return tokens


def stand_on_repeats(coordinator: SiteChannel, ids: Ids) -> Repeats:
    if ids.is_repeat.any():
        return "has"
    return "takes" if coordinator.takes_repeats else msgspec.UNSET


def require_consent(floor: Floor, site: str, stand: Repeats) -> None:
    """Of a site, to another's repeated ids."""
    require(stand != "has", "two sites have repeated ids")
    if floor.binds and stand != "takes":
        raise PolicyError(
            f"The label holder has several rows for some ids. Site {site!r} would learn how many, "
            "and its own rows would count as often. Keep one row for each id, or give that site a "
            "policy with allow_repeated_ids = true."
        )


def every_row(ids: Ids, firsts: Indices) -> tuple[Indices, RowsPerId]:
    """At the site whose ids repeat: all the rows of these ids, one id after another."""
    places = np.full(len(ids), -1)
    places[firsts] = np.arange(len(firsts))
    rows = np.flatnonzero((places := places[ids.firsts]) >= 0)
    counts = np.bincount(places[rows], minlength=len(firsts)).astype(np.uint32)
    return rows[np.argsort(places[rows], kind="stable")], RowsPerId(counts)


def repeated(rows: Indices, told: RowsPerId, floor: Floor) -> Indices:
    """At the other sites. A row that is repeated has the weight of its repeats."""
    counts = expect(told.counts, np.uint32, len(rows)).astype(np.int64)
    require(counts.all() and counts.sum() <= MAX_IDS, "an id has no rows, or too many")
    if floor.binds and effective_rows(counts.sum(), counts @ counts) < floor.rows:
        raise PolicyError(
            f"A few ids have so many rows that the job would rest on under {floor.rows} of them. "
            "Keep fewer rows for each id."
        )
    return rows.repeat(counts)


def intersection(sites: CoordinatorChannel) -> tuple[dict[str, Common], Overlap]:
    """What each site would be told of its tokens."""
    sent = sites.gather(Tokens, MAX_MESSAGE_BYTES)
    repeats_at = next((name for name in sent if sent[name].repeats == "has"), None)
    for name in sent.keys() - {repeats_at} if repeats_at else ():
        require_consent(sites.floor, name, sent[name].repeats)
    positions, answers = intersect({name: own.tokens for name, own in sent.items()}), {}
    sizes = {name: len(own.tokens) for name, own in sent.items()}
    for name, common in positions.items():
        is_common = np.zeros(sizes[name], bool)
        is_common[common] = True
        answers[name] = Common(pack(is_common), repeats_at or msgspec.UNSET)
    return answers, Overlap(len(positions[sites.names[0]]), sizes)


def match_rows(sites: CoordinatorChannel, floor: Floor = NO_FLOOR) -> Overlap:
    answers, overlap = intersection(sites)
    sites.notes += overlap.require(floor)
    for name, answer in answers.items():
        sites.tell(name, answer)
    if not (repeats_at := answers[sites.names[0]].repeats_at):
        return overlap
    sites.relay(MAX_MESSAGE_BYTES)
    n_rows = sites.hear(repeats_at, MatchedRows).rows
    require(n_rows >= overlap.common, "there are fewer rows than ids")
    return Overlap(overlap.common, overlap.ids, n_rows - overlap.common)


def count_common(sites: CoordinatorChannel) -> None:
    """For a dry run, in which no site hears of the result. Goes with `send_tokens`."""
    sites.notes += intersection(sites)[1].require(sites.floor)


def send_tokens(coordinator: SiteChannel, ids: Ids, floor: Floor) -> Indices:
    """Returns the row of each token."""
    tokens, rows = own_tokens(coordinator.common_key(), ids, floor)
    coordinator.send(Tokens(tokens, stand_on_repeats(coordinator, ids)))
    return rows


def find_common_rows(coordinator: SiteChannel, ids: Ids, floor: Floor = NO_FLOOR) -> Indices:
    """This site's rows of the common ids, in an order that all sites share."""
    rows, name = send_tokens(coordinator, ids, floor), coordinator.name
    answer, stand = coordinator.receive_own(Common), stand_on_repeats(coordinator, ids)
    is_common = expect(answer.is_common, np.uint8, -(-len(rows) // 8))
    common = rows[unpack(is_common, len(rows)).view(bool)]
    require_common(floor, len(common))
    require((stand == "has") == (answer.repeats_at == name), "the wrong site has repeated ids")
    if stand == "has":
        common, counts = every_row(ids, common)
        others = [other for other in coordinator.names if other != name]
        coordinator.exchange(dict.fromkeys(others, counts), RowsPerId, [])
        coordinator.send(MatchedRows(len(common)))
    elif holder := answer.repeats_at:
        require(holder in coordinator.names, "the wrong site has repeated ids")
        require_consent(coordinator.floor, name, stand)
        heard = coordinator.exchange({}, RowsPerId, [holder], MAX_MESSAGE_BYTES)
        common = repeated(common, heard[holder], floor)
    coordinator._observe("own", ("rows", common))
    return common


def remember_rows(job: VerticalJob, common: Table, vault: Vault) -> None:
    """Before training. Jobs on nearly the same people need the consent of the site's owner."""
    if job.repeats_ids:  # one customer may have more rows than the floor
        vault.releases.check_rows(common, "with repeated ids", has_ids=True)
        common = common.take(np.unique(common.units, return_index=True)[1])
    vault.releases.check_rows(common, has_ids=True)
