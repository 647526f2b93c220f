"""Runs out of memory in one way, and prints the line that is to blame: FRAMEWORK TROUBLE SEED.
The seed chooses the model, its sizes, and how it goes wrong. Each framework gets a limit, so that
many can share a card."""

import random
import sys

framework, trouble, seed = sys.argv[1:]
chance = random.Random(f"{framework} {trouble} {seed}")
MI = 1 << 20
LIMIT = chance.choice([1024, 1536, 2048]) * MI


def blame(text):
    with open(__file__) as file:
        print(next(n for n, line in enumerate(file, 1) if line.rstrip().endswith(f"# {text}")))


def model_of(nn, torch):
    """A model, and what makes its batch of so many samples."""
    kind, width, depth = int(seed) % 4, chance.choice([128, 256, 384]), chance.randint(2, 6)

    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x):
            return x + self.down(torch.relu(self.up(x)))

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.GRUCell(width, width)

        def forward(self, x):
            state, states = None, []
            for token in x.unbind(1)[:16]:
                states.append(state := self.cell(token, state))
            return torch.stack(states, 1)

    def convolution():
        return nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())

    def attention():
        return nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)

    layer = [Residual, convolution, attention, Recurrent][kind]
    shape = (32, 32, 32) if layer is convolution else (64, width)
    model = nn.Sequential(*(layer() for _ in range(depth))).cuda()
    return model, lambda count: torch.randn(count, *shape, device="cuda")


def with_torch():
    import torch
    from torch import nn

    def take(count):
        return torch.empty(count, dtype=torch.uint8, device="cuda")

    def step(batch):
        model(batch).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()

    if trouble != "other_process":
        torch.cuda.set_per_process_memory_fraction(LIMIT / torch.cuda.mem_get_info()[1])
    model, batch_of = model_of(nn, torch)
    optimizer = torch.optim.AdamW(model.parameters())
    way, kept, total = int(seed) // 4 % 3, [], 0
    if trouble == "leak":
        blame(["a loss is kept", "a sum is kept", "an output is kept"][way])
        ballast = take(chance.choice([1, LIMIT // 2]))  # noqa: F841
        for _ in range(100_000):
            step(batch_of(16))
            if way == 0:
                kept.append(model(batch_of(16)).mean())  # a loss is kept
            elif way == 1:
                total = total + model(batch_of(16)).mean()  # a sum is kept
            else:
                kept.append(model(batch_of(64)).detach()[0])  # an output is kept
    elif trouble == "peak" and way == 2:
        kept += [nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(36))).cuda()]
    elif trouble in ("peak", "other_process"):
        for _ in range(chance.randint(5, 40) * way):
            kept.append(batch_of(1).mean())  # which is small
            step(batch_of(chance.randint(8, 16)))
        step(batch_of(chance.choice([4000, 8000])))
        kept.append(take(8192 * MI))
    elif trouble == "fragmentation":
        blame("it pins")
        step(batch_of(8))
        large, small = chance.choice([64, 100, 128]) * MI, chance.choice([2, 4]) * MI
        count = (LIMIT - torch.cuda.memory_reserved()) // large - 1
        scratch = [take(large) for _ in range(count)]
        scratch.clear()
        for _ in range(count):
            scratch.append(take(large - small))
            kept.append(torch.zeros(small // 4, device="cuda"))  # it pins
        scratch.clear()
        take(4 * large)
    elif trouble == "graph_pools":
        blame("the capture")
        with torch.no_grad():
            for count in range(128, 100_000, 8):
                given = batch_of(count)
                model(given)
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # the capture
                    result = (model(given).repeat(4, *[1] * (given.dim() - 1)) * 2).sum()
                kept.append((graph, result))
    elif trouble == "halves":
        count = 8192
        while True:
            try:
                step(batch_of(count))
                break
            except torch.OutOfMemoryError:
                count //= 2
        step(batch_of(count // 2))
    elif trouble == "cache":
        for index in range(100):
            step(batch_of(8))
            kept = [*kept, take(8 * MI)][-60:] if way or index < 60 else kept


def with_cupy():
    import cupy

    cupy.get_default_memory_pool().set_limit(LIMIT)
    field, kept = cupy.zeros(chance.randint(2, 8) * MI), []
    if trouble == "leak":
        blame("a frame is kept")
        while True:
            field = cupy.roll(field, 1) * 0.5
            kept.append(field + 1)  # a frame is kept
    elif trouble == "peak":
        for count in [MI] * 20 + [LIMIT // 20]:
            (cupy.ones(count) * 2 + cupy.ones(count)).sum()
    elif trouble == "fragmentation":
        blame("an array pins")
        del field
        scratch = [cupy.empty(8 * MI) for _ in range(LIMIT // (64 * MI) - 2)]
        scratch.clear()
        for _ in range(LIMIT // (64 * MI) - 2):
            scratch.append(cupy.empty(7 * MI))
            kept.append(cupy.empty(MI))  # an array pins
        scratch.clear()
        cupy.empty(32 * MI)


def with_jax():
    import os

    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.02"
    import jax
    import jax.numpy as jnp

    advance = jax.jit(lambda state: jnp.tanh(state) + 1)
    state, kept = jnp.zeros(chance.randint(2, 8) * MI), []
    if trouble == "leak":
        blame("a state is kept")
        while True:
            kept.append(advance(state))  # a state is kept
            float(kept[-1].sum())
    weights = [jnp.full(16 * MI, index, jnp.float32) for index in range(12)]  # noqa: F841
    advance(jnp.zeros(128 * MI)).block_until_ready()


{"torch": with_torch, "cupy": with_cupy, "jax": with_jax}[framework]()
