"""Generalised linear models and Cox regression with scikit-learn's interface, and Kaplan-Meier."""

import copy
from dataclasses import field
from typing import Any, ClassVar, Self

import numpy as np
from msgspec import UNSET

from hedgerow.data.roles import Roles
from hedgerow.data.table import Table
from hedgerow.errors import SettingError
from hedgerow.estimators.base import Classifier, Floats, Regressor
from hedgerow.estimators.classical import ClassicalEstimator
from hedgerow.estimators.formulas import FormulaEstimator
from hedgerow.estimators.offsets import OffsetClassifier, OffsetEstimator
from hedgerow.estimators.parameters import PrivacyParameters, ProtocolParameter, with_parameters
from hedgerow.models.glm.contrasts import parse_contrast
from hedgerow.models.glm.predictor import LinearPredictor
from hedgerow.models.glm.results import Summary, summary_of, survival_at
from hedgerow.models.pipeline import ClassicalModel
from hedgerow.models.settings import LinearSettings
from hedgerow.models.target import WantedTask
from hedgerow.protocols.horizontal.regression import own_copy_name
from hedgerow.runtime.coordinator import Federation
from hedgerow.runtime.vertical_model import VerticalModel

_LINEAR = LinearSettings()


@with_parameters
class LinearEstimator(
    FormulaEstimator, ClassicalEstimator[LinearPredictor], OffsetEstimator[ClassicalModel]
):
    _model: ClassVar[str] = "linear"
    _distribution: ClassVar[str | None] = None

    l1_ratio: float = 0.0
    solver: str = _LINEAR.solver
    max_iter: int | None = None
    errors: str | None = None
    contrasts: Any = None
    test_terms: Any = None
    blanks: str | None = None
    imputations: int | None = None
    auxiliary: Any = None
    propensity: Any = None
    estimand: str | None = None
    stabilised: bool | None = None

    @property
    def n_iter_(self) -> int:
        """The job's exchanges."""
        return int(self.cost_["rounds"])

    @property
    def terms_(self) -> list[str]:
        """What each of `coef_` multiplies: the numeric features, then the 0/1 columns."""
        return self._ordinary().design.slots

    @property
    def coef_(self) -> Floats:
        """In the table's own units. A feature that was left out has 0."""
        spread = self._ordinary().design.by_slot(np.array(self._head().coefficients))
        return spread if isinstance(self, Classifier) else spread[0]

    @property
    def intercept_(self) -> Any:
        intercepts = self._head().in_own_units(self._ordinary().design)[:, 0]
        return intercepts if isinstance(self, Classifier) else float(intercepts[0])

    def summary(self, level: float = 0.95, *, site: str | None = None) -> Summary:
        """Coefficients and, for an unpenalised fit, standard errors, intervals and p-values.

        Parameters
        ----------
        level : float, default=0.95
            The intervals' confidence level.
        site : str, optional
            For a vertical model: only this site's coefficients. Without it, every part is needed.
        """
        if site is not None:
            return summary_of(self._vertical().part_of(site), level)
        model = self._fitted()
        return summary_of(model if isinstance(model, ClassicalModel) else model.open(), level)

    def at_site(self, site: str) -> Self:
        """A simulated site's own copy of the model, with its random intercept or its baseline.

        Parameters
        ----------
        site : str
        """
        if (model := getattr(self, "_own_copies", {}).get(site)) is None:
            raise SettingError(
                f"There is no baseline of a site {site!r} here, nor an intercept. They stay at the "
                "sites, each in that site's own copy of the model."
            )
        own = copy.copy(self)
        own.model_ = model
        return own

    def _after_fit(self, X: Any) -> None:
        super()._after_fit(X)
        self._own_copies = {}
        if isinstance(X, Federation) and isinstance(model := self.model_, ClassicalModel):
            settings: Any = model.settings
            vaults = X.vaults if settings.stratify or settings.random_intercept else {}
            for site, vault in vaults.items():
                self._own_copies[site] = vault.get(own_copy_name(model), ClassicalModel)

    def _values(self, X: Table | Federation, roles: Roles) -> dict[str, Any]:
        values = super()._values(X, roles) | {"distribution": self._distribution}
        for name in ("contrasts", "test_terms", "auxiliary"):
            if isinstance(values.get(name), str | dict):
                values[name] = [values[name]]
        if isinstance(contrasts := values.get("contrasts"), list | tuple):
            values["contrasts"] = [
                parse_contrast(x) if isinstance(x, str) else x for x in contrasts
            ]
        return values

    def _could_train(self, task: str | None, settings: Any) -> bool:
        is_ours = super()._could_train(task, settings)
        return is_ours and (settings.distribution or None) == self._distribution

    def _offset_column(self) -> str | None:
        return self._head().offset

    def _parameters_for(self, model: Any, task: str | None, settings: Any) -> dict[str, Any]:
        values = super()._parameters_for(model, task, settings)
        values = {name: value for name, value in values.items() if value is not UNSET}
        if cases := getattr(model, "cases", None):
            values["blanks"] = cases.blanks
            values["imputations"] = cases.imputed and cases.imputed.imputations
        if not settings.may_choose_penalty:
            record = (model.overview if isinstance(model, VerticalModel) else model).record
            n_rows = (record and record.rows) or 1
            l1 = settings.l1_regularization or 0.0
            strength = l1 + (settings.l2_regularization or 0.0)
            values["l1_ratio"] = l1 / strength if strength else 0.0
            summed = strength * n_rows if settings.penalty_per_row else strength
            values["C"] = 1 / summed if summed else np.inf
            values["alpha"] = strength if settings.penalty_per_row else strength / n_rows
        return values


