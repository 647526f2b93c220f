"""`hostcall nvcc`: nvcc's own steps, with the pass after each that makes PTX, and the glue in the
host code. The runtime is spliced in, since the PTX may be assembled only when the program runs."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hostcall import _native
from hostcall.compile import cache
from hostcall.errors import CompileError, HostcallError
from hostcall.instrument import redirect, registers, splice
from hostcall.nvcc import removed_asserts
from hostcall.nvcc.steps import Plan, Step
from hostcall.system import paths
from hostcall.wording.text import remark

_GLUE = paths.INCLUDE / "hostcall" / "nvcc" / "glue.h"
_LTO = re.compile(r" --?o?lto\b")
_CALLBACK = re.compile(r"__nv_save_fatbinhandle_for_managed_rt\((__T\d+)\);")


def main(arguments: Sequence[str]) -> int:
    """As CMake's launcher, it is given the compiler first."""
    given = arguments and re.fullmatch(r"nvcc(-[\d.]+)?", os.path.basename(arguments[0]))
    name, arguments = (arguments[0], arguments[1:]) if given else ("nvcc", arguments)
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    if not (compiler := shutil.which(name) or shutil.which(name, path=toolkit)):
        raise HostcallError(f"cannot find {name}: put it on PATH, or name it first")

    with tempfile.TemporaryDirectory(prefix="hostcall-nvcc-") as scratch:
        debug = {"-G", "--device-debug"} & {*arguments}
        added = [f"-I{paths.INCLUDE}", *([] if debug else ["-lineinfo"])]
        plan = Plan(compiler, [*arguments, *added], scratch)
        if not {"--dryrun", "-dryrun"} & {*arguments} and any(map(_host_code, plan.steps)):
            sys.stderr.write(plan.remarks)
            try:
                _build(plan, compiler, cache.key(os.getcwd(), [*map(os.fsencode, arguments)]))
            except subprocess.CalledProcessError as failure:  # the tool has said why
                return failure.returncode if failure.returncode > 0 else 128 - failure.returncode
            return 0
    os.execv(compiler, [compiler, *arguments, *added[: bool(plan.steps)]])


def _host_code(step: Step) -> Path | None:
    """What the step compiles, if that is the host's side of a CUDA file."""
    files = [word for word in step.words if word.endswith(".cudafe1.cpp")]
    return Path(files[0]) if files and "-c" in step.words else None


def _build(plan: Plan, compiler: str, build: str) -> None:
    unit: _Unit | None = None
    for step in plan.steps:
        if step.tool == "cicc":
            source = step.value("--orig_src_path_name")
            unit = unit or _Unit(plan, compiler, source, cache.key(build, os.fsencode(source))[:12])
            unit.compile(step)
            unit.instrument(step)
        elif host_code := _host_code(step):
            if unit:
                unit.register(host_code.with_suffix(".stub.c"))
            plan.run(Step(f"{step.text} -include {shlex.quote(str(_GLUE))}"))
            unit = None
        else:
            plan.run(step)


