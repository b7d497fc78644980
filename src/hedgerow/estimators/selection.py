"""Cross-validation and parameter search, on a federation or a table.

No party can list the rows, so folds are made of the blocks into which each site puts its rows or
people, under its own secret.
"""

import inspect
from collections.abc import Iterable
from numbers import Integral
from typing import Any, Literal, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.model_selection import ParameterGrid, ParameterSampler
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from hedgerow.data.roles import Fold
from hedgerow.errors import SettingError
from hedgerow.estimators.base import Estimator, usual_metric
from hedgerow.models.metrics import LOWER_IS_BETTER, NAMES
from hedgerow.models.model import Metrics
from hedgerow.models.settings import checked
from hedgerow.protocols.horizontal.dp.job import PrivateJob
from hedgerow.protocols.horizontal.evaluation import evaluation_job
from hedgerow.protocols.vertical.job import VerticalJob
from hedgerow.runtime import validation
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.jobs import on_subset
from hedgerow.runtime.registry import TrainingJob
from hedgerow.runtime.screening import run_test
from hedgerow.runtime.validation import SiteValidation

By = Literal["row", "person", "site"]
_SEARCH = "_search"  # how a search says what it has yet to fit: its candidates, and any refit
_SCIKIT_LEARN_NAMES = {
    "roc_auc": "auc",
    "neg_log_loss": "log_loss",
    "neg_root_mean_squared_error": "rmse",
    "neg_mean_absolute_error": "mae",
    "neg_mean_poisson_deviance": "deviance",
}


def cross_validate(
    estimator: Estimator[Any],
    X: Any,
    y: Any = None,
    *,
    cv: int | None = None,
    by: By | None = None,
    scoring: str | None = None,
    random_state: int = 0,
    **fit_params: Any,
) -> dict[str, NDArray[np.float64]]:
    """Each fold's `fit_time`, `test_<metric>` for every metric, and `test_score`.

    Parameters
    ----------
    estimator : estimator
        One of Hedgerow's. It is left as it is.
    X : Federation or table
        Sites or one table. At vertical sites, each fold takes two jobs of their quota.
    y : str or array-like, optional
        The label, as for `fit`.
    cv : int, optional
        The number of folds: by default 5, or one for each site. It cannot be a splitter.
    by : {"row", "person", "site"}, optional
        What the folds divide. By default rows or, given `person=`, people.
    scoring : str, optional
        The metric for `test_score`, which is negated if lower is better. By default, the one that
        the estimator's `score` gives.
    random_state : int, default=0
        Seeds the folds.
    **fit_params
        The columns' roles, as for `fit`.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> scores = hr.cross_validate(hr.TreeClassifier(), sites, "disease", cv=3)
    >>> scores["test_auc"].shape
    (3,)
    """
    if cv is not None and not isinstance(cv, Integral):
        raise SettingError(
            f"cv must be a number of folds, not a {type(cv).__name__}. A splitter or a list of "
            "splits names rows, and no party can list the rows of a federation. For groups, give "
            "person= or by='site'. On one table, scikit-learn's own tools take any splitter."
        )
    n_candidates, n_refits = fit_params.pop(_SEARCH, (1, 0))
    sites, job = _job_of(estimator, X, y, fit_params)
    if isinstance(job, PrivateJob):
        raise SettingError("With an epsilon, use validation rows: folds' scores are not private.")
    if by not in (None, "site", "person" if job.roles.person else "row"):
        raise SettingError("Folds are by 'row', by 'site', or by 'person' if person= is given.")
    count = (len(sites.names) if by == "site" else 5) if cv is None else cv
    if by == "site" and not 2 <= count <= len(sites.names):
        raise SettingError(f"Cannot make {count} folds of {len(sites.names)} sites.")
    if isinstance(job, VerticalJob) and len(job.id_columns) > 1 and not job.roles.person:
        raise SettingError(
            "With an id of several columns, folds could divide a person: give person=."
        )
    if scoring not in (None, *_SCIKIT_LEARN_NAMES, *NAMES):
        raise SettingError(f"There is no metric {scoring!r}. Choose from {', '.join(NAMES)}.")
    values = {"index": 0, "count": count, "seed": random_state}
    first = checked(Fold, values, {"count": "cv (a number of folds)", "seed": "random_state"})
    folds = []
    for index in range(first.count):
        fold = msgspec.structs.replace(first, index=index, by_site=by == "site")
        turn = msgspec.structs.replace(job, test_fold=fold)
        if isinstance(turn, VerticalJob) and not index:
            tests = job.task == "classification"  # other tests count as scores, not as jobs
            n_jobs = n_candidates * count * (1 + tests) + n_refits * (
                1 + tests * bool(job.roles.test)
            )
            turn = msgspec.structs.replace(turn, n_planned=n_jobs)
        trained = sites.run(turn)
        if isinstance(job, VerticalJob):
            metrics = run_test(trained.result, sites, fold).metrics()
        else:
            test = evaluation_job(trained.result, fold, job.roles.person)
            metrics = sites.run(on_subset(test, job.subset or None)).result
        score = _score(metrics, scoring, f"Fold {index}")
        results = {f"test_{key}": value for key, value in metrics.items()}
        folds.append({"fit_time": trained.seconds, "test_score": score, **results})
    keys = dict.fromkeys(key for fold_results in folds for key in fold_results)
    return {key: np.array([results.get(key, np.nan) for results in folds]) for key in keys}


