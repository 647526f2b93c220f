"""CUDA C++ that a framework has compiled, compiled again with the pass."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hostcall.adapters import images
from hostcall.core import interposer
from hostcall.core.run_settings import requested
from hostcall.source_files import declarations, python_files
from hostcall.system import paths
from hostcall.wording.text import one_line

if TYPE_CHECKING:
    from hostcall.compile.cubins import Binary
    from hostcall.devices.cuda import CudaDevice

_LIBRARY = re.compile(r"/(?:hostcall|cupyx?|torch)/.*\.pyx?$")


def build(
    on: CudaDevice,
    text: str,
    filename: str,
    options: Sequence[str],
    names: Sequence[str],
    architecture: str | None,
    plain_image: object,
) -> Binary:
    """For the `architecture` that the framework was asked for, if any."""
    import msgspec

    from hostcall.compile import cubins
    from hostcall.compile.program import Source

    if place := _place_in_python(text, calling_files()):
        filename = place[0]
        text = "\n" * (place[1] - 1) + text
    source = msgspec.structs.replace(
        Source.checked(text, filename, options, names),
        plain_registers=tuple(images.registers_of(plain_image).items()),
    )
    architecture = str(architecture or on.architecture)
    with on.current():
        key = cubins.key(source, architecture)
        return cubins.decode(cubins.compiled(source, architecture, key).content)


def options_for(text: str, given: Sequence[str]) -> tuple[str, ...]:
    """The framework's own, as the run wants them, and with our header in reach."""
    header = [f"-I{paths.INCLUDE}"] if "hostcall.cuh" in text else []
    return (*requested.compiler_options(given), *header)


def located(text: str, filename: str) -> str:
    """Under --exact, the source with a directive that makes its line tables name where it is."""
    if not requested.exact or _knows_its_place(text):
        return text
    return with_place(text, filename, calling_files())


def with_place(text: str, filename: str, files: Sequence[str]) -> str:
    """The source with that directive. It is `filename`, unless one of the Python `files` has it."""
    file, line = _place_in_python(text, files) or (filename, 1)
    quoted = re.sub(r'[\\"]', r"\\\g<0>", one_line(file))
    return f'#line {line} "{quoted}"\n{text}'


def calling_files() -> list[str]:
    """Those of this thread's stack, innermost first."""
    frames = traceback.walk_stack(inspect.currentframe())
    return [*dict.fromkeys(frame.f_code.co_filename for frame, _ in frames)]


def declare(text: str) -> None:
    """For the names of its kernels' parameters, should one of them fail."""
    interposer.declare(declarations.in_source(text))


def describe(text: str) -> str:
    found = re.search(r"__global__\s+(?:void\s+)?(?:__launch_bounds__\([^)]*\)\s+)?(\w+)", text)
    return f"kernel {found[1]}" if found else "a module"


def _knows_its_place(text: str) -> bool:
    """What it prints must not change."""
    return "__LINE__" in text or "__FILE__" in text


def _place_in_python(text: str, files: Sequence[str]) -> tuple[str, int] | None:
    """The file and line of the string that holds the source, if one of the user's has it."""
    for file in () if _knows_its_place(text) else files:
        if not _LIBRARY.search(file):
            content = python_files.text_of(file)
            for spelling in (text, text.replace("\\", "\\\\")):
                if content.count(spelling) == 1:
                    before = content.partition(spelling)[0]
                    return python_files.shown(file), before.count("\n") + 1
    return None
