"""Tracking driver allocations and frameworks' pools, on a GPU."""

import re
import shutil
import subprocess
import sys

import pytest

from real_programs import NATIVE, built, python
from support import PROGRAMS, hostcall_command, line_of, needs, under_run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

SOURCE = PROGRAMS / "cuda/allocations.cu"
POOLS = PROGRAMS / "frameworks/with_pools.py"
MI = 1 << 20


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("allocations")
    return built(folder, SOURCE, NATIVE, "-g", "-lineinfo", "-lcuda")


def test_a_block_that_each_frame_forgets(client, program):
    _, err, name = under_run(program, "frames", flags=["--check"])
    [row] = client.leaks(name, memory="all")
    assert (row.file, row.line) == (str(SOURCE), line_of(SOURCE, "// each frame"))
    assert (row.blocks, row.bytes, row.trend) == (200, 200 * MI, "growing") and "growing" in err
    hostcall_command("leaks", name, "--check", "--memory", "driver", status=1)


def test_every_kind_of_block(client, program):
    _, err, name = under_run(program, "kinds")
    rows = client.leaks(name, memory="driver")
    assert {row.allocator: (row.line, row.bytes) for row in rows} == {
        kind: (line_of(SOURCE, f"// {kind}"), size)
        for kind, size in {
            "plain": 1000,
            "pitched": 1536,
            "managed": 1001,
            "stream-ordered": 1002,
            "pinned": 1003,
            "array": 3200,
            "virtual": 2 * MI,
            "graph": 1004,
        }.items()
    }, err
    assert not client.errors(name, memory="driver")


def test_they_equal_compute_sanitizers(client, program):
    command = [
        needs(shutil.which("compute-sanitizer"), "compute-sanitizer"),
        "--leak-check=full",
        "--print-limit=0",
    ]
    for case in ("pointers", "frames"):
        said = subprocess.run([*command, program, case], capture_output=True, text=True).stdout
        theirs = [int(n.replace(",", "")) for n in re.findall(r"Leaked ([\d,]+) bytes", said)]
        rows = client.leaks(under_run(program, case)[2], memory="driver")
        assert sorted(theirs) == sorted(r.largest for r in rows for _ in range(r.blocks)), said


def test_a_librarys_blocks_are_not_the_users(client):
    code = "import cupy; cupy.zeros(1); from cupy.cuda import cublas; cublas.create()"
    _, _, name = under_run(
        sys.executable, "-P", "-c", code, flags=["--check", "--memory", "driver"]
    )
    held = {row.name or row.owner: row.bytes for row in client.holdings(name)}
    assert held["cuBLAS"] > 0 and held["hostcall"] > 0 and not held["user"]


def test_a_second_free_and_a_block_that_cannot_fit(client, program):
    out, _, name = under_run(program, "twice", flags=["--check", "--memory=driver"], status=1)
    [error] = client.errors(name, memory="driver")
    assert (error.kind, error.line) == ("double_free", line_of(SOURCE, '"twice"'))
    assert f":{line_of(SOURCE, '// its free')} " in error.message and "InvalidValue" in out
    _, err, name = under_run(program, "huge", status=2)
    assert f"hostcall: out of memory at {SOURCE}:{line_of(SOURCE, '1ull << 40')} " in err, err
    assert "no room for 1 TiB" in client.why(name).verdict


def test_a_launch_with_a_block_that_was_freed(client, program):
    out, err, name = under_run(program, "stale")
    [parameter] = client.errors(name)[0].parameters
    assert "IllegalAddress" in out and parameter.address - parameter.block.address == 16, err
    assert parameter.block.line == line_of(SOURCE, "// first") and "it was freed at" in err
    assert parameter.argument == 1 and "- argument 1" in err, err


def test_a_precompiled_kernel_that_writes_past_its_block(client, program):
    under_run(program, "overrun", flags=["--check", "--no-leaks"])
    _, err, name = under_run(
        program, "overrun", flags=["--check", "--no-leaks", "--heap-guard"], status=1
    )
    [error] = client.errors(name)
    assert (error.kind, error.kernel, error.count) == ("heap_overrun", "overrun", 64), err
    assert "of 40 bytes, was written at offset 40" in error.message


