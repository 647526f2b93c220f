"""Host functions beside a bare round trip, and the cost of hc::, on one GPU:
python benchmarks/run.py calls"""

from __future__ import annotations

import ctypes
import subprocess
import sys
import threading
import time
from pathlib import Path

import harness
import numpy
from harness import MI, Result, kernel_ms, median_of, require
from numpy.typing import NDArray

import hostcall
from hostcall.compile import cubins, cxx
from hostcall.compile.program import Source

HOST = """
extern "C" int successor(int n) { return n + 1; }
extern "C" void echo(volatile int* box) { while (box[0] >= 0) box[32] = box[0]; }
"""
SOURCE = r"""
#include <hostcall.cuh>
__global__ void bare(volatile int* box, int count) {
  for (int i = 1; i <= count; i++) {
    box[0] = i;
    for (int looks = 0; box[32] != i; looks++) if (looks == 1000000) return;
  }
}
__global__ void in_c(int* n, int count) {
  int x = 0;
  while (count--) x = hc::call<int>("successor", x).value;
  *n = x;
}
__global__ void in_python(int* n, int count) {
  int x = 0;
  while (count--) x = hc::call<int>("python", x).value;
  *n = x;
}
__global__ void batched(double* out) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = hc::call<double>("scale", i, 0.5).value;
}
__global__ void marks(long long* cycles) {
  hc::mark("warm");
  long long start = clock64();
  for (int i = 0; i < 200; i++) hc::mark("step", i);
  if (blockIdx.x + threadIdx.x == 0) *cycles = (clock64() - start) / 200;
}
"""
HUNGRY = """#include <hostcall.cuh>
extern "C" __global__ void k(float* p, int n) {
  float a[LIVE];
  for (int i = 0; i < LIVE; i++) a[i] = p[i];
  #pragma unroll 1
  for (int j = 0; j < n; j++) {
    for (int i = 0; i < LIVE; i++) a[i] = a[i] * a[(i + 1) % LIVE] + j;
    if (PRINT && a[0] == -1) printf("%d %f", j, a[1]);
  }
  for (int i = 0; i < LIVE; i++) p[i] = a[i];
}"""
TRIPS = 5000
TURNS = 31


def host_library(scratch: Path) -> ctypes.CDLL:
    library = scratch / "host.so"
    command = [*cxx.compiler(), "-O2", "-shared", "-fPIC", "-xc++", "-", f"-o{library}"]
    subprocess.run(command, input=HOST.encode(), check=True)
    return ctypes.CDLL(str(library))


def offer_functions(job: hostcall.Job, host: ctypes.CDLL) -> None:
    job.function("int32(int32)")(host.successor)
    job.function("int32(int32)", name="python")(lambda n: n + 1)
    job.function("float64(int32, float64)", name="scale", batch=True)(lambda i, x: i * x)


def bare_trips(job: hostcall.Job, module: hostcall.Module, host: ctypes.CDLL) -> float:
    """With a new thread and new memory, since one pair can be half again as slow as the next."""
    box = job.shared(64, numpy.int32)
    echo = threading.Thread(target=host.echo, args=(ctypes.c_void_p(box.ctypes.data),))
    echo.start()
    ms = kernel_ms(lambda: module["bare"]((1,), (1,), (box, TRIPS)))
    reached = box[0]
    box[0] = -1
    echo.join()
    require(reached == TRIPS, "the bare round trips did not finish")
    return ms


def round_trips(job: hostcall.Job, module: hostcall.Module, host: ctypes.CDLL) -> list[Result]:
    total = job.shared(1, numpy.int32)

    def trips(kernel: str) -> float:
        total[0] = 0
        ms = kernel_ms(lambda: module[kernel]((1,), (1,), (total, TRIPS)))
        require(total[0] == TRIPS, "an answer was wrong")
        return ms

    def shown(microseconds: NDArray[numpy.float64]) -> str:
        low, middle, high = numpy.percentile(microseconds, [10, 50, 90])
        return f"{middle:.2f} us ({low:.2f} to {high:.2f})"

    turns = [
        (bare_trips(job, module, host), trips("in_c"), trips("in_python")) for _ in range(TURNS)
    ]
    bare, in_c, in_python = numpy.array(turns).T * 1e3 / TRIPS

    def row(work: str, ours: NDArray[numpy.float64], must: float) -> Result:
        times = float(numpy.median(ours) / numpy.median(bare))
        return Result(work, shown(bare), shown(ours), f"{times:.2f}x", f"{must}x", times <= must)

    return [
        row("C function, round trip", in_c, 1.6),
        row("Python function, round trip", in_python, 2.2),
    ]


def batches(job: hostcall.Job, module: hostcall.Module) -> Result:
    out = job.xp.zeros(4 * MI)
    ms = median_of(5, lambda: kernel_ms(lambda: module["batched"]((4 * 4096,), (256,), (out,))))
    require((out == job.xp.arange(4 * MI) * 0.5).all(), "a batched answer was wrong")
    rate = 4 * MI / ms / 1e3
    return Result(
        "batched Python function, full grid", "", "", f"{rate:.1f} M/s", "105 M/s", rate >= 105
    )


def marker(job: hostcall.Job, module: hostcall.Module, blocks: int, threads: int) -> Result:
    cycles = job.xp.zeros(1, numpy.int64)
    for _ in range(2):
        module["marks"]((blocks,), (threads,), (cycles,))
    work = f"hc::mark in a loop, {blocks * threads // 32:,} warps"
    return Result(work, "", "", f"{int(cycles[0]):,} cycles")


def idle() -> Result:
    time.sleep(1.5)
    before = time.process_time()
    time.sleep(2)
    share = (time.process_time() - before) / 2
    return Result("the job while nothing calls, share of a core", "", "", f"{share:.1%}")


def registers(live: int) -> Result:
    sources = (Source(HUNGRY, "k.cu", (f"-DLIVE={live}", f"-DPRINT={on}")) for on in (0, 1))
    without, printing = (cubins.build(source, "90").registers["k"] for source in sources)
    return Result(
        f"registers with {live} live values, then with a print", "", "", f"{without}, {printing}"
    )


def main() -> int:
    with harness.own_daemon() as scratch, hostcall.attach("calls") as job:
        host = host_library(scratch)
        module = job.compile(SOURCE)
        offer_functions(job, host)
        results = [*round_trips(job, module, host), batches(job, module)]
        results += [marker(job, module, 1, 32), marker(job, module, 500, 256), idle()]
        require(not job.errors(), "a call failed")
    return harness.report([*results, *map(registers, (8, 24, 50, 100))], baseline="Bare")


if __name__ == "__main__":
    sys.exit(main())
