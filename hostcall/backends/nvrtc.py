"""CUDA C++ to an instrumented cubin: NVRTC, the PTX pass, then nvJitLink. None needs a GPU."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from cuda import pathfinder
from cuda.bindings import nvjitlink, nvrtc

from hostcall import cache
from hostcall.backends.program import Entry, Parameter, Source
from hostcall.errors import CompileError, HostcallError
from hostcall.instrument import ptx, redirect, registers

OLDEST = (12, 4)  # for 16-byte stores

# Options that NVRTC hands to its own assembler, and the spelling that ours takes.
_ASSEMBLER_OPTIONS = {
    r"--?maxrregcount[= ](\d+)": r"-maxrregcount=\1",
    r"(?:--ptxas-options|-Xptxas)[= ](.+)": r"-Xptxas=\1",
    r"--?fmad[= ]false": "-Xptxas=--fmad=false",
    r"-G|--device-debug": "-g",
    r"-lineinfo|--generate-line-info": "-lineinfo",
}
_ARCHITECTURE = re.compile(r"(?:--?arch|--gpu-architecture)[= ](?:sm|compute)_(\w+)")


class Binary(msgspec.Struct):
    cubin: bytes
    entries: list[Entry]
    lowered: dict[str, str]  # name expression to symbol
    registers: dict[str, int]  # by symbol


def version() -> tuple[int, int]:
    major, minor = _checked(nvrtc.nvrtcVersion())
    return major, minor


def require_compilers() -> None:
    found, linker = version(), tuple(nvjitlink.version())
    if found < OLDEST:
        raise HostcallError("NVRTC {}.{} is older than {}.{}".format(*found, *OLDEST))
    if linker < found:
        raise HostcallError("nvJitLink {}.{} is older than NVRTC {}.{}".format(*linker, *found))


def key(source: Source, architecture: str) -> str:
    return source.key(architecture, version(), nvjitlink.version())


def load(source: Source, architecture: str, key: str) -> Binary:
    path = cache.fetch(f"{key}.cuda", lambda: msgspec.msgpack.encode(build(source, architecture)))
    return msgspec.msgpack.decode(path.read_bytes(), type=Binary)


def build(source: Source, architecture: str) -> Binary:
    options = []
    for option in source.options:
        if chosen := _ARCHITECTURE.fullmatch(option):
            architecture = chosen[1]
        else:
            options.append(option)
    # NVRTC copies the name into the PTX unescaped, where these would not assemble.
    filename = re.sub(r'["\\]|[^ -~]', "_", source.filename)
    changed = msgspec.structs.replace(source, filename=filename, options=tuple(options))
    text, lowered = to_ptx(changed, architecture)
    entries = [Entry(kernel.name, _parameters(kernel)) for kernel in ptx.Module(text).kernels]

    assembler_options = [
        found.expand(spelling)
        for option in source.options
        for pattern, spelling in _ASSEMBLER_OPTIONS.items()
        if (found := re.fullmatch(pattern, option))
    ]

    def baseline(*, reports: bool) -> tuple[bytes, dict[str, int]]:
        return link(registers.baseline(text, reports=reports), [], architecture, assembler_options)

    cubin, counts = baseline(reports=True)
    if passed := redirect.instrument(text, {os.path.join(os.getcwd(), filename): source.filename}):
        asked = map(int, re.findall(r"maxrregcount[= ](\d+)", " ".join(options)))
        limits = registers.limits(counts, lambda: baseline(reports=False)[1], list(asked))
        cubin, counts = _link_within(passed, limits, architecture, assembler_options)
    return Binary(cubin, entries, lowered, counts)


def _link_within(
    text: str, limits: dict[str, int], architecture: str, options: Sequence[str]
) -> tuple[bytes, dict[str, int]]:
    limited = registers.limit(text, limits)
    objects = [runtime(architecture, registers.lowest_limit(limited))]
    try:
        return link(limited, objects, architecture, options)
    except CompileError as error:
        # The assembler cannot hold a function that is called by pointer to its callers' limit.
        over = limits.keys() & re.findall(r"function '([^']+)' with max regcount", error.log)
        if not over:
            raise
    rest = {kernel: limit for kernel, limit in limits.items() if kernel not in over}
    return _link_within(text, rest, architecture, options)


def runtime(architecture: str, most_registers: int) -> bytes:
    """runtime.cu as a relocatable cubin. The linker leaves out what a module does not call."""

    def compile() -> bytes:
        options = (f"-arch=sm_{architecture}", "-rdc=true", f"-maxrregcount={most_registers}")
        with _compiled(Source('#include "hostcall/runtime.cu"', "hostcall.cu", options)) as program:
            return _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)

    name = f"{cache.key(architecture, most_registers, version())}.cubin"
    return cache.fetch(name, compile).read_bytes()


def to_ptx(source: Source, architecture: str) -> tuple[str, dict[str, str]]:
    """The PTX, with line information, and the symbol of each name expression."""
    headers = (f"-I{directory}" for directory in _toolkit_headers())
    options = (*source.options, f"-arch=compute_{architecture}", "-lineinfo", *headers)
    with _compiled(msgspec.structs.replace(source, options=options)) as program:
        lowered = {
            name: _checked(nvrtc.nvrtcGetLoweredName(program, name.encode()))[0].decode()
            for name in source.name_expressions
        }
        text = _text(_output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
    if ".address_size" not in text:
        raise CompileError("these options give no PTX, which hostcall needs: leave out -dlto")
    return text, lowered


def link(
    text: str, objects: Sequence[bytes], architecture: str, options: Sequence[str] = ()
) -> tuple[bytes, dict[str, int]]:
    """Assembles PTX and links it with relocatable cubins. Returns it, and kernels' registers."""
    # A result from the linker's own cache would come without its log.
    options = [f"-arch=sm_{architecture}", "-verbose", "-no-cache", *options]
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
        log = _linker_output(linker, nvjitlink.get_info_log_size, nvjitlink.get_info_log)
    except nvjitlink.nvJitLinkError as error:
        log = _linker_output(linker, nvjitlink.get_error_log_size, nvjitlink.get_error_log)
        raise CompileError(_text(log).strip() or str(error)) from None
    finally:
        nvjitlink.destroy(linker)
    used = re.findall(r"properties for '([^']+)':\s+info\s*: used (\d+) registers", _text(log))
    return cubin, {name: int(count) for name, count in used}


