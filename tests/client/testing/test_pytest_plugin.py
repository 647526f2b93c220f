"""`pytest --hostcall`, on the CPU backend."""

import sys
import xml.etree.ElementTree as xml

import pytest

from support import plainly

TESTS = r'''
import pytest, hostcall
SOURCE = r"""#include <hostcall.cuh>
__global__ void k(int said, int fail, int kept) {
  printf("said %d\x1b\n", said);
  HC_CHECK(!fail, "failed %d", said);
  if (kept) void* volatile block = malloc(kept);
}"""

@pytest.fixture(scope="module")
def launch():
    with hostcall.attach(echo=False) as job:
        kernel = job.compile(SOURCE, filename="k.cu")["k"]
        yield lambda *arguments: kernel((1,), (1,), arguments)

def test_quiet(launch): launch(1, 0, 500)
def test_fails(launch): launch(2, 1, 0)
def test_after(launch): launch(3, 0, 0)
def test_fails_again(launch): launch(4, 1, 0)

@pytest.mark.allow_device_errors
def test_allowed(launch): launch(5, 1, 0)

@pytest.mark.xfail(strict=True)
def test_expected(launch): launch(6, 1, 0)

@pytest.mark.limit_device_leaks("100 B")
def test_within(launch): launch(7, 0, 100)

@pytest.mark.limit_device_leaks
def test_leaks(launch): launch(8, 0, 1)

def test_own_job():
    with hostcall.attach(echo=False) as job:
        job.compile(SOURCE, filename="k.cu")["k"]((1,), (1,), (9, 1, 0))
'''


def run(tmp_path, text, *flags, status):
    (tmp_path / "test_k.py").write_text(text)
    command = [sys.executable, "-m", "pytest", "--strict-markers", "--junitxml=out.xml", *flags]
    out = plainly(*command, cwd=tmp_path, status=status)
    cases = xml.parse(tmp_path / "out.xml").iter("testcase")
    return out, {c.get("name"): f.text for c in cases for f in c if f.tag in ("failure", "error")}


@pytest.mark.parametrize("flags", [[], ["-n1"]], ids=["alone", "xdist"])
def test_each_test_answers_for_its_own_records(tmp_path, flags):
    out, failed = run(tmp_path, TESTS, "--hostcall", *flags, status=1)
    assert set(failed) == {"test_fails", "test_fails_again", "test_leaks", "test_own_job"}
    assert failed["test_fails"].startswith("a failed check in k at k.cu:4: failed 2")
    assert "1 more thread" in failed["test_fails_again"]
    assert failed["test_leaks"].endswith("may leave 0\n  1 byte from k at k.cu:5")
    shown = [line.split("| ")[1] for line in out.splitlines() if line.startswith("k k.cu:3")]
    assert shown == [rf"said {n}\x1b" for n in (2, 4, 8, 9)]
    assert "nothing was instrumented" not in out


def test_without_the_flag_it_does_nothing(tmp_path):
    _, failed = run(tmp_path, TESTS, status=1)
    assert set(failed) == {"test_expected"}


def test_it_says_when_nothing_was_instrumented(tmp_path):
    out, _ = run(tmp_path, "def test_nothing(): pass", "--hostcall", status=0)
    assert "hostcall: nothing was instrumented" in out
    run(tmp_path, "def test_nothing(): pass", "--hostcall-check", status=1)
    run(tmp_path, TESTS, "--hostcall-check", "-k", "quiet or allowed", status=0)


@pytest.mark.serve("--job-live-blocks=32", "--job-note-bytes=64KiB")
def test_what_cannot_be_known_does_not_pass(daemon, tmp_path):
    (tmp_path / "cupy.py").touch()
    text = """import pytest, hostcall, cupy
@pytest.mark.limit_device_leaks("4 KiB")
def test_leaks():
    with hostcall.attach() as job:
        job.compile("__global__ void k() { void* volatile p = malloc(64); }")["k"]((1,), (1000,))
def test_errors():
    with hostcall.attach() as job:
        for number in range(300):
            job.mark(f"mark {number:250}")
"""
    out, failed = run(tmp_path, text, "--hostcall", status=1)
    assert {name: why[:11] for name, why in failed.items()} == dict.fromkeys(
        ("test_leaks", "test_errors"), "cannot tell"
    )
    assert "\nhostcall: not instrumented: cupy" in out.rpartition("warnings summary")[2]


def test_a_host_functions_traceback_is_indented(tmp_path):
    text = r"""import hostcall
def test_call():
    with hostcall.attach() as job:
        @job.function("int32()")
        def fail(): raise ValueError("first\nPASSED")
        source = '#include <hostcall.cuh>\n__global__ void k() { hc::call<int>("fail"); }'
        job.compile(source)["k"]((1,), (1,))
"""
    _, failed = run(tmp_path, text, "--hostcall", status=1)
    assert (
        "last):\n          File" in failed["test_call"]
        and "first\n        PASSED" in failed["test_call"]
    )
