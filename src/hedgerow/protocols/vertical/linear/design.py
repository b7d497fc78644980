"""A site's design matrix: encoded, put through disclosure control, and taken to a secret basis.

From its coefficients, a site can work out the weighted sum, over each of its columns, of what it
must not know: the residuals at a partner, and the partners' terms at the label holder. A row's
leverage in the weighted columns is the share of its own value that those sums explain.

So a column that stands out in only a few rows is clipped, or else left out. What the analyst
named, such as the weights or the label, is never changed: the job stops.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.keystream import Keystream
from hedgerow.data.encoding import Feature
from hedgerow.data.roles import without
from hedgerow.data.table import Table
from hedgerow.disclosure.floor import effective_rows
from hedgerow.errors import DataError, PolicyError
from hedgerow.federation.floor import Floor
from hedgerow.models.design import Design, Floats, Moments, Term, fit_design, levels_of
from hedgerow.models.glm import screening as glm_screening
from hedgerow.models.glm.newton import ADD_RIDGE, COLLINEAR
from hedgerow.models.glm.screening import (
    is_nearly_constant,
    left_out,
    listed,
    min_varying_rows,
    near_copies,
    residual_squares,
    without_columns,
)
from hedgerow.models.trees.binning import Cells, sorted_keys
from hedgerow.mpc.rings import batches
from hedgerow.protocols.vertical.columns import distinct_columns, privately
from hedgerow.protocols.vertical.labels import effective
from hedgerow.protocols.vertical.linear.job import Change, VerticalLinearJob, check_size
from hedgerow.protocols.vertical.linear.labels import Labels
from hedgerow.protocols.vertical.splitting import counted_rows

# From (sets, rows) flags, each set's sums of the training weights and of their squares.
GroupWeights = Callable[[NDArray[np.bool_]], Floats]
_ROWS_PER_COLUMN = 10
_FEWER_ROWS_PER_COLUMN = 3  # of validation rows, or of those that a fit has left unsaturated
_MAX_LEVERAGE = 0.9  # whatever the floor
OUTLIERS = 10  # rows, as real tables have
_EXTREME = 0.2  # of a column's sum of squares, in one row
_LOWER = "or ask the sites for a lower min_leaf"


@dataclass(frozen=True)
class Basis:
    """A site's whitened columns under a secret random rotation.

    `columns` is (directions, rows), and equals `transform' @ [1, the design's columns]`.
    """

    design: Design
    changes: dict[Change, list[str]]  # the columns that each was made to
    covariance: Floats  # of the design's columns
    transform: Floats
    columns: Floats

    @cached_property
    def in_own_units(self) -> Floats:
        """Takes coefficients in this basis to an intercept and slopes for the unscaled columns."""
        slopes = self.transform[1:] / self.design.scales[:, None]
        return np.vstack([self.transform[0] - self.design.centres @ slopes, slopes])

    @property
    def penalty(self) -> Floats:
        """The sum of the scaled columns' squared coefficients, as a form in this basis."""
        return self.transform[1:].T @ self.transform[1:]

    def with_intercept(self, offsets: Floats | None) -> "Basis":
        """The label holder's, with ones before the columns and any offsets after them."""
        after = [] if offsets is None else [offsets]
        transform = np.pad(self.transform, [(0, 0), (1, len(after))])
        transform[0, 0] = 1
        columns = np.vstack([np.ones(self.columns.shape[1]), self.columns, *after])
        return Basis(self.design, self.changes, self.covariance, transform, columns)

    def varying(self, table: Table, point: Floats, least: float) -> list[int]:
        """The distinct features that have a term with a standard deviation of at least `least`,
        under coefficients in this basis."""
        slopes, owners = self.transform[1:] @ point, [f.name for f, _ in self.design.columns]
        terms = ((f, slopes * np.isin(owners, f.name)) for f in self.design.features)
        varying = [f for f, term in terms if term @ self.covariance @ term > least**2]
        distinct = distinct_columns(f.encode(table[f.name]) for f in varying)[: len(point)]
        return [self.design.features.index(varying[at]) for at in distinct]


