"""What a model predicts, and how the label column becomes numbers."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import look_up
from hedgerow.data.roles import flags, numbers, require_complete
from hedgerow.data.table import Column, Kind, Table, fold, format_value
from hedgerow.data.values import in_dominant_case, is_numeral, own_values, places_of, unpadded
from hedgerow.errors import DataError, SettingError
from hedgerow.models.formula.expression import FUNCTIONS, Function
from hedgerow.models.losses import Task as Task

Class = str | bool | int | float
WantedTask = Task | Literal["classification"] | None  # None: infer it from the label
MAX_CLASSES = 256
_PLAIN_CLASSES = 20  # up to this many whole numbers are taken for classes
_ROWS_PER_PLAIN_CLASS = 5
_OFFSET_RATIO = 1024  # labels this many deviations from 0 would lose ten of float32's 24 bits


class Target(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    task: Task
    classes: Annotated[tuple[Class, ...], msgspec.Meta(max_length=MAX_CLASSES)] = ()
    event: str | None = None
    function: Function | None = None  # that a formula applies to the label
    entry: str | None = None  # the column of times at which rows came under study

    def __post_init__(self) -> None:
        distinct = {fold(format_value(name)) for name in self.classes}
        if len(distinct) < len(self.classes) or len(set(map(type, self.classes))) > 1:
            raise ValueError("The classes must be distinct, and of one type")

    @property
    def text_columns(self) -> list[str]:
        return [self.name] if self.classes and isinstance(self.classes[0], str) else []

    def labels(self, table: Table) -> NDArray[np.float64]:
        """In the form that losses take."""
        if self.classes:
            return self._class_numbers(table)
        values = numbers(table, self.name, "label")
        if self.function:
            with np.errstate(all="ignore"):
                values = FUNCTIONS[self.function](values)
            if not (np.abs(values) < 1e25).all():
                raise DataError(f"{self.function}({self.name}) is undefined in some rows.")
        if self.task != "regression" and (values < 0).any():
            raise DataError(
                f"The label column {self.name!r} has negative values, which "
                f"{'times' if self.event else 'counts and amounts'} cannot be."
            )
        if self.event is None:
            return values
        return np.column_stack([values, flags(table, self.event, "event")])

    def prediction_columns(self, predictions: NDArray[np.float64]) -> dict[str, NDArray[Any]]:
        """As `hedgerow predict` writes them."""
        if not self.classes:
            return {"prediction": predictions}
        return {"prediction": likeliest(self.class_array(), predictions)} | {
            f"probability_{name}": chances
            for name, chances in zip(self.classes, predictions.T, strict=True)
        }

    def class_array(self) -> NDArray[Any]:
        return np.array(self.classes, object if isinstance(self.classes[0], str) else None)

    def _class_numbers(self, table: Table) -> NDArray[np.float64]:
        require_complete(table, self.name, "label")
        column = table[self.name]
        if isinstance(self.classes[0], str) or column.kind == "text":
            codes = look_up(column, [format_value(name) for name in self.classes], np.nan)
        else:
            known = np.array(self.classes, column.values.dtype)
            order = np.argsort(known)  # a study may list them in any order
            places = order[np.minimum(known[order].searchsorted(column.values), len(known) - 1)]
            codes = np.where(known[places] == column.values, places, np.nan)
        if np.isnan(codes).any():
            raise DataError(
                f"The label column {self.name!r} has values that are not the model's classes.",
                private=f"Those are {', '.join(map(str, self.classes))}.",
            )
        return codes


def likeliest(classes: NDArray[Any], chances: NDArray[np.float64]) -> NDArray[Any]:
    """Each row's class, or None for a row that has no prediction."""
    chosen, is_blank = classes[chances.argmax(axis=1)], np.isnan(chances[:, 0])
    if is_blank.any():
        chosen = chosen.astype(object)
        chosen[is_blank] = None
    return chosen


def most_classes(kind: Kind, wanted: WantedTask, has_fractions: bool) -> int:
    """How many values a label may have, and be taken for classes."""
    if wanted is None and kind == "number":
        return 2 if has_fractions else _PLAIN_CLASSES
    return MAX_CLASSES


