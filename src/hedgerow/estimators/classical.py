"""k-means, support vector machines and perceptrons, and what they share with regressions."""

import warnings
from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Any, ClassVar, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.roles import NO_LABEL, Roles
from hedgerow.data.table import Table
from hedgerow.errors import SettingError
from hedgerow.estimators.base import Classifier, Estimator, Floats, Regressor, as_decision
from hedgerow.estimators.inputs import as_vector, by_partition
from hedgerow.estimators.parameters import PrivacyParameters, with_parameters
from hedgerow.estimators.sklearn_bases import ClustererMixin
from hedgerow.models.kmeans import KMeansPredictor, TableUnits
from hedgerow.models.mlp import MLPPredictor
from hedgerow.models.model import Metrics
from hedgerow.models.parametric import Predictor
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.models.settings import KMeansSettings, MLPSettings, SVMSettings, about
from hedgerow.models.svm import SVMPredictor
from hedgerow.protocols.horizontal.evaluation import evaluation_job
from hedgerow.runtime.cluster.connection import is_on_cluster
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.jobs import on_subset
from hedgerow.runtime.registry import TrainingJob
from hedgerow.runtime.simulation import Simulation

OwnHead = TypeVar("OwnHead", bound=Predictor)
_KMEANS, _SVM, _MLP = KMeansSettings(), SVMSettings(), MLPSettings()


@with_parameters
class ClassicalEstimator(Estimator[ClassicalModel], Generic[OwnHead]):
    min_samples_leaf: int | None = None

    @property
    def n_iter_(self) -> int:
        """The iterations that were run."""
        return cast(Any, self._head()).n_iter

    def _after_fit(self, X: Any) -> None:
        for note in getattr(self.model_, "notes", ()):  # the run has already given its own
            warnings.warn(note, stacklevel=3)

    def _head(self) -> OwnHead:
        return cast(OwnHead, self._ordinary().head)

    def _values(self, X: Table | Federation, roles: Roles) -> dict[str, Any]:
        values = super()._values(X, roles)
        is_own = not isinstance(X, Federation) and values.get("epsilon") is None
        if values["min_samples_leaf"] is None and is_own:
            values["min_samples_leaf"] = 1  # one's own rows need no protection from oneself
        return values

    def _parameters_for(self, model: Any, task: str | None, settings: Any) -> dict[str, Any]:
        values = super()._parameters_for(model, task, settings)
        if self.get_params()["max_iter"] is None and settings.max_iter == type(settings)().max_iter:
            del values["max_iter"]  # so that an epsilon may still choose it
        return values


