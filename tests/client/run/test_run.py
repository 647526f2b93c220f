"""`hostcall run` as a launcher, and what it concludes. It needs no GPU."""

import os
import signal
import sys

import pytest

from hostcall_client.run.supervisor import default_name
from support import COMMAND, Processes, hostcall_command, under_run


def python(code):
    return [sys.executable, "-P", "-c", code]


def job(body, **options):
    source = f"__global__ void k() {{ {body}; }}"
    code = f"from support import build_hc\nbuild_hc(hostcall.attach(**{options}), {source!r})['k']((1,), (2,))"
    return python(Processes.PRELUDE + code)


def test_the_status_and_the_streams_pass_through():
    out, err, _ = under_run(
        "sh", "-c", 'cat; echo "$0" >&2; exit 9', "--help", status=9, input=b"in"
    )
    assert out == "in" and err.startswith("--help\nhostcall: the program failed, and hostcall saw")
    assert "exited with status 9" in err and "start the program with" not in err
    assert under_run("true")[1] == "hostcall: nothing was instrumented: no kernel was seen\n"
    assert under_run("sh", "-c", "yes | head -1", flags=["--quiet"])[:2] == ("y\n", "")
    under_run("sh", "-c", "kill -SEGV $$", status=-signal.SIGSEGV)
    assert b"cannot run nowhere" in hostcall_command("run", "nowhere", status=127).stderr


def test_the_users_sitecustomize_runs_and_nothing_of_ours_is_loaded(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("WHOSE = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    code = """import sys, sitecustomize
print(sitecustomize.WHOSE, [m for m in sys.modules if "hostcall" in m], any("boot" in p for p in sys.path))"""
    out, _, _ = under_run("sh", "-c", '"$@"', "sh", *python(code))
    assert out == "theirs ['_hostcall_failures', '_hostcall_watch', '_hostcall_start'] False\n"


def test_a_framework_that_does_not_fit_is_named_and_left_alone(tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text("__version__ = '99.0'\nanswer = 42")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    code = "import cupy; print(cupy.answer, type(cupy.__loader__).__name__)"
    out, err, _ = under_run(*python(code), flags=["--check", "--allow-empty"], status=2)
    assert out == "42 SourceFileLoader\n"
    assert (
        "not instrumented: cupy 99.0 does not fit" in err
        and "not every kernel was instrumented" in err
    )


LEAK, CHECK = "void* volatile p = malloc(8)", 'HC_CHECK(ID, "zero")'


@pytest.mark.parametrize(
    ("body", "flags", "status", "said"),
    [
        (r'printf("x\n")', ["--check"], 0, "from job.compile: 2 printf calls, 0 errors"),
        (CHECK, [], 0, "1 error (hostcall errors run-"),
        (CHECK, ["--check"], 1, "check in k at test.cu:1: zero"),
        (LEAK, ["--check"], 1, "test.cu:1"),
        (LEAK, ["--check", "--no-leaks"], 0, "0 errors"),
        ("", ["--check"], 2, "nothing was instrumented (--allow-empty"),
        ("", ["--check", "--allow-empty"], 0, "nothing was instrumented"),
    ],
)
def test_what_check_concludes(body, flags, status, said):
    out, err, _ = under_run(*job(body, echo=False), flags=flags, status=status)
    assert out == "" and said in err


def test_the_programs_own_status_comes_first():
    command = job(CHECK)
    under_run(*command[:-1], command[-1] + "\nsys.exit(3)", flags=["--check"], status=3)


def test_all_its_processes_are_one_run_with_its_name_and_labels(client):
    ranks = 'RANK=0 "$@" && RANK=1 "$@"'
    _, err, name = under_run(
        "sh", "-c", ranks, "sh", *job(r'printf("x\n")'), flags=["--label", "try=a=b"]
    )
    assert [(info.rank, info.labels["try"]) for info in client.ps(name)] == [(1, "a=b"), (0, "a=b")]
    assert "in 2 processes" in err


def test_a_run_with_nothing_in_it_does_not_pass_for_the_one_before(client):
    _, _, name = under_run(*job(r'printf("x\n")'))
    hostcall_command("errors", name, "--check")
    hostcall_command("run", "--name", name, "true")
    assert (
        b"nothing was instrumented" in hostcall_command("errors", name, "--check", status=2).stderr
    )


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--ring-bytes=lots", b"--ring-bytes must be a size"),
        ("--ring-bytes=1KiB", b"from 64 KiB"),
        ("--heap=stack", b"heap must be"),
        ("--label=bare", b"KEY=VALUE"),
        ("--name=", b"1 to 256"),
    ],
)
def test_a_bad_flag_runs_nothing(flag, message):
    done = hostcall_command("run", flag, "--", "echo", "ran", status=2)
    assert message in done.stderr and not done.stdout


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python3.12 -u dir/train.py --lr x.py", "train"),
        ("torchrun --nproc-per-node 2 train.py", "train"),
        ("python -m torch.distributed.run train.py", "train"),
        ("python -m pytest tests/test_a.py", "pytest"),
        ("./build/sim input.py", "sim"),
        ("python -W ignore tool -m secret", "python"),
        ("python -c pass --key=secret.py", "python"),
    ],
)
def test_default_names(command, name):
    assert default_name(command.split()) == name


@pytest.mark.parametrize("between", [["env", "HOSTCALL_REPORT=/nowhere"], [*COMMAND, "run", "--"]])
def test_a_child_that_does_not_report_is_checked_all_the_same(between):
    _, err, _ = under_run(*between, *job(CHECK), flags=["--check", "--allow-empty"], status=1)
    assert "1 error (hostcall errors" in err


def test_a_report_is_not_written_to_a_file_that_has_come_to_have_its_path(tmp_path):
    (tmp_path / "theirs").touch()
    (tmp_path / "path").symlink_to("theirs")
    _, err, _ = under_run("env", f"HOSTCALL_REPORT={tmp_path}/path", *job(""))
    assert "cannot reach `hostcall run`" in err and not (tmp_path / "theirs").read_bytes()


def test_runs_in_one_shell_of_a_slurm_step_are_apart(client, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    for tasks, jobs in (("1", 1), ("2", 2)):
        monkeypatch.setenv("SLURM_STEP_NUM_TASKS", tasks)
        _, _, name = under_run("true")
        hostcall_command("run", "--name", name, "true")
        assert len(client.ps(name)) == jobs


def test_asserts_are_switched_on_despite_ndebug():
    source = '__global__ void k() { printf("x"); assert(0); }'
    code = f"build(hostcall.attach(), {source!r}, options=['-DNDEBUG'])['k']((1,), (1,))"
    under_run(*python(Processes.PRELUDE + code), flags=["--check"])
    under_run(*python(Processes.PRELUDE + code), flags=["--check", "--asserts"], status=1)
