"""From a line in torch.compile's copy of a Triton function to the user's."""

import pytest

from hostcall.source_files.copies import Line, key, original
from support import line_of

USERS = '''
def make():
    @triton.jit
    def helper(at):
        """A docstring
        of two lines."""
        return tl.load(at)  # the load

    @triton.autotune([], key=[])
    @triton.jit
    def kernel(table, rows):
        at = table + \\
            rows
        helper(at)  # the call
'''
COPY = '''
@triton_heuristics.user_autotune(
    custom_kernel=True,
)
@triton.jit
def kernel_0(table, rows):
    at = table +         rows
    helper(at)  # the call

@triton.jit
def helper(at):
    """A docstring
    of two lines."""
    return tl.load(at)  # the load
'''


@pytest.fixture
def led_back(tmp_path):
    """Takes the text of each of the user's files, and gives the original of the marked line."""

    def run(mark, *texts, copy=COPY):
        (copied := tmp_path / "cabc.py").write_text(copy)
        files = [tmp_path / f"{number}.py" for number in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_text(text)
        starts = {key("helper"): 3, key("kernel"): 9}
        line = Line(str(copied), line_of(copied, mark))
        return original(line, lambda name: [Line(str(file), starts[name]) for file in files])

    return run


@pytest.mark.parametrize("mark", ["the load", "the call"])
def test_a_kernel_and_what_it_calls(led_back, tmp_path, mark):
    found = led_back(mark, USERS.replace("at", "other"), USERS)
    assert found == (str(tmp_path / "1.py"), line_of(tmp_path / "1.py", mark))


@pytest.mark.parametrize(
    "texts",
    [[], [USERS, USERS], [f"\n{USERS}"], [USERS.replace("load", "store")], [f"{USERS}("]],
    ids=["unknown", "twice", "moved", "changed", "broken"],
)
def test_with_any_doubt_it_stays_in_the_copy(led_back, texts):
    assert led_back("the load", *texts) is None


def test_the_users_own_file_is_no_copy(led_back):
    assert led_back("the load", USERS, copy=USERS) is None
