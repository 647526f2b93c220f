"""Out of memory: each step's output is kept on the GPU."""

import torch

limit = 2**30 / torch.cuda.get_device_properties().total_memory
torch.cuda.set_per_process_memory_fraction(limit)  # so as not to fill a shared card
model = torch.nn.Linear(1024, 1024).cuda()
outputs = []
for _ in range(10_000):
    batch = torch.randn(512, 1024, device="cuda")
    outputs.append(model(batch).detach())
