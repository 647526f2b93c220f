"""What `hostcall run` costs six kinds of healthy program, and an idle one:
python benchmarks/run.py watching [ROW...] [--beside PEER] [--pairs N] [--seconds S]"""

from __future__ import annotations

import argparse
import math
import shlex
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import harness
from harness import COMMAND, Result

from hostcall_client import Client
from watching import turns
from watching.turns import Pair, Worker


@dataclass(frozen=True)
class Work:
    """A row of the table."""

    title: str
    must: float
    pieces: int  # in a turn
    program: str = "torch"
    makes_tensors: bool = True
    fills_card: bool = False  # which then has room for one pair at a time


WORKS = {
    "gpt2": Work("a GPT-2 training step, 16 x 1,024 tokens", 1.005, 1, fills_card=True),
    "convnet": Work("a training step of a convnet of 49 small layers", 1.03, 2),
    "generate": Work("generate of a small Llama, 8 tokens", 1.06, 1),
    "tiny": Work("a tiny operation that makes a new tensor", 1.12, 1000),
    "replay": Work("a replay of a graph of 20 tiny kernels", 1.03, 300, makes_tensors=False),
    "loop": Work("a C++ loop of 4 us kernels", 1.12, 2000, "loop", makes_tensors=False),
}
ROWS = (*WORKS, "idle")
MOST_IDLE_SHARE = 0.001
PEERS = {
    "blocking": ["env", "CUDA_LAUNCH_BLOCKING=1"],
    "exact": [*COMMAND, "run", "--exact", "--"],
    "sanitizer": ["compute-sanitizer", "--report-api-errors=no"],
}
Ways = dict[str, list[Worker]]  # under "plain", "run" and the peers' names


def command_of(program: str, scratch: Path) -> list[str]:
    if program == "torch":
        return [sys.executable, "-P", "-c", "from watching.torch_works import serve; serve()"]
    source = Path(__file__).with_name("kernel_loop.cu")
    subprocess.run(
        ["nvcc", "-arch=native", "-O2", "-g", source, "-o", scratch / "loop"], check=True
    )
    return [str(scratch / "loop")]


def start(program: str, options: argparse.Namespace, scratch: Path) -> Ways:
    command = command_of(program, scratch)

    def worker(way: str, copy: int) -> Worker:
        name = f"{program}-{way}-{copy}"
        run = [*COMMAND, "run", "--name", name, *shlex.split(options.flags), "--"]
        before = {"plain": [], "run": run, **PEERS}[way]
        return Worker(name, [*before, *command], scratch)

    copies = dict.fromkeys(("plain", "run"), options.pairs) | dict.fromkeys(options.beside, 1)
    return {way: [worker(way, copy) for copy in range(count)] for way, count in copies.items()}


def recorded(worker: Worker, work: Work) -> tuple[str, bool]:
    """What the daemon has of one more piece, and whether that is all that it should have."""
    with Client() as client:

        def totals() -> tuple[int, int]:
            launches = [row.launch_number for row in client.launches(worker.name, n=1)]
            tensors = (row.mallocs for row in client.allocs(worker.name, memory="pool"))
            return max(launches, default=0), sum(tensors)

        counts = []
        for pieces in (1, 2):  # the difference leaves out what a turn itself launches and makes
            before = totals()
            worker.seconds_for_each(pieces)
            counts.append([now - then for now, then in zip(totals(), before, strict=True)])
        launches, tensors = (two - one for one, two in zip(*counts, strict=True))
        rows = [*client.launches(worker.name, n=200), *client.allocs(worker.name, memory="pool")]
    has_stacks = all(row.stack for row in rows)  # type: ignore[attr-defined]
    text = f"{launches:,} launches, {tensors:,} tensors{'' if has_stacks else ', a stack missing'}"
    return text, launches > 0 and (tensors > 0) == work.makes_tensors and has_stacks


def shown(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds > 1e-3 else f"{seconds * 1e6:.2f} us"


def timed_row(name: str, ways: Ways, seconds: float) -> Result:
    work = WORKS[name]
    pairs = {way: [*map(Pair, ways["plain"], ways[way])] for way in ways if way != "plain"}
    if work.fills_card:  # its time is the GPU's, in which processes hardly differ
        del pairs["run"][2:]
    ours, peers = pairs.pop("run"), [pair for [pair] in pairs.values()]
    groups = [[pair] for pair in ours + peers] if work.fills_card else [ours + peers]
    for group in groups:
        with turns.ready_for(name, group):
            turns.take_turns(group, work.pieces, seconds / len(groups))
            if group is groups[0]:
                counts, is_whole = recorded(ours[0].other, work)

    ratios = [pair.ratio() for pair in ours]
    times, plain = statistics.mean(ratios), statistics.mean(map(Pair.plain_seconds, ours))
    error = statistics.stdev(ratios) / math.sqrt(len(ratios))
    beside = "".join(f"; {way} {pair.ratio():.2f}x" for way, [pair] in pairs.items())
    print(f"{name}: {counts}; by pair", *(f"{each:.4f}" for each in ratios), file=sys.stderr)
    return Result(
        f"{work.title} ({counts})",
        shown(plain),
        shown(plain * times),
        f"{times:.3f}x +- {error:.3f}{beside}",
        f"{work.must}x" if is_whole else "to be recorded",
        times <= work.must and is_whole,
    )


def idle_row(workers: Sequence[Worker]) -> Result:
    turns.ask_all(workers, "begin tiny")
    share = statistics.mean(turns.ask_all(workers, "measure idle"))
    title, must = "the interposer's threads in an idle program", f"{MOST_IDLE_SHARE:.1%}"
    return Result(title, "", "", f"{share:.3%} of a core", must, share < MOST_IDLE_SHARE)


def parsed_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("watching", description=__doc__.partition(":\n")[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--beside", action="append", default=[], choices=PEERS, help="a peer")
    parser.add_argument("--pairs", type=int, default=4, help="of processes, plain and watched")
    parser.add_argument("--seconds", type=float, default=3, help="of turns for each row")
    parser.add_argument("--flags", default="", help="for `hostcall run`")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    if options.pairs < 2:
        parser.error("it takes two pairs or more to know the figures' error")
    return options


def main() -> int:
    options = parsed_options()
    programs = {
        row: WORKS[row].program if row in WORKS else "torch" for row in options.rows or ROWS
    }
    with harness.own_daemon() as scratch:
        started = {name: start(name, options, scratch) for name in dict.fromkeys(programs.values())}
        workers = [each for ways in started.values() for way in ways.values() for each in way]
        turns.ask_all(workers, "end starting")  # so that no turn is timed beside an import
        results = [
            timed_row(row, started[program], options.seconds)
            if row in WORKS
            else idle_row(started[program]["run"])
            for row, program in programs.items()
        ]
        status = harness.report(results, baseline="Plain")
        for worker in workers:
            worker.dismiss()
        for worker in workers:
            worker.wait()
    return status


if __name__ == "__main__":
    sys.exit(main())
