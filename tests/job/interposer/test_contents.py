"""What a failed launch's arguments held, from the fake driver to the screen."""

import textwrap

import pytest

from fake_driver.allocating import START
from hostcall.compile import nvrtc
from hostcall.compile.program import Source
from support import json_rows, line_of, under_run

pytestmark = pytest.mark.usefixtures("fake_libraries")

# As much of torch as hostcall reads. Its tensors lie in the fake torch's pool.
PRELUDE = f"""{START}
import struct, types
from hostcall.adapters import sources
sources.declare("__global__ void first(const float* table, const long* rows, int width) {{}}")
kernel, _ = kernels()
CODES = dict(int64="q", float32="f", float16="e")
class Live:
    is_cuda = True
    def __init__(self, dtype, shape, values):
        data = struct.pack(f"{{len(values)}}{{CODES[dtype]}}", *values)
        self.block, self.dtype, self.shape = Tensor(-(-len(data) // 512) * 512), f"torch.{{dtype}}", shape
        self.address = self.block.address
        ctypes.memset(self.address, 0, self.block.size), ctypes.memmove(self.address, data, len(data))
    def data_ptr(self):
        return self.address.value
    def stride(self):
        return [*self.shape[1:], 1]
plain = types.SimpleNamespace(_is_cow_tensor=lambda _: False)
sys.modules["torch"] = types.SimpleNamespace(Tensor=Live, _C=plain)
__import__("_hostcall_tensors").offer()
table = Live("float32", [10, 4], [0.5] * 38 + [float("nan"), -2.25])
def rows_with(value):
    return Live("int64", [3, 5], [1, 2, 3, 4, 5, 6, 7, value, 9, 0, 1, 2, 3, 4, 5])
def fail(rows, script="assert no", width=4):
    launch(kernel, script, given=(table.address, rows, ctypes.c_int(width)))
"""


@pytest.fixture
def failing(fake, client, tmp_path, monkeypatch):
    """Runs code that ends in a failure, and returns what `why` says."""

    def run(code, *flags, parameters="8 8 4"):
        monkeypatch.setenv("FAKE_PARAMETERS", parameters)
        program = fake(f"{PRELUDE}{textwrap.dedent(code)}\nwait()", tmp_path / "script.py")
        _, run.err, run.name = under_run(*program, flags=flags)
        why = client.why(run.name)
        assert why.verdict in run.err, run.err
        return why

    return run


def held(why):
    return {each.name or each.index: each.contents for each in why.arguments}


def test_live_tensors_give_types_and_shapes(failing):
    why = failing("rows = rows_with(1234); fail(rows.address)")
    [row] = json_rows("why", failing.name)
    table, rows = (each["contents"] for each in row["arguments"][:2])
    keys = "dtype", "shape", "min", "max", "nan", "inf", "nan_at", "max_at", "is_guess"
    assert [table[key] for key in keys] == [
        *("float32", [10, 4], -2.25, 0.5, 1, 0, [9, 2], [0, 0], False)
    ]
    assert [rows[key] for key in keys] == ["int64", [3, 5], 0, 1234, 0, 0, None, [1, 2], False]
    assert "int64[3, 5]: the least is 0 at [1, 4], and the greatest 1234 at [1, 2]" in str(why)
    assert "could be read" not in str(why)


def test_a_temporary_is_read_to_the_end_of_its_block(failing):
    why = failing("rows = rows_with(1234); fail(rows.address, 'sleep 200;assert no'); del rows")
    rows = held(why)["rows"]
    assert (rows.shape, rows.count, rows.max, rows.max_at) == (None, 64, 1234, [7])
    assert "64 x int64 up to the end of its block" in str(why)


def test_it_takes_the_shape_of_a_later_one_from_its_line_as_a_guess(failing):
    code = """
    for value, script in ((1234, "sleep 200;assert no"), (8, "")):
        rows = rows_with(value)
        fail(rows.address, script)"""
    rows = held(why := failing(code))["rows"]
    assert (rows.shape, rows.max, rows.max_at, rows.is_guess) == ([3, 5], 1234, [1, 2], True)
    assert "int64[3, 5] (a guess)" in str(why)


def test_memory_from_cumemcreate_is_read(failing):
    code = """
    from hostcall import _native
    two, place = size(2 << 20), (_native.CU_MEM_LOCATION_TYPE_DEVICE, 0)
    start = get("cuMemAddressReserve", size(4 << 20), two, None, None)
    for at in (start.value, start.value + two.value):
        memory = get("cuMemCreate", two, _native.allocation_properties(*place), None)
        driver.cuMemMap(size(at), two, None, memory, None), driver.cuMemSetAccess(size(at), two, None, 1)
    across = ctypes.c_void_p(start.value + two.value - 256)
    library("libc10_cuda.so").reuse_tensor(across, ctypes.c_int64(512))
    ctypes.memmove(across, struct.pack("64q", *range(-3, 61)), 512)
    fail(across)"""
    rows = held(failing(code))["rows"]
    assert (rows.min, rows.max, rows.max_at) == (-3, 60, [63])


