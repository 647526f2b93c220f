"""Looking for signs of bad hardware, once a fault has not come again."""

import time

from hostcall.driver import Driver, nvml
from hostcall.facts.hardware import Hardware
from hostcall.interposer.companion.after_fault.pending import Pending
from hostcall.postmortem import kernel_log
from hostcall.system import processes


def inspect(driver: Driver, device: int, pid: int) -> Hardware:
    """Of the GPU that is `device` to that process."""
    if not (bus_id := driver.bus_id(device)):
        return Hardware(*["the driver does not say which GPU it is"] * 2)
    health = Pending(lambda: nvml.health(bus_id), nvml.SECONDS)
    xids = kernel_log.xids(bus_id, time.time() - processes.start_time(pid))
    return Hardware(xids, health.result(if_late="it has not answered in time"))
