"""NVRTC: CUDA C++ to PTX, and the runtime. It needs no GPU."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from cuda import pathfinder
from cuda.bindings import nvrtc

from hostcall.compile import cache
from hostcall.compile.dependencies import Recording
from hostcall.compile.program import Source
from hostcall.errors import CompileError, HostcallError
from hostcall.system import paths

OLDEST = (12, 4)  # for 16-byte stores
_use_locale = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("uselocale", ctypes.CDLL(None)))

_LIST_HEADERS = "-Xcudafe=--trace_includes"
_LIST_INTO = "-Xcudafe=--error_output="  # errors still go to the program's log
# NVRTC's own, which it has in memory.
_FIRST_HEADER = "__nv_nvrtc_builtin_header.h"
_LAST_HEADER = "__nv_name_map"
_INCLUDE_OPTION = re.compile(r"(?:-I|--include-path)[= ]*(.*)")


def version() -> tuple[int, int]:
    major, minor = _checked(nvrtc.nvrtcVersion())
    return major, minor


def runtime(architecture: str, most_registers: int) -> bytes:
    """runtime.cu as a relocatable cubin. The linker leaves out what a module does not call."""

    source = _runtime(f"-arch=sm_{architecture}", f"-maxrregcount={most_registers}")
    name = f"{cache.key(architecture, most_registers, version())}.cubin"
    return cache.read(name, lambda: to_cubin(source))


def to_cubin(source: Source) -> bytes:
    with _compiled(source) as program:
        return _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)


def runtime_ptx(architecture: str) -> str:
    """runtime.cu as relocatable PTX, for instrument/splice.py."""

    def compile() -> bytes:
        with _compiled(_runtime(f"-arch=compute_{architecture}")) as program:
            return _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)

    return as_text(cache.read(f"{cache.key(architecture, version())}.ptx", compile))


def _runtime(*options: str) -> Source:
    return Source('#include "hostcall/runtime.cu"', "hostcall.cu", ("-rdc=true", *options))


def to_ptx(
    source: Source, architecture: str, recording: Recording | None = None
) -> tuple[str, dict[str, str]]:
    """The PTX, with line information, and the symbol of each name expression."""
    headers = (f"-I{directory}" for directory in toolkit_headers())
    options = (*source.options, f"-arch=compute_{architecture}", "-lineinfo", *headers)
    with _compiled(msgspec.structs.replace(source, options=options), recording) as program:
        lowered = {
            name: _checked(nvrtc.nvrtcGetLoweredName(program, name.encode()))[0].decode()
            for name in source.name_expressions
        }
        text = as_text(_output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
    if ".address_size" not in text:
        raise CompileError("these options give no PTX, which hostcall needs: leave out -dlto")
    return text, lowered


@contextlib.contextmanager
def _compiled(source: Source, recording: Recording | None = None) -> Iterator[Any]:
    options = [*source.options, f"-I{paths.INCLUDE}", f"-I{paths.INCLUDE / 'hostcall' / 'nvrtc'}"]
    options.append("-DHOSTCALL_COMPILES")
    if not any(re.match("--?std", option) for option in options):
        options.append("-std=c++17")
    if not {"-default-device", "--device-as-default-execution-space"} & {*options}:
        options.append("-default-device")

    name = os.fsencode(source.filename)
    locale = _use_locale(None)
    [program] = _checked(nvrtc.nvrtcCreateProgram(source.text.encode(), name, 0, [], []))
    try:
        for expression in source.name_expressions:
            _checked(nvrtc.nvrtcAddNameExpression(program, expression.encode()))
        if recording:
            status = _compile_and_record(program, source, options, recording)
        else:
            status = _compile(program, options)
        if status:
            log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise CompileError(as_text(log).strip() or status.name)
        yield program
    finally:
        nvrtc.nvrtcDestroyProgram(program)
        _use_locale(locale)  # before 12.6.2, NVRTC leaves the thread in C's, and `open` on ASCII


def _compile(program: Any, options: list[str]) -> Any:
    return nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])[0]


def _compile_and_record(
    program: Any, source: Source, options: list[str], recording: Recording
) -> Any:
    """Compiles, and records the headers that NVRTC reads.

    It documents no way to learn those, but it passes options on to its front end. Should a version
    refuse them or list nothing, its code is good for this once.
    """
    with tempfile.NamedTemporaryFile() as listing:
        status = _compile(program, [*options, _LIST_HEADERS, f"{_LIST_INTO}{listing.name}"])
        files = {os.fsdecode(line.lstrip(b" ")) for line in listing.read().splitlines()}
    if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
        status = _compile(program, options)
    if _FIRST_HEADER not in files:  # nor is it listed when a precompiled header hides the others
        recording.mark_incomplete()
    recording.add_files(files - {_FIRST_HEADER, _LAST_HEADER})
    directories = [".", os.path.dirname(source.filename), *_include_path(options)]
    recording.add_directories(directories, installed=[str(paths.INCLUDE), *toolkit_headers()])
    recording.add_source(source.text, source.options)
    return status


def _include_path(options: list[str]) -> Iterator[str]:
    for option, following in zip(options, [*options[1:], ""], strict=True):
        if found := _INCLUDE_OPTION.fullmatch(option.strip()):
            yield found[1] or following


@functools.cache
def toolkit_headers() -> list[str]:
    """Where cuda_fp16.h, <cuda/std/...> and CuPy's own headers are, if they are installed."""
    own: list[Path] = []
    if (cupy := importlib.util.find_spec("cupy")) and cupy.origin:
        bundled = Path(cupy.origin).parent / "_core" / "include"
        own = [bundled / "cupy" / "_cccl" / name for name in ("cub", "thrust", "libcudacxx")]
        own.append(bundled)
    # CuPy's CCCL would hide any other, and the search for one may start a process.
    wanted = ["cudart"] if own and own[0].is_dir() else ["cudart", "cccl"]
    found = map(pathfinder.find_nvidia_header_directory, wanted)
    return [*map(str, own), *filter(None, found)]


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise HostcallError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def _output(program: Any, get_size: Any, get: Any) -> bytes:
    data = bytearray(_checked(get_size(program))[0])
    _checked(get(program, data))
    return bytes(data)


def as_text(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace")
