"""`hostcall run`: starts a program with our adapters in reach, and passes signals on to it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import os
import re
import resource
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from hostcall import paths
from hostcall.core import identity
from hostcall.errors import HostcallError
from hostcall.text import remark
from hostcall.wire import home, memory_kinds, runs

_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
}
_FROM_THE_KERNEL = 0x80  # as a terminal's signals are, which the program has had too
_LAUNCHERS = re.compile(r"(python|pypy)[\d.]*|torchrun|accelerate|deepspeed")


def default_name(command: Sequence[str]) -> str:
    """A run's name: the program's, or that of the script which an interpreter is given."""
    program = os.path.basename(command[0])
    if _LAUNCHERS.fullmatch(program):
        for before, word in itertools.pairwise(command):
            if word.endswith(".py"):
                return identity.name_of_script(word)
            if before == "-m" and not word.startswith("torch.distributed"):
                return word
    return program[:256] or "run"


def execute(
    command: Sequence[str], settings: runs.Settings, stand_in: bool, hang: float | None = None
) -> tuple[int, list[runs.Event]]:
    """Returns the program's status, which is negative for a signal, and what was reported."""
    descriptor, path = tempfile.mkstemp(prefix="hostcall-run-")
    with open(descriptor, "rb") as report:
        python_path = [str(paths.BOOT), os.environ.get("PYTHONPATH")]
        environment = {
            **os.environ,
            runs.VARIABLE: msgspec.json.encode(settings).decode(),
            runs.REPORT_VARIABLE: path,
            "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
            "HOSTCALL_STUB": str(paths.STAND_IN),
            "HOSTCALL_PYTHON": sys.executable,
            "HOSTCALL_PYTHONPATH": _own_python_path(),
        }
        environment.pop(memory_kinds.VARIABLE, None)
        if settings.memory:
            environment[memory_kinds.VARIABLE] = settings.memory
        if settings.functions:
            environment[runs.FUNCTIONS_VARIABLE] = "1"
        environment.pop(runs.EXACT_VARIABLE, None)
        if settings.exact:
            environment[runs.EXACT_VARIABLE] = "1"
            flags = os.environ.get("NVCC_APPEND_FLAGS", "")  # for torch's extensions
            environment["NVCC_APPEND_FLAGS"] = f"{flags} -lineinfo".lstrip()
        environment.pop("LD_PRELOAD", None)
        if preloaded := _preloaded(stand_in):
            environment["LD_PRELOAD"] = preloaded
        if stand_in:  # or a program with gcc's AddressSanitizer would refuse to start behind it
            asked = os.environ.get("ASAN_OPTIONS")
            environment["ASAN_OPTIONS"] = ":".join(
                filter(None, ["verify_asan_link_order=0", asked])
            )
        if os.environ.get("HOSTCALL_HOME"):  # the program may change its directory
            environment["HOSTCALL_HOME"] = str(home.find().store)
        ended = threading.Event()
        beside = functools.partial(_watch, settings.tokens[-1], hang, ended)
        try:
            status = _supervise(command, environment, beside)
        finally:
            ended.set()
            if settings.exact:
                runs.remove_dump_pipes(path)
            Path(path).unlink(missing_ok=True)  # a cleaner of /tmp may have been there
        events = runs.read_events(report.read())
    for event in events:  # to a `hostcall run` around this one
        if isinstance(event, runs.Missed | runs.Served | runs.Finished) and runs.settings():
            runs.report(event)
    return status, events


def _own_python_path() -> str:
    """For companions, which may start in another directory, and need no adapters."""
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return os.pathsep.join(os.path.abspath(entry) for entry in entries if entry != str(paths.BOOT))


def _preloaded(stand_in: bool) -> str:
    """The user's own libraries stay first."""
    entries = re.split("[: ]", os.environ.get("LD_PRELOAD", ""))
    kept = [entry for entry in entries if entry and not entry.endswith(paths.STAND_IN.name)]
    if stand_in and re.search("[: ]", str(paths.STAND_IN)):
        why = f"{paths.PACKAGE} has a space or a colon"
        remark(f"not instrumented: finished kernels and launches, since {why}")
    elif stand_in:
        kept.append(str(paths.STAND_IN))
    return ":".join(kept)


def _supervise(
    command: Sequence[str], environment: dict[str, str], beside: Callable[[], None]
) -> int:
    """`beside` runs on a thread that gets no signals."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, there would be no status
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        pythons_own = (signal.SIGPIPE, signal.SIGXFSZ)
        child = os.posix_spawnp(
            command[0], [*command], environment, setsigmask=before, setsigdef=pythons_own
        )
    except OSError as error:
        raise HostcallError(f"cannot run {command[0]}: {error.strerror}") from None
    threading.Thread(target=beside, daemon=True).start()
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        got = signal.sigwaitinfo(awaited)
        # A terminal's hangup goes to the session's leader alone.
        hangup = got.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()
        if got.si_signo != signal.SIGCHLD and (got.si_code != _FROM_THE_KERNEL or hangup):
            os.kill(child, got.si_signo)
    while signal.sigtimedwait(awaited, 0):  # those that were meant for the program
        pass
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return os.waitstatus_to_exitcode(ended[1])


def _watch(token: str, hang: float | None, ended: threading.Event) -> None:
    """While the program runs: starts the daemon, loads what the end needs, and watches for a hang.
    Whoever needs the daemon reports a failure."""
    from hostcall.wire import launcher  # these would slow the program's start

    with contextlib.suppress(HostcallError):
        launcher.dial(home.find(), 1.0).close()
    importlib.import_module("hostcall_client.run.verdict")
    if hang:
        from hostcall_client.run import hang_report

        hang_report.watch(token, hang, ended)


def exit_as(status: int) -> None:
    """Ends as the program did, by the same signal too. Python's own ending is left out, since
    whoever waits for the run would wait for that too."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):  # the program's status matters more
            stream.flush()
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(128 - status if status < 0 else status)
