"""hostcall's printf beside CUDA's own, on one GPU: python benchmarks/run.py printing"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import harness
import numpy
from harness import MI, Result, kernel_ms, median_of, ratio, require

import hostcall
from hostcall_client import Client, Line

SOURCE = r"""
extern "C" __global__ void lines() {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  printf("i=%d x=%f\n", i, i * 0.5);
}
extern "C" __global__ void alone(long long* cycles) {
  long long start = clock64();
  for (int i = 0; i < 200; i++) printf("i=%d x=%f\n", i, i * 0.5);
  *cycles = (clock64() - start) / 200;
}
extern "C" __global__ void paced(int count, int microseconds) {
  for (int i = 0; i < count; i++) {
    // Uneven pauses, so that lines do not fall into step with the daemon's sleeps.
    long long until = clock64() + (microseconds + i * 7919 % microseconds) * 1000ll;
    while (clock64() < until) {}
    printf("i=%d x=%f\n", i, i * 0.5);
  }
}
"""

# Kernels whose sites never fire: one bound by memory, one by arithmetic, and one whose site is in a
# function that two kernels share.
SILENT = r"""
__device__ __noinline__ void complain(int i, float x) { printf("i=%d x=%f\n", i, x); }
extern "C" __global__ void stream(float* p) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float x = p[i];
  assert(x >= 0);
  if (x > 1e30f) printf("i=%d x=%f\n", i, x);
  p[i] = x * 0.5f + 1;
}
extern "C" __global__ void compute(float* p) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float a[16];
  for (int k = 0; k < 16; k++) a[k] = p[i] + k;
  for (int round = 0; round < 16; round++) {
    for (int k = 0; k < 16; k++) a[k] = a[k] * 0.25f + a[(k + 1) % 16] * 0.5f + 0.25f;
    if (a[0] < 0) printf("%s: i=%d x=%f\n", "negative", i, a[0]);
  }
  p[i] = a[0];
}
extern "C" __global__ void shared(float* p) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (p[i] < 0) complain(i, p[i]);
  p[i] = p[i] * 0.5f + 1;
}
extern "C" __global__ void sharer(float* p) { complain(0, *p); }
"""


def cudas_own() -> None:
    import cupy

    cupy.cuda.runtime.deviceSetLimit(cupy.cuda.runtime.cudaLimitPrintfFifoSize, 1 << 30)
    module = cupy.RawModule(code=SOURCE)
    lines = module.get_function("lines")
    kernel = []
    whole = []
    for _ in range(3):
        start = time.perf_counter()
        kernel.append(kernel_ms(lambda: lines((4096,), (256,), ())))
        cupy.cuda.runtime.deviceSynchronize()
        whole.append(time.perf_counter() - start)
    cycles = cupy.zeros(1, numpy.int64)
    for _ in range(2):
        module.get_function("alone")((1,), (1,), (cycles,))
    figures = {"ms": statistics.median(kernel), "rate": MI / statistics.median(whole)}
    print(json.dumps(figures | {"cycles": int(cycles[0])}), file=sys.stderr)


def check_lines(text: bytes, count: int, times: int = 1) -> None:
    values = numpy.fromstring(text.translate(None, b"ix=."), numpy.int64, sep=" ")
    i = values[0::2]
    x = values[1::2]
    require((x == i * 500_000).all(), "a line has the wrong value")
    require((numpy.bincount(i, minlength=count) == times).all(), "lines are missing or repeated")


def burst(client: Client, own: dict[str, Any]) -> Result:
    with hostcall.attach("burst", echo=False) as job:
        lines = job.compile(SOURCE)["lines"]

        def once() -> float:
            job.synchronize()
            return kernel_ms(lambda: lines((4096,), (256,)))

        ms = median_of(9, once)
    check_lines(b"".join(c for c in client.raw(job.id) if isinstance(c, bytes)), MI, 9)
    client.rm(job.id)
    work = "burst of 1 Mi lines, kernel time"
    return ratio(work, f"{own['ms']:.0f} ms", f"{ms:.3f} ms", own["ms"] / ms, 700)


def one_thread(client: Client, own: dict[str, Any]) -> Result:
    with hostcall.attach("alone", echo=False) as job:
        alone = job.compile(SOURCE)["alone"]
        out = job.xp.zeros(1, numpy.int64)

        def once() -> float:
            alone((1,), (1,), (out,))
            return int(out[0])

        cycles = median_of(5, once)
    require(client.ps(job.id)[0].lines == 1000, "one thread's lines are missing")
    work = "one thread, cycles a line"
    return ratio(work, f"{own['cycles']:,}", f"{cycles:,}", own["cycles"] / cycles, 30)


def stored(client: Client, own: dict[str, Any]) -> Result:
    def once() -> float:
        with hostcall.attach("stored", echo=False) as job:
            lines = job.compile(SOURCE)["lines"]
            start = time.perf_counter()
            lines((64 * 4096,), (256,))
            job.synchronize()
            seconds = time.perf_counter() - start
        [info] = client.ps(job.id)
        require((info.lines, info.dropped) == (64 * MI, 0), "stored lines are missing")
        client.rm(job.id)
        return 64 * MI / seconds

    return rate("64 Mi lines, launch until stored", own, median_of(3, once), 120)


def in_a_file(client: Client, own: dict[str, Any], path: Path) -> Result:
    def once() -> float:
        with hostcall.attach("text", echo=False) as job, path.open("wb") as file:
            lines = job.compile(SOURCE)["lines"]
            tail = subprocess.Popen([*harness.COMMAND, "tail", "-f", "--raw", job.id], stdout=file)
            time.sleep(0.7)  # for it to start
            start = time.time()
            lines((16 * 4096,), (256,))
        require(tail.wait() == 0, "tail failed")
        client.rm(job.id)
        return 16 * MI / (path.stat().st_mtime - start)

    figure = median_of(3, once)
    check_lines(path.read_bytes(), 16 * MI)
    path.unlink()
    return rate("16 Mi lines, launch until text in a file", own, figure, 53)


def rate(work: str, own: dict[str, Any], figure: float, must: float) -> Result:
    rates = f"{own['rate'] / 1e6:.2f} M/s", f"{figure / 1e6:.1f} M/s"
    return ratio(work, *rates, figure / own["rate"], must)


def follow(job: str) -> None:
    """A following client, in a process of its own."""
    with Client() as client:
        lines = client.tail(job, follow=True)
        print(flush=True)
        print(json.dumps([time.time() - line.time for line in lines if isinstance(line, Line)]))


def latency(work: str, count: int, microseconds: int) -> Result:
    with hostcall.attach("paced", echo=False) as job:
        paced = job.compile(SOURCE)["paced"]
        follower = subprocess.Popen([sys.executable, __file__, job.id], stdout=subprocess.PIPE)
        assert follower.stdout
        follower.stdout.readline()
        time.sleep(0.1)
        paced((1,), (1,), (count, microseconds))
    delays = numpy.array(json.loads(follower.communicate()[0])) * 1e3
    require(len(delays) == count and delays.min() > 0, "the follower's lines or clock are wrong")
    p50, p99 = numpy.percentile(delays, [50, 99])
    figure = f"p50 {p50:.2f} ms, p99 {p99:.2f} ms"
    return Result(work, "", "", figure, "2 ms, 10 ms", bool(p50 <= 2 and p99 <= 10))


def silent(client: Client, theirs: Any) -> list[Result]:
    results = []
    with hostcall.attach("silent", echo=False) as job:
        values = job.xp.random.random(256 * MI, dtype=numpy.float32)
        ours = job.compile(SILENT, options=["-ftz=true"])  # as CuPy compiles
        for name in ("stream", "compute", "shared"):
            kernels = theirs.get_function(name), ours[name]
            times = [
                [kernel_ms(lambda k=k: k((MI,), (256,), (values,))) for k in kernels]  # type: ignore[misc]
                for _ in range(21)
            ]
            own, ms = numpy.median(times, axis=0)
            work = f"sites that never fire: {name}"
            figure = f"{ms / own - 1:+.1%}"
            times_shown = f"{own:.3f} ms", f"{ms:.3f} ms"
            results.append(Result(work, *times_shown, figure, "+3%", bool(ms <= own * 1.03)))
    require(client.ps(job.id)[0].lines == 0, "a site fired")
    return results


def main() -> int:
    import cupy

    theirs = cupy.RawModule(code=SILENT)
    theirs.compile()  # before any attach, after which it would be instrumented too
    with harness.own_daemon() as scratch, Client() as client:
        own = harness.in_fresh_process(__file__, "cuda", scratch / "own.txt")
        printed = (scratch / "own.txt").read_bytes().count(b"\n")
        require(printed == 3 * MI + 400, "CUDA's own printf lost lines")
        results = [
            burst(client, own),
            one_thread(client, own),
            stored(client, own),
            in_a_file(client, own, scratch / "text.txt"),
            latency("print until a follower has it, a line in 10 to 20 ms", 200, 20_000),
            latency("the same, a line in 0.25 to 0.5 ms", 2000, 500),
            *silent(client, theirs),
        ]
    return harness.report(results)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(main())
    cudas_own() if sys.argv[1] == "cuda" else follow(sys.argv[1])
