"""`where`, `why` and `run --hang` for jobs that stand still, on the fake driver."""

import contextlib
import os
import pty
import signal

import pytest

from fake_driver import dump_files
from fake_driver.dump_files import BARRIER, ENTRY, Warp, dump_of
from hostcall import HostcallError
from support import COMMAND, ended, eventually, hostcall_command, json_rows, line_of

START = "start(); first, second = kernels(); other = get('cuStreamCreate', 0)\n"
STAND = "\nprint(os.getpid(), flush=True); wait(); input()"


@pytest.fixture
def standing(fake, processes, tmp_path):
    """Starts a program that runs the code and then stands. Returns its `run` and its pid."""
    pids = []

    def standing(name, code, *flags, **environment):
        command = fake(START + code + STAND, tmp_path / f"{name}.py")
        run = processes.spawn(
            [*COMMAND, "run", "--name", name, *flags, "--", *command], **environment
        )
        pids.append(os.pidfd_open(pid := int(run.stdout.readline())))
        return run, pid

    yield standing
    for pidfd in pids:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
        os.close(pidfd)


def diagnosed(client, name):
    return eventually(lambda: (why := client.why(name)).kind == "hang" and why)


def test_a_precompiled_kernels_marker_shows_only_while_its_kernel_may_run(standing, client):
    code = """first, second = kernels(image("header-nvcc13.fatbin"))
launch(second, "mark over", blocks=2), wait()
launch(first, "mark waiting;hang")"""
    standing("marked", code)
    # Its name follows a marker, through a ring. The first row is the stream.
    [row] = eventually(lambda: [r for r in client.where("marked")[1:] if r.marker != "?"], 10)
    assert (row.marker, row.value, row.kernel, row.line) == ("waiting", 5, "first", 9)


def test_each_streams_launch_while_it_hangs_and_after_a_kill(standing, client, tmp_path):
    code = """launch(first)
launch(second, "hang")  # it
launch(first), launch(first)
driver.cuStreamWaitEvent(other, None, 0), launch(first, stream=other)"""
    run, pid = standing("stuck", code, "--hang=0.2")
    assert run.stderr.readline() == "hostcall: no stream has moved for 0.2 s\n"
    assert (
        "LAUNCH" in run.stderr.readline() and "launch 2, shop::second<int>" in run.stderr.readline()
    )

    def streams():
        rows = json_rows("where", "stuck")
        assert {row["marker"] for row in rows} == {"hc::launch"} and rows[0]["age"] >= 0.2
        assert rows[0]["stack"][1]["line"] == line_of(tmp_path / "stuck.py", "# it")
        return [(row["launch_number"], row["state"], row["queued"]) for row in rows]

    assert streams() == [(2, "running", 2), (5, "queued", 0)]
    assert [row.launch_number for row in client.where("stuck", launches=True)] == [2, 5]
    why = diagnosed(client, "stuck")
    assert (why.kernel, why.launch_number) == ("shop::second<int>", 2) and "--stop" in why.next
    with pytest.raises(HostcallError, match="not running under `hostcall run --exact`"):
        client.where("stuck", stop=True)

    os.kill(pid, signal.SIGKILL)
    ended(client, "stuck")
    assert streams() == [(2, "running", 2), (5, "queued", 0)]
    assert "had run for" in client.why("stuck").verdict and "no stream" not in run.stderr.read()


def test_an_idle_gpu_and_the_last_thing_that_it_did(standing, client):
    code = "for _ in range(9003): launch(first)\nprint(os.getpid(), flush=True); input()"
    standing("idle", code)  # it has not waited, and its last launches have no mark
    why = diagnosed(client, "idle")
    assert why.verdict.startswith("the GPU has been idle for") and why.launch_number is None
    assert not client.where("idle", launches=True)
    assert [(row.state, row.launch_number) for row in client.where("idle")] == [("done", 9003)]
    assert b"after launch 9,003, first" in hostcall_command("where", "idle").stdout


def test_stop_asks_on_a_terminal_and_shows_the_odd_warp_first(standing, client, tmp_path):
    at_barrier = dump_files.address_of(BARRIER)
    waiting = [Warp(2, 32 * warp, at_barrier) for warp in (0, 2, 3)]
    (tmp_path / "dump").write_bytes(dump_of(*waiting, Warp(2, 32, ENTRY)))
    run, _ = standing("stopped", "launch(first, 'hang')", "--exact", FAKE_DUMP=f"{tmp_path}/dump")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    refused = hostcall_command("where", "stopped", "--stop", stdin=terminal, status=2)
    assert b"End 1 running job" in refused.stderr and client.ps("stopped")[0].state == "running"

    os.write(keyboard, b"y\n")
    shown = hostcall_command("where", "stopped", "--stop", stdin=terminal).stdout.decode()
    os.close(keyboard), os.close(terminal)
    assert shown.index("kernels.cu:1") < shown.index("b2 w1") < shown.index("kernels.cu:2")
    assert run.wait(60) == -signal.SIGKILL
    rows = client.where("stopped", stop=True)
    assert [(row.marker, row.warps, row.launch_number) for row in rows] == [
        ("hc::launch", 0, 1),
        ("hc::stopped", 1, 1),
        ("hc::stopped", 3, 1),
    ]


def test_stop_gives_the_launch_where_dumps_do_not_work(standing):
    run, _ = standing("no-dump", "launch(first, 'hang')", "--exact", FAKE_REFUSES_DUMPS="1")
    done = hostcall_command("where", "no-dump", "--stop", input=b"")
    assert b"launch 1, first" in done.stdout and b"the driver does not take" in done.stderr
    assert run.wait(60) == -signal.SIGKILL


@pytest.mark.parametrize("flags", [["--hang=0"], ["--hang=nan"], ["--exact", "--no-driver"]])
def test_flags_that_cannot_work_are_refused(flags):
    assert flags[0][:6].encode() in hostcall_command("run", *flags, "true", status=2).stderr
