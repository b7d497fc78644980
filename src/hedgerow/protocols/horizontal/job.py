"""What all horizontal training shares: the job, the split of a site's rows, and their census."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.fingerprint import fingerprints, mix_each, weighted_digest
from hedgerow.data.roles import Fold, Named, Roles, without
from hedgerow.data.table import Table, fold
from hedgerow.disclosure.draws import Split, split_jointly, split_rows
from hedgerow.disclosure.floor import effective_rows, in_steps, require_sets, weight_sums
from hedgerow.disclosure.perturbation import PooledDigest
from hedgerow.errors import DataError, SettingError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.federation.job import Demands, Hooks, Job, State
from hedgerow.federation.messages import Message, require
from hedgerow.federation.secure_sum import Integers, Reals, Residues, exact_sum
from hedgerow.models.scorecard import model_name
from hedgerow.models.settings import AnySettings, BoostingSettings, ClassicalSettings
from hedgerow.models.target import Target, WantedTask

MAX_ROWS = 100_000_000  # quantised sums must fit 32 bits, with room for gradients to grow
CHANGED_TABLE = (
    "A site's table has changed since the job was interrupted. "
    "Put it back, or delete the job's checkpoint to start again."
)


class RowsJob(Job, kw_only=True):
    """Horizontal training. Each subclass narrows `settings`, and says which `strategy` it is."""

    roles: Roles
    settings: AnySettings | ClassicalSettings
    task: WantedTask = None
    test_fold: Fold | None = None  # rows to leave out altogether

    def __post_init__(self) -> None:
        if (self.task == "survival") != (self.roles.event is not None):
            raise SettingError("Survival (Cox, or the loss 'aft') and an event column go together.")
        if len(set(map(fold, self.roles.special))) < len(self.roles.special):
            raise SettingError("One column cannot have two roles, such as label and weight.")
        if self.roles.offset and self.settings.model not in ("linear", "boosting"):
            raise SettingError(f"An offset does not apply to the model {self.settings.model!r}.")

    @property
    def named(self) -> Named:
        return self.roles.named

    @property
    def named_features(self) -> Sequence[str]:
        settings = self.settings
        constrained = settings.monotonic_cst if isinstance(settings, BoostingSettings) else ()
        return [*self.roles.categorical, *constrained]

    @property
    def has_relative_weights(self) -> bool:
        """Whether a penalty or a step size would otherwise depend on the weights' scale. In a
        regression a weight counts as that many rows, and forests and k-means have no penalty."""
        return bool(self.roles.weight) and self.settings.model in ("boosting", "svm", "mlp")

    def demands(self, columns: Sequence[str]) -> Demands:
        return Demands(
            "train",
            [*self.roles.special, *self.roles.features(columns)],
            model=model_name(self.settings),
            strategy=getattr(self, "strategy", "joint"),
            smallest_leaf=self.settings.min_samples_leaf,
            singles_out_a_site=bool(self.test_fold and self.test_fold.by_site),
        )

    def text_columns(self) -> Sequence[str]:
        return self.roles.text_columns

    @property
    def holds_blocks_back(self) -> bool:
        return bool(self.roles.validation_share or (self.test_fold and not self.test_fold.by_site))

    def used_part(self, table: Table) -> Table:
        """Without the columns that a formula does not name, on which sites need not agree."""
        roles = self.roles
        used = [*roles.special, *roles.drop, *roles.features(table.names)]
        return table.without(*without(table.names, used))

    def check_own_rows(self, weights: NDArray[np.float64], coordinator: SiteChannel) -> None:
        """Refuse a site's training rows, of these weights, before they go into any total."""


class Census(msgspec.Struct, frozen=True):
    """The sizes of the training and validation sets, over all the sites."""

    rows: int
    validation_rows: int
    checksum: int  # of the rows' content, to notice tables that change before a job resumes


class Counted(Message):
    census: Census


