"""Running the trial's program, with a daemon and a home that are thrown away, and judging it."""

import contextlib
import os
import resource
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

from hostcall.errors import HostcallError
from hostcall.interposer import self_check
from hostcall.interposer.self_check import Verdict
from hostcall.wire.homes import home, launcher
from hostcall_client.client import Client
from hostcall_client.machine import answers
from hostcall_client.machine.trial import program
from hostcall_client.output.lines import Line

_NAME = "self-check"
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT)


class _TimeIsUp(BaseException):
    """Nothing that it interrupts takes it for an error of its own."""


def _verdict(index: int) -> Verdict:
    command = (*self_check.TRIAL, "program", str(index))
    flags = ("--quiet", "--no-replay", "--ring-bytes=1MiB", "--heap-limit=64MiB")
    with _own_home(), Client() as client:
        done = subprocess.run(
            [*answers.RUN, f"--name={_NAME}", *flags, "--", *command],
            capture_output=True,
            text=True,
            errors="replace",
        )
        missed = answers.missed_in(done.stderr)
        if jobs := [job for job in client.ps() if job.backend == "cuda"]:
            if done.returncode == program.BROKEN:
                return Verdict("failed", missed or answers.last_of(done.stdout))
            if -done.returncode in _CRASHES:
                return Verdict("failed", f"its program got {signal.Signals(-done.returncode).name}")
        if done.returncode == program.UNABLE:
            raise HostcallError(answers.last_of(done.stdout))
        if missed or done.returncode or not jobs:
            raise HostcallError(missed or answers.last_of(done.stderr))
        if not (wrong := _wrong_records(client)):
            return Verdict("passed")
        if any(job.dropped or job.evicted or job.problems for job in jobs):
            raise HostcallError("its daemon could not store all records")
        return Verdict("failed", wrong)


def _wrong_records(client: Client) -> str | None:
    lines = [(line.kernel, line.text) for line in client.tail(_NAME) if isinstance(line, Line)]
    if any(text == program.NO_MEMORY for _, text in lines):
        raise HostcallError("its kernel got no memory")
    if Counter(lines) != Counter((program.SERVICES, text) for text in program.LINES):
        return "printf did not give the right lines"
    leaks = [(each.kernel, each.blocks, each.bytes) for each in client.leaks(_NAME, memory="heap")]
    blocks = program.THREADS
    if leaks != [(program.SERVICES, blocks, blocks * program.KEPT_BYTES)]:
        return "malloc and free did not leave the right blocks"
    errors = [(each.kernel, each.message, each.line) for each in client.errors(_NAME)]
    if errors != [(program.ASSERT, program.ASSERTED, program.ASSERT_LINE)]:
        return "a failed assert was not recorded as it should be"
    return None


@contextlib.contextmanager
def _own_home() -> Iterator[None]:
    """Its daemon has none of the user's settings, so it forwards nothing and has no port."""
    with tempfile.TemporaryDirectory(
        prefix="hostcall-trial-", ignore_cleanup_errors=True
    ) as folder:
        (settings := Path(folder, "hostcall.toml")).touch()
        os.environ.update(HOSTCALL_HOME=f"{folder}/home", HOSTCALL_CONFIG=str(settings))
        with subprocess.Popen(launcher.daemon_command(), stdout=subprocess.DEVNULL) as daemon:
            try:
                while not (connection := home.connect(home.find(), 1.0)):
                    if daemon.poll() is not None:
                        raise HostcallError("its daemon could not start")
                    time.sleep(0.01)
                connection.close()
                yield
            finally:
                settings.unlink()  # so that a companion that is left can start no other
                daemon.kill()
                with contextlib.suppress(FileNotFoundError):  # nor spool there as it is deleted
                    Path(folder, "home").rename(Path(folder, "ended"))


def main(index: int, seconds: int) -> None:
    """Prints the verdict. It ends in time and leaves nothing, even if its starter has gone."""

    def give_up(*_: object) -> None:
        raise _TimeIsUp

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a companion passes on its program's
    signal.signal(signal.SIGALRM, give_up)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        signal.alarm(seconds)
        verdict = _verdict(index)
    except _TimeIsUp:
        verdict = self_check.too_slow(seconds)
    except Exception as error:
        verdict = self_check.undecided(error)
    signal.alarm(0)
    print(msgspec.json.encode(verdict).decode(), flush=True)
