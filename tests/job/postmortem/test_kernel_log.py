"""A GPU's Xids, from a file in the form of /dev/kmsg to their words."""

import time

import pytest

from hostcall.diagnosis import hardware
from hostcall.facts.hardware import Hardware, Health
from hostcall.postmortem import kernel_log

GPU = "0000:CB:00.0"
FAULT = "NVRM: Xid (PCI:0000:cb:00): 31, pid=961, name=train, channel 0x0000000a, intr 00000000."
OWN = "only the Xids of programs' own faults"


@pytest.fixture
def xids(tmp_path):
    """Of the last minute. It takes records by their ages in seconds, oldest first."""

    def read(records):
        now = time.clock_gettime(time.CLOCK_MONOTONIC_RAW) + 10**6  # the log's clock is ahead
        lines = (
            f"4,7,{int((now - age) * 1e6)},-;{text}\n SUBSYSTEM=pci\n" for age, text in records
        )
        (tmp_path / "kmsg").write_text("".join(lines))
        return kernel_log.xids(GPU, 60, str(tmp_path / "kmsg"))

    return read


@pytest.mark.parametrize(
    ("age", "text", "said", "is_suspect"),
    [
        (5, "NVRM: Xid (PCI:0000:cb:00): 13, Graphics Exception", OWN, False),
        (5, "NVRM: Xid (PCI:0000:cb:00): 48, pid=1", "Xid 48 (an ECC error of two bits)", True),
        (5, "NVRM: Xid (PCI:0000:cb:00 GPU-I:05): 94, pid=1", "Xid 94 (", True),
        (5, "NVRM: Xid (PCI:0000:cb:00): 109, pid=1", "Xid 109 for this GPU, which NVIDIA's", False),
        (5, "NVRM: Xid (PCI:0000:1b:00): 48, pid=1", OWN, False),
        (61, "NVRM: Xid (PCI:0000:cb:00): 48, pid=1", OWN, False),
        (5, "comm=NVRM: Xid (PCI:0000:cb:00): 48", OWN, False),
    ],
)  # fmt: skip
def test_only_that_gpus_own_of_that_time_point_at_it(xids, age, text, said, is_suspect):
    found = Hardware(xids([(900, "booted"), (age, text), (0, FAULT)]), Health())
    assert said in hardware.evidence(found)[0] and hardware.is_suspect(found) == is_suspect
    assert found.xids.seconds == 60


def test_a_log_that_has_wrapped_says_how_far_it_reaches(xids):
    assert xids([(7, "eth0: link up"), (0, FAULT)]).seconds == pytest.approx(7)


@pytest.mark.parametrize("records", [[], [(100, FAULT), (0, "eth0: link up")]])
def test_a_log_without_the_fault_itself_proves_nothing(xids, records):
    assert "not even that of the fault" in xids(records)


def test_a_log_that_cannot_be_opened(tmp_path):
    assert kernel_log.xids(GPU, 60, str(tmp_path / "none")).endswith("No such file or directory")
