"""How a fault's address and a launch's arguments are told, on invented facts."""

import pytest
from invented import AT, BLOCK, failure, finding_of, job, line

from hostcall.facts.accesses import Address, Argument, DriverReport, Input
from hostcall.facts.contents import Contents
from hostcall.facts.failures import CoreDump, LaunchMatch
from hostcall.facts.stacks import Frame
from hostcall.views import screen

HOST = Argument(index=2, name="idx", type="int*", value=0x5500, relation="host", flaw="host")


def fault(**fields):
    fields = {"cause": "illegal_address", "launch": LaunchMatch(5, line(9))} | fields
    return finding_of(job(failures=[failure("fault", **fields)]))


def page(value, relation, **fields):
    return Address(value=value, exact=False, access="write", relation=relation, **fields)


@pytest.mark.parametrize(
    ("address", "verdict", "evidence"),
    [
        (page(AT + 8192, "past_end", block=BLOCK), "it wrote past the end of a block", "just past the end of a block of 8 KiB"),
        (page(AT + 16384, "past_end", block=BLOCK), "it wrote past the end of a block", "allocated at train.py:3"),
        (page(AT + 16384, "past_end", block=BLOCK), "it wrote past the end of a block", "at least 8 KiB past the end of"),
        (page(AT - 4096, "before_start", block=BLOCK), "it wrote before the start of a block", "just before the start of"),
        (page(0, "null"), "it wrote near null", "in the page at 0x0"),
        (page(AT + 8192, "unknown", candidates=[BLOCK] * 2), "said", "that is also just past the end"),
    ],
)  # fmt: skip
def test_an_address_in_words(address, verdict, evidence):
    shown = screen.worded(fault(address=address))
    assert shown.verdict == f"an illegal address in k: {verdict}" and evidence in str(shown)


def test_a_pointer_is_blamed_unless_the_address_lies_elsewhere():
    unread = screen.worded(fault(arguments=[HOST], report=DriverReport(is_read=False)))
    assert unread.verdict.endswith("argument 2 (`idx`) points to host memory")
    assert "could not read this driver's report" in str(unread) and "GPU" in unread.next
    elsewhere = screen.worded(fault(arguments=[HOST], address=page(0, "null")))
    assert "idx" not in elsewhere.verdict and "(`idx`, int*) is 0x5500, in host" in str(elsewhere)


def test_nothing_private_is_in_the_public_headline():
    found = fault(arguments=[HOST, Argument(index=3, type="int", value=271828)])
    assert "idx" in screen.headline(found) and "argument 3 is 271828" in screen.entry(found)
    assert screen.public_headline(found) == "an illegal address in k: said"
    assert not [each for each in found.evidence if "argument" in each]


def test_up_to_four_of_the_users_lines_are_named_once_each():
    library = Frame("/env/site-packages/torch/ops.py", 1, "call")
    stack = [library, *line(1), library, *line(2), *line(1), *line(3), *line(4), *line(5)]
    places = fault(launch=LaunchMatch(5, stack)).places
    assert [(each.role, each.line) for each in places] == [
        ("launched at", 1),
        *(("called from", number) for number in (2, 3, 4)),
    ]


def test_a_long_list_of_arguments_leaves_the_screen_short():
    many = [Argument(index=n, value=n, relation="unknown" if n % 2 else None) for n in range(99)]
    shown = screen.worded(fault(arguments=many))
    assert len(str(shown).splitlines()) < 12 and "86 more arguments" in str(shown)
    assert shown.arguments == many


@pytest.mark.parametrize(("at", "is_blamed"), [(5000, True), (8001, False)])
def test_a_nan_that_may_be_in_a_blocks_padding_is_not_the_verdict(at, is_blamed):
    read = Input(
        None, Contents(dtype="float32", count=8064, extent="block", nan=1, nan_at=[at]), True
    )
    failed = failure("assert", message="probability tensor contains", inputs=[read])
    shown = screen.worded(finding_of(job(failures=[failed])))
    assert ("have NaN" in shown.verdict) == is_blamed and f"NaN at [{at}]" in str(shown)


@pytest.mark.parametrize(("dtype", "greatest"), [("bool", 1), ("int64", 1), ("int64", 2048)])
def test_a_plain_overrun_is_blamed_on_no_mask_and_no_offset(dtype, greatest):
    given = {"relation": "inside", "block": BLOCK}
    table = Argument(index=1, value=AT, contents=Contents(dtype="float32"), **given)
    held = Contents(dtype=dtype, max=greatest, max_at=[3])
    other = Argument(index=2, value=1 << 40, position=8, contents=held, **given)
    arguments = [table, other, Argument(index=3, value=2048)]
    found = fault(address=page(AT + 8192, "past_end", block=BLOCK), arguments=arguments)
    assert screen.worded(found).verdict.endswith("it wrote past the end of a block")


def test_a_wild_address_is_illegal_whatever_the_dump_calls_it():
    dump = CoreDump("an address outside the block's shared memory", [], None)
    wild = Address(value=0xFE7F_AFF4_9E91_7928, exact=True, access=None)
    assert fault(address=wild, dump=dump).verdict.startswith("an illegal address in k")


def test_the_launcher_that_torch_compile_writes_is_not_the_users_line():
    launch = LaunchMatch(5, [Frame("<string>", 5, "launcher"), *line(9)])
    assert [(each.file, each.line) for each in fault(launch=launch).places] == [("train.py", 9)]
