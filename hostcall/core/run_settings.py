"""What `hostcall run` or the pytest plugin has asked for all kernels of this process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hostcall.wire import runs

_NO_ASSERTS = ("-DNDEBUG", "-DNDEBUG=1", "--define-macro=NDEBUG")


@dataclass
class RunSettings:
    """While there are `options`, a device gets a job with them when a kernel first needs one."""

    options: dict[str, Any] | None = None  # as keywords of `attach`
    asserts: bool = False

    def compiler_options(self, given: Sequence[str]) -> tuple[str, ...]:
        """Less those that would compile out asserts, if those are wanted."""
        return tuple(option for option in given if not (self.asserts and option in _NO_ASSERTS))


_inherited = runs.settings()
requested = RunSettings(_inherited.options, _inherited.asserts) if _inherited else RunSettings()
