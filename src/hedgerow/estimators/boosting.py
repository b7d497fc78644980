"""Gradient-boosted trees, with scikit-learn's interface."""

from typing import Any

import numpy as np

from hedgerow.estimators.base import Floats
from hedgerow.estimators.kinds import Classifier, Regressor
from hedgerow.estimators.partitions import by_partition
from hedgerow.estimators.trees import TreeEstimator
from hedgerow.models.model import Model
from hedgerow.models.target import WantedTask, task_of_loss


class BoostingClassifier(Classifier[Model], TreeEstimator):
    """Gradient-boosted trees for two or more classes."""

    def __init__(
        self,
        n_estimators: int | None = None,
        *,
        max_depth: int | None = None,
        learning_rate: float | None = None,
        max_bins: int | None = None,
        min_samples_leaf: int = 20,
        strategy: str = "joint",
        protocol: str | None = None,
        gradient_sampling: bool = False,
        share_first_tree: bool = False,
        mechanism: str | None = None,
        epsilon: float | None = None,
        schema: Any = None,
        delta: float | None = None,
        max_rows_per_person: int | None = None,
        site_epsilons: Any = None,
        honest_sites: int | None = None,
        trees_per_round: int = 1,
        subsample: float = 1.0,
        max_features: float = 1.0,
        l1_regularization: float = 0.0,
        l2_regularization: float = 1.0,
        class_weight: Any = None,
        monotonic_cst: Any = None,
        categorical_features: Any = None,
        validation_fraction: float | None = None,
        n_iter_no_change: int | None = None,
        warm_start: bool = False,
        random_state: Any = 0,
    ) -> None:
        self._store(locals())

    @by_partition
    def decision_function(self, X: Any) -> Floats:
        scores = self._ordinary().scores(self._table(X)).astype(np.float64)
        return scores[0] if len(scores) == 1 else scores.T

    def _model_name(self) -> str:
        return "boosting"


class BoostingRegressor(Regressor[Model], TreeEstimator):
    """Gradient-boosted trees for amounts, counts and survival times."""

    loss: Any

    def __init__(
        self,
        n_estimators: int | None = None,
        *,
        loss: str = "squared_error",
        max_depth: int | None = None,
        learning_rate: float | None = None,
        max_bins: int | None = None,
        min_samples_leaf: int = 20,
        strategy: str = "joint",
        protocol: str | None = None,
        gradient_sampling: bool = False,
        share_first_tree: bool = False,
        mechanism: str | None = None,
        epsilon: float | None = None,
        schema: Any = None,
        delta: float | None = None,
        max_rows_per_person: int | None = None,
        site_epsilons: Any = None,
        honest_sites: int | None = None,
        trees_per_round: int = 1,
        subsample: float = 1.0,
        max_features: float = 1.0,
        l1_regularization: float = 0.0,
        l2_regularization: float = 1.0,
        huber_delta: float | None = None,
        tweedie_power: float = 1.5,
        aft_scale: float = 1.0,
        monotonic_cst: Any = None,
        categorical_features: Any = None,
        validation_fraction: float | None = None,
        n_iter_no_change: int | None = None,
        warm_start: bool = False,
        random_state: Any = 0,
    ) -> None:
        self._store(locals())

    def _model_name(self) -> str:
        return "boosting"

    def _task(self) -> WantedTask:
        return task_of_loss(self.loss)
