"""Calls that the real driver refuses, from CUDA's runtime and from the frameworks."""

import pytest

from real_programs import NATIVE, built, python
from support import PROGRAMS, line_of, under_run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

REFUSALS, FRAMEWORKS = PROGRAMS / "cuda/refusals.cu", PROGRAMS / "frameworks/with_refusals.py"
SAID = {
    "grid": "gridDim.y is 131,072, and the limit is 65,535",
    "empty": "gridDim.x is 0",
    "block": "2,048 threads (64x32x1), and the limit is 1,024",
    "bounds": "launch bounds set a limit of 128",
    "registers": "and the limit of 65,536 registers has room for",
    "opt-in": "the kernel's limit is 49,152",
    "shared": "300,000 bytes of dynamic shared memory, and this GPU's limit is",
    "cooperative": "a cooperative launch has 50,000 blocks, and the limit is",
    "large cluster": "a cluster has 16 blocks, and the limit is 8",
    "uneven cluster": "must be a multiple of the cluster's 3",
    "captured": "gridDim.z is 70,000",
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return built(tmp_path_factory.mktemp("refusals"), REFUSALS, NATIVE, "-g")


def test_launches_that_nobody_checks(client, program):
    _, err, name = under_run(program, "launches", flags=["--check"], status=1)
    found = {row.line: row.message for row in client.errors(name)}
    said = {case: found.get(line_of(REFUSALS, f"// {case}"), "") for case in SAID}
    assert not {case: text for case, text in said.items() if SAID[case] not in text}, err
    why = client.why(name)
    assert (why.cause, why.kernel, len(found)) == ("refused_launch", "plain", len(SAID)), err


@pytest.mark.parametrize(
    ("argument", "status", "cause", "line"),
    [
        ("fork", 0, "forked", "// starts"),
        ("memset", 1, "driver_error", "// memset"),
        ("probes", 3, None, None),
    ],
)
def test_other_failed_calls(client, program, argument, status, cause, line):
    _, err, name = under_run(program, argument, status=status)
    why = client.why(name)
    assert why.cause == cause, err
    assert not line or why.source[0].line == line_of(REFUSALS, line), err


@pytest.mark.parametrize(("argument", "role"), [("memset", "destination"), ("long", "source")])
def test_a_copy_that_is_longer_than_its_block(client, program, argument, role):
    _, err, name = under_run(program, argument, status=1)
    assert f"past the end of its {role}, a block of 400 B" in client.why(name).verdict, err
    assert f"allocated at {REFUSALS}:{line_of(REFUSALS, '// allocates')}" in err, err


def test_a_program_that_was_built_for_another_gpu(client, tmp_path):
    program = built(tmp_path, REFUSALS, "-gencode=arch=compute_75,code=sm_75", "-g")
    _, err, name = under_run(program, "none", flags=["--check"], status=1)
    why = client.why(name)
    assert why.cause == "no_kernel_image" and "-arch=sm_" in why.next, err
    assert "it was built only for sm_75" in why.evidence, err


@pytest.mark.parametrize("case", ["cupy", "torch", "numba", "triton", "fork_cupy", "fork_torch"])
def test_a_framework_that_raises(client, case):
    command = python("frameworks/with_refusals.py", case.removeprefix("fork_"))
    _, err, name = under_run(*command, case, status=1)
    why, is_fork = client.why(name), case.startswith("fork_")
    assert why.cause == ("forked" if is_fork else "refused_launch"), err
    line = line_of(FRAMEWORKS, f"# {case} {'starts' if is_fork else 'launches'}")
    assert why.source[0].line == line and (is_fork or "gridDim.y is 70,000" in why.verdict), err


def test_autotuners_and_forked_loaders_have_no_error(client):
    _, err, name = under_run(*python("frameworks/with_refusals.py", "triton"), "healthy")
    assert not client.errors(name) and {job.backend for job in client.ps(name)} == {"cuda"}, err
