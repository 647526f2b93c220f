"""Failed calls of the driver, on the fake one: which are errors, and what is said of those."""

import sys
import textwrap

import pytest

from fake_driver.fixtures import compiler
from hostcall.adapters.boot._hostcall_failures import topic_of
from hostcall.facts.stacks import users_frame
from support import hostcall_command, json_rows, line_of, plainly, under_run

START = """
start()
module = get("cuModuleLoadData", image())
names = (b"first", b"bounded", b"heavy", b"foreign")
first, bounded, heavy, foreign = (get("cuModuleGetFunction", module, name) for name in names)
go = driver.cuLaunchKernel
"""

# It is installed, so its lines are not the user's.
LIBRARY = """
from fake_cuda import driver

def launch(kernel, threads, y=1):
    if status := driver.cuLaunchKernel(kernel, 1, y, 1, threads, 1, 1, 0, None, None, None):
        raise RuntimeError(f"CUDA error {status}")

def best_of(*kernels):
    for kernel in kernels:
        try:
            return launch(kernel, 512)
        except RuntimeError:
            pass

def autotune(kernel):
    best_of(kernel)

def autotune_with(launcher, kernel):
    launcher.go(kernel)

def is_available():
    return not driver.cuInit(0)

def configure(status):
    if driver.cuCtxSetCacheConfig(status):
        raise RuntimeError("CUDA error")
"""

# As much of torch as refuses to work in a child.
TORCH = """
import os
from fake_cuda import driver

driver.cuInit(0)
parent = os.getpid()
_is_in_bad_fork = lambda: os.getpid() != parent

def is_initialized():
    return not _is_in_bad_fork()

def _lazy_init():
    if _is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
"""


@pytest.fixture
def program(fake, tmp_path, monkeypatch):
    """Gives a command for some code, which it keeps in `program.script`."""
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "tuner.py").write_text(LIBRARY)
    (installed / "cuda_of_torch.py").write_text(TORCH)
    monkeypatch.setenv("PYTHONPATH", str(installed))
    monkeypatch.setenv("FAKE_FORKS_FAIL", "1")

    def command(code, start=START):
        return fake(f"import tuner\n{start}\n{textwrap.dedent(code)}", command.script)

    command.script = tmp_path / "program.py"
    return command


def test_each_refused_launch_has_what_it_asked_for_and_the_limit(program, client):
    said = {
        "grid": "gridDim.y is 131,072, and the limit is 65,535",
        "empty": "gridDim.x is 0, and must be at least 1",
        "block": "a block has 2,048 threads, and the limit is 1,024",
        "bounds": "256 threads, and the kernel's launch bounds set a limit of 128",
        "registers": "512 threads of 168 registers each, 86,016 in all, and the limit of 65,536",
        "opt-in": "65,536 bytes of dynamic shared memory, and the kernel's limit is 49,152",
        "shared": "300,000 bytes of dynamic shared memory, and this GPU's limit is 232,448",
        "cooperative": "has 1,000 blocks, and the limit is the 264",
        "captured": "gridDim.y is 70,000",
    }
    code = """
    for _ in range(3):
        go(first, 1, 1 << 17, 1, 32, 1, 1, 0, None, None, None)  # grid
        launch(first)
    go(first, 0, 1, 1, 32, 1, 1, 0, None, None, None)  # empty
    go(first, 1, 1, 1, 2048, 1, 1, 0, None, None, None)  # block
    go(bounded, 1, 1, 1, 256, 1, 1, 0, None, None, None)  # bounds
    go(heavy, 1, 1, 1, 512, 1, 1, 0, None, None, None)  # registers
    go(first, 1, 1, 1, 32, 1, 1, 1 << 16, None, None, None)  # opt-in
    go(first, 1, 1, 1, 32, 1, 1, 300_000, None, None, None)  # shared
    driver.cuLaunchCooperativeKernel(first, 1000, 1, 1, 32, 1, 1, 0, None, None)  # cooperative
    driver.cuStreamBeginCapture_v2(stream := get("cuStreamCreate", 0), 0)
    go(first, 1, 70_000, 1, 32, 1, 1, 0, stream, None, None)  # captured
    driver.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))
    """
    _, err, name = under_run(*program(code), flags=["--check"], status=1)
    found = {row.line: row for row in client.errors(name)}
    assert len(found) == len(said), err
    for case, words in said.items():
        row = found[line_of(program.script, f"# {case}")]
        assert words in row.message and err.count(row.message) >= 1, err
        assert (row.kind, row.cause) == ("refused_launch", "refused_launch")
        assert row.count == (3 if case == "grid" else 1)
    why = client.why(name)
    assert (why.kind, why.cause, why.kernel) == ("error", "refused_launch", "first")
    assert why.source[0].text.endswith("# grid") and "long axis in x" in why.next
    hostcall_command("errors", name, "--check", status=1)
    for form in ("html", "trace"):
        hostcall_command(
            "export", name, "--format", form, "-o", file := program.script.with_suffix(f".{form}")
        )
        assert said["grid"] in file.read_text()


