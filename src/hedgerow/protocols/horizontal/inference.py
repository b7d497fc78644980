"""A site's part in a regression's standard errors, contrasts, Wald tests and log-likelihood.

The sites learn variances through the secret basis, and release four digits of what they make of
them. Gradients of rows and of people go only into sums under that basis.
"""

from dataclasses import dataclass, replace
from itertools import combinations, compress
from math import lgamma, log, pi
from typing import Any

import numpy as np
from msgspec import UNSET

from hedgerow.data.fingerprint import weighted_digest
from hedgerow.disclosure.basis import JointObjective, four_digits
from hedgerow.disclosure.sandwich import Levels, Support, blurred, by_person
from hedgerow.errors import DataError, PolicyError, SettingError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.query import Sum
from hedgerow.models.design import Design, Floats
from hedgerow.models.glm.contrasts import coefficient_names, place_of
from hedgerow.models.glm.families import NegativeBinomialLikelihood, saturated_poisson
from hedgerow.models.glm.likelihood import Likelihood
from hedgerow.models.glm.newton import Fit, Mask, Problem
from hedgerow.models.glm.predictor import Inference
from hedgerow.models.glm.sandwich import outer_products
from hedgerow.models.glm.screening import listed
from hedgerow.models.losses import NegativeBinomial
from hedgerow.models.settings import LinearSettings
from hedgerow.protocols.horizontal.cox import CoxSite
from hedgerow.protocols.horizontal.job import SiteRows
from hedgerow.protocols.horizontal.parametric import Agreement, JointSeed
from hedgerow.protocols.horizontal.random_intercept import RandomIntercept

_LEAST_CURVATURE = 1e-4  # in the inverse of a Hessian that separation has made singular
_MOST_TESTED = 64  # coefficients of one term
_AMPLE_CLUSTERS = 50
_NODES, _NODE_WEIGHTS = (np.polynomial.legendre.leggauss(5) + np.array([[1], [0]])) / 2  # on (0, 1)


class Hypotheses:
    """A job's contrasts, as rows of weights on the coefficients, and its terms to test, as lists of
    their places. Making it refuses a name that the model lacks."""

    def __init__(self, settings: LinearSettings, agreement: Agreement) -> None:
        assert agreement.target
        design = agreement.design
        self.names = coefficient_names(design, agreement.target)
        self.contrasts = np.zeros((len(settings.contrasts or ()), len(self.names)))
        for row, weights in zip(self.contrasts, settings.contrasts or (), strict=True):
            for name, weight in weights.items():
                row[place_of(name, self.names, "coefficient")] += weight
        if not self.contrasts.any(axis=1).all():
            raise SettingError("A contrast needs a coefficient whose weight is not 0.")
        groups, starts = _groups(design), range(1, len(self.names), 1 + design.width)
        tested = (place_of(name, [*groups], "term") for name in settings.test_terms or ())
        self.terms = [np.add.outer(starts, [*groups.values()][at]).ravel() for at in tested]
        if max(map(len, self.terms), default=0) > _MOST_TESTED:
            raise SettingError(f"A term to test may have up to {_MOST_TESTED} coefficients.")

    def __bool__(self) -> bool:
        return bool(len(self.contrasts) or self.terms)


def binary_columns(agreement: Agreement) -> Mask:
    columns = agreement.design.columns
    return np.array([level is not None or f.name in agreement.flags for f, level in columns], bool)


def _groups(design: Design) -> dict[str, list[int]]:
    """Each term's columns."""
    groups: dict[str, list[int]] = {}
    for at, term in enumerate(design.terms_of_columns):
        groups.setdefault(term, []).append(at)
    return groups


