"""For torchrun: rank 2 looks up an id past its table at the third step."""

import torch
import torch.distributed as distributed

distributed.init_process_group("gloo")
table = torch.nn.Embedding(10, 4, device="cuda")
for step in range(5):
    ids = torch.tensor([10 if (distributed.get_rank(), step) == (2, 2) else step], device="cuda")
    total = table(ids).sum().detach().cpu()  # the lookup
    distributed.all_reduce(total)
