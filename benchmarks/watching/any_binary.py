"""What `hostcall run` costs programs that are not rebuilt, beside the tools that it replaces:
python benchmarks/run.py any_binary [--sanitizer]"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import harness
from harness import COMMAND, MI, Result, ratio, require

from hostcall_client import Client
from watching import torch_turns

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


def under_run(name: str, *flags: str) -> list[str]:
    return [*COMMAND, "run", "--quiet", "--check", "--name", name, *flags, "--"]


def figures(command: Sequence[str]) -> dict[str, float]:
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    require(done.returncode == 0 and "not instrumented" not in done.stderr, done.stderr)
    return dict(json.loads(next(line for line in done.stderr.splitlines() if line.startswith("{"))))


def torch_rows(with_sanitizer: bool) -> list[Result]:
    commands = {
        "plain": [],
        "run": under_run("torch"),
        "exact": under_run("exact", "--exact"),
        "CUDA_LAUNCH_BLOCKING": ["env", "CUDA_LAUNCH_BLOCKING=1"],
    }
    others = torch_turns.medians(commands)
    plain, ours, exact = (others.pop(way) for way in ("plain", "run", "exact"))
    if with_sanitizer:
        sanitizer = ["compute-sanitizer", "--report-api-errors=no"]
        others |= torch_turns.medians({"compute-sanitizer": sanitizer}, turns=1)
    with Client() as client:
        require(all(row.stack for row in client.launches("torch", n=5000)), "a stack is missing")

    rows = []
    for key, work, unit, scale, must, exact_must in (
        ("step", "a training step of GPT-2", "ms", 1e3, 1.02, 1.08),
        ("tiny", "an operation on 8 elements", "us", 1e6, 1.2, 1.45),
    ):
        times = ours[key] / plain[key]
        beside = "".join(f"; {name} {its[key] / plain[key]:.2f}x" for name, its in others.items())
        before, after = (f"{its[key] * scale:.2f} {unit}" for its in (plain, ours))
        rows.append(Result(work, before, after, f"{times:.3f}x{beside}", f"{must}x", times <= must))
        times = exact[key] / plain[key]
        after = f"{exact[key] * scale:.2f} {unit}"
        holds = times <= exact_must
        rows.append(Result("with --exact", before, after, f"{times:.3f}x", f"{exact_must}x", holds))
    return rows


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
        results = service_rows(scratch) + torch_rows("--sanitizer" in sys.argv)
    return harness.report(results, baseline="Plain")


if __name__ == "__main__":
    sys.exit(main())
