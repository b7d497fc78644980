"""Propensity weights, which each site works out for its rows and keeps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, cast

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.data.roles import Named, without
from hedgerow.data.table import Table, is_named
from hedgerow.disclosure.floor import RowCounts, effective_rows, require_rows
from hedgerow.errors import DataError, SettingError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.job import Demands, Job
from hedgerow.federation.query import HiddenAggregator, Sum
from hedgerow.models.design import Floats
from hedgerow.models.glm.cases import Blanks, Estimand, Weights
from hedgerow.models.model import Model
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.models.target import Target

_LEAST = 2.0**-30  # of a propensity, and of its complement
_BOUNDS = 2.0 ** (np.arange(-31 * 8, 31 * 8) / 8)  # the upper ends of bins of weights


class Weighted(NamedTuple):
    """For each of a site's rows; and what a result says of them."""

    is_treated: NDArray[np.bool_]
    propensities: Floats
    weights: Floats
    description: Weights


class Weighting(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A propensity model, and the weights to make of it. Its positive class is the treated."""

    estimand: Estimand = "ate"
    stabilised: bool = False
    # One of the two, since models carry no tag by which a message could tell them apart.
    regression: ClassicalModel | UnsetType = UNSET
    trees: Model | UnsetType = UNSET

    def __post_init__(self) -> None:
        if bool(self.regression) == bool(self.trees):
            raise SettingError("Propensity weights need one model.")
        model = self.model
        is_linear = not self.regression or model.settings.model == "linear"
        if not (is_linear and model.target and model.target.task == "binary"):
            raise SettingError(
                "A propensity model is a logistic regression or trees, whose label is a "
                "treatment with two classes."
            )
        has_offset = (model.head if isinstance(model, ClassicalModel) else model).other_columns
        if has_offset or model.settings.class_weight:  # type: ignore[union-attr]
            raise SettingError("A propensity model cannot have an offset or class weights.")
        if self.stabilised and self.estimand != "ate":
            raise SettingError("Only the weights for the estimand 'ate' can be stabilised.")

    @classmethod
    def of(cls, model: ClassicalModel | Model, estimand: Estimand, stabilised: bool) -> "Weighting":
        if isinstance(model, ClassicalModel):
            return cls(regression=model.for_sites(), estimand=estimand, stabilised=stabilised)
        return cls(trees=model.for_sites(), estimand=estimand, stabilised=stabilised)

    @property
    def model(self) -> ClassicalModel | Model:
        model = self.regression or self.trees
        assert model
        return model

    @property
    def treatment(self) -> Target:
        assert self.model.target
        return self.model.target

    @property
    def columns(self) -> list[str]:
        return [self.treatment.name, *(feature.name for feature in self.model.features)]

    @property
    def blanks(self) -> Blanks:
        """A model that was not fitted with means for blanks gives no weight to a row with one."""
        cases = self.regression and self.regression.cases
        return "complete" if cases and cases.blanks != "mean" else "mean"

    def digest(self) -> str:
        """How logs show it."""
        return f"{'stabilised ' * self.stabilised}{self.estimand} from {self.model.digest()}"

    def require_apart_from(self, outcomes: Sequence[str]) -> None:
        for name in self.columns:
            if is_named(name, outcomes):
                raise SettingError(
                    f"The propensity model uses {name!r}, which is the outcome. Its label must be "
                    "the treatment, and its features what came before the treatment."
                )

    def weigh(self, table: Table, coordinator: SiteChannel) -> Weighted:
        """While the coordinator awaits a conclusion. The sites see each arm's counts of weights."""
        is_treated = self.treatment.labels(table) == 1
        chances = np.clip(self.model.predict(table)[:, 1], _LEAST, 1 - _LEAST, dtype=float)
        if np.isnan(chances).any():
            raise DataError(
                "The propensity model cannot score some rows, such as those of a category that it "
                "has not met. Fit it to the rows that it is to weight."
            )
        tilts = {"ate": 1.0, "att": chances, "overlap": chances * (1 - chances)}[self.estimand]
        weights, arms = tilts / np.where(is_treated, chances, 1 - chances), is_treated.astype(int)
        places = arms * len(_BOUNDS) + np.searchsorted(_BOUNDS, weights)
        own = np.bincount(places, minlength=2 * len(_BOUNDS)).reshape(2, -1)
        counts, sizes = HiddenAggregator(coordinator).ask_all(RowCounts(own), Sum(own.sum(axis=1)))
        floor, name = coordinator.floor, self.treatment.name
        caps = np.array([_cap(arm, floor.rows if floor.binds else 1) for arm in counts])
        capped = np.minimum(_BOUNDS, caps[:, None])
        require_rows(
            floor,
            effective_rows((counts * capped).sum(axis=1), (counts * capped**2).sum(axis=1)),
            f"Each arm of {name!r}, counted in effective rows under its weights,",
            "Use overlap weights or a smaller propensity model",
        )
        if are_capped := bool(counts[capped < _BOUNDS].any()):
            coordinator.notes.append(
                "The largest propensity weights are capped, since results with and without weights "
                "would show those rows. The arms overlap poorly: consider overlap weights."
            )
        weights = np.minimum(weights, caps[arms]) * ((sizes / sizes.sum())[arms] ** self.stabilised)
        described = Weights(name, self.estimand, self.stabilised, self.model.digest(), are_capped)
        return Weighted(is_treated, chances, weights, described)


class WeightedJob:
    """What a job's `weighting`, if it has one, adds to what it asks of a site."""

    __slots__ = ()
    if TYPE_CHECKING:
        weighting: Weighting | None

    @property
    def named(self) -> Named:
        own, weighting = cast(Job, super()).named, self.weighting
        return [*own, ("treatment", weighting.treatment.name)] if weighting else own

    @property
    def model_features(self) -> Sequence[Feature]:
        return self.weighting.model.features if self.weighting else ()

    def demands(self, columns: Sequence[str]) -> Demands:
        own = cast(Job, super()).demands(columns)
        more = without(self.weighting.columns, own.columns) if self.weighting else []
        return replace(own, columns=[*own.columns, *more])

    def text_columns(self) -> Sequence[str]:
        more = self.weighting.model.text_columns if self.weighting else []
        return [*cast(Job, super()).text_columns(), *more]

    def complete_columns(self, columns: Sequence[str]) -> list[str]:
        """Those in which a blank excludes a row."""
        if not self.weighting:
            return []
        return self.weighting.columns[: 1 if self.weighting.blanks == "mean" else None]


def _cap(counts: NDArray[np.int64], floor: int) -> float:
    """The largest weight in an arm, from its histogram.

    A weighted total less the plain one is the sum of each row's value times its weight's distance
    from the mean. So no distance may exceed the root of the sum of the squares of them all, taken
    with the floor's largest weights lowered to the least of those.
    """
    if floor == 1 or counts.sum() < floor:
        return np.inf
    ceiling = _BOUNDS[counts[::-1].cumsum()[::-1] >= floor][-1]
    usual = np.minimum(_BOUNDS, ceiling)
    mean = (counts * usual).sum() / counts.sum()
    most = max(mean + np.sqrt((counts * (usual - mean) ** 2).sum()), ceiling)
    return float(_BOUNDS[min(np.searchsorted(_BOUNDS, most), len(_BOUNDS) - 1)])
