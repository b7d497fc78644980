"""Operations on shares that need interaction or care. Each is one program for all the parties.

Most have three steps: draw masks; open the masked inputs among the sites; and take the masks off
with shares of their product. The dealer has no part in the last, and returns zeros of the right
shape. `[x]` is a sharing of `x`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.keystream import Keystream
from hedgerow.federation.messages import expect, require
from hedgerow.mpc.engine import DEALER, Engine, NoStream
from hedgerow.mpc.preprocessing import add_rows
from hedgerow.mpc.rings import BITS, XOR32, Z64, Bits, Owners, Ring, Shares, Words, pack, unpack
from hedgerow.native import kernel

LinearMap = Callable[[Shares], Shares]
Order = NDArray[Any]
DIGIT_BITS = 5  # a lookup table is a 32-bit word, with a bit for each value of a digit


# Shared times shared


def multiply(engine: Engine, ring: Ring, x: Shares, y: Shares) -> Shares:
    """By a Beaver triple (CRYPTO 1991). A factor that is broadcast is opened only once.

    With `d = x + a` and `e = y + b`:  [x y] = d e - d [b] - [a] e + [a b]
    """
    source = engine.preprocessing
    a, b = source.mask(ring, x.shape), source.mask(ring, y.shape)
    d, e = engine.open_masked(ring, (x, a), (y, b))
    ab = source.product(ring, a, b)
    if engine.is_dealer:
        return ab
    if engine.number == 0:
        b = ring.subtract(b, e)
    return ring.subtract(ab, ring.add(ring.multiply(d, b), ring.multiply(a, e)))


def square(engine: Engine, x: Words) -> Words:
    """With `d = x + a`:  [x x] = d d - 2 d [a] + [a a]"""
    a = engine.preprocessing.mask(Z64, x.shape)
    (d,) = engine.open_masked(Z64, (x, a))
    aa = engine.preprocessing.product(Z64, a, a)
    return aa if engine.is_dealer else engine.constant(d * d) - 2 * d * a + aa


def and_(engine: Engine, x: Bits, y: Bits) -> Bits:
    return multiply(engine, BITS, x, y)


def not_(engine: Engine, x: Bits) -> Bits:
    return ~x if engine.number == 0 else x


def to_arithmetic(engine: Engine, ring: Ring, x: Bits, length: int) -> Shares:
    """XOR-shared packed bits, as shares in `ring` of the numbers 0 and 1.

    With `d = x ^ r`:  [x] = d + (1 - 2 d) [r]
    """
    r = engine.preprocessing.mask(BITS, x.shape)
    (opened,) = engine.open_masked(BITS, (x, r))
    shares = engine.preprocessing.arithmetic_bits(ring, r, length)
    if engine.is_dealer:
        return shares
    d = ring.of(unpack(opened, length))
    shares = shares * (1 - 2 * d)
    return shares + d if engine.number == 0 else shares


# Private times shared
#
# The owner of a factor `f` opens `f - r`. The other sites open their shares of `x` to it, under
# pads that add up to `a`. Then  f x  =  f (x + a)  -  (f - r) [a]  -  [r a].


@dataclass(frozen=True)
class MaskedBits:
    """A batch of private bit vectors that have been opened under masks, and can be used again."""

    owners: Owners
    masks: Bits  # zeros where this party does not know them
    opened: Bits

    def __getitem__(self, rows: Any) -> "MaskedBits":
        return MaskedBits(self.owners[rows], self.masks[rows], self.opened[rows])

    @property
    def known(self) -> Bits:
        """At a site: its own bits, and the others' masked bits."""
        return self.opened ^ self.masks


def scale(engine: Engine, owner: int, factors: Words | None, x: Words) -> Words:
    """Shares of `factors * x`, for (vectors, rows) factors that only `owner` has."""
    owners, source = np.full(len(x), owner), engine.preprocessing
    r = source.private_mask(Z64, owner, x.shape)
    own = x[:0] if factors is None else factors - r
    opened, padded = _open_private(engine, Z64, owners, own, x)
    ra = source.row_product(Z64, owners, r, padded)
    if engine.is_dealer:
        return ra
    return (-(opened * padded) if factors is None else factors * padded) - ra


