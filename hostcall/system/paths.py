"""Where the installed package keeps the files that are not imported."""

from pathlib import Path

PACKAGE = Path(__file__).parents[1]
INCLUDE = PACKAGE / "include"  # the device runtime, and hostcall.cuh
BOOT = PACKAGE / "adapters" / "boot"  # which `hostcall run` puts on PYTHONPATH
INTERPOSER = PACKAGE / "interposer" / "libhostcall_interposer.so"
