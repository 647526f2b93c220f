"""Whether failing jobs end: python benchmarks/run.py failing [RUNS [AT_ONCE]].
See planting.py about AT_ONCE."""

from __future__ import annotations

import collections
import subprocess
import sys
import time
from pathlib import Path

import harness
from harness import Result, require

from failures import planting

SOURCE = r"""#include <cassert>
#include <cstdlib>
__global__ void healthy(int* p) { p[threadIdx.x] = 1; }
__global__ void busy(long cycles) { for (long start = clock64(); clock64() - start < cycles;) {} }
__global__ void failing() { assert(blockIdx.x < 100 || blockIdx.x >= 110); }
int main(int, char** argv) {
  int* p;
  cudaFuncAttributes loaded;
  cudaMalloc(&p, 4096), cudaFuncGetAttributes(&loaded, failing), healthy<<<1, 32>>>(p);
  if (cudaDeviceSynchronize()) return 3;
  if (long cycles = atol(argv[1])) busy<<<1, 32>>>(cycles);
  failing<<<512, 32>>>();
  for (int i = 0; i < 30; i++) healthy<<<1, 32>>>(p);
  return cudaDeviceSynchronize() == cudaErrorAssert ? 7 : 4;
}"""
PATIENCE = 6
LONGEST_RUN = 30  # seconds
LATE_CYCLES = 5_000_000  # about 3 ms


def once(program: Path, cycles: int) -> tuple[str, bool, float]:
    """How it ended, whether all 320 threads were counted, and how long it took."""
    command = [*harness.COMMAND, "run", "--patience", str(PATIENCE), str(program), str(cycles)]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, timeout=LONGEST_RUN)
    seconds = time.perf_counter() - start
    require(
        "hostcall: a failed assert in failing at" in done.stderr, f"no failure in {done.stderr!r}"
    )
    by_watch = "ending the program" in done.stderr
    require(done.returncode == (1 if by_watch else 7), f"status {done.returncode}")
    return "ended by hostcall" if by_watch else "its error", "320 threads" in done.stderr, seconds


def many(work: str, program: Path, cycles: int, runs: int, at_once: int) -> Result:
    outcomes = planting.outcomes(work, lambda _: once(program, cycles), runs, at_once)
    ends = collections.Counter(end for end, _, _ in outcomes)
    counted = sum(exact for _, exact, _ in outcomes)
    longest = max(s for _, _, s in outcomes)
    # A late failure can hang the driver whoever reports it, and then it must only end.
    bad = 0 if cycles else ends["ended by hostcall"]
    return Result(
        f"{work}, {runs} runs, {at_once} at a time",
        "",
        ", ".join(f"{count} {end}" for end, count in ends.items()),
        f"{counted} exact counts, longest {longest:.1f} s",
        "all end" if cycles else "no hang",
        not bad,
    )


def main(runs: int = 300, at_once: int = 1) -> int:
    with harness.own_daemon() as scratch:
        (source := scratch / "failing.cu").write_text(SOURCE)
        program = scratch / "failing"
        build = [*harness.COMMAND, "nvcc", "-arch=native", str(source), "-o", str(program)]
        subprocess.run(build, check=True)
        results = [
            many("an assert at once", program, 0, runs, at_once),
            many("an assert after 3 ms of work", program, LATE_CYCLES, runs // 3, at_once),
        ]
    return harness.report(results, baseline="")


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
