"""Discrimination, calibration and net benefit, with intervals.

Everything is a sum over rows, taken through a `Pool`. So the same code serves a party that has all
the rows, and horizontal sites, which put hidden totals in its place. Variances are sums of squares
of the rows' influences, which a person's rows add up first.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.roles import numbers
from hedgerow.data.table import Table
from hedgerow.models import metrics
from hedgerow.models.fitted import AnyModel
from hedgerow.models.glm.results import baseline_of
from hedgerow.models.losses import CHANCE_RANGE, FailureTime, Logistic, Loss, Softmax, log_odds
from hedgerow.models.model import Model
from hedgerow.models.validation_tables import Benefit, Bin, Figure, Validation, Z, significant

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
MOST_BINS = 200  # of scores, for the variance of the AUC and for the decision curve
_CURVE_BINS = 10
_MOST_STEPS, _LONGEST_STEP, _TOLERANCE = 40, 4.0, 1e-5


class Pool:
    """Sums over rows that are all at hand. Rows with equal `units` are one person's."""

    is_coarse = False  # whether figures are rounded to a hundredth of their errors

    def __init__(self, units: NDArray[Any] | None = None) -> None:
        self.people = None if units is None else np.unique(units, return_inverse=True)[1]

    def total(self, own: Any) -> Floats:
        """Of this party's sums."""
        return np.asarray(own, float)

    def counts(self, own: Indices) -> Indices:
        return own

    def blurred(self, terms: NDArray[Any], by_person: bool = False) -> NDArray[Any]:
        """Terms that depend on labels, as they may go into a total."""
        return terms

    def noise(self, *shape: int) -> Indices:
        """On a curve's counts."""
        return np.zeros(shape, np.int64)

    def sums(self, *terms: NDArray[Any]) -> Floats:
        return self.total([self.blurred(each).sum() for each in terms])

    def variances(self, influences: Iterable[NDArray[Any]]) -> Floats:
        if self.people is not None:
            influences = (np.bincount(self.people, each) for each in influences)
        return self.total([self.blurred(each * each, by_person=True).sum() for each in influences])

    def figure(self, metric: str, estimate: float, variance: float = 0.0) -> list[Figure]:
        """None at all, if it is undefined."""
        is_defined = np.isfinite(estimate) and not np.isnan(variance)
        return [Figure.of(metric, estimate, variance, self.is_coarse)] if is_defined else []


class Outcome(NamedTuple):
    """One outcome of each row, as the calibration model takes it."""

    link: str  # "logit", "log" or "identity"
    observed: NDArray[Any]  # flags, for a class or an event
    expected: Floats
    predictor: Floats | None  # on the link's scale, less any offset; None if there is no slope
    log_odds: Floats | None = None  # with the offset

    def take(self, rows: Any) -> "Outcome":
        arrays: list[Any] = [None if values is None else values[rows] for values in self[1:]]
        return Outcome(self.link, *arrays)

    def moved(self, change: Any) -> tuple[Floats, Floats]:
        """The means once `change` is added on the link's scale, and their derivatives."""
        if self.link == "identity":
            return self.expected + change, np.ones(len(self.expected))
        if self.link == "log":
            return (means := self.expected * np.exp(change)), means
        chances = 1 / (1 + np.exp(-change - self.log_odds))
        return chances, chances * (1 - chances)


