"""A fault's address and its launch's arguments with no flag, on a GPU."""

import importlib.util

import pytest

from hostcall.facts.stacks import users_frame
from real_programs import NATIVE, built, python
from support import PROGRAMS, line_of, needs, under_run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

ACCESSES = PROGRAMS / "cuda/accesses.cu"
SCRIPT = PROGRAMS / "frameworks/with_bad_pointers.py"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return built(tmp_path_factory.mktemp("accesses"), ACCESSES, NATIVE, "-g")


@pytest.fixture
def failing(client):
    """Runs a program that fails, and returns what `why` says. A failed test shows the screen."""

    def run(*command):
        _, err, name = under_run(*command, status=1)
        why = client.why(name)
        print(err[-3000:])
        assert why.verdict in err and why.launch_number and "run it again" not in why.next
        return why

    return run


def with_torch(way):
    return *python("frameworks/with_bad_pointers.py", "torch"), way


def line(stack):
    return stack and users_frame(stack).line


def test_a_host_pointer_is_named_and_so_is_the_wrappers_caller(failing):
    why = failing(*with_torch("host"))
    palette, out, gain = why.arguments
    assert (palette.index, palette.name, palette.relation) == (2, "palette", "host")
    assert (why.address.relation, why.address.access) == ("host", "read")
    assert line(out.block.stack) == line_of(SCRIPT, "# the output") and gain.value == 0.1
    wanted = {line_of(SCRIPT, "# the wrapper"), line_of(SCRIPT, "# the caller")}
    assert wanted <= {each.line for each in why.source} and "`palette`" in why.verdict


def test_a_program_with_a_job_of_its_own_gets_its_arguments(daemon):
    _, err, _ = under_run(*with_torch("attached"), status=1)
    assert "argument 2 (`palette`) is null" in err and "(`gain`) is 0.5" in err, err


def test_a_view_that_is_not_aligned(failing):
    why = failing(*with_torch("view"))
    view = why.arguments[0]
    assert (why.cause, view.name, view.offset, view.flaw) == (
        "misaligned_address",
        "in",
        4,
        "misaligned",
    )
    assert line(view.block.stack) == line_of(SCRIPT, "# the whole")
    assert why.address.exact and why.address.relation == "inside" and why.address.offset % 16 == 4


def test_a_graph_that_reads_a_freed_tensor(failing):
    why = failing(*with_torch("graph"))
    assert "neg" in why.kernel and line(why.stack) == line_of(SCRIPT, "# the replay")
    assert (why.address.relation, why.arguments[0].relation) == ("freed", "freed")
    assert line(why.address.block.stack) == line_of(SCRIPT, "# the table")
    assert line(why.address.block.freed_stack) == line_of(SCRIPT, "# let go")
    assert not any(each.flaw for each in why.arguments[1:])  # its output is in the graph's pool


def test_tritons_arguments_keep_their_names_when_some_are_left_out(failing):
    needs(importlib.util.find_spec("triton"), "triton")
    why = failing(*with_torch("triton"))
    found = sorted((each.index, each.name, each.type, each.relation) for each in why.arguments)
    assert found == [
        (1, "table", "*fp32", "inside"),
        (4, "rows", "*i64", "inside"),
        (5, "count", "i32", None),
    ]
    assert why.arguments[-1].value == 7 and why.address.access == "write"


@pytest.mark.parametrize("way", ["eager", "graph"])
def test_a_stray_load_late_in_a_fast_loop(client, way):
    command = python("frameworks/with_a_late_stray_load.py", "triton")
    _, err, name = under_run(*command, way, status=1)
    [error] = client.errors(name)
    assert line_of(command[1], "# the step") in [frame.line for frame in error.stack], err
    fetches = [row.launch_number for row in client.launches(name, n=1000, kernel="fetch")]
    assert error.launch_number == fetches[1 + 700], err


def test_the_arguments_of_a_failed_assert(failing):
    why = failing(*with_torch("index"))
    lines = {line(each.block.stack) for each in why.arguments if each.block}
    assert why.cause == "assert" and why.address is None and line_of(SCRIPT, "# the index") in lines


def test_deep_recursion_is_a_stack_overflow(failing, program):
    why = failing(program, "recursion")
    assert why.cause == "stack_overflow" and "cudaLimitStackSize" in why.next
    assert "1,024 bytes" in why.verdict and ("depth", 2000) in [
        (a.name, a.value) for a in why.arguments
    ]


def test_an_overrun_of_shared_memory(failing, program):
    why = failing(program, "shared")
    assert (
        why.verdict.startswith("an overrun of shared memory in stage")
        and "256 bytes" in why.verdict
    )


@pytest.mark.parametrize(
    ("kind", "relation", "access"),
    [("null", "null", "atomic"), ("freed", "freed", "write"), ("overrun", "past_end", "write")],
)
def test_what_was_at_the_address(failing, program, kind, relation, access):
    why = failing(program, kind)
    assert (why.address.relation, why.address.access) == (relation, access)
    assert why.arguments[0].accessed and why.arguments[0].member == (None if kind == "null" else 8)
    if kind == "freed":
        assert line(why.address.block.freed_stack) == line_of(ACCESSES, "// let go")