def secret_basis(
    job: VerticalLinearJob,
    table: Table,
    names: Sequence[str],
    floor: Floor,
    labels: Labels | None,
    group_weights: GroupWeights | None,
    dropped: Floats | None,
    bounds_all_rows: bool = True,
) -> Basis:
    """Screens the design until no row stands out, and whitens it to mean squares of at most 1.

    A partner cannot tell which rows train. It counts them all, and then asks `group_weights`.
    `dropped` has the columns that only earlier jobs used. Without `bounds_all_rows`, the mean
    squares are those of the rows that are counted.
    """
    minimum, counted = job.minimum(floor), slice(None) if not labels else labels.is_training
    rows = table
    if labels and not labels.is_training.all():
        rows = table.take(np.flatnonzero(labels.is_training))
    with privately():
        draft = fit_design(rows, names, minimum=minimum, reference=True)
    check_size(table.n_rows, draft.width)
    design, floor = _screened(draft, rows, minimum), Floor(floor.rows, floor.protects_rows)
    repeated: list[str] = []
    one_each = counted_rows(job, table, floor)  # of the rows of an id
    customers = (
        None if one_each.all() else np.flatnonzero(one_each & (not labels or labels.is_training))
    )
    if customers is not None:
        design = _screened(design, table.take(customers), minimum)
    while True:
        with privately():
            values = design.matrix(table)
        means = values[counted].mean(axis=0)
        values -= means
        covariance = values[counted].T @ values[counted] / rows.n_rows
        is_aliased = _aliased(design, covariance, job)
        if is_aliased.any() and not job.ridge:
            repeated += compress(design.names, is_aliased)
            design = without_columns(design, is_aliased)
            continue
        if minimum == 1:
            break
        if floor.binds:
            _require_rows(rows.n_rows, int((~is_aliased).sum()), floor)
        safer = _with_less_leverage(design, rows, values[counted], floor)
        if not safer and dropped is not None and dropped.size:
            safer = _apart_from(design, values[counted], dropped[counted], floor)
        if not safer and customers is not None:
            safer = _on_customers(design, table.take(customers), values[customers], floor)
        if not safer and group_weights:
            safer, group_weights = _without_small_sets(design, values, minimum, group_weights), None
        if not safer and labels and floor.binds:
            safer = _with_less_weighted_leverage(design, rows, values, labels, floor)
        if not safer:
            break
        design = safer
    _require_named(job, design, minimum)
    whitening = _whitening(covariance, rank=int((~is_aliased).sum()))
    columns = whitening.T @ values.T
    # Validation rows may lie further out, and sums must not overflow.
    squares = np.einsum("ji,ji->j", columns, columns).max(initial=table.n_rows)
    shrink = np.sqrt(table.n_rows / squares) if bounds_all_rows else 1.0
    columns *= shrink
    transform = np.vstack([-means @ whitening, whitening]) * shrink
    return Basis(design, _changes(draft, design, repeated, rows), covariance, transform, columns)


def _on_customers(design: Design, table: Table, values: Floats, floor: Floor) -> Design | None:
    """The same checks on one row of each id, if ids repeat."""
    _require_rows(table.n_rows, design.width, floor)
    safer = _without_small_sets(
        design, values, floor.rows, lambda sets: np.c_[sets.sum(1), sets.sum(1)]
    )
    return safer or _with_less_leverage(design, table, values - values.mean(axis=0), floor)


def _without_small_sets(
    design: Design, values: Floats, minimum: int, group_weights: GroupWeights
) -> Design | None:
    """Each 0/1 column must have the minimum of effective training rows, either way."""
    is_binary = _is_binary(design, values)
    sums = group_weights(np.vstack([values[:, is_binary].T > 0, np.ones(len(values), bool)]))
    columns = compress(design.columns, is_binary)
    features = [feature.name + "=" * (level is not None) for feature, level in columns]
    unwanted = np.zeros(design.width, bool)
    unwanted[is_binary] = _small_sets(features, sums, minimum)
    return without_columns(design, unwanted) if unwanted.any() else None


