"""What the services' kernels wait for, by Nsight Compute: python benchmarks/run.py stalls"""

from __future__ import annotations

import csv
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import cupy
import harness
from harness import MI, require
from output import printing, shapes
from rich.console import Console
from rich.table import Table

import hostcall
from kernels import calls, heap

AS_PROFILED = "--as-profiled"
NCU_OPTIONS = """--replay-mode application --profile-from-start off --warp-sampling-max-passes 1
--target-processes application-only --clock-control none --cache-control none"""
STALL = "smsp__pcsamp_warps_issue_stalled_"
COUNTERS = {
    "nanoseconds": "gpu__time_duration.sum",
    "warps": "smsp__warps_launched.sum",
    "instructions": "smsp__inst_executed.sum",
    "stack stores": "smsp__inst_executed_op_local_st.sum",
    "issuing": "smsp__issue_active.avg.pct_of_peak_sustained_elapsed",
    "host sectors": "lts__t_sectors_srcunit_tex_aperture_sysmem_op_write.sum",
}
SECTOR_BYTES = 32
GRID = (MI // 256,), (256,)
ALONE = (1,), (1,)
Row = tuple[str, Callable[[], object]]  # the work, and its one launch


def print_rows(job: hostcall.Job) -> Iterator[Row]:
    usual, other, silent = map(job.compile, (printing.SOURCE, shapes.SOURCE, printing.SILENT))
    cycles, values = cupy.zeros(1, cupy.int64), cupy.zeros(256 * MI, cupy.float32)
    text = cupy.array([*b"x" * 256, 0], cupy.uint8)
    yield "burst of 1 Mi lines", lambda: usual["lines"](*GRID)
    yield "200 lines of one thread", lambda: usual["alone"](*ALONE, (cycles,))
    yield "16 Mi lines", lambda: usual["lines"]((16 * 4096,), (256,))
    yield "1 Mi lines of 16 arguments", lambda: other["sixteen"](*GRID, (text,))
    yield "256 Ki with a %s of 256 bytes", lambda: other["strings"]((1024,), (256,), (text,))
    yield "sites that never fire", lambda: silent["stream"]((MI,), (256,), (values,))


def heap_rows(job: hostcall.Job) -> Iterator[Row]:
    module = job.compile(heap.SOURCE)

    def pair(work: str, count: int, size: int) -> Iterator[Row]:
        for _ in range(9):  # until the heap has grown
            heap.cycle(module.get_function, job.synchronize, count, size)
        sizes = heap.block_sizes(count, size)
        pointers = cupy.zeros_like(sizes)
        shape = (count // 256,), (256,)
        yield f"{work}: malloc", lambda: module["take"](*shape, (pointers, sizes))
        yield f"{work}: free", lambda: module["give"](*shape, (pointers,))

    yield from pair("1 Mi of mixed sizes", MI, heap.MIXED)
    yield from pair("1 Mi of 64 bytes", MI, 64)
    yield from pair("64 Ki of 1,024 bytes", 1 << 16, 1024)


def call_rows(job: hostcall.Job, scratch: Path) -> Iterator[Row]:
    calls.offer_functions(job, calls.host_library(scratch))
    module = job.compile(calls.SOURCE)
    total, out = cupy.zeros(1, cupy.int32), cupy.zeros(MI)
    yield "5,000 calls of C", lambda: module["in_c"](*ALONE, (total, calls.TRIPS))
    yield "5,000 calls of Python", lambda: module["in_python"](*ALONE, (total, calls.TRIPS))
    yield "1 Mi batched calls", lambda: module["batched"](*GRID, (out,))


def launch_rows(scratch: Path) -> None:
    """Runs under the profiler, and leaves the rows' names in a file."""
    names = []
    with hostcall.attach("stalls", echo=False) as job:
        for rows in (print_rows(job), heap_rows(job), call_rows(job, scratch)):
            for work, launch in rows:
                job.synchronize()
                cupy.cuda.runtime.profilerStart()
                launch()
                cupy.cuda.runtime.profilerStop()
                names.append(work)
        require(not job.errors(), "a call failed")
    (scratch / "rows").write_text("\n".join(names))


def profile(scratch: Path) -> list[dict[str, str]]:
    """The whole program runs again for each pass, since a kernel that was replayed alone would find
    that its rings had moved on."""
    report = scratch / "stalls.ncu-rep"
    metrics = ",".join([*COUNTERS.values(), "group:smsp__pcsamp_warp_stall_reasons"])
    options = [*NCU_OPTIONS.split(), "--metrics", metrics, "--export", str(report)]
    program = [sys.executable, __file__, AS_PROFILED, str(scratch)]
    done = subprocess.run(["ncu", *options, *program], stdout=subprocess.PIPE, text=True)
    require(done.returncode == 0, done.stdout)
    raw = ["ncu", "--import", str(report), "--page", "raw", "--csv", "--print-units", "base"]
    _units, *kernels = csv.DictReader(subprocess.check_output(raw, text=True).splitlines())
    return kernels


def cells(kernel: dict[str, str]) -> list[str]:
    def number(metric: str) -> float:
        return float(kernel[metric].replace(",", ""))

    counts = {name: number(metric) for name, metric in COUNTERS.items()}
    sampled = (name for name in kernel if name.startswith(STALL) and "not_issued" not in name)
    stalls = {name.removeprefix(STALL): number(name) for name in sampled}
    most = sorted(stalls, key=lambda reason: -stalls[reason])[:3]
    return [
        f"{counts['nanoseconds'] / 1e6:.3f}",
        f"{counts['instructions'] / counts['warps']:,.0f}",
        f"{counts['stack stores'] / counts['warps']:,.0f}",
        f"{counts['issuing']:.0f}%",
        f"{counts['host sectors'] * SECTOR_BYTES / counts['nanoseconds']:.1f}",
        ", ".join(f"{reason} {stalls[reason] / sum(stalls.values()):.0%}" for reason in most),
    ]


def main() -> int:
    if not shutil.which("ncu"):
        sys.exit("ncu is not on the path: it comes with Nsight Compute")
    columns = "ms", "Instructions a warp", "Stack stores a warp", "Issuing", "GB/s to the host"
    table = Table("Work", *columns, "Most of the warps' time", box=None)
    with harness.own_daemon() as scratch:
        kernels = profile(scratch)
        for work, kernel in zip((scratch / "rows").read_text().splitlines(), kernels, strict=True):
            table.add_row(work, *cells(kernel))
    Console(width=190).print(table)
    return 0


if __name__ == "__main__":
    if sys.argv[1:2] == [AS_PROFILED]:
        launch_rows(Path(sys.argv[2]))
    else:
        sys.exit(main())
