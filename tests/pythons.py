"""Other versions of Python than the tests' own."""

import os
import shutil
import subprocess

from support import needs


def python(version):
    """From PATH, or from the folders in HOSTCALL_TEST_PYTHONS."""
    folders = [os.environ.get("HOSTCALL_TEST_PYTHONS", ""), os.environ["PATH"]]
    found = shutil.which(f"python{version}", path=os.pathsep.join(filter(None, folders)))
    works = found and not subprocess.run([found, "-c", ""], capture_output=True).returncode
    needs(works, f"Python {version}")
    return found
