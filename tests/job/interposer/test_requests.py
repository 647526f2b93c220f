"""hc:: in precompiled kernels, and the flags of `run` around it, on the fake driver."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from support import PROGRAMS, hostcall_command, needs, plainly, under_run

START = 'start(); first, second = kernels(image("header-nvcc13.fatbin"))\n'
BATCH_OF_SPANS = "import hostcall; hostcall.function('void(int32[])', batch=True)(print)"
LONG = "a/folder/with/a/name/that/takes/several/calls/to/bring/to/the/host/kernels.cu"


def test_a_check_and_a_limit_have_sites_of_their_own(fake, client):
    code = (
        START
        + """launch(first, "check too cold;first three", threads=5), launch(second, "check too hot"), wait()"""
    )
    out, _, name = under_run(*fake(code))
    assert out == "three\n" * 3
    assert [
        (e.kind, e.kernel, e.file, e.line, e.message, e.count) for e in client.errors(name)
    ] == [
        ("check", "first", LONG, 9, "too cold", 5),
        ("check", "shop::second<int>", LONG, 9, "too hot", 1),
    ]


def test_each_message_of_one_assert_is_a_group(fake, client):
    _, _, name = under_run(*fake('start(); launch(kernels()[0], "abort", threads=7); wait()'))
    assert {error.message: error.count for error in client.errors(name)} == {"even": 4, "odd": 3}


@pytest.mark.parametrize("kind", ["py", "so"])
def test_host_functions_from_a_file(fake, tmp_path, kind):
    file = PROGRAMS / "with_header" / "functions.py"
    if kind == "so":
        plainly(
            "c++", "-shared", "-fPIC", file.with_suffix(".cpp"), "-o", file := tmp_path / "f.so"
        )
    command = fake(START + 'launch(first, "call twice"); wait()')
    assert under_run(*command, flags=["--functions", file, "--check"])[0] == "42\n"
    assert "no function" in under_run(*command, flags=["--check"], status=1)[1]


@pytest.mark.parametrize("text", ["", "import nonsense", "def (", BATCH_OF_SPANS])
def test_a_file_without_usable_functions_is_named_and_the_program_runs(fake, tmp_path, text):
    (file := tmp_path / "mine.py").write_text(text)
    command = fake(START + 'launch(first, "print fine"); wait()')
    out, err, _ = under_run(*command, flags=["--functions", file, "--check"], status=2)
    assert out == "fine\n" and f"the host functions of {file}" in err


def test_what_host_functions_write_is_kept(fake, tmp_path):
    (tmp_path / "real").write_text("""import atexit, hostcall
log = open("log", "w")
atexit.register(log.write, " and done")
hostcall.function("int32(int32)", name="twice")(lambda i: log.write(str(i)))""")
    (tmp_path / "link.py").symlink_to("real")
    command = fake(START + 'launch(first, "call twice"); wait()')
    under_run(*command, flags=["--functions", "link.py", "--check"], cwd=tmp_path)
    assert (tmp_path / "log").read_text() == "21 and done"


def test_echo_goes_where_it_is_sent(fake):
    command = fake('start(); launch(kernels()[0], "print said"); wait(); print("data")')
    out, err, _ = under_run(*command, flags=["--echo-to", "STDERR"])
    assert out == "data\n" and err.startswith("said\n")
    assert (
        b"'stdout' or 'stderr'" in hostcall_command("run", "--echo-to=x", "true", status=2).stderr
    )


def test_asserts_says_what_it_cannot_reach(fake):
    command = fake("start(); launch(kernels()[0]); wait()")
    assert "cannot turn on asserts" in under_run(*command, flags=["--asserts"])[1]
    assert "asserts" not in under_run(*command)[1]


def test_results_by_test_under_ctest(fake, client, tmp_path):
    ctest = needs(shutil.which("ctest", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}"), "ctest")  # fmt: skip
    script = tmp_path / "one.py"
    fake("start(); launch(kernels()[0], sys.argv[1]); wait()", script)
    steps = {"clean one": "print a", "leaky": "malloc 64", "failing": "assert no"}
    (tmp_path / "CTestTestfile.cmake").write_text(
        "".join(f'add_test("{k}" {sys.executable} {script} "{v}")\n' for k, v in steps.items())
    )
    out, err, name = under_run(ctest, "-j3", cwd=tmp_path, flags=["--check"], status=1)
    assert "100% tests passed" in out
    assert {job.labels["test"] for job in client.ps(name)} == {*steps}
    assert "test failing: 1 error" in err and "test leaky: 64 B leaked" in err, err
    assert "1 test of 3 on the GPU had no error or heap leak" in err
    assert "clean one" in (tmp_path / "Testing/Temporary/LastTest.log").read_text()


def test_ctests_tests_with_one_command_are_not_taken_for_each_other(fake, client, tmp_path):
    ctest = needs(shutil.which("ctest", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}"), "ctest")  # fmt: skip
    fake("start(); launch(kernels()[0], 'print ' + os.getenv('SIZE', 'none')); wait()", tmp_path / "a.py")  # fmt: skip
    command = f"{sys.executable} a.py"
    (tmp_path / "CTestTestfile.cmake").write_text(f"""add_test(plain {command})
