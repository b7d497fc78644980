"""A vertical regression's job, its limits, and the messages that are not secret-shared."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import numpy as np
from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.fingerprint import fingerprints
from hedgerow.data.table import Table
from hedgerow.errors import DataError, PolicyError, SettingError
from hedgerow.federation.floor import Floor
from hedgerow.federation.job import Demands
from hedgerow.federation.messages import Array, Message, Token
from hedgerow.models.design import Finite
from hedgerow.models.glm.newton import ADD_RIDGE
from hedgerow.models.settings import LinearSettings, Positive
from hedgerow.models.vertical.linear import TASKS_ONLY, LinearStructure, LinearTask
from hedgerow.protocols.vertical.alignment import feature_kinds
from hedgerow.protocols.vertical.job import VerticalJob, check_rows

MAX_WIDTH = 1000  # columns at all the sites together, after encoding
MAX_CELLS = 200_000_000  # every party keeps 16 bytes for each
MAX_FINE_STEPS = 3
USUAL_STEPS = 8  # for the progress bar
_MAX_STEPS = 50

Count = Annotated[int, Meta(ge=0, le=1 << 30)]
Width = Annotated[int, Meta(ge=0, le=MAX_WIDTH + 2)]
Magnitude = Annotated[float, Meta(gt=0, lt=1e300)]
Separation = Literal["cut short", "ridge"]  # what was done about it
Change = Literal["rare", "repeated", "clipped", "merged"]
_CHANGE_NOTES: dict[Change, str] = {
    "rare": "left out {}, as constant or resting on too few rows",
    "repeated": "left out {}, as following from other columns",
    "clipped": "clipped the extremes of {}, since a few values would expose their rows",
    "merged": "counted a few blanks or rare categories as the mean or the commonest in {}",
}
_COLLINEAR_NOTE = (
    "Columns at different sites are collinear, as when two sites have the same one. They share "
    "their effect, and have no standard errors."
)
_SEPARATION_NOTES: dict[Separation, str] = {
    "cut short": (
        "The label is perfectly separated in some rows, such as those of one category. The "
        "coefficients that would be infinite were cut short, and have no standard errors."
    ),
    "ridge": (
        "The label is perfectly separated, in some rows or all, so a ridge penalty of 1 was used, "
        "and there are no standard errors."
    ),
}
_CLUSTERED_NOTE = (
    "There are no standard errors, since some people have several rows, and a vertical fit cannot "
    "cluster them. For errors, fit one row for each person."
)
_FEW_BITS = 2  # of entropy in a partner's rows, which two flags can have


class VerticalLinearJob(VerticalJob, kw_only=True):
    settings: LinearSettings

    def __post_init__(self) -> None:
        if self.task in ("survival", "multiclass") or self.roles.event or self.settings.stratify:
            raise SettingError(TASKS_ONLY)
        if self.settings.l1_regularization:
            raise SettingError(
                "Vertical regression takes a ridge penalty only: use l2_regularization (--l2)."
            )
        if self.settings.solver == "lbfgs":
            raise SettingError("Vertical regression has one solver, Newton's method.")
        settings = self.settings
        has_tests = settings.contrasts or settings.test_terms or settings.test_hazards
        if settings.errors == "robust" or has_tests:
            raise SettingError(
                "Robust errors, contrasts and tests need sites with the same columns."
            )
        if settings.distribution or settings.random_intercept or settings.reml is not UNSET:
            raise SettingError(
                "That family, or a random intercept, needs sites with the same columns."
            )
        super().__post_init__()

    @property
    def ridge(self) -> float:
        return self.settings.l2_regularization or 0.0

    def strength(self, stats: "LabelStats") -> float:
        """Of the ridge, against the summed loss."""
        return self.ridge * (stats.subsets[0].weight if self.settings.penalty_per_row else 1)

    @property
    def has_weights(self) -> bool:
        """Whether rows may count differently. Validation rows have the weight 0."""
        return self.hides_rows or bool(self.settings.class_weight)

    @property
    def max_steps(self) -> int:
        return min(self.settings.max_iter, _MAX_STEPS)

    def released(self, floor: Floor) -> "VerticalLinearJob":
        """The fit whose coefficients the sites get. Fits with and without a block would differ by
        a category's lone member in it, so one that holds a share back gives only its loss."""
        if self.test_fold and floor.protects_rows:
            raise PolicyError(
                "Vertical regressions on different folds could together show one person's values, "
                "so sites under a policy or a study do not cross-validate them. Use a validation "
                "share, which gives only its loss, or a test column."
            )
        if not (self.roles.validation_share and floor.protects_rows):
            return self
        return replace(self, roles=replace(self.roles, validation=None))

    def bits(self, n_rows: int) -> int:
        """Fractional bits of a column, a label or a weight, each in its own unit. A sum over the
        rows of two columns times a weight and a curvature must fit 127 bits."""
        return min((96 - n_rows.bit_length()) // 3, 28) if self.has_weights else 32

    def minimum(self, floor: Floor) -> int:
        """The minimum cell size for a column."""
        return floor.rows if floor.binds else max(floor.rows, self.settings.min_samples_leaf)

    def has_offset_column(self, task: str) -> bool:
        """Under squared loss, the label holder just takes offsets off its labels."""
        return bool(self.roles.offset) and task != "regression"

    def require_varied_partner(self, table: Table, site: str, n_other_partners: int) -> None:
        """Under a link, if a partner's rows take few values, the label holder can search for the
        counts of each that give its own coefficients. Another partner counts as one bit."""
        if self.task == "regression" or not (names := list(feature_kinds(self, table, site))):
            return
        shares = np.unique(fingerprints(table, names), return_counts=True)[1] / table.n_rows
        if 0 < shares @ np.log2(1 / shares) <= _FEW_BITS - n_other_partners:
            raise PolicyError(
                "Its columns take so few values that a logistic or Poisson regression would show "
                "the label holder some people's. Use more of its columns, say --task regression if "
                "the label is an amount, or give this site a policy with allow_few_columns = true."
            )

    def demands(self, columns: Sequence[str]) -> Demands:
        return Demands(
            "train",
            self.used_columns(columns),
            model=self.settings.model,
            strategy="sealed",
            smallest_leaf=self.settings.min_samples_leaf,
        )


def check_width(width: int) -> None:
    if width > MAX_WIDTH:
        raise DataError(
            f"Vertical regression takes {MAX_WIDTH:,} columns over all sites, with one for each "
            f"category, and here are {width:,} or more. Drop columns."
        )


def check_size(n_rows: int, width: int) -> None:
    check_rows(n_rows)
    check_width(width)
    if width * n_rows > MAX_CELLS:
        raise DataError(
            f"{n_rows:,} rows of {width:,} encoded columns are over the limit of {MAX_CELLS:,} "
            "cells. Drop columns, first those with many categories."
        )


def collinear_error(sites: Iterable[str]) -> DataError:
    return DataError(
        f"Columns at {' and '.join(map(repr, sites))} are collinear, as when two sites "
        f"have the same one. Remove one copy, or {ADD_RIDGE}."
    )


def saturated_error(floor: Floor) -> PolicyError:
    return PolicyError(
        "The columns all but settle the label, so the coefficients would rest on fewer "
        f"than {floor.rows} rows. Drop columns, or {ADD_RIDGE}."
    )


def uneven_partner_error(site: str) -> PolicyError:
    return PolicyError(
        f"Among the rows that train, as weighted, the columns of {site!r} "
        "single out a few, whose labels its coefficients would show. Hold back fewer rows, "
        "use more even weights, or ask the sites for a lower min_leaf."
    )


def change_note(site: str, change: Change, columns: str) -> str:
    return f"Site {site!r} {_CHANGE_NOTES[change].format(columns)}."


class Counts(Message):
    """A number for each site. A site sends only its own."""

    counts: Annotated[list[Count], Meta(min_length=1)]


class Sizes(Message):
    """A site's columns, in numbers. The label holder's `width` counts an intercept, which comes
    first, and any offset, which comes last."""

    width: Width  # in its secret basis
    n_terms: Width  # that get a standard error
    origin_unit: Positive  # a power of 16 that covers its columns' standardised means
    n_changed: dict[Change, Count]

    def notes(self, site: str) -> list[str]:
        return [
            change_note(site, change, f"{count} of its columns") + " Its summary names them."
            for change, count in self.n_changed.items()
        ]


class Subset(Message):
    """What the coordinator learns of the training rows, or of the validation rows."""

    rows: Annotated[int, Meta(ge=1)]
    weight: Magnitude  # of them all
    weight_unit: Magnitude  # a power of two that no weight exceeds
    constant: Finite  # the part of the weighted loss that depends on the labels alone


class LabelStats(Message):
    """What the coordinator learns of the label."""

    task: LinearTask
    unit: Magnitude  # a power of two that covers the labels' root mean square
    offset_unit: Magnitude  # the same for any offsets under a link
    start: Finite  # the intercept to start from
    subsets: Annotated[list[Subset], Meta(min_length=1, max_length=2)]  # training, validation
    is_clustered: bool | UnsetType = UNSET  # whether a person has several training rows

    @property
    def score_unit(self) -> float:
        return self.unit if self.task == "regression" else 1.0


class Plan(Message):
    """The layout of the joint design matrix, which every party knows."""

    label_holder: int
    widths: list[Width]
    n_terms: list[Width]
    origin_unit: Positive
    task: LinearTask
    unit: Positive  # of a score

    def span(self, site: int) -> slice:
        return slice(sum(self.widths[:site]), sum(self.widths[: site + 1]))

    def terms(self, site: int) -> slice:
        return slice(sum(self.n_terms[:site]), sum(self.n_terms[: site + 1]))

    @property
    def intercept(self) -> int:
        """The index of the column of ones."""
        return sum(self.widths[: self.label_holder])

    @property
    def holder_widths(self) -> list[int]:
        """The sites' widths, for one column that the label holder has."""
        return [int(site == self.label_holder) for site in range(len(self.widths))]

    def partners(self) -> list[tuple[int, NDArray[np.int64]]]:
        """Each that has columns, with the indices of the intercept and of its own."""
        return [
            (site, np.r_[self.intercept, self.span(site)])
            for site, width in enumerate(self.widths)
            if width and site != self.label_holder
        ]

    def outline(
        self, job: VerticalLinearJob, sites: list[str], name: str, n_features: list[int]
    ) -> LinearStructure:
        return LinearStructure(
            name=name,
            sites=sites,
            label_holder=self.label_holder,
            id_columns=job.id_columns,
            roles=job.roles,
            settings=job.settings,
            task=self.task,
            unit=self.unit,
            n_features=n_features,
        )


class Expand(Message):
    """For one more `SharedLoss.expand`."""

    is_fine: bool


class AskPenalty(Message):
    pass


class Penalty(Message):
    """The sum of a site's squared coefficients, as a quadratic form in its basis."""

    form: Array


class Conclude(Message):
    """The end of a fit."""

    name: Token  # of the model
    is_collinear: bool
    separation: Separation | None
    has_errors: bool
    degrees_of_freedom: Annotated[int, Meta(ge=1)] | None
    is_clustered: bool | UnsetType = UNSET  # if so, errors would be too small, and are withheld

    @property
    def has_undetermined(self) -> bool:
        """Whether the data leave some directions of the coefficients open."""
        return self.is_collinear or self.separation == "cut short"

    @property
    def notes(self) -> list[str]:
        separated = [_SEPARATION_NOTES[self.separation]] if self.separation else []
        clustered = [_CLUSTERED_NOTE] if self.is_clustered else []
        return [_COLLINEAR_NOTE] * self.is_collinear + separated + clustered


class Solution(Message):
    """For one site, in its basis."""

    coefficients: Array
    errors: Array  # for its terms' directions, at length 1. Empty if there are none.
