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

# Starts a command, by turns with and without what `run` has put in its environment.
BY_TURNS = """
import os, subprocess, sys, time
plain = os.environ | {"PYTHONPATH": os.environ["PYTHONPATH"].partition(os.pathsep)[2]}
del plain["LD_PRELOAD"]
def start(environment):
    began = time.perf_counter()
    subprocess.run(sys.argv[1:], env=environment, check=True)
    return time.perf_counter() - began
print(f"{sorted(start(os.environ) - start(plain) for _ in range(21))[10] * 1e3:+.1f} ms", end="")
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


def added_to_each(command: Sequence[str]) -> str:
    timer = [sys.executable, "-P", "-c", BY_TURNS, *command]
    return subprocess.check_output([*COMMAND, "run", "--quiet", *timer], text=True)


def main() -> None:
    with harness.own_daemon() as scratch:
        os.environ["HOSTCALL_CACHE"] = str(scratch / "cache")
        compare("a program that does nothing", ["true"], 5)
        print("each process that never uses CUDA:", added_to_each(["true"]))
        print("each Python:", added_to_each([sys.executable, "-c", "pass"]))
        if selection.cuda_obstacle():
            return
        compare("a CuPy kernel that prints", [sys.executable, "-P", "-c", CUPY])
        (scratch / "k.cu").write_text(CUDA)
        build = ["nvcc", "-arch=native", str(scratch / "k.cu"), "-o", str(scratch / "k")]
        times = [seconds(build), seconds([*COMMAND, *build]), seconds([*COMMAND, *build])]
        print(
            "building: {:.1f} s with nvcc, {:.1f} s wrapped at first, {:.1f} s after".format(*times)
        )
        compare("that program, from hostcall nvcc", [str(scratch / "k")])
        seconds(build)
        compare("that program, from plain nvcc", [str(scratch / "k")], 5)


if __name__ == "__main__":
    main()
