"""What tracking driver allocations and the heap's guards cost:
python benchmarks/run.py memory"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import harness
from harness import COMMAND, MI, Result, require

from hostcall_client import Client
from watching.any_binary import figures

# Prints the median microseconds of a cudaMallocAsync with its free, and the median milliseconds of
# a kernel that allocates and of one that frees.
CUDA = r"""#include <algorithm>
#include <chrono>
#include <cstdio>
#include <unistd.h>
#define ID (blockIdx.x * blockDim.x + threadIdx.x)
__global__ void take(void** p) { if (!(p[ID] = malloc(64))) __trap(); }
__global__ void give(void** p) { free(p[ID]); }
template <class Launch> float timed(Launch launch) {
  cudaEvent_t start, stop;
  float ms;
  usleep(30000);  // so that the daemon has emptied the ring
  cudaEventCreate(&start), cudaEventCreate(&stop), cudaEventRecord(start);
  launch(), cudaEventRecord(stop);
  if (cudaDeviceSynchronize() || cudaEventElapsedTime(&ms, start, stop)) exit(1);
  return ms;
}
template <int count> float median(float (&times)[count]) {
  return std::sort(times, times + count), times[count / 2];
}
int main(int with_kernels, char**) {
  cudaStream_t stream;
  void *block, **p;
  float pairs[21], taking[9] = {}, giving[9] = {};
  if (cudaStreamCreate(&stream) || cudaMalloc(&p, 8 << 20)) return 1;
  for (float& time : pairs) {
    auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < 10000; i++)
      if (cudaMallocAsync(&block, 4096, stream) || cudaFreeAsync(block, stream)) return 1;
    time = (std::chrono::steady_clock::now() - start).count() / 1e7;
    if (cudaStreamSynchronize(stream)) return 1;
  }
  for (int i = 0; i < 9 && with_kernels > 1; i++) {
    taking[i] = timed([=] { take<<<4096, 256>>>(p); });
    giving[i] = timed([=] { give<<<4096, 256>>>(p); });
  }
  fprintf(stderr, "{\"pair\": %f, \"malloc\": %f, \"free\": %f}\n", median(pairs), median(taking),
          median(giving));
  return cudaFree(p);
}"""


def under_run(name: str, *flags: str) -> list[str]:
    return [*COMMAND, "run", "--quiet", "--check", "--memory", "all", "--name", name, *flags, "--"]


def cuda_rows(scratch: Path) -> list[Result]:
    (source := scratch / "memory.cu").write_text(CUDA)
    program = str(scratch / "memory")
    build = ["nvcc", "-arch=native", str(source), "-o", program]
    subprocess.run(build, check=True)
    plain, ours = figures([program])["pair"], figures([*under_run("pairs"), program])["pair"]
    times = (f"{plain:.2f} us", f"{ours:.2f} us", f"{ours - plain:+.2f} us")
    rows = [Result("cudaMallocAsync and its free", *times, "+3 us", ours - plain <= 3)]
    rows += guard_rows(program, "precompiled")
    subprocess.run([*COMMAND, *build], check=True)
    return rows + guard_rows(program, "recompiled")


def guard_rows(program: str, kind: str) -> list[Result]:
    without = figures([*under_run("bare"), program, "kernels"])
    guarded = figures([*under_run("guards", "--heap-guard"), program, "kernels"])
    with Client() as client:
        counts = sorted(row.frees for row in client.allocs("guards", memory="all"))
        require(counts == [1, 210_000, 9 * MI], f"frees are missing: {counts}")
    rows = []
    for key in ("malloc", "free"):
        times = guarded[key] / without[key]
        before, after = (f"{each[key]:.3f} ms" for each in (without, guarded))
        work = f"1 Mi of {key}, {kind}, with --heap-guard against without"
        rows.append(Result(work, before, after, f"{times:.2f}x", "2x", times <= 2))
    return rows


def main() -> int:
    with harness.own_daemon() as scratch:
        results = cuda_rows(scratch)
    return harness.report(results, baseline="Plain")


if __name__ == "__main__":
    sys.exit(main())
