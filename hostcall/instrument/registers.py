"""Keeping the runtime from costing a kernel its occupancy, which can make its launch fail.

A call of CUDA's own services preserves nearly all registers, and a call of ours only half, so the
assembler would give the kernel more. Held to a limit, it saves them around the call.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from hostcall.instrument import ptx

FREE = 32  # up to this many, every GPU holds all the warps that it can


def tier(registers: int) -> int:
    """The most registers that leave a kernel as many resident warps as this many do.

    A quarter of a multiprocessor has 512 registers for each lane, and gives them out in eights.
    """
    warps = 512 // (-(-max(registers, FREE) // 8) * 8)
    return min(512 // warps // 8 * 8, 255)


def limit(text: str, limits: Mapping[str, int]) -> str:
    """Limits the kernels that call the runtime, unless they have a limit of their own."""
    module = ptx.Module(text)
    for kernel in module.kernels:
        if kernel.name not in limits or ".maxnreg" in kernel.head:
            continue
        if any(name.startswith("__hostcall_") for name in module.reachable([kernel.name])):
            kernel.head += f"\n.maxnreg {limits[kernel.name]}\n"
    return str(module)


def lowest_limit(text: str) -> int:
    """What the runtime may use: a kernel has the registers of the hungriest function it calls."""
    return min([FREE, *map(int, re.findall(r"\.maxnreg\s+(\d+)", text))])