def _require_named(job: VerticalLinearJob, design: Design, minimum: int) -> None:
    used = [feature.name for feature, _ in design.columns]
    unused = without([feature.name for feature in design.features], used)
    if lost := without(job.named_features, without(job.named_features, unused)):
        raise DataError(
            f"The job names {lost[0]!r} as categorical, but it follows from other columns, or no "
            f"two of its categories have {minimum} training rows each. Drop it, or lower "
            "min_samples_leaf (--min-leaf) and any policies' min_leaf."
        )


def _changes(
    draft: Design, design: Design, repeated: list[str], table: Table
) -> dict[Change, list[str]]:
    changes: dict[Change, list[str]] = {
        "rare": [name for name in left_out(draft, design) if name not in repeated],
        "repeated": repeated,
        "clipped": [feature.name for feature, term in design.scaled if term.clip],
        "merged": _merged(design, table),
    }
    return {change: names for change, names in changes.items() if names}


def _aliased(design: Design, covariance: Floats, job: VerticalLinearJob) -> NDArray[np.bool_]:
    """Which columns are linear combinations of earlier ones."""
    floors = COLLINEAR * np.diag(covariance)
    is_aliased = residual_squares(covariance, floors) <= floors
    if is_aliased.any() and not job.ridge and not job.settings.may_choose_penalty:
        names = listed(list(compress(design.names, is_aliased)))
        raise DataError(
            f"Some of its columns are collinear. Drop them, or {ADD_RIDGE}.",
            private=f"These follow from the others: {names}.",
        )
    return is_aliased


def _whitening(covariance: Floats, rank: int) -> Floats:
    """Directions of zero variance are dropped. A ridge would give them no coefficient."""
    variances, directions = np.linalg.eigh(covariance)
    kept = (np.arange(len(variances)) >= len(variances) - rank) & (variances > 0)
    return directions[:, kept] / np.sqrt(variances[kept]) @ Keystream().rotation(int(kept.sum()))


# Leverage.


class LeverageBounds(NamedTuple):
    """No row's leverage exceeds `most`, and only a few outliers' exceeds `usual`. Every combination
    of columns has a part of its sum of squares outside any set of fewer than `rows` rows."""

    most: float
    usual: float
    rows: int

    @classmethod
    def of(cls, floor: Floor) -> "LeverageBounds":
        if not floor.binds:
            return cls(_MAX_LEVERAGE, _MAX_LEVERAGE, 1)
        return cls(
            min(15 / floor.rows, _MAX_LEVERAGE), min(5 / floor.rows, _MAX_LEVERAGE), floor.rows
        )

    @classmethod
    def loose(cls, floor: Floor) -> "LeverageBounds":
        """For weights that come from a fit or a draw, and so are uneven by chance."""
        return cls(min(18 / floor.rows, _MAX_LEVERAGE), min(10 / floor.rows, _MAX_LEVERAGE), 1)

    def admit(self, leverages: Floats) -> bool:
        return bool(leverages.max() <= self.most and (leverages > self.usual).sum() <= OUTLIERS)


class _Outlier(NamedTuple):
    """A row that stands out."""

    row: int
    loadings: Floats  # how much each column gives to the combination that singles it out


