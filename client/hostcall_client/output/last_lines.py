"""The last N lines of output, for `tail -n`, for `top` and for a trace."""

import collections
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator

from hostcall_client.output.job_reader import JobReader
from hostcall_client.output.lines import Item, Line
from hostcall_client.output.scratch import Queue, Scratch

SMALL_MEMORY = 16 << 20
_LEAST_CALLS = 4096  # in a reading after the first
_MOST_GROWTH = 16  # from one reading to the next


class LastLines:
    """The last `most` lines of `items`, with the gaps among and just before them.

    It reads all the items at once. What does not fit in `memory` bytes waits in `scratch`.
    """

    def __init__(self, items: Iterable[Item], most: int, scratch: Scratch, memory: int) -> None:
        kept = self._kept = Queue[Item](scratch, memory)
        count = 0
        for item in items:
            kept.append(item)
            count += isinstance(item, Line)
            while count > most:
                count -= isinstance(kept.pop(), Line)
        self.count = count  # of the lines that it has kept

    def __iter__(self) -> Iterator[Item]:
        return self._kept.drain()


def read(
    open_readers: Callable[[int], list[JobReader]],
    most: int,
    scratch: Scratch,
    *,
    memory: int = SMALL_MEMORY,
    most_calls: int = sys.maxsize,
    following: bool = False,
    combine: Callable[[list[Iterator[Item]]], Iterable[Item]] = itertools.chain.from_iterable,
) -> tuple[LastLines, list[JobReader]]:
    """Finds the last `most` lines of some jobs, and returns them with the readers that did so.

    The daemon counts printf calls, but a line may take many calls and a filter may pass few. So
    `open_readers` is asked for ever more of the last calls, up to `most_calls`, until each job has
    given enough lines or all that it has. `combine` makes one stream of the jobs' lines.
    """
    calls = most
    while True:
        readers = open_readers(calls)
        found = collections.Counter[JobReader]()
        streams = [_counting(reader, following, found) for reader in readers]
        last = LastLines(combine(streams), most, scratch, memory)
        fewest = min((found[reader] for reader in readers if not reader.from_start), default=most)
        if fewest >= most or calls >= most_calls:
            return last, readers
        growth = min(2 * most // fewest, _MOST_GROWTH) if fewest else _MOST_GROWTH
        calls = min(max(calls * growth, _LEAST_CALLS), most_calls)


def _counting(
    reader: JobReader, following: bool, found: collections.Counter[JobReader]
) -> Iterator[Item]:
    for item in reader.stored_lines(following):
        found[reader] += isinstance(item, Line)
        yield item
