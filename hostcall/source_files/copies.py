"""From a line in torch.compile's copy of a Triton function back to the line that the user wrote.

Inductor's own "Original path" is only for the kernel and not for what that calls, and is as old as
its cache. So this goes by the functions that the program has defined, and compares their code.
"""

import ast
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hostcall.source_files import sources

_OF_COPIES = b"@triton_heuristics.user_autotune("


class Line(NamedTuple):
    file: str
    line: int


def key(function: str) -> str:
    """What the first line of a function of that name is declared under, apart from any kernel's
    parameters. Inductor can add a number to a copy's name."""
    return "def " + re.sub(r"(_\d+)+$", "", function)


def original(copy: Line, declared: Callable[[str], Iterable[Line]]) -> Line | None:
    """`declared` takes a key. None unless it is in a copy, and just one function has that code."""
    with contextlib.suppress(sources.NotShownError, SyntaxError, ValueError, RecursionError):
        if _OF_COPIES not in (text := _text(copy.file)):
            return None
        for function in _functions(text):
            if function.lineno <= copy.line <= (function.end_lineno or 0):
                starts = {*declared(key(function.name))}
                found = {line for each in starts for line in _lines_in(each, function, copy.line)}
                return found.pop() if len(found) == 1 else None
    return None


def _lines_in(start: Line, copy: ast.FunctionDef, line: int) -> Iterator[Line]:
    """In the function that begins at `start`, if that is the same. A copy can have fewer lines,
    since it has been through a string, which drops a backslash with its newline."""
    for function in _functions(_text(start.file)):
        first = min([function.lineno, *(each.lineno for each in function.decorator_list)])
        if first == start.line and _code(function) == _code(copy):
            pairs = zip(_lines(copy), _lines(function), strict=True)
            if own := next((own for copied, own in pairs if copied == line), None):
                yield Line(start.file, own)


def _text(file: str) -> bytes:
    return b"\n".join(sources.read(file)[0])


def _functions(text: bytes) -> Iterator[ast.FunctionDef]:
    return (each for each in ast.walk(ast.parse(text)) if isinstance(each, ast.FunctionDef))


def _parts(function: ast.FunctionDef) -> list[ast.AST]:
    """A copy has other decorators, and its docstring has lost an indent."""
    return [function.args, *function.body[ast.get_docstring(function) is not None :]]


def _code(function: ast.FunctionDef) -> list[str]:
    return [*map(ast.dump, _parts(function))]


def _lines(function: ast.FunctionDef) -> list[int]:
    nodes = (each for part in _parts(function) for each in ast.walk(part))
    return [function.lineno, *(getattr(each, "lineno", 0) for each in nodes)]
