"""PTX to an instrumented cubin: the pass, and then nvJitLink. Only setmaxnreg needs a GPU."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from cuda.bindings import nvjitlink

from hostcall import driver
from hostcall.compile import cache, nvrtc
from hostcall.driver import driver_version
from hostcall.errors import CompileError, HostcallError
from hostcall.instrument import checks, elf, ptx, redirect, registers, splice
from hostcall.instrument.sites import SITES_GLOBAL

Counts = Mapping[str, int]  # registers, by a kernel's symbol

# Options that NVRTC hands to its own assembler, and the spelling that ours takes.
_ASSEMBLER_OPTIONS = {
    r"--?maxrregcount[= ](\d+)": r"-maxrregcount=\1",
    r"(?:--ptxas-options|-Xptxas)[= ](.+)": r"-Xptxas=\1",
    r"--?fmad[= ]false": "-Xptxas=--fmad=false",
    r"-G|--device-debug": "-g",
    r"-lineinfo|--generate-line-info": "-lineinfo",
}


def require_compilers() -> None:
    """Raises unless NVRTC and nvJitLink are new enough."""
    found = nvrtc.version()
    linker = tuple(nvjitlink.version())
    if found < nvrtc.OLDEST:
        raise HostcallError("NVRTC {}.{} is older than {}.{}".format(*found, *nvrtc.OLDEST))
    if linker < found:
        raise HostcallError("nvJitLink {}.{} is older than NVRTC {}.{}".format(*linker, *found))


def versions() -> object:
    return nvrtc.version(), nvjitlink.version(), driver_version()


def assembler_options(options: Sequence[str]) -> list[str]:
    return [
        found.expand(spelling)
        for option in options
        for pattern, spelling in _ASSEMBLER_OPTIONS.items()
        if (found := re.fullmatch(pattern, option))
    ]


def load(
    text: str,
    options: Sequence[str],
    file_names: Mapping[str, str],
    plain: Counts,
    architecture: str | None = None,
) -> bytes:
    """Instruments a framework's PTX, through the cache. `plain` is from its own binary."""

    def build() -> bytes:
        known = ptx.within_version(text, _ptx_version(nvjitlink.version()))
        target = architecture or ptx.architecture_of(text)
        return instrument_and_link(checks.expand(known), target, options, file_names, plain)[0]

    name = cache.key(text, options, file_names, plain, architecture, versions())
    return cache.read(f"{name}.cubin", build)


def instrument_and_link(
    text: str,
    architecture: str,
    options: Sequence[str],
    file_names: Mapping[str, str],
    plain: Counts,
) -> tuple[bytes, Counts]:
    """The image to load, and its kernels' registers.

    Each kernel keeps the occupancy that it has in `plain`, the binary that the program would have
    run. Where there is none, a link with CUDA's own services stands in for it, but that can need
    more registers than a compiler that sees the whole program.
    """

    def baseline(*, reports: bool) -> tuple[bytes, Counts]:
        return link(registers.baseline(text, reports=reports), [], architecture, options)

    instrumented = redirect.instrument(text, file_names)
    trading = registers.trading_kernels(text)
    if not instrumented and not trading:
        return baseline(reports=True)
    counts = plain or baseline(reports=True)[1]
    asked = [int(most) for most in re.findall(r"maxrregcount[= ](\d+)", " ".join(options))]
    limits = registers.limits(counts, lambda: plain or baseline(reports=False)[1], asked)
    if trading:
        limited = {kernel: most for kernel, most in limits.items() if kernel not in trading}
        limited |= dict.fromkeys(trading, min(asked)) if asked else {}
        image = ptx_for_driver(registers.limit(instrumented or text, limited, every_kernel=True))
        if _driver_assembles(image):
            return image, counts
        if plain:
            raise CompileError("its setmaxnreg leaves too few registers for hostcall's calls")
    if not instrumented:
        return baseline(reports=True)
    return _link_within(instrumented, architecture, options, limits)


def ptx_for_driver(text: str) -> bytes:
    """The module with the runtime in it, for the driver to assemble whole. nvJitLink would make
    relocatable code, which drops setmaxnreg."""
    if SITES_GLOBAL in text:
        text = with_runtime(text, registers.least_traded(text))
    return ptx.within_version(text, _ptx_version(driver_version() or nvjitlink.version())).encode()


def _driver_assembles(image: bytes) -> bool:
    """Whether the driver can load this PTX in the calling thread's context."""
    module = bytearray(8)
    if not driver_version() or driver.LOCAL.status("cuModuleLoadData", module, image):
        return False
    driver.LOCAL.call("cuModuleUnload", int.from_bytes(module, "little"))
    return True


def with_runtime(instrumented: str, most_registers: int | None = None) -> str:
    """One module that needs no link, for whatever assembler takes the PTX that went in."""
    runtime = nvrtc.runtime_ptx(ptx.architecture_of(instrumented))
    runtime = ptx.within_version(runtime, ptx.version_of(instrumented))
    return splice.splice(instrumented, runtime, "", most_registers)


def _link_within(
    instrumented: str, architecture: str, options: Sequence[str], limits: Counts
) -> tuple[bytes, Counts]:
    """Links the module with the runtime, and holds each kernel to its limit of registers."""

    def with_options(options: Sequence[str], limited: str) -> tuple[bytes, Counts]:
        objects = [nvrtc.runtime(architecture, registers.lowest_limit(limited))]
        return link(limited, objects, architecture, options)

    cubin, counts = registers.assemble_within(
        instrumented, limits, functools.partial(with_options, options)
    )
    exceeded = [most for kernel, most in limits.items() if counts.get(kernel, 0) > most]
    if not exceeded or any("maxrregcount" in option for option in options):
        return cubin, counts
    # A kernel's limit does not reach a function that it calls by pointer. The module's does.
    limited = registers.limit(instrumented, limits, every_kernel=True)
    return with_options([*options, f"-maxrregcount={min(exceeded)}"], limited)


def _ptx_version(cuda: Sequence[int]) -> tuple[int, int]:
    """The newest that this version of CUDA knows."""
    major, minor = cuda
    return major - 4, minor - 1 if major == 12 and minor >= 6 else minor


def link(
    text: str, objects: Sequence[bytes], architecture: str, options: Sequence[str] = ()
) -> tuple[bytes, dict[str, int]]:
    """Assembles PTX and links it with relocatable cubins. Returns it, and kernels' registers."""
    options = [f"-arch=sm_{architecture}", *options]
    if tuple(nvjitlink.version()) >= (12, 5):  # the first with a cache, and we have our own
        options.append("-no-cache")
    try:
        linker = nvjitlink.create(len(options), options)
    except nvjitlink.nvJitLinkError as error:
        raise CompileError(f"nvJitLink does not take {' '.join(options)}: {error}") from None
    try:
        inputs = [(nvjitlink.InputType.PTX, text.encode())]
        for kind, data in inputs + [(nvjitlink.InputType.CUBIN, cubin) for cubin in objects]:
            nvjitlink.add_data(linker, kind, data, len(data), "module")
        nvjitlink.complete(linker)
        cubin = _linker_output(linker, nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin)
    except nvjitlink.nvJitLinkError as error:
        log = _linker_output(linker, nvjitlink.get_error_log_size, nvjitlink.get_error_log)
        raise CompileError(nvrtc.as_text(log).strip() or str(error)) from None
    finally:
        nvjitlink.destroy(linker)
    return cubin, elf.registers(cubin)


def _linker_output(linker: int, get_size: Any, get: Any) -> bytes:
    data = bytearray(get_size(linker) + 1)
    get(linker, data)
    return bytes(data[:-1])
