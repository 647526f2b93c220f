"""Programs that know nothing of hostcall and are not rebuilt for it, on a GPU."""

import importlib.util
import shutil
import sys
import time

import pytest

from fake_driver.paths import IMAGES
from real_programs import NATIVE, built, python
from support import PROGRAMS, line_of, needs, plainly, under_run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

LISTS = PROGRAMS / "cuda/lists.cu"


def same_lines(one, other):
    return sorted(one.splitlines()) == sorted(other.splitlines())


@pytest.mark.parametrize(
    ("flags", "setting"),
    [
        ([NATIVE], "CUDA_MODULE_LOADING=LAZY"),
        ([NATIVE, "-Xfatbin=-compress-all"], "CUDA_MODULE_LOADING=EAGER"),
        ([NATIVE, "-G"], "A=1"),
        ([NATIVE, "-rdc=true"], "A=1"),
        ([NATIVE, "-dlto"], "A=1"),
        ([NATIVE, "--default-stream=per-thread"], "A=1"),
        (
            [NATIVE, "-Xcompiler=-fsanitize=address"],
            "ASAN_OPTIONS=protect_shadow_gap=0:detect_leaks=0:verify_asan_link_order=0",
        ),
        ([], "A=1"),  # which leaves only PTX for a newer GPU
    ],
    ids=str,
)
def test_a_program_from_plain_nvcc(client, tmp_path, flags, setting):
    command = ["env", setting, built(tmp_path, LISTS, *flags), "keep", "two"]
    out, err, name = under_run(*command, flags=["--check"], status=1)
    assert same_lines(out, plainly(*command)) and "not instrumented" not in err, err
    kernels = [line.kernel for line in client.tail(name)]
    assert kernels == ["use"] * 5 + ["again"] * 3
    assert [leak.blocks for leak in client.leaks(name, memory="heap")] == [2]
    assert [row.kernel for row in client.launches(name)] == ["make", "use", *["again"] * 3]


@pytest.mark.parametrize("mode", ["speed", "size"])  # LZ4 and Zstandard
def test_a_librarys_large_image_is_compressed_again_and_then_comes_from_the_cache(
    client, tmp_path, mode
):
    (installed := tmp_path / "site-packages").mkdir()
    (large := tmp_path / "large.cu").write_text(
        f'#include "{LISTS}"\n__device__ int ballast[1 << 18] = {{{time.time_ns() % 2**31}}};'
    )
    packing = "-Xfatbin=-compress-all", f"-compress-mode={mode}"
    command = [built(installed, large, NATIVE, *packing), "keep", "two"]
    for _ in ("prepared", "cached"):
        out, err, name = under_run(*command, flags=["--check"], status=1)
        assert same_lines(out, plainly(*command)) and "not instrumented" not in err, err
        assert [line.kernel for line in client.tail(name)] == ["use"] * 5 + ["again"] * 3


def test_its_assert_is_counted_under_the_launching_line(client, tmp_path):
    source = PROGRAMS / "cuda/asserts.cu"
    out, err, name = under_run(built(tmp_path, source, NATIVE, "-g"), status=7)
    assert out == "checking\nasserted\n"
    [error] = client.errors(name)
    assert (error.kernel, error.line, error.count) == ("below", line_of(source, "  assert("), 24)
    assert f"launched at {source}:{line_of(source, '<<<')} in main" in err, err


def test_echo_can_leave_standard_output_to_the_program(tmp_path):
    command = built(tmp_path, PROGRAMS / "cuda/asserts.cu", NATIVE)
    out, err, _ = under_run(command, flags=["--echo-to", "stderr"], status=7)
    assert out == "asserted\n" and "checking\n" in err, err


def test_a_cmake_project(client, tmp_path):
    plainly(
        "cmake",
        "-S",
        PROGRAMS / "cuda/separate",
        "-B",
        tmp_path,
        "-DCMAKE_CUDA_ARCHITECTURES=native",
    )
    plainly("cmake", "--build", tmp_path, "--parallel", "3")
    out, _, name = under_run(tmp_path / "separate")
    assert out == "top\nlibrary 5\n"
    assert [line.kernel for line in client.tail(name)] == ["top", "top"]


def test_two_contexts_in_one_process(client, tmp_path):
    program = built(tmp_path, PROGRAMS / "cuda/contexts.cu", NATIVE, "-lcuda")
    out, err, name = under_run(program, flags=["--check"])
    assert out == plainly(program) == "".join(f"turn {n}\n" for n in range(1, 6))
    assert sorted(job.lines for job in client.ps(name)) == [2, 3], err


def test_a_program_that_cudas_heap_is_too_small_for(tmp_path):
    (
        tmp_path / "big.cu"
    ).write_text("""__global__ void k() { *(volatile char*)malloc(1 << 20) = 1; }
    int main() { k<<<1, 100>>>(); return cudaDeviceSynchronize() != 0; }""")
    program = built(tmp_path, tmp_path / "big.cu", NATIVE)
    plainly(program, status=1)
    err = under_run(program)[1]
    assert "held 100" in err and "cudaLimitMallocHeapSize" in err