@dataclass(frozen=True)
class Scored:
    """Rows to be validated. Scores are (outputs, rows), and include any `offsets`."""

    loss: Loss
    labels: Floats
    scores: Floats
    offsets: Floats | None = None
    expected_events: Floats | None = None  # for survival: each row's cumulative hazard

    @classmethod
    def of(
        cls, model: AnyModel, table: Table, scores: Floats | None = None, entry: str | None = None
    ) -> "Scored":
        """`entry` is the column of times at which rows came under study."""
        scores = model.scores(table).astype(np.float64) if scores is None else scores
        loss, labels, offsets = model.loss, model.labels(table), None
        if isinstance(model, Model) and model.offset:
            labels, scores = labels + model.offset, scores + model.offset
        if isinstance(model, Model) and model.offset_column:
            offsets = numbers(table, model.offset_column, "offset")
        elif not isinstance(model, Model) and (column := getattr(model.head, "offset", None)):
            offsets = model.design.offsets(table, column)
        if labels.ndim == 1:
            return cls(loss, labels, scores, offsets)

        def hazards(times: Floats) -> Floats:
            if isinstance(loss, FailureTime):
                return loss.value(np.column_stack([times, 0 * times]), scores) * (times > 0)
            usual = np.maximum(baseline_of(model).survival(np.zeros(1), times)[0], 1e-300)
            return np.asarray(-np.log(usual) * np.exp(np.minimum(scores[0], 300)))

        expected = hazards(labels[:, 0])
        if entry:
            entries = numbers(table, entry, "entry")
            is_seen = entries < labels[:, 0]
            expected = (expected - hazards(entries) * (entries > 0)) * is_seen
            labels = np.column_stack([labels[:, 0], labels[:, 1] * is_seen])
        return cls(loss, labels, scores, offsets, expected)

    def take(self, rows: Any) -> "Scored":
        return self.mapped(lambda *arrays: [values[rows] for values in arrays])

    def mapped(self, change: Callable[..., Sequence[Any]]) -> "Scored":
        """`change` takes and returns arrays, with a line for each row."""
        names = [name for name in ("offsets", "expected_events") if getattr(self, name) is not None]
        labels, scores, *rest = change(self.labels, self.scores.T, *map(vars(self).get, names))
        return Scored(self.loss, labels, scores.T, **dict(zip(names, rest, strict=True)))

    def outcome(self, number: int | None = None) -> Outcome | None:
        """Of many classes, only one that has a `number`, against the rest."""
        loss, score, offsets = self.loss, self.scores[0], self.offsets
        offset = 0.0 if offsets is None else offsets
        if self.labels.ndim == 2:
            if self.expected_events is None:
                return None
            predictor = score - offset if isinstance(loss, metrics.ProportionalHazards) else None
            return Outcome("log", self.labels[:, 1] > 0, self.expected_events, predictor)
        if isinstance(loss, Softmax) and number is None:
            return None
        if isinstance(loss, Logistic | Softmax):
            number = 1 if number is None else number
            chances = loss.predict(self.scores)[:, number].copy()
            odds = score if loss.link == "logit" else log_odds(chances)
            return Outcome("logit", self.labels == number, chances, odds - offset, odds)
        if loss.link == "identity":
            return Outcome("identity", self.labels, score, score - offset)
        if loss.link == "count":
            score = np.log(np.maximum(loss.predict(self.scores), CHANCE_RANGE[0]))
        return Outcome("log", self.labels, np.exp(np.minimum(score, 300)), score - offset)


class Ranks(NamedTuple):
    """Rows' places among all the rows by score, and bins of those places."""

    midranks: Floats  # from 0 to the number of rows
    edges: Indices  # of the bins, from 0 to the number of rows
    thresholds: Floats  # at the inner edges, as predictions

    @classmethod
    def of(cls, predictions: Floats, most_bins: int = MOST_BINS) -> "Ranks":
        values, places, sizes = np.unique(predictions, return_inverse=True, return_counts=True)
        edges = np.append(0, np.cumsum(sizes))
        ranks = cls((edges[1:] - sizes / 2)[places], edges, (values[1:] + values[:-1]) / 2)
        return ranks if len(sizes) <= most_bins else ranks.evenly(most_bins)

    def evenly(self, n_bins: int) -> "Ranks":
        return self.at(_even_edges(self.edges, n_bins))

    def at(self, kept: Indices) -> "Ranks":
        """With only these edges, which include the outer two."""
        return Ranks(self.midranks, self.edges[kept], self.thresholds[kept[1:-1] - 1])

    def bins(self) -> Indices:
        return self.edges.searchsorted(self.midranks) - 1

    def within(self, bins: Indices) -> Floats:
        """How far each row is through its bin, from 0 to 1."""
        return np.asarray((self.midranks - self.edges[bins]) / np.diff(self.edges)[bins])

    def among(self, rows: Any, bins: Indices, below: Indices) -> "Ranks":
        """The places of some rows among a group that has so many `below` each edge, as if the
        group were spread evenly over each bin."""
        within = self._replace(midranks=self.midranks[rows]).within(bins := bins[rows])
        return Ranks(below[bins] + np.diff(below)[bins] * within, below, self.thresholds)

    def own_counts(self, flags: NDArray[np.bool_], bins: Indices | None = None) -> Indices:
        """(bins, 2): the rows without the flag, and with it."""
        codes = 2 * (self.bins() if bins is None else bins) + flags
        return np.bincount(codes, minlength=2 * len(self.edges) - 2).reshape(-1, 2)


