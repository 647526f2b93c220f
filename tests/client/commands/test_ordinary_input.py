"""Closed streams, names that are not UTF-8, missing jobs, usage errors and texts with lines."""

import os
import subprocess
import sys
import warnings

import pytest

import hostcall
from fake_device import FakeDevice
from hostcall.wire.jobs import runs
from hostcall.wording import text
from support import COMMAND, build_hc, hostcall_command, json_rows, plainly

CAFE, SHOWN = os.fsdecode(b"caf\xe9"), r"caf\xe9"
SCRIPT = r"""import hostcall, os, sys
with hostcall.attach(**eval(sys.argv[1])) as job:
    job.compile('__global__ void k() { printf("said\\n"); }')["k"]((1,), (1,))
    for descriptor in (1, 2):  # as a library in C would
        os.write(descriptor, b"")
        assert "hostcall" not in os.readlink(f"/proc/self/fd/{descriptor}")
"""


def redirected(redirection, *command):
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    return subprocess.run([*shell, *map(str, command)], capture_output=True)


@pytest.fixture(scope="module")
def printed():
    with FakeDevice() as device:
        device.print(b"line\n")
    return device.id


@pytest.mark.parametrize("query", ["ps", "tail", "tail --raw", "errors --json"])
def test_a_closed_standard_output(printed, query):
    done = redirected(">&-", *COMMAND, *query.split(), printed)
    assert done.returncode == 0 and b"Traceback" not in done.stderr


def test_remarks_do_not_move_to_standard_output(printed):
    done = redirected("2>&-", *COMMAND, "errors", "no-such-job")
    assert (done.returncode, done.stdout) == (2, b"")
    code = "from hostcall.wording.text import remark; remark('x')"
    done = redirected("2>&-", sys.executable, "-P", "-c", code)
    assert (done.returncode, done.stdout) == (0, b"")


@pytest.mark.parametrize("under", [[], [*COMMAND, "run", "--check", "--"]], ids=["alone", "run"])
def test_a_job_with_every_stream_closed(under, client):
    name = f"closed-{len(under)}"
    program = [sys.executable, "-P", "-c", SCRIPT, repr({"name": name})]
    assert redirected("<&- >&- 2>&-", *under, *program).returncode == 0
    assert [line.text for line in client.tail(name)] == ["said"]


@pytest.mark.parametrize("under", [[], [*COMMAND, "run", "--"]], ids=["alone", "run"])
def test_a_script_with_a_latin_1_name(under, tmp_path, client):
    script = tmp_path / f"{CAFE}{len(under)}.py"
    script.write_text(SCRIPT)
    assert plainly(*under, sys.executable, script, {"labels": {CAFE: CAFE}}) == "said\n"
    [job] = client.ps(script.stem)
    assert (job.name, job.labels) == (f"{SHOWN}{len(under)}", {SHOWN: SHOWN})


def test_latin_1_names_labels_and_marks_are_found_again():
    name = CAFE * 60  # too long once it is escaped
    hostcall_command("run", "--name", name, "--label", f"{CAFE}={CAFE}", "--", "true")
    [job] = json_rows("ps", name)
    assert (job["name"], job["labels"]) == ((SHOWN * 60)[:256], {SHOWN: SHOWN})
    hostcall_command("mark", name, CAFE)
    hostcall_command("tail", name, "--since", CAFE, "--kernel", CAFE)


def test_a_miss_in_a_latin_1_file_is_reported(tmp_path, monkeypatch):
    (report := tmp_path / "report").touch()
    monkeypatch.setenv(runs.REPORT_VARIABLE, str(report))
    runs.report(runs.Missed(CAFE))
    assert [event.why for event in runs.read_events(report.read_bytes())] == [SHOWN]


@pytest.mark.parametrize(("job", "error"), [(None, TypeError), ("", hostcall.HostcallError)])
def test_no_job_is_not_the_newest_job(client, tmp_path, job, error):
    with FakeDevice() as newest:
        pass
    methods = dict.fromkeys(("rm", "errors", "allocs", "leaks", "where"), ())
    methods |= {"mark": ["m"], "blocks_at": [64], "export": ["html", tmp_path / "page"]}
    for method, arguments in methods.items():
        with pytest.raises(error, match="job"):
            getattr(client, method)(job, *arguments)
    assert client.ps(newest.id)


@pytest.mark.parametrize(
    "words", ["{}", "--{}", "ps job {}", "ps --{}", "ps --rank {}", "completion {}"]
)
def test_usage_errors_show_arguments_as_text(words):
    arguments = [word.format("\x1b]0;title\a\x9b\nforged") for word in words.split()]
    said = hostcall_command(*arguments, status=2).stderr.decode()
    assert "Error: " in said and said.replace("\n", "").isprintable() and "\nforged" not in said


def test_no_arguments_still_give_the_help():
    done = subprocess.run(COMMAND, capture_output=True)
    assert b"\nFind what went wrong:\n" in done.stdout + done.stderr


def test_a_host_functions_traceback_has_indented_lines(job):
    @job.function("int32()")
    def fail():
        raise ValueError("first\nhostcall: forged\x1b\u2028last")

    build_hc(job, '__global__ void k() { hc::call<int>("fail"); }')["k"]((1,), (1,))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        job.synchronize()
    first, *others = str(caught[0].message).splitlines()
    assert first.endswith("Traceback (most recent call last):")
    assert all(line.startswith("    ") for line in others)
    assert others[-1].startswith(r"    hostcall: forged\x1b\u2028last")


def test_a_kernel_errors_lines_are_indented(attach):
    job = attach()
    source = r'__global__ void k() { __assert_fail("one\ntwo", "k.cu", 1, "k"); }'
    build_hc(job, source)["k"]((1,), (1,))
    with pytest.raises(hostcall.KernelError, match="one\n        two"):
        job.synchronize()


def test_each_failure_is_one_remark(capsys):
    text.remark_each("\n".join(map(text.indented, ["a\nhostcall: b", "c"])))
    text.remark_indented("d\ne\x1b")
    shown = "hostcall: a\n    hostcall: b\nhostcall: c\nhostcall: d\n    e\\x1b\n"
    assert capsys.readouterr().err == shown
    assert text.abridged("a\nb\nc\n") == "a … c"
