"""Reaching a daemon over TCP: addresses, and CURVE keys, which are written as 64 hex digits."""

from __future__ import annotations

import os
import re
import socket
import struct
import time
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import zmq
from zmq.utils import z85

from hostcall.errors import HostcallError
from hostcall.wire.homes.home import expand_user


@dataclass(frozen=True)
class Address:
    """A TCP host and port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Address:
        found = re.fullmatch(r"(?:tcp://)?(?:\[([0-9a-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", text, re.I)
        if not found or not 0 < int(found[3]) < 65536:
            raise ValueError("must be HOST:PORT, such as 127.0.0.1:9470")
        return cls(found[1] or found[2], int(found[3]))

    @property
    def family(self) -> socket.AddressFamily:
        """A host name means IPv4, to the daemon and its clients alike."""
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def resolved(self) -> Address:
        """With the host as a number. ZeroMQ would try an unknown host name for ever."""
        return Address(str(socket.getaddrinfo(self.host, None, self.family)[0][4][0]), self.port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Remote:
    """A daemon that is reached over TCP."""

    address: Address
    key: bytes  # the daemon's public one

    @classmethod
    def parse(cls, text: str) -> Remote:
        """`KEY@HOST:PORT`, or `HOST:PORT` with the key in HOSTCALL_DAEMON_KEY."""
        key, _, address = text.strip().rpartition("@")
        if not (key := key or os.environ.get("HOSTCALL_DAEMON_KEY", "")):
            raise ValueError(
                f"cannot connect to {text!r} without its public key: write KEY@HOST:PORT, or set "
                "HOSTCALL_DAEMON_KEY"
            )
        try:
            return cls(Address.parse(address), parse_key(key))
        except ValueError as error:
            raise ValueError(f"cannot connect to {text!r}: {error}") from None

    def __str__(self) -> str:
        return str(self.address)


def connect(
    client: zmq.Socket[bytes], remote: Remote, patience: float, again: bool
) -> zmq.Socket[bytes]:
    """Returns a socket that becomes readable when the connection breaks. Only a daemon that has
    answered before is waited for, since it may be restarting."""
    secret = read_secret(own_key_file())
    client.set(zmq.CURVE_SECRETKEY, secret)
    client.set(zmq.CURVE_PUBLICKEY, public_key(secret))
    client.set(zmq.CURVE_SERVERKEY, remote.key)
    client.set(zmq.IPV6, ":" in remote.address.host)
    outcomes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    events = client.get_monitor_socket(
        outcomes | zmq.EVENT_DISCONNECTED | (0 if again else zmq.EVENT_CONNECT_RETRIED)
    )
    try:
        client.connect(f"tcp://{remote.address.resolved()}")
    except (OSError, UnicodeError) as error:
        raise HostcallError(f"cannot find {remote}: {error}") from None
    deadline = time.monotonic() + patience
    outcome = _next_event(events, deadline)
    # A daemon that is dying can still take a connection, and then drops it.
    while again and outcome == zmq.EVENT_DISCONNECTED and (later := _next_event(events, deadline)):
        outcome = later
    match outcome:
        case zmq.EVENT_HANDSHAKE_SUCCEEDED:
            return events
        case zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            why = f"does not allow your key: its tcp_allow needs USER:{public_key(secret).hex()}"
        case zmq.EVENT_DISCONNECTED:
            why = "hung up: see whether that is its public key, or else its log"
        case _:
            why = "does not answer: see whether it runs, with that tcp_address"
    raise HostcallError(f"the daemon at {remote} {why}")


def _next_event(events: zmq.Socket[bytes], deadline: float) -> int | None:
    if (left := deadline - time.monotonic()) <= 0 or not events.poll(int(left * 1000)):
        return None
    return int(struct.unpack_from("H", events.recv_multipart()[0])[0])


def parse_key(text: str) -> bytes:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise ValueError("a key is 64 hex digits, as `hostcall key` prints it")
    return bytes.fromhex(text)


def own_key_file() -> Path:
    usual = platformdirs.user_config_path("hostcall") / "key"
    return expand_user(os.environ.get("HOSTCALL_KEY_FILE") or usual)


def read_secret(path: Path) -> bytes:
    try:
        return parse_key(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        advice = "; `hostcall key` makes one" if isinstance(error, FileNotFoundError) else ""
        raise HostcallError(f"cannot read the key {path}: {error.strerror}{advice}") from None
    except ValueError:
        raise HostcallError(f"{path} is not a key from `hostcall key`") from None


def ensure_secret(path: Path) -> bytes:
    """Reads the secret key, after making the file if there is none."""
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            print(z85.decode(zmq.curve_keypair()[1]).hex(), file=file)
    return read_secret(path)


def public_key(secret: bytes) -> bytes:
    return bytes(z85.decode(zmq.curve_public(z85.encode(secret))))
