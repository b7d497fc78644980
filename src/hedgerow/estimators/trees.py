"""Gradient-boosted trees, random forests, extra trees and single trees."""

from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from hedgerow.data.encoding import encode_table, finite
from hedgerow.data.roles import Roles
from hedgerow.data.table import Table
from hedgerow.errors import SettingError
from hedgerow.estimators.base import Classifier, Estimator, Floats, Regressor
from hedgerow.estimators.inputs import column_names
from hedgerow.estimators.offsets import OffsetClassifier, OffsetEstimator
from hedgerow.estimators.parameters import PrivacyParameters, ProtocolParameter, with_parameters
from hedgerow.models.export.rules import as_rules
from hedgerow.models.losses import LOSSES, loss_named
from hedgerow.models.model import Model
from hedgerow.models.settings import BoostingSettings, about
from hedgerow.models.target import WantedTask
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.vertical_model import VerticalModel

_BOOSTING = BoostingSettings()


@with_parameters
class TreeEstimator(PrivacyParameters, ProtocolParameter, Estimator[Model]):
    # A parameter that private training also takes defaults to None, so that it may choose.
    max_bins: int | None = None
    min_samples_leaf: int | None = None
    strategy: str = "joint"

    def encode(self, X: Any) -> NDArray[np.float32]:
        """The matrix that an exported model takes: categories as codes, dates as days.

        Parameters
        ----------
        X : table
        """
        features = [replace(feature, groups=()) for feature in self._ordinary().features]
        columns = encode_table(features, Estimator._table(self, X))  # which needs no offset
        return np.column_stack([finite(column) for column in columns])

    def rules(self, tree: int = 0) -> str:
        """One tree, as text.

        Parameters
        ----------
        tree : int, default=0
            Which, counting from 0.
        """
        return as_rules(self._ordinary(), tree)

    @property
    def n_iter_(self) -> int:
        """The rounds that were kept."""
        model = self._fitted()
        return (model.overview.outline if isinstance(model, VerticalModel) else model).n_rounds

    @property
    def feature_importances_(self) -> Floats:
        """Shares of the total gain or, in a site's copy of the model, of the splits."""
        if isinstance(self._fitted(), VerticalModel):
            raise AttributeError("A sealed model has site_importances_ instead.")
        return self._ordinary().importances()

    @property
    def site_importances_(self) -> dict[str, float]:
        """Each site's importance to a vertical model."""
        if isinstance(self._fitted(), Model):
            raise AttributeError("Only a sealed model has importances by site.")
        return self._vertical().overview.importances()

    def _parameters_for(self, model: Any, task: str | None, settings: Any) -> dict[str, Any]:
        values = super()._parameters_for(model, task, settings)
        if isinstance(model, Model) and model.strategy:  # bagging stores a tree a site as one round
            values |= {"strategy": model.strategy, "trees_per_round": 1}
        if isinstance(model, Model) and model.protocol:
            values["protocol"] = model.protocol
        if isinstance(model, Model) and model.members:
            values |= {"strategy": "local", **asdict(model.members.combining)}
        return values


@with_parameters
class Stagewise(TreeEstimator):
    """What boosted trees and scorecards share."""

    n_estimators: int | None = field(default=None, kw_only=False)
    learning_rate: float | None = None
    min_samples_leaf: int = _BOOSTING.min_samples_leaf
    subsample: float = _BOOSTING.subsample
    max_features: int | float = _BOOSTING.max_features
    l1_regularization: float = _BOOSTING.l1_regularization
    l2_regularization: float = _BOOSTING.l2_regularization
    monotonic_cst: Any = None
    n_iter_no_change: Annotated[
        int | None,
        about(
            "Stop after this many rounds with no gain in validation loss, and keep the best. "
            "Either this or `validation_fraction` turns early stopping on; the other is then "
            f"{_BOOSTING.n_iter_no_change} or 0.1."
        ),
    ] = None
    gradient_sampling: bool = False
    share_first_tree: bool = False
    mechanism: str | None = None

    def _values(self, X: Table | Federation, roles: Roles) -> dict[str, Any]:
        values = super()._values(X, roles)
        values.pop("warm_start", None)
        if (signs := values.get("monotonic_cst")) is None:
            return values
        if isinstance(signs, Mapping):
            names, signs = column_names(list(signs), X), list(signs.values())
        elif isinstance(X, Federation) or len(signs) != len(names := roles.features(X.names)):
            raise SettingError("Give monotonic_cst by column name, or a sign for each feature.")
        return values | {"monotonic_cst": dict(zip(names, signs, strict=True))}

    def _parameters_for(self, model: Any, task: str | None, settings: Any) -> dict[str, Any]:
        values = super()._parameters_for(model, task, settings)
        del values["n_iter_no_change"]  # as a parameter, it would also hold rows back
        values["loss"] = settings.loss or next((n for n in LOSSES if LOSSES[n].task == task), None)
        return values


