"""Whenever the daemon dies, no record is lost or repeated."""

import os
import random
import signal
import socket
import struct
import subprocess
import sys
import time

import pytest

import hostcall
from fake_device import MALLOC, FakeDevice
from hostcall import _native
from hostcall.wire import PROTOCOL
from hostcall.wire.homes import home as homes
from hostcall.wire.homes import launcher
from hostcall.wire.jobs import attach
from support import build, ended, eventually, needs, numbers, print_numbers, serving_pid, story

# Each thread prints its number and takes a block, and every seventh keeps it.
WORKER = r"""
import select
source = '''__global__ void work(int from) {
  printf("%d\\n", from + ID);
  void* volatile block = malloc(24);
  if ((from + ID) % 7) free(block);
}'''
while not select.select([sys.stdin], [], [], 0)[0]:
    with hostcall.attach(echo=False, ring_bytes=64 << 10, patience=90.0) as job:
        kernel = build(job, source)["work"]
        for round in range(int(sys.argv[1])):
            kernel((12,), (256,), (round * 3072,))
            job.synchronize()
            if select.select([sys.stdin], [], [], 0.005)[0]:
                break
    print(job.id, (round + 1) * 3072, flush=True)
"""


@pytest.mark.timeout(400)
@pytest.mark.serve("--shared", "--job-output-bytes=64MiB")
def test_fifty_kills_at_random_moments(daemon, processes, client):
    workers = [processes.start(WORKER, rounds) for rounds in ("100000", "4")]  # one keeps attaching
    eventually(lambda: sum(job.lines > 0 for job in client.ps()) >= 2)
    chance = random.Random(5)
    for _ in range(50):
        time.sleep(chance.uniform(0, 0.15))
        daemon.kill()
        daemon.start()
    printed = {}
    for worker in workers:
        out, err = worker.communicate("stop\n")
        assert (worker.returncode, err) == (0, "")
        printed |= {job: int(count) for job, count in map(str.split, out.splitlines())}

    jobs = client.ps()
    assert {job.id: job.lines for job in jobs} == printed
    assert {(job.state, job.dropped, job.errors_complete) for job in jobs} == {("exited", 0, True)}
    for job, count in printed.items():
        assert numbers(client, job) == list(range(count))
        [row] = client.allocs(job)
        assert (row.mallocs, row.live_blocks, row.exact) == (count, -(-count // 7), True)


def test_a_kill_under_a_kernel_that_is_printing(backend, daemon, attach, client):
    job = attach(ring_bytes=64 << 10, patience=60.0)
    source = """__global__ void k(volatile int* stage) {
      for (int i = 0; i < 400; i++) {
        if (i == 200) await(stage, 1);
        printf("%d\\n", i * 512 + ID);
      }
    }"""
    stage = job.shared(1, "int32")
    build(job, source)["k"]((2,), (256,), (stage,))
    eventually(lambda: client.ps(job.id)[0].lines)
    with daemon.stopped():
        stage[0] = 1  # half of the lines are yet to come, and they do not fit in the ring
        daemon.kill()
    job.close()
    assert numbers(client, job) == list(range(400 * 512))


def test_two_jobs_race_to_start_the_daemon(home, processes, client):
    code = """
    hostcall.attach
    print(flush=True), sys.stdin.readline()
    with hostcall.attach(echo=False) as job:
        print_numbers(job, 1000)
    print(job.id)
    """
    racers = [processes.start(code) for _ in range(2)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    for racer in racers:
        assert numbers(client, racer.stdout.readline().strip()) == list(range(1000))
    assert [entry["event"] for entry in client.logs()].count("serving") == 1


@pytest.mark.serve("--shared")
def test_sigterm_stores_what_the_rings_hold(daemon, processes, client):
    process = processes.start("""
    job = hostcall.attach(echo=False)
    print(job.id, flush=True), sys.stdin.readline()
    print_numbers(job, 300_000)
    job._device.wait(None)
    print(flush=True), sys.stdin.readline()
    """)
    job = process.stdout.readline().strip()
    with daemon.stopped():
        print(file=process.stdin, flush=True)
        process.stdout.readline()
        daemon.process.terminate()
    assert daemon.process.wait() == 0
    process.kill()
    process.wait()
    daemon.start()
    assert numbers(client, job) == list(range(300_000))


@pytest.mark.serve("--shared")
@pytest.mark.filterwarnings("ignore:the daemon has stored nothing")
def test_a_job_that_ends_with_no_daemon_spools_the_rest(backend, daemon, attach, client):
    job = attach(ring_bytes=64 << 10, patience=1.0)
    print_numbers(job, 10_000)  # so that what is left wraps around the ring
    job.synchronize()
    daemon.kill()
    print_numbers(job, 600, 10_000)
    build(job, "__global__ void k() { void* volatile p = malloc(5); }")["k"]((1,), (3,))
    job.close()
    [spooled] = (daemon.home / "spool").iterdir()
    assert spooled.stat().st_blocks * 512 < 200_000
    daemon.start()
    [info] = client.ps(job.id)
    assert (info.state, info.dropped, info.heap_complete) == ("exited", 0, True)
    assert numbers(client, job) == list(range(10_600))
    assert [(leak.kernel, leak.bytes) for leak in client.leaks(job.id)] == [("k", 15)]
    assert not spooled.exists()


@pytest.fixture
def spooled(daemon):
    with FakeDevice(patience=0.1) as device:
        device.print(b"stored\n")
        device.wait()
        daemon.kill()
        device.print(b"spooled\n")
        device.blocks(MALLOC, [(64, 10)])
    [path] = (daemon.home / "spool").iterdir()
    return device.id, path


@pytest.mark.serve("--shared")
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda file: file.write(struct.pack("<I", 99)), "segment layout 99"),
        (lambda file: file.truncate(5000), "not the job's segment"),
    ],
)
def test_a_spool_file_that_cannot_be_read_is_kept(daemon, spooled, client, damage, reason):
    job, path = spooled
    with path.open("r+b") as file:
        damage(file)
    (path.parent / "stray").touch()
    daemon.start()
    [entry] = [entry for entry in client.logs() if entry["event"] == "cannot read a spool file"]
    assert reason in entry["reason"] and list(path.parent.iterdir()) == [path]
    assert story(client, job) == ["stored"]


