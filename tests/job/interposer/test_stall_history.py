"""What the companion keeps of a process's stalls."""

import os

from hostcall.facts.stacks import Frame
from hostcall.facts.stalls import HostThread, Stall, Stalls
from hostcall.interposer.companion.stalls.history import History
from hostcall.wire.jobs import stall_file


def look(history, began, seen, line, is_computing=False):
    threads = [HostThread("main", [Frame("train.py", line, "step")])] if line else []
    history.add(
        Stall(began=began, seen=seen, is_idle=True, threads=threads, is_computing=is_computing)
    )


def kept(history):
    return [(each.threads[0].stack[0].line, each.seen, each.until) for each in history.stalls]


def test_only_the_last_few_long_ones_are_kept():
    history = History()
    for began in range(0, 1000, 10):
        look(history, began, began + 1, 7)
        history.end_with_move(began + (2 if began % 20 else 5))
    assert kept(history) == [(7, began + 1, began + 5) for began in (920, 940, 960, 980)]


def test_a_loop_that_polls_is_one_wait_and_a_second_wait_is_another():
    history = History()
    for seen, line in [(1, 7), (4, 7), (4.5, 8), (5, 7), (9, 20), (12, 20)]:
        look(history, 0, seen, line)
    assert kept(history) == [(7, 1, 9), (20, 9, None)]


def test_a_process_that_exits_or_dies_keeps_its_wait():
    history = History()
    look(history, 0, 1, 7), look(history, 0, 5, None), look(history, 0, 6, 7, is_computing=True)
    history.close(6.5, is_last=True)
    assert kept(history) == [(7, 1, 6)] and not history.stalls[0].is_computing


def test_a_write_that_is_cut_short_leaves_the_one_before():
    with open(os.memfd_create("stalls"), "rb") as file:
        assert stall_file.copy(file.fileno()) == b""
        for turn in (1, 2, 3):
            stall_file.write(file.fileno(), turn, stall_file.Content(Stalls(world_size=turn)))
        assert stall_file.decode(stall_file.copy(file.fileno())).stalls.world_size == 3
        os.truncate(file.fileno(), os.fstat(file.fileno()).st_size - 1)
        assert stall_file.decode(stall_file.copy(file.fileno())).stalls.world_size == 2
