import sys

import torch


@torch.compile
def look_up(table, indices):
    return table[indices] * 2


table, indices = torch.ones(100, device="cuda"), torch.arange(512, device="cuda") % 100
indices[: int(sys.argv[1]) * 100 : 100] = 100
try:
    print(look_up(table, indices).sum().item())
except RuntimeError as error:
    print(str(error).splitlines()[0])
