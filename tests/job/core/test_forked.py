"""Jobs of forked children, which leave by os._exit."""

import os
import sys
import uuid

import pytest

from support import COMMAND, ended, eventually, plainly

TESTS = r"""
import os, signal, hostcall, pytest

def attach(name):
    job = hostcall.attach(f"{os.environ['NAME']}-{name}", echo=False)
    job.compile('__global__ void k() { printf("said\\n"); }')["k"]((1,), (1,))
    return job

def test_in_the_parent(): attach("parent")

@pytest.mark.forked
def test_passes(): attach("passes")

@pytest.mark.forked
def test_fails(): assert not attach("fails")

@pytest.mark.forked
def test_killed():
    attach("killed").synchronize()
    os.kill(os.getpid(), signal.SIGKILL)
"""
# The child notes its own outcome, since pytest-forked cannot pass on the reports of pytest 9.2.
CONFTEST = """
import pytest

@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call":
        with open("outcomes", "a") as file:
            print(report.outcome, file=file)
    return report
"""


@pytest.mark.parametrize(
    ("under", "flags"),
    [
        ([], ["--forked"]),
        ([], ["--forked", "--hostcall"]),
        ([*COMMAND, "run", "--"], ["--forked"]),
        ([], ["--hostcall"]),
    ],
    ids=["plain", "plugin", "run", "after the parent has a job"],
)
def test_only_a_killed_test_is_lost(under, flags, tmp_path, client):
    (tmp_path / "test_k.py").write_text(TESTS)
    (tmp_path / "conftest.py").write_text(CONFTEST)
    name = uuid.uuid4().hex
    command = [*under, sys.executable, "-m", "pytest", *flags]
    plainly(*command, cwd=tmp_path, status=1, env=os.environ | {"NAME": name})
    assert (tmp_path / "outcomes").read_text().split() == ["passed", "passed", "failed"]
    for test in ("parent", "passes", "fails", "killed"):
        job = ended(client, f"{name}-{test}")
        assert (job.state, job.lines) == ("lost" if test == "killed" else "exited", 1)


def test_a_child_that_imports_hostcall_after_the_fork(client):
    code = """import os
if not os.fork():
    import hostcall
    print(hostcall.attach().id, flush=True)
    os._exit(3)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 3"""
    assert ended(client, plainly(sys.executable, "-P", "-c", code).strip()).state == "exited"


def test_a_child_whose_job_is_stuck_still_leaves(processes, client):
    process = processes.start("""
    if not os.fork():
        job = hostcall.attach(patience=0.2)
        print(job.id, flush=True)
        with job._core._lock:  # as when a signal's handler interrupts synchronize
            os._exit(3)
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    job = process.stdout.readline().strip()
    assert eventually(process.poll) == 3 and ended(client, job).state == "lost"
