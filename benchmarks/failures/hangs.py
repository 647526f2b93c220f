"""How long `why` takes for a run that hangs in NCCL: python benchmarks/run.py hangs [RANKS].
All ranks share one GPU. A rank chosen by chance waits on its host, under many frames."""

from __future__ import annotations

import json
import os
import random
import subprocess
import sys
import time

import harness
from harness import Result, require

from hostcall_client import Client

AS_RANK = "--as-rank"
MUST_SECONDS = 1.0
DEPTH, STEPS = 40, 1500  # so that the stacks and the history of collectives are as long as any


def train(odd: int) -> None:
    rank = int(os.environ["RANK"])
    os.environ |= {"NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
    import torch
    import torch.distributed as distributed

    def within(depth: int) -> None:
        if depth:
            return within(depth - 1)
        distributed.all_reduce(values)
        for _ in range(STEPS):
            values.add_(1)
            distributed.all_reduce(count, group=on_cpu)
        torch.cuda.synchronize()
        print("ready", flush=True)
        if rank == odd:
            time.sleep(120)
        distributed.all_reduce(values)
        torch.cuda.synchronize()

    distributed.init_process_group("nccl")
    on_cpu = distributed.new_group(backend="gloo")
    values, count = torch.zeros(1024, device="cuda"), torch.zeros(1)
    within(DEPTH)


def timed(work: str, odd: int, ranks: int, by_command: bool) -> Result:
    def once() -> float:
        start = time.perf_counter()
        if by_command:
            shown = subprocess.check_output([*harness.COMMAND, "why", "hangs", "--json"])
            rank, threads = map(json.loads(shown).get, ("rank", "threads"))
        else:
            with Client() as client:
                rank, threads = (why := client.why("hangs")).rank, why.threads
        require(rank == odd and len(threads) == ranks, f"rank {rank}, and not {odd}")
        return time.perf_counter() - start

    seconds = harness.median_of(7, once)
    return Result(work, "", f"{seconds:.3f} s", "", f"{MUST_SECONDS} s", seconds <= MUST_SECONDS)


def main(ranks: int = 8) -> int:
    odd = random.randrange(ranks)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    program = [*torchrun, f"--nproc-per-node={ranks}", __file__, AS_RANK, str(odd)]
    command = [*harness.COMMAND, "run", "--name=hangs", "--", *program]
    pipes = subprocess.PIPE, subprocess.DEVNULL
    with harness.own_daemon(), subprocess.Popen(command, stdout=pipes[0], stderr=pipes[1]) as run:
        try:
            require(run.stdout and b"ready" in run.stdout.readline(), "the ranks did not start")
            time.sleep(5)
            results = [
                timed(f"`hostcall why` while {ranks} ranks hang", odd, ranks, by_command=True),
                timed("the same by Client.why", odd, ranks, by_command=False),
            ]
        finally:
            run.terminate()
        run.wait()
        results.append(timed("`hostcall why` after SIGTERM", odd, ranks, by_command=True))
    return harness.report(results, baseline="")


if __name__ == "__main__":
    if sys.argv[1:2] == [AS_RANK]:
        train(int(sys.argv[2]))
    else:
        sys.exit(main(*map(int, sys.argv[1:])))
