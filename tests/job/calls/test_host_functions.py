"""Kernels that call the host, on both backends."""

import ctypes
import ctypes.util
import gc
import threading
import time

import numpy as np
import pytest

from hostcall import HostcallWarning
from support import build_hc, done_while_the_gil_is_held, eventually, numbers

pytestmark = pytest.mark.usefixtures("backend")
cuda_only = pytest.mark.parametrize("backend", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)  # fmt: skip

ASK = """__global__ void ask(double* out, int* status) {
  auto r = hc::call<double>("f", ID, 0.5);
  out[ID] = r.value, status[ID] = int(r.status);
}"""
OK, UNKNOWN, MISMATCH, RAISED, TIMEOUT = range(5)


def ask(job, blocks=1, threads=4):
    out, status = job.shared(blocks * threads, np.float64), job.shared(blocks * threads, np.int32)
    build_hc(job, ASK)["ask"]((blocks,), (threads,), (out, status))
    return out, status


@pytest.mark.parametrize("batch", [False, True])
def test_every_thread_of_a_grid_far_larger_than_the_ports_gets_its_answer(job, backend, batch):
    job.function("float64(int32, float64)", name="f", batch=batch)(lambda i, x: i * x + 1)
    out, status = ask(job, 2048 if backend == "cuda" else 16, 250)
    job.synchronize()
    assert not status.any() and np.array_equal(out, np.arange(len(out)) * 0.5 + 1)


def test_divergent_lanes_call_different_functions(job):
    source = """__global__ void k(long long* out) {
      for (int round = 0; round < ID % 4; round++)
        if (ID % 3) out[ID] += hc::call<long long>(ID % 2 ? "up" : "down", ID).value;
        else out[ID] += hc::call<short>("narrow", (signed char)-3, ID % 2 == 0, 2.5f, 1ull << 63).value;
    }"""
    job.function("int64(int32)", name="up")(lambda i: i << 33)
    job.function("int64(int32)", name="down", batch=True)(lambda i: -i)

    @job.function(" Int16 (int8, bool, float32,uint64)\r\n")
    def narrow(small, even, x, large):
        return int(small * x * 2) - even - (large >> 63)

    out = job.shared(90, np.int64)
    build_hc(job, source)["k"]((2,), (45,), (out,))
    job.synchronize()
    each = [(i << 33 if i % 2 else -i) if i % 3 else -16 - (i % 2 == 0) for i in range(90)]
    assert out.tolist() == [value * (i % 4) for i, value in enumerate(each)]


