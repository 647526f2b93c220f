"""Trains a transformer and a convolution, with all that a real job has around it."""

import os
import tempfile

import torch
import transformers

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
store = torch.distributed.FileStore(tempfile.mktemp(), 1)
torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)

config = transformers.GPT2Config(n_layer=2, n_embd=128, n_head=2, vocab_size=500)
model = transformers.GPT2LMHeadModel(config).cuda()
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
batches = torch.utils.data.DataLoader(torch.randint(500, (32, 64)), 8, num_workers=2)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    for batch in batches:
        loss = parallel(batch.cuda(), labels=batch.cuda()).loss
        loss.backward()
        optimizer.step()
        torch.distributed.all_reduce(loss := loss.detach())
        print(loss.item())
print("profiled", sum("Functor" in event.name for event in profile.events()) > 10)

convolution = torch.nn.Conv2d(3, 16, 3).cuda()
pixels = torch.randn(8, 3, 32, 32, device="cuda")
convolution(pixels)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = convolution(pixels)[:, torch.arange(3, device="cuda")].relu().sum()
for _ in range(2):
    pixels += 1
    graph.replay()
    print(result.item())
torch.distributed.destroy_process_group()
