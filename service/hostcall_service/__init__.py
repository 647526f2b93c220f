"""The daemon. It is run as a process, by `hostcall serve` or on demand, and has no Python API.

A record comes in through ingest/, lies in store/, and goes out through query/.
"""

import ctypes
import importlib

from hostcall.system import import_order
from hostcall_service import _native


def _address_of_xxh64() -> int:
    """Finds the C function in the xxhash package, which has no header to build against."""
    path = importlib.import_module("xxhash._xxhash").__file__
    try:
        return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(path), "XXH64"))
    except ValueError:
        raise ImportError(
            f"hostcall's daemon needs the C function XXH64, which {path} does not "
            "export: run `pip install --force-reinstall --only-binary=xxhash 'xxhash<5'`"
        ) from None


import_order.put_own_packages_first()
_native.set_checksum(_address_of_xxh64())
