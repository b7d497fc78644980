"""R's formula notation, parsed into typed terms at the coordinator.

formulaic supplies the tokeniser and the operator-precedence parser, and is given R's operators.
Nothing is evaluated: a call is looked up in a closed list, and its arguments are parsed in turn.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
import numpy as np
from formulaic.errors import FormulaicError
from formulaic.parser.algos import tokenize, tokens_to_ast
from formulaic.parser.types import ASTNode, Operator, OperatorResolver, Token
from msgspec.structs import replace

from hedgerow.data.table import fold, format_value
from hedgerow.errors import SettingError
from hedgerow.models.formula.expression import FUNCTIONS, MAX_POWER, OPERATORS, Expression
from hedgerow.models.formula.terms import DOT, MAX_ORDER, Formula, require_width
from hedgerow.models.formula.variables import MAX_KNOTS, Variable

Node = Any  # a Token, or an ASTNode
Terms = list[tuple[int, ...]]
_MAX_LENGTH, _MAX_DEPTH = 10_000, 20
# R's operators, from the loosest. A sign binds more tightly after ^, as in x^-1.
_PRECEDENCE = [[","], ["="], ["~"], ["+", "-"], ["*", "/"], ["in"], [":"], ["neg"], ["^"], ["^neg"]]
_SPACED = {",": ", ", "neg": "-", "^neg": "-"} | {op: f" {op} " for op in "=+-*"}
_SCIENTIFIC = re.compile(r"""(`.*?`|".*?"|'.*?')|(?<![\w.])[\d.]+[eE][+-]?\d{1,2}(?![\w.])""")
_PARAMETERS = {
    "bs": ["x", "df", "knots", "degree", "Boundary.knots"],
    "ns": ["x", "df", "knots", "Boundary.knots"],
    "poly": ["x", "degree", "raw"],
    "factor": ["x", "levels", "ref"],
    "as.factor": ["x"],
    "C": ["x", "ref"],
    "relevel": ["x", "ref"],
    **{name: ["x"] for name in ["I", "offset", *FUNCTIONS]},
}
_HINTS = {
    "strata": "For a baseline hazard at each site, give --stratify (stratify=True).",
    "cluster": "For clustered errors, give --person (person=).",
    "|": "For a random intercept by site, give --random-intercept (random_intercept=True).",
}
_DERIVE = "A study can define any other column, such as a threshold, under [derive]."


class Parsed(NamedTuple):
    formula: Formula
    roles: dict[str, str]  # the label, event, entry and offset, as far as it names them


def parse(text: str) -> Parsed:
    if not isinstance(text, str) or len(text) > _MAX_LENGTH:
        raise SettingError(f"A formula is text of up to {_MAX_LENGTH:,} characters: 'y ~ a + b'.")
    if max(accumulate((sign == "(") - (sign == ")") for sign in text), default=0) > _MAX_DEPTH:
        raise SettingError(f"A formula's brackets can be nested up to {_MAX_DEPTH} deep.")
    try:
        parsed = _Parser().parse(_SCIENTIFIC.sub(_positional, text))
        return Parsed(msgspec.convert(msgspec.to_builtins(parsed[0]), Formula), parsed[1])
    except FormulaicError as error:
        problem = str(error).partition("\n")[0].replace("`", "'").replace("^neg", "-")
    except ValueError as error:
        problem = str(error)
    except RecursionError:
        problem = "It is too long."
    raise SettingError(f"The formula cannot be used. {problem}")


class _Operators(OperatorResolver):  # type: ignore[misc]
    @property
    def operators(self) -> list[Operator]:
        return [
            Operator(symbol, arity=1, precedence=rank, associativity="right", fixity="prefix")
            if symbol.endswith("neg")
            else Operator(
                symbol, arity=2, precedence=rank, associativity="right" if symbol == "^" else "left"
            )
            for rank, symbols in enumerate(_PRECEDENCE)
            for symbol in symbols
        ]


def _positional(match: re.Match[str]) -> str:
    return match[1] or np.format_float_positional(float(match[0]), trim="-")


def _tokens(text: str) -> Iterator[Token]:
    """The tokeniser joins neighbouring operators, and does not tell a sign from a difference."""
    last = "("
    for token in tokenize(text):
        if token.kind is not Token.Kind.OPERATOR:
            last = "(" if token.kind is Token.Kind.CONTEXT and token.token == "(" else ""
            yield token
            continue
        for symbol in ["in"] if token.token == "in" else token.token.replace("**", "^"):
            if not any(symbol in symbols for symbols in _PRECEDENCE):
                raise ValueError(f"There is no operator {symbol!r}. {_HINTS.get(symbol, _DERIVE)}")
            if last and symbol == "+":
                continue
            last = symbol if not last or symbol != "-" else "^neg" if last == "^" else "neg"
            yield Token(last, kind="operator")


def _tree(text: str) -> Node:
    if (tree := tokens_to_ast(_tokens(text), _Operators())) is None:
        raise ValueError("Something is missing. Write it as in 'y ~ a + log(b)'.")
    return tree


def _symbol(node: Node) -> str:
    return node.operator.symbol.replace("^neg", "neg") if isinstance(node, ASTNode) else ""


def _is(node: Node, kind: Token.Kind) -> bool:
    return isinstance(node, Token) and node.kind is kind


def _split(call: Token) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([\w.]+)\((.*)\)", call.token, re.DOTALL)):
        raise ValueError(f"{call.token!r} is not R's notation.")
    return match[1], match[2]


def _function(node: Node) -> str:
    return _split(node)[0] if _is(node, Token.Kind.PYTHON) else ""


def _listed(call: Token) -> list[Node]:
    node, rest = _tree(_split(call)[1]), list[Node]()
    while _symbol(node) == ",":
        node, rest = node.args[0], [node.args[1], *rest]
    return [node, *rest]


def _arguments(call: Token) -> dict[str, Node]:
    if (function := _function(call)) not in _PARAMETERS:
        raise ValueError(
            f"There is no function {function!r}, only {', '.join(_PARAMETERS)}. "
            + _HINTS.get(function, _DERIVE)
        )
    names, given = _PARAMETERS[function], _listed(call)
    named = [(_name(node.args[0]), node.args[1]) for node in given if _symbol(node) == "="]
    free = [name for name in names if name not in dict(named)]
    found = dict(named) | dict(zip(free, (n for n in given if _symbol(n) != "="), strict=False))
    if len(found) < len(given) or "x" not in found or not found.keys() <= set(names):
        raise ValueError(f"The arguments of {function} are {', '.join(names)}.")
    return found


def _printed(token: Token) -> str:
    """Spaced as R prints it."""
    if token.kind is Token.Kind.PYTHON:
        function, inside = _split(token)
        return f"{function}({''.join(map(_printed, _tokens(inside)))})"
    if token.kind is Token.Kind.VALUE:
        return re.sub(r"^'(.*)'$", r'"\1"', token.token)
    return _SPACED.get(token.token, token.token) if _is(token, Token.Kind.OPERATOR) else token.token


def _name(node: Node) -> str:
    if not _is(node, Token.Kind.NAME):
        raise ValueError(f"A plain column is needed in Surv() and before ~. {_DERIVE}")
    return str(node.token)


def _expression(node: Node) -> Expression:
    if _is(node, Token.Kind.NAME):
        return Expression("column", name=node.token)
    if _is(node, Token.Kind.VALUE):
        if not re.fullmatch(r"\d+\.?\d*|\.\d+", node.token):
            raise ValueError(f"{node.token} is not a number. Put a column's name in `backticks`.")
        return Expression("number", value=float(node.token))
    op: Any = _symbol(node) or _function(node)
    args = tuple(map(_expression, node.args if _symbol(node) else [_arguments(node)["x"]]))
    if op == "I":
        return args[0]
    if op == "neg":
        op, args = "*", (Expression("number", value=-1.0), *args)
    if op not in FUNCTIONS | OPERATORS:
        raise ValueError(f"{op!r} cannot be used inside a function. {_DERIVE}")
    if (expression := Expression(op, args)).columns:
        return expression
    return Expression("number", value=float(expression.evaluate(float)))


def _number(node: Node) -> float:
    if (expression := _expression(node)).op != "number":
        raise ValueError(f"A number is needed in place of {expression.columns[0]!r}.")
    return expression.value


def _whole(node: Node, what: str, least: int, most: int) -> int:
    if (number := _number(node)) not in range(least, most + 1):
        raise ValueError(f"{what} must be a whole number from {least} to {most}.")
    return int(number)


def _vector(node: Node | None) -> list[Node]:
    return [] if node is None else _listed(node) if _function(node) == "c" else [node]


def _level(node: Node) -> str:
    if _function(node) == "Treatment":  # as patsy has it
        node = _listed(node)[0]
        return _level(node.args[1] if _symbol(node) == "=" else node)
    if _is(node, Token.Kind.VALUE) and node.token[0] in "\"'":
        return str(node.token[1:-1])
    if _is(node, Token.Kind.NAME) and node.token not in ("TRUE", "FALSE"):
        raise ValueError(f'Put the level in quotes: "{node.token}".')
    return str(node.token) if _is(node, Token.Kind.NAME) else format_value(_number(node))


def _variable(token: Token) -> Variable:
    name, function = _printed(token), _function(token)
    given = _arguments(token) if function else {}
    if function in ("factor", "as.factor", "C", "relevel"):
        inner = _variable(given["x"]) if _function(given["x"]) else None
        if inner and inner.kind != "factor":
            raise ValueError(f"{name} must be of a plain column. {_DERIVE}")
        inner = inner or Variable(name, "factor", _expression(given["x"]))
        levels = tuple(map(_level, _vector(given.get("levels")))) or inner.levels
        reference = _level(given["ref"]) if "ref" in given else inner.reference
        return replace(inner, name=name, levels=levels, reference=reference)
    if function not in ("bs", "ns", "poly"):
        return Variable(name, "value", _expression(token))
    of, degree = _expression(given["x"]), 1 if function == "poly" else 3
    if "degree" in given:
        degree = _whole(given["degree"], f"The degree of {name}", 1, MAX_POWER)
    if function == "poly":
        raw = getattr(given["raw"], "token", "") if "raw" in given else "F"
        if raw not in ("TRUE", "T", "True", "FALSE", "F", "False"):
            raise ValueError(f"In {name}, raw must be TRUE or FALSE.")
        return Variable(name, "raw poly" if raw[0] == "T" else "poly", of, degree=degree)
    knots, ends = (
        tuple(sorted(map(_number, _vector(given.get(key))))) for key in ("knots", "Boundary.knots")
    )
    least, n_knots = degree if function == "bs" else 1, 0
    if "df" in given:
        n_knots = _whole(given["df"], f"df in {name}", least, least + MAX_KNOTS) - least
    if (knots and "df" in given) or len(ends) not in (0, 2) or len(knots) > MAX_KNOTS:
        raise ValueError(f"{name} takes df or up to {MAX_KNOTS} knots, and two boundary knots.")
    kind: Any = function
    boundary = (ends[0], ends[1]) if ends else None
    return Variable(name, kind, of, degree=degree, n_knots=n_knots, knots=knots, boundary=boundary)


class _Parser:
    """The algebra of terms (Wilkinson and Rogers), in which variables stand as their places."""

    def __init__(self) -> None:
        self._variables: list[Variable] = []
        self._excluded: list[str] = []
        self._offset: Expression | None = None
        self._has_intercept = True

    def parse(self, text: str) -> Parsed:
        is_one_sided = text.lstrip().startswith("~")
        if _symbol(tree := _tree("_" * is_one_sided + text)) != "~":
            raise ValueError("It needs one ~, as in 'y ~ a + b'.")
        left, function = tree.args[0], _function(tree.args[0])
        roles: dict[str, str] = {}
        if function == "Surv":
            names = [_name(node) for node in _listed(left)]
            if len(names) not in (2, 3):
                raise ValueError("Write Surv(time, event) or Surv(entry, time, event).")
            roles = dict(zip(["event", "label", "entry"], names[::-1], strict=False))
        elif not is_one_sided:
            roles["label"] = _name(_arguments(left)["x"] if function in FUNCTIONS else left)
        terms = self._terms(tree.args[1])
        if not terms and not self._has_intercept:
            raise ValueError("It has no terms.")
        if max(map(len, terms), default=0) > MAX_ORDER:
            raise ValueError(f"An interaction can have up to {MAX_ORDER} variables.")
        if self._offset and self._offset.columns:
            roles["offset"] = self._offset.columns[0]
        used = sorted({at for term in terms for at in term} - {DOT})
        formula = Formula(
            tuple(self._variables[at] for at in used),
            tuple(tuple(at if at == DOT else used.index(at) for at in term) for term in terms),
            self._has_intercept or function == "Surv",  # as in R, Cox's baseline stands for it
            tuple(self._excluded),
            self._offset,
            function if function in FUNCTIONS else None,  # type: ignore[arg-type]
        )
        return Parsed(formula, roles)

    def _terms(self, node: Node, sign: int = 1) -> Terms:
        """`sign` is -1 in what is being removed, and 0 inside a product."""
        if isinstance(node, Token):
            return self._leaf(node, sign)
        op, left, right = _symbol(node), node.args[0], node.args[-1]
        if op == "neg":
            self._terms(right, -sign)
            return []
        if op == "+":
            return _distinct(self._terms(left, sign) + self._terms(right, sign))
        if op == "-":
            return self._without(self._terms(left, sign), self._terms(right, -sign))
        result = first = self._terms(left, 0)
        if op == "^":
            for _ in range(1, _whole(right, "The power of a sum of terms", 1, MAX_ORDER)):
                result = _distinct(result + _products(result, first))
            return result
        if op not in (":", "*", "/", "in"):
            raise ValueError(f"{op!r} is out of place.")
        second = self._terms(right, 0)
        if op in (":", "*"):
            return _distinct((first + second) * (op == "*") + _products(first, second))
        outer, inner = (first, second) if op == "/" else (second, first)
        if DOT in (whole := sum(outer, ())):
            raise ValueError("Nothing can be nested within '.'. Name the columns.")
        return _distinct(first * (op == "/") + _products([whole], inner))

    def _leaf(self, token: Token, sign: int) -> Terms:
        if token.token == ".":
            return [(DOT,)]
        if token.kind is Token.Kind.VALUE:
            if token.token not in ("0", "1") or not sign:
                raise ValueError(
                    f"{token.token} is not a term. Put arithmetic inside I(), and a column's name "
                    "in `backticks`."
                )
            self._has_intercept = (token.token == "1") == (sign > 0)
            return []
        if _function(token) == "offset":
            if self._offset or sign < 1:
                raise ValueError("It can have one offset, which is added on its own.")
            self._offset = _expression(_arguments(token)["x"])
            return []
        variable, names = _variable(token), [v.name for v in self._variables]
        if variable.of.op == "column" and variable.name == variable.of.name:
            names, name = list(map(fold, names)), fold(variable.name)
        else:
            name = variable.name
        self._variables += [variable] * (name not in names)
        return [([*names, name].index(name),)]

    def _without(self, terms: Terms, removed: Terms) -> Terms:
        if removed and any(DOT in term for term in terms):
            variables = [self._variables[t[0]] for t in removed if len(t) == 1 and t != (DOT,)]
            if len(variables) < len(removed) or any(DOT in t and len(t) > 1 for t in terms):
                raise ValueError("Only columns can be taken from '.', as in (. - a - b)^2.")
            self._excluded += [v.of.name for v in variables if v.name == v.of.name]
        return [term for term in terms if term not in removed]


def _products(first: Sequence[tuple[int, ...]], second: Terms) -> Terms:
    """Each dot in a product stands for a column of its own."""
    pairs = (a + b for a in first for b in second)
    return _distinct([(DOT,) * pair.count(DOT) + tuple(sorted({*pair} - {DOT})) for pair in pairs])


def _distinct(terms: Terms) -> Terms:
    require_width(len(terms := list(dict.fromkeys(terms))))
    return terms
