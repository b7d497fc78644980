"""Shapley values of a vertical model, in a form that the sites can work out without opening it.

The players are the label holder's columns and each partner's groups of columns. For trees, whether
a row follows a group's splits on a path is a bit that only its partner has, and `trees.shapley`
gives every player's value as a polynomial in such bits. Each of its monomials is a *term*:

    values[output, player] = constant + sum over the output's terms of  bit * word[player]

A term's bit is the AND of one from each partner, and the label holder has the words. So reasons
are the same inner product as a score, with a word for each player.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.table import Table, fold
from hedgerow.errors import ProtocolError, SettingError
from hedgerow.models.contributions import Contributions, adding_up, linear_terms
from hedgerow.models.trees.shapley import Flags, Floats, Games, Indices, Paths, joined
from hedgerow.models.trees.tree import Tree
from hedgerow.models.vertical.label_led import LabelLedOutline
from hedgerow.models.vertical.linear import LinearPart
from hedgerow.models.vertical.sealed import EnsembleStructure, Part, Split

Declared = Mapping[str, Sequence[str]]  # a study's groups, each with its columns
Words = NDArray[np.uint64]
FEWEST_COLUMNS = 3  # in a group, whose contribution would otherwise all but show them
MAX_GROUPS = 64
WEIGHT_BITS = 24  # after the point, of what multiplies a sealed model's leaves
_MAX_GAMES = 1 << 20
_BATCH_WORDS = 1 << 21


class Grouping(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A partner's groups. For trees, `splits` has the group of each of its splits, in order."""

    names: Annotated[
        list[Annotated[str, msgspec.Meta(max_length=20_000)]],
        msgspec.Meta(max_length=MAX_GROUPS + 1),
    ]
    splits: list[Annotated[int, msgspec.Meta(ge=0, le=MAX_GROUPS)]] = []

    def unnamed(self) -> "Grouping":
        """For any party but the label holder."""
        return Grouping([""] * len(self.names), self.splits)


def fewest_columns(outline: Any) -> int:
    """Behind a score or a group's contribution. Each output is an equation in those columns, so
    there must be twice as many of them."""
    return max(FEWEST_COLUMNS, 2 * getattr(outline, "n_outputs", 1))


def grouping(part: Part, declared: Declared) -> Grouping:
    """A partner's, from its study."""
    features = [splits[node].feature for splits in part.splits for node in sorted(splits)]
    names, groups = _groups(part, declared, features)
    return Grouping(names, [groups[feature] for feature in features])


def group_terms(part: LinearPart, declared: Declared, table: Table) -> tuple[Grouping, Floats]:
    """A partner's groups in a regression, and their (groups, rows) contributions."""
    _, terms = linear_terms(part.design, part.head, table, part.means or None)
    used = zip(part.design.columns, part.head.coefficients[0], strict=True)
    features = [part.features.index(feature) for (feature, _), slope in used if slope]
    names, groups = _groups(part, declared, features)
    sums = np.zeros((len(names), table.n_rows))
    for feature, group in groups.items():
        sums[group] += terms[:, 0, feature]
    return Grouping(names), sums


def _groups(part: Any, declared: Declared, used: Sequence[int]) -> tuple[list[str], dict[int, int]]:
    """The groups' names, and the group of each feature that the model uses.

    Columns in no group go by the site's name. A group with too few of the part's `distinct`
    columns joins the next smallest, and their name says so.
    """
    listed = {fold(column): name for name, columns in declared.items() for column in columns}
    members: dict[str, set[int]] = {}
    for feature in sorted(set(used)):
        name = listed.get(fold(part.features[feature].name))
        members.setdefault(f"{part.site}.{name}" if name else part.site, set()).add(feature)

    def size(name: str) -> int:
        return len(members[name] & set(used if part.distinct is msgspec.UNSET else part.distinct))

    while len(members) > 1 and min(map(size, members)) < fewest_columns(part.outline):
        pair = sorted(sorted(sorted(members), key=size)[:2])
        members[" + ".join(pair)] = members.pop(pair[0]) | members.pop(pair[1])
    names = sorted(members)  # or their order would be that of the columns
    groups = {feature: at for at, name in enumerate(names) for feature in members[name]}
    return names if len(names) != 1 else [part.site], groups


