"""What connections can take of the daemon's memory and descriptors, on every listener."""

import contextlib
import os
import resource
import socket
import time
import urllib.error
import urllib.request
from pathlib import Path

import msgspec
import pytest
import zmq

from fake_device import FakeDevice
from hostcall import HostcallError
from hostcall.wire.homes import home as homes
from hostcall.wire.homes import launcher
from hostcall.wire.queries import control, remote
from hostcall_client import Client
from support import Daemon, eventually, free_port, story

CONNECTION_BYTES = 64_000_000


@pytest.fixture
def daemon(home, tmp_path, monkeypatch):
    """With every listener open."""
    monkeypatch.setenv("HOSTCALL_KEY_FILE", str(tmp_path / "key"))
    key = remote.public_key(remote.ensure_secret(tmp_path / "key")).hex()
    tcp, metrics = free_port(), free_port()
    flags = [f"--tcp-address=127.0.0.1:{tcp}", f"--metrics-address=127.0.0.1:{metrics}"]
    flags += [f"--tcp-key-file={tmp_path}/key", f"--tcp-allow={os.getuid()}:{key}"]
    with Daemon(home, *flags) as daemon:
        daemon.tcp_port, daemon.metrics_port = tcp, metrics
        daemon.remote = f"{key}@127.0.0.1:{tcp}"
        daemon.has_lacked_descriptors = False
        yield daemon
        assert daemon.process.poll() is None
    for line in (home / "daemon.log").read_text().splitlines():
        is_expected = daemon.has_lacked_descriptors and "Too many open files" in line
        assert '"level": "error"' not in line or is_expected


@pytest.fixture(params=["unix", "tcp"])
def dealer(request, daemon):
    """A client's socket, which takes one reply at most until it is read."""
    with contextlib.ExitStack() as stack:
        context = zmq.Context()
        stack.callback(context.destroy, linger=0)
        dealer = context.socket(zmq.DEALER)
        dealer.rcvhwm, dealer.sndhwm, dealer.rcvtimeo = 1, 0, 60_000
        if request.param == "tcp":
            remote.connect(dealer, remote.Remote.parse(daemon.remote), 30, False).close()
            dealer.disable_monitor()
        else:
            directory = stack.enter_context(contextlib.closing(homes.SocketDirectory(homes.find())))
            dealer.connect(f"ipc://{directory.address(homes.CONTROL_SOCKET)}")
        dealer.send(envelope(control.GetStatus()))
        assert reply(dealer).error is None
        yield dealer


def envelope(request, ticket=1):
    raw = msgspec.Raw(msgspec.msgpack.encode(request))
    return msgspec.msgpack.encode(control.Envelope(control.VERSION, ticket, raw))


def reply(dealer):
    return msgspec.msgpack.decode(dealer.recv_multipart(copy=False)[0], type=control.Reply)


def peak_bytes(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def descriptors(daemon):
    return len(os.listdir(f"/proc/{daemon.process.pid}/fd"))


def scrape(daemon):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return direct.open(f"http://127.0.0.1:{daemon.metrics_port}/metrics", timeout=30).status
    except urllib.error.HTTPError as error:
        return error.code


@contextlib.contextmanager
def descriptor_limit(daemon, limit):
    before = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, before)


def test_a_request_of_many_parts_is_not_held(daemon, dealer, client):
    before = peak_bytes(daemon)
    # The default address may not be free yet, after the monitor that connected it.
    with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED, "inproc://hung-up") as hung_up:
        dealer.send_multipart([bytes(60_000)] * 5000, copy=False)
        ready, _, _ = zmq.select([dealer, hung_up], [], [], 60)
        assert ready == [hung_up] or "one frame" in reply(dealer).error
        dealer.disable_monitor()
    assert peak_bytes(daemon) - before < CONNECTION_BYTES
    assert client.status().pid == daemon.process.pid


