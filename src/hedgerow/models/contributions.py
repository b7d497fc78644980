"""What each column adds to a row's score, and the reason codes that follow from that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.encoding import encode_table
from hedgerow.data.table import Table
from hedgerow.errors import DataError, SettingError
from hedgerow.models.design import Design, Floats
from hedgerow.models.fitted import AnyModel
from hedgerow.models.glm.predictor import LinearPredictor
from hedgerow.models.model import Model
from hedgerow.models.offsets import read_offsets
from hedgerow.models.trees.shapley import Games, Paths, joined
from hedgerow.native import in_parallel

MAX_REASONS = 1000


@dataclass(frozen=True)
class Contributions:
    """Shapley values. A row's scores, before any link, are its `base` plus all its `values`.

    Parameters
    ----------
    names : tuple of str
        Columns and, in a vertical model, partners or their groups of columns.
    base : ndarray of shape (rows, outputs)
        The expected score.
    values : ndarray of shape (rows, outputs, names)
        Two classes have one output, for the second. A partner that lacks the row has NaN.

    Examples
    --------
    >>> explained = hr.explain(hr.load("model.json"), "new_patients.csv")
    >>> list(explained.reasons(1))
    ['reason_1', 'contribution_1', 'base_value']
    """

    names: tuple[str, ...]
    base: Floats
    values: Floats

    @property
    def scores(self) -> Floats:
        """As (rows, outputs)."""
        return self.base + np.nansum(self.values, axis=2)

    def reasons(self, n: int) -> dict[str, NDArray[Any]]:
        """The columns that `predict --reasons` adds: what raises each row's score, the most first.

        With more than two classes, that is the score of the likeliest.

        Parameters
        ----------
        n : int
            How many. Any beyond the number of `names` are blank.
        """
        check_reasons(n)
        base, values = self._of_one_output()
        values = np.column_stack([values, np.full(len(values), np.nan)])
        order = np.argsort(-values, axis=1, kind="stable")
        order = order[:, np.minimum(np.arange(n), len(self.names))].T
        amounts = np.take_along_axis(values.T, order, axis=0)
        names = np.array([*self.names, None], object)[np.where(np.isnan(amounts), -1, order)]
        return (
            {f"reason_{k}": column for k, column in enumerate(names, 1)}
            | {f"contribution_{k}": column for k, column in enumerate(amounts, 1)}
            | {"base_value": base}
        )

    def to_frame(self) -> Any:
        """A pandas frame, with a column for each name and `base_value`, for the same output as
        `reasons`."""
        import pandas as pd  # type: ignore[import-untyped]

        base, values = self._of_one_output()
        return pd.DataFrame(np.column_stack([values, base]), columns=[*self.names, "base_value"])

    def _of_one_output(self) -> tuple[Floats, Floats]:
        rows = np.arange(len(self.base))
        is_multiclass = self.base.shape[1] > 2
        output = self.scores.argmax(axis=1) if is_multiclass else -1
        return self.base[rows, output], self.values[rows, output]


def gathered(
    n_rows: int, n_outputs: int, pieces: Sequence[tuple[Any, Contributions]]
) -> Contributions:
    """From some rows' each, with their places. The first has all the names. The rest is NaN."""
    names = pieces[0][1].names if pieces else ()
    base = np.full((n_rows, n_outputs), np.nan)
    values = np.full((*base.shape, len(names)), np.nan)
    for number, (rows, piece) in enumerate(pieces):
        places = list(map(names.index, piece.names)) if number else range(len(names))
        base[rows], values[np.ix_(rows, range(n_outputs), places)] = piece.base, piece.values
    return Contributions(names, base, values)


def check_reasons(n: int) -> None:
    if isinstance(n, bool) or not isinstance(n, int | np.integer) or not 1 <= n <= MAX_REASONS:
        raise SettingError(f"The number of reasons must be from 1 to {MAX_REASONS:,}.")


def needs_background(model: AnyModel) -> bool:
    return isinstance(model, Model) and not model.has_statistics


