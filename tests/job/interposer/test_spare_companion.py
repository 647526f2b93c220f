"""The later processes of a run get forks of a spare companion, if those are as good as their own."""

import contextlib
import json
import os
import shlex
import signal
import socket
from pathlib import Path

import pytest

from hostcall.system import processes as linux
from support import COMMAND, eventually, needs

# A fork of the spare has the arguments of the companion that the spare came from.
PRINTING = """import json, resource, sys
exec(sys.argv[1])
start(); launch(kernels()[0], "print x"), wait()
words = Path(f"/proc/{companion()}/cmdline").read_bytes().split(b"\\0")
print(json.dumps([os.getpid(), companion(), int(words[-2]) != os.getpid()]), flush=True)
"""


class Shell:
    """A run whose programs start one after another."""

    def __init__(self, fake, processes, *flags):
        self._program = shlex.join(map(str, fake(PRINTING)))
        self.run = processes.spawn([*COMMAND, "run", "--name=job", *flags, "--", "sh"])

    def type(self, line):
        print(line, file=self.run.stdin, flush=True)

    def is_forked_for(self, before="", code="pass"):
        self.type(f"{before} {self._program} {shlex.quote(code)}")
        assert self.run.stdout.readline() == "x\n"
        self.pid, self.companion, is_forked = json.loads(self.run.stdout.readline())
        return is_forked

    def spare(self):
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                name, variables = (Path(path, file).read_bytes() for file in ("comm", "environ"))
                if name == b"hostcall-spare\n" and b"=/proc/%d/fd/" % self.run.pid in variables:
                    return int(path.name)
        return None

    def await_spare(self):
        """A program goes without a spare that is slow to import."""
        eventually(self.spare)
        eventually(lambda: "SIGCHLD" in ignored_signals(self.spare()))
        return self.spare()


def ignored_signals(pid):
    mask = int(Path(f"/proc/{pid}/status").read_text().partition("SigIgn:")[2].split()[0], 16)
    return {each.name for each in signal.Signals if mask >> each - 1 & 1}


@pytest.fixture
def shell(fake, home, processes):
    shell = Shell(fake, processes)
    assert not shell.is_forked_for()
    shell.await_spare()
    return shell


def test_a_fork_has_its_programs_own_variables_and_job(shell, client):
    assert shell.is_forked_for(code="os.environ['RANK'] = '7'")
    seventh = shell.pid
    assert shell.is_forked_for()
    ranks = {job.pid: job.labels.get("rank") for job in client.ps("job")}
    assert (len(ranks), ranks[seventh], ranks[shell.pid]) == (3, "7", None)


def test_a_fork_keeps_nothing_of_the_spares(shell, tmp_path):
    code = f"os.chdir({str(tmp_path)!r}); import atexit, time; atexit.register(time.sleep, 60)"
    assert shell.is_forked_for(code=code)
    assert os.readlink(f"/proc/{shell.companion}/cwd") == str(tmp_path)
    assert os.getsid(shell.companion) == shell.companion
    assert "SIGCHLD" not in ignored_signals(shell.companion)
    os.kill(shell.pid, signal.SIGKILL)
    eventually(lambda: not linux.is_alive(shell.companion))


@pytest.mark.parametrize(
    ("before", "code"),
    [
        ("nice", "pass"),
        ("", "resource.setrlimit(resource.RLIMIT_NOFILE, (900, 900))"),
        ("", "os.umask(0o71)"),
        ("HOSTCALL_PATCH=on", "pass"),
        ("", "os.environ['LD_LIBRARY_PATH'] += ':/opt/other'"),
    ],
)
def test_a_process_that_differs_starts_its_own(shell, before, code):
    needs(before != "nice" or os.nice(0) < 19, "a priority that can be lowered")
    assert not shell.is_forked_for(before, code)


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_spare_that_does_not_answer_is_done_without(shell, number):
    os.kill(spare := shell.spare(), number)
    try:
        assert not shell.is_forked_for()
    finally:
        if number == signal.SIGSTOP:
            os.kill(spare, signal.SIGKILL)


def test_a_request_that_is_cut_short_does_not_end_it(shell):
    variables = dict(entry.split("=", 1) for entry in linux.words(shell.spare(), "environ"))
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"\0hostcall-spare{variables['HOSTCALL_REPORT']}")
        connection.sendall(b"abc")
    assert shell.is_forked_for()


def test_it_ends_with_the_run(shell):
    spare = shell.spare()
    shell.type("exit")
    assert shell.run.wait(60) == 0
    eventually(lambda: not linux.is_alive(spare), seconds=5)


def test_a_run_with_dumps_has_none(fake, home, processes):
    shell = Shell(fake, processes, "--exact")
    assert not shell.is_forked_for() and not shell.is_forked_for() and not shell.spare()
