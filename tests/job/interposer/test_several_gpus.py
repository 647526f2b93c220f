"""Several devices and contexts in one process, on the fake driver."""

import pytest

from fake_driver import dump_files
from fake_driver.dump_files import CURRENT, ILLEGAL_ADDRESS, STORE, Warp, dump_of
from support import under_run

START = """import time
gpus, found, streams = [], [], []
for gpu in (0, 1):
    gpus.append(start(gpu)), found.append(kernels()), streams.append(get("cuStreamCreate", 0))
    launch(found[gpu][0]), wait()
def on(gpu, script, kernel=0): driver.cuCtxSetCurrent(gpus[gpu]), launch(found[gpu][kernel], script)
def hear(gpu): driver.cuCtxSetCurrent(gpus[gpu]), print(wait())
"""


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch, tmp_path):
    monkeypatch.setenv("FAKE_DEVICES", "2")
    monkeypatch.setenv("FAKE_DUMP", str(tmp_path / "dump"))
    failed = Warp(3, 70, dump_files.address_of(STORE), ILLEGAL_ADDRESS, device=1)
    (tmp_path / "dump").write_bytes(dump_of(failed, contexts=(1, CURRENT)))


@pytest.mark.parametrize("guilty", [0, 1])
def test_an_idle_gpu_hears_of_the_fault_and_is_not_blamed(fake, client, guilty):
    out, err, name = under_run(*fake(f"{START}on({guilty}, 'stray', 1), hear({1 - guilty})"))
    [error] = client.errors(name)
    assert (out, error.device, error.launch_number) == ("700\n", guilty, 2)
    assert client.why(name).job == error.job and "1 error" in err


@pytest.mark.parametrize("guilty", [0, 1])
def test_with_two_busy_gpus_neither_is_certain(fake, client, guilty):
    code = f"on({1 - guilty}, 'hang'), on({guilty}, 'stray', 1), hear(0)"
    _, err, name = under_run(*fake(START + code))
    [error] = client.errors(name)
    kernels = {each.device: each.kernel for each in error.candidates}
    assert kernels == {guilty: "shop::second<int>", 1 - guilty: "first"}
    assert not error.certain and error.launch_number is None and "on GPU 1" in err
    why = client.why(name)
    assert (why.job, why.kernel) == (
        None,
        None,
    ) and why.verdict.startswith("an illegal address in one of 2 launches")
    assert "failed" not in [row.state for row in client.launches(name)]


def test_an_assert_tells_which_gpu_it_was(fake, client):
    _, err, name = under_run(*fake(START + "on(0, 'hang'), on(1, 'assert no'), hear(0)"))
    assert [(e.device, e.kind, e.launch_number) for e in client.errors(name)] == [(1, "assert", 2)]
    assert err.count("a failed assert in") == 1


def test_a_dump_goes_to_the_job_that_it_is_of(fake, client):
    code = "on(0, 'hang'), on(1, 'stray'), hear(0)"
    [error] = client.errors(under_run(*fake(START + code), flags=["--exact"])[2])
    assert (error.device, error.launch_number, error.line) == (1, 2, 3)


def test_a_healthy_gpu_waits_for_a_dump_no_longer_than_the_failed_one(fake, client, monkeypatch):
    """The interposer gives up on a dump's fault after 5 s, and the program would get there first."""
    monkeypatch.setenv("FAKE_FAULTS_STAY", "1")
    code = "import signal; on(1, 'stray'), signal.alarm(4), hear(0), signal.alarm(0), hear(1)"
    out, _, name = under_run(*fake(START + code), flags=["--exact"])
    assert out == "0\n700\n" and [(e.device, e.line) for e in client.errors(name)] == [(1, 3)]


def test_gpus_that_fail_apart_have_an_error_each(fake, client, monkeypatch):
    monkeypatch.setenv("FAKE_FAULTS_STAY", "1")
    _, _, name = under_run(*fake(START + "on(1, 'stray'), hear(1), on(0, 'stray', 1), hear(0)"))
    assert [(e.device, e.kernel) for e in client.errors(name)] == [
        (1, "first"),
        (0, "shop::second<int>"),
    ]


@pytest.mark.parametrize("current", ["gpus[0]", "None"])
def test_launches_and_blocks_go_to_their_streams_job(fake, client, current):
    code = f"""if 1:
    kernel, size = library_kernel(), ctypes.c_size_t
    kept, replay = get("cuMemAlloc_v2", size(64)), graph_of(streams[1], (kernel, ""))
    driver.cuCtxSetCurrent({current})
    launch(kernel, "print there", stream=streams[1]), driver.cuGraphLaunch(replay, streams[1])
    driver.cuStreamSynchronize(streams[1])
    driver.cuCtxSetCurrent(gpus[0])
    get("cuMemAllocAsync", size(4096), streams[1])
    driver.cuMemFree_v2(kept), driver.cuMemFree_v2(kept)
    print(kept.value)"""
    out, _, name = under_run(*fake(START + code))
    assert [row.device for row in client.launches(name)] == [0, 1, 1, 1]
    assert [(line.text, line.launch_number) for line in client.tail(name, device=1)] == [
        ("there", 2)
    ]
    assert [(row.device, row.bytes) for row in client.leaks(name, memory="driver")] == [(1, 4096)]
    [block] = client.blocks_at(name, int(out.split()[1]), memory="driver", freed=True)
    assert block.device == 1 and block.freed_by
    assert [(e.device, e.kind) for e in client.errors(name, memory="driver")] == [
        (1, "double_free")
    ]
