"""Drift: the population stability index of a column or a score, against training."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri

from hedgerow.data.encoding import Feature, finite
from hedgerow.data.table import Table
from hedgerow.data.write import as_frame

SCORE = "(score)"
_DECILES = np.arange(1, 10) / 10
_MODERATE, _LARGE = 0.1, 0.25


class Stability(msgspec.Struct, frozen=True):
    """`by_chance` is the index that two samples of one population exceed once in twenty times."""

    column: str
    stability_index: float
    by_chance: float
    shift: Literal["none", "moderate", "large"]


class Drift(msgspec.Struct, frozen=True):
    """How far new rows are from the training rows.

    Attributes
    ----------
    rows, training_rows : int
    indices : list of Stability
        For the score if it is known, and then for each column.
    """

    rows: int
    training_rows: int
    indices: list[Stability]

    def columns(self) -> dict[str, list[Any]]:
        """The table, as `drift --out` writes it."""
        fields = Stability.__struct_fields__
        return {name: [getattr(line, name) for line in self.indices] for name in fields}

    def to_frame(self) -> Any:
        """`columns` as a pandas frame."""
        return as_frame(self.columns())


def of_features(features: Sequence[Feature], new: Table, training: Table) -> list[Stability]:
    """Text has a bin for each of the model's categories, and one for all the others."""
    indices = []
    for feature in features:
        is_text = feature.kind == "text"
        each = Feature(feature.name, "text", feature.categories, True) if is_text else feature
        now, then = (finite(each.encode(table[feature.name])) for table in (new, training))
        edges = np.arange(each.n_codes) if is_text else None
        indices.append(stability(feature.name, now, then, edges))
    return indices


def stability(
    name: str, new: NDArray[Any], training: NDArray[Any], edges: NDArray[Any] | None = None
) -> Stability:
    """The sum over bins of (new share - training share) ln(new share / training share).

    Blanks have a bin. Without `edges`, the others end at the training values' deciles.
    """
    if edges is None:
        edges = _edges(training[~np.isnan(training)])
    counts = np.array([_counts(values, edges) for values in (new, training)])
    counts = counts[:, counts.any(axis=0)] + 0.5  # so that a bin that one lacks is finite
    now, then = counts / counts.sum(axis=1, keepdims=True)
    index = float((now - then) @ np.log(now / then))
    by_chance = float(chdtri(max(len(now) - 1, 1), 0.05)) * (1 / len(new) + 1 / len(training))
    if index < max(_MODERATE, by_chance):
        return Stability(name, index, by_chance, "none")
    return Stability(name, index, by_chance, "moderate" if index < _LARGE else "large")


def _edges(values: NDArray[Any]) -> NDArray[Any]:
    """A value that fills a decile has a bin of its own, so that a move off it shows either way."""
    if not len(values):
        return values
    deciles = np.unique(np.quantile(values, _DECILES, method="inverted_cdf"))
    common = [x for x in deciles if np.count_nonzero(values == x) >= len(values) / 10]
    return np.union1d(deciles, np.nextafter(np.array(common, values.dtype), -np.inf))


def _counts(values: NDArray[Any], edges: NDArray[Any]) -> NDArray[np.int64]:
    bins = np.where(np.isnan(values), len(edges) + 1, edges.searchsorted(values))
    return np.bincount(bins, minlength=len(edges) + 2)
