"""Typed printing with a limit, checks that record values, a checked span, and a global hook."""

import contextlib
import warnings

import numpy as np

import hostcall

SOURCE = r"""
#include <hostcall.cuh>

__device__ float offset;

__global__ void gather(const int* index, float* values, int n) {
  int i = threadIdx.x;
  if (i == 0 && hc::first(1)) hc::print("offset", offset, "n", n), hc::flush();
  values[i] = HC_FINITE(1 / (i - offset));
  HC_CHECK(index[i] < n, "index[%d] is %d, of %d", i, index[i], n);
  __syncthreads();
  hc::span<float> checked(values, n);
  values[i] += checked[index[i]];
}
"""


@hostcall.global_hook("offset")
def offset(job: hostcall.Job) -> np.float32:
    return np.float32(3)


warnings.simplefilter("ignore", hostcall.HostcallWarning)
with contextlib.suppress(hostcall.KernelError), hostcall.attach("checks") as job:
    index = job.shared(32, np.int32)
    index[20] = 99
    job.compile(SOURCE, filename="gather.cu")["gather"](
        (1,), (32,), (index, job.xp.zeros(32, "f4"), 32)
    )
    for group in sorted(job.errors(), key=lambda group: group.line or 0):
        print(group.kind, group.message)
