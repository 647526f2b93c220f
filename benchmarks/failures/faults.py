"""Whether planted faults are blamed on the right launch, and how soon a fault or a hang is
explained: python benchmarks/run.py faults [FAULTS [AT_ONCE]]. See planting.py about AT_ONCE."""

from __future__ import annotations

import collections
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import harness
from harness import COMMAND, Result, require

from failures import planting
from hostcall_client import Client

LONGEST_RUN = 60  # seconds
RANKS = 8
NAMED = {"launch", "replay", "line"}
GOOD = {*NAMED, "kernel", "candidates", "none"}  # the culprit is among what was named
PLANTED = Path(__file__).with_name("planted.cu")
# What the line of each of its faults has, in their order. A stack overflows anywhere in `descend`.
AT_FAULT = (
    *(f"fault == {kind}" for kind in ("store", "load", "misaligned", "shared", "trap")),
    *("fault == instruction", "depth", "fault != check"),
)
# Prints the seconds from a launch until its wait has failed, or hangs with a full log.
TIMED = r"""#include <cassert>
#include <chrono>
#include <cstdio>
__global__ void k(int* p, char how) {
  if (how == 'l') *p = p[1l << 38];
  if (how == 't') __trap();
  assert(how != 'a');
  for (long long start = clock64(); how == 'h' && clock64() - start < 40'000'000'000;) {}
}
int main(int, char** words) {
  int* p;
  if (cudaMalloc(&p, 4)) return 2;
  for (int i = 0; i < (*words[1] == 'h' ? 20000 : 1); i++) k<<<1, 1>>>(p, 0);
  if (cudaDeviceSynchronize()) return 2;
  if (*words[1] == 'h') puts("ready"), fflush(stdout), getchar();
  auto start = std::chrono::steady_clock::now();
  k<<<1, 1>>>(p, *words[1]);
  if (!cudaDeviceSynchronize()) return 2;
  printf("%f\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}"""


def built(source: Path, scratch: Path) -> str:
    program = str(scratch / source.stem)
    subprocess.run(["nvcc", "-arch=native", "-lineinfo", source, "-o", program], check=True)
    return program


class Outcome(NamedTuple):
    """What was made of one planted fault."""

    launch: str
    line: str
    has_several_streams: bool
    is_in_graph: bool


def line_outcome(line: int | None, seed: int) -> str:
    source = PLANTED.read_text().splitlines()
    if not line:
        return "none"
    return "line" if re.search(AT_FAULT[seed % len(AT_FAULT)], source[line - 1]) else "wrong"


def outcome(program: str, seed: int, flags: Sequence[str]) -> Outcome:
    name = f"planted{''.join(flags)}-{seed}"
    command = [*COMMAND, "run", "--quiet", "--name", name, *flags, "--", program, str(seed)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=LONGEST_RUN)
    planted = re.search(r"culprit (\d+) (\S+) with (\d+) streams(, in a graph)?", done.stderr)
    require(planted is not None, done.stderr)
    assert planted is not None
    number, kernel = int(planted[1]), planted[2]
    with Client() as client:
        errors = client.errors(name)
        result, line = "missed", "none"
        if len(errors) == 1:
            [error] = errors
            line = line_outcome(error.line, seed)
            if error.kernel not in (None, kernel) or error.launch_number not in (None, number):
                result = "wrong"
            elif error.launch_number:
                result = "launch"
            elif any(0 <= number - c.launch_number < c.kernels for c in error.candidates):
                result = "kernel" if error.certain else "candidates"
                if len(error.candidates) == 1 and error.candidates[0].kernels > 1 and error.stack:
                    result = "replay"
            if error.exception and not error.certain:  # a dump names the kernel
                result = "missed"
    if done.returncode not in (0, -signal.SIGABRT):
        result = f"status {done.returncode}"
    if result not in NAMED or line != "line":
        print(f"seed {seed} {flags}: {result}, {line}\n{done.stderr[-1500:]}", file=sys.stderr)
    return Outcome(result, line, int(planted[3]) > 1, bool(planted[4]))


