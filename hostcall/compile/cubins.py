"""CUDA C++ to an instrumented cubin, through the cache. It needs no GPU."""

from __future__ import annotations

import os
import re
from typing import Literal

import msgspec

from hostcall.compile import cache, linker, nvrtc
from hostcall.compile.dependencies import Recording
from hostcall.compile.program import Entry, Parameter, Source
from hostcall.instrument import ptx
from hostcall.wording.text import decode as decode_text

_ARCHITECTURE = re.compile(r"(?:--?arch|--gpu-architecture)[= ](?:sm|compute)_(\w+)")


class Binary(msgspec.Struct):
    """A compiled module, and what a launch needs to know of its kernels."""

    cubin: bytes  # or PTX, where only the driver can assemble it
    entries: list[Entry]
    lowered: dict[str, str]  # name expression to symbol
    registers: dict[str, int]  # by symbol


def key(source: Source, architecture: str) -> str:
    headers = [*map(os.fsencode, nvrtc.toolkit_headers())]
    return source.key(architecture, linker.versions(), headers)


def compiled(source: Source, architecture: str, key: str) -> cache.Compiled:
    """The module from the cache, where it is built if it is missing."""

    def encoded(recording: Recording) -> bytes:
        return msgspec.msgpack.encode(build(source, architecture, recording))

    return cache.compiled(f"{key}.cuda", encoded)


def decode(content: bytes) -> Binary:
    return msgspec.msgpack.decode(content, type=Binary)


def build(source: Source, architecture: str, recording: Recording | None = None) -> Binary:
    """Compiles, instruments and links. An architecture among the source's options wins."""
    options = []
    for option in source.options:
        if chosen := _ARCHITECTURE.fullmatch(option):
            architecture = chosen[1]
        else:
            options.append(option)
    # NVRTC copies the name into the PTX unescaped, where these would not assemble.
    filename = re.sub(r'["\\]|[^ -~]', "_", source.filename)
    changed = msgspec.structs.replace(source, filename=filename, options=tuple(options))
    text, lowered = nvrtc.to_ptx(changed, architecture, recording)
    entries = [Entry(kernel.name, _parameters(kernel)) for kernel in ptx.Module(text).kernels]

    names = {os.path.join(os.getcwd(), filename): decode_text(os.fsencode(source.filename))}
    cubin, counts = linker.instrument_and_link(
        text, architecture, linker.assembler_options(options), names, dict(source.plain_registers)
    )
    return Binary(cubin, entries, lowered, dict(counts))


def _parameters(kernel: ptx.Function) -> tuple[Parameter, ...]:
    kinds: dict[str, Literal["integer", "float", "any"]]
    kinds = {"u": "integer", "s": "integer", "f": "float", "b": "any"}
    declared = re.findall(r"\.([usfb])(\d+)\b[^,\[]*(?:\[(\d+)\])?", kernel.parameters)
    return tuple(
        Parameter(int(bits) // 8 * int(count or 1), "struct" if count else kinds[letter])
        for letter, bits, count in declared
    )
