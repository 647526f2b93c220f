"""Tracking malloc and free, on both backends, with our allocator and with CUDA's."""

import functools
import warnings

import numpy as np
import pytest

from hostcall import HostcallWarning
from support import build

pytestmark = pytest.mark.usefixtures("backend")

SOURCE = """__global__ void take(void** p, size_t size) {
  p[ID] = malloc(size);
}
__global__ void take_more(void** p) {
  p[ID] = new char[ID + 1];
}
__global__ void give(void** p, int every) { if (ID % every == 0) free(p[ID]); }
__global__ void churn(int rounds) {
  for (int i = 0; i < rounds; i++) { void* volatile p = malloc(16 + i); free(p); }
}"""


@pytest.fixture(params=["device", "cuda"])
def attach(attach, request):
    return functools.partial(attach, heap=request.param)


def totals(client, job):
    rows = client.allocs(job.id)
    return {r.kernel: (r.mallocs, r.frees, r.live_blocks, r.live_bytes, r.peak_bytes) for r in rows}


def leaks(client, job, **options):
    rows = client.leaks(job.id, **options)
    assert client.ps(job.id)[0].heap_complete and all(row.exact for row in rows)
    return [(row.kernel, row.file, row.line, row.blocks, row.bytes) for row in rows]


def test_a_block_freed_by_a_later_kernel_is_no_leak(job, client):
    module, pointers = build(job, SOURCE), job.xp.zeros(1000, np.uint64)
    module["take"]((4,), (250,), (pointers, 24))
    job.synchronize()
    assert leaks(client, job) == [("take", "test.cu", 2, 1000, 24_000)]
    module["give"]((4,), (250,), (pointers, 1))
    job.close()
    assert leaks(client, job) == []
    assert totals(client, job) == {"take": (1000, 1000, 0, 0, 24_000)}


def test_leaks_are_by_site_largest_first_and_since_a_mark(job, client):
    module, first, second = build(job, SOURCE), *job.xp.zeros((2, 100), np.uint64)
    module["take"]((1,), (100,), (first, 1000))
    job.mark("warm")
    module["take_more"]((1,), (100,), (second,))
    module["give"]((1,), (100,), (first, 4))
    job.synchronize()
    old, new = ("take", "test.cu", 2, 75, 75_000), ("take_more", "test.cu", 5, 100, 5050)
    assert leaks(client, job) == leaks(client, job, since="1h") == [old, new]
    assert leaks(client, job, since="warm") == [new]

    [block] = client.blocks_at(job.id, int(second[41]) + 41)
    assert (block.address, block.bytes, block.thread) == (int(second[41]), 42, (41, 0, 0))
    assert client.blocks_at(job.id, int(second[41]) + 42) == []


def test_reused_addresses_balance_through_a_small_ring(attach, client):
    job = attach(ring_bytes=64 << 10)
    build(job, SOURCE)["churn"]((32,), (128,), (10,))
    job.close()
    [row] = client.allocs(job.id)
    assert (row.mallocs, row.frees, row.live_bytes, row.exact) == (40_960, 40_960, 0, True)


def test_over_aligned_new_and_delete(job, client):
    source = """struct alignas(64) Wide { char bytes[65]; };
    __global__ void make(Wide** p) { p[ID] = new Wide; }
    __global__ void drop(Wide** p) { delete p[ID]; }"""
    module, pointers = build(job, source), job.xp.zeros(100, np.uint64)
    module["make"]((1,), (100,), (pointers,))
    job.synchronize()
    assert pointers.all() and not (pointers % 64).any()
    assert leaks(client, job) == [("make", "test.cu", 2, 100, 12_800)]
    module["drop"]((1,), (100,), (pointers,))
    job.synchronize()
    assert (leaks(client, job), client.errors(job.id)) == ([], [])


def test_a_malloc_that_fails_gives_null_and_warns_once(job, client):
    module, pointers = build(job, SOURCE), job.xp.ones(300, np.uint64)
    module["take"]((3,), (100,), (pointers, 1 << 60))
    with pytest.warns(HostcallWarning, match="out of memory in take at test.cu:2") as warned:
        job.synchronize()
    assert warned[0].filename == __file__
    module["take"]((3,), (100,), (pointers, 1 << 60))
    module["give"]((3,), (100,), (pointers, 1))
    with warnings.catch_warnings(action="error"):
        job.synchronize()
    [group] = client.errors(job.id)
    assert (group.kind, group.count) == ("out_of_memory", 600)
    assert str(1 << 60) in group.message
    assert not pointers.any() and totals(client, job) == {}


def test_a_gap_in_the_heap_ring_makes_reports_inexact(daemon, attach, client):
    job = attach(ring_bytes=64 << 10, patience=0.5)
    module, pointers = build(job, SOURCE), job.xp.zeros(8192, np.uint64)
    with daemon.stopped(), pytest.warns(HostcallWarning):
        module["take"]((32,), (256,), (pointers, 8))
        job.synchronize()
    job.synchronize()
    [row] = client.leaks(job.id)
    assert not row.exact and 0 < row.blocks < 8192
    assert pointers.all()
    module["give"]((32,), (256,), (pointers, 1))


def test_a_warps_blocks_are_exact_in_any_order_and_at_any_step(attach):
    """On a GPU, equal blocks at equal steps travel as one series, and no others may."""
    source = """__global__ void take(void** p, unsigned lanes, int size, int odd_lane) {
      if (lanes >> ID % 32 & 1) p[ID] = malloc(size - (ID % 32 == odd_lane));
    }
    __global__ void give(void** p, int flip) { free(p[ID ^ flip]); }"""
    job = attach()
    module = build(job, source)
    mallocs = 0
    for lanes, size, odd_lane, flip in (
        (2**32 - 1, 64, -1, 0),
        (2**32 - 1, 64, 31, 31),
        (0xAAAAAAA0, 2048, -1, 1),
        (0x0F, 32768, 0, 0),
        (0x1F, 65536, -1, 0),
    ):
        pointers = job.xp.zeros(64, np.uint64)
        module["take"]((1,), (64,), (pointers, np.uint32(lanes), size, odd_lane))
        count = 2 * lanes.bit_count()
        [leak] = job.leaks()
        assert (leak.blocks, leak.bytes) == (count, count * size - 2 * (odd_lane >= 0))
        module["give"]((1,), (64,), (pointers, flip))
        mallocs += count
        [totals] = job.allocs()
        assert (totals.mallocs, totals.frees, totals.exact) == (mallocs, mallocs, True)