@with_parameters
class _LinearRegressor(Regressor[ClassicalModel], LinearEstimator):
    alpha: float | None = field(default=None, kw_only=False)

    def predict(self, X: Any, offset: Any = None) -> Floats:
        """The expected label or, for Cox, the logarithm of the hazard ratio to an average row.

        Parameters
        ----------
        X : table or Federation
            Columns are matched by name. A vertical model takes its sites.
        offset : float or array-like, optional
            For a model with an offset, if `X` lacks that column.
        """
        return super().predict(self._with_offset(X, offset))

    def _could_train(self, task: str | None, settings: Any) -> bool:
        return task == self._task() and super()._could_train(task, settings)


@with_parameters
class LinearRegression(PrivacyParameters, ProtocolParameter, _LinearRegressor):
    """Least squares. With `alpha`, the objective of scikit-learn's ElasticNet.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> model = hr.LinearRegression().fit(sites, "cost", drop="patient_id")
    >>> table = model.summary()
    """

    random_intercept: bool | None = None
    reml: bool | None = None


@with_parameters
class _LogLinear(_LinearRegressor):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags

    def _task(self) -> WantedTask:
        return "poisson"


@with_parameters
class PoissonRegressor(PrivacyParameters, ProtocolParameter, _LogLinear):
    """Counts, with a log link. Give the logarithm of an exposure as `fit(offset=)`.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> model = hr.PoissonRegressor(alpha=0.01).fit(sites, "days", drop="patient_id")
    """


@with_parameters
class NegativeBinomialRegressor(_LogLinear):
    """Counts whose variance is mean + mean**2 / theta, with a log link. Theta is estimated.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> model = hr.NegativeBinomialRegressor().fit(sites, "days", drop="patient_id")
    >>> theta = model.summary().parameters["theta"]
    """

    _distribution: ClassVar[str | None] = "negative_binomial"


@with_parameters
class GammaRegressor(_LogLinear):
    """Amounts above zero, such as costs, with a log link.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> model = hr.GammaRegressor().fit(sites, "cost", drop="patient_id")
    """

    _distribution: ClassVar[str | None] = "gamma"


@with_parameters
class LogisticRegression(
    PrivacyParameters, ProtocolParameter, OffsetClassifier[ClassicalModel], LinearEstimator
):
    """Two classes, or more in one multinomial model. Unlike scikit-learn's, it has no penalty by
    default, so that `summary` can give standard errors.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> model = hr.LogisticRegression().fit(sites, "disease", drop="patient_id")
    >>> table = model.summary(level=0.99)
    """

    C: float | None = field(default=None, kw_only=False)
    class_weight: Any = None
    random_intercept: bool | None = None


@with_parameters
class CoxRegression(_LinearRegressor):
    """Cox's proportional hazards model. It predicts a log hazard ratio.

    Examples
    --------
    >>> sites = hr.simulate(["leeds.csv", "york.csv", "hull.csv"])
    >>> model = hr.CoxRegression().fit(sites, "days", event="died", drop="patient_id")
    >>> one_year = model.predict_survival("new_patients.csv", 365)
    """

    stratify: bool | None = None
    test_hazards: bool | None = None
    max_iter: int = _LINEAR.max_iter

    def predict_survival(
        self, X: Any, horizon: Any, offset: Any = None, *, site: str | None = None
    ) -> Floats:
        """Each row's probability of no event by the horizon.

        Parameters
        ----------
        X : table
        horizon : float or list of float
            On the label's scale. Several give a column each.
        offset : float or array-like, optional
            As for `predict`.
        site : str, optional
            After a stratified fit on simulated sites: whose baseline hazard to use.
        """
        model = (self if site is None else self.at_site(site))._ordinary()
        return survival_at(model, self.predict(X, offset), horizon)

    def _task(self) -> WantedTask:
        return "survival"

    def _values(self, X: Table | Federation, roles: Roles) -> dict[str, Any]:
        values = super()._values(X, roles)
        if not isinstance(X, Federation):
            values["stratify"] = _given(self.stratify, True)  # one stratum, on exact times
        return values


def _given(value: Any, usual: Any) -> Any:
    return usual if value is None else value
