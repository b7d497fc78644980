"""A fitted regression as it is stored: coefficients, standard errors and any baseline hazard."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from hedgerow.data.table import Table
from hedgerow.errors import SettingError
from hedgerow.models import losses
from hedgerow.models.chi_squared import ChiSquared
from hedgerow.models.design import Design, Finite, Floats
from hedgerow.models.metrics import ProportionalHazards
from hedgerow.models.parametric import Predictor
from hedgerow.models.settings import NonNegative
from hedgerow.models.target import Target

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
Size = Annotated[float, msgspec.Meta(ge=0, le=1e300)]


def regression_loss(target: Target) -> losses.Loss:
    """The task's default loss, or Cox's. Starting values, disclosure control and standard errors
    all assume a canonical link, so any other loss is refused."""
    if target.task == "survival":
        return ProportionalHazards()
    if not (loss := losses.loss_for(target)).is_canonical:
        raise SettingError(f"A regression does not take the loss {loss.name!r}.")
    return loss


def regression_headline(target: Target) -> str:
    if target.task == "survival":
        return "a Cox regression"
    loss = regression_loss(target)
    return f"a {loss.title}{' logistic' * (loss.link == 'softmax')} regression"


class Baseline(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A Cox model's cumulative baseline hazard. It steps up to each of `hazards` at its time or,
    given `reaches`, rises linearly from `time - reach` to `time + reach`."""

    grid: dict[str, Any] | UnsetType = UNSET  # unused, but part of the hash of models that have it
    times: tuple[Finite, ...]
    hazards: tuple[Finite, ...]
    reaches: tuple[NonNegative, ...] | UnsetType = UNSET

    def __post_init__(self) -> None:
        if not len(self.times) == len(self.hazards) == len(self.reaches or self.times):
            raise ValueError("The baseline's hazards do not suit its times")

    def survival(self, scores: Floats, horizons: Floats) -> Floats:
        """exp(-H0(t) exp(score)), as (rows, horizons)."""
        levels = np.array([0, *self.hazards])
        reaches = np.append(0, self.reaches or np.zeros(len(self.times)))
        starts = np.append(0, self.times) - reaches
        begun = np.searchsorted(starts[1:], horizons, "right")
        with np.errstate(divide="ignore", invalid="ignore"):
            left = np.fmax(1 - (horizons - starts[begun]) / (2 * reaches[begun]), 0) * (begun > 0)
        hazards = levels[begun] + np.nan_to_num(left) * (levels[begun - 1] - levels[begun])
        return np.exp(-np.outer(np.exp(np.minimum(scores, 300)), hazards))


