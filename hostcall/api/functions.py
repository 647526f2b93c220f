"""`hostcall.function`: a host function for every job of this process."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from hostcall.calls import provided
from hostcall.calls.signature import Signature

T = TypeVar("T")


def function(signature: str, *, name: str | None = None, batch: bool = False) -> Callable[[T], T]:
    """As `Job.function`, for a file that `hostcall run --functions` is given. In a program, it is
    for the kernels that its Python compiles from then on."""
    parsed = Signature.parse(signature)

    def register(given: T) -> T:
        if not (chosen := name or getattr(given, "__name__", None)):
            raise ValueError("the function has no name of its own: give it one with name=")
        provided.add(provided.Provided(chosen, parsed, given, batch))
        return given

    return register