class _Unit:
    """One CUDA file, for all its architectures."""

    def __init__(self, plan: Plan, compiler: str, source: str, name: str) -> None:
        self._plan = plan
        self._compiler = compiler
        self._source = source
        self._suffix = f"_{name}"
        self._has_sites = self._missed = False
        self._lacks_asserts: bool | None = None
        self._most_registers = plan.option("-maxrregcount", "--maxrregcount")

    def compile(self, cicc: Step) -> None:
        """For the first architecture, it also finds out whether NDEBUG removes asserts."""
        wanted = None
        preprocessing = (s for s in self._plan.steps if "-E" in s.words and "-o" in s.words)
        step = next((s for s in preprocessing if s.value("-o") in cicc.words), None)
        if step and self._lacks_asserts is None and not _LTO.search(cicc.text):
            wanted = removed_asserts.count_with_asserts(self._plan, step, cicc)
            self._lacks_asserts = False
        self._plan.run(cicc)
        if wanted:
            text = Path(cicc.value("-o")).read_text("latin-1")
            self._lacks_asserts = removed_asserts.count(text) < wanted

    def instrument(self, cicc: Step) -> None:
        if _LTO.search(cicc.text):
            return self._miss("link-time optimization leaves no PTX; build without -dlto")
        path = Path(cicc.value("-o"))
        architecture = cicc.value("-arch").removeprefix("compute_")
        text = path.read_text("latin-1")
        relocatable = "--device-c" in cicc.words
        try:
            if passed := redirect.instrument(text, {}, relocatable):
                spliced = self._spliced(text, passed, architecture, relocatable)
                path.write_text(spliced, "latin-1")
                self._has_sites = True
                return
        except (CompileError, ValueError) as error:
            reason = next((x for x in str(error).splitlines() if "error" in x), str(error))
            self._miss(f"for sm_{architecture}: {reason}")
        path.write_text(splice.without_sites(text, self._suffix), "latin-1")

    def register(self, stub: Path) -> None:
        """Makes the anchor known to the CUDA runtime, as nvcc does for a __device__ variable."""
        if not (self._has_sites or self._missed or self._lacks_asserts):
            return
        name = f'"{splice.anchor(self._suffix)}"'
        host = "__hostcall_anchor"
        added = r"\g<0> "
        unit = "static __hostcall::Registration __hostcall_unit"
        if self._missed:  # a unit with no anchor, so that `hostcall run` can say so too
            added += f"{unit}_missed(0, 0); "
        if self._lacks_asserts:
            file = re.sub(r'["\\?]|[^ -~]', "_", self._source)
            added += f'{unit}_asserts(HostcallUnit::asserts_removed, "{file}"); '
        if self._has_sites:
            added += rf"static char {host}[32]; __cudaRegisterVar(\1, {host}, (char*){name}, "
            added += f"{name}, 0, sizeof {host}, 0, 0); {unit}({_native.LAYOUT_VERSION}, {host});"
        text, count = _CALLBACK.subn(added, stub.read_text("latin-1"), count=1)
        if not count:
            self._miss("this nvcc does not fit hostcall's wrapper")
        stub.write_text(text, "latin-1")

    def _miss(self, why: str) -> None:
        self._missed = True
        remark(f"not instrumented: {self._source}: {why}")

    def _spliced(self, text: str, passed: str, architecture: str, relocatable: bool) -> str:
        runtime = self._runtime(architecture)
        counts = self._assemble(text, architecture, relocatable)
        asked = self._most_registers
        limits = registers.limits(counts, lambda: counts, [int(asked)] if asked else [])
        own_limit = min(registers.lowest_limit(text), int(asked or registers.FREE))

        def assemble(limited: str) -> str:
            spliced = splice.splice(
                limited, runtime, self._suffix, own_limit if relocatable else None
            )
            for kernel, count in self._assemble(spliced, architecture, relocatable).items():
                if count > registers.tier(max(counts.get(kernel, count), registers.ANY_BLOCK)):
                    raise ValueError(
                        f"{kernel} would need {count} registers, and might not launch: "
                        "give it __launch_bounds__, or build with -maxrregcount"
                    )
            return spliced

        # With separate compilation, the linker refuses a limit that a callee does not keep.
        return registers.assemble_within(passed, {} if relocatable else limits, assemble)

    def _assemble(self, text: str, architecture: str, relocatable: bool) -> dict[str, int]:
        """The registers of each kernel."""
        path = Path(self._plan.environment["TMPDIR"], "trial.ptx")
        path.write_text(text, "latin-1")
        command = ["ptxas", "-v", f"-arch=sm_{architecture}", str(path), "-o", os.devnull]
        if asked := self._most_registers:
            command.append(f"-maxrregcount={asked}")
        log = self._run(*command, *(["--compile-only"] if relocatable else []))
        used = re.findall(r"entry function '([^']+)'.*?Used (\d+) registers", log, re.S)
        return {kernel: int(count) for kernel, count in used}

    def _runtime(self, architecture: str) -> str:
        def compile() -> bytes:
            path = Path(self._plan.environment["TMPDIR"], "runtime.ptx")
            options = ["-ptx", "-rdc=true", "-std=c++17", f"-arch=compute_{architecture}"]
            if host := self._plan.option("-ccbin", "--compiler-bindir"):
                options += ["-ccbin", host]
            source = str(paths.INCLUDE / "hostcall" / "runtime.cu")
            self._run(
                self._compiler, *options, "-allow-unsupported-compiler", source, "-o", str(path)
            )
            return path.read_bytes().replace(b"hostcall_cuda_vprintf", b"vprintf")

        name = cache.key(architecture, self._run(self._compiler, "--version"))
        return cache.read(f"{name}.ptx", compile).decode()

    def _run(self, *command: str) -> str:
        environment = {**self._plan.environment, "NVCC_PREPEND_FLAGS": "", "NVCC_APPEND_FLAGS": ""}
        done = subprocess.run(command, env=environment, capture_output=True)
        output = os.fsdecode(done.stdout + done.stderr)
        if done.returncode:
            raise CompileError(output)
        return output
