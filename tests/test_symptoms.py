"""Each guide to a symptom in docs/guides ends in its answer, on a GPU."""

import importlib.util
import re
import sys

import pytest

from real_programs import NATIVE, built
from support import COMMAND, ROOT, hostcall_command, line_of, needs, under_run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

SYMPTOMS = ROOT / "examples" / "symptoms"


def at(name, text):
    return f"{SYMPTOMS / name}:{line_of(SYMPTOMS / name, text)}"


def with_torch(name):
    needs(importlib.util.find_spec("torch"), "torch")
    return sys.executable, SYMPTOMS / name


@pytest.mark.alone  # another process's fault can keep the driver busy for too long
def test_a_device_side_assert():
    err = under_run(*with_torch("bad_token.py"), status=1)[1]
    assert "index 1000 is out of range for an embedding table of 1,000 rows" in err, err
    assert f"launched at {at('bad_token.py', 'hidden = ')}" in err, err
    assert re.search(r"it is from torch/nn/functional.py:\d+ in embedding\n", err), err


def test_a_tensor_that_was_left_on_the_cpu():
    err = under_run(*with_torch("left_on_cpu.py"), status=1)[1]
    assert "argument 2 (`palette`) points to host memory" in err, err
    assert f"called from {at('left_on_cpu.py', 'shade(out, palette, 0.1)')}" in err, err


def test_an_illegal_memory_access(tmp_path):
    program = built(tmp_path, SYMPTOMS / "stray_read.cu", NATIVE, "-g", "-lineinfo")
    err = under_run(program, status=1)[1]
    assert at("stray_read.cu", "smooth<<<") in err and "holds 4294967295 at [0]" in err, err
    assert at("stray_read.cu", "float other") in err and "or another of its warp" in err, err


@pytest.mark.parametrize(
    ("example", "status", "cause", "line"),
    [
        ("odd_offset.cu", 1, "misaligned_address", "lengths<<<"),
        ("many_bounces.cu", 1, "stack_overflow", "(image, 2000)"),
        ("tall_grid.cu", 0, "refused_launch", "number_rows<<<"),
        ("short_block.cu", 1, "driver_error", "cudaMalloc("),
        ("early_count.py", 1, "forked", "workers = "),
        ("long_document.py", 1, "peak", ".backward()"),
        ("late_summaries.py", 1, "fragmentation", "summaries.append"),
        ("graph_for_each_size.py", 1, "graph_pools", "with torch.cuda.graph"),
    ],
)
def test_the_cause_and_the_line_of_an_example(client, tmp_path, example, status, cause, line):
    if example.endswith(".cu"):
        command = [built(tmp_path, SYMPTOMS / example, NATIVE, "-g", "-lineinfo")]
    else:
        command = with_torch(example)
    _, err, name = under_run(*command, status=status)
    assert client.why(name).cause == cause and at(example, line) in err, err


def test_a_build_for_another_gpu(client, tmp_path):
    program = built(
        tmp_path, SYMPTOMS / "lost_lines.cu", "-gencode=arch=compute_75,code=sm_75", "-g"
    )
    out, err, name = under_run(program)
    assert not out and client.why(name).cause == "no_kernel_image", err
    assert at("lost_lines.cu", "visit<<<") in err and "build it with -arch=sm_" in err, err


def test_a_skipped_collective(client):
    python, file = with_torch("skipped_loss.py")
    torchrun = [python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
    _, err, name = under_run(*torchrun, file, status=1)
    why = client.why(name)
    assert (why.cause, why.rank) == ("collective_mismatch", 2), err
    assert f"left out all_reduce at {at('skipped_loss.py', 'all_reduce')} " in why.verdict, err


def test_an_overrun_that_raises_no_error():
    assert "counted 1500 " not in under_run(*with_torch("missing_mask.py"))[0]
    err = under_run(*with_torch("missing_mask.py"), flags=["--guard"], status=1)[1]
    assert f"in the kernel at {at('missing_mask.py', 'tl.store')}" in err, err
    assert f"allocated at {at('missing_mask.py', 'halves = ')}" in err, err


def test_a_hang(processes, tmp_path):
    program = built(tmp_path, SYMPTOMS / "stuck_lock.cu", NATIVE, "-g", "-lineinfo")
    run = processes.spawn([*COMMAND, "run", "--exact", "--hang=1", "--name=stuck", "--", program])
    assert "no stream has moved" in run.stderr.readline()
    shown = hostcall_command("where", "stuck", "--stop").stdout.decode()
    assert f"stuck_lock.cu:{line_of(SYMPTOMS / 'stuck_lock.cu', 'atomicCAS')}" in shown, shown
    assert f"stuck_lock.cu:{line_of(SYMPTOMS / 'stuck_lock.cu', 'add<<<')}" in run.stderr.read()


def test_a_host_that_waits(client):
    _, err, name = under_run(*with_torch("lost_feeder.py"), status=1)
    why = client.why(name)
    assert why.cause == "host_stuck" and at("lost_feeder.py", "batches.get") in why.verdict, err
    assert why.verdict in err and "no other thread was in your code" in err


def test_out_of_memory(client):
    _, err, name = under_run(*with_torch("kept_outputs.py"), status=1)
    why = client.why(name)
    assert why.verdict.startswith("out of memory") and why.verdict in err
    assert why.cause == "leak" and at("kept_outputs.py", "outputs.append") in why.verdict, err
    assert "`outputs` holds" in err and "PyTorch's limit of" in err, err


def test_a_loss_that_turns_nan(client):
    out, err, name = under_run(*with_torch("half_overflow.py"), flags=["--nan"])
    why = client.why(name)
    assert out == "nan\n" and why.cause == "nan" and why.next in err and "1 error " in err, err
    assert f"addmm at {at('half_overflow.py', 'loss = ')}" in why.verdict, err
    assert f"the Inf of mul at {at('half_overflow.py', 'energy = ')}" in why.verdict, err


def test_missing_lines(tmp_path):
    program = built(tmp_path, SYMPTOMS / "lost_lines.cu", NATIVE)
    name = under_run(program, flags=["--no-echo"])[2]
    assert hostcall_command("tail", name, "--raw").stdout.count(b"\n") == 1_000_000
    assert b"cell 1234 has" in hostcall_command("tail", name, "--grep", "density -").stdout