@dataclass(frozen=True)
class SiteRows:
    """A site's rows, and the part that each plays. Draws of rows come from `table.units`."""

    table: Table
    hashes: NDArray[np.uint64]  # of each row's features, for rounding
    weights: NDArray[np.float64]
    trains: NDArray[np.bool_]
    validates: NDArray[np.bool_]
    floor: Floor
    # Over all the sites: the training rows, those that count towards the floor, and their weight.
    n_trained: int = 0
    n_effective: float = 0.0
    mean_weight: float | None = None  # if there are weights, and the floor binds
    has_validation_column: bool = False
    n_validated: int = 0  # over all the sites
    label_weights: NDArray[np.float64] | None = None  # if offsets weigh the labels too
    offset_column: str | None = None
    census: Census | None = None
    timing: Any = None  # a Cox model's `Timing`, if it was agreed beside the design

    @classmethod
    def agree(cls, job: RowsJob, table: Table, coordinator: SiteChannel) -> "SiteRows":
        """The sites' side of `take_census`. Both sets of rows must reach the floor."""
        split = split_jointly(
            table, coordinator, job.roles.validation_share, job.settings.random_state, job.test_fold
        )
        rows = cls._of(job, table, split, floor := coordinator.floor)
        job.check_own_rows(rows.weights[rows.trains], coordinator)
        special = fingerprints(table, job.roles.special)
        content = (rows.hashes | np.uint64(1)) * (special + np.uint64(1))
        if floor.binds:  # a sum of known hashes would be an equation in the labels
            content = mix_each(content ^ table.units)
        sides = [rows.trains, rows.validates]
        weights = [
            total for side in sides for total in weight_sums(coordinator, rows.weights[side])
        ]
        # A coordinating site's rows count towards the mean, though not towards the floor.
        weights.append(
            exact_sum(rows.weights[rows.trains], "weights")
            if job.has_relative_weights
            else weights[0]
        )
        counts, checksum, weights = coordinator.hidden_total(
            (Integers((2,)), [side.sum() for side in sides]),
            (Residues((), 32), (content >> 32).sum()),
            (Reals(5), weights),
        )
        require_sets(job.roles, floor, *effective_rows(weights[:4:2], weights[1::2]))
        if counts[0] > MAX_ROWS:
            raise DataError(f"There are {counts[0]:,} rows, and the limit is {MAX_ROWS:,}.")
        coordinator.conclude(Counted(census := Census(*map(int, (*counts, checksum)))))
        rows = rows._with_totals(job, counts[0], *weights[:2])
        rows = replace(rows, n_validated=census.validation_rows, census=census)
        if not job.has_relative_weights or not counts[0]:
            return rows
        return rows._rescaled(float(weights[4] / int(counts[0])))

    @classmethod
    def alone(cls, job: RowsJob, table: Table, floor: Floor, site_number: int = 0) -> "SiteRows":
        """For a site whose own rows must reach the floor."""
        split = split_rows(
            table,
            floor,
            share=job.roles.validation_share,
            seed=job.settings.random_state,
            test_fold=job.test_fold,
            site_number=site_number,
        )
        rows = cls._of(job, table, split, floor)
        weights = rows.weights[rows.training]
        return rows._with_totals(job, len(weights), weights.sum(), (weights**2).sum())

    @classmethod
    def whole(cls, table: Table, floor: Floor) -> "SiteRows":
        """All the rows, with no weights, for a job that trains nothing."""
        every = np.ones(table.n_rows, bool)
        return cls(table, table.units, every.astype(float), every, ~every, floor)

    @classmethod
    def _of(cls, job: RowsJob, table: Table, split: Split, floor: Floor) -> "SiteRows":
        if table.n_rows > MAX_ROWS:
            raise DataError(f"It has more rows than the limit of {MAX_ROWS:,}. Use a sample.")
        weights, held_back = job.roles.weights(table), job.roles.flagged(table) | split.validates
        counts = (weights > 0) & ~split.tests
        hashes = job.roles.row_hashes(table)
        sets = counts & ~held_back, counts & held_back
        is_column = isinstance(job.roles.validation, str)
        rows = cls(table, hashes, weights, *sets, floor, has_validation_column=is_column)
        return replace(rows, offset_column=job.roles.offset or None)

    def _with_totals(self, job: RowsJob, n_rows: Any, weight: Any, squares: Any) -> "SiteRows":
        is_weighted = bool(job.roles.weight and self.floor.binds and n_rows)
        return replace(
            self,
            n_trained=int(n_rows),
            n_effective=float(effective_rows(weight, squares)),
            mean_weight=float(weight / n_rows) if is_weighted else None,
        )

    def _rescaled(self, mean: float) -> "SiteRows":
        mean_weight = self.mean_weight and self.mean_weight / mean
        return replace(self, weights=self.weights / mean, mean_weight=mean_weight)

    def with_label_weights(
        self, factors: NDArray[np.float64], weight: Any, squares: Any
    ) -> "SiteRows":
        """Rows that count towards the floor by their weights times these factors, whose sum and
        sum of squares over all the sites are given."""
        return replace(
            self,
            label_weights=factors,
            n_effective=float(effective_rows(weight, squares)),
            mean_weight=float(weight / self.n_trained),
        )

    def labels_and_weights(self, target: Target) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Of the training rows."""
        return target.labels(self.table)[self.training], self.weights[self.training]

    @property
    def training(self) -> NDArray[np.bool_] | slice:
        """Selects the training rows, without a copy if they are all the rows."""
        return slice(None) if self.trains.all() else self.trains

    @property
    def has_uneven_rows(self) -> bool:
        """Whether some count for less than others against the floor: by their weights, or because
        their site coordinates."""
        return self.mean_weight is not None or (
            self.floor.binds and self.n_effective < self.n_trained
        )

    @property
    def leaf_rows(self) -> int:
        """How many rows it takes, on average, to reach the floor."""
        ratio = self.n_trained / self.n_effective if self.has_uneven_rows else 1
        return ceil(self.floor.rows * ratio)

    @cached_property
    def weight_steps(self) -> NDArray[np.int64] | None:
        """For counting effective rows, if those are not just the rows."""
        if self.mean_weight is None:
            return None
        factors = 1.0 if self.label_weights is None else self.label_weights
        return in_steps(self.weights * factors, self.mean_weight)

    @property
    def training_steps(self) -> NDArray[np.int64] | None:
        return None if self.weight_steps is None else self.weight_steps[self.training]

    @cached_property
    def training_table(self) -> Table:
        return self.table if self.trains.all() else self.table.take(self.trains)


def take_census(sites: CoordinatorChannel) -> Census:
    """The coordinator's side of `SiteRows.agree`."""
    census = sites.conclusion(Counted).census
    require(0 < census.rows <= MAX_ROWS and census.validation_rows >= 0, "a bad count of rows")
    return census


