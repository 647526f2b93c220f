"""A daemon whose disk a test can fill."""

import contextlib
import subprocess
from pathlib import Path

from support import Daemon, needs


@contextlib.contextmanager
def on_a_small_disk(home):
    """Its jobs are on a file system of 8 MiB. Yields the way into that."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    needs(subprocess.run([*unshare, "true"]).returncode == 0, "mount namespaces")
    (home / "jobs").mkdir(parents=True)
    mount = ["sh", "-c", 'mount -t tmpfs -o size=8m small "$0" && exec "$@"', str(home / "jobs")]
    with Daemon(home, under=[*unshare, *mount]) as daemon:
        yield Path(f"/proc/{daemon.process.pid}/root{home}/jobs")


def fill(path):
    with contextlib.suppress(OSError), path.open("ab", buffering=0) as file:
        while file.write(bytes(1 << 16)):
            pass
