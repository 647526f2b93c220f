"""Whether anything points at the GPU's hardware, and what could not be read of that."""

from hostcall.facts.hardware import Hardware, Health, Xids
from hostcall.wording.text import counted, duration, listed

# As nverror.h of NVIDIA's open kernel modules names them.
_OF_HARDWARE = {
    48: "an ECC error of two bits",
    62: "a microcontroller has halted",
    63: "memory is being retired",
    64: "memory could not be retired",
    74: "an error of NVLink",
    79: "the GPU has fallen off the bus",
    92: "too many ECC errors of one bit",
    94: "a contained error",
    95: "an uncontained error",
    119: "the GPU's firmware has not answered",
    120: "an error of the GPU's firmware",
    140: "an ECC error with no recovery",
}
# Any kernel's fault gives some of these, and so does a replay's. The last comes as a process ends.
_OF_PROGRAMS = {13, 31, 43, 45}
_REMEDIES = {"reset": "a reset", "reboot": "a reboot", "drain": "its peers' traffic to be drained"}


def evidence(hardware: Hardware) -> list[str]:
    xids, health = hardware.xids, hardware.health
    return [
        f"the GPU's Xids are not known: {xids}" if isinstance(xids, str) else _of_xids(xids),
        f"NVML could not be asked: {health}" if isinstance(health, str) else _of_health(health),
    ]


def is_suspect(hardware: Hardware) -> bool:
    xids, health = hardware.xids, hardware.health
    has_xid = isinstance(xids, Xids) and not _OF_HARDWARE.keys().isdisjoint(xids.numbers)
    return has_xid or (isinstance(health, Health) and bool(_signs(health)))


def _of_xids(xids: Xids) -> str:
    start = f"in the last {duration(xids.seconds)}, the kernel's log has"
    if bad := [f"{each} ({_OF_HARDWARE[each]})" for each in xids.numbers if each in _OF_HARDWARE]:
        return f"{start} Xid {listed(bad)} for this GPU, which points at the hardware"
    if others := [str(each) for each in xids.numbers if each not in _OF_PROGRAMS]:
        return f"{start} Xid {listed(others)} for this GPU, which NVIDIA's catalog of Xids explains"
    return f"{start} only the Xids of programs' own faults for this GPU"


def _of_health(health: Health) -> str:
    if signs := _signs(health):
        return f"NVML says that the GPU {listed(signs)}, though not since when"
    if health.uncorrected is None:
        return "NVML has no count of ECC errors for this GPU"
    return "NVML counts no uncorrected ECC error for this GPU"


def _signs(health: Health) -> list[str]:
    errors = counted(health.uncorrected or 0, "uncorrected ECC error")
    signs = (
        health.is_lost and "is lost",
        health.uncorrected and f"has had {errors}",
        health.has_row_to_remap and "has a bad row of memory that is not remapped",
        health.remedy in _REMEDIES and f"needs {_REMEDIES[health.remedy or '']}",
    )
    return [each for each in signs if isinstance(each, str)]
