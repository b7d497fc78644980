"""A regression that is split among sites, each of which has its own columns' coefficients."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from hedgerow.data.encoding import Feature
from hedgerow.data.table import Table
from hedgerow.errors import SettingError
from hedgerow.models.design import Design, Finite, Floats
from hedgerow.models.glm.predictor import (
    Inference,
    LinearPredictor,
    regression_headline,
    regression_loss,
)
from hedgerow.models.glm.results import Summary, summarise
from hedgerow.models.losses import Loss
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.models.settings import LinearSettings, Positive
from hedgerow.models.target import Target
from hedgerow.models.vertical.common import (
    PublicStructure,
    VerticalFile,
    VerticalSummary,
    distinct_features,
    every_part,
)
from hedgerow.models.vertical.label_led import TwoParty

LinearTask = Literal["binary", "regression", "poisson"]
TASKS_ONLY = "Vertical regression does binary, squared-error and Poisson tasks only."
_STEPS_PER_UNIT = 256  # of score, so that a probability moves by 0.0005 at most


def canonical_loss(task: LinearTask) -> Loss:
    """The protocol needs a loss A(score) - label * score, and the higher derivatives of A."""
    loss = regression_loss(Target("", task))
    if loss.link not in ("identity", "logit", "log"):
        raise SettingError(TASKS_ONLY)
    return loss


def score_step(unit: float, n_sites: int) -> float:
    """The grid of a partner's terms in joint prediction. The partners' rounding errors add up."""
    return unit / _STEPS_PER_UNIT / (n_sites - 1)


def rounding_multiple(terms: Floats, unit: float) -> int:
    """How many steps a partner rounds to, so that a label which makes its terms large does not
    show them more finely. A few extreme terms must not coarsen the others, hence the median."""
    spread = np.median(np.abs(terms - np.median(terms))) / unit
    return 1 << int(np.log2(np.clip(spread, 1, 2**20)))


class LinearStructure(PublicStructure, frozen=True, kw_only=True):
    """What every party knows of the model."""

    settings: LinearSettings
    task: LinearTask
    unit: Positive  # of a score: under squared loss, the labels' spread to a factor of two
    n_features: list[Annotated[int, msgspec.Meta(ge=0)]]  # that move a score, by site
    protocol: TwoParty | UnsetType = UNSET  # if it was trained with no third party

    def __post_init__(self) -> None:
        if not 0 <= self.label_holder < len(self.sites) == len(self.n_features):
            raise ValueError("The parts of the public structure do not fit together")


class LinearLabel(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    target: Target

    @property
    def loss(self) -> Loss:
        return regression_loss(self.target)


class LinearPart(VerticalFile, frozen=True, kw_only=True):
    """A site's coefficients. A row's score is the sum of all the parts' scores.

    A partner's intercept only centres its terms. So the label holder's intercept is for rows whose
    other columns are at their means.
    """

    FORMAT: ClassVar[str] = "linear part"

    outline: LinearStructure
    site: str
    design: Design
    head: LinearPredictor
    # In version 1 only: a row of zeros, in the secret basis of the summary's covariance.
    origin: tuple[Finite, ...] | UnsetType = UNSET
    # The `rounding_multiple` of its terms.
    coarseness: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] | UnsetType = UNSET
    notes: tuple[str, ...] = ()
    label: LinearLabel | None = None
    lineage: str | UnsetType = UNSET  # a hash of the job and all sites' tables
    distinct: list[int] | UnsetType = UNSET  # features that count in a reason group
    means: tuple[Finite, ...] | UnsetType = UNSET  # of the design's columns, over the common rows
    own: ClassicalModel | UnsetType = UNSET  # the label holder's, for ids that others lack

    def __post_init__(self) -> None:
        is_holder = self.outline.sites.index(self.site) == self.outline.label_holder
        fits = self.head.suits(Target("", "regression"), self.design)
        fits &= self.means is UNSET or len(self.means) == self.design.width
        if not fits or is_holder != bool(self.label):
            raise ValueError("The part does not fit its public structure")

    @property
    def features(self) -> tuple[Feature, ...]:
        return self.design.features

    @property
    def text_columns(self) -> list[str]:
        return [*self.design.text_columns, *(self.label.target.text_columns if self.label else ())]

    def scores(self, table: Table) -> Floats:
        """(1, rows)."""
        return self.head.scores(self.design, table)

    def summary(self, level: float = 0.95) -> Summary:
        """This site's own coefficients."""
        outline, notes = self.outline, self.notes
        if self.label:
            notes += ("The intercept is for rows whose columns at other sites are at their means.",)
        elif outline.task == "binary":
            notes += ("Odds are against the label's first class, which the label holder knows.",)
        target = self.label.target if self.label else Target(outline.roles.label, outline.task)
        return summarise(self.design, self.head, target, notes, level, bool(self.label))