def validate(
    loss: Loss, labels: Floats, scores: Floats, units: NDArray[Any] | None = None
) -> Validation:
    """For a party that has every row's label and (outputs, rows) scores. No cell is merged."""
    rows, pool = Scored(loss, labels, scores), Pool(units)
    if not len(labels):
        return Validation([Figure(metric="rows", estimate=0)])
    if (outcome := rows.outcome()) is None:
        return Validation(mean_figures(rows, pool))
    ranks = Ranks.of(outcome.expected)
    figures = mean_figures(rows, pool) + outcome_figures(outcome, ranks, pool)
    counts = running(ranks.own_counts(outcome.observed != 0))
    return Validation(figures, *curves(outcome, ranks, counts, pool))


def auc_gain(
    is_case: NDArray[Any], base: Floats, new: Floats, units: NDArray[Any] | None = None
) -> Figure:
    """The AUC of the `new` scores less that of the `base`, with DeLong's paired interval."""
    is_case = np.asarray(is_case, bool)
    if min(is_case.sum(), (~is_case).sum()) < 2:
        return Figure(metric="auc_gain", estimate=0.0)
    (before, old, _), (after, influences, _) = (
        _auc(is_case, Ranks.of(scores, len(scores)), Pool()) for scores in (base, new)
    )
    return Figure.of("auc_gain", after - before, *Pool(units).variances([influences - old]))


@np.errstate(all="ignore")
def mean_figures(rows: Scored, pool: Pool) -> list[Figure]:
    """The metrics that are means over rows, and for survival Harrell's C."""
    loss, labels, scores = rows.loss, rows.labels, rows.scores
    terms = {name: of(labels, scores) for name, of in metrics.row_metrics(loss).items()}
    if isinstance(loss, Logistic):
        terms["brier"] = (loss.predict(scores)[:, 1] - labels) ** 2
    elif isinstance(loss, Softmax):
        terms["brier"] = ((loss.predict(scores).T - loss.targets(labels)) ** 2).sum(axis=0)
    n_rows, *sums = pool.sums(np.ones(len(labels), bool), *terms.values())
    figures, means = [Figure(metric="rows", estimate=int(n_rows))], np.divide(sums, n_rows)
    pairs = zip(terms.values(), means, strict=True)
    variances = pool.variances((t - mean) / n_rows for t, mean in pairs) if terms else ()
    for name, mean, variance in zip(terms, means, variances, strict=True):
        is_root = name == "rmse"
        figures += pool.figure(
            name, *((mean**0.5, variance / mean / 4) if is_root else (mean, variance))
        )
    if "rmse" in terms:
        # About the mean prediction, so that a large mean does not swamp the variance.
        centred = labels - pool.total([loss.predict(scores).sum()])[0] / n_rows
        first, second = pool.sums(centred, centred**2) / n_rows
        figures += pool.figure("r2", 1 - means[0] / (second - first**2))
    if labels.ndim == 2:
        agreeing, compared = metrics.pairs_by_row(labels, scores[0])
        n_agreeing, n_pairs = pool.total([agreeing.sum(), compared.sum()])
        influences = 2 * (agreeing - n_agreeing / n_pairs * compared) / n_pairs
        figures += pool.figure("concordance", n_agreeing / n_pairs, *pool.variances([influences]))
    return figures


@np.errstate(all="ignore")
def outcome_figures(
    outcome: Outcome, ranks: Ranks | None, pool: Pool, kept: Indices | None = None
) -> list[Figure]:
    """Calibration and, for a class, discrimination."""
    observed, expected, figures = outcome.observed, outcome.expected, []
    n_rows, n_expected, n_observed = pool.total(
        [len(expected), expected.sum(), pool.blurred(observed).sum()]
    )
    if observed.dtype == bool:
        figures.append(Figure(metric="events", estimate=int(n_observed)))
    if outcome.link == "logit" and ranks:
        if not 0 < n_observed < n_rows:
            return figures
        auc, influences, ks = _auc(observed, ranks, pool, kept)
        variance = np.nan_to_num(pool.variances([influences])[0])
        figures += pool.figure("auc", auc, variance)
        figures += pool.figure("ks", ks)
    if outcome.link != "identity":
        ratio = n_observed / n_expected
        variances = pool.variances([(observed - ratio * expected) / n_expected])
        figures += pool.figure("observed_over_expected", ratio, *variances)
    for name, has_slope in [("calibration_intercept", False), ("calibration_slope", True)]:
        if found := fit_calibration(outcome, pool, has_slope):
            figures += pool.figure(name, found[int(has_slope)], found.variance)
    return figures


