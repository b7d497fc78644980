"""The messages of `crypto.ot`, for a protocol whose OTs all go in one direction."""

from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from hedgerow.crypto.ot import WIDTH, Sender, n_words
from hedgerow.federation.messages import Array, Message, expect
from hedgerow.mpc.rings import Words

Point = Annotated[bytes, Meta(min_length=32, max_length=32)]


class BaseOt(Message):
    """From the receiver, once."""

    point: Point


class Replies(Message):
    """From the sender, once."""

    points: Annotated[list[Point], Meta(min_length=WIDTH, max_length=WIDTH)]


class Extension(Message, array_like=True):
    """From the receiver, for each batch."""

    matrix: Array

    def answer(self, sender: Sender, words: Words, n_lanes: int = 1) -> tuple["Corrections", Words]:
        """The reply, and the sender's shares of the receiver's bits times these words."""
        matrix = expect(self.matrix, np.uint64, WIDTH, n_words(words.size // n_lanes))
        corrections, shares = sender.correct(matrix, words, n_lanes)
        return Corrections(corrections), shares


class Corrections(Message, array_like=True):
    """From the sender, for each batch."""

    words: Array

    def apply(self, pads: Words, bits: NDArray[np.bool_]) -> Words:
        """The receiver's shares."""
        by_lane = bits if bits.ndim == pads.ndim else bits[..., None]
        return pads + by_lane * expect(self.words, np.uint64, *pads.shape)
