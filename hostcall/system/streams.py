"""Standard streams that were closed before the process began, as by `>&-`."""

import os
import sys


def fill_closed_descriptors() -> None:
    """Opens /dev/null in their place. Otherwise a socket or a segment would get the number, and
    with it whatever a library or a child process prints."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def discard_closed_output() -> None:
    """For a command of ours, which then need not ask whether it has somewhere to write."""
    fill_closed_descriptors()
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", errors="backslashreplace"))  # noqa: SIM115
