"""Tracking frameworks' pools, with a fake torch and a fake CuPy on the fake driver."""

import sys

import pytest

from support import hostcall_command, line_of, under_run

pytestmark = pytest.mark.usefixtures("fake_libraries")

MI = 1 << 20
TRAINING = """
start()
kernel, _ = kernels()
weights = [Tensor(1000) for _ in range(12)]  # weights
kept = []
for step in range(int(sys.argv[1])):
    loss = Tensor(512)  # loss
    launch(kernel)
    if sys.argv[2:]:
        kept.append(Tensor(4 << 20))  # kept
print(ctypes.c_int64.in_dll(ctypes.CDLL("libc10.so"), "profiled").value)
"""


def test_tensors_are_under_their_lines_and_no_byte_counts_twice(fake, client, tmp_path):
    script = tmp_path / "train.py"
    out, err, name = under_run(*fake(TRAINING, script), "50", "leak")
    rows = client.leaks(name, memory="all")
    assert {(row.memory, row.allocator) for row in rows} == {("pool", "PyTorch")}
    found = {row.line: (row.blocks, row.trend) for row in rows}
    assert found == {
        line_of(script, "# weights"): (12, "steady"),
        line_of(script, "# loss"): (1, "steady"),
        line_of(script, "# kept"): (50, "growing"),
    }
    assert sum(row.bytes for row in rows) == int(out)  # which torch's profiler has heard of too
    held = {(row.owner, row.memory): row.bytes for row in client.holdings(name)}
    assert (
        held["user", "driver"] == 0 and held["user", "pool"] + held["spare", "driver"] == 256 * MI
    )
    assert f"growing at {script}:{line_of(script, '# kept')} in <module>, which has 200 MiB" in err


def test_a_check_fails_only_on_what_grows(fake):
    command = fake(TRAINING)
    under_run(*command, "50", flags=["--check", "--memory", "pool"])
    _, _, name = under_run(*command, "50", "leak", flags=["--check", "--memory=pool"], status=1)
    hostcall_command("leaks", name, "--check", "--memory", "pool", status=1)
    hostcall_command("leaks", name, "--check", "--memory", "driver")


def test_small_tensors_that_are_kept_get_a_remark_only_if_pools_were_asked_for(fake, client):
    command = fake(TRAINING.replace("4 << 20", "512"))
    _, err, name = under_run(*command, "200", "keep")
    assert "grow" not in err and client.why(name).kind == "none", err
    assert "growing" in {row.trend for row in client.leaks(name)}
    assert "grow" not in under_run(*command, "200", "keep", flags=["--check"])[1]
    assert "growing at" in under_run(*command, "200", "keep", flags=["--memory=pool"])[1]


CHURN = """
start()
first = Tensor(4096)  # made
address = first.address.value
del first  # freed
pool = library("libc10_cuda.so")
def use(at, size):
    pool.reuse_tensor(ctypes.c_void_p(at), ctypes.c_int64(size))  # used again
    pool.drop_tensor(ctypes.c_void_p(at), ctypes.c_int64(size))
use(address + 3072, 1024)
for size in range(1, 30_000):
    use(address + 8192, size)
print(address)
"""


def test_a_freed_tensor_keeps_its_lines_until_its_address_is_used_again(fake, client, tmp_path):
    script = tmp_path / "churn.py"
    out, _, name = under_run(*fake(CHURN, script))

    def lines_at(offset):
        [block] = client.blocks_at(name, int(out) + offset, freed=True)
        stacks = (block.stack, block.freed_by)
        return [next(each.line for each in stack if each.file == str(script)) for stack in stacks]

    assert lines_at(100) == [line_of(script, "# made"), line_of(script, "# freed")]
    again = line_of(script, "# used again")
    assert lines_at(3072) == lines_at(8192) == [again, again + 1]


def test_the_total_of_an_untracked_pool_is_seen_to_grow(fake, client):
    out, err, name = under_run(*fake(TRAINING), "100", "leak", flags=["--memory=driver"])
    assert int(out) > 400 * MI and not client.leaks(name, memory="all")
    wanted = "PyTorch's pool was not watched, and only its total is known (448 MiB, growing)"
    assert wanted in err and wanted.encode() in hostcall_command("leaks", name).stderr
    hostcall_command("leaks", name, "--check", "--memory", "pool", status=2)
    assert "no --memory flag" in client.why(name).next


def test_a_loop_that_keeps_tensors_until_memory_runs_out(fake, client, tmp_path):
    script = tmp_path / "train.py"
    _, err, name = under_run(*fake(TRAINING, script), "999", "leak", status=1)
    [error] = client.errors(name, memory="pool")
    assert (error.kind, error.memory, error.asked_bytes) == ("out_of_memory", "pool", 4 * MI)
    first, *others = error.held
    assert first.stack[1].line == error.line == line_of(script, "# kept")
    assert first.trend == "growing" and not any(row.trend == "growing" for row in others)
    assert sum(row.bytes for row in error.held if row.owner in ("user", "spare")) == 14 * 64 * MI
    assert "what grows is from" in err and "cached but unused in PyTorch's pool" in err
    assert (
        "made by fake_cuda.py:" in err
        and "drop the references" in err
        and "limit of its" not in err
    )


