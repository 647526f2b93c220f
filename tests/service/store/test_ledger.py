"""The ledger against a simple model, with invented events."""

import collections
import random

import pytest

from fake_device import FREE, MALLOC, FakeDevice
from hostcall.wire.jobs.notes import Site

SITES = [Site(f"kernel{n % 3}", "k.cu", n + 1) for n in range(6)]


@pytest.mark.parametrize("seed", range(4))
def test_the_ledger_matches_a_model(client, seed):
    rng = random.Random(seed)
    unused = [rng.getrandbits(52) << 4 | 16 for _ in range(100)] + [*range(16, 16 * 60_000, 16)]
    live, order = {}, []
    mallocs, frees, held, peak = (collections.Counter() for _ in range(4))
    with FakeDevice(SITES) as device:
        for step in range(3000):
            count, site = rng.randint(1, 32), rng.randrange(len(SITES))
            if rng.random() < (0.9 if step < 1400 else 0.08) or len(order) < count:
                kernel, blocks = SITES[site].kernel, []
                for _ in range(count):
                    at = unused.pop(rng.choice([0, -1]))
                    blocks.append((at, rng.choice([0, 1, 64, rng.getrandbits(39)])))
                    live[at] = (site, blocks[-1][1])
                    order.append(at)
                device.blocks(MALLOC, blocks, site=site)
                mallocs[kernel] += count
                held[kernel] += sum(size for _, size in blocks)
                peak[kernel] = max(peak[kernel], held[kernel])
            else:
                freed = [order.pop(rng.randrange(len(order))) for _ in range(count)]
                device.blocks(FREE, [(at, 0) for at in freed], site=site)
                unused += freed
                for owner, size in map(live.pop, freed):
                    frees[SITES[owner].kernel] += 1
                    held[SITES[owner].kernel] -= size

    assert {
        row.kernel: (row.mallocs, row.frees, row.live_bytes, row.peak_bytes, row.exact)
        for row in client.allocs(device.id)
    } == {k: (mallocs[k], frees[k], held[k], peak[k], True) for k in mallocs}
    by_line = collections.defaultdict(list)
    for site, size in live.values():
        by_line[site + 1].append(size)
    assert {row.line: (row.blocks, row.bytes) for row in client.leaks(device.id)} == {
        line: (len(sizes), sum(sizes)) for line, sizes in by_line.items()
    }


def test_a_free_of_an_unseen_block_changes_nothing(client):
    with FakeDevice(SITES) as device:
        device.blocks(MALLOC, [(64, 10)])
        device.blocks(FREE, [(128, 0)])
    assert [(row.bytes, row.exact) for row in client.leaks(device.id)] == [(10, True)]


def test_an_address_given_out_twice_shows_that_a_free_was_missed(client):
    with FakeDevice(SITES) as device:
        device.blocks(MALLOC, [(64, 10)])
        device.blocks(MALLOC, [(64, 20)])
    assert [(row.blocks, row.bytes, row.exact) for row in client.leaks(device.id)] == [
        (1, 20, False)
    ]


def test_a_slow_leak_is_growing_even_below_an_early_peak(client):
    with FakeDevice() as device:
        for launch in range(1, 9):
            passing = [(1 << 20, 1_000_000 // launch)]
            device.blocks(MALLOC, [(launch * 64, 8), *passing], launch=launch)
            device.blocks(FREE, passing, launch=launch)
    assert [(leak.bytes, leak.trend) for leak in client.leaks(device.id)] == [(64, "growing")]
