"""An illegal memory access: a kernel is given a tensor that was never moved to the GPU."""

import cupy
import numpy
import torch

SOURCE = """
extern "C" __global__ void shade(float* out, const int* palette, float gain) {
  out[threadIdx.x] = palette[threadIdx.x] * gain;
}"""
kernel = cupy.RawKernel(SOURCE, "shade")


def shade(out: torch.Tensor, palette: torch.Tensor, gain: float) -> None:
    kernel((1,), (32,), (out.data_ptr(), palette.data_ptr(), numpy.float32(gain)))


out = torch.empty(32, device="cuda")
palette = torch.arange(32, dtype=torch.int32)
shade(out, palette, 0.1)
print(out.sum().item())
