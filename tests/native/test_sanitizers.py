"""The programs in tests/native, built with the product's C++ and run under the sanitizers."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import ROOT

PROGRAMS = Path(__file__).parent
DAEMON = ROOT / "service/hostcall_service/native"
JOB = ROOT / "hostcall/native"

pytestmark = pytest.mark.timeout(600)  # most of it is compiling, on cores that other tests share


def run(command, folder):
    # A developer's own options could turn a finding into a warning.
    environment = {name: value for name, value in os.environ.items() if "SAN_OPTIONS" not in name}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
    if done.returncode:
        report = done.stderr.decode(errors="replace")[:20000]
        pytest.fail(f"{command} ended with {done.returncode}\n{report}", pytrace=False)


def fixed_addresses():
    """Older sanitizers cannot start under a kernel that randomizes many bits of an address."""
    setarch = ["setarch", "-R"]
    allowed = shutil.which("setarch") and not subprocess.run([*setarch, "true"]).returncode
    return setarch if allowed else []  # containers often refuse it


def build_and_run(pattern, parts, flags, folder):
    compiler = ["c++", "-std=c++20", "-g1", "-pthread", *flags]
    compiler += [f"-I{path}" for path in (ROOT / "hostcall/include", DAEMON, JOB)]

    # One translation unit for each part, since the standard headers take much of the time.
    objects = []
    for index, part in enumerate(parts):
        sources = [path for path in sorted(part.glob("*.cpp")) if "bindings" not in path.name]
        (folder / f"{index}.cpp").write_text("".join(f'#include "{path}"\n' for path in sources))
        run([*compiler, "-Og", "-c", f"{index}.cpp"], folder)
        objects.append(folder / f"{index}.o")

    programs = sorted(PROGRAMS.glob(pattern))
    assert programs
    for source in programs:
        scratch = folder / source.stem
        scratch.mkdir()
        run([*compiler, *objects, source, "-o", source.stem], scratch)
        run([*fixed_addresses(), f"./{source.stem}"], scratch)
        shutil.rmtree(scratch)


def test_fuzzing_under_the_address_and_undefined_behavior_sanitizers(tmp_path):
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"]
    flags.append("--param=asan-instrumentation-with-call-threshold=0")  # compiles sooner
    build_and_run("*.cpp", [DAEMON, JOB], flags, tmp_path)


def test_threads_under_the_thread_sanitizer(tmp_path):
    build_and_run("*_threads.cpp", [DAEMON, JOB], ["-fsanitize=thread"], tmp_path)
