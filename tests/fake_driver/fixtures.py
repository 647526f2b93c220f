"""Builds the fake driver, and gives it to the programs that a test starts."""

import fcntl
import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from support import ROOT, TESTS, needs, plainly

FAKE = TESTS / "fake_driver"


def compiler():
    """With cuda.h, from the package that the build uses or from a toolkit."""
    quickstarts_tools = ROOT.glob(".venv/build/tools/lib/*/site-packages")
    folders = [Path(entry, "nvidia/cu13/include") for entry in (*sys.path, *quickstarts_tools)]
    folders.append(Path("/usr/local/cuda/include"))
    headers = needs(next((f for f in folders if (f / "cuda.h").exists()), None), "cuda.h")
    return ["c++", "-std=c++20", "-g", f"-I{headers}", f"-I{ROOT}/hostcall/include"]


@pytest.fixture(scope="session")
def fake_folder():
    """It has the driver, and `linked` with and without AddressSanitizer. All workers share it."""
    folder = Path(os.environ["HOSTCALL_CACHE"], "fake-driver")
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "linked-asan").exists():
            parts = "".join(
                f'#include "{FAKE}/{name}.cpp"\n'
                for name in ("contexts", "memory", "modules", "launches", "dumps", "device")
            )
            driver = folder / "libcuda.so.1"
            linking = ["-shared", "-fPIC", "-Wl,-Bsymbolic,-soname,libcuda.so.1"]
            plainly(*compiler(), *linking, "-xc++", "-", "-o", driver, input=parts)
            (folder / "libcuda.so").symlink_to(driver.name)
            for name, flags in (("linked", ["-O2"]), ("linked-asan", ["-fsanitize=address"])):
                plainly(*compiler(), *flags, FAKE / "linked.cpp", driver, "-o", folder / name)
    return folder


@pytest.fixture
def fake_libraries(fake_folder, monkeypatch):
    """Adds the libraries of libraries.cpp to that folder, and the program `leaking`. It also
    installs fake_cuda.py, whose lines are then not the user's."""
    monkeypatch.setenv("PYTHONPATH", str(installed := fake_folder / "site-packages"), os.pathsep)
    with open(fake_folder / "libraries.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (fake_folder / "leaking").exists():
            installed.mkdir(exist_ok=True)
            (installed / "fake_cuda.py").symlink_to(FAKE / "fake_cuda.py")
            build = [*compiler(), f"-L{fake_folder}"]
            library = [*build, "-shared", "-fPIC", FAKE / "libraries.cpp"]
            plainly(*library, "-DPROFILER", "-o", fake_folder / "libc10.so")
            plainly(*library, "-lc10", "-lcuda", "-o", fake_folder / "libc10_cuda.so")
            for name in ("libcublas.so.13", "xla_cuda_plugin.so", "libcustom.so"):
                shutil.copy(fake_folder / "libc10_cuda.so", fake_folder / name)
            plainly(*build, FAKE / "leaking.cpp", "-lcuda", "-o", fake_folder / "leaking")
    return fake_folder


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
