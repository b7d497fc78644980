"""Taking leaves of too few rows out of a sealed tree, once their sizes are known.

The sibling of such a leaf takes their parent's place, and the sites route the rows again.
"""

import numpy as np
from numpy.typing import NDArray

from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.messages import Message, require
from hedgerow.models.grower import Growth, Shape
from hedgerow.models.vertical.sealed import Owners, Split, shape_of

OwnTree = tuple[Owners, dict[int, Split]]  # who owns each node, and one site's splits


class SmallNodes(Message):
    nodes: list[int]


def announce_pruning(
    sites: CoordinatorChannel, owners: Owners, growth: Growth, is_small: NDArray[np.bool_]
) -> tuple[Owners, Growth] | None:
    """The pruned tree, if it differs."""
    small = (np.flatnonzero(is_small[1:]) + 1).tolist()
    sites.broadcast(SmallNodes(small))
    if not small:
        return None
    kept, origins = _pruned(owners, growth.shape, set(small))
    return kept, growth.pruned(shape_of(kept), np.array(origins))


def hear_pruning(coordinator: SiteChannel, tree: OwnTree, shape: Shape) -> OwnTree | None:
    small, (owners, splits) = set(coordinator.receive(SmallNodes).nodes), tree
    require(all(0 < node < len(owners) for node in small), "there is no such node")
    if not small:
        return None
    kept, origins = _pruned(owners, shape, small)
    return kept, {n: splits[was] for n, was in enumerate(origins) if kept[n] >= 0 and was in splits}


def _pruned(owners: Owners, shape: Shape, small: set[int]) -> tuple[Owners, list[int]]:
    """The new tree, and the old number of each of its nodes."""
    kept, origins, left = [], [0], shape.left.tolist()

    def large_children(node: int) -> list[int]:
        return [its for its in (left[node], left[node] + 1) if left[node] >= 0 and its not in small]

    for node, was in enumerate(origins):  # which grows as we go
        while len(children := large_children(was)) == 1:
            was = children[0]
        kept.append(owners[was] if children else -1)
        if children:  # a new leaf keeps the topmost node's sums, which cover all its rows
            origins[node] = was
        origins += children
    return kept, origins