def test_requests_of_the_largest_size_wait_their_turn(daemon, dealer):
    before = peak_bytes(daemon)
    request = envelope(control.GetMarks(job="x" * 65_480))
    assert control.MAX_REQUEST_BYTES - 16 < len(request) <= control.MAX_REQUEST_BYTES
    for _ in range(1500):
        dealer.send(request, copy=False)
    assert all("there is no job" in reply(dealer).error for _ in range(1500))
    assert peak_bytes(daemon) - before < CONNECTION_BYTES


@pytest.mark.parametrize("wait", [0.0, 30.0])
def test_pages_that_are_not_read_are_not_held_and_not_lost(daemon, dealer, client, wait):
    with FakeDevice() as device:
        device.flood(1000)
    assert len(story(client, device.id)) == 1000
    before = peak_bytes(daemon)
    for ticket in range(50):
        dealer.send(envelope(control.Read(job=device.id, wait=wait), ticket))
    time.sleep(1)  # for it to make all that it will
    replies = [reply(dealer) for _ in range(50)]
    assert sorted((r.id, r.error) for r in replies) == [(ticket, None) for ticket in range(50)]
    assert peak_bytes(daemon) - before < CONNECTION_BYTES


def test_followers_hold_up_no_other_request(dealer):
    with FakeDevice() as device:
        for _ in range(100):
            dealer.send(envelope(control.Read(job=device.id, wait=30.0)))
        dealer.send(envelope(control.GetStatus(), ticket=2))
        assert reply(dealer).id == 2


def test_connections_that_end_at_any_point_leave_nothing_behind(daemon, client):
    client.status()
    before = descriptors(daemon)
    places = [
        (socket.AF_INET, ("127.0.0.1", port)) for port in (daemon.tcp_port, daemon.metrics_port)
    ]
    with contextlib.closing(homes.SocketDirectory(homes.find())) as directory:
        places.append((socket.AF_UNIX, directory.address(homes.CONTROL_SOCKET)))
        greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00NULL" + bytes(48)
        for family, place in places:
            for data in (b"", greeting[:11], greeting + b"\x00\x09cut", greeting + b"\xff" * 9):
                with socket.socket(family) as connection:
                    connection.connect(place)
                    connection.send(data)
    with Client(connect=[daemon.remote]) as distant:
        assert distant.status().pid == daemon.process.pid
    assert scrape(daemon) == 200
    eventually(lambda: descriptors(daemon) <= before, 20)


def test_near_its_descriptor_limit_it_tells_newcomers_why_and_serves_the_others(daemon, client):
    client.status()
    with FakeDevice() as device, descriptor_limit(daemon, 128), contextlib.ExitStack() as held:
        while descriptors(daemon) < 96:
            held.enter_context(launcher.dial(homes.find(), 10))
            client.status()
        for newcomer in (FakeDevice, Client().status, Client(connect=[daemon.remote]).status):
            with pytest.raises(HostcallError, match="at its limit of 128 open files"):
                newcomer()
            held.enter_context(launcher.dial(homes.find(), 10))
        assert scrape(daemon) == 503
        device.print(b"stored in a new file\n")
        device.wait()
        assert story(client, device.id) == ["stored in a new file"]
    eventually(lambda: descriptors(daemon) < 64)
    with Client() as unix, Client(connect=[daemon.remote]) as tcp:
        assert [job.id for job in unix.ps()] == [job.id for job in tcp.ps()] == [device.id]
    assert scrape(daemon) == 200


def test_with_no_descriptor_left_it_refuses_and_goes_on(daemon, client):
    client.status()
    daemon.has_lacked_descriptors = True  # so its periodic work may fail meanwhile
    with descriptor_limit(daemon, descriptors(daemon)):
        for newcomer in (FakeDevice, Client().status):
            with pytest.raises(HostcallError, match="open files"):
                newcomer()
        assert scrape(daemon) == 503
    with Client(connect=[daemon.remote]) as distant:
        assert distant.ps() == client.ps() == []


def test_idle_connections_to_the_metrics_port_are_counted(daemon):
    with contextlib.ExitStack() as held:
        for _ in range(8):
            held.enter_context(socket.create_connection(("127.0.0.1", daemon.metrics_port)))
        assert scrape(daemon) == 503
    eventually(lambda: scrape(daemon) == 200)
