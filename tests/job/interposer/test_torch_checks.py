"""The bounds in the arguments of torch's kernels. The launches are those that have failed in
programs/frameworks/with_bad_values.py, with torch 2.11 on an H100."""

import json
import random

import pytest

from fake_driver.paths import IMAGES
from hostcall.interposer.companion.after_fault.torch_checks import checks
from hostcall.interposer.companion.fault_report import Suspect
from hostcall.postmortem.rerun.plan import Setup

LAUNCHES = [*map(json.loads, (IMAGES / "torch-2.11-asserts.jsonl").read_text().splitlines())]
pytestmark = pytest.mark.parametrize("launch", LAUNCHES, ids=range(len(LAUNCHES)))


def checks_of(launch, change=list, condition=None):
    arguments = change([*map(bytes.fromhex, launch["arguments"])])
    setup = Setup(tuple(launch["grid"]), (1, 1, 1), (0, 0, 0), False, 0)
    symbol, offsets = launch["symbol"].encode(), launch["offsets"]
    suspect = Suspect(1, symbol, 0, 0, arguments, 0, offsets, setup=setup)
    return checks(suspect, condition or launch["condition"])


def test_the_elements_and_their_bound(launch):
    _, view, bounds = checks_of(launch)[-1]
    assert view.simplified().shape == ((4,) if "SmallIndex" in launch["symbol"] else (8 * 64,))
    assert bounds.greatest == (1 if "binary_cross_entropy" in launch["symbol"] else 999)
    assert bounds.least == (-1000 if "index_elementwise" in launch["symbol"] else 0)
    assert bounds.ignored == (-100 if "nll_loss" in launch["symbol"] else None)


def test_another_condition_or_other_arguments_have_no_check(launch):
    assert not checks_of(launch, condition="something else")
    assert not checks_of(launch, lambda given: [*given, bytes(8)])
    assert not checks_of(
        launch, lambda given: [each[:-3] if len(each) < 9 else each for each in given]
    )


def test_bytes_that_are_damaged_raise_nothing(launch):
    chance = random.Random(0)

    def damaged(given):
        return [
            bytes(b if chance.random() < 0.99 else chance.randrange(256) for b in e) for e in given
        ]

    for _ in range(50):
        assert all(each.view.count > 0 for each in checks_of(launch, damaged))