def restored(
    job: RowsJob, sites: CoordinatorChannel, hooks: Hooks, kind: type[State]
) -> State | None:
    """An interrupted run's state, if its progress can be used."""
    if hooks.is_from_version_1 and job.roles.validation_share:
        hooks.start_again("It held back other rows than the sites now do.")
    elif hooks.is_from_version_1 and job.has_relative_weights:
        hooks.start_again("Its weights were not scaled to a mean of 1.")
    elif hooks.is_from_version_1 and sites.floor.binds:
        hooks.start_again("Its bins and categories may have fewer rows than the sites' floor.")
    return hooks.restore(kind)


def pool_digest(
    coordinator: SiteChannel,
    rows: SiteRows,
    labels: NDArray[np.float64],
    weights: NDArray[np.float64],
) -> PooledDigest:
    """A hash of all the training rows, while the coordinator carries a hidden total. It keys what
    must be the same as in pooled training, yet unknown to the coordinator."""
    hashes = rows.hashes
    if rows.offset_column:  # or the noise would cancel between fits with and without it
        hashes = mix_each(hashes ^ fingerprints(rows.table, [rows.offset_column]))
    own = weighted_digest(hashes[rows.training], labels, weights)
    has_fractions = labels.ndim == 1 and bool((labels != np.rint(labels)).any())
    # The square of a sum of random signs estimates the equal pairs (Alon, Matias and Szegedy).
    bits = np.unpackbits(mix_each(rows.hashes[rows.validates]).astype(np.uint8)).reshape(-1, 8)
    total, n_with_fractions, signs = coordinator.hidden_total(
        (Residues(()), np.uint64(own).view(np.int64)),
        (Integers(()), has_fractions),
        (Integers((8,)), 2 * bits.sum(axis=0, dtype=np.int64) - len(bits)),
    )
    return PooledDigest(int(total) % 2**64, not n_with_fractions, float(np.mean(signs**2.0)))
