"""Failures and blocks are at the user's own lines, and --asserts is never silent, on a GPU."""

import os
import shutil
import sys

import pytest

from real_programs import NATIVE, built, python
from support import PROGRAMS, hostcall_command, line_of, plainly, under_run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

HELPERS = PROGRAMS / "cuda/helpers.cu"
ABORTS = {"the step is too long": 1, "no such cell": 3}


def test_what_a_library_does_is_at_the_line_that_called_it(client, tmp_path):
    hostcall_command("nvcc", NATIVE, HELPERS, "-o", program := tmp_path / "program")
    _, _, name = under_run(program)
    assert {leak.bytes: (leak.file, leak.line) for leak in client.leaks(name, memory="heap")} == {
        size: (str(HELPERS), line_of(HELPERS, text))
        for size, text in ((40, "by a constructor"), (80, "thrust::malloc<"), (120, "weights("))
    }
    _, err, name = under_run(program, "abort")
    assert {e.message: (e.count, e.file, e.line) for e in client.errors(name)} == {
        message: (count, str(HELPERS), line_of(HELPERS, message))
        for message, count in ABORTS.items()
    }, err


@pytest.mark.parametrize("flags", [[], ["-G"]], ids=str)
def test_each_message_of_a_precompiled_abort_has_its_group(client, tmp_path, flags):
    _, err, name = under_run(built(tmp_path, HELPERS, NATIVE, *flags), "abort")
    assert {error.message: error.count for error in client.errors(name)} == ABORTS, err


def test_asserts_that_ndebug_has_removed(tmp_path):
    source, program = PROGRAMS / "cuda/asserts.cu", tmp_path / "release"
    hostcall_command("nvcc", NATIVE, "-DNDEBUG", source, "-o", program)
    ended = ["sh", "-c", '"$0"; true', program]
    assert "NDEBUG" not in under_run(*ended, flags=["--check", "--allow-empty"])[1]
    err = under_run(*ended, flags=["--check", "--allow-empty", "--asserts"], status=2)[1]
    assert "asserts.cu, which NDEBUG has compiled out" in err
    err = under_run("sh", "-c", '"$0"; true', built(tmp_path, source, NATIVE, "-DNDEBUG"), flags=["--asserts"])[1]  # fmt: skip
    assert "cannot turn on asserts" in err


@pytest.mark.parametrize(
    ("value", "message"), [(0, "cannot invert zero"), (-1, "ValueError: below zero")]
)
def test_numbas_asserts_and_exceptions(client, tmp_path, monkeypatch, value, message):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    command = python("frameworks/with_numba_asserts.py", "numba_cuda")
    assert plainly(*command, value) == "0.25\n"
    _, err, name = under_run(*command, value, flags=["--asserts"], status=1)
    [error] = client.errors(name)
    assert (error.message, error.count, error.threads[0].thread) == (message, 1, (11, 0, 0)), err
    assert (error.file, error.line) == (str(command[1]), line_of(command[1], message[-10:]))
    assert plainly(*command, value) == under_run(*command, 4, flags=["--asserts"])[0] == "0.25\n"


CELL = """import cupy
kernel = cupy.RawKernel('''
extern "C" __global__ void k() { assert(threadIdx.x < 2); }''', "k")
kernel((1,), (3,), ())
cupy.cuda.Device().synchronize()"""


def test_code_on_the_command_line(client):
    _, err, name = under_run(sys.executable, "-P", "-c", CELL, status=1)
    [error] = client.errors(name)
    assert (error.file, error.line) == ("<string>", 3) and "launched at <string>:4" in err, err


def test_a_notebooks_cell(client, tmp_path):
    pytest.importorskip("IPython")
    code = f"import IPython; IPython.InteractiveShell.instance().run_cell({CELL!r}, True)"
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    _, err, name = under_run(sys.executable, "-P", "-c", code, env=environment)
    [error] = client.errors(name)
    assert (error.file, error.line) == ("Cell In[1]", 3) and "at Cell In[1]:4" in err, err


def test_results_by_test_under_ctest(tmp_path):
    lists = shutil.move(built(tmp_path, PROGRAMS / "cuda/lists.cu", NATIVE), tmp_path / "lists")
    asserts = built(tmp_path, PROGRAMS / "cuda/asserts.cu", NATIVE)
    (tmp_path / "CTestTestfile.cmake").write_text(
        f"add_test(clean {lists})\nadd_test(leaky {lists} keep two)\nadd_test(failing {asserts})\n"
    )
    err = under_run("ctest", "-j3", cwd=tmp_path, flags=["--check"], status=8)[1]
    assert "test failing: 1 error" in err and "test leaky: " in err, err
    assert "1 test of 3 on the GPU had no error or heap leak" in err
