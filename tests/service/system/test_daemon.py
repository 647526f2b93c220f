"""Finding and starting the daemon, and what it makes of bad messages."""

import contextlib
import os
import socket
import time
from pathlib import Path

import msgspec
import pytest
import zmq

import hostcall
from hostcall import _native
from hostcall.wire import PROTOCOL
from hostcall.wire.homes import home as homes
from hostcall.wire.homes import launcher
from hostcall.wire.jobs import attach
from hostcall.wire.queries import control
from hostcall.wire.queries.connection import Connection
from hostcall_client import Client
from support import COMMAND, Daemon, eventually, hostcall_command, serving_pid

encode = msgspec.msgpack.encode


def test_racing_clients_start_one_daemon_which_leaves_when_idle(home, processes):
    racers = [processes.spawn([*COMMAND, "status", "--json"]) for _ in range(4)]
    pids = {msgspec.json.decode(racer.communicate()[0])["pid"] for racer in racers}
    assert pids == {serving_pid(home)}
    eventually(lambda: not serving_pid(home))
    assert '"reason": "idle"' in (home / "daemon.log").read_text()


def test_starting_a_daemon_makes_no_temporary_file(home, tmp_path, monkeypatch):
    """Not for a moment, since a job that exits just then would leave it behind."""
    (scratch := tmp_path / "scratch").mkdir()
    os.utime(scratch, (0, 0))
    monkeypatch.setenv("TMPDIR", str(scratch))
    hostcall_command("status")
    assert serving_pid(home) and scratch.stat().st_mtime == 0


def test_a_second_serve_leaves_the_first_alone(daemon, client):
    assert b"already serves" in hostcall_command("serve", status=2).stderr
    assert client.status().pid == daemon.process.pid
    assert daemon.stop() == 0


def test_a_home_whose_path_is_too_long_for_a_socket(tmp_path):
    home = tmp_path / ("long " * 30) / "é"
    with Daemon(home), Client(home) as client:
        assert client.status().home == str(home)