@pytest.mark.parametrize(("value", "width"), [(1 << 30, 1), (1 << 30, 4), (-(1 << 20), 4)])
def test_the_element_that_leads_to_an_illegal_address_is_named(failing, value, width):
    code = f"""
    rows, page = rows_with({value}), (table.data_ptr() + 4 * {width} * {value}) & ~4095
    fail(rows.address, f"stray {{page:x}} 0", {width})"""
    verdict = failing(code, "--no-replay").verdict
    assert (
        f"(`rows`) holds {value} at [1, 2], which as an index into argument 1 (`table`)" in verdict
    )


def test_none_is_if_the_address_is_elsewhere(failing):
    why = failing("rows = rows_with(1 << 30); fail(rows.address, 'stray 7000000 0')", "--no-replay")
    assert "holds" not in why.verdict and held(why)["rows"].max == 1 << 30


# Kernels with the names of torch's, and with parameters that fit.
TORCHS = """
namespace std { template <class T, unsigned long N> struct array { T items[N]; }; }
namespace at::native {
template <int N, class T>
__global__ void vectorized_gather_kernel(char*, char*, T* p, int, long, long, long, long, bool) {
  __assertfail((char*)p, "", 1, "", 1);
}
template __global__ void vectorized_gather_kernel<16>(char*, char*, long*, int, long, long, long, long, bool);
template <class T, int N> struct ReduceOp { char* words[9]; };
template <class Op> __global__ void reduce_kernel(Op) {}
template __global__ void reduce_kernel(ReduceOp<float, 4>);
__global__ void compare(std::array<char*, 9>) {}
__global__ void _assert_async_cuda_kernel(std::array<char*, 9> p) { __assertfail(p.items[0], "", 1, "", 1); }
}"""


@pytest.fixture
def torchs(tmp_path, monkeypatch):
    (tmp_path / "torch.cubin").write_bytes(
        nvrtc.to_cubin(Source(TORCHS, "torch.cu", ("-arch=sm_90",)))
    )
    monkeypatch.chdir(tmp_path)


GATHER = """
rows, number = rows_with({value}), ctypes.c_int64
module = get("cuModuleLoadData", open("torch.cubin", "rb").read())
gather = get("cuModuleGetFunction", module, b"_ZN2at6native24vectorized_gather_kernelILi16ElEEvPcS2_PT0_illllb")
given = table.address, table.address, rows.address, ctypes.c_int({count}), number(16), number(10)
launch(gather, "assert {condition}", blocks=15, given=(*given, number(16), number(16), ctypes.c_bool({wraps})))
"""
FITTING = {"value": 1234, "count": 15, "condition": "ind >=0 && ind < ind_dim_size", "wraps": False}


@pytest.mark.parametrize("value", [10, -1])
def test_an_index_of_torchs_is_the_verdict(failing, torchs, value):
    code = GATHER.format_map(FITTING | {"value": value})
    why = failing(code, parameters="8 8 8 4 8 8 8 8 1")
    assert why.verdict == f"index {value} is out of range for a dimension of size 10"
    assert why.evidence[0] == (
        f"the indices are int64[3, 5]: {value} at [1, 2], and the others are from 0 to 9"
    )
    assert why.cause == "assert" and "a failed assert in" in why.evidence[1]


@pytest.mark.parametrize(
    "change", [{"condition": "another"}, {"count": 14}, {"value": -10, "wraps": True}]
)
def test_a_launch_that_does_not_fit_gets_the_plain_summary(failing, torchs, change):
    why = failing(GATHER.format_map(FITTING | change), parameters="8 8 8 4 8 8 8 8 1")
    assert why.verdict.startswith("a failed assert in") and held(why)[3].shape == [3, 5]


def test_with_no_gpu_for_a_second_process_the_arguments_are_still_there(failing, monkeypatch):
    monkeypatch.setenv("FAKE_EXCLUSIVE", "1")
    why = failing("rows = rows_with(1234); fail(rows.address)")
    assert held(why) == {"table": None, "rows": None, "width": None}
    assert "not all of its memory could be read: a second process cannot use the GPU" in str(why)


