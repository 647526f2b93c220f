"""A slow disk makes kernels wait for eviction, and costs them no record."""

import subprocess
import time

import pytest

from fake_device import FakeDevice
from hostcall_client import Client
from storing import assert_only_the_oldest_went, churn, size_of
from support import TESTS, Daemon, eventually, print_numbers

FOR_EVER = 600_000


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("slow") / "slow_disk.so"
    source = TESTS / "native" / "slow_disk.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", path, "-ldl"], check=True)
    return path


class Disk:
    def __init__(self, directory):
        self._directory = directory

    def delay(self, kind, milliseconds):
        (self._directory / kind).write_text(str(milliseconds))

    def recover(self):
        for kind in ("sync", "unlink"):
            (self._directory / kind).unlink(missing_ok=True)


@pytest.fixture
def disk(home, library, tmp_path):
    """With a daemon on it, whose store has 4 MiB."""
    with Daemon(home, "--store-bytes=4MiB", LD_PRELOAD=str(library), SLOW_DISK=str(tmp_path)):
        yield (disk := Disk(tmp_path))
        disk.recover()


def said_full(client):
    return any(entry["event"] == "the store is full" for entry in client.logs(1000))


def test_a_job_that_writes_more_than_is_evicted_meanwhile_can_still_give(disk):
    disk.delay("unlink", 100)
    with FakeDevice() as device, Client() as client:
        device.flood(1000)
        disk.recover()
        assert_only_the_oldest_went(client, device.id, 1000)
        assert not said_full(client)


def test_eviction_does_not_wait_for_a_sync(disk, home):
    with FakeDevice() as old:
        old.flood(600)
    disk.delay("sync", FOR_EVER)  # which the old job's record needs once it has given output
    with FakeDevice() as device, Client() as client:
        device.flood(2000)
        assert size_of(home / "jobs") <= 4 << 20
        disk.recover()
        assert_only_the_oldest_went(client, device.id, 2000)


def test_an_eviction_that_takes_longer_than_a_jobs_patience_drops_nothing(disk, home, attach):
    job = attach(ring_bytes=64 << 10, patience=5)
    disk.delay("unlink", FOR_EVER)
    print_numbers(job, 100_000)
    eventually(lambda: size_of(home / "jobs") > 2_500_000)
    time.sleep(6)
    disk.recover()
    job.close()
    with Client() as client:
        assert [(info.lines, info.dropped) for info in client.ps()] == [(100_000, 0)]


def test_output_goes_on_while_whole_jobs_are_deleted(disk):
    for _ in range(150):
        with FakeDevice():
            pass
    disk.delay("unlink", 100)  # one job then takes most of a second, and all of them minutes
    with FakeDevice(patience=4) as device, Client() as client:
        device.flood(400)
        disk.recover()
        assert_only_the_oldest_went(client, device.id, 400)
        assert len(client.ps()) < 150


def test_a_slow_checkpoint_leaves_the_ledger_exact(disk):
    disk.delay("sync", 6000)
    with FakeDevice(patience=5) as device, Client() as client:
        churn(device, 5000)
        disk.recover()
        assert [(leak.blocks, leak.exact) for leak in client.leaks(device.id)] == [(100, True)]
        assert not said_full(client)