def leave_site_out(
    estimator: Estimator[Any], X: Any, y: Any = None, **fit_params: Any
) -> SiteValidation:
    """Test on each site a model that is trained on the others, and pool the sites' figures by
    random effects. Where sites have policies, each must have `allow_site_folds`.

    Parameters
    ----------
    estimator, X, y, **fit_params
        As for `cross_validate`.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> result = hr.leave_site_out(hr.LogisticRegression(), sites, "disease", drop="patient_id")
    >>> result.sites.groups, result.pooled["auc"].sites
    (['leeds', 'york', 'hull'], 3)
    """
    return validation.leave_site_out(*_job_of(estimator, X, y, fit_params))


def _job_of(
    estimator: Estimator[Any], X: Any, y: Any, fit_params: dict[str, Any]
) -> tuple[Federation, TrainingJob]:
    if not isinstance(estimator, Estimator):
        raise SettingError(
            f"This takes one of Hedgerow's estimators, not a {type(estimator).__name__}. On one "
            "table, scikit-learn's own tools take any, such as a pipeline or a search."
        )
    if unknown := fit_params.keys() - inspect.signature(Estimator._job).parameters.keys():
        advice = " For groups, give person= or by='site'." * ("groups" in unknown)
        raise SettingError(f"Cross-validation takes no {min(unknown)}=.{advice}")
    fresh: Estimator[Any] = clone(estimator)
    return fresh._job(X, y, **fit_params)


def _score(metrics: Metrics, scoring: str | None, subject: str) -> float:
    """Higher is better."""
    name = _SCIKIT_LEARN_NAMES.get(scoring or "", scoring)
    name = name or ("inertia" if "inertia" in metrics else usual_metric(metrics))
    if name not in metrics:
        raise SettingError(f"{subject} has no {name!r}. It has {', '.join(metrics)}.")
    return -metrics[name] if name in LOWER_IS_BETTER else metrics[name]


def cross_val_score(
    estimator: Estimator[Any], X: Any, y: Any = None, **options: Any
) -> NDArray[np.float64]:
    """Each fold's score: the `test_score` of `cross_validate`.

    Parameters
    ----------
    estimator, X, y, **options
        As for `cross_validate`.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> hr.cross_val_score(hr.TreeClassifier(), sites, "disease", by="site").shape
    (3,)
    """
    return cross_validate(estimator, X, y, **options)["test_score"]


def _estimator_has(method: str) -> Any:
    return available_if(lambda search: hasattr(search.estimator, method))


