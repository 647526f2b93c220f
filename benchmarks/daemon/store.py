"""How a store of many jobs weighs on the daemon: python benchmarks/run.py store [JOBS]"""

from __future__ import annotations

import os
import sys
import time

import harness
from harness import require

import hostcall
from hostcall_client import Client

SOURCE = r'__global__ void k() { printf("line\n"); }'


def run_job(name: str) -> str:
    with hostcall.attach(name, backend="cpu", echo=False) as job:
        job.compile(SOURCE)["k"]((1,), (1,))
    return job.id


def main(count: int) -> None:
    with harness.own_daemon() as scratch:
        original = scratch / "home" / "jobs" / run_job("old")
        files = {path.name: path.read_bytes() for path in original.iterdir()}
        for number in range(count):
            os.makedirs(copy := scratch / "many" / "jobs" / f"{number:08x}")
            for name, content in files.items():
                (copy / name).write_bytes(content)

        times = [time.perf_counter()]
        with harness.serving(scratch / "many", f"--user-jobs={count + 1}"), Client() as client:
            pid = client.status().pid
            times.append(time.perf_counter())
            run_job("new")
            times.append(time.perf_counter())
            require(list(client.raw("new")) == [b"line\n"], "the new job's line is missing")
            times.append(time.perf_counter())
            megabytes = harness.megabytes(pid)
            require(len(client.ps()) == count + 1, "jobs are missing")
            times.append(time.perf_counter())
        steps = zip(("start", "a new job", "tail", "ps"), times, times[1:], strict=False)
        spans = ", ".join(f"{name} {end - began:.2f} s" for name, began, end in steps)
        print(f"{count:,} jobs: {spans}, {megabytes:.0f} MB")


if __name__ == "__main__":
    main(int(*sys.argv[1:] or ["10000"]))
