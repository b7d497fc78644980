"""Contrasts, which are weighted sums of a regression's coefficients: reading and writing them."""

import re
from collections.abc import Mapping, Sequence

from hedgerow.data.table import fold
from hedgerow.errors import SettingError
from hedgerow.models.design import Design
from hedgerow.models.glm.screening import listed
from hedgerow.models.target import Target

# A term ends at a sign between spaces, unless that is within brackets or backticks.
_PART = re.compile(
    r"\s*(?P<sign>[+-]?)\s*(?:(?P<factor>\d*\.?\d+(?:e[+-]?\d+)?)\s*\*\s*)?"
    r"(?:`(?P<quoted>[^`]+)`|(?P<term>(?:\((?:[^()]|\([^()]*\))*\)|[^(])+?))\s*(?:$|(?<=\s)(?=[+-]\s))"
)
_LONGEST = 2000  # characters


def parse_contrast(text: str) -> dict[str, float]:
    """From text such as "ward=north - ward=south" or "10*age", each term's weight."""
    weights: dict[str, float] = {}
    at = 0
    while at < len(text) or not weights:
        if len(text) > _LONGEST or not (part := _PART.match(text, at)):
            raise SettingError(
                f"Cannot read the contrast {text[:80]!r}. Write it like 'a + 2*b - c', with spaces "
                "around the signs, and `backticks` around a term that has such signs itself."
            )
        term, at = part["quoted"] or part["term"], part.end()
        weights[term] = weights.get(term, 0) + float(part["sign"] + (part["factor"] or "1"))
    return weights


def contrast_text(weights: Mapping[str, float]) -> str:
    parts = (
        f"{'-' if weight < 0 else '+'} {f'{abs(weight):g}*' * (abs(weight) != 1)}{term}"
        for term, weight in weights.items()
    )
    return " ".join(parts).removeprefix("+ ")


def coefficient_names(design: Design, target: Target) -> list[str]:
    """Of an unpenalised fit, in the order of its point. The first of several classes has none."""
    names = ["(intercept)", *design.names]
    if target.task != "multiclass":
        return names
    return [f"{outcome}: {name}" for outcome in target.classes[1:] for name in names]


def place_of(name: str, names: Sequence[str], what: str) -> int:
    """Without regard to case, or to spaces."""
    plain = [fold(each).replace(" ", "") for each in (*names, name)]
    if name not in names and plain[-1] not in plain[:-1]:
        raise SettingError(f"The model has no {what} {name!r}. It has {listed([*names], 30)}.")
    return names.index(name) if name in names else plain.index(plain[-1])
