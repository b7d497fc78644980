"""A fitted model other than trees, and its file: a pipeline of a `Design` and a `Predictor`."""

import warnings
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.data.roles import is_complete
from hedgerow.data.table import Table
from hedgerow.errors import SettingError
from hedgerow.models.design import Design, Floats
from hedgerow.models.glm.cases import Cases
from hedgerow.models.glm.predictor import LinearPredictor
from hedgerow.models.kmeans import KMeansPredictor
from hedgerow.models.losses import Loss
from hedgerow.models.mlp import MLPPredictor
from hedgerow.models.model import Record
from hedgerow.models.settings import KMeansSettings, LinearSettings, MLPSettings, SVMSettings
from hedgerow.models.svm import SVMPredictor
from hedgerow.models.target import Target
from hedgerow.stored import Stored, digest

_UNSCORED = "they have a blank, a level that training did not have, or an undefined transform"
AnyPredictor = LinearPredictor | KMeansPredictor | SVMPredictor | MLPPredictor
AnyClassicalSettings = LinearSettings | KMeansSettings | SVMSettings | MLPSettings


class ClassicalModel(msgspec.Struct, Stored, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A regression, k-means, an SVM or a perceptron. `head` is the pipeline's last step."""

    FORMAT: ClassVar[str] = "classical model"

    target: Target | None  # None for clusters
    design: Design
    settings: AnyClassicalSettings
    head: AnyPredictor
    notes: tuple[str, ...] = ()  # what a user should know of the fit, such as columns left out
    cases: Cases | msgspec.UnsetType = msgspec.UNSET  # if rows were excluded, imputed or weighted
    record: Record | None = None  # in the coordinator's copy only

    def __post_init__(self) -> None:
        if not self.head.suits(self.target, self.design):
            raise ValueError("The parts of the model do not fit together")

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_json, (msgspec.json.encode(self),)

    @property
    def features(self) -> tuple[Feature, ...]:
        return self.design.features

    @property
    def text_columns(self) -> list[str]:
        return [*self.design.text_columns, *(self.target.text_columns if self.target else ())]

    @property
    def headline(self) -> str:
        return self.head.headline(self.target)

    @property
    def details(self) -> dict[str, Any]:
        """What a summary of training says of this kind of model."""
        own = self.head.details if isinstance(self.head, KMeansPredictor) else {}
        if self.cases:
            own = {"notes": [*self.notes, *self.cases.remarks], "cases": self.cases}
        return {"notes": list(self.notes)} | own

    @property
    def loss(self) -> Loss:
        return self.head.loss(self.target)

    def scores(self, table: Table) -> Floats:
        """Raw scores, as (outputs, rows)."""
        return self.head.scores(self.design, table)

    def predict(self, table: Table) -> NDArray[Any]:
        """Class probabilities as (rows, classes); anything else as (rows,)."""
        scores = self.scores(table)
        if self.design.formula and (n_rows := int(np.isnan(scores[0]).sum())):
            warnings.warn(f"{n_rows:,} of the rows have no prediction: {_UNSCORED}.", stacklevel=4)
        return self.head.predict(self.target, scores)

    def scorable(self, table: Table, notes: list[str]) -> Table:
        """The rows to evaluate the model on. With a formula, they are the complete cases."""
        if not (self.design.formula and self.target):
            return table
        others = [self.target.name, *filter(None, [self.target.event]), *self.head.other_columns]
        if (is_kept := self.design.scorable(table) & is_complete(table, others)).all():
            return table
        notes.append(f"Some rows are left out of the metrics: {_UNSCORED}.")
        return table.take(is_kept)

    def prediction_columns(self, predictions: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """As `hedgerow predict` writes them."""
        return self.head.prediction_columns(self.target, predictions)

    def labels(self, table: Table) -> Floats:
        """The label column, as the loss takes it."""
        if self.target is None:
            raise SettingError(f"The model is {self.headline}, which has no label.")
        return self.target.labels(table)

    def for_sites(self) -> "ClassicalModel":
        return msgspec.structs.replace(self, head=self.head.for_sites(), record=None)

    def digest(self) -> str:
        """The same for the coordinator's copy and the sites'."""
        return digest(self.for_sites())


def _from_json(data: bytes) -> ClassicalModel:
    return msgspec.json.decode(data, type=ClassicalModel)
