"""What `hostcall why` makes of a run."""

import json
import sys

import pytest

from exporting import page_of
from hostcall import HostcallWarning
from hostcall.facts.stacks import Frame, called_within
from hostcall_client import Client
from support import COMMAND, Daemon, build, hostcall_command, print_numbers, under_run

NO_CAUSE = "the program failed, and hostcall saw no cause on the GPU"
RANKS = """
    import subprocess, time
    if "RANK" not in os.environ:
        def rank(n):
            streams = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            return subprocess.Popen([sys.executable, __file__], env=os.environ | {"RANK": str(n)}, **streams)
        ranks = [*map(rank, range(4))]
        for each in ranks: each.stdout.readline()
        ranks[2].communicate(b"stray\\n"), ranks[0].communicate(b"assert later\\n")
        for each in ranks: each.kill(), each.wait()
        sys.exit(1)
    start()
    first, second = kernels()
    launch(first), wait(), print(flush=True)
    script = ctypes.c_char_p(input().encode())
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(script))
    driver.cuLaunchKernel(second, 1, 1, 1, 1, 1, 1, 0, None, arguments, None)  # <b>\x1b[31m
    wait()
"""


def test_the_rank_that_failed_first_leads_everywhere(fake, client, tmp_path):
    _, err, name = under_run(*fake(RANKS, tmp_path / "ranks.py"), status=1)
    assert [error.rank for error in client.errors(name)] == [2, 0]
    verdict = "rank 2 (GPU 0) failed first: an illegal address in shop::second<int>"
    verdict += ": CUDA_ERROR_ILLEGAL_ADDRESS"
    screen = hostcall_command("why", name).stdout.decode()
    assert screen.startswith(verdict) and f"hostcall: {verdict}" in err
    assert err.count("an illegal address") == 1
    assert (
        "later in rank 0 (GPU 0): a failed assert" in screen
        and "ranks 1 and 3: no GPU error" in screen
    )
    assert "None)  # <b>\\x1b[31m" in screen and len(screen.splitlines()) < 24
    answer = json.loads(hostcall_command("why", name, "--json").stdout)
    assert (answer["verdict"], answer["kind"], answer["rank"]) == (verdict, "error", 2)
    page = page_of(client, name, tmp_path)
    assert page.text.index(verdict) < page.text.index("Jobs") and "# <b>" in page.text


def test_each_package_within_the_users_line_is_named_once():
    def installed(file, function):
        return Frame(f"/v/lib/python3.12/site-packages/{file}", 7, function)

    stack = [
        installed("torch/nn/functional.py", "embedding"),
        installed("torch/nn/modules/module.py", "_call_impl"),
        installed("models/gpt.py", "forward"),
        installed("torch/nn/modules/module.py", "_call_impl"),
        Frame("/home/train.py", 10, "step"),
        installed("trainer/loop.py", "fit"),
    ]
    wanted = "torch/nn/functional.py:7 in embedding, under models/gpt.py:7 in forward"
    assert called_within(stack) == wanted
    assert called_within(stack[4:]) == called_within(stack[:4]) == called_within([]) == ""


def test_launches_says_how_far_back_the_failure_is(fake):
    code = 'start(); k, _ = kernels(); launch(k); launch(k, "assert x"); launch(k)'
    name = under_run(*fake(code))[2]
    assert b"launch 2 failed, and -n 2 goes" in hostcall_command("launches", name, "-n", 1).stderr
    assert not hostcall_command("launches", name, "-n", 2).stderr


def test_a_clean_run_says_what_was_not_watched(fake, client):
    _, err, name = under_run(*fake("start(); launch(kernels()[0])"))
    why = client.why(name)
    assert why.kind == "none" and "not watched: stray accesses" in str(why) and "next:" not in err
    why = client.why(under_run("true")[2])
    assert why.kind == "unwatched" and "hostcall run" not in why.next


def test_a_failure_on_the_host_is_no_clean_run_even_to_a_later_daemon(fake, home):
    with Daemon(home):
        _, err, name = under_run(*fake("start(); launch(kernels()[0]); wait(); 1 / 0"), status=1)
    with Daemon(home), Client() as client:
        why = client.why(name)
    assert (why.kind, why.verdict) == ("failed", NO_CAUSE)
    assert why.evidence[0] == "it exited with status 1" and "of 1 launch;" in why.evidence[1]
    assert err.index("ZeroDivisionError") < err.index(f"hostcall: {NO_CAUSE}")