class _Search(MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    estimator: Estimator[Any]
    scoring: str | None
    cv: int | None
    by: By | None
    refit: bool

    def __sklearn_tags__(self) -> Any:
        tags, inner = super().__sklearn_tags__(), get_tags(self.estimator)
        for name in ("estimator_type", "classifier_tags", "regressor_tags", "input_tags"):
            setattr(tags, name, getattr(inner, name))
        return tags

    def fit(self, X: Any, y: Any = None, **fit_params: Any) -> Self:
        """Cross-validate each candidate, and set `cv_results_`, `best_params_`, `best_score_`,
        `best_index_` and `best_estimator_`.

        Parameters
        ----------
        X, y, **fit_params
            As for `cross_validate`.
        """
        if not (candidates := list(self._candidates())):
            raise SettingError("There are no parameters to try.")
        options = {"cv": self.cv, "by": self.by, "scoring": self.scoring, **fit_params}
        rows = []
        for done, candidate in enumerate(candidates):
            options[_SEARCH] = len(candidates) - done, int(self.refit)
            rows.append(cross_val_score(self._with(candidate), X, y, **options))
        scores = np.array(rows)
        means = scores.mean(axis=1)
        self.cv_results_ = {
            "params": candidates,
            **{f"split{i}_test_score": fold for i, fold in enumerate(scores.T)},
            "mean_test_score": means,
            "std_test_score": scores.std(axis=1),
            "rank_test_score": 1 + (means > means[:, None]).sum(axis=1),
        }
        self.best_index_ = int(means.argmax())
        self.best_params_, self.best_score_ = candidates[self.best_index_], float(means.max())
        if self.refit:
            self.best_estimator_ = self._with(self.best_params_).fit(X, y, **fit_params)
        return self

    def score(self, X: Any, y: Any = None, **options: Any) -> float:
        """The best estimator's score by `scoring`, on the scale of `best_score_`.

        Parameters
        ----------
        X, y, **options
            As for `evaluate`.
        """
        return _score(self._best().evaluate(X, y, **options), self.scoring, "This evaluation")

    def predict(self, X: Any, **options: Any) -> NDArray[Any]:
        """The best estimator's `predict`.

        Parameters
        ----------
        X, **options
            As for that method.
        """
        return self._best().predict(X, **options)

    @_estimator_has("predict_proba")
    def predict_proba(self, X: Any, **options: Any) -> NDArray[Any]:
        """The best estimator's `predict_proba`.

        Parameters
        ----------
        X, **options
            As for that method.
        """
        return self._best().predict_proba(X, **options)

    @_estimator_has("predict_log_proba")
    def predict_log_proba(self, X: Any, **options: Any) -> NDArray[Any]:
        """The best estimator's `predict_log_proba`.

        Parameters
        ----------
        X, **options
            As for that method.
        """
        return self._best().predict_log_proba(X, **options)

    @_estimator_has("decision_function")
    def decision_function(self, X: Any, **options: Any) -> NDArray[Any]:
        """The best estimator's `decision_function`.

        Parameters
        ----------
        X, **options
            As for that method.
        """
        return self._best().decision_function(X, **options)

    @property
    def classes_(self) -> NDArray[Any]:
        return self._best().classes_

    def _best(self) -> Estimator[Any]:
        check_is_fitted(self, "best_estimator_", msg="Fit this %(name)s first, with refit=True.")
        return self.best_estimator_

    def _with(self, parameters: dict[str, Any]) -> Estimator[Any]:
        return clone(self.estimator).set_params(**parameters)

    def _candidates(self) -> Iterable[dict[str, Any]]:
        raise NotImplementedError


class GridSearchCV(_Search):
    """Cross-validates every combination of some parameters' values.

    Parameters
    ----------
    estimator : estimator
        One of Hedgerow's.
    param_grid : dict or list of dict
        The values to try for each parameter.
    scoring : str, optional
        As for `cross_validate`.
    cv : int, optional
        The number of folds: by default 5, or one for each site.
    by : {"row", "person", "site"}, optional
        What the folds divide.
    refit : bool, default=True
        Fit `best_estimator_` to all the rows.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> search = hr.GridSearchCV(hr.TreeClassifier(), {"max_depth": [1, 2]}, scoring="auc", cv=2)
    >>> auc = search.fit(sites, "disease").score(test_sites)
    """

    def __init__(
        self,
        estimator: Estimator[Any],
        param_grid: Any,
        *,
        scoring: str | None = None,
        cv: int | None = None,
        by: By | None = None,
        refit: bool = True,
    ) -> None:
        self.estimator, self.param_grid = estimator, param_grid
        self.scoring, self.cv, self.by, self.refit = scoring, cv, by, refit

    def _candidates(self) -> Iterable[dict[str, Any]]:
        return ParameterGrid(self.param_grid)


class RandomizedSearchCV(_Search):
    """Cross-validates random draws of some parameters' values.

    Parameters
    ----------
    estimator : estimator
        One of Hedgerow's.
    param_distributions : dict or list of dict
        A list or a SciPy distribution for each parameter.
    n_iter : int, default=10
        The number of draws.
    scoring : str, optional
        As for `cross_validate`.
    cv : int, optional
        The number of folds: by default 5, or one for each site.
    by : {"row", "person", "site"}, optional
        What the folds divide.
    refit : bool, default=True
        Fit `best_estimator_` to all the rows.
    random_state : int or RandomState, optional
        Seeds the draws.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> space = {"max_depth": [1, 2, 3], "min_samples_leaf": [20, 40]}
    >>> search = hr.RandomizedSearchCV(hr.TreeClassifier(), space, n_iter=2, cv=2)
    >>> best = search.fit(sites, "disease").best_params_
    """

    def __init__(
        self,
        estimator: Estimator[Any],
        param_distributions: Any,
        *,
        n_iter: int = 10,
        scoring: str | None = None,
        cv: int | None = None,
        by: By | None = None,
        refit: bool = True,
        random_state: Any = None,
    ) -> None:
        self.estimator, self.param_distributions = estimator, param_distributions
        self.n_iter, self.random_state = n_iter, random_state
        self.scoring, self.cv, self.by, self.refit = scoring, cv, by, refit

    def _candidates(self) -> Iterable[dict[str, Any]]:
        return ParameterSampler(
            self.param_distributions, self.n_iter, random_state=self.random_state
        )
