"""What `hostcall why` makes of a run."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from exporting import page_of
from hostcall import HostcallWarning
from hostcall.facts import reports
from hostcall.facts.stacks import Frame, called_within
from hostcall_client.daemons import Daemons
from hostcall_client.diagnosis import hangs, of_run
from hostcall_client.diagnosis.answer import Run
from hostcall_client.diagnosis.standing import Standing
from support import build, hostcall_command, print_numbers, under_run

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
    verdict = "rank 2 failed first: an illegal address in shop::second<int>"
    screen = hostcall_command("why", name).stdout.decode()
    assert screen.startswith(verdict) and f"hostcall: why: {screen}" in err
    assert "later in rank 0: a failed assert" in screen and "ranks 1 and 3: no GPU error" in screen
    assert "None)  # <b>\\x1b[31m" in screen and len(screen.splitlines()) < 24
    with contextlib.closing(Daemons()) as daemons:
        jobs = client.ps(name)
        assert str(of_run(daemons, jobs)) == str(of_run(daemons, jobs[::-1]))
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


def test_a_fault_is_charged_to_a_warp_and_an_assert_to_its_thread():
    thread = reports.ThreadId((76, 0, 0), (128, 0, 0))
    failed = SimpleNamespace(threads=[thread], count=1, cause=None)
    assert reports.threads_of(failed) == "1 thread, first in block [76, 0, 0], thread [128, 0, 0]"
    failed.cause = "illegal_address"
    assert reports.threads_of(failed).endswith("thread [128, 0, 0] or another of its warp")


def test_launches_says_how_far_back_the_failure_is(fake):
    code = 'start(); k, _ = kernels(); launch(k); launch(k, "assert x"); launch(k)'
    name = under_run(*fake(code))[2]
    assert b"launch 2 failed, and -n 2 goes" in hostcall_command("launches", name, "-n", 1).stderr
    assert not hostcall_command("launches", name, "-n", 2).stderr


def test_a_clean_run_says_what_was_not_watched(fake, client):
    _, err, name = under_run(*fake("start(); launch(kernels()[0])"))
    why = client.why(name)
    assert why.kind == "none" and "is not seen" in str(why) and "why:" not in err
    assert client.why(under_run("true")[2]).kind == "unwatched"


def test_an_abort_is_not_taken_for_a_clean_run(fake, client):
    name = under_run(*fake("start(); launch(kernels()[0]); os.abort()"), status=-6)[2]
    assert client.why(name).kind == "lost"


def test_an_error_of_an_attached_job(job, client):
    build(job, 'extern "C" __global__ void twice() { void* p = malloc(8); free(p); free(p); }')[
        "twice"
    ]((1,), (1,), ())
    with pytest.warns(HostcallWarning):
        job.synchronize()
    assert client.why(job.id).verdict.startswith("double free in twice")


def test_a_hang_after_a_passing_error_is_evidence(fake, client):
    code = """import time
start(); k = kernels()[1]; launch(k, "malloc 1000000000000"), wait()
launch(k, "hang"), time.sleep(1.2), os.abort()"""
    why = client.why(under_run(*fake(code), status=-6)[2])
    assert why.verdict.startswith("out of memory in") and why.launch_number == 1
    assert [fact for fact in why.evidence if "launch 2" in fact and "had run for" in fact]


def test_missing_records(attach, client, daemon, recwarn):
    job = attach(ring_bytes=1 << 16, on_full="drop", echo=False)
    print_numbers(job, 1), job.synchronize()
    with daemon.stopped():
        print_numbers(job, 50_000)
    job.close()
    why = client.why(job.id)
    assert why.kind == "incomplete" and "printf calls" in why.evidence[0]


def verdict_of(*ranks):
    """Each is a stream's state, its kernel, and the line and number of its launch."""

    def standing(rank, state, kernel, line=1, number=5):
        fields = dict.fromkeys(reports.JobInfo.__struct_fields__)
        job = reports.JobInfo(
            **fields
            | {"id": str(rank), "name": "a", "rank": rank, "state": "running", "started": 0}
        )
        fields = dict.fromkeys(
            ("value", "file", "line", "warps", "samples", "job", "rank", "device", "marker")
        )
        stack = [Frame("a.py", line, "f")]
        row = reports.Marker(
            **fields, kernel=kernel, age=9.0, state=state, launch_number=number, stack=stack
        )
        return Standing(job, [row], [])

    standings = [standing(rank, *each) for rank, each in enumerate(ranks)]
    found = hangs.diagnose(Run([each.job for each in standings]), standings)
    return found.rank, found.verdict


def test_which_rank_differs():
    waits, idle, spins = ("running", "ncclSum"), ("done", "add"), ("running", "spin")
    assert verdict_of(waits, idle) == (
        1,
        "rank 1 never launched the ncclSum, in which rank 0 waits",
    )
    assert verdict_of(idle, idle, waits)[1].startswith("ranks 0 and 1 never launched")
    assert verdict_of(waits, spins, waits)[1].startswith("rank 1 did not come to the ncclSum")
    assert verdict_of(waits, waits, (*waits, 2))[0] == 2  # the same collective, from another line
    assert verdict_of(idle, spins)[0] == 1  # the other waits on the host
    assert verdict_of(idle, ("done", "copy"), idle)[0] == 1
    assert verdict_of((*idle, 1, 4), idle, idle)[0] == 0
    assert verdict_of(("running", "ncclRecv"), waits, waits, spins)[0] == 3
    for alike in ([(*waits, 1, 4), waits, waits], [idle] * 2, [waits, ("running", "ncclMax")]):
        rank, verdict = verdict_of(*alike)
        assert rank is None and "none stands out" in verdict