@pytest.mark.parametrize(
    ("steps", "settings"), [(200, "False"), (45, "True")], ids=["healthy", "expandable"]
)
def test_a_training_run_equals_torchs_totals_and_does_not_grow(client, steps, settings):
    command = ["env", f"PYTORCH_CUDA_ALLOC_CONF=expandable_segments:{settings}"]
    command += [*python("frameworks/with_pools.py", "transformers"), "training", steps]
    out, err, name = under_run(*command, flags=["--check", "--memory", "all"])
    assert set(out.splitlines()) == {"agree"} and "growing" not in err, out + err
    rows = client.leaks(name, memory="all")
    assert rows and {row.file for row in rows} == {str(POOLS)}
    assert any(
        row.line == line_of(POOLS, "LMHeadModel(config)") and row.blocks > 40 for row in rows
    )
    assert "growing" not in {row.trend for row in (*rows, *client.holdings(name))}


def test_a_loop_that_keeps_a_tensor_until_memory_runs_out(client):
    command = [*python("frameworks/with_pools.py", "torch"), "filling"]
    _, err, name = under_run(*command, status=1)
    line = line_of(POOLS, "# a tensor is kept")
    growing = [row for row in client.leaks(name, memory="all") if row.trend == "growing"]
    assert [row.line for row in growing] == [line] and growing[0].bytes > 1 << 30, err
    [error] = client.errors(name, memory="all")
    assert (error.held[0].bytes, error.held[0].trend) == (growing[0].bytes, "growing")
    assert f"what grows is from {POOLS}:{line}" in err and "OutOfMemoryError" in err
    _, err, _ = under_run(*command, flags=["--memory", "driver"], status=1)
    assert "hostcall: out of memory" in err and "no --memory flag" in err and "growing" in err, err


def test_cupys_arrays_equal_its_own_totals(client):
    command = [*python("frameworks/with_pools.py", "cupy"), "cupy"]
    out, err, name = under_run(*command)
    assert out.splitlines() == ["agree"] * 30, err
    growing = [row for row in client.leaks(name, memory="pool") if row.trend == "growing"]
    assert [(r.line, r.blocks) for r in growing] == [(line_of(POOLS, "# an array is kept"), 30)]
    [raw] = client.allocs(name, memory="driver")
    assert (raw.line, raw.peak_bytes) == (line_of(POOLS, "# past the pool"), 4000)


@pytest.mark.parametrize(
    ("name", "package", "code"),
    [
        ("JAX", "jax", "import jax.numpy; kept = jax.numpy.ones(1000).block_until_ready()"),
        ("PyTorch", "torch", "import torch; kept = torch.ones(1000, device='cuda')"),
    ],
)
def test_a_pool_with_no_hooks_has_only_its_total(client, name, package, code):
    python("frameworks/with_pools.py", package)
    settings = [
        "XLA_PYTHON_CLIENT_PREALLOCATE=false",
        "PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync",
    ]
    flags = ["--check", "--memory", "all"]
    _, err, run = under_run("env", *settings, sys.executable, "-c", code, flags=flags, status=2)
    assert f"{name}'s pool was not watched" in err and not client.leaks(run, memory="all"), err


def test_a_job_asks_about_its_own_process():
    code = """if 1:
    import cupy, hostcall
    early = cupy.zeros(10)
    with hostcall.attach("own") as job:
        job.mark("warm")
        late = cupy.zeros(1000)
        print([row.bytes for row in job.leaks(since="warm", memory="all")], job.leaks())"""
    out, _, _ = under_run(sys.executable, "-P", "-c", code)
    assert out == "[8192] []\n"
    _, err, _ = under_run(sys.executable, "-P", "-c", code, flags=["--memory=driver"], status=1)
    assert "only under `hostcall run" in err
