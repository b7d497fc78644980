"""Any fitted model that predicts on one table."""

from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from hedgerow.data.encoding import Feature
from hedgerow.files import PathLike
from hedgerow.models.classical.model import FORMAT, ClassicalModel
from hedgerow.models.model import Model
from hedgerow.stored import format_of

AnyModel = Model | ClassicalModel
Fitted = TypeVar("Fitted", bound=AnyModel)


def load_model(path: PathLike) -> AnyModel:
    return ClassicalModel.load(path) if format_of(path) == FORMAT else Model.load(path)


def with_features(model: Fitted, features: Sequence[Feature]) -> Fitted:
    if isinstance(model, Model):
        return replace(model, features=tuple(features))
    assert isinstance(model, ClassicalModel)
    return replace(model, design=replace(model.design, features=tuple(features)))
