"""Typed printing, checks, markers and global hooks, on both backends."""

import contextlib
import json

import numpy as np
import pytest

import hostcall
from hostcall import HostcallWarning
from hostcall.api import hooks
from support import (
    build,
    build_hc,
    ended,
    eventually,
    hostcall_command,
    json_rows,
    near_the_limit,
    numbers,
    output,
)

pytestmark = pytest.mark.usefixtures("backend")


def test_typed_values(job, client):
    source = """#include <cuda_bf16.h>
    #include <cuda_fp16.h>
    enum class Colour : char { red = 4 };
    __global__ void k(__half h, signed char n) {
      hc::print("x = 100%", h, __float2bfloat16(-3.25f), n, n < 0, 'c', Colour::red);
      hc::print(__float2half(0.1f), 0.5f, 1e100, ~0ull, -1ll << 40, (unsigned char)200, (void*)16);
      hc::print();
    }"""
    build_hc(job, source)["k"]((1,), (1,), (np.float16(1.5), np.int8(-7)))
    job.synchronize()
    assert [(line.line, line.text) for line in client.tail(job.id)] == [
        (5, "x = 100% 1.5 -3.25 -7 true c 4"),
        (6, "0.099976 0.5 1e+100 18446744073709551615 -1099511627776 200 0x10"),
        (7, ""),
    ]


def test_limits_hold_on_the_device_for_each_site_and_job(attach, client):
    source = """__global__ void k() {
      if (hc::first(10)) hc::print(1);
      if (hc::every(1000)) hc::print(2);
    }"""
    for _ in range(2):
        job = attach()
        for _ in range(2):
            build_hc(job, source)["k"]((25,), (100,))
        job.synchronize()
        assert numbers(client, job) == [1] * 10 + [2] * 5


def test_flush_returns_once_the_line_is_stored(daemon, attach, client):
    job = attach(patience=1.0)
    kernel = build_hc(job, "__global__ void k(int* out) { hc::print(5); *out = 1 + hc::flush(); }")
    out = job.shared(2, np.int32)
    kernel["k"]((1,), (1,), (out,))
    eventually(lambda: out[0])
    assert (out[0], numbers(client, job)) == (2, [5])
    with daemon.stopped():
        kernel["k"]((1,), (1,), (out[1:],))
        assert eventually(lambda: out[1]) == 1


def test_checks_record_values_and_the_kernel_goes_on(job):
    source = """__global__ void k(const int* index, const float* x, int* passed) {
      int i = index[ID];
      if (HC_CHECK(i < 100, "index %d at %d, of %zu (%.1f %s)", i, ID, size_t(100), .5f, "s")) atomicAdd(passed, 1);
      HC_CHECK(ID % 2);
      if (HC_FINITE(1 / x[ID]) == 1) atomicAdd(passed + 1, 1);
    }"""
    index, x, passed = job.shared(10_000, "i4"), job.shared(10_000, "f4"), job.xp.zeros(2, "i4")
    index[7321], x[:], x[5], x[6] = 4242, 1, 0, np.nan
    build_hc(job, source)["k"]((100,), (100,), (index, x, passed))
    with pytest.warns(HostcallWarning, match="check in k"):
        one, many, odd = sorted(job.errors(), key=lambda group: group.line)
    assert (one.line, one.count, one.message) == (3, 1, "index 4242 at 7321, of 100 (0.5 s)")
    assert (many.line, many.count, many.message) == (4, 5000, "ID % 2")
    assert (odd.line, odd.count) == (5, 2)
    assert sorted(odd.messages) == ["1 / x[ID] is inf", "1 / x[ID] is nan"]
    assert passed.tolist() == [9999, 9998]


