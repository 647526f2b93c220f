"""Many jobs of one process: each one's ledger knows what the later ones have freed."""

import random
import re
from pathlib import Path

import pytest

from fake_device import FREE, MALLOC, FakeDevice
from hostcall.wire.jobs import notes
from hostcall_client import Client
from storing import churn
from support import Daemon, eventually


def sibling():
    return FakeDevice(process="one")


def leaked(client):
    return {row.job: (row.bytes, row.exact) for row in client.leaks("fake")}


def checkpointed(daemon, device):
    """Has the job's first heap frames evicted."""
    churn(device, 1000)
    first = daemon.home / "jobs" / device.id / "heap.0000000000000000"
    eventually(lambda: not first.exists())
    device.blocks(FREE, [(4096 + round * 32 * 64, 0) for round in range(0, 1000, 50)])


def reads(daemon):
    """The daemon's system calls that read."""
    return int(re.search(r"syscr: (\d+)", Path(f"/proc/{daemon.process.pid}/io").read_text())[1])


def test_reports_read_no_more_for_each_job_when_there_are_more(daemon, tmp_path):
    def cost(name, count):
        for number in range(1, count + 1):
            with FakeDevice(name=name, process=name) as device:
                device.blocks(FREE, [(128 * number - 64, 0)])
                device.blocks(MALLOC, [(128 * number, 100), (128 * number + 64, 8)])
                if number == 1:
                    device.link.notes.write(notes.Mark("start", 0, 0))
        daemon.stop()
        daemon.start()
        with Client() as client:
            before = reads(daemon)
            assert sum(row.bytes for row in client.leaks(name, since="start")) == 100 * count + 8
            assert sum(row.live_bytes for row in client.allocs(name)) == 100 * count + 8
            client.export(name, "home", tmp_path / name)
            return (reads(daemon) - before) / count

    assert cost("many", 80) < 1.5 * cost("few", 8)


@pytest.mark.serve("--job-output-bytes=512KiB")
@pytest.mark.parametrize("seed", range(3))
def test_the_ledger_matches_a_model_through_checkpoints_and_restarts(
    daemon, client, tmp_path, seed
):
    chance, owners, wanted = random.Random(seed), {}, {}
    for _ in range(14):
        with sibling() as device:
            for _ in range(2):
                for address in chance.sample(range(16, 640, 16), 4):
                    if address in owners and (
                        owners[address] == device.id or chance.random() < 0.8
                    ):
                        device.blocks(FREE, [(address, 0)])
                        del owners[address]
                    else:  # perhaps one that was freed unseen
                        device.blocks(MALLOC, [(address, address)])
                        owners[address] = device.id
                if chance.random() < 0.2:
                    checkpointed(daemon, device)
                device.wait()
                jobs = set(owners.values())
                wanted = {j: (sum(a for a in owners if owners[a] == j), True) for j in jobs}
                assert chance.random() < 0.5 or leaked(client) == wanted
        if chance.random() < 0.2:
            daemon.kill()
            daemon.start()
    assert leaked(client) == wanted
    client.export("fake", "home", tmp_path / "copy")
    with Daemon(tmp_path / "copy"), Client(tmp_path / "copy") as copy:
        assert leaked(copy) == wanted


@pytest.mark.serve("--job-output-bytes=512KiB")
def test_a_checkpoint_saves_only_the_ledgers_that_need_its_frames(daemon, client):
    with sibling() as untouched:
        untouched.blocks(MALLOC, [(16, 1)])
    with sibling() as touched:
        touched.blocks(MALLOC, [(32, 2), (48, 4)])
    with sibling() as last:
        last.blocks(FREE, [(32, 0)])
        checkpointed(daemon, last)
    daemon.stop()
    assert not list((daemon.home / "jobs" / untouched.id).glob("books.*"))
    daemon.start()
    assert leaked(client) == {untouched.id: (1, True), touched.id: (4, True)}

    daemon.stop()
    [checkpoint] = (daemon.home / "jobs" / touched.id).glob("books.*")
    checkpoint.unlink()
    daemon.start()
    assert leaked(client) == {untouched.id: (1, True), touched.id: (6, False)}


def test_a_gap_in_a_later_log_makes_only_the_earlier_ledgers_inexact(daemon, client):
    ids = []
    for number in range(1, 4):
        with sibling() as device:
            device.blocks(MALLOC, [(16 * number, number)])
        ids.append(device.id)
    daemon.stop()
    (daemon.home / "jobs" / ids[1] / "heap.0000000000000000").unlink()
    daemon.start()
    assert leaked(client) == {ids[0]: (1, False), ids[2]: (3, True)}


def test_frees_count_behind_a_job_that_still_runs(daemon, client):
    with sibling() as first:
        first.blocks(MALLOC, [(16, 1), (32, 2), (48, 4)])
    with sibling() as running:
        with sibling() as last:
            last.blocks(FREE, [(16, 0)])
        assert leaked(client) == {first.id: (6, True)}
        running.blocks(FREE, [(32, 0)])
    assert leaked(client) == {first.id: (4, True)}


def test_exporting_one_job_leaves_the_earlier_ledgers_exact(daemon, client, tmp_path):
    with sibling() as first:
        first.blocks(MALLOC, [(16, 1), (32, 2)])
    with sibling() as second:
        second.blocks(FREE, [(16, 0)])
        second.blocks(MALLOC, [(48, 4), (64, 8)])
    with sibling() as third:
        third.blocks(FREE, [(48, 0)])
    client.export(second.id, "home", tmp_path / "copy")
    daemon.stop()
    directory = daemon.home / "jobs" / second.id
    assert list(directory.glob("books.*"))
    (directory / "heap.0000000000000000").unlink()  # as eviction now may
    daemon.start()
    assert leaked(client) == {first.id: (2, True), second.id: (8, True)}


def test_a_mark_that_is_set_again_moves_for_the_other_jobs(daemon, client):
    ids = []
    for number in range(1, 4):
        with sibling() as device:
            device.blocks(MALLOC, [(16 * number, number)])
        ids.append(device.id)
    client.mark(ids[0], "here")
    assert [row.bytes for row in client.leaks("fake", since="here")] == [3, 2]
    client.mark(ids[2], "here")
    assert client.leaks("fake", since="here") == []
