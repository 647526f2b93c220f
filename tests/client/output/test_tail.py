"""`hostcall tail`: its filters and views."""

import datetime
import random
import re
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import hostcall
from fake_device import FakeDevice, text
from hostcall.wire.queries import since
from support import COMMAND, build, hostcall_command, json_rows, numbers, print_numbers, unique

SOURCE = r"""__global__ void grid() { printf("b%d,%d t%d\n", blockIdx.x, blockIdx.y, threadIdx.x); }
__global__ void same() { printf("same\n"); }
__global__ void nasty() { printf("\x1b]0;title\a\r\xc2\x9b\x7f\xff[red]\ntwo\n"); }"""


@pytest.fixture(scope="module")
def printed():
    with hostcall.attach(unique("printed"), backend="cpu", echo=False) as job:
        module = build(job, SOURCE)
        module["grid"]((2, 2), (3,))
        job.mark("halfway")
        module["same"]((2,), (50,))
        module["nasty"]((1,), (1,))
    return job.id


def bare(*arguments):
    return hostcall_command("tail", "--bare", *arguments).stdout.decode().splitlines()


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ("--kernel grid --block 1,0", ["b1,0 t0", "b1,0 t1", "b1,0 t2"]),
        ("--kernel grid --block 1 --thread 2 --sort", ["b1,0 t2", "b1,1 t2"]),
        ("--grep ^b0,..t[01]$ --sort", ["b0,0 t0", "b0,0 t1", "b0,1 t0", "b0,1 t1"]),
        ("--kernel grid --sort -n 2", ["b1,1 t1", "b1,1 t2"]),
        ("--grep b0,1 -n 1", ["b0,1 t2"]),
        ("-n 1", ["two"]),
        ("-n 0", []),
        ("--since halfway --thread 1", ["same", "same"]),
        ("--since 1h --grep two -f", ["two"]),
        ("--since 0s", []),
        ("--kernel same --collapse", ["same  (x50)", "same  (x50)"]),
        ("--kernel same --collapse -f", ["same  (x50)", "same  (x50)"]),
        ("--kernel other", []),
    ],
)
def test_filters_and_views(printed, options, lines):
    assert bare(printed, *options.split()) == lines


def test_the_default_view_says_who_printed(printed, client):
    [job] = client.ps(printed)
    shown = hostcall_command("tail", job.name, "--grep", "b1,1 t2").stdout
    assert shown == b"grid test.cu:1 b1,1 t2 | b1,1 t2\n"


def test_json_has_the_keys_of_the_interface(printed):
    [row] = json_rows("tail", printed, "--grep", "b1,1 t2")
    wanted = {"job": printed, "rank": None, "device": 0, "kernel": "grid", "text": "b1,1 t2"}
    wanted |= {"block": [1, 1, 0], "thread": [2, 0, 0], "file": "test.cu", "line": 1}
    assert row.items() >= wanted.items()
    assert row["launch"] > 0 and 0 < time.time() - row["time"] < 600


def test_only_raw_passes_control_codes(printed):
    exact = b"\x1b]0;title\a\r\xc2\x9b\x7f\xff[red]\ntwo\n"
    options = ("tail", printed, "--kernel", "nasty")
    assert hostcall_command(*options, "--raw").stdout == exact
    assert hostcall_command(*options, "--raw", "-n", "5").stdout == exact
    assert bare(*options[1:]) == [r"\x1b]0;title\x07\r\x9b\x7f\xff[red]", "two"]
    for view in ([], ["--json"]):
        assert hostcall_command(*options, *view).stdout.replace(b"\n", b"").decode().isprintable()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--block x", "--block takes x, x,y or x,y,z"),
        ("--thread 1,2,3,4", "a thread is x, x,y or x,y,z"),
        ("--grep (", "not a regular expression"),
        ("--grep a{99999999999}", "not a regular expression"),
        pytest.param("--grep " + "(" * 2000 + ")" * 2000, "nested too deeply", id="nested"),
        ("--since yesterday", "has no mark 'yesterday'"),
        ("--rank 3", "has no rank 3"),
        ("-n -1", "cannot show the last -1"),
        ("--raw --json", "--raw is the exact bytes"),
    ],
)
def test_a_bad_option_gets_one_line(printed, options, message):
    done = hostcall_command("tail", printed, *options.split(), status=2)
    assert message in done.stderr.decode() and done.stderr.count(b"\n") == 1 and not done.stdout


def test_the_last_lines_after_a_filter_may_be_far_back(job, client):
    print_numbers(job, 3, 0)
    print_numbers(job, 100_000, 100)
    job.synchronize()
    assert [line.text for line in client.tail(job.id, n=2, grep="^.$")] == ["1", "2"]
    assert list(client.tail(job.id, n=5000)) == list(client.tail(job.id))[-5000:]


def test_following_starts_from_the_last_lines(job, client):
    print_numbers(job, 5)
    job.synchronize()
    lines = client.tail(job.id, follow=True, n=2)
    assert [next(lines).text, next(lines).text] == ["3", "4"]
    print_numbers(job, 2, 5)
    job.close()
    assert [line.text for line in lines] == ["5", "6"]