def is_regression(
    kind: Kind, wanted: WantedTask, n_values: int, n_rows: int, has_fractions: bool
) -> bool:
    """Whether a label whose task is to be inferred holds amounts."""
    is_sparse = n_values > 2 and n_rows < _ROWS_PER_PLAIN_CLASS * n_values
    has_many = n_values > most_classes(kind, wanted, has_fractions)
    return wanted is None and kind == "number" and (has_many or is_sparse)


def infer_task(
    name: str, kind: Kind, wanted: WantedTask, n_values: int, n_rows: int, has_fractions: bool
) -> Task:
    """For a label that may hold classes. `n_values` need be exact only up to `most_classes`."""
    if is_regression(kind, wanted, n_values, n_rows, has_fractions):
        return "regression"
    if n_values < 2:
        raise DataError(f"The label {name!r} has only one class, so there is nothing to learn.")
    if has_fractions and n_values > 2:
        raise DataError(
            f"Unknown label type: {name!r} is continuous. Train a regression, or declare the "
            "column categorical if its values are classes."
        )
    if n_values > most_classes(kind, wanted, has_fractions):
        raise DataError(f"The label {name!r} has more classes than the limit of {MAX_CLASSES}.")
    if wanted == "binary" and n_values > 2:
        raise DataError(f"The label {name!r} has {n_values} classes, so the task is not binary.")
    return "binary" if n_values == 2 else "multiclass"


def classes_from(kind: Kind, names: Sequence[str]) -> tuple[Class, ...]:
    """A label's values, sorted and in their own type, from their spellings as text."""
    if kind == "boolean":
        return tuple(name == "true" for name in sorted(names))
    if kind != "number":
        are_codes = all(map(is_numeral, names))
        return tuple(
            sorted(names, key=lambda value: (float(unpadded(value)) if are_codes else 0, value))
        )
    values = sorted(map(float, names))
    return tuple(map(int, values) if all(value.is_integer() for value in values) else values)


def classes_of(label: Column) -> tuple[Class, ...]:
    """Of a label whose rows are all at hand."""
    text = label.as_text()
    counts = np.bincount(text.values + 1, minlength=len(text.levels) + 1)[1:].tolist()
    rows = dict(zip(text.levels, counts, strict=True))
    return classes_from(label.kind, in_dominant_case(own_values(text.levels), rows))


def in_declared_order(
    classes: Sequence[Class], declared: Sequence[str], positive: str | None = None
) -> tuple[Class, ...]:
    """As a study lists them, and any others last. The second of two is the `positive` class."""
    places = dict(zip(classes, places_of(list(map(format_value, classes)), declared), strict=True))
    ordered = tuple(sorted(classes, key=lambda value: places[value] % (len(declared) + 1)))
    if positive is None:
        return ordered
    if len(classes) != 2:
        raise SettingError(
            f"A positive class is for a label with two classes, and this has {len(classes)}."
        )
    (place,) = places_of([positive], list(map(format_value, ordered)))
    if place < 0:
        raise SettingError(
            f"The positive class {positive!r} is not a class of the label.",
            private=f"Those are {ordered[0]!r} and {ordered[1]!r}.",
        )
    return ordered[1 - place], ordered[place]


def class_weights(
    target: Target, wanted: Mapping[str, float] | str | None, totals: Any
) -> tuple[float, ...]:
    """Empty if classes are not weighted. "balanced" needs each class's total sample weight."""
    if wanted is None:
        return ()
    if not target.classes:
        raise SettingError(f"Class weights do not apply to a {target.task} task.")
    if isinstance(wanted, str):
        totals = np.array(totals, float)
        shares = totals * np.count_nonzero(totals) / (totals.sum() or 1)
        return tuple(np.divide(1, shares, where=shares > 0, out=np.ones_like(shares)).tolist())
    places = dict(
        zip(wanted, places_of(list(wanted), list(map(format_value, target.classes))), strict=True)
    )
    if unknown := [name for name, place in places.items() if place < 0]:
        raise SettingError(
            f"class_weight names {min(unknown)!r}, which is not a class.",
            private=f"They are {list(target.classes)}.",
        )
    weights = {place: wanted[name] for name, place in places.items()}
    return tuple(weights.get(place, 1.0) for place in range(len(target.classes)))


def is_far_from_zero(target: Target, mean: float, deviation: float) -> bool:
    return target.task == "regression" and abs(mean) > _OFFSET_RATIO * deviation
