"""The one decision behind every `--check`."""

import pytest

from hostcall_client.checks import Check


@pytest.mark.parametrize(
    "facts", [{"complete": False}, {"missed": True}, {"running": True}, {"instrumented": False}]
)
def test_what_may_be_unseen_spoils_a_pass_but_not_a_finding(facts):
    assert Check().status() == 0
    assert Check(**facts).status() == 2
    assert Check(**facts, found=True).status() == 1
    assert Check(**facts, allow_empty=True).status() == (0 if "instrumented" in facts else 2)
