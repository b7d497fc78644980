"""The two ends of a gRPC connection: the coordinator's `Listener`, and a site's `dial`."""

import random
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any, Self
from urllib.parse import unquote

import grpc

from hedgerow.errors import ConnectionLostError, ProtocolError, SettingError
from hedgerow.federation.wire import PROTOCOL_VERSION
from hedgerow.runtime.identity import TLS_NAME, Identity
from hedgerow.runtime.network.stream import (
    MAX_FRAME_BYTES,
    PROBE,
    READ_AHEAD_BYTES,
    WELCOME,
    StreamPipe,
)
from hedgerow.runtime.roster import Address, Roster, check_own, check_site

SERVICE = "hedgerow.Federation"
METHOD = "Join"
VERSION_HEADER = "hedgerow-protocol"
_METADATA = [(VERSION_HEADER, str(PROTOCOL_VERSION))]
DEFAULT_LIVENESS = 30.0

# How the coordinator rejects a site that has passed TLS.
NOT_ON_ROSTER = grpc.StatusCode.UNAUTHENTICATED
OTHER_VERSION = grpc.StatusCode.FAILED_PRECONDITION
NAME_TAKEN = grpc.StatusCode.ALREADY_EXISTS
_READ_AHEAD_OF_ALL_SITES = 1 << 30
_ECHO_SECONDS = 2.0
_SHORTEST_ATTEMPT = 3.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0
_HANG_UPS_TO_BE_SURE = 3


