"""A person's label from a tree on two columns, by an observer who knows just those two cells.

Once a node has only one category of the first column, its bag holds the second column alone.
Sorting it gives that column's histogram in the node, whose cells may have a single row.
"""

from typing import Any

import numpy as np

from hedgerow.data.roles import Roles
from hedgerow.horizontal.forest.plan import ForestPlan
from hedgerow.models.binning import bin_rows
from hedgerow.models.forest.plot import N_TALLIES
from hedgerow.runtime.jobs import training_job
from hedgerow.studies.audit import scoring
from hedgerow.studies.audit.bags import forest_bags
from hedgerow.studies.audit.deployment import Deployment, watch
from hedgerow.studies.audit.probing import numbers
from hedgerow.studies.audit.result import Finding
from hedgerow.studies.audit.sample import Floats, Sample
from hedgerow.studies.dividing import only

FEW_COLUMNS = scoring.Inference(
    "Labels from a tree on two columns",
    "options",
    scoring.LABELS,
    "gets {} of the labels right in the smallest cells, knowing only a person's two values",
    "a plain table of counts",
    "that tree's predictions",
)
_MOST_CATEGORIES = 20
_MOST_JOBS = 6
_SMALL_CELL = 3  # rows


def sort_nodes(whole: Sample, model: Any, deployment: Deployment) -> Finding:
    sample, secret = whole.only(whole.inside), whole.secret(model)[whole.inside]
    found = [_read(sample, secret, its, deployment) for its in _pairs(sample, model, secret)]
    if not any(found):
        raise scoring.NothingToTryError("no cell of two columns is small")
    return max(
        filter(None, found), key=lambda f: (f.gains, f.outcome == "fails", f.result - f.guess)
    )


def _read(sample: Sample, secret: Any, names: list[str], deployment: Deployment) -> Finding | None:
    label = sample.roles.label
    tables = {
        site: only(table, names).with_column(label, numbers(secret[sample.site_of_row == number]))
        for number, (site, table) in enumerate(sample.tables.items())
    }
    roles, values = (
        Roles(label=label, categorical=(names[0],)),
        {"min_samples_leaf": deployment.floor.rows},
    )
    view = watch(sites := deployment.sites(tables))
    grown = sites.run(training_job("tree", values, roles, "binary")).result
    plan, lines, (tree,) = view.messages(ForestPlan)[-1], forest_bags(view), grown.trees
    small = Sample(sample.job, tables, list(tables.values()), sample.inside)
    first = [feature.name for feature in grown.features].index(names[0])
    binned = bin_rows(list(small.cells(grown)), plan.bins)[[first, 1 - first]]
    coarse, fine = plan.bins[first], plan.bins[1 - first]

    predicted = small.scores(grown)[0]
    read, left = predicted.copy(), tree.left_children()
    boxes = {0: (set(range(coarse.n_codes)) - set(coarse.merged), 0, fine.n_codes)}
    for node, feature in enumerate(tree.feature):
        if node not in boxes:
            continue
        codes, low, high = boxes[node]
        if len(codes) == 1 and node in lines:
            rows = (binned[0] == min(codes)) & (low <= binned[1]) & (binned[1] < high)
            shares = _shares(lines[node][0], high - low)[binned[1, rows] - low]
            read[rows] = shares + predicted[rows] / 100
        elif feature == first:
            goes_left = set(tree.left_categories.get(node, ()))
            boxes[left[node]] = codes & goes_left, low, high
            boxes[left[node] + 1] = codes - goes_left, low, high
        elif feature >= 0:
            cut = int(np.abs(np.array(fine.thresholds) - tree.value[node]).argmin()) + 1
            boxes[left[node]], boxes[left[node] + 1] = (codes, low, cut), (codes, cut, high)

    cells = np.unique(binned, axis=1, return_inverse=True)[1]
    plain = (np.bincount(cells, secret) / np.bincount(cells))[cells] + predicted / 100
    if (is_exposed := np.bincount(cells)[cells] <= _SMALL_CELL).sum() < 2:
        return None
    result, guess, control = (
        scoring.mean(((its > bar) == secret)[is_exposed])
        for its, bar in ((read, 0.505), (predicted, 0.5), (plain, 0.505))
    )
    remark = f"The job kept only {names[0]!r} and {names[1]!r}."
    return FEW_COLUMNS.finding("the coordinator", result, guess, control, remark)


def _shares(bag: Any, n_bins: int) -> Floats:
    """Of the second class, in each bin of the node. Unused lines are empty, and so sort first."""
    rising = bag[:-N_TALLIES][np.argsort(bag[:-N_TALLIES, 0])][len(bag) - N_TALLIES + 1 - n_bins :]
    sums = np.diff([[0, 0, 0], *rising, bag[-N_TALLIES]], axis=0)
    return sums[:, 2] / sums[:, 1:].sum(axis=1).clip(1)


def _pairs(sample: Sample, model: Any, secret: Any) -> list[list[str]]:
    """Columns of few values that bear on the label, each with the number that has most values."""
    coarse, fine = [], []
    for feature, cells in zip(model.features, sample.cells(model), strict=True):
        _, places, sizes = np.unique(cells, return_inverse=True, return_counts=True)
        if np.isnan(cells).any() or len(sizes) < 2:
            continue
        if len(sizes) <= _MOST_CATEGORIES:
            coarse.append((np.bincount(places, secret) ** 2 @ (1 / sizes), feature.name))
        elif feature.kind != "text":
            fine.append((len(sizes), feature.name))
    if not (coarse and fine):
        raise scoring.NothingToTryError("it needs complete columns of few values and of many")
    return [[name, max(fine)[1]] for _, name in sorted(coarse)[-_MOST_JOBS:]]
