"""A kernel calls Python, batched Python and C, and posts a result without waiting."""

import ctypes.util

import numpy as np
from numpy.typing import NDArray

import hostcall

SOURCE = r"""
#include <hostcall.cuh>

__global__ void sample() {
  double scale = hc::call_block<double>("setting").value;
  double x = hc::call<double>("square", int(threadIdx.x)).value;
  auto root = hc::call<double>("cbrt", x * scale);
  if (root.ok() && threadIdx.x == 8) hc::post("show", root.value);
}
"""

with hostcall.attach("host-functions") as job:

    @job.function("float64()")
    def setting() -> float:
        return 8.0

    @job.function("float64(int32)", batch=True)
    def square(i: NDArray[np.int32]) -> NDArray[np.int32]:
        return i * i

    @job.function("void(float64)")
    def show(x: float) -> None:
        print(f"the root is {x:g}")

    job.function("float64(float64)")(ctypes.CDLL(ctypes.util.find_library("m")).cbrt)
    job.compile(SOURCE)["sample"]((1,), (64,))
