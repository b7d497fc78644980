"""`serve`, and the relay that a third party runs for it."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from hedgerow.data.source import ReadOptions
from hedgerow.data.study import AnyStudy, Study
from hedgerow.errors import SettingError
from hedgerow.files import PathLike
from hedgerow.models.contributions import check_reasons
from hedgerow.models.fitted import AnyModel
from hedgerow.models.vertical.linear import LinearPart
from hedgerow.models.vertical.sealed import part_name
from hedgerow.protocols.scoring.linked import NEEDS_DEALER
from hedgerow.protocols.scoring.online import IdKinds, ServingJob
from hedgerow.protocols.scoring.online_circuits import circuit_for
from hedgerow.protocols.scoring.sealed import SealedScoringJob
from hedgerow.runtime import api
from hedgerow.runtime.agent import logging_failure
from hedgerow.runtime.audit import AuditLog
from hedgerow.runtime.identity import Identity
from hedgerow.runtime.listening import RemoteSites
from hedgerow.runtime.network import Listener, dial
from hedgerow.runtime.policy import Policy
from hedgerow.runtime.roster import Roster
from hedgerow.runtime.serving.holder import Holder
from hedgerow.runtime.serving.service import JointService, LocalService, RowReader, Service
from hedgerow.runtime.serving.tally import Tally
from hedgerow.runtime.simulation import Simulation
from hedgerow.runtime.site import ignore
from hedgerow.runtime.sources import LoadedTable, named_sources
from hedgerow.runtime.vertical_model import KINDS, VerticalModel, load_any

log = logging.getLogger(__name__)
_ATTEMPT_SECONDS = 2.0  # of each wait for the others, after which `health` says who is missing
_RELAY_PAUSE_SECONDS = 1.0


def serve(
    model: Any,
    partners: Any = None,
    *,
    http: str | None = None,
    reasons: int = 0,
    federation: PathLike | None = None,
    key: PathLike | None = None,
    listen: str | None = None,
    wait: float = 600,
    timeout: float = 10,
    study: AnyStudy | None = None,
    policy: Policy | PathLike | None = None,
    read: ReadOptions | None = None,
    background: Any = None,
    horizons: Any = (),
    token: str | None = None,
    tls_certificate: PathLike | None = None,
    tls_key: PathLike | None = None,
) -> Service:
    """Start scoring rows on request, in the background. Use it in a `with` block.

    It returns once a vertical model's partners have joined and consented.

    Parameters
    ----------
    model : estimator or path
        A fitted model, its file or its folder; or the label holder's own part of a vertical one.
    partners : mapping or list
        For a rehearsal: each partner's table, by name or as files that are named after them.
    http : str
        Also answer over HTTP, at this HOST:PORT. Any but a loopback host needs a token and TLS.
    reasons : int
        How many to give with each score, unless a request says otherwise.
    federation : path
        The roster of real sites. If a third party is its coordinator, that only relays.
    key : path
        The label holder's private key. Requests are counted in the audit log beside it.
    listen : str
        The address that partners reach, if it is not the roster's.
    wait : float
        The seconds that partners have to join at first.
    timeout : float
        The seconds that they have to answer a request.
    study, policy : Study or Policy, or path
        They derive, rename and recode the requests' columns. In a rehearsal they bind the partners.
    read : ReadOptions
        How text in requests is written, over the policy's ``[read]``.
    background : table
        Rows that weight the reasons of an ordinary model.
    horizons : list of float
        For Cox: add the chance of no event by each of these times.
    token : str
        What a request must then send, as ``Authorization: Bearer TOKEN``.
    tls_certificate, tls_key : path
        PEM files, for HTTPS.

    Raises
    ------
    PolicyError
        If a partner refuses.

    Examples
    --------
    >>> with hr.serve("model.json") as service:
    ...     "prediction" in service.score(new_patients.to_dict("records"))[0]
    True
    """
    server, model = None, _loaded(model)
    if http is None:
        _refuse("http", token=token, tls_certificate=tls_certificate, tls_key=tls_key)
    else:
        from hedgerow.runtime.serving.web import Server  # aiohttp is slow to import

        server = Server(http, token, tls_certificate, tls_key)
    if reasons:
        check_reasons(reasons)
    if not 0 < timeout <= 3600:
        raise SettingError("The timeout must be above 0, and at most 3,600 s.")
    if policy is not None:
        policy = Policy.of(policy)
    study = None if study is None else Study.of(study)
    reader = partial(RowReader, study=study, policy=policy or Policy(), read=read or ReadOptions())
    service: Service
    if isinstance(model, AnyModel):
        _refuse("a vertical model", partners=partners, federation=federation, listen=listen)
        compared = [] if background is None else [reader(model, ()).table(background)]
        record = AuditLog(api.usual_audit_log(key), Identity.load(key)).append if key else ignore
        tally = Tally(record, attempt := secrets.token_hex(8))
        record("served", attempt, model_hash=model.digest())
        service = LocalService(
            model, compared, list(horizons), tally, reader(model, ()), reasons, timeout
        )
    else:
        _refuse("an ordinary model", background=background, horizons=list(horizons) or None)
        part = _holders_part(model)
        if policy and federation and policy.randomise:
            raise SettingError("A request's values are not randomised. Leave out [randomise].")
        has_dealer = federation is None or Roster.load(federation).coordinating_site is None
        circuit = circuit_for(part, bool(reasons), {}, has_dealer)
        holder_of = partial(Holder, circuit, IdKinds.of(study, part.outline.id_columns))
        job, stack = _job(getattr(model, "overview", part), reasons), ExitStack()
        if federation is None:
            _refuse("a federation", key=key, listen=listen)
            sites = _rehearsal(model, partners, policy, study)
            own = sites.sites[part.site]
            holder = sites.sites[part.site] = holder_of(own.key, own.roster)
            run: Callable[[], object] = partial(sites.run, job)
        else:
            _refuse("a rehearsal, and not with a federation", partners=partners)
            holder, run = _meet(stack, holder_of, part, job, federation, key, listen)
        own_reader = reader(part, part.outline.id_columns)
        service = JointService(circuit, holder, own_reader, reasons, timeout)
        service.closing.enter_context(stack)
        service.closing.enter_context(holder.keeping_open(run, timeout))
    try:
        if server:
            service.url = service.closing.enter_context(server.running(service))
        if isinstance(service, JointService):
            service.holder.await_partners(wait)
    except BaseException:
        service.close()
        raise
    return service


def relay(
    model: PathLike, federation: PathLike, key: PathLike, listen: str | None, reasons: int
) -> NoReturn:
    """A third party's part: it carries encrypted messages, for one job after another."""
    loaded = _loaded(model)
    if not isinstance(loaded, VerticalModel):
        raise SettingError("A third party relays for a vertical model. Give its folder.")
    job = _job(loaded.overview, reasons)
    with api.listen(federation, key=key, listen=listen) as sites:
        job.scoring.check_sites(sites.names)
        log.info("Relaying for site %r.", loaded.overview.outline.label_site)
        while True:
            with logging_failure():
                sites.run(job)
            time.sleep(_RELAY_PAUSE_SECONDS)


