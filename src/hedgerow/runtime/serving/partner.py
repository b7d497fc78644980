"""A partner in a service: it looks ids up, counts them, and reloads its table between requests."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from hedgerow.data.ids import canonical_ids
from hedgerow.data.index import ABSENT, REPEATED, IdIndex
from hedgerow.data.table import fold
from hedgerow.errors import HedgerowError, PolicyError, explained
from hedgerow.federation.channel import SiteChannel
from hedgerow.protocols.scoring import online
from hedgerow.protocols.scoring.joint import REASONS_WEIGHT, JointScoringJob
from hedgerow.protocols.scoring.online import Ask, Found, IdKinds
from hedgerow.protocols.scoring.online_circuits import Prepared, circuit_for
from hedgerow.protocols.vertical.columns import privately
from hedgerow.protocols.vertical.label_led.link import Link
from hedgerow.runtime.admission import Admission
from hedgerow.runtime.serving.tally import Tally
from hedgerow.runtime.sources import LoadedTable
from hedgerow.runtime.storage import MemoryStorage

log = logging.getLogger(__name__)
_WATCH_SECONDS = 0.5


class Partner:
    """`admit` reads the table from its `source`, and holds the job against the site's rules."""

    def __init__(
        self,
        admitted: Admission,
        admit: Callable[[], Admission],
        source: LoadedTable,
        vault: MemoryStorage,
        tally: Tally,
        has_dealer: bool,
    ) -> None:
        assert isinstance(admitted.job, JointScoringJob)
        self._job = job = admitted.job
        self._admit, self._source, self._vault, self._tally = admit, source, vault, tally
        self._circuit = circuit_for(job.part, bool(job.reasons), job.groups or {}, has_dealer)
        self._load(admitted)
        self._is_stale = source.is_stale

    def serve(self, channel: SiteChannel) -> None:
        self._job.check_sites(channel.names)
        link, has_ended = Link(channel, self._job.part.outline.label_site), threading.Event()
        self._circuit.open(link)
        link.send(link.holder, IdKinds.of(self._source.study, self._job.id_columns))
        watcher = threading.Thread(target=self._watch, args=(has_ended,), daemon=True)
        watcher.start()
        try:
            online.serve(self._circuit, link, self._look_up)
        finally:
            has_ended.set()
            watcher.join()  # the site's next job reads the same source

    def _load(self, admitted: Admission) -> None:
        """Columns are encoded over the whole table, as in a batch, and never read again."""
        job, table = self._job, admitted.scope.view(admitted.whole)
        index = IdIndex(canonical_ids(table, job.id_columns))
        keys = job.person_columns or job.id_columns
        people = index.ids if keys == job.id_columns else canonical_ids(table, keys)
        with privately():
            self._loaded = index, people, self._circuit.prepare(table)
        if index.n_repeated:
            log.warning("Ids that repeat in the table count as absent: %d.", index.n_repeated)

    def _watch(self, has_ended: threading.Event) -> None:
        seen = self._source.stamps_read
        while not has_ended.wait(_WATCH_SECONDS):
            if seen == (seen := self._source.file_stamps()):
                continue
            try:
                admitted = self._admit()
                if not self._source.is_stale:
                    self._load(admitted)
                    log.info("Reloaded the table, which has %d rows.", admitted.whole.n_rows)
                self._is_stale = self._source.is_stale
            except Exception as error:  # or it would watch no more, and nobody would know
                is_known = isinstance(error, HedgerowError | OSError | MemoryError)
                reason = explained(error)
                log.warning("The earlier table stays in use. %s", reason, exc_info=not is_known)
                self._is_stale = True

    def _look_up(self, ask: Ask) -> tuple[Found, Prepared]:
        index, people, prepared = self._loaded
        rows = index.find([text for request in ask.requests for text in request])
        spans = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, ask.requests))])]
        # Absent ids count too, or a partner at its cap would still say whom it has.
        capped = _refusals(self._count_ids, ask.requests)
        named = [
            [] if refusal else [fold(people[r] or index.ids[r]) for r in rows[span] if r >= 0]
            for span, refusal in zip(spans, capped, strict=True)
        ]
        too_often = _refusals(partial(self._count_people, ask.with_reasons), named)
        refusals = [first or second for first, second in zip(capped, too_often, strict=True)]
        for span, refusal in zip(spans, refusals, strict=True):
            if refusal:
                rows[span] = ABSENT
        if named:
            n_scored = int(np.count_nonzero(rows >= 0))
            self._tally.add(
                requests=len(named),
                refused=sum(map(bool, refusals)),
                ids=len(rows),
                rows=n_scored,
                with_reasons=n_scored * ask.with_reasons,
            )
        repeated = np.flatnonzero(rows == REPEATED).tolist()
        found = Found((rows >= 0).tolist(), refusals, self._is_stale, repeated)
        return found, prepared[:, rows.clip(0)]

    def _count_ids(self, ids: list[str]) -> None:
        self._vault.charge_scoring(self._job.model, len(ids))

    def _count_people(self, with_reasons: bool, people: list[str]) -> None:
        """Every row counts, since the label holder may send one id many times, with other columns
        of its own."""
        job = self._job
        model = None if job.partners_columns is None else job.part.lineage or job.model
        self._vault.releases.count_scores(people, model, REASONS_WEIGHT if with_reasons else 1)


def _refusals(count: Callable[[list[str]], None], requests: Sequence[list[str]]) -> list[str]:
    """Count each request on disk, or say why not. One write serves all, unless one is refused."""
    try:
        if together := [name for request in requests for name in request]:
            count(together)
    except PolicyError as refusal:
        if len(requests) == 1:
            return [refusal.public]
        return [_refusals(count, [request])[0] for request in requests]
    return [""] * len(requests)
