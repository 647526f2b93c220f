"""<hostcall.cuh> in kernels that others compile, with and without hostcall, on a GPU."""

import sys

import pytest

import hostcall
from real_programs import NATIVE, built, python
from support import COMMAND, PROGRAMS, eventually, hostcall_command, line_of, plainly, under_run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

FOLDER = PROGRAMS / "with_header"
KERNELS = FOLDER / "kernels.h"
SOURCES = FOLDER / "main.cu", FOLDER / "other.cu"
FUNCTIONS = ["--functions", FOLDER / "functions.py"]


def works_with_and_without(client, *command, flags=FUNCTIONS, file=KERNELS, **options):
    assert plainly(*command, **options) == "of 30 0.5\n-1 32 0\n"
    out, err, name = under_run(*command, flags=[*flags, "--check"], status=1, **options)
    assert out == "of 30 0.5\n62 3 1\n" and "not instrumented" not in err, err
    [error] = client.errors(name)
    assert (error.kind, error.kernel, error.count) == ("check", "uses", 2), err
    assert sorted(error.messages) == ["thread 30", "thread 31"]
    assert not file or (error.file, error.line) == (str(file), line_of(KERNELS, "HC_CHECK"))


@pytest.mark.parametrize("flags", [[NATIVE], [NATIVE, "-G"], [NATIVE, "-rdc=true", "-DNDEBUG"], ["-lineinfo"]], ids=str)  # fmt: skip
def test_plain_nvcc(client, tmp_path, flags):
    program = built(tmp_path, *SOURCES, f"-I{hostcall.get_include()}", *flags)
    works_with_and_without(client, program)
    plainly(program, "spans", status=7)
    _, err, name = under_run(program, "spans", flags=FUNCTIONS, status=7)
    error = client.errors(name)[-1]
    assert (error.kind, error.message) == ("bounds", "index 31 is outside a span of 31"), err
    assert (error.kernel, error.line) == ("spans", line_of(KERNELS, "all[threadIdx.x]"))
    under_run(program, "spans", flags=[*FUNCTIONS, "--no-boundscheck"])


@pytest.mark.parametrize("flags", [[], ["--no-driver"]], ids=str)
def test_hostcall_nvcc_with_functions_in_a_library(client, tmp_path, flags):
    hostcall_command("nvcc", NATIVE, *SOURCES, "-o", program := tmp_path / "program")
    plainly("c++", "-shared", "-fPIC", FOLDER / "functions.cpp", "-o", tmp_path / "functions.so")
    works_with_and_without(
        client, program, flags=[*flags, "--functions", tmp_path / "functions.so"]
    )


def test_the_cmake_package(client, tmp_path):
    package = hostcall_command("include", "--cmake").stdout.decode().strip()
    flags = [f"-Dhostcall_DIR={package}", "-DCMAKE_CUDA_ARCHITECTURES=native"]
    plainly("cmake", "-S", FOLDER, "-B", tmp_path, *flags, "-DCMAKE_BUILD_TYPE=Release")
    plainly("cmake", "--build", tmp_path, "--parallel", "2")
    works_with_and_without(client, tmp_path / "with_header")


@pytest.mark.parametrize("way", ["cupy", "torch", "extension"])
def test_each_framework(client, tmp_path, monkeypatch, way):
    for name in ("CUPY_CACHE_DIR", "TORCH_EXTENSIONS_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    command = python("with_header/launching.py", "cupy" if way == "cupy" else "torch")
    file = None if way == "torch" else KERNELS
    works_with_and_without(client, *command, way, file=file, cwd=tmp_path)


def test_run_gives_cupy_the_header_and_a_program_its_own_functions(client):
    code = f"""import cupy, hostcall
hostcall.function("int32(int32)", name="twice")(lambda i: 2 * i)
out = cupy.zeros(34, "i")
cupy.RawKernel({KERNELS.read_text()!r}, "uses")((1,), (32,), (out, cupy.int32(32)))
print(out[31])"""
    assert under_run(sys.executable, "-P", "-c", code, flags=["--check"])[0] == "of 32 0.5\n62\n"


def test_a_precompiled_kernels_marker_shows_while_it_stands(client, processes, tmp_path):
    (source := tmp_path / "stands.cu").write_text("""#include <hostcall.cuh>
    __global__ void k() {
      hc::mark("waiting", 5);
      for (long long start = clock64(); clock64() - start < 20000000000;) {}
    }
    int main() { k<<<1, 32>>>(); puts("launched"); fflush(stdout); cudaDeviceSynchronize(); }""")
    program = built(tmp_path, source, NATIVE, f"-I{hostcall.get_include()}")
    run = processes.spawn([*COMMAND, "run", "--name", tmp_path.name, "--", program])
    assert run.stdout.readline() == "launched\n"
    [row] = eventually(lambda: [r for r in client.where(tmp_path.name) if r.marker == "waiting"], 9)
    assert (row.value, row.warps, row.kernel, row.line) == (5, 1, "k", 3)
    run.terminate()
