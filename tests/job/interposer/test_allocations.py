"""Tracking the driver's allocations, on the fake driver."""

import os
import random
import signal

import pytest
import zstandard

from fake_driver.allocating import FILL, MI, START, lines
from fake_driver.fixtures import FAKE, compiler
from hostcall import HostcallError
from hostcall.wire.layouts import allocation_table
from hostcall_client import Client
from support import (
    COMMAND,
    Daemon,
    ended,
    eventually,
    hostcall_command,
    json_rows,
    line_of,
    plainly,
    under_run,
)

pytestmark = pytest.mark.usefixtures("fake_libraries")

LEAKING = FAKE / "leaking.cpp"


def test_a_forgotten_free_is_found_at_its_line(fake, fake_folder, client):
    _, err, name = under_run(fake_folder / "leaking")
    line = line_of(LEAKING, "(&kept")
    assert f"200 MiB in 200 blocks, growing at {LEAKING}:{line}" in err, err
    [row] = json_rows("leaks", name, "--memory", "DRIVER")
    assert (row["memory"], row["kernel"], row["file"], row["line"]) == (
        "driver",
        None,
        str(LEAKING),
        line,
    )
    assert (row["blocks"], row["bytes"], row["trend"], row["exact"]) == (
        200,
        200 * MI,
        "growing",
        True,
    )
    assert [frame["function"] for frame in row["stack"][:2]] == ["frame()", "main"]
    totals = [(r.mallocs, r.frees, r.peak_bytes) for r in client.allocs(name, memory="all")]
    assert totals == [(200, 0, 200 * MI), (200, 200, 4096), (1, 1, 512)]
    assert client.why(name).kind == "leak" and client.why(name).source[0].line == line


def test_json_has_the_tables_rows_and_check_judges_the_heap(fake, fake_folder, client):
    _, err, name = under_run(fake_folder / "leaking", flags=["--check", "--allow-empty"])
    assert "no leak in kernels' heap; driver allocations hold 200 MiB" in err
    assert [row.bytes for row in client.leaks(name)] == [200 << 20]
    assert [row["bytes"] for row in json_rows("leaks", name)] == [200 << 20]
    assert sum(row["live_bytes"] for row in json_rows("allocs", name)) == 200 << 20
    assert client.leaks(name, memory="heap") == json_rows("leaks", name, "--memory=heap") == []
    table = hostcall_command("leaks", name, "--check", "--allow-empty").stdout.decode()
    assert "209,715,200" in table and "held by hostcall" in table
    hostcall_command("leaks", name, "--check", "--memory", "driver", status=1)
    under_run(fake_folder / "leaking", flags=["--check", "--memory", "driver"], status=1)
    under_run(fake_folder / "leaking", flags=["--check", "--memory=all", "--no-leaks"])


@pytest.mark.parametrize("flags", [["--memory", "heap"], ["--no-driver"]], ids=str)
def test_a_check_of_what_was_not_watched_cannot_tell(fake, fake_folder, client, flags):
    _, _, name = under_run(fake_folder / "leaking", flags=flags)
    for command in ("leaks", "errors"):
        done = hostcall_command(command, name, "--check", "--memory", "driver", status=2)
        assert b"cudaMalloc was not watched" in done.stderr
    assert not client.holdings(name)


def test_bad_choices_are_refused(client):
    assert (
        b"--no-driver"
        in hostcall_command("run", "--no-driver", "--memory=pool", "true", status=2).stderr
    )
    assert b"'stack'" in hostcall_command("leaks", "x", "--memory=stack", status=2).stderr
    _, _, name = under_run("true")
    with pytest.raises(ValueError, match="heap, driver, pool or all"):
        client.leaks(name, memory="stack")


def test_a_program_that_aborts_at_once_has_its_lines(fake, fake_folder, client):
    _, _, name = under_run(fake_folder / "leaking", "abort", status=-signal.SIGABRT)
    [row] = client.leaks(name, memory="driver")
    assert (row.line, row.blocks) == (line_of(LEAKING, "(&kept"), 200)


