"""Jobs, clients and daemons of a real install of each release, with those of this tree."""

import contextlib
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import termios

import pytest

from compatibility import homes
from compatibility.answers import ask_again
from compatibility.installs import TODAY, Install, tcp_settings
from compatibility.releases import RELEASES
from exporting import among, events_of
from fake_manager import FakeManager
from support import (
    PROGRAMS,
    ended,
    eventually,
    hostcall_command,
    line_of,
    needs,
    numbers,
    plainly,
    under_run,
)


@pytest.fixture(scope="module", params=RELEASES, ids=str)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def released(release, tmp_path_factory):
    python = release.python(tmp_path_factory.mktemp("python"))
    needs(python, f"the release {release}: run tests/compatibility/releases.py")
    where = ["-P", "-c", "import hostcall; print(hostcall.__file__)"]
    assert plainly(python, *where) != plainly(TODAY.python, *where), "that is no other install"
    return Install(python)


@pytest.fixture(params=["released user", "released daemon"])
def pair(request, released):
    """The install that a user has, and the daemon's."""
    return (released, TODAY) if request.param == "released user" else (TODAY, released)


def until(stage, process):
    """Returns the id of peer_job.py's job, once that has reached the stage."""
    said = []
    for line in process.stderr:
        if line.startswith(f"{stage} "):
            return line.split()[1]
        said.append(line)
    pytest.fail("".join(said))


def assert_whole(client, job, echoed):
    assert sorted(map(int, echoed.split())) == numbers(client, job) == list(range(10_000))
    assert numbers(client, job, since="half") == list(range(5000, 10_000))
    assert [(x.line, x.blocks, x.exact) for x in client.leaks(job)] == [(5, 10, True)]
    assert [(x.line, x.message, x.count) for x in client.errors(job)] == [(7, "planted", 2)]
    assert [(x.state, x.dropped, x.errors_complete) for x in client.ps(job)] == [
        ("exited", 0, True)
    ]


def test_a_job_that_attaches(pair, home, client):
    user, daemon = pair
    with daemon.serving(home, "--shared"):  # so that no other daemon can be started
        echoed = plainly(*user.script("peer_job"), stdin=subprocess.DEVNULL)
        assert_whole(client, client.ps()[0].id, echoed)


@pytest.mark.parametrize("program", ["the user's", "the daemon's"])
def test_a_job_under_run(pair, program, home, client, processes):
    user, daemon = pair
    job = (user if program == "the user's" else daemon).script("peer_job")
    with daemon.serving(home, "--shared"):
        run = processes.spawn(user.command("run", "--check", "--name=mixed", "--label=a=b", *job))
        echoed, said = run.communicate()
        assert run.returncode == 1 and "planted" in said and "peer.cu:5" in said, said
        assert "10,000 printf calls" in said
        assert client.ps("mixed")[0].labels == {"a": "b"}
        assert_whole(client, "mixed", echoed)


FINISHED = "start(); launch(kernels()[0], 'print 7'); launch(kernels()[0], 'assert a < b'); wait()"


def test_precompiled_kernels_with_a_released_daemon(release, released, fake, home, client):
    has_launches = str(release) != "0.1.0"
    with released.serving(home, "--shared"):
        out, err, name = under_run(*fake(FINISHED))
        assert out == "7\n" and err.count("upgrade it") == (not has_launches), err
        [error] = client.errors(name)
        assert (error.kernel, error.line) == ("first", 7) and "a < b" in error.message
        listed = hostcall_command("launches", name, status=0 if has_launches else 2)
        assert b"first" in listed.stdout if has_launches else b"upgrade" in listed.stderr
        assert among(events_of(client, name, home.parent), "errors")


def test_a_released_client_reads_precompiled_kernels(released, fake, daemon):
    _, _, name = under_run(*fake(FINISHED))
    assert released.run("tail", name, "--bare").stdout == b"7\n"
    assert b"assert in first at kernels.cu:7: a < b" in released.run("errors", name).stdout


