"""Keeping the runtime from costing a kernel its occupancy, which can make its launch fail.

A call of CUDA's own services preserves nearly all registers, and a call of ours only half, so the
assembler would give the kernel more. Held to a limit, it saves them around the call.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from hostcall.errors import CompileError
from hostcall.instrument import ptx

T = TypeVar("T")

FREE = 32  # up to this many, every GPU holds all the warps that it can
ANY_BLOCK = 64  # and up to this many, a block of any size can be launched

_REPORTS = {"vprintf", "__assertfail", "__hc_check", "__hc_bounds", "__hc_mark", "__hc_index"}
_VPRINTF = "\n.extern .func (.param .b32 r) vprintf(.param .b64 a, .param .b64 b);\n"


def tier(registers: int) -> int:
    """The most registers that leave a kernel as many resident warps as this many do.

    A quarter of a multiprocessor has 512 registers for each lane, and gives them out in eights.
    """
    warps = 512 // (-(-max(registers, FREE) // 8) * 8)
    return min(512 // warps // 8 * 8, 255)


def limits(
    counts: Mapping[str, int],
    without_reports: Callable[[], Mapping[str, int]],
    asked: Sequence[int],
) -> dict[str, int]:
    """What each kernel may use, from its baseline's counts and the user's own limits."""
    found = {kernel: min([tier(count), *asked]) for kernel, count in counts.items()}
    if max(counts.values(), default=0) <= ANY_BLOCK:
        return found
    bare = without_reports()  # a new print must not stop a launch
    return {kernel: min(most, tier(max(bare[kernel], ANY_BLOCK))) for kernel, most in found.items()}


def assemble_within(text: str, limits: Mapping[str, int], assemble: Callable[[str], T]) -> T:
    """Assembles the module with as many of the limits as the assembler can keep."""
    try:
        return assemble(limit(text, limits))
    except CompileError as error:
        # It cannot hold a function that is called by pointer to its callers' limit.
        over = limits.keys() & re.findall(r"function '([^']+)' with max regcount", error.log)
        if not over:
            raise
    return assemble_within(text, {k: v for k, v in limits.items() if k not in over}, assemble)


def limit(text: str, limits: Mapping[str, int], *, every_kernel: bool = False) -> str:
    """Limits the kernels that call the runtime, unless they have a limit of their own."""
    module = ptx.Module(text)
    for kernel in module.kernels:
        if kernel.name not in limits or ".maxnreg" in kernel.head:
            continue
        reached = module.reachable([kernel.name])
        if every_kernel or any(name.startswith("__hostcall_") for name in reached):
            kernel.head += f"\n.maxnreg {limits[kernel.name]}\n"
    return str(module)


def trading_kernels(text: str) -> set[str]:
    """The kernels whose warps trade registers with setmaxnreg. They must start with just the number
    that their launch bounds give them, or a warp waits for ever for registers that nobody has."""
    if "setmaxnreg" not in text:
        return set()
    module = ptx.Module(text)
    trading = {name for name, f in module.functions.items() if "setmaxnreg" in (f.body or "")}
    return {kernel.name for kernel in module.kernels if trading & module.reachable([kernel.name])}


def least_traded(text: str) -> int | None:
    """The fewest registers that setmaxnreg leaves any warp."""
    return min(map(int, re.findall(r"setmaxnreg\.\S+\s+(\d+)", text)), default=None)


def baseline(text: str, *, reports: bool) -> str:
    """The module in a form that links with no runtime, for counting its own registers. Without
    `reports`, as if it had none of the calls that only print or check."""
    module = ptx.Module(text)
    for function in module.functions.values():
        assert function.body is not None
        for call in reversed(function.calls):
            before = function.body[: call.start]
            rest = function.body[call.start :]
            if not reports and call.callee in _REPORTS:
                # With its block of parameters, which alone would crash the assembler.
                function.body = before.rpartition("{")[0] + rest.partition("}")[2]
            elif call.callee.startswith("__hc_"):
                function.body = before + rest.replace(call.callee, "vprintf", 1)
    if "__hc_" in text:
        module.remove_functions("__hc_.*|vprintf")
        module.items.insert(0, _VPRINTF)
    return str(module)


def lowest_limit(text: str) -> int:
    """What the runtime may use: a kernel has the registers of the hungriest function it calls."""
    return min([FREE, *map(int, re.findall(r"\.maxnreg\s+(\d+)", text))])