def test_every_kind_of_block(fake, client, tmp_path):
    script = tmp_path / "kinds.py"
    code = """
stream = get("cuStreamCreate", 0)
shape = (size * 5)(10, 20, 0, 0x20 | 4 << 32, 0)
for frees in (True, False):
    blocks = [
        get("cuMemAllocPitch_v2", ctypes.byref(size()), size(500), size(3), 4),  # pitched
        get("cuMemAllocManaged", size(1001), 1),  # managed
    ]
    later = get("cuMemAllocAsync", size(1002), stream)  # stream-ordered
    pinned = get("cuMemHostAlloc", size(1003), 0)  # pinned
    array = get("cuArray3DCreate_v2", shape)  # array
    handle = get("cuMemCreate", size(2 << 20), (ctypes.c_int * 8)(1, 0, 1, 0), 0)  # virtual
    range_ = get("cuMemAddressReserve", size(2 << 20), size(2 << 20), None, 0)
    assert not driver.cuMemMap(range_, size(2 << 20), 0, handle, 0) and not driver.cuMemRelease(handle)
    if frees:
        assert not any(map(driver.cuMemFree_v2, blocks)) and not driver.cuMemFreeHost(pinned)
        assert not driver.cuMemFreeAsync(later, stream) and not driver.cuArrayDestroy(array)
        assert not driver.cuMemUnmap(range_, size(2 << 20))
print(range_.value)
driver.cuDevicePrimaryCtxReset_v2(0)
"""
    out, _, name = under_run(*fake(START + code, script))
    found = lines(client.leaks(name, memory="driver"), script)
    assert all(kind == row.allocator and row.blocks == 1 for kind, row in found.items())
    assert {kind: row.bytes for kind, row in found.items()} == {
        "pitched": 1536,
        "managed": 1001,
        "stream-ordered": 1002,
        "pinned": 1003,
        "array": 3200,
        "virtual": 2 * MI,
    }
    [block] = client.blocks_at(name, int(out) + 5, memory="all")
    assert (block.address, block.allocator, block.launch) == (int(out), "virtual", None)


def test_a_graph_allocates_when_it_is_launched(fake, client, tmp_path):
    script = tmp_path / "graph.py"
    code = """
stream = get("cuStreamCreate", 0)
driver.cuStreamBeginCapture_v2(stream, 0)
driver.cuMemFreeAsync(get("cuMemAllocAsync", size(100), stream), stream)  # scratch
result = get("cuMemAllocAsync", size(200), stream)  # result
graph = ctypes.c_void_p()
driver.cuStreamEndCapture(stream, ctypes.byref(graph))
launchable = get("cuGraphInstantiateWithFlags", graph, 0)
for _ in range(int(sys.argv[1])):
    driver.cuGraphLaunch(launchable, stream)
"""
    _, _, name = under_run(*fake(START + code, script), "0")
    assert not client.allocs(name, memory="driver")
    _, _, name = under_run(*fake(START + code, script), "3")
    found = lines(client.allocs(name, memory="driver"), script)
    assert {key: (r.allocator, r.mallocs, r.live_bytes) for key, r in found.items()} == {
        "scratch": ("graph", 3, 0),
        "result": ("graph", 3, 200),
    }


def test_only_what_accumulates_is_growing(fake, client, tmp_path):
    script = tmp_path / "trends.py"
    code = """
kernel, _ = kernels()
get("cuMemAlloc_v2", size(1))  # once
weights = [get("cuMemAlloc_v2", size(2)) for _ in range(12)]  # steady weights
recent, last, text = [], None, None
for step in range(100):
    launch(kernel)
    recent.append(get("cuMemAlloc_v2", size(3)))  # steady cache
    if len(recent) > 10:
        driver.cuMemFree_v2(recent.pop(0))
    before, last = last, get("cuMemAlloc_v2", size(100 + step * 7919 % 101 + 100 * (step == 98)))  # steady result
    driver.cuMemFree_v2(before)
    before, text = text, get("cuMemAlloc_v2", size(1 + step))  # growing buffer
    driver.cuMemFree_v2(before)
    if step % 30 == 0:
        get("cuMemAlloc_v2", size(4))  # growing slowly
    if step > 90:
        get("cuMemAlloc_v2", size(5))  # growing late
"""
    _, _, name = under_run(*fake(START + code, script))
    found = lines(client.leaks(name, memory="all"), script)
    assert len(found) == 7
    assert {key: row.trend for key, row in found.items()} == {key: key.split()[0] for key in found}


