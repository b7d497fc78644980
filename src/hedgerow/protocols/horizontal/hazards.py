"""The score test of proportional hazards, for each term of a Cox model and overall.

As in R's `cox.zph`, each coefficient may change linearly with g(t), one less the Kaplan-Meier curve
just before t. The statistic is the Newton decrement of those slopes at 0, which the coordinator
finds in a secret basis. Sites run this alike.

Stratified by site, the score and the information are each site's own, and exact. Otherwise the
score is a sum of masked ratios, and the information is that of the fitted baseline, with nuisance
parameters that stand for the risk sets' means.
"""

from collections.abc import Mapping

import numpy as np

from hedgerow.disclosure.basis import JointObjective
from hedgerow.disclosure.floor import RowCounts
from hedgerow.errors import DataError
from hedgerow.models.chi_squared import ChiSquared
from hedgerow.models.design import Floats
from hedgerow.models.glm.likelihood import Derivatives
from hedgerow.models.glm.screening import listed
from hedgerow.protocols.horizontal.cox import CoxSite
from hedgerow.protocols.horizontal.event_times import LifeTable, Mask
from hedgerow.protocols.horizontal.inference import binary_columns
from hedgerow.protocols.horizontal.parametric import Agreement

OVERALL = "(overall)"
MAX_COLUMNS = 100
_MOST_KNOTS = 32


def proportional_hazards(
    cox: CoxSite,
    objective: JointObjective,
    point: Floats,
    agreement: Agreement,
    is_fitted: Mask,
) -> dict[str, ChiSquared]:
    """By term, and overall. What a user should know is added to `cox.notes`."""
    width, floor, is_binary = len(is_fitted), objective.hidden.floor, binary_columns(agreement)
    if width > MAX_COLUMNS:
        raise DataError(f"The test of proportional hazards takes up to {MAX_COLUMNS} coefficients.")
    tested: dict[str, list[int]] = {}
    for at in filter(is_fitted.__getitem__, agreement.design.order):
        tested.setdefault(agreement.design.terms_of_columns[at], []).append(at)
    if floor.protects_rows and (thin := _of_few_events(cox, objective, tested, is_binary)):
        cox.notes.append(
            f"Proportional hazards are not tested for {listed(thin)}, nor are those terms in the "
            f"overall test: a level has under {floor.rows} events, whose times it would show."
        )
        tested = {name: columns for name, columns in tested.items() if name not in thin}
    if not tested:
        return {}
    own = _own_derivatives(cox, objective, point)
    tested[OVERALL] = [at for columns in tested.values() for at in columns]
    are_free = np.ones((1 + len(tested), len(own.gradient)), bool)
    are_free[:, :width], are_free[:, width : 2 * width] = is_fitted, False
    for is_free, columns in zip(are_free[1:], tested.values(), strict=True):
        is_free[width + np.array(columns)] = True
    (base, *decrements), (base_rank, *ranks) = objective.decrements(own, are_free)
    mean_weight = agreement.weight / agreement.census.rows  # a weight counts as so many rows
    return {
        name: ChiSquared.of((decrement - base) * mean_weight, int(rank - base_rank))
        for name, decrement, rank in zip(tested, decrements, ranks, strict=True)
        if rank > base_rank
    }


def _of_few_events(
    cox: CoxSite, objective: JointObjective, terms: Mapping[str, list[int]], is_binary: Mask
) -> list[str]:
    """The terms that have a level, or a reference level, of under the floor's events."""
    is_on = cox.own.matrix.take(cox.times.failed).dense() > 0
    levels = {name: [at for at in columns if is_binary[at]] for name, columns in terms.items()}
    own = [
        RowCounts([*is_on[:, columns].sum(axis=0), (~is_on[:, columns].any(axis=1)).sum()])
        for columns in levels.values()
    ]
    totals = zip(levels, objective.hidden.ask_all(*own) if own else (), strict=True)
    return [name for name, counts in totals if counts.min() < objective.hidden.floor.rows]


def _own_derivatives(cox: CoxSite, objective: JointObjective, point: Floats) -> Derivatives:
    """By the coefficients, their slopes in g, and then any nuisance parameters."""
    scale, life = cox.life_table()
    if cox.exact:
        weights = _time_weights(life, scale.positions(cox.exact.times))
        parts = [cox.exact.weighted(weights**power).at(point, True) for power in range(3)]
        a, b, c = (np.asarray(part.hessian)[1:, 1:] for part in parts)
        gradient = np.append(parts[0].gradient[1:], parts[1].gradient[1:])
        return Derivatives(0.0, gradient, np.block([[a, b], [b, c]]))

    assert cox.spline
    matrix, sets = cox.own.matrix, cox.spline.risk_sets
    coefficients = point[1 : 1 + matrix.width]
    hazards = cox.spline.hazards(point)[sets.cells] * sets.shares
    g, sums = _time_weights(life, sets.middles), sets.at(coefficients)
    may_divide = cox.spline.may_divide(2 * matrix.width)
    # A site that coordinates knows the basis, so each knot must then have the floor's events.
    most = life.counted.sum() // objective.hidden.floor.rows
    n_knots = _MOST_KNOTS if may_divide else min(max(most, 2), _MOST_KNOTS)
    hats, risks = _hats(life, g, n_knots), sets.risks(coefficients)
    a, b, c = (matrix.gram(risks * sets.exposures(hazards * g**power)) for power in range(3))
    numerators = np.hstack([sums[:, 1:], g[:, None] * sums[:, 1:]])
    crossed = (hats * hazards[:, None]).T @ numerators
    hessian = np.block(
        [
            [np.block([[a, b], [b, c]]), crossed.T],
            [crossed, (hats * (hazards * sums[:, 0])[:, None]).T @ hats],
        ]
    )
    observed = np.append(sets.observed, g @ sets.events[:, 1:])
    gradient = np.append(
        hazards @ numerators - observed, (hazards * sums[:, 0] - sets.weights) @ hats
    )
    if may_divide:
        score = objective.ratios(sets.weights, np.hstack([sums[:, :1], numerators]), -observed)
        if score is not None:
            coordinator = cox.spline.coordinator
            gradient = np.pad(coordinator.once(score / len(coordinator.names)), (0, hats.shape[1]))
    return Derivatives(0.0, gradient, hessian)


def _time_weights(life: LifeTable, positions: Floats) -> Floats:
    """g, for events at these positions. It rises evenly over a cell's untied events."""
    levels = np.append(1, np.cumprod(1 - life.events / life.at_risk))
    cells = np.searchsorted(life.high[:-1], positions)
    along = np.clip((positions - life.low[cells]) / (life.high - life.low + 1e-300)[cells], 0, 1)
    falls = -np.diff(levels) * (1 - 1 / np.maximum(life.events, 1)) * (1 - life.ties)
    return np.asarray(1 - levels[cells] + falls[cells] * along)


def _hats(life: LifeTable, g: Floats, n_knots: int) -> Floats:
    """(terms, knots): the piecewise-linear functions of g, with equal events between knots."""
    starts = _time_weights(life, life.low)
    ranks = np.linspace(1, life.counted.sum(), n_knots)
    knots = np.unique(
        np.append(starts[np.searchsorted(life.counted.cumsum(), ranks)], g.max()).round(6)
    )
    return np.column_stack([np.interp(g, knots, unit) for unit in np.eye(len(knots))])