def private_dot(
    engine: Engine, owner: int, weights: Words, x: Words, places: Owners, n_sums: int
) -> Words:
    """Shares of (sums, rows, lanes) totals of `weights * x`, each term's in the sum at its place.

    Only `owner` has the (terms, rows, lanes) weights; other parties pass any array of that shape.
    With `d = x + a` and `E = W - R` opened:  W x = W d - E [a] - [R a]
    """

    def dot(factors: Words, by_term: Words) -> Words:
        sums = Z64.zeros((n_sums, *weights.shape[1:]))
        _add_products(factors, by_term, places, sums)
        return sums

    source = engine.preprocessing
    a, r = source.mask(Z64, x.shape), source.private_mask(Z64, owner, weights.shape)
    (d,) = engine.open_masked(Z64, (x, a))
    opened = engine.send_masked(owner, weights.shape, lambda: weights - r)
    ra = source.derive(Z64, (n_sums, *weights.shape[1:]), lambda: dot(r, a))
    if engine.is_dealer:
        return ra
    return (dot(weights, d) if engine.number == owner else 0) - dot(opened, a) - ra


@kernel
def _add_products(weights: Words, x: Words, places: Owners, out: Words) -> None:
    for term in range(len(weights)):
        for row in range(weights.shape[1]):
            for lane in range(weights.shape[2]):
                out[places[term], row, lane] += weights[term, row, lane] * x[term, row]


def and_private(engine: Engine, owners: Owners, own: Bits, x: Bits) -> tuple[Bits, MaskedBits]:
    """XOR shares of `bits & x`, and the bits for `select_padded`.

    Each row of the bits is one site's. `own` has the rows of this party's, and may be empty.
    """
    bits, padded = _open_bits(engine, BITS, owners, own, x)
    ra = engine.preprocessing.row_product(BITS, owners, bits.masks, padded)
    return ra if engine.is_dealer else (bits.known & padded) ^ ra, bits


def select(engine: Engine, owners: Owners, own: Bits, x: Words) -> Words:
    """Shares of `bits * x`, for bits as in `and_private`."""
    return select_padded(engine, *_open_bits(engine, Z64, owners, own, x))


def select_padded(engine: Engine, bits: MaskedBits, padded: Words) -> Words:
    """`select` with no round, for shares that were already opened under pads from `preprocessing`.

    A row of `padded` is `x + a` at its owner, and this party's part of `a` elsewhere.
    """
    product = engine.preprocessing.bit_product(bits.owners, bits.masks, padded)
    if not engine.is_dealer:
        _unmask_selection(bits.owners == engine.number, bits.known, bits.opened, padded, product)
    return product


def take_private(
    engine: Engine, holders: Owners, x: Words, owners: Owners, places: NDArray[np.int64]
) -> Words:
    """Shares of `np.take_along_axis(x, places, 1)`, where each place is known only to its owner.

    A site picks among the columns that `holders`, which is sorted, gives it, and none twice in a
    row. The dealer deals `a` in a random order that it shares with that site. The site tells the
    others where its picks lie in that order, which the dealer does not hear.
    """
    source, mine = engine.preprocessing, owners == engine.number
    sizes = np.bincount(holders, minlength=len(engine.names))
    no_factors = np.zeros((np.sum(holders == engine.number), 0), np.uint8)
    padded = _open_private(engine, Z64, holders, no_factors, x.T)[1].T
    starts = np.cumsum(sizes) - sizes
    orders = [
        stream.permutations(len(x), int(sizes[site])) + starts[site]
        for site, stream in source.streams.items()
    ]
    dealt = source.derive(Z64, x.shape, lambda: np.take_along_axis(padded, np.hstack(orders), 1))
    if engine.is_dealer:
        engine.exchange()
        return Z64.blank(owners.shape)
    rows, hidden = np.nonzero(mine)[0], np.empty_like(places)
    hidden[mine] = np.argsort(orders[0])[rows, places[mine] - starts[engine.number]]
    for site, (theirs,) in engine.exchange(hidden[mine].astype(np.uint32)).items():
        hidden[owners == site] = expect(theirs, np.uint32, np.sum(owners == site))
    require((hidden < sizes[owners]).all(), "a place is out of range")
    taken = -np.take_along_axis(dealt, hidden + starts[owners], 1)
    taken[mine] += padded[rows, places[mine]]
    return taken


