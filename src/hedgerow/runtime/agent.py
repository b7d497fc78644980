"""A real site: how it is set up from its own files, and how it serves one job after another."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, NoReturn, Protocol

import msgspec

from hedgerow.crypto.keys import site_secret
from hedgerow.data.source import ReadOptions, declared
from hedgerow.data.study import Study
from hedgerow.errors import (
    ConnectionLostError,
    HedgerowError,
    ProtocolError,
    SettingError,
    explained,
)
from hedgerow.federation.wire import Pipe
from hedgerow.privacy.randomising import usual_answers
from hedgerow.runtime.api import usual_audit_log
from hedgerow.runtime.audit import AuditLog, RollbackGuard
from hedgerow.runtime.cluster.table import cluster_table
from hedgerow.runtime.identity import Identity
from hedgerow.runtime.messages import Invitation
from hedgerow.runtime.network import dial
from hedgerow.runtime.policy import Policy
from hedgerow.runtime.roster import Roster
from hedgerow.runtime.site import Site
from hedgerow.runtime.sources import LoadedTable
from hedgerow.runtime.storage import FolderStorage, TrustedModels, usual_ledger

log = logging.getLogger(__name__)
LOG_FORMAT, LOG_TIME_FORMAT = "%(asctime)s %(message)s", "%Y-%m-%d %X"
NO_STUDY = (
    "A site needs a study, which says what its columns may be used for. Give --study FILE, which "
    "`hedgerow schema` drafts. The shortest are --label COLUMN and, for a vertical site, "
    "--id COLUMN."
)
_DIAL_SECONDS = 60
_PAUSE_SECONDS = 0.1  # so that a coordinator which only sends nonsense cannot make the site spin


@dataclass(frozen=True)
class SiteSetup:
    """All that a site's operator chooses, on any transport. No job has a say in it."""

    file: Path
    federation: Path
    key: Path
    policy: Path | None = None
    out: Path | None = None
    dask: str | None = None  # the address of the site's own scheduler
    study: Path | None = None
    label: tuple[str, ...] = ()  # with `id`, in place of a study's file
    id: tuple[str, ...] = ()
    read: ReadOptions = field(default_factory=ReadOptions)

    @property
    def has_study(self) -> bool:
        return bool(self.study or self.label or self.id)

    def load_study(self) -> Study:
        if not self.has_study:
            raise SettingError(NO_STUDY)
        if self.study and (self.label or self.id):
            raise SettingError("--label and --id stand for a study. With --study, name them there.")
        return Study.of(self.study) if self.study else Study(label=self.label, id=self.id)


def open_site(
    setup: SiteSetup,
    approve: Callable[[Invitation], bool] | None = None,
    ask: Callable[[str], bool] | None = None,
) -> tuple[Site, Roster, Identity]:
    """The site with its study, policy, vault and audit log. If there is an operator, `approve`
    asks about a job, and `ask` about rows that are nearly those of an earlier one."""
    opened = open_under(setup.load_study(), setup, approve)
    if ask:
        opened[0].vault.releases.ask = ask
    return opened


def open_for_scoring(setup: SiteSetup, *prompts: Any) -> tuple[Site, Roster, Identity]:
    """`open_site`, for a roster whose coordinator may only score."""
    site, roster, identity = open_site(setup, *prompts)
    assert site.policy
    actions = tuple(action for action in site.policy.actions if action in ("predict", "serve"))
    site.policy = msgspec.structs.replace(site.policy, actions=actions)
    return site, roster, identity


def score_from(site: Site, file: Path, setup: SiteSetup) -> None:
    """Jobs that score then read this file, as the site's other jobs read its table."""
    source, answers = declared(file, setup.read), usual_answers(setup.key)
    site.scoring = LoadedTable(source, site.policy, answers, site.read.study)
    site.scoring.keeps_last = site.scoring.is_partial = True


def open_under(
    study: Study | None, setup: SiteSetup, approve: Callable[[Invitation], bool] | None = None
) -> tuple[Site, Roster, Identity]:
    roster, identity = Roster.load(setup.federation), Identity.load(setup.key)
    policy = Policy.load(setup.policy) if setup.policy else Policy()
    if policy.approve_each_job and approve is None:
        raise SettingError("approve_each_job needs a terminal to ask at, and there is none.")
    folder = setup.out or setup.key.with_suffix(".models")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    source = declared(setup.file, setup.read)
    table = cluster_table(source, policy, setup.dask, study) or LoadedTable(
        source, policy, usual_answers(setup.key), study
    )
    table.keeps_last = not setup.dask
    vault = FolderStorage(folder, policy, usual_ledger(setup.key))
    audit_log = AuditLog(usual_audit_log(setup.key), identity)
    site = Site(
        identity.name,
        identity.key,
        roster.keys,
        table,
        policy,
        approve or Site.approve,
        recorder(RollbackGuard(audit_log, vault.ledger, vault.releases, table.answers)),
        vault=vault,
        coordinating_site=roster.coordinating_site,
        secret=site_secret(identity.key),
        models=TrustedModels(folder),
    )
    return site, roster, identity


class Server(Protocol):
    def serve(self, pipe: Pipe) -> None: ...


def serve_forever(site: Server, roster: Roster, identity: Identity) -> NoReturn:
    """Serve job after job. Raises only if dialling again cannot help, as for an unknown key."""
    last_error = ""
    while True:
        try:
            pipe = dial(roster, identity, wait=_DIAL_SECONDS)
        except (ConnectionLostError, ProtocolError) as error:
            if str(error) != last_error:
                log.info("%s Still trying.", error)
            last_error = str(error)
            time.sleep(_PAUSE_SECONDS)
            continue
        last_error = ""
        log.info("Connected to %s. Waiting for a job.", roster.address)
        with logging_failure():
            with pipe:
                site.serve(pipe)
            continue
        time.sleep(_PAUSE_SECONDS)


def serve_each(opened: Sequence[tuple[Site, Roster, Identity]]) -> NoReturn:
    """`serve_forever` for several rosters at once, until that raises for any."""
    errors: SimpleQueue[Exception] = SimpleQueue()

    def serve(*arguments: Any) -> None:
        try:
            serve_forever(*arguments)
        except Exception as error:
            errors.put(error)

    if len(opened) == 1:  # on this thread, so that an interrupt is logged as the job's end
        serve_forever(*opened[0])
    for arguments in opened:
        Thread(target=serve, args=arguments, daemon=True).start()
    raise errors.get()


@contextmanager
def logging_failure() -> Iterator[None]:
    """A job's failure goes to the site's own log, in full, and no further."""
    try:
        yield
    except ConnectionLostError as error:
        log.info("%s", error)
    except (HedgerowError, OSError) as error:
        log.warning("The job has ended early. %s", explained(error))
    except Exception:
        log.exception("The job has ended in an unexpected error.")


def recorder(audit_log: AuditLog | RollbackGuard) -> Callable[..., None]:
    def record(event: str, attempt: str, **details: Any) -> None:
        audit_log.append(event, attempt, **details)
        log.log(logging.DEBUG if event == "scored" else logging.INFO, "Job %s %s.", attempt, event)

    return record
