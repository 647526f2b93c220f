"""`hostcall export`: a run as a home of its own, as a trace, as a page, or as flame graphs."""

from pathlib import Path

from hostcall.errors import HostcallError
from hostcall.facts.jobs import JobInfo
from hostcall_client.daemons import Daemons
from hostcall_client.export import home, page, speedscope, trace

_WRITERS = {
    "home": home.write,
    "trace": trace.write,
    "html": page.write,
    "speedscope": speedscope.write,
}


def write(daemons: Daemons, jobs: list[JobInfo], format: str, path: Path) -> None:
    """Exports a run's `jobs`, which are given oldest first."""
    if format not in _WRITERS:
        raise ValueError(f"there is no format {format!r}: choose from {', '.join(_WRITERS)}")
    try:
        _WRITERS[format](daemons, jobs, path)
    except OSError as error:
        raise HostcallError(f"cannot write {path}: {error.strerror or error}") from None
