"""A fault's address and its launch's arguments, from the fake driver to the screen."""

import json
import subprocess

import pytest

from fake_driver.allocating import MI, START
from fake_driver.fixtures import compiler
from hostcall.facts.stacks import users_frame
from support import ROOT, Daemon, hostcall_command, json_rows, line_of, plainly, under_run

pytestmark = pytest.mark.usefixtures("fake_libraries")

SECRET = 271828182
PRELUDE = f"""{START}
from hostcall.adapters import sources
sources.declare("__global__ void first(float* out, const float4* in, int count) {{}}")
kernel, second = kernels()
stream = get("cuStreamCreate", 1)
def given(out, source):
    return ctypes.c_void_p(out), ctypes.c_void_p(source), ctypes.c_int({SECRET})
def call(script, out, source):
    launch(kernel, script, given=given(out, source))  # the wrapper
def reads(address):
    return f"stray {{address & ~4095:x}} 0"
"""


@pytest.fixture
def failing(fake, client, tmp_path, monkeypatch):
    """Runs code that ends in a fault, and returns what `why` says."""
    monkeypatch.setenv("FAKE_PARAMETERS", "8 8 4")

    def run(code):
        _, err, run.name = under_run(*fake(f"{PRELUDE}{code}\nwait()", tmp_path / "script.py"))
        why = client.why(run.name)
        assert why.verdict in err and "could not be read" not in err, err
        return why

    run.line = lambda comment: line_of(tmp_path / "script.py", f"# {comment}")
    return run


def line(stack):
    return users_frame(stack).line


HOST = """
out, on_host = Tensor(512), ctypes.create_string_buffer(100)  # the output
call(reads(ctypes.addressof(on_host)), out.address.value, ctypes.addressof(on_host))  # the caller
"""


def test_a_host_pointer_in_every_view(failing, client, tmp_path):
    why = failing(HOST)
    assert "argument 2 (`in`) points to host memory" in why.verdict
    assert [each.line for each in why.source] == [*map(failing.line, ("the wrapper", "the caller"))]
    [row] = json_rows("why", failing.name)
    assert row["cause"] == "illegal_address"
    address = {
        key: row["address"][key] for key in ("exact", "access", "offset", "block", "relation")
    }
    assert address == {
        "exact": False,
        "access": "read",
        "offset": None,
        "block": None,
        "relation": "host",
    }
    found = {each["name"]: each for each in row["arguments"]}
    assert row["arguments"][0] == found["in"] and found["in"]["type"] == "const float4*"
    assert (found["count"]["index"], found["count"]["value"]) == (3, SECRET)
    block = found["out"]["block"]
    assert (block["bytes"], block["freed_stack"], found["out"]["contents"]["count"]) == (
        512,
        [],
        128,
    )
    assert failing.line("the output") in [frame["line"] for frame in block["stack"]]

    [error] = client.errors(failing.name)
    assert error.arguments == why.arguments and error.verdict == why.verdict
    assert [(each.argument, each.block.bytes) for each in error.parameters] == [(1, 512)]
    assert str(SECRET).encode() in hostcall_command("errors", failing.name).stdout
    client.export(failing.name, "html", page := tmp_path / "page.html")
    assert str(SECRET) in page.read_text() and "points to host memory" in page.read_text()


def test_the_journal_gets_no_argument(fake, home, monkeypatch):
    monkeypatch.setenv("FAKE_PARAMETERS", "8 8 4")
    with Daemon(home, stderr=subprocess.PIPE) as daemon:
        under_run(*fake(PRELUDE + HOST + "wait()"))
        entries = map(json.loads, daemon.process.stderr)
        entry = next(each for each in entries if each["event"] == "device error")
    assert entry["message"].endswith("an illegal address in first: CUDA_ERROR_ILLEGAL_ADDRESS")
    assert str(SECRET) not in str(entry)


def test_only_the_failed_launchs_arguments_are_stored(failing, home):
    failing("""
other = (ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int(0x5EC2E7ED))
launch(kernel, given=other)
call("stray", 0, 0)
launch(kernel, given=other)
""")
    stored = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert SECRET.to_bytes(4, "big") in stored
    assert not any((0x5EC2E7ED).to_bytes(4, order) in stored for order in ("big", "little"))


def test_blocks_are_as_at_the_launch_whatever_is_freed_afterwards(failing):
    why = failing("""
live, stale = malloc(100 << 20), malloc(200 << 20)
driver.cuMemFree_v2(stale)  # too soon
call(reads(stale.value + 9000), live.value + 16, stale.value)
driver.cuMemFree_v2(live)
""")
    stale, live = why.arguments[:2]
    assert (stale.name, stale.relation, stale.block.bytes) == ("in", "freed", 200 * MI)
    assert (live.relation, live.offset, live.block.freed) == ("inside", 16, None)
    assert why.address.relation == "freed" and why.source[-1].line == failing.line("too soon")


def test_a_tensor_that_goes_microseconds_before_or_after_the_launch(failing):
    why = failing("""
for script in ("", reads(1 << 46)):  # the second time, no hook has to stop for a new stack
    before, after = Tensor(512), Tensor(512)
    addresses = before.address.value, after.address.value
    del before
    call(script, *addresses)
    del after
""")
    assert {each.name: each.relation for each in why.arguments[:2]} == {
        "out": "freed",
        "in": "inside",
    }


