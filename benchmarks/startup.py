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

from hostcall import backends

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
    require(done.returncode == 0 and b"not served" not in done.stderr, done.stderr.decode())
    return time.perf_counter() - start


def compare(what: str, command: Sequence[str], runs: int = 3) -> tuple[float, float]:
    both = (command, [*COMMAND, "run", "--", *command])
    first = [seconds(each) for each in both]
    plain, served = (median_of(runs, functools.partial(seconds, each)) for each in both)
    print(f"{what}: {plain:.3f} s plain, {served:.3f} s under run ({first[1]:.3f} s at first)")
    return plain, served


def main() -> None:
    with harness.own_daemon() as scratch:
        os.environ["HOSTCALL_CACHE"] = str(scratch / "cache")
        plain, served = compare("a program that does nothing", ["true"], 9)
        many = 'for i in $(seq 100); do "$0" -c pass; done'
        more = compare("100 Pythons that do nothing", ["sh", "-c", many, sys.executable])
        print(f"each Python: {(more[1] - more[0] - served + plain) * 10:+.2f} ms")
        if backends.cuda_obstacle():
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
