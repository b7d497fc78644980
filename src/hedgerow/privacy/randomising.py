"""Randomising a column at its source: each cell's answer is epsilon-DP on its own."""

from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.schema import MAX_CATEGORIES, Category, Domain, Schema
from hedgerow.data.spellings import Mark
from hedgerow.data.table import Column, fold
from hedgerow.errors import SettingError
from hedgerow.privacy.local import MAX_EPSILON, Codes, randomised_response
from hedgerow.privacy.noise import with_laplace_noise

STEPS = 1 << 16  # that a range is cut into, so that the noise can be exact
BLANK = -1


class Rule(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A `[randomise.COLUMN]` table of a site's policy."""

    epsilon: Annotated[float, msgspec.Meta(ge=1e-3, le=MAX_EPSILON)]
    categories: Annotated[tuple[Category, ...], msgspec.Meta(max_length=MAX_CATEGORIES)] = ()
    range: tuple[float | date, float | date] | None = None
    id: str | tuple[str, ...] = ()  # the columns that tell rows apart; none: their positions
    keep_blanks: bool = False  # which are then not hidden
    clip: bool = False  # whether answers are cut back to the range
    day_first: bool | None = None  # these two are as in a schema
    decimal: Mark | None = None

    def __post_init__(self) -> None:
        low, high = self.domain.bounds
        if low == high:
            raise ValueError("It needs two or more categories, or a range with some width")
        if self.clip and not self.range:
            raise ValueError("clip applies only to a range")

    @property
    def domain(self) -> Domain:
        entry: dict[str, Any] = {"categories": self.categories} | (
            {"range": self.range} if self.range else {}
        )
        entry |= {"day_first": self.day_first, "decimal": self.decimal}
        try:
            return Schema.of({"columns": {"": entry}})[""]
        except SettingError as error:
            raise ValueError(str(error).partition("'': ")[2].rstrip(".")) from None

    @property
    def id_columns(self) -> tuple[str, ...]:
        return (self.id,) if isinstance(self.id, str) else self.id

    def truths(self, column: Column) -> Codes:
        """Each cell's category, or its step in the range. What does not fit is `BLANK`."""
        values, (low, high) = self.domain.fit_label(column).values, self.domain.bounds
        if self.range:
            values = np.nan_to_num(np.rint((values - low) / (high - low) * STEPS), nan=BLANK)
        return values.astype(np.int64)

    def draw(self, truths: Codes) -> Codes:
        """Fresh answers. A blank's is one that some real value could have had."""
        is_blank = truths == BLANK
        if self.range:
            return with_laplace_noise(np.where(is_blank, STEPS // 2, truths), STEPS / self.epsilon)
        k, answers = len(self.categories), truths.copy()
        answers[is_blank] = np.random.default_rng().integers(k, size=int(is_blank.sum()))
        return randomised_response(answers, k, self.epsilon)

    def column(self, answers: Codes, truths: Codes) -> Column:
        """As it would be read from a file that held the answers."""
        domain, is_blank = self.domain, (truths == BLANK) & self.keep_blanks
        values: NDArray[Any]
        if domain.range:
            low, high = domain.range
            steps = answers.clip(0, STEPS) if self.clip else answers
            kind, values = domain.kind, low + steps / STEPS * (high - low)
        elif (types := set(map(type, self.categories))) <= {int, float} or types == {bool}:
            kind = "boolean" if types == {bool} else "number"
            values = np.array(self.categories, float)[answers]
        else:
            codes = np.where(is_blank, -1, answers).astype(np.int32)
            return Column("text", codes, domain.names).take(slice(None))
        return Column.of(kind, np.where(is_blank, np.nan, values))


def check_rules(rules: Mapping[str, Rule]) -> None:
    names = [fold(name) for name in rules]
    if len(set(names)) < len(names):
        raise ValueError("A column has two [randomise] rules")
    # A policy that is built in Python holds plain mappings until it is validated.
    ids = [name for rule in rules.values() if isinstance(rule, Rule) for name in rule.id_columns]
    if any(fold(name) in names for name in ids):
        raise ValueError("A column that is randomised cannot be a rule's id")
