"""A page of whole lines, or rows, are shown exactly as their lines are one by one."""

import contextlib
import io
import random
from types import SimpleNamespace
from unittest import mock

import pytest
from click.testing import CliRunner

from fake_device import FakeDevice, text
from hostcall.wire.jobs.notes import Site
from hostcall.wire.layouts.launch_numbers import LaunchNumbers, Stamp
from hostcall.wire.queries import control, pages
from hostcall_client import cli
from hostcall_client.output import arranging, joining, rows
from hostcall_client.output.joining import Joiner, WholeLines
from hostcall_client.output.lines import Origins
from hostcall_client.output.scratch import Scratch
from hostcall_client.render import forms, show
from support import unique

PLAIN = [b"", b"a", b"i=7 x=3.5", b"n", b"\n"]
AWKWARD = [
    *(b"\\", b"\\n", b'"', b"\r\n", b"\xe2\x82", b"\xed\xa0\x80"),
    *(each.encode() for each in "é\x85\x9b\u2028\u202e😀"),
    *(bytes([code]) for code in [*range(0x20), 0x7F, 0x80, 0xFF]),
]
NAMES = [None, "", "k", "other", '"time": null', "é\\\n\t\x01\x02\x10\x11\x7f", f"f<{'T, ' * 40}>"]
STAMPS = [
    Stamp(10, "k", 0, 0, 0, 5),
    Stamp(11, "other", 0, 0, 1, 6),
    Stamp(12, "k", 0, 1, 50, 10**6),
    Stamp(13, "k", 0, 1, 51, 10**12),
    Stamp(14, "other", 0, 2, 52, 10**18),
]


def number(chance, bits):
    """Of any magnitude, and often at an end of the range."""
    return chance.choice([0, 2**bits - 1, chance.getrandbits(chance.randint(1, bits))])


def printed(chance, parts, whole):
    body = b"".join(chance.choices(parts, k=chance.randrange(4)))
    return body + b"\n" if whole and chance.random() < 0.9 else b"" if whole else body


def random_pages(chance, share_whole=0.8):
    sites = {
        index: Site(chance.choice(NAMES), chance.choice(NAMES), chance.choice([None, 0, 12]))
        for index in (0, 1, 65535)
    }
    threads = [[number(chance, bits) for bits in (32, 16, 16, 16, 16, 16)] for _ in range(2)]
    launches = chance.sample([0, 1, 2, 3, 2**32 - 1], 2)
    offset = chance.choice(
        [0, 10**9, 1_790_000_000 * 10**9, number(chance, 63), -number(chance, 63)]
    )
    for _ in range(6):
        parts = chance.choice([PLAIN, [*PLAIN, chance.choice(AWKWARD)], PLAIN + AWKWARD])
        whole = chance.random() < share_whole
        data, records, whole_lines, time = b"", b"", True, 0
        for _ in range(chance.choice([0, 1, 3, 30])):
            data += printed(chance, parts, whole)
            whole_lines &= not data or data.endswith(b"\n")
            time = chance.choice([time, number(chance, 64), chance.getrandbits(61)])
            who = chance.choice(launches), *chance.choice(threads), chance.choice([*sites])
            records += pages.RECORD.pack(time, len(data), *who)
        lost = chance.choice([0, 0, 0, 5])
        head = control.PageHead((0, 0), lost, False, False, offset, sites, {}, whole_lines)
        yield pages.Page(head, memoryview(data), memoryview(records))


def one_by_one():
    """Within it, no short cut is taken for any page."""
    return mock.patch.object(Joiner, "_holds_any", lambda _: True)


def as_rows(stretches):
    origins = Origins()
    return arranging.gaps_apart(x for items in stretches for x in rows.rows_of(items, origins))


def shown(seed, view, convert=iter):
    """Returns what is written, and how many pages were shown whole."""
    chance = random.Random(seed)
    job = SimpleNamespace(
        id="0a1b2c3d",
        rank=chance.choice([None, 0, 3]),
        device=chance.randrange(2),
        host=chance.choice([*NAMES, "caf\udce9"]),
    )
    joiner = Joiner(job, chance.choice([0, 2, 1000]), [], Scratch())
    joiner.numbers = chance.choice(
        [
            None,
            LaunchNumbers(ids_are_numbers=True),
            LaunchNumbers(STAMPS[:2]),
            LaunchNumbers(STAMPS),
        ]
    )
    out = io.TextIOWrapper(io.BytesIO(), chance.choice(["utf-8", "utf-8", "ascii", "utf-16"]))
    whole_pages = 0
    with contextlib.redirect_stdout(out):
        for page in random_pages(chance):
            for items in convert(joiner.feed(page)):
                if isinstance(items, WholeLines | rows.Rows):
                    whole_pages += 1
                    forms.lines(items, **view) if view else forms.as_json(items)
                elif view:
                    show.lines(list(items), **view)
                else:
                    show.as_json(map(show.line_fields, items))
        show.write([])
    return out.buffer.getvalue(), whole_pages


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(None, id="json"),
        pytest.param({"name_jobs": False, "bare": False}, id="plain"),
        pytest.param({"name_jobs": True, "bare": False}, id="named"),
        pytest.param({"name_jobs": False, "bare": True}, id="bare"),
    ],
)
def test_any_pages_are_shown_as_their_lines_are(view, monkeypatch):
    monkeypatch.setattr(rows, "_WINDOW_BYTES", 20)
    whole_pages = 0
    for seed in range(300):
        fast, count = shown(seed, view)
        with one_by_one():
            assert shown(seed, view) == (fast, 0), f"seed {seed}"
        assert shown(seed, view, as_rows)[0] == fast, f"seed {seed}"
        whole_pages += count
    assert whole_pages > 500


