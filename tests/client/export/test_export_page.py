"""`hostcall export --format html`: the page, and the source lines on it."""

import base64
import hashlib
import os
import time

import msgspec
import pytest

from exporting import HOSTILE, SHOWN, Parsed, page_of
from fake_device import MALLOC, FakeDevice
from hostcall.facts.jobs import SourceTimes
from hostcall.source_files.quoting import Sources
from hostcall.wire.jobs import notes
from hostcall_client.client import daemons_of
from hostcall_client.daemons import Daemons
from hostcall_client.export import page
from support import hostcall_command


def test_a_page_is_self_contained_and_text_stays_text(exported, tmp_path):
    hostcall_command("export", exported, "--format", "html", "-o", tmp_path / "page.html")
    parsed = Parsed(tmp_path / "page.html")
    assert not {name for name, _ in parsed.tags} & {"script", "img", "i", "link", "a", "warm"}
    assert not {key for _, each in parsed.tags for key in each} & {"src", "href", "style"}
    style = next(data for name, data in parsed.texts if name == "style")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = parsed.all("meta")[1]["content"]
    assert policy.startswith(f"default-src 'none'; style-src 'sha256-{digest}'")
    assert "url(" not in style and "@import" not in style
    assert parsed.text.count(SHOWN) == 4  # the verdict has two
    assert len(parsed.all("article")) == len(parsed.all("mark")) == len(parsed.all("path")) == 4
    assert "// <b>kept</b>" in parsed.text and "4 blocks of 100 bytes" in parsed.text
    assert "rank 1 (peak 4.883 KiB, last 0 B)" in parsed.text
    assert not parsed.all("aside")


def test_a_page_says_what_it_cannot_know(client, processes, tmp_path):
    # In a process of its own, since a job also instruments the modules that earlier ones loaded.
    idle = processes.start("print(hostcall.attach().id, flush=True); input()")
    shown = page_of(client, idle.stdout.readline().strip(), tmp_path).text
    assert "nothing in it was instrumented; it was still running" in shown
    assert "No errors" not in shown
    with FakeDevice([notes.Site(HOSTILE, f"/no/{HOSTILE}.cu", 1)]) as device:
        device.blocks(MALLOC, [(64, 10)], dropped=3)
    parsed = page_of(client, device.id, tmp_path)
    assert (
        "its heap figures are not exact" in parsed.text
        and "The source was not found." in parsed.text
    )
    assert f"{SHOWN} (peak 10 B" in parsed.text and not parsed.all("script")


@pytest.fixture
def page_with_errors(exported, client, tmp_path, monkeypatch):
    def text(**changes):
        def changed(daemons, jobs, real=Daemons.run_of):
            run = real(daemons, jobs)
            return run.with_failures([msgspec.structs.replace(e, **changes) for e in run.failures])

        monkeypatch.setattr(Daemons, "run_of", changed)
        return page_of(client, exported, tmp_path).text

    return text


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({}, "1 thread, first in block [0, 0, 0], thread [1, 0, 0]"),
        ({"cause": "illegal_address"}, "thread [1, 0, 0] or another of its warp"),
        ({"kind": "heap_overrun", "count": 7}, "7 blocks"),
        ({"threads": [], "count": 9}, "9 threads"),
    ],
)
def test_a_page_blames_no_more_exactly_than_errors_does(page_with_errors, changes, said):
    assert page_with_errors(**changes).count(said) >= 2


def test_a_page_counts_no_threads_of_a_fault(page_with_errors):
    assert "9 threads" not in page_with_errors(threads=[], count=9, cause="illegal_address")


def test_a_page_says_what_it_leaves_out(client, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_SITES", 3)
    with FakeDevice([notes.Site(f"k{n}", "k.cu", 1) for n in range(10)]) as device:
        for n in range(10):
            device.blocks(MALLOC, [(64 + 64 * n, 1 + n)], site=n)
    parsed = page_of(client, device.id, tmp_path)
    assert "Not shown: 7 more sites" in parsed.text and "Not drawn: 2 more" in parsed.text
    assert "10 B in k9" in parsed.text


def as_of_now(job, file, line):
    job = msgspec.structs.replace(job, source_times=SourceTimes(began=time.time()))
    return Sources().around(job, file, line)


def test_sources_give_the_same_lines_however_they_are_written(exported, client, tmp_path):
    job = daemons_of(client).run(exported).jobs[0]
    for content in (b"a\n\x0c\xff\nc", b"\xef\xbb\xbfa\r\n\x0c\xff\r\nc\r\n"):
        (tmp_path / "k.cu").write_bytes(content)
        excerpt = as_of_now(job, str(tmp_path / "k.cu"), 2)
        assert excerpt.lines == {1: "a", 2: "\x0c\\xff", 3: "c"}
        assert not Sources().around(job, str(tmp_path / "k.cu"), 2).lines
    assert "no line 4" in as_of_now(job, str(tmp_path / "k.cu"), 4).note


def test_only_ones_own_source_files_are_read(exported, client, tmp_path):
    job = daemons_of(client).run(exported).jobs[0]
    for name in ("secret", "k.cu"):
        (tmp_path / name).write_text("secret")
    (tmp_path / "link.cu").symlink_to("secret")
    (tmp_path / "large.cu").write_bytes(bytes(5 << 20))
    (tmp_path / "folder.cu").mkdir()
    os.mkfifo(tmp_path / "pipe.cu")
    for name in ("secret", "link.cu", "large.cu", "folder.cu", "pipe.cu", "nul\0.cu", "x" * 999):
        excerpt = as_of_now(job, f"{tmp_path}/{name}", 1)
        assert not excerpt.lines and excerpt.note
    others = msgspec.structs.replace(job, info=msgspec.structs.replace(job.info, user="another"))
    assert not as_of_now(others, str(tmp_path / "k.cu"), 1).lines
