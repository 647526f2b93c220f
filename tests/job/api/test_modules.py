"""Compiling, finding kernels, and launching them."""

import ctypes

import numpy as np
import pytest

import hostcall
from support import build, output

KERNELS = """
struct Pair { int a; float b; };
extern "C" __global__ void scale(float* out, int n, float by) { if (ID < n) out[ID] = ID * by; }
__global__ void show(Pair p, char c, double d, bool b) { printf("%d %g %c %g %d", p.a, p.b, c, d, b); }
__global__ void twice(int) { printf("int"); }
__global__ void twice(float) { printf("float"); }
__device__ int counter = 41;
__global__ void bump(int* out) { *out = ++counter; }
"""


def test_a_kernel_computes(backend, job):
    source = """#include <cassert>
    #include <cstdint>
    #include <cstdio>
    #include <math.h>
    extern "C" __global__ void total(const float* in, float* out, int32_t n) {
      extern __shared__ float partial[];
      __shared__ int visits;
      if (threadIdx.x == 0) visits = 0;
      partial[threadIdx.x] = ID < n ? sqrtf(in[ID]) : 0;
      for (int step = blockDim.x / 2; __syncthreads(), step; step /= 2)
        if (threadIdx.x < step) partial[threadIdx.x] += partial[threadIdx.x + step];
      atomicAdd(&visits, 1);
      int odd = __syncthreads_count(threadIdx.x % 2);
      assert(visits == blockDim.x && odd == blockDim.x / 2);
      if (threadIdx.x == 0) atomicAdd(out, partial[0]);
    }"""
    values, out = job.xp.asarray(np.arange(1000, dtype=np.float32) ** 2), job.xp.zeros(1, "f4")
    build(job, source)["total"]((8,), (128,), (values, out, 1000), shared_mem=100_000)
    job.synchronize()
    assert float(out[0]) == sum(range(1000))


def test_dynamic_shared_memory_in_a_template_and_the_c_macros(backend, job, client):
    source = """#include <float.h>
    #include <limits.h>
    #include <math.h>
    #include <stdint.h>
    extern __shared__ int outer[];
    template <class T> __global__ void k() {
      extern __shared__ __align__(sizeof(T))
          unsigned char bytes[];
      __shared__ T most; most = [] { return INT_MAX; }(); *(volatile T*)bytes = most;
      std::printf("%d %u %.15f %g %d", *(volatile int*)outer, UINT32_MAX, M_PI, FLT_MAX, __LINE__);
    }"""
    job.compile(source, name_expressions=["k<int>"])["k<int>"]((1,), (1,), shared_mem=4)
    job.synchronize()
    assert output(client, job) == b"2147483647 4294967295 3.141592653589793 3.40282e+38 10"


def test_arguments_of_every_kind_arrive(backend, job, client):
    pair = np.array((3, 1.5), dtype=[("a", "i4"), ("b", "f4")])
    build(job, KERNELS)["show"]((1,), (1,), (pair, np.int8(65), 2, True))
    job.synchronize()
    assert output(client, job) == b"3 1.5 A 2 1"


@pytest.mark.parametrize(
    ("launch", "error", "message"),
    [
        (lambda a: ((1,), (1,), (a, 1)), TypeError, "takes 3 arguments, and was given 2"),
        (lambda a: ((1,), (1,), a), TypeError, "must be a tuple"),
        (lambda a: ((1,), (1,), (a, np.int64(1), 1)), TypeError, "argument 2 .* 4 bytes .* int64"),
        (lambda a: ((1,), (1,), (a, 1.5, 1)), TypeError, "argument 2 .* not 1.5"),
        (lambda a: ((1,), (1,), (a, 1 << 40, 1)), TypeError, "does not fit in 4 bytes"),
        (lambda a: ((1,), (1,), (a, 1, np.int32(1))), TypeError, "argument 3 .* a float"),
        (lambda a: ((1,), (1,), (a, a, 1)), TypeError, "argument 2 .* not ndarray"),
        (lambda a: ((1,), (1,), ([1], 1, 1)), TypeError, "argument 1 .* not list"),
        (lambda a: (1, (1,), (a, 1, 1)), TypeError, "grid must be a tuple"),
        (lambda a: ((0,), (1,), (a, 1, 1)), ValueError, r"grid \(0,\) must be from"),
        (lambda a: ((1,), (64, 64), (a, 1, 1)), ValueError, "more than 1024 threads"),
    ],
)
def test_a_wrong_launch_is_refused_and_harms_nothing(backend, job, launch, error, message):
    kernel, out = build(job, KERNELS)["scale"], job.xp.zeros(4, np.float32)
    with pytest.raises(error, match=message):
        kernel(*launch(out))
    kernel((1,), (4,), (out, np.int32(4), 0.5))
    job.synchronize()
    assert out.tolist() == [0, 0.5, 1, 1.5]


def test_too_much_shared_memory_is_refused(backend, job):
    with pytest.raises(ValueError, match="shared_mem"):
        build(job, KERNELS)["twice(int)"]((1,), (1,), (1,), shared_mem=1 << 20)


