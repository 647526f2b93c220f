"""One daemon, several real uids, and clients that misbehave."""

import contextlib
import ctypes
import multiprocessing
import os
import random
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import msgspec
import pytest
import zmq

from fake_device import FakeDevice
from hostcall import HostcallError
from hostcall.wire.homes import home as homes
from hostcall.wire.jobs import notes
from hostcall.wire.queries import control
from hostcall_client import Client
from hostcall_client.output import tail  # noqa: F401 (another user may be unable to import it)
from support import eventually, needs, numbers, print_numbers, story

ALICE, BOB = 60_001, 60_002


@pytest.fixture
def home(monkeypatch):
    """Where other users can reach it, as they cannot pytest's directories."""
    needs(os.getuid() == 0, "root, to be other users")
    path = Path(tempfile.mkdtemp(prefix="hostcall-"))
    monkeypatch.setenv("HOSTCALL_HOME", str(path))
    yield path
    shutil.rmtree(path)


def become(uid):
    """After the imports, since the user may not be able to read this Python."""
    ask("status")
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)


@pytest.fixture
def users(daemon):
    """Runs a function in a process of the user's."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = {
            uid: stack.enter_context(ProcessPoolExecutor(1, context, become, (uid,)))
            for uid in (ALICE, BOB)
        }
        yield lambda uid, *call, **options: pools[uid].submit(*call, **options).result()


def flood(lines, name="fake"):
    with FakeDevice(name=name) as device:
        device.flood(lines)
    return device.id


def ask(method, *arguments, all_users=False):
    with Client(all_users=all_users) as client:
        answer = getattr(client, method)(*arguments)
        return list(answer) if method == "tail" else answer


@pytest.mark.serve("--shared")
def test_each_sees_marks_and_deletes_only_their_own(home, users, client):
    hers, his = users(ALICE, flood, 1, "sim"), users(BOB, flood, 2, "sim")
    assert [(job.id, job.user) for job in users(ALICE, ask, "ps")] == [(hers, str(ALICE))]
    assert len(users(ALICE, ask, "tail", "sim")) == len(users(ALICE, ask, "tail")) == 1
    for query in ("ps", "tail", "errors", "allocs", "leaks", "where", "rm"):
        with pytest.raises(HostcallError, match="there is no job"):
            users(BOB, ask, query, hers)
    with pytest.raises(HostcallError, match="there is no job"):
        users(BOB, ask, "mark", hers, "here")
    with pytest.raises(HostcallError, match="for root and the group hostcall"):
        users(BOB, ask, "ps", all_users=True)
    with pytest.raises(HostcallError, match="for root and the group hostcall"):
        users(BOB, ask, "logs")
    for path in (home / "daemon.log", home / "jobs" / hers / "job.json"):
        with pytest.raises(PermissionError):
            users(BOB, path.read_bytes)
    with pytest.raises(PermissionError):
        users(BOB, os.listdir, home / "spool")
    assert client.ps() == [] and len(ask("ps", all_users=True)) == 2
    assert users(BOB, ask, "rm", "sim") == [his]


def send_by_id(job):
    """What Client would not send, since it looks the job up first."""
    requests = [control.Remove(job=job), control.SetMark(job=job, name="m"), control.Read(job=job)]
    requests.append(control.Stop(job=job, end=True))
    with dealer() as client:
        for request in requests:
            client.send(envelope(request))
        return {msgspec.msgpack.decode(client.recv())["error"] for _ in requests}


@pytest.mark.serve("--shared")
def test_knowing_an_id_is_not_enough(users):
    hers = users(ALICE, flood, 1)
    assert users(BOB, send_by_id, hers) == {control.no_such_job(hers)}


@pytest.mark.serve("--shared", "--store-bytes=8MiB")
def test_a_flood_does_not_evict_anothers_share(users, client):
    hers = users(ALICE, flood, 500)  # 2 MB, of a share of about 3
    his = users(BOB, flood, 6000)
    assert len(story(client, hers)) == 500
    assert client.ps(his)[0].evicted > 5000
    # And one who has had the store to himself gives way.
    users(ALICE, ask, "rm", hers)
    users(BOB, flood, 3000)
    [info] = client.ps(users(ALICE, flood, 600))
    assert (info.lines, info.evicted, info.dropped) == (600, 0, 0)


_held = []


def hold_the_store_with_notes():
    _held.append(device := FakeDevice(patience=0.5))
    for number in range(30_000):
        device.link.notes.write(notes.Mark(f"{number:256}", 0, 0))
    return device.link.wait_until_stored(float("inf"))


@pytest.mark.serve("--shared", "--store-bytes=4MiB")
def test_one_who_cannot_give_does_not_shut_out_the_others(users, client):
    assert not users(BOB, hold_the_store_with_notes)
    hers = users(ALICE, flood, 1500)
    [info] = client.ps(hers)
    assert (info.lines, info.dropped) == (1500, 0) and info.lines - info.evicted > 200


def hold():
    _held.append(FakeDevice(patience=0.1))


@pytest.mark.serve("--shared", "--user-segments=1")
def test_limits_are_for_each_user(users):
    users(BOB, hold)
    with pytest.raises(HostcallError, match="user_segments"):
        users(BOB, hold)
    users(ALICE, hold)


def end_held():
    with _held.pop() as device:
        device.print(b"last\n")
    assert device.link._gone.wait(30)  # or it could still attach again
    return device.id


@pytest.mark.serve("--shared")
def test_a_spool_file_counts_only_if_it_is_its_users(home, daemon, users, client):
    users(ALICE, hold), users(BOB, hold)
    daemon.kill()
    hers, his = users(ALICE, end_held), users(BOB, end_held)
    os.chown(next((home / "spool").glob(f"{his}*")), ALICE, ALICE)
    daemon.start()
    assert (story(client, hers), story(client, his)) == (["last"], [])


@contextlib.contextmanager
def dealer():
    directory = homes.SocketDirectory(homes.find())
    with contextlib.closing(directory), zmq.Context() as context, context.socket(zmq.DEALER) as s:
        s.set(zmq.LINGER, 0), s.set(zmq.RCVHWM, 1)
        s.connect(f"ipc://{directory.address(homes.CONTROL_SOCKET)}")
        yield s


def envelope(request):
    raw = msgspec.Raw(msgspec.msgpack.encode(request))
    return msgspec.msgpack.encode(control.Envelope(control.VERSION, 1, raw))


def stall(job):
    """Asks for gigabytes, and reads none of it."""
    _held.append(stack := contextlib.ExitStack())
    for _ in range(80):
        client = stack.enter_context(dealer())
        for _ in range(4):
            client.send(envelope(control.Read(job=job)))


def unstall():
    _held.pop().close()


def can_read(job):
    try:
        return bool(ask("tail", job))
    except HostcallError as error:
        assert "unread" in str(error)
        return False


@pytest.mark.serve("--shared")
def test_a_stalled_client_holds_up_nobody_and_little_memory(daemon, users, attach, client):
    his = users(BOB, flood, 2000)
    users(BOB, stall, his)
    with attach(ring_bytes=64 << 10) as job:
        print_numbers(job, 100_000)
    assert numbers(client, job) == list(range(100_000))
    eventually(lambda: not users(BOB, can_read, his))
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    assert int(status.split("VmHWM:")[1].split()[0]) < 700_000  # kB, of 1,200,000 asked for
    users(BOB, unstall)
    eventually(lambda: users(BOB, can_read, his))


def scribble(seed):
    chance = random.Random(seed)
    with FakeDevice(patience=5.0) as device:
        device.flood(3)
        for _ in range(40):
            size = chance.choice([4, 8, 16, 4096, 100_000])
            start = chance.choice([0, 256, 4096, chance.randrange(device.segment.size - size)])
            at = min(start + chance.randrange(2000) // 4 * 4, device.segment.size - size)
            ctypes.memmove(device.segment.address + at, chance.randbytes(size), size)
        for query in ("ps", "tail", "errors", "leaks", "where"):
            with contextlib.suppress(HostcallError):
                ask(query, device.id)
        device.dead = True


@pytest.mark.serve("--shared")
def test_garbage_in_a_segment_harms_only_its_job(daemon, users, attach, client):
    job = attach(ring_bytes=64 << 10)
    for seed in range(25):
        print_numbers(job, 4000, seed * 4000)
        users(BOB, scribble, seed)
    job.close()
    assert numbers(client, job) == list(range(100_000))
    assert len(ask("ps", all_users=True)) == 26 and client.status().pid == daemon.process.pid
    assert [entry for entry in client.logs(1000) if entry["level"] == "error"] == []