def test_refusals_that_are_got_over_are_no_errors(program, client):
    code = """
    tuner.best_of(heavy, bounded, first)
    tuner.autotune(heavy)
    for threads in (2048, 1024, 512, 256):
        if not go(heavy, 4096 // threads, 1, 1, threads, 1, 1, 0, None, None, None):
            break
    try:
        tuner.launch(bounded, 256)
    except RuntimeError:
        tuner.launch(bounded, 128)
    """
    _, err, name = under_run(*program(code), flags=["--check"])
    assert client.why(name).kind == "none", err
    _, err, name = under_run(*program(code + "raise KeyError"), status=1)
    assert client.why(name).kind == "failed", err


LAUNCHER = """#include <cuda.h>
extern "C" int go(CUfunction f) { return cuLaunchKernel(f, 1, 1, 1, 512, 1, 1, 0, 0, 0, 0); }"""


def test_an_autotuners_launcher_need_not_be_installed(program, fake_folder, tmp_path):
    (source := tmp_path / "cached.cpp").write_text(LAUNCHER)
    built = source.with_suffix(".so")
    plainly(*compiler(), "-shared", "-fPIC", source, fake_folder / "libcuda.so.1", "-o", built)
    code = f"tuner.autotune_with(ctypes.CDLL({str(built)!r}), heavy)\nlaunch(first)"
    under_run(*program(code), flags=["--check"])


def test_the_last_line_leads_to_the_error_of_a_program_that_attaches(program):
    code = """
    import hostcall
    job = hostcall.attach("own", backend="cpu")
    go(first, 1, 70_000, 1, 32, 1, 1, 0, None, None, None)
    """
    _, err, name = under_run(*program(code))
    assert "gridDim.y is 70,000" in err and err.endswith(f"(hostcall errors {name})\n"), err


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_refusal_that_a_library_hands_on_is_an_error(program, client, is_caught):
    code = f"""
    with contextlib.suppress({"RuntimeError" * is_caught}):
        tuner.launch(first, 32, y=70_000)  # here
    tuner.launch(first, 32)
    """
    _, err, name = under_run(*program(code), status=int(not is_caught))
    [error] = client.errors(name)
    assert error.line == line_of(program.script, "# here") and "70,000" in error.message
    assert err.count("the driver refused the launch of first") == 1 and "next:" in err


def test_a_kernel_with_no_code_for_the_gpu(program, client):
    code = """
    newer = bytearray(image("nvcc13-ptx.fatbin"))
    newer[44] = 120  # its one entry's architecture
    get("cuLibraryLoadData", bytes(newer), None, None, 0, None, None, 0)
    go(foreign, 1, 1, 1, 1, 1, 1, 0, None, None, None)
    launch(first)
    """
    _, err, name = under_run(*program(code), flags=["--check"], status=1)
    why = client.why(name)
    assert why.cause == "no_kernel_image" and "foreign" in why.verdict and "-arch=sm_90" in err
    assert "it was built only for compute_120" in why.evidence


WORKERS = """
import multiprocessing
context = multiprocessing.get_context("fork")

def use_gpu(_=0):
    if status := driver.cuCtxGetDevice(ctypes.byref(ctypes.c_int())):  # in the child
        raise RuntimeError(f"CUDA error {status}")

def use_torch(_=0):
    sys.modules["torch.cuda"]._lazy_init()

def look(_=0):
    return tuner.is_available(), sys.modules["torch.cuda"].is_initialized()

def refuse(_=0):
    raise RuntimeError("CUDA initialized before forking")

sys.modules["torch.cuda"] = __import__("cuda_of_torch")  # starts
"""


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("context.Pool(2).map(use_gpu, range(2))", 1),
        ("start(); launch(kernels()[0]); context.Pool(2).map(use_gpu, range(2))", 1),
        ("context.Pool(1).map(refuse, [0])", 1),
        ("context.Process(target=use_gpu).start()", 0),
        ("context.Process(target=use_torch).start()", 0),
    ],
)
def test_a_fork_after_cuda_has_started(program, client, code, status):
    _, err, name = under_run(*program(code, WORKERS), status=status)
    why, [error] = client.why(name), client.errors(name)
    assert (why.kind, why.cause, error.kind) == ("error", "forked", "forked"), err
    assert why.source[0].text.endswith("# starts") and why.verdict in err and "spawn" in why.next
    assert "use_gpu" not in code or error.line == line_of(program.script, "# in the child")
    assert "_hostcall" not in str(why) and why.verdict.startswith("a process cannot use CUDA")


