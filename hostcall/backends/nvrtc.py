"""CUDA C++ to an instrumented cubin: NVRTC, the PTX pass, then nvJitLink. None needs a GPU."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from cuda import pathfinder
from cuda.bindings import nvjitlink, nvrtc

from hostcall import cache
from hostcall.backends.program import Entry, Parameter, Source
from hostcall.errors import CompileError, HostcallError
from hostcall.instrument import ptx, splice

OLDEST = (12, 4)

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
    registers: dict[str, int]


def version() -> tuple[int, int]:
    major, minor = _checked(nvrtc.nvrtcVersion())
    return major, minor


def require_compilers() -> None:
    found, linker = version(), tuple(nvjitlink.version())
    if found < OLDEST:
        raise HostcallError(f"NVRTC {found[0]}.{found[1]} is older than {OLDEST[0]}.{OLDEST[1]}")
    if linker < found:
        raise HostcallError(
            f"nvJitLink {linker[0]}.{linker[1]} is older than NVRTC {found[0]}.{found[1]}"
        )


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
    options += ["-lineinfo", *(f"-I{directory}" for directory in _toolkit_headers())]
    text, lowered = to_ptx(msgspec.structs.replace(source, options=tuple(options)), architecture)
    entries = [Entry(k.name, _parameters(k)) for k in ptx.Module(text).kernels]

    assembler_options = [
        found.expand(spelling)
        for option in source.options
        for pattern, spelling in _ASSEMBLER_OPTIONS.items()
        if (found := re.fullmatch(pattern, option))
    ]
    cubin, registers = assemble(text, architecture, assembler_options)
    file_names = {os.path.join(os.getcwd(), source.filename): source.filename}
    asked = re.findall(r"maxrregcount[= ](\d+)", " ".join(source.options))
    limits = {k: min([splice.register_tier(n), *map(int, asked)]) for k, n in registers.items()}
    if passed := splice.instrument(text, runtime_ptx(architecture), file_names, limits):
        cubin, registers = assemble(passed, architecture, assembler_options)
    return Binary(cubin, entries, lowered, registers)


def runtime_ptx(architecture: str) -> str:
    # Relocatable, since otherwise functions that no kernel calls are left out.
    source = Source('#include "hostcall/runtime.cu"', "hostcall.cu", ("-rdc=true",))
    name = f"{cache.key(architecture, version())}.ptx"
    return cache.fetch(name, lambda: to_ptx(source, architecture)[0].encode()).read_text()


def to_ptx(source: Source, architecture: str) -> tuple[str, dict[str, str]]:
    options = [*source.options, f"-arch=compute_{architecture}"]
    options += [f"-I{cache.INCLUDE}", f"-I{cache.INCLUDE / 'hostcall' / 'nvrtc'}"]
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
            raise CompileError(log.strip() or status.name)
        lowered = {
            expression: _checked(nvrtc.nvrtcGetLoweredName(program, expression.encode()))[
                0
            ].decode()
            for expression in source.name_expressions
        }
        text = _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if ".address_size" not in text:
        raise CompileError("these options give no PTX, which hostcall needs: leave out -dlto")
    return text, lowered


def assemble(
    text: str, architecture: str, options: Sequence[str] = ()
) -> tuple[bytes, dict[str, int]]:
    """The cubin, and how many registers each kernel uses."""
    # A result from the linker's own cache would come without its log.
    options = [f"-arch=sm_{architecture}", "-verbose", "-no-cache", *options]
    linker = nvjitlink.create(len(options), options)
    try:
        data = text.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data, len(data), "module.ptx")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        log = _output_of_linker(linker, nvjitlink.get_info_log_size, nvjitlink.get_info_log)
    except nvjitlink.nvJitLinkError as error:
        log = _output_of_linker(linker, nvjitlink.get_error_log_size, nvjitlink.get_error_log)
        raise CompileError(log.strip() or str(error)) from None
    finally:
        nvjitlink.destroy(linker)
    used = re.findall(r"Function properties for '([^']+)':\s+info\s*: used (\d+) registers", log)
    return bytes(cubin), {name: int(count) for name, count in used}


def _parameters(kernel: ptx.Function) -> tuple[Parameter, ...]:
    kinds: dict[str, Literal["integer", "float", "any"]]
    kinds = {"u": "integer", "s": "integer", "f": "float", "b": "any"}
    parameters = []
    for letter, bits, count in re.findall(
        r"\.([usfb])(\d+)\b[^,\[]*(?:\[(\d+)\])?", kernel.parameters
    ):
        size = int(bits) // 8 * int(count or 1)
        parameters.append(Parameter(size, "struct" if count else kinds[letter]))
    return tuple(parameters)


@functools.cache
def _toolkit_headers() -> list[str]:
    """Where cuda_fp16.h, <cuda/std/...> and CuPy's own headers are, as far as they are installed."""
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


def _output(program: Any, get_size: Any, get: Any) -> str:
    data = bytearray(_checked(get_size(program))[0])
    _checked(get(program, data))
    return data.rstrip(b"\0").decode(errors="replace")


def _output_of_linker(linker: int, get_size: Any, get: Any) -> str:
    data = bytearray(get_size(linker) + 1)
    get(linker, data)
    return data.rstrip(b"\0").decode(errors="replace")