def _refuse(needed: str, **given: Any) -> None:
    for name, value in given.items():
        if value is not None:
            raise SettingError(f"`{name}` applies only with {needed}.")


def _loaded(model: Any) -> Any:
    if isinstance(model, str | Path):
        return VerticalModel.load(model) if Path(model).is_dir() else load_any(model)
    model = getattr(model, "model_", model)
    if not isinstance(model, AnyModel | VerticalModel):
        raise SettingError("Give a fitted model, or its file or folder.")
    return model


def _holders_part(model: Any) -> Any:
    site = (model.overview if isinstance(model, VerticalModel) else model).outline.label_site
    part = model.parts.get(site) if isinstance(model, VerticalModel) else model
    if part is None or not part.label:
        raise SettingError(
            f"Only the label holder, {site!r}, serves this model, and its part is not here. Give "
            "its part-NAME.json, or copy that into the model's folder."
        )
    return part


def _job(held: Any, reasons: int) -> ServingJob:
    """`held` is a part or the overview."""
    outline = held.outline
    kind = next(kind for kind in KINDS if type(held) in (kind.part, kind.overview))
    scoring: Any = kind.scoring(
        model=outline.name,
        id_columns=outline.id_columns,
        result=secrets.token_hex(8),
        form="csv",
        outline=outline,
        reasons=reasons or msgspec.UNSET,
        sizes=getattr(held, "rows", msgspec.UNSET) if reasons else msgspec.UNSET,
    )
    return ServingJob(scoring=scoring)


