"""The diagnosis of a run that has run out of memory, misused a free, or holds more and more."""

from __future__ import annotations

import shlex

from hostcall.facts.reports import ErrorGroup, Holding
from hostcall.facts.stacks import called_within, origin, users_frame
from hostcall.views.error_text import holders_of
from hostcall.wording.text import size
from hostcall_client.diagnosis.answer import Diagnosis, Run
from hostcall_client.memory import Coverage

_SHOWN_LINES = 4


def add_to(found: Diagnosis, run: Run, error: ErrorGroup) -> None:
    """For an error of the host's allocations."""
    job = run.job_of(error.host, error.job)
    role = "asked for at" if error.asked_bytes is not None else "freed at"
    found.source = run.quote(job, role, error.file, error.line)
    growing = next((row for row in error.held if row.trend == "growing" and row.stack), None)
    if frame := growing and users_frame(growing.stack):
        found.source += run.quote(job, "what grows is from", frame.file, frame.line)
    found.evidence[:0] = holders_of(error, _SHOWN_LINES)
    if growing and (called := called_within(growing.stack)):
        found.evidence.append(f"most of what grows is made by {called}")
    found.next = _advice(run, error, growing)


def of_growth(run: Run, coverage: Coverage) -> Diagnosis | None:
    """For a run with no other finding."""
    if not (rows := [row for row in coverage.growing() if row.owner != "library"]):
        return None
    first = min(rows, key=lambda row: row.owner != "user")
    job = run.job_of(first.host, first.job)
    what = f"memory from {origin(first.stack)}" if first.stack else f"{first.name}'s pool"
    found = run.answer("leak", f"no kernel failed or hung, but {what} keeps growing", job)
    found.stack = first.stack
    if frame := users_frame(first.stack):
        found.source = run.quote(job, "allocated at", frame.file, frame.line)
    found.evidence = coverage.others(["heap"])
    found.next = f"`hostcall leaks {shlex.quote(run.name)}` has each line, with its trend"
    if not first.stack and first.name in ("PyTorch", "CuPy") and not coverage.is_tracked("pool"):
        found.next = "run it again with `hostcall run --memory pool`, for the line that grows"
    return found


def _advice(run: Run, error: ErrorGroup, growing: Holding | None) -> str:
    def held_by(owner: str) -> int:
        return sum(row.bytes for row in error.held if row.owner == owner and row.on_card)

    if error.asked_bytes is None:
        return "free each block once, by the address and with the call that its allocation gave"
    if growing and growing.memory == "pool":
        return "drop the references to what that line makes: a slice or a view keeps all of it"
    if growing:
        return "free what that line makes, or drop the references that keep it"
    own = sum(map(held_by, ("user", "pool", "spare", "library")))
    if (error.free_bytes or 0) < error.asked_bytes < held_by("rest") - own:
        return "most of the card is held outside this program: see nvidia-smi for who has it"
    pools = {row.name for row in error.held if row.owner == "pool" and not row.pinned}
    if pools & {"PyTorch", "CuPy"} and not any(row.memory == "pool" for row in error.held):
        return "run it again with `hostcall run --memory pool`, to see who holds what in the pool"
    if (spare := held_by("spare")) > error.asked_bytes:
        return (
            f"the pool has {size(spare)} spare, in pieces: see its settings against fragmentation"
        )
    return f"ask for less, or hold less: `hostcall allocs {shlex.quote(run.name)}` has each line"
