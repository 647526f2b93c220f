"""Whatever is lost is counted, and the gap shows where it fell."""

import math
import os
import resource
import signal
import struct
import time
import warnings

import pytest

from fake_device import FakeDevice
from hostcall import HostcallWarning
from support import ended, eventually, numbers, print_numbers, serving_pid, story


def test_dropping_counts_every_line(backend, attach, client):
    job = attach(ring_bytes=64 << 10, on_full="drop")
    with warnings.catch_warnings(action="ignore", category=HostcallWarning):
        for start in range(0, 1_000_000, 200_000):
            print_numbers(job, 200_000, start)
        job.close()
    items = story(client, job.id)
    delivered = [int(item) for item in items if isinstance(item, str)]
    dropped = -sum(item for item in items if isinstance(item, int))
    assert delivered and dropped
    assert len(set(delivered)) == len(delivered) == 1_000_000 - dropped
    [info] = client.ps(job.id)
    assert (info.lines, info.dropped, info.dropped_exact) == (len(delivered), dropped, True)


@pytest.mark.parametrize("on_full", ["drop", "wait"])
def test_a_stopped_daemon_ends_the_kernel_and_leaves_one_gap(
    backend, daemon, attach, client, on_full
):
    job = attach(ring_bytes=64 << 10, on_full=on_full, patience=1.0)
    print_numbers(job, 100)
    job.synchronize()
    with daemon.stopped(), pytest.warns(HostcallWarning) as warned:
        print_numbers(job, 200_000, 1000)
        job.synchronize()
    assert "has stored nothing for 1 s" in str(warned[0].message)
    job.synchronize()
    print_numbers(job, 500, 500_000)
    job.close()

    items = story(client, job.id)
    [gap] = [at for at, item in enumerate(items) if isinstance(item, int)]
    assert len(set(items[100:gap])) == gap - 100 == 200_000 + items[gap]
    assert sorted(map(int, items[gap + 1 :])) == list(range(500_000, 500_500))
    assert f"{-items[gap]:,} printf calls dropped" in str(warned[1].message)


def test_frames_place_a_gap_with_no_synchronize(client):
    with FakeDevice() as device:
        device.print(b"a\n")
        device.print(b"b\n", dropped=5)
        device.print(b"c\n", dropped=3)  # from a warp that read the count earlier
        device.print(b"d\n", dropped=7)
    assert story(client, device.id) == ["a", -5, "b", "c", -2, "d"]


def test_a_killed_daemon_is_replaced_and_nothing_is_lost(backend, daemon, attach, client):
    job = attach(ring_bytes=64 << 10, patience=60.0)
    pid = daemon.process.pid
    for round in range(3):
        print_numbers(job, 200_000, round * 200_000)
        eventually(lambda lines=round * 200_000: client.ps(job.id)[0].lines > lines)
        os.kill(pid, signal.SIGKILL)
        job.synchronize()
        pid = eventually(lambda old=pid: (new := serving_pid(daemon.home)) != old and new)
    job.close()
    assert numbers(client, job) == list(range(600_000))
    assert client.ps(job.id)[0].state == "exited"


def test_a_dead_daemon_that_cannot_return_ends_the_kernel(backend, daemon, attach):
    job = attach(ring_bytes=64 << 10, patience=0.5)
    (daemon.home / "store.json").write_text('{"format": 999}')
    daemon.kill()
    eventually(lambda: job._core.link.trouble)  # the next may take longer than patience to fail
    with pytest.warns(HostcallWarning) as warned:
        print_numbers(job, 100_000)
        job.close()
    [count] = [str(w.message).split()[0] for w in warned if "calls dropped" in str(w.message)]
    assert 100_000 - 4096 < int(count.replace(",", "")) < 100_000  # the rest fit in the ring
    assert "has format 999" in str(warned[0].message)


