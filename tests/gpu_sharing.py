"""Tests run beside each other on the GPU, except those that must have it to themselves."""

import contextlib
import fcntl
from pathlib import Path


@contextlib.contextmanager
def turn(folder, alone):
    """Waits for a turn among the processes that use `folder`."""
    with Path(folder, "gate.lock").open("w") as gate, Path(folder, "gpu.lock").open("w") as gpu:
        # Whoever waits holds the gate, or tests that overlap would keep a lone one out for good.
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(gpu, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.flock(gate, fcntl.LOCK_UN)
        try:
            yield
        finally:
            fcntl.flock(gpu, fcntl.LOCK_UN)  # closing would leave it to a forked child
