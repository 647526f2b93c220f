"""hostcall's heap beside CUDA's own, on one GPU: python benchmarks/run.py heap"""

from __future__ import annotations

import json
import statistics
import sys
from collections.abc import Callable
from typing import Any

import cupy
import harness
from harness import MI, Result, kernel_ms, ratio, require

import hostcall

SOURCE = r"""
extern "C" __global__ void take(void** p, unsigned long long* sizes) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  p[i] = malloc(sizes[i]);
}
extern "C" __global__ void give(void** p) { free(p[blockIdx.x * blockDim.x + threadIdx.x]); }
"""
MIXED = 0
SWEEP = [16, 64, 256, 1 << 10, 4 << 10, 16 << 10, 32 << 10, 48 << 10, 256 << 10, MI]
Times = tuple[float, float]  # milliseconds to allocate, and to free


def sweep_count(size: int) -> int:
    return min(1 << 16, (1 << 30) // size // 256 * 256)


def block_sizes(count: int, size: int) -> Any:
    index = cupy.arange(count, dtype=cupy.uint64)
    return cupy.full_like(index, size) if size else 16 + (index * 2654435761 % 2**32 >> 20)


def cycle(
    kernel: Callable[[str], Any], settle: Callable[[], object], count: int, size: int
) -> Times:
    """Allocates and frees `count` blocks, and checks that none is null or overlaps another."""
    sizes = block_sizes(count, size)
    pointers = cupy.zeros_like(sizes)
    shape = ((count // 256,), (256,))
    take = kernel("take")
    give = kernel("give")
    settle()
    taking = kernel_ms(lambda: take(*shape, (pointers, sizes)))
    order = cupy.argsort(pointers)
    ends = (pointers + sizes)[order]
    require(
        pointers.all() and (ends[:-1] <= pointers[order][1:]).all(), "blocks are null or overlap"
    )
    settle()
    return taking, kernel_ms(lambda: give(*shape, (pointers,)))


def median_times(cycles: list[Times]) -> Times:
    return statistics.median(c[0] for c in cycles), statistics.median(c[1] for c in cycles)


def cudas_own() -> None:
    cupy.cuda.runtime.deviceSetLimit(cupy.cuda.runtime.cudaLimitMallocHeapSize, 8 << 30)
    kernel = cupy.RawModule(code=SOURCE).get_function
    settle = cupy.cuda.runtime.deviceSynchronize
    cycle(kernel, settle, 256, 64)
    times = {"64": median_times([cycle(kernel, settle, MI, 64) for _ in range(3)])}
    times |= {f"sweep {size}": cycle(kernel, settle, sweep_count(size), size) for size in SWEEP}
    times["mixed"] = cycle(kernel, settle, MI, MIXED)
    print(json.dumps(times), file=sys.stderr)


def row(work: str, own: float, ours: float, must: float) -> Result:
    return ratio(work, f"{own:,.2f} ms", f"{ours:.3f} ms", own / ours, must)


def allocator(own: dict[str, Times]) -> list[Result]:
    with hostcall.attach("heap", echo=False) as job:
        module = job.compile(SOURCE)

        def ours(count: int, size: int) -> tuple[Times, Times]:
            """The first cycle, in which the heap may grow, and the median of the next nine."""
            first, *rest = (
                cycle(module.get_function, job.synchronize, count, size) for _ in range(10)
            )
            return first, median_times(rest)

        first, small = ours(MI, 64)
        first_mixed, mixed = ours(MI, MIXED)
        results = [
            row("1 Mi malloc(64)", own["64"][0], small[0], 100),
            row("  the first time, growing", own["64"][0], first[0], 0),
            row("1 Mi mallocs of 16 to 4111 bytes", own["mixed"][0], mixed[0], 500),
            row("  the first time, growing", own["mixed"][0], first_mixed[0], 0),
            row("1 Mi frees of 64 bytes", own["64"][1], small[1], 50),
            row("1 Mi frees of 16 to 4111 bytes", own["mixed"][1], mixed[1], 0),
        ]
        for size in SWEEP:
            count = sweep_count(size)
            theirs = own[f"sweep {size}"]
            for verb, before, after in zip(
                ("mallocs", "frees"), theirs, ours(count, size)[1], strict=True
            ):
                results.append(row(f"{count:,} {verb} of {size:,} bytes", before, after, 1))
        [totals] = job.allocs()
        require(totals.exact and totals.mallocs == totals.frees, "the ledger does not balance")
        require(totals.live_bytes == 0 and not job.errors(), "bytes are left, or a call failed")
    return results


def main() -> int:
    with harness.own_daemon() as scratch:
        results = allocator(harness.in_fresh_process(__file__, "cuda", scratch / "own.txt"))
    return harness.report(results)


if __name__ == "__main__":
    cudas_own() if sys.argv[1:] == ["cuda"] else sys.exit(main())