def test_unknown_and_ambiguous_names(backend, job, client):
    module = build(job, KERNELS)
    with pytest.raises(
        KeyError, match=r"no kernel named 'scal'\. It has: bump, scale, show, twice"
    ):
        module["scal"]
    with pytest.raises(hostcall.HostcallError, match=r"'twice\(float\)', 'twice\(int\)'"):
        module["twice"]
    with pytest.raises(KeyError, match="no global named 'missing'"):
        module.get_global("missing")
    module.get_function("twice(float)")((1,), (1,), (1.0,))
    job.synchronize()
    assert output(client, job) == b"float"


def test_a_global_can_be_set(backend, job):
    module, out = build(job, KERNELS), job.xp.zeros(1, np.int32)
    pointer = module.get_global("counter")
    if backend == "cuda":
        job.xp.ndarray(1, np.int32, pointer)[0] = 100
    else:
        ctypes.c_int.from_address(pointer.value).value = 100
    module["bump"]((1,), (1,), (out,))
    job.synchronize()
    assert int(out[0]) == 101


def test_source_that_does_not_compile(backend, job):
    with pytest.raises(hostcall.CompileError) as caught:
        job.compile("__global__ void k() {\n  undeclared = 1;\n}", filename="broken.cu")
    assert "undeclared" in caught.value.log
    assert "broken.cu:2" in caught.value.log or "broken.cu(2)" in caught.value.log
    with pytest.raises(hostcall.CompileError, match="nowhere"):
        job.compile("__device__ void nowhere(); __global__ void k() { nowhere(); }")
    with pytest.raises(hostcall.CompileError, match="no-such-option"):
        job.compile("", options=["--no-such-option"])
    with pytest.raises(TypeError, match="sequence of strings"):
        job.compile("", options="-DX")


def test_the_cpu_backend_says_what_it_lacks(job):
    with pytest.raises(hostcall.CompileError, match=r"(?s)__shfl_sync.*need a GPU"):
        job.compile("__global__ void k(int* p) { *p = __shfl_sync(~0u, *p, 0); }")


@pytest.mark.parametrize("saved", [str, lambda s: "\ufeff" + s.replace("\n", "\r\n") + "\r\n\r\n"])
def test_source_as_windows_saves_it(backend, job, client, saved):
    source = '#define SAY(x) \\\n  printf(x)\n\n__global__ void k() { SAY("é\\n"); }'
    job.compile(saved(source), filename='dir/my "odd" é.cu')["k"]((1,), (1,))
    job.synchronize()
    [line] = client.tail(job.id)
    assert (line.raw, line.file, line.line) == ("é\n".encode(), 'dir/my "odd" é.cu', 4)


def test_the_cache_serves_a_second_process_and_sees_an_edited_header(backend, processes, tmp_path):
    code = """
    from hostcall.compile import cxx
    if sys.argv[2] == "cached":
        del cxx._build
        if os.environ["HOSTCALL_BACKEND"] == "cuda":
            from hostcall.compile import cubins
            del cubins.build
    with hostcall.attach() as job:
        source = '#include "outer.h"\\n__global__ void k() { printf("%d", VALUE * BY); }'
        job.compile(source, options=[f"-I{sys.argv[1]}", "-DBY=2", "--use_fast_math"])["k"]((1,), (1,))
    """
    (tmp_path / "outer.h").write_text('#include "inner.h"')
    (tmp_path / "inner.h").write_text("#define VALUE 1")
    assert processes.run(code, str(tmp_path), "fresh")[0] == "2"
    assert processes.run(code, str(tmp_path), "cached")[0] == "2"
    (tmp_path / "inner.h").write_text("#define VALUE 4")
    assert processes.run(code, str(tmp_path), "fresh")[0] == "8"


@pytest.mark.gpu
def test_synchronize_waits_for_every_stream(job, client):
    kernel = build(job, '__global__ void k(int n) { sleep_ms(100); printf("%d", n); }')["k"]
    streams = [job.xp.cuda.Stream(non_blocking=True) for _ in range(3)]
    for n, stream in enumerate(streams):
        kernel((1,), (1,), (n,), stream=stream)
    job.synchronize()
    assert sorted(output(client, job)) == sorted(b"012")


@pytest.mark.gpu
def test_torch_tensors_and_streams(job):
    torch = pytest.importorskip("torch")
    kernel, out = build(job, KERNELS)["scale"], torch.zeros(4, device="cuda")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    kernel((1,), (4,), (out, 4, 2.0), stream=stream)
    stream.synchronize()
    assert out.tolist() == [0, 2, 4, 6]
    for on_host in (torch.zeros(4), np.zeros(4)):
        with pytest.raises(TypeError, match="in host memory"):
            kernel((1,), (4,), (on_host, 4, 2.0))


@pytest.mark.gpu
def test_cudas_headers_are_found(job, client):
    source = """#include <cstdint>
    #include <cuda_fp16.h>
    #include <cooperative_groups.h>
    #include <cuda/std/cstdint>
    #include <cupy/complex.cuh>
    __global__ void k(__half h) { printf("%g %d", __half2float(h), cooperative_groups::this_thread_block().size()); }"""
    job.compile(source)["k"]((1,), (1,), (np.float16(1.5),))
    job.synchronize()
    assert output(client, job) == b"1.5 1"
