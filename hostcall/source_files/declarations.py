"""The names and types of kernels' parameters, from C++ source or from a demangled symbol."""

import re
from collections.abc import Iterator

import msgspec

from hostcall.wording.kernel_names import tidied, without_parameters

_COMMENT_OR_STRING = r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"'
_DEFINITION = r"\b__global__\b([^{};]{1,16000})\{"
_NAMED = r"(.*?[\s*&>])(\w+) ?((?:\[[^\]]*\])*)"
_QUALIFIER = r"\b(?:const|volatile|struct|class|enum|typename|__grid_constant__)\b"
_RESTRICT = r"(?i) ?\b(?:\w*_)?restrict(?:__)?\b"
_KEYWORDS = {"signed", "unsigned", "char", "short", "int", "long", "float", "double", "bool"}


class Parameter(msgspec.Struct, frozen=True, array_like=True):
    """What a kernel takes in one place of a launch's arguments."""

    index: int  # counted from 1, as the kernel's source has them
    name: str | None
    type: str | None


class Declaration(msgspec.Struct, array_like=True):
    """Several kernels can have the same name, and different parameters."""

    kernel: str  # with no namespace and no template arguments
    parameters: list[Parameter] | None  # None if they cannot be told
    appended: int = 0  # pointers that its compiler adds after those


def in_source(text: str) -> Iterator[Declaration]:
    """Of the kernels that it defines. Macros are not expanded."""
    bare = re.sub(_COMMENT_OR_STRING, " ", text, flags=re.S) if "__global__" in text else ""
    for head in re.findall(_DEFINITION, bare):
        name, parts = _parts(" ".join(head.split()))
        parameters = [_parameter(index, part) for index, part in enumerate(parts, 1)]
        yield Declaration(name, None if "#" in head or "..." in head else parameters)


def of_symbol(demangled: str) -> Declaration:
    """It has types and no names, or nothing if the symbol was not mangled."""
    name, parts = _parts(tidied(demangled))
    parameters = [Parameter(index, None, part) for index, part in enumerate(parts, 1)]
    return Declaration(name, parameters if demangled.endswith(")") else None)


def unqualified(type: str) -> str:
    """`const float * __restrict__` is `float*`."""
    words = re.sub(_QUALIFIER, " ", re.sub(_RESTRICT, " ", type))
    return re.sub(r" (?=\*)", "", " ".join(words.split()))


def _parts(signature: str) -> tuple[str, list[str]]:
    before = without_parameters(signature)
    listed = tidied(signature)[len(before) + 1 : -1]
    parts, start, depth = [], 0, 0
    for found in re.finditer(r"[<({\[\]})>,]", f"{listed},"):
        depth += (found[0] in "<({[") - (found[0] in "]})>")
        if found[0] == "," and not depth:
            parts.append(listed[start : found.start()].strip())
            start = found.end()
    names = re.findall(r"\w+", _without_templates(before)) or [""]
    return names[-1], [] if parts in ([""], ["void"]) else parts


def _parameter(index: int, text: str) -> Parameter:
    """With no name, unless that follows exactly one type."""
    if found := re.fullmatch(_NAMED, re.sub(_RESTRICT, " ", text.partition("=")[0]).strip()):
        type, name, brackets = found.groups()
        words = re.findall(r"[\w:]+", _without_templates(unqualified(type)))
        is_one_type = len(words) == 1 or (words and _KEYWORDS.issuperset(words))
        if is_one_type and unqualified(name) and name not in _KEYWORDS:
            spelled = re.sub(r" (?=\*)", "", " ".join(type.split()))
            return Parameter(index, name, spelled + "*" * bool(brackets))
    return Parameter(index, None, None)


def _without_templates(text: str) -> str:
    while (shorter := re.sub(r"<[^<>]*>", "", text)) != text:
        text = shorter
    return text
