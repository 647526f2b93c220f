"""Running a fault's candidates again, on a GPU."""

import importlib.util

import pytest

from real_programs import NATIVE, built, python
from support import PROGRAMS, line_of, needs, under_run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

RIVALS = PROGRAMS / "cuda/rivals.cu"
CHOSEN = "only this one gave the same fault"


@pytest.fixture(scope="module")
def rivals(tmp_path_factory):
    return built(tmp_path_factory.mktemp("rivals"), RIVALS, NATIVE)


@pytest.mark.parametrize(("kind", "status"), [("stray", 700), ("trap", 719), ("cooperative", 700)])
def test_the_launch_whose_memory_makes_it_fail_is_named(client, rivals, kind, status):
    out, err, name = under_run(rivals, kind)
    [error] = client.errors(name)
    assert (error.certain, error.launch_number, int(out.split()[0])) == (True, 2, status), err
    assert CHOSEN in " ".join(err.split()) and error.arguments and len(client.ps(name)) == 1


@pytest.mark.alone  # another process's fault can keep the driver busy for too long
def test_an_assert_is_named_and_told_once(client, rivals):
    out, err, name = under_run(rivals, "check")
    [error] = client.errors(name)
    assert (error.launch_number, error.count, out.split()[0]) == (2, 1, "710"), err
    assert (out + err).count("Assertion `") <= 1


@pytest.mark.parametrize(
    ("kind", "flags", "said"),
    [
        ("twice", [], "launches 2 and 3 gave the same fault"),
        ("pool", [], "launch 3 could not be run again: it is given memory that cannot be read"),
        ("stray", ["--no-replay"], "one of 3 launches"),
    ],
)
def test_with_no_proof_there_are_candidates(client, rivals, kind, flags, said):
    _, err, name = under_run(rivals, kind, flags=flags)
    [error] = client.errors(name)
    assert [each.launch_number for each in error.candidates] == [1, 2, 3], err
    assert said in " ".join(err.split()) and ("run again" in err) == (not flags), err


@pytest.mark.parametrize("framework", ["triton", "cupy"])
def test_beside_torchs_kernels_and_cublas(client, framework):
    command = python("frameworks/with_busy_streams.py", "torch")
    needs(importlib.util.find_spec(framework), framework)
    _, err, name = under_run(*command, framework, status=1)
    [error] = client.errors(name)
    assert (error.certain, error.kernel) == (True, "gather"), err
    assert line_of(command[1], "the culprit") in [frame.line for frame in error.stack]
    assert CHOSEN in " ".join(err.split())
