"""Metrics, as sums over rows or counts of cells, which can be added across sites."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hedgerow.models.losses import FailureTime, Logistic, Loss, Softmax
from hedgerow.native import kernel

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
RowMetric = Callable[[Floats, Floats], Floats]
_HIGHEST_LOG_RATE = 58.0  # just above the largest label, 1e25
LOWER_IS_BETTER = (
    "log_loss",
    "rmse",
    "mae",
    "deviance",
    "aft_loss",
    "inertia",
    "mean_squared_distance",
)
NAMES = ("auc", "ks", "accuracy", "r2", "concordance", "within_site_concordance", *LOWER_IS_BETTER)


class SelfMeasured(Loss, frozen=True):
    """A loss that names its own `row_metrics`."""

    def row_metrics(self) -> dict[str, RowMetric]:
        return {}


class ProportionalHazards(SelfMeasured, frozen=True, tag="cox"):
    """A score is the logarithm of a hazard ratio. The partial likelihood is no sum over rows."""


def row_metrics(loss: Loss) -> dict[str, RowMetric]:
    """Functions of labels and scores whose mean over rows is the metric (for RMSE, its square)."""
    if isinstance(loss, SelfMeasured):
        return loss.row_metrics()
    if isinstance(loss, Logistic | Softmax):
        return {
            "log_loss": loss.value,
            "accuracy": lambda labels, scores: loss.predict(scores).argmax(axis=1) == labels,
        }
    if isinstance(loss, FailureTime):
        return {"aft_loss": loss.value}
    metrics: dict[str, RowMetric] = {
        "rmse": lambda labels, scores: (loss.predict(scores) - labels) ** 2,
        "mae": lambda labels, scores: np.abs(loss.predict(scores) - labels),
    }
    if loss.task == "poisson":
        metrics["deviance"] = lambda labels, scores: 2 * loss.value(labels, scores)
        if loss.link == "log":
            return {name: partial(_at_bounded_rates, of) for name, of in metrics.items()}
    return metrics


def _at_bounded_rates(metric: RowMetric, labels: Floats, scores: Floats) -> Floats:
    """One extreme cell would otherwise make a rate, and so the whole sum, overflow."""
    return metric(labels, np.minimum(scores, _HIGHEST_LOG_RATE))


def from_means(means: dict[str, float], label_variance: float) -> dict[str, float]:
    """Finish the metrics whose `row_metrics` have been averaged."""
    if "rmse" not in means:
        return means
    squared = means["rmse"]
    unexplained = squared / label_variance if label_variance else float(squared > 0)
    return means | {"rmse": squared**0.5, "r2": 1 - unexplained}


def measure_locally(loss: Loss, labels: Floats, scores: Floats) -> dict[str, float]:
    """For a party that has every row's label and scores."""
    means = {name: float(np.mean(of(labels, scores))) for name, of in row_metrics(loss).items()}
    results = from_means(means, float(labels.var()))
    if isinstance(loss, Logistic):
        distinct, places = np.unique(scores[0], return_inverse=True)
        counts = np.bincount(2 * places + labels.astype(int), minlength=2 * len(distinct))
        results = ranking_metrics(counts.reshape(-1, 2)) | results
    return {"rows": len(labels), **results}


def ranking_metrics(counts: NDArray[np.int64], within: int = 0) -> dict[str, float]:
    """From (bands, 2) counts of negatives and positives, in order of score. `within` is twice the
    amount by which the positives' ranks exceed the middles of their bands (Mann-Whitney U)."""
    n_negatives, n_positives = counts.sum(axis=0).tolist()
    if not (pairs := n_negatives * n_positives):
        return {}
    negatives, positives = counts.T
    below = np.cumsum(negatives)
    twice_u = int((positives * (2 * below - negatives)).sum()) + within
    return {
        "auc": min(max(twice_u / (2 * pairs), 0.0), 1.0),
        "ks": int(np.abs(below * n_positives - np.cumsum(positives) * n_negatives).max()) / pairs,
    }


def concordant_pairs(labels: Floats, risks: Floats) -> tuple[int, int]:
    """For Harrell's C: twice the pairs that risks put in the right order, and twice all pairs.

    Ties in risk count half. Someone censored at an event's time has outlived it.
    """
    order, ends, ranks, events = _latest_first(labels, risks)
    agreeing, pairs = _count_pairs(ends, ranks, events, np.ones(len(order), bool)).sum(axis=1)
    return int(agreeing), int(pairs)


def pairs_by_row(labels: Floats, risks: Floats) -> Indices:
    """(2, rows): each row's `concordant_pairs`, whether it ends first or last."""
    order, ends, ranks, events = _latest_first(labels, risks)
    all_rows, counts = np.ones(len(order), bool), np.empty((2, len(order)), np.int64)
    as_last = _count_pairs(-ends[::-1], len(order) - 1 - ranks[::-1], all_rows, events[::-1].copy())
    counts[:, order] = _count_pairs(ends, ranks, events, all_rows) + as_last[:, ::-1]
    return counts


def _latest_first(
    labels: Floats, risks: Floats
) -> tuple[Indices, Indices, Indices, NDArray[np.bool_]]:
    """The order, and in it: the ranks of the times and of the risks, and the events."""
    times, ranks = (np.unique(values, return_inverse=True)[1] for values in (labels[:, 0], risks))
    ends = 2 * times + (labels[:, 1] == 0)
    order = np.argsort(-ends)
    return order, ends[order], ranks[order], labels[order, 1] > 0


@kernel
def _count_pairs(
    ends: Indices, ranks: Indices, asks: NDArray[np.bool_], counts: NDArray[np.bool_]
) -> Indices:
    """For each row that `asks`, among those with a later end that `counts` marks: twice the number
    with a lower rank, and twice the number. A Fenwick tree holds their ranks."""
    found, fenwick = np.zeros((2, ends.size), np.int64), np.zeros(ends.size + 1, np.int32)
    passed = n_later = 0
    for row in range(ends.size):
        if not asks[row]:
            continue
        while ends[passed] > ends[row]:
            at = ranks[passed] + 1
            while counts[passed] and at < fenwick.size:
                fenwick[at] += 1
                at += at & -at
            n_later += counts[passed]
            passed += 1
        for at in (ranks[row], ranks[row] + 1):
            while at > 0:
                found[0, row] += fenwick[at]
                at -= at & -at
        found[1, row] = 2 * n_later
    return found