def _grpc_options(liveness: float) -> list[tuple[str, int]]:
    if not 0.1 <= liveness <= 86_400:
        raise SettingError(f"The liveness limit must be from 0.1 to 86,400 s, not {liveness}.")
    milliseconds = int(liveness * 1000)
    return [
        # gRPC's own threads send and answer pings, so a party that holds the GIL stays alive.
        ("grpc.keepalive_time_ms", milliseconds // 3),
        ("grpc.keepalive_timeout_ms", milliseconds * 2 // 3),
        ("grpc.http2.ping_timeout_ms", milliseconds * 2 // 3),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        # A fixed window bounds what a peer can push, and allows 200 MB/s at a 40 ms round trip.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", 1 << 23),
        ("grpc.http2.max_frame_size", MAX_FRAME_BYTES),
        ("grpc.max_receive_message_length", 2 * MAX_FRAME_BYTES),
        # No compression: masked sums do not shrink, and a small frame must not inflate.
        ("grpc.compression_enabled_algorithms_bitset", 1),
        ("grpc.enable_channelz", 0),
    ]


def version_mismatch(theirs: str, ours: int) -> str:
    which = (
        f"protocol version {theirs}" if re.fullmatch("[0-9]{1,9}", theirs) else "another protocol"
    )
    return f"it speaks {which}, and this party version {ours}. Install the same Hedgerow at both"


class Listener:
    """Admits the roster's sites and hands out their pipes, from construction until `close`.

    A site that is dead or cut off is noticed within `liveness` seconds.
    """

    def __init__(
        self,
        roster: Roster,
        identity: Identity,
        *,
        listen: str | None = None,
        liveness: float = DEFAULT_LIVENESS,
    ) -> None:
        check_own(identity, roster.coordinator, "the coordinator")
        self.roster = roster
        self._liveness = liveness
        self._names = {site.pem: name for name, site in roster.sites.items()}
        self._latest: dict[str, StreamPipe] = {}  # each site's newest connection
        self._unused: set[str] = set()
        self._contested: set[str] = set()
        self._refusals: dict[str, str] = {}
        self._closing = False
        self._changed = threading.Condition()

        handler = grpc.stream_stream_rpc_method_handler(self._serve)
        self._server = grpc.server(
            _DaemonThreads(),
            handlers=[grpc.method_handlers_generic_handler(SERVICE, {METHOD: handler})],
            options=[
                *_grpc_options(liveness),
                ("grpc.so_reuseport", 0),
                ("grpc.max_concurrent_streams", 1),
            ],
            maximum_concurrent_rpcs=3 * len(roster.sites) + 16,
        )
        credentials = grpc.ssl_server_credentials(
            [(identity.key_pem, identity.certificate.pem)],
            root_certificates=b"".join(self._names),
            require_client_auth=True,
        )
        address = listening_address(roster.address, listen)
        try:
            self.port: int = self._server.add_secure_port(str(address), credentials)
        except RuntimeError:
            raise SettingError(
                f"Cannot listen on {address}: {_why_unbindable(address)}. "
                "Stop what uses that port, or listen on another address."
            ) from None
        self._server.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def connected(self) -> list[str]:
        """The sites with a live connection, used or not, in the roster's order."""
        with self._changed:
            return [name for name in self.roster.sites if self._is_connected(name)]

    def pipes(self, names: Iterable[str], wait: float) -> dict[str, StreamPipe]:
        """Take a fresh pipe to each of these sites, all or none. The caller closes them."""
        wanted = list(names)
        with self._changed:
            self.await_sites(wanted, wait)
            self._unused.difference_update(wanted)
            return {name: self._latest[name] for name in wanted}

    def await_sites(self, wanted: Sequence[str], wait: float) -> None:
        """Return once each of these sites has a fresh pipe, or say who has not."""
        if strangers := [name for name in wanted if name not in self.roster.sites]:
            raise SettingError(f"The roster has no site named {strangers[0]!r}.")

        def absent() -> list[str]:
            return [n for n in wanted if not (n in self._unused and self._is_connected(n))]

        with self._changed:
            self._changed.wait_for(lambda: self._closing or not absent(), wait)
            if missing := absent():
                sentences = [
                    f"Site {name!r} did not join within {wait:g} s{self._why_absent(name)}."
                    for name in missing
                ]
                raise ConnectionLostError(missing[0], "\n".join(sentences))

    def close(self) -> None:
        """Deliver what was sent, to sites that are still taking it, and stop listening."""
        with self._changed:
            self._closing = True
            pipes = list(self._latest.values())
            self._changed.notify_all()
        began = time.monotonic()
        try:
            for pipe in pipes:
                pipe.close()
            for pipe in pipes:
                pipe.flush(self._liveness, began)
        finally:
            self._server.stop(grace=None).wait(self._liveness)

    def _serve(self, incoming: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        # TLS has checked the certificate against the roster; the name is that of the exact match.
        name = self._names.get(call.auth_context().get("x509_pem_cert", [b""])[0], "")
        if not name:
            call.abort(NOT_ON_ROSTER, "")
        version = dict(call.invocation_metadata()).get(VERSION_HEADER, "")
        if version != str(PROTOCOL_VERSION):
            self._refusals[name] = version_mismatch(version, PROTOCOL_VERSION)
            call.abort(OTHER_VERSION, str(PROTOCOL_VERSION))

        share = _READ_AHEAD_OF_ALL_SITES // len(self._names)
        pipe = StreamPipe(name, f"Site {name!r}", self._liveness, min(READ_AHEAD_BYTES, share))
        pipe.signal(WELCOME)
        with self._changed:
            if name in self._contested:
                call.abort(grpc.StatusCode.UNAVAILABLE, "another connection is claiming this name")
            if self._is_connected(name) and self._answers_probe(name):
                call.abort(NAME_TAKEN, "")
            if self._closing or not call.is_active():
                call.abort(grpc.StatusCode.UNAVAILABLE, "it is shutting down")
            if name in self._latest:
                self._latest[name].abort("was lost, and has connected anew")
            pipe.start(incoming, call)
            self._latest[name] = pipe
            self._unused.add(name)
            self._refusals.pop(name, None)
            self._changed.notify_all()
        return pipe.outgoing()

    def _answers_probe(self, name: str) -> bool:
        """Whether the older of two connections under one name is still alive."""
        older, echoed = self._latest[name], threading.Event()
        older.on_echo = echoed.set
        older.signal(PROBE)
        self._contested.add(name)
        began = time.monotonic()
        try:
            while older.is_open and not echoed.is_set():
                waited = time.monotonic() - began
                if name in self._unused and waited > _ECHO_SECONDS:
                    return False  # an idle connection loses nothing by being dropped
                if waited > 1.5 * self._liveness:
                    return True  # too busy to echo, yet it answers gRPC's pings
                self._changed.wait(0.02)
            return older.is_open
        finally:
            self._contested.remove(name)

    def _is_connected(self, name: str) -> bool:
        return name in self._latest and self._latest[name].is_open

    def _why_absent(self, name: str) -> str:
        certificate = self.roster.sites[name]
        if name in self._refusals:
            return f": {self._refusals[name]}"
        if certificate.expired:
            return f": its certificate expired on {certificate.expires:%Y-%m-%d}"
        if self._is_connected(name):
            return ": its connection is still in use by another job"
        return ": it was connected earlier, and has not come back" if name in self._latest else ""


def listening_address(advertised: str, listen: str | None) -> Address:
    address = Address.parse(listen or advertised)
    if address.host.lower() == "localhost":
        # Of its two addresses gRPC would settle for either, and so miss a port in use.
        return Address("127.0.0.1", address.port)
    # gRPC takes "::" to mean every interface, and falls back to IPv4 where there is no IPv6.
    return address if listen or address.is_loopback else Address("::", address.port)


def _why_unbindable(address: Address) -> str:
    """gRPC does not say, so ask the operating system."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        with socket.socket(family) as trial:
            trial.bind(address)
    except OSError as error:
        return str(error.strerror).lower()
    return "the port is not available"


class _DaemonThreads(Executor):
    """A pool's threads would keep Python from exiting while a site is connected."""

    def submit(self, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(task(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="hedgerow serves a site", daemon=True).start()
        return future


class DialledPipe(StreamPipe):
    """One attempt to connect, and the pipe if the attempt succeeds."""

    def __init__(
        self, roster: Roster, identity: Identity, liveness: float, tls_name: str = TLS_NAME
    ) -> None:
        super().__init__(roster.coordinator.name, "The coordinator", liveness)
        self._channel = open_channel(roster, identity, liveness, tls_name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def connect(self, deadline: float) -> tuple[grpc.StatusCode, str]:
        """Returns OK, or how the call failed."""
        call = self._channel.stream_stream(f"/{SERVICE}/{METHOD}")(
            self.outgoing(), metadata=_METADATA
        )
        # A gRPC deadline would also limit the job that follows.
        seconds = min(max(deadline - time.monotonic(), _SHORTEST_ATTEMPT), threading.TIMEOUT_MAX)
        timer = threading.Timer(seconds, call.cancel)
        timer.start()
        try:
            if next(call, None) != WELCOME:
                raise ProtocolError("The coordinator did not begin with a welcome.")
            self.start(call, call)
        except grpc.RpcError:
            return call.code(), call.details() or ""
        finally:
            timer.cancel()
            if self._call is None:
                self._hang_up()
        return grpc.StatusCode.OK, ""

    def close(self) -> None:
        """Returns once what was sent is delivered, so the process may then exit or dial again."""
        super().close()
        try:
            # The coordinator may be reading other sites first.
            self.flush(max(self._liveness, self.timeout or 0), time.monotonic())
        finally:
            self._hang_up()

    def _hang_up(self) -> None:
        self._end("closed the connection")
        self._channel.close()


def dial(
    roster: Roster, identity: Identity, *, wait: float, liveness: float = DEFAULT_LIVENESS
) -> DialledPipe:
    """Keep trying for `wait` seconds, unless a SettingError shows that trying cannot help."""
    check_site(roster, identity)
    deadline = time.monotonic() + wait
    pause, hang_ups = _FIRST_PAUSE, 0
    while True:
        pipe = DialledPipe(roster, identity, liveness)
        code, details = pipe.connect(deadline)
        if code == grpc.StatusCode.OK:
            return pipe
        _raise_if_permanent(code, details, roster, identity)
        # gRPC refuses a client's certificate by hanging up, which looks like any other cut.
        refused = _is_hang_up(details) and _is_coordinator_up(roster, identity, liveness, deadline)
        hang_ups = hang_ups + 1 if refused else 0
        if hang_ups == _HANG_UPS_TO_BE_SURE:
            raise _unknown_to_coordinator(identity)
        left = deadline - time.monotonic()
        if left <= 0 and not refused:
            raise ConnectionLostError(
                roster.coordinator.name,
                f"Could not reach the coordinator at {roster.address} within {wait:g} s: "
                f"{_cause(code, details)}.",
            )
        time.sleep(max(0, min(left, pause * random.uniform(0.5, 1))))
        pause = min(1.5 * pause, _LONGEST_PAUSE)


def open_channel(
    roster: Roster, identity: Identity, liveness: float, tls_name: str = TLS_NAME
) -> grpc.Channel:
    address = Address.parse(roster.address)
    # The one root cannot issue certificates, so only the coordinator's own is accepted.
    credentials = grpc.ssl_channel_credentials(
        roster.coordinator.pem, identity.key_pem, identity.certificate.pem
    )
    options = [
        *_grpc_options(liveness),
        ("grpc.ssl_target_name_override", tls_name),
        ("grpc.enable_http_proxy", int(not address.is_loopback)),
        ("grpc.use_local_subchannel_pool", 1),  # never inherit an earlier attempt's backoff
        ("grpc.enable_retries", 0),
        ("grpc.service_config_disable_resolution", 1),  # DNS records must not configure a site
    ]
    return grpc.secure_channel(f"dns:///{address}", credentials, options)


def _is_hang_up(details: str) -> bool:
    signs = ("Socket closed", "reset by peer", "Broken pipe", "ALERT")
    return "failed to connect" in details and any(sign in details for sign in signs)


def _is_coordinator_up(
    roster: Roster, identity: Identity, liveness: float, deadline: float
) -> bool:
    """Whether the coordinator is listening. This asks for a wrong host name, which TLS checks only
    once the certificate has been verified."""
    _, details = DialledPipe(roster, identity, liveness, f"not.{TLS_NAME}").connect(deadline)
    return "Hostname Verification" in details


def _raise_if_permanent(
    code: grpc.StatusCode, details: str, roster: Roster, identity: Identity
) -> None:
    if code == NOT_ON_ROSTER:
        raise _unknown_to_coordinator(identity)
    if code == OTHER_VERSION:
        raise SettingError(
            f"Cannot join the coordinator: {version_mismatch(details, PROTOCOL_VERSION)}."
        )
    if code == NAME_TAKEN:
        raise SettingError(
            f"There are two sites with one name: {identity.name!r} is already connected to the "
            "coordinator. Stop the other one, or give each site its own key."
        )
    if "certificate is not yet valid" in details:
        raise SettingError("The coordinator's certificate is not valid yet. Check both clocks.")
    signs = ("CERTIFICATE_VERIFY_FAILED", "WRONG_VERSION_NUMBER")
    if code == grpc.StatusCode.UNIMPLEMENTED or any(sign in details for sign in signs):
        raise SettingError(
            f"The server at {roster.address} is not the roster's coordinator "
            f"({roster.coordinator.name!r}, {roster.coordinator.fingerprint}). Check the address, "
            "whether the coordinator has a new key, and that no proxy inspects TLS."
        )


def _unknown_to_coordinator(identity: Identity) -> SettingError:
    return SettingError(
        f"The coordinator refuses this key ({identity.name!r}, {identity.fingerprint}): it is not "
        "on the coordinator's copy of the roster. Send the coordinator this site's certificate. "
        "If it is listed there already, check both clocks."
    )


def _cause(code: grpc.StatusCode, details: str) -> str:
    if code == grpc.StatusCode.CANCELLED:
        return "there was no answer"
    if "Connection refused" in details:
        refuser = re.search(r"ipv[46]:([\w.:%]+):", details)  # which may be a proxy
        return "the connection was refused" + (f" by {unquote(refuser[1])}" if refuser else "")
    if "errors resolving" in details or "DNS" in details:
        return "the host name was not found"
    last_error = details.rpartition("last error: ")[2][:300]
    return "".join(c if c.isprintable() else "?" for c in last_error)
