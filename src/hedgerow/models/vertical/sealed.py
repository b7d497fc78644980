"""A model of trees that is split among sites: what all know of it, and what each alone holds."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature, finite
from hedgerow.data.table import Table
from hedgerow.models.losses import AnyLoss
from hedgerow.models.model import Model
from hedgerow.models.offsets import read_offsets
from hedgerow.models.settings import AnySettings, BoostingSettings, ForestSettings
from hedgerow.models.target import Target, Task, is_far_from_zero
from hedgerow.models.trees.grower import TreeShape
from hedgerow.models.trees.tree import Code, Index, Number, Tree, is_tree
from hedgerow.models.vertical.common import (
    PublicStructure,
    VerticalFile,
    VerticalSummary,
    distinct_features,
    every_part,
)

# One tree: the site that owns each node's split, or -1 at a leaf. Nodes are ordered as in `Tree`.
NodeOwners = list[Index]


class EnsembleStructure(PublicStructure, frozen=True, kw_only=True):
    """The shape of each tree, and the owner of each split. Trees take the outputs in turn."""

    settings: AnySettings
    n_outputs: Annotated[int, msgspec.Meta(ge=1, le=256)]
    score_bits: Annotated[int, msgspec.Meta(ge=16, le=32)]  # after a shared score's point
    trees: list[NodeOwners]

    def __post_init__(self) -> None:
        if (
            self.label_holder not in range(len(self.sites))
            or len(self.trees) % round_size(self.settings, self.n_outputs)
            or not all(is_tree(tree) and max(tree) < len(self.sites) for tree in self.trees)
        ):
            raise ValueError("The parts of the outline do not fit together")

    @property
    def n_rounds(self) -> int:
        return len(self.trees) // round_size(self.settings, self.n_outputs)


class Split(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A split on one of a site's own features, which only that site knows."""

    feature: Annotated[int, msgspec.Meta(ge=0)]
    missing_left: bool
    threshold: Number = 0.0
    left_categories: list[Code] | None = None

    def goes_left(self, encoded: NDArray[Any]) -> NDArray[np.bool_]:
        values = finite(encoded)
        if self.left_categories is None:
            left = values < np.float32(self.threshold)
        else:
            left = np.isin(values, self.left_categories)
        return left | np.isnan(values) if self.missing_left else left


