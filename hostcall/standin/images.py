"""What the driver is given in place of an image that the program loads."""

from __future__ import annotations

import functools
import os
import re

from hostcall.driver import Driver
from hostcall.errors import HostcallError
from hostcall.instrument import fatbin, gates
from hostcall.instrument.cubin import BadImage
from hostcall.wire import runs

# Tells the stand-in that a module is for the companion to connect, as gates.VARIABLE does.
FROM_PTX = "__hostcall_from_ptx"

_PTX_IMPORTS = re.compile(rb"\.extern\s+\.func[^;{]*?\b(%s)\b" % b"|".join(gates.SERVICES))


class Images:
    """Instruments images, and knows those that have gates."""

    def __init__(self, driver: Driver) -> None:
        self.gated: dict[bytes, gates.Gated] = {}  # by key
        self.others_free = False  # some kernel gives blocks to CUDA's own free
        self._driver = driver
        self._last_services = frozenset[bytes]()

    def replacement(self, read: fatbin.Read, position: int) -> bytes | None:
        """None if the image needs none, or cannot have one, which is then reported."""
        self._last_services = frozenset()
        try:
            return self._replacement(read, position)
        except (BadImage, HostcallError) as error:
            reason = str(error).strip().partition("\n")[0]
        except ModuleNotFoundError as error:
            reason = f"{error.name} is not installed: install hostcall's cuda or nvrtc extra"
        self.skip_last(reason)
        return None

    def skip_last(self, reason: str) -> None:
        self.others_free |= b"free" in self._last_services
        runs.report(runs.Skipped(f"a finished module: {reason[:300]}"))

    @functools.cached_property
    def _architectures(self) -> list[int]:
        count = self._driver.get("cuDeviceGetCount")
        return sorted({self._driver.architecture(index) for index in range(count)})

    def _replacement(self, read: fatbin.Read, position: int) -> bytes | None:
        if not self._architectures:
            return None
        force_ptx = os.environ.get("CUDA_FORCE_PTX_JIT", "0") != "0"
        code = fatbin.code_for(read, position, self._architectures[-1], force_ptx)
        if b"__hostcall_" in code:  # an adapter or `hostcall nvcc` has had it
            return None
        is_cubin = code.startswith(b"\x7fELF")
        self._last_services = (
            gates.imports(code) if is_cubin else frozenset(_PTX_IMPORTS.findall(code))
        )
        if not self._last_services:
            return None
        if len(self._architectures) > 1:
            raise BadImage("the GPUs are of different kinds: choose with CUDA_VISIBLE_DEVICES")
        if not is_cubin:
            return _through_the_pass(code.decode("latin-1"), self._architectures[0])
        if not (added := gates.add(code)):
            return None
        image, gated = added
        self.gated[gated.key] = gated
        return image


def _through_the_pass(text: str, architecture: int) -> bytes | None:
    from hostcall.compile import linker
    from hostcall.instrument import ptx

    own = ptx.architecture_of(text)
    target = own if own.startswith(str(architecture)) else str(architecture)
    marked = f"{text}\n.visible .global .align 4 .u32 {FROM_PTX};\n"
    image = linker.load(marked, [], {}, {}, target)
    return image if b"__hostcall_sites" in image else None
