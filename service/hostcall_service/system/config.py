"""The daemon's settings: defaults, then one TOML file, then the environment, then flags."""

from __future__ import annotations

import dataclasses
import difflib
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from hostcall.errors import HostcallError
from hostcall.wire.homes.home import expand_user
from hostcall.wire.jobs import notes
from hostcall.wire.queries import control, remote
from hostcall.wording.text import parse_size, size
from hostcall_service.system import users

T = TypeVar("T")

SYSTEM_FILE = Path("/etc/hostcall/hostcall.toml")
PREFIX = "HOSTCALL_SERVE_"
_MOST = 1 << 56
_SWITCHES = {"true": True, "yes": True, "on": True, "1": True}
_SWITCHES |= {"false": False, "no": False, "off": False, "0": False}


def _setting(default: T, parse: Callable[[object], T], form: str, meaning: str) -> T:
    """A field of `Config`. `--help` shows `form` after its flag, and then `meaning`."""
    metadata = {"parse": parse, "form": form, "meaning": meaning}
    return dataclasses.field(default=default, metadata=metadata)


def _bytes(default: int, low: int, high: int, meaning: str) -> int:
    def parse(value: object) -> int:
        if not low <= (count := parse_size(str(value))) <= high:
            most = "" if high == _MOST else f" to {size(high)}"
            raise ValueError(f"must be from {size(low)}{most}")
        return count

    return _setting(default, parse, "SIZE", f"{meaning} (default: {size(default)})")


def _count(default: int, low: int, high: int, meaning: str) -> int:
    def parse(value: object) -> int:
        if not re.fullmatch(r"[0-9][0-9_]*", text := str(value).strip()):
            raise ValueError("must be a whole number")
        if not low <= int(text) <= high:
            raise ValueError(f"must be from {low:,} to {high:,}")
        return int(text)

    return _setting(default, parse, "N", f"{meaning} (default: {default:,})")


def _seconds(default: float, low: float, high: float, meaning: str) -> float:
    def parse(value: object) -> float:
        found = re.fullmatch(r"([0-9]*\.?[0-9]+) *s?", str(value).strip())
        if not found or not low <= float(found[1]) <= high:
            raise ValueError(f"must be from {low:g} to {high:g} seconds")
        return float(found[1])

    return _setting(default, parse, "SECONDS", f"{meaning} (default: {default:g})")


def _switch(value: object) -> bool:
    if (word := str(value).strip().lower()) not in _SWITCHES:
        raise ValueError("must be true or false")
    return _SWITCHES[word]


def _address(value: object) -> remote.Address | None:
    return remote.Address.parse(text) if (text := str(value).strip()) else None


def _path(value: object) -> Path | None:
    if not isinstance(value, str) or (value and not expand_user(value).is_absolute()):
        raise ValueError("must be an absolute path")
    return expand_user(value) if value else None


def _allowed(value: object) -> tuple[tuple[bytes, int], ...]:
    entries = value if isinstance(value, list) else str(value).replace(",", " ").split()
    keys: dict[bytes, int] = {}
    for entry in entries:
        user, colon, key = str(entry).partition(":")
        if not colon:
            raise ValueError('must be a list of "USER:PUBLIC_KEY"')
        uid = users.uid_of(user.strip())
        if keys.setdefault(remote.parse_key(key), uid) != uid:
            raise ValueError("gives one key to two users")
    return tuple(keys.items())


