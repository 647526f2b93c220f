"""Reading core dumps. tests/job/interposer/test_real_faults.py has those of a real driver."""

import contextlib
import itertools
import random

import pytest

from fake_driver import dump_files
from fake_driver.dump_files import ASSERT, BARRIER, ENTRY, ILLEGAL_ADDRESS, STORE, Warp, dump_of
from hostcall.instrument.elf import BadImage
from hostcall.postmortem import findings
from hostcall.postmortem.dump import Dump
from hostcall.wire.jobs import notes

AT_STORE, AT_BARRIER = map(dump_files.address_of, (STORE, BARRIER))
THROUGH_THE_LIBRARY = [
    "/usr/include/library.h:1 in put",
    "/usr/include/library.h:2 in put_far",
    "/project/kernels.cu:3 in first",
]


def fault_in(content, status=700):
    return findings.of_fault(Dump(content), status)[:2]


def test_a_fault_has_its_thread_and_its_lines_through_inlined_calls():
    note, status = fault_in(dump_of(Warp(0, 0, AT_BARRIER), Warp(3, 70, AT_STORE, ILLEGAL_ADDRESS)))
    assert (note.kernel, note.thread, status) == ("first", ((3, 0, 0), (70, 0, 0)), 700)
    assert [*map(str, note.frames)] == THROUGH_THE_LIBRARY and not note.trouble
    assert note.shape == ((4, 1, 1), (128, 1, 1))


def test_a_store_whose_grid_has_ended_has_no_thread():
    note, _ = fault_in(dump_of(ended_at=AT_STORE))
    assert (note.kernel, note.thread, len(note.frames)) == ("first", None, 3)


def test_a_trap_is_at_the_instruction_before_its_thread():
    note, _ = fault_in(dump_of(Warp(1, 5, AT_BARRIER, trapped=True)))
    assert (note.exception, str(note.frames[0])) == ("a trap", "/project/kernels.cu:2 in first")


def test_with_no_line_table_there_is_a_function_and_an_offset():
    note, _ = fault_in(dump_of(ended_at=ENTRY + 0x40, image="nvcc12.cubin"))
    assert [*map(str, note.frames)] == ["+0x40 in first"] and "-lineinfo" in note.trouble


def test_errors_that_a_dump_changes_are_changed_back():
    assert fault_in(dump_of(Warp(0, 0, AT_STORE, ASSERT)), 719)[1] == 710
    assert fault_in(dump_of(Warp(0, 0, 1 << 40, exception=4)), 715)[1] == 700
    assert fault_in(dump_of(Warp(0, 0, AT_STORE, exception=4)), 715)[1] == 715


def test_stopped_warps_are_grouped_by_the_users_line():
    # Those that wait in a barrier stand at their next use of memory.
    waiting = [Warp(2, 32 * warp, AT_STORE) for warp in (0, 2, 3)]
    [groups] = findings.of_stop(Dump(dump_of(*waiting, Warp(2, 33, ENTRY)))).values()
    assert [(each.frames[-1].line, each.samples) for each in groups] == [
        (1, [(2, 1)]),
        (2, [(2, 0), (2, 2), (2, 3)]),
    ]


@pytest.mark.parametrize(
    ("content", "why"),
    [(dump_of(ended_at=AT_STORE)[:-1], "cut short"), (b"\x1f\x8b" + bytes(99), "unknown format")],
    ids=["short", "unknown"],
)
def test_a_dump_that_cannot_be_read_says_why(content, why):
    with pytest.raises(BadImage, match=why):
        fault_in(content)


def test_a_damaged_dump_is_refused_or_gives_notes_that_the_daemon_takes():
    whole = dump_of(Warp(0, 0, AT_BARRIER), Warp(3, 70, AT_STORE, ILLEGAL_ADDRESS))
    lines = whole.index(b"/usr/include")
    rng, refused, with_other_lines = random.Random(15), 0, 0
    for _ in range(4000):
        data = bytearray(whole)
        start, size = rng.choice(
            [(0, 200), (0, len(data)), (lines - 30, 200), (len(data) - 1300, 1300)]
        )
        for _ in range(rng.choice([1, 3, 30])):
            data[start + rng.randrange(size)] = rng.choice([0, 0xFF, 0x90, rng.randrange(256)])
        refused += 1
        with contextlib.suppress(BadImage):
            note, _ = fault_in(bytes(data))
            for each in (note, *itertools.chain(*findings.of_stop(Dump(bytes(data))).values())):
                assert notes.decode(notes.encode(each)) == each
            refused -= 1
            with_other_lines += [*map(str, note.frames)] != THROUGH_THE_LIBRARY
    assert 100 < refused < 3000 and with_other_lines > 100


def test_two_devices_whose_grids_have_the_same_id():
    for device in (0, 1):
        warps = (
            Warp(0, 0, ENTRY, device=1 - device),
            Warp(1, 5, AT_STORE, ILLEGAL_ADDRESS, device=device),
        )
        dump = Dump(dump_of(*warps, contexts=(70, 71)))
        found = findings.of_fault(dump, 700)
        assert (found.context, found.note.shape[0]) == (70 + device, (4 + device, 1, 1))
        assert {*findings.of_stop(dump)} == {70, 71}


def test_every_exception_of_the_debuggers_header_has_a_name():
    for number in range(17, 37):
        note = findings.of_fault(Dump(dump_of(Warp(0, 0, ENTRY, number))), 700).note
        assert str(number) not in note.exception
