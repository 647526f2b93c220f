"""CUDA C++ to a shared library for the CPU backend, with the host's C++ compiler."""

from __future__ import annotations

import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Final

import msgspec

from hostcall.compile import cache, cxx_headers
from hostcall.compile.dependencies import Recording
from hostcall.compile.program import Source
from hostcall.errors import CompileError, HostcallError
from hostcall.instrument import assembly
from hostcall.instrument.sites import kernel_name, signature
from hostcall.system import paths
from hostcall.wire.jobs.notes import Site

KINDS: Final = ("integer", "float", "struct")

_COMMON = ["-std=c++17", "-fPIC", "-pthread", "-fno-exceptions", "-U_FORTIFY_SOURCE"]
# Calls must stay calls, each with its line: -O2 merges them, and builtins turn printf into puts.
_KERNEL = [
    *("-O1", "-g", "-fno-optimize-sibling-calls", "-fcheck-new", "-fno-strict-aliasing"),
    *("-fno-builtin-printf", "-fno-builtin-malloc", "-fno-builtin-free", "-w"),
    *("-include", str(paths.INCLUDE / "hostcall" / "cpu" / "prelude.h")),
]
# What a CUDA compiler takes and a host compiler does not.
_CUDA_OPTION = re.compile(
    r"--?(arch|gpu-architecture|maxrregcount|ftz|fmad|prec-div|prec-sqrt|use_fast_math|lineinfo"
    r"|generate-line-info|rdc|restrict|default-device|device-[\w-]+|extra-device-vectorization"
    r"|ptxas-options|Xptxas|diag-[\w-]+|G)([= ].*)?"
)
_DYNAMIC_SHARED = re.compile(
    r"\b(?:extern\s+((?:\w+\s+)*?)__shared__|__shared__\s+extern)\b([^;]*?)(\w+)\s*(\[\s*\][^;]*);"
)
# Those of the environment that change what GCC or Clang makes of a source.
_VARIABLES = (
    *("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX"),
    *("CCC_OVERRIDE_OPTIONS", "SOURCE_DATE_EPOCH"),
)
_RUNTIME_VARIABLES = {"__hostcall_context": 8, "__hostcall_first_site": 4}
_HINT = (
    "The CPU backend has thread and block indices, __shared__, __syncthreads, atomics and common "
    "maths. Warp intrinsics, inline PTX and CUDA's headers need a GPU."
)


class Description(msgspec.Struct):
    """What a library says of itself, beside its table of kernels."""

    symbols: list[str]  # in the table's order
    lowered: dict[str, str]
    sites: list[Site]
    barriers: bool
    variables: dict[str, int]  # their sizes


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise HostcallError(
            f"the CPU backend needs a C++ compiler, and there is no {command[0]}: "
            "install g++, or name one in CXX"
        )
    return command


def version(*command: str) -> str:
    return _run([*command, "--version"]).partition("\n")[0]


def key(source: Source) -> str:
    return source.key(_identity())


def compiled(source: Source, key: str) -> cache.Compiled:
    return cache.compiled(f"{key}.so", lambda recording: _build(source, recording))


def _identity() -> object:
    """What tells one compiler from another, without running it. CXX may be `ccache g++ -m64`."""
    command = compiler()
    programs = [os.stat(path) for word in command if (path := shutil.which(word))]
    return (
        [*map(os.fsencode, command)],
        [(program.st_size, program.st_mtime_ns) for program in programs],
        [os.environb.get(name.encode()) for name in _VARIABLES],
        platform.machine(),
    )