TORN = r"""
job = hostcall.attach(echo=False)
print(job.id, flush=True)
source = '''#include <hostcall/frame.h>
extern "C" __global__ void k(hostcall::Context* context, int* turn, int trap) {
  using namespace hostcall;
  int warp = threadIdx.x / 32;
  for (int step = 0; step < 4; step++) {
    if (warp == step && step != 2) printf("%d\\n", threadIdx.x);
    if (warp == 4 && step == 2)  // takes its room, and writes no row
      if (Group group = group_by(0); true)
        open_frame(context->rings[print_ring], group, FrameKind::print_known, 0,
                   head_units + group.size(), group.lanes);
    __threadfence_system();
    __syncthreads();
  }
  if (warp == 2 && trap) __trap();
}'''
build(job, source)["k"]((1,), (160,), (job._device.runtime_context, None, int(sys.argv[1] == "trap")))
if sys.argv[1] == "kill":
    job._device.wait(None)
    os.kill(os.getpid(), 9)
if job.backend == "cpu":
    job._device.readable_after_fault = False  # its traps tear nothing, so it does not expect this
try:
    job.synchronize()
except hostcall.KernelError as error:
    print(error.kind, error.kernel)
"""


@pytest.mark.parametrize("end", ["trap", "kill"])
def test_whole_frames_outlive_a_torn_one(backend, processes, client, end):
    out, _ = processes.run(TORN, end, status=-9 if end == "kill" else 0)
    job, *said = out.splitlines()
    info = ended(client, job)
    items = story(client, job)
    assert sorted(map(int, items[:64])) == list(range(64))
    assert sum(items[64:-32]) == -32
    assert sorted(map(int, items[-32:])) == list(range(96, 128))
    assert (info.lines, info.torn, info.dropped_exact) == (96, 32, False)
    assert (info.state, said) == (("exited", ["fault k"]) if end == "trap" else ("lost", []))


@pytest.mark.parametrize(("missing", "lost"), [((4,), 3), ((0,), 1), ((0, 1, 2, 3, 4, 5, 6), 1)])
def test_a_torn_frame_is_skipped_only_once_the_context_is_dead(client, missing, lost):
    rows = [struct.pack("<i", n) for n in range(3)]
    with FakeDevice() as device:
        device.print(b"before\n")
        device.print(b"%d\n", *rows, missing=missing)
        device.print(b"after\n")
        eventually(lambda: client.ps(device.id)[0].lines)
        assert story(client, device.id) == ["before"]
        device.die()
        assert story(client, device.id) == ["before", -lost, "after"]


def test_a_ring_with_garbage_is_set_aside_and_reported(client, job):
    with FakeDevice() as device:
        device.print(b"fine\n")
        device.write(0, [b"\xff" * 12])
        [problem] = eventually(lambda: client.ps(device.id)[0].problems)
        assert problem == "the print ring holds garbage, and is set aside"
        print_numbers(job, 10)
        job.synchronize()
    assert numbers(client, job) == list(range(10))
    assert story(client, device.id) == ["fine", -1]


def test_a_disk_that_takes_no_more_stalls_no_kernel(daemon, attach, client):
    def limit_files(size):
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    job = attach(ring_bytes=64 << 10)
    limit_files(1 << 20)
    print_numbers(job, 300_000)
    with pytest.warns(
        HostcallWarning, match="calls dropped from the store, because it has no room"
    ):
        job.synchronize()
    assert "cannot store the print ring" in client.ps(job.id)[0].problems[0]
    limit_files(resource.RLIM_INFINITY)
    print_numbers(job, 1, -1)
    job.close()
    items = story(client, job.id)
    lost = -sum(item for item in items if isinstance(item, int))
    assert lost > 0 and items[-1] == "-1"
    assert sum(isinstance(item, str) for item in items) == 300_001 - lost


def test_a_daemon_is_not_given_up_within_its_idle_sleep(daemon):
    with FakeDevice() as device, daemon.stopped(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(device.link, "patience", 0.001)
        device.print(b"late\n")
        device.settle()
        start = time.monotonic()
        assert not device.link.wait_until_stored(math.inf)
        assert time.monotonic() - start > 0.032
