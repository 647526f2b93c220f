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
from hostcall.text import parse_size, size
from hostcall.wire import control, notes, remote
from hostcall.wire.home import expand_user
from hostcall_service.system import users

T = TypeVar("T")

SYSTEM_FILE = Path("/etc/hostcall/hostcall.toml")
PREFIX = "HOSTCALL_SERVE_"
_MOST = 1 << 56
_SWITCHES = {"true": True, "yes": True, "on": True, "1": True}
_SWITCHES |= {"false": False, "no": False, "off": False, "0": False}


def _setting(default: T, parse: Callable[[object], T], meaning: str) -> T:
    return dataclasses.field(default=default, metadata={"parse": parse, "meaning": meaning})


def _bytes(default: int, low: int, high: int, meaning: str) -> int:
    def parse(value: object) -> int:
        if not low <= (count := parse_size(str(value))) <= high:
            most = "" if high == _MOST else f" to {size(high)}"
            raise ValueError(f"must be from {size(low)}{most}")
        return count

    return _setting(default, parse, f"{meaning} ({size(default)})")


def _count(default: int, low: int, high: int, meaning: str) -> int:
    def parse(value: object) -> int:
        if not re.fullmatch(r"[0-9][0-9_]*", text := str(value).strip()):
            raise ValueError("must be a whole number")
        if not low <= int(text) <= high:
            raise ValueError(f"must be from {low:,} to {high:,}")
        return int(text)

    return _setting(default, parse, f"{meaning} ({default:,})")


def _seconds(default: float, low: float, high: float, meaning: str) -> float:
    def parse(value: object) -> float:
        found = re.fullmatch(r"([0-9]*\.?[0-9]+) *s?", str(value).strip())
        if not found or not low <= float(found[1]) <= high:
            raise ValueError(f"must be from {low:g} to {high:g} seconds")
        return float(found[1])

    return _setting(default, parse, f"{meaning} ({default:g})")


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
    store_bytes: int = _bytes(20 << 30, 4 << 20, _MOST, "the whole store")
    reserved_bytes: int = _bytes(256 << 20, 64 << 10, _MOST, "of that, what output may not take")
    job_output_bytes: int = _bytes(4 << 30, 512 << 10, _MOST, "one job's output; its heap log")
    job_note_bytes: int = _bytes(256 << 20, 64 << 10, _MOST, "one job's notes; its failures")
    job_sites: int = _count(notes.MAX_SITES, 1, notes.MAX_SITES, "call sites")
    job_live_blocks: int = _count(32_000_000, 32, 32_000_000, "blocks in one job's books")
    user_jobs: int = _count(10_000, 1, 1 << 30, "ended jobs kept for each user")
    user_segments: int = _count(128, 1, 1 << 16, "attached jobs of one user")
    user_segment_bytes: int = _bytes(16 << 30, 16 << 20, _MOST, "their segments together")
    frame_bytes: int = _bytes(64 << 10, 16 << 10, 64 << 10, "what a warp writes at once")
    string_bytes: int = _bytes(4 << 10, 16, 32 << 10, "one string argument")
    call_text_bytes: int = _bytes(64 << 10, 64, 64 << 10, "the text of one call")
    request_bytes: int = _bytes(64 << 10, 4 << 10, control.MAX_REQUEST_BYTES, "one request")
    reply_bytes: int = _bytes(4 << 20, 512 << 10, 64 << 20, "one reply")
    long_poll_seconds: float = _seconds(30, 0.1, control.MAX_WAIT_SECONDS, "a follower's wait")
    sync_seconds: float = _seconds(5, 0.1, 60, "between syncs of what was stored")
    metrics_address: remote.Address | None = _setting(None, _address, "HOST:PORT for Prometheus")
    journal_socket: Path | None = _setting(None, _path, "the journal's, if not the usual one")
    forward_errors: bool = _setting(True, _switch, "log device errors (true)")
    forward_lines: int = _count(0, 0, 10_000, "lines of a job's output to log each second")
    tcp_address: remote.Address | None = _setting(None, _address, "HOST:PORT for --connect")
    tcp_key_file: Path | None = _setting(None, _path, "the daemon's key, from `hostcall key`")
    tcp_allow: tuple[tuple[bytes, int], ...] = _setting((), _allowed, "USER:PUBLIC_KEY, ...")


SETTINGS = {field.name: field.metadata for field in dataclasses.fields(Config)}


def load(file: str | None, system: bool, flags: Mapping[str, str]) -> Config:
    """A file that was not asked for by name may be absent."""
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
        values |= _parsed(f"--{key.replace('_', '-')}", key, value)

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
