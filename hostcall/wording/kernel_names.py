"""A kernel's name as a person reads it. JSON and attributes keep the whole name."""

import functools
import re

_MOST_CHARACTERS = 60  # of template arguments


def tidied(signature: str) -> str:
    """A demangled name with no return type and no ABI tags."""
    return re.sub(r"\[abi:\w*\]", "", signature).removeprefix("void ")


def without_parameters(signature: str) -> str:
    """A kernel's name, from its demangled symbol."""
    full = tidied(signature)
    depth = 0
    if full.endswith(")"):
        for at in reversed(range(len(full))):
            depth += {")": 1, "(": -1}.get(full[at], 0)
            if depth == 0:
                return full[:at]
    return full


def is_named(kernel: str | None, name: str) -> bool:
    """For `--kernel`: `step` also finds `sim::step<float>`."""
    whole = kernel or ""
    plain = whole.partition("<")[0]
    return name in (whole, plain, plain.rpartition("::")[2])


@functools.lru_cache(1024)
def short_name(kernel: str | None) -> str:
    """Abridges template arguments, which in C++ libraries run to hundreds of columns.

    The arguments' own arguments go first, as in `gemm<Tile<...>, float>`, and then the end of the
    list. The kernel's own name stays whole, and an unknown kernel is `?`.
    """
    if not kernel:
        return "?"
    start = kernel.find("<") + 1
    closed = kernel.count("<") <= kernel.count(">")  # a very long name may have lost its end
    end = kernel.rfind(">") if closed else len(kernel)
    if not start or end - start <= _MOST_CHARACTERS:
        return kernel
    arguments = _without_nested(kernel[start:end])
    if len(arguments) > _MOST_CHARACTERS:
        arguments = f"{arguments[: _MOST_CHARACTERS - 3]}..."
    return kernel[:start] + arguments + kernel[end:]


def _without_nested(arguments: str) -> str:
    kept = ""
    depth = 0
    for character in arguments:
        depth -= character == ">"
        if depth <= 0:
            kept += "<..." if character == "<" else character
        depth += character == "<"
    return kept
