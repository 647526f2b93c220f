"""A kernel of the framework that is named reads far outside its array."""

import sys


def with_triton():
    import torch
    import triton

    globals()["tl"] = triton.language

    @triton.jit
    def gather(table, picks, out, STRIDE: tl.constexpr):  # noqa: F821
        start = tl.load(picks + tl.program_id(0)) * STRIDE  # noqa: F821, it wraps
        tl.store(out + tl.program_id(0), tl.load(table + start))  # noqa: F821, triton reads

    table = torch.empty(2**31 + 2**20, dtype=torch.uint8, device="cuda")
    picks = torch.tensor([1, 2**19 + 1, 2], dtype=torch.int32, device="cuda")
    out = torch.zeros(3, dtype=torch.uint8, device="cuda")
    gather[(3,)](table, picks, out, 4096)  # triton launches
    print(out.float().add(1).sum().item())


def with_cupy():
    import cupy

    source = """extern "C" __global__ void gather(int* p, long far) {
      *p = p[far];  // cupy reads
    }"""
    array = cupy.zeros(1, "int32")
    cupy.RawKernel(source, "gather")((1,), (1,), (array, 1 << 38))  # cupy launches
    print((array + 1).get())


def with_numba():
    import numpy
    from numba import cuda

    numpy.row_stack = numpy.vstack  # numba-cuda 0.30 needs it, and numpy 2.5 has dropped it

    @cuda.jit
    def gather(array, far):
        array[0] = array[far]  # numba reads

    gather[1, 1](cuda.device_array(1, "int32"), 1 << 38)  # numba launches
    cuda.synchronize()


def with_torch():
    import torch

    source = """extern "C" __global__ void gather(int* p, int far) {
      *p = p[long(far) << 10];  // torch reads
    }"""
    tensor = torch.zeros(1, dtype=torch.int32, device="cuda")
    kernel = torch.cuda._compile_kernel(source, "gather")
    kernel(grid=(1, 1, 1), block=(1, 1, 1), args=[tensor, 1 << 28])  # torch launches
    print(tensor.item())


def with_hostcall():
    import hostcall

    job = hostcall.attach()
    module = job.compile('extern "C" __global__ void gather(int* p, long far) { *p = p[far]; }')
    module["gather"]((1,), (1,), (job.xp.zeros(1, "int32"), 1 << 38))  # hostcall launches
    job.synchronize()


globals()[f"with_{sys.argv[1]}"]()
