"""What the estimators for models other than trees share."""

import warnings
from typing import Any, Generic, Self, TypeVar, cast

from hedgerow.data.roles import Roles
from hedgerow.data.table import Table
from hedgerow.estimators.base import Estimator
from hedgerow.models.classical.head import Head
from hedgerow.models.classical.model import ClassicalModel
from hedgerow.runtime.coordinator import Federation

OwnHead = TypeVar("OwnHead", bound=Head)


class ClassicalEstimator(Estimator[ClassicalModel], Generic[OwnHead]):
    """docs/classical.md lists the parameters."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> Self:
        super().fit(X, y, sample_weight, **options)
        for note in getattr(self.model_, "notes", ()):  # the run has already given its own
            warnings.warn(note, stacklevel=2)
        return self

    fit.__doc__ = Estimator.fit.__doc__

    @property
    def n_iter_(self) -> int:
        return cast(Any, self._head()).n_iter

    def _head(self) -> OwnHead:
        return cast(OwnHead, self._ordinary().head)

    def _values(self, X: Table | Federation, roles: Roles) -> dict[str, Any]:
        values = super()._values(X, roles)
        is_own = not isinstance(X, Federation) and values.get("epsilon") is None
        if values["min_samples_leaf"] is None and is_own:
            values["min_samples_leaf"] = 1  # one's own rows need no protection from oneself
        return values
