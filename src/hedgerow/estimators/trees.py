"""What the estimators of trees share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hedgerow.data.encoding import encode_table, finite
from hedgerow.data.roles import Roles
from hedgerow.data.table import Table
from hedgerow.errors import SettingError
from hedgerow.estimators.base import Estimator, Floats
from hedgerow.estimators.inputs import column_names
from hedgerow.models.export.rules import as_rules
from hedgerow.models.model import Model
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.vertical_model import VerticalModel


class TreeEstimator(Estimator[Model]):
    warm_start = False

    def encode(self, X: Any) -> NDArray[np.float32]:
        """The matrix that an exported model takes: categories as codes, dates as days."""
        features = [replace(feature, groups=()) for feature in self._ordinary().features]
        columns = encode_table(features, self._table(X))
        return np.column_stack([finite(column) for column in columns])

    def rules(self, tree: int = 0) -> str:
        """One tree, as text."""
        return as_rules(self._ordinary(), tree)

    @property
    def n_iter_(self) -> int:
        model = self._fitted()
        return (model.overview.outline if isinstance(model, VerticalModel) else model).n_rounds

    @property
    def feature_importances_(self) -> Floats:
        if isinstance(self._fitted(), VerticalModel):
            raise AttributeError("A sealed model has site_importances_ instead.")
        return self._ordinary().importances()

    @property
    def site_importances_(self) -> dict[str, float]:
        if isinstance(self._fitted(), Model):
            raise AttributeError("Only a sealed model has importances by site.")
        return self._sealed().overview.importances()

    def _start(self) -> Model | None:
        return self._ordinary() if self.warm_start and hasattr(self, "model_") else None

    def _values(self, X: Table | Federation, roles: Roles) -> dict[str, Any]:
        values = super()._values(X, roles)
        for name in ("warm_start", "extra_trees"):
            values.pop(name, None)
        if (signs := values.get("monotonic_cst")) is None:
            return values
        if isinstance(signs, Mapping):
            names, signs = column_names(list(signs), X), list(signs.values())
        elif isinstance(X, Federation) or len(signs) != len(names := roles.features(X.names)):
            raise SettingError("Give monotonic_cst by column name, or a sign for each feature.")
        return values | {"monotonic_cst": dict(zip(names, signs, strict=True))}
