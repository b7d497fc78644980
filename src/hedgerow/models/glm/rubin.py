"""Pooling the fits to several imputed tables, by Rubin's rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from hedgerow.models.chi_squared import ChiSquared
from hedgerow.models.design import Design, Floats
from hedgerow.models.glm.cases import Imputed
from hedgerow.models.glm.contrasts import coefficient_names, contrast_text, place_of
from hedgerow.models.glm.predictor import Baseline, LinearPredictor
from hedgerow.models.losses import NegativeBinomial
from hedgerow.models.settings import LinearSettings
from hedgerow.models.target import Target

_MOST_DEGREES = 1e9


class Pooled(NamedTuple):
    errors: Floats
    degrees_of_freedom: Floats
    missing_information: Floats


def rubin(estimates: Floats, errors: Floats, complete_degrees: float) -> Pooled:
    """From (imputations, ...) estimates and their errors, with Barnard and Rubin's degrees of
    freedom. The pooled estimate is the mean."""
    m = len(estimates)
    between = (1 + 1 / m) * estimates.var(axis=0, ddof=1)
    total = np.square(errors).mean(axis=0) + between
    share = between / np.maximum(total, 1e-300)
    observed = (complete_degrees + 1) / (complete_degrees + 3) * complete_degrees * (1 - share)
    degrees = np.maximum(observed / (1 + observed * share**2 / (m - 1)), 0.01)
    return Pooled(np.sqrt(total), degrees, share + (1 - share) * 2 / (degrees + 3))


def pooled_test(statistics: Floats, k: int) -> tuple[float, float]:
    """The rule D2: from chi-squared statistics on k degrees of freedom, an F statistic and its
    denominator's degrees of freedom. Unlike D1, it needs no covariance matrix."""
    m = len(statistics)
    rise = max((1 + 1 / m) * np.sqrt(statistics.clip(0)).var(ddof=1), 1e-12)
    statistic = (statistics.mean() / k - (m + 1) / (m - 1) * rise) / (1 + rise)
    return max(statistic, 0), min(k ** (-3 / m) * (m - 1) * (1 + 1 / rise) ** 2, _MOST_DEGREES)


def pool(
    heads: Sequence[LinearPredictor],
    design: Design,
    target: Target,
    settings: LinearSettings,
    imputed: Imputed,
) -> tuple[LinearPredictor, Imputed]:
    """One predictor for all the imputations. It has no likelihood."""
    first = heads[0]

    def mean(name: str, parts: Sequence[Any] = heads) -> Any:
        values = [getattr(part, name) for part in parts]
        return UNSET if UNSET in values else _rounded(np.mean(values, axis=0), 15)

    head = replace(
        first,
        intercepts=mean("intercepts"),
        coefficients=mean("coefficients"),
        inference=None,
        baseline=first.baseline and _mean_baseline([head.baseline for head in heads]),
        own_baseline=first.own_baseline and _mean_baseline([head.own_baseline for head in heads]),
        site_variance=mean("site_variance"),
        own_intercept=mean("own_intercept"),
    )
    thetas = [h.family.theta for h in heads if isinstance(h.family, NegativeBinomial)]
    if thetas:
        head = replace(head, family=NegativeBinomial(_rounded(np.median(thetas), 6)))
    if len(each := [head.inference for head in heads if head.inference]) < len(heads):
        return head, imputed

    m, names = len(heads), coefficient_names(design, target)
    slopes = np.array([head.in_own_units(design) for head in heads])
    errors = np.array([inference.errors for inference in each], float)
    complete = each[0].degrees_of_freedom or max((each[0].rows or 0) - len(names), 1)
    figures: dict[str, Any] = {"errors": _rounded(rubin(slopes, errors, complete).errors, 4)}
    slopes, errors = (x.reshape(m, -1)[:, -len(names) :] for x in (slopes, errors))
    for weights, *spreads in zip(
        settings.contrasts or (), *(each.contrast_errors or () for each in each), strict=True
    ):
        total = sum(x * slopes[:, place_of(n, names, "coefficient")] for n, x in weights.items())
        slopes, errors = np.column_stack([slopes, total]), np.column_stack([errors, spreads])
    pooled = rubin(slopes, errors, complete)
    if settings.contrasts:
        figures["contrast_errors"] = _rounded(pooled.errors[len(names) :], 4)
    names = [*names, *map(contrast_text, settings.contrasts or ())]
    tests = [
        (*pooled_test(np.array([squares for squares, _ in term]), term[0][1]), term[0][1])
        for term in zip(*(inference.wald_tests or () for inference in each), strict=True)
    ]
    if tests:
        figures["wald_tests"] = tuple((_rounded(f * k, 4), k) for f, _, k in tests)
    if each[0].hazards:
        found = [inference.hazards or {} for inference in each]
        terms = [term for term in found[0] if all(term in one for one in found)]
        figures["hazards"] = {
            term: _pooled_chi_squared([one[term] for one in found]) for term in terms
        }
    figures["theta_error"] = UNSET
    if thetas and all(theta_errors := [inference.theta_error for inference in each]):
        error = rubin(np.array(thetas), np.array(theta_errors), complete).errors
        figures["theta_error"] = _rounded(error, 4)
    unknown = dict.fromkeys(["rows_key", "log_likelihood", "n_parameters"], UNSET)
    inference = replace(each[0], dispersion=mean("dispersion", each), **figures, **unknown)

    def by_name(values: Floats) -> dict[str, float]:
        return {n: x for n, x in zip(names, _rounded(values, 3), strict=True) if x is not None}

    return replace(head, inference=inference), replace(
        imputed,
        degrees_of_freedom=by_name(pooled.degrees_of_freedom),
        missing_information=by_name(pooled.missing_information.round(3)),
        test_degrees=tuple(_rounded(degrees, 3) for _, degrees, _ in tests),
    )


def _pooled_chi_squared(tests: Sequence[ChiSquared]) -> ChiSquared:
    """By `pooled_test`, as the chi-squared statistic that has its p-value."""
    from scipy.special import chdtri, fdtrc  # slow to import

    k = tests[0].degrees_of_freedom
    statistic, degrees = pooled_test(np.array([test.statistic for test in tests]), k)
    return ChiSquared.of(chdtri(k, max(fdtrc(k, degrees, statistic), 1e-300)), k)


def _mean_baseline(baselines: Sequence[Any]) -> Baseline:
    """The mean cumulative hazard, where the first one's steps end."""
    first: Baseline = baselines[0]
    ends = np.add(first.times, first.reaches or 0)
    survivals = np.array([baseline.survival(np.zeros(1), ends)[0] for baseline in baselines])
    return replace(first, hazards=_rounded(-np.log(survivals.clip(1e-300)).mean(axis=0) + 0.0, 6))


def _rounded(values: Any, digits: int) -> Any:
    """As nested tuples, with None for NaN."""
    if np.ndim(values):
        return tuple(_rounded(value, digits) for value in values)
    return None if np.isnan(values) else float(f"{values:.{digits}g}")
