"""A service over HTTP, on aiohttp.

Without a token, any program on this machine may ask, and no web page may. A page could reach the
loopback under a name of its own (DNS rebinding), so the `Host` must be a loopback one; or post
across sites, so a request must have no `Origin`, and a type that no form can send.
"""

import asyncio
import hashlib
import hmac
import logging
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
from aiohttp import web

import hedgerow
from hedgerow.errors import DataError, PolicyError, SettingError
from hedgerow.files import PathLike
from hedgerow.models.contributions import MAX_REASONS
from hedgerow.protocols.scoring.online_circuits import MAX_ROWS
from hedgerow.runtime.roster import Address
from hedgerow.runtime.serving.holder import UnavailableError
from hedgerow.runtime.serving.service import Service

log = logging.getLogger(__name__)
MAX_BODY_BYTES = 1 << 22
_SMALL_BODY_BYTES = 1 << 13  # a larger one is read on a thread, so that it holds up no other
_BODY_SECONDS = 30
_FEWEST_TOKEN_LETTERS = 16
_JSON = "application/json"
_REFUSALS = {
    400: "The body is not JSON of this form.",
    401: "The token is missing or wrong.",
    403: "Without a token, the request came from a web page or named another host.",
    408: "The body came too slowly.",
    413: f"The body has more than {MAX_BODY_BYTES:,} bytes or {MAX_ROWS:,} rows.",
    415: f"The body's type is not {_JSON}, or it is compressed.",
    422: "The rows do not suit the model.",
    429: "The rows would pass one of a partner's caps. None was scored.",
    503: "A partner is down, or did not answer in time.",
}


class ScoreRequest(msgspec.Struct, forbid_unknown_fields=True):
    rows: list[dict[str, str | int | float | bool | None]]
    reasons: Annotated[int, msgspec.Meta(ge=0, le=MAX_REASONS)] | None = None


class _Refusal(Exception):
    def __init__(self, status: int, reason: str = "") -> None:
        super().__init__(reason or _REFUSALS[status])
        self.status = status


