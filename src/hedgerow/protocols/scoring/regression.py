"""Joint prediction with a vertical regression, by secure aggregation of the partners' terms.

Each partner rounds its own term of the linear predictor, the same way every time, so that repeats
tell nothing new. It then adds pairwise masks, which cancel in the label holder's sum.

A model that was trained with no third party is scored with none: the two sites match their ids
themselves, and the only partner's rounded term is what a score shows in any case.

For reasons, each partner also sends its groups' terms, rounded in the same way and with no masks.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hedgerow.crypto.keys import derive
from hedgerow.crypto.keystream import Keystream
from hedgerow.data.table import Table
from hedgerow.errors import DataError
from hedgerow.federation.channel import CoordinatorChannel, SiteChannel
from hedgerow.federation.job import Demands, Hooks, Vault
from hedgerow.federation.messages import Array, Message, expect
from hedgerow.federation.wire import MAX_MESSAGE_BYTES
from hedgerow.models.vertical.linear import LinearPart, LinearStructure, score_step
from hedgerow.models.vertical.reasons import Declared, Grouping, group_terms, linear_contributions
from hedgerow.mpc.rings import words
from hedgerow.protocols.scoring import label_led
from hedgerow.protocols.scoring.joint import CoordinatorSession, JointScoringJob, SiteSession
from hedgerow.protocols.vertical.alignment import MAX_IDS, Overlap
from hedgerow.protocols.vertical.columns import privately
from hedgerow.protocols.vertical.job import own_columns
from hedgerow.protocols.vertical.label_led.link import Link

Floats = NDArray[np.float64]
_LARGEST_TERM = 2.0**50  # steps; this leaves room to add up a thousand sites' terms


class MaskedTerms(Message):
    steps: Array


class GroupTerms(Message):
    """A partner's reasons."""

    groups: Grouping
    steps: Array  # (groups, rows)

    @classmethod
    def of(cls, part: LinearPart, declared: Declared, rows: Table) -> "GroupTerms":
        with privately():
            groups, terms = group_terms(part, declared, rows)
        return cls(groups, _in_steps(part, terms))

    def read(self, part: LinearPart, n_rows: int) -> tuple[Grouping, Floats]:
        """At the label holder."""
        steps = expect(self.steps, np.uint64, len(self.groups.names), n_rows)
        return self.groups, steps.view(np.int64).astype(float) * _step(part)


class LinearScoringJob(JointScoringJob, kw_only=True):
    PART = LinearPart

    outline: LinearStructure | None = None
    part: LinearPart | None = None

    @property
    def partners_columns(self) -> int | None:
        assert self.part is not None
        counts, holder = self.part.outline.n_features, self.part.outline.label_holder
        is_exposed = not self.part.label and self.part.design.width > 0
        own = counts[self.part.outline.sites.index(self.part.site)]
        return (own if self.reasons else sum(counts) - counts[holder]) if is_exposed else None

    def demands(self, columns: Sequence[str]) -> Demands:
        assert self.part is not None
        outline, used = self.part.outline, self.used_columns(columns)
        used += own_columns(self.part, columns, *self.part.head.other_columns)
        return Demands(
            "predict",
            list(dict.fromkeys(used)),
            model=outline.settings.model,
            strategy=outline.protocol.name if outline.protocol else "sealed",
            shows_columns=self.shows_columns,
            shows_reasons=self.shows_reasons,
        )


def coordinate(job: LinearScoringJob, sites: CoordinatorChannel, hooks: Hooks) -> Overlap:
    assert job.outline is not None
    if job.outline.protocol:
        return label_led.coordinate(job, sites, hooks)
    relay = _Relay(sites)
    return CoordinatorSession(job, sites, hooks, lambda: relay, lambda _: relay.finish([])).run()


