"""`hostcall.function`: a host function for every job of this process."""

from collections.abc import Callable
from typing import TypeVar

from hostcall.calls import provided

T = TypeVar("T")


def function(signature: str, *, name: str | None = None, batch: bool = False) -> Callable[[T], T]:
    """As `Job.function`, for a file that `hostcall run --functions` is given. In a program, it is
    for the kernels that its Python compiles from then on."""
    return provided.decorator(signature, name, batch, provided.add)
