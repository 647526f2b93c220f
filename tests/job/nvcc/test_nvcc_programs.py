"""Programs that `hostcall nvcc` has built, on a GPU."""

import os
import shutil
import signal

import pytest

from support import COMMAND, PROGRAMS, ended, hostcall_command, line_of, plainly, under_run

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("nvcc"), reason="it needs nvcc"),
]


def built(tmp_path, source, *flags):
    hostcall_command("nvcc", *flags, source, "-o", tmp_path / "served")
    return tmp_path / "served"


@pytest.mark.parametrize("flags", [["-arch=native", "-O2"], [], ["-arch=native", "-G"]], ids=str)
def test_new_in_one_kernel_and_delete_in_another(client, tmp_path, flags):
    source = PROGRAMS / "cuda/lists.cu"
    program = built(tmp_path, source, *flags)  # with no -arch, the driver assembles its PTX
    plainly("nvcc", *flags, source, "-o", tmp_path / "plain")
    out, err, name = under_run(program, flags=["--check"])
    for other in (plainly(tmp_path / "plain"), plainly(program)):
        assert sorted(out.splitlines()[:5]) == sorted(other.splitlines()[:5])
        assert out.splitlines()[5:] == other.splitlines()[5:]
    assert "from nvcc" in err
    lines = [(line.kernel, line.line) for line in client.tail(name)]
    assert (
        lines
        == [("use", line_of(source, '"node'))] * 5 + [("again", line_of(source, '"again'))] * 3
    )
    assert [(row.kernel, row.mallocs, row.frees) for row in client.allocs(name, memory="heap")] == [
        ("make", 4096, 4096)
    ]

    _, _, name = under_run(program, "keep", "two", flags=["--check"], status=1)
    [leak] = client.leaks(name, memory="heap")
    assert (leak.kernel, leak.file, leak.line) == ("make", str(source), line_of(source, "new Node"))
    assert leak.blocks == 2


def test_a_program_that_needs_cuda_error_assert(client, tmp_path):
    source = PROGRAMS / "cuda/asserts.cu"
    program = built(tmp_path, source, "-arch=native")
    out, err, name = under_run(program, flags=["--check"], status=7)
    assert out == plainly(program, status=7) == "checking\nasserted\n"
    [error] = client.errors(name)
    assert (error.kernel, error.line, error.count) == ("below", line_of(source, "  assert("), 24)
    assert "hostcall: a failed assert in below" in err and client.ps(name)[0].state == "exited"


def test_cmake_with_separate_compilation(client, tmp_path):
    launcher = ";".join([*COMMAND, "nvcc"])
    flags = [f"-DCMAKE_CUDA_COMPILER_LAUNCHER={launcher}", "-DCMAKE_CUDA_ARCHITECTURES=native"]
    plainly("cmake", "-S", PROGRAMS / "cuda/separate", "-B", tmp_path, *flags)
    plainly("cmake", "--build", tmp_path, "--parallel", "3")
    out, _, name = under_run(tmp_path / "separate")
    assert out == plainly(tmp_path / "separate") == "top\nlibrary 5\n"
    lines = [(line.kernel, os.path.basename(line.file)) for line in client.tail(name)]
    assert lines == [("top", "main.cu"), ("top", "library.cu")]


def test_a_program_that_is_killed_is_lost_and_leaves_no_companion(client, processes, tmp_path):
    (tmp_path / "hang.cu").write_text(r"""#include <cstdio>
    #include <unistd.h>
    __global__ void k() { printf("last words\n"); }
    int main() { k<<<1, 1>>>(); cudaDeviceSynchronize(); printf("%d\n", getpid()); fflush(stdout); sleep(30); }""")
    program = built(tmp_path, tmp_path / "hang.cu", "-arch=native")
    run = processes.spawn([*COMMAND, "run", "--name", tmp_path.name, "--", program])
    assert run.stdout.readline() == "last words\n"
    pid = int(run.stdout.readline())
    run.terminate()
    run.communicate()  # which ends only when the companion has let go of standard error
    info = ended(client, tmp_path.name)
    assert (run.returncode, info.state, info.pid, info.lines) == (-signal.SIGTERM, "lost", pid, 1)


def test_what_is_not_served_does_not_pass_a_check(tmp_path):
    flags = ["--check", "--allow-empty"]
    program = built(tmp_path, PROGRAMS / "cuda/lists.cu", "-arch=native")
    out, err, _ = under_run("env", "HOSTCALL_PYTHON=/nowhere", program, flags=flags, status=2)
    assert "again 2" in out and "not instrumented: an nvcc program has no companion" in err
    program = built(tmp_path, PROGRAMS / "cuda/lists.cu", "-arch=native", "-dlto")
    out, err, _ = under_run(program, flags=[*flags, "--no-driver"], status=2)
    assert "again 2" in out and "not instrumented: a file of nvcc" in err


def test_it_is_instrumented_with_no_driver_too(client, tmp_path):
    program = built(tmp_path, PROGRAMS / "cuda/lists.cu", "-arch=native")
    _, _, name = under_run(program, flags=["--check", "--no-driver"])
    assert [line.kernel for line in client.tail(name)] == ["use"] * 5 + ["again"] * 3
    assert not client.launches(name)
