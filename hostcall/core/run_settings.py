"""What `hostcall run` or the pytest plugin has asked for all kernels of this process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hostcall.wire import runs


class Everywhere:
    """While there are `options`, a device is attached with them when a kernel first needs it."""

    options: dict[str, Any] | None = None
    asserts = False


if _under := runs.settings():
    Everywhere.options, Everywhere.asserts = _under.options, _under.asserts


def with_asserts(options: Sequence[str]) -> tuple[str, ...]:
    removed = ("-DNDEBUG", "-DNDEBUG=1", "--define-macro=NDEBUG") if Everywhere.asserts else ()
    return tuple(option for option in options if option not in removed)
