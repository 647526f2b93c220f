import sys

import torch
import triton
import triton.language as tl


@triton.jit
def require_small(x, limit):
    tl.device_assert(x < limit, "too large")


@triton.jit
def show(pointer, limit):
    x = tl.load(pointer + tl.program_id(0))
    tl.device_print("x", x)
    require_small(x, limit)
    tl.store(pointer + tl.program_id(0), x * 2**30)  # which overflows, and may


programs, limit = map(int, sys.argv[1:])
values = torch.arange(programs, dtype=torch.int32, device="cuda")
show[(programs,)](values, limit, num_warps=4)
torch.cuda.synchronize()
print("after", values[-1].item(), flush=True)
