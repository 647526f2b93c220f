"""The one program that asks for something of hostcall's."""

import torch
import triton
import triton.language as tl

from hostcall.triton import check


@triton.jit
def gather(source, indices, out, n, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + at, mask=at < n, other=-1)
    ok = check(
        (index >= 0) & (index < size), "bad", mask=at < n, at=at, index=index, half=index / 2
    )
    tl.store(out + at, tl.load(source + index, mask=ok, other=0), mask=at < n)


indices = torch.arange(10_000, device="cuda") % 100
indices[[17, 5000, 9999]] = torch.tensor([-3, 100, 2**40], device="cuda")
source, out = torch.ones(100, device="cuda"), torch.empty(10_000, device="cuda")
gather[(10,)](source, indices, out, 10_000, 100, BLOCK=1024)
print(out.sum().item())
