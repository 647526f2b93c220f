"""A kernel is given a pointer that it cannot use, in the way that is named."""

import sys

import cupy
import numpy
import torch

SOURCE = """
extern "C" __global__ void shade(float* out, const int* palette, float gain) {
  out[threadIdx.x] = palette[threadIdx.x] * gain;
}
extern "C" __global__ void copy_wide(float4* out, const float4* in) {
  out[threadIdx.x] = in[threadIdx.x];
}"""


def call(name, *arguments):
    words = (numpy.uint64(a.data_ptr()) if torch.is_tensor(a) else a for a in arguments)
    cupy.RawKernel(SOURCE, name)((1,), (32,), tuple(words))  # the wrapper


def host():
    out = torch.empty(32, device="cuda")  # the output
    call("shade", out, torch.arange(32, dtype=torch.int32), numpy.float32(0.1))  # the caller


def attached():
    import hostcall

    job = hostcall.attach("own")
    job.compile(SOURCE)["shade"]((1,), (32,), (job.xp.zeros(32, "f"), None, 0.5))
    job.synchronize()


def view():
    whole = torch.zeros(256, device="cuda")  # the whole
    call("copy_wide", torch.empty(128, device="cuda"), whole[1:])


def graph():
    small = torch.ones(64, device="cuda")
    table = torch.ones(16 << 20, device="cuda")  # the table
    (small + 1, table.neg(), small * 2)  # so that they are loaded
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        kept = [small + 1, table.neg(), small * 2]
    captured.replay()
    torch.cuda.synchronize()
    del table  # let go
    torch.cuda.empty_cache()
    captured.replay()  # the replay
    torch.cuda.synchronize()
    print(kept)


def triton():
    import triton

    globals()["tl"] = triton.language

    @triton.jit
    def pick(table, stride, WIDTH: tl.constexpr, rows, count):  # noqa: F821
        at = tl.arange(0, WIDTH)  # noqa: F821
        tl.store(table + tl.load(rows + at) * stride, 0.0, mask=at < count)  # noqa: F821

    rows = torch.full((32,), 1 << 36, device="cuda")
    pick[(1,)](torch.ones(100, device="cuda"), 1, 32, rows, 7)


def index():
    torch.ones(4, device="cuda")[torch.tensor([9], device="cuda")]  # the index


globals()[sys.argv[1]]()
torch.cuda.synchronize()
