"""Global hooks: after a module loads, they fill its __device__ globals by name."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hostcall.backends.device import Code, Device

# A global's name, and its value given the device and the id of the module's first site.
HOOKS: dict[str, Callable[[Device, int], bytes]] = {
    "__hostcall_context": lambda device, _: struct.pack("Q", device.context),
    "__hostcall_first_site": lambda _, first_site: struct.pack("I", first_site),
    "__hostcall_boundscheck": lambda device, _: struct.pack("?", device.boundscheck),
}


def fill(device: Device, code: Code, first_site: int) -> None:
    for name, value in HOOKS.items():
        if address := code.find_global(name):
            device.write(address, value(device, first_site))
