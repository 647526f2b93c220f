"""`hostcall tail` with more lines than it keeps in memory."""

import contextlib
import heapq
import random
import resource
import sys

import pytest

from fake_device import FakeDevice, text
from hostcall.wire.jobs.notes import Site
from hostcall_client import Gap, Line
from hostcall_client.output import arranging, scratch, tail
from support import COMMAND, build, hostcall_command, plainly

SITES = [Site("k", "k.cu", 1), Site("other", "k.cu", 2)]
PIECES = [b"", b"a", b"b\n", b"b\n", b"c\nd", b"e" * 1100]


@pytest.fixture(scope="module")
def tangled():
    """Six jobs with gaps, whose threads print pieces in no order."""
    chance = random.Random(5)
    for _ in range(6):
        with FakeDevice(SITES, name="tangled") as device:
            for step in range(200):
                lanes = chance.randrange(1, 16)
                rows = [text(chance.choice(PIECES)) for _ in range(lanes.bit_count())]
                where = {"block": chance.randrange(3), "launch": chance.choice([7, 3, 5])}
                where |= {"site": chance.randrange(2), "warp": 1 << 10 | 1 << 20}
                device.print(b"%s", *rows, lanes=lanes, dropped=step // 70, **where)
    return "tangled"


def collapsed(items):
    firsts = {}
    for number, x in enumerate(items):
        key = number if isinstance(x, Gap) else (x.job, x.launch, x.block, x.line, x.raw)
        if firsts.setdefault(key, x) is not x:
            firsts[key].count += 1
    return list(firsts.values())


def in_order(items):
    lines = [x for x in items if isinstance(x, Line)]
    launches = list(dict.fromkeys((x.job, x.launch) for x in lines))
    lines.sort(key=lambda x: (launches.index((x.job, x.launch)), x.block[::-1], x.thread[::-1]))
    return lines + [x for x in items if isinstance(x, Gap)]


def last(items, count):
    places = [at for at, item in enumerate(items) if isinstance(item, Line)]
    return items[places[-count - 1] + 1 :]


@pytest.mark.parametrize("held", [3, 500_000])
@pytest.mark.parametrize(
    "view", ["sort", "collapse", "sort collapse", "sort n", "collapse n", "sort follow"]
)
def test_little_memory_changes_no_line(tangled, client, monkeypatch, view, held):
    options = {name: 400 if name == "n" else True for name in view.split()}
    monkeypatch.setattr(tail, "_HELD_LINES", held)
    wanted = list(client.tail(tangled, follow="follow" in options))
    assert len(wanted) > 1000 and any(isinstance(item, Gap) for item in wanted)
    wanted = collapsed(wanted) if "collapse" in options else wanted
    wanted = in_order(wanted) if "sort" in options else wanted
    wanted = last(wanted, 400) if "n" in options else wanted

    monkeypatch.setattr(tail, "_JOINING_BYTES", 40_000)
    monkeypatch.setattr(tail, "_LAST_LINES_BYTES", 5000)
    monkeypatch.setattr(arranging, "_COLLAPSER_BYTES", 5000)
    monkeypatch.setattr(arranging, "_REMEMBERED_LAUNCHES", 1)
    assert list(client.tail(tangled, **options)) == wanted


def test_jobs_that_are_read_in_turn_merge_as_those_read_together():
    chance = random.Random(1)

    def item(job):
        if not (time := chance.randrange(12)):
            return Gap(job, None, 0, 1)
        return Line(job, None, 0, time / 2, "k", 1, (0, 0, 0), (0, 0, 0), None, 1, b"x")

    for _ in range(50):
        streams = [[item(job) for _ in range(8)] for job in "abc"]
        with contextlib.closing(scratch.Scratch()) as database:
            merged = list(arranging.merged_by_time(streams, database))
        assert merged == list(heapq.merge(*streams, key=arranging.time_of))


@pytest.fixture
def wide(job):
    """Returns a function that prints so many different lines of 500 kB."""
    source = (
        r'__global__ void k() { for (int i = 0; i < 500; i++) printf("%1000d", ID); printf("\n"); }'
    )

    def wide(lines):
        build(job, source)["k"]((lines,), (1,))
        job.close()
        return job.id

    return wide


def test_long_lines_are_sorted_and_collapsed_in_less_memory_than_they_take(wide):
    measure = """import resource, subprocess, sys
with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE) as tail:
    print(*(int(line[:1000]) for line in tail.stdout))
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"""
    command = [*COMMAND, "tail", wide(500), "--bare", "--sort", "--collapse"]
    *shown, peak = map(int, plainly(sys.executable, "-c", measure, *command).split())
    assert shown == list(range(500)) and peak < 250e6


@pytest.mark.parametrize("view", ["--sort", "--collapse"])
def test_a_temporary_file_that_cannot_grow_gets_one_line(wide, view):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    done = hostcall_command("tail", wide(100), view, status=2, preexec_fn=limit)
    assert b"set TMPDIR" in done.stderr and done.stderr.count(b"\n") == 1 and not done.stdout
