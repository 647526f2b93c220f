"""Programs that reset their device, and so destroy the context that hostcall has used."""

import importlib.util
import os
import shutil
import sys

import pytest

from hostcall.paths import NVCC_STUB
from support import PROGRAMS, hostcall_command, needs, plainly, under_run

STUB_USER = """
import ctypes, os, sys, time
Ask = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
class Unit(ctypes.Structure):
    _fields_ = [("layout", ctypes.c_uint), ("anchor", ctypes.c_void_p), ("device", Ask), ("locate", ctypes.c_void_p)]
stub, unit = ctypes.CDLL(sys.argv[1]), Unit(1, None, Ask(lambda index: ctypes.memset(index, 0, 4) and 0))
stub.hostcall_add(ctypes.byref(unit))
count = lambda: len(os.listdir("/proc/self/fd"))
before = count()
for _ in range(20):
    stub.hostcall_launching()
    assert count() > before
    stub.hostcall_resetting()
deadline = time.monotonic() + 20
while count() > before and time.monotonic() < deadline:
    time.sleep(0.01)
print(count() - before)
"""


def test_the_stub_keeps_no_descriptor_of_a_companion_that_has_ended():
    environment = os.environ | {"HOSTCALL_PYTHON": shutil.which("true")}
    assert plainly(sys.executable, "-c", STUB_USER, NVCC_STUB, env=environment) == "0\n"


@pytest.mark.gpu
def test_an_nvcc_program_loses_nothing_by_resets(client, tmp_path):
    needs(shutil.which("nvcc"), "nvcc")
    hostcall_command(
        "nvcc", "-arch=native", PROGRAMS / "resets.cu", "-o", tmp_path / "resets", "-lcuda"
    )
    out, _, name = under_run(tmp_path / "resets")
    rounds = [line.split() for line in out.splitlines() if line.startswith("host")]
    assert [line.text for line in client.tail(name)] == [f"round {n}" for n in range(4)]
    assert [job.state for job in client.ps(name)] == ["exited"] * 4
    descriptors, still_mapped = ([int(row[at]) for row in rounds] for at in (1, 2))
    assert len(descriptors) == 4 and descriptors[-1] <= descriptors[0]
    assert still_mapped == [0] * 4


@pytest.mark.gpu
def test_numba_closes_its_context_and_goes_on(client):
    needs(importlib.util.find_spec("numba_cuda"), "numba-cuda")
    out, err, name = under_run(sys.executable, PROGRAMS / "with_numba_close.py", flags=["--check"])
    assert out == "round 0\nclosed 0\nround 1\nclosed 0\n"
    assert [(job.state, job.lines) for job in client.ps(name)] == [("exited", 1)] * 2
    assert err.count("hostcall:") == 1, err


@pytest.mark.gpu
def test_a_reset_that_no_adapter_sees(processes, client):
    out, err = processes.run(r"""
    import ctypes
    source = '__global__ void k(int n) { printf("%d\\n", n); free(malloc(8)); }'
    first = hostcall.attach()
    old = build(first, source)["k"]
    old((1,), (1,), (1,)), first.synchronize()
    assert not ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxReset_v2(0)
    for use in (first.synchronize, lambda: old((1,), (1,), (2,))):
        try:
            use()
        except hostcall.HostcallError as error:
            print(error)
    with hostcall.attach() as second:
        build(second, source)["k"]((1,), (1,), (3,))
    print(first.id)
    """)
    one, closed, stale, three, first = out.splitlines()
    assert (one, three) == ("1", "3") and "is closed" in closed and "before a reset" in stale
    assert "since the program resets its device" in err
    assert client.ps(first)[0].state == "exited"