@pytest.mark.parametrize("nvcc", ["nvcc12", "nvcc13"])
def test_images_that_the_program_loads_itself(client, nvcc):
    from hostcall.devices import cuda

    needs(cuda.architecture(0) == "90", "sm_90")
    code = f"""if 1:
    import cupy
    for kind in (".cubin", "-plain.fatbin", "-lz4.fatbin", "-zstd.fatbin", "-ptx.fatbin"):
        text = cupy.frombuffer(kind.encode() + bytes(1), "uint8")
        cupy.RawModule(path="{IMAGES}/{nvcc}" + kind).get_function("first")((1,), (1,), (text,))"""
    out, err, name = under_run(sys.executable, "-P", "-c", code, flags=["--check"])
    assert len(out.split()) == 5 and "not instrumented" not in err, err
    assert [line.kernel for line in client.tail(name)] == ["first"] * 5


def test_a_block_passes_between_precompiled_and_recompiled_kernels(client, tmp_path):
    source = """extern "C" __global__ void take(void** p) { p[threadIdx.x] = malloc(64); }
    extern "C" __global__ void give(void** p) { free(p[threadIdx.x]); }"""
    (tmp_path / "heap.cu").write_text(source)
    code = f"""if 1:
    import cupy
    precompiled = cupy.RawModule(path="{built(tmp_path, tmp_path / "heap.cu", NATIVE, "-cubin")}")
    recompiled, blocks = cupy.RawModule(code={source!r}), cupy.zeros(100, "uint64")
    for one, other in ((precompiled, recompiled), (recompiled, precompiled)):
        one.get_function("take")((1,), (100,), (blocks,))
        other.get_function("give")((1,), (100,), (blocks,))"""
    _, _, name = under_run(sys.executable, "-P", "-c", code, flags=["--check"])
    assert [(row.kernel, row.mallocs, row.frees) for row in client.allocs(name, memory="heap")] == [
        ("take", 200, 200)
    ]


@pytest.mark.parametrize(("case", "call"), [("embedding", "table(ids"), ("label", "cross_entropy")])
def test_an_assert_in_eager_torch(client, case, call):
    command = python("frameworks/with_eager_torch.py", "torch")
    out, err, name = under_run(*command, case, status=1)
    [error] = client.errors(name)
    assert out == "0 True\n1 True\n" and error.count >= 1 and error.file.endswith(".cu")
    assert f"launched at {command[1]}:{line_of(command[1], call)} " in err, err
    assert "device-side assert triggered" in err and err.count("Assertion `") == 1
    own = [
        [f.line for f in row.stack if f.file == str(command[1])]
        for row in client.launches(name, n=999)
    ]
    assert [line_of(command[1], "backward")] in own and all(own)


def test_training_gives_the_same_results(client):
    command = python("frameworks/with_training.py", "transformers")
    out, err, name = under_run(*command, flags=["--check"])
    assert out == plainly(*command) and "profiled True" in out
    assert "not instrumented" not in err, err
    replayed = line_of(command[1], "graph.replay()")
    rows = client.launches(name, n=100)
    assert (
        sum(any(f.line == replayed and f.file == str(command[1]) for f in r.stack) for r in rows)
        >= 6
    )


def test_jax_and_pallas(client):
    command = python("frameworks/with_jax.py", "jax")
    out, err, name = under_run(*command, flags=["--check"])
    assert same_lines(out, plainly(*command)) and "not instrumented" not in err, err
    assert {line.text.rpartition(") ")[2].strip() for line in client.tail(name)} == {"in pallas"}


@pytest.mark.parametrize(
    "tool",
    [
        ["compute-sanitizer"],
        pytest.param(  # its counters have failed while other processes faulted on the card
            ["ncu", "--clock-control=none", "--metrics=gpu__time_duration.sum"],
            marks=pytest.mark.alone,
        ),
        ["cuda-gdb", "-batch", "-ex", "run"],
    ],
    ids=lambda tool: tool[0],
)
def test_it_steps_aside_for_nvidias_tools(tmp_path, tool):
    needs(shutil.which(tool[0]), tool[0])
    out, err, _ = under_run(*tool, built(tmp_path, LISTS, NATIVE))
    assert "after the reset: 0" in out and "a debugger, sanitizer or profiler has" in err


def test_the_pytest_plugins_report_has_the_explanation(tmp_path):
    needs(importlib.util.find_spec("torch"), "torch")
    (tmp_path / "test_it.py").write_text("""import torch
def test_lookup():
    picked = torch.ones(4, device="cuda")[torch.tensor([9], device="cuda")]
    assert picked.item()
""")
    out, _, _ = under_run(sys.executable, "-m", "pytest", "--hostcall", cwd=tmp_path, status=1)
    assert "a failed assert in " in out and "test_it.py:3 in test_lookup" in out, out


def test_launch_numbers_through_copies_replays_and_every_way_to_launch(client, tmp_path):
    program = built(tmp_path, PROGRAMS / "cuda/graphs.cu", NATIVE, "-w", "-lcuda")
    out, _, name = under_run(program, flags=["--check"])
    assert [line.launch_number for line in client.tail(name)] == [*map(int, out.split())]
    assert len(out.split()) == 23
    assert [(row.kernel, row.block_dim[0]) for row in client.launches(name, n=2)] == [
        ("in_body", 1),
        ("quiet", 3),
    ]


def test_a_model_from_aot_inductor(client, tmp_path):
    command = python("frameworks/with_aot_inductor.py", "torch")
    out, err, name = under_run(*command, tmp_path / "model.pt2", status=1)
    assert out == "[2.0, 14.0]\n", err
    [error] = client.errors(name)
    assert "out of bounds" in error.message, err
    assert f"launched at {command[1]}:{line_of(command[1], '# out of range')} " in err, err
