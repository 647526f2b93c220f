"""Builds the fake driver, and gives it to the programs that a test starts."""

import fcntl
import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from fake_driver.paths import FAKE
from support import ROOT, needs, plainly


def compiler():
    """With cuda.h, from the package that the build uses or from a toolkit."""
    quickstarts_tools = ROOT.glob(".venv/build/tools/lib/*/site-packages")
    folders = [Path(entry, "nvidia/cu13/include") for entry in (*sys.path, *quickstarts_tools)]
    folders.append(Path("/usr/local/cuda/include"))
    headers = needs(next((f for f in folders if (f / "cuda.h").exists()), None), "cuda.h")
    return ["c++", "-std=c++20", "-g", f"-I{headers}", f"-I{ROOT}/hostcall/include"]


def build_driver(folder):
    """And `linked`, with and without AddressSanitizer."""
    names = (
        "contexts",
        "limits",
        "memory",
        "modules",
        "launches",
        "dumps",
        "kernel_driver",
        "device",
    )
    parts = "".join(f'#include "{FAKE}/{name}.cpp"\n' for name in names)
    driver = folder / "libcuda.so.1"
    linking = ["-shared", "-fPIC", "-Wl,-Bsymbolic,-soname,libcuda.so.1"]
    plainly(*compiler(), *linking, "-xc++", "-", "-o", driver, input=parts)
    (folder / "libcuda.so").symlink_to(driver.name)
    for name, flags in (("linked", ["-O2"]), ("linked-asan", ["-fsanitize=address"])):
        plainly(*compiler(), *flags, FAKE / "linked.cpp", driver, "-o", folder / name)


def build_habits(folder):
    plainly(
        *compiler(),
        "-pthread",
        FAKE / "habits.cpp",
        folder / "libcuda.so.1",
        "-o",
        folder / "habits",
    )


def build_nvml(folder):
    """In a folder of its own, so that only the tests that want it find it."""
    (folder / "nvml").mkdir(exist_ok=True)
    library = folder / "nvml/libnvidia-ml.so.1"
    plainly(*compiler(), "-shared", "-fPIC", FAKE / "nvml.cpp", "-o", library)


def build_libraries(folder):
    """Those of libraries.cpp, and the program `leaking`."""
    (installed := folder / "site-packages").mkdir(exist_ok=True)
    (installed / "fake_cuda.py").symlink_to(FAKE / "fake_cuda.py")
    build = [*compiler(), f"-L{folder}"]
    library = [*build, "-shared", "-fPIC", FAKE / "libraries.cpp"]
    plainly(*library, "-DPROFILER", "-o", folder / "libc10.so")
    plainly(*library, "-lc10", "-lcuda", "-o", folder / "libc10_cuda.so")
    for name in ("libcublas.so.13", "xla_cuda_plugin.so", "libcustom.so"):
        shutil.copy(folder / "libc10_cuda.so", folder / name)
    plainly(*build, "-shared", "-fPIC", FAKE / "gloo.cpp", "-o", folder / "libtorch_cpu.so")
    plainly(*build, FAKE / "leaking.cpp", "-lcuda", "-o", folder / "leaking")


def pass_self_check(folder):
    """With the driver in that folder, or else the real one. The cache then has the verdict, so no
    test waits for it or changes it by its settings."""
    # First with no driver, since nvJitLink 12.4 needs one's cache, which the fake does not have.
    build = "from hostcall.compile import precompiled_runtime; precompiled_runtime.cubin(90)"
    plainly(sys.executable, "-P", "-c", build)
    code = """from hostcall.driver import LOCAL
from hostcall.interposer import self_check
self_check.SECONDS = 170  # every test of a driver depends on it
LOCAL.call("cuInit", 0)
verdict = self_check.verdict(LOCAL)
assert verdict.state == "passed", verdict"""
    path = os.pathsep.join(filter(None, (str(folder), os.environ.get("LD_LIBRARY_PATH"))))
    plainly(sys.executable, "-P", "-c", code, env=os.environ | {"LD_LIBRARY_PATH": path})


def built_once(folder, build):
    """All workers share what it makes."""
    with open(folder / f"{build.__name__}.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done := folder / f"{build.__name__}.done").exists():
            build(folder)
            done.touch()
    return folder


@pytest.fixture(scope="session")
def fake_folder():
    folder = Path(os.environ["HOSTCALL_CACHE"], "fake-driver")
    folder.mkdir(exist_ok=True)
    return built_once(built_once(folder, build_driver), pass_self_check)


@pytest.fixture
def fake_libraries(fake_folder, monkeypatch):
    """Adds the libraries to that folder. It also installs fake_cuda.py, whose lines are then not
    the user's."""
    monkeypatch.setenv("PYTHONPATH", str(fake_folder / "site-packages"), os.pathsep)
    return built_once(fake_folder, build_libraries)


@pytest.fixture
def fake(fake_folder, monkeypatch):
    """Programs find the fake driver. Returns what makes a command of Python code that uses it."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(fake_folder))
    return _python


def _python(code, file=None):
    prelude = f"import sys; sys.path.append({str(FAKE)!r}); from fake_cuda import *"
    program = prelude + "\n" + textwrap.dedent(code).lstrip("\n")
    if file:
        file.write_text(program)
    return [sys.executable, "-P", *([file] if file else ["-c", program])]