class Calibration(NamedTuple):
    """What is to replace a predictor x is `intercept + slope * x`."""

    intercept: float
    slope: float
    variance: float  # of the slope, or of the intercept if the slope was held at 1


@np.errstate(all="ignore")
def fit_calibration(outcome: Outcome, pool: Pool, has_slope: bool) -> Calibration | None:
    """By Newton's method. None if there is no finite estimate.

    The link is canonical, so the labels enter once, through two sums. No step shows more of them.
    """
    n_own, centre, scale = len(outcome.expected), 0.0, 1.0
    design = np.ones((1, n_own))
    if has_slope:
        if (predictor := outcome.predictor) is None:
            return None
        centre = np.divide(*pool.total([predictor.sum(), n_own]))
        scale = np.divide(*pool.total([np.square(predictor - centre).sum(), n_own])) ** 0.5
        if not scale > 1e-12 * abs(centre):
            return None
        design = np.stack([design[0], (predictor - centre) / scale])
    first_scores = pool.sums(*(design * (outcome.observed - outcome.expected)))
    point = step = last_scores = np.zeros(width := len(design))
    for _ in range(_MOST_STEPS):
        means, weights = outcome.moved((point + step) @ design)
        own = [design @ (means - outcome.expected), *(design * weights) @ design.T]
        totals = pool.total(np.ravel(own)).reshape(-1, width)
        scores, information = first_scores - totals[0], totals[1:]
        if step.any() and not scores @ step > -0.5 * (last_scores @ step):  # far past the maximum
            step = step / 2
            continue
        if not np.linalg.det(information) > 0:
            return None
        point, last_scores, inverse = point + step, scores, np.linalg.inv(information)
        step = inverse @ scores
        if outcome.link == "identity" or (size := np.abs(step).max()) < _TOLERANCE:
            break
        step = step * min(1, _LONGEST_STEP / size)
    else:
        return None
    point, variance = point + step, inverse[-1, -1]
    if outcome.observed.dtype != bool or pool.people is not None:  # no variance can be assumed
        residuals = outcome.observed - outcome.moved(point @ design)[0]
        (variance,) = pool.variances([inverse[-1] @ design * residuals])
    gain = point[-1] / scale * has_slope
    return Calibration(float(point[0] - gain * centre), float(1 + gain), variance / scale**2)


def _auc(
    is_case: NDArray[np.bool_], ranks: Ranks, pool: Pool, kept: Indices | None = None
) -> tuple[float, Floats, float]:
    """The AUC, the rows' influences on it, and KS. Labels are counted only at the `kept` edges.

    DeLong's variance needs each row's place within the other class, which is interpolated.
    """
    bins, edges = ranks.bins(), ranks.edges
    kept = np.arange(len(edges)) if kept is None else kept
    below = pool.counts(running(ranks.own_counts(is_case, bins))[kept])
    n_controls, n_cases = below[-1].astype(float)
    of_cases, of_all = pool.total([ranks.midranks @ is_case, ranks.midranks.sum()])
    auc = 0.5 + (of_cases / n_cases - (of_all - of_cases) / n_controls) / edges[-1]
    cases_below = below[:, 1]
    if len(kept) < len(edges):  # between them, as if each class's scores were normal
        from scipy.special import ndtr, ndtri  # slow to import

        grid, apart = np.linspace(-9, 9, 400), 2**0.5 * ndtri(np.clip(auc, 1e-4, 1 - 1e-4))
        smooth = n_cases * ndtr(grid - apart / 2)
        smooth = np.interp(edges, smooth + n_controls * ndtr(grid + apart / 2), smooth)
        cases_below = smooth + np.interp(edges, edges[kept], cases_below - smooth[kept])
    ks = np.abs(cases_below / n_cases - (edges - cases_below) / n_controls).max()
    cases = cases_below[bins] + np.diff(cases_below)[bins] * ranks.within(bins)
    controls = ranks.midranks - cases
    influences = np.where(
        is_case,
        (controls / n_controls - auc) / np.sqrt(n_cases * (n_cases - 1)),
        (1 - cases / n_cases - auc) / np.sqrt(n_controls * (n_controls - 1)),
    )
    return float(np.clip(auc, 0, 1)), influences, float(min(ks, 1))


