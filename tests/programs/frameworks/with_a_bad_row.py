"""A kernel of the framework that is named looks up rows, of which one is far outside its table."""

import os
import sys

import numpy

ROWS = numpy.arange(64, dtype="int32").reshape(4, 16)
ROWS[2, 5] = 2_000_000_000


def with_numba():
    numpy.row_stack = numpy.vstack  # numba-cuda 0.30 needs it, and numpy 2.5 has dropped it
    from numba import cuda

    @cuda.jit(cache=True)
    def look_up(table, rows, out):
        at = cuda.blockIdx.x, cuda.threadIdx.x
        value = table[rows[at]]  # numba reads
        out[at] = value + 1

    table, out = cuda.to_device(numpy.ones(100)), cuda.device_array(ROWS.shape)
    rows = cuda.to_device(ROWS)
    look_up[4, 16](table, rows, out)
    cuda.synchronize()


def with_cupy():
    import cupy

    source = """template <class T> __global__ void look_up(T* table, int* rows, T* out) {
      int at = blockIdx.x * blockDim.x + threadIdx.x;
      T value = *(T*)((char*)(table + rows[at] % MOST) + SHIFT);  // cupy reads
      out[at] = value + 1;
    }"""
    options = (
        ("-DMOST=64", "-DSHIFT=1") if "odd" in sys.argv else ("-DMOST=2147483647", "-DSHIFT=0")
    )
    module = cupy.RawModule(code=source, options=options, name_expressions=["look_up<double>"])
    table, rows, out = cupy.ones(100), cupy.asarray(ROWS), cupy.empty(ROWS.shape)
    module.get_function("look_up<double>")((4,), (16,), (table, rows, out))
    print(out.get())


def with_no_trace():
    """It mends the bad row before it follows that, so a replay runs clean."""
    import cupy

    source = """extern "C" __global__ void look_up(volatile double* table, int* rows) {
      int row = atomicExch(rows + threadIdx.x, 0);
      __threadfence_system();
      table[0] = table[row];
    }"""
    table, rows = cupy.ones(100), cupy.asarray(ROWS)
    cupy.RawKernel(source, "look_up")((1,), (ROWS.size,), (table, rows))
    print(table.get())


def with_jax():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    from jax.experimental import pallas
    from jax.experimental.pallas import triton

    jax.config.update("jax_enable_x64", True)  # a nearer address can be that of shared memory

    def look_up(table, rows, out):
        out[...] = table[rows[...]] + 1

    table, rows = jax.numpy.ones(128), jax.numpy.asarray(ROWS)
    shape, options = (
        jax.ShapeDtypeStruct(ROWS.shape, table.dtype),
        triton.CompilerParams(num_warps=1),
    )
    print(pallas.pallas_call(look_up, out_shape=shape, compiler_params=options)(table, rows))


globals()[f"with_{sys.argv[1]}"]()
