"""Timing torch in several ways at once. Two equal processes that run one after the other can differ
by a tenth in a tiny operation, so these take turns, on one core."""

from __future__ import annotations

import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence

from harness import require

# Reads the name of some work, does it, and prints the seconds for one piece.
_PROGRAM = """
import os, sys, time, torch, transformers
def timed(work, count):
    work(), torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count

small = torch.zeros(8, device="cuda")
with torch.device("cuda"):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    tokens = torch.randint(50257, (16, 1024))
optimizer = torch.optim.AdamW(model.parameters())
def step():
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    loss.backward(), optimizer.step(), optimizer.zero_grad()

works = {"tiny": (lambda: small.add_(1), 2000), "fresh": (lambda: small + 1, 2000)}
works["step"] = step, 1
cores = os.sched_getaffinity(0)
for name in map(str.strip, sys.stdin):
    os.sched_setaffinity(0, cores if name == "step" else {max(cores)})
    print(timed(*works[name]), flush=True)
"""
_TURNS_FOR_A_STEP = 5  # a step is long, and steady


def medians(
    commands: Mapping[str, Sequence[str]], turns: int = 45, preludes: Mapping[str, str] = {}
) -> dict[str, dict[str, float]]:
    """Seconds by way and by work. A way has a command to put before Python, and may have code."""
    times = {way: {work: list[float]() for work in ("tiny", "fresh", "step")} for way in commands}
    with contextlib.ExitStack() as stack:
        errors = stack.enter_context(tempfile.NamedTemporaryFile("a+"))
        processes = {}
        for way, before in commands.items():
            command = [*before, sys.executable, "-P", "-c", preludes.get(way, "") + _PROGRAM]
            pipe = subprocess.PIPE
            started = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True)
            processes[way] = stack.enter_context(started)

        def check(condition: object) -> None:
            errors.seek(0)
            said = errors.read()
            require(condition and "not instrumented" not in said, said)

        def take_turn(way: str, work: str) -> None:
            process = processes[way]
            assert process.stdin and process.stdout
            print(work, file=process.stdin, flush=True)
            check(answer := next((line for line in process.stdout if line[0].isdigit()), ""))
            times[way][work].append(float(answer))

        for _ in range(turns + 1):
            for work in ("tiny", "fresh"):
                for way in commands:
                    take_turn(way, work)
        for way, process in processes.items():  # the card has no room for all their steps at once
            for _ in range(max(turns // _TURNS_FOR_A_STEP, 1) + 1):
                take_turn(way, "step")
            process.communicate()
            check(process.returncode == 0)
    return {
        way: {work: statistics.median(seconds[1:]) for work, seconds in works.items()}
        for way, works in times.items()
    }
