"""Where the installed package keeps the files that are not imported."""

from pathlib import Path

PACKAGE = Path(__file__).parent
INCLUDE = PACKAGE / "include"  # the device runtime, and hostcall.cuh
BOOT = PACKAGE / "adapters" / "boot"  # which `hostcall run` puts on PYTHONPATH
STAND_IN = PACKAGE / "standin" / "libhostcall_standin.so"
