"""`hostcall run --save-launch`: which of a failed launch's memory goes into the file."""

import functools
import os
from pathlib import Path

from hostcall.errors import HostcallError
from hostcall.interposer.companion.after_fault.arguments import Arguments
from hostcall.interposer.companion.remote_driver import before_leaving
from hostcall.postmortem.rerun import launch_file
from hostcall.postmortem.rerun.plan import Plan, Region, SavedLaunch, Saving
from hostcall.postmortem.rerun.second_process import SecondProcesses
from hostcall.system import disk
from hostcall.wording.text import size


def save(
    path: str,
    plan: Plan,
    arguments: Arguments,
    cause: str,
    architecture: int,
    processes: SecondProcesses,
) -> None:
    """`plan` has just that launch. The file appears whole or not at all, and is its owner's alone.
    Raises HostcallError or OSError."""
    [candidate], [code] = plan.candidates, plan.images
    mapped = [Region(each.address, each.size) for each in candidate.blocks]
    # The rest of a pool's segments has other tensors, which are none of the launch's business.
    given = {
        Region(known.start, known.block.size)
        for each in arguments.pointers
        if (known := each.meaning.known) and not (known.is_segment and each.member is not None)
        if any(region.holds(known.start) for region in mapped)
    }
    saved = [*{each.address: each for each in sorted(given)}.values()]
    if (total := sum(each.size for each in saved)) > launch_file.MOST_BYTES:
        most = size(launch_file.MOST_BYTES)
        raise HostcallError(f"it was given {size(total)} of memory, and a file takes up to {most}")
    launch = SavedLaunch(candidate.kernels[0], cause, architecture, plan.stack_limit, mapped, saved)
    private = functools.partial(os.open, mode=0o600)
    with disk.replacing(Path(path)) as draft, open(draft, "xb", opener=private) as file:
        before_leaving.append(draft.unlink)  # the program can die meanwhile
        processes.save(plan.device, Saving(launch, code, candidate.blocks, file.fileno()))
