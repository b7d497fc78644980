"""A site's part in Cox regression (Cox, 1972): its likelihood, and the agreed baseline hazard.

Stratified by site, each site's partial likelihood is its own. Otherwise a spline baseline is fitted
with the coefficients, and a linear term then corrects that likelihood's gradient to the partial
likelihood's. Either way the sites' losses add like any other, and nobody sees a risk-set sum.
"""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.disclosure.basis import MAX_RATIO_CELLS, JointObjective
from hedgerow.disclosure.floor import RowCounts, effective_rows, merge_neighbours, step_sums
from hedgerow.errors import DataError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.query import AnySite, HiddenAggregator, Sum, in_lockstep
from hedgerow.models.design import Floats
from hedgerow.models.glm.cox import (
    NODE_WEIGHTS,
    BaselineHazard,
    FollowUp,
    HazardLikelihood,
    Indices,
    PartialLikelihood,
    TimeTransform,
    cell_sums,
    efron_nodes,
    prefix_sums,
    suffix_sums,
)
from hedgerow.models.glm.likelihood import Derivatives, Likelihood
from hedgerow.models.glm.predictor import Baseline
from hedgerow.protocols.horizontal.event_times import (
    LifeTable,
    Mask,
    TimeScale,
    find_life_tables,
    follow_up,
    note_never_at_risk,
    roundest,
)
from hedgerow.protocols.horizontal.job import SiteRows

_MOST_KNOTS, _MOST_TIE_TIMES, _MOST_CELLS = 40, 100, 1000
_FEWEST_FOR_A_KNOT = 10  # events, however low the floor
_FEWEST_TO_CUT = 4  # events, in a cell that has the floor's rows
_AVERAGING_ROUNDS = 4
_SLOPE_GRID = 2.0**-10  # so that the secret masks leave no trace
_SLOT_DENSITY = 2048  # slots for an event, times the rows at risk
_MOST_SLOT_CELLS = 1 << 17  # slots times columns
_NO_EVENTS = "There are no events to fit a Cox model to."
_SPARSE = (
    "Too few events lie outside the commonest times to have a baseline hazard of their own. They "
    "count in the fit, but predicted survival falls only at those times."
)
_AVERAGE = (
    "Survival is predicted from an average baseline, that of all the sites' rows together. A "
    "site's own copy of the model predicts from that site's baseline instead."
)


class Timing(NamedTuple):
    """What the sites agree on before a baseline hazard. It needs no feature."""

    scale: TimeScale
    life: LifeTable
    has_coordinating_site: bool

    @classmethod
    def agree(cls, coordinator: SiteChannel, rows: FollowUp) -> "Timing":
        scale, (coordinates,) = in_lockstep(
            coordinator,
            lambda channel: TimeScale.agree(channel, rows),
            lambda channel: HiddenAggregator(channel).ask(AnySite([channel.coordinates])),
        )
        floor, groups = coordinator.floor.rows, [scale.place(rows)]
        is_coarse = partial(_is_coarse, floor=floor)
        (life,) = find_life_tables(coordinator, scale, groups, floor, _MOST_CELLS, is_coarse)
        return cls(scale, life, coordinates)


