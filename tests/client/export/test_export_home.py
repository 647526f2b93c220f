"""`hostcall export --format home`: a copy that gives the same reports."""

import os
from contextlib import closing

import msgspec
import pytest

from exporting import history, meddle, opened
from fake_device import FREE, MALLOC, FakeDevice
from hostcall import HostcallError
from hostcall.wire.queries import control
from hostcall_client.daemons import Daemons
from support import eventually, hostcall_command, story


def all_reports(client, job):
    ids = [found.id for found in client.ps(job)]
    rows = [*client.ps(job), *client.tail(job), *client.errors(job), *client.where(job)]
    rows += [*client.allocs(job), *client.allocs(job, launches=True), *client.leaks(job)]
    return rows + [history(client, id) for id in ids]


def churn(device, rounds):
    """Each round keeps one more byte."""
    for round in rounds:
        blocks = [(4096 + (round * 32 + lane) * 64, 1) for lane in range(32)]
        device.blocks(MALLOC, blocks)
        device.blocks(FREE, blocks[1:])
    device.wait()


def test_a_copied_home_gives_the_same_reports(exported, client, tmp_path):
    done = hostcall_command("export", exported, "--format", "home", "-o", tmp_path / "copy")
    assert done.stdout == done.stderr == b""
    with opened(tmp_path / "copy") as copy:
        assert [job.rank for job in copy.ps()] == [1, 0]
        assert all_reports(copy, exported) == all_reports(client, exported)
        assert [line.text for line in copy.tail(exported, since="<warm>")] == ["tidy"] * 2
        assert not copy.status().problems


def test_a_running_job_is_copied_as_it_stood(client, tmp_path, monkeypatch):
    def go_on(request, _):
        if isinstance(request, control.ReadFile):
            device.print(b"later\n")
            device.blocks(FREE, [(64, 0)])
            device.wait()

    (tmp_path / "copy").mkdir()
    with FakeDevice() as device:
        device.print(b"before\n")
        device.blocks(MALLOC, [(64, 10)])
        device.wait()
        meddle(monkeypatch, go_on)
        client.export(device.id, "home", tmp_path / "copy")
    assert sorted(os.listdir(tmp_path / "copy")) == ["jobs", "store.json"]
    with opened(tmp_path / "copy") as copy:
        [job] = copy.ps()
        assert (job.state, job.lines, job.problems) == ("lost", 1, ["it was copied while it ran"])
        assert story(copy, job.id) == ["before"]
        assert [(leak.bytes, leak.exact) for leak in copy.leaks(job.id)] == [(10, True)]


@pytest.mark.serve("--job-output-bytes=512KiB")
def test_a_copy_outlasts_eviction_and_a_new_checkpoint(daemon, client, tmp_path, monkeypatch):
    def overtake(request, _):
        if isinstance(request, control.ReadFile) and (kind := request.name[:5]) in pending:
            pending.pop(kind)()
            eventually(lambda: not (directory / request.name).exists())

    with FakeDevice() as device:
        directory = daemon.home / "jobs" / device.id
        churn(device, range(1000))
        device.flood(100)
        eventually(lambda: list(directory.glob("books.*")))
        pending = {
            "books": lambda: churn(device, range(1000, 2000)),
            "print": lambda: device.flood(200),
        }
        meddle(monkeypatch, overtake)
        client.export(device.id, "home", tmp_path / "copy")
    assert not pending
    with opened(tmp_path / "copy") as copy:
        assert [(leak.bytes, leak.exact) for leak in copy.leaks(device.id)] == [(2000, True)]
        assert story(copy, device.id) == [-100]
        assert "output was evicted while it was copied" in copy.ps()[0].problems[-1]


@pytest.mark.parametrize("fate", ["kept", "gone", "rewritten"])
def test_a_copy_knows_of_later_frees_or_is_inexact(client, tmp_path, monkeypatch, fate):
    def spoil(request, ask):
        if isinstance(request, control.ReadFile) and request.name.startswith("books."):
            return {"gone": b"", "rewritten": os.urandom(len(ask()))}.get(fate)

    with FakeDevice(process=str(tmp_path)[-60:]) as first:
        first.blocks(MALLOC, [(64, 10), (128, 20)])
    with FakeDevice(process=str(tmp_path)[-60:]) as second:
        second.blocks(FREE, [(64, 0)])
    meddle(monkeypatch, spoil)
    client.export(first.id, "home", tmp_path / "copy")
    with opened(tmp_path / "copy") as copy:
        [leak] = copy.leaks(first.id)
    assert (leak.bytes, leak.exact) == ((20, True) if fate == "kept" else (30, False))


@pytest.mark.parametrize("name", ["../../../escaped", "..", "a/b", ""])
def test_a_daemon_cannot_name_a_file_outside_the_copy(
    exported, client, tmp_path, monkeypatch, name
):
    def add_file(request, ask):
        if isinstance(request, control.GetFiles):
            added = msgspec.Raw(msgspec.msgpack.encode(control.File(name, 1, b"x")))
            return control.Rows([*ask().rows, added], more=False, skipped_crc=0)

    meddle(monkeypatch, add_file)
    with pytest.raises(HostcallError, match="which no store has"):
        client.export(exported, "home", tmp_path / "copy")
    assert not os.listdir(tmp_path)


def test_a_daemon_gives_only_a_jobs_own_files(exported, client):
    request = control.ReadFile(job=client.ps(exported)[0].id, name="../../store.json")
    with closing(Daemons()) as daemons, pytest.raises(HostcallError, match="no file such as"):
        daemons.only_connection().one(request, bytes)
