"""The end of a vertical scorecard's training: each site learns the points of its own bins.

The sites hold additive shares of each stump's two leaves. They open the difference of the leaves to
the stump's owner, and the sum of all left leaves to the label holder. That is what a site learns of
a vertical regression: its own columns' coefficients.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from hedgerow.data.table import Table
from hedgerow.errors import PolicyError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Hooks, Vault
from hedgerow.federation.messages import Array, Message, expect, require
from hedgerow.models.vertical.label_led import LabelLedOutline, LabelLedPart
from hedgerow.models.vertical.sealed import Part, part_name
from hedgerow.protocols.vertical.job import VerticalJob, own_part

log = logging.getLogger(__name__)
Side = Callable[..., Any]


class GapShares(Message):
    """For each of the addressee's stumps, then for the left leaves."""

    words: Array


def with_points(coordinate: Side, serve: Side) -> tuple[Side, Side]:
    """A protocol's two sides, which end with that exchange if the job is a scorecard."""

    def coordinate_and_relay(job: VerticalJob, sites: CoordinatorChannel, hooks: Hooks) -> Any:
        summary = coordinate(job, sites, hooks)
        if _is_scorecard(job):
            sites.relay()
        return summary

    def serve_and_open(job: VerticalJob, table: Table, channel: SiteChannel, vault: Vault) -> Any:
        outline = serve(job, table, channel, vault)
        if _is_scorecard(job):
            kind = LabelLedPart if isinstance(outline, LabelLedOutline) else Part
            part = own_part(vault, outline.name, kind)
            vault.put(part_name(outline.name), replace(part, gaps=_open_gaps(part, channel)))
            log.info(
                "`hedgerow summary` prints this site's points from %s.", part_name(outline.name)
            )
        return outline

    return coordinate_and_relay, serve_and_open


def count_stumps(job: VerticalJob, common: Table, vault: Vault) -> None:
    """Before training. A site learns the points of each of its stumps, and knows their rows. Like a
    regression's coefficients, those are equations in the labels."""
    if not _is_scorecard(job):
        return
    model, wanted, n_people = "scorecard", job.settings.n_estimators, len(np.unique(common.units))
    identity = model, replace(job.settings, n_estimators=1), job.roles.label, job.roles.drop
    if wanted > (left := vault.releases.parameters_left(model, identity, n_people)):
        raise PolicyError(
            "Its policy refuses the job. Many points would show a partner the labels, so these "
            f"rows leave room for {max(left, 0):.0f} trees, after any other scorecards. Grow no "
            "more (--trees); a lower min_rows_per_parameter would permit this job."
        )
    vault.releases.count_parameters(model, identity, wanted, n_people)


def _is_scorecard(job: VerticalJob) -> bool:
    return bool(getattr(job.settings, "points", None))


def _open_gaps(part: Part, channel: SiteChannel) -> list[float]:
    outline, label = part.outline, part.label
    require(all(len(tree) <= 3 for tree in outline.trees), "a scorecard's trees are stumps")
    require(not label or (label.target.task, label.scale) == ("binary", 1), "it needs two classes")
    left, right = (
        np.array([(own[0], own[-1]) for own in part.leaf_shares], np.uint64).reshape(-1, 2).T
    )
    owners = np.array([tree[0] for tree in outline.trees])
    shares = {
        site: np.append(
            (right - left)[owners == n], left.sum() * np.uint64(n == outline.label_holder)
        )
        for n, site in enumerate(outline.sites)
    }
    total = shares.pop(part.site)
    outgoing = {site: GapShares(words.view(np.int64)) for site, words in shares.items()}
    for received in channel.exchange(outgoing, GapShares, shares).values():
        total += expect(received.words, np.int64, len(total)).view(np.uint64)
    gaps = total.view(np.int64) / 2**outline.score_bits
    gaps[-1] += label.base[0] if label else 0
    return gaps.tolist()
