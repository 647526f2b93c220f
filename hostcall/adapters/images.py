"""What a framework's PTX or binary shows at a glance."""

import re

from hostcall.wire.jobs import runs

# In PTX, or in a cubin's symbols. A false match only costs a compilation.
_SERVICES = re.compile(
    rb"\b(?:vprintf|__assertfail|malloc|free|__cuda_syscall_aligned_malloc|hostcall\.check)\b"
)


def has_services(image: str | bytes) -> bool:
    """Whether it may print, assert or allocate."""
    return bool(_SERVICES.search(image.encode() if isinstance(image, str) else image))


def registers_of(image: object) -> dict[str, int]:
    """Of each kernel in a framework's own binary. Empty if the driver is left to assemble it."""
    from hostcall.instrument import elf

    if isinstance(image, bytes) and image[:4] == elf.MAGIC:
        return elf.registers(image)
    return {}


def has_sites(image: object) -> bool:
    """Whether the pass found anything, which `has_services` only guesses."""
    return isinstance(image, bytes) and b"__hostcall_sites" in image


def needs_instrumenting(framework: str, image: str | bytes) -> bool:
    """Whether a module that has been compiled as usual should be replaced. One that
    need not is reported as seen."""
    if not has_services(image):
        runs.report(runs.Served(framework, 0, 0))
        return False
    return True