def linear_contributions(
    part: LinearPart, table: Table, theirs: Sequence[tuple[Grouping, Floats]], scores: Floats
) -> Contributions:
    """At the label holder of a regression, from the partners' `group_terms`."""
    names, own = linear_terms(part.design, part.head, table, part.means or None)
    names += [name for groups, _ in theirs for name in groups.names]
    values = np.concatenate([own, *(terms.T[:, None] for _, terms in theirs)], axis=2)
    offset = part.head.offset
    offsets = {offset: part.design.offsets(table, offset)} if offset else {}
    return adding_up(names, values, offsets, scores)


class ReasonTerms:
    """The terms of a model of trees, which every party knows, and one site's factors of them.

    `n_columns` is the label holder's number of features, and only it needs the nodes' `sizes`.
    `encoded` is always a site's encoded features.

    Attributes:
        outputs: Each term's.
        on_path: (sites, terms): whether the site has a part in the term's bit.
        leaf_shares: In a sealed model, this site's share of the leaf that scales each term.
    """

    def __init__(
        self,
        outline: EnsembleStructure,
        groupings: Mapping[str, Grouping],
        n_columns: int,
        part: Part | None = None,
        sizes: Sequence[Sequence[int]] = (),
    ) -> None:
        self._outline, self._part, self._n_columns = outline, part, n_columns
        trees = [
            _own_view(owners, part.splits[number] if part else {}, part)
            for number, owners in enumerate(outline.trees)
        ]
        owners, self._groups = joined(outline.trees, np.int64), list[str]()
        players = joined([tree.feature for tree in trees], np.int64) * bool(part and part.label)
        for number, site in enumerate(outline.sites):
            if number == outline.label_holder:
                continue
            groups = groupings.get(site, Grouping([]))
            fits = max(groups.splits, default=-1) < len(groups.names) <= len(groups.splits)
            if not fits or len(groups.splits) != np.sum(owners == number):
                raise ProtocolError(f"The groups of site {site!r} do not fit the model.")
            players[owners == number] = n_columns + len(self._groups) + np.array(groups.splits, int)
            self._groups += groups.names
        self.n_lanes = n_columns + len(self._groups)
        self._paths = paths = Paths(trees, len(part.features) if part else 0, players)

        leaves = np.zeros(len(owners), np.uint64)
        leaves[paths.leaves] = joined(part.leaf_shares, np.uint64) if part else 0
        games, edges = self._monomials()
        if isinstance(outline, LabelLedOutline):  # the label holder has the leaves
            self._games, edges = self._merged(games, edges, leaves.view(np.int64))
            trees_of = paths.tree_of[np.array([term[0] for term in edges], int)]
        else:
            numbers = np.arange(len(edges) + 1)
            factors = np.full(len(edges), 2.0**WEIGHT_BITS)
            self._games = Games(games[0], games[1], numbers, numbers[:-1], factors)
            self.leaf_shares, trees_of = leaves[games[0]], paths.tree_of[games[0]]
        self.n_terms, self.outputs = len(edges), trees_of % outline.n_outputs
        self._edges = np.zeros((self.n_terms, max(map(len, edges), default=0)), np.int64)
        for out, term in zip(self._edges, edges, strict=True):  # the rest are a root
            out[: len(term)] = term
        edge_owners = np.where(paths.parents < 0, -1, owners[paths.parents])[self._edges]
        self.on_path = np.array([(edge_owners == n).any(1) for n in range(len(outline.sites))])
        self.batch_rows = max(1, _BATCH_WORDS // max(len(owners), self.n_terms * self.n_lanes))
        if part and part.label:
            if list(map(len, sizes)) != list(map(len, outline.trees)):
                raise ProtocolError("The nodes' sizes do not fit the model.")
            self._shares = paths.shares(joined(sizes, float))

    def bits(self, encoded: Sequence[NDArray[Any]], rows: slice) -> Flags:
        """A partner's, as (terms, rows)."""
        return np.asarray(self._paths.follows(encoded, rows)[self._edges].all(axis=1))

    def words(self, encoded: Sequence[NDArray[Any]], rows: slice) -> tuple[Words, Words]:
        """The label holder's (terms, rows, players) words and (outputs, rows, players) constants.

        They have a score's bits after the point. In a sealed model they have `WEIGHT_BITS`, and
        are yet to be multiplied by the terms' leaves; the constants are then zero.
        """
        out = np.zeros(
            (self.n_terms + self._outline.n_outputs, self.n_lanes, rows.stop - rows.start)
        )
        follows = self._paths.follows(encoded, rows)
        self._paths.shapley(self._games, self._shares, follows, self._n_columns, out)
        words = np.rint(out, out=out).transpose(0, 2, 1).astype(np.int64, order="C").view(np.uint64)
        return words[: self.n_terms], words[self.n_terms :]

    def contributions(self, totals: Indices, scores: Floats, table: Table) -> Contributions:
        """At the label holder, from (outputs, rows, players) totals with a score's bits after the
        point, and the rows' (outputs, rows) scores with their offsets."""
        assert self._part and self._part.label
        label = self._part.label
        values: Floats = totals.transpose(1, 0, 2).astype(float) * (
            label.scale * 2.0**-self._outline.score_bits
        )
        names = [*(feature.name for feature in self._part.features), *self._groups]
        offsets = {o.column: label.offsets(table) + o.centre} if (o := label.offset) else {}
        return adding_up(names, values, offsets, scores)

    def _monomials(self) -> tuple[Indices, list[tuple[int, ...]]]:
        """The games' leaves and monomials; and for each, the lowest edges of its groups."""
        paths, players = self._paths, self._paths.players.tolist()
        lowest: list[dict[int, int]] = []  # above each node, by group
        for node, parent in enumerate(paths.parents.tolist()):
            own = {players[node]: node} if players[node] >= self._n_columns else {}
            lowest.append({} if parent < 0 else lowest[parent] | own)
        by_leaf = {n: sorted(lowest[n].values(), reverse=True) for n in paths.leaves.tolist()}
        if sum(1 << len(edges) for edges in by_leaf.values()) > _MAX_GAMES:
            raise SettingError(
                "Reasons for so many groups, in trees so large, would be too costly. Declare fewer "
                "groups, or train fewer or shallower trees."
            )
        games = [(leaf, m) for leaf, edges in by_leaf.items() for m in range(1 << len(edges))]
        edges = [tuple(e for k, e in enumerate(by_leaf[leaf]) if m >> k & 1) for leaf, m in games]
        return np.array(games, np.int64).T.copy(), edges

    def _merged(
        self, games: Indices, edges: list[tuple[int, ...]], leaves: Indices
    ) -> tuple[Games, list[tuple[int, ...]]]:
        """Leaves share their terms, and a right edge's bit is the bit above less the left edge's.
        With a partner as a whole, that leaves one term for each of its splits."""
        paths, terms = self._paths, dict[tuple[int, ...], int]()

        @cache
        def expand(term: tuple[int, ...]) -> list[tuple[int, int]]:
            """Terms' numbers, or -1 for the constant, and their signs."""
            if not term or paths.left[paths.parents[term[0]]] == term[0]:
                return [(terms.setdefault(term, len(terms)) if term else -1, 1)]
            earlier = int(paths.earlier[term[0]])
            above = [*term[1:], earlier] if paths.parents[earlier] >= 0 else term[1:]
            ((left, _),) = expand((term[0] - 1, *term[1:]))
            return [*expand(tuple(sorted(above, reverse=True))), (left, -1)]

        expanded = list(map(expand, edges))
        lengths = list(map(len, expanded))
        totals, signs = np.array([pair for pairs in expanded for pair in pairs]).T
        leaf = games[0].repeat(lengths)
        constants = len(terms) + paths.tree_of[leaf] % self._outline.n_outputs
        totals, factors = (
            np.where(totals < 0, constants, totals),
            signs * leaves[leaf].astype(float),
        )
        return Games(games[0], games[1], np.cumsum([0, *lengths]), totals, factors), list(terms)


def _own_view(owners: Sequence[int], splits: Mapping[int, Split], part: Part | None) -> Tree:
    """A tree with this site's splits. The others are on a feature that it lacks."""
    foreign, leaf = Split(len(part.features) if part else 0, False), Split(-1, False)
    nodes = [splits.get(n, leaf if owner < 0 else foreign) for n, owner in enumerate(owners)]
    return Tree(
        [split.feature for split in nodes],
        [split.threshold for split in nodes],
        [split.missing_left for split in nodes],
        {n: s.left_categories for n, s in splits.items() if s.left_categories is not None},
    )