def _rehearsal(model: Any, partners: Any, policy: Policy | None, study: Study | None) -> Simulation:
    if partners is None or not isinstance(model, VerticalModel):
        raise SettingError(
            "A vertical model needs its partners: their roster and this site's key (--federation "
            "and --key), or for a rehearsal the model's folder and their files."
        )
    outline = model.overview.outline
    names = [site for site in outline.sites if site != outline.label_site]
    if len(names) == 1 and not isinstance(partners, Mapping):
        tables = partners if isinstance(partners, list | tuple) else [partners]
        partners = {names[0]: tables[0]} if len(tables) == 1 else tables
    sources = named_sources(partners, None)
    sources.pop(outline.label_site, None)  # its rows come in the requests
    if sorted(sources) != sorted(names):
        raise SettingError(f"Give a table for each of the partners {', '.join(names)}, by name.")
    studies = {
        name: study.within(LoadedTable(source, policy)(()).names)
        for name, source in sources.items()
        if study
    }
    policies = dict.fromkeys(names, policy) if policy else {}
    sites = Simulation(sources | {outline.label_site: None}, policies, studies=studies)
    for name in names:
        sites.vaults[name].put(part_name(outline.name), model.part_of(name))
        sites.sites[name].read.keeps_last = True
    return sites


def _meet(
    stack: ExitStack,
    holder_of: Callable[..., Holder],
    part: Any,
    job: ServingJob,
    federation: PathLike,
    key: PathLike | None,
    listen: str | None,
) -> tuple[Holder, Callable[[], object]]:
    """The label holder among real sites, and how it runs one job: it listens, or dials a relay."""
    if key is None:
        raise SettingError("--federation needs --key, the label holder's key.")
    roster, identity = Roster.load(federation), Identity.load(key)
    job.scoring.check_sites(roster.names)
    if identity.name != part.site:
        raise SettingError(f"Only the label holder, {part.site!r}, serves this model.")
    audit_log = AuditLog(api.usual_audit_log(key), identity)
    holder = holder_of(identity.key, roster.keys, audit_log.append)

    dialled = stack.enter_context(ExitStack())  # so that closing ends a wait for the relay's job

    def dial_relay() -> None:
        with dial(roster, identity, wait=_ATTEMPT_SECONDS) as pipe:
            dialled.pop_all()
            dialled.callback(pipe.close)
            pipe.timeout = None
            holder.serve(pipe)

    if roster.coordinating_site != identity.name:
        _refuse("a roster whose coordinator is the label holder", listen=listen)
        return holder, dial_relay
    if job.scoring.reasons and isinstance(job.scoring, SealedScoringJob):
        raise SettingError(NEEDS_DEALER)
    if job.scoring.reasons and not (job.scoring.sizes or isinstance(part, LinearPart)):
        raise SettingError("Reasons need the nodes' sizes. Give the model's folder, not one part.")
    listener = stack.enter_context(Listener(roster, identity, listen=listen))
    sites = RemoteSites(listener, roster.names, audit_log, _ATTEMPT_SECONDS, own=holder)
    return holder, partial(sites.run, job)
