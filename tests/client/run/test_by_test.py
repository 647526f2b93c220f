"""`run -- pytest --forked`, where each test has a process and a context of its own."""

import sys

import pytest

from support import ended, under_run

# Each defines `work`, which launches a kernel that prints, leaks or fails, and waits for it.
ON_THE_FAKE_DRIVER = """
SCRIPTS = ["print said", "malloc 64", "assert broken"]

def work(kind):
    start(), launch(kernels()[0], SCRIPTS[kind])
    assert not wait()
"""
WITH_CUPY = r'''
import cupy

SOURCE = r"""extern "C" __global__ void k(int kind) {
  if (kind == 0) printf("said\n");
  if (kind == 1) { void* volatile block = malloc(64); }
  assert(kind != 2);
}"""

def work(kind):
    cupy.RawKernel(SOURCE, "k")((1,), (1,), (cupy.int32(kind),))
    cupy.cuda.Device().synchronize()
'''
TESTS = """
def test_clean(): work(0)
def test_leaky(): work(1)
def test_failing(): work(2)
def test_after_the_failure(): work(0)
"""


@pytest.mark.timeout(300)
def test_results_by_test_and_clean_exits(backend, request, tmp_path, client):
    file = tmp_path / "test_k.py"
    if backend == "cuda":
        file.write_text(WITH_CUPY + TESTS)
    else:
        request.getfixturevalue("fake")(ON_THE_FAKE_DRIVER + TESTS, file)
    command = [sys.executable, "-m", "pytest", "--forked"]
    out, err, name = under_run(*command, cwd=tmp_path, flags=["--check"], status=1)
    jobs = [ended(client, job.id) for job in client.ps(name)]
    assert {job.labels["test"]: (job.state, job.lines) for job in jobs} == {
        "test_k.py::test_clean": ("exited", 1),
        "test_k.py::test_leaky": ("exited", 0),
        "test_k.py::test_failing": ("exited", 0),
        "test_k.py::test_after_the_failure": ("exited", 1),
    }, out + err
    assert "test test_k.py::test_failing: 1 error" in err, err
    assert "test test_k.py::test_leaky: 64 B leaked" in err, err
    assert "2 tests of 4 on the GPU had no error or heap leak" in err, err
