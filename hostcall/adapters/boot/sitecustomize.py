"""What every Python under `hostcall run` starts with. It then makes way for the user's own.

Any Python may run it, 2.7 too, so it has no annotation and no newer syntax.
"""

import os
import sys

try:
    if sys.version_info[:2] >= (3, 8):  # noqa: UP036
        __import__("_hostcall_start")
finally:
    _ours = sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, _ours)  # the import that is under way looks for it