@pytest.mark.parametrize(
    "code", ["", "sys.exit(3)", "context.Pool(1).map_async(use_gpu, [0]).wait(); raise KeyError"]
)
def test_a_child_that_only_looks_for_a_gpu_is_no_error(program, client, code):
    command = program(f"context.Pool(2).map(look, range(2))\n{code}", WORKERS)
    _, err, name = under_run(*command, status=3 if "exit" in code else int(bool(code)))
    assert not client.errors(name) and len(client.ps(name)) == 1, err


@pytest.mark.parametrize(
    "code",
    [
        "pool.map(int, ['no number'])",
        "raise RuntimeError('CUDA error: device-side assert triggered')",
    ],
)
def test_a_fork_that_was_got_over_is_not_blamed_for_another_failure(program, client, code):
    code = f"pool = context.Pool(1)\npool.map_async(use_gpu, [0]).wait()\n{code}"
    _, err, name = under_run(*program(code, WORKERS), status=1)
    assert client.why(name).kind == "failed", err


@pytest.mark.parametrize(
    ("said", "topic"),
    [
        ("Expected all tensors on one device, but found cuda:0 and cpu", "other"),
        ("No such file or directory: '/data/cuda/errors.txt'", "other"),
        ("x must be a CUDA tensor", "other"),
        ("Caught KeyError in DataLoader worker process 0.", "other"),
        ("Caught RuntimeError in DataLoader worker process 0.\nCUDA error: unknown", "worker"),
        ("DataLoader worker (pid 7) is killed by signal: Aborted.", "worker"),
        ("cupy_backends.cuda.api.driver.CUDADriverError", "cuda"),
        ("numba.cuda.cudadrv.driver.CudaAPIError", "cuda"),
        ("Triton Error [CUDA]: invalid argument", "cuda"),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", "cuda"),
        ("No CUDA GPUs are available", "cuda"),
        ("Triton Error [CUDA]: initialization error", "fork"),
        ("cudaErrorInitializationError: initialization error", "fork"),
    ],
)
def test_what_an_exception_is_of(said, topic):
    assert topic_of(said) == topic


@pytest.mark.parametrize(
    ("code", "is_blamed"),
    [
        ("tuner.configure(1)", True),
        ("assert not driver.cuCtxSetCacheConfig(1)", True),
        ("sys.exit(driver.cuCtxSetCacheConfig(1))", True),
        ("driver.cuCtxSetCacheConfig(1)\nraise KeyError", False),
        ("driver.cuCtxSetCacheConfig(1)\nraise TypeError('it is on cuda:0')", False),
        ("driver.cuCtxSetCacheConfig(1); launch(first); sys.exit(1)", False),
        ("driver.cuCtxSetCacheConfig(1); driver.cuCtxSetCacheConfig(0); sys.exit(1)", False),
        ("driver.cuCtxSetCacheConfig(600); driver.cuCtxSetCacheConfig(704); sys.exit(1)", False),
        ("driver.cuModuleGetGlobal_v2(None, None, module, b'none'); sys.exit(1)", False),
    ],
)
def test_only_the_call_that_a_program_has_ended_on_is_blamed(program, client, code, is_blamed):
    _, err, name = under_run(*program(f"launch(first)\n{code}"), status=1)
    why = client.why(name)
    assert (why.kind, why.cause) == (("error", "driver_error") if is_blamed else ("failed", None))
    if is_blamed:
        assert "cuCtxSetCacheConfig failed at" in err and "(invalid argument)" in err
        assert why.source[0].text == code and ("whether this was why" in err) == ("exit" in code)


COPYING = """
block, old = ctypes.c_void_p(), ctypes.c_void_p()
for each in (block, old):
    driver.cuMemAlloc_v2(ctypes.byref(each), ctypes.c_size_t(4096))  # allocates
host, inside = ctypes.create_string_buffer(1 << 20), ctypes.c_void_p(block.value + 96)
size = ctypes.c_int64
launch(first)
driver.cuMemFree_v2(old)
ctypes.CDLL(None).putenv(setting := b"FAKE_REFUSES_COPIES=1")
"""


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("DtoH_v2(host, inside, size(4004))", "it goes 4 B past the end of its source, a block of 4 KiB"),
        ("HtoDAsync_v2(block, host, size(8192), None)", "4 KiB past the end of its destination"),
        ("(host, block, size(-8))", "its size is negative: -8"),
        ("HtoD_v2(old, host, size(8))", "its destination is in a block of 4 KiB that has been freed"),
        ("(old, inside, size(4008))", "it goes 8 B past the end of its source"),
        ("HtoD_v2(host, block, size(8))", "its destination is in host memory"),
        ("DtoH_v2(host, None, size(8))", "its source is null"),
        ("DtoH_v2(host, inside, size(4000))", "(invalid argument)"),
        ("(host, host, size(8))", "(invalid argument)"),
    ],
)  # fmt: skip
def test_a_refused_copy_is_compared_with_its_blocks(program, client, call, said):
    _, err, name = under_run(*program(f"{COPYING}assert not driver.cuMemcpy{call}"), status=1)
    why = client.why(name)
    assert why.cause == "driver_error" and said in why.verdict and why.verdict in err, err
    allocated = [each.line for each in why.source if each.role == "the block was allocated at"]
    has_block = "past the end" in said or "freed" in said
    assert allocated == [line_of(program.script, "# allocates")] * has_block, err
    assert ("4,004 bytes, at offset 96 of 4,096" in err) == ("4004" in call)


