"""Uses a framework's pool, and prints whether hostcall agrees with the framework at each mark."""

import os
import sys
import threading

from hostcall_client import Client

case = sys.argv[1]
client = Client()


def job():
    return next(job.id for job in client.ps() if job.pid == os.getpid())


def compare(name, used, reserved):
    client.mark(job(), name)
    live = sum(row.bytes for row in client.leaks(job(), memory="pool"))
    counted = sum(row.live_bytes for row in client.allocs(job(), memory="pool"))
    spare = sum(row.bytes for row in client.holdings(job()) if row.owner == "spare")
    agree = (live, counted, live + spare) == (used, used, reserved)
    print("agree" if agree else f"{name}: {live} {counted} {spare}, not {used} of {reserved}")


def compare_with_torch(name):
    stats = torch.cuda.memory_stats()
    compare(name, stats["allocated_bytes.all.current"], stats["reserved_bytes.all.current"])


if case == "cupy":
    import cupy

    pool = cupy.get_default_memory_pool()
    weights, kept = cupy.ones((100, 100)), []
    for step in range(30):
        result = cupy.sort(weights * weights).sum()
        kept.append(cupy.zeros(1000))  # an array is kept
        handed = [cupy.empty(77)]
        (other := threading.Thread(target=handed.clear)).start()
        other.join()
        compare(f"step {step}", pool.used_bytes(), pool.total_bytes())
    raw = cupy.cuda.Memory(4000)  # past the pool
    sys.exit()

import torch  # noqa: E402

if case == "filling":
    torch.cuda.set_per_process_memory_fraction(0.02)
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    outputs = []
    while True:
        output = model(torch.randn(2048, 1024, device="cuda"))
        output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        outputs.append(output.detach().clone())  # a tensor is kept

import transformers  # noqa: E402

config = transformers.GPT2Config(n_layer=4, n_embd=128, n_head=2, vocab_size=500)
model = transformers.GPT2LMHeadModel(config).cuda()
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(0)
for step in range(int(sys.argv[2])):
    tokens = torch.randint(500, (8, int(torch.randint(16, 128, ()))), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        result = model(tokens, labels=tokens)
    result.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 1:
        compare_with_torch(f"step {step}")
with torch.no_grad():
    evaluated = model.eval()(tokens)

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    doubled = (tokens * 2).float().relu().sum()
graph.replay()
compare_with_torch("graph")
del graph, doubled
torch.cuda.empty_cache()
compare_with_torch("emptied")
