"""A partner's columns as noisy bucket numbers, which it sends once."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.agreement import derive
from hedgerow.crypto.keystream import Keystream
from hedgerow.data.encoding import LARGEST, Feature, finite
from hedgerow.data.fingerprint import hash_texts
from hedgerow.data.table import Table, fold
from hedgerow.errors import DataError
from hedgerow.federation.messages import encode, expect, require
from hedgerow.models.binning import Cells, sorted_keys
from hedgerow.models.vertical.sealed import Split
from hedgerow.models.vertical.two_party import Buckets
from hedgerow.privacy.boundaries import private_boundaries
from hedgerow.privacy.ledger import Ledger, Paid
from hedgerow.privacy.local import nearby_response, randomised_response
from hedgerow.vertical.checkpoints import CHANGED_TABLE
from hedgerow.vertical.columns import OwnColumns
from hedgerow.vertical.twoparty.job import TwoPartyJob
from hedgerow.vertical.twoparty.messages import BucketSplits

Values = NDArray[np.float32]
# Boundaries get this much epsilon divided by the rows in a bucket, within these shares of it all.
_BOUNDARY_EPSILON, _BOUNDARY_SHARES = 100, (0.05, 0.25)


def pay(ledger: Ledger, job: TwoPartyJob, run: str, n_columns: int, checksum: int) -> bytes:
    """Charge a run's release, and return the key of its noise. A run that is resumed gets the same
    key and is not charged again, since it will send the same numbers."""
    cost = job.partner_cost(n_columns)
    secret = ledger.open_run(run, "noisy buckets", cost)
    question = hashlib.sha256(encode((job, checksum))).digest()
    if ledger.pay(run, 0, Paid(question, cost, b"")).question != question:
        raise DataError(CHANGED_TABLE)
    return derive(secret, "buckets", question)


def boundary_epsilon(terms: Buckets, n_buckets: int, n_rows: int) -> float:
    """The part of a column's epsilon that chooses its boundaries."""
    least, most = (share * terms.epsilon for share in _BOUNDARY_SHARES)
    return min(max(_BOUNDARY_EPSILON * n_buckets / n_rows, least), most)


def response_for(terms: Buckets, is_text: bool) -> Callable[..., NDArray[np.int64]]:
    return nearby_response if terms.mechanism == "distance" and not is_text else randomised_response


class NoisedColumns(OwnColumns):
    """Of `n_buckets`, the last is for missing values. All randomness follows from the secret `key`
    and the rows, which must come in an order that every attempt at the job repeats.

    A category stands at a secret random number, and is put in a bucket like any other number. So
    buckets do not depend on which categories there are, except through the private boundaries.
    """

    def __init__(
        self, features: Sequence[Feature], table: Table, n_buckets: int, terms: Buckets, key: bytes
    ) -> None:
        super().__init__(features, table)
        self._n_buckets, self._key = n_buckets, key
        stream = Keystream(derive(key, "noise"))
        for_boundaries = boundary_epsilon(terms, n_buckets, table.n_rows)
        self._boundaries: list[Values] = []
        self._sizes = np.empty((len(features), n_buckets), np.int64)
        self.noised = np.empty((len(features), table.n_rows), np.uint8)
        for number, feature in enumerate(features):
            values = finite(self.encoded[number])
            if feature.kind == "text":
                text = table[feature.name].as_text()
                values = np.append(self._places(text.levels), np.float32(np.nan))[text.values]
            self._boundaries.append(_boundaries(values, n_buckets - 1, for_boundaries, stream))
            buckets = self._buckets(number, values)
            self._sizes[number] = np.bincount(buckets, minlength=n_buckets)
            respond = response_for(terms, feature.kind == "text")
            self.noised[number] = respond(
                buckets, n_buckets, terms.epsilon - for_boundaries, stream
            )

    def splits(self, told: BucketSplits) -> list[Split]:
        """On true values, which prediction uses."""
        goes_left = expect(told.goes_left, bool, len(told.columns), self._n_buckets)
        require(
            len(told.cuts) == len(told.columns)
            and all(column < len(self.features) for column in told.columns)
            and all(-1 <= cut < self._n_buckets - 2 for cut in told.cuts),
            "a split is not among the candidates",
        )
        return list(map(self._split, told.columns, told.cuts, goes_left))

    def _split(self, column: int, cut: int, goes_left: NDArray[np.bool_]) -> Split:
        feature, sizes = self.features[column], self._sizes[column]
        # If no value was missing, that bucket held only noise: go where most of the column does.
        missing_left = bool(goes_left[-1] if sizes[-1] else 2 * sizes @ goes_left >= self.n_rows)
        if feature.kind != "text":
            threshold = float(self._boundaries[column][cut]) if cut >= 0 else -LARGEST
            return Split(column, missing_left, threshold)
        is_left = goes_left[self._buckets(column, self._places(feature.categories))]
        return Split(column, missing_left, left_categories=np.flatnonzero(is_left).tolist())

    def _places(self, categories: Sequence[str]) -> Values:
        """Spread over the float32 values as evenly as a boundary with nothing to go by is."""
        hashes = hash_texts(map(fold, categories), derive(self._key, "categories"))
        return _values(hashes >> np.uint64(32))

    def _buckets(self, column: int, values: Values) -> NDArray[np.int64]:
        buckets = np.searchsorted(self._boundaries[column], values, side="right")
        return np.where(np.isnan(values), self._n_buckets - 1, buckets)


def _boundaries(values: Values, n_buckets: int, epsilon: float, stream: Keystream) -> Values:
    low, high = sorted_keys(np.array([-LARGEST, LARGEST])).tolist()
    keys = sorted_keys(values).astype(np.int64)
    found = private_boundaries(keys, low, high, n_buckets, epsilon, stream)
    return _values(np.array(found, np.uint64))


def _values(keys: NDArray[np.uint64]) -> Values:
    return Cells(keys, keys, np.empty((0, 0), np.int64)).value_ranges()[0].astype(np.float32)
