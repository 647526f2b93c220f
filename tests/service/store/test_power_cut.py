"""What is on the disk when the power fails: a copy of a file system's image, taken while in use."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from fake_device import FakeDevice
from hostcall_client import Client
from support import Daemon, eventually, story

# With this option ext4 does as XFS does: a rename does not start the file on its way to the disk.
MOUNT = [
    "unshare",
    "--mount",
    "sh",
    "-c",
    'mount -o loop,noauto_da_alloc "$0" "$1" && shift && exec "$@"',
]


class Disk:
    """Holds a home's jobs, in a mount namespace that ends with the daemon."""

    def __init__(self, home, image):
        self._home, self._image, self._jobs = home, image, home / "jobs"
        self._jobs.mkdir(parents=True)
        make = ["sh", "-c", 'mkfs.ext4 -q "$0" 32M', image]
        if subprocess.run(make).returncode or self._mounted("rmdir", self._jobs / "lost+found"):
            pytest.skip("it needs root, mkfs.ext4 and a loop device")

    def _mounted(self, *command):
        return subprocess.run([*MOUNT, self._image, self._jobs, *command]).returncode

    def serve(self, *flags):
        under = [*MOUNT, self._image, self._jobs]
        self.daemon = Daemon(self._home, "--sync-seconds=60", *flags, under=under)
        self.jobs = Path(f"/proc/{self.daemon.process.pid}/root{self._jobs}")

    def cut_power(self):
        with self.daemon.stopped():
            with open(self.jobs / "other", "w") as file:  # whose sync commits all the renames
                os.fsync(file.fileno())
            os.unlink(self.jobs / "other")
            self._image = shutil.copy(self._image, f"{self._image}.cut")
            self.daemon.kill()
        assert not self._mounted("rm", self._jobs / "other")


@pytest.fixture
def disk(home, tmp_path):
    disk = Disk(home, tmp_path / "image")
    yield disk
    disk.daemon.stop()


def test_a_job_that_has_just_ended_keeps_its_synced_output(disk):
    disk.serve()
    with FakeDevice() as device, Client() as client:
        device.print(b"kept\n")
        device.wait()
        for path in (disk.jobs / device.id).iterdir():
            subprocess.run(["sync", path], check=True)
        client.mark(device.id, "late")
    disk.cut_power()
    disk.serve()
    with Client() as client:
        assert [(job.id, job.state) for job in client.ps()] == [(device.id, "exited")]
        assert story(client, device.id) == ["kept"]
        assert list(client.tail(device.id, since="late")) == []


def test_an_old_job_that_has_just_given_up_output_stays(disk):
    disk.serve()
    with FakeDevice() as device:
        device.flood(500)
    disk.daemon.stop()
    disk.serve("--job-output-bytes=1MiB")
    folder = disk.jobs / device.id

    def has_given_up_enough():
        with contextlib.suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in folder.glob("print.*")) <= 1 << 20

    eventually(has_given_up_enough)
    with Client() as client:
        evicted = b'"evicted":%d' % -story(client, device.id)[0]
    eventually(lambda: evicted in (folder / "job.json").read_bytes())
    disk.cut_power()
    disk.serve()
    with Client() as client:
        [job], (gap, *kept) = client.ps(), story(client, device.id)
        assert (job.state, job.lines, job.evicted) == ("exited", 500, -gap)
        assert [int(line.split()[0]) for line in kept] == list(range(-gap, 500))


def test_a_job_that_had_only_begun_leaves_nothing_in_the_way(disk, processes):
    disk.serve()
    process = processes.start("""
    from fake_device import FakeDevice
    (device := FakeDevice()).wait()
    print(flush=True)
    sys.stdin.read()
    """)
    process.stdout.readline()
    process.send_signal(signal.SIGSTOP)  # or it would start another daemon
    disk.cut_power()
    process.kill()
    disk.serve()
    with Client() as client:
        assert client.status().problems == []
        assert sorted(os.listdir(disk.jobs)) == [job.id for job in client.ps()]
