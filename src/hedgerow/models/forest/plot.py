"""What is settled before a forest's first tree, and how its work is cut to a bounded size."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.data.table import fold
from hedgerow.errors import SettingError
from hedgerow.models.binning import Bins
from hedgerow.models.candidates import Layout
from hedgerow.models.settings import ForestSettings
from hedgerow.models.target import Target

Indices = NDArray[np.int64]
N_TALLIES = 2  # after a bag's candidates: the node's totals, and its labels' total size
_FEWEST_CUTS = 8
_EXTRA_TREES_CUTS = 4  # not one, since a cut may miss all the rows in its box
_STAND_ROWS = 1 << 26  # rows times trees
_STAND_WORDS = 1 << 27  # of 4 bytes, kept for a level's nodes if all were as small as they can be
_BATCH_SUMS = 1 << 19  # unless a single node has more


class Scale(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Of the training rows. The mean and the mean distance from it are weighted."""

    rows: int
    mean_weight: float
    mean: float = 0.0
    spread: float = 1.0
    leaf_rows: int = 1  # that it takes to reach the floor, on average


@dataclass(frozen=True)
class Plot:
    settings: ForestSettings
    target: Target
    features: Sequence[Feature]
    bins: Sequence[Bins]
    scale: Scale

    @cached_property
    def layout(self) -> Layout:
        # Columns are drawn by name, so that their order at a site cannot matter.
        names = [fold(feature.name) for feature in self.features]
        precedence = sorted(range(len(names)), key=names.__getitem__)
        is_text = [feature.kind == "text" for feature in self.features]
        return Layout(self.bins, is_text, [0] * len(names), precedence)

    @property
    def min_rows(self) -> int:
        return max(self.settings.min_samples_leaf, self.scale.leaf_rows)

    @property
    def n_classes(self) -> int:
        return len(self.target.classes)

    @property
    def n_sums(self) -> int:
        """Each class's weight; or the weight, and the weighted label."""
        return self.n_classes or 2

    @property
    def n_orders(self) -> int:
        """Categories are ordered by their mean label, or by each class's share in turn."""
        return self.n_classes if self.n_classes > 2 else 1

    @property
    def n_columns(self) -> int:
        """For each node."""
        return self.settings.columns_per_node(len(self.features), bool(self.n_classes))

    @cached_property
    def most_cuts(self) -> int:
        """Enough to try every split of any column."""
        layout = self.layout
        return max(
            2, int(np.where(layout.has_missing, 2 * layout.sizes - 2, layout.sizes - 2).max())
        )

    def n_cuts(self, rows: Indices) -> Indices:
        """For each column of nodes with so many rows: about the square root, or twice that for
        amounts and several classes, which need finer cuts."""
        if self.settings.model == "forest":
            wanted = np.maximum(1 << np.frexp(rows)[1].astype(np.int64) // 2, _FEWEST_CUTS)
            wanted *= 1 if self.n_classes == 2 else 2
        else:
            is_tree = self.settings.model == "tree"
            wanted = np.full(len(rows), self.most_cuts if is_tree else _EXTRA_TREES_CUTS)
        return np.minimum(wanted, self.most_cuts)

    def bag_shape(self, n_cuts: int) -> tuple[int, int]:
        """A bag's lines each hold a number of rows, then the sums."""
        return self.n_columns * n_cuts + N_TALLIES, 1 + self.n_sums

    def batch_size(self, n_cuts: int) -> int:
        """How many nodes' bags are made and sent at a time."""
        lines, lanes = self.bag_shape(n_cuts)
        return max(1, _BATCH_SUMS // (lines * lanes))

    def stands(self, first: int = 0) -> list[range]:
        """The trees from `first` on, in groups that can grow together in bounded memory."""
        settings, rows = self.settings, self.scale.rows
        nodes = min(rows // (2 * settings.min_samples_leaf) + 1, 1 << settings.max_depth)
        n_cuts = int(self.n_cuts(np.array([rows // nodes]))[0])
        per_node = self.n_columns * (n_cuts + 5) + 4 * self.n_sums + len(self.features) + 64
        size = max(1, min(_STAND_ROWS // rows, _STAND_WORDS // (nodes * per_node)))
        last = settings.n_estimators
        return [range(start, min(start + size, last)) for start in range(first, last, size)]


def criterion_of(settings: ForestSettings, target: Target) -> str:
    suitable = {
        "binary": ("gini", "entropy"),
        "multiclass": ("gini", "entropy"),
        "regression": ("squared_error",),
        "poisson": ("poisson", "squared_error"),
    }.get(target.task)
    if not suitable:
        raise SettingError("Forests and single trees do not model survival. Use boosting.")
    if settings.criterion not in (None, *suitable):
        raise SettingError(
            f"The criterion {settings.criterion!r} does not suit a {target.task} task."
        )
    return settings.criterion or suitable[0]
