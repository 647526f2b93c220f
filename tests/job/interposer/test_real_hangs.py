"""Ranks that hang in NCCL and gloo, on one GPU, with no flag."""

import random
import time

import pytest

from real_programs import python
from support import COMMAND, PROGRAMS, eventually, line_of

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

FILE = PROGRAMS / "frameworks/with_hangs.py"
# The cause, and the odd rank's line.
HANGS = {
    "loader": ("host_stuck", "# the data set"),
    "worker": ("host_stuck", "# the data set"),
    "computes": ("host_stuck", "# the work"),
    "kernel": ("kernel_stuck", "# the kernel"),
    "skips": ("collective_mismatch", "# the loss"),
}


@pytest.fixture
def train(processes):
    def train(backend, ranks, trouble, odd):
        interpreter, file = python("frameworks/with_hangs.py", "torch")
        torchrun = [interpreter, "-m", "torch.distributed.run", "--standalone"]
        command = [*torchrun, f"--nproc-per-node={ranks}", file, backend, trouble, str(odd)]
        run = processes.spawn([*COMMAND, "run", "--name=train", "--", *command])
        assert "ready" in run.stdout.readline(), run.communicate()
        return run

    return train


@pytest.mark.parametrize(
    ("backend", "ranks", "trouble"),
    [
        *(("nccl", 3, trouble) for trouble in HANGS),
        *(("nccl", 2, trouble) for trouble in ("loader", "skips")),
        ("gloo", 3, "loader"),
        ("gloo", 2, "kernel"),
    ],
)
def test_the_odd_rank_while_it_hangs_and_afterwards(train, client, backend, ranks, trouble):
    odd = random.Random(f"{backend} {ranks} {trouble}").randrange(ranks)
    run = train(backend, ranks, trouble, odd)
    eventually(lambda: min(row.age for row in client.where("train")) > 4.5)
    live = client.why("train")
    err = run.communicate(timeout=200)[1]
    cause, text = HANGS[trouble]
    for why in (live, client.why("train")):
        assert (why.kind, why.cause, why.rank) == ("hang", cause, odd), f"{why}\n{err}"
        assert f"with_hangs.py:{line_of(FILE, text)} " in why.verdict, why
        assert {each.rank for each in why.threads} == {*range(ranks)}
    assert f"hostcall: {why.verdict}\n" in err and run.returncode == 1


def test_a_skipped_collective_that_gloo_aborts_for(train, client):
    err = train("gloo", 3, "skips", 2).communicate(timeout=200)[1]
    why = client.why("train")
    assert (why.cause, why.rank) == ("collective_mismatch", 2), err
    assert f"left out all_reduce at {FILE}:{line_of(FILE, '# the loss')} " in why.verdict


@pytest.mark.parametrize(
    ("backend", "trouble"),
    [("nccl", "killed"), ("gloo", "killed"), ("nccl", "raises"), ("nccl", "pause_and_error")],
)
def test_a_rank_that_dies_is_named_and_the_others_are_not(train, client, backend, trouble):
    err = train(backend, 3, trouble, 1).communicate(timeout=200)[1]
    why = client.why("train")
    assert (why.rank, why.cause) == (1, None) and "consequence" in str(why), err
    assert why.kind != "hang" or trouble == "killed", err
    assert trouble == "killed" or why.stack[0].line == line_of(FILE, "# the error")


def test_a_long_checkpoint_leaves_no_verdict(train, client):
    run = train("nccl", 3, "checkpoint", 0)
    time.sleep(6)
    assert client.why("train").rank == 0  # which is who the others wait for
    err = run.communicate(timeout=200)[1]
    assert run.returncode == 0 and client.why("train").kind == "none" and "next:" not in err, err