def _find_outlier(values: Floats, weights: Floats, bounds: LeverageBounds) -> _Outlier | None:
    """Where the (rows, columns) `values` and an intercept, under the weights, break the bounds."""
    weights = weights / weights.max()
    columns = np.empty((len(values), 1 + values.shape[1]))
    columns[:, 0], columns[:, 1:] = 1, values - weights**2 @ values / (weights @ weights)
    columns *= weights[:, None]
    gram = columns.T @ columns
    sizes = np.sqrt(np.maximum(np.diag(gram), 1e-200))
    variances, directions = np.linalg.eigh(gram / np.outer(sizes, sizes))
    kept = variances > COLLINEAR / 100
    whitening = directions[:, kept] / np.sqrt(variances[kept])
    whitened = columns @ (whitening / sizes[:, None])
    leverages = np.einsum("ij,ij->i", whitened, whitened)
    if not bounds.admit(leverages):
        row = int(leverages.argmax())
        direction = whitened[row]
    elif (
        found := _on_few_rows(whitened, leverages, min_varying_rows(bounds.rows, len(whitened)))
    ) is not None:
        row, direction = int(np.abs(whitened @ found).argmax()), found
    else:
        return None
    return _Outlier(row, np.abs(whitening @ direction)[1:])


def _largest_share(values: Floats) -> float:
    """Of the sum of squares, in one row."""
    largest = np.abs(values).max()
    return float(1 / np.sum((values / largest) ** 2)) if largest else 0.0


