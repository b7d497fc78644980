"""Categories and thresholds for a column whose rows are all at one site."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import CROWD, Feature
from hedgerow.data.table import Column
from hedgerow.data.values import canonical, distinct
from hedgerow.models.binning import Bins, Cells, choose_thresholds, sorted_keys


def own_categories(name: str, column: Column, limit: int, floor: int = CROWD) -> Feature:
    """The commonest values that `floor` rows share, in alphabetical order."""
    text = column.as_text()
    counts = np.bincount(text.values[text.values >= 0], minlength=len(text.levels))
    rows: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    for level, count in sorted(zip(text.levels, counts.tolist(), strict=True)):
        key = canonical(level)
        rows[key] += count
        spellings[key] = key if key in spellings else level  # a rare spelling is a cell value
    common = sorted(key for key, count in rows.most_common(limit) if count >= floor)
    rare_rows = rows.total() - sum(rows[key] for key in common)
    categories = distinct([spellings[key] for key in common], keeps_zeros=True)
    return Feature(name, "text", tuple(categories), rare_rows >= floor)


def own_bins(feature: Feature, encoded: NDArray[Any], max_bins: int) -> Bins:
    """One of the bins is kept for missing values."""
    keys = sorted_keys(encoded)
    has_missing = len(keys) < len(encoded)
    if feature.kind == "text":
        return Bins.of_categories(feature, has_missing)
    values, counts = np.unique(keys.astype(np.uint64), return_counts=True)
    return Bins(
        choose_thresholds(Cells(values, values, counts[:, None]), max_bins - 1), has_missing
    )
