"""The units, checked by systemd's own tools, and the daemon's side of its protocols."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from fake_device import FakeDevice
from fake_manager import FakeManager
from hostcall.wire.homes import launcher
from hostcall.wire.queries import remote
from hostcall_client import Client
from hostcall_service.system import config
from support import (
    TESTS,
    ended,
    eventually,
    free_port,
    hostcall_command,
    needs,
    numbers,
    print_numbers,
    story,
)


def tool(name):
    return needs(shutil.which(name), name)


def analyze(*arguments, **environment):
    command = [tool("systemd-analyze"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_system_units_are_sound_and_tight(tmp_path):
    hostcall_command("install", "--root", tmp_path)
    service = tmp_path / "etc/systemd/system/hostcall.service"
    assert f'ExecStart="{sys.executable}" ' in service.read_text()
    assert "\nMemoryMax=" in service.read_text()
    assert "hostcall" not in analyze("verify", service, service.with_suffix(".socket")).stderr
    report = analyze("security", "--offline=true", service).stdout
    assert float(re.search(r"exposure level for hostcall.service: ([\d.]+)", report)[1]) <= 2.0


def test_the_user_units_are_sound(tmp_path):
    places = {"XDG_CONFIG_HOME": str(tmp_path), "XDG_STATE_HOME": "/tmp/100% sure"}
    hostcall_command("install", "--user", env=os.environ | places)
    service = tmp_path / "systemd/user/hostcall.service"
    assert '"--home=/tmp/100%% sure/hostcall/%H"' in service.read_text()
    assert "\nMemoryMax=" in service.read_text()
    units = (service, service.with_suffix(".socket"))
    done = analyze("--user", "verify", *units, XDG_RUNTIME_DIR=str(tmp_path), **places)
    assert "hostcall" not in done.stderr


def test_every_setting_works_under_the_units_restrictions(home, tmp_path, monkeypatch, attach):
    needs(os.getuid() == 0, "root, to make a mount namespace")
    tool("systemd-analyze")
    hostcall_command("install", "--root", tmp_path)
    inside, metrics, tcp = Path("/var/lib/hostcall"), free_port(), free_port()
    monkeypatch.setenv("HOSTCALL_KEY_FILE", str(home / "key"))
    with (
        FakeManager(home, WATCHDOG_USEC="30000000") as manager,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal,
    ):
        key = remote.public_key(remote.ensure_secret(home / "key")).hex()
        journal.bind(str(home / "journal"))
        journal.settimeout(60)
        settings = {
            "metrics_address": f"127.0.0.1:{metrics}",
            "tcp_address": f"localhost:{tcp}",
            "tcp_key_file": f"{inside}/key",
            "tcp_allow": f"root:{key}",
            "journal_socket": f"{inside}/journal",
            "forward_lines": 1,
        }
        # The others are numbers and switches, which are in use whatever their value.
        assert {name for name in config.SETTINGS if not getattr(config.Config, name)} == {*settings}
        (home / "settings").write_text(
            "".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items())
        )
        unit = tmp_path / "etc/systemd/system/hostcall.service"
        restrict = [
            sys.executable,
            str(TESTS / "restricted.py"),
            str(unit),
            str(home),
        ]
        manager.start([*restrict, f"--config={inside}/settings"])
        status = Path(f"/proc/{manager.pid}/status").read_text()
        assert "Seccomp:\t2" in status and "CapEff:\t0000000000000000" in status

        with attach() as job:
            print_numbers(job, 100)
        with Client(connect=[f"{key}@localhost:{tcp}"]) as client:
            assert numbers(client, job) == list(range(100))
            assert client.ps(job.id)[0].user == "root"
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            scraped = direct.open(f"http://127.0.0.1:{metrics}/metrics").read()
            assert job.id.encode() in scraped and b"process_open_fds" in scraped
            while b"device output" not in journal.recv(1 << 20):
                pass
            assert [entry for entry in client.logs() if entry["level"] != "info"] == []
        assert manager.stop(signal.SIGTERM) == 0


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--tcp-key-file=/home/ada/key", b"hides /home"),
        ("--journal-socket=/var/tmp/journal", b"hides /var/tmp"),
        ("--metrics-address=127.0.0.1:80", b"no port below 1024"),
    ],
)
def test_a_check_names_what_the_unit_forbids(flag, advice):
    check = ("serve", "--check", f"--config={os.devnull}", flag)
    assert advice in hostcall_command(*check, "--system").stderr
    assert hostcall_command(*check).stderr == b""


def test_installing_again_keeps_the_settings(tmp_path):
    hostcall_command("install", "--root", tmp_path, umask=0o077)
    settings = tmp_path / "etc/hostcall/hostcall.toml"
    assert (settings.stat().st_mode & 0o777, settings.parent.stat().st_mode & 0o777) == (
        0o644,
        0o755,
    )
    settings.write_text("user_jobs = 5\n")
    assert b"kept" in hostcall_command("install", "--root", tmp_path).stdout
    assert settings.read_text() == "user_jobs = 5\n"


def test_a_job_activates_the_daemon(home, processes, attach, client):
    home.mkdir()
    (home / "shared").touch()
    listen = ["--seqpacket", f"--listen={home}/attach.sock", "--setenv=HOSTCALL_HOME"]
    listen += ["--setenv=PYTHONPATH", "--setenv=XDG_CONFIG_HOME"]
    activator = processes.spawn(
        [tool("systemd-socket-activate"), *listen, *launcher.daemon_command()]
    )
    assert activator.stderr.readline().startswith("Listening on")
    assert not (home / "store.json").exists()
    with attach() as job:
        print_numbers(job, 100)
    assert numbers(client, job) == list(range(100))
    assert client.status().pid == activator.pid
    activator.terminate()
    assert activator.wait() == 0 and (home / "attach.sock").exists()


@pytest.fixture
def manager(home):
    with FakeManager(home, WATCHDOG_USEC="400000") as manager:
        manager.start()
        yield manager


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_under_a_job_that_goes_on(manager, attach, client, number):
    job = attach(ring_bytes=64 << 10, patience=60.0)
    print_numbers(job, 100_000)
    assert eventually(lambda: set(manager.store) == {f"segment-{job.id}", f"process-{job.id}"})
    assert manager.stop(number) == (0 if number == signal.SIGTERM else -number)
    assert number == signal.SIGKILL or eventually(lambda: "STOPPING=1" in manager.messages)
    manager.start()
    job.close()
    assert numbers(client, job) == list(range(100_000))
    assert client.ps(job.id)[0].state == "exited"
    assert eventually(lambda: not manager.store)


def test_the_descriptor_store_keeps_what_a_job_wrote_before_both_died(manager, processes, client):
    process = processes.start("""
    job = hostcall.attach(echo=False)
    print(job.id, flush=True), sys.stdin.readline()
    print_numbers(job, 1000)
    job._device.wait(None)
    os.kill(os.getpid(), 9)
    """)
    job = process.stdout.readline().strip()
    eventually(lambda: len(manager.store) == 2)
    # A job that saw its daemon go would leave its segment in the socket's queue as well.
    os.kill(manager.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, manager.pid, os.WSTOPPED)
    process.communicate("\n")
    manager.stop(signal.SIGKILL)
    manager.store["segment-unknown"] = os.memfd_create("stale")
    manager.start()
    info = ended(client, job)
    assert (info.state, info.dropped, info.dropped_exact) == ("lost", 0, True)
    assert numbers(client, job) == list(range(1000))
    assert eventually(lambda: not manager.store)


def test_the_watchdog_is_fed_only_while_draining_works(home, manager, client):
    def complaints():
        return (home / "daemon.log").read_text().count("a polling thread is stuck")

    with FakeDevice() as device:
        eventually(lambda: manager.messages.count("WATCHDOG=1") > 2)
        hanging = home / "jobs" / device.id / "print.0000000000000000"
        os.mkfifo(hanging)  # opening it blocks, as a dead disk would
        before = complaints()
        device.print(b"line\n")
        eventually(lambda: complaints() > before + 3)
        fed, before = manager.messages.count("WATCHDOG=1"), complaints()
        eventually(lambda: complaints() > before + 5)
        assert manager.messages.count("WATCHDOG=1") == fed
        manager.stop(signal.SIGKILL)
        hanging.unlink()
        manager.start()
        eventually(lambda: manager.messages.count("WATCHDOG=1") > fed + 2)
    assert story(client, device.id) == ["line"]