def test_a_warp_or_a_block_calls_once_and_shares_the_answer(job, backend):
    source = """__global__ void k(int* out) {
      out[ID * 2] = hc::call_warp<int>("f", ID).value;
      for (int i = 0; i < 2; i++) out[ID * 2 + 1] += hc::call_block<int>("f", ID + i).value;
    }"""
    calls, out, warp = [], job.shared((128, 2), np.int32), 32 if backend == "cuda" else 1
    job.function("int32(int32)", name="f")(lambda i: calls.append(i) or i)
    build_hc(job, source)["k"]((2,), (64,), (out,))
    job.synchronize()
    assert out.tolist() == [[i // warp * warp, i // 64 * 128 + 1] for i in range(128)]
    assert len(calls) == 128 // warp + 4


def test_a_posted_call_does_not_wait_but_synchronize_does(job):
    source = '__global__ void k(int n, volatile int* done) { for (int i = 0; i < n; i++) hc::post("f", ID); *done = 1; }'
    seen, done, trampoline = [], job.shared(1, np.int32), threading.Event()
    job.function("void(int32)", name="f")(lambda i: (trampoline.wait(), seen.append(i)))
    kernel = build_hc(job, source)["k"]
    kernel((1,), (1,), (1, done))
    eventually(lambda: done[0])
    trampoline.set()
    kernel((40,), (64,), (3, done))
    job.synchronize()
    assert sorted(seen) == [0, *sorted([*range(2560)] * 3)]


def test_a_c_function_is_served_while_the_gil_is_held(attach):
    job, libm = attach(patience=1.0), ctypes.CDLL(ctypes.util.find_library("m"))
    job.function("float64(float64, int32)")(libm.ldexp)
    job.function("float32(float32, float32)")(libm.powf)
    job.function("float64(int32, float64)", name="f")(lambda i, x: 1.0)
    source = """__global__ void k(double* out, volatile int* flags) {
      await(flags, 1);
      out[0] = hc::call<double>("ldexp", 1.5, -2).value;
      out[1] = hc::call<float>("powf", 2.f, 3.f).value;
      out[2] = int(hc::call<double>("f", 1, 1.).status);
      flags[1] = 1;
    }"""
    out, flags = job.shared(3, np.float64), job.shared(2, np.int32)
    build_hc(job, source)["k"]((1,), (1,), (out, flags))
    assert done_while_the_gil_is_held(flags)
    with pytest.warns(HostcallWarning, match="'f' did not answer in time: .* holds the GIL"):
        job.synchronize()
    assert out.tolist() == [0.375, 8, TIMEOUT]


def test_a_c_function_with_spans_and_more_arguments_than_registers(job):
    kinds = (ctypes.POINTER(ctypes.c_int32), ctypes.c_size_t) * 4 + (ctypes.c_double, ctypes.c_int8)

    @ctypes.CFUNCTYPE(ctypes.c_double, *kinds)
    def total(*values):
        return sum(values[i][values[i + 1] - 1] for i in range(0, 8, 2)) * values[8] + values[9]

    with pytest.raises(TypeError, match=r"the C function is float64\(pointer, uint64"):
        job.function("float64(int32)", name="f")(total)
    job.function("float64(int32[], int32[], int32[], int32[], float64, int8)", name="f")(total)
    source = """__global__ void k(int* p, double* out) {
      *out = hc::call<double>("f", hc::span(p, 1), hc::span(p, 2), hc::span(p, 3), hc::span(p, 4), .5, (signed char)-1).value;
    }"""
    values, out = job.shared(4, np.int32), job.shared(1, np.float64)
    values[:] = 1, 10, 100, 1000
    build_hc(job, source)["k"]((1,), (1,), (values, out))
    job.synchronize()
    assert out[0] == 554.5


@cuda_only
def test_a_numba_cfunc(job, backend):
    numba = pytest.importorskip("numba")
    job.function("float64(int32, float64)", name="f")(numba.cfunc("f8(i4, f8)")(lambda i, x: i + x))
    out, _ = ask(job, 100, 100)
    job.synchronize()
    assert np.array_equal(out, np.arange(10_000) + 0.5)


def test_each_failure_has_its_status_and_cause(attach):
    def failure(register):
        job = attach()
        register(job)
        out, status = ask(job)
        with pytest.warns(HostcallWarning, match=r"a failed host call in ask at test\.cu:2"):
            [group] = job.errors()
        assert group.count == np.count_nonzero(status) and not out[status != OK].any()
        return status.tolist(), group.message

    def registering(signature, function, **options):
        return lambda job: job.function(signature, name="f", **options)(function)

    right = "float64(int32, float64)"
    status, message = failure(lambda job: None)
    assert status == [UNKNOWN] * 4 and message.startswith("there is no host function 'f'")
    status, message = failure(registering("float64(int64, float64)", max))
    assert status == [MISMATCH] * 4
    assert message.endswith(f"the call is {right}, and f is float64(int64, float64)")
    status, message = failure(registering(right, lambda i, x: 1 / (i - 2)))
    assert status == [OK, OK, RAISED, OK]
    assert "Traceback" in message and message.endswith("ZeroDivisionError: division by zero")
    status, message = failure(registering(right, lambda i, x: None))
    assert status == [RAISED] * 4 and message.endswith("it returned None, which is no float64")
    status, message = failure(registering(right, lambda i, x: np.zeros(99), batch=True))
    assert status == [RAISED] * 4 and "shape" in message


def test_a_mismatch_names_only_the_function_that_was_called(job):
    source = """__global__ void k(volatile int* done) {
      hc::call<double>("scale", 1);
      hc::call("shift");
      *done = 1;
    }"""
    job.function("int8(int8)", name="bystander")(abs)
    job.function("float64(int64, float32[])", name="scale")(max)
    job.function("bool()", name="shift")(bool)
    done = job.shared(1, np.int32)
    build_hc(job, source)["k"]((1,), (1,), (done,))
    eventually(lambda: done[0])
    job.function("void()", name="shift")(bool)  # too late for that call
    with pytest.warns(HostcallWarning, match="cannot take this call"):
        messages = {group.message for group in job.errors()}
    assert messages == {
        "'scale' cannot take this call: "
        "the call is float64(int32), and scale is float64(int64, float32[])",
        "'shift' cannot take this call: the call is void(), and shift is bool()",
    }


def test_a_stuck_function_holds_up_nothing_else(attach, client):
    job, trampoline = attach(patience=2.0), threading.Event()
    job.function("void()", name="stuck")(trampoline.wait)
    job.function("int32(int32)", name="quick")(lambda i: i + 1)
    source = """__global__ void k(int* out) {
      if (blockIdx.x == 0) { *out = int(hc::call("stuck").status); hc::post("stuck"); return; }
      void* volatile block = malloc(40 << 20);
      printf("%d\\n", hc::call<int>("quick", int(block != nullptr)).value);
      free(block);
    }"""
    out = job.shared(1, np.int32)
    build_hc(job, source)["k"]((2,), (1,), (out,))
    [waiting] = eventually(lambda: [row for row in client.where(job.id) if row.line == 2])
    assert (waiting.marker, waiting.warps) == ("hc::call", 1)
    assert eventually(lambda: numbers(client, job)) == [2]
    with pytest.warns(HostcallWarning, match="still running"):
        [group] = job.errors()
    trampoline.set()
    assert (out[0], group.count) == (TIMEOUT, 2)


def test_spans_are_views_in_place_and_are_checked(job):
    source = """__global__ void k(float* p, float* other, int* status) {
      for (int i = 0; i < 8; i++) p[i] += i;
      status[0] = int(hc::call("twice", hc::span(p + 2, 4)).status);
      p[0] = p[5];
      status[1] = int(hc::call("twice", hc::span(p + 2, 7)).status);
      status[2] = int(hc::call("twice", hc::span((float*)((char*)p + 2), 1)).status);
      status[3] = int(hc::call("twice", hc::span(other, 1)).status);
      status[4] = int(hc::call("twice", hc::span(p, size_t(1) << 40)).status);
      status[5] = int(hc::call("twice", hc::span<float>(nullptr, 0)).status);
    }"""

    @job.function("void(float32[])")
    def twice(x):
        x *= 2

    values, status = job.shared(8, np.float32), job.shared(6, np.int32)
    build_hc(job, source)["k"]((1,), (1,), (values, job.xp.zeros(1, np.float32), status))
    with pytest.warns(HostcallWarning, match="argument 1 is a span that is misaligned, or not"):
        job.synchronize()
    assert values.tolist() == [10, 1, 4, 6, 8, 10, 6, 7]
    assert status.tolist() == [OK, *[MISMATCH] * 4, OK]


@cuda_only
@pytest.mark.parametrize("busy", ["copy", "free"])
def test_calls_are_served_while_the_job_blocks_in_cuda(job, backend, busy):
    job.function("float64(int32, float64)", name="f")(lambda i, x: time.sleep(0.05) or 3.0)
    runtime, copy = job.xp.cuda.runtime, np.zeros(8, np.uint8)
    block = runtime.malloc(8)
    out, _ = ask(job)
    if busy == "copy":
        runtime.memcpy(copy.ctypes.data, block, 8, runtime.memcpyDeviceToHost)
    runtime.free(block)
    job.synchronize()
    assert out.tolist() == [3] * 4


@cuda_only
def test_a_graph_is_replayed_after_a_garbage_collection(job, backend, client):
    source = '__global__ void k(int* n) { printf("%d\\n", *n = hc::call<int>("next", *n).value); }'
    job.function("int32(int32)", name="next")(lambda n: n + 1)
    stream, kernel = job.xp.cuda.Stream(non_blocking=True), build_hc(job, source)["k"]
    counter = job.shared(1, np.int32)
    stream.begin_capture()
    kernel((1,), (1,), (counter,), stream=stream)
    graph = stream.end_capture()
    del kernel, counter
    gc.collect()
    for _ in range(100):
        graph.launch(stream)
    job.synchronize()
    assert numbers(client, job) == list(range(1, 101))


def test_bad_registrations(job):
    for signature in ("float64", "double(int32)", "void(void)", "void(" + "int8," * 8 + "int8)"):
        with pytest.raises(ValueError, match=r"signature|none of|8 arguments"):
            job.function(signature)
    with pytest.raises(ValueError, match="batch=True"):
        job.function("void(int8[])", batch=True)(print)
    with pytest.raises(ValueError, match="1 to 63 bytes"):
        job.function("void()", name="x" * 64)(print)


@cuda_only
def test_a_lane_waits_for_its_own_answer_whichever_it_sees_first(attach, backend):
    job = attach(ring_bytes=64 << 10)
    out, status = job.shared(32, np.float64), job.shared(32, np.int32)
    kernel = build_hc(job, ASK)["ask"]
    job._core.functions._dispatcher.stop()  # the test answers in its place, at the offsets of layout.h
    calls = job._core.link.segment.address + 4096 + 16 * (2 * 2**12 + 2**16 + 2**18)
    tickets = np.ctypeslib.as_array((ctypes.c_uint32 * 1024).from_address(calls))
    kernel((1,), (32,), (out, status))
    [port] = eventually(lambda: tickets.nonzero()[0].tolist())
    answers = (ctypes.c_uint32 * 128).from_address(calls + 4224 + 4736 * port + 4224)
    for lane, unit in enumerate(np.ctypeslib.as_array(answers).reshape(32, 4)):
        unit[:2] = np.array([lane + 0.5]).view(np.uint32)
        unit[3] = tickets[port]
        time.sleep(0 if lane else 0.3)
    job._device.wait(20)
    assert out.tolist() == [lane + 0.5 for lane in range(32)] and not status.any()
    job._core.functions._dispatcher = None
