"""printf and malloc in a program that is not rebuilt, under `hostcall run` and without:
python benchmarks/run.py any_binary"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import harness
from harness import COMMAND, MI, Result, ratio, require

from hostcall_client import Client

# Prints the median milliseconds of each kernel.
SERVICES = r"""#include <algorithm>
#include <cstdio>
#include <unistd.h>
#define ID (blockIdx.x * blockDim.x + threadIdx.x)
__global__ void say() { printf("i=%d x=%f\n", ID, ID * 0.5); }
__global__ void take(void** p) { if (!(p[ID] = malloc(64))) __trap(); }
__global__ void give(void** p) { free(p[ID]); }
template <class Launch> float timed(Launch launch) {
  cudaEvent_t start, stop;
  float ms;
  usleep(200000);  // a burst finds the rings empty
  cudaEventCreate(&start), cudaEventCreate(&stop), cudaEventRecord(start);
  launch(), cudaEventRecord(stop);
  if (cudaDeviceSynchronize() || cudaEventElapsedTime(&ms, start, stop)) exit(1);
  return ms;
}
int main() {
  void** p;
  float saying[3], taking[3];
  if (cudaDeviceSetLimit(cudaLimitPrintfFifoSize, 1 << 30) ||
      cudaDeviceSetLimit(cudaLimitMallocHeapSize, 8ull << 30) || cudaMalloc(&p, 8 << 20)) return 1;
  for (int i = 0; i < 3; i++) {
    saying[i] = timed([] { say<<<4096, 256>>>(); });
    taking[i] = timed([=] { take<<<4096, 256>>>(p); });
    timed([=] { give<<<4096, 256>>>(p); });
  }
  std::sort(saying, saying + 3), std::sort(taking, taking + 3);
  fprintf(stderr, "{\"printf\": %f, \"malloc\": %f}\n", saying[1], taking[1]);
}"""


def under_run(name: str) -> list[str]:
    return [*COMMAND, "run", "--quiet", "--check", "--name", name, "--"]


def figures(command: Sequence[str]) -> dict[str, float]:
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    require(done.returncode == 0 and "not instrumented" not in done.stderr, done.stderr)
    return dict(json.loads(next(line for line in done.stderr.splitlines() if line.startswith("{"))))


def service_rows(scratch: Path) -> list[Result]:
    (source := scratch / "services.cu").write_text(SERVICES)
    program = str(scratch / "services")
    subprocess.run(["nvcc", "-arch=native", str(source), "-o", program], check=True)
    own, ours = figures([program]), figures([*under_run("services"), program])
    with Client() as client:
        require(client.ps("services")[0].lines == 3 * MI, "lines are missing")
        require(
            [row.frees for row in client.allocs("services", memory="heap")] == [3 * MI],
            "frees are missing",
        )
    return [
        ratio(
            f"1 Mi of {key}",
            f"{own[key]:.1f} ms",
            f"{ours[key]:.3f} ms",
            own[key] / ours[key],
            must,
        )
        for key, must in (("printf", 100), ("malloc", 1))
    ]


def main() -> int:
    with harness.own_daemon() as scratch:
        results = service_rows(scratch)
    return harness.report(results, baseline="Plain")


if __name__ == "__main__":
    sys.exit(main())
