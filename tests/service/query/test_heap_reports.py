"""What `leaks` and `allocs` tell a person."""

import numpy as np
import pytest

from fake_device import FREE, MALLOC, FakeDevice
from support import build, hostcall_command, json_rows, numbers, print_numbers

SOURCE = """__global__ void setup(void** p) { p[ID] = malloc(10 + ID); }
__global__ void step(void** p, int n) {
  p[8 + n * 8 + ID] = malloc(1000);
  free(p[200 + n % 2 * 8 + ID]);
  p[200 + n % 2 * 8 + ID] = malloc(100);
}
__global__ void give(void** p) { free(p[ID]); }"""


@pytest.fixture
def stepped(job):
    module, pointers = build(job, SOURCE), job.xp.zeros(300, np.uint64)
    module["setup"]((1,), (8,), (pointers,))
    for n in range(10):
        module["step"]((1,), (8,), (pointers, n))
        if n == 6:
            job.mark("late")
    job.synchronize()
    return job


def test_leaks_tell_growth_from_setup_and_from_reuse(backend, stepped, client):
    growing, steady, once = stepped.leaks()
    assert [(x.line, x.trend, x.blocks, x.launch_count) for x in (growing, steady, once)] == [
        (3, "growing", 80, 10),
        (5, "steady", 16, 2),
        (1, "once", 8, 1),
    ]
    assert (once.smallest, once.largest, steady.smallest, steady.largest) == (10, 17, 100, 100)
    assert sorted(sample.thread for sample in once.threads) == [(t, 0, 0) for t in range(8)]
    assert once.oldest < growing.oldest < growing.newest and once.age > steady.age > 0
    launches = [row.launch for row in stepped.allocs(launches=True)]
    assert (once.launches, growing.launches) == (launches[:1], launches[1:9])

    late = stepped.leaks(since="late")
    assert [(x.line, x.trend, x.bytes) for x in late] == [
        (3, "growing", 24_000),
        (5, "steady", 1600),
    ]
    assert [x.bytes for x in client.leaks(stepped.id, since="late")] == [24_000, 1600]


def test_allocs_by_kernel_by_launch_and_by_size(backend, stepped):
    step, setup = stepped.allocs()
    assert [(size.up_to, size.mallocs) for size in setup.sizes] == [(16, 7), (32, 1)]
    assert [(size.up_to, size.mallocs) for size in step.sizes] == [(128, 80), (1024, 80)]
    assert (step.peak_bytes, step.launch) == (81_600, None)
    assert step.reserved_bytes >= step.peak_bytes
    assert [
        (x.kernel, x.frees, x.live_bytes, x.peak_bytes) for x in stepped.allocs(launches=True)
    ] == [
        ("setup", 0, 108, 108),
        *[("step", 8, 8000, 8800)] * 8,
        *[("step", 0, 8800, 8800)] * 2,
    ]


def test_the_commands_show_all_that(stepped):
    stepped.close()
    shown = hostcall_command("leaks", stepped.id).stdout.decode().splitlines()
    assert shown[3].split()[:5] == ["setup", "test.cu:1", "8", "108", "10-17"]
    assert " growing " in shown[1] and shown[1].endswith("b0 t0, b0 t1 +78")
    assert b"uses 81,708 of " in hostcall_command("allocs", stepped.id).stdout
    assert (
        b"1,024       80  ###############\n"
        in hostcall_command("allocs", stepped.id, "--sizes").stdout
    )
    assert len(json_rows("allocs", stepped.id, "--launches")) == 11
    assert (
        b"no live block" in hostcall_command("allocs", stepped.id, "--address", 8, status=2).stderr
    )


def test_old_launches_are_forgotten_unless_their_blocks_live(client):
    with FakeDevice() as device:
        device.blocks(MALLOC, [(16, 1)], launch=1)
        for launch in range(2, 5000):
            device.blocks(MALLOC, [(32, 1)], launch=launch)
            device.blocks(FREE, [(32, 0)], launch=launch)
    rows = client.allocs(device.id, launches=True)
    assert [row.launch for row in rows] == [1, *range(5000 - 4096, 5000)]
    assert client.allocs(device.id)[0].mallocs == 4999


def test_a_later_job_frees_and_marks_for_an_earlier_one(attach, client):
    first = attach("notebook")
    module, pointers = build(first, SOURCE), np.zeros(8, np.uint64)
    module["setup"]((1,), (8,), (pointers,))
    print_numbers(first, 1, 1)
    second = attach("notebook")
    second.mark("again")
    module["give"]((1,), (6,), (pointers,))
    print_numbers(second, 1, 2)
    second.close()
    assert [(x.job, x.blocks, x.exact) for x in client.leaks("notebook")] == [(first.id, 2, True)]
    assert client.leaks("notebook", since="again") == []
    assert numbers(client, "notebook", since="again") == [2]