class Inference(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Standard errors in the table's own units: for each output, the intercept's and then each
    column's. None marks a coefficient that was not estimated, or has no finite estimate."""

    errors: tuple[tuple[Finite | None, ...], ...]
    degrees_of_freedom: int | None = None  # for Student's t; None for the normal distribution
    kind: Literal["robust", "clustered"] | UnsetType = UNSET  # unless they are model-based
    clusters: Count | UnsetType = UNSET
    rows: Count | UnsetType = UNSET
    rows_key: str | UnsetType = UNSET  # a hash under the sites' secrets; in the coordinator's copy
    log_likelihood: Finite | UnsetType = UNSET
    is_pseudo: bool | UnsetType = UNSET  # that likelihood, since rows are weighted or clustered
    n_parameters: Count | UnsetType = UNSET  # with any variances
    dispersion: Size | UnsetType = UNSET  # for least squares, the residual variance
    theta_error: Size | UnsetType = UNSET
    contrast_errors: tuple[Size, ...] | UnsetType = UNSET  # for each that the settings name
    wald_tests: tuple[tuple[Finite, Count], ...] | UnsetType = UNSET  # chi-squared, and its degrees
    hazards: dict[str, ChiSquared] | UnsetType = UNSET  # tests that they are proportional, by term


class LinearPredictor(Predictor, frozen=True, kw_only=True, tag="linear"):
    """A row's scores are `intercepts + coefficients @ its columns`, plus its offset."""

    intercepts: tuple[Finite, ...]
    coefficients: tuple[tuple[Finite, ...], ...]  # for each output, on the design's scale
    offset: str | None = None
    inference: Inference | None = None  # of an unpenalised fit
    baseline: Baseline | None = None  # of a Cox model
    own_baseline: Baseline | UnsetType = UNSET  # if it is stratified, in a site's copy only
    family: losses.Gamma | losses.NegativeBinomial | UnsetType = UNSET  # in place of Poisson's
    site_variance: Size | UnsetType = UNSET  # of a random intercept
    own_intercept: Finite | UnsetType = UNSET  # added to the scores, in a site's copy only

    def suits(self, target: Target | None, design: Design) -> bool:
        errors = self.inference.errors if self.inference else ()
        return (
            target is not None
            and len(self.intercepts) == len(self.coefficients) == self.loss(target).n_outputs
            and len(target.classes) >= 2 * (target.task in ("binary", "multiclass"))
            and (len(target.classes) == 2) == (target.task == "binary")
            and all(len(row) == design.width for row in self.coefficients)
            and len(errors) in (0, len(self.intercepts))
            and all(len(row) == 1 + design.width for row in errors)
            and (self.baseline is not None) == (target.task == "survival")
            and (not self.family or target.task == "poisson")
        )

    def headline(self, target: Target | None) -> str:
        assert target
        if self.family:
            return f"a {self.family.title} regression"
        is_mixed = self.site_variance is not UNSET
        return regression_headline(target) + " with a random intercept by site" * is_mixed

    def loss(self, target: Target | None) -> losses.Loss:
        assert target
        return self.family or regression_loss(target)

    def scores(self, design: Design, table: Table) -> Floats:
        matrix, slopes = design.encode(table), np.array(self.coefficients)
        # A column at a time: under BLAS, a score's last bit depends on the table's other rows.
        n = len(matrix.numbers)
        scores = replace(matrix, numbers=matrix.numbers[:0]).times(slopes[:, n:])
        for slope, column in zip(slopes.T, matrix.numbers, strict=False):
            scores += slope[:, None] * column
        scores += self.site_intercepts[:, None]
        return scores + design.offsets(table, self.offset) if self.offset else scores

    def predict(self, target: Target | None, scores: Floats) -> Floats:
        if target and target.task == "poisson":
            return np.exp(scores[0])  # the loss would round it to the precision of trees
        return super().predict(target, scores)

    def onnx_scores(self, graph: Any, columns: str) -> str:
        products = graph.add("MatMul", columns, graph.constant(np.transpose(self.coefficients)))
        scores = graph.add("Add", products, graph.constant(self.site_intercepts))
        if not self.offset:
            return scores
        offsets = graph.add("Unsqueeze", self.offset, graph.constant([1], np.int64))
        return graph.add("Add", scores, offsets)

    @property
    def other_columns(self) -> list[str]:
        return [self.offset] if self.offset else []

    @property
    def is_own_copy(self) -> bool:
        """Whether it has figures that stay at one site."""
        return self != self.shared()

    @property
    def site_intercepts(self) -> Floats:
        return np.array(self.intercepts) + (self.own_intercept or 0.0)

    def shared(self) -> Self:
        """Without those."""
        return msgspec.structs.replace(self, own_baseline=UNSET, own_intercept=UNSET)

    def kept(self) -> Self:
        """As a site keeps it."""
        inference = self.inference and msgspec.structs.replace(self.inference, rows_key=UNSET)
        return msgspec.structs.replace(self, inference=inference)

    def for_sites(self) -> Self:
        return self.kept().shared()

    def in_own_units(self, design: Design) -> Floats:
        """(outputs, 1 + width) intercepts and coefficients for the columns before scaling."""
        slopes = np.array(self.coefficients) / design.scales
        return np.column_stack([self.intercepts - slopes @ design.centres, slopes])