class CoxSite:
    """The likelihood that a site contributes, and its baselines. `own` has its training rows."""

    def __init__(
        self, coordinator: SiteChannel, rows: SiteRows, own: Likelihood, entry: Any, stratify: bool
    ) -> None:
        times, is_at_risk = follow_up(own.labels, rows.training_table, entry)
        note_never_at_risk(coordinator, entry, is_at_risk)
        steps = None if rows.training_steps is None else rows.training_steps[is_at_risk]
        if not is_at_risk.all():
            kept = (array[is_at_risk] for array in (own.labels, own.weights, own.offsets))
            times = times.take(is_at_risk)
            own = Likelihood(own.matrix.take(is_at_risk), own.loss, *kept)
        self.exact = self.spline = None
        self.is_at_risk, self.times, self.own = is_at_risk, times, own
        self._coordinator = coordinator
        self.notes = [_AVERAGE] if stratify and len(coordinator.names) > 1 else []
        if not stratify or self.notes or coordinator.floor.rows > 1:
            timing = rows.timing or Timing.agree(coordinator, times)
            self.spline = _SplineLikelihood(coordinator, times, own, steps, timing)
        elif not times.failed.any():
            raise DataError(_NO_EVENTS)
        if self.spline and not stratify:
            self.at, self.without_offsets = self.spline.at, self.spline.without_offsets
            self.extra, self.row_gradients = (
                np.zeros(self.spline.n_extra),
                self.spline.row_gradients,
            )
        else:
            exact = partial(PartialLikelihood, times, own.matrix, own.weights)
            self.exact, self.extra = exact(own.offsets), np.empty(0)
            self.at, self.row_gradients = self.exact.at, self.exact.row_gradients
            self.without_offsets = lambda *asked: exact(0 * own.offsets).at(*asked)

    def correction(self, objective: JointObjective, point: Floats) -> Floats | None:
        return self.spline.correction(objective, point) if self.spline and not self.exact else None

    def life_table(self) -> tuple[TimeScale, LifeTable]:
        """Of all the sites' rows."""
        if self.spline:
            return self.spline.scale, self.spline.life
        scale = TimeScale.agree(self._coordinator, self.times)
        rows, is_coarse = [scale.place(self.times)], partial(_is_coarse, floor=1)
        return scale, find_life_tables(self._coordinator, scale, rows, 1, _MOST_CELLS, is_coarse)[0]

    def log_likelihood_offset(self) -> float:
        """This site's part of what the loss exceeds minus the log partial likelihood by."""
        return self.spline.offset() if self.spline and not self.exact else 0.0

    def baselines(self, point: Floats) -> tuple[Baseline, Baseline | None]:
        """The shared baseline and, if stratified, the one that stays at this site."""
        if self.exact is None:
            assert self.spline
            return self.spline.baseline(point), None
        times, hazards = self.exact.times, self.exact.breslow(point)
        own = Baseline(times=tuple(times.tolist()), hazards=tuple(hazards.tolist()))
        return (self.spline.baseline_for(point), own) if self.spline else (own, None)


