"""The releases that have a record, and a real install of each.

As a script, it installs those that are not in the cache yet.
"""

import fcntl
import os
import re
import subprocess
import sys
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path

import platformdirs

CHECKOUT = Path(__file__).resolve().parents[2]
RECORDS = Path(__file__).resolve().parent / "records"
# No test times a release, so each of its modules is built as one file, with no optimization.
_QUICK_BUILD = (
    "-DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG"
)


@dataclass(frozen=True)
class Release:
    """A release, whose record is a folder of its name. That is its version, with a dash and its
    commit if an earlier release has the same version."""

    name: str

    def __str__(self):
        return self.name

    @property
    def version(self):
        return self.name.partition("-")[0]

    @property
    def record(self):
        return RECORDS / self.name

    @property
    def commit(self):
        return (self.record / "commit").read_text().strip()

    @property
    def variable(self):
        """Names an install to use in place of the cached one."""
        return "HOSTCALL_TEST_RELEASE_" + re.sub(r"\W", "_", self.name).upper()

    @property
    def _venv(self):
        name = f"{self.commit[:12]}-{sys.implementation.cache_tag}"
        return platformdirs.user_cache_path("hostcall-releases") / name

    def python(self, scratch):
        """A Python that has this release, or None."""
        if given := os.environ.get(self.variable):
            path = Path(given).absolute()
            return _python_with(path, scratch) if path.is_dir() else path
        python = self._venv / "bin/python"
        return python if (self._venv / "complete").exists() and python.exists() else None

    def install(self):
        if os.environ.get(self.variable):
            return
        self._venv.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{self._venv}.lock", "w") as lock, tempfile.TemporaryDirectory() as source:
            fcntl.flock(lock, fcntl.LOCK_EX)  # other checkouts share the cache
            if self.python(source):
                return
            print(f"Building the release {self} into {self._venv}", file=sys.stderr)
            _check_out(self.commit, source)
            venv.create(self._venv, clear=True, symlinks=True)
            pip = [sys.executable, "-m", "pip", "--python", self._venv / "bin/python"]
            install = [*pip, "install", "--quiet", "--no-compile", f"{source}[nvrtc12]", "pytest"]
            subprocess.run(install, env=os.environ | {"CMAKE_ARGS": _QUICK_BUILD}, check=True)
            (self._venv / "complete").touch()


RELEASES = [Release(path.name) for path in sorted(RECORDS.iterdir())]


def _check_out(commit, folder):
    """A shallow clone lacks the commit, which then comes from where it was cloned."""

    def git(place, *arguments):
        done = subprocess.run(["git", "-C", place, *arguments], capture_output=True, text=True)
        return done.stdout.strip() if done.returncode == 0 else None

    git(folder, "init")
    for source in filter(None, (CHECKOUT, git(CHECKOUT, "remote", "get-url", "origin"))):
        git(folder, "fetch", "--depth=1", "--", source, commit)
        if git(folder, "checkout", commit) is not None:
            return
    sys.exit(f"neither this checkout nor its origin has the commit {commit}")


def _python_with(target, folder):
    """A Python that has what `pip install --target` wrote, and after that this one's packages."""
    venv.create(folder, symlinks=True)
    [packages] = Path(folder).glob("lib/*/site-packages")
    line = f"import sys; sys.path[:] = [{str(target)!r}, *sys.path, *{sys.path!r}]\n"
    (packages / "release.pth").write_text(line)
    return Path(folder, "bin/python")


if __name__ == "__main__":
    for release in RELEASES:
        release.install()
