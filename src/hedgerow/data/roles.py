"""Which column plays which part in a job, and which rows are held back."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast, get_args

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from hedgerow.data.encoding import KIND_WORDS
from hedgerow.data.fingerprint import fingerprints
from hedgerow.data.source import IdName
from hedgerow.data.table import Table, fold
from hedgerow.data.values import truth
from hedgerow.errors import DataError

NO_LABEL = ""
Role = Literal[
    "label",
    "event",
    "weight",
    "person",
    "validation",
    "offset",
    "entry",
    "id",
    "groups",
    "treatment",
]
Named = list[tuple[Role, str]]  # columns, each with the role that a job gives it


class Fold(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The test rows of one turn of cross-validation."""

    index: Annotated[int, Meta(ge=0)]
    count: Annotated[int, Meta(ge=2, le=100_000)]
    seed: int = 0
    by_site: bool = False


class Roles(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Every column that is not named here is a feature."""

    label: str  # NO_LABEL, for clustering
    event: str | None = None
    weight: str | None = None
    person: str | None = None
    validation: Annotated[float, Meta(gt=0, lt=1)] | str | None = None
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()  # features to read as text, even if they look like numbers
    offset: str | msgspec.UnsetType = msgspec.UNSET  # added to each row's score
    entry: str | msgspec.UnsetType = msgspec.UNSET  # for survival, when a row came under study
    positive: str | msgspec.UnsetType = msgspec.UNSET  # which of the label's two classes
    test: str | msgspec.UnsetType = msgspec.UNSET  # true for rows that vertical training leaves out
    only: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET  # the features, if a formula has them

    @property
    def named(self) -> Named:
        roles = (role for role in get_args(Role) if role in self.__struct_fields__)
        named = named_roles(**{role: getattr(self, role) for role in roles})
        return named + named_roles(validation=self.test)  # a study declares both flags alike

    @property
    def special(self) -> list[str]:
        return [name for _, name in self.named]

    @property
    def text_columns(self) -> list[str]:
        return [*self.categorical, *([IdName(self.person)] if self.person else [])]

    def features(self, columns: Sequence[str]) -> list[str]:
        unnamed = [] if self.only is msgspec.UNSET else without(columns, self.only)
        return without(columns, [*self.special, *self.drop, *unnamed])

    def weights(self, table: Table) -> NDArray[np.float64]:
        if self.weight is None:
            return np.ones(table.n_rows)
        weights = numbers(table, self.weight, "weight")
        if (weights < 0).any():
            raise DataError(f"The weight column {self.weight!r} has negative values.")
        return weights

    @property
    def validation_share(self) -> float | None:
        return None if isinstance(self.validation, str) else self.validation

    def flagged(self, table: Table) -> NDArray[np.bool_]:
        """The rows that a validation column holds back, if there is one."""
        if isinstance(self.validation, str):
            return flags(table, self.validation, "validation")
        return np.zeros(table.n_rows, bool)

    def row_hashes(self, table: Table) -> NDArray[np.uint64]:
        """For rounding gradients, which must not depend on the site that holds a row."""
        return fingerprints(table, self.features(table.names))


def named_roles(**columns: Any) -> Named:
    """From each role's column or columns. Whatever is not a name, such as a share, is left out."""
    listed = {role: name if isinstance(name, tuple) else (name,) for role, name in columns.items()}
    return [
        (cast(Role, role), name)
        for role, names in listed.items()
        for name in names
        if isinstance(name, str) and name != NO_LABEL
    ]


def without(columns: Sequence[str], unwanted: Sequence[str]) -> list[str]:
    folded = set(map(fold, unwanted))
    return [name for name in columns if fold(name) not in folded]


def is_complete(table: Table, names: Sequence[str]) -> NDArray[np.bool_]:
    """Whether each row has a value in all these columns."""
    has_blank = np.zeros(table.n_rows, bool)
    for name in names:
        has_blank |= table[name].missing()
    return ~has_blank


def require_complete(table: Table, name: str, role: str) -> None:
    if blanks := int(table[name].missing().sum()):
        raise DataError(
            f"The {role} column {name!r} is blank or NaN in some rows. Fill or remove them.",
            private=f"There are {blanks:,}.",
        )


def numbers(table: Table, name: str, role: str) -> NDArray[np.float64]:
    require_complete(table, name, role)
    column = table[name]
    if column.kind in ("text", "date"):
        raise DataError(
            f"The {role} column {name!r} must hold numbers, but holds {KIND_WORDS[column.kind]}."
        )
    if not (np.abs(column.values) < 1e25).all():
        raise DataError(f"The {role} column {name!r} holds infinity, or a value beyond 1e25.")
    return np.ascontiguousarray(column.values, np.float64)


def flags(table: Table, name: str, role: str) -> NDArray[np.bool_]:
    require_complete(table, name, role)
    text = table[name].as_text()
    by_level = list(map(truth, text.levels))
    if any(by_level[level] is None for level in np.unique(text.values)):
        raise DataError(f"The {role} column {name!r} must hold only true/false, yes/no or 1/0.")
    return np.array(by_level, bool)[text.values.astype(np.intp)]
