"""How long the daemon holds a follower's request."""

import random

import pytest

from hostcall_service.query.pages import shortened


def test_long_waits_that_began_apart_end_together_and_never_late():
    chance = random.Random(1)
    starts = [1000 + chance.uniform(0, 9.9) for _ in range(64)]
    assert [start + shortened(30, start) for start in starts] == pytest.approx([1030] * 64)


def test_a_follower_that_asks_again_at_once_waits_nearly_its_whole_time():
    assert shortened(30, 1030.01) == pytest.approx(29.99)


@pytest.mark.parametrize("seconds", [0, 0.5, 19.9])
def test_a_short_wait_is_as_asked(seconds):
    assert shortened(seconds, 1003.7) == seconds
