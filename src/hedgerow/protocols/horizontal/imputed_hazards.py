"""What survival says of a blank: the likelihood of a proportional hazards model.

Regressing a column on the event and the cumulative hazard only approximates that, and draws hazard
ratios towards 1. So a blank is drawn from its regression on the other columns, times its row's
likelihood. The baseline hazard is the pooled one times a rate for each of a few periods.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.keystream import Keystream
from hedgerow.models.design import Floats

_MOST_LOG_HAZARD = 3.0  # past which the loss is quadratic, so that Newton's method comes back
_TRIES = 100


class Survival(NamedTuple):
    """For each row."""

    events: Floats
    periods: NDArray[np.intp]  # in which it leaves
    exposures: Floats  # (rows, periods): the pooled cumulative hazard while it is at risk
    steps: Floats  # of a tied event, which fell somewhere in this much more

    def take(self, rows: Any) -> "Survival":
        return Survival(*(values[rows] for values in self))

    def by_period(self, log_rates: Floats, scores: Floats, draws: Floats | None = None) -> Floats:
        """The baseline's cumulative hazard. A tied event takes its expected place in its step,
        given its score, or a random one if there are uniform `draws`."""
        rates, tied = np.exp(log_rates.clip(-50, 50)), np.flatnonzero(self.steps)
        parts, steps = self.exposures * rates + 1e-100, (self.steps * rates[self.periods])[tied]
        hazards = (steps * np.exp(scores[tied].clip(max=50))).clip(1e-6, 500)
        if draws is None:
            shares = 1 / hazards - 1 / np.expm1(hazards)
        else:
            shares = -np.log1p(draws[tied] * np.expm1(-hazards)) / hazards
        parts[tied, self.periods[tied]] += steps * shares
        return np.asarray(parts)

    def derivatives(self, block: Floats, point: Floats, rates: slice) -> tuple[Floats, Floats]:
        """The Hessian and gradient. The block's columns for the periods' `rates` are zero."""
        parts = self.by_period(point[rates], scores := block @ point)
        logs = scores + np.log(totals := parts.sum(axis=1))
        means = np.exp(logs.clip(max=_MOST_LOG_HAZARD))
        observed = self.events @ block
        observed[rates] = np.bincount(self.periods, self.events, parts.shape[1])
        block = block.copy()
        block[:, rates] = parts / totals[:, None]
        hessian = (block.T * means) @ block
        hessian[rates, rates] = np.diag(means @ block[:, rates])
        return hessian, (means * (1 + (logs - _MOST_LOG_HAZARD).clip(0))) @ block - observed


class Likelihood(NamedTuple):
    """Of the rows in which one column is blank."""

    events: Floats
    log_hazards: Floats  # cumulative, without that column's effect
    effects: Floats  # of each level, or of a unit

    def of_levels(self) -> Floats:
        """(levels, rows), as logarithms."""
        effects = self.effects[:-1, None]  # rare levels are not imputed
        return np.asarray(self.events * effects - np.exp((self.log_hazards + effects).clip(max=50)))

    def draw(self, means: Floats, scale: float, stream: Keystream) -> Floats:
        """From a normal density times the likelihood, by rejection. The proposal replaces the
        cumulative hazard with its tangent at the mode."""
        from scipy.special import wrightomega  # slow to import

        (slope,) = self.effects
        means = means + scale**2 * slope * self.events
        logs = self.log_hazards + slope * means
        hazards = np.exp(logs - wrightomega(logs + np.log((scale * slope) ** 2 + 1e-100)))
        values, waiting = means - scale**2 * slope * hazards, np.arange(len(means))
        for _ in range(_TRIES):
            if not len(waiting):
                break
            moves = scale * stream.normal(len(waiting))
            excess = np.expm1((slope * moves).clip(max=50)) - slope * moves
            is_taken = stream.uniform(len(waiting)) < np.exp(-hazards[waiting] * excess.clip(0))
            values[waiting[is_taken]] += moves[is_taken]
            waiting = waiting[~is_taken]
        return np.asarray(values)
