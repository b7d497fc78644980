"""The estimator for a stored model."""

from pathlib import Path
from typing import Any

import msgspec

from hedgerow.estimators.boosting import BoostingClassifier, BoostingRegressor
from hedgerow.estimators.clustering import KMeans, MiniBatchKMeans
from hedgerow.estimators.forests import (
    ForestClassifier,
    ForestRegressor,
    TreeClassifier,
    TreeRegressor,
)
from hedgerow.estimators.linear import estimator_of
from hedgerow.estimators.perceptron import MLPClassifier, MLPRegressor
from hedgerow.estimators.svm import SVC, SVR
from hedgerow.files import PathLike
from hedgerow.models.classical.linear import LinearSettings
from hedgerow.models.fitted import AnyModel, load_model
from hedgerow.models.model import Model
from hedgerow.models.vertical.two_party import TwoPartyOverview
from hedgerow.runtime.vertical_model import VerticalModel

_ESTIMATORS: dict[str, tuple[Any, Any]] = {
    "boosting": (BoostingRegressor, BoostingClassifier),
    "forest": (ForestRegressor, ForestClassifier),
    "extra-trees": (ForestRegressor, ForestClassifier),
    "tree": (TreeRegressor, TreeClassifier),
    "svm": (SVR, SVC),
    "mlp": (MLPRegressor, MLPClassifier),
}
_KEPT_IF_PRIVATE = ("extra_trees", "n_clusters", "scale")  # training chose the other settings


def load(path: PathLike) -> Any:
    """The fitted estimator that `save` or `hedgerow train` wrote."""
    return estimator_for(VerticalModel.load(path) if Path(path).is_dir() else load_model(path))


def estimator_for(model: AnyModel | VerticalModel) -> Any:
    task: Any
    settings: Any
    estimator: Any
    if isinstance(model, VerticalModel):
        task, settings = model.overview.task, model.overview.outline.settings
        record, features = model.overview.record, []
    else:
        task, settings = model.target and model.target.task, model.settings
        record, features = model.record, list(model.features)
    if isinstance(settings, LinearSettings):
        estimator = estimator_of(task, settings, record.rows if record else None)
    else:
        estimator = _with_settings(model, task, settings)
    if "max_iter" in estimator.get_params() and estimator.max_iter == type(settings)().max_iter:
        estimator.max_iter = type(estimator)().max_iter
    if record and record.privacy:
        kept = {k: v for k, v in estimator.get_params().items() if k in _KEPT_IF_PRIVATE}
        estimator = type(estimator)(epsilon=record.privacy.epsilon, **kept)
    estimator._adopt(model, by_name=any(f.name != f"x{i}" for i, f in enumerate(features)))
    return estimator


def _with_settings(model: AnyModel | VerticalModel, task: Any, settings: Any) -> Any:
    if settings.model == "kmeans":
        estimator = MiniBatchKMeans() if settings.batch_size else KMeans()
    else:
        estimator = _ESTIMATORS[settings.model][task in ("binary", "multiclass")]()
    usual = {"poisson": "poisson", "survival": "aft"}.get(task)
    values = {"loss": usual, "criterion": usual, "extra_trees": settings.model == "extra-trees"}
    values |= {k: v for k, v in msgspec.structs.asdict(settings).items() if v not in (None, {})}
    values |= {name: values.get(setting) for setting, name in estimator._aliases.items()}
    if settings.model == "boosting":  # to its estimators, this also means holding rows back
        values.pop("n_iter_no_change", None)
    if isinstance(model, Model) and model.strategy:  # bagging stores a tree a site as one round
        values |= {"strategy": model.strategy, "trees_per_round": 1}
    if isinstance(model, Model) and model.members:
        values |= {"strategy": "local", **msgspec.structs.asdict(model.members.combining)}
    if isinstance(model, VerticalModel) and isinstance(model.overview, TwoPartyOverview):
        values |= msgspec.to_builtins(model.overview.outline.protocol)
    if settings.model == "mlp" and not isinstance(model, VerticalModel) and model.record:
        values["early_stopping"] = model.record.validation_rows > 0
    known = estimator.get_params()
    estimator.set_params(**{k: v for k, v in values.items() if k in known and v is not None})
    return estimator
