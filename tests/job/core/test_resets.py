"""Programs that reset their device, and so destroy the context that hostcall has used."""

import importlib.util
import shutil
import sys

import pytest

from support import PROGRAMS, hostcall_command, needs, under_run


@pytest.mark.gpu
def test_an_nvcc_program_loses_nothing_by_resets(client, tmp_path):
    needs(shutil.which("nvcc"), "nvcc")
    hostcall_command(
        "nvcc", "-arch=native", PROGRAMS / "cuda/resets.cu", "-o", tmp_path / "resets", "-lcuda"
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
    out, err, name = under_run(
        sys.executable, PROGRAMS / "frameworks/with_numba_close.py", flags=["--check"]
    )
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
