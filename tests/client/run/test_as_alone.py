"""Each program of a table runs plainly and under `run`, and must behave alike: the same status, the
same bytes of output, and the same signals, which it prints as it gets them."""

import contextlib

import pytest

from as_alone import output, signals, starting  # noqa: F401 (they fill the table)
from as_alone.table import TABLE, Way


@pytest.mark.parametrize("name", TABLE)
def test_a_program_behaves_as_it_does_alone(request, name):
    function, expected = TABLE[name]
    for is_watched in (False, True):
        with contextlib.ExitStack() as stack:
            seen = function(Way(request, stack, is_watched))
            assert seen == expected, "under run" if is_watched else "plainly"
