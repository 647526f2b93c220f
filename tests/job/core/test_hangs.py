"""A program whose kernel has failed ends with that failure, even if the driver never says so."""

import shutil

import pytest

from hostcall.system.paths import INCLUDE
from support import PROGRAMS, ended, hostcall_command, needs, under_run

JOB = """
import ctypes
from hostcall.core import hang_watch
job = hostcall.attach(sys.argv[1], patience=1.0)
if job.backend == "cpu":  # which has no driver, and so no watch of its own
    hang_watch.start(job._device, job._core.link, job._core.options, job._core.collector.explain_hang)
print("before")
source = '''#include "unfinished_failure.h"
__global__ void k(size_t context, int hangs) {
  if (hangs) fail_and_go_on((hostcall::Context*)context);
  assert(hangs);
}'''
build(job, source, options=[f"-I{sys.argv[2]}"])["k"]((1,), (1,), (job._device.runtime_context, int(sys.argv[3])))
"""


def test_a_program_that_waits_is_ended_with_its_failure(backend, processes, client, tmp_path):
    code = JOB + "job.synchronize()"
    out, err = processes.run(
        code, tmp_path.name, str(PROGRAMS / "cuda"), "1", status=1, PYTHONUNBUFFERED=""
    )
    assert out == "before\n"
    assert "hostcall: a failed assert in k at test.cu:7: never heard of\n    - 1 thread" in err
    assert err.count("ending the program: a kernel failed 2 s ago") == 1
    assert ended(client, tmp_path.name).errors_complete


def test_a_program_that_waits_with_the_gil_is_ended_too(backend, processes, tmp_path):
    code = JOB + "time.sleep(0.5), ctypes.PyDLL(None).sleep(40)"
    _, err = processes.run(code, tmp_path.name, str(PROGRAMS / "cuda"), "1", status=1)
    assert "assert in k at test.cu:7: never heard of" in err and "ending the program" in err


@pytest.mark.parametrize("library", ["CDLL", pytest.param("PyDLL", marks=pytest.mark.gpu)])
def test_a_program_whose_driver_knows_may_take_its_time(backend, processes, library):
    if (backend, library) == ("cpu", "PyDLL"):
        pytest.skip("only a GPU is waited for without Python")
    code = JOB + f"ctypes.{library}(None).sleep(6), print('after')"
    out, err = processes.run(code, "slow", str(PROGRAMS / "cuda"), "0")
    assert out == "before\nafter\n" and "hostcall: a failed assert in k at test.cu:4" in err


def test_a_core_dump_is_not_cut_short(processes):
    code = JOB + "time.sleep(3.5), os._exit(5)"
    processes.run(code, "dumping", str(PROGRAMS / "cuda"), "1", status=5, CUDA_COREDUMP_FILE="core")


@pytest.mark.gpu
def test_a_program_of_nvcc_is_ended_by_its_companion(tmp_path):
    needs(shutil.which("nvcc"), "nvcc")
    (tmp_path / "hang.cu").write_text(r"""#include <cstdio>
    #include "unfinished_failure.h"
    extern "C" { __device__ hostcall::Context* __hostcall_context; }
    __global__ void k() { printf("last words\n"); fail_and_go_on(__hostcall_context); }
    int main() { int word, *p; cudaMalloc(&p, 4); k<<<1, 1>>>(); return cudaMemcpy(&word, p, 4, cudaMemcpyDeviceToHost); }""")
    flags = ["-arch=native", "-std=c++17", f"-I{PROGRAMS}/cuda", f"-I{INCLUDE}"]
    hostcall_command("nvcc", *flags, tmp_path / "hang.cu", "-o", tmp_path / "hang")
    out, err, _ = under_run(
        tmp_path / "hang", flags=["--patience", "5"], status=1, driver_hangs=True
    )
    assert out == "last words\n"
    assert "hostcall: a failed assert in k at" in err and "ending the program" in err


def test_a_stray_write_to_a_rings_head_does_not_keep_a_job_waiting(backend, processes):
    code = """
    job = hostcall.attach("overwritten")
    source = "__global__ void k(size_t at) { ((float*)at)[threadIdx.x] = 1; }"
    build(job, source)["k"]((1,), (76,), (job._device.runtime_context,))
    try:
        job.synchronize()
    except hostcall.HostcallError as error:
        print(error)
    """
    out, err = processes.run(code)
    assert "a stray write has hit hostcall's own memory" in out and out in err
