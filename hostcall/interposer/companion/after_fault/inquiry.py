"""The steps of finding out about a fault. The daemon alone decides which launch has failed."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import msgspec

from hostcall import _native
from hostcall.driver import Driver
from hostcall.facts.accesses import Address, DriverReport
from hostcall.facts.failures import KernelFailure
from hostcall.facts.run import Run
from hostcall.facts.stacks import Frame, is_library
from hostcall.interposer.companion.after_fault import addresses, signatures
from hostcall.interposer.companion.after_fault.address_space import AddressSpace
from hostcall.interposer.companion.after_fault.addresses import Location
from hostcall.interposer.companion.after_fault.arguments import Arguments
from hostcall.interposer.companion.fault_report import Access, FaultReport, Suspect
from hostcall.source_files import copies, declarations
from hostcall.source_files.declarations import Declaration
from hostcall.source_files.quoting import Sources
from hostcall.wire.jobs import notes
from hostcall.wording.text import decode

_MOST_DECLARED_BYTES = 1 << 18  # of the kernels that have one name
_MOST_FILES = 4

T = TypeVar("T")


class Inquiry:
    """Into the fault of one context."""

    def __init__(
        self,
        report: FaultReport,
        space: AddressSpace,
        cause: str,
        instruction: notes.Instruction | None,
        driver: Driver,
        write: Callable[[notes.Note], None],
        is_shared: Callable[[], bool],
    ) -> None:
        """If the context `is_shared`, the failure goes to the program's own job, which learns of it
        only later."""
        self.cause = cause
        self._driver = driver
        self._write = write
        self._is_shared = is_shared
        if instruction and instruction.numbers:
            having = {*instruction.numbers}
            report = report._replace(suspects=[s for s in report.suspects if s.number in having])
        self.instruction = instruction
        self.report = report
        self.space = space
        self._access = report.access
        if cause == "misaligned_address" and not report.access:
            self._access = Access(None, False, None, "misaligned")
        self._in_memory = report.access if _is_in_global_memory(report.access) else None

    def begin(self) -> None:
        """Notes what the daemon needs before it learns of the fault."""
        self._write(self._accessed(None, None))
        if self.instruction:
            self._write(self.instruction)
        suspects, access = self.report.suspects, self._in_memory
        can_choose = self.report.has_all_suspects and len(suspects) > 1
        numbers = (
            addresses.implicated(access, suspects, self.space) if access and can_choose else []
        )
        if 0 < len(numbers) <= notes.MAX_IMPLICATED:
            self._write(notes.Implicated(numbers))

    def conclude(self, run: Run) -> Arguments | None:
        """Notes the address's block and the launch's arguments. `run` has the job's facts, now with
        the fault."""
        suspects = self.report.suspects
        failure = fatal_failure(run)
        if failure:
            stack = failure.dump.stack if failure.dump else []
            self.lead_back([Frame(failure.file or "", failure.line, ""), *stack])
            suspects = [each for each in suspects if each.number == failure.launch.number]
        elif not (self._is_shared() and self.report.has_all_suspects):
            suspects = []
        launch = suspects[0] if len(suspects) == 1 else None

        arguments = None
        if launch and launch.arguments is not None:
            symbol = declarations.of_symbol(_native.demangle(decode(launch.symbol)))
            declared = _from_adapters(self._driver, Declaration, symbol.kernel)
            if failure and not declared:
                declared = [
                    each for each in _in_files(run, failure) if each.kernel == symbol.kernel
                ]
            slots = signatures.slots([*map(len, launch.arguments)], symbol, declared)
            arguments = Arguments(launch, slots, self.space)
        location = None
        if self._in_memory:
            pointers = arguments.pointers if arguments else ()
            location = addresses.locate(self._in_memory, pointers, self.space, launch)
        for given in arguments.noted(self._access, location) if arguments else ():
            self._write(given)
        self._write(self._accessed(launch, location))
        return arguments

    def lead_back(self, frames: Iterable[Frame]) -> None:
        """Notes the user's own lines for those of a kernel's frames that are in a copy."""
        declared = functools.partial(_from_adapters, self._driver, copies.Line)
        for copy in {copies.Line(each.file, each.line) for each in frames if each.line}:
            if own := copies.original(copy, declared):
                self._write(notes.Copied(copy, own))

    def _accessed(self, launch: Suspect | None, location: Location | None) -> notes.Accessed:
        access = self.report.access
        report = DriverReport(
            is_read=self.report.is_from_driver,
            violation=access.violation if access else None,
            stack_bytes=self.report.stack_limit or None,
            shared_bytes=launch.shared_bytes if launch else None,
        )
        if not access or access.address is None:
            return notes.Accessed(report)
        address = Address(
            value=access.address, exact=access.is_exact, access=access.access, space=access.space
        )
        if not location:
            return notes.Accessed(report, address)
        address.relation, known, _ = location.meaning
        if known:
            address.offset = access.address - known.start
            if address.relation != "before_start":  # the block can begin within the page
                address.offset = max(address.offset, 0)
        candidates = [*filter(None, (each.noted() for each in location.candidates))]
        return notes.Accessed(report, address, location.meaning.noted(), candidates)


def fatal_failure(run: Run) -> KernelFailure | None:
    return next((each for each in run.kernel_failures if each.is_fatal), None)


def _is_in_global_memory(access: Access | None) -> bool:
    if not access or access.address is None:
        return False
    return access.space == "global" and access.violation in (None, "misaligned")


def _from_adapters(driver: Driver, type: type[T], key: str) -> list[T]:
    lines = bytearray(_MOST_DECLARED_BYTES)
    size = driver.invoke("hostcall_declarations", f"{key}\0".encode(), lines, len(lines))
    return [msgspec.json.decode(line, type=type) for line in lines[:size].splitlines()]


def _in_files(run: Run, failure: KernelFailure) -> Sequence[Declaration]:
    """nvcc makes a host function for each kernel, so the launch's stack has the kernel's file."""
    named = [failure.file, *(frame.file for frame in failure.launch.stack if frame.line)]
    files = [f for f in dict.fromkeys(named) if f and not is_library(f) and not f.endswith(".py")]
    texts = (Sources().whole(run.job_of(failure), file) for file in files[:_MOST_FILES])
    return [*itertools.chain.from_iterable(map(declarations.in_source, texts))]
