"""What is kept, and what is concluded, when a run's processes do not end in good order."""

import os
import shlex
import signal

import pytest

from support import COMMAND, Daemon, ended, eventually, hostcall_command, serving_pid, under_run

WORKING = """import signal, time
signal.signal(signal.SIGTERM, signal.{})
start(); first, second = kernels(); get("cuMemAlloc_v2", 4096)
launch(first, "print x"), wait(), print(os.getpid(), companion(), flush=True), input()
launch(second, "hang"), print(flush=True), input()
"""


def working(fake, processes, on_term="SIG_DFL"):
    """Returns the run, and the pids of its program and its companion."""
    run = processes.spawn(
        [*COMMAND, "run", "--name=job", "--patience=1", "--", *fake(WORKING.format(on_term))]
    )
    assert run.stdout.readline() == "x\n"
    return run, [*map(int, run.stdout.readline().split())]


def go_on(run):
    print(file=run.stdin, flush=True)
    run.stdout.readline()


def assert_kept(client):
    assert [row.kernel for row in client.launches("job")] == ["first", "shop::second<int>"]
    assert [row.bytes for row in client.leaks("job", memory="driver")] == [4096]


def test_sigterm_to_every_process_of_a_job_and_its_daemon(fake, home, client, processes):
    run, pids = working(fake, processes)
    go_on(run)
    for pid in (serving_pid(home), run.pid, *pids):
        os.kill(pid, signal.SIGTERM)
    assert run.wait(60) == -signal.SIGTERM
    assert_kept(client)
    eventually(lambda: client.leaks("job", memory="driver")[0].exact)
    assert (ended(client, "job").state, client.ps("job")[0].errors_complete) == ("lost", False)


def test_sigkill_to_all_that_have_outlasted_sigterm(fake, home, client, processes):
    with Daemon(home, "--shared"):
        run, pids = working(fake, processes, "SIG_IGN")
        go_on(run)
    for pid in (pids[1], pids[0], run.pid):
        os.kill(pid, signal.SIGKILL)
    run.wait()
    with Daemon(home):
        assert "as they were when a daemon stopped" in ended(client, "job").problems[0]
        assert_kept(client)
        assert not client.leaks("job", memory="driver")[0].exact


@pytest.mark.parametrize("state", ["exited", "lost"])
def test_a_job_that_ends_with_no_daemon(fake, home, client, processes, state):
    with Daemon(home, "--shared") as daemon:
        run, pids = working(fake, processes)
        daemon.kill()
    go_on(run)
    os.kill(pids[0], signal.SIGKILL) if state == "lost" else go_on(run)
    eventually(lambda: [path for path in (home / "spool").iterdir() if not path.suffix])
    for path in (home / "spool").iterdir():
        os.utime(path, (0, 0))  # the next daemon may start much later
    with Daemon(home):
        assert ended(client, "job").state == state
        assert_kept(client)
        assert not list((home / "spool").iterdir())


def test_lines_that_were_only_echoed_are_counted_as_missing_from_the_store(
    fake, daemon, client, processes
):
    code = """start(); first, _ = kernels(); launch(first), print(flush=True), input()
for _ in range(40): launch(first, "print x", threads=500), wait()
print(flush=True), input(), launch(first, "print last")"""
    flags = ["--name=job", "--patience=0.3", "--ring-bytes=64KiB"]
    run = processes.spawn([*COMMAND, "run", *flags, "--", *fake(code)])
    run.stdout.readline()
    with daemon.stopped():
        print(file=run.stdin, flush=True)
        assert [*iter(run.stdout.readline, "\n")] == ["x\n"] * 20_000
    eventually(lambda: client.ps("job")[0].dropped)
    assert run.communicate("\n")[0] == "last\n"
    [job] = client.ps("job")
    assert job.lines + job.dropped == 20_001 and "only echoed" in job.problems[0]
    assert [*client.tail("job")][-1].text == "last"


WORKERS = """
import multiprocessing, signal
fork = multiprocessing.get_context("fork")
ready = fork.Semaphore(0)
def work():
    {}
    ready.release(), signal.pause()
workers = [fork.Process(target=work) for _ in range(2)]
for worker in workers: worker.start(), ready.acquire()
for worker in workers: worker.terminate(), worker.join()
"""


@pytest.mark.parametrize(
    ("work", "status"),
    [
        ("start(), launch(kernels()[0], 'print x'), wait()", 0),
        ("start(), launch(kernels()[0], 'hang')", 2),
        (
            "import hostcall; job = hostcall.attach(); source = '__global__ void k() { printf(\"x\"); }'"
            "; job.compile(source)['k']((1,), (1,)); job.synchronize()",
            0,
        ),
    ],
    ids=["idle", "busy", "attached"],
)
def test_workers_that_are_terminated_fail_a_check_only_under_a_kernel(fake, work, status):
    """A pool lets some of its workers leave, and sends the others SIGTERM. Here all get that."""
    _, err, _ = under_run(*fake(WORKERS.format(work)), flags=["--check"], status=status)
    assert ("0 errors" in err) == (not status)


def test_a_pool_as_it_is_usually_written_passes_a_check(fake):
    code = """import multiprocessing
def work(_): start(), launch(kernels()[0], 'print x'), wait()
with multiprocessing.get_context("fork").Pool(2) as pool: pool.map(work, range(2), 1)"""
    assert under_run(*fake(code), flags=["--check"])[0] == "x\nx\n"


def test_a_clean_program_whose_launches_were_watched_passes_every_check(fake):
    _, _, name = under_run(
        *fake("start(), launch(kernels(b'.target sm_90')[0]), wait()"), flags=["--check"]
    )
    for query in ("errors", "leaks"):
        hostcall_command(query, name, "--check")
    code = "start(), launch(kernels(image('nvcc13-blackwell.cubin'))[0]), wait()"
    _, _, name = under_run(*fake(code), flags=["--check"], status=2)
    hostcall_command("leaks", name, "--check", status=2)


def test_one_process_that_was_watched_does_not_pass_a_check_for_another(fake):
    codes = ("b'.target sm_90'", "image('nvcc13-blackwell.cubin')")
    both = (shlex.join(map(str, fake(f"start(), launch(kernels({c})[0]), wait()"))) for c in codes)
    _, _, name = under_run("sh", "-c", ";".join(both), flags=["--check"], status=2)
    for query in ("errors", "leaks"):
        hostcall_command(query, name, "--check", status=2)


def test_a_process_that_cannot_report_passes_no_check(fake):
    command = [
        "env",
        "HOSTCALL_REPORT=/proc/0/fd/3",
        *fake("start(), launch(kernels()[0]), wait()"),
    ]
    assert "cannot reach `hostcall run`" in under_run(*command, flags=["--check"], status=2)[1]


def test_a_kernel_that_runs_at_the_exit_is_no_clean_run(fake):
    _, err, _ = under_run(*fake("start(), launch(kernels()[0], 'hang')"))
    assert "closed while a kernel runs" in err and "0 errors" not in err
