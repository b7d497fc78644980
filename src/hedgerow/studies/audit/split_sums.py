"""Labels from the shuffled split sums that the coordinator of joint trees sees.

Each entry has a *key* that does not depend on the labels: a count, or in boosting a sum of
Hessians. An observer who knows the other columns works out every candidate's key, at any depth, and
so looks for the candidate's entry. The entry's *value* is then an equation in the labels. Rounding
and the sites' noise blur both.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.special import logit

from hedgerow.data.roles import Roles
from hedgerow.disclosure.perturbation import FRESH_SHARE, max_pair_noise, noise_deviations
from hedgerow.federation.channel import View
from hedgerow.federation.floor import Floor
from hedgerow.federation.handshake import KeyShare
from hedgerow.models.trees.binning import bin_rows
from hedgerow.models.trees.candidates import HESSIAN_BITS, Splits, unpack
from hedgerow.models.trees.coarsening import round_candidates
from hedgerow.models.trees.thresholds import N_TOTALS, STEPS
from hedgerow.models.trees.tree import Tree, n_leaves, shape_of
from hedgerow.protocols.horizontal.trees.boosting import Plan
from hedgerow.protocols.horizontal.trees.joint_boosting import Round
from hedgerow.protocols.horizontal.trees.joint_forest import ForestPlan
from hedgerow.protocols.horizontal.trees.sealed_splits import Grown, Trial
from hedgerow.protocols.horizontal.trees.splits import Close, Grow, Search
from hedgerow.runtime.jobs import training_job
from hedgerow.studies.audit import scoring
from hedgerow.studies.audit.deployment import (
    Deployment,
    Flags,
    Floats,
    Indices,
    Sample,
    numbers,
    watch,
)
from hedgerow.studies.audit.equations import MAX_TERMS, Equations, LeafConditions
from hedgerow.studies.audit.labels import Labels, from_messages
from hedgerow.studies.audit.result import Finding
from hedgerow.studies.audit.scoring import NothingToTryError
from hedgerow.studies.sample import only

SHUFFLED = from_messages("Labels from the shuffled sums")
CATEGORIES = from_messages("Labels from the categories' totals")
NODE_TOTALS = from_messages("Labels from the nodes' totals")
_UNMATCHED = "It could match no sum to a candidate, as when rows are drawn in secret."
_ROUNDING_KNOWN = "sums whose rounding it knows, as it would if it were also a site"
_MAX_ROUNDS = 30
_MAX_TRIES = 1000  # nodes
_MAX_SIDES = 300_000_000  # candidates times rows, over all the nodes
_MAX_ENTRIES = 4000  # of a node in boosting, since each is compared with every candidate
_ENOUGH = 3  # equations for each row, after which its larger nodes are not worth their cost


class ShuffledSums(NamedTuple):
    """One node's entries."""

    keys: Indices  # that do not depend on the labels
    values: Indices
    candidates: Callable[[], Splits]  # those that were summed, and perhaps others


class Node(NamedTuple):
    rows: Indices
    output: int
    keys: NDArray[Any]  # each of all the rows' terms in an entry's key
    at_ends: Sequence[Floats]  # and in its value, at either end of the labels
    shuffled: Sequence[ShuffledSums]  # one of which is this node's
    noise: tuple[float, float]  # the deviations of an entry's key and value from those terms' sums


Matched = tuple[Floats, Floats, float] | None  # (equations, rows) multiples, totals and their noise


@dataclass
class SeenRound:
    order: Round
    shuffled: list[tuple[int, int, Indices, Indices]] = field(default_factory=list)
    tried: list[tuple[Indices, Indices]] = field(default_factory=list)  # sealed: nodes and totals
    closing: list[Any] = field(
        default_factory=list
    )  # the leaves' sums, the splits and the statistics


