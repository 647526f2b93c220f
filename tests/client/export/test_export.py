"""`hostcall export`: what holds for several formats."""

import os

import pytest

from exporting import among, events_of, history, meddle, opened, page_of
from hostcall import HostcallError
from hostcall.wire.queries import control
from hostcall_client import Client
from support import Daemon, eventually, hostcall_command


def test_bad_formats_and_paths_are_refused(exported, client, tmp_path):
    (tmp_path / "mine").write_text("mine")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="home, trace, html"):
        client.export(exported, "pdf", tmp_path / "new")
    for format, path, reason in [
        ("home", tmp_path, "not an empty directory"),
        ("home", tmp_path / "mine", "not an empty directory"),
        ("home", tmp_path / "no" / "such", "cannot write .*such: No such file"),
        ("trace", tmp_path / "mine" / "below", "cannot write .*below: Not a directory"),
        ("trace", tmp_path / "pipe", "not a regular file"),
        ("html", tmp_path, "not a regular file"),
    ]:
        with pytest.raises(HostcallError, match=reason):
            client.export(exported, format, path)
    done = hostcall_command("export", exported, "--format", "home", "-o", tmp_path, status=2)
    assert done.stderr.count(b"\n") == 1
    assert sorted(os.listdir(tmp_path)) == ["mine", "pipe"]


@pytest.mark.parametrize("format", ["home", "trace", "html"])
def test_a_failure_leaves_what_was_there(exported, client, tmp_path, monkeypatch, format):
    def fail(request, _):
        if isinstance(request, control.ReadFile | control.GetHistory) and request.job == last:
            raise HostcallError("it has gone")

    last = client.ps(exported)[0].id
    (tmp_path / "old").write_text("old")
    meddle(monkeypatch, fail)
    with pytest.raises(HostcallError, match="it has gone"):
        client.export(exported, format, tmp_path / ("new" if format == "home" else "old"))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old", "old")]


def test_a_run_on_two_daemons_is_one_export(exported, client, tmp_path):
    homes = [str(tmp_path / rank) for rank in "01"]
    for rank, home in enumerate(homes):
        client.export(exported, "home", home, rank=rank)
    with Daemon(homes[0]), Daemon(homes[1]), Client(connect=homes) as both:
        both.export(exported, "home", tmp_path / "both")
        assert len(among(events_of(both, exported, tmp_path), "lines")) == 4
        shown = page_of(both, exported, tmp_path).text
    assert sorted(os.listdir(tmp_path / "both/jobs")) == sorted(
        job.id for job in client.ps(exported)
    )
    assert "only for your own jobs on the local daemon" in shown and "malloc(100)" not in shown


@pytest.mark.serve("--job-output-bytes=512KiB")
def test_heap_history_is_bounded_and_outlives_its_frames(daemon, client, attach, tmp_path):
    source = """extern "C" __global__ void k(void** kept) {
      for (int i = 0; i < 20000; i++) {
        if (i % 20 == 0) kept[i] = malloc(16);
        void* volatile passing = malloc(i == 777 ? 1000000 : 1);
        free(passing);
      }
    }"""
    with attach() as job:
        job.compile(source)["k"]((1,), (1,), (job.xp.zeros(20000, "u8"),))
    directory = daemon.home / "jobs" / job.id
    eventually(lambda: not (directory / f"heap.{0:016x}").exists())
    [before] = history(client, job.id)
    times, lives, peaks = zip(*before.points, strict=True)
    assert 2 < len(times) <= 512 and list(times) == sorted(times)
    assert lives[-1] == 16 * 1000 and all(map(int.__ge__, peaks, lives))
    assert max(peaks) == client.allocs(job.id)[0].peak_bytes == 1_000_000 + 16 * 39
    kept = [live // 16 for live in lives if live < 1_000_000]
    assert kept == sorted(kept)

    client.export(job.id, "home", tmp_path / "copy")
    with opened(tmp_path / "copy") as copy:
        assert history(copy, job.id) == [before]
        sizes = [e["args"]["bytes"] for e in among(events_of(copy, job.id, tmp_path), "heap")]
    assert (max(sizes), sizes[-1]) == (max(peaks), lives[-1])
