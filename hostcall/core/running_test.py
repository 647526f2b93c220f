"""The test that a process belongs to, where a ctest or pytest under `run` has started it."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hostcall.system import processes
from hostcall.wire.jobs import runs

_PYTEST = "PYTEST_CURRENT_TEST"
_CTESTS_OWN = re.compile(r"CTEST_|CMAKE_|DART_|DASHBOARD_")
_LOG_FOLDER = "/Testing/Temporary/"
_LISTING_SECONDS = 10.0


def of_process(pid: int) -> str | None:
    with contextlib.suppress(OSError, ValueError, LookupError, subprocess.SubprocessError):
        if ancestry := _ancestry(pid):
            return _from_ctest(ancestry) or _from_pytest(ancestry)
    return None


def _ancestry(pid: int) -> list[int]:
    """The process and its ancestors, as far as the program that `run` has started."""
    ancestry = []
    with contextlib.suppress(PermissionError):
        while pid > 1 and _at_start(pid, runs.VARIABLE):
            ancestry.append(pid)
            pid = processes.parent_of(pid)
    return ancestry


def _from_pytest(ancestry: list[int]) -> str | None:
    """pytest's own process runs many tests, and has no such name at its start."""
    test = (
        os.environ.get(_PYTEST)
        if processes.is_forked(ancestry[0])
        else _at_start(ancestry[0], _PYTEST)
    )
    return test.rpartition(" ")[0] if test and test != _at_start(ancestry[-1], _PYTEST) else None


def _from_ctest(ancestry: list[int]) -> str | None:
    """ctest tells a test nothing, so its command is sought in the list that ctest gives."""
    programs = [Path(f"/proc/{each}/comm").read_bytes() for each in ancestry[1:]]
    if b"ctest\n" not in programs:
        return None
    pid, parent = ancestry[programs.index(b"ctest\n") :][:2]
    command, environment = processes.words(pid, "cmdline"), set(processes.words(pid, "environ"))
    folder = os.path.realpath(f"/proc/{pid}/cwd")

    added = environment - set(processes.words(parent, "environ"))
    added = {entry for entry in added if not _CTESTS_OWN.match(entry)}

    def fit(test: dict[str, Any]) -> tuple[bool, bool, bool, int]:
        """A script's interpreter comes before the listed command, and `env` goes from it."""
        listed = test.get("command") or [None]
        shared = min(len(listed), len(command))
        properties = {each["name"]: each["value"] for each in test.get("properties", ())}
        variables = set(properties.get("ENVIRONMENT", ()))
        changes = properties.get("ENVIRONMENT_MODIFICATION", ())
        variables |= {each.replace("=set:", "=", 1) for each in changes if "=set:" in each}
        named = {each.partition("=")[0] for each in (*variables, *changes, *filter(None, listed))}
        # Otherwise a script has put that command in its own place, and it may be another test's.
        is_explained = all(entry.partition("=")[0] in named for entry in added)
        is_there = os.path.realpath(properties.get("WORKING_DIRECTORY", "")) == folder
        return (
            listed[-shared:] == command[-shared:] and is_explained,
            variables <= environment,
            is_there,
            shared + len(variables),
        )

    tests = _tests_of(parent, _at_start(pid, "CMAKE_CONFIG_TYPE"))
    best = max(map(fit, tests), default=(False,))
    names = [test["name"] for test in tests if best[0] and fit(test) == best]
    # Never by its arguments, which may hold secrets.
    return " or ".join(names) or f"{os.path.basename(command[0])} (process {pid})"


def _tests_of(ctest: int, configuration: str | None) -> list[dict[str, Any]]:
    """It is asked from another folder, since it would write over the log of the one that runs."""
    opened = (os.path.realpath(link) for link in Path(f"/proc/{ctest}/fd").iterdir())
    if not (log := next((path for path in opened if _LOG_FOLDER in path), None)):
        return []
    chosen = ["-C", configuration] if configuration else []
    command = [os.readlink(f"/proc/{ctest}/exe"), "--show-only=json-v1", *chosen]
    with tempfile.TemporaryDirectory(prefix="hostcall-ctest-") as folder:
        build = os.fsencode(log.rpartition(_LOG_FOLDER)[0])
        Path(folder, "CTestTestfile.cmake").write_bytes(b"subdirs([====[%s]====])\n" % build)
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_LISTING_SECONDS)
    return [] if done.returncode else list(json.loads(done.stdout)["tests"])


def _at_start(pid: int, variable: str) -> str | None:
    entries = (entry.partition("=") for entry in processes.words(pid, "environ"))
    return next((value for name, _, value in entries if name == variable), None)