@pytest.mark.parametrize(
    ("code", "is_blamed"),
    [("assert tuner.is_available()", True), ("tuner.is_available(); sys.exit(1)", False)],
)
def test_a_program_that_finds_no_gpu(program, client, monkeypatch, code, is_blamed):
    monkeypatch.setenv("FAKE_NO_GPU", "1")
    _, err, name = under_run(*program(code, ""), status=1)
    assert ("cuInit failed at" in str(client.why(name))) == is_blamed, err
    assert ("CUDA_VISIBLE_DEVICES" in err) == is_blamed


NATIVE = """#include <cuda.h>
#include <sys/wait.h>
#include <unistd.h>
int main(int count, char**) {
  cuInit(0);  // starts
  CUresult (*configure)(int);
  cuGetProcAddress("cuCtxSetCacheConfig", (void**)&configure, 13000, 0, nullptr);
  if (count > 1 && fork()) return wait(nullptr), 0;
  CUcontext context;
  cuDevicePrimaryCtxRetain(&context, 0);
  cuCtxSetCurrent(context);
  configure(CUDA_ERROR_NO_BINARY_FOR_GPU);  // fails
}"""


def test_a_native_program_that_has_no_job_and_checks_nothing(program, fake_folder, client):
    (source := program.script.with_suffix(".cpp")).write_text(NATIVE)
    plainly(
        *compiler(), source, fake_folder / "libcuda.so.1", "-o", built := source.with_suffix("")
    )
    for arguments, cause, line in (
        ([], "no_kernel_image", "// fails"),
        (["fork"], "forked", "// starts"),
    ):
        _, err, name = under_run(built, *arguments, flags=["--check"], status=1)
        [why] = json_rows("why", name)
        assert why["cause"] == cause and why["source"][0]["text"].endswith(line), err
        assert users_frame(client.errors(name)[0].stack).line == line_of(source, "// fails")


def test_a_function_with_no_hook_gets_all_its_arguments_and_has_its_fault_recorded(program, client):
    code = """
    assert not driver.cuTexRefSetMipmapLevelClamp(None, *map(ctypes.c_float, (1.5, 2.5)))
    assert not driver.cuTensorMapEncodeIm2col(*[0] * 14, 1)
    launch(first, "stray")
    os._exit(driver.cuCtxSetCacheConfig(0) == 700)
    """
    _, err, name = under_run(*program(code), status=1)
    assert [error.cause for error in client.errors(name)] == ["illegal_address"], err


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ('launch(first, "stray")', "illegal_address"),
        ("if os.fork(): os._exit(bool(os.wait()[1]))", "forked"),
    ],
)
def test_a_frequent_call_of_the_runtime_has_its_failure_recorded(program, client, code, cause):
    code = f"""
    found = ctypes.c_void_p()
    driver.cuGetProcAddress_v2(b"cuCtxGetDevice", ctypes.byref(found), 12000, 0, None)
    get_device, device = ctypes.CFUNCTYPE(ctypes.c_int)(found.value), ctypes.c_int(7)
    assert not get_device(ctypes.byref(device)) and device.value == 0
    {code}
    os._exit(bool(get_device(ctypes.byref(device))))
    """
    _, err, name = under_run(*program(code), status=1)
    assert [error.cause for error in client.errors(name)] == [cause], err


def test_pytest_fails_the_test_whose_launch_was_refused(program, tmp_path):
    code = """
    def test_unchecked():
        go(first, 1, 70_000, 1, 32, 1, 1, 0, None, None, None)

    def test_tuned():
        tuner.best_of(heavy, first)

    def test_raising():
        tuner.launch(first, 2048)
    """
    program(code)
    command = [sys.executable, "-m", "pytest", "--hostcall", "-rfp", "-p", "no:cacheprovider"]
    out, _, _ = under_run(*command, program.script, status=1, cwd=tmp_path)
    assert "2 failed, 1 passed" in out and "PASSED program.py::test_tuned" in out, out
    assert "gridDim.y is 70,000" in out and "a block has 2,048 threads" in out
