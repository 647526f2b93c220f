"""Jobs and `hostcall run` beside a daemon of another protocol."""

import re
import shlex
import sys

import pytest

import hostcall
from fake_device import FakeDevice
from hostcall.core import daemon_link
from hostcall.wire import PROTOCOL
from hostcall.wire.homes import launcher
from hostcall_client import Client
from support import COMMAND, Daemon, Processes, ended, serving_pid, story, under_run

OLDER_AND_NEWER = pytest.mark.parametrize("protocol", [PROTOCOL - 1, PROTOCOL + 1])
PRINTING = f"""{Processes.PRELUDE}
with hostcall.attach() as job:
    print_numbers(job, 1)
print(job.id)"""


def daemon_of(protocol, home, monkeypatch):
    code = (
        f"import runpy, hostcall.wire; hostcall.wire.PROTOCOL = {protocol}\n"
        "runpy.run_module('hostcall_service', run_name='__main__')"
    )
    with monkeypatch.context() as patch:
        patch.setattr(launcher, "daemon_command", lambda: [sys.executable, "-P", "-c", code])
        return Daemon(home)


@pytest.fixture
def own_homes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "a state"))
    yield tmp_path / "a state" / "hostcall"
    for home in tmp_path.glob("a state/hostcall/*"):
        Daemon.stop_whoever_serves(home)


@OLDER_AND_NEWER
def test_a_job_says_which_side_is_older(home, monkeypatch, protocol):
    older = "daemon" if protocol < PROTOCOL else "job"
    with daemon_of(protocol, home, monkeypatch), pytest.raises(hostcall.HostcallError) as raised:
        hostcall.attach()
    [line] = str(raised.value).splitlines()
    assert line.startswith(f"the {older}'s hostcall is older") and "upgrade it" in line


@OLDER_AND_NEWER
def test_run_says_so_once_and_uses_a_daemon_of_its_own(home, own_homes, monkeypatch, protocol):
    with daemon_of(protocol, home, monkeypatch):
        # The check passes only if the closing queries find the program's job.
        runs = [under_run(sys.executable, "-Pc", PRINTING, flags=["--check"]) for _ in range(2)]
    [own] = own_homes.iterdir()
    assert not list((home / "jobs").iterdir())
    for out, err, name in runs:
        printed, job = out.split()
        [line] = [line for line in err.splitlines() if "protocol" in line]
        assert printed == "0" and ("is older" if protocol < PROTOCOL else "is newer") in line
        variable, *command = shlex.split(re.search("`(HOSTCALL_HOME=.*)`", line)[1])
        assert (variable, command) == (f"HOSTCALL_HOME={own}", ["hostcall", "why", name])
        with Client(own) as client:
            assert story(client, job) == ["0"]


def test_run_keeps_to_a_daemon_of_its_protocol_and_is_not_logged(daemon, own_homes, client):
    _, err, name = under_run("true")
    assert "protocol" not in err and not own_homes.exists() and client.ps(name)
    assert "attach refused" not in [entry["event"] for entry in client.logs()]


def test_the_program_starts_while_the_daemon_is_stopped(daemon, own_homes, processes):
    with daemon.stopped():
        process = processes.spawn([*COMMAND, "run", "--", "sh", "-c", "echo $HOSTCALL_HOME"])
        assert process.stdout.readline() == f"{daemon.home}\n"
    assert process.wait() == 0 and serving_pid(daemon.home) == daemon.process.pid


@pytest.mark.serve("--shared")
def test_a_running_job_finishes_with_an_upgraded_daemon(daemon, client, monkeypatch):
    with FakeDevice() as device:
        device.print(b"before\n")
        monkeypatch.setattr(daemon_link, "PROTOCOL", PROTOCOL - 1)
        daemon.stop()
        daemon.start()
        device.print(b"after\n")
        device.wait()
    assert ended(client, device.id).state == "exited"
    assert story(client, device.id) == ["before", "after"]
