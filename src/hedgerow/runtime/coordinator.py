"""The coordinator's part in a job, on any transport."""

import logging
import secrets
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, Self

from msgspec.structs import replace

from hedgerow.data.study import Study
from hedgerow.errors import ConnectionLostError, HedgerowError, ProtocolError, escaped, explained
from hedgerow.federation.channel import CoordinatorChannel, Observer
from hedgerow.federation.job import Vault
from hedgerow.federation.wire import Pipe, printable, public_reason
from hedgerow.files import PathLike
from hedgerow.protocols.horizontal.evaluation import EvaluationJob
from hedgerow.runtime import dry_run, inspection
from hedgerow.runtime.checkpoint import Checkpoint
from hedgerow.runtime.messages import Done, Invitation, Saved, describe, job_hash, model_hash
from hedgerow.runtime.registry import AnyJob, TrainingJob, spec_of

log = logging.getLogger(__name__)


@dataclass
class Run:
    """A job's result and its cost, over all attempts and all parties."""

    result: Any = None
    sites: list[str] = field(default_factory=list)  # those that stayed to the end
    seconds: float = 0.0
    bytes_sent: int = 0
    rounds: int = 0
    bytes_from: Counter[str] = field(default_factory=Counter)  # by site, as the coordinator
    bytes_to: Counter[str] = field(default_factory=Counter)  # counts them: relayed ones in both
    notes: list[str] = field(default_factory=list)  # on what disclosure control has changed


class Federation:
    """Sites that jobs can be run on. `hedgerow.simulate` and `hedgerow.listen` make one."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.id_columns: tuple[str, ...] = ()  # if there are any, the federation is vertical
        self.default_protocol: str | None = None  # if it is not "sealed", for vertical jobs
        self.vaults: dict[str, Vault] = {}  # of the sites that this process or its children run
        self.observer: Observer | None = None  # of the coordinator
        self.study: Study | None = None  # the coordinator's copy, for a job's label and schema

    def __repr__(self) -> str:
        return f"<Federation of {', '.join(self.names)}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        pass

    def connect(
        self, names: Sequence[str], job: AnyJob
    ) -> AbstractContextManager[Mapping[str, Pipe]]:
        """A pipe to each of these sites, for one attempt at the job."""
        raise NotImplementedError

    def is_remote(self, site: str) -> bool:
        """Whether what the site keeps is out of this process's reach."""
        return not self.vaults or (site in self.names and site not in self.vaults)

    def present(self) -> list[str]:
        """The sites that could take part now."""
        return self.names

    def recover(self, lost: ConnectionLostError, checkpoint: Checkpoint) -> None:
        """Return once another attempt is worth making, or raise."""
        raise lost

    def record(self, event: str, attempt: str, **details: Any) -> None:
        """Add to the coordinator's audit log, if it keeps one."""

    def run(
        self,
        job: AnyJob,
        *,
        checkpoint: PathLike | None = None,
        resume: bool = False,
        progress: Callable[[int, int], None] | None = None,
        keep: Callable[[Any], None] | None = None,
    ) -> Run:
        """Every party's checkpoint lasts until `keep` has saved the result, and is then deleted."""
        spec_of(job).require_loss(job)
        state = Checkpoint(job, self.names, checkpoint, progress)
        state.begin(resume=resume)
        run = Run()
        while True:
            try:
                with self.connect(state.sites, job) as pipes:
                    sites = CoordinatorChannel(pipes, self.observer)
                    self._attempt(job, sites, state, run)
                    if keep:
                        keep(run.result)
                    state.discard()
                    for wire in sites.wires.values() if spec_of(job).has_site_checkpoints else ():
                        with suppress(HedgerowError):  # a checkpoint left behind does no harm
                            wire.send(Saved())
                run.sites = state.sites
                if len(run.sites) > 1 or sites.floor.binds or isinstance(job, EvaluationJob):
                    for note in run.notes:
                        warnings.warn(escaped(note), stacklevel=3)
                return run
            except BaseException as error:
                try:
                    state.flush()
                except OSError as failure:  # the first error is the one to show
                    log.warning("The latest progress is not kept. %s", explained(failure))
                if not isinstance(error, ConnectionLostError):
                    raise
                self.recover(error, state)

    def check(self, job: TrainingJob) -> dry_run.Findings:
        """Ask each site whether it would take part."""
        present, attempt = self.present(), secrets.token_hex(8)
        self.record("checked", attempt, job=describe(job), job_hash=job_hash(job), sites=self.names)
        invitation = Invitation(job.for_sites(), self.names, attempt, is_dry_run=True)
        with self.connect(present, job) as pipes:
            return dry_run.ask(invitation, CoordinatorChannel(pipes))

    def _attempt(self, job: AnyJob, sites: CoordinatorChannel, state: Checkpoint, run: Run) -> None:
        began, attempt = time.perf_counter(), secrets.token_hex(8)
        traffic = {
            "sent": {name: wire.sent for name, wire in sites.wires.items()},
            "received": {name: wire.received for name, wire in sites.wires.items()},
        }
        self.record(
            "started", attempt, job=describe(job), job_hash=job_hash(job), sites=sites.names
        )
        try:
            sites.broadcast(Invitation(job.for_sites(), sites.names, attempt))
            inspection.coordinate_set_up(job, sites)
            result = spec_of(job).coordinate(job, sites, state)
            inspection.coordinate_settling(job, sites)
            endings = sites.gather(Done)
            run.result = inspection.with_usual(result, endings[sites.names[0]].usual)
            if job.subset and getattr(run.result, "record", None):
                record = replace(run.result.record, subset=job.subset)
                run.result = replace(run.result, record=record)
            digest = model_hash(run.result)
            for name, done in endings.items():
                if done.model_hash != digest:
                    raise ProtocolError(f"Site {name!r} ended with another model.")
                sites.notes += map(printable, done.notes)
            run.notes = list(dict.fromkeys(sites.notes))
        except BaseException as error:
            for wire in sites.wires.values():
                wire.abort(error)
            self.record("failed", attempt, reason=public_reason(error), **traffic)
            raise
        finally:
            run.seconds += time.perf_counter() - began
            run.bytes_sent += sites.bytes_sent
            run.rounds += sites.rounds
            for name, wire in sites.wires.items():
                run.bytes_from[name] += sum(kind["bytes"] for kind in wire.received.values())
                run.bytes_to[name] += sum(kind["bytes"] for kind in wire.sent.values())
        self.record("finished", attempt, model_hash=digest, **traffic)
