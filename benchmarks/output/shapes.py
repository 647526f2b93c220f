"""The shapes of use that the others leave out: python benchmarks/run.py shapes [RELEASE]"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator

import harness
from harness import MI, Result, kernel_ms, median_of, require

import hostcall
from hostcall_client import Client

SOURCE = r"""
#define I int(blockIdx.x * blockDim.x + threadIdx.x)
__global__ void usual(const char*) { printf("i=%d x=%f\n", I, I * 0.5); }
__global__ void one_lane(const char*) {
  if (threadIdx.x % 32 == 0) printf("i=%d x=%f\n", I, I * 0.5);
}
__global__ void strings(const char* s) { printf("i=%d s=%s\n", I, s); }
__global__ void sixteen(const char*) {
  int i = I;
  double x = i * 0.5;
  printf("%d %d %d %d %d %d %d %d %f %f %f %f %f %f %f %f\n",
         i, i, i, i, i, i, i, i, x, x, x, x, x, x, x, x);
}
__global__ void pieces(const char*) {
  for (int piece = 0; piece < 4; piece++) printf("%d ", I);
  printf("end\n");
}
"""
JOBS = 8
# A kernel, its threads, its lines, and the size of its string.
SHAPES = {
    "the usual line": ("usual", MI, MI, 0),
    "one active lane a warp": ("one_lane", 8 * MI, MI // 4, 0),
    "16 arguments": ("sixteen", MI, MI, 0),
    "a string of 8 bytes": ("strings", MI, MI, 8),
    "a string of 256 bytes": ("strings", MI // 4, MI // 4, 256),
    "a string of 4,000 bytes": ("strings", MI // 64, MI // 64, 4000),
}
# These must be doubled. They are in M/s, from the host for which the musts were set.
RELEASES_RATES = {"16 arguments": 14.0, "a string of 256 bytes": 5.0}


def bursts(client: Client, kernel: str, threads: int, lines: int, size: int) -> tuple[float, float]:
    """The kernel's milliseconds, and the millions of lines that are stored in a second."""
    with hostcall.attach("shape", echo=False) as job:
        launch = job.compile(SOURCE)[kernel]
        text = job.xp.zeros(size + 1, "uint8")
        text[:size] = ord("x")
        times = []
        start = time.perf_counter()
        for _ in range(3):
            times.append(kernel_ms(lambda: launch((threads // 256,), (256,), (text,))))
            job.synchronize()
        rate = 3 * lines / (time.perf_counter() - start) / 1e6
    require(client.ps(job.id)[0].lines == 3 * lines, f"lines of {kernel} are missing")
    client.rm(job.id)
    return sorted(times)[1], rate


def median_bursts(client: Client, work: str) -> tuple[float, float]:
    return sorted((bursts(client, *SHAPES[work]) for _ in range(3)), key=lambda b: b[1])[1]


def shape(client: Client, work: str, measured: dict[str, float]) -> Result:
    """`measured` has the release's rates, if it has run."""
    ms, rate = median_bursts(client, work)
    must = 2 * (measured or RELEASES_RATES).get(work, 0)
    theirs = f"{measured[work]:.1f} M/s" if work in measured else ""
    figures = f"{ms:.2f} ms", f"{rate:.1f} M/s stored", f"{must:.1f} M/s" if must else ""
    return Result(f"{work}, {SHAPES[work][2]:,} lines", theirs, *figures, rate >= must)


def echoed() -> Result:
    with (
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),
        hostcall.attach("echo") as job,
    ):
        usual = job.compile(SOURCE)["usual"]
        start = time.perf_counter()
        usual((16 * 4096,), (256,), (None,))
        job.synchronize()
        rate = 16 * MI / (time.perf_counter() - start) / 1e6
    return Result("echo on, 16 Mi lines until synchronize returns", "", "", f"{rate:.1f} M/s")


def one_of_many() -> None:
    with hostcall.attach("many", echo=False) as job:
        usual = job.compile(SOURCE)["usual"]
        print(flush=True)
        sys.stdin.readline()
        usual((8 * 4096,), (256,), (None,))
        job.synchronize()
        print(job.id, flush=True)


def together(client: Client) -> Result:
    pipe = subprocess.PIPE
    command = [sys.executable, __file__, "job"]
    jobs = [subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) for _ in range(JOBS)]
    streams = [(job.stdin, job.stdout) for job in jobs if job.stdin and job.stdout]
    for _, output in streams:
        output.readline()
    start = time.perf_counter()
    for go, _ in streams:
        print(file=go, flush=True)
    ids = [output.readline().strip() for _, output in streams]
    rate = JOBS * 8 * MI / (time.perf_counter() - start) / 1e6
    for job, id in zip(jobs, ids, strict=True):
        job.communicate()
        require(client.ps(id)[0].lines == 8 * MI, "a job's lines are missing")
        client.rm(id)
    return Result(f"{JOBS} jobs on one GPU, 8 Mi lines each", "", "", f"{rate:.1f} M/s stored")


def command(work: str, arguments: str, lines: int, runs: int = 1) -> Result:
    def once() -> float:
        start = time.perf_counter()
        output = subprocess.check_output([*harness.COMMAND, *arguments.split()])
        seconds = time.perf_counter() - start
        require(output.count(b"\n") == lines, f"`{arguments}` gave the wrong lines")
        return seconds

    return Result(f"{work}: {arguments}", "", "", f"{median_of(runs, once):.2f} s")


def queries(client: Client) -> Iterator[Result]:
    for name, blocks in (("usual", 390_625), ("pieces", 78_125)):
        with hostcall.attach(name, echo=False) as job:
            job.compile(SOURCE)[name]((blocks,), (256,), (None,))
    work = "100 million lines"
    yield command("from a cold start", "ps", 1 + len(client.ps()), 5)
    yield command(work, "tail usual -n 10", 10, 3)
    yield command(work, "tail usual --block 7", 256)
    yield command(work, "tail usual --block 7 -n 10", 10)
    yield command(work, r"tail usual --grep i=1234567\d\b", 10)
    yield command(work, "tail usual --thread 5", 390_625)
    yield command("100 million pieces of lines", "tail pieces -n 10", 10)


def as_release() -> None:
    with harness.own_daemon(), Client() as client:
        rates = {work: median_bursts(client, work)[1] for work in RELEASES_RATES}
    print(json.dumps(rates), file=sys.stderr)


def main(release: str | None = None) -> int:
    measured = harness.with_release(release, __file__) if release else {}
    with harness.own_daemon(), Client() as client:
        results = [shape(client, work, measured) for work in SHAPES]
        results += [echoed(), together(client), *queries(client)]
    return harness.report(results, baseline="0.1.0")


if __name__ == "__main__":
    if sys.argv[1:] == ["job"]:
        one_of_many()
    elif sys.argv[1:] == [harness.AS_RELEASE]:
        as_release()
    else:
        sys.exit(main(*sys.argv[1:]))
