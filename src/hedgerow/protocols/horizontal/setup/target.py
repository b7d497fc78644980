"""The sites' agreement on the task and on a classifier's classes, from hidden totals.

Before training, `ClassVotes` also finds a site that codes its label unlike the others.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from hedgerow.data.checks import (
    CELLS,
    MIN_WARNING_ROWS,
    MOST_CLASSES,
    cells_of,
    codings_differ,
    shifted,
)
from hedgerow.data.parsing import PLAIN_NUMBER
from hedgerow.data.roles import Roles, require_complete
from hedgerow.data.table import Column, Kind, Table, fold
from hedgerow.data.values import FLAG_PAIRS, canonical, truth
from hedgerow.disclosure.categories import HashedValues, find_values, spell_out
from hedgerow.disclosure.cells import varies
from hedgerow.disclosure.floor import EffectiveRows, require_rows, step_sums
from hedgerow.errors import DataError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.floor import Floor
from hedgerow.federation.messages import require
from hedgerow.federation.query import HiddenAggregator, Sum
from hedgerow.models.target import (
    MAX_CLASSES,
    Target,
    WantedTask,
    classes_from,
    in_declared_order,
    infer_task,
    is_regression,
    most_classes,
)
from hedgerow.protocols.horizontal.job import SiteRows

TASKS_WITHOUT_CLASSES: Final = ("regression", "poisson", "survival")
_LARGE_SHARE, _LARGE_ROWS = 0.2, 50  # of a class that chance would not keep from other sites


def agree_on_target(
    coordinator: SiteChannel,
    table: Table,
    name: str,
    kind: Kind,
    roles: Roles,
    wanted: WantedTask,
    is_quick: bool = False,
) -> Target:
    """Infer the task, unless it is `wanted`, and find the classes. `name` and `kind` are the
    label's, as agreed. Follow this with `require_floor`. `is_quick` takes fewer round trips."""
    if wanted in TASKS_WITHOUT_CLASSES:
        return Target(name, wanted, event=roles.event, entry=roles.entry or None)
    label, declared = checked_label(table, name), table.declared_levels(name)
    wanted = wanted or ("classification" if declared else None)
    if kind == "number" and label.kind == "boolean":
        label = Column("number", label.values)
    n_fractions = np.count_nonzero(label.values % 1) if kind == "number" else 0
    # Amounts are never spelt as text or counted by value, which would be slow and tell much.
    has_many = label.kind == "number" and len(np.unique(label.values)) > MAX_CLASSES
    words = set(map(canonical, label.levels))
    codes = [np.count_nonzero(label.values == code) for code in (0, 1)]
    codes *= is_quick and kind == "number"
    counts, pairs, others = HiddenAggregator(coordinator).ask_all(
        Sum([table.n_rows, n_fractions, has_many, *codes]),
        Sum([words.issuperset(pair) for pair in FLAG_PAIRS]),
        Sum(None in map(truth, words)),
    )
    if pairs.any() and not others:  # so that a small site's Y counts towards the floor as yes
        pair = FLAG_PAIRS[np.flatnonzero(pairs)[0]]
        respelt = (
            word if canonical(word) in pair else pair[bool(truth(word))] for word in label.levels
        )
        label = Column("text", label.as_text().values, tuple(respelt))
    n_rows, has_fractions = int(counts[0]), bool(counts[1])
    if codes and counts[3:].all() and counts[3:].sum() == n_rows:
        if coordinator.floor.binds:
            _require_classes(coordinator, name, counts[3:])
        task = infer_task(name, kind, wanted, 2, n_rows, False)
        return Target(name, task, in_declared_order((0, 1), declared, roles.positive or None))
    most = most_classes(kind, wanted, has_fractions)
    values = [HashedValues(label.take(slice(0)) if counts[2] else label)]
    (found,) = find_values(coordinator, values, 1, most, is_quick)
    n_values = MAX_CLASSES + 1 if found.is_cut_short or counts[2] else len(found.rows)
    if is_regression(kind, wanted, n_values, n_rows, has_fractions):
        return Target(name, "regression")
    if n_values > most:
        infer_task(name, kind, wanted, n_values, n_rows, has_fractions)  # which says why not
    if coordinator.floor.binds:  # a second class that is absent is too small
        _require_classes(coordinator, name, [*found.rows, *[0] * (n_values < 2)])
    if kind != "text":  # whose values may prove to be fewer, once they are spelt
        infer_task(name, kind, wanted, n_values, n_rows, has_fractions)
    (named,) = spell_out(coordinator, values, [found])
    is_clear = all(c.usual for c in named)  # as in `values.in_usual_case`
    names = [c.usual if is_clear and c.usual else fold(c.name) for c in named]
    are_numbers = all(PLAIN_NUMBER.fullmatch(text) for text in names)
    require(kind != "number" or are_numbers, "the sites' sums do not add up")
    task = infer_task(name, kind, wanted, len(names), n_rows, has_fractions)
    classes = in_declared_order(classes_from(kind, names), declared, roles.positive or None)
    return Target(name, task, classes)


def require_floor(coordinator: SiteChannel, target: Target, rows: SiteRows) -> None:
    """Where the floor binds, each class must reach it in the training rows. So must the events, or
    the amounts that differ from the commonest."""
    if coordinator.floor.binds:
        _require_outcomes(coordinator, target, rows, "")
    require_validation_floor(coordinator, target, rows)