@pytest.mark.parametrize(
    ("queries", "over"), [("client", "ipc"), ("client", "curve"), ("commands", "curve")]
)
def test_every_query(release, pair, queries, over, home, tmp_path, monkeypatch):
    user, daemon = pair
    host, flags = [], []
    if over == "curve":
        address, flags, keys = tcp_settings(user, tmp_path)
        host = [address]
        for name, value in keys.items():
            monkeypatch.setenv(name, value)
    homes.unpack(release.record / "home.tar.xz", home)
    with daemon.serving(home, "--shared", *flags):
        changed = ask_again(user, release.record / f"{queries}.jsonl", *host)
    assert not changed, "\n".join(changed)


@contextlib.contextmanager
def at_a_terminal(command):
    """Yields a function that returns all that has been shown."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, 200))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    shown = bytearray()

    def read():
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 1 << 16))
        return shown.decode(errors="replace")

    with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **streams) as process:
        try:
            yield read
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_top_and_a_follower_of_a_running_job(pair, home, processes):
    user, daemon = pair
    with daemon.serving(home, "--shared"):
        job = processes.spawn(daemon.script("peer_job"))
        id = until("half", job)
        with at_a_terminal(user.command("top")) as shown:
            eventually(
                lambda: all(word in shown() for word in (id, "planted", "120 B", "peer.cu:4"))
            )
        follower = processes.spawn(user.command("tail", id, "-f", "-n1", "--bare"))
        assert int(follower.stdout.readline()) < 5000
        job.communicate()
        assert sorted(map(int, follower.stdout)) == list(range(5000, 10_000))
        assert follower.wait() == 0


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_an_upgrade_under_a_running_job_loses_nothing(released, ending, home, client, processes):
    with released.serving(home, "--shared") as old:
        job = processes.spawn(released.script("peer_job"))
        id = until("half", job)
        old.send_signal(ending)
        old.wait()
    print(file=job.stdin, flush=True)
    until("launched", job)
    with TODAY.serving(home):
        echoed, said = job.communicate()
        assert job.returncode == 0, said
        assert_whole(client, id, echoed)


def test_an_upgrade_takes_over_the_descriptor_store(released, home, client, processes, monkeypatch):
    """The job is killed before the new daemon starts, and only its segment has its line."""
    program = r"""import hostcall, os, sys, time
job = hostcall.attach(echo=False)
done = job.shared(1, "int32")
kernel = job.compile('__global__ void k(volatile int* done) { printf("7"); *done = 1; }')["k"]
print(job.id, flush=True)
sys.stdin.readline()
kernel((1,), (1,), (done,))
while not done[0]:
    time.sleep(0.01)
os.kill(os.getpid(), 9)"""
    with FakeManager(home) as manager:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", str(released.python))
            manager.start()
        job = processes.spawn([released.python, "-P", "-c", program])
        id = job.stdout.readline().strip()
        eventually(lambda: len(manager.store) == 2)
        # A job that saw its daemon go would leave its segment in the socket's queue as well.
        os.kill(manager.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, manager.pid, os.WSTOPPED)
        job.communicate("\n")
        manager.stop(signal.SIGKILL)
        manager.start()
        assert (ended(client, id).state, numbers(client, id)) == ("lost", [7])


@pytest.mark.gpu
def test_a_program_from_the_released_nvcc_is_instrumented(released, client, tmp_path):
    needs(shutil.which("nvcc"), "nvcc")
    lists, asserts = PROGRAMS / "cuda/lists.cu", PROGRAMS / "cuda/asserts.cu"
    for source in (lists, asserts):
        plainly(*released.command("nvcc", "-arch=native", source, "-o", tmp_path / source.stem))

    out, err, name = under_run(tmp_path / "lists", flags=["--check"])
    assert "not instrumented" not in err
    assert sorted(out.splitlines()) == sorted(plainly(tmp_path / "lists").splitlines())
    assert [line.kernel for line in client.tail(name)] == ["use"] * 5 + ["again"] * 3
    assert [(x.kernel, x.mallocs, x.frees) for x in client.allocs(name)] == [("make", 4096, 4096)]

    _, _, name = under_run(tmp_path / "asserts", status=7)
    [error] = client.errors(name)
    assert (error.kind, error.kernel, error.line) == (
        "assert",
        "below",
        line_of(asserts, "  assert("),
    )