@pytest.mark.serve("--shared")
def test_a_job_whose_process_lives_on_is_taken_from_its_spool_file(daemon, spooled, client):
    daemon.start()
    assert story(client, spooled[0]) == ["stored", "spooled"]
    assert client.ps(spooled[0])[0].state == "exited"


@pytest.mark.filterwarnings("ignore:the daemon has stored nothing")
def test_a_job_that_ends_while_the_daemon_is_stopped(daemon, attach, client):
    job = attach(patience=0.5)
    with daemon.stopped():
        print_numbers(job, 100)
        job.close()
    assert ended(client, job.id).state == "exited"
    assert numbers(client, job) == list(range(100))
    assert eventually(lambda: not list((daemon.home / "spool").iterdir()))


def say_hello(token):
    identity = attach.Identity("n", "r", "p", {}, "cpu", 0, 12, 0)
    connection, pidfd = launcher.dial(homes.find(), 10), _native.pidfd(os.getpid())
    hello = attach.Hello(identity, token, protocol=PROTOCOL)
    socket.send_fds(connection, [attach.encode(hello)], [pidfd])
    os.close(pidfd)
    return connection


@pytest.mark.serve("--shared")
def test_an_attach_that_is_cut_short_leaves_no_second_job(daemon, client):
    with daemon.stopped():
        say_hello("gave up").close()
    with say_hello("unheard") as connection:
        first = attach.decode_answer(connection.recv(4096))
    daemon.kill()
    daemon.start()
    with say_hello("unheard") as connection:
        assert attach.decode_answer(connection.recv(4096)) == first
    assert [job.id for job in client.ps()] == [first.id]


@pytest.mark.serve("--shared")
def test_a_shared_home_is_never_served_on_demand(daemon):
    daemon.process.send_signal(signal.SIGKILL)
    daemon.process.wait()
    with pytest.raises(hostcall.HostcallError, match="no daemon answers"):
        hostcall.attach(patience=0.3)
    assert not serving_pid(daemon.home)


def test_damage_is_named(daemon, client):
    with FakeDevice() as first, FakeDevice() as second:
        first.print(b"a\n")
    daemon.stop()
    (daemon.home / "jobs" / second.id / "job.json").write_bytes(b"\0" * 100)
    with (daemon.home / "jobs" / first.id / "note.0000000000000000").open("r+b") as file:
        file.seek(110)
        file.write(b"damage")
    (daemon.home / "jobs" / "unborn").mkdir()
    [problem] = client.status().problems
    assert problem.startswith(f"job {second.id} is left out")
    assert story(client, first.id) == ["a"]
    [info] = client.ps()
    assert not info.errors_complete and "sites, marks or error counts" in info.problems[0]


@pytest.mark.serve("--shared")
def test_a_job_in_namespaces_of_its_own_as_in_a_container(daemon, processes, client):
    unshare = [
        "unshare",
        "--map-root-user",
        "--pid",
        "--kill-child",
        "--mount-proc",
        "--net",
        "--ipc",
    ]
    needs(subprocess.run([*unshare, "true"]).returncode == 0, "namespaces")
    code = """with hostcall.attach(echo=False, patience=60.0) as job:
        print_numbers(job, 100)
        print(job.id, os.getpid(), flush=True), sys.stdin.readline()
        print_numbers(job, 100, 100)
        job.synchronize()
        os._exit(0)"""
    process = processes.spawn([*unshare, sys.executable, "-P", "-c", processes.PRELUDE + code])
    job, own_pid = process.stdout.readline().split()
    daemon.kill()
    daemon.start()
    process.communicate("\n")
    info = ended(client, job)
    assert (own_pid, info.state) == ("1", "lost") and info.pid != 1
    assert numbers(client, job) == list(range(200))
