"""What every Python under `hostcall run` starts with. It then makes way for the user's own."""

from __future__ import annotations

import os
import sys

import _hostcall_watch  # type: ignore[import-not-found]


def _adapt(module: object) -> None:
    try:
        from hostcall import adapters
    except Exception as error:  # it is another environment's, or another Python's
        import json

        why = f"{sys.executable} cannot import hostcall ({error}): install it there too"
        try:
            with open(os.environ["HOSTCALL_REPORT"], "a") as report:
                print(json.dumps({"type": "Missed", "why": why}), file=report)
        except (KeyError, OSError):
            print(f"hostcall: not instrumented: {why}", file=sys.stderr)
    else:
        adapters.adapt(module)  # type: ignore[arg-type]


def _make_way() -> None:
    ours = sys.modules.pop(__name__)
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)  # the import that is under way looks for it


_hostcall_watch.install(_adapt)
_make_way()
