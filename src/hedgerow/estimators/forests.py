"""Random forests, extra trees and single trees, with scikit-learn's interface."""

from typing import Any

from hedgerow.estimators.kinds import Classifier, Regressor
from hedgerow.estimators.trees import TreeEstimator
from hedgerow.models.model import Model
from hedgerow.models.target import WantedTask, task_of_loss


class _Forest(TreeEstimator):
    extra_trees: bool
    criterion: str

    def _model_name(self) -> str:
        return "extra-trees" if self.extra_trees else "forest"


class _Tree(TreeEstimator):
    criterion: str

    def _model_name(self) -> str:
        return "tree"


class ForestClassifier(Classifier[Model], _Forest):
    """A random forest, or extra trees, for two or more classes."""

    def __init__(
        self,
        n_estimators: int | None = None,
        *,
        extra_trees: bool = False,
        bootstrap: bool | None = None,
        criterion: str = "gini",
        max_depth: int | None = None,
        max_features: float | str | None = None,
        max_bins: int | None = None,
        min_samples_leaf: int | None = None,
        strategy: str = "joint",
        combine: str | None = None,
        n_kept: int | None = None,
        class_weight: Any = None,
        epsilon: float | None = None,
        schema: Any = None,
        delta: float | None = None,
        max_rows_per_person: int | None = None,
        site_epsilons: Any = None,
        honest_sites: int | None = None,
        categorical_features: Any = None,
        validation_fraction: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self._store(locals())


class ForestRegressor(Regressor[Model], _Forest):
    """A random forest, or extra trees, for amounts and counts."""

    def __init__(
        self,
        n_estimators: int | None = None,
        *,
        extra_trees: bool = False,
        bootstrap: bool | None = None,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        max_features: float | str | None = None,
        max_bins: int | None = None,
        min_samples_leaf: int | None = None,
        strategy: str = "joint",
        combine: str | None = None,
        n_kept: int | None = None,
        epsilon: float | None = None,
        schema: Any = None,
        delta: float | None = None,
        max_rows_per_person: int | None = None,
        site_epsilons: Any = None,
        honest_sites: int | None = None,
        categorical_features: Any = None,
        validation_fraction: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self._store(locals())

    def _task(self) -> WantedTask:
        return task_of_loss(self.criterion)


class TreeClassifier(Classifier[Model], _Tree):
    """One decision tree for two or more classes."""

    def __init__(
        self,
        *,
        criterion: str = "gini",
        max_depth: int | None = None,
        max_features: float | str | None = None,
        max_bins: int | None = None,
        min_samples_leaf: int | None = None,
        strategy: str = "joint",
        combine: str | None = None,
        class_weight: Any = None,
        epsilon: float | None = None,
        schema: Any = None,
        delta: float | None = None,
        max_rows_per_person: int | None = None,
        site_epsilons: Any = None,
        honest_sites: int | None = None,
        categorical_features: Any = None,
        validation_fraction: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self._store(locals())


class TreeRegressor(Regressor[Model], _Tree):
    """One decision tree for amounts and counts."""

    def __init__(
        self,
        *,
        criterion: str = "squared_error",
        max_depth: int | None = None,
        max_features: float | str | None = None,
        max_bins: int | None = None,
        min_samples_leaf: int | None = None,
        strategy: str = "joint",
        combine: str | None = None,
        epsilon: float | None = None,
        schema: Any = None,
        delta: float | None = None,
        max_rows_per_person: int | None = None,
        site_epsilons: Any = None,
        honest_sites: int | None = None,
        categorical_features: Any = None,
        validation_fraction: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self._store(locals())

    def _task(self) -> WantedTask:
        return task_of_loss(self.criterion)