class Offset(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The label holder adds its `column`, less `centre`, to every score."""

    column: str
    centre: float


class Label(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What the label holder alone needs: a score is `base` plus `scale` times the shared sum.

    In a forest, the shared leaves are already divided by the number of trees.
    """

    target: Target
    loss: AnyLoss
    base: tuple[float, ...]
    scale: float
    offset: Offset | msgspec.UnsetType = msgspec.UNSET

    def offsets(self, table: Table) -> NDArray[np.float64]:
        """What each row adds to `scores`."""
        if not self.offset:
            return np.zeros(table.n_rows)
        return read_offsets(table, self.offset.column, self.target) - self.offset.centre

    def scores(self, totals: NDArray[np.int64], score_bits: int) -> NDArray[np.float64]:
        """From (outputs, rows) sums of leaves, and without the offsets."""
        return np.array(self.base)[:, None] + totals * (self.scale * 2.0**-score_bits)


class Part(VerticalFile, frozen=True, kw_only=True):
    """One site's own splits, and its shares of every leaf's value."""

    FORMAT: ClassVar[str] = "model part"

    outline: EnsembleStructure
    site: str
    features: tuple[Feature, ...]
    splits: list[dict[int, Split]]  # for each tree, by node
    leaf_shares: list[list[Annotated[int, msgspec.Meta(ge=0)]]]  # modulo 2**64
    label: Label | None = None
    n_varying: int | msgspec.UnsetType = msgspec.UNSET  # columns whose splits divide the rows
    lineage: str | msgspec.UnsetType = msgspec.UNSET  # a hash of the job and all sites' tables
    distinct: list[int] | msgspec.UnsetType = msgspec.UNSET  # features that count in a reason group
    # In sealed training: the entropy of its columns as they are split, added up over the rows.
    training_bits: float | msgspec.UnsetType = msgspec.UNSET
    # A scorecard's: each own stump's right leaf less its left, then the score of all left leaves.
    gaps: list[float] | msgspec.UnsetType = msgspec.UNSET
    own: Model | msgspec.UnsetType = msgspec.UNSET  # the label holder's, for ids that others lack

    def __post_init__(self) -> None:
        number = self.outline.sites.index(self.site)
        fits = (self.label is not None) == (number == self.outline.label_holder)
        for tree, own, shares in zip(
            self.outline.trees, self.splits, self.leaf_shares, strict=True
        ):
            fits &= sorted(own) == [node for node, owner in enumerate(tree) if owner == number]
            fits &= len(shares) == tree.count(-1) and max(shares) < 2**64
            fits &= all(split.feature < len(self.features) for split in own.values())
        if not fits:
            raise ValueError("The part does not fit its outline")

    @property
    def n_used_columns(self) -> int:
        return len({split.feature for splits in self.splits for split in splits.values()})

    @property
    def text_columns(self) -> list[str]:
        texts = [feature.name for feature in self.features if feature.kind == "text"]
        return [*texts, *(self.label.target.text_columns if self.label else ())]


class EnsembleSummary(VerticalSummary, frozen=True, kw_only=True):
    """It has each node's size and gain, and no split or leaf value."""

    FORMAT: ClassVar[str] = "model overview"

    outline: EnsembleStructure
    task: Task
    rows: list[list[int]]
    gains: list[list[float]]

    @property
    def headline(self) -> str:
        return f"{len(self.outline.trees):,} tree{'s' * (len(self.outline.trees) != 1)}"

    @property
    def details(self) -> dict[str, Any]:
        return {"trees": len(self.outline.trees)}

    def importances(self) -> dict[str, float]:
        """Each site's share of the total gain."""
        totals = np.zeros(len(self.outline.sites) + 1)  # leaves fall into the last
        for owners, gains in zip(self.outline.trees, self.gains, strict=True):
            np.add.at(totals, owners, gains)
        shares = totals[:-1] / (totals[:-1].sum() or 1)
        return dict(zip(self.outline.sites, shares.tolist(), strict=True))


class TreeRecord(msgspec.Struct, frozen=True):
    """A tree as the coordinator knows it in training. Only its checkpoint keeps the `leaves`."""

    owners: NodeOwners
    leaves: list[int]
    rows: list[int]
    gains: list[float]


def part_name(model: str) -> str:
    """Of the file in which a site keeps its part."""
    return f"part-{model}.json"


def round_size(settings: AnySettings, n_outputs: int) -> int:
    """How many trees a round of boosting has, or stand for one tree of a forest."""
    return n_outputs * (settings.trees_per_round if isinstance(settings, BoostingSettings) else 1)


def shape_of(owners: NodeOwners) -> TreeShape:
    shape, level = TreeShape(1), np.zeros(1, np.int64)
    while len(parents := level[np.array(owners)[level] >= 0]):
        level = shape.split(parents)
    return shape


def open_model(parts: Mapping[str, Part], summary: EnsembleSummary | None) -> Model:
    """The ordinary model that all the parts make. With the summary, it has node statistics."""
    outline = summary.outline if summary else next(iter(parts.values())).outline
    ordered = every_part(parts, outline.sites)
    label = ordered[outline.label_holder].label
    assert label is not None
    firsts = np.cumsum([0, *(len(part.features) for part in ordered)]).tolist()
    offset = label.base[0] if is_far_from_zero(label.target, label.base[0], label.scale) else 0.0
    base = np.subtract(label.base, offset + (label.offset.centre if label.offset else 0))
    is_forest = isinstance(outline.settings, ForestSettings)
    others = [label.offset.column] if label.offset else []
    trees = []
    for number, owners in enumerate(outline.trees):
        shares = np.array([part.leaf_shares[number] for part in ordered], np.uint64)
        values = shares.sum(axis=0).view(np.int64) * label.scale / 2**outline.score_bits
        if is_forest:  # each of an ordinary forest's trees predicts by itself
            values = base[number % len(base)] + values * outline.n_rounds
        leaves = iter(values)
        splits = {n: ordered[o].splits[number][n] for n, o in enumerate(owners) if o >= 0}
        nodes = range(len(owners))
        trees.append(
            Tree(
                [firsts[owners[n]] + splits[n].feature if n in splits else -1 for n in nodes],
                [splits[n].threshold if n in splits else float(next(leaves)) for n in nodes],
                [n in splits and splits[n].missing_left for n in nodes],
                {n: s.left_categories for n, s in splits.items() if s.left_categories is not None},
                rows=summary.rows[number] if summary else [],
                gain=summary.gains[number] if summary else [],
            )
        )
    return Model(
        target=label.target,
        features=distinct_features(ordered, label.target.name, *others),
        settings=outline.settings,
        loss=label.loss,
        offset=offset,
        base=(0.0,) * len(base) if is_forest else tuple(base.tolist()),
        trees=tuple(trees),
        weights=(1 / outline.n_rounds,) * len(trees) if is_forest and outline.n_rounds > 1 else (),
        offset_column=label.offset.column if label.offset else msgspec.UNSET,
        record=summary.record if summary else None,
    )