def serve(job: LinearScoringJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    assert job.part is not None
    holder = job.part.outline.label_site
    partners = [site for site in job.part.outline.sites if site != holder]

    def explain(link: Link | None, part: LinearPart, rows: Table, scores: Any) -> Any:
        if not part.label:
            own = GroupTerms.of(part, job.groups or {}, rows)
            if link:
                return link.send(holder, own)
            coordinator.exchange({holder: own}, GroupTerms, senders=[])
            return None
        if link:
            heard = {partners[0]: link.receive(partners[0], GroupTerms)}
        else:
            heard = coordinator.exchange({}, GroupTerms, partners, MAX_MESSAGE_BYTES)
        theirs = [heard[site].read(part, rows.n_rows) for site in partners]
        return linear_contributions(part, rows, theirs, scores)

    if job.part.outline.protocol:
        label_led.serve_linked(job, table, coordinator, vault, _LinkedSum, explain)
    else:
        circuit = partial(_MaskedSum, coordinator)
        SiteSession(job, table, coordinator, vault, circuit, partial(explain, None)).run()


def masked_terms(
    channel: SiteChannel, part: LinearPart, terms: Floats, context: bytes
) -> NDArray[np.uint64]:
    """A partner's rounded terms, under masks that cancel the other partners'. `context` must be
    new each time, and the same at them all."""
    masked, name = _in_steps(part, terms), channel.name
    for peer in part.outline.sites:
        if peer not in (name, part.outline.label_site):
            key = derive(channel.pair_secret(peer), "partners' terms", context)
            mask = Keystream(key).draw(masked.shape)
            masked += mask if peer < name else -mask
    return masked


def _step(part: LinearPart) -> float:
    return score_step(part.outline.unit, len(part.outline.sites))


def _in_steps(part: LinearPart, terms: Floats) -> NDArray[np.uint64]:
    multiple = part.coarseness or 1
    steps = np.rint(terms / _step(part) / multiple) * multiple
    if not np.abs(steps).max(initial=0) < _LARGEST_TERM:
        raise DataError("A row's values are too far beyond those that the model was trained on.")
    return words(steps)


class _MaskedSum:
    """A site's circuit."""

    batch_rows = MAX_IDS  # all at once

    def __init__(self, channel: SiteChannel, part: LinearPart, rows: Table) -> None:
        self._channel, self._part, self._holder = channel, part, part.outline.label_site
        self._partners = [site for site in part.outline.sites if site != self._holder]
        self._step = _step(part)
        with privately():
            self._terms = part.scores(rows)

    def evaluate(self, rows: slice) -> Floats:
        return self._terms[:, rows]

    def finish(self, batches: Sequence[Floats]) -> Floats | None:
        channel, own, context = self._channel, np.hstack(batches), self._channel.common_key()
        if not self._part.label:
            message = MaskedTerms(masked_terms(channel, self._part, own, context))
            channel.exchange({self._holder: message}, MaskedTerms, senders=[])
            return None
        total = np.zeros(own.shape, np.uint64)
        for sent in channel.exchange({}, MaskedTerms, self._partners, MAX_MESSAGE_BYTES).values():
            total += expect(sent.steps, np.uint64, *own.shape)
        return own + total.view(np.int64) * self._step


class _LinkedSum(_MaskedSum):
    """A site's circuit with no third party. One partner has no masks to add."""

    def __init__(self, link: Link, part: LinearPart, rows: Table) -> None:
        super().__init__(link.coordinator, part, rows)
        self._link = link

    def finish(self, batches: Sequence[Floats]) -> Floats | None:
        own = np.hstack(batches)
        if not self._part.label:
            self._link.send(self._holder, MaskedTerms(_in_steps(self._part, own)))
            return None
        steps = self._link.receive(self._partners[0], MaskedTerms).steps
        return own + expect(steps, np.uint64, *own.shape).view(np.int64) * self._step


class _Relay:
    """The coordinator's circuit: it carries the masked terms."""

    batch_rows = MAX_IDS

    def __init__(self, sites: CoordinatorChannel) -> None:
        self._sites = sites

    def evaluate(self, rows: slice) -> NDArray[Any]:
        return np.empty(0)

    def finish(self, batches: Sequence[NDArray[Any]]) -> None:
        self._sites.relay(MAX_MESSAGE_BYTES)
