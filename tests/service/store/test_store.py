"""The store's files, as a later daemon finds them."""

import json
import shutil
import struct

import pytest

import hostcall
from fake_device import MALLOC, FakeDevice
from hostcall_client import Client, Gap
from support import Daemon, eventually, numbers, print_numbers


@pytest.fixture
def stored(daemon):
    """A job of three batches, one line each, whose daemon has stopped."""
    with FakeDevice() as device:
        for n in range(3):
            device.print(b"%d\n", struct.pack("<i", n))
            device.wait()
        device.blocks(MALLOC, [(64, 10)])
    daemon.stop()
    return device.id, daemon.home / "jobs" / device.id / "print.0000000000000000"


def story(client, job):
    return [item if isinstance(item, Gap) else item.text for item in client.tail(job)]


def test_a_copied_home_reads_the_same(stored, home, tmp_path):
    copy = shutil.copytree(home, tmp_path / "copy", ignore=shutil.ignore_patterns("*.sock"))
    assert json.loads((copy / "store.json").read_text()) == {"format": 1}
    with Daemon(copy), Client(copy) as client:
        assert [(job.state, job.lines) for job in client.ps()] == [("exited", 3)]
        assert story(client, "fake") == ["0", "1", "2"]
        assert [(row.kernel, row.bytes) for row in client.leaks("fake")] == [("k", 10)]


@pytest.mark.parametrize("batch", range(3))
@pytest.mark.parametrize("where", [20, 100], ids=["head", "frames"])
def test_a_damaged_batch_is_a_gap(stored, client, batch, where):
    job, path = stored
    data = bytearray(path.read_bytes())
    data[len(data) // 3 * batch + where] ^= 1
    path.write_bytes(data)
    wanted = ["0", "1", "2"]
    wanted[batch] = Gap(job, None, 0, 1)
    assert story(client, job) == wanted


def test_a_file_cut_short_shows_what_is_missing(stored, client):
    job, path = stored
    path.write_bytes(path.read_bytes()[:-5])
    assert story(client, job) == ["0", "1", Gap(job, None, 0, 1)]


def test_a_ledger_with_a_missing_file_is_not_exact(stored, client):
    job, path = stored
    path.with_name("heap.0000000000000000").unlink()
    assert client.leaks(job) == []
    assert not client.ps(job)[0].heap_complete


def test_output_without_its_oldest_chunk_starts_with_a_gap(daemon, job, client):
    print_numbers(job, 400_000)
    job.close()
    daemon.stop()
    first, _ = sorted((daemon.home / "jobs" / job.id).glob("print.*"))
    first.unlink()
    gap, *chunks = client.raw(job.id)
    assert gap.dropped + b"".join(chunks).count(b"\n") == 400_000


def test_a_torn_batch_is_cut_and_drained_again(daemon, job, client):
    print_numbers(job, 10)
    job.synchronize()
    with daemon.stopped():
        with (daemon.home / "jobs" / job.id / "print.0000000000000000").open("ab") as file:
            file.write(b"HCB1" + bytes(5000))
        print_numbers(job, 10, 10)
        daemon.kill()
    job.close()
    assert numbers(client, job) == list(range(20))


def test_a_job_that_dies_with_its_daemon_is_lost(daemon, processes, client):
    process = processes.start("""
    job = hostcall.attach(echo=False)
    print_numbers(job, 3)
    job.synchronize()
    print(job.id, flush=True)
    sys.stdin.read()
    """)
    job = process.stdout.readline().strip()
    with daemon.stopped():
        process.kill()
        process.wait()
        daemon.kill()
    [info] = eventually(lambda: [j for j in client.ps(job) if j.state == "lost"])
    assert (info.lines, info.dropped_exact, info.errors_complete) == (3, False, False)


def test_a_newer_store_is_refused_and_left_as_it_is(home, client):
    home.mkdir()
    (home / "store.json").write_text('{"format": 2}\r\n')
    with pytest.raises(hostcall.HostcallError, match="has format 2, and this hostcall reads 1"):
        client.ps()
    assert {path.name for path in home.iterdir()} == {"store.json", "lock"}
