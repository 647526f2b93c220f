"""What hostcall raises and warns with."""


class HostcallError(Exception):
    """Something could not be done. The message says why, and what to do."""


class CompileError(HostcallError):
    """The source did not compile. `log` is the compiler's own output."""

    def __init__(self, log: str) -> None:
        super().__init__(log)
        self.log = log


class KernelError(HostcallError):
    """A kernel failed, and the device can run no more work. What is not known is None."""

    def __init__(
        self,
        text: str,
        kind: str = "fault",
        kernel: str | None = None,
        file: str | None = None,
        line: int | None = None,
        block: tuple[int, int, int] | None = None,
        thread: tuple[int, int, int] | None = None,
        count: int | None = None,
    ) -> None:
        super().__init__(text)
        self.kind = kind
        self.kernel = kernel
        self.file = file
        self.line = line
        self.block = block
        self.thread = thread
        self.count = count


class HostcallWarning(RuntimeWarning):
    """A kernel failed and went on, or records were lost."""
