"""Runs one benchmark, by the name of its file: python benchmarks/run.py NAME [ARGUMENTS]"""

from __future__ import annotations

import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def main(name: str = "", *arguments: str) -> None:
    scripts = {path.stem: path for path in HERE.glob("*/*.py") if "__main__" in path.read_text()}
    if name not in scripts:
        sys.exit(f"{__doc__}\nNAME is one of: {', '.join(sorted(scripts))}")
    # Benchmarks start themselves again, and those processes need the harness too.
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", str(scripts[name]), *arguments]
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": path})


if __name__ == "__main__":
    main(*sys.argv[1:])
