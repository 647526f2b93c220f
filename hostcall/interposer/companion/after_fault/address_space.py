"""What the program had at an address: a block of one of its contexts, or memory of the host."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hostcall.facts.accesses import Relation
from hostcall.interposer.companion import suspects
from hostcall.interposer.companion.fault_report import Suspect
from hostcall.system import processes
from hostcall.wire.jobs import notes
from hostcall.wire.layouts import allocation_table, block_history
from hostcall.wire.layouts.allocation_table import AllocationTable, Block
from hostcall.wire.layouts.texts import RawStack

NEAR_NULL = 1 << 20
UNLIKE_A_COUNT = 1 << 40  # from here on, a word of no known type is taken for an address


class Context(NamedTuple):
    """One of the program's, with a copy of its allocation table."""

    job: str
    device: int
    table: AllocationTable


class Known(NamedTuple):
    """A block that is in a context's table, whether live or freed."""

    context: Context
    block: Block

    @property
    def start(self) -> int:
        return self.block.address

    @property
    def end(self) -> int:
        return block_history.end_of(self.block)

    @property
    def kind(self) -> str:
        """As the driver allocated it, or else `pooled`."""
        return allocation_table.KINDS.get(self.context.table.sites[self.block.site].kind, "pooled")

    @property
    def stack(self) -> RawStack:
        table = self.context.table
        return table.texts.stack(table.sites[self.block.site].stack)

    @property
    def is_segment(self) -> bool:
        """Whether a framework's pool has taken it, to give out parts of it."""
        return self.context.table.sites[self.block.site].owner == allocation_table.POOL

    def overlaps(self, span: range) -> bool:
        return self.start < span.stop and span.start < self.end

    def is_freed(self, when: float = math.inf) -> bool:
        return block_history.is_freed(self.block, when)


class Meaning(NamedTuple):
    """What an address stood for."""

    relation: Relation
    known: Known | None = None
    successor: Known | None = None  # which has the place of a freed block now

    def noted(self) -> notes.TableBlock | None:
        if not self.known:
            return None
        context, block = self.known
        noted = notes.TableBlock(context.job, block.address, block.size, block.time, block.site)
        if self.relation == "freed":
            noted.freed_at, noted.freed_by = block.freed_at, block.freed_by
        if self.successor and self.successor.context is context:
            noted.reused_by = self.successor.block.site
        return noted


class AddressSpace:
    """As it was when the fault was reported, before the program could unwind."""

    def __init__(self, device: int, contexts: Sequence[Context], host: Sequence[range]) -> None:
        """`device` is the GPU that has failed, and `host` has the mappings of the host's memory."""
        self._device = device
        self._contexts = contexts
        self._host = host
        self._holders: dict[int, list[Known]] = {}

    def host_mapping(self, address: int) -> range | None:
        return next((each for each in self._host if address in each), None)

    def overlapping(self, span: range) -> list[Known]:
        return [
            Known(context, block)
            for context in self._contexts
            for block in block_history.overlapping(context.table, span.start, span.stop)
        ]

    def is_on_another_gpu(self, known: Known) -> bool:
        return known.context.device != self._device and known.kind not in ("pinned", "managed")

    def look_up(self, addresses: Iterable[int]) -> None:
        """Saves `meaning` a pass through the tables for each of these."""
        new: dict[int, list[Known]] = {each: [] for each in {*addresses} - self._holders.keys()}
        for context in self._contexts:
            for address, blocks in block_history.holders(context.table, new).items():
                new[address] += (Known(context, block) for block in blocks)
        self._holders |= new

    def meaning(self, address: int, launch: Suspect | None = None) -> Meaning:
        """For that launch, or else now. A block that was freed after the launch was made is not
        freed for it, since a pool and cudaFreeAsync rightly take it back in the stream's order."""
        if address not in self._holders:
            self.look_up([address])
        holders = self._holders[address]
        given, run = (launch.defined_at, launch.time) if launch else (math.inf, math.inf)
        then, at_run = _held_at(holders, given), _held_at(holders, run)
        is_replayed = given < run
        if is_replayed and (kept := _kept_for_graph(holders, then, run)):
            return Meaning("inside", kept)
        known = then or at_run
        if then and then != at_run and (then.is_segment or then.is_freed(given)):
            # Another block has had the address since the capture, so the one that the graph was
            # given has been freed, too long ago for the table to remember.
            return Meaning("freed", then if then.is_segment and then.is_freed(run) else None)
        if known and known.is_freed(run):
            # The host can be given the addresses that CUDA has let go of.
            if known.is_freed(given) and address != known.start and self.host_mapping(address):
                return Meaning("host")
            live = (each for each in holders if not each.is_freed() and not each.is_segment)
            return Meaning("freed", known, next(live, None))
        if known:
            return Meaning("inside", known)
        if self.host_mapping(address):
            return Meaning("host")
        return Meaning("null" if address < NEAR_NULL else "unknown")


def now(device: int, pid: int) -> AddressSpace:
    tables = suspects.with_tables()
    contexts = [Context(job.core.id, job.device.index, table) for job, table in tables]
    return AddressSpace(device, contexts, _host_mappings(pid))


def _host_mappings(pid: int) -> list[range]:
    """CUDA reserves device memory's addresses with no access, and maps managed memory from /dev."""
    readable = (each for each in processes.mappings(pid) if each.is_readable)
    return [each.span for each in readable if not each.path.startswith(b"/dev/nvidia")]


def _held_at(holders: Sequence[Known], when: float) -> Known | None:
    """Each context's table has its own answer, and the newest holds."""
    found = []
    for context in {each.context for each in holders}:
        blocks = [each.block for each in holders if each.context is context]
        if block := block_history.held_at(context.table, blocks, when):
            found.append(Known(context, block))
    return max(found, key=lambda each: each.block.time, default=None)


def _kept_for_graph(holders: Sequence[Known], captured: Known | None, run: float) -> Known | None:
    """The block, if a replay may use its address although it has been freed since the capture."""
    for each in sorted(holders, key=lambda each: -each.block.time):
        is_there = not each.is_freed(run)
        if each.kind == "graph" and not each.is_segment:  # the graph's own nodes allocate it
            return each
        if each.kind == "graph" and is_there:  # the pool keeps it for the graph's tensors
            return captured if captured and captured.block.time >= each.block.time else each
        if each.kind == "virtual" and is_there and captured and captured.kind == "virtual":
            return None if each == captured else each  # other memory has been mapped in its place
    return None