class Explainer:
    """Gives a table's `Contributions` under trees or a regression.

    Trees' branches are weighted by the `background` rows, or else by the training rows. A
    regression's terms are measured from the background's means, or else from the training means of
    numbers and the reference levels of categories.
    """

    def __init__(self, model: AnyModel, *background: Table) -> None:
        self._model = model
        if not all(table.n_rows for table in background):
            raise DataError("The background has no rows.")
        if isinstance(model, Model):
            self._prepare_trees(model, background)
        elif isinstance(model.head, LinearPredictor):
            self._means = column_means(model.design, *background) if background else None
        else:
            raise SettingError(f"Reasons are for trees and regressions, not {model.headline}.")

    def __call__(self, table: Table) -> Contributions:
        if not isinstance(model := self._model, Model):
            assert isinstance(model.head, LinearPredictor)
            terms = linear_terms(model.design, model.head, table, self._means)
            offset = model.head.offset
            offsets = {offset: model.design.offsets(table, offset)} if offset else {}
            return adding_up(*terms, offsets, model.scores(table))
        names, offset = [feature.name for feature in model.features], model.offset_column or None
        offsets = {offset: read_offsets(table, offset, model.target)} if offset else {}
        values = self._tree_values(model, table)
        scores = (self._base + values.sum(axis=2)).T + sum(offsets.values())
        return adding_up(names, values, offsets, scores)

    def _prepare_trees(self, model: Model, background: Sequence[Table]) -> None:
        trees, n_outputs = model.trees, len(model.base)
        self._paths = paths = Paths(trees, len(model.features))
        sizes = np.zeros(len(paths.parents))
        for table in background:
            columns = encode_table(model.features, table)
            sizes += sum(paths.count(columns, rows) for rows in self._batches(table))
        if not background and needs_background(model):
            raise SettingError(
                "This copy of the model has no node sizes, so reasons need a background: rows "
                "like those of training, such as the site's own table. Give --background FILE "
                "(in Python, background=)."
            )
        sizes = sizes if background else joined([tree.rows for tree in trees], float)
        leaves, tree_of = paths.leaves, paths.tree_of[paths.leaves]
        if model.has_vectors:
            values = np.array([leaf for tree in trees for leaf in tree.vectors])
            outputs = np.tile(np.arange(n_outputs), (len(leaves), 1))
        else:
            values = joined([tree.value for tree in trees], float)[leaves, None]
            outputs = tree_of[:, None] % n_outputs
        values = values * np.array(model.weights)[tree_of, None] if model.weights else values
        starts = np.arange(len(leaves) + 1) * values.shape[1]
        self._games = Games(leaves, np.zeros_like(leaves), starts, outputs.ravel(), values.ravel())
        self._shares = paths.shares(sizes)
        means = values * paths.chances(sizes)[leaves, None]
        self._base = np.bincount(outputs.ravel(), means.ravel(), n_outputs) + model.base
        self._base += model.offset

    def _tree_values(self, model: Model, table: Table) -> Floats:
        columns, paths = encode_table(model.features, table), self._paths
        values = np.empty((table.n_rows, len(model.base), len(columns)))

        def explain(rows: slice) -> None:
            out = np.zeros((*values.shape[1:], rows.stop - rows.start))
            paths.shapley(
                self._games, self._shares, paths.follows(columns, rows), len(columns), out
            )
            values[rows] = out.transpose(2, 0, 1)

        in_parallel(explain, self._batches(table))
        return values

    def _batches(self, table: Table) -> list[slice]:
        size, n_rows = self._paths.batch_rows, table.n_rows
        return [slice(first, min(first + size, n_rows)) for first in range(0, n_rows, size)]


def adding_up(
    names: Sequence[str], values: Floats, offsets: Mapping[str, Floats], scores: Floats
) -> Contributions:
    """Any offset is a term of its own. The base is what is left of the (outputs, rows) scores, so
    it takes up any rounding."""
    for name, column in offsets.items():
        added = np.broadcast_to(column[:, None, None], (*values.shape[:2], 1))
        names, values = [*names, name], np.concatenate([values, added], axis=2)
    return Contributions(tuple(names), scores.T - values.sum(axis=2), values)


def column_means(design: Design, *tables: Table) -> Floats:
    tables = tuple(table.take(np.flatnonzero(design.scorable(table))) for table in tables)
    sums = [design.encode(table).sums(np.ones((1, table.n_rows)))[0] for table in tables]
    return np.sum(sums, axis=0) / sum(table.n_rows for table in tables)


def linear_terms(
    design: Design, head: LinearPredictor, table: Table, means: Sequence[float] | Floats | None
) -> tuple[list[str], Floats]:
    """The features, or a formula's terms, and what each adds to a score beyond what it adds at the
    design's `means`, as (rows, outputs, terms). For a sum, those are the Shapley values."""
    owners = design.terms_of_columns
    names = list(dict.fromkeys(owners)) if design.formula else [f.name for f in design.features]
    slopes = np.array(head.coefficients).reshape(len(head.intercepts), design.width)
    by_term = slopes[:, None] * np.equal.outer(np.array(names, object), np.array(owners, object))
    by_term = by_term.reshape(len(slopes) * len(names), design.width)
    terms = design.encode(table).times(by_term).T - (0 if means is None else by_term @ means)
    return names, terms.reshape(table.n_rows, len(slopes), len(names))
