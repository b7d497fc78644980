"""A real site: how it is set up from its own files, and how it serves one job after another."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol

from hedgerow.crypto.keys import site_secret
from hedgerow.errors import ConnectionLostError, HedgerowError, ProtocolError, SettingError
from hedgerow.federation.pipe import Pipe
from hedgerow.models.fitted import AnyModel
from hedgerow.runtime.answers import usual_answers
from hedgerow.runtime.api import usual_audit_log
from hedgerow.runtime.audit import AuditLog
from hedgerow.runtime.cluster.table import cluster_table
from hedgerow.runtime.identity import Identity
from hedgerow.runtime.network import dial
from hedgerow.runtime.policy import Policy
from hedgerow.runtime.protocols import Invitation
from hedgerow.runtime.roster import Roster
from hedgerow.runtime.site import Site
from hedgerow.runtime.sources import LoadedTable
from hedgerow.runtime.vault import FolderVault, usual_ledger

log = logging.getLogger(__name__)
LOG_FORMAT, LOG_TIME_FORMAT = "%(asctime)s %(message)s", "%Y-%m-%d %X"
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


def open_site(
    setup: SiteSetup, approve: Callable[[Invitation], bool] | None = None
) -> tuple[Site, Roster, Identity]:
    """The site with its policy, vault and audit log. `approve` asks the operator, if any."""
    roster, identity = Roster.load(setup.federation), Identity.load(setup.key)
    policy = Policy.load(setup.policy) if setup.policy else Policy()
    if policy.approve_each_job and approve is None:
        raise SettingError("approve_each_job needs a terminal to ask at, and there is none.")
    folder = setup.out or setup.key.with_suffix(".models")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    site = Site(
        identity.name,
        identity.key,
        roster.keys,
        cluster_table(setup.file, policy, setup.dask)
        or LoadedTable(setup.file, policy, usual_answers(setup.key)),
        policy,
        approve or Site.approve,
        recorder(AuditLog(usual_audit_log(setup.key), identity)),
        _keeper(folder),
        FolderVault(folder, policy, usual_ledger(setup.key)),
        roster.coordinating_site,
        site_secret(identity.key),
    )
    return site, roster, identity


class Server(Protocol):
    def serve(self, pipe: Pipe) -> None: ...


def serve_forever(site: Server, roster: Roster, identity: Identity) -> NoReturn:
    """Raises only if dialling again cannot help, as when this key is not on the roster."""
    last_complaint = ""
    while True:
        try:
            pipe = dial(roster, identity, wait=_DIAL_SECONDS)
        except (ConnectionLostError, ProtocolError) as error:
            if str(error) != last_complaint:
                log.info("%s Still trying.", error)
            last_complaint = str(error)
            time.sleep(_PAUSE_SECONDS)
            continue
        last_complaint = ""
        log.info("Connected to %s. Waiting for a job.", roster.address)
        with logging_failure():
            with pipe:
                site.serve(pipe)
            continue
        time.sleep(_PAUSE_SECONDS)


@contextmanager
def logging_failure() -> Iterator[None]:
    """A job's failure goes to the site's own log, in full, and no further."""
    try:
        yield
    except ConnectionLostError as error:
        log.info("%s", error)
    except HedgerowError as error:
        log.warning("The job has ended early. %s", error)
    except Exception:
        log.exception("The job has ended in an unexpected error.")


def recorder(audit_log: AuditLog) -> Callable[..., None]:
    def record(event: str, attempt: str, **details: Any) -> None:
        audit_log.append(event, attempt, **details)
        log.info("Job %s %s.", attempt, event)

    return record


def _keeper(folder: Path) -> Callable[[AnyModel], None]:
    """Saves each model under its hash, so that none replaces another."""

    def keep(model: AnyModel) -> None:
        path = folder / f"model-{model.digest()[:12]}.json"
        model.save(path)
        log.info("Saved this site's copy of the model as %s.", path)

    return keep
