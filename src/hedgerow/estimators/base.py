"""What all the estimators share: parameters become a job, and its result a model."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np
from msgspec import to_builtins
from msgspec.structs import asdict, replace
from numpy.typing import NDArray
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from hedgerow.data.checks import checked
from hedgerow.data.roles import Roles, without
from hedgerow.data.table import Table, fold, format_value
from hedgerow.errors import DataError, SettingError
from hedgerow.estimators.inputs import (
    as_table,
    by_partition,
    column_names,
    empty_table,
    has_names,
    own_classes,
    read_as_trained,
    sites_and_roles,
    table_and_roles,
    table_for,
)
from hedgerow.estimators.parameters import CommonParameters
from hedgerow.estimators.sklearn_bases import BaseEstimator, ClassifierMixin, RegressorMixin
from hedgerow.files import PathLike, write_atomically
from hedgerow.models.export.formats import exported, format_for
from hedgerow.models.fitted import AnyModel, with_features
from hedgerow.models.model import Metrics, Model, Record
from hedgerow.models.recalibration import recalibrate, with_own_figures
from hedgerow.models.target import WantedTask, likeliest
from hedgerow.models.validation_tables import Validation
from hedgerow.privacy.accountant import Guarantee
from hedgerow.protocols.horizontal.evaluation import evaluation_job
from hedgerow.protocols.scoring.joint import Evaluation, Form, Values
from hedgerow.protocols.vertical.job import VerticalJob
from hedgerow.runtime.api import as_names
from hedgerow.runtime.cluster.connection import is_on_cluster
from hedgerow.runtime.coordinator import Federation, Run
from hedgerow.runtime.jobs import on_subset, training_job
from hedgerow.runtime.registry import TrainingJob
from hedgerow.runtime.screening import run_test
from hedgerow.runtime.vertical_model import VerticalModel

Floats = NDArray[np.float64]
Ordinary = TypeVar("Ordinary", bound=AnyModel)
_USUAL_VALIDATION_SHARE = 0.1
_CLASSIFICATION = ("binary", "multiclass")
_NOT_SETTINGS = ("categorical_features", "validation_fraction")


class Estimator(CommonParameters, BaseEstimator, Generic[Ordinary]):
    """A model that is trained on a federation or on one table.

    Attributes
    ----------
    model_
        The fitted model. If it is vertical, each site holds a part of it.
    n_rows_ : int or None
        The number of training rows.
    validation_metrics_ : dict
        Metrics on the rows that were held back.
    test_metrics_ : dict
        After a `fit` with a `test` column, the metrics on its rows.
    validation_losses_ : ndarray
        The validation loss after each round.
    privacy_ : Guarantee or None
        The guarantee of a differentially private model.
    cost_ : dict
        The job's `seconds`, `bytes_sent` and `rounds`.
    """

    model_: Ordinary | VerticalModel
    privacy_: Guarantee | None
    recalibration_: dict[str, Any]
    _model: ClassVar[str]  # whose options document the parameters
    _aliases: ClassVar[Mapping[str, str]] = {}  # settings that scikit-learn calls by other names

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        event: Any = None,
        entry: Any = None,
        offset: Any = None,
        person: Any = None,
        validation: Any = None,
        test: str | None = None,
        drop: str | Sequence[str] = (),
        subset: str | None = None,
        label_site: str | None = None,
        positive: Any = None,
        checkpoint: PathLike | None = None,
        resume: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> Self:
        """Train on a federation or on one table.

        Parameters
        ----------
        X : Federation or table
            Sites from `simulate` or `listen`; or a file, a frame, a dict of columns or an array.
        y : str or array-like, optional
            The label. Like the next six, it names a column or, beside one table, may be its
            values. It may be left out if the sites' study declares one label.
        sample_weight : str or array-like, optional
            Each row's weight. Rows of weight 0 take no part.
        event : str or array-like, optional
            For survival: true if the event was seen at the label's time, false if censored.
        entry : str or array-like, optional
            For Cox regression: the time at which each row came under study.
        offset : str or array-like, optional
            For regressions and boosting: added to each row's score, before the link. For counts,
            the logarithm of the exposure.
        person : str or array-like, optional
            Whose row it is. A person's rows stay together, and are one unit of privacy.
        validation : float, str or array-like, optional
            The share of the rows to hold back, or a column that is true for them.
        test : str, optional
            For vertical sites: a column that is true for rows that only test the finished model.
        drop : str or list of str, optional
            Columns to leave out. At vertical sites, ``"telco.age"`` is that site's alone.
        subset : str, optional
            Use only the rows of this subset in the sites' study.
        label_site : str, optional
            For vertical sites: whose label to use, if several have one.
        positive : optional
            Of two classes, the one that comes second in `classes_`.
        checkpoint : path, optional
            Where to keep progress.
        resume : bool, default=False
            Go on from `checkpoint`.
        progress : callable, optional
            Called with the rounds done and the rounds in all.
        """
        roles = {"event": event, "entry": entry, "offset": offset, "person": person}
        roles |= {"validation": validation, "positive": positive, "label_site": label_site}
        sites, job = self._job(X, y, sample_weight, drop=drop, subset=subset, test=test, **roles)
        run = sites.run(job, checkpoint=checkpoint, resume=resume, progress=progress)
        if isinstance(job, VerticalJob):
            self._adopt(VerticalModel.collect(run.result, sites), by_name=True)
        else:
            self._adopt(run.result, has_names(X))
            if run.result.target and run.result.target.classes and not self.privacy_:
                label = run.result.target.name if y is None else y  # a formula names it
                self.classes_ = own_classes(run.result.target, X, label)
        self._run_notes = run.notes
        self.cost_ = cost_of(run)
        if test:
            self.test_metrics_ = run_test(run.result, sites).metrics()
        self._after_fit(X)
        return self

    @property
    def notes_(self) -> list[str]:
        """What to know of the fit, such as columns left out and values merged."""
        kept = getattr(self._fitted(), "notes", ())
        return list(dict.fromkeys([*kept, *getattr(self, "_run_notes", ())]))

    def evaluate(
        self,
        X: Any,
        y: Any = None,
        *,
        event: Any = None,
        subset: str | None = None,
        by: str | None = None,
        person: Any = None,
        entry: Any = None,
    ) -> dict[str, Any]:
        """Metrics over all the rows of a federation or a table, with their 95% intervals' ends as
        `_low` and `_high`.

        Parameters
        ----------
        X : Federation or table
        y, event : str or array-like, optional
            As for `fit`. By default, the columns that the model was trained on.
        subset : str, optional
            Use only the rows of this subset in the sites' study.
        by : str, optional
            A column of groups. The result then has each group's metrics, by its name.
        person, entry : str or array-like, optional
            As for `fit`. By default, the study's person and the model's own entry column.
        """
        roles = {"event": event, "person": person, "entry": entry}
        if isinstance(model := self._fitted(), VerticalModel):
            if subset is not None:
                raise SettingError("Subsets are for sites with the same columns.")
            if any(given is not None for given in (by, person, entry)):
                raise SettingError("by, person and entry are for sites with the same columns.")
            return _evaluate_jointly(model, X, y)
        result = self._validated(X, y, roles, subset, by=by)
        return {name: result.metrics(name) for name in result.groups} or result.metrics()

    def validate(
        self,
        X: Any,
        y: Any = None,
        *,
        event: Any = None,
        subset: str | None = None,
        by: str | None = None,
        person: Any = None,
        entry: Any = None,
    ) -> Validation:
        """`evaluate`'s figures as tables, with the calibration and decision curves, and the gaps
        between groups.

        Parameters
        ----------
        X, y, event, subset, by, person, entry
            As for `evaluate`.
        """
        roles = {"event": event, "person": person, "entry": entry}
        return self._validated(X, y, roles, subset, by=by, curves=True)

    def recalibrate(
        self, X: Any, y: Any = None, *, slope: bool = True, event: Any = None, entry: Any = None
    ) -> Self:
        """A copy whose scores have a new intercept and slope, fitted to one site's own rows. It has
        them as `recalibration_`.

        Parameters
        ----------
        X : table
        y, event, entry : str or array-like, optional
            As for `evaluate`.
        slope : bool, default=True
            If false, only the intercept changes.
        """
        if isinstance(X, Federation):
            raise SettingError("A site recalibrates to its own rows: give a table.")
        model, (X, columns) = self._ordinary(), self._labelled(X, y, event)
        table, roles = table_and_roles(X, columns | ({} if entry is None else {"entry": entry}))
        table = checked(model.features, table)
        found = recalibrate(_under_roles(model, roles), table, slope, roles.entry or None)
        changed = copy.copy(self)
        vars(changed).pop("_own_copies", None)
        renamed = cast(Ordinary, replace(found.model, target=model.target))
        changed._adopt(renamed, hasattr(self, "feature_names_in_"))
        changed.recalibration_ = {"intercept": found.intercept, "slope": found.slope}
        if hasattr(self, "classes_"):
            changed.classes_ = self.classes_
        return changed

    def _labelled(self, X: Any, y: Any, event: Any) -> tuple[Any, dict[str, Any]]:
        """Rows to measure the model on, and their label and event."""
        if (target := (model := self._ordinary()).target) is None:
            raise SettingError("Clusters have no label to be measured against. Use evaluate.")
        columns = {"label": target.name if y is None else y}
        columns["event"] = target.event if event is None else event
        if not isinstance(X, Federation) and not is_on_cluster(X):
            is_named = isinstance(columns["label"], str)
            X = (
                as_table(read_as_trained(model, X), model.text_columns)
                if is_named
                else self._table(X)
            )
            if isinstance(columns["event"], str) and columns["event"] not in X:
                raise SettingError("Survival needs the events too: use evaluate(X, y, event=...).")
        return X, columns

    def _validated(
        self, X: Any, y: Any, given: dict[str, Any], subset: str | None, **detail: Any
    ) -> Validation:
        run = self._run_evaluation(X, y, given, subset, **detail)
        return replace(cast(Validation, run.result), notes=run.notes)

    def _run_evaluation(
        self, X: Any, y: Any, given: dict[str, Any], subset: str | None = None, **detail: Any
    ) -> Run:
        """With no `detail`, it gives the plain metrics."""
        X, columns = self._labelled(X, y, given.get("event"))
        sites, roles = sites_and_roles(
            X, columns | {k: v for k, v in given.items() if v is not None}
        )
        entry = roles.entry or getattr(self._ordinary().target, "entry", None)
        if detail and entry and not roles.entry and isinstance(X, Table) and entry not in X:
            raise SettingError(f"The model was trained with late entry, {entry!r}: give entry=.")
        model = _under_roles(self._ordinary(), roles)
        model = model if isinstance(X, Federation) else with_own_figures(model)
        detail |= {"entry": roles.entry} if roles.entry else {}
        return sites.run(on_subset(evaluation_job(model, None, roles.person, **detail), subset))

    def uncheck(self, *columns: str) -> Self:
        """Forget what some columns were like in training, so that rows which differ are warned of
        and not refused. That changes the model's hash: sites use their study's `unchecked`.

        Parameters
        ----------
        *columns : str
            The features' names.
        """
        model = self._ordinary()
        if unknown := without(columns, [feature.name for feature in model.features]):
            raise SettingError(f"The model has no feature {unknown[0]!r}.")
        features = [
            replace(feature, usual=replace(usual, is_measured=False))
            if (usual := feature.measured) and not without([feature.name], columns)
            else feature
            for feature in model.features
        ]
        self.model_ = with_features(model, features)
        return self

    def deliver(
        self, sites: Federation, *, metrics: bool = False, reasons: int | None = None
    ) -> str:
        """Have real sites score their common rows with a vertical model.

        Parameters
        ----------
        sites : Federation
        metrics : bool, default=False
            Deliver only the metrics, and not the predictions.
        reasons : int, optional
            How many reason codes to add to each prediction.

        Returns
        -------
        str
            The name of the file that the label holder alone receives.
        """
        form: Form = "metrics" if metrics else "csv"
        return self._vertical().score(_as_sites(sites), form, reasons=reasons).name

    def open(self) -> Self:
        """The ordinary model that all the parts of a vertical one make."""
        opened = copy.copy(self)
        opened._adopt(cast(Ordinary, self._vertical().open()), by_name=True)
        return opened

    def save(self, path: PathLike) -> None:
        """Store the fitted model, for `load`.

        Parameters
        ----------
        path : path
            A JSON file or, for a vertical model, a folder.
        """
        self._fitted().save(path)

    def export(self, path: PathLike, format: str | None = None) -> None:
        """Write the model in another library's format.

        Parameters
        ----------
        path : path
        format : {"xgboost", "onnx"}, optional
            By default XGBoost's for trees, unless `path` ends in .onnx, and otherwise ONNX.
        """
        write_atomically(path, exported(self._ordinary(), format_for(path, format)))

    def _job(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        event: Any = None,
        offset: Any = None,
        person: Any = None,
        validation: Any = None,
        drop: str | Sequence[str] = (),
        label_site: str | None = None,
        entry: Any = None,
        subset: str | None = None,
        positive: Any = None,
        test: str | None = None,
    ) -> tuple[Federation, TrainingJob]:
        start = self._start()
        validation = self._validation(validation)
        source = X
        if y is None and isinstance(X, Federation) and X.study:
            y = X.study.only("label")
        if isinstance(X, Federation) and X.study and self._task() == "survival":
            event = X.study.only("event") if event is None else event
            if entry is None and self._model_name() == "linear":
                entry = X.study.only("entry")
        if is_on_cluster(source):
            X = empty_table(source)
        elif not isinstance(X, Federation):
            X = as_table(source)
            if texts := column_names(self.categorical_features, X):
                X = as_table(source, texts)
        columns = {"label": y, "weight": sample_weight, "event": event, "person": person}
        columns |= {k: v for k, v in {"offset": offset, "entry": entry}.items() if v is not None}
        sites, roles = sites_and_roles(
            source if is_on_cluster(source) else X,
            columns | {"validation": validation},
            _role_names(start) if start else {},
            drop=as_names(drop),
            **({} if positive is None else {"positive": format_value(positive)}),
            **({} if test is None else {"test": test}),
            categorical=column_names(self.categorical_features, X),
        )
        job = training_job(
            self._model_name(),
            self._values(X, roles),
            roles,
            self._task(),
            id_columns=sites.id_columns,
            label_site=label_site,
            start=start,
            study=sites.study,
            aliases=self._aliases,
            default_protocol=sites.default_protocol,
        )
        return sites, on_subset(job, subset)

    def _values(self, X: Table | Federation, roles: Roles) -> dict[str, Any]:
        """The parameters, as options for `training_job`."""
        values = {k: v for k, v in self.get_params(False).items() if k not in _NOT_SETTINGS}
        for setting, parameter in self._aliases.items():
            values[setting] = values.pop(parameter)
        if not isinstance(seed := values.get("random_state", 0), int | np.integer):
            values["random_state"] = check_random_state(seed).randint(2**31)
        if isinstance(weights := values.get("class_weight"), Mapping):
            values["class_weight"] = {
                format_value(name): weight for name, weight in weights.items()
            }
        return self._changed(values) if values.get("epsilon") is not None else values

    def _changed(self, values: dict[str, Any]) -> dict[str, Any]:
        """Leaves out defaults, which private training would refuse. A parameter that it does take
        must default to None, or to the same value there."""
        usual = type(self)().get_params()
        if isinstance(values.get("max_features"), int | np.integer):
            del usual["max_features"]  # a count of 1 is not the share 1.0
        return {k: v for k, v in values.items() if not np.isscalar(v) or v != usual.get(k)}

    def _validation(self, given: Any) -> Any:
        wanted = self.validation_fraction if given is None else given
        return _USUAL_VALIDATION_SHARE if wanted is None and self._stops_early() else wanted

    def _stops_early(self) -> bool:
        return getattr(self, "n_iter_no_change", None) is not None

    def _start(self) -> Model | None:
        """The model to go on from."""
        return None

    def _after_fit(self, X: Any) -> None:
        pass

    def _model_name(self) -> str:
        return self._model

    def _could_train(self, task: str | None, settings: Any) -> bool:
        """Whether this class is the one for a stored model."""
        return bool(settings.model == self._model)

    def _parameters_for(self, model: Any, task: str | None, settings: Any) -> dict[str, Any]:
        """The inverse of `_values`. Names that are no parameters, and None, are ignored."""
        values = {name: value for name, value in asdict(settings).items() if value != {}}
        if isinstance(model, VerticalModel):  # a sealed model's structure names no protocol
            protocol = getattr(model.overview.outline, "protocol", None) or "sealed"
            values |= {"protocol": protocol} if isinstance(protocol, str) else to_builtins(protocol)
        return values | {name: values[setting] for setting, name in self._aliases.items()}

    def _task(self) -> WantedTask:
        raise NotImplementedError

    def _adopt(self, model: Ordinary | VerticalModel, by_name: bool) -> None:
        results = "recalibration_", "test_metrics_"
        for stale in ("classes_", "feature_names_in_", "n_features_in_", *results):
            if hasattr(self, stale):
                delattr(self, stale)
        self.model_ = model
        record: Record | None
        if isinstance(model, VerticalModel):
            record, target = model.overview.record, model.label and model.label.target
        else:
            record, target = model.record, model.target
            self.n_features_in_ = len(model.features)
            if by_name:
                self.feature_names_in_ = np.array([f.name for f in model.features], object)
        if target and target.classes:
            self.classes_ = target.class_array()
        self.privacy_ = (record.privacy or None) if record else None
        self.n_rows_ = record.rows if record else None
        self.validation_metrics_ = record.validation if record else {}
        self.validation_losses_ = np.array(record.validation_losses if record else [])

    @by_partition
    def _predictions(self, X: Any) -> Floats:
        model = self._fitted()
        if isinstance(model, VerticalModel):
            return _predict_jointly(model, X)
        return model.predict(self._table(X))

    def _score_by_evaluation(self, X: Any, y: Any, sample_weight: Any) -> float:
        if sample_weight is not None:
            raise SettingError("Federated metrics count each row once, and take no sample_weight.")
        target = getattr(self._fitted(), "target", None)
        is_late = target and target.entry  # which concordance does not need, unlike calibration
        metrics = self._run_evaluation(X, y, {}).result if is_late else self.evaluate(X, y)
        return float(metrics[usual_metric(metrics)])

    def _fitted(self) -> Ordinary | VerticalModel:
        check_is_fitted(self)
        return self.model_

    def _ordinary(self) -> Ordinary:
        model = self._fitted()
        if isinstance(model, VerticalModel):
            raise SettingError("This needs an ordinary model. With all its parts, call open().")
        return model

    def _vertical(self) -> VerticalModel:
        model = self._fitted()
        if not isinstance(model, VerticalModel):
            raise SettingError("This is for a sealed model, trained on sites matched by an id.")
        return model

    def _table(self, X: Any) -> Table:
        by_name = hasattr(self, "feature_names_in_")
        model = self._ordinary()
        return checked(model.features, table_for(model, X, by_name, type(self).__name__))


class Classifier(ClassifierMixin, Estimator[Ordinary]):
    def predict_proba(self, X: Any) -> Floats:
        """Each row's probabilities, with a column for each of `classes_`.

        Parameters
        ----------
        X : table or Federation
            Columns are matched by name. A vertical model takes its sites.
        """
        return self._predictions(X)

    def predict_log_proba(self, X: Any, **options: Any) -> Floats:
        """The natural logarithm of `predict_proba`.

        Parameters
        ----------
        X, **options
            As for `predict_proba`.
        """
        probabilities = self.predict_proba(X, **options)
        with np.errstate(divide="ignore"):  # a pure leaf rules the other classes out
            return np.log(probabilities)

    def predict(self, X: Any) -> NDArray[Any]:
        """Each row's most probable class.

        Parameters
        ----------
        X : table or Federation
            As for `predict_proba`. At vertical sites, a row whose id some site lacks gets None.
        """
        probabilities = self.predict_proba(X)
        return likeliest(self.classes_, probabilities)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Accuracy.

        Parameters
        ----------
        X, y
            As for `evaluate`.
        sample_weight : array-like, optional
            Only if `y` is an array too.
        """
        if y is None or isinstance(y, str):
            return self._score_by_evaluation(X, y, sample_weight)
        return super().score(X, y, sample_weight)

    def _task(self) -> WantedTask:
        return "classification"

    def _could_train(self, task: str | None, settings: Any) -> bool:
        return task in _CLASSIFICATION and super()._could_train(task, settings)


