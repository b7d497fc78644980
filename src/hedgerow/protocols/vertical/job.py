"""The jobs of vertical training, and the checkpoint that a site keeps until a run ends."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec

from hedgerow.data.encoding import Feature
from hedgerow.data.fingerprint import fingerprints
from hedgerow.data.ids import Ids, canonical_ids
from hedgerow.data.roles import Fold, Named, Roles, named_roles, without
from hedgerow.data.source import IdName
from hedgerow.data.study import Study
from hedgerow.data.table import Kind, Table, fold
from hedgerow.errors import DataError, PolicyError, SettingError
from hedgerow.federation.job import Demands, Hooks, Job, Vault
from hedgerow.federation.messages import Token, require
from hedgerow.models.scorecard import model_name
from hedgerow.models.settings import AnySettings, BoostingSettings, ForestSettings
from hedgerow.models.target import WantedTask
from hedgerow.models.vertical.common import AnyPart, VerticalFile
from hedgerow.models.vertical.sealed import EnsembleStructure, NodeOwners, Part, Split, part_name

USUAL_BINS = 64  # every bin costs each partner a hint of 32 KB
USUAL_FOREST_DEPTH = 7
MAX_DEPTH = 10  # every level doubles the cost of a tree
MAX_ROWS = 10_000_000
MAX_BUCKETS = 16_384  # columns times bins, at one site
CHANGED_TABLE = (
    "The table, or the common ids, have changed since the job was interrupted. "
    "Put them back, or delete the job's checkpoint to start again."
)
IdColumns = Annotated[tuple[str, ...], msgspec.Meta(min_length=1, max_length=16)]


class OwnNames(msgspec.Struct, frozen=True):
    """A site's name, and what other parties may call each of its columns."""

    site: str
    shown: dict[str, str]  # by column

    @classmethod
    def of(cls, site: str, columns: Sequence[str], study: Study | None) -> "OwnNames":
        """Under a study, a column that it does not show goes by its number."""
        if study is None:
            return cls(site, dict(zip(columns, columns, strict=True)))
        shown = {fold(column): name for column, name in study.shown.items()}
        return cls(site, {c: shown.get(fold(c), f"column_{n}") for n, c in enumerate(columns, 1)})

    def column(self, name: str) -> str:
        """The column that `SITE.NAME` means here, or else `name`."""
        if not fold(name).startswith(prefix := fold(self.site) + "."):
            return name
        meanings = {prefix + fold(column): column for column in self.shown}
        meanings |= {prefix + fold(shown): column for column, shown in self.shown.items()}
        meanings |= {fold(column): column for column in self.shown}
        return meanings.get(fold(name), name)


