"""A CuPy program that knows nothing of hostcall. It leaks, hangs, and reads out of bounds."""

import io
import sys

import cupy

SOURCE = r"""
__device__ long long nanoseconds() {
  long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void await_peer(volatile int* ready) {
  for (long long start = nanoseconds(); !*ready && nanoseconds() - start < 2500000000;) {}
}

extern "C" __global__ void gather(const float* table, const long long* rows, float* out) {
  out[threadIdx.x] = table[rows[threadIdx.x]];
}
"""

if __name__ == "__main__":
    module = cupy.RawModule(code=SOURCE)
    table, out, ready = cupy.empty(32, "f"), cupy.empty(32, "f"), cupy.zeros(1, "i")
    rows = cupy.array([1 << 40 if row == 5 else row for row in range(32)])
    history = []
    for _ in range(100):
        history.append(cupy.zeros(1 << 18, "f"))
    module.get_function("await_peer")((1,), (1,), (ready,))
    module.get_function("gather")((1,), (32,), (table, rows, out))
    try:
        cupy.cuda.Device().synchronize()
    except RuntimeError as error:
        print(f"all that CUDA says: {error}")
        sys.stderr = io.StringIO()  # or CuPy says it again for all that it tears down