def test_an_address_is_found_in_a_tensor_or_in_its_pool(fake, client):
    code = "start(); kept = Tensor(1000); gone = Tensor(2000); del gone; print(kept.address.value)"
    out, _, name = under_run(*fake(code))
    [tensor] = client.blocks_at(name, int(out) + 999, memory="all")
    [pool] = client.blocks_at(name, int(out) + 5000, memory="all")
    assert (tensor.bytes, tensor.owner, pool.bytes, pool.owner) == (
        1000,
        None,
        64 * MI,
        "PyTorch's pool",
    )
    assert client.blocks_at(name, int(out) + 1000, memory="all", freed=True)[0].bytes == 2000
    assert b"999 bytes into" in hostcall_command("allocs", name, "--address", int(out) + 999).stdout
    hostcall_command("allocs", name, "--memory=heap", "--address", int(out), status=2)


HOOKS = """import threading
_local = {local}
def get_memory_hooks():
    try:
        return _local.hooks
    except AttributeError:
        _local.hooks = {{}}
        return _local.hooks
class MemoryHook:
    def {first}(self): ...
"""
CUPY = """
import threading
from cupy.cuda import memory_hook
def tell(name, address):
    for hook in memory_hook.get_memory_hooks().values():
        getattr(hook, name)(device_id=0, mem_ptr=address, mem_size=512, pmem_id=1)
start()
tell("alloc_preprocess", 0)
segment = library(str(Path(memory_hook.__file__).with_name("memory.so"))).take(ctypes.c_size_t(4096))
tell("alloc_postprocess", 0)
for at in range(3):
    tell("malloc_postprocess", segment + 512 * at)
other = threading.Thread(target=tell, args=("free_preprocess", segment))
other.start(), other.join()
assert threading.local.__module__ == "_thread"
"""


@pytest.mark.parametrize(
    ("local", "first", "fits"),
    [
        ("threading.local()", "free_preprocess", True),
        ("threading.local()", "a_new_hook", False),
        ("type('Shared', (), {})()", "free_preprocess", False),
    ],
)
def test_cupys_hooks_are_on_every_thread_or_on_none(
    fake, fake_folder, client, tmp_path, local, first, fits
):
    (folder := tmp_path / "cupy" / "cuda").mkdir(parents=True)
    (folder / "memory_hook.py").write_text(HOOKS.format(local=local, first=first))
    (folder / "memory.so").write_bytes((fake_folder / "libcustom.so").read_bytes())
    command = fake(f"sys.path.insert(0, {str(tmp_path)!r})" + CUPY)
    _, err, name = under_run(
        *command, flags=["--memory", "pool", "--check"], status=1 if fits else 2
    )
    assert [row.bytes for row in client.leaks(name, memory="all")] == [1024] * fits
    assert ("CuPy's pool was not watched" in err) != fits


TESTS = """
import pytest
from fake_cuda import *
start()
kept = [Tensor(5000)]
@pytest.mark.limit_device_leaks("1 KiB", memory="pool")
def test_keeps():
    kept.append(Tensor(2000))
@pytest.mark.limit_device_leaks(memory="all")
def test_cleans_up():
    cycle = [Tensor(2000)]
    cycle.append(cycle)
@pytest.mark.limit_device_leaks(size=99, memory="driver")
def test_forgets():
    get("cuMemAlloc_v2", ctypes.c_size_t(100))
@pytest.mark.limit_device_leaks
def test_is_judged_on_the_heap():
    kept.append(Tensor(2000))
"""


def test_a_pytest_marker_limits_any_kind_of_memory(fake, tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "--hostcall", "-rf", "-p", "no:cacheprovider"]
    out, _, _ = under_run(*command, cwd=tmp_path, status=1)
    assert "2 failed, 2 passed" in out and "::test_keeps" in out and "::test_forgets" in out, out
    assert "2,000 bytes from" in out
    out, _, _ = under_run(*command, flags=["--no-driver"], cwd=tmp_path, status=1)
    assert "3 failed, 1 passed" in out and "pools are tracked only under `hostcall run`" in out, out


@pytest.mark.parametrize(
    ("before", "asked", "kinds"),
    [
        ("launch(kernels()[0], 'stray')", 4096, ["fault"]),
        ("", 1 << 50, ["out_of_memory"]),
        ("", 0, ["out_of_memory"]),
    ],
    ids=["after a fault", "a full card", "its own limit"],
)
def test_an_array_that_cupy_fails_to_make_is_out_of_memory_only_if_there_was_no_room(
    fake, fake_folder, client, tmp_path, before, asked, kinds
):
    (folder := tmp_path / "cupy" / "cuda").mkdir(parents=True)
    hooks = HOOKS.format(local="threading.local()", first="free_preprocess")
    (folder / "memory_hook.py").write_text(hooks)
    (folder / "memory.so").write_bytes((fake_folder / "libcustom.so").read_bytes())
    failing = f"""{before}
if {asked}:
    tell("alloc_preprocess", 0)
    assert driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t({asked}))
    tell("alloc_postprocess", 0)
tell("malloc_postprocess", 0), sys.exit(1)"""
    command = fake(f"sys.path.insert(0, {str(tmp_path)!r})" + CUPY + failing)
    assert [error.kind for error in client.errors(under_run(*command, status=1)[2])] == kinds