@with_parameters
class _KMeans(ClustererMixin, ClassicalEstimator[KMeansPredictor]):
    _model: ClassVar[str] = "kmeans"

    n_clusters: int = field(default=_KMEANS.n_clusters, kw_only=False)
    init: Any = "split"
    n_init: int | str = "auto"
    tol: float = _KMEANS.tol
    scale: bool = _KMEANS.scale

    def fit_predict(self, X: Any, y: Any = None, **options: Any) -> NDArray[np.int64]:
        """Fit to one table, and return its `labels_`.

        Parameters
        ----------
        X, y, **options
            As for `fit`. There is no label, so `y` is ignored.
        """
        if isinstance(X, Federation):
            raise SettingError("Rows' clusters stay at their sites. Use fit, then predict there.")
        return self.fit(X, y, **options).labels_

    @by_partition
    def predict(self, X: Any) -> NDArray[np.int64]:
        """Each row's nearest centre.

        Parameters
        ----------
        X : table
        """
        return self._ordinary().predict(self._table(X))

    def transform(self, X: Any) -> Floats:
        """Each row's distance from each centre.

        Parameters
        ----------
        X : table
        """
        return self._head().distances(self._ordinary().design, self._table(X))

    def evaluate(  # type: ignore[override]
        self, X: Any, y: Any = None, *, event: Any = None, subset: str | None = None
    ) -> Metrics:
        """The inertia of all the rows of a federation or a table, and its mean.

        Parameters
        ----------
        X : Federation or table
        y, event
            Ignored.
        subset : str, optional
            Use only the rows of this subset in the sites' study.
        """
        job = evaluation_job(self._ordinary())
        if not isinstance(X, Federation):
            X = Simulation({"local": X if is_on_cluster(X) else self._table(X)})
        return X.run(on_subset(job, subset)).result

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia.

        Parameters
        ----------
        X : Federation or table
        y
            Ignored.
        sample_weight : array-like, optional
            Only for a table.
        """
        if sample_weight is None:
            return -self.evaluate(X)["inertia"]
        distances = self._ordinary().scores(self._table(X))[1]
        return -float(distances @ np.asarray(as_vector(sample_weight), float))

    @property
    def cluster_centers_(self) -> Floats:
        """In the table's own units, with a column for each of `center_names_`."""
        return TableUnits(self._ordinary().design).of(np.array(self._head().centres))

    @property
    def center_names_(self) -> list[str]:
        """The numeric columns, and the categories whose shares stand for each text column."""
        return TableUnits(self._ordinary().design).names

    @property
    def cluster_sizes_(self) -> NDArray[np.int64]:
        """Empty in a site's copy of the model."""
        return np.array(self._head().sizes, np.int64)

    @property
    def inertia_(self) -> float | None:
        """Of the training rows. None in a site's copy of the model."""
        return self._head().inertia

    @property
    def _n_features_out(self) -> int:
        return len(self._head().centres)

    def _job(self, X: Any, y: Any, *roles: Any, **named: Any) -> tuple[Federation, TrainingJob]:
        if isinstance(y, str):
            raise SettingError(f"k-means has no label. To leave the column out, use drop={y!r}.")
        return super()._job(X, NO_LABEL, *roles, **named)

    def _task(self) -> None:
        return None

    def _values(self, X: Table | Federation, roles: Roles) -> dict[str, Any]:
        values = super()._values(X, roles)
        if not isinstance(init := values.get("init", "split"), str):
            values["init"] = np.asarray(init)
        elif init == "split":
            values["init"] = None
        else:
            raise SettingError(
                "init must be 'split' or an array of centres. "
                "Starts such as 'k-means++' and 'random' would show rows to the other parties."
            )
        return values | {"n_init": None if self.n_init == "auto" else self.n_init}

    def _after_fit(self, X: Any) -> None:
        super()._after_fit(X)
        if not isinstance(X, Federation):
            self.labels_ = self.predict(X)
        elif hasattr(self, "labels_"):
            del self.labels_

    def _could_train(self, task: str | None, settings: Any) -> bool:
        is_batched = hasattr(self, "batch_size")
        return super()._could_train(task, settings) and bool(settings.batch_size) == is_batched


@with_parameters
class KMeans(PrivacyParameters, _KMeans):
    """k-means by Lloyd's algorithm. Only a fit to one table gives `labels_`.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> clusters = hr.KMeans(3).fit(sites, drop="patient_id")
    >>> len(clusters.cluster_centers_)
    3
    """

    max_iter: int | None = None


@with_parameters
class MiniBatchKMeans(_KMeans):
    """k-means on samples of the rows, with one of Lloyd's steps on all of them at the end.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> clusters = hr.MiniBatchKMeans(3, batch_size=256).fit(sites, drop="patient_id")
    """

    max_iter: int = 100
    batch_size: int = 1024
    max_no_improvement: int = _KMEANS.max_no_improvement


@with_parameters
class _SupportVectorMachine(ClassicalEstimator[SVMPredictor]):
    """It keeps no support vectors, which are rows."""

    _model: ClassVar[str] = "svm"

    C: float = _SVM.C
    tol: float = _SVM.tol
    max_iter: int = _SVM.max_iter

    @property
    def terms_(self) -> list[str]:
        """What each of `coef_` multiplies: the numeric features, then the 0/1 columns."""
        return self._ordinary().design.slots

    @property
    def coef_(self) -> Floats:
        """For the linear kernel: (outputs, terms), in the table's own units."""
        if self._head().frequencies:
            raise AttributeError("coef_ is only available with the linear kernel.")
        return self._ordinary().design.by_slot(self._head().output.arrays()[0])

    @property
    def intercept_(self) -> Floats:
        (weights, biases), design = self._head().output.arrays(), self._ordinary().design
        if self._head().frequencies:
            return biases
        return biases - weights @ (design.centres / design.scales)

    def _values(self, X: Table | Federation, roles: Roles) -> dict[str, Any]:
        values = super()._values(X, roles)
        return values | {"gamma": None} if values.get("gamma") == "scale" else values