def test_the_node_of_a_graph_that_reads_a_freed_tensor(failing):
    why = failing("""
kept, table = malloc(100), Tensor(1 << 20)  # the table
at = table.address.value
nodes = [(kernel, reads(at + 9000) * bad, *given(kept.value, at * bad)) for bad in (0, 1, 0)]
graph = graph_of(stream, *nodes)
del table  # let go
driver.cuGraphLaunch(graph, stream)
""")
    block = why.address.block
    assert (why.launch_number, why.arguments[0].name, why.arguments[0].flaw) == (2, "in", "freed")
    assert (line(block.stack), line(block.freed_stack)) == (
        *map(failing.line, ("the table", "let go")),
    )


def test_a_tensor_in_a_graphs_own_pool_is_not_freed(failing):
    why = failing("""
driver.cuStreamBeginCapture_v2(stream, 0)
temporary = Tensor(512)
launch(kernel, reads(1 << 46), stream=stream, given=given(temporary.address.value, 0))
del temporary
driver.cuStreamEndCapture(stream, ctypes.byref(graph := ctypes.c_void_p()))
driver.cuGraphLaunch(get("cuGraphInstantiateWithFlags", graph, 0), stream)
""")
    [out] = [each for each in why.arguments if each.name == "out"]
    assert (out.relation, out.flaw, out.block.bytes) == ("inside", None, 512)


def test_with_no_one_launch_there_are_no_arguments(failing):
    why = failing("""
nodes = [(kernel, script, *given(0, 0)) for script in ("", reads(0))]
driver.cuGraphLaunch(graph_of(stream, *nodes), stream)
""")
    assert (why.launch_number, why.arguments, why.address.relation) == (None, [], "null")


def test_a_view_that_is_not_aligned(failing):
    why = failing("""
whole = Tensor(4096)  # the whole
call(f"violate 500000f {whole.address.value + 36:x}", 0, whole.address.value + 4)
""")
    assert why.cause == "misaligned_address" and "argument 2 (`in`)" in why.verdict
    assert (why.arguments[0].offset, why.address.offset, why.address.exact) == (4, 36, True)
    assert why.source[-1].line == failing.line("the whole")


@pytest.mark.parametrize(
    ("error", "cause", "advice"),
    [
        ("300000e", "stack_overflow", "cudaLimitStackSize"),
        ("c00000e", "illegal_address", "shared memory"),
        ("c00000b", "illegal_address", "shared memory"),
        ("200000e", "illegal_address", "local arrays"),
        ("100000e", "illegal_address", "pointer"),
    ],
)
def test_a_violation_has_its_own_remedy(failing, error, cause, advice):
    why = failing(f'call("violate {error} 400", 0, 0)')
    assert why.cause == cause and advice in why.next


def test_a_driver_that_does_not_fit(failing, monkeypatch):
    monkeypatch.setenv("FAKE_OTHER_DRIVER", "1")
    why = failing(HOST)
    assert why.address is None and "could not read this driver's report" in str(why)


def test_another_gpus_block(failing, monkeypatch):
    monkeypatch.setenv("FAKE_DEVICES", "2")
    why = failing("""
start(1)
far = malloc(1 << 20)
start(0)
call(reads(far.value + 9000), 0, far.value)
""")
    assert (why.arguments[0].flaw, why.arguments[0].block.device) == ("other_gpu", 1)
    assert "another GPU" in why.verdict and "peer access" in why.next


def test_the_arguments_of_a_failed_assert(failing):
    why = failing('call("assert x", 0, 0)')
    assert why.cause == "assert" and f"(`count`) is {SECRET}" in str(why) and not why.address


NATIVE = """#include <cuda.h>
CUfunction function;
__global__ void first(const float* samples, long count) {  // as the host function that nvcc makes
  const char* script = "stray 0 0";
  void* arguments[] = {&samples, &count, &script};
  cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr);
}
int main(int, char** words) {
  CUcontext context;
  CUmodule module;
  cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context);
  cuModuleLoad(&module, words[1]), cuModuleGetFunction(&function, module, "first");
  first(nullptr, -7);
  cuCtxSynchronize();
}
"""


def test_names_from_cpp_source_unless_that_has_changed(
    fake, fake_folder, client, tmp_path, monkeypatch
):
    monkeypatch.setenv("FAKE_PARAMETERS", "8 8")
    (source := tmp_path / "native.cpp").write_text(NATIVE)
    program, image = tmp_path / "native", ROOT / "tests/job/interposer/images/nvcc13.cubin"
    plainly(*compiler(), "-D__global__=", source, fake_folder / "libcuda.so.1", "-o", program)
    why = client.why(under_run(program, image)[2])
    assert [(each.name, each.value) for each in why.arguments] == [("samples", 0), ("count", -7)]
    assert "argument 1 (`samples`) is null" in why.verdict
    source.write_text(NATIVE.replace("samples", "others"))
    why = client.why(under_run(program, image)[2])
    assert [(each.name, each.value) for each in why.arguments] == [(None, 0), (None, -7)]
