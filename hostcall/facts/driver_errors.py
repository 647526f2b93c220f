"""The failed calls of the driver that are errors. diagnosis/driver_errors.py picks those."""

from typing import Literal

from hostcall.facts.driver_calls import AskedLaunch, Limits, Misfit
from hostcall.facts.rows import Row
from hostcall.facts.stacks import Frame

ErrorKind = Literal["refused_launch", "forked", "no_kernel_image", "driver_error"]


class DriverError(Row, kw_only=True, tag=True):
    """Failed calls from one line, which the program has not got over."""

    kind: ErrorKind
    message: str
    count: int
    time: float
    stack: list[Frame]
    is_fatal: bool = False  # whether the program has ended on it
    is_exact_count: bool = True
    function: str = ""  # of the driver
    error: str = ""  # such as CUDA_ERROR_INVALID_VALUE
    kernel: str | None = None
    asked: AskedLaunch | None = None
    limits: Limits | None = None
    misfit: Misfit | None = None
    architecture: int = 0
    built_for: list[str] = []
    started_at: list[Frame] = []  # where CUDA was started, before a fork
    seconds_to_end: float | None = None  # if only that says that the program has ended on it

    @property
    def cause(self) -> str:
        return self.kind

    @property
    def key(self) -> object:
        """What identifies it from one report to the next, while its count grows."""
        return self.kind, self.time