class _SplineLikelihood(HiddenAggregator):
    """The full likelihood under a spline baseline hazard, whose knots the sites agree on.

    A point has the baseline's free parameters after the coefficients. They are offsets from the
    baseline for equal risks, and start at 0.
    """

    def __init__(
        self,
        coordinator: SiteChannel,
        rows: FollowUp,
        own: Likelihood,
        weight_steps: NDArray[Any] | None,
        timing: Timing,
    ) -> None:
        super().__init__(coordinator)
        self._own, self._weight_steps = own, weight_steps
        self.scale, self.life, self._has_coordinating_site = timing
        self._rows = self.scale.place(rows)
        self._hazard, self._firsts, is_enough = self._agree_on_hazard(self.life)
        self._is_sparse = bool(len(self._firsts) and len(self._hazard.tie_times)) and not is_enough
        self._constraints = _constraints(self._hazard, is_enough, self._is_sparse)
        self._initial = self._hazard.for_equal_risks().round(6)
        self.n_extra, self._likelihood = self._constraints.shape[1], self._with(own.offsets)

    def at(self, point: Floats, with_hessian: bool) -> Derivatives:
        return self._at(self._likelihood, point, with_hessian)

    def without_offsets(self, point: Floats, with_hessian: bool) -> Derivatives:
        offsets = self._own.offsets
        likelihood = self._with(0 * offsets) if offsets.any() else self._likelihood
        return self._at(likelihood, point, with_hessian)

    def row_gradients(self, point: Floats) -> Callable[[Any], Floats]:
        size = 1 + self._own.matrix.width
        whole = np.append(point[:size], self._initial + self._constraints @ point[size:])
        of = self._likelihood.row_gradients(whole)
        return lambda rows: np.hstack([(x := of(rows))[:, :size], x[:, size:] @ self._constraints])

    def offset(self) -> float:
        """Under equal risks both likelihoods are known, the partial one from the life table."""
        from scipy.special import gammaln  # slow to import

        life, zeros = self.life, np.zeros(1 + self._own.matrix.width + self.n_extra)
        partial = (gammaln(life.at_risk + 1 - life.events) - gammaln(life.at_risk + 1)).sum()
        (share,) = self.coordinator.once(np.array([partial / len(self.coordinator.names)]))
        return float(self.without_offsets(zeros, False).loss + share)

    def correction(self, objective: JointObjective, point: Floats) -> Floats | None:
        """The partial likelihood's gradient less this one's. They differ where a few rows make up
        much of a risk set, since no smooth baseline follows their coming and going."""
        if not self.may_divide(self._own.matrix.width):
            return None
        sets = self.risk_sets
        columns, correction = slice(1, 1 + self._own.matrix.width), np.zeros_like(point)
        with np.errstate(all="ignore"):
            rest = -sets.observed - self.at(point, False).gradient[columns]
            score = objective.ratios(sets.weights, sets.at(point[columns]), rest)
        if score is None:
            return None
        correction[columns] = np.rint(score / _SLOPE_GRID) * _SLOPE_GRID
        return correction

    def may_divide(self, width: int) -> bool:
        """Whether the coordinator may add up ratios of so many risk-set sums."""
        if not width or self._has_coordinating_site:  # it could take the masks off them
            return False
        return len(self.risk_sets.weights) * (2 + width) <= MAX_RATIO_CELLS

    @cached_property
    def risk_sets(self) -> "_RiskSets":
        return _RiskSets(self.life, self.scale.step is not None, self._rows, self._own)

    def hazards(self, point: Floats) -> Floats:
        """The fitted baseline's rise in each cell of the life table."""
        hazard, ends = self._hazard, self.life.high
        parameters = self._initial + self._constraints @ point[1 + self._own.matrix.width :]
        rises = np.diff(hazard.smooth(parameters, ends), prepend=0)
        rises[np.searchsorted(ends, hazard.tie_times)] += hazard.jumps(parameters).sum(axis=1)
        return rises

    def baseline(self, point: Floats) -> Baseline:
        extra = point[1 + self._own.matrix.width :]
        return self._stored(self._initial + (self._constraints * extra).sum(axis=1))

    def baseline_for(self, coefficients: Floats) -> Baseline:
        """The baseline that suits another fit's coefficients, by iterative scaling: each parameter
        moves to where it would expect its own events."""
        parameters, constraints = self._initial, self._constraints * (self._constraints[-1] == 0)
        observed = self._likelihood.observed
        for _ in range(_AVERAGING_ROUNDS):
            with np.errstate(all="ignore"):
                sums = self._likelihood.at(np.append(coefficients, parameters), False)
            expected = np.fmin(observed + sums.gradient[len(coefficients) :], 1e15)
            seen, due = self.ask(Sum([observed @ constraints, expected @ constraints])).clip(1e-12)
            parameters = parameters + (constraints * np.log(seen / due).round(4)).sum(axis=1)
        return self._stored(parameters)

    def _with(self, offsets: Floats) -> HazardLikelihood:
        own = self._own
        return HazardLikelihood(self._hazard, self._rows, own.matrix, own.weights, offsets)

    def _at(self, likelihood: HazardLikelihood, point: Floats, with_hessian: bool) -> Derivatives:
        size = 1 + self._own.matrix.width
        whole = np.append(point[:size], self._initial + self._constraints @ point[size:])
        loss, gradient, hessian = likelihood.at(whole, with_hessian)

        def gathered(values: Floats) -> Floats:
            return np.concatenate([values[:size], self._constraints.T @ values[size:]])

        return Derivatives(
            loss, gathered(gradient), None if hessian is None else gathered(gathered(hessian).T)
        )

    def _agree_on_hazard(self, life: LifeTable) -> tuple[BaselineHazard, Indices, bool]:
        """The knots and tie times. Also the first cell of each piece between knots, and whether the
        pieces have the floor's events."""
        rows, floor = self._rows, self.floor.rows
        if not (n_events := int(life.events.sum())):
            raise DataError(_NO_EVENTS)
        is_tie_time = life.is_point & (life.counted >= max(floor, n_events / _MOST_TIE_TIMES))
        tie_times = life.high[is_tie_time]
        places = np.searchsorted(tie_times, rows.exits)
        places[~np.isin(rows.exits, tie_times)] = -1
        if len(tie_times) and (sums := self._weight_sums(places, len(tie_times))) is not None:
            is_tie_time[is_tie_time] = effective_rows(*sums) >= floor
        tie_times, is_untied = life.high[is_tie_time], ~is_tie_time & (life.events > 0)

        transform, counts = _time_transform(life, is_untied), life.counted[is_untied]
        fewest = max(floor, _FEWEST_FOR_A_KNOT, counts.sum() / (_MOST_KNOTS - 1))
        firsts = np.flatnonzero(np.diff(merge_neighbours(counts, fewest), prepend=-1))
        pieces = np.searchsorted(transform.low[firsts[1:]], rows.exits)
        pieces[np.isin(rows.exits, tie_times)] = -1
        is_enough = counts.sum() >= floor
        if is_enough and (sums := self._weight_sums(pieces, len(firsts))) is not None:
            firsts, is_enough = _with_effective_rows(firsts, sums, floor)
        knots = transform.cumulative[[*firsts, -1]] if len(firsts) else np.empty(0)
        sizes = life.events[is_tie_time], life.at_start[is_tie_time]
        return BaselineHazard(transform, knots, tie_times, *sizes, floor), firsts, is_enough

    def _weight_sums(self, places: Indices, n_places: int) -> NDArray[np.int64] | None:
        """For `effective_rows` of the events in each place, where weights bear on the floor."""
        if self._weight_steps is None or not self.floor.binds:
            return None
        events = self._rows.failed & (places >= 0)
        own = step_sums(places[events], n_places, self._weight_steps[events])
        return self.ask(RowCounts(own, 64))

    def _stored(self, parameters: Floats) -> Baseline:
        """The baseline for the model. Each piece's hazard is spread evenly, since single cells have
        few events. It is rounded, so that it is the same on any machine."""
        hazard, scale = self._hazard, self.scale
        tie_times, jumps = scale.just_before(hazard.tie_times), hazard.jumps(parameters).sum(axis=1)
        edges = rises = np.empty(0)
        if self._is_sparse:
            jumps += np.diff(hazard.smooth(parameters, hazard.tie_times), prepend=0)
            self.coordinator.notes.append(_SPARSE)
        elif len(self._firsts):
            reached = np.append(0, hazard.smooth(parameters, hazard.transform.high))
            spans = scale.times(self._spans(np.diff(reached))).ravel()
            levels = reached[[*self._firsts, -1]].repeat(2)[1:-1]
            edges = np.unique(np.append(spans, tie_times))
            rises = np.diff(np.interp(edges, spans, levels))
        steps = [(time, 0.0, jump) for time, jump in zip(tie_times, jumps, strict=True)]
        steps += [
            (start, (end - start) / 2, rise)
            for (start, end), rise in zip(pairwise(edges), rises, strict=True)
            if rise > 0
        ]
        starts, reaches, rises = np.array(sorted(steps)).reshape(-1, 3).T
        return Baseline(
            times=tuple((starts + reaches).tolist()),
            hazards=tuple(float(f"{hazard:.4e}") for hazard in np.cumsum(rises).clip(max=1e30)),
            reaches=tuple(reaches.tolist()),
        )

    def _spans(self, rises: Floats) -> Floats:
        """(pieces, 2): for each, a span with the mean and the variance that its hazard has in time,
        as far as that lies between round times which part it from its neighbours."""
        low, high = self._hazard.transform.low, self._hazard.transform.high
        firsts = self._firsts.tolist()
        cuts = [self.scale.between(high[at - 1], low[at]) for at in firsts[1:]]
        zero = min(float(self.scale.positions(np.zeros(1))[0]), high[0] - (high[0] - low[0]) / 64)
        bounds, spans = pairwise([zero, *cuts, np.inf]), []
        for (least, most), cells in zip(
            bounds, map(slice, firsts, [*firsts[1:], None]), strict=True
        ):
            weights, widths = rises[cells] + 1e-300, high[cells] - low[cells]
            mean = np.average(middles := low[cells] + widths / 2, weights=weights)
            reach = np.average(3 * (middles - mean) ** 2 + widths**2 / 4, weights=weights) ** 0.5
            start, end = (
                roundest(at - reach / 16, at + reach / 16) for at in (mean - reach, mean + reach)
            )
            start = max(start, least)
            spans.append((start, min(end if end > start else start + reach, most)))
        return np.array(spans)


