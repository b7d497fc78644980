"""Scoring on request: one job that stays open, and answers the label holder a few rows at a time.

The job is admitted as its model's batch scoring is, once. After that, for each batch of requests:

1. The label holder sends the ids in the clear, inside its encrypted link.
2. Each partner looks them up, counts them against its caps, and says which it has.
3. The sites evaluate the rows that all have, in `online_circuits`. No score needs a dealer, so the
   label holder may coordinate, whoever did in training.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Literal, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from hedgerow.data.study import Study
from hedgerow.data.table import fold
from hedgerow.errors import DataError
from hedgerow.federation.channel import CoordinatorChannel
from hedgerow.federation.job import Hooks, Job
from hedgerow.federation.messages import Message, require
from hedgerow.federation.wire import printable
from hedgerow.mpc.engine import DealerEngine
from hedgerow.protocols.scoring.joint import NodeSizes
from hedgerow.protocols.scoring.label_led import LabelLedScoringJob
from hedgerow.protocols.scoring.online_circuits import (
    MAX_ROWS,
    Deal,
    DealtScores,
    OnlineCircuit,
    Prepared,
)
from hedgerow.protocols.scoring.regression import LinearScoringJob
from hedgerow.protocols.scoring.sealed import SealedReasons, SealedScoringJob
from hedgerow.protocols.vertical.label_led.link import Link, relay

MAX_ID_LETTERS = 1000
Id = Annotated[str, msgspec.Meta(max_length=MAX_ID_LETTERS)]
Flags = NDArray[np.bool_]


class ServingJob(Job, kw_only=True):
    scoring: SealedScoringJob | LinearScoringJob | LabelLedScoringJob

    def for_sites(self) -> Self:
        return msgspec.structs.replace(self, scoring=self.scoring.for_sites())


class IdKinds(Message):
    """What a site's study says that each id column holds."""

    kinds: list[Literal["phone", "email", "code", "plain text"]]

    @classmethod
    def of(cls, study: Study | None, columns: Sequence[str]) -> Self:
        declared = {fold(name): own.kind for name, own in study.ids.items()} if study else {}
        return cls([declared.get(fold(name), "plain text") for name in columns])

    def require_at_partners(self, link: Link) -> None:
        for site in link.partners:
            if (theirs := link.receive(site, IdKinds)) != self:
                raise DataError(
                    f"Site {site!r} reads ids as {', '.join(theirs.kinds)}, and the label holder "
                    f"as {', '.join(self.kinds)}, so its customers would pass for absent. Give "
                    "both a --study with the same [ids]."
                )


class Ask(Message):
    """With no requests, it only shows that the link is alive."""

    requests: Annotated[list[list[Id]], msgspec.Meta(max_length=MAX_ROWS)]
    with_reasons: bool = False


class Found(Message):
    """A request that is refused has a reason, and none of its rows are found."""

    rows: list[bool]
    refusals: list[str]
    is_stale: bool = False  # the table's file has changed, and cannot be used
    repeated: Sequence[int] = ()  # the rows whose id the site has more than once


class Stop(Message):
    """From the label holder, to the partners and then the coordinator."""


class Answers(NamedTuple):
    found: Flags
    totals: Prepared  # of the rows that were found, as the circuit gives them
    refusals: list[str]
    stale_sites: list[str]
    repeated: list[tuple[str, int]]  # sites and rows


def coordinate(job: ServingJob, sites: CoordinatorChannel, hooks: Hooks) -> None:
    """It relays, and deals for sealed trees: their reasons, and several partners' scores."""
    scoring, outline = job.scoring, job.scoring.outline
    scoring.check_sites(sites.names)
    assert outline is not None
    if not (isinstance(scoring, SealedScoringJob) and scoring.outline):
        if scoring.sizes:
            sites.tell(outline.label_site, NodeSizes(scoring.sizes))
        relay(sites, outline.label_site, hooks, Stop)
        return
    engine, reasons, scores = partial(DealerEngine, sites, outline.sites), None, None
    if scoring.reasons:
        reasons = SealedReasons(engine(), scoring.outline, sizes=scoring.sizes or [])
    while isinstance(order := relay(sites, outline.label_site, hooks, Stop, Deal), Deal):
        if order.is_for_reasons:
            require(reasons, "reasons were not agreed to")
            assert reasons
            reasons.totals([], order.n_rows)
        else:
            scores = scores or DealtScores(engine(), scoring.outline)
            scores.totals([], order.n_rows)


def serve(
    circuit: OnlineCircuit, link: Link, look_up: Callable[[Ask], tuple[Found, Prepared]]
) -> None:
    """A partner's side. `look_up` gives its inputs for every row asked about, found or not."""
    while isinstance(ask := link.receive(link.holder, Ask, Stop), Ask):
        require(sum(map(len, ask.requests)) <= MAX_ROWS, "a request has too many rows")
        require(circuit.has_reasons or not ask.with_reasons, "reasons were not agreed to")
        found, prepared = look_up(ask)
        link.send(link.holder, found)
        rows = np.array(found.rows, bool)
        if len(link.partners) > 1 and rows.size:
            rows &= _rows_of(link.receive(link.holder, Found), ask)
        if rows.any():
            circuit.evaluate(prepared[:, rows], ask.with_reasons)


def ask(circuit: OnlineCircuit, link: Link, asked: Ask, prepared: Prepared) -> Answers:
    """The label holder's side of one batch."""
    link.broadcast(asked)
    replies = {site: link.receive(site, Found) for site in link.partners}
    rows = np.logical_and.reduce([_rows_of(reply, asked) for reply in replies.values()])
    if len(replies) > 1 and rows.size:
        link.broadcast(Found(rows.tolist(), [""] * len(asked.requests)))
    totals = circuit.evaluate(prepared[:, rows], asked.with_reasons) if rows.any() else np.empty(0)
    by_request = zip(*(reply.refusals for reply in replies.values()), strict=True)
    refusals = [_attributed(link.partners, reasons) for reasons in by_request]
    stale = [site for site, reply in replies.items() if reply.is_stale]
    repeated = [(site, row) for site, reply in replies.items() for row in reply.repeated]
    return Answers(rows, totals, refusals, stale, repeated)


def stop(link: Link) -> None:
    link.broadcast(Stop())
    link.coordinator.send(Stop())


def _rows_of(found: Found, asked: Ask) -> Flags:
    sizes = len(asked.requests), sum(map(len, asked.requests))
    require((len(found.refusals), len(found.rows)) == sizes, "a reply is for other rows")
    return np.array(found.rows, bool)


def _attributed(sites: Sequence[str], reasons: Sequence[str]) -> str:
    pairs = zip(sites, reasons, strict=True)
    return " ".join(f"Site {site!r}: {printable(reason)}" for site, reason in pairs if reason)
