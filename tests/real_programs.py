"""Commands for the programs in tests/programs that need a GPU."""

import importlib.util
import shutil
import sys

from support import PROGRAMS, needs, plainly

NATIVE = "-arch=native"


def built(folder, *arguments):
    needs(shutil.which("nvcc"), "nvcc")
    plainly("nvcc", *arguments, "-o", folder / "program")
    return folder / "program"


def python(name, package):
    needs(importlib.util.find_spec(package), package)
    return [sys.executable, PROGRAMS / name]
