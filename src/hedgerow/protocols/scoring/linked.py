"""Batch prediction with a sealed model, when a site coordinates and so nobody can deal.

The sites match their ids themselves, as in two-party training, and use the service's circuits.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from hedgerow.data.table import Table
from hedgerow.errors import SettingError
from hedgerow.federation.channel import SiteChannel
from hedgerow.federation.job import Job, Vault
from hedgerow.models.contributions import Contributions
from hedgerow.protocols.scoring import label_led
from hedgerow.protocols.scoring.joint import JointScoringJob
from hedgerow.protocols.scoring.online_circuits import MAX_ROWS, Floats, Prepared, circuit_for
from hedgerow.protocols.scoring.regression import LinearScoringJob
from hedgerow.protocols.scoring.sealed import SealedScoringJob
from hedgerow.protocols.vertical.columns import privately
from hedgerow.protocols.vertical.label_led.link import Link

NEEDS_DEALER = (
    "The reasons of sealed trees need a third party. Use a roster that has one as its coordinator, "
    "or leave out the reasons."
)
coordinate = label_led.coordinate


class LinkedSealedJob(SealedScoringJob, kw_only=True, tag="LinkedSealedJob"):
    pass


class LinkedLinearJob(LinearScoringJob, kw_only=True):
    pass


def without_dealer(job: Job) -> Job:
    """The job in a form that needs no third party, if it scores with a sealed model."""
    if type(job) is SealedScoringJob:
        if job.reasons:
            raise SettingError(NEEDS_DEALER)
        return LinkedSealedJob(**msgspec.structs.asdict(job))
    if type(job) is LinearScoringJob and job.outline and not job.outline.protocol:
        return LinkedLinearJob(**msgspec.structs.asdict(job))
    return job


def serve(job: JointScoringJob, table: Table, coordinator: SiteChannel, vault: Vault) -> None:
    batch = _Batch(job)
    label_led.serve_linked(job, table, coordinator, vault, batch.open, batch.explain)


class _Batch:
    batch_rows = MAX_ROWS

    def __init__(self, job: JointScoringJob) -> None:
        self._circuit = circuit_for(job.part, bool(job.reasons), job.groups or {})

    def open(self, link: Link, _part: Any, rows: Table) -> "_Batch":
        with privately():
            self._prepared = self._circuit.prepare(rows)
        self._circuit.open(link)
        return self

    def evaluate(self, rows: slice) -> Prepared:
        return self._circuit.evaluate(self._prepared[:, rows], self._circuit.has_reasons)

    def finish(self, batches: Sequence[Prepared]) -> Floats | None:
        if not self._circuit.part.label:
            return None
        self._totals = np.hstack(batches)
        return self._circuit.scores(self._totals)

    def explain(self, _link: Link, part: Any, rows: Table, scores: Any) -> Contributions | None:
        return self._circuit.contributions(self._totals, scores, rows) if part.label else None
