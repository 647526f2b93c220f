"""Which argument an assert of torch.compile has checked."""

import pytest

from hostcall.facts.contents import Bounds
from hostcall.interposer.companion.after_fault.inductor_checks import Loaded, check

LOADS = """
    tmp9 = tl.load(in_ptr2 + (x0), xmask)
    tmp0 = tl.load(in_ptr1 + (x1), None, eviction_policy='evict_last')
"""
WRAPS = """
    tmp5 = tl.full([XBLOCK], 50, tl.int32)
    tmp6 = {0} + tmp5
    tmp7 = {0} < 0
    tmp8 = tl.where(tmp7, tmp6, {0})
"""
IGNORES = """
    tmp1 = tl.full([1, 1], -100, tl.int64)
    tmp2 = tmp0 != tmp1
    tmp3 = tl.full([1, 1], 0, tl.int64)
    tmp4 = tl.where(tmp2, tmp0, tmp3)
"""


@pytest.mark.parametrize(
    ("source", "condition", "bounds"),
    [
        (WRAPS.format("tmp0"), "tmp8 < 50", Bounds("index", -50, 49)),
        (WRAPS.format("tmp0"), "tl.broadcast_to(tmp8, [XBLOCK]) < ks0", Bounds("index", -7, 6)),
        (IGNORES + WRAPS.format("tmp4"), "tmp8 < 50", Bounds("label", -50, 49, -100)),
        ("    tmp1 = tmp0.to(tl.int64)", "tmp1 < 50", Bounds("index", 0, 49)),
        ("    tmp1 = tmp0 + tmp9" + WRAPS.format("tmp1"), "tmp8 < 50", None),
        ("    tmp1 = tl.where(tmp9, tmp0, tmp9)", "tmp1 < 50", None),
        (WRAPS.format("tmp0"), "tmp8 < 2*ks0", None),
        (WRAPS.format("tmp0"), "tmp8 < ks1", None),
    ],
)
def test_only_a_value_that_is_checked_as_it_was_loaded(source, condition, bounds):
    lines = (LOADS + source).splitlines()
    found = check(lines, f"index out of bounds: 0 <= {condition}", {"ks0": 7})
    assert found == (bounds and Loaded("in_ptr1", bounds))
