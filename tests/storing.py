"""What the tests of the store and of retention share."""

import contextlib

from fake_device import FREE, MALLOC
from support import eventually, story


def size_of(directory, pattern="*"):
    total = 0
    for path in directory.rglob(pattern):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


def assert_only_the_oldest_went(client, job, lines):
    def settled():
        """Eviction may go on between two queries."""
        items, [info] = story(client, job), client.ps(job)
        return items[0] == -info.evicted and (items, info)

    (gap, *kept), info = eventually(settled)
    assert kept and [int(line.split()[0]) for line in kept] == list(range(-gap, lines))
    assert (info.lines, info.dropped) == (lines, 0)


def churn(device, rounds):
    """Each round frees all but one of 32 blocks."""
    for round in range(rounds):
        blocks = [(4096 + (round * 32 + lane) * 64, 1 + lane) for lane in range(32)]
        device.blocks(MALLOC, blocks, launch=round // 100)
        device.blocks(FREE, blocks[round % 50 == 0 :])
    device.wait()
