"""Putting a function of ours in place of a framework's."""

from __future__ import annotations

import ctypes
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any


def wrap(owner: Any, name: str, parameters: Sequence[str] = ()) -> Callable[[Any], Any]:
    """A decorator that puts a function in place of another, which it is given first."""
    original = getattr(owner, name)
    if missing := parameters and set(parameters) - set(inspect.signature(original).parameters):
        raise TypeError(f"{name} has no parameter {min(missing)}")

    def replace(function: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def replacement(*arguments: Any, **keywords: Any) -> Any:
            return function(original, *arguments, **keywords)

        _put(owner, name, replacement)

    return replace


def _put(owner: Any, name: str, value: object) -> None:
    try:
        setattr(owner, name, value)
    except TypeError:  # a compiled class. Callers from Python still look in its dictionary.
        import gc

        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
