"""`hostcall tail` with more lines than it keeps in memory."""

import contextlib
import copy
import heapq
import itertools
import random
import resource
import sys
from unittest import mock

import pytest

from fake_device import FakeDevice, text
from hostcall.wire.jobs.notes import Site
from hostcall_client import Gap, Line
from hostcall_client.output import arranging, lines, rows, scratch, sorting, tail
from support import COMMAND, build, hostcall_command, plainly, unique

SITES = [Site("k", "k.cu", 1), Site("other", "k.cu", 2)]
PIECES = [b"", b"a", b"b\n", b"b\n", b"c\nd", b"e" * 1100]


@pytest.fixture(scope="module")
def tangled():
    """Six jobs with gaps, whose threads print pieces in no order."""
    chance, name = random.Random(5), unique("tangled")
    for _ in range(6):
        with FakeDevice(SITES, name=name) as device:
            for step in range(200):
                lanes = chance.randrange(1, 16)
                rows = [text(chance.choice(PIECES)) for _ in range(lanes.bit_count())]
                where = {"block": chance.randrange(3), "launch": chance.choice([7, 3, 5])}
                where |= {"site": chance.randrange(2), "warp": 1 << 10 | 1 << 20}
                device.print(b"%s", *rows, lanes=lanes, dropped=step // 70, **where)
    return name


def collapsed(items):
    firsts = {}
    for number, x in enumerate(items):
        key = number if isinstance(x, Gap) else (x.job, x.launch, x.block, x.file, x.line, x.raw)
        if firsts.setdefault(key, x) is not x:
            firsts[key].count += 1
    return list(firsts.values())


def in_order(items):
    def key(x):
        launch = launches.index((x.job, x.launch))
        return x.rank or 0, x.device, launch, x.block[::-1], x.thread[::-1]

    printed = [x for x in items if isinstance(x, Line)]
    launches = list(dict.fromkeys((x.job, x.launch) for x in printed))
    return sorted(printed, key=key) + [x for x in items if isinstance(x, Gap)]


def last(items, count):
    places = [at for at, item in enumerate(items) if isinstance(item, Line)]
    return items[places[-count - 1] + 1 :] if count < len(places) else items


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
    monkeypatch.setattr(sorting, "_RUN_BYTES", 5000)
    monkeypatch.setattr(rows, "_BATCH_BYTES", 2000)
    assert list(client.tail(tangled, **options)) == wanted


def test_jobs_with_many_lines_are_merged_as_those_with_few(tangled, client, monkeypatch):
    wanted = list(client.tail(tangled))
    monkeypatch.setattr(tail, "_MANY_CALLS", 0)
    with mock.patch.object(arranging, "as_printed", wraps=arranging.as_printed) as merge:
        assert list(client.tail(tangled)) == wanted and merge.called


def random_job(chance, job):
    """Few values of each field, so that many lines tie, and those often at the ends of its range."""

    def values(bits):
        return chance.sample([0, 1, 255, 256, 2**bits - 1, chance.getrandbits(bits)], 2)

    def indices(*bits):
        return chance.sample([*itertools.product(*map(values, bits))], 3)

    rank, device = chance.choice([None, 0, 1, 256]), chance.randrange(2)
    choices = [
        [-2.5, -1.0, 0.0, 0.5, 1.0, 1.79e9],
        [None, "k"],
        values(32),
        indices(32, 16, 16),
        indices(16, 16, 16),
        [None, "k.cu"],
        [1, 2],
        [b"\n", b"a", b"a\n", b"a\0", b"\xff" * 300 + b"\n"],
        ["host"],
        [1],
        [None, 0, 2**40],
    ]
    return [
        Gap(job, rank, device, chance.choice([1, 2**63]), "host")
        if chance.random() < 0.05
        else Line(job, rank, device, *map(chance.choice, choices))
        for _ in range(chance.choice([0, 1, 10, 150]))
    ]


@pytest.mark.parametrize("view", ["merge", "sort", "collapse", "collapse sort"])
def test_any_lines_are_arranged_as_a_plain_sort_does_it(monkeypatch, view):
    for seed in range(40):
        chance = random.Random(seed)
        monkeypatch.setattr(lines, "_BATCH_BYTES", chance.choice([1, 5000, 1 << 19]))
        monkeypatch.setattr(rows, "_BATCH_BYTES", chance.choice([1, 1000, 1 << 19]))
        monkeypatch.setattr(sorting, "_RUN_BYTES", chance.choice([1, 8000, 1 << 24]))
        monkeypatch.setattr(sorting, "_MERGED_RUNS", chance.choice([2, 3, 32]))
        jobs = [random_job(chance, job) for job in "abcde"[: chance.randint(1, 5)]]
        wanted = list(heapq.merge(*copy.deepcopy(jobs), key=lines.time_of))
        with contextlib.closing(scratch.Scratch()) as database:
            batches = arranging.Arrivals(database).by_time([items] for items in jobs)
            if view == "merge":
                batches = arranging.as_printed([[items] for items in jobs], database)
            if "collapse" in view:
                wanted = collapsed(wanted)
                collapser = arranging.Collapser(database)
                collapser.feed(batches)
                batches = collapser.flush()
            if "sort" in view:
                count = chance.choice([None, None, 0, 7, 100])
                wanted = in_order(wanted) if count is None else last(in_order(wanted), count)
                batches = arranging.in_grid_order(batches, database, count)
            shown = [item for batch in arranging.gaps_apart(batches) for item in batch]
        assert shown == wanted, f"seed {seed}"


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
