"""Keeping hostcall's own processes clear of a PYTHONPATH that is meant for the user's program."""

import os
import sys


def put_own_packages_first() -> None:
    """Call it before any dependency is imported. PYTHONPATH may have the packages of another
    Python. It stays in reach, since hostcall or the user's host functions may be installed so."""
    given = {*map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))}
    own = os.path.abspath(os.path.join(__file__, "../../.."))
    sys.path.sort(key=lambda entry: entry != own if own in given else entry in given)