def test_an_abort_is_not_taken_for_a_clean_run(fake, client):
    name = under_run(*fake("start(); launch(kernels()[0]); os.abort()"), status=-6)[2]
    why = client.why(name)
    assert (why.kind, why.verdict, why.evidence[0]) == ("lost", NO_CAUSE, "it was ended by SIGABRT")


@pytest.mark.parametrize("flags", [[], ["--check"], ["--quiet"], ["--exact"]], ids=str)
def test_a_fault_is_told_once_and_last(fake, flags):
    code = 'start(); launch(kernels()[0], "stray"); wait(); raise RuntimeError("its own")'
    err = under_run(*fake(code), flags=flags, status=1)[1]
    assert err.count("an illegal address") == 1 == err.count("launched at")
    assert err.index("RuntimeError: its own") < err.index("an illegal address")


def test_a_program_that_outlives_its_fault_has_it_told_meanwhile_and_once(fake, processes):
    code = 'start(); launch(kernels()[0], "stray"); wait(); input()'
    run = processes.spawn([*COMMAND, "run", "--", *fake(code)])
    assert run.stderr.readline().startswith("hostcall: an illegal address in first")
    run.stdin.write("\n"), run.stdin.flush()
    rest = run.stderr.read()
    assert "illegal" not in rest and "1 error" in rest


def test_a_lesser_error_before_a_fault_is_told_with_it(fake):
    code = """start(); k = kernels()[1]
launch(k, "malloc 1000000000000"), wait(), launch(k, "stray"), wait()"""
    told = under_run(*fake(code))[1].partition("hostcall: an illegal address")[2]
    assert "earlier: out of memory in" in told


def test_a_fault_is_told_although_another_job_has_been_removed(fake):
    code = """import hostcall, hostcall_client
with hostcall.attach(backend="cpu") as job: pass
hostcall_client.Client().rm(job.id)
start(); launch(kernels()[0], "stray"); wait()"""
    err = under_run(*fake(code))[1]
    assert err.count("an illegal address") == 1 and "cannot read the run's records" in err


def test_a_kernel_error_that_ends_the_program_is_not_told_again():
    code = """import hostcall
with hostcall.attach(backend="cpu") as job:
    job.compile('__global__ void k() { assert(0 > 1); }')["k"]((1,), (1,), ())"""
    assert (
        under_run(sys.executable, "-P", "-c", code, status=1)[1].count("a failed assert in k") == 1
    )


def test_a_job_in_another_home_tells_of_its_fault_itself(fake, tmp_path):
    program = fake('start(); launch(kernels()[0], "stray"); wait()')
    with Daemon(tmp_path / "other"):
        err = under_run("env", f"HOSTCALL_HOME={tmp_path}/other", *program)[1]
    assert err.count("hostcall: an illegal address in first") == 1


def test_a_fault_of_a_test_is_in_pytests_report(fake, tmp_path):
    code = 'def test_it(): start(); launch(kernels()[0], "stray"); assert not wait()'
    fake(code, tmp_path / "test_it.py")
    out, err, _ = under_run(sys.executable, "-m", "pytest", cwd=tmp_path, status=1)
    assert "hostcall: an illegal address in first" in out and "illegal" not in err


def test_an_error_of_an_attached_job(job, client):
    build(job, 'extern "C" __global__ void twice() { void* p = malloc(8); free(p); free(p); }')[
        "twice"
    ]((1,), (1,), ())
    with pytest.warns(HostcallWarning):
        job.synchronize()
    assert client.why(job.id).verdict.startswith("a double free in twice")


def test_a_hang_after_a_passing_error_is_evidence(fake, client):
    code = """import time
start(); k = kernels()[1]; launch(k, "malloc 1000000000000"), wait()
launch(k, "hang"), time.sleep(1.2), os.abort()"""
    why = client.why(under_run(*fake(code), status=-6)[2])
    assert why.verdict.startswith("out of memory in") and why.launch_number == 1
    assert [fact for fact in why.evidence if "launch 2" in fact and "had run for" in fact]


def test_missing_records(attach, client, daemon, recwarn):
    job = attach(ring_bytes=1 << 16, on_full="drop", echo=False, patience=1.0)
    print_numbers(job, 1), job.synchronize()
    with daemon.stopped():
        print_numbers(job, 50_000)
        job.synchronize()  # or the kernel may run once the daemon is back, and lose nothing
    job.synchronize()
    job.close()
    why = client.why(job.id)
    assert why.kind == "incomplete" and "printf calls" in why.evidence[0]
