"""The files of Python code that is in none: a notebook's cell, and the text of `python -c`."""

import itertools
import linecache
import os
import re
import sys

COMMAND_LINE = "<string>"  # as tracebacks name it

_IN_PTX = re.compile(r'^\s*\.file\s+\d+\s+"([^"]*)"', re.M)


def shown(file: str) -> str:
    """As a traceback has it, such as `Cell In[3]`. Compilers put a folder before such names."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    name_of = getattr(getattr(get_shell(), "compile", None), "format_code_name", lambda _: None)
    base = os.path.basename(file)
    if label := name_of(file) or name_of(base):
        return " ".join(label)
    return base if re.fullmatch(r"<.*>", base) else file


def text_of(file: str) -> str:
    """Empty if it is not known."""
    if file == COMMAND_LINE and sys.argv[:1] == ["-c"]:
        pairs = itertools.pairwise(sys.orig_argv)
        return next((code for flag, code in pairs if re.fullmatch(r"-[a-zA-Z]*c", flag)), "")
    return "".join(linecache.getlines(file))


def renamed_in(ptx: str) -> dict[str, str]:
    """Those of a module's files that are shown by other names."""
    return {file: name for file in _IN_PTX.findall(ptx) if (name := shown(file)) != file}
