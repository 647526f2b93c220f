"""What a compiler is given, and what it gives back."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Literal

import msgspec

from hostcall.compile import cache
from hostcall.errors import CompileError
from hostcall.system import paths


class Source(msgspec.Struct, frozen=True):
    """CUDA C++ to compile, with all the caller's choices that affect the result."""

    text: str
    filename: str
    options: tuple[str, ...] = ()
    name_expressions: tuple[str, ...] = ()
    plain_registers: tuple[tuple[str, int], ...] = ()  # by symbol, if a framework has compiled it

    @classmethod
    def checked(
        cls, text: str, filename: str, options: Sequence[str], name_expressions: Sequence[str]
    ) -> Source:
        if not isinstance(text, str):
            raise TypeError(f"the source must be a str, not {type(text).__name__}")
        for name, value in (("options", options), ("name_expressions", name_expressions)):
            if isinstance(value, str) or not all(isinstance(item, str) for item in value):
                raise TypeError(f"{name} must be a sequence of strings, not {value!r}")
        if "\0" in text:
            raise CompileError(
                f"{filename} has a NUL character: was it read as the wrong encoding?"
            )
        # A byte order mark is only allowed first, and the CPU backend puts text before it.
        return cls(text.removeprefix("\ufeff"), filename, (*options,), (*name_expressions,))

    def key(self, *compiler: object) -> str:
        """Its name in the cache. That leaves out the headers, which only the compiler can name."""
        arguments = [*map(os.fsencode, (self.filename, str(paths.INCLUDE), *self.options))]
        return cache.key(
            self.text, arguments, self.name_expressions, self.plain_registers, compiler
        )


class Parameter(msgspec.Struct, frozen=True):
    """A kernel's parameter, as far as compiled code tells."""

    size: int
    # PTX does not tell a pointer from an integer, and for some targets only gives sizes ("any").
    kind: Literal["integer", "float", "struct", "any"]


class Entry(msgspec.Struct, frozen=True):
    """A kernel of a compiled module."""

    symbol: str
    parameters: tuple[Parameter, ...]
