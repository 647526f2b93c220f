"""The TCP endpoint, and several daemons asked as one."""

import contextlib
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from fake_device import MALLOC, FakeDevice
from hostcall import HostcallError
from hostcall.wire.jobs import notes
from hostcall.wire.queries import remote
from hostcall_client import Client
from support import COMMAND, Daemon, free_port, hostcall_command, json_rows


def new_key(path):
    return remote.public_key(remote.ensure_secret(path)).hex()


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    """Two daemons with one key, which know us as ourselves and a stranger as another user."""
    monkeypatch.setenv("HOSTCALL_KEY_FILE", str(tmp_path / "mine"))
    monkeypatch.setenv("HOSTCALL_DAEMON_KEY", new_key(tmp_path / "theirs"))
    allow = f"{os.getuid()}:{new_key(tmp_path / 'mine')},60001:{new_key(tmp_path / 'other')}"
    with contextlib.ExitStack() as stack:
        daemons = {}
        for name in "ab":
            address = f"127.0.0.1:{free_port()}"
            flags = [f"--tcp-address={address}", f"--tcp-key-file={tmp_path}/theirs", "--shared"]
            daemons[address] = stack.enter_context(
                Daemon(tmp_path / name, *flags, "--tcp-allow", allow)
            )
        yield daemons


def device_in(daemon, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("HOSTCALL_HOME", str(daemon.home))
        return FakeDevice()


def flags(fleet):
    return [f"--connect={address}" for address in fleet]


@pytest.fixture
def jobs(fleet, monkeypatch):
    made = {}
    for size, (address, daemon) in enumerate(fleet.items(), 1):
        with device_in(daemon, monkeypatch) as device:
            device.print(b"line %d\n" % size)
            device.blocks(MALLOC, [(64, size)])
            device.link.notes.write(notes.Fault("fault", f"fault {size}", "k"))
        made[address] = device.id
    return made


def test_the_key_command_makes_a_key_once(tmp_path):
    path = tmp_path / "new" / "key"
    first = hostcall_command("key", path).stdout
    assert path.stat().st_mode & 0o777 == 0o600 and first.strip() not in path.read_bytes()
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().upper().replace(b"\n", b"\r\n"))
    assert hostcall_command("key", path).stdout == first
    path.write_text("ssh-ed25519 AAAA")
    assert b"is not a key" in hostcall_command("key", path, status=2).stderr


def test_reports_are_merged(fleet, jobs):
    a, b = jobs.items()

    def rows(*query, key):
        return [(row["host"], row["job"], row[key]) for row in json_rows(*query, *flags(fleet))]

    assert rows("ps", key="lines") == [(*b, 1), (*a, 1)]
    assert rows("tail", "fake", key="text") == [(*a, "line 1"), (*b, "line 2")]
    assert rows("errors", "fake", key="message") == [(*a, "fault 1"), (*b, "fault 2")]
    assert rows("leaks", "fake", key="bytes") == [(*b, 2), (*a, 1)]
    assert rows("leaks", a[1], key="bytes") == [(*a, 1)]
    assert f"{b[0]} {b[1]}".encode() in hostcall_command("tail", *flags(fleet)).stdout
    assert b"there is no job" in hostcall_command("tail", "none", *flags(fleet), status=2).stderr
    homes = [str(daemon.home) for daemon in fleet.values()]
    assert [job.host for job in Client(connect=homes).ps()] == homes[::-1]


def test_a_daemon_that_is_down_fails_the_command_and_hides_nothing(fleet, jobs):
    (up, _), (down, daemon) = fleet.items()
    daemon.stop()
    done = hostcall_command("leaks", "fake", "--json", "--check", *flags(fleet), status=2)
    assert [json.loads(line)["host"] for line in done.stdout.splitlines()] == [up]
    assert f"{down} does not answer".encode() in done.stderr
    with pytest.raises(HostcallError, match="does not answer"):
        Client(connect=list(fleet)).ps()


def test_following_two_daemons_across_a_restart(fleet, processes, monkeypatch):
    first, second = fleet.values()
    with device_in(first, monkeypatch) as a, device_in(second, monkeypatch) as b:
        follower = processes.spawn([*COMMAND, "tail", "-f", "--bare", *flags(fleet)])
        for number, device in enumerate((b, a, b, b, a)):
            if number == 3:
                second.kill()
                second.start()
            device.print(b"%d\n" % number)
            assert follower.stdout.readline() == f"{number}\n"
    assert (follower.stdout.read(), follower.stderr.read(), follower.wait()) == ("", "", 0)


def test_a_restart_is_awaited_though_the_dying_daemon_hangs_up(fleet):
    address, daemon = next(iter(fleet.items()))
    with Client(connect=[address]) as client, ThreadPoolExecutor() as pool:
        client.ps()
        daemon.kill()
        # A process that is killed can drop its connections while it still listens.
        with socket.create_server(("127.0.0.1", remote.Address.parse(address).port)) as dying:
            dying.settimeout(30)
            answer = pool.submit(client.ps)
            for _ in range(3):
                dying.accept()[0].close()
        daemon.start()
        assert answer.result() == []


def test_a_key_is_its_user(fleet, jobs, tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTCALL_KEY_FILE", str(tmp_path / "other"))
    with Client(connect=list(fleet)) as client:
        assert client.ps() == []
        with pytest.raises(HostcallError, match="there is no job"):
            client.rm(next(iter(jobs.values())))


def test_wrong_keys_are_named(fleet, tmp_path, monkeypatch):
    address, stranger = next(iter(fleet)), new_key(tmp_path / "stranger")
    with pytest.raises(HostcallError, match="see whether that is its public key"):
        Client(connect=[f"{stranger}@{address}"]).ps()
    monkeypatch.setenv("HOSTCALL_KEY_FILE", str(tmp_path / "stranger"))
    with pytest.raises(HostcallError, match=f"tcp_allow needs USER:{stranger}"):
        Client(connect=[address]).ps()
    monkeypatch.setenv("HOSTCALL_KEY_FILE", str(tmp_path / "none"))
    with pytest.raises(HostcallError, match="`hostcall key` makes one"):
        Client(connect=[address]).ps()
    monkeypatch.delenv("HOSTCALL_DAEMON_KEY")
    assert b"KEY@HOST:PORT" in hostcall_command("ps", "--connect", address, status=2).stderr


def test_a_client_with_no_key_is_turned_away(fleet):
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        ends = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        with client.get_monitor_socket(ends) as events:
            client.connect(f"tcp://{next(iter(fleet))}")
            assert events.recv_multipart()[0][:2] == zmq.EVENT_DISCONNECTED.to_bytes(2, "little")