@contextlib.contextmanager
def _compiled(source: Source) -> Iterator[Any]:
    options = [*source.options, f"-I{cache.INCLUDE}", f"-I{cache.INCLUDE / 'hostcall' / 'nvrtc'}"]
    if not any(re.match("--?std", option) for option in options):
        options.append("-std=c++17")
    if not {"-default-device", "--device-as-default-execution-space"} & {*options}:
        options.append("-default-device")

    name = os.fsencode(source.filename)
    [program] = _checked(nvrtc.nvrtcCreateProgram(source.text.encode(), name, 0, [], []))
    try:
        for expression in source.name_expressions:
            _checked(nvrtc.nvrtcAddNameExpression(program, expression.encode()))
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
        if status:
            log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise CompileError(_text(log).strip() or status.name)
        yield program
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _parameters(kernel: ptx.Function) -> tuple[Parameter, ...]:
    kinds: dict[str, Literal["integer", "float", "any"]]
    kinds = {"u": "integer", "s": "integer", "f": "float", "b": "any"}
    declared = re.findall(r"\.([usfb])(\d+)\b[^,\[]*(?:\[(\d+)\])?", kernel.parameters)
    return tuple(
        Parameter(int(bits) // 8 * int(count or 1), "struct" if count else kinds[letter])
        for letter, bits, count in declared
    )


@functools.cache
def _toolkit_headers() -> list[str]:
    """Where cuda_fp16.h, <cuda/std/...> and CuPy's own headers are, if they are installed."""
    directories = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    if (cupy := importlib.util.find_spec("cupy")) and cupy.origin:
        bundled = Path(cupy.origin).parent / "_core" / "include"
        libraries = [bundled / "cupy" / "_cccl" / name for name in ("cub", "thrust", "libcudacxx")]
        directories = [*map(str, libraries), str(bundled), *directories]
    return [directory for directory in directories if directory]


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise HostcallError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def _output(program: Any, get_size: Any, get: Any) -> bytes:
    data = bytearray(_checked(get_size(program))[0])
    _checked(get(program, data))
    return bytes(data)


def _linker_output(linker: int, get_size: Any, get: Any) -> bytes:
    data = bytearray(get_size(linker) + 1)
    get(linker, data)
    return bytes(data[:-1])


def _text(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")
