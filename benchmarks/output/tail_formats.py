"""`hostcall tail` and `tail --json` against `tail --raw`: python benchmarks/run.py tail_formats

It uses the default backend, so a GPU if there is one. A time is that of the whole command, from a
cold start until 1 Mi lines are in a file.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from pathlib import Path

import harness
import msgspec
from harness import MI, Result, require

import hostcall

MUST_JSON = 8  # times as long as --raw, at most
REPEATS = 5
THREADS = 256  # in a block
FLAGS = {"raw": ["--raw"], "json": ["--json"], "plain": []}

SOURCE = r"""__global__ void lines() {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  printf("i=%d x=%f\n", i, i * 0.5);
}"""


class Row(msgspec.Struct, gc=False):
    """What is checked of a line of JSON."""

    block: tuple[int, int, int]
    thread: tuple[int, int, int]
    text: str


def seconds(job: str, flags: list[str], output: Path) -> float:
    with output.open("wb") as file:
        start = time.perf_counter()
        subprocess.run([*harness.COMMAND, "tail", job, *flags], stdout=file, check=True)
        return time.perf_counter() - start


def check(scratch: Path) -> None:
    """Each format has every line once, in the same order, and with the thread that printed it."""
    order = []
    with (
        (scratch / "raw").open() as raw,
        (scratch / "json").open("rb") as json,
        (scratch / "plain").open() as plain,
    ):
        rows = map(msgspec.json.Decoder(Row).decode, json)
        for printed, row, shown in zip(raw, rows, plain, strict=True):
            block, thread = row.block[0], row.thread[0]
            order.append(i := block * THREADS + thread)
            require(printed == f"{row.text}\n" == f"i={i} x={i * 0.5:f}\n", "--json or --raw")
            require(shown == f"lines lines.cu:3 b{block} t{thread} | {printed}", "plain tail")
    require(sorted(order) == list(range(MI)), "lines are missing")


def main() -> int:
    with harness.own_daemon() as scratch:
        with hostcall.attach("lines", echo=False) as job:
            job.compile(SOURCE, filename="lines.cu")["lines"]((MI // THREADS,), (THREADS,))
        times: dict[str, list[float]] = {name: [] for name in FLAGS}
        for _ in range(REPEATS):  # by turns, so that a slow spell falls on all of them
            for name, flags in FLAGS.items():
                (scratch / name).unlink(missing_ok=True)
                times[name].append(seconds(job.id, flags, scratch / name))
        check(scratch)
    raw = statistics.median(times["raw"])

    def result(work: str, name: str, must: int | None = None) -> Result:
        ours = statistics.median(times[name])
        figures = f"{raw:.2f} s", f"{ours:.2f} s", f"{ours / raw:.1f}x as long"
        return Result(work, *figures, f"{must}x" if must else "", not must or ours <= must * raw)

    results = [
        result("tail --json of 1 Mi lines", "json", MUST_JSON),
        result("tail of 1 Mi lines", "plain"),
    ]
    return harness.report(results, "tail --raw", on_gpu=job.backend == "cuda")


if __name__ == "__main__":
    sys.exit(main())
