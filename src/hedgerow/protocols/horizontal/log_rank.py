"""The log-rank test, from a hidden life table of all the groups together. Sites run this alike."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.query import hidden_sum
from hedgerow.models.chi_squared import ChiSquared
from hedgerow.models.glm.cox import FollowUp
from hedgerow.protocols.horizontal.event_times import LifeTable, Mask, TimeScale, find_life_tables

_MOST_CELLS = 256  # that are cut only for their events
_MOST_CHANGE = 1 / 8  # in the risk set, within a cell
_SINGULAR = 1e-10


def log_rank(
    coordinator: SiteChannel, scale: TimeScale, groups: Sequence[FollowUp], floor: int
) -> ChiSquared | None:
    """Of groups whose times are positions. None if no two are ever at risk together."""
    exits, failed, entries = zip(*groups, strict=True)
    late = None if entries[0] is None else np.concatenate(entries)
    pooled = FollowUp(np.concatenate(exits), np.concatenate(failed), late)
    (life,) = find_life_tables(coordinator, scale, [pooled], floor, _MOST_CELLS, _changes_much)
    own = [
        list(map(life.own_counts, (rows.exits[rows.failed], rows.exits[~rows.failed], rows.late)))
        for rows in groups
    ]
    tables = [
        replace(life, events=events, censored=censored, entering=entering)
        for events, censored, entering in hidden_sum(coordinator, np.array(own), 32)
    ]
    # Of the other rows that come or go in a cell, half do so before an event, unless they are tied.
    cells, n_events = life.events > 0, life.events[life.events > 0]
    earlier, others = (1 - life.ties[cells]) / 2, 1 - 1 / n_events
    at_risk = np.array(
        [
            t.at_start[cells]
            + earlier * ((t.entering - t.censored)[cells] - others * t.events[cells])
            for t in tables
        ]
    )
    at_risk = np.maximum(at_risk, np.array([t.events[cells] for t in tables]) / n_events)
    sizes = at_risk.sum(axis=0)
    shares = at_risk / sizes
    gaps = np.array([t.events.sum() for t in tables]) - shares @ n_events
    # Tied events are drawn without replacement.
    spread = shares * n_events * (1 - life.ties[cells] * (n_events - 1) / np.maximum(sizes - 1, 1))
    values, vectors = np.linalg.eigh(np.diag(spread.sum(axis=1)) - spread @ shares.T)
    kept = values > _SINGULAR * n_events.sum()
    statistic = float(((gaps @ vectors[:, kept]) ** 2 / values[kept]).sum())
    return ChiSquared.of(statistic, int(kept.sum()), digits=5) if kept.any() else None


def _changes_much(life: LifeTable) -> Mask:
    return life.events + life.censored + life.entering > np.maximum(_MOST_CHANGE * life.at_risk, 1)