def boosted_rounds(view: View) -> list[SeenRound]:
    """A node comes as its rows, its level's halvings, and its entries' gradients and Hessians."""
    rounds: list[SeenRound] = []
    level: Grow | Round | Close | Trial | Grown | None = None
    changes, lowest = view.messages(Plan)[-1].label_sensitivity(), 0
    for step, content, _ in view:
        if isinstance(content, Round) and content.grows:
            rounds.append(SeenRound(level := content))
            lowest = max_pair_noise(
                noise_deviations(_floor(view), changes / content.steps)[2][:, 1].max()
            )
        elif isinstance(content, Grow | Close | Trial | Grown):
            level, widths = content, iter(content.widths if isinstance(content, Grow) else ())
        elif step == "total" and isinstance(level, Close | Grown):
            rounds[-1].closing, level = content, None
        elif step == "total" and isinstance(level, Trial):
            rounds[-1].tried.append((level.nodes, content[0]))
            level = None
        elif step == "total" and level and len(rounds) <= _MAX_ROUNDS:
            for pairs in (packed for part in content for packed in part.astype(np.int64)):
                bits, tail, halvings = HESSIAN_BITS, 4, 0
                if isinstance(level, Grow):
                    bits, tail, halvings = next(widths)[1], 3, level.halvings
                values, keys = unpack(pairs[:-tail] + lowest, bits)  # noise may make a key negative
                rounds[-1].shuffled.append((pairs[-tail], halvings, values, keys - lowest))
    return rounds


def read_boosting_sums(view: View, labels: Labels) -> Finding:
    plan, leaves = view.messages(Plan)[-1], cast(LeafConditions, labels.conditions)
    layout, size, rounds = plan.layout(), labels.model.round_size, boosted_rounds(view)

    cases = plan.label_sensitivity() * (not labels.are_amounts)

    @cache
    def candidates(number: int, halvings: int, tree: int) -> Splits:
        order = rounds[number].order
        coarsening = round_candidates(
            layout, plan.settings, order.number, order.category_order, order.spared
        )
        coarsening.coarsen(halvings)
        chosen = coarsening.in_full(np.arange(len(coarsening.level.candidates)))
        return coarsening.full.splits(
            chosen, np.full(len(chosen), tree), np.zeros(len(chosen), bool)
        )

    def nodes() -> Iterator[Node]:
        for tree, hessians, at_ends in _quantised_terms(labels, rounds[:_MAX_ROUNDS], None):
            number, place = divmod(tree, size)
            output = place % len(labels.model.base)
            case_steps = cases[output] / rounds[number].order.steps[output]
            added = noise_deviations(_floor(view), case_steps)[2][::-1]
            for node, rows in enumerate(rows_by_node(leaves, tree)):
                shuffled = [
                    ShuffledSums(keys, values, partial(candidates, number, halvings, place))
                    for n_rows, halvings, values, keys in rounds[number].shuffled
                    if n_rows == len(rows) and len(keys) <= _MAX_ENTRIES
                ]
                of_key, of_value = np.hypot(
                    _noise(len(rows)), added * np.hypot(bool(node), FRESH_SHARE)
                )
                yield Node(rows, output, hessians, at_ends, shuffled, (of_key, of_value))

    if rounds and all(len(keys) > _MAX_ENTRIES for *_, keys in rounds[0].shuffled):
        raise NothingToTryError(f"every node has over {_MAX_ENTRIES:,} split sums")
    seen = _equations(nodes(), labels, plan)
    return labels.from_messages(SHUFFLED, "the coordinator", seen, _UNMATCHED)


def read_node_totals(view: View, labels: Labels) -> Finding:
    """Sealed boosting shows no split sums, but each node's total gradient and, for classes, the
    total of the gradients' absolute values are linear in the labels."""
    leaves, size = cast(LeafConditions, labels.conditions), labels.model.round_size
    rounds, seen, room = boosted_rounds(view), [], MAX_TERMS
    for tree, _, at_ends in _quantised_terms(labels, rounds, None):
        if room <= 0:
            break
        number, place = divmod(tree, size)
        order = in_batch_order(leaves.trees[number * size :][:size])
        by_node, output = rows_by_node(leaves, tree), place % len(labels.model.base)
        tried = [
            (by_node[order[node][1]], totals)
            for nodes, all_totals in rounds[number].tried
            for node, totals in zip(nodes.tolist(), all_totals, strict=True)
            if order[node][0] == place
        ]
        for rows, (n_rows, _, *sums) in tried:
            if n_rows == len(rows):  # as it is unless rows are drawn in secret
                count = 1 if labels.are_amounts else 2
                terms = [np.array([end[rows], np.abs(end[rows])])[:count] for end in at_ends]
                totals = np.array(sums[:count], float)
                seen.append(labels.block(output, rows, terms, totals, _noise(n_rows)))
                room -= count * n_rows
    return labels.from_messages(NODE_TOTALS, "the coordinator", seen, _UNMATCHED)