def _build(source: Source, recording: Recording) -> bytes:
    options = [option for option in source.options if not _CUDA_OPTION.fullmatch(option)]
    options += [
        f"-iquote{Path(source.filename).parent}",
        f"-I{paths.INCLUDE}",
        f"-I{paths.INCLUDE}/hostcall/cpu/cuda",
    ]
    naming = cxx_headers.record_search([*compiler(), *_COMMON, *options], recording)
    command = [*compiler(), *_COMMON, *_KERNEL, *options, *naming]
    recording.add_source(source.text, source.options)

    def to_assembly(text: str, *more: str) -> str:
        with cxx_headers.record_files(recording) as listing:
            return _run([*command, *listing, *more, "-S", "-o-", "-xc++", "-"], text)

    text = _DYNAMIC_SHARED.sub(_as_reference, source.text)
    text = f"#line 1 {_quoted(source.filename)}\n{text}\n\n"

    # The first compilation finds the kernels, and the second adds their table.
    wanted = "".join(
        f'extern "C" {{ auto __hostcall_name_{i} = {expression}; }}\n'
        for i, expression in enumerate(source.name_expressions)
    )
    try:
        first = to_assembly(f'{text}#line 1 "name_expressions"\n{wanted}', "-O0")
    except CompileError as error:
        raise CompileError(f"{error.log}\n{_HINT}") from None
    named = dict(re.findall(r"^__hostcall_name_(\d+):\s+\.(?:quad|xword)\s+(\w+)", first, re.M))
    lowered = {source.name_expressions[int(i)]: symbol for i, symbol in named.items()}
    expressions = {symbol: _expression(symbol) for symbol in assembly.kernels(first)}
    # A static kernel has no visibility to find it by, and an expression may name a variable.
    functions = assembly.functions(first)
    expressions |= {symbol: e for e, symbol in lowered.items() if symbol in functions}
    rows = "".join(f"hostcall::cpu::Thunk<{e}>::describe(),\n" for e in expressions.values())
    table = f'extern "C" const hostcall::cpu::Kernel __hostcall_kernels[] = {{{rows}{{}}}};'
    second = to_assembly(f'{text}#line 1 "kernels"\n{table}\n')

    instrumented, stubs, sites = assembly.instrument(second, list(expressions))
    described = Description(
        list(expressions),
        lowered,
        sites.sites,
        "__hostcall_barrier" in second,
        assembly.variables(second) | _RUNTIME_VARIABLES,
    )
    data = msgspec.msgpack.encode(described)
    stubs += f'extern "C" const unsigned __hostcall_description_size = {len(data)};\n'
    stubs += f'extern "C" const unsigned char __hostcall_description[] = {{{str([*data])[1:-1]}}};'
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "module.so")
        code = Path(scratch, "module.s")
        code.write_text(instrumented)
        # -Bsymbolic: a kernel named `step` or `index` is not the C library's.
        link = [*compiler(), *_COMMON, "-shared", "-Wl,-Bsymbolic,-z,defs", f"-o{library}"]
        _run(
            [*link, str(code), *_runtime(Path(scratch)), f"-I{paths.INCLUDE}", "-xc++", "-"], stubs
        )
        return library.read_bytes()


def _runtime(scratch: Path) -> list[str]:
    """Writes the runtime's object files into `scratch`, and returns their paths."""

    def build(name: str, output: Path) -> bytes:
        source = paths.INCLUDE / "hostcall" / "cpu" / f"{name}.cpp"
        _run([*compiler(), *_COMMON, "-O2", "-c", str(source), f"-o{output}"])
        return output.read_bytes()

    objects = {name: scratch / f"{name}.o" for name in ("runtime", "grid")}
    for name, output in objects.items():
        entry = f"{cache.key(name, _identity())}.o"
        output.write_bytes(cache.read(entry, functools.partial(build, name, output)))
    return [*map(str, objects.values())]


def _as_reference(found: re.Match[str]) -> str:
    """`extern __shared__ T name[];` on as many lines, in a form that also works in a template."""
    qualifiers, element, name, bounds = found.groups("")
    element = re.sub(r"\b(__align__|alignas)\s*\((?:[^()]|\([^()]*\))*\)", "", qualifiers + element)
    declared = f"typedef {element} hostcall_{name}{bounds};".replace("\n", " ")
    memory = f"*static_cast<hostcall_{name}*>(::hostcall::cpu::dynamic_shared())"
    return f"{declared} thread_local auto& {name} = {memory};" + "\n" * found[0].count("\n")


def _expression(symbol: str) -> str:
    """The kernel in C++. The cast chooses among overloads."""
    name = kernel_name(symbol)
    parameters = signature(symbol)[len(name) :]
    if parameters and not name.endswith(">"):
        return f"static_cast<void (*){parameters}>(&::{name})"
    return f"&::{name}"


def _quoted(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'


def _run(command: list[str], text: str = "") -> str:
    done = subprocess.run(command, input=text.encode(), capture_output=True)
    if done.returncode:
        raise CompileError(done.stderr.decode(errors="replace").strip())
    return done.stdout.decode(errors="replace")