class Server:
    """Checks its settings at once, and listens only within `running`."""

    def __init__(
        self, http: str, token: str | None, certificate: PathLike | None, key: PathLike | None
    ) -> None:
        self._address = Address.parse(http)
        if not (self._address.is_loopback or (token is not None and certificate)):
            raise SettingError(
                f"{http} is not a loopback address, so it needs a token and TLS: give --token-file "
                "and --tls-certificate (in Python, token= and tls_certificate=)."
            )
        if token is not None and not (
            len(token) >= _FEWEST_TOKEN_LETTERS and all("!" <= letter <= "~" for letter in token)
        ):
            raise SettingError(
                f"A token needs {_FEWEST_TOKEN_LETTERS} or more ASCII characters, and no spaces. "
                "`openssl rand -hex 32` makes one."
            )
        if key and not certificate:
            raise SettingError("--tls-key goes with --tls-certificate.")
        self._token = None if token is None else _digest(token)
        self._tls = _tls_context(certificate, key) if certificate else None

    @contextmanager
    def running(self, service: Service) -> Iterator[str]:
        """On a thread of its own. Yields the URL."""
        host = "127.0.0.1" if self._address.host.lower().startswith("localhost") else None
        host = host if host and self._address.is_loopback else self._address.host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, self._address.port), family=family, backlog=512)
        except OSError as error:
            raise SettingError(f"Cannot listen on {self._address}: {error.strerror}.") from None
        self._service, stopping = service, Future[None]()
        thread = threading.Thread(
            target=lambda: asyncio.run(self._run(listener, stopping)),
            name="hedgerow http",
            daemon=True,
        )
        with listener:
            thread.start()
            try:
                address = Address(self._address.host, listener.getsockname()[1])
                yield f"{'https' if self._tls else 'http'}://{address}"
            finally:
                stopping.set_result(None)
                thread.join()

    async def _run(self, listener: socket.socket, stopping: Future[None]) -> None:
        application = web.Application(middlewares=[self._guarded], client_max_size=MAX_BODY_BYTES)
        application.router.add_get("/health", self._health)
        application.router.add_get("/openapi.json", self._describe)
        application.router.add_post("/score", self._score)
        # Its own log of a request that it cannot parse would quote that request.
        quiet = logging.Logger(__name__, logging.CRITICAL)
        runner = web.AppRunner(
            application,
            access_log=None,
            logger=quiet,
            auto_decompress=False,
            keepalive_timeout=75,
            shutdown_timeout=self._service.timeout,
        )
        await runner.setup()
        try:
            await web.SockSite(runner, listener, ssl_context=self._tls, backlog=512).start()
            await asyncio.wrap_future(stopping)
        finally:
            await runner.cleanup()

    @web.middleware
    async def _guarded(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        try:
            self._require_access(request)
            return await handler(request)
        except web.HTTPException as error:
            reason = _REFUSALS.get(error.status, f"{error.reason}. Use POST /score or GET /health.")
            return _response({"error": reason}, error.status)
        except _Refusal as error:
            return _response({"error": str(error)}, error.status)
        except (DataError, SettingError) as error:
            return _response({"error": str(error)}, 422)
        except PolicyError as error:
            return _response({"error": str(error)}, 429)
        except UnavailableError as error:
            return _response({"error": str(error)}, 503)
        except ConnectionError:  # the client has left
            raise
        except Exception:
            log.exception("A request has ended in an unexpected error.")
            return _response({"error": "An unexpected error. The service's log has it."}, 500)

    def _require_access(self, request: web.Request) -> None:
        if self._token is None:
            if "Origin" in request.headers or not _is_loopback(request.headers.get("Host", "")):
                raise _Refusal(403)
        elif request.path != "/health" and not self._has_token(request):
            raise _Refusal(401)

    def _has_token(self, request: web.Request) -> bool:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        return (
            hmac.compare_digest(_digest(token), self._token or b"") and scheme.lower() == "bearer"
        )

    async def _health(self, request: web.Request) -> web.Response:
        """A load balancer has no token, and gets the status alone."""
        health = self._service.health()
        if self._token and not self._has_token(request):
            health = {"status": health["status"]}
        return _response(health, 200 if health["status"] == "ok" else 503)

    async def _describe(self, _request: web.Request) -> web.Response:
        return _response(openapi(self._service, has_token=bool(self._token)))

    async def _score(self, request: web.Request) -> web.Response:
        service = self._service
        if request.content_type != _JSON or "Content-Encoding" in request.headers:
            raise _Refusal(415)
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise _Refusal(413)
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                body = await request.read()
            asked = msgspec.json.decode(body, type=ScoreRequest)
        except TimeoutError:
            raise _Refusal(408) from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise _Refusal(400, f'Send {{"rows": [{{"column": value}}]}}. {error}'[:300]) from None
        if len(asked.rows) > MAX_ROWS:
            raise _Refusal(413)
        if len(body) <= _SMALL_BODY_BYTES:
            future = service.submit(asked.rows, asked.reasons)
        else:
            future = await asyncio.to_thread(service.submit, asked.rows, asked.reasons)
        try:
            async with asyncio.timeout(service.timeout):
                return _response(await asyncio.wrap_future(future))
        except TimeoutError:
            raise service.too_slow() from None


def openapi(service: Service, has_token: bool) -> dict[str, Any]:
    """The description of this service, with its model's columns."""

    def content(description: str, **properties: Any) -> dict[str, Any]:
        schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
        return {"description": description, "content": {_JSON: {"schema": schema}}}

    def array(items: dict[str, Any], **limits: int) -> dict[str, Any]:
        return {"type": "array", "items": items, **limits}

    text, cell = {"type": "string"}, {"type": ["string", "number", "boolean", "null"]}
    kinds = dict.fromkeys(service.reader.ids, "id")
    kinds |= {feature.name: feature.kind for feature in service.reader.features}
    columns = {name: cell | {"description": kind} for name, kind in kinds.items()}
    row = {"type": "object", "properties": columns, "additionalProperties": cell}
    answered = {
        "type": "object",
        "description": "The columns of `predict`, such as probability_yes, points and reason_1.",
        "properties": {"prediction": cell, "source": {"enum": ["joint", "own", None]}},
        "required": ["prediction"],
        "additionalProperties": cell,
    }
    asked = content(
        "The rows to score. Null is a blank.",
        rows=array(row, minItems=1, maxItems=MAX_ROWS),
        reasons={"type": "integer", "minimum": 0, "maximum": MAX_REASONS},
    )
    scored = content("In the rows' order.", predictions=array(answered), warnings=array(text))
    refused = {str(status): content(why, error=text) for status, why in _REFUSALS.items()}
    states = {
        "200": content("It can score.", status={"const": "ok"}, warnings=array(text)),
        "503": content("It cannot.", status={"const": "unavailable"}, error=text),
    }
    score = {"requestBody": asked | {"required": True}, "responses": {"200": scored} | refused}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Hedgerow scoring service", "version": hedgerow.__version__},
        "paths": {
            "/score": {"post": {"operationId": "score", **score}},
            "/health": {"get": {"operationId": "health", "security": [], "responses": states}},
        },
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] * has_token,
    }


def _response(content: Any, status: int = 200) -> web.Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    headers |= {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status, {})
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type=_JSON, headers=headers)


def _digest(token: str) -> bytes:
    """Digests are compared, so that the time taken shows nothing of the token's length either."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _is_loopback(host: str) -> bool:
    for written in (host, f"{host}:80"):
        with suppress(SettingError):
            return Address.parse(written).is_loopback
    return False


def _tls_context(certificate: PathLike, key: PathLike | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(Path(certificate), key and Path(key), password="")
    except OSError as error:
        raise SettingError(
            f"Cannot use the TLS certificate {certificate}: {error.strerror}. It and its key must "
            "be PEM files that match, with no password."
        ) from None
    return context