def test_a_span_is_checked_while_boundscheck_is_on(processes):
    out, _ = processes.run("""
    from support import build_hc
    source = '''__global__ void gather(const int* index, float* values, float* out) {
      hc::span<float> table(values, 100);
      out[ID] = table[index[ID]];
    }'''
    for check in (False, True):
        job = hostcall.attach(boundscheck=check)
        if not check:
            kernel, index = build_hc(job, source)["gather"], job.shared(10_000, np.int32)
            values, out, index[7321] = job.xp.ones(200, "f4"), job.xp.zeros(10_000, "f4"), 142
        kernel((100,), (100,), (index, values, out))
        try:
            job.synchronize()
            print(json.dumps(float(out.sum())))
        except hostcall.KernelError as error:
            print(json.dumps([str(error).splitlines()[:2], error.kind, len(job.errors())]))
    """)
    text = "an index out of bounds in gather at test.cu:3: index 142 is outside a span of 100"
    text = [text, "    - 1 thread, first in block [73, 0, 0], thread [21, 0, 0]"]
    assert [json.loads(line) for line in out.splitlines()] == [10_000, [text, "bounds", 1]]


HANG = """
from support import build_hc
job = hostcall.attach("night", echo=False)
source = '''__global__ void k(int* flag, int hang) {
  hc::mark("start");
  if (!hang || blockIdx.x == 0 || threadIdx.x % 32 > 15) return;
  bool late = blockIdx.x == 2 && threadIdx.x < 32;
  if (late) hc::mark("produce", -3);
  else hc::mark("wait_full", 7);
  if (threadIdx.x == 0 && late) printf("producing\\\\n");
  await(flag, 1);
}'''
shape = json.loads(sys.argv[1])
build_hc(job, source)["k"](*shape, (job.xp.zeros(1, np.int32), int(os.environ["RANK"] == "5")))
print("launched", flush=True)
job.synchronize()
print(flush=True)
sys.stdin.read()
"""


def test_where_shows_the_stuck_warp_of_the_stuck_rank_even_after_a_kill(backend, processes, client):
    shape, waiting = ([[501], [256]], 3999) if backend == "cuda" else ([[4], [1]], 2)
    run = {"SLURM_JOB_ID": "2", "SLURM_STEP_ID": backend}
    healthy = processes.start(HANG, json.dumps(shape), RANK="4", **run)
    assert [healthy.stdout.readline(), healthy.stdout.readline()] == ["launched\n", "\n"]
    stuck = processes.start(HANG, json.dumps(shape), RANK="5", **run)
    assert stuck.stdout.readline() == "launched\n"  # on a busy GPU, starting takes long

    def standing():
        return [(r.rank, r.marker, r.value, r.line, r.warps) for r in client.where("night")]

    wanted = [(5, "produce", -3, 5, 1), (5, "wait_full", 7, 6, waiting)]
    with contextlib.suppress(AssertionError):
        eventually(lambda: standing() == wanted, 9)
    assert standing() == wanted
    stuck.kill()
    job = ended(client, client.ps("night", rank=5)[0].id)
    assert (job.state, standing()) == ("lost", wanted)
    assert output(client, "night", rank=5) == b"producing\n"
    first = json_rows("where", "night", "--rank", 5)[0]
    assert first["samples"] == [{"block": 2, "warp": 0}] and 0 <= first["age"] < 60
    assert b"b2 w0" in hostcall_command("where", job.id).stdout.splitlines()[1]


def test_a_global_hook_fills_its_global_for_every_job(attach, client, monkeypatch):
    monkeypatch.setattr(hooks, "_HOOKS", dict(hooks._HOOKS))
    source = (
        '__device__ int seeds[2]; __global__ void k() { printf("%d\\n", seeds[0] + seeds[1]); }'
    )
    hostcall.global_hook("seeds")(lambda job: np.array([len(job.name), 100], np.int32))
    kernel = build(attach("abc"), source)["k"]
    job = attach("abcde")
    kernel((1,), (1,))
    job.synchronize()
    assert numbers(client, job) == [105]
    hostcall.global_hook("seeds")(lambda job: np.int32(1))
    with pytest.raises(ValueError, match="gave 4 bytes, and it has 8"):
        build(job, source)


@pytest.mark.parametrize("backend", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_kernel_near_its_register_limit_still_launches_with_a_print(job, backend):
    for call in ("", 'printf("%d %f", j, a[1])', "hc::print(j, a[1])"):
        values = job.xp.ones(64, np.float32)
        build_hc(job, near_the_limit(call))["k"]((1,), (1024,), (values, 1))
        job.synchronize()
        assert float(values[0]) != 1
