"""Numbering a module's call sites, and naming its kernels."""

from collections.abc import Sequence

from hostcall import _native
from hostcall.errors import CompileError
from hostcall.wire.jobs.notes import MAX_NAME_BYTES, MAX_SITES, Site
from hostcall.wording.kernel_names import tidied, without_parameters
from hostcall.wording.text import decode

SITES_GLOBAL = "__hostcall_sites"
REQUESTS_GLOBAL = "_ZN2hc6detail5stateIvEE"  # see request_layout.h


def signature(symbol: str) -> str:
    """`ns::step<int>(int*)` for a mangled name. Other names stay as they are."""
    return tidied(_native.demangle(symbol))


def kernel_name(symbol: str) -> str:
    return without_parameters(_native.demangle(symbol))


def kernel_site(symbol: str | None, allocates: bool) -> Site:
    """The one site of a precompiled kernel, or of the functions that no kernel holds."""
    return Site(_cut(symbol and kernel_name(symbol)), heap=allocates, precompiled=True)


def unescape(name: str) -> str:
    """A file's name from the string of a `.file` directive."""
    return decode(name.encode().decode("unicode_escape").encode("latin-1"))


class SiteTable:
    """A module's sites. Like calls on the same line share one, as in an unrolled loop."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self._indices: dict[object, int] = {}

    def add(
        self,
        callee: str,
        kernels: Sequence[str | None],
        file: str | None,
        line: int | None,
        format: bytes | None = None,
    ) -> int:
        """The index of the first of consecutive entries, one for each kernel's symbol."""
        key = (callee, tuple(kernels), file, line, format)
        if key not in self._indices:
            if len(self.sites) + len(kernels) > MAX_SITES:
                raise CompileError(f"the module has over {MAX_SITES:,} call sites: split it")
            self._indices[key] = len(self.sites)
            heap = callee.lower().endswith(("malloc", "free"))
            names = (kernel and kernel_name(kernel) for kernel in kernels)
            self.sites += (
                Site(_cut(n), _cut(file), line or None, format, heap, callee.endswith("call"))
                for n in names
            )
        return self._indices[key]


def _cut(name: str | None) -> str | None:
    if name is None or len(name.encode()) <= MAX_NAME_BYTES:
        return name
    return name.encode()[: MAX_NAME_BYTES - 3].decode(errors="ignore") + "..."