def test_a_clients_mark_splits_the_output(job, client):
    print_numbers(job, 2)
    job.synchronize()
    hostcall_command("mark", job.id, "now")
    print_numbers(job, 2, 2)
    job.close()
    assert numbers(client, job, since="now") == [2, 3]
    assert b"as a time" in hostcall_command("mark", job.id, "5m", status=2).stderr


RANK = """
with hostcall.attach("ranks", echo=False) as job:
    for step in range(2):
        print_numbers(job, 1, int(os.environ["RANK"]) * 10 + step)
        job.synchronize()
        print(flush=True)
        sys.stdin.readline()
"""


def test_a_name_means_every_rank_of_the_newest_run(processes, client):
    def start(rank, step):
        process = processes.start(RANK, RANK=str(rank), SLURM_JOB_ID="1", SLURM_STEP_ID=step)
        process.stdout.readline()
        return process

    start(9, "older").communicate()
    first = start(0, "newer")
    following = client.tail("ranks", follow=True)
    assert next(following).text == "0"
    second = start(1, "newer")
    first.communicate()
    second.communicate()
    assert sorted((line.rank, line.text) for line in following) == [(0, "1"), (1, "10"), (1, "11")]
    assert [line.text for line in client.tail("ranks")] == ["0", "10", "1", "11"]
    assert bare("ranks", "--rank", "1") == ["10", "11"]


def test_a_closed_pipe_ends_it_quietly(job):
    print_numbers(job, 100_000)
    job.close()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "tail", job.id], **pipes) as tail:
        assert tail.stdout.readline()
        tail.stdout.close()
        assert (tail.stderr.read(), tail.wait()) == (b"", 0)


@pytest.mark.parametrize(
    ("text", "ago"), [("90s", 90), ("5M", 300), (" 1h 30min\r\n", 5400), ("1.5d", 129_600)]
)
def test_durations_as_people_type_them(text, ago):
    before = time.time()
    assert before - ago <= since.resolve(text) <= time.time() - ago


def test_times_and_marks():
    assert since.resolve("2026-01-31t14:00:00z") == since.resolve("1769868000") == 1769868000
    clock = datetime.datetime.fromtimestamp(since.resolve("9:05"))
    assert (clock.hour, clock.minute) == (9, 5) and clock <= datetime.datetime.now()
    assert [since.resolve(name) for name in ("step 5", "10", "2026-99-99")] == [
        "step 5",
        "10",
        "2026-99-99",
    ]


def test_the_last_lines_are_the_end_of_all_lines_however_they_are_pieced(client):
    chance = random.Random(3)
    with FakeDevice() as device:
        for _ in range(1500):
            lanes = chance.randrange(1, 16)
            endings = [
                chance.choice([b"", b"a", b"b\n", b"c\nd"]) for _ in range(lanes.bit_count())
            ]
            format, rows = chance.choice(
                [
                    (b"%s", map(text, endings)),
                    (b"piece ", [b""] * len(endings)),
                    (b"end\n", [b""] * len(endings)),
                ]
            )
            shape = 1 << 10 | 1 << 20  # blocks of 2 by 2 by 1
            device.print(format, *rows, lanes=lanes, warp=shape, block=chance.randrange(40))
    everything = list(client.tail(device.id))
    assert len(everything) > 1000
    for n in (1, 2, 10, 300, 1000, 10_000):
        assert list(client.tail(device.id, n=n)) == everything[-n:]


@pytest.mark.parametrize(
    "pattern",
    [
        r"^7\d\d$",
        r"9\s",
        r"\A12\b",
        r"5\Z",
        r"(?<!\n)^33$",
        r"(?i)^NONE$|^$",
        r"^[^0-8]+$",
        "",
        r"^1 ",
        r"4\s*+$",
        r"^31\d+|no.*e",
    ],
)
def test_grep_finds_what_a_search_of_each_line_finds(client, pattern):
    with FakeDevice() as device:
        for start in range(0, 3200, 32):
            device.print(b"%d\n", *(struct.pack("<i", n) for n in range(start, start + 32)))
        device.print(b"none\n\n1 9 x\n")
    wanted = [line for line in client.tail(device.id) if re.search(pattern, line.text)]
    assert wanted and list(client.tail(device.id, grep=pattern)) == wanted


def test_a_pattern_that_backtracks_without_end_is_refused_on_any_thread(client):
    with FakeDevice() as device:
        device.print(b"a" * 60 + b"!\n")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(list, client.tail(device.id, grep="(a+)+$"))
        done = hostcall_command("tail", device.id, "--grep", "(a+)+$", status=2, timeout=120)
        assert b"backtracks" in done.stderr and done.stderr.count(b"\n") == 1
        with pytest.raises(ValueError, match="backtracks"):
            reading.result()


def test_a_pattern_that_is_slow_only_across_lines_finds_its_lines(client):
    with FakeDevice() as device:
        device.print(b"aa\n" * 60 + b"ab\n" + b"aa\n" * 60 + b"!\n")
    assert [line.text for line in client.tail(device.id, grep=r"(a+\s?)+b")] == ["ab"]
