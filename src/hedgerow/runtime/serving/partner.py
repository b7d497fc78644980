"""A partner in a service: it looks ids up, counts them, and reloads its table between requests."""

import logging
import threading
from collections.abc import Callable
from itertools import accumulate, pairwise

import numpy as np

from hedgerow.data.ids import canonical_ids
from hedgerow.data.index import IdIndex
from hedgerow.data.table import fold
from hedgerow.errors import DataError, HedgerowError, PolicyError, explained
from hedgerow.federation.channel import SiteChannel
from hedgerow.protocols.scoring import online
from hedgerow.protocols.scoring.joint import REASONS_WEIGHT, JointScoringJob
from hedgerow.protocols.scoring.online import Ask, Found
from hedgerow.protocols.scoring.online_circuits import Prepared, circuit_for
from hedgerow.protocols.vertical.columns import privately
from hedgerow.protocols.vertical.label_led.link import Link
from hedgerow.runtime.admission import Admission
from hedgerow.runtime.serving.tally import Tally
from hedgerow.runtime.sources import LoadedTable
from hedgerow.runtime.storage import MemoryStorage

log = logging.getLogger(__name__)
_WATCH_SECONDS = 0.5
_LEAST_KEPT = 0.9  # of its rows, if a file is written over: with fewer, the writer may have died
_CUT_SHORT = (
    "The file was written over, and has lost more than a tenth of its rows. If it is whole, write "
    "it under another name, and then rename it."
)


class Partner:
    """`admit` reads the table from its `source`, and holds the job against the site's rules."""

    def __init__(
        self,
        admitted: Admission,
        admit: Callable[[], Admission],
        source: LoadedTable,
        vault: MemoryStorage,
        tally: Tally,
    ) -> None:
        assert isinstance(admitted.job, JointScoringJob)
        self._job, self._admit, self._source = admitted.job, admit, source
        self._vault, self._tally = vault, tally
        self._circuit = circuit_for(self._job.part, bool(self._job.reasons), self._job.groups or {})
        self._load(admitted)
        self._is_stale = source.is_stale

    def serve(self, channel: SiteChannel) -> None:
        self._job.check_sites(channel.names)
        link, has_ended = Link(channel, self._job.part.outline.label_site), threading.Event()
        self._circuit.open(link)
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
        self._file = self._source.inode
        if index.n_repeated:
            log.warning("Ids that repeat in the table count as absent: %d.", index.n_repeated)

    def _watch(self, has_ended: threading.Event) -> None:
        seen = self._source.stamps_read
        while not has_ended.wait(_WATCH_SECONDS):
            if seen == (seen := self._source.file_stamps()):
                continue
            try:
                admitted, n_rows = self._admit(), len(self._loaded[1])
                if self._source.inode == self._file and (
                    admitted.whole.n_rows < _LEAST_KEPT * n_rows
                ):
                    raise DataError(_CUT_SHORT)
                if not self._source.is_stale:
                    self._load(admitted)
                    log.info("Reloaded the table, which has %d rows.", admitted.whole.n_rows)
                self._is_stale = self._source.is_stale
            except (HedgerowError, OSError, MemoryError) as error:
                log.warning("The earlier table stays in use. %s", explained(error))
                self._is_stale = True

    def _look_up(self, ask: Ask) -> tuple[Found, Prepared]:
        index, people, prepared = self._loaded
        rows = index.find([text for request in ask.requests for text in request])
        spans = [slice(*ends) for ends in pairwise([0, *accumulate(map(len, ask.requests))])]
        named = [
            [fold(people[row] or index.ids[row]) for row in rows[span].tolist() if row >= 0]
            for span in spans
        ]
        refusals = [self._refusal([name for names in named for name in names], ask)] * len(named)
        if len(named) > 1 and refusals[0]:  # one request's refusal must not be another's
            refusals = [self._refusal(names, ask) for names in named]
        for span, refusal in zip(spans, refusals, strict=True):
            if refusal:
                rows[span] = -1
        if named:
            n_scored = int(np.count_nonzero(rows >= 0))
            self._tally.add(
                requests=len(named),
                refused=sum(map(bool, refusals)),
                ids=len(rows),
                rows=n_scored,
                with_reasons=n_scored * ask.with_reasons,
            )
        return Found((rows >= 0).tolist(), refusals, self._is_stale), prepared[:, rows]

    def _refusal(self, people: list[str], ask: Ask) -> str:
        """Count the scores on disk, or say why not. Every row counts, since the label holder may
        send one id many times, with other columns of its own."""
        job = self._job
        if not people:
            return ""
        model = None if job.partners_columns is None else job.part.lineage or job.model
        weight = REASONS_WEIGHT if ask.with_reasons else 1
        try:
            with self._vault.charging(job.model, len(people)):
                self._vault.releases.count_scores(people, model, weight)
        except PolicyError as refusal:
            return refusal.public
        return ""