def test_pieces_make_the_same_lines_as_soon_wherever_they_are_joined(monkeypatch):
    def joined(seed):
        chance = random.Random(seed)
        monkeypatch.setattr(joining, "_MAX_LINE_BYTES", chance.choice([3, 12, 1 << 20]))
        job = SimpleNamespace(id="a", rank=None, device=0, host=None)
        most_waiting, memory = chance.choice([0, 5, 1000]), chance.choice([1, 2000, 1 << 20])
        with contextlib.closing(Scratch()) as scratch:
            joiner = Joiner(job, most_waiting, [], scratch, memory=memory)
            by_page = [
                [item for items in joiner.feed(page) for item in items]
                for page in random_pages(chance, 0.1)
            ]
            return [*by_page, [*joiner.flush()]]

    for seed in range(500):
        with one_by_one():
            wanted = joined(seed)
        assert joined(seed) == wanted, f"seed {seed}"


@pytest.fixture(scope="module")
def run():
    """Two jobs with gaps, which end pages. One of each job's pages has lines in pieces."""
    chance, name = random.Random(7), unique("forms")
    for _ in range(2):
        with FakeDevice([Site("k", "k.cu", 1), Site("other", "é.cu", 2)], name=name) as device:
            for step in range(120):
                parts = PLAIN + AWKWARD * (step > 30)
                calls = [text(printed(chance, parts, step // 30 != 2)) for _ in range(32)]
                where = {"block": step % 3, "launch": step // 7, "site": chance.randrange(2)}
                device.print(b"%s", *calls, warp=3 << 10 | 3 << 20, dropped=step // 30, **where)
    return {"JOB": device.id, "RUN": name}


@pytest.mark.parametrize("view", ["--json", "", "--bare"])
@pytest.mark.parametrize(
    ("options", "is_fast"),
    [
        ("JOB", True),
        ("JOB -f", True),
        ("JOB --kernel other --block 1 --thread 2", True),
        ("RUN -f", True),
        ("RUN", False),
        ("JOB -n 1500", False),
        ("JOB --grep a", False),
        ("JOB --sort", True),
        ("JOB --collapse", True),
        ("JOB --collapse -f", True),
    ],
)
def test_the_command_shows_the_same_either_way(run, view, options, is_fast):
    def tail():
        arguments = ["tail", *(run.get(word, word) for word in options.split()), *view.split()]
        with mock.patch.object(forms, "_fill", wraps=forms._fill) as fill:
            done = CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
        assert done.exit_code == 0 and done.stdout_bytes
        return done.stdout_bytes, fill.called

    with (
        one_by_one(),
        mock.patch.object(arranging, "gaps_apart", lambda batches: map(list, batches)),
    ):
        wanted, _ = tail()
    assert tail() == (wanted, is_fast)


def page_of(data, end):
    head = control.PageHead((0, 0), 0, False, False, 0, {0: Site("k" * 1000)}, {}, True)
    page = pages.Page(head, memoryview(data), memoryview(pages.RECORD.pack(1, end, *[0] * 8)))
    return WholeLines(SimpleNamespace(id="a", rank=None, device=0, host=None), page, None, iter([]))


def test_a_page_that_grows_a_thousandfold_is_written_in_small_parts(monkeypatch):
    sizes = []
    monkeypatch.setattr(show, "write_text", lambda shown: sizes.append(len(shown)))
    forms.lines(page_of(b"\n" * 20_000, 20_000), name_jobs=False, bare=False)
    assert sum(sizes) == 20_000 * len(f"{'k' * 1000} ? b0 t0 | \n") and max(sizes) < 1 << 20


@pytest.mark.parametrize(("data", "end"), [(b"a\n", 9), (b"a", 1)])
def test_a_page_whose_records_do_not_fit_its_text_is_refused(data, end):
    with pytest.raises(ValueError, match="damaged"):
        forms.as_json(page_of(data, end))
