"""Where a job's warps stand: their markers and the calls that they wait in, grouped."""

import time
from pathlib import Path

import msgspec

from hostcall._native import CONSTANTS
from hostcall.errors import HostcallError
from hostcall.facts.rows import WarpId
from hostcall_service.store import files
from hostcall_service.store.stored_job import StoredJob

FILE_NAME = "markers.json"
MAY_HAVE_ENDED = "some of these warps may have ended, since a precompiled kernel's markers stay"
_KEPT = 16_384  # groups, which is a warp each on the largest GPU
_SAMPLES = 8
_TICK_SHIFT = CONSTANTS["coarse_time_shift"]


class Group(msgspec.Struct, omit_defaults=True):
    """Warps at a marker, or with no `value` in a call. Its fields are part of the store's
    format."""

    marker: str
    value: int | None
    kernel: str | None
    file: str | None
    line: int | None
    warps: int
    age: float
    samples: list[WarpId]
    trouble: str | None = None


def _read(directory: Path) -> list[Group]:
    """The groups as they were at the job's end."""
    try:
        return msgspec.json.decode((directory / FILE_NAME).read_bytes(), type=list[Group])
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise HostcallError(f"the job's {FILE_NAME} is damaged: {error}") from None


def packed(job: StoredJob) -> bytes | None:
    """The content of its file, as that would be now. An ended job's is not decoded, so that damage
    to it does not prevent a copy."""
    if not job.segment:
        return files.read_if_present(job.directory / FILE_NAME)
    return msgspec.json.encode(last[:_KEPT]) if (last := of_job(job)) else None


def of_job(job: StoredJob) -> list[Group]:
    """Groups the job's warps by where they stand. Smallest first, and among equals the oldest: that
    is where a stuck warp is."""
    if not (segment := job.segment):
        return _read(job.directory)
    if segment.closed():  # no kernel was left running
        return []
    contents = job.contents_with_notes()
    markers = segment.markers()
    calls = segment.waiting_calls()
    with contents.lock:
        contents.failures.read_frames()
        names = dict(contents.failures.marker_names)
    now = (time.time_ns() - job.meta.identity.clock_offset) >> _TICK_SHIFT
    found: dict[object, Group] = {}
    for is_call, units in ((False, markers), (True, calls)):
        for label, value, block, ticks in units:
            site = contents.site(label & 0xFFFF)
            name = "hc::call" if is_call else names.get((label & 0xFFFF, label >> 21), "?")
            signed = None if is_call else value - (value >> 31 << 32)
            empty = Group(name, signed, site.kernel, site.file, site.line, 0, 0.0, [])
            empty.trouble = MAY_HAVE_ENDED if site.precompiled and not is_call else None
            group = found.setdefault((name, signed, site), empty)
            behind = (now - ticks + 2**31) % 2**32 - 2**31
            group.warps += 1
            group.age = max(group.age, (behind << _TICK_SHIFT) / 1e9)
            if len(group.samples) < _SAMPLES:
                group.samples.append(WarpId(block, label >> 16 & 31))
    return sorted(found.values(), key=lambda group: (group.warps, -group.age))
