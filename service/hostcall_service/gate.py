"""Who may use the TCP endpoint: CURVE proves a client's key, and tcp_allow names its user."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import structlog
import zmq

from hostcall.errors import HostcallError
from hostcall.wire import remote
from hostcall_service.config import Config

ENDPOINT = "inproc://zeromq.zap.01"  # where ZeroMQ asks, as its RFC 27 has it

log = structlog.get_logger()


def bind(router: zmq.Socket[bytes], config: Config) -> None:
    assert config.tcp_address and config.tcp_key_file
    router.set(zmq.CURVE_SECRETKEY, remote.read_secret(config.tcp_key_file))
    router.set(zmq.CURVE_SERVER, 1)
    router.set(zmq.ZAP_DOMAIN, b"hostcall")
    router.set(zmq.IPV6, ":" in config.tcp_address.host)
    router.set(zmq.TCP_KEEPALIVE, 1)
    try:
        router.bind(f"tcp://{config.tcp_address.resolved()}")
    except (zmq.ZMQError, OSError) as error:
        raise HostcallError(f"cannot listen on tcp_address {config.tcp_address}: {error}") from None


def answer(
    handler: zmq.Socket[bytes], frames: list[zmq.Frame], allowed: Mapping[bytes, int]
) -> None:
    version, request, _, address, _, mechanism, *credentials = (frame.bytes for frame in frames)
    key = credentials[0] if mechanism == b"CURVE" else b""
    if key in allowed:
        handler.send_multipart([version, request, b"200", b"", b"%d" % allowed[key], b""])
    else:
        log.warning("key refused", address=address.decode(), key=key.hex())
        handler.send_multipart([version, request, b"400", b"", b"", b""])


def uid_of(frame: Any) -> int:
    """What `answer` said. A client cannot replace it with metadata of its own."""
    return int(frame.get("User-Id"))