def require_validation_floor(coordinator: SiteChannel, target: Target, rows: SiteRows) -> None:
    """Everyone knows whose rows a column flags, so their loss would name a few odd ones out."""
    if coordinator.floor.binds and rows.has_validation_column:
        held = replace(rows, trains=rows.validates)
        _require_outcomes(coordinator, target, held, " in the validation rows")


def _require_outcomes(coordinator: SiteChannel, target: Target, rows: SiteRows, where: str) -> None:
    labels = target.labels(rows.table)[rows.training]
    if not target.classes and not target.event:
        n_rows = coordinator.floor.rows * varies(coordinator, [labels])[0]
        what = f"The part of the label {target.name!r}{where} that differs from its commonest value"
        require_rows(coordinator.floor, n_rows, what)
        return
    codes = (labels[:, 1] if target.event else labels).astype(np.intp)
    own = step_sums(codes, len(target.classes) or 2, rows.training_steps)
    sizes = HiddenAggregator(coordinator).ask(EffectiveRows(own))
    if target.event:
        require_rows(coordinator.floor, sizes[1], f"The event {target.event!r}{where}")
    else:
        _require_classes(coordinator, target.name, sizes, where)


def _require_classes(coordinator: SiteChannel, label: str, sizes: Any, where: str = "") -> None:
    remedy = "Merge rare classes in the study, give --task regression if they are amounts"
    what = f"Each of two or more classes of {label!r}{where}"
    require_rows(coordinator.floor, sizes, what, "Flag more rows" if where else remedy)


def checked_label(table: Table, name: str) -> Column:
    require_complete(table, name, "label")
    if np.isinf(table[name].values).any():
        raise DataError(f"The label column {name!r} holds infinity.")
    return table[name]


def is_target_of(target: Target, roles: Roles) -> bool:
    has_event = fold(target.event or "") == fold(roles.event or "")
    return has_event and fold(target.name) == fold(roles.label)


def class_rows(label: Column) -> Counter[str] | None:
    """The rows of each class. None if the label has too many values, as amounts do."""
    if any(len(np.unique(v)) > MOST_CLASSES for v in (label.values[:1000], label.values[::7])):
        return None
    text = label.as_text()
    rows = np.bincount(text.values + 1, minlength=len(text.levels) + 1)[1:]
    return Counter(dict(zip(text.levels, rows.tolist(), strict=True)))


def has_amounts(votes: NDArray[np.int64]) -> bool:
    """Given the total of the sites' votes: whether some site has too many values for classes."""
    return bool(votes[2, -1])


class ClassVotes:
    """A site's votes for the label's classes, by a short hash, for a hidden total.

    It votes for a class only if it has the floor's rows of it. So none and too few look alike to
    the other sites, and no count leaves.
    """

    def __init__(self, shards: Sequence[Counter[str] | None], floor: Floor) -> None:
        """From each shard's `class_rows`."""
        rows = sum(filter(None, shards), Counter[str]())
        self._names = [name for name, count in rows.items() if count >= MIN_WARNING_ROWS]
        self._rows = np.bincount(cells_of(rows), list(rows.values()), CELLS)
        self._is_large = self._rows >= min(_LARGE_SHARE * rows.total(), _LARGE_ROWS)
        is_common = self._rows >= max(MIN_WARNING_ROWS, floor.rows * floor.binds)
        self.votes = np.zeros((3, CELLS), np.int64)  # common classes, large ones, and their number
        if None in shards or is_common.sum() > MOST_CLASSES:
            self.votes[2, -1] = 1
        else:
            self.votes[:] = (
                is_common,
                is_common & self._is_large,
                np.arange(CELLS) == is_common.sum(),
            )

    def own_pairs(self, votes: NDArray[np.int64]) -> NDArray[np.int64] | None:
        """Given the total of the `votes`: this site's part in counting the sites that have each two
        classes. That sum is needed only if no site has them all."""
        cells = np.flatnonzero(votes[0])
        if has_amounts(votes) or len(cells) > MOST_CLASSES or votes[2, len(cells)]:
            return None
        return np.outer(self.votes[0, cells], self.votes[0, cells])

    def differ(
        self,
        votes: NDArray[np.int64],
        pairs: NDArray[np.int64] | None,
        n_sites: int,
        may_be_binary: bool,
    ) -> bool:
        """Given the totals of the `votes` and of `own_pairs`: whether to refuse this site."""
        common, large, _ = votes
        cells = np.flatnonzero(common)
        if has_amounts(votes) or len(cells) > MOST_CLASSES:
            return False
        together = np.minimum.outer(common, common)  # at most so many sites have both classes
        if pairs is not None:
            together[np.ix_(cells, cells)] = pairs
        has, lacks = self._rows >= MIN_WARNING_ROWS, self._rows <= 1
        if not has.any() or 2 * together[np.ix_(has, has)].min() > n_sites:
            return False  # most sites have all its classes, so it is for the rest to object
        known = has | (common > 0)
        meets = (together > 0) | np.outer(has, ~lacks) | np.outer(~lacks, has)
        is_large = (large > 0) | (has & self._is_large)
        apart = np.outer(has, known & lacks) & ~meets
        if not (apart & (is_large[:, None] | is_large)).any():
            return False
        for names in shifted(self._names):
            other = np.isin(np.arange(CELLS), cells_of(names))
            if together[np.ix_(other, other)].all() and (known == has | other).all():
                return True
        return codings_differ(meets[np.ix_(known, known)], may_be_binary=may_be_binary)