def campaign(program: str, count: int, flags: Sequence[str], at_once: int) -> list[Result]:
    title = " ".join([f"{count} planted faults, {at_once} at a time", *flags])
    outcomes = planting.outcomes(title, lambda seed: outcome(program, seed, flags), count, at_once)

    def row(title: str, results: Sequence[str], must: float) -> Result:
        tally = collections.Counter(results)
        share = sum(tally[each] for each in NAMED) / max(len(results), 1)
        return Result(
            title,
            "",
            ", ".join(f"{result} {times}" for result, times in sorted(tally.items())),
            f"{share:.0%} named",
            f"{must:.0%}, none wrong" if must else "none wrong",
            share >= must and set(tally) <= GOOD,
        )

    return [
        row(title, [each.launch for each in outcomes], 0 if flags else 0.95),
        row(
            "of those, with one stream",
            [e.launch for e in outcomes if not e.has_several_streams],
            0,
        ),
        row("with several", [e.launch for e in outcomes if e.has_several_streams], 0),
        row(
            "their lines, outside graphs",
            [e.line for e in outcomes if not e.is_in_graph],
            0 if flags else 0.9,
        ),
        row("and inside", [e.line for e in outcomes if e.is_in_graph], 0 if flags else 0.5),
    ]


def until_returned(program: str, how: str, flags: Sequence[str]) -> Result:
    def seconds(before: Sequence[str]) -> float:
        done = subprocess.run([*before, program, how], capture_output=True, text=True, timeout=60)
        require(done.returncode == 0 and (not before or " in k" in done.stderr), done.stderr)
        return float(done.stdout)

    plain = seconds([])
    ours = max(seconds([*COMMAND, "run", "--quiet", *flags, "--"]) for _ in range(2))
    must = 3 if flags else 2
    work = " ".join([f"{how} until the program has its error", *flags])
    return Result(work, f"{plain:.3f} s", f"{ours:.3f} s", "", f"{must} s", ours <= must)


def where_of_hung_ranks(program: str) -> Result:
    ranks = f"exec 3<&0; for rank in $(seq 0 {RANKS - 1}); do RANK=$rank $0 hang <&3 & done; wait"
    command = [*COMMAND, "run", "--quiet", "--name", "hung", "--", "sh", "-c", ranks, program]
    times = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdin and run.stdout
        require(all(run.stdout.readline() for _ in range(RANKS)), "a rank has not started")
        run.stdin.close()
        time.sleep(1.0)
        for _ in range(5):
            start = time.perf_counter()
            shown = subprocess.run([*COMMAND, "where", "hung"], capture_output=True, text=True)
            times.append(time.perf_counter() - start)
            require(shown.stdout.count("running") == RANKS, shown.stdout + shown.stderr)
        with Client() as client:
            subprocess.run(["kill", "-KILL", *(str(job.pid) for job in client.ps("hung"))])
    took = statistics.median(times)
    return Result(f"where, of {RANKS} hung ranks", "", f"{took:.3f} s", "", "1 s", took <= 1)


def main(count: int = 104, at_once: int = 1) -> int:
    with harness.own_daemon() as scratch:
        (scratch / "timed.cu").write_text(TIMED)
        with ThreadPoolExecutor() as pool:
            sources = (scratch / "timed.cu", PLANTED)
            timed, planted = pool.map(lambda source: built(source, scratch), sources)
        modes = ((), ("--exact",))
        results = campaign(planted, count, (), at_once)
        results += campaign(planted, count // 4, ("--exact",), at_once)
        results += [
            until_returned(timed, how, f) for f in modes for how in ("load", "assert", "trap")
        ]
        results.append(where_of_hung_ranks(timed))
    return harness.report(results, baseline="Plain")


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
