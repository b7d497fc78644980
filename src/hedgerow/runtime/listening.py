"""Real sites, as the coordinator sees them: they dial in, and may drop out and come back."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from hedgerow.data.study import Study
from hedgerow.errors import ConnectionLostError, MissingStudyColumnError, SettingError
from hedgerow.federation.wire import Pipe
from hedgerow.files import PathLike
from hedgerow.protocols.scoring.linked import without_dealer
from hedgerow.runtime.agent import SiteSetup, open_under, score_from
from hedgerow.runtime.audit import AuditLog
from hedgerow.runtime.checkpoint import Checkpoint
from hedgerow.runtime.coordinator import Federation, Run
from hedgerow.runtime.network import Listener
from hedgerow.runtime.policy import MIN_SURVIVORS
from hedgerow.runtime.registry import AnyJob
from hedgerow.runtime.simulation import Simulation
from hedgerow.runtime.site import Site

log = logging.getLogger(__name__)
_MAX_SETBACKS = 5  # lost connections in a row, with no progress between them


class AbsentError(ConnectionLostError):
    """The wait for a site is over."""


class RemoteSites(Federation):
    """`wait` is the seconds that a site has to join, or to come back. If the coordinator is also a
    site, its `own` can run in this process."""

    def __init__(
        self,
        listener: Listener,
        names: Sequence[str],
        audit_log: AuditLog | None,
        wait: float,
        allow_dropouts: bool = False,
        own: Site | None = None,
    ) -> None:
        super().__init__(names)
        self.listener, self._audit_log = listener, audit_log
        self._wait, self._allow_dropouts = wait, allow_dropouts
        self._here = None if own is None else _Hosted(own)
        self._own_names = [own.name] if own else []
        if own:
            self.vaults[own.name] = own.vault

    def close(self) -> None:
        self.listener.close()

    def run(self, job: AnyJob, **options: Any) -> Run:
        is_site = self.listener.roster.coordinating_site is not None
        return super().run(without_dealer(job) if is_site else job, **options)

    def record(self, event: str, attempt: str, **details: Any) -> None:
        if self._audit_log:
            self._audit_log.append(event, attempt, **details)

    def present(self) -> list[str]:
        with suppress(ConnectionLostError):
            self.listener.await_sites(self._dialling(self.names), self._wait)
        present = {*self.listener.connected(), *self._own_names}
        return [name for name in self.names if name in present]

    @contextmanager
    def connect(self, names: Sequence[str], job: AnyJob) -> Iterator[Mapping[str, Pipe]]:
        try:
            pipes = self.listener.pipes(self._dialling(names), self._wait)
        except ConnectionLostError as error:
            raise AbsentError(error.party, str(error)) from None
        with ExitStack() as stack:
            for pipe in pipes.values():
                stack.callback(pipe.close)
            own = (
                stack.enter_context(self._here.connect(self._own_names, job)) if self._here else {}
            )
            yield {name: own[name] if name in own else pipes[name] for name in names}

    def recover(self, lost: ConnectionLostError, checkpoint: Checkpoint) -> None:
        if not isinstance(lost, AbsentError):
            checkpoint.setbacks += 1
            if checkpoint.setbacks > _MAX_SETBACKS:
                raise ConnectionLostError(
                    lost.party, f"{lost} This keeps happening, so the job ends."
                )
            log.warning("%s Waiting up to %g s to go on with it.", lost, self._wait)
            return
        # Without a state, set-up would be repeated, and the difference is the lost site's counts.
        if not (self._allow_dropouts and checkpoint.has_state):
            raise lost
        connected = self.listener.connected()
        survivors = [name for name in checkpoint.sites if name in connected]
        if not MIN_SURVIVORS <= len(survivors) < len(checkpoint.sites):
            reason = f"{lost} Going on without a site needs {MIN_SURVIVORS} others."
            raise ConnectionLostError(lost.party, reason)
        log.warning("%s Going on with %s.", lost, ", ".join(survivors))
        checkpoint.sites = survivors

    def _dialling(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in self._own_names]


class _Hosted(Simulation):
    """A real site on a thread of this process."""

    def __init__(self, site: Site) -> None:
        Federation.__init__(self, [site.name])
        self.sites = {site.name: site}


def own_site(
    table: Any, federation: PathLike, key: PathLike, policy: PathLike | None, study: Study | None
) -> Site:
    """The coordinator's own site. Its operator is the one who asks, so it needs no rules."""
    setup = SiteSetup(table, Path(federation), Path(key), Path(policy) if policy else None)
    site, roster, identity = open_under(study, setup)
    if identity.name not in roster.sites:
        raise SettingError(
            f"A coordinator with a table of its own must also be a site: add {identity.name!r} "
            "under [sites] in every copy of the roster."
        )
    try:
        site.read.checked()  # a bad file should not keep partners waiting
    except MissingStudyColumnError:  # new applicants have no label; training still refuses them
        score_from(site, table, setup)
    if policy is None:
        site.policy = None
    if not site.has_rules:
        site.vault.releases.quotas = None
    return site
