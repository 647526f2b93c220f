"""An error that ends a device's context."""

from dataclasses import dataclass
from typing import Literal

from hostcall.errors import KernelError
from hostcall.facts.failures import OUTSIDE_CAUSES


@dataclass(frozen=True)
class Fault:
    """What is known of it. Only people read the description."""

    cause: str  # such as "assert" or "illegal_address"
    description: str
    candidates: tuple[str, ...] = ()  # the kernels that were launched since the last synchronize
    status: int = 0  # the driver's
    # A fault ends every context of a process.
    is_anothers: bool = False  # it has come from another, whose job tells of it
    other_jobs: tuple[str, ...] = ()  # of those that it may have come from as well

    @property
    def kind(self) -> Literal["assert", "fault"]:
        return "assert" if self.cause == "assert" else "fault"

    @property
    def kernel(self) -> str | None:
        """The one to blame, if there is no other that it could be."""
        return (
            self.candidates[0]
            if len(self.candidates) == 1 and self.cause not in OUTSIDE_CAUSES
            else None
        )

    def __str__(self) -> str:
        if not self.candidates:
            return self.description
        names = ", ".join(self.candidates)
        return f"{self.description}; launched since the last synchronize: {names}"


class DeviceFault(Exception):
    """Raised by any use of a device whose context has a fault. Users get a KernelError instead."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(str(fault))
        self.fault = fault


def unexplained(fault: Fault) -> KernelError:
    """For a fault that no job has seen happen."""
    return KernelError(f"an earlier kernel failed, and the device is lost: {fault}", fault.kind)
