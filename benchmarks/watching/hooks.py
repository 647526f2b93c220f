"""What the hooks add to a program on the host: python benchmarks/run.py hooks

It needs no GPU. hooks.cpp runs on the fake driver, plainly and under `hostcall run`.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import faking
import harness
from harness import COMMAND, Result, require

from watching import startup

PAIRS = 5
CONTEXTS = 50
MUST_LEAVE = 100_000  # bytes
# Each work's name in hooks.cpp, its turns, the lines that those print, and the seconds it may add.
WORKS = {
    "a printf and its synchronize": ("print", 2000, 2000, 0.2e-3),
    "the same, every 20 ms": ("print-seldom", 50, 50, 0.2e-3),
    "a launch from a new native stack": ("stacks", 2000, 0, 0.05e-3),
}


def figure(command: Sequence[str], lines: int) -> float:
    """The program prints one more line as it begins."""
    done = subprocess.run(command, capture_output=True, text=True)
    require(done.returncode == 0 and done.stdout == "a line\n" * (lines + 1), done.stderr)
    return float(done.stderr.splitlines()[0])


def pairs(command: Sequence[str], lines: int, count: int) -> tuple[float, float]:
    """The medians of the plain figure, and of what `run` adds."""
    under_run = [*COMMAND, "run", "--", *command]
    both = [(figure(command, lines), figure(under_run, lines)) for _ in range(count)]
    return statistics.median(a for a, _ in both), statistics.median(b - a for a, b in both)


def main() -> int:
    results = []
    with harness.own_daemon() as scratch:
        program = faking.build_program(Path(__file__).with_suffix(".cpp"), faking.install(scratch))
        for work, (name, turns, lines, must) in WORKS.items():
            plain, more = pairs([*program, name, str(turns)], lines, PAIRS)
            results.append(startup.added(work, plain, more, must))
        short = [*program, "nothing", "0"]
        results.append(startup.each_process("a short CUDA process", short, 21, None))
        plain, more = pairs([*program, "contexts", str(CONTEXTS)], CONTEXTS + 2, 1)
        sizes = (plain, plain + more, more, MUST_LEAVE)
        before, after, extra, most = (f"{each / 1e3:,.0f} kB" for each in sizes)
        results.append(Result("left by a context", before, after, extra, most, more <= MUST_LEAVE))
    return harness.report(results, baseline="Plain", on_gpu=False)


if __name__ == "__main__":
    sys.exit(main())
