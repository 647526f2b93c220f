"""The ledger with 10 million live blocks: python benchmarks/run.py ledger [RELEASE]"""

from __future__ import annotations

import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import harness
from harness import Result, require

import hostcall
from hostcall_client import Client

SOURCE = r"""
#define I (blockIdx.x * blockDim.x + threadIdx.x)
__global__ void take(void** p) { p[I] = malloc(16 + I % 100); }
__global__ void give(void** p) { free(p[I]); }
"""
BLOCKS = 10_003_200  # whole thread blocks, and as many of each size
RELEASES_RATE = 27  # M/s, on the host for which the must is 50


def live_blocks(client: Client) -> list[Result]:
    status = Path(f"/proc/{client.status().pid}/status")

    def daemon_bytes() -> int:
        return int(re.findall(r"RssAnon:\s*(\d+)", status.read_text())[0]) * 1024

    before = daemon_bytes()
    with hostcall.attach("ledger", echo=False) as job:
        module = job.compile(SOURCE)
        pointers = job.xp.zeros(BLOCKS, "uint64")
        module["take"]((BLOCKS // 256,), (256,), (pointers,))
        job.allocs()
        each = (daemon_bytes() - before) / BLOCKS
        start = time.perf_counter()
        [leak] = client.leaks(job.id)
        seconds = time.perf_counter() - start
        expected = BLOCKS, BLOCKS // 100 * sum(range(16, 116))
        require((leak.blocks, leak.bytes) == expected, "the leak report is wrong")
        module["give"]((BLOCKS // 256,), (256,), (pointers,))
    return [
        Result("the daemon's memory for a block", "", "", f"{each:.0f} B", "80 B", each <= 80),
        Result("a leak report", "", "", f"{seconds:.2f} s", "1 s", seconds <= 1),
    ]


def replay(home: Path) -> float:
    """Millions of events a second, for a new daemon, which has to go through them all."""
    with harness.serving(home), Client() as client:
        client.status()
        start = time.perf_counter()
        [totals] = client.allocs("ledger")
        seconds = time.perf_counter() - start
    require(
        (totals.frees, totals.live_bytes, totals.exact) == (BLOCKS, 0, True), "the ledger is wrong"
    )
    return 2 * BLOCKS / seconds / 1e6


def measure() -> tuple[list[Result], float]:
    with tempfile.TemporaryDirectory() as home:
        with harness.serving(Path(home)), Client() as client:
            results = live_blocks(client)
        return results, statistics.median(replay(Path(home)) for _ in range(3))


def main(release: str | None = None) -> int:
    theirs = harness.with_release(release, __file__) if release else None
    results, rate = measure()
    must = 50 * (theirs or RELEASES_RATE) / RELEASES_RATE
    shown = f"{theirs:.0f} M/s" if theirs else ""
    results.append(Result("events", shown, "", f"{rate:.0f} M/s", f"{must:.0f} M/s", rate >= must))
    return harness.report(results, baseline="0.1.0")


if __name__ == "__main__":
    if sys.argv[1:] == [harness.AS_RELEASE]:
        print(json.dumps(measure()[1]), file=sys.stderr)
    else:
        sys.exit(main(*sys.argv[1:]))
