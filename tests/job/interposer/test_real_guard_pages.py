"""`run --guard` on a GPU, and real models under both checking modes."""

import json
import re
import sys

import pytest

from real_programs import NATIVE, built, python
from support import PROGRAMS, line_of, plainly, under_run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

IN_CUDA, IN_PYTHON = PROGRAMS / "cuda/overruns.cu", PROGRAMS / "frameworks/with_overruns.py"
GUARD = ["--guard"]


def lines_of(why):
    return {place.line for place in why.source}


def counts(err):
    """Of the guarded blocks, and of the others."""
    found = re.search(r"guarded ([\d,]+) block.*memory(?:; ([\d,]+) ran)?", err)
    return [int(each.replace(",", "")) for each in found.groups("0")]


def test_overruns_of_cuda_malloc(client, tmp_path):
    program = built(tmp_path, NATIVE, "-g", "-lineinfo", IN_CUDA)
    for how, flags, status, relation, access, line in (
        ("write", GUARD, 1, "past_end", "write", "the store"),
        ("async", GUARD, 1, "past_end", "write", "the store"),
        ("read", GUARD, 1, "past_end", "read", "the load"),
        ("before", ["--guard-before"], 1, "before_start", "write", "the store"),
        ("freed", GUARD, 1, "freed", "write", None),
        ("before", GUARD, 0, "before_start", "write", None),
        ("one", GUARD, 0, "past_end", "write", None),
        ("kept", GUARD, 0, "past_end", "write", None),
    ):
        _, err, name = under_run(program, how, flags=flags, status=status)
        why = client.why(name)
        assert (why.address.relation, why.address.access) == (relation, access), err
        wanted = {"in order" if how == "async" else "at once", line or "at once"}
        assert {line_of(IN_CUDA, f"// {each}") for each in wanted} <= lines_of(why), err
    out, err, _ = under_run(program, "none", flags=[*GUARD, "--check"])
    assert (out, counts(err)) == ("1\n", [2, 0])
    _, err, _ = under_run(program, "write", flags=[*GUARD, "--check", "--guard-exempt", "4000"])
    assert "stray write" not in err


def test_an_unguarded_overrun_of_the_first_block_misses_hostcalls_memory(tmp_path):
    program = built(tmp_path, NATIVE, IN_CUDA)
    _, err, _ = under_run(program, "write", flags=["--check"])
    assert "stray write" not in err and "recorded 2 launches" in err, err


def test_a_triton_store_with_no_mask(client):
    command = [*python("frameworks/with_overruns.py", "triton"), "unmasked"]
    _, err, name = under_run(*command, flags=GUARD, status=1)
    why = client.why(name)
    assert (why.kernel, why.address.relation, why.address.block.bytes) == (
        "double",
        "past_end",
        4400,
    )
    assert {line_of(IN_PYTHON, each) for each in ("# no mask", "# the target")} <= lines_of(why), (
        err
    )


def test_writes_just_beside_tensors(client):
    command = [*python("frameworks/with_overruns.py", "triton"), "beside"]
    out, err, name = under_run(*command, flags=[*GUARD, "--check"], status=1)
    found = {row.line: (row.count, row.message) for row in client.errors(name)}
    assert out == "1100.0\n" and found == {
        line_of(IN_PYTHON, "# the scratch"): (
            3,
            "something wrote just past the end of a block of 132 bytes",
        ),
        line_of(IN_PYTHON, "# the target"): (
            1,
            "something wrote 8 bytes before the start of a block of 4,400 bytes",
        ),
    }, err


def test_a_read_past_an_array_of_cupys(client):
    command = [*python("frameworks/with_overruns.py", "cupy"), "cupy"]
    _, err, name = under_run(*command, flags=GUARD, status=1)
    why = client.why(name)
    assert (why.kernel, why.address.relation, why.address.access) == ("peek", "past_end", "read")
    assert line_of(IN_PYTHON, "# the array") in lines_of(why), err


def test_what_programs_do_with_torchs_allocator_still_works():
    out, err, _ = under_run(*python("frameworks/with_memory_habits.py", "torch"), flags=GUARD)
    assert len(out.split()) == 9 and "0 errors" in err, err
    guarded, others = counts(err)
    assert guarded > 4500 and others < 200 and "1 shared with another process" in err, err


def test_ranks_that_train_over_nccl(tmp_path):
    interpreter, file = python("frameworks/with_hangs.py", "torch")
    torchrun = [interpreter, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    _, err, _ = under_run(
        *torchrun, file, "nccl", "none", "0", flags=[*GUARD, "--nan", "--check"], cwd=tmp_path
    )
    assert counts(err)[0] > 100, err


def test_no_library_gives_a_finding_for_a_tensor_of_an_odd_shape():
    out, err, _ = under_run(*python("frameworks/with_odd_shapes.py", "torch"), flags=GUARD)
    assert out.split()[1::2] == ["0"] * 7 and "0 errors" in err, out + err


def test_models_give_the_same_results_and_no_finding(processes):
    command = python("frameworks/with_models.py", "timm")
    plain = processes.spawn(command)
    out, err, _ = under_run(*command, flags=[*GUARD, "--nan", "--check"])
    expected = [*map(json.loads, plain.communicate()[0].splitlines())]
    assert len(expected) == 11 and counts(err)[0] > 10_000, err
    for (*exact, later), its in zip(map(json.loads, out.splitlines()), expected, strict=True):
        assert [*exact, pytest.approx(later, rel=0.01)] == its  # some gradients' sums have no order


def test_pytest_with_its_own_flag(tmp_path):
    python("frameworks/with_overruns.py", "cupy")
    (tmp_path / "test_it.py").write_text(f"""import cupy, runpy, sys
def test_clean(): assert cupy.ones(33).sum() == 33
def test_beside():
    cupy.ElementwiseKernel("", "raw float32 x", "(&x[0])[i] = 1")(cupy.zeros(33, "f"), size=34)
def test_far():
    sys.argv[1:] = ["cupy"]
    runpy.run_path({str(IN_PYTHON)!r})
""")
    out = plainly(sys.executable, "-m", "pytest", "--hostcall-guard", status=1, cwd=tmp_path)
    assert "2 failed, 1 passed" in out and "just past the end of a block of 132 bytes" in out, out
    assert "it read past the end of the block of argument 1" in out, out
