"""Finding the launch number of a record that a kernel wrote.

A record has the device's grid id, which copies also take and which all replays of a graph share. So
the interposer puts a *stamp* before a launch that may write records: a kernel that notes its own id
and the time. The launch has the next id, and a replay is known by the time.
"""

import bisect
from collections.abc import Iterable

import msgspec

_COMPARED = 1000  # characters of a kernel's name, which is cut at different lengths


class Stamp(msgspec.Struct, array_like=True):
    """A row of the reply to GetStamps. A replay has one for each kernel that may write records."""

    number: int
    kernel: str | None
    stream: int
    graph: int  # zero for a plain launch
    grid_id: int
    time: int  # on the device's clock


def is_same_kernel(one: str | None, other: str | None) -> bool:
    return one is not None and other is not None and one[:_COMPARED] == other[:_COMPARED]


class LaunchNumbers:
    """A job's stamps, which are given oldest first. On the CPU backend, ids are numbers already."""

    def __init__(self, stamps: Iterable[Stamp] = (), ids_are_numbers: bool = False) -> None:
        self._ids_are_numbers = ids_are_numbers
        self._plain: dict[int, Stamp] = {}  # by the id of the launch
        self._streams: dict[int, list[list[Stamp]]] = {}  # the rows of each stamp
        self._kernels: dict[int, str | None] = {}  # by number
        self.has_replays = False  # without which no answer depends on the time
        for stamp in stamps:
            self._kernels[stamp.number] = stamp.kernel
            self.has_replays |= bool(stamp.graph)
            if not stamp.graph:
                self._plain[(stamp.grid_id + 1) % 2**32] = stamp
            in_stream = self._streams.setdefault(stamp.stream, [])
            if in_stream and in_stream[-1][0].grid_id == stamp.grid_id:
                in_stream[-1].append(stamp)
            else:
                in_stream.append([stamp])

    def of(self, kernel: str | None, grid_id: int, time: int | None = None) -> int | None:
        """None if it cannot be told. A record of a replay needs its `time`."""
        if self._ids_are_numbers:
            return grid_id
        if plain := self._plain.get(grid_id):
            return plain.number if kernel is None or is_same_kernel(kernel, plain.kernel) else None
        return self._of_replay(kernel, grid_id, time) if time and self.has_replays else None

    def kernel_of(self, grid_id: int, time: int | None = None) -> str | None:
        """For a record whose site has none, as in a function that another file's kernel calls."""
        return self._kernels.get(self.of(None, grid_id, time) or 0)

    def _of_replay(self, kernel: str | None, grid_id: int, time: int) -> int | None:
        possible = []
        for stamps in self._streams.values():
            if at := bisect.bisect_right(stamps, time, key=lambda rows: rows[0].time):
                # A graph takes its ids as it is instantiated. A later id is of a plain launch.
                possible += [
                    row
                    for row in stamps[at - 1]
                    if row.graph
                    and grid_id < row.grid_id
                    and (kernel is None or is_same_kernel(kernel, row.kernel))
                ]
        if len({(row.graph, row.kernel) for row in possible}) != 1:
            return None
        return max(possible, key=lambda row: row.time).number  # one graph's replays never overlap