class Regressor(RegressorMixin, Estimator[Ordinary]):
    def predict(self, X: Any) -> Floats:
        """The expected label or, for survival, a risk: minus the log of the median time.

        Parameters
        ----------
        X : table or Federation
            Columns are matched by name. A vertical model takes its sites.
        """
        return self._predictions(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R squared or, for survival, concordance.

        Parameters
        ----------
        X, y
            As for `evaluate`.
        sample_weight : array-like, optional
            Only if `y` is an array too.
        """
        if y is None or isinstance(y, str) or self._task() == "survival":
            return self._score_by_evaluation(X, y, sample_weight)
        return super().score(X, y, sample_weight)

    def _task(self) -> WantedTask:
        return "regression"

    def _could_train(self, task: str | None, settings: Any) -> bool:
        return task not in _CLASSIFICATION and super()._could_train(task, settings)


def _under_roles(model: AnyModel, roles: Roles) -> AnyModel:
    assert model.target
    return replace(model, target=replace(model.target, name=roles.label, event=roles.event))


def _role_names(model: Model) -> dict[str, Any]:
    return {"label": model.target.name, "event": model.target.event, "offset": model.offset_column}


def cost_of(run: Run) -> dict[str, float]:
    return {"seconds": run.seconds, "bytes_sent": run.bytes_sent, "rounds": run.rounds}


def usual_metric(metrics: Metrics) -> str:
    """The one that `score` gives."""
    for name in ("accuracy", "r2", "concordance", "within_site_concordance"):
        if name in metrics:
            return name
    raise DataError("There is no concordance, since no event comes before another row's time.")


def as_decision(scores: Floats) -> Floats:
    """From (outputs, rows) scores to the shape of scikit-learn's `decision_function`."""
    return scores[0] if len(scores) == 1 else scores.T


def _predict_jointly(model: VerticalModel, sites: Any) -> NDArray[np.float64]:
    """For the label holder's rows, in order."""
    result = _joint_result(model, sites, "npy", Values)
    if n_own := len(result.own_rows):
        warnings.warn(
            f"{n_own:,} rows are scored from the label holder's own columns: some site lacks their "
            "ids. hedgerow.predict gives each row's source.",
            stacklevel=4,
        )
    values = result.values
    if unmatched := int(np.isnan(values.reshape(len(values), -1)[:, 0]).sum()):
        message = f"{unmatched:,} rows have no prediction: some site lacks their ids."
        warnings.warn(message, stacklevel=4)
    return values


def _evaluate_jointly(model: VerticalModel, sites: Any, label: Any) -> dict[str, float]:
    trained_on = model.label and fold(model.label.target.name)
    if label is not None and not (isinstance(label, str) and fold(label) == trained_on):
        raise SettingError("A vertical model is evaluated on the label column it was trained on.")
    return _joint_result(model, sites, "metrics", Evaluation).metrics


def _as_sites(sites: Any) -> Federation:
    if not isinstance(sites, Federation):
        raise SettingError(
            "A vertical model scores the sites' tables together: pass simulate(tables, id=...). "
            "To score one joined table, open() the model first."
        )
    return sites


def _joint_result(
    model: VerticalModel, sites: Any, form: Form, kind: Any, reasons: int | None = None
) -> Any:
    """What the label holder receives. At simulated sites, that is the user."""
    if _as_sites(sites).is_remote(model.overview.outline.label_site):
        raise SettingError("Real sites give scores to the label holder alone. Use deliver(sites).")
    scored = model.score(sites, form, reasons=reasons)
    vault = sites.vaults[scored.site]
    result = vault.get(scored.name, kind)
    vault.discard(scored.name)
    return result
