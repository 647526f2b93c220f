"""What `--since` takes: a time mark, a duration or a time."""

import datetime
import re
import time

from hostcall.wire.jobs import attach
from hostcall.wire.queries import control
from hostcall.wording.text import as_stored

Since = str | float | datetime.datetime | datetime.timedelta | None

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_TERM = rf"(\d+(?:\.\d+)?)\s*({'|'.join(sorted(_UNITS, reverse=True))})\s*"


def resolve(since: Since) -> control.Since:
    """Unix seconds, or else the name of a time mark. A time with no zone is local."""
    if isinstance(since, datetime.timedelta):
        return time.time() - since.total_seconds()
    if isinstance(since, datetime.datetime):
        return since.timestamp()
    if not isinstance(since, str):
        return None if since is None else float(since)

    text = since.strip()
    if re.fullmatch(f"(?:{_TERM})+", text, re.I):
        terms = re.findall(_TERM, text.lower())
        return time.time() - sum(float(count) * _UNITS[unit] for count, unit in terms)
    if re.fullmatch(r"\d{10}(\.\d+)?", text):
        return float(text)
    try:
        if re.match(r"\d{4}-\d\d-\d\d", text):
            return datetime.datetime.fromisoformat(text.upper()).timestamp()
        if re.match(r"\d\d?:\d\d", text):  # the last time that the clock showed it
            clock = datetime.time.fromisoformat(re.sub(r"^(\d):", r"0\1:", text))
            moment = datetime.datetime.combine(datetime.date.today(), clock)
            if moment.timestamp() > time.time():
                moment -= datetime.timedelta(days=1)
            return moment.timestamp()
    except ValueError:
        pass
    return as_stored(since)


def check_mark_name(name: str) -> str:
    """Returns the name as the daemon is to store it."""
    name = as_stored(name)
    attach.check_name("a mark's name", name)
    if not isinstance(resolve(name), str):
        raise ValueError(f"--since would read {name!r} as a time: give the mark another name")
    return name