def _open_bits(
    engine: Engine, ring: Ring, owners: Owners, own: Bits, x: Shares
) -> tuple[MaskedBits, Shares]:
    n_bytes = x.shape[1] if ring is BITS else -(-x.shape[1] // 8)
    masks = engine.preprocessing.row_masks(BITS, owners, (n_bytes,))
    masked = masks[owners == engine.number]
    if len(masked):
        masked ^= own
    opened, padded = _open_private(engine, ring, owners, masked, x)
    return MaskedBits(owners, masks, opened), padded


def _open_private(
    engine: Engine, ring: Ring, owners: Owners, own_masked: Shares, x: Shares
) -> tuple[Shares, Shares]:
    """All the masked factors, and `padded` as `select_padded` defines it."""
    pads = engine.preprocessing.row_pads(ring, owners, x.shape[1:])
    opened = np.zeros((len(owners), own_masked.shape[1]), own_masked.dtype)
    if engine.is_dealer:
        engine.exchange()
        return opened, pads
    mine = owners == engine.number
    sent = x[~mine]
    heard = engine.exchange(own_masked, ring.add(sent, pads, out=sent))
    padded = x.copy()
    opened[mine], padded[~mine] = own_masked, pads
    for site, (factors, shares) in heard.items():
        theirs = owners == site
        opened[theirs] = expect(factors, opened.dtype, theirs.sum(), opened.shape[1])
        shares = ring.from_wire(shares, (int(np.sum(~theirs)), x.shape[1]))
        add_rows(ring, padded, np.flatnonzero(mine), shares[mine[~theirs]])
    return opened, padded


@kernel
def _unmask_selection(
    is_own: NDArray[np.bool_], known: Bits, opened: Bits, padded: Words, out: Words
) -> None:
    """With `bit = d + (1 - 2 d) r`, take `bit a` off the owner's `bit (x + a)`.

    `out` comes in as a share of `r a`.
    """
    for k in range(len(padded)):
        for i in range(padded.shape[1]):
            chosen = padded[k, i] * np.uint64((known[k, i >> 3] >> (i & 7)) & 1)
            correction = out[k, i] if (opened[k, i >> 3] >> (i & 7)) & 1 else -out[k, i]
            out[k, i] = correction + (chosen if is_own[k] else -chosen)


# Dropping low bits


def truncate(engine: Engine, x: Words, n_bits: int) -> Words:
    """Unbiased stochastic rounding to a multiple of 2**`n_bits`, with no round of messages.

    Each site clears the low bits of its share, which must be uniform. That drops half a step on
    average, and the first site puts those halves back.
    """
    if engine.is_dealer:
        return x
    offset = engine.constant(np.uint64(len(engine.names) << n_bits >> 1))
    return (x + offset) & ~np.uint64((1 << n_bits) - 1)


def shift_right(engine: Engine, x: Words, n_bits: int) -> Words:
    """Shares of `x / 2**n_bits`, to within 1, for values within 2**62 of zero.

    Once raised by that much, `x + a` wraps just if `a` has the top bit and the sum has not.
    """
    a = engine.preprocessing.mask(Z64, x.shape)
    (opened,) = engine.open_masked(Z64, (x, a))
    high, wrap = engine.preprocessing.derive(
        Z64, (2, *x.shape), lambda: np.stack([a >> n_bits, a >> 63 << 64 - n_bits])
    )
    opened = opened + (1 << 62)
    return engine.constant((opened >> n_bits) - (1 << 62 - n_bits)) - high + wrap * (~opened >> 63)


def round_to_nearest(engine: Engine, x: Words, n_bits: int) -> Words:
    """Shares of a vector's values, each rounded exactly to a multiple of 2**`n_bits`.

    The sites open `x + a`. The high bits of `a` are easily taken off, but for the borrow from its
    low bits. That they look up in dealt tables, a digit at a time, each borrow under a random flip.
    """
    n = len(x)
    secret = Keystream() if engine.is_dealer else NoStream()
    a, flips = secret.draw(n), Z64.zeros((n,))

    # 1. Open the masked value, plus half a step.
    mask = engine.input(DEALER, (n,), a.copy)
    (opened,) = engine.open_masked(Z64, (x + engine.constant(np.uint64(1 << n_bits >> 1)), mask))

    # 2. Carry the borrow up. A table's bit `j` says whether `j < digit of a + borrow`.
    flipped = Z64.zeros((n,))
    for digits, mask_digits in zip(digits_of(opened, n_bits), digits_of(a, n_bits), strict=True):
        borrows, flips = np.stack([flips, 1 - flips]), secret.draw(n) & 1
        plain = (((1 << mask_digits + borrows) - 1) ^ -flips).astype(np.uint32)
        tables = engine.input(DEALER, (2, n), plain.copy, XOR32)
        bits = pack((np.where(flipped, tables[1], tables[0]) >> digits & 1).astype(bool))
        (bits,) = engine.open_masked(BITS, (bits, BITS.blank(bits.shape)))  # the flip is its mask
        flipped = unpack(bits, n).astype(np.uint64)

    # 3. Take off the borrow, `flipped ^ flip`, and the high bits of `a`.
    high, flip = engine.input(DEALER, (2, n), lambda: np.stack([a >> n_bits << n_bits, flips]))
    steps = engine.constant((opened >> n_bits) - flipped) - flip * (1 - 2 * flipped)
    return (steps << n_bits) - high


def digits_of(values: Words, n_bits: int) -> list[Words]:
    """The digits of the low `n_bits`, lowest first."""
    low, mask = values & np.uint64((1 << n_bits) - 1), np.uint64((1 << DIGIT_BITS) - 1)
    return [low >> np.uint64(shift) & mask for shift in range(0, n_bits, DIGIT_BITS)]


# A linear map that the first of two sites knows, set up once and applied to many inputs.
# The other parties pass any array of the right shape.


def private_permutation(engine: Engine, ring: Ring, order: Order) -> LinearMap:
    """Takes the last axis in `order`, which is a random order followed by one that is opened."""
    length, streams = len(order), engine.preprocessing.streams
    # By sorting, since `Keystream.permutations` is biased at the lengths of large forests.
    random = streams[0].draw(length).argsort(kind="stable") if 0 in streams else order
    rest = engine.send_masked(0, order.shape, lambda: inverse(random)[order], XOR32)
    require(rest.max() < length, "an order is out of range")

    def permute(x: Shares) -> Shares:
        held = _move_to_first(engine, ring, x)
        pad = engine.preprocessing.derive(ring, x.shape, lambda: held.take(random, -1))
        if engine.is_dealer:
            return pad
        pad = pad.take(rest, -1)
        return ring.add(held.take(order, -1), pad) if engine.number == 0 else pad

    return permute


def private_matrix(engine: Engine, ring: Ring, matrix: Shares) -> LinearMap:
    """Multiplies rows by `matrix`. With `D = M - R` opened:  x M = (x - a) M + a D + [a R]"""
    mask = engine.preprocessing.private_mask(ring, 0, matrix.shape)
    opened = engine.send_masked(0, matrix.shape, lambda: ring.subtract(matrix, mask), ring)
    factor = {0: matrix, 1: opened, DEALER: mask}[engine.number]

    def apply(x: Shares) -> Shares:
        term = ring.dot(_move_to_first(engine, ring, x), factor)
        dealt = engine.preprocessing.derive(ring, term.shape, lambda: term)
        return dealt if engine.is_dealer else ring.add(term, dealt)

    return apply


def inverse(order: Order) -> Order:
    places = np.empty(len(order), np.uint32)
    places[order] = np.arange(len(order))
    return places


def _move_to_first(engine: Engine, ring: Ring, x: Shares) -> Shares:
    """`x - a` at the first site, and a mask `a` at the second and at the dealer."""
    if len(engine.names) != 2:
        raise ValueError("A private linear map needs exactly two sites.")
    a = engine.preprocessing.private_mask(ring, 1, x.shape)
    moved = engine.send_masked(1, x.shape, lambda: ring.subtract(x, a), ring)
    return ring.add(x, moved) if engine.number == 0 else a