@dataclass
class Errors:
    """Inference from an unpenalised fit. What a user should know is added to `notes`."""

    coordinator: SiteChannel
    settings: LinearSettings
    rows: SiteRows
    agreement: Agreement
    hypotheses: Hypotheses
    objective: JointObjective
    own: Likelihood
    special: CoxSite | NegativeBinomialLikelihood | RandomIntercept | None  # in place of `own`
    fit: Fit
    problem: Problem
    notes: list[str]
    is_weighted: bool
    has_person: bool

    def __post_init__(self) -> None:
        assert self.agreement.target
        self._target, self._n_rows = self.agreement.target, self.agreement.census.rows
        self._size, self._n_free = len(self.hypotheses.names), int(self.problem.is_free.sum())
        self._is_gamma = self.settings.distribution == "gamma"
        self._has_dispersion = self._is_gamma or self._target.task == "regression"
        self._least = _LEAST_CURVATURE * bool(self.fit.diverges.any())
        self._lacks = self.fit.diverges | ~self.problem.is_free  # an error, for each parameter
        self._n_clusters, terms = self._n_rows, [*_groups(self.agreement.design).values()]
        self._levels = Levels(self.own.matrix, terms, binary_columns(self.agreement))

    def inference(self) -> Inference | None:
        objective, size, design = self.objective, self._size, self.agreement.design
        if self._has_dispersion and self._n_rows <= self._n_free:
            return None
        usual = "robust" if self.is_weighted or self.has_person else "model"
        is_robust = (self.settings.errors or usual) == "robust"
        is_clustered = is_robust and self.has_person
        # The coefficients in the table's own units, from a point.
        unscale = np.diag(1 / np.append(1, design.scales))
        unscale[0, 1:] = -design.centres / design.scales
        unscale = np.kron(np.eye(size // len(unscale)), unscale)
        unscale = np.pad(unscale, [(0, 0), (0, len(self._lacks) - size)])
        intercepts = slice(0, size, 1 + design.width)

        if self._least:
            self._lacks |= objective.variances(unscale[:0], self._least) * self._least > 0.01
        bread = self._information()
        meat = self._meat(bread) if is_robust else bread
        if meat is not objective.hessian and not self._lacks.all():
            objective.sandwich(bread, meat, self._least)
        least = self._least * (meat is objective.hessian)
        contrasts = unscale[intercepts] * ~self._lacks[intercepts, None]
        found, totals, key = objective.hidden.ask_all(
            objective.variance_query(contrasts, least, ~self._lacks),
            Sum(self._own_totals()),
            JointSeed(self._own_key()),
        )
        found += self._drifts(contrasts)
        variances = found[:size] * np.diag(unscale) ** 2
        variances[intercepts] = found[len(self._lacks) :]
        dispersion, factor, degrees = self._scales(totals[1], is_robust, is_clustered)
        errors = _released(np.sqrt(np.abs(variances) * factor), self._lacks[:size])
        by_output = [errors[at : at + 1 + design.width] for at in range(size)[intercepts]]
        by_output[:0] = [(None,) * (1 + design.width)] * (self._target.task == "multiclass")

        figures: dict[str, Any] = {"rows": self._n_rows, "rows_key": f"{key % 2**64:016x}"}
        if is_robust:
            figures["kind"] = "clustered" if is_clustered else "robust"
            figures["clusters"] = self._n_clusters if is_clustered else UNSET
            figures["is_pseudo"] = self.is_weighted or self.has_person or UNSET
        if self._has_dispersion:
            figures["dispersion"] = four_digits(np.array(dispersion)).item()
        if isinstance(self.special, NegativeBinomialLikelihood) and not self._lacks[-1]:
            error = np.exp(self.fit.point[-1]) * np.sqrt(abs(found[size]) / self._mean_weight)
            figures["theta_error"] = four_digits(np.array(error)).item()
        if (log_likelihood := self._log_likelihood(totals[0])) is not None:
            figures["log_likelihood"] = round(log_likelihood, 2) + 0.0
            n_free = self.problem.is_free[: size if self._target.event else None].sum()
            n_variances = self._has_dispersion + bool(self.settings.random_intercept)
            figures["n_parameters"] = int(n_free) + n_variances
        if self.hypotheses:
            figures |= self._tests(bread, meat, unscale, factor)
        return Inference(tuple(by_output), degrees, **figures)

    @property
    def _mean_weight(self) -> float:
        return self.agreement.weight / self._n_rows

    def _drifts(self, contrasts: Floats) -> Floats | float:
        """What not knowing a random intercept's variance adds to those of `variance_query`."""
        if not isinstance(self.special, RandomIntercept):
            return 0.0
        return np.append(self.special.drift, contrasts @ self.special.drift) ** 2

    def _information(self) -> Floats:
        if isinstance(self.special, NegativeBinomialLikelihood):
            return np.asarray(self.special.at(self.objective.point, True, is_expected=True).hessian)
        if self._is_gamma:
            return self.own.gram(np.ones(len(self.own.labels)))
        return self.objective.hessian

    def _scales(
        self, squares: float, is_robust: bool, is_clustered: bool
    ) -> tuple[float, float, int | None]:
        """The dispersion, what the variances must be multiplied by, and their degrees of freedom.

        With a dispersion, a weight is a precision. Otherwise it counts as so many rows.
        """
        n_rows, n_clusters = self._n_rows, self._n_clusters
        unit = self.agreement.label_units[1] ** 2
        degrees = n_rows - self._n_free if self._has_dispersion else None
        factor = 1 / self._mean_weight
        if degrees:
            is_ml = isinstance(self.special, RandomIntercept) and not self.special.is_reml
            squares = squares if self._is_gamma else 2 * max(self.fit.loss, 0) * unit
            factor = squares / (n_rows if is_ml else degrees)
        dispersion = factor * self._mean_weight
        if is_robust:  # with the corrections of R's `vcovCL`, and none for Cox
            factor = unit * (1 if self._target.event else n_clusters / max(n_clusters - 1, 1))
            if degrees and not self._is_gamma:
                factor *= (n_rows - 1) / degrees
        if degrees and is_clustered:
            degrees = max(n_clusters - 1, 1)
        return dispersion, factor, None if self.settings.random_intercept else degrees

    # The sandwich

    def _meat(self, bread: Floats) -> Floats:
        """This site's part. Errors that would rest on too few rows or people are withheld."""
        point, own, special = self.objective.point, self.own, self.special
        units = kept = self.rows.table.units[self.rows.training]
        if isinstance(special, CoxSite):
            gradients, kept = special.row_gradients(point), units[special.is_at_risk]
        elif special:
            own = replace(own, loss=NegativeBinomial(np.exp(point[-1])))
            gradients = own.row_gradients(point[:-1])
        else:
            gradients = own.row_gradients(point)
        n_terms = len(kept)
        if self.has_person:
            sums = by_person(self.coordinator, gradients, kept)
            gradients, n_terms = sums.__getitem__, len(sums)
        meat, residuals = outer_products(gradients, n_terms)
        if self.coordinator.floor.protects_rows or self.has_person:
            people = units if self.has_person else None
            support = Support.of(self.coordinator, self._levels, own.weights, people, residuals)
            self._check(support)
            if support.inflation > 1:
                is_usual = (residuals**2 < support.limit)[:, None]
                meat = outer_products(lambda rows: gradients(rows) * is_usual[rows], n_terms)[0]
                meat *= support.inflation
        if len(meat) < len(bread):  # theta keeps its model-based error
            meat = np.pad(meat, (0, 1))
            meat[-1, -1] = bread[-1, -1]
        return meat

    def _check(self, support: Support) -> None:
        floor, one = self.coordinator.floor, "person" if self.has_person else "row"
        fewest = floor.rows if floor.protects_rows else 2
        n_people = support.effective_people if floor.protects_rows else support.n_people
        if self.has_person and n_people < fewest:
            reason = f"Clustered errors need {fewest} people, and more if a few have most rows."
            self._withhold(reason, "Bring more people")
        elif not support.limit:
            reason = f"Robust errors would show one {one}: nearly all the other residuals are 0."
            self._withhold(reason, "Drop the columns that settle the label")
        elif self.has_person:
            self._n_clusters = support.n_people
            self._lacks[: self._size] |= np.resize(support.is_thin, self._size)
            if support.effective_people < _AMPLE_CLUSTERS:
                self.notes.append("With so few people, clustered errors tend to be too small.")
            if thin := list(compress(self.agreement.design.names, support.is_thin[1:])):
                reason = "Clustered errors are withheld where they would rest on under"
                self.notes.append(f"{reason} {floor.rows} people: {listed(thin)}.")
        if support.inflation > 1 and not self._lacks.all():
            self.notes.append(
                f"The standard errors are approximate. One {one}'s residual outweighs all the "
                f"others, and would show its columns, so it is spread over the other {one}s. "
                f"Consider transforming the label{', or more even weights' * self.is_weighted}."
            )

    def _withhold(self, reason: str, remedy: str) -> None:
        """Rule 6: errors that the job names are refused, and the default ones are left out."""
        remedy += "." if self.is_weighted else ", or ask for model-based errors (--errors model)."
        if self.settings.errors or self.hypotheses:
            kind = PolicyError if self.coordinator.floor.binds else DataError
            raise kind(f"{reason} {remedy}")
        self.notes.append(f"{reason} So there are no standard errors. {remedy}")
        self._lacks[:] = True

    # The log-likelihood

    def _own_totals(self) -> Floats:
        """The part of the log-likelihood that the loss leaves out, and Pearson's statistic."""
        labels, weights = self.own.labels, self.own.weights
        if self._is_gamma:
            residuals = labels * np.exp(-self.own.scores(self.fit.point)[0]) - 1
            return np.array([-weights @ np.log(labels), weights @ residuals**2])
        constant = 0.0
        if isinstance(self.special, CoxSite):
            constant = self.special.log_likelihood_offset()  # for where `_partial` gives none
        elif self._target.task == "poisson":
            constant = saturated_poisson(labels, weights)
        elif self._target.task == "regression" and self.is_weighted:
            constant = np.log(weights).sum() / 2
        return np.array([constant, 0.0])

    def _own_key(self) -> Any:
        """It tells whether two fits have the same rows, labels, weights and offsets."""
        units, labels = self.rows.table.units, self._target.labels(self.rows.training_table)
        offsets = (self.own.offsets + 0.0).astype(np.float32).view(np.uint32)
        keys = units[self.rows.training] ^ offsets
        return np.array([weighted_digest(keys, labels, self.own.weights)], "u8")

    def _log_likelihood(self, constant: float) -> float | None:
        """As R gives it. None for a perfect fit, and for Cox under weights."""
        loss, n_rows = self.fit.loss, self._n_rows
        if isinstance(self.special, RandomIntercept):
            return self.special.log_likelihood
        if self._has_dispersion and loss < 1e-12 * n_rows:
            return None
        if self._target.event and self.is_weighted:
            return None
        if isinstance(self.special, CoxSite) and (exact := self._partial(self.special)) is not None:
            return exact
        if self._is_gamma:
            shape = n_rows / (2 * loss)
            loss = n_rows * (shape + lgamma(shape) - shape * log(shape) + 0.5)
        elif self._has_dispersion:
            variance = 2 * loss / n_rows * self.agreement.label_units[1] ** 2
            return float(constant - n_rows / 2 * (1 + log(2 * pi * variance)))
        return float(self._mean_weight * (constant - loss))

    def _partial(self, cox: CoxSite) -> float | None:
        """An unstratified model's log partial likelihood, if the coordinator may add up ratios.

        A risk set's sum s is near the value a that the baseline implies, and log(s / a) is the
        integral of the ratio (s - a) / (a + t (s - a)) from 0 to 1.
        """
        if cox.exact or not cox.spline or not cox.spline.may_divide(3 * len(_NODES)):
            return None
        spline, own, point = cox.spline, cox.own, self.fit.point
        sets, coefficients = spline.risk_sets, point[1 : 1 + own.matrix.width]
        near = (spline.life.events / spline.hazards(point).clip(1e-30))[sets.cells]
        near = np.ldexp(1.0, np.frexp(near)[1])  # the same on any machine
        part = self.coordinator.once(near / len(self.coordinator.names))
        gaps = sets.at(coefficients)[:, 0] - part
        sums = np.column_stack([(part + np.outer(_NODES, gaps)).flat, np.tile(gaps, len(_NODES))])
        observed = sets.observed @ coefficients + (own.weights * own.offsets) @ cox.times.failed
        rest = np.array([sets.weights @ np.log(near) - observed])
        loss = self.objective.ratios(np.outer(_NODE_WEIGHTS, sets.weights).ravel(), sums, rest)
        return None if loss is None else -float(loss[0])

    # Contrasts and Wald tests

    def _tests(self, bread: Floats, meat: Floats, unscale: Floats, factor: float) -> dict[str, Any]:
        hypotheses, is_free = self.hypotheses, self.problem.is_free
        terms = [places[is_free[places]] for places in hypotheses.terms]  # none that is aliased
        for places in [*map(np.flatnonzero, hypotheses.contrasts), *terms]:
            if self._lacks[places].any() or not 0 < len(places) < self._n_clusters:
                lacking = [hypotheses.names[at] for at in places if self._lacks[at]]
                raise DataError(
                    "A contrast or a test has coefficients with no standard error, or more than "
                    f"there are people: {listed(lacking)}. {' '.join(self.notes)}"
                )
        if self.coordinator.floor.protects_rows:
            n_outputs = self._size // (1 + self.own.matrix.width)
            units = self.rows.table.units[self.rows.training]
            meat = blurred(self.coordinator, meat, self._levels, n_outputs, units)
            self.objective.sandwich(bread, meat, self._least)
        axes = np.eye(len(is_free))
        sums = [axes[i] + axes[j] for places in terms for i, j in combinations(places, 2)]
        wanted = np.vstack([hypotheses.contrasts @ unscale, *sums])
        query = self.objective.variance_query(wanted, is_wanted=~self._lacks)
        found = self.objective.hidden.ask(query)
        found = (found + self._drifts(wanted)) * factor
        own, contrasts, rest = np.split(found, np.cumsum([len(axes), len(hypotheses.contrasts)]))
        statistics = []
        for places in terms:
            first, second = np.triu_indices(len(places), 1)
            pairs, rest = np.split(rest, [len(first)])
            block = np.diag(own[places])
            block[first, second] = (pairs - own[places[first]] - own[places[second]]) / 2
            block[second, first] = block[first, second]
            slopes = self.fit.point[places] * self.agreement.label_units[1]
            statistics.append(slopes @ np.linalg.lstsq(block, slopes, rcond=1e-13)[0])
        return {
            "contrast_errors": tuple(four_digits(np.sqrt(np.abs(contrasts))).tolist()),
            "wald_tests": tuple(
                zip(four_digits(np.array(statistics)).tolist(), map(len, terms), strict=True)
            ),
        }


def _released(values: Floats, lacks: Mask) -> tuple[float | None, ...]:
    rounded = four_digits(values).tolist()
    return tuple(None if is_absent else x for x, is_absent in zip(rounded, lacks, strict=True))