def test_a_program_that_keeps_the_gil_goes_on_and_has_no_shapes(failing):
    code = """
    rows = rows_with(1234); fail(rows.address, "sleep 100;assert no")
    print(ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize(), file=sys.stderr)"""
    rows = held(failing(code))["rows"]
    assert "710\n" in failing.err and (rows.shape, rows.max) == (None, 1234)


def test_a_flag_leads_to_the_tensor_that_it_has_come_from(failing, torchs):
    code = """
    module = get("cuModuleLoadData", open("torch.cubin", "rb").read())
    compare, reduce, check = (get("cuModuleGetFunction", module, b"_ZN2at6native" + name) for name in (
        b"7compareESt5arrayIPcLm9EE",
        b"13reduce_kernelINS0_8ReduceOpIfLi4EEEEEvT_",
        b"25_assert_async_cuda_kernelESt5arrayIPcLm9EE",
    ))
    logits, flag = Live("float32", [1], [float("inf")]), Tensor(512)
    steps = (compare, logits, ""), (reduce, table, ""), (check, flag, "assert probability tensor contains")
    for each, source, script in steps:
        launch(each, script, given=[(ctypes.c_void_p * 9)(flag.address, source.address)])"""
    why = failing(code, parameters="72")
    assert why.verdict == "the probabilities to sample from have NaN in row 9, at [9, 2]"
    assert "Inf" not in why.evidence[0]


@pytest.mark.parametrize(("index", "value"), [(1234, 1234), (-5, -15), (77, None)])
def test_an_index_that_torch_compile_reports_gets_its_place(failing, index, value):
    code = f"""
    module = get("cuModuleLoadData", image("nvcc13.cubin").replace(b"first", b"fused"))
    sources.declare("__global__ void fused(const float* in_ptr0, const long* in_ptr1, int ks0) {{}}")
    kernel, rows = get("cuModuleGetFunction", module, b"fused"), rows_with({value or 1234})
    fail(rows.address, "assert index out of bounds: 0 <= tmp4 < ks0 (the index is {index})", 10)"""
    why = failing(code)
    if value:
        assert why.verdict == f"index {value} is out of range for a dimension of size 10"
        assert f"{value} at [1, 2]" in why.evidence[0]
    else:
        assert why.verdict.startswith("a failed assert in fused")


@pytest.mark.parametrize("is_reused", [True, False])
def test_a_freed_block_that_another_stream_has_used_first(failing, tmp_path, is_reused):
    code = f"""
    rows, other, side = rows_with(1), rows_with(2), get("cuStreamCreate", 1)
    fail(place := rows.address, "hang")
    del rows  # the free
    library("libc10_cuda.so").reuse_tensor(place, ctypes.c_int64(512))  # the next owner
    given = table.address, place if {is_reused} else other.address, ctypes.c_int(1)
    launch(kernel, "last store", stream=side, given=given)"""
    why = failing(code)
    assert ("(`rows`) was freed and reused on another stream" in why.verdict) == is_reused
    lines = {line_of(tmp_path / "script.py", each) for each in ("# the free", "# the next owner")}
    assert (lines <= {each.line for each in why.source}) == is_reused and why.launch_number == 1


JAX = """
class Array:
    device, dtype = types.SimpleNamespace(platform="gpu"), types.SimpleNamespace(name="int64")
    def __init__(self, address, shape, order):
        self.unsafe_buffer_pointer, self.shape = lambda: address, shape
        self.format = types.SimpleNamespace(layout=types.SimpleNamespace(major_to_minor=order))
sys.modules["jax._src.array"] = types.SimpleNamespace(ArrayImpl=Array)
pool = library("xla_cuda_plugin.so").take(ctypes.c_size_t(1 << 20))
ctypes.memmove(pool + 256, struct.pack("6q", 0, 1 << 30, 2, 3, 4, 5), 48)
rows, other = Array(pool + 256, (2, 3), {order}), Array(pool + 512, (4,), (0,))
stray = f"stray {{pool + 512 + (8 << 30):x}} 0"
launch(kernel, stray, given=(size(pool + 512), size(pool + 256), ctypes.c_int(1)))"""


@pytest.mark.parametrize(("order", "place"), [((0, 1), [0, 1]), ((1, 0), [1, 0])])
def test_an_array_in_a_pool_that_hostcall_cannot_see_into_is_a_guess(failing, order, place):
    why = failing('sources.declare("__global__ void first(a x, a y, a z) {}")' + JAX.format(order=order))  # fmt: skip
    rows = held(why)[2]
    assert (rows.shape, rows.max, rows.max_at, rows.is_guess) == ([2, 3], 1 << 30, place, True)
    assert f"argument 2 holds {1 << 30} at {place}, which as an index into" in why.verdict
