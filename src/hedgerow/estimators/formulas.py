"""Estimators that take a formula, which may name their label, event, entry and offset."""

from typing import Any

from hedgerow.estimators.base import Estimator
from hedgerow.estimators.parameters import with_parameters
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.formulas import formula_roles
from hedgerow.runtime.registry import TrainingJob


@with_parameters
class FormulaEstimator(Estimator[ClassicalModel]):
    formula: str | None = None

    @property
    def knots_(self) -> dict[str, tuple[float, ...]]:
        """The knots of each of the formula's splines. The first and the last are its boundary."""
        formula = self._ordinary().design.formula
        return formula.knots if formula else {}

    def _job(self, X: Any, y: Any, *others: Any, **roles: Any) -> tuple[Federation, TrainingJob]:
        if self.formula is not None:
            roles |= formula_roles(self.formula, roles | {"label": y})
            y = roles.pop("label", y)
        return super()._job(X, y, *others, **roles)
