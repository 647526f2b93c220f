"""The jobs of a recorded home. A release's Python runs one at a time, by its name."""

import contextlib
import os
import struct
import sys
import warnings
from pathlib import Path

import numpy as np

import hostcall
from hostcall_client import Client

SOURCE = Path(__file__).with_suffix(".cu").read_text()


def start(name):
    job = hostcall.attach(name, echo=False, ring_bytes=64 << 10, patience=3.0, labels={"try": 3})
    return job, job.compile(SOURCE, filename="sim.cu")


def pause():
    """Lets the recorder act."""
    print(flush=True)
    sys.stdin.readline()


def sim():
    """Output, leaks, both kinds of mark, lesser errors, and a later job that frees."""
    job, module = start("sim")
    kept = np.zeros(16, np.uint64)
    module["setup"]((1,), (4,), (kept,))
    for step in range(4):
        module["say"]((2,), (1 + step % 2,), (step,))
        module["step"]((1,), (1,), (kept, step))
        job.synchronize()
        if step == 1:
            job.mark("by the job")
        if step == 2:
            with Client() as client:
                client.mark(job.id, "by a client")
    if os.environ["RANK"] == "0":
        module["odd"]((1,), (2,))
        module["misuse"]((1,), (3,), (1 << 60,))
        job, _ = start("sim")
        module["give"]((1,), (1,), (kept,))
    job.close()


def fail(name, kernel, *arguments):
    job, module = start(name)
    with contextlib.suppress(hostcall.KernelError), job:
        module[kernel]((1,), (3,), arguments)


def asserted():
    fail("asserted", "asserts", 1)


def overran():
    fail("overran", "overruns", np.zeros(3, np.int32))


def trapped():
    fail("trapped", "traps")


def idle():
    hostcall.attach("idle", ring_bytes=64 << 10).close()


def hung():
    """It is killed at its markers."""
    _, module = start("hung")
    module["hangs"]((2,), (1,), (np.zeros(1, np.int32),))
    pause()


def churned():
    """Its heap log passes the limit, so its ledger is a checkpoint and the frames after that."""
    job, module = start("churned")
    module["churns"]((1,), (1,), (6000,))
    job.synchronize()
    pause()
    job.mark("after the checkpoint")
    module["churns"]((1,), (1,), (3,))
    job.close()


def warps():
    """What only a GPU writes: frames of many lanes, formats in the site table, a torn frame."""
    from fake_device import FREE, MALLOC, PRINT_KNOWN, FakeDevice, notes

    sites = [notes.Site("k", "k.cu", 1, heap=True), notes.Site("k", "k.cu", 2, b"%d %lld %f\n")]
    rows = [struct.pack("<iqd", n, n << 40, n / 2) for n in range(3)]
    with FakeDevice(sites, name="warps") as device:
        device.frame(PRINT_KNOWN, rows, site=1, lanes=0b10101, block=9)
        device.print(b"after a drop\n", dropped=5)
        device.frame(PRINT_KNOWN, rows, site=1, dropped=5, missing=(4,))
        device.print(b"after a torn frame\n", dropped=5)
        device.blocks(MALLOC, [(4096, 10), (8192, 5 << 30), (1 << 40, 30)])
        device.blocks(FREE, [(4096, 0)])
        device.die()


def evicted():
    """Its oldest output has gone."""
    from fake_device import FakeDevice

    with FakeDevice(name="evicted") as device:
        for _ in range(140):
            device.print(b"short\n", bytes(4000))  # arguments that it does not show
            device.wait()


def spooled():
    """It ends with no daemon, and leaves the rest in a spool file."""
    job, module = start("spooled")
    module["say"]((1,), (1,), (1,))
    job.synchronize()
    pause()
    module["say"]((1,), (1,), (2,))
    module["setup"]((1,), (2,), (np.zeros(2, np.uint64),))
    module["misuse"]((1,), (2,), (0,))
    job.close()


def orphaned():
    """It dies with its daemon, so the store still has it as running."""
    job, module = start("orphaned")
    module["say"]((1,), (1,), (1,))
    job.synchronize()
    pause()


if __name__ == "__main__":
    warnings.simplefilter("ignore", hostcall.HostcallWarning)
    globals()[sys.argv[1]]()
