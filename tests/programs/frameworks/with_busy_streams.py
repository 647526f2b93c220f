"""with_busy_streams.py triton|cupy: a kernel reads by a bad index while two other streams are busy,
one with torch's own kernels and one with cuBLAS's."""

import sys

import torch

if sys.argv[1] == "triton":
    import triton
    import triton.language as tl

    @triton.jit
    def gather(table, indices, out):
        at = tl.arange(0, 32)
        tl.store(out + at, tl.load(table + tl.load(indices + at)))

    def look_up(table, indices, out):
        gather[(1,)](table, indices, out)

else:
    import cupy

    gather = cupy.RawKernel(
        """extern "C" __global__ void gather(float* table, long* indices, float* out) {
            out[threadIdx.x] = table[indices[threadIdx.x]];
        }""",
        "gather",
    )

    def look_up(*tensors):
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            gather((1,), (32,), tuple(cupy.uint64(each.data_ptr()) for each in tensors))


table, out = torch.ones(1000, device="cuda"), torch.ones(32, device="cuda")
good = torch.arange(32, device="cuda")
bad = good.clone()
bad[7] = 1 << 38
matrix = torch.ones(8192, 8192, device="cuda", dtype=torch.bfloat16)
product, values = torch.empty_like(matrix), torch.ones(1 << 28, device="cuda")
streams = [torch.cuda.Stream() for _ in range(3)]
for indices in (good, bad):  # the first turn loads the kernels
    torch.cuda.synchronize()
    for _ in range(100):
        with torch.cuda.stream(streams[0]):
            torch.mm(matrix, matrix, out=product)
        with torch.cuda.stream(streams[1]):
            values.sin_()
    with torch.cuda.stream(streams[2]):
        look_up(table, indices, out)  # the culprit
torch.cuda.synchronize()
