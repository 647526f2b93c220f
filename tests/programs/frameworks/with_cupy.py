"""Every kind of CuPy kernel. As all the programs here, it knows nothing of hostcall."""

import cupy

RAW = r"""
extern "C" __global__ void raw(int n) {
  printf("raw %d of %d %s\n", threadIdx.x, n, "threads");
}
"""
MODULE = r"""
__constant__ int offset;
template <class T> __global__ void typed(T* out) {
  T* volatile block = (T*)malloc(100);
  printf("typed %g\n", double(out[0] + offset));
}
"""


def step(name):
    cupy.cuda.Device().synchronize()
    print("after", name, flush=True)


cupy.RawKernel(RAW, "raw")((1,), (3,), (3,))
step("raw")
module = cupy.RawModule(code=MODULE, name_expressions=["typed<float>"])
cupy.ndarray(1, "int32", module.get_global("offset"))[0] = 4
module.get_function("typed<float>")((1,), (1,), (cupy.full(1, 0.5, "float32"),))
step("typed")
each = cupy.ElementwiseKernel("int32 x", "int32 y", 'printf("each %d\\n", x); y = x + 1', "each")
total = each(cupy.arange(2, dtype="int32")).sum()
step("each")
by_nvcc = r"#include <cstdio>" + '\nextern "C" __global__ void offline() { printf("nvcc\\n"); }'
cupy.RawKernel(by_nvcc, "offline", backend="nvcc")((1,), (1,), ())
step("nvcc")
print(total)
