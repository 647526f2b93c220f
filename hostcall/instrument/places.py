"""Which line of a call's chain of inlined callers is the user's own."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hostcall import _native
from hostcall.facts.stacks import is_library
from hostcall.wording.kernel_names import without_parameters

_COMPILER_HEADER = re.compile(r"__nv_nvrtc_builtin_header\.h$|/include/crt/|/hostcall/hc/")
_BUNDLED = re.compile(
    r"(?i)(?<![^/])(?:thrust|cub|libcudacxx|cccl|cuda/std|cutlass|cute|eigen3?|kokkos|raja|_deps"
    r"|third[_-]?party|3rd_?party|extern(?:al)?|vendor|spack)/|(?<![^/])kokkos_\w+\.hpp$"
)
_ABORTS = re.compile(r"(?i)(?:abort|panic|fatal|terminate)(?:<.*)?$")
_MAKES = re.compile(r"(?:^|::)(\w+)(?:<.*>)?::~?\1(?:<.*>)?$|operator (?:new|delete)")


class Place(NamedTuple):
    """A line, and the symbol of the inlined function that has it. The outermost has none."""

    file: str
    line: int
    symbol: str


def innermost(chain: Sequence[Place]) -> Place | None:
    """Of those outside the compiler's headers and ours. The chain is innermost first."""
    return next(iter(_written(chain)), None)


def users(chain: Sequence[Place], allocates: bool, has_no_line: bool) -> Place | None:
    """The innermost that is in no library, abort function or constructor. A constructor that
    asserts counts if it is in its caller's file. A call that `has_no_line` is an abort's."""
    places = _written(chain)
    # A project that is itself in such a folder is not its own library.
    folders = [_bundles(place.file) for place in places if not is_library(place.file)]
    own = set.intersection(*folders) if folders else set()
    for at, (place, caller) in enumerate(zip(places, [*places[1:], None], strict=False)):
        name = without_parameters(_native.demangle(place.symbol))
        is_helper = caller and (
            (has_no_line and not at)
            or _ABORTS.search(name)
            or (_MAKES.search(name) and (allocates or caller.file != place.file))
        )
        if not is_helper and not is_library(place.file) and _bundles(place.file) <= own:
            return place if place.line else innermost(chain)
    return innermost(chain)


def _written(chain: Sequence[Place]) -> list[Place]:
    return [place for place in chain if place.file and not _COMPILER_HEADER.search(place.file)]


def _bundles(file: str) -> set[str]:
    return {found.lower() for found in _BUNDLED.findall(file)}