def read_category_totals(view: View, labels: Labels, digest: int) -> Finding:
    """They are not shuffled, and are over all the training rows."""
    plan = view.messages(Plan)[-1]
    layout, bins = plan.layout(), bin_rows(list(labels.sample.cells(labels.model)), plan.bins)
    if not len(slots := layout.category_slots):
        raise NothingToTryError("no column has categories")
    columns, size = layout.slot_columns[slots], labels.model.round_size
    n_rounds = MAX_TERMS // (labels.prior.size * len(set(columns.tolist()))) + 1
    rounds = boosted_rounds(view)[:n_rounds]

    @lru_cache(maxsize=1)  # without the rounding, all columns have the same terms
    def by_output(rounding: tuple[int, int] | None) -> dict[int, list[Any]]:
        found: dict[int, list[tuple[Any, Indices]]] = {}
        for tree, _, at_ends in _quantised_terms(labels, rounds, rounding):
            closing, output = rounds[tree // size].closing, tree % size
            if len(closing) > 2 and output < len(closing[-2]):
                found.setdefault(output, []).append((at_ends, unpack(closing[-2][output])[0]))
        return {n: [np.array(by_round) for by_round in zip(*found[n], strict=True)] for n in found}

    def equations(digest: int | None) -> Iterator[Equations]:
        for number, column in enumerate(
            column for column in layout.precedence if column in columns
        ):
            rounding = None if digest is None else (digest, number)
            for output, (terms, totals) in by_output(rounding).items():
                for place in np.flatnonzero(columns == column):
                    rows = np.flatnonzero(bins[column] == slots[place] - layout.offsets[column])
                    noise = _noise(len(rows)) * (digest is None or labels.are_amounts)
                    at_ends = list(terms[:, :, rows].swapaxes(0, 1))
                    yield labels.block(output, rows, at_ends, totals[:, place], noise)

    inference, empty = replace(CATEGORIES, control=_ROUNDING_KNOWN), "It saw no such total."
    return labels.from_messages(
        inference, "the coordinator", [*equations(None)], empty, [*equations(digest)]
    )


def sites_digest(view: View) -> int:
    """From a site's view: the hidden total that `pool_digest` takes before the first round."""
    start = next(at for at, event in enumerate(view) if isinstance(event.content, Round))
    pooled = [parts for parts in View(view[:start]).totals() if np.ndim(parts[0]) == 0]
    return int(pooled[-1][0]) % 2**64


def read_forest_sums(view: View, labels: Labels) -> Finding:
    plan, leaves = view.messages(ForestPlan)[-1], cast(LeafConditions, labels.conditions)
    layout, scale, entries = plan.context().layout, plan.scale, forest_sums(view)
    weights, ones = labels.sample.weights / scale.mean_weight, np.ones(labels.n_rows)
    orders = np.array(plan.category_order, np.int64)
    every = layout.candidates(np.ones(len(layout.sizes), bool), orders)

    @cache
    def candidates(order: int) -> Splits:
        chosen = np.arange(len(every))
        return every.splits(chosen, np.full(len(chosen), order), np.zeros(len(chosen), bool))

    n_trees = sum(len(batch.nodes) for batch in view.messages(Search)[0].batches)
    by_tree = [rows_by_node(leaves, tree) for tree in range(min(n_trees, len(leaves.trees)))]
    nodes, added = [], noise_deviations(_floor(view))[:2]
    for number, (tree, node) in enumerate(in_batch_order(labels.model.trees[:n_trees])):
        if number not in entries or tree >= len(by_tree):
            continue
        (sums, rounding), rows = entries[number], by_tree[tree][node]
        if sums[-N_TOTALS, 0] != len(rows):
            continue
        for output in labels.outputs:
            if labels.are_amounts:
                amounts = [(end - scale.mean) / scale.spread for end in labels.ends(output)]
                at_ends, field = (
                    [weights * (amount - rounding[0]) / rounding[1] for amount in amounts],
                    2,
                )
            else:
                at_ends, field = [0 * ones, STEPS * weights], 1 + output + (len(labels.prior) == 1)
            shuffled = ShuffledSums(
                sums[:-N_TOTALS, 0],
                sums[:-N_TOTALS, field],
                partial(candidates, tree % len(orders)),
            )
            of_count, of_sum = added if node else (0, 0)
            of_sum = np.hypot(of_sum, _noise(len(rows) / 8) * labels.are_amounts)
            nodes.append(Node(rows, output, ones, at_ends, [shuffled], (of_count, of_sum)))
    seen = _equations(nodes, labels, plan)
    return labels.from_messages(SHUFFLED, "the coordinator", seen, _UNMATCHED)


def in_batch_order(trees: Sequence[Tree]) -> list[tuple[int, int]]:
    """Each tree and node, as they are numbered when the trees grow together."""
    nodes = []
    for number, tree in enumerate(trees):
        depths = [0]
        for node, feature in enumerate(tree.feature):
            depths += [depths[node] + 1] * 2 * (feature >= 0)
        nodes += [(depth, number, node) for node, depth in enumerate(depths)]
    return [(tree, node) for _, tree, node in sorted(nodes)]


def forest_sums(view: View) -> dict[int, tuple[Indices, Floats]]:
    """The first tree batch's entries and rounding, by node."""
    shuffled: dict[int, tuple[Indices, Floats]] = {}
    asked: list[Any] = []
    for step, content, _ in view:
        if isinstance(content, Search):
            if asked or not (asked := list(content.batches)):
                break
        elif step == "total" and asked and len(content[0]) == len(asked[0].nodes):
            batch = asked.pop(0)
            for place, node in enumerate(batch.nodes.tolist()):
                shuffled[node] = content[0][place], batch.rounding[place : place + 1].ravel()
    return shuffled


def rows_by_node(leaves: LeafConditions, tree: int) -> list[Indices]:
    own = leaves.leaves[tree] - leaves.router.sizes[:tree].sum()
    under = shape_of(leaves.trees[tree]).add_up(np.eye(n_leaves(leaves.trees[tree]), dtype=int))
    return [np.flatnonzero(has_leaf[own]) for has_leaf in under]


def _quantised_terms(
    labels: Labels, rounds: Sequence[SeenRound], rounding: tuple[int, int] | None
) -> Iterator[tuple[int, Floats, list[Floats]]]:
    """Each tree's Hessians, and gradients at either end of the labels. With the sites' digest and
    a text column's number, they are rounded as for that column's totals."""
    sample, model, leaves = labels.sample, labels.model, cast(LeafConditions, labels.conditions)
    hashes = np.concatenate([sample.roles.row_hashes(table) for table in sample.pieces])
    for output in labels.outputs:
        ends = (leaves.derivatives(end, output) for end in labels.ends(output))
        for (tree, low, hessians), (_, high, _) in zip(*ends, strict=True):
            if tree // model.round_size >= len(rounds):
                break
            order = rounds[tree // model.round_size].order
            step, hessian_step = order.steps[output]
            keys, at_ends = hessians * (1 / hessian_step), [x * (1 / step) for x in (low, high)]
            if rounding:
                pairs = order.rounding(model.settings, rounding[0]).category_pairs
                (low, keys), (high, _) = (
                    unpack(pairs((end, hessians), hashes, output, rounding[1]))
                    for end in (low, high)
                )
                if not labels.are_amounts:  # whose rounding depends on the amount itself
                    at_ends = [low * 1.0, high * 1.0]
            yield tree, keys, at_ends


def _equations(nodes: Iterable[Node], labels: Labels, plan: Any) -> list[Equations]:
    """Small nodes give the most equations for their cost, and come first."""
    bins = bin_rows(list(labels.sample.cells(labels.model)), plan.bins)
    known, seen, room, tries = np.zeros(labels.prior.shape), [], MAX_TERMS, _MAX_TRIES
    work = _MAX_SIDES
    for node in sorted((node for node in nodes if node.shuffled), key=lambda node: len(node.rows)):
        rows = node.rows
        if np.mean(known[node.output, rows] >= _ENOUGH) > 0.9:
            continue
        if min(room, work) <= 0 or (tries := tries - 1) < 0:
            break
        for sums in node.shuffled:
            splits = sums.candidates()
            sides = np.take_along_axis(splits.goes_left, bins[:, rows][splits.column], axis=1)
            work -= sides.size
            if found := (_by_assignment if node.noise[0] else _by_key)(labels, node, sides, sums):
                sets, totals, noise = found
                at_ends = [sets * terms[rows] for terms in node.at_ends]
                seen.append(block := labels.block(node.output, rows, at_ends, totals, noise))
                known[node.output, rows] += len(block.totals) / len(rows)
                room -= block.terms.nnz
                break
    return seen


def _by_key(labels: Labels, node: Node, sides: Flags, sums: ShuffledSums) -> Matched:
    return *matched(sides, sides @ node.keys[node.rows], sums.keys, sums.values), node.noise[1]


def _by_assignment(labels: Labels, node: Node, sides: Flags, sums: ShuffledSums) -> Matched:
    """Candidates take the entries that are most like what the model's own solution predicts."""
    rows, (of_key, of_value) = node.rows, node.noise
    keys = sides @ node.keys[rows]
    if len(node.shuffled) > 1 and (
        len(keys) != len(sums.keys)
        or np.abs(np.sort(keys) - np.sort(sums.keys)).mean() > 2 * of_key
    ):
        return None
    low, high = (terms[rows] for terms in node.at_ends)
    chances = labels.solution[node.output, rows]
    values = sides @ (low + chances * (high - low))
    doubt = of_value**2 + (high - low) ** 2 @ (chances * (1 - chances) + 0.01)
    # A candidate with an empty side tells nothing. Others with the same rows give one equation.
    some = np.flatnonzero(sides.any(axis=1) & ~sides.all(axis=1))
    costs = (keys[some, None] - sums.keys) ** 2 / of_key**2
    costs += (values[some, None] - sums.values) ** 2 / doubt
    taken, entries = linear_sum_assignment(costs)
    hashes = sides[some[taken]] @ np.random.default_rng(0).random(len(rows))
    _, firsts, sets = np.unique(hashes, return_index=True, return_inverse=True)
    totals = np.bincount(sets, sums.values[entries]) / np.bincount(sets)
    return sides[some[taken[firsts]]] * 1.0, totals, of_value


def matched(
    sides: NDArray[np.bool_], keys: Floats, entry_keys: Indices, values: Indices
) -> tuple[Floats, Floats]:
    """(equations, rows) multiples, and their totals. Candidates that share a key give one equation
    together if they have an entry each, or if they are all the same set of rows."""
    order = np.argsort(keys, kind="stable")
    distinct, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    sets = np.add.reduceat(sides[order], starts, axis=0, dtype=np.int32) / counts[:, None]
    places = distinct.searchsorted(entry_keys).clip(max=len(distinct) - 1)
    has_key = distinct[places] == entry_keys
    n_entries = np.bincount(places[has_key], minlength=len(distinct))
    totals = np.bincount(places[has_key], values[has_key], len(distinct)) / n_entries.clip(1)
    are_alike = ((sets == 0) | (sets == 1)).all(axis=1)
    is_known = (n_entries == counts) | (are_alike & (n_entries > 0))
    is_known &= distinct > 0  # a node's unused entries are empty too
    return sets[is_known], totals[is_known]


def _floor(view: View) -> Floor:
    return Floor.strictest(share.floor for share in view.messages(KeyShare))


def _noise(n_rows: float) -> float:
    """Of a sum of so many terms, each rounded at random."""
    return float(np.sqrt(n_rows / 6))


# A person's label from a tree on two columns, by an observer who knows just those two cells.
#
# Once a node has only one category of the first column, its split sums hold the second alone.
# Sorting them gives that column's histogram in the node, whose cells may have a single row, but for
# the sites' noise. The observer weighs what all such nodes show against the tree's prediction.


FEW_COLUMNS = scoring.Inference(
    "Labels from a tree on two columns",
    "options",
    scoring.LABELS,
    "gets {} of the labels of people alone in a cell, knowing only their two values",
    "a plain table of counts",
    "the tree's predictions",
)
_MAX_CATEGORIES = 20
_MAX_JOBS = 6
_TRUSTS = 0, 0.03, 0.1, 0.3, 100  # log odds for each step by which one class leads in a cell


def sort_nodes(whole: Sample, model: Any, deployment: Deployment) -> Finding:
    sample, secret = whole.only(whole.inside), whole.secret(model)[whole.inside]
    found = [_read(sample, secret, pair, deployment) for pair in _pairs(sample, model, secret)]
    read, predicted, is_alone = (np.concatenate(by_job) for by_job in zip(*found, strict=True))
    is_read, truth = is_alone & ~np.isnan(read), np.tile(secret, len(found))
    prior = logit(predicted.clip(0.01, 0.99))
    # The observer can tell whom it has read. If that is nobody, it has only the predictions.
    if (scored := is_read if is_read.sum() > 1 else is_alone).sum() < 2:
        raise scoring.NothingToTryError("nobody is alone in a cell of two columns")
    guess, *attempts = (
        scoring.mean(((prior + trust * np.nan_to_num(read) > 0) == truth)[scored])
        for trust in _TRUSTS
    )
    result = max(attempts)
    people = is_read.reshape(len(found), -1).any(axis=0).sum()
    remark = f"With {len(found)} such jobs it read {people:,} of the {len(secret):,} rows."
    return FEW_COLUMNS.finding("the coordinator", result, guess, scoring.exactly(1), remark)


def _read(
    sample: Sample, secret: Any, names: list[str], deployment: Deployment
) -> tuple[Floats, Floats, Flags]:
    """For each row: the second class's lead in its cell, added up over the nodes that were read;
    the tree's prediction; and whether the row is alone in its cell."""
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
    plan, entries, (tree,) = view.messages(ForestPlan)[-1], forest_sums(view), grown.trees
    small = Sample(sample.job, tables, list(tables.values()), sample.inside)
    first = [feature.name for feature in grown.features].index(names[0])
    binned = bin_rows(list(small.cells(grown)), plan.bins)[[first, 1 - first]]
    coarse, fine = plan.bins[first], plan.bins[1 - first]

    predicted = small.scores(grown)[0]
    read, left = np.full(len(secret), np.nan), tree.left_children()
    boxes = {0: (set(range(coarse.n_codes)) - set(coarse.merged), 0, fine.n_codes)}
    for node, feature in enumerate(tree.feature):
        if node not in boxes:
            continue
        codes, low, high = boxes[node]
        if len(codes) == 1 and node in entries:
            rows = (binned[0] == min(codes)) & (low <= binned[1]) & (binned[1] < high)
            leads = _leads(entries[node][0], high - low)[binned[1, rows] - low]
            read[rows] = np.nan_to_num(read[rows]) + leads
        if feature == first:
            goes_left = set(tree.left_categories.get(node, ()))
            boxes[left[node]] = codes & goes_left, low, high
            boxes[left[node] + 1] = codes - goes_left, low, high
        elif feature >= 0:
            cut = int(np.abs(np.array(fine.thresholds) - tree.value[node]).argmin()) + 1
            boxes[left[node]], boxes[left[node] + 1] = (codes, low, cut), (codes, cut, high)

    cells = np.unique(binned, axis=1, return_inverse=True)[1]
    return read, predicted, np.bincount(cells)[cells] == 1


def _leads(sums: Any, n_bins: int) -> Floats:
    """Of the second class, in each bin of the node. Unused entries are empty, and so sort first."""
    entries = sums[:-N_TOTALS]
    order = np.argsort(entries @ (1, 0.05, 0.05))  # the classes' sums count rows too, more roughly
    rising = entries[order][len(entries) + 1 - n_bins :]
    sums = np.diff([[0, 0, 0], *rising, sums[-N_TOTALS]], axis=0)
    return sums[:, 2] - sums[:, 1]


def _pairs(sample: Sample, model: Any, secret: Any) -> list[list[str]]:
    """Columns of few values that bear on the label, each with the number that has most values."""
    coarse, fine = [], []
    for feature, cells in zip(model.features, sample.cells(model), strict=True):
        _, places, sizes = np.unique(cells, return_inverse=True, return_counts=True)
        if np.isnan(cells).any() or len(sizes) < 2:
            continue
        if len(sizes) <= _MAX_CATEGORIES:
            coarse.append((np.bincount(places, secret) ** 2 @ (1 / sizes), feature.name))
        elif feature.kind != "text":
            fine.append((len(sizes), feature.name))
    if not (coarse and fine):
        raise scoring.NothingToTryError("it needs complete columns of few values and of many")
    return [[name, max(fine)[1]] for _, name in sorted(coarse)[-_MAX_JOBS:]]
