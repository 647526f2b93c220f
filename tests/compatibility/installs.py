"""Using an install of hostcall, of any version, through its public commands alone."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Install:
    """The hostcall that a Python has."""

    python: str | Path

    def command(self, *arguments):
        return [str(self.python), "-P", "-m", "hostcall_client", *map(str, arguments)]

    def run(self, *arguments, **environment):
        command = self.command(*arguments)
        return subprocess.run(command, capture_output=True, env=os.environ | environment)

    def script(self, name, *arguments):
        """The command that runs a module of this package."""
        start = f"import runpy, sys; sys.path.append({str(TESTS)!r}); "
        start += f"runpy.run_module('compatibility.{name}', run_name='__main__')"
        return [str(self.python), "-P", "-c", start, *map(str, arguments)]

    def exchange(self, name, *arguments, given=None):
        """Runs a module of this package that reads JSON and prints JSON."""
        command = self.script(name, *arguments)
        done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    @contextlib.contextmanager
    def serving(self, home, *flags, stderr=subprocess.DEVNULL):
        """Yields the daemon's process, once it answers."""
        command = self.command("serve", f"--home={home}", *flags)
        with subprocess.Popen(command, stderr=stderr) as daemon:
            try:
                wait_until(lambda: _answers(home) or daemon.poll() is not None)
                assert daemon.returncode is None, f"{command} ended with {daemon.returncode}"
                yield daemon
            finally:
                daemon.terminate()


TODAY = Install(sys.executable)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def tcp_settings(install, folder):
    """Makes keys. Returns an address, the daemon's flags, and the variables of its client."""
    address = free_address()
    daemon_key = install.run("key", folder / "daemon.key").stdout.decode().strip()
    client_key = install.run("key", folder / "client.key").stdout.decode().strip()
    flags = [
        f"--tcp-address={address}",
        f"--tcp-key-file={folder}/daemon.key",
        f"--tcp-allow={os.getuid()}:{client_key}",
    ]
    variables = {"HOSTCALL_DAEMON_KEY": daemon_key, "HOSTCALL_KEY_FILE": f"{folder}/client.key"}
    return address, flags, variables


def _answers(home):
    """Through a descriptor, since the home's path may be too long for a socket's address."""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        folder = os.open(home, os.O_PATH)
        stack.callback(os.close, folder)
        probe = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        probe.connect(f"/proc/self/fd/{folder}/attach.sock")
        return True
    return False