@dataclass(frozen=True)
class Config:
    """The settings. Each field is also a flag, a variable and a key in the file."""

    store_bytes: int = _bytes(
        20 << 30,
        4 << 20,
        _MOST,
        "disk space for all jobs together; past it, the oldest output is deleted",
    )
    reserved_bytes: int = _bytes(
        256 << 20,
        64 << 10,
        _MOST,
        "the part of that space which is kept free of output, for errors and leaks",
    )
    job_output_bytes: int = _bytes(
        4 << 30,
        512 << 10,
        _MOST,
        "disk space for one job's output, and again for its mallocs and frees",
    )
    job_note_bytes: int = _bytes(
        256 << 20,
        64 << 10,
        _MOST,
        "disk space for one job's call sites and time marks, and again for its errors",
    )
    job_sites: int = _count(
        notes.MAX_SITES,
        1,
        notes.MAX_SITES,
        "how many places in one job's code may call printf, assert, malloc or free",
    )
    job_live_blocks: int = _count(
        32_000_000,
        32,
        32_000_000,
        "how many of a job's unfreed heap blocks are tracked for leak reports",
    )
    user_jobs: int = _count(10_000, 1, 1 << 30, "how many ended jobs are kept for each user")
    user_segments: int = _count(128, 1, 1 << 16, "how many jobs one user may run at once")
    user_segment_bytes: int = _bytes(
        16 << 30, 16 << 20, _MOST, "shared memory for all the running jobs of one user"
    )
    frame_bytes: int = _bytes(
        64 << 10,
        16 << 10,
        64 << 10,
        "the most printf data that a warp sends at once; more is split or cut",
    )
    string_bytes: int = _bytes(4 << 10, 16, 32 << 10, "where a string argument of printf is cut")
    call_text_bytes: int = _bytes(64 << 10, 64, 64 << 10, "where the text of one printf is cut")
    request_bytes: int = _bytes(
        64 << 10, 4 << 10, control.MAX_REQUEST_BYTES, "the largest request that a client may send"
    )
    reply_bytes: int = _bytes(
        4 << 20, 512 << 10, 64 << 20, "the largest reply; a longer answer comes in several"
    )
    long_poll_seconds: float = _seconds(
        30,
        0.1,
        control.MAX_WAIT_SECONDS,
        "how long a request of `tail -f` waits for output before the client asks again",
    )
    sync_seconds: float = _seconds(
        5, 0.1, 60, "time between flushes to the disk, which is what a power cut can lose"
    )
    metrics_address: remote.Address | None = _setting(
        None, _address, "HOST:PORT", "offer Prometheus metrics here, with no login (default: off)"
    )
    journal_socket: Path | None = _setting(
        None, _path, "PATH", "log to this journal socket (default: systemd's, or standard error)"
    )
    forward_errors: bool = _setting(
        True, _switch, "true|false", "copy kernels' errors to that log (default: true)"
    )
    forward_lines: int = _count(
        0, 0, 10_000, "how many lines of each job's output to copy to that log in a second"
    )
    tcp_address: remote.Address | None = _setting(
        None,
        _address,
        "HOST:PORT",
        "answer other machines' --connect here; needs the next two (default: off)",
    )
    tcp_key_file: Path | None = _setting(
        None, _path, "PATH", "the daemon's secret key, made by `hostcall key PATH`"
    )
    tcp_allow: tuple[tuple[bytes, int], ...] = _setting(
        (),
        _allowed,
        "USER:KEY,...",
        "the public keys that may connect, and the user that each acts as",
    )


SETTINGS = {field.name: field.metadata for field in dataclasses.fields(Config)}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def load(file: str | None, system: bool, flags: Mapping[str, str]) -> Config:
    """Reads the settings. A file that was not asked for by name may be absent."""
    named = file or os.environ.get("HOSTCALL_CONFIG")
    usual = SYSTEM_FILE if system else platformdirs.user_config_path("hostcall") / SYSTEM_FILE.name
    path = Path(named or usual)
    values: dict[str, Any] = {}
    if named or os.path.lexists(path):
        for key, value in _read(path).items():
            if _name(key) in values:
                raise HostcallError(f"{path}: {_name(key)} is set twice")
            values |= _parsed(f"{path}: {key}", key, value)
    for variable, value in os.environ.items():
        if variable.startswith(PREFIX):
            values |= _parsed(variable, variable.removeprefix(PREFIX), value)
    for key, value in flags.items():
        values |= _parsed(flag(key), key, value)

    config = Config(**values)
    if config.tcp_address and not (config.tcp_key_file and config.tcp_allow):
        raise HostcallError("tcp_address needs both tcp_key_file and tcp_allow")
    return config


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise HostcallError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise HostcallError(f"{path} is not UTF-8: save it as that") from None
    except tomllib.TOMLDecodeError as error:
        raise HostcallError(f"{path}: {error}; a size or an address needs quotes") from None


def _name(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _parsed(origin: str, key: str, value: object) -> dict[str, Any]:
    if (name := _name(key)) not in SETTINGS:
        near = difflib.get_close_matches(name, SETTINGS, 1)
        advice = f"did you mean {near[0]}?" if near else "`hostcall serve --help` lists them"
        raise HostcallError(f"{origin} is not a setting: {advice}")
    try:
        return {name: SETTINGS[name]["parse"](value)}
    except (ValueError, HostcallError) as error:
        raise HostcallError(f"{origin} = {value!r}: {error}") from None