@with_parameters
class _KernelParameters:
    kernel: str = "rbf"
    gamma: float | str = "scale"
    n_components: int | None = None


@with_parameters
class _SVC(Classifier[ClassicalModel], _SupportVectorMachine):
    class_weight: Any = None

    def decision_function(self, X: Any) -> Floats:
        """Each row's margin or, for more than two classes, its margin for each.

        Parameters
        ----------
        X : table
        """
        return as_decision(self._head().margins(self._ordinary().design, self._table(X)))


@with_parameters
class SVC(_KernelParameters, _SVC):
    """A support vector classifier. The RBF kernel is approximated by random Fourier features
    (Rahimi and Recht, 2007) that all sites share, so there are no `support_vectors_`.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> model = hr.SVC(n_components=32).fit(sites, "disease")
    """


@with_parameters
class LinearSVC(_SVC):
    """A support vector classifier with the linear kernel.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> model = hr.LinearSVC(C=0.1).fit(sites, "disease")
    >>> weights = dict(zip(model.terms_, model.coef_[0]))
    """


@with_parameters
class SVR(_KernelParameters, Regressor[ClassicalModel], _SupportVectorMachine):
    """Support vector regression, with the kernels of `SVC`.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> model = hr.SVR(kernel="linear").fit(sites, "cost")
    """

    _aliases: ClassVar[Mapping[str, str]] = {"tube": "epsilon"}

    epsilon: float = 0.1


@with_parameters
class _Perceptron(ClassicalEstimator[MLPPredictor]):
    _model: ClassVar[str] = "mlp"
    _aliases: ClassVar[Mapping[str, str]] = {
        "l2_regularization": "alpha",
        "learning_rate": "learning_rate_init",
    }

    hidden_layer_sizes: Any = field(default=_MLP.hidden_layer_sizes, kw_only=False)
    activation: str = field(default=_MLP.activation, kw_only=False)
    alpha: float | None = None
    batch_size: int | str = "auto"
    learning_rate_init: float = _MLP.learning_rate
    max_iter: int = _MLP.max_iter
    tol: float = _MLP.tol
    n_iter_no_change: int = _MLP.n_iter_no_change
    early_stopping: Annotated[
        bool, about("Stop by the loss on a tenth of the rows, or on `validation_fraction`.")
    ] = False

    @property
    def coefs_(self) -> list[Floats]:
        """Each layer's (inputs, units) weights. The first takes scaled columns."""
        return [layer.arrays()[0].T for layer in self._head().layers]

    @property
    def intercepts_(self) -> list[Floats]:
        return [layer.arrays()[1] for layer in self._head().layers]

    def _stops_early(self) -> bool:
        return self.early_stopping

    def _values(self, X: Table | Federation, roles: Roles) -> dict[str, Any]:
        values = super()._values(X, roles)
        del values["early_stopping"]
        if np.ndim(sizes := values["hidden_layer_sizes"]) == 0:
            values["hidden_layer_sizes"] = [sizes]
        return values | {"batch_size": None} if values["batch_size"] == "auto" else values

    def _parameters_for(self, model: Any, task: str | None, settings: Any) -> dict[str, Any]:
        stopping = {"early_stopping": bool(model.record and model.record.validation_rows)}
        return super()._parameters_for(model, task, settings) | stopping


@with_parameters
class MLPClassifier(Classifier[ClassicalModel], _Perceptron):
    """A multi-layer perceptron for classes, trained by federated averaging (McMahan et al., 2017).

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> model = hr.MLPClassifier((16,), max_iter=10).fit(sites, "disease")
    """


@with_parameters
class MLPRegressor(Regressor[ClassicalModel], _Perceptron):
    """A multi-layer perceptron for amounts, trained as `MLPClassifier` is, on a scaled label.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> model = hr.MLPRegressor((16,), "tanh", max_iter=10).fit(sites, "cost")
    """
