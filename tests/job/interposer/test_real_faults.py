"""Faults and hangs of programs that know nothing of hostcall, on a GPU."""

import os
import sys

import pytest

from hostcall.facts.stacks import users_frame
from real_programs import NATIVE, built, python
from support import COMMAND, PROGRAMS, eventually, json_rows, line_of, plainly, under_run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

FAULTS, HANGS = PROGRAMS / "cuda/faults.cu", PROGRAMS / "cuda/hangs.cu"
KINDS = (
    "store",
    "load",
    "misaligned",
    "shared",
    "trap",
    "instruction",
    "overflow",
    "jump",
    "check",
)


def launched_at(row):
    return users_frame(row.stack).line


@pytest.mark.alone  # on a crowded GPU the last poll can come too soon, which leaves candidates
@pytest.mark.parametrize("kinds", [KINDS[:3], KINDS[3:6], KINDS[6:]], ids="-".join)
def test_each_kind_of_fault_is_blamed_and_the_program_sees_no_difference(client, tmp_path, kinds):
    program = built(tmp_path, FAULTS, NATIVE, "-g", "-lineinfo")
    (scratch := tmp_path / "scratch").mkdir()
    for kind in kinds:
        plain = plainly(program, kind).splitlines()[-1]
        for flags in ([], ["--exact"]):
            around = {"cwd": scratch, "env": {**os.environ, "TMPDIR": str(scratch)}}
            out, err, name = under_run(program, kind, flags=flags, **around)
            [error] = client.errors(name)
            assert out.splitlines()[-1] == plain and plain.endswith("ran 0"), (kind, flags, err)
            assert (error.certain, error.kernel, error.launch_number) == (True, kind, 3), err
            assert launched_at(error) == line_of(FAULTS, "the culprit")
            assert not os.listdir(scratch)
            if kind in ("misaligned", "shared", "instruction"):  # the driver gives the instruction
                assert error.line == line_of(FAULTS, f"// {kind}"), err
        if kind not in ("overflow", "jump"):
            assert (error.file, error.line) == (str(FAULTS), line_of(FAULTS, f"// {kind}")), err
        if kind not in ("store", "instruction"):
            assert (error.threads[0].block, error.threads[0].thread) == ((1, 0, 0), (37, 0, 0))


def test_a_fault_under_launch_blocking(client, tmp_path):
    blocking = os.environ | {"CUDA_LAUNCH_BLOCKING": "1"}
    _, err, name = under_run(built(tmp_path, FAULTS, NATIVE), "load", env=blocking)
    assert [error.launch_number for error in client.errors(name)] == [3], err


def test_a_trap_after_a_message_when_the_host_aborts(client, tmp_path):
    program = built(tmp_path, FAULTS, NATIVE)
    for flags in ([], ["--exact"]):
        out, err, name = under_run(program, "trap", "abort", flags=flags, status=-6)
        [error] = client.errors(name)
        assert out.count("this cannot go on") == 1 and error.kernel == "trap", err
    assert error.line is None and "-lineinfo" in err and error.device_stack[0].file[:3] == "+0x"


@pytest.mark.parametrize("framework", ["triton", "cupy", "numba", "torch", "hostcall"])
def test_a_stray_load_in_each_framework(client, framework):
    command = python("frameworks/with_stray_loads.py", framework)
    script = command[1]
    for flags in ([], ["--exact"]):
        _, err, name = under_run(*command, framework, flags=flags, status=1)
        assert err.count("an illegal address in") == 1, err
        [error] = client.errors(name)
        assert error.cause == "illegal_address" and "gather" in (error.kernel or ""), err
        assert line_of(script, f"{framework} launches") in [frame.line for frame in error.stack]
        if framework == "hostcall" and flags:
            assert (error.file.endswith("kernel.cu"), error.line) == (True, 1), err
        elif flags or framework in ("triton", "cupy", "numba"):
            line = line_of(script, f"{framework} reads")
            assert (error.file, error.line) == (str(script), line), err


def test_the_users_own_dump_is_written_and_no_wrong_launch_is_named(client, tmp_path):
    own = {
        "CUDA_ENABLE_COREDUMP_ON_EXCEPTION": "1",
        "CUDA_COREDUMP_FILE": str(tmp_path / "own"),
        "CUDA_COREDUMP_GENERATION_FLAGS": "skip_global_memory,skip_constbank_memory,skip_abort",
    }
    program = built(tmp_path, FAULTS, NATIVE)
    _, err, name = under_run(program, "load", flags=["--exact"], env=os.environ | own)
    [error] = client.errors(name)
    assert (tmp_path / "own").stat().st_size and error.kernel in (None, "load")
    assert "own core dumps" in err, err


@pytest.mark.parametrize("what", ["flag", "lock"])
def test_where_a_hung_kernel_stands(client, processes, tmp_path, what):
    program = [built(tmp_path, HANGS, NATIVE, "-g", "-lineinfo"), *([what] * (what == "lock"))]
    name = f"hung-{what}"
    run = processes.spawn([*COMMAND, "run", "--exact", "--hang=1", "--name", name, "--", *program])
    assert run.stdout.readline() == "launched\n"
    [row] = eventually(lambda: [r for r in client.where(name, launches=True) if r.age > 1.5])
    assert (row.kernel, row.state) == ({"flag": "meet", "lock": "take_lock"}[what], "running")
    assert (row.launch_number, row.queued, row.next_kernel) == (2, 2, "later")
    eventually(lambda: client.where(name, launches=True)[0].line == line_of(HANGS, "the culprit"))

    rows = [row for row in json_rows("where", name, "--stop") if row["warps"]]
    found = [(row["marker"], row["warps"], row["line"]) for row in rows]
    if what == "lock":
        assert found == [("hc::stopped", 5, line_of(HANGS, "// lock"))]
    else:
        wanted = [(1, line_of(HANGS, "// flag")), (3, line_of(HANGS, "// barrier"))]
        assert [each[1:] for each in found] == wanted
        assert rows[0]["samples"] == [{"block": 3, "warp": 2}]
    assert run.communicate()[1].count("no stream has moved for 1 s") == 1 and run.returncode == -9
    assert client.where(name, launches=True)[0].launch_number == 2


def test_the_rank_that_fails_under_torchrun_comes_first(client):
    script = python("frameworks/with_ranks.py", "torch")[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    _, err, name = under_run(*torchrun, "--nproc-per-node=4", script, status=1)
    assert [error.rank for error in client.errors(name)] == [2], err
    why = client.why(name)
    assert why.verdict.startswith("rank 2 (GPU 0) failed first") and why.verdict in err
    assert why.source[-1].line == line_of(script, "the lookup")
    assert [fact for fact in why.evidence if fact.startswith("ranks 0, 1 and 3: no GPU error")]