def _on_few_rows(whitened: Floats, leverages: Floats, fewest: int) -> Floats | None:
    """A combination of orthonormal columns that all but vanishes outside fewer than `fewest` rows.
    Such sets are sought among the rows that are most like each row of high leverage."""
    if fewest < 3:
        return None
    share = 1 - 0.2 / fewest  # a category of `fewest` rows has five times as much outside
    suspects = np.flatnonzero(leverages > share / (fewest - 1))
    for some in batches(len(suspects), 1 + (1 << 22) // len(whitened)):
        similarity = np.abs(whitened[suspects[some]] @ whitened.T)
        sets = whitened[np.argpartition(similarity, 1 - fewest)[:, 1 - fewest :]]
        shares = np.linalg.eigvalsh(sets @ sets.swapaxes(1, 2))[:, -1]
        if shares.max() > share:
            return np.linalg.svd(sets[shares.argmax()], full_matrices=False)[2][0]
    return None


# Disclosure control.


def _screened(design: Design, table: Table, minimum: int) -> Design:
    """As in a horizontal fit: each numeric column varies in enough rows and is not dominated
    by a few, and no 0/1 column nearly follows from others."""
    if minimum == 1 or not design.width:
        return design
    cells = [_cells(feature, term, table) for feature, term in design.scaled]
    for at, column in enumerate(cells):
        design = _clipped(design, at, column, 1, table, minimum) or design
    kept = [not is_nearly_constant(column, minimum) for column in cells]
    design = without_columns(design, ~np.array(kept + [True] * (design.width - len(kept))))
    flags = [at for at, column in enumerate(compress(cells, kept)) if len(column.sizes) == 2]
    matrix = design.encode(table)
    ones = replace(matrix, numbers=(matrix.numbers[flags] > 0).astype(float))
    together = ones.gram(np.ones(table.n_rows)).astype(np.int64)
    unwanted = np.zeros(design.width, bool)
    paired = [*flags, *range(len(design.scaled), design.width)]
    unwanted[paired] = near_copies(together, table.n_rows, minimum)
    return without_columns(design, unwanted)


def _merged(design: Design, table: Table) -> list[str]:
    """The features in use whose blanks or rare categories have no column of their own."""
    return [
        feature.name
        for feature, term in zip(design.features, design.terms, strict=True)
        if (term.scale or term.levels)
        and not np.isin(levels_of(feature, table), [*term.levels, _usual(term)]).all()
    ]


def _require_rows(n_rows: float, width: int, floor: Floor) -> None:
    if n_rows < max(_ROWS_PER_COLUMN * width, floor.rows):
        raise PolicyError(
            f"There must be {_ROWS_PER_COLUMN} training rows, as weighted, for each of a site's "
            f"encoded columns, and {floor.rows} in all. With fewer, its coefficients show too much "
            "of the other sites' rows. Drop columns, bring more rows, or use more even weights."
        )


def require_rows_for_all(
    job: VerticalLinearJob, labels: Labels, widths: list[int], floor: Floor
) -> None:
    """At the label holder, which alone knows how many rows count."""
    _require_rows(effective(labels.training_weights), max(widths), floor)
    if labels.validation_weights.any() and effective(
        labels.validation_weights
    ) < _FEWER_ROWS_PER_COLUMN * sum(widths):
        raise PolicyError(
            f"The validation set must have {_FEWER_ROWS_PER_COLUMN} rows for each encoded column, "
            "or its sums would spell out its rows. Hold back more rows, or drop columns."
        )
    if job.settings.class_weight and effective(labels.row_weights) < sum(widths) ** 2:
        raise PolicyError(
            "With class weights, each pair of columns gives the coordinator a sum over the labels, "
            "so the training rows must number the square of the encoded columns. Drop columns, or "
            "leave out class_weight."
        )


def _is_binary(design: Design, values: Floats) -> NDArray[np.bool_]:
    """Which of a design's (rows, columns) have only two values."""
    numbers = values[:, : len(design.scaled)]
    at_ends = (numbers == numbers.min(axis=0)) | (numbers == numbers.max(axis=0))
    return np.r_[at_ends.all(axis=0), np.ones(design.width - len(design.scaled), bool)]


def _small_sets(features: list[str], sums: Floats, minimum: int) -> NDArray[np.bool_]:
    """Which sets of rows must join their feature's other rows, so that all have the minimum.

    `sums` has the weights and their squares, for each set and then for all rows.
    """
    owners, sets = np.array(features, str), sums[:-1]
    is_small = effective_rows(*sets.T) < minimum
    for feature in set(features):
        for at in sorted(
            np.flatnonzero((owners == feature) & ~is_small), key=lambda at: sets[at, 0]
        ):
            rest = sums[-1] - sets[(owners == feature) & ~is_small].sum(axis=0)
            is_small[at] = effective_rows(*rest) < minimum
    return is_small


def _with_less_leverage(
    design: Design, table: Table, values: Floats, floor: Floor
) -> Design | None:
    """The design with one column clipped or left out, or None if no row stands out.

    `values` are its centred (rows, columns).
    """
    found = (
        _find_outlier(values, np.ones(len(values)), LeverageBounds.of(floor))
        if design.width
        else None
    )
    return found and _without(found, design, table, values, floor.rows)


def _apart_from(design: Design, values: Floats, dropped: Floats, floor: Floor) -> Design | None:
    """Without a column that singles out a few rows together with the `dropped` ones, or None."""
    both, most = np.hstack([values, dropped]), LeverageBounds.loose(floor).most
    if not design.width or len(both) < _FEWER_ROWS_PER_COLUMN * both.shape[1]:
        return None  # every row would stand out; the limit on parameters is what refuses this
    found = _find_outlier(both, np.ones(len(both)), LeverageBounds(most, most, floor.rows))
    if not found or (loadings := found.loadings[: design.width]).max() < found.loadings.max() / 10:
        return None
    return without_columns(design, np.arange(design.width) == loadings.argmax())


def _with_less_weighted_leverage(
    design: Design, table: Table, values: Floats, labels: Labels, floor: Floor
) -> Design | None:
    """The same at the label holder, under all that it can do to make some rows count for more.

    `table` has the training rows, and `values` has all. A row counts by its weight times its
    curvature, which is taken first from the offsets, and then from a fit on the site's own columns.
    """
    training, bounds = labels.is_training, LeverageBounds.of(floor)
    given = (labels.training_weights * labels.local_fit(values[:, :0])[1])[training]
    _require_rows(effective(given), design.width, floor)
    if _largest_share(given) > bounds.usual:
        raise _uneven("weights and offsets", "Make them more even")
    if np.ptp(given) and (found := _find_outlier(values[training], given, bounds)):
        if safer := _without(found, design, table, values[training], floor.rows, sets_only=True):
            return safer
        raise _uneven("weights and offsets", "Make them more even, drop columns")

    residuals, curvatures = labels.local_fit(values)
    if labels.target.task != "regression":
        fitted, remedy = (
            (labels.training_weights * curvatures)[training],
            f"Drop columns, {ADD_RIDGE}",
        )
        if effective(fitted) < max(floor.rows, _FEWER_ROWS_PER_COLUMN * design.width):
            raise _uneven("own columns all but settle the label, and", remedy)
        if found := _find_outlier(values[training], fitted, LeverageBounds.loose(floor)):
            if safer := _without(found, design, table, values[training], floor.rows, True):
                return safer
            raise _uneven("own columns all but settle the label, and", remedy)
    require_even(labels, residuals, floor)
    return None


def require_even(labels: Labels, residuals: Floats, floor: Floor) -> None:
    """No row may outweigh the others in the training set or the validation set."""
    bounds, sets = LeverageBounds.of(floor), (labels.training_weights, labels.validation_weights)
    if _largest_share(labels.validation_weights) > bounds.usual:
        raise _uneven("weights and offsets", "Make them more even")
    if max(_largest_share(weights * residuals) for weights in sets) > bounds.most:
        raise _uneven("labels", "Cap the extreme ones, take their logarithm")


def _uneven(cause: str, remedy: str) -> PolicyError:
    return PolicyError(
        f"The label holder's {cause} make the fit rest on a few rows, which it would expose. "
        f"{remedy}, {_LOWER}."
    )


def _without(
    found: _Outlier,
    design: Design,
    table: Table,
    values: Floats,
    minimum: int,
    sets_only: bool = False,
) -> Design | None:
    """Clips the row's extreme value if it has one, and else leaves out the column most to blame."""
    numbers = values[:, : len(design.scaled)]
    shares = numbers[found.row] ** 2 / np.einsum("ij,ij->j", numbers, numbers)
    for at in np.flatnonzero(shares > _EXTREME).tolist():
        cells = _cells(*design.scaled[at], table)
        if narrower := _clipped(design, at, cells, np.inf, table, minimum):
            return narrower
    loadings = found.loadings * (_is_binary(design, values) if sets_only else 1)
    if not loadings.max(initial=0) >= found.loadings.max(initial=0) / 2 > 0:
        return None
    last_of_heaviest = np.flatnonzero(loadings >= 0.9 * loadings.max())[-1]
    return without_columns(design, np.arange(design.width) == last_of_heaviest)


def _usual(term: Term) -> int:
    """The level that needs no column: the commonest category, or any number."""
    return -1 if term.usual is None else term.usual


def _cells(feature: Feature, term: Term, table: Table) -> Cells:
    """A cell for each value, in deviations. Keys are float32, so a large median is taken off."""
    values = feature.encode(table[feature.name]).astype(float)
    keys = sorted_keys((values - np.nanmedian(values)) / (term.scale or 1)).astype(np.uint64)
    keys, counts = np.unique(keys, return_counts=True)
    return Cells(keys, keys, counts[:, None])


def _clipped(
    design: Design, at: int, cells: Cells, deviation: float, table: Table, minimum: int
) -> Design | None:
    """With a scaled column held within its fences. None if it has none, or is within them."""
    feature, term = design.scaled[at]
    fences = glm_screening.fences(cells, deviation, minimum)
    if term.clip or not fences or fences[0] == fences[1]:
        return None
    values = feature.encode(table[feature.name]).astype(float)
    low, high = (np.nanmedian(values) + np.array(fences) * (term.scale or 1)).tolist()
    if not ((values < low) | (values > high)).any():
        return None
    moments = Moments.of(feature.name, np.clip(values, low, high), np.ones(len(values)))
    terms = list(design.terms)
    terms[design.features.index(feature)] = msgspec.structs.replace(
        term, fill=moments.mean, centre=moments.mean, scale=moments.deviation, clip=(low, high)
    )
    return Design(design.features, tuple(terms))