@np.errstate(all="ignore")
def curves(
    outcome: Outcome, ranks: Ranks, below: Indices, pool: Pool
) -> tuple[list[Bin], list[Benefit]]:
    """`below` has the `running` counts of `own_counts` at the edges, over all the parties.

    The calibration curve's bins are unions of the decision curve's, so the two cannot be
    subtracted from each other.
    """
    noise = pool.noise(len(below), 2)
    noise[0], noise[-1, 0] = 0, -noise[-1, 1]  # the number of rows is known
    below = below + noise * (below[-1] > 0).all()
    n_rows, benefits = int(below[-1].sum()), []
    if outcome.link == "logit":
        treated = ((below[-1] - below[1:-1]) / n_rows).tolist()
        controls, cases = (below[-1] / n_rows).tolist()
        for threshold, (false, true) in zip(ranks.thresholds.tolist(), treated, strict=True):
            if threshold < 1:
                odds = threshold / (1 - threshold)
                net, of_all = true - odds * false, cases - odds * controls
                benefits.append(Benefit(threshold=threshold, net_benefit=net, treat_all=of_all))

    kept = _even_edges(below.sum(axis=1), _CURVE_BINS)
    bins, counts = ranks.at(kept).bins(), np.diff(below[kept], axis=0)
    n_bins, rows = len(counts), counts.sum(axis=1)
    terms = None, outcome.expected, pool.blurred(outcome.observed - outcome.expected)
    totals = pool.total(np.ravel([np.bincount(bins, each, n_bins) for each in terms]))
    sizes, predicted, residual = totals.reshape(3, -1)
    predicted, observed = predicted / sizes, (predicted + residual) / sizes
    if outcome.observed.dtype == bool:
        observed = counts[:, 1] / rows
    if outcome.link == "logit" and pool.people is None:  # Wilson's interval
        middles = (counts[:, 1] + Z**2 / 2) / (rows + Z**2)
        reaches = Z * np.sqrt(rows * observed * (1 - observed) + Z**2 / 4) / (rows + Z**2)
    else:
        deviations = (outcome.observed - observed[bins]) / sizes[bins]
        errors = pool.variances(deviations * (bins == at) for at in range(n_bins)) ** 0.5
        if outcome.observed.dtype != bool:
            observed = observed + pool.noise(n_bins) * errors / np.sqrt(sizes)
        middles, reaches = observed, Z * errors
    points = []
    for size, reach, *values in zip(rows, reaches, predicted, observed, middles, strict=True):
        mean, seen, middle = (Figure.of("", v, reach**2, pool.is_coarse).estimate for v in values)
        low, high = (significant(middle + sign * significant(reach, 3), 12) for sign in (-1, 1))
        if np.isfinite([mean, seen, reach]).all():
            points.append(Bin(rows=int(size), predicted=mean, observed=seen, low=low, high=high))
    return points, benefits


def merged_edges(below: NDArray[Any], fewest: float, allowed: Any = None) -> Indices:
    """Of the edges, or the `allowed` ones, those that leave `fewest` rows in every bin, in each
    column of the running counts `below` that has any."""
    below, kept = below[:, below[-1] > 0], [0]
    for edge in range(1, len(below) - 1) if allowed is None else allowed[1:-1]:
        if (np.minimum(below[edge] - below[kept[-1]], below[-1] - below[edge]) >= fewest).all():
            kept.append(edge)
    return np.array([*kept, len(below) - 1])


def _even_edges(edges: Indices, n_bins: int) -> Indices:
    """Those nearest to the edges of equal bins."""
    wanted = np.linspace(0, edges[-1], n_bins + 1)
    return np.unique(np.searchsorted((edges[1:] + edges[:-1]) / 2, wanted))


def running(counts: NDArray[Any]) -> NDArray[Any]:
    """From counts in bins to counts below each edge."""
    return np.concatenate([np.zeros_like(counts[:1]), np.cumsum(counts, axis=0)])