class LinearSummary(VerticalSummary, frozen=True, kw_only=True):
    """The coordinator's file, which has no coefficient."""

    FORMAT: ClassVar[str] = "linear overview"

    outline: LinearStructure
    steps: int  # of Newton's method
    notes: tuple[str, ...] = ()
    intercept_error: Finite | UnsetType | None = UNSET  # of the opened model
    # In version 1 only, and in the sites' secret bases.
    covariance: tuple[tuple[Finite, ...], ...] | UnsetType = UNSET

    @property
    def task(self) -> LinearTask:
        return self.outline.task

    @property
    def headline(self) -> str:
        return regression_headline(Target("", self.task))

    @property
    def details(self) -> dict[str, Any]:
        protocol = self.outline.protocol
        return {"notes": list(self.notes)} | ({"protocol": protocol.name} if protocol else {})


def open_linear(parts: Mapping[str, LinearPart], summary: LinearSummary | None) -> ClassicalModel:
    """The ordinary model that all the parts make. Its intercept has a standard error only if the
    coordinator's summary is given."""
    outline = summary.outline if summary else next(iter(parts.values())).outline
    ordered = every_part(parts, outline.sites)
    holder = ordered[outline.label_holder]
    assert holder.label
    target, terms = holder.label.target, tuple(t for part in ordered for t in part.design.terms)
    taken = [target.name, *holder.head.other_columns]
    inference = holder.head.inference
    if inference:
        errors = [part.head.inference.errors[0][1:] for part in ordered if part.head.inference]
        errors_in_order = (_intercept_error(ordered, summary), *_in_design_order(ordered, errors))
        inference = Inference((errors_in_order,), inference.degrees_of_freedom)
    head = LinearPredictor(
        intercepts=(sum(part.head.intercepts[0] for part in ordered),),
        coefficients=(_in_design_order(ordered, [part.head.coefficients[0] for part in ordered]),),
        offset=holder.head.offset,
        inference=inference,
    )
    return ClassicalModel(
        target=target,
        design=Design(distinct_features(ordered, *taken), terms),
        settings=outline.settings,
        head=head,
        notes=tuple(dict.fromkeys(note for part in ordered for note in part.notes)),
        record=summary.record if summary else None,
    )


def _in_design_order(parts: Sequence[LinearPart], rows: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    """A design has all its scaled columns first."""
    cut = [(row, len(part.design.scaled)) for part, row in zip(parts, rows, strict=True)]
    return (*(x for row, n in cut for x in row[:n]), *(x for row, n in cut for x in row[n:]))


def _intercept_error(parts: Sequence[LinearPart], summary: LinearSummary | None) -> float | None:
    if summary is None:
        return None
    if summary.intercept_error is not UNSET:
        return summary.intercept_error
    origin = np.concatenate([part.origin or () for part in parts])
    if any(part.head.inference and part.head.inference.errors[0][0] is None for part in parts):
        return None
    if [len(row) for row in summary.covariance or ()] != [len(origin)] * len(origin):
        return None
    return float(np.sqrt(abs(origin @ np.array(summary.covariance) @ origin)))
