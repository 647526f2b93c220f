"""Running a fault's candidates again, on the fake driver."""

import textwrap

import pytest

from support import line_of, under_run

# A kernel's script lies in the device's memory, so the second process must have a copy there.
# `busy` leaves a stream unfinished, with a launch that follows `again` when it is run again.
START = """start(); first, second = kernels()
def script(text, allocate="cuMemAlloc_v2"):
    block = get(allocate, ctypes.c_size_t(256), None)
    ctypes.memmove(block, text.encode() + bytes(1), len(text) + 1)
    return block
def run(block, kernel=first):
    launch(kernel, stream=get("cuStreamCreate", 0), given=[block])
def busy(again="", kernel=first, **how):
    run(block := script("hang", **how), kernel)
    ctypes.memmove(block, again.encode() + bytes(1), len(again) + 1)
"""
STRAY = "stray 7000000 1"


@pytest.fixture
def failing(fake, client, monkeypatch, tmp_path):
    """Runs a program that ends in a fault. Returns the error, the screen and the handles taken."""
    monkeypatch.setenv("FAKE_PARAMETERS", "8")
    monkeypatch.setenv("FAKE_SCRIPT_IS_PARAMETER", "1")
    monkeypatch.setenv("FAKE_HANDLES", str(handles := tmp_path / "handles"))
    handles.touch()

    def run(code, *flags, printed="700\n"):
        program = fake(f"{START}{textwrap.dedent(code)}\nprint(wait())", tmp_path / "program.py")
        out, err, name = under_run(*program, flags=flags)
        [error] = client.errors(name)
        assert out == printed and len(client.ps(name)) == 1, err
        return error, " ".join(err.split()), len(handles.read_text().split())

    return run


def numbers(error):
    return [each.launch_number for each in error.candidates]


def test_the_one_that_fails_again_is_named_with_its_arguments(failing, tmp_path):
    code = f"script('unused'), busy('print again'), busy()\nrun(script('{STRAY}'), second)  # it"
    error, screen, handles = failing(code)
    assert (error.certain, error.launch_number, error.kernel) == (True, 3, "shop::second<int>")
    assert line_of(tmp_path / "program.py", "# it") in [frame.line for frame in error.stack]
    assert [each.relation for each in error.arguments] == ["inside"]
    assert "3 launches could have been the one" in screen and handles == 3


def test_of_two_that_fail_alike_neither_is_named(failing):
    error, screen, _ = failing(f"busy('{STRAY}'), busy(), run(script('{STRAY}'))")
    assert (error.certain, numbers(error)) == (False, [1, 2, 3])
    assert "launches 1 and 3 gave the same fault, and launch 2 gave no fault" in screen


def test_a_graph_is_one_candidate(failing):
    code = """
    busy(); stream = get("cuStreamCreate", 0)
    graph = graph_of(stream, (first, "", script("")), (second, "", script("fail 719")))
    driver.cuGraphLaunch(graph, stream)"""
    error, screen, _ = failing(code, printed="719\n")
    assert [(each.launch_number, each.kernels) for each in error.candidates] == [(2, 2)]
    assert "in a replay of a graph" in screen and "only this one gave the same fault" in screen


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ("busy('stray 8000000 1')", "launch 1 gave a different fault"),
        ("busy('fail 719')", "launch 1 gave a different fault"),
        ("busy('assert no')", "launch 1 gave a different fault"),
        ("busy(allocate='cuMemAllocManaged')", "launch 1 could not be run again: it is given managed"),
        ("busy(allocate='cuMemHostAlloc')", "it is given memory of the host"),
        ("busy(allocate='cuMemAllocAsync')", "memory that cannot be read after a fault"),
        ("busy(kernel=kernels(image('nvcc13-variables.cubin'))[0])", "its module has a variable"),
    ],
)  # fmt: skip
def test_none_is_named_while_another_is_not_ruled_out(failing, other, said):
    error, screen, _ = failing(f"{other}, run(script('{STRAY}'))")
    assert (error.certain, numbers(error)) == (False, [1, 2])
    assert "launch 2 gave the same fault" in screen and said in screen
    assert "Assertion" not in screen


def test_a_candidate_that_hangs_is_given_up_and_the_program_does_not_wait_for_that(failing):
    code = f"""
    import time
    busy('hang'); began = time.monotonic(); run(script('{STRAY}'))
    wait(); print(time.monotonic() - began < 3)"""
    error, screen, _ = failing(code, printed="True\n700\n")
    assert numbers(error) == [1, 2] and "launch 2 gave the same fault" in screen
    assert "launch 1 could not be run again: it took too long" in screen


def test_with_no_gpu_for_a_second_process_the_screen_says_so(failing, monkeypatch):
    monkeypatch.setenv("FAKE_EXCLUSIVE", "1")
    error, screen, _ = failing(f"busy(), run(script('{STRAY}'))")
    assert numbers(error) == [1, 2] and "cannot use the GPU: cuInit failed" in screen


def test_a_choice_that_comes_after_the_program_has_its_error_is_stored(failing):
    error, _, _ = failing(f"busy('sleep 2000'), run(script('{STRAY}'))")
    assert (error.launch_number, len(error.arguments)) == (2, 1)


@pytest.mark.parametrize("why", ["--no-replay", "FAKE_MPS", "one candidate"])
def test_no_handle_is_taken_and_nothing_is_run(failing, monkeypatch, why):
    monkeypatch.setenv(why if why == "FAKE_MPS" else "UNUSED", "1")
    code = "busy(), " * (why != "one candidate") + f"run(script('{STRAY}'))"
    error, screen, handles = failing(code, *[why] * (why == "--no-replay"))
    assert (error.certain, handles) == (why == "one candidate", 0) and "run again" not in screen
