"""The commands at a terminal, in a pipe, in a shell's completion, and reports in a notebook."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import pytest
from rich.cells import cell_len

from fake_device import MALLOC, FakeDevice
from hostcall.wire.jobs.notes import Site
from support import COMMAND, hostcall_command, plainly

KERNEL = "simulation::核<img src=x onerror=1>::" + "advance_" * 10
FILE = "/very" + "/long" * 20 + "/solver.cu"


@pytest.fixture
def leaky(client):
    with FakeDevice([Site(KERNEL, FILE, 12)], name="leaky") as device:
        device.blocks(MALLOC, [(64, 1_000_000), (1 << 30, 5)])
        device.flood(300)
    return device.id


def at_a_terminal(columns, command, **environment):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    kept = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "NO_COLOR")}
    environment = kept | {"TERM": "xterm"} | environment
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 1 << 16):
                shown += data
    os.close(ours)
    assert process.returncode == 0, shown
    return shown.decode()


@pytest.mark.parametrize("columns", [60, 80, 120])
def test_tables_fit_the_terminal(leaky, columns):
    for query, wanted in (("leaks", "cu:12"), ("leaks", "1,000,005"), ("ps", leaky)):
        lines = at_a_terminal(columns, [*COMMAND, query, leaky], NO_COLOR="1").splitlines()
        assert len(lines) == 2 and max(map(cell_len, lines)) <= columns
        assert wanted in lines[1] and "\x1b" not in lines[0]


def test_colour_is_for_a_terminal_and_a_pipe_gets_everything(leaky):
    assert "\x1b[1mKERNEL" in at_a_terminal(80, [*COMMAND, "leaks", leaky])
    assert "\x1b" not in at_a_terminal(80, [*COMMAND, "leaks", leaky], TERM="dumb")
    piped = plainly(*COMMAND, "leaks", leaky)
    assert KERNEL in piped and FILE in piped and "\x1b" not in piped


@pytest.mark.parametrize(
    ("query", "status"), [(["tail"], 0), (["tail", "--raw"], 0), (["leaks", "--check"], 1)]
)
def test_a_reader_that_has_gone_ends_it_quietly(leaky, query, status):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, *query, leaky], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (status, b"")


def test_long_work_shows_progress_at_a_terminal_alone():
    code = """import sys, time
from hostcall_client import progress
with progress.showing("reading", 4) as bar:
    bar.done = 1
    while sys.stderr.isatty() and "rich.progress" not in sys.modules:
        time.sleep(0.01)
    time.sleep(1.5)"""
    command = [sys.executable, "-P", "-c", code]
    assert "reading" in at_a_terminal(80, command)
    assert subprocess.run(command, capture_output=True).stderr == b""


def test_bash_completes_commands_flags_and_jobs(daemon, leaky, tmp_path):
    with FakeDevice(name="le$(date)"):
        pass
    (tmp_path / "hostcall").write_text(f'#!/bin/sh\nexec {" ".join(COMMAND)} "$@"\n')
    (tmp_path / "hostcall").chmod(0o755)
    script = hostcall_command("completion", "bash").stdout.decode()
    function = re.search(r"-F (\w+) hostcall", script)[1]

    def complete(*words):
        line = f'COMP_WORDS=(hostcall "$@"); COMP_CWORD=$#; {function} hostcall; echo ${{COMPREPLY[*]}}'
        path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return plainly(
            "bash", "-c", f"{script}\n{line}", "bash", *words, env=os.environ | path
        ).split()

    assert complete("le") == ["leaks"]
    assert complete("tail", "--co") == ["--connect", "--collapse"]
    assert complete("leaks", "le") == ["leaky"]
    assert complete("leaks", leaky[:7]) == [leaky]


def test_a_leak_report_is_a_table_in_a_notebook(leaky, client, job):
    page = client.leaks(leaky)._repr_html_()
    assert page.count("<tr>") == 2 and ">1,000,005<" in page
    assert "&lt;img src=x" in page and "<img" not in page
    assert job.leaks() == [] and "no leaks" in job.leaks()._repr_html_()
