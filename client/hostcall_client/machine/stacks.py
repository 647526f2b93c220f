"""Which GPU stacks this machine has, judged by their libraries and tools."""

from __future__ import annotations

import ctypes.util
import os
import platform
import shutil

from hostcall.driver import driver_version


def present() -> list[str]:
    def library(*names: str) -> bool:
        return any(map(ctypes.util.find_library, names))

    signs = {
        "NVIDIA": driver_version() is not None or os.path.exists("/dev/nvidiactl"),
        "ROCm": bool(shutil.which("rocminfo")) or os.path.isdir("/opt/rocm"),
        "SYCL": bool(shutil.which("sycl-ls")) or library("sycl", "ze_loader"),
        "Vulkan": library("vulkan"),
        "Metal": platform.system() == "Darwin",
    }
    return [name for name, found in signs.items() if found]