class _RiskSets:
    """A site's terms in the score of Cox's partial likelihood, as ratios for the secret basis.

    No site knows the others' event times. So each cell that has events is cut into slots, which
    seldom hold two, and every slot has a term. One with no event has the weight 0. The times of
    `rows` are positions.
    """

    def __init__(self, life: LifeTable, is_on_grid: bool, rows: FollowUp, own: Likelihood) -> None:
        cells = np.flatnonzero(life.events)
        low, high, events = life.low[cells], life.high[cells], life.events[cells]
        wanted = (
            events * np.clip(_SLOT_DENSITY / life.at_risk[cells], 4, 256) * ~life.is_point[cells]
        )
        counts = np.ceil(wanted / max(1, wanted.sum() * (2 + own.matrix.width) / _MOST_SLOT_CELLS))
        counts = (np.minimum(counts, high - low) if is_on_grid else counts).clip(1).astype(np.intp)
        at = np.arange(len(cells)).repeat(counts)  # each slot's cell
        ranks = np.arange(len(at)) - (counts.cumsum() - counts)[at]
        starts = low[at] + (high - low)[at] * ranks / counts[at]
        starts = np.floor(starts) if is_on_grid else starts
        ends = np.where(ranks + 1 < counts[at], np.roll(starts, -1), high[at])
        ties = 1 / np.maximum(ends - starts, 1) if is_on_grid else life.ties[cells][at]
        self._earlier = (1 - ties[:, None]) / 2  # the chance that a slot's exit precedes its event

        # Efron's rule: by quadrature where the ties are known, and else for those to be expected.
        is_tied = (life.is_point[cells] & (events > 1))[at]
        single, tied = np.flatnonzero(~is_tied), np.flatnonzero(is_tied)
        others = ((events - 1) / counts)[at[single]]
        self._slots = np.append(single, tied.repeat(len(NODE_WEIGHTS)))
        fractions = np.append(others / (2 + 2 * others), efron_nodes(events[at[tied]]))
        self._tie_fractions = fractions[:, None]
        shares = np.append(np.ones(len(single)), np.tile(NODE_WEIGHTS, len(tied)))

        # Each term's cell of the life table, its part of that cell, and its position.
        self.cells, self.shares = cells[at[self._slots]], shares / counts[at[self._slots]]
        self.middles = np.where(ties == 1, ends, (starts + ends) / 2)[self._slots]

        self._own, self._failed, self._n_edges = own, rows.failed, 2 * len(at)
        edges = np.column_stack([starts, ends]).ravel()
        self._exits = np.searchsorted(edges, rows.exits)
        self._entries = None if rows.entries is None else np.searchsorted(edges, rows.entries)
        failing = self._sums(self._exits, own.weights * rows.failed)
        self.events = failing[1::2][self._slots] * shares[:, None]  # their weight, and columns
        self.weights = self.events[:, 0]
        self.observed = failing[:, 1:].sum(axis=0)

    def at(self, coefficients: Floats) -> Floats:
        """(terms, 1 + width): each risk set's sum of exp(score), and of that times each column."""
        risks = self.risks(coefficients)
        leaving = self._sums(self._exits, risks)
        if self._entries is not None:
            leaving -= self._sums(self._entries, risks)
        at_risk, failing = suffix_sums(leaving), self._sums(self._exits, risks * self._failed)[1::2]
        before, after = at_risk[::2], at_risk[1::2] + failing
        at_risk = before + self._earlier * (after - before)
        return at_risk[self._slots] - self._tie_fractions * failing[self._slots]

    def risks(self, coefficients: Floats) -> Floats:
        own = self._own
        return own.weights * np.exp(own.matrix.times(coefficients[None])[0] + own.offsets)

    def exposures(self, hazards: Floats) -> Floats:
        """For each row, the sum of the terms' `hazards`, as far as it is in their risk sets."""
        whole, tied = (
            np.bincount(self._slots, hazards * part) for part in (1, self._tie_fractions[:, 0])
        )
        after = whole * self._earlier[:, 0]
        passed = prefix_sums(np.column_stack([whole - after, after]).ravel())
        own = np.append(after - tied, 0)[self._exits // 2] * self._failed
        entered = 0 if self._entries is None else passed[self._entries]
        return np.maximum(passed[self._exits] + own - entered, 0)

    def _sums(self, places: np.ndarray, values: Floats) -> Floats:
        return cell_sums(self._own.matrix, places, values, self._n_edges + 1)


def _constraints(hazard: BaselineHazard, is_enough: bool, is_sparse: bool) -> Floats:
    """(parameters, free parameters): those whose own events are too few share a free one."""
    n_knots, groups = len(hazard.knots), np.arange(hazard.size)
    if is_sparse:  # the knots follow the nearest tie time
        distances = np.abs(hazard.tie_times - np.median(hazard.transform.high))
        groups[:n_knots] = n_knots + distances.argmin()
    elif len(hazard.transform.low) <= (1 if is_enough else 3):  # too few cells for a slope
        groups[:n_knots] = 0
    free = np.unique(groups if hazard.efron_terms[1].any() else groups[:-1])
    return (groups[:, None] == free).astype(float)


def _is_coarse(life: LifeTable, floor: int) -> Mask:
    """Cells that have the floor's rows, and several events or a risk set that changes much."""
    others = life.censored + life.entering
    has_several = life.events >= max(_FEWEST_TO_CUT, life.events.sum() / _MOST_CELLS)
    return (life.events + others >= floor) & (has_several | (4 * others > life.at_risk))


def _time_transform(life: LifeTable, cells: Mask) -> TimeTransform:
    """The Nelson-Aalen estimate. Under Efron's rule, each of d tied events is in (d + 1) / 2 of
    their risk sets."""
    events, at_risk, ties = life.events[cells], life.at_risk[cells], life.ties[cells]
    low, high = life.low[cells], life.high[cells]
    delays = (high - low) * ties * (1 - (ties == 1) / events) / 2
    return TimeTransform(low, high, events / (at_risk - (events - 1) / 2), delays)


def _with_effective_rows(
    firsts: Indices, sums: NDArray[np.int64], floor: int
) -> tuple[Indices, bool]:
    """Merges pieces until each has the floor's effective rows. Also whether all together have."""
    running, kept = np.cumsum(sums, axis=1).T, [0]
    before = 0 * running[0]
    for first, until in zip(firsts[1:], running, strict=False):
        if min(effective_rows(*until - before), effective_rows(*running[-1] - until)) >= floor:
            before = until
            kept.append(first)
    return np.array(kept), bool(effective_rows(*running[-1]) >= floor)
