"""Ordinary programs of each framework, plain and under `hostcall run`. They need a GPU."""

import importlib.util
import os
import shlex
import shutil
import sys

import pytest

from support import (
    COMMAND,
    NEAR_THE_LIMIT_UNLESS_LINKED,
    PROGRAMS,
    hostcall_command,
    line_of,
    plainly,
    trading_registers,
    under_run,
)

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    for name in (
        "CUPY_CACHE",
        "TRITON_CACHE",
        "TORCHINDUCTOR_CACHE",
        "NUMBA_CACHE",
        "TORCH_EXTENSIONS",
    ):
        monkeypatch.setenv(f"{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "2")  # in workers, and not too many


def python(name, *arguments, needs):
    if not importlib.util.find_spec(needs):
        pytest.skip(f"it needs {needs}")
    return [sys.executable, PROGRAMS / name, *arguments]


def stages(output):
    """The lines between one `after` and the next, in whatever order the threads printed them."""
    found = [[]]
    for line in output.splitlines():
        found[-1].append(line)
        if line.startswith("after"):
            found[-1].sort()
            found.append([])
    return found


def same_with_warm_caches(client, command, first, flags=()):
    """Runs it both ways, in the given order, and returns the lines that the daemon has."""
    outputs, name = [], None
    for way in (first, "plain" if first == "run" else "run"):
        if way == "plain":
            jobs = {job.id for job in client.ps()}
            outputs.append(plainly(*command))
            assert {job.id for job in client.ps()} == jobs
        else:
            out, err, name = under_run(*command, flags=flags)
            assert "not instrumented" not in err and "hostcall: instrumented" in err, err
            outputs.append(out)
    assert stages(outputs[0]) == stages(outputs[1])
    lines = list(client.tail(name))
    assert {line.text for line in lines} <= set(outputs[0].splitlines())
    return name, lines


def places(lines):
    return {(line.kernel, os.path.basename(line.file or "?"), line.line) for line in lines}


@pytest.mark.parametrize("first", ["run", "plain"])
def test_cupy(client, first):
    command = python("frameworks/with_cupy.py", needs="cupy")
    name, lines = same_with_warm_caches(client, command, first)
    assert [line.kernel for line in lines] == [
        *["raw"] * 3,
        "typed<float>",
        "each",
        "each",
        "offline",
    ]
    assert ("raw", "with_cupy.py", line_of(command[1], '"raw %d')) in places(lines)
    [leak] = client.leaks(name, memory="heap")
    assert (leak.kernel, leak.line, leak.bytes) == (
        "typed<float>",
        line_of(command[1], "malloc"),
        100,
    )


def test_cupys_jit(client):
    command = python("frameworks/with_cupy_jit.py", needs="cupy")
    out, err, name = under_run(*command, flags=["--check"], status=1)
    assert out == plainly(*command) and "cudaErrorAssert" in out
    [error] = client.errors(name)
    assert (error.kind, error.count) == ("assert", 3) and "positive" in error.kernel
    assert f"hostcall: a failed assert in {error.kernel}" in err


@pytest.mark.parametrize("first", ["run", "plain"])
def test_triton_keeps_every_copy_and_collapses_to_one_a_program(client, first):
    command = python("frameworks/with_triton.py", 500, 500, needs="triton")
    name, lines = same_with_warm_caches(client, [*command[:2], 20, 20], first, ["--asserts"])
    assert len(lines) == 20 * 128
    assert places(lines) == {("show", "with_triton.py", line_of(command[1], "device_print"))}
    if first == "run":  # more than CUDA's own buffer holds
        _, _, name = under_run(*command, flags=["--quiet"])
        assert hostcall_command("tail", name, "--raw").stdout.count(b"\n") == 500 * 128
        assert [line.count for line in client.tail(name, collapse=True)] == [128] * 500


def test_an_assert_that_triton_compiles_out(client):
    command = python("frameworks/with_triton.py", 3, 2, needs="triton")
    _, err, _ = under_run(*command, flags=["--check"], status=2)
    assert "the asserts in kernel show are compiled out: add --asserts" in err
    _, err, name = under_run(*command, flags=["--check", "--asserts"], status=1)
    [error] = client.errors(name)
    assert (error.kernel, error.message, error.count) == ("show", "too large", 128)
    assert error.line == line_of(command[1], "device_assert")


def test_tritons_check_records_the_failing_elements(client):
    command = python("frameworks/with_triton_check.py", needs="triton")
    out, _, name = under_run(*command, flags=["--check"], status=1)
    assert out == plainly(*command) == "9997.0\n"
    [error] = client.errors(name)
    assert (error.kind, error.kernel, error.count) == ("check", "gather", 3)
    assert error.line == line_of(command[1], '"bad"')
    assert sorted(error.messages) == [
        "bad: at=17 index=-3 half=-1.5",
        "bad: at=5000 index=100 half=50",
        "bad: at=9999 index=1099511627776 half=5.497558e+11",
    ]


@pytest.mark.parametrize("first", ["run", "plain"])
def test_an_index_out_of_range_under_torch_compile(client, first):
    command = python("frameworks/with_torch_compile.py", needs="torch")
    if first == "plain":
        assert plainly(*command, 0) == "1024.0\n"
    else:
        assert under_run(*command, 0, flags=["--check"])[0] == plainly(*command, 0) == "1024.0\n"
    out, err, name = under_run(*command, 3, flags=["--check"], status=1)
    assert "device-side assert" in out and "out of reach" not in err
    [error] = client.errors(name)
    assert (error.kind, error.count) == ("assert", 3) and "index out of bounds" in error.message
    assert error.kernel.startswith("triton_poi_fused_index")
    assert (error.file, error.line) == (str(command[1]), line_of(command[1], "table[indices]"))
    assert error.message.endswith("(the index is 100)")


def test_torchs_compile_kernel(client):
    command = python("frameworks/with_torch_kernel.py", needs="torch")
    _, lines = same_with_warm_caches(client, command, "run")
    assert places(lines) == {("ranked", "with_torch_kernel.py", line_of(command[1], "printf"))}


def on_hopper():
    from hostcall.devices import cuda

    if cuda.architecture(0) != "90":
        pytest.skip("it needs sm_90a")


TRADING = {
    "torch": """x = torch.zeros(384, device="cuda")
kernel = torch.cuda._compile_kernel(source, "k", compute_capability="90a")
kernel((1, 1, 1), (384, 1, 1), [x, 5]), torch.cuda.synchronize()
print(int(x.sum()), end=" ")
function = kernel.func.value""",
    "cupy": """x = cupy.zeros(384, "f")
kernel = cupy.RawKernel(source, "k", ("-arch=sm_90a",))
kernel((1,), (384,), (x, cupy.int32(5)))
print(int(x.get().sum()), end=" ")
function = kernel.kernel.ptr""",
}


@pytest.mark.parametrize("framework", TRADING)
def test_a_kernel_for_90a_keeps_its_setmaxnreg(client, framework):
    on_hopper()
    python("", needs=framework)
    source = trading_registers(large='if (threadIdx.x == 200) printf("n=%d\\n", n)')
    code = f"import {framework}\nsource = {source!r}\n{TRADING[framework]}\n"
    code += "from hostcall.driver import LOCAL\nprint(LOCAL.get('cuFuncGetAttribute', 4, function))"
    out, err, name = under_run(sys.executable, "-P", "-c", code, flags=["--check"])
    assert out == "n=5\n1280 168\n", err  # with setmaxnreg dropped it would have far fewer
    assert [line.kernel for line in client.tail(name)] == ["k"]


def test_a_call_that_a_warp_has_no_registers_for_harms_nothing(job, client):
    on_hopper()
    source = trading_registers(small='if (threadIdx.x == 3) printf("%s\\n", "small")')
    x = job.xp.zeros(384, "f")
    job.compile(source, options=["-arch=sm_90a"])["k"]((1,), (384,), (x, 2))
    job.synchronize(20)
    assert (int(x.sum()), [line.text for line in client.tail(job.id)]) == (512, ["small"])


def test_a_block_of_1024_threads_still_launches():
    code = f"""if 1:
    import cupy
    module = cupy.RawModule(code={NEAR_THE_LIMIT_UNLESS_LINKED!r})
    module.get_function("k")((1,), (1024,), (cupy.zeros(64, "f"), cupy.int32(1)))
    module.get_function("other")((1,), (1,), ())"""
    out, err, _ = under_run(sys.executable, "-P", "-c", code, flags=["--check"])
    assert out == "other\n" and "1 printf call" in err


def test_torch_compile_on_another_thread_that_asks_for_the_static_launcher(client):
    command = python("frameworks/with_torch_compile.py", 3, "static", needs="torch")
    _, _, name = under_run(*command, flags=["--check"], status=1)
    assert [(error.kind, error.count) for error in client.errors(name)] == [("assert", 3)]


def test_two_processes_under_torchrun(client):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    out, err, name = under_run(*launch, python("frameworks/with_torch_kernel.py", needs="torch")[1])
    wanted = [f"rank {rank} has {value}" for rank in (0, 1) for value in (0, 1)]
    assert sorted(out.splitlines()) == ["after", "after", *wanted]
    assert "in 2 processes" in err
    assert sorted((job.rank, job.state) for job in client.ps(name)) == [
        (0, "exited"),
        (1, "exited"),
    ]
    assert [line.text for line in client.tail(name, rank=1)] == wanted[2:]


@pytest.mark.parametrize("first", ["run", "plain"])
def test_numba(client, first):
    command = python("frameworks/with_numba.py", needs="numba_cuda")
    _, lines = same_with_warm_caches(client, command, first)
    kernels = ("show", "debugged", "linked", "unoptimized", "with_ptx")
    assert [line.kernel for line in lines[::2]] == [f"__main__::{name}" for name in kernels]
    assert lines[-1].text == "from PTX"
    assert lines[2].line == line_of(command[1], '"debugged"')
    if first == "run":  # what Numba has cached from a plain run has no line numbers
        assert (lines[0].file, lines[0].line) == (str(command[1]), line_of(command[1], '"value"'))


def test_attach_serves_what_is_compiled_after_it(processes, client):
    out, _ = processes.run(r"""
    import cupy
    def say(word):
        cupy.RawKernel(f'extern "C" __global__ void k() {{ printf("{word}\\n"); }}', "k")((1,), (1,), ())
    say("before")
    with hostcall.attach() as job:
        say("during")
    say("between")
    cupy.cuda.Device().synchronize()
    with hostcall.attach() as later:
        say("between")
    print(job.id, later.id)
    """)
    [ids] = [line.split() for line in out.splitlines() if " " in line]
    assert [[line.text for line in client.tail(job)] for job in ids] == [["during"], ["between"]]
    assert out.count("between") == 2


def test_a_first_kernel_inside_a_graph_capture(client):
    code = r"""if 1:
    import cupy
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        cupy.RawKernel('extern "C" __global__ void k() { printf("in\\n"); }', "k")((1,), (1,), ())
        graph = stream.end_capture()
        graph.launch()
    stream.synchronize()"""
    out, err, name = under_run(sys.executable, "-P", "-c", code)
    assert (out, client.ps(name)[0].lines) == ("in\n", 1), err


def test_a_torch_extension(client, monkeypatch):
    if not shutil.which("nvcc"):
        pytest.skip("it needs nvcc")
    monkeypatch.setenv("PYTORCH_NVCC", shlex.join([*COMMAND, "nvcc"]))
    command = python("frameworks/with_extension.py", PROGRAMS / "cuda/extension.cu", needs="torch")
    _, lines = same_with_warm_caches(client, command, "plain")
    assert places(lines) == {("extended", "extension.cu", 3)}


def test_the_second_of_twenty_tests_trips_an_assert(tmp_path):
    (tmp_path / "test_many.py").write_text(r"""
import cupy, pytest
KERNEL = cupy.RawKernel('extern "C" __global__ void k(int n) { printf("n=%d\\n", n); assert(n != 1); }', "k")

@pytest.mark.parametrize("n", range(20))
def test_launch(n):
    KERNEL((1,), (1,), (n,))
""")
    out = plainly(sys.executable, "-m", "pytest", "--hostcall", "-rfp", cwd=tmp_path, status=1)
    assert "PASSED test_many.py::test_launch[0]" in out
    assert "FAILED test_many.py::test_launch[1] - Failed: a failed assert in k" in out
    assert "the device context was lost in test_many.py::test_launch[1]" in out
    assert "| n=1" in out and "| n=0" not in out
    assert out.count("The context was lost in test_many.py::test_launch[1]") >= 18
