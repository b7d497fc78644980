"""Arithmetic on columns, as a typed tree from a closed list.

The grammar is narrow on purpose. Sites screen each fit's columns, but two fits can be subtracted:
`x` and `x + spike(x)` would each pass, and differ by one row. So nothing but plain columns can be
added, and no function can put a kink, a step or a pole at a freely chosen value.
"""

import math
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Number = Annotated[float, msgspec.Meta(ge=-1e25, le=1e25)]
Name = Annotated[str, msgspec.Meta(max_length=500)]
Function = Literal["log", "log2", "log10", "log1p", "sqrt", "exp"]
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "exp": np.exp,
}
OPERATORS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
}
MAX_POWER = 6
_MAX_NODES = 64


class Expression(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    op: Literal["column", "number", "+", "-", "*", "/", "^"] | Function
    args: tuple["Expression", ...] = ()
    name: Name = ""  # of a column
    value: Number = 0.0  # of a number

    def __post_init__(self) -> None:
        if len(self.args) != (2 if self.op in OPERATORS else self.op in FUNCTIONS):
            raise ValueError(f"{self.op} has the wrong number of arguments")

    def nodes(self) -> Iterator["Expression"]:
        yield self
        for argument in self.args:
            yield from argument.nodes()

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(node.name for node in self.nodes() if node.op == "column"))

    @property
    def is_linear(self) -> bool:
        """A sum of multiples of columns, and a constant."""
        numbers = [argument.op == "number" for argument in self.args]
        keeps = self.op in ("column", "number", "+", "-") or (self.op == "*" and any(numbers))
        return (keeps or (self.op == "/" and numbers[1])) and all(a.is_linear for a in self.args)

    @property
    def is_rescaling(self) -> bool:
        """One column, perhaps shifted and scaled."""
        return self.is_linear and len(self.columns) == 1

    def evaluate(self, column: Callable[[str], Any]) -> Floats:
        """NaN or infinite where it is undefined."""
        if not self.args:
            return np.asarray(column(self.name) if self.op == "column" else self.value, np.float64)
        with np.errstate(all="ignore"):
            return (FUNCTIONS | OPERATORS)[self.op](*(a.evaluate(column) for a in self.args))

    def objection(self) -> str | None:
        """Why a site would not evaluate it."""
        if len(nodes := list(self.nodes())) > _MAX_NODES:
            return "it is too long"
        return next(filter(None, map(Expression._own_objection, nodes)), None)

    def _own_objection(self) -> str | None:
        if self.op in ("+", "-") and not self.is_linear:
            return "only multiples of plain columns, and numbers, can be added inside a term"
        if self.op == "^":
            base, power = self.args
            if power.op != "number" or not 0 < abs(power.value) <= MAX_POWER:
                return f"a power must be a number from -{MAX_POWER} to {MAX_POWER}, and not 0"
            if any(node.op == "^" for node in base.nodes()):
                return "a power cannot be raised to a power"
            return None if power.value in range(MAX_POWER + 1) else base._objection_as_argument()
        if self.op == "exp":
            is_shifted = any(node.op in ("+", "-") for node in self.nodes())
            is_simple = self.args[0].is_rescaling and not is_shifted
            return None if is_simple else "exp takes a multiple of one column"
        if self.op == "log1p":
            return Expression("+", (*self.args, _ONE))._objection_as_argument()
        is_singular = self.op == "/" or self.op in FUNCTIONS
        return self.args[-1]._objection_as_argument() if is_singular else None

    def _objection_as_argument(self) -> str | None:
        """Of something that has a pole, or is undefined, where this reaches 0."""
        if all(node.op in ("column", "number", "*", "/", "^") for node in self.nodes()):
            return None
        if self.is_rescaling:
            at_zero, at_one = self.evaluate(lambda _: [0.0, 1.0]).tolist()
            root = at_zero / (at_one - at_zero or math.nan)
            if math.isclose(root, float(f"{root:.0e}")):
                return None
        return (
            "a logarithm, root or divisor takes a product of columns, or one column shifted by a "
            "number of one digit, such as 0.5, 1 or 100"
        )


_ONE = Expression("number", value=1.0)
