"""What `hostcall run` adds to a program's time: python benchmarks/run.py startup"""

from __future__ import annotations

import itertools
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import harness
from harness import COMMAND, Result, require

from hostcall.devices import selection

RUNS = 7
MUST_WITH_CUDA = 0.4  # seconds that `run` may add
MUST_WITHOUT_CUDA = 0.002
MUST_WITHIN_RUN = 0.08
MUST_FIRST_STEP = 0.5
# Starts a command, by turns with and without what `run` has put in its environment. It prints the
# median seconds without, and the median of what was added.
BY_TURNS = """
import os, statistics, subprocess, sys, time
plain = os.environ | {"PYTHONPATH": os.environ["PYTHONPATH"].partition(os.pathsep)[2]}
del plain["LD_PRELOAD"]
def start(environment):
    began = time.perf_counter()
    subprocess.run(sys.argv[2:], env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began
pairs = [(start(plain), start(os.environ)) for _ in range(int(sys.argv[1]))]
print(statistics.median(a for a, _ in pairs), statistics.median(b - a for a, b in pairs))
"""
CUPY = r"""
import cupy
cupy.RawKernel('extern "C" __global__ void k() { printf("x\\n"); }', "k")((1,), (1,), ())
cupy.cuda.Device().synchronize()
"""
CUDA = r"""#include <cstdio>
__global__ void k() { printf("x\n"); }
int main() { k<<<1, 1>>>(); return cudaDeviceSynchronize(); }"""

# Prints when each of STAGES has ended, by the clock that all processes share.
STAGES = ("start", "imports", "setup", "first step")
TRAINER = """
import time
def tick():
    print("tick", time.monotonic())
tick()
import tempfile, torch, transformers as t
t.GPT2LMHeadModel, t.Trainer, tick()
class Clock(t.TrainerCallback):
    def on_step_begin(self, *_, **__):
        tick()
    def on_step_end(self, *_, **__):
        torch.cuda.synchronize()
        tick()
model = t.GPT2LMHeadModel(t.GPT2Config(n_layer=2))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50_000, (8, 128))]
with tempfile.TemporaryDirectory() as folder:
    settings = t.TrainingArguments(folder, max_steps=1, save_strategy="no", report_to=[], bf16=True)
    t.Trainer(model, settings, train_dataset=data, callbacks=[Clock()]).train()
"""


def output_of(command: Sequence[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    require(done.returncode == 0 and "not instrumented" not in done.stderr, done.stderr)
    return done.stdout


def seconds(command: Sequence[str]) -> float:
    start = time.perf_counter()
    output_of(command)
    return time.perf_counter() - start


def until_first_step(command: Sequence[str]) -> float:
    """Also prints each stage's seconds, since the imports alone vary by more than the must."""
    ticks = [time.monotonic(), *map(float, re.findall(r"tick (\S+)", output_of(command)))]
    stages = zip(STAGES, itertools.pairwise(ticks), strict=True)
    way = "run" if "--" in command else "plain"
    print(way, *(f"{name} {end - start:.2f}" for name, (start, end) in stages), file=sys.stderr)
    return ticks[-1] - ticks[0]


def added(work: str, plain: float, more: float, must: float | None) -> Result:
    """From seconds."""
    digits = 3 if must and must < 1e-3 else 1
    before, after = (f"{each * 1e3:,.{digits}f} ms" for each in (plain, plain + more))
    figure = f"{more * 1e3:+,.{digits}f} ms"
    wanted = f"+{must * 1e3:g} ms" if must else ""
    return Result(work, before, after, figure, wanted, not must or more <= must)


def whole_run(
    work: str,
    command: Sequence[str],
    must: float | None,
    timed: Callable[[Sequence[str]], float] = seconds,
) -> Result:
    under_run = [*COMMAND, "run", "--", *command]
    timed(command)
    first = timed(under_run)
    pairs = [(timed(command), timed(under_run)) for _ in range(RUNS)]
    plain = statistics.median(before for before, _ in pairs)
    result = added(work, plain, statistics.median(after - before for before, after in pairs), must)
    result.ours += f", {first * 1e3:,.0f} ms at first"
    return result


def each_process(
    work: str,
    command: Sequence[str],
    pairs: int = 201,
    must: float | None = MUST_WITHOUT_CUDA,
    on_one_core: bool = True,
) -> Result:
    """Two equal commands that take turns on several cores can differ by a few milliseconds."""
    timer = [sys.executable, "-P", "-c", BY_TURNS, str(pairs), *command]
    if on_one_core:
        timer = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0))), *timer]
    run = [*COMMAND, "run", "--quiet", "--", *timer]
    plain, more = map(float, subprocess.check_output(run).split())
    return added(work, plain, more, must)


def cuda_rows(scratch: Path) -> list[Result]:
    cupy = [sys.executable, "-P", "-c", CUPY]
    rows = [whole_run("a CuPy kernel that prints", cupy, MUST_WITH_CUDA)]
    (source := scratch / "k.cu").write_text(CUDA)
    program = str(scratch / "k")
    build = ["nvcc", "-arch=native", str(source), "-o", program]
    plain = seconds(build)
    rows.append(whole_run("a program from nvcc that prints", [program], MUST_WITH_CUDA))
    work = "each such program within a run"
    rows.append(each_process(work, [program], 3 * RUNS, MUST_WITHIN_RUN, on_one_core=False))
    rows.append(each_process(f"{work}, on one core", [program], RUNS, None))
    for work in ("building it with hostcall nvcc, at first", "building it again"):
        rows.append(added(work, plain, seconds([*COMMAND, *build]) - plain, None))
    rows.append(whole_run("that program from hostcall nvcc", [program], MUST_WITH_CUDA))
    trainer = [sys.executable, "-P", "-c", TRAINER]
    work = "a transformers Trainer, until its first step has ended"
    return [*rows, whole_run(work, trainer, MUST_FIRST_STEP, until_first_step)]


def main() -> int:
    has_gpu = not selection.cuda_obstacle()
    with harness.own_daemon() as scratch:
        os.environ["HOSTCALL_CACHE"] = str(scratch / "cache")
        results = [
            whole_run("a program that does nothing", ["true"], None),
            each_process("each process that never uses CUDA", ["true"]),
            each_process("each Python that never uses CUDA", [sys.executable, "-c", "pass"]),
            *(cuda_rows(scratch) if has_gpu else ()),
        ]
    return harness.report(results, baseline="Plain", on_gpu=has_gpu)


if __name__ == "__main__":
    sys.exit(main())