class VerticalJob(Job, kw_only=True):
    """Training on sites that are matched by an id. Each kind narrows the type of `settings`.

    The label, weight, person and validation columns are the label holder's.
    """

    id_columns: IdColumns
    roles: Roles
    settings: Any
    task: WantedTask = None
    label_site: str | None = None  # needed only if several sites have a column of the label's name
    test_fold: Fold | msgspec.UnsetType = msgspec.UNSET  # left out, like the rows of `roles.test`
    own_names: OwnNames | msgspec.UnsetType = msgspec.UNSET  # each site fills it in
    n_planned: int | msgspec.UnsetType = msgspec.UNSET  # jobs, from this one, that give one result

    def __post_init__(self) -> None:
        if len(set(map(fold, self.roles.special))) < len(self.roles.special):
            raise SettingError("One column cannot have two roles, such as label and weight.")
        if not without([self.roles.label], self.id_columns):
            raise SettingError("The label cannot also be the id.")
        if self.test_fold and self.test_fold.by_site:
            raise SettingError("Sites that are matched by an id have no folds by site.")

    def at_site(self, vault: Vault) -> Self:
        """Work that the quota would stop midway would use it up for nothing."""
        if self.n_planned and (quotas := vault.releases.quotas):
            needed = vault.releases.jobs()["vertical jobs"] + self.n_planned
            if needed > quotas.max_vertical_jobs:
                raise PolicyError(
                    f"Its quota has no room for all {self.n_planned} vertical jobs, so none was "
                    f"started. Ask for fewer; max_vertical_jobs = {needed} would permit them."
                )
        return self

    def column(self, name: str) -> str:
        """A name in the job's options, as this site's table has it."""
        return self.own_names.column(name) if self.own_names else name

    @property
    def dropped(self) -> list[str]:
        return list(map(self.column, self.roles.drop))

    @property
    def repeats_ids(self) -> bool:
        """Whether the label holder may have several rows for an id, which is then the person."""
        return list(map(fold, self.id_columns)) == [fold(self.roles.person or "")]

    def holds_label(self, table: Table, site: str) -> bool:
        return self.roles.label in table and self.label_site in (None, site)

    def ids(self, table: Table, site: str) -> Ids:
        may_repeat = self.repeats_ids and self.holds_label(table, site)
        return canonical_ids(table, self.id_columns, may_repeat)

    @property
    def named(self) -> Named:
        return [*named_roles(id=self.id_columns), *self.roles.named]

    @property
    def named_features(self) -> Sequence[str]:
        return list(map(self.column, [*self.roles.categorical, *self.constraints]))

    @property
    def hides_rows(self) -> bool:
        """Whether only the label holder knows which rows train, or for how much."""
        weighs = self.roles.offset and isinstance(self.settings, BoostingSettings)
        return bool(self.roles.weight or self.roles.validation or weighs)

    @property
    def n_bins(self) -> int:
        """What each column counts for against `MAX_BUCKETS`."""
        return getattr(self.settings, "max_bins", 1)

    @property
    def constraints(self) -> Mapping[str, Literal[-1, 0, 1]]:
        return self.settings.monotonic_cst if isinstance(self.settings, BoostingSettings) else {}

    @property
    def named_columns(self) -> list[str]:
        """Those that some site must have."""
        return [*self.roles.drop, *self.roles.categorical, *self.constraints]

    @property
    def settled_kinds(self) -> dict[str, Kind] | None:
        """This site's features, if an earlier model has fixed them."""
        return None

    def used_columns(self, columns: Sequence[str]) -> list[str]:
        """What the job reads at a site that has these columns."""
        return [*self.id_columns, *without(columns, [*self.id_columns, *self.dropped])]

    def text_columns(self) -> Sequence[str]:
        return [*map(IdName, self.id_columns), *map(self.column, self.roles.text_columns)]


class Revocation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Which site is to be taken out of which forest."""

    model: Token
    site: str


class SealedJob(VerticalJob, kw_only=True):
    """Boosting or a forest on secret-shared gradients, or revoking a site from such a forest."""

    settings: AnySettings
    revocation: Revocation | None = None
    outline: EnsembleStructure | None = None  # of the forest that a site is revoked from
    part: Part | None = None  # of that forest, filled in by each site

    @classmethod
    def revoking(cls, outline: EnsembleStructure, site: str) -> "SealedJob":
        """The job that makes this forest again without one of its sites."""
        if not isinstance(outline.settings, ForestSettings):
            raise SettingError(
                "A site cannot be revoked from a boosted model, since every tree depends on those "
                "before it. Train again without the site."
            )
        if site not in outline.sites:
            raise SettingError(f"The model has no site {site!r}, only {', '.join(outline.sites)}.")
        if site == outline.label_site:
            raise SettingError(f"Site {site!r} holds the label, so it cannot be revoked.")
        if len(outline.sites) < 3:
            raise SettingError(
                f"Revoking {site!r} would leave one site, and a sealed model needs two. "
                "The label holder can train on its own table."
            )
        return cls(
            id_columns=outline.id_columns,
            roles=outline.roles,
            settings=outline.settings,
            label_site=outline.label_site,
            revocation=Revocation(outline.name, site),
            outline=outline,
        )

    def __post_init__(self) -> None:
        settings = self.settings
        if self.task == "survival" or self.roles.event:
            raise SettingError(
                "Sealed training does binary, multiclass, squared-error and Poisson tasks only."
            )
        if isinstance(settings, ForestSettings) and settings.criterion in ("entropy", "poisson"):
            raise SettingError(
                f"Sealed trees are split by Gini or squared error, not {settings.criterion!r}. "
                "Squared error serves for counts too, as with --task poisson and no criterion."
            )
        if settings.max_depth > MAX_DEPTH:
            raise SettingError(f"Sealed trees may have a depth of at most {MAX_DEPTH}.")
        super().__post_init__()

    @property
    def named_columns(self) -> list[str]:
        return [] if self.revocation else super().named_columns  # some may have left with the site

    @property
    def settled_kinds(self) -> dict[str, Kind] | None:
        return {f.name: f.kind for f in self.part.features} if self.part else None

    @property
    def model_features(self) -> Sequence[Feature]:
        return self.part.features if self.part else ()

    def for_sites(self) -> "SealedJob":
        return msgspec.structs.replace(self, part=None)

    def at_site(self, vault: Vault) -> "SealedJob":
        if self.revocation is None:
            require(self.outline is None and self.part is None, "a new model has no earlier part")
            return super().at_site(vault)
        part = own_part(vault, self.revocation.model, Part)
        expected = SealedJob.revoking(part.outline, self.revocation.site)
        require(self == expected, "the job does not fit the model that it revokes a site from")
        return msgspec.structs.replace(self, part=part)

    def demands(self, columns: Sequence[str]) -> Demands:
        used = self.used_columns(columns)
        if self.part:
            special = self.roles.special if self.part.label else ()
            used = [*self.id_columns, *own_columns(self.part, columns, *special)]
        return Demands(
            "train",
            used,
            model=model_name(self.settings),
            strategy="sealed",
            smallest_leaf=self.settings.min_samples_leaf,
        )

    def text_columns(self) -> Sequence[str]:
        return [*super().text_columns(), *(self.part.text_columns if self.part else ())]

    def check_sites(self, names: Sequence[str]) -> None:
        """A revocation needs all the model's other sites, and no more."""
        if self.revocation and self.outline:
            remaining = [site for site in self.outline.sites if site != self.revocation.site]
            if sorted(names) != sorted(remaining):
                raise SettingError(
                    f"Revoking {self.revocation.site!r} takes the sites {', '.join(remaining)}, "
                    f"but those here are {', '.join(names)}."
                )


