"""A GPU's Xids, from the kernel's log. NVML gives those only to a process that has been waiting
for them, which would cost every healthy program the start of NVML."""

import os
import re
import time

from hostcall.facts.hardware import MOST_XIDS, Xids

_RECORD = re.compile(rb"^\d+,\d+,(\d+),[^;]*;(.*)", re.M)  # with its time in microseconds
_LONGEST_RECORD = 8192


def xids(bus_id: str, seconds: float, path: str = "/dev/kmsg") -> Xids | str:
    """Of the last `seconds`, in which that GPU has had a fault, or else why they are not known.
    `bus_id` is as CUDA gives it, such as 0000:CB:00.0."""
    try:
        records = [(int(at) / 1e6, text) for at, text in _RECORD.findall(_content(path))]
    except OSError as error:
        return f"{path}: {error.strerror}"
    times = [at for at, _ in records]
    # Over months, the log's clock can drift from any that a process can read.
    now = max([time.clock_gettime(time.CLOCK_MONOTONIC_RAW), *times])
    gpu = re.escape(bus_id.partition(".")[0].lower().encode())
    xid = re.compile(rb"NVRM: Xid \((?:PCI:)?%s\b[^)]*\): (\d{1,9})\b" % gpu)
    found = (xid.match(text) for at, text in records if at >= now - seconds)
    numbers = {int(each[1]) for each in found if each}
    if not numbers:  # so it is a sandbox's or a container's own, or has been cleared
        return "the kernel's log has none for this GPU, not even that of the fault"
    return Xids(sorted(numbers)[:MOST_XIDS], min(seconds, now - times[0]))


def _content(path: str) -> bytes:
    descriptor, pieces = os.open(path, os.O_RDONLY | os.O_NONBLOCK), list[bytes]()
    try:
        while True:
            try:
                if not (piece := os.read(descriptor, _LONGEST_RECORD)):
                    break
                pieces.append(piece)
            except BrokenPipeError:  # the next record has been overwritten meanwhile
                pieces.clear()
            except BlockingIOError:
                break
    finally:
        os.close(descriptor)
    return b"".join(pieces)
