"""A fitted model of trees: what it holds, how it predicts, and its file."""

from functools import cached_property
from typing import Any, ClassVar, Literal, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.data.table import Table
from hedgerow.errors import SettingError
from hedgerow.models.losses import AnyLoss, Logistic, Softmax
from hedgerow.models.offsets import read_offsets
from hedgerow.models.settings import AnySettings, BoostingSettings, Strategy
from hedgerow.models.target import Target
from hedgerow.models.trees.binning import MAX_CODES
from hedgerow.models.trees.predictor import Predictor
from hedgerow.models.trees.subforest import Members
from hedgerow.models.trees.tree import Number, Tree
from hedgerow.privacy.accountant import Guarantee
from hedgerow.stored import Stored, digest

Metrics = dict[str, float]


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What the coordinator saw in training."""

    rows: int
    validation_rows: int
    validation_losses: list[float]  # one for each round that was validated
    validation: Metrics
    privacy: Guarantee | msgspec.UnsetType = msgspec.UNSET  # if set, the figures above are noisy
    subset: str | msgspec.UnsetType = msgspec.UNSET  # the study's, if the rows are from one


class Model(
    msgspec.Struct, Stored, frozen=True, kw_only=True, dict=True, forbid_unknown_fields=True
):
    """A row's scores are `base` plus its leaves, each times its tree's weight, in float32.

    Tree `t` adds to output `t % outputs`, unless its leaves hold vectors. A boosted model may have
    an `offset_column`, which is then added in float64.
    """

    FORMAT: ClassVar[str] = "model"

    target: Target
    features: tuple[Feature, ...]
    settings: AnySettings
    loss: AnyLoss
    offset: float = 0.0  # taken off labels that vary too little, for their size, for float32
    base: tuple[Number, ...]
    trees: tuple[Tree, ...] = ()
    weights: tuple[Number, ...] = ()  # for each tree, if they are not all 1
    members: Members | None = None  # of a forest that sites grew apart
    strategy: Strategy | msgspec.UnsetType = msgspec.UNSET  # if sites boosted on their own rows
    protocol: Literal["sealed"] | msgspec.UnsetType = msgspec.UNSET  # if horizontal sites used it
    offset_column: str | msgspec.UnsetType = msgspec.UNSET
    record: Record | None = None  # in the coordinator's copy only

    def __post_init__(self) -> None:
        n_classes = 2 if isinstance(self.loss, Logistic) else 0
        if (
            len(self.base) != self.loss.n_outputs
            or not self.base
            or (self.offset_column and (len(self.base) > 1 or self.settings.model != "boosting"))
            or len(self.weights) not in (0, len(self.trees))
            or (len(self.trees) % len(self.base) and not self.has_vectors)
            or any(bool(tree.vectors) != self.has_vectors for tree in self.trees)
            or any(len(leaf) != len(self.base) for tree in self.trees for leaf in tree.vectors)
            or len(self.target.classes)
            != (self.loss.n_classes if isinstance(self.loss, Softmax) else n_classes)
            or any(feature.n_codes > MAX_CODES for feature in self.features)
            or any(max(tree.feature) >= len(self.features) for tree in self.trees)
        ):
            raise ValueError("The parts of the model do not fit together")

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_json, (msgspec.json.encode(self),)

    @property
    def has_vectors(self) -> bool:
        return bool(self.trees and self.trees[0].vectors)

    @property
    def round_size(self) -> int:
        """How many trees a round of boosting has, or stand for one tree of a forest."""
        if isinstance(self.settings, BoostingSettings):
            return len(self.base) * self.settings.trees_per_round
        return 1 if self.has_vectors else len(self.base)

    @property
    def n_rounds(self) -> int:
        return len(self.trees) // self.round_size

    @property
    def text_columns(self) -> list[str]:
        texts = [feature.name for feature in self.features if feature.kind == "text"]
        return [*texts, *self.target.text_columns]

    @property
    def other_columns(self) -> list[str]:
        """What prediction reads besides the features."""
        return [self.offset_column] if self.offset_column else []

    @property
    def headline(self) -> str:
        return f"{len(self.trees):,} tree{'s' * (len(self.trees) != 1)}"

    @property
    def details(self) -> dict[str, Any]:
        """What a summary of training says of this kind of model."""
        return {"trees": len(self.trees)}

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.trees, self.base, self.weights)

    def scores(self, table: Table, n_rounds: int | None = None) -> NDArray[np.floating[Any]]:
        """(outputs, rows), after all rounds or the first few."""
        if not self.offset_column:
            return self.tree_scores(table, n_rounds)
        offsets = read_offsets(table, self.offset_column, self.target)
        return self.tree_scores(table, n_rounds) + offsets

    def tree_scores(self, table: Table, n_rounds: int | None = None) -> NDArray[np.float32]:
        """`scores` without the offsets."""
        n_trees = None if n_rounds is None else n_rounds * self.round_size
        return self._predictor.table_scores(self.features, table, n_trees)

    def predict(self, table: Table) -> NDArray[np.float64]:
        """Class probabilities as (rows, classes); anything else as (rows,)."""
        return self.loss.predict(self.scores(table).astype(np.float64)) + self.offset

    def prediction_columns(self, predictions: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return prediction_columns(self.target, self.settings, predictions)

    def labels(self, table: Table) -> NDArray[np.float64]:
        """The label column, as the loss takes it."""
        return self.target.labels(table) - self.offset

    def importances(self) -> NDArray[np.float64]:
        """Each feature's share of the total gain; a site's copy, with no gains, counts splits."""
        has_gains = self.has_statistics
        totals = np.zeros(len(self.features) + 1)  # leaves fall into the last
        for tree in self.trees:
            np.add.at(totals, tree.feature, tree.gain if has_gains else 1)
        return totals[:-1] / (totals[:-1].sum() or 1)

    @property
    def has_statistics(self) -> bool:
        return all(tree.rows for tree in self.trees)

    def check_continuation(self, settings: BoostingSettings) -> None:
        """Refuse a warm start under settings that the trees so far would make untrue."""
        if not isinstance(self.settings, BoostingSettings):
            raise SettingError("Only a boosted model can be warm-started.")
        if settings.trees_per_round != self.settings.trees_per_round:
            raise SettingError(
                f"A warm start must keep trees_per_round at {self.settings.trees_per_round}."
            )
        if self.n_rounds > settings.n_estimators:
            raise SettingError(f"n_estimators must be at least the {self.n_rounds} rounds grown.")
        options = (name for loss in get_args(AnyLoss) for name in loss.options)
        changed = any(getattr(settings, name) != getattr(self.settings, name) for name in options)
        if changed or settings.loss not in (None, self.loss.name):
            raise SettingError("A warm start cannot change the loss or its parameters.")
        earlier = self.settings.monotonic_cst
        if any(sign and earlier.get(name) != sign for name, sign in settings.monotonic_cst.items()):
            raise SettingError("A warm start cannot add a monotone constraint to earlier trees.")

    def for_sites(self) -> "Model":
        trees = tuple(tree.without_statistics() for tree in self.trees)
        members = self.members and self.members.for_sites()
        return msgspec.structs.replace(self, trees=trees, members=members, record=None)

    def digest(self) -> str:
        """The same for the coordinator's copy and the sites'."""
        return digest(self.for_sites())


def prediction_columns(
    target: Target, settings: Any, predictions: NDArray[Any]
) -> dict[str, NDArray[Any]]:
    """The target's, and a scorecard's points."""
    columns = target.prediction_columns(predictions)
    if scale := getattr(settings, "points", None):
        columns["points"] = scale.of_probabilities(predictions)
    return columns


def _from_json(data: bytes) -> Model:
    return msgspec.json.decode(data, type=Model)
