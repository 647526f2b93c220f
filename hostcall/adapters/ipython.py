"""IPython, whose cells have the names of temporary files."""

from __future__ import annotations

import os
from typing import Any

from hostcall.adapters import patching
from hostcall.core import interposer
from hostcall.source_files import python_files


def adapt(compilerop: Any) -> None:
    """Tells the interposer what to call each cell in stacks."""
    if not (library := interposer.library()):
        return

    @patching.wrap(compilerop.CachingCompiler, "cache")
    def cache(original: Any, *arguments: Any, **keywords: Any) -> Any:
        file = original(*arguments, **keywords)
        library.hostcall_name_file(os.fsencode(file), os.fsencode(python_files.shown(file)))
        return file
