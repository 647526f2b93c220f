"""What `hostcall run` adds to a program's time: python benchmarks/startup.py"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import time
from collections.abc import Sequence

import harness
from harness import COMMAND, median_of, require

from hostcall.devices import selection

# Starts Pythons that do nothing, by turns with and without what `run` has put on their path.
PYTHONS = """
import os, subprocess, sys, time
plain = os.environ | {"PYTHONPATH": os.environ["PYTHONPATH"].partition(os.pathsep)[2]}
def start(environment):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=environment, check=True)
    return time.perf_counter() - began
print(f"{sorted(start(os.environ) - start(plain) for _ in range(21))[10] * 1e3:+.1f} ms")
"""
CUPY = r"""
import cupy
cupy.RawKernel('extern "C" __global__ void k() { printf("x\\n"); }', "k")((1,), (1,), ())
cupy.cuda.Device().synchronize()
"""
CUDA = r"""#include <cstdio>
__global__ void k() { printf("x\n"); }
int main() { k<<<1, 1>>>(); return cudaDeviceSynchronize(); }"""


def seconds(command: Sequence[str]) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True)
    require(done.returncode == 0 and b"not instrumented" not in done.stderr, done.stderr.decode())
    return time.perf_counter() - start


def compare(what: str, command: Sequence[str], runs: int = 3) -> None:
    both = (command, [*COMMAND, "run", "--", *command])
    first = [seconds(each) for each in both]
    plain, with_run = (median_of(runs, functools.partial(seconds, each)) for each in both)
    print(f"{what}: {plain:.3f} s plain, {with_run:.3f} s under run ({first[1]:.3f} s at first)")


def main() -> None:
    with harness.own_daemon() as scratch:
        os.environ["HOSTCALL_CACHE"] = str(scratch / "cache")
        compare("a program that does nothing", ["true"], 5)
        timer = [sys.executable, "-P", "-c", PYTHONS]
        print(
            "each Python:",
            subprocess.check_output([*COMMAND, "run", "--quiet", *timer]).decode(),
            end="",
        )
        if selection.cuda_obstacle():
            return
        compare("a CuPy kernel that prints", [sys.executable, "-P", "-c", CUPY])
        (scratch / "k.cu").write_text(CUDA)
        build = ["nvcc", "-arch=native", str(scratch / "k.cu"), "-o", str(scratch / "k")]
        times = [seconds(build), seconds([*COMMAND, *build]), seconds([*COMMAND, *build])]
        print(
            "building: {:.1f} s with nvcc, {:.1f} s wrapped at first, {:.1f} s after".format(*times)
        )
        compare("an nvcc program that prints", [str(scratch / "k")])


if __name__ == "__main__":
    main()
