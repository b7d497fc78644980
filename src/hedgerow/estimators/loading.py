"""The estimator for a stored model."""

from pathlib import Path
from typing import Any

from hedgerow.errors import DataError
from hedgerow.estimators import classical, linear, scorecard, trees
from hedgerow.estimators.base import Estimator
from hedgerow.files import PathLike
from hedgerow.models.fitted import AnyModel, load_model
from hedgerow.models.settings import Points
from hedgerow.runtime.vertical_model import VerticalModel

ESTIMATORS: tuple[type[Estimator[Any]], ...] = (  # a model goes to the first that could train it
    scorecard.ScorecardClassifier,
    trees.BoostingClassifier,
    trees.BoostingRegressor,
    trees.ForestClassifier,
    trees.ForestRegressor,
    trees.TreeClassifier,
    trees.TreeRegressor,
    linear.LinearRegression,
    linear.LogisticRegression,
    linear.PoissonRegressor,
    linear.NegativeBinomialRegressor,
    linear.GammaRegressor,
    linear.CoxRegression,
    classical.SVC,
    classical.LinearSVC,
    classical.SVR,
    classical.KMeans,
    classical.MiniBatchKMeans,
    classical.MLPClassifier,
    classical.MLPRegressor,
)
# Training chose the other settings.
_KEPT_IF_PRIVATE = ("extra_trees", "n_clusters", "scale", *Points.__struct_fields__)


def load(path: PathLike) -> Any:
    """The fitted estimator that `save` or `hedgerow train` wrote.

    Parameters
    ----------
    path : path
        A model's file, or a vertical model's folder.

    Examples
    --------
    >>> model = hr.load("model.json")
    >>> predictions = model.predict("new_patients.csv")
    """
    return estimator_for(VerticalModel.load(path) if Path(path).is_dir() else load_model(path))


def estimator_for(model: AnyModel | VerticalModel) -> Any:
    """Fitted, and with the parameters that would train the model again."""
    if isinstance(model, VerticalModel):
        task, settings = model.overview.task, model.overview.outline.settings
        record, features = model.overview.record, []
    else:
        task, settings = model.target and model.target.task, model.settings
        record, features = model.record, list(model.features)
    blank = (kind() for kind in ESTIMATORS)
    estimator = next((each for each in blank if each._could_train(task, settings)), None)
    if estimator is None:
        raise DataError(f"No estimator has the model {settings.model!r} for the task {task!r}.")
    values = estimator._parameters_for(model, task, settings)
    if record and record.privacy:
        values = {name: values.get(name) for name in _KEPT_IF_PRIVATE}
        values["epsilon"] = record.privacy.epsilon
    known = estimator.get_params()
    estimator.set_params(**{k: v for k, v in values.items() if k in known and v is not None})
    is_named = not features or any(f.name != f"x{i}" for i, f in enumerate(features))
    estimator._adopt(model, by_name=is_named)
    return estimator