def test_a_running_job_since_a_mark_and_after_a_kill(fake, client, processes, tmp_path):
    code = "while print('ready', flush=True) or input():\n    malloc(1000)"
    run = processes.spawn(
        [*COMMAND, "run", "--name", tmp_path.name, *fake(START + "malloc(7)\n" + code)]
    )

    def held(**options):
        return sum(row.bytes for row in client.leaks(tmp_path.name, memory="driver", **options))

    run.stdout.readline()
    assert held() == 7
    client.mark(tmp_path.name, "warm")
    for _ in range(3):
        print("more", file=run.stdin, flush=True)
        run.stdout.readline()
    assert (held(), held(since="warm")) == (3007, 3000)
    [job] = client.ps(tmp_path.name)
    os.kill(job.pid, signal.SIGKILL)
    assert ended(client, job.id).state == "lost"
    assert (held(), held(since="warm")) == (3007, 3000)
    client.export(job.id, "home", tmp_path / "copy")
    with Client(tmp_path / "copy") as copy:
        assert [row.bytes for row in copy.leaks(job.id, since="warm", memory="all")] == [3000]
    Daemon.stop_whoever_serves(tmp_path / "copy")


def test_they_are_shown_again_to_a_daemon_that_has_restarted(fake, daemon, client, processes):
    run = processes.spawn(
        [*COMMAND, "run", "--name", "kept", *fake(START + "malloc(7); print(flush=True); input()")]
    )
    run.stdout.readline()
    daemon.kill()
    daemon.start()
    eventually(lambda: [row.bytes for row in client.leaks("kept", memory="driver")] == [7])


def test_threads_that_are_given_each_others_addresses(fake, client):
    code = """
import threading
def churn():
    for _ in range(3000):
        assert not driver.cuMemFree_v2(malloc(64))
    malloc(64)
threads = [threading.Thread(target=lambda: (driver.cuCtxSetCurrent(context), churn())) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
elsewhere = threading.Thread(target=driver.cuMemFree_v2, args=[malloc(64)])
elsewhere.start(), elsewhere.join()
"""
    _, _, name = under_run(*fake(START + code))
    [row] = client.allocs(name, memory="driver")
    assert (row.mallocs, row.live_blocks, row.live_bytes) == (12_005, 4, 256)
    assert not client.errors(name, memory="driver")


def test_what_libraries_and_pools_hold_is_apart(fake, client):
    code = """
taken = [library(name).take(size(1 << 20)) for name in 3 * ["xla_cuda_plugin.so"] + 3 * ["libcublas.so.13"]]
block = library("libcustom.so").take(size(1000))
print(block)
if sys.argv[1:]:
    for each in (block, *taken[:3]):
        driver.cuMemFree_v2(ctypes.c_void_p(each))
"""
    _, _, name = under_run(*fake(START + code))
    assert [row.bytes for row in client.leaks(name, memory="all")] == [1000]
    rows = (row for row in client.holdings(name) if row.memory == "driver")
    held = {(row.owner, row.name): row.bytes for row in rows}
    assert held.pop(("hostcall", None)) > 0
    assert held == {("user", None): 1000, ("library", "cuBLAS"): 3 * MI, ("pool", "JAX"): 3 * MI}
    under_run(*fake(START + code), "free", flags=["--check", "--memory", "driver"])
    _, err, name = under_run(
        *fake(START + code), "free", flags=["--check", "--memory=all"], status=2
    )
    assert "JAX's pool was not watched, and only its total is known" in err
    said = hostcall_command("leaks", name).stderr
    assert b"only its total is known (all given back)" in said and b"growing" not in said


