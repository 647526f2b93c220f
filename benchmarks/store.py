"""How a store of many jobs slows the daemon's start and `ps`: python benchmarks/store.py"""

from __future__ import annotations

import shutil
import time

import harness
from harness import require

import hostcall
from hostcall_client import Client

JOBS = 10_000


def main() -> None:
    with harness.own_daemon() as scratch:
        with hostcall.attach("one", backend="cpu") as job:
            pass
        jobs = shutil.copytree(scratch / "home" / "jobs", scratch / "many" / "jobs")
        for number in range(JOBS - 1):
            shutil.copytree(jobs / job.id, jobs / f"copy{number}")
        start = time.perf_counter()
        with harness.serving(scratch / "many"), Client() as client:
            client.logs(1)
            started = time.perf_counter()
            require(len(client.ps()) == JOBS, "jobs are missing")
            print(f"start {started - start:.2f} s, ps {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
