"""The command `serve`."""

import os
import signal
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from hedgerow.cli import options
from hedgerow.cli.display import log_progress, note
from hedgerow.cli.parsing import with_groups
from hedgerow.errors import SettingError

TOKEN_VARIABLE = "HEDGEROW_TOKEN"


@dataclass(frozen=True)
class Web:
    http: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Beyond the loopback, it needs a token and TLS."),
    ] = None
    token_file: Annotated[
        Path | None,
        Option(metavar="FILE", help=f"Holds what clients must send. Or set {TOKEN_VARIABLE}."),
    ] = None
    tls_certificate: Annotated[Path | None, Option(metavar="FILE", help="PEM, for HTTPS.")] = None
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="That certificate's key.")] = None

    @property
    def token(self) -> str | None:
        if self.token_file:
            return self.token_file.read_text("utf-8-sig", errors="replace").strip()
        return os.environ.get(TOKEN_VARIABLE)


@with_groups()
def serve(
    model_file: options.ModelFile,
    web: Web,
    read: options.Read,
    files: Annotated[
        list[Path] | None, Argument(metavar="FILE", help="For a rehearsal: each partner's table.")
    ] = None,
    reasons: Annotated[
        int, Option(min=0, metavar="N", help="Give this many reasons with each score.")
    ] = 0,
    background: Annotated[
        Path | None, Option(metavar="FILE", help="Rows that weight an ordinary model's reasons.")
    ] = None,
    horizon: Annotated[
        list[float] | None,
        Option(metavar="TIME", help="For Cox: add the chance of no event by then. Repeatable."),
    ] = None,
    study: options.StudyFile = None,
    policy: Annotated[
        Path | None,
        Option(metavar="FILE", help="Renames and recodes requests, and binds a rehearsal's files."),
    ] = None,
    federation: options.RosterFile = None,
    key: options.Key = None,
    listen: options.Listen = None,
    wait: options.Wait = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="How long partners have to answer a request.")
    ] = 10,
) -> None:
    """Score rows on request over HTTP, until stopped."""
    from hedgerow.runtime.identity import Identity
    from hedgerow.runtime.roster import Roster
    from hedgerow.runtime.serving import api

    log_progress()
    with suppress(ValueError):  # not on the main thread
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    if federation and key and Identity.load(key).name not in Roster.load(federation).sites:
        unused = {"study": study, "policy": policy, "background": background, "horizon": horizon}
        options.refuse_unless("the label holder's key", **vars(web), **unused, file=files or None)
        with suppress(KeyboardInterrupt):
            api.relay(model_file, federation, key, listen, reasons)
        return
    if web.http is None:
        raise SettingError("Give --http, such as 127.0.0.1:8000.")
    service = api.serve(
        model_file,
        _partners(model_file, files, read) if files else None,
        http=web.http,
        reasons=reasons,
        federation=federation,
        key=key,
        listen=listen,
        wait=600 if wait is None else wait,
        timeout=timeout,
        study=study,
        policy=policy,
        read=read.options,
        background=background,
        horizons=horizon or (),
        token=web.token,
        tls_certificate=web.tls_certificate,
        tls_key=web.tls_key,
    )
    with service, suppress(KeyboardInterrupt):
        note(f"Serving at {service.url}, with POST /score, GET /health and GET /openapi.json.")
        threading.Event().wait()


def _partners(model_file: Path, files: list[Path], read: options.Read) -> Any:
    from hedgerow.cli.vertical import sites_of
    from hedgerow.runtime.vertical_model import VerticalModel

    if not model_file.is_dir():
        raise SettingError("Files are for a rehearsal with a vertical model's folder.")
    model = VerticalModel.load(model_file)
    outline = model.overview.outline
    partners = [site for site in outline.sites if site != outline.label_site]
    sites = outline.sites if len(files) > len(partners) else partners
    names = sites if len(sites) == len(files) == 1 else sites_of(files, read, model, sites)
    return dict(zip(names, map(read.of, files), strict=True))
