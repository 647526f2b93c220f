"""Tests run beside each other on the GPU, except those that must have it to themselves."""

import contextlib
import fcntl
from pathlib import Path


@contextlib.contextmanager
def turn(folder, alone):
    """Waits for a turn among the processes that use `folder`."""
    with (
        Path(folder, "trampoline.lock").open("w") as trampoline,
        Path(folder, "gpu.lock").open("w") as gpu,
    ):
        # Whoever waits holds the trampoline, or tests that overlap would keep a lone one out for good.
        fcntl.flock(trampoline, fcntl.LOCK_EX)
        fcntl.flock(gpu, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.flock(trampoline, fcntl.LOCK_UN)
        try:
            yield
        finally:
            fcntl.flock(gpu, fcntl.LOCK_UN)  # closing would leave it to a forked child
