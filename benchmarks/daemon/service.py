"""What the daemon costs over time, with 64 jobs on the CPU backend.

python benchmarks/run.py service idle
python benchmarks/run.py service soak [MINUTES]
"""

from __future__ import annotations

import contextlib
import itertools
import select
import subprocess
import sys
import time
from collections.abc import Iterator

import harness
from harness import require

import hostcall
from hostcall_client import Client, JobInfo

JOBS = 64
SOURCE = r"""__global__ void step(int round) {
  printf("round %d thread %d\n", round, threadIdx.x);
  void* volatile block = malloc(64);
  free(block);
}"""


def work(pause: float) -> None:
    """One job after another, until standard input closes. With no pause, one that stays idle."""
    for number in itertools.count():
        with hostcall.attach("bench", backend="cpu") as job:
            kernel = job.compile(SOURCE)["step"]
            for round in range(100):
                kernel((1,), (256,), (round,))
                job.synchronize()
                if not number and not round:
                    print(file=sys.stderr, flush=True)
                if select.select([sys.stdin], [], [], pause or None)[0]:
                    return


@contextlib.contextmanager
def jobs(pause: float) -> Iterator[None]:
    command = [sys.executable, __file__, "work", str(pause)]
    with contextlib.ExitStack() as stack:
        workers = []
        for _ in range(JOBS):
            pipe = subprocess.PIPE
            worker = subprocess.Popen(command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=pipe)
            workers.append(stack.enter_context(worker))
            require(worker.stderr and worker.stderr.readline() == b"\n", "a job did not start")
        yield
        for worker in workers:
            require(worker.communicate()[1] == b"", "a job has complained")


def idle() -> int:
    with harness.own_daemon(), Client() as client, jobs(0):
        pid = client.status().pid
        time.sleep(15)
        began = time.monotonic()
        before = harness.cpu_seconds(pid)
        time.sleep(30)
        share = (harness.cpu_seconds(pid) - before) / (time.monotonic() - began)
        megabytes = harness.megabytes(pid)
        require(client.status().running == JOBS, "jobs are missing")
    print(f"{JOBS} idle jobs: {share:.2%} of a core (must 1%), {megabytes:.0f} MB (must 150)")
    return int(share > 0.01 or megabytes > 150)


def soak(minutes: int) -> int:
    """The store is small, so that eviction, checkpoints and deletion all go on throughout."""
    flags = ("--store-bytes=256MiB", "--user-jobs=100")
    with harness.own_daemon(*flags), Client() as client, jobs(0.5):
        pid = client.status().pid
        seen = dict[str, JobInfo]()
        print("minute  MB  descriptors  store MB  jobs so far  lines so far")
        for minute in range(1, minutes + 1):
            for _ in range(12):
                time.sleep(5)
                seen |= {job.id: job for job in client.ps()}
                client.leaks("bench")
            stored = client.status().store_bytes / 1e6
            figures = (harness.megabytes(pid), harness.descriptors(pid), stored, len(seen))
            lines = sum(job.lines for job in seen.values())
            print(minute, *(f"{figure:.0f}" for figure in figures), f"{lines:,}", flush=True)
        whole = all(job.heap_complete and not job.dropped for job in seen.values())
        require(whole, "records were lost")
    return 0


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["work", pause]:
            work(float(pause))
        case ["idle"]:
            sys.exit(idle())
        case ["soak", *minutes]:
            sys.exit(soak(int(*minutes or ["10"])))
        case _:
            sys.exit(__doc__)
