"""PTX to an instrumented cubin: the pass, and then nvJitLink. It needs no GPU."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from cuda.bindings import nvjitlink

from hostcall import cache
from hostcall.backends import nvrtc
from hostcall.errors import CompileError, HostcallError
from hostcall.instrument import checks, elf, ptx, redirect, registers

# Options that NVRTC hands to its own assembler, and the spelling that ours takes.
_ASSEMBLER_OPTIONS = {
    r"--?maxrregcount[= ](\d+)": r"-maxrregcount=\1",
    r"(?:--ptxas-options|-Xptxas)[= ](.+)": r"-Xptxas=\1",
    r"--?fmad[= ]false": "-Xptxas=--fmad=false",
    r"-G|--device-debug": "-g",
    r"-lineinfo|--generate-line-info": "-lineinfo",
}


def require_compilers() -> None:
    found, linker = nvrtc.version(), tuple(nvjitlink.version())
    if found < nvrtc.OLDEST:
        raise HostcallError("NVRTC {}.{} is older than {}.{}".format(*found, *nvrtc.OLDEST))
    if linker < found:
        raise HostcallError("nvJitLink {}.{} is older than NVRTC {}.{}".format(*linker, *found))


def versions() -> object:
    return nvrtc.version(), nvjitlink.version()


def assembler_options(options: Sequence[str]) -> list[str]:
    return [
        found.expand(spelling)
        for option in options
        for pattern, spelling in _ASSEMBLER_OPTIONS.items()
        if (found := re.fullmatch(pattern, option))
    ]


def architecture_of(text: str) -> str:
    return str(re.findall(r"^\s*\.target\s+sm_(\w+)", text, re.M)[0])


def within_version(text: str) -> str:
    """Triton declares the newest PTX version that its own assembler knows, which ours may refuse.
    An instruction that really needs that version is still refused."""
    major, minor = nvjitlink.version()
    newest = (major - 4, minor - 1 if major == 12 and minor >= 6 else minor)

    def lower(found: re.Match[str]) -> str:
        return ".version {}.{}".format(*min(newest, (int(found[1]), int(found[2]))))

    return ptx.VERSION.sub(lower, text, count=1)


def load(text: str, options: Sequence[str], file_names: Mapping[str, str]) -> bytes:
    """For a framework's PTX, through the cache. Its kernels launch as they are, printf and all."""

    def build() -> bytes:
        expanded = checks.expand(within_version(text))
        return finish(expanded, architecture_of(text), options, file_names, True)[0]

    key = cache.key(text, options, file_names, versions())
    return cache.fetch(f"{key}.cubin", build).read_bytes()


def finish(
    text: str,
    architecture: str,
    options: Sequence[str],
    file_names: Mapping[str, str],
    launches: bool,
) -> tuple[bytes, dict[str, int]]:
    """The cubin, and its kernels' registers. `launches` says that CUDA's own calls did not stop
    that, so the registers that they cost may be kept."""

    def baseline(*, reports: bool) -> tuple[bytes, dict[str, int]]:
        return link(registers.baseline(text, reports=reports), [], architecture, options)

    cubin, counts = baseline(reports=True)
    if not (passed := redirect.instrument(text, file_names)):
        return cubin, counts
    asked = map(int, re.findall(r"maxrregcount[= ](\d+)", " ".join(options)))
    limits = registers.limits(
        counts, lambda: counts if launches else baseline(reports=False)[1], list(asked)
    )

    def within(limited: str) -> tuple[bytes, dict[str, int]]:
        objects = [nvrtc.runtime(architecture, registers.lowest_limit(limited))]
        return link(limited, objects, architecture, options)

    return registers.assemble_within(passed, limits, within)


def link(
    text: str, objects: Sequence[bytes], architecture: str, options: Sequence[str] = ()
) -> tuple[bytes, dict[str, int]]:
    """Assembles PTX and links it with relocatable cubins. Returns it, and kernels' registers."""
    options = [f"-arch=sm_{architecture}", "-no-cache", *options]  # we have our own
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