def check_rows(n_common: int) -> None:
    if n_common > MAX_ROWS:
        raise DataError(f"{n_common:,} ids match, and the limit is {MAX_ROWS:,}.")


def own_part(vault: Vault, model: str, kind: type[AnyPart]) -> AnyPart:
    part = vault.get(part_name(model), kind)
    if part is None:
        raise DataError(f"It has no part of this model: {part_name(model)} is missing.")
    return part


def own_columns(part: Any, columns: Sequence[str], *others: str) -> list[str]:
    """The part's features and any `others`, all of which must be among the site's `columns`."""
    names = [*(feature.name for feature in part.features), *others]
    if absent := without(names, columns):
        raise DataError("It lacks a column of the model.", private=f"That is {absent[0]!r}.")
    return names


class SiteCheckpoint(VerticalFile, frozen=True):
    """What a site keeps of a run of training on trees. Each protocol adds its own fields."""

    checksum: int
    features: tuple[Feature, ...]

    @classmethod
    def recall(cls, vault: Vault, run: str, checksum: int) -> Self | None:
        """None if the run is new."""
        kept = vault.get(checkpoint_name(run), cls)
        if kept and kept.checksum != checksum:
            raise DataError(CHANGED_TABLE)
        splits = (split for tree in getattr(kept, "splits", ()) for split in tree.values())
        if kept and any(split.feature >= len(kept.features) for split in splits):
            raise DataError("Its checkpoint is damaged.", private=f"Delete {checkpoint_name(run)}.")
        if kept is None:
            vault.releases.starts_afresh()
        return kept


class SealedCheckpoint(SiteCheckpoint, frozen=True):
    """The finished trees of sealed training, as one site knows them."""

    FORMAT: ClassVar[str] = "site checkpoint"

    trees: list[NodeOwners]
    splits: list[dict[int, Split]]


def must_start_again(job: VerticalJob, hooks: Hooks) -> bool:
    """An earlier release's trees are kept, unless it chose the validation rows."""
    if is_spoilt := hooks.is_from_version_1 and job.roles.validation_share is not None:
        hooks.start_again("Its trees were trained on rows that are now held back.")
    return is_spoilt


def checkpoint_name(run: str) -> str:
    return f"unfinished-{run}.json"


def table_checksum(table: Table, names: list[str]) -> int:
    """A row's hash is a sum over its cells, so a plain total would miss cells that swap rows."""
    hashes = fingerprints(table, names)
    return int((hashes * (hashes >> 32)).sum())
