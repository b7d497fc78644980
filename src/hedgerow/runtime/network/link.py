"""What both ends of a link agree on: the method, gRPC's options, and fit certificates."""

import re

import grpc

from hedgerow.errors import SettingError
from hedgerow.runtime.identity import Certificate, Identity
from hedgerow.runtime.network.frames import MAX_FRAME_BYTES
from hedgerow.runtime.roster import Roster

SERVICE = "hedgerow.Federation"
METHOD = "Join"
VERSION_HEADER = "hedgerow-protocol"
DEFAULT_LIVENESS = 30.0

# How the coordinator turns away a site that has passed TLS.
NOT_ON_ROSTER = grpc.StatusCode.UNAUTHENTICATED
OTHER_VERSION = grpc.StatusCode.FAILED_PRECONDITION
NAME_TAKEN = grpc.StatusCode.ALREADY_EXISTS


def options(liveness: float) -> list[tuple[str, int]]:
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


def check_own(identity: Identity, listed: Certificate | None, role: str) -> None:
    """Refuse an identity that TLS would turn away without saying why."""
    if listed != identity.certificate:
        found = f"it lists {listed.name!r}, {listed.fingerprint}" if listed else "no such name"
        raise SettingError(
            f"This key ({identity.name!r}, {identity.fingerprint}) is not on the roster as {role}: "
            f"{found}. Use the right key, or put its certificate in everyone's federation file."
        )
    if listed.expired:
        raise SettingError(
            f"This party's certificate ({listed.name!r}) expired on {listed.expires:%Y-%m-%d}. "
            "Make a new key with `hedgerow keygen`, and send its certificate to every party."
        )


def check_site(roster: Roster, identity: Identity) -> None:
    check_own(identity, roster.sites.get(identity.name), "a site")
    if roster.coordinator.expired:
        raise SettingError(
            f"The coordinator's certificate expired on {roster.coordinator.expires:%Y-%m-%d}. "
            "Ask for its new one, and put that in the federation file."
        )


def other_version(theirs: str, ours: int) -> str:
    which = (
        f"protocol version {theirs}" if re.fullmatch("[0-9]{1,9}", theirs) else "another protocol"
    )
    return f"it speaks {which}, and this party version {ours}. Install the same Hedgerow at both"