@with_parameters
class _Boosting(Stagewise, OffsetEstimator[Model]):
    _model: ClassVar[str] = "boosting"

    max_depth: int | None = None
    trees_per_round: int = _BOOSTING.trees_per_round
    warm_start: Annotated[
        bool, about("Add rounds to the fitted or loaded model, up to `n_estimators` in all.")
    ] = False

    def _offset_column(self) -> str | None:
        return self._ordinary().offset_column or None

    def _start(self) -> Model | None:
        return self._ordinary() if self.warm_start and hasattr(self, "model_") else None


@with_parameters
class BoostingClassifier(OffsetClassifier[Model], _Boosting):
    """Gradient-boosted trees for two or more classes.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> model = hr.BoostingClassifier(max_depth=4).fit(sites, "disease", drop="patient_id")
    >>> model.predict_proba("new_patients.csv").shape
    (20, 2)
    """

    class_weight: Any = None


@with_parameters
class BoostingRegressor(Regressor[Model], _Boosting):
    """Gradient-boosted trees for amounts, counts and survival times.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> costs = hr.BoostingRegressor(loss="tweedie").fit(sites, "cost")
    >>> survival = hr.BoostingRegressor(loss="aft").fit(sites, "days", event="died")
    """

    loss: str = "squared_error"
    huber_delta: float | None = None
    tweedie_power: float = _BOOSTING.tweedie_power
    aft_scale: float = _BOOSTING.aft_scale

    def predict(self, X: Any, offset: Any = None) -> Floats:
        """The expected label or, for survival, a risk: minus the log of the median time.

        Parameters
        ----------
        X : table or Federation
            Columns are matched by name. A vertical model takes its sites.
        offset : float or array-like, optional
            For a model with an offset, if `X` lacks that column.
        """
        return super().predict(self._with_offset(X, offset))

    def _task(self) -> WantedTask:
        return loss_named(self.loss or "squared_error").task


@with_parameters
class _Tree(TreeEstimator):
    _model: ClassVar[str] = "tree"

    max_depth: int | None = None
    max_features: int | float | str | None = None
    combine: str | None = None

    def _parameters_for(self, model: Any, task: str | None, settings: Any) -> dict[str, Any]:
        return super()._parameters_for(model, task, settings) | {
            "criterion": settings.criterion or ("poisson" if task == "poisson" else None),
            "extra_trees": settings.model == "extra-trees",
        }


@with_parameters
class _Forest(_Tree):
    _model: ClassVar[str] = "forest"

    n_estimators: int | None = field(default=None, kw_only=False)
    extra_trees: Annotated[
        bool, about("Grow extremely randomised trees, which try few thresholds for a column.")
    ] = False
    bootstrap: bool | None = None
    n_kept: int | None = None

    def _model_name(self) -> str:
        return "extra-trees" if self.extra_trees else "forest"

    def _could_train(self, task: str | None, settings: Any) -> bool:
        return settings.model in ("forest", "extra-trees")

    def _values(self, X: Table | Federation, roles: Roles) -> dict[str, Any]:
        values = super()._values(X, roles)
        values.pop("extra_trees", None)
        return values


@with_parameters
class _ImpurityClassifier(Classifier[Model]):
    criterion: str = "gini"
    class_weight: Any = None


@with_parameters
class _ImpurityRegressor(Regressor[Model]):
    criterion: str = "squared_error"

    def _task(self) -> WantedTask:
        return "poisson" if self.criterion == "poisson" else "regression"


@with_parameters
class ForestClassifier(_ImpurityClassifier, _Forest):
    """A random forest, or extra trees, for two or more classes.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> forest = hr.ForestClassifier(200, max_features=2).fit(sites, "disease")
    """


@with_parameters
class ForestRegressor(_ImpurityRegressor, _Forest):
    """A random forest, or extra trees, for amounts and counts.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> forest = hr.ForestRegressor(extra_trees=True).fit(sites, "cost")
    """


@with_parameters
class TreeClassifier(_ImpurityClassifier, _Tree):
    """One decision tree for two or more classes.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> tree = hr.TreeClassifier(criterion="entropy", max_depth=3).fit(sites, "disease")
    >>> text = tree.rules()
    """


@with_parameters
class TreeRegressor(_ImpurityRegressor, _Tree):
    """One decision tree for amounts and counts.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> tree = hr.TreeRegressor(max_depth=3).fit(sites, "cost")
    """