def test_a_process_that_only_allocates_and_is_killed_fails_no_check(fake, tmp_path):
    helper = fake(START + "malloc(64); os.kill(os.getpid(), 9)", tmp_path / "helper.py")
    code = f"import subprocess; subprocess.run({[*map(str, helper)]})\n"
    under_run(*fake(code + "start(); launch(kernels()[0], 'print a'); wait()"), flags=["--check"])


def test_a_damaged_table_gives_rows_or_a_clear_error(fake, fake_folder, daemon, client):
    code = START + FILL + "driver.cuMemFree_v2(block), driver.cuMemFree_v2(block)"
    _, _, name = under_run(*fake(code))
    daemon.stop()
    [path] = daemon.home.glob("jobs/*/memory.zst")
    good = zstandard.decompress(path.read_bytes())
    daemon.start()
    used = [at for at, byte in enumerate(good) if byte]
    chooser = random.Random(16)
    for _ in range(40):
        bad = bytearray(good)
        for at in chooser.sample(used, 30):
            bad[at // 8 * 8 + chooser.randrange(8) - 8 * (at + 8 > len(bad))] = chooser.choice(
                (0, 1, 9, 255)
            )
        path.write_bytes(zstandard.compress(bytes(bad)))
        rows = client.leaks(name, memory="all") + client.allocs(name, memory="all")
        assert all(row.memory in ("driver", "pool") for row in rows) and client.why(name).verdict
        client.export(name, "html", path.with_name("page"))
    path.write_bytes(b"not zstd")
    with pytest.raises(HostcallError, match=r"memory\.zst is damaged"):
        client.leaks(name, memory="driver")
    assert client.leaks(name) == json_rows("leaks", name) == json_rows("errors", name) == []
    assert not allocation_table.AllocationTable(b"").sites


def test_past_the_most_blocks_every_answer_says_that_it_is_not_exact(fake, fake_libraries, client):
    code = """if 1:
    start()
    for _ in range(2**20 + 10): library_of_pool.make_tensor(size)"""
    code = 'library_of_pool, size = library("libc10_cuda.so"), ctypes.c_int64(8)\n' + code
    _, _, name = under_run(*fake(code), flags=["--memory=all"])
    for query in ("leaks", "allocs"):
        assert b"the result is not exact" in hostcall_command(query, name).stderr
    assert not any(row.exact for row in client.leaks(name, memory="all"))


def test_a_linked_program_adds_an_allocating_node_in_the_newest_way(
    fake, fake_folder, client, tmp_path
):
    source = """#include <cuda.h>
    extern "C" int add(CUgraphNode*, CUgraph, void*, void*, size_t, CUgraphNodeParams*) asm("cuGraphAddNode_v3");
    int main() {
      CUcontext context; CUstream stream; CUgraph graph; CUgraphNode node; CUgraphExec replay;
      cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context), cuStreamCreate(&stream, 0);
      cuStreamBeginCapture(stream, {}), cuStreamEndCapture(stream, &graph);
      CUgraphNodeParams given{CU_GRAPH_NODE_TYPE_MEM_ALLOC};
      given.alloc.bytesize = 4096;
      add(&node, graph, 0, 0, 0, &given);  // here
      cuGraphInstantiateWithFlags(&replay, graph, 0), cuGraphLaunch(replay, stream);
    }"""
    (file := tmp_path / "main.cpp").write_text(source)
    plainly(*compiler(), file, fake_folder / "libcuda.so.1", "-o", tmp_path / "program")
    [leak] = client.leaks(under_run(tmp_path / "program")[2], memory="driver")
    assert (leak.bytes, leak.line) == (4096, line_of(file, "// here"))
