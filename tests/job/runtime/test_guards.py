"""`heap_guard`, on both backends."""

import random
import warnings

import numpy as np
import pytest

import hostcall
from hostcall import HostcallWarning
from support import build

pytestmark = pytest.mark.usefixtures("backend")

SOURCE = """__global__ void take(char** p, size_t* sizes) {
  p[ID] = new char[sizes[ID]];
}
struct alignas(256) Wide { char bytes[256]; };
__global__ void take_wide(char** p) { p[ID] = (char*)new Wide; }
__global__ void fill(char** p, size_t* sizes) { for (size_t i = 0; i < sizes[ID]; i++) p[ID][i] = 1; }
__global__ void poke(char** p, long long at) { p[ID][at] = 0; }
__global__ void poke_each(char** p, long long* at) { p[ID][at[ID]] = 0; }
__global__ void give(char** p) { delete[] p[ID]; }"""


class Blocks:
    def __init__(self, job, sizes, kernel="take"):
        self.job, self.module, self.count = job, build(job, SOURCE), len(sizes)
        self.sizes = job.xp.asarray(sizes, "uint64")
        self.pointers = job.xp.zeros(len(sizes), "uint64")
        self.run(kernel, *[self.sizes] * (kernel == "take"))
        self.run("fill", self.sizes)

    def run(self, kernel, *more):
        self.module[kernel]((1,), (self.count,), (self.pointers, *more))


def errors(job):
    with warnings.catch_warnings(action="ignore", category=HostcallWarning):
        return job.errors()


@pytest.mark.parametrize("heap", ["device", "host"])
def test_blocks_that_are_filled_to_their_ends_are_clean(attach, client, heap):
    job = attach(heap_guard=True, heap=heap)
    sizes = [
        *range(100),
        32_704,
        32_705,
        65_472,
        65_536,
        *random.Random(3).sample(range(99_000), 24),
    ]
    Blocks(job, sizes).run("give")
    kept = Blocks(job, sizes)
    wide = Blocks(job, [256] * 9, "take_wide")
    assert not errors(job) and not (kept.pointers % 16).any() and not (wide.pointers % 256).any()
    assert sum(row.bytes for row in job.leaks()) == sum(sizes) + 9 * 256
    job.close()
    assert not client.errors(job.id)


@pytest.mark.parametrize("is_freed", [True, False])
@pytest.mark.parametrize(
    ("size", "at"),
    [(40, 40), (13, 13), (64, 95), (0, 0), (70_001, 70_001), (40, -1), (70_000, -16)],
)
def test_a_write_beside_a_block_has_its_site_and_offset(attach, client, size, at, is_freed):
    job = attach(heap_guard=True)
    blocks = Blocks(job, [size] * 3)
    blocks.run("poke", np.int64(at))
    if is_freed:
        blocks.run("give")
    with pytest.warns(HostcallWarning, match=f"of {size} bytes, was written at offset {at}"):
        job.close()
    [error] = client.errors(job.id)
    assert (error.kind, error.kernel, error.line, error.count) == ("heap_overrun", "take", 2, 3)
    assert ("never freed" in error.message) != is_freed
    if not is_freed:  # or a later job would find them too
        job = attach()
        blocks.module = build(job, SOURCE)
        blocks.run("give")
        assert not errors(job)


@pytest.mark.parametrize("least", [0, 16])
def test_a_free_finds_a_write_to_any_byte_of_the_guards(attach, least):
    job = attach(heap_guard=True)
    written = 0
    for sizes in (range(least, least + 8), range(least + 8, least + 16)):
        places = [
            (size, at)
            for size in sizes
            for at in (*range(-16, 0), *range(size, -(-size // 16) * 16 + 32))
        ]
        blocks = Blocks(job, [size for size, _ in places])
        blocks.run("poke_each", job.xp.asarray([at for _, at in places], "int64"))
        blocks.run("give")
        written += len(places)
    assert sum(error.count for error in errors(job)) == written


def test_a_write_to_its_label_and_a_second_free(attach):
    job = attach(heap_guard=True)
    blocks = Blocks(job, [40])
    blocks.run("poke", np.int64(-32))
    blocks.run("give")
    blocks.run("give")
    found = errors(job)
    assert [(error.kind, error.kernel) for error in found] == [
        ("heap_overrun", "give"),
        ("double_free", "give"),
    ]
    assert "-32 to -17" in found[0].message


def test_a_block_of_an_earlier_job_has_none(attach):
    blocks = Blocks(attach(), [48, 70_000])
    job = attach(heap_guard=True)
    blocks.run("give")
    assert not errors(job)


def test_cudas_heap_cannot_have_them():
    with pytest.raises(ValueError, match="heap_guard"):
        hostcall.attach(heap="cuda", heap_guard=True)
