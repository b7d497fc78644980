"""Oblivious evaluation of a linear model. Preprocessing is folded into its weights.

The client cannot scale its numbers without learning the owner's scales, so the ring is wide
enough to multiply any number by any weight.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import Feature
from hedgerow.errors import SettingError
from hedgerow.models.design import LARGEST_VALUE, Design, Term
from hedgerow.models.glm.predictor import LinearPredictor
from hedgerow.mpc import gates
from hedgerow.mpc.circuits import is_greater
from hedgerow.mpc.engine import Engine
from hedgerow.mpc.rings import Z64, Z512, Ring, Shares, Words
from hedgerow.protocols.scoring.private.inputs import (
    LINEAR_INPUTS,
    OWNER,
    Rows,
    Size,
    match_slots,
    ordered_keys,
    precision_for,
    size_of,
    slot_codes,
    slot_digests,
)

_POINT = 128  # binary places of a number, and of a weight
UNIT = -2 * _POINT
_PRECISION = 32
_LARGEST_WEIGHT = 1e30


@dataclass
class PaddedLinear:
    """The owner's input, in fixed point. The other parties use a `blank`."""

    ring: ClassVar[Ring] = Z512

    size: Size
    digests: Words
    bounds: Words  # (2, numbers): the complement of the lowest value's key, and the highest's key
    weights: Shares  # (inputs, outputs)
    intercepts: Shares

    @classmethod
    def blank(cls, size: Size) -> "PaddedLinear":
        return cls(
            size,
            np.zeros((size.texts, size.slots), np.uint64),
            np.zeros((2, size.numbers), np.uint64),
            np.zeros((size.inputs, size.outputs), object),
            np.zeros(size.outputs, object),
        )

    def mask(self, engine: Engine) -> Callable[[Rows], Shares]:
        """Mask the model, and return the circuit from a batch to its (rows, outputs) scores."""
        times_weights, size = gates.private_matrix(engine, Z512, self.weights), self.size
        bounds, is_owner = Z64.planes(self.bounds[:, None]), engine.number == OWNER

        def score(rows: Rows) -> Shares:
            # 1. Clip each number: it is too low, too high or inside the bounds.
            is_missing, keys = np.isnan(rows.numbers), ordered_keys(rows.numbers)
            own = Z64.planes(np.where(is_missing | is_owner, 0, np.stack([~keys, keys])))
            is_outside = is_greater(engine, own, bounds)
            low, high = gates.to_arithmetic(engine, Z512, is_outside, size.numbers)
            values = _fixed(np.where(is_missing, 0, rows.numbers))
            inside = gates.multiply(engine, Z512, values, int(is_owner) - low - high)
            by_number = np.stack([inside, low, high, Z512.of(is_missing.view(np.uint8))], axis=-1)
            # 2. One-hot encode each text.
            is_in_slot = match_slots(engine, self.digests, rows.texts)
            by_text = gates.to_arithmetic(engine, Z512, is_in_slot, size.slots)
            # 3. Multiply by the weights.
            inputs = np.hstack([x.reshape(len(x), -1) for x in (by_number, by_text)])
            return times_weights(inputs) + self.intercepts

        return score


def pad_linear(design: Design, head: LinearPredictor, class_only: bool) -> PaddedLinear:
    design.refuse_formula("Private scoring")
    coefficients = np.array(head.coefficients).T
    spread = np.abs(coefficients).sum(axis=0).max()
    precision = 0 if class_only else precision_for(_PRECISION, head.site_intercepts[0], spread)
    features = features_of(design, head)
    size = size_of(features, 0, len(head.intercepts), precision)
    model = PaddedLinear.blank(size)
    model.digests = slot_digests(features, size.slots)
    model.intercepts = _weights(head.site_intercepts) << _POINT

    by_column, zeros = dict(zip(design.columns, coefficients, strict=True)), np.zeros(size.outputs)
    numbers, texts = count(), count()
    for feature, term in zip(design.features, design.terms, strict=True):
        levels = np.array([*(by_column[feature, level] for level in term.levels), zeros])
        by_code = _weights(levels[term.places(feature)]) << _POINT
        if feature.kind == "text":
            _set_text(model, next(texts), feature, by_code)
        else:
            slope = by_column[feature, None] / term.scale if term.scale else zeros
            _set_number(model, next(numbers), term, _weights(slope), by_code[feature.n_codes])
    if head.offset:
        _set_number(model, next(numbers), Term(), _weights(zeros + 1), 0)
    return model


def features_of(design: Design, head: LinearPredictor) -> list[Feature]:
    """An offset is one more column, with a weight of 1."""
    return [*design.features, *([Feature(head.offset, "number")] if head.offset else [])]


def _set_number(
    model: PaddedLinear, place: int, term: Term, slope: Shares, if_missing: Shares | int
) -> None:
    low, high = np.clip(term.clip or (-np.inf, np.inf), -LARGEST_VALUE, LARGEST_VALUE)
    low_key, high_key = ordered_keys(np.array([low, high]))
    model.bounds[:, place] = ~low_key, high_key
    stand_ins = np.array([term.centre, low, high, np.clip(term.fill, low, high)])
    at_centre, at_low, at_high, at_fill = np.outer(_weights(stand_ins), slope)
    first = LINEAR_INPUTS * place
    model.weights[first : first + LINEAR_INPUTS] = slope, at_low, at_high, at_fill + if_missing
    model.intercepts -= at_centre


def _set_text(model: PaddedLinear, place: int, feature: Feature, by_code: Shares) -> None:
    codes, other = slot_codes(feature)
    first = LINEAR_INPUTS * model.size.numbers + model.size.slots * place
    model.weights[first : first + len(codes)] = by_code[codes] - by_code[other]
    model.intercepts += by_code[other]


def _weights(values: NDArray[Any]) -> Shares:
    if not (np.abs(values) < _LARGEST_WEIGHT).all():
        raise SettingError(
            "In its columns' own units, the model has a weight beyond 1e30, which is private "
            "scoring's limit. Rescale the columns, and train again."
        )
    return _fixed(values)


def _fixed(values: NDArray[Any]) -> Shares:
    return np.frompyfunc(int, 1, 1)(np.ldexp(values, _POINT))
