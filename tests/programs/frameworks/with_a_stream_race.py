"""A tensor is freed, and its memory is written on its own stream, while another stream is still to
read it."""

import torch
import triton
import triton.language as tl


@triton.jit
def fetch(values, places, out):
    at = tl.arange(0, 1024)
    tl.store(out + at, tl.load(values + tl.load(places + at)))


side = torch.cuda.Stream()
values, out = torch.rand(1024, device="cuda"), torch.zeros(1024, device="cuda")
for far in (0, 1 << 38):  # the first turn loads the kernels
    with torch.cuda.stream(side):
        places = torch.full((1024,), 0, device="cuda")
    torch.cuda.synchronize()
    torch.cuda._sleep(100_000_000)
    fetch[(1,)](values, places, out)
    del places  # the free
    with torch.cuda.stream(side):
        other = torch.full((1024,), far, device="cuda")  # the next owner
    torch.cuda.synchronize()
    del other