add_test(wrapped sh -c "SIZE=huge exec {command} --token=$TOKEN")
if(CTEST_CONFIGURATION_TYPE STREQUAL Release)
add_test(changed {command})
set_tests_properties(changed PROPERTIES ENVIRONMENT_MODIFICATION SIZE=set:large)
endif()""")
    secret = os.environ | {"TOKEN": "hunter2"}
    _, err, name = under_run(ctest, "--build-config=Release", cwd=tmp_path, env=secret)
    jobs = {next(client.tail(job.id)).text: job for job in client.ps(name)}
    assert {text: job.labels["test"] for text, job in jobs.items()} == {
        "none": "plain",
        "large": "changed",
        "huge": f"{Path(sys.executable).name} (process {jobs['huge'].pid})",
    }
    stored = Path(client.status().home, "jobs", jobs["huge"].id).iterdir()
    assert "hunter2" not in err and not any(b"hunter2" in path.read_bytes() for path in stored)


def test_a_test_that_starts_run_is_no_label(fake, client):
    _, err, name = under_run(*fake("start(); launch(kernels()[0])"))
    assert client.ps(name)[0].labels == {} and "test" not in err


def test_results_by_test_under_pytest(fake, tmp_path):
    program = [*map(str, fake("start(); launch(kernels()[0], sys.argv[1]); wait()"))]
    (tmp_path / "test_two.py").write_text(f"""import subprocess
def test_clean(): subprocess.run({program} + ["print a"])
def test_leaky(): subprocess.run({program} + ["malloc 64"])""")
    err = under_run(sys.executable, "-m", "pytest", cwd=tmp_path, flags=["--check"], status=1)[1]
    assert "test test_two.py::test_leaky: 64 B leaked" in err and "1 test of 2" in err, err


def test_a_forked_child_that_leaves_by_exit_has_exited(fake, client):
    code = """if not (child := os.fork()):
    start(), launch(kernels()[0], "print in the child"), wait(), os._exit(0)
os.waitpid(child, 0)"""
    out, _, name = under_run(*fake(code), flags=["--check"])
    assert (out, [job.state for job in client.ps(name)]) == ("in the child\n", ["exited"])


def test_a_notebooks_cell_has_its_number(fake, client, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    code = """import IPython
shell = IPython.InteractiveShell.instance(user_ns=dict(globals()))
shell.run_cell("start()", True), shell.run_cell("kernel = kernels()[0]\\nlaunch(kernel)", True)"""
    [row] = client.launches(under_run(*fake(code))[2])
    assert ("Cell In[2]", 2) in [(frame.file, frame.line) for frame in row.stack]