def test_a_home_that_cannot_be_used(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(hostcall.HostcallError, match=r"cannot use the home .* Not a directory"):
        Client(tmp_path / "file" / "home").ps()


@pytest.mark.parametrize(
    ("command", "variable"),
    [
        (["ps"], "HOSTCALL_HOME"),
        (["serve"], "HOSTCALL_HOME"),
        (["run", "--", "true"], "HOSTCALL_HOME"),
        (["serve", "--home=~nouser/x"], "UNUSED"),
        (["serve", "--journal-socket=~nouser/x"], "UNUSED"),
        (["serve"], "HOSTCALL_SERVE_TCP_KEY_FILE"),
        (["key"], "HOSTCALL_KEY_FILE"),
    ],
)
def test_a_path_in_the_directory_of_no_user(command, variable):
    done = hostcall_command(*command, status=2, env=os.environ | {variable: "~nouser/x"})
    [line] = done.stderr.splitlines()
    assert b"~nouser is no user's directory" in line


def test_a_home_of_no_user_from_python(monkeypatch):
    monkeypatch.setenv("HOSTCALL_HOME", "~nouser/x")
    for use in (Client, hostcall.attach):
        with pytest.raises(hostcall.HostcallError, match="~nouser is no user's directory"):
            use()


def test_the_system_service_is_waited_for_and_never_started(tmp_path):
    start = time.monotonic()
    with pytest.raises(hostcall.HostcallError, match=r"no daemon answers .*its operator"):
        launcher.dial(homes.Home(tmp_path, tmp_path, system=True), 0.2)
    assert time.monotonic() - start >= 0.2 and not list(tmp_path.iterdir())


def test_a_stopped_daemon_times_out_and_then_serves_again(daemon):
    with Client(timeout=1.0) as client:
        with daemon.stopped(), pytest.raises(hostcall.HostcallError, match="has not answered"):
            client.ps()
        assert client.status().pid == daemon.process.pid


def request(body, version=control.VERSION):
    return encode({"version": version, "id": 7, "request": body})


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([b""], "malformed"),
        ([b"\xc1garbage"], "malformed"),
        ([b"\x84\xa1x" + b"\x91" * 60_000], "malformed"),
        ([encode([1, 2, 3])], "malformed"),
        ([request({"type": "Shutdown"})], "Shutdown"),
        ([request({"type": "Read", "job": "x", "cursor": [-1, 0]})], "cursor"),
        ([request({"type": "Read", "job": "x", "wait": 1e9})], "wait"),
        ([request({"type": "Find", "colour": 1})], "colour"),
        (
            [request({"type": "Find"}, version=99)],
            f"protocol 99 and the daemon {control.VERSION}: upgrade the daemon",
        ),
        ([request({"type": "Find"}, version=0)], "upgrade the client"),
        ([request({"type": "Find"}), b"more"], "one frame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_control_message(shared_daemon, client, frames, message):
    directory = homes.SocketDirectory(homes.find())
    with contextlib.closing(directory), zmq.Context() as context, context.socket(zmq.DEALER) as s:
        s.connect(f"ipc://{directory.address(homes.CONTROL_SOCKET)}")
        s.send_multipart(frames)
        assert message in msgspec.msgpack.decode(s.recv())["error"]
    assert client.status().pid == shared_daemon.process.pid


def test_a_request_past_the_limit_is_refused_at_once(client):
    with pytest.raises(hostcall.HostcallError, match="over 65,536 bytes"):
        client.ps("x" * 70_000)


def test_a_report_past_the_reply_limit_comes_in_pieces(daemon):
    entry = b'{"event": "%s", "n": %%d}\n' % (b"x" * 10_000)
    (daemon.home / "daemon.log.1").write_bytes(b"".join(entry % n for n in range(1000)))
    with contextlib.closing(Connection(homes.find(), 10, 10)) as connection:
        assert connection.one(control.GetLogs(count=2000), control.Rows).more
        rows = connection.rows(control.GetLogs(count=2000), dict)
    assert [row["n"] for row in rows[:-1]] == list(range(1000))


def hello(protocol=PROTOCOL, shift=12, uuid=None):
    identity = attach.Identity("n", "r", "p", {}, "cpu", 0, shift, 0)
    return encode(attach.Hello(identity, "token", protocol=protocol, uuid=uuid))


@pytest.mark.parametrize(
    ("message", "descriptors", "reason"),
    [
        (b"garbage", "", "Expected `object`"),
        (hello(protocol=99), "p", "the daemon's hostcall is older"),
        (encode({"type": "Hello", "layout": 1}), "p", "the job's hostcall is older"),
        (hello(shift=60), "p", "out of range"),
        (hello(), "", "wrong descriptors"),
        (hello(), "m", "no pidfd"),
        (hello(), "pm", "not the job's segment"),
        (hello(uuid="f" * 32), "pm", "does not have this job"),
        (encode(attach.Detach()), "", "out of turn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_attach_is_refused(client, message, descriptors, reason):
    before = len(client.ps())
    sent = [
        _native.pidfd(os.getpid()) if kind == "p" else os.memfd_create("m") for kind in descriptors
    ]
    with launcher.dial(homes.find(), 10) as connection:
        socket.send_fds(connection, [message], sent)
        assert reason in attach.decode_answer(connection.recv(4096)).reason
    for descriptor in sent:
        os.close(descriptor)
    assert len(client.ps()) == before


def test_ended_jobs_leave_no_descriptors_or_segments_behind(daemon, client):
    process = Path(f"/proc/{daemon.process.pid}")
    client.status()
    most = len(os.listdir(process / "fd"))  # may count a connection that is about to close
    for _ in range(5):
        with hostcall.attach():
            assert "memfd:hostcall" in (process / "maps").read_text()
    eventually(lambda: len(os.listdir(process / "fd")) <= most)
    eventually(lambda: "memfd:hostcall" not in (process / "maps").read_text())


def test_a_usage_error_of_the_daemon_cannot_drive_the_terminal():
    assert b"--\\x1b[2J" in hostcall_command("serve", "--\x1b[2J", status=2).stderr


def test_a_home_whose_name_is_not_utf_8(tmp_path):
    home = tmp_path / os.fsdecode(b"caf\xe9")
    with Daemon(home), Client(home) as client:
        assert client.status().home == f"{tmp_path}/caf\\xe9"
