"""The CUDA toolchain on real PTX. It needs NVRTC and nvJitLink, and no GPU."""

import importlib
import os
import re
import sys

import msgspec
import pytest

import hostcall
from hostcall import HostcallError
from hostcall.compile.program import Parameter, Source
from hostcall.instrument import elf, ptx, redirect, registers
from hostcall.instrument.sites import SITES_GLOBAL
from hostcall.wire.jobs.notes import Site
from support import NEAR_THE_LIMIT_UNLESS_LINKED, PROGRAMS, near_the_limit, plainly

pytest.importorskip("cuda.bindings", reason="needs the nvrtc12 or nvrtc13 extra")
nvrtc = importlib.import_module("hostcall.compile.nvrtc")
cubins = importlib.import_module("hostcall.compile.cubins")
linker = cubins.linker

EVERYTHING = r"""#include <cassert>
struct alignas(64) Wide { int x; };
struct Base { __device__ virtual ~Base() {} __device__ virtual void say() { printf("base\n"); } };
__device__ inline void inlined(int n) { printf("%d %f\n", n, n * .5); }
__global__ void make(void** p, int n) {
  inlined(n);
  printf("%s\n", "text");
  p[0] = malloc(n);
  p[1] = new Wide;
  p[2] = __nv_aligned_device_malloc(n, 128);
  assert(n > 0);
  p[3] = new Base;
}
template <class T> __global__ void use(Base* b, T, float, Wide) { b->say(); delete b; }
"""


def known(*architectures):
    """CUDA 13 has dropped sm_70, and sm_100 came with 12.8."""
    supported = nvrtc.nvrtc.nvrtcGetSupportedArchs()[1]
    assert 90 in supported
    return [name for name in architectures if int(name) in supported]


def passed(text, architecture="90", **options):
    original, _ = nvrtc.to_ptx(Source(text, "/src/k.cu", **options), architecture)
    return original, redirect.instrument(original, {"/src/k.cu": "k.cu"})


def sites_of(text):
    values = ptx.Module(text).variables[SITES_GLOBAL].value
    return msgspec.msgpack.decode(bytes(map(int, re.findall(r"\d+", values))), type=list[Site])


@pytest.mark.parametrize("architecture", known("70", "75", "80", "90", "100", "120"))
def test_the_runtime_and_a_passed_module_link(architecture):
    source = Source(EVERYTHING, "k.cu", name_expressions=("use<char>",))
    binary = cubins.build(source, architecture)
    for name in ("printf", "printf_known", "assert", "malloc", "aligned_malloc", "free"):
        assert f"__hostcall_{name}".encode() in binary.cubin
    [entry] = [entry for entry in binary.entries if entry.symbol == binary.lowered["use<char>"]]
    assert [parameter.size for parameter in entry.parameters] == [8, 1, 4, 64]
    assert entry.parameters[3] == Parameter(64, "struct")


@pytest.mark.parametrize("architecture", known("90", "100"))
def test_every_call_gets_its_kernel_line_and_literal_format(architecture):
    _, text = passed(EVERYTHING, architecture, name_expressions=("use<char>",))
    assert {(site.kernel, site.line, site.format) for site in sites_of(text)} >= {
        ("make", 4, b"%d %f\n"),
        *(("make", line, None) for line in range(7, 13)),
        ("use<char>", 3, b"base\n"),
    }
    assert {site.file for site in sites_of(text) if site.line} == {"k.cu"}
    called = {call.callee for f in ptx.Module(text).functions.values() for call in f.calls}
    assert called and not called & redirect.REPLACEMENTS.keys()


@pytest.mark.parametrize("option", ["-G", "--maxrregcount=24", "-arch=sm_90a", "--use_fast_math"])
def test_compiler_options(option):
    source = Source(EVERYTHING, "k.cu", (option,))
    assert b"__hostcall_sites" in cubins.build(source, "90").cubin


def test_a_module_with_no_site_is_left_untouched():
    source = "__global__ void k(int* p) { *p = 1; }  // call printf"
    assert passed(source)[1] is None
    assert b"hostcall" not in cubins.build(Source(source, "k.cu"), "90").cubin


def test_a_module_that_only_prints_does_not_link_the_heap():
    cubin = cubins.build(Source('__global__ void k() { printf("x"); }', "k.cu"), "90").cubin
    assert b"vprintf" in cubin and b"malloc" not in cubin


@pytest.mark.parametrize(
    "format", ['n ? "a%d" : "b%f"', "changing", '"%s"', f'"{"%f" * 17}"', '"x%d" + n']
)
def test_a_format_that_may_differ_or_has_strings_travels_in_the_frame(format):
    kernel = f"__global__ void k(int n) {{ printf({format}, n); }}"
    _, text = passed(f'__device__ char changing[] = "%d"; {kernel}')
    assert [site.format for site in sites_of(text)] == [None]


@pytest.mark.parametrize(
    ("wait", "may_exit"), [("", 1), ("__syncthreads();", 0), ("*p = __shfl_sync(~0u, *p, 0);", 0)]
)
def test_a_failed_thread_exits_only_if_none_can_be_waiting(wait, may_exit):
    helper = f"__device__ __noinline__ void later(int* p) {{ {wait} p[1]++; }}"
    _, text = passed(f"{helper} __global__ void k(int* p) {{ assert(*p); later(p); }}")
    assert f"st.param.b32 [hostcall_1], {may_exit};" in text


@pytest.mark.parametrize("live", [4, 12, 24])
@pytest.mark.parametrize("call", ['printf("%s %d", "", j)', "assert(j < 0)", "free(p)"])
def test_the_runtime_costs_no_occupancy(live, call):
    source = f"""extern "C" __global__ void k(float* p, int n) {{
      float a[{live}];
      for (int i = 0; i < {live}; i++) a[i] = p[i * n];
      for (int j = 0; j < n; j++) {{
        for (int i = 0; i < {live}; i++) a[i] = a[i] * a[(i + 1) % {live}] + j;
        if (a[0] == 123.f) {call};
      }}
      for (int i = 0; i < {live}; i++) p[i * n] = a[i];
    }}"""
    _, before = linker.link(passed(source)[0], [], "90")
    after = cubins.build(Source(source, "k.cu"), "90").registers
    assert resident_warps(after["k"]) >= resident_warps(before["k"])


def test_registers_cover_a_kernels_callees_and_linking_prints_nothing(capfd):
    source = """extern "C" __device__ __noinline__ void hungry(volatile float* p) {
      float a[100];
      _Pragma("unroll") for (int i = 0; i < 100; i++) a[i] = p[i];
      _Pragma("unroll") for (int i = 0; i < 100; i++) p[i] = a[99 - i];
    }
    extern "C" __global__ void calls(float* p) { hungry(p); printf("x"); }
    extern "C" __global__ void idle() {}"""
    counts = cubins.build(Source(source, "k.cu", ("-rdc=true",)), "90").registers
    assert counts.keys() == {"calls", "idle"}
    assert counts["idle"] <= 8 and counts["calls"] > 100
    assert capfd.readouterr() == ("", "")


def resident_warps(count):
    return min(65536 // 4 // (-(-count // 8) * 8 * 32), 16) * 4


def test_a_tier_is_the_last_count_with_that_occupancy():
    for count in range(1, 256):
        tier = registers.tier(count)
        assert tier >= count and resident_warps(tier) == resident_warps(count)
        assert tier == 255 or resident_warps(tier + 1) < resident_warps(count)


def test_a_hungry_virtual_function_keeps_its_callers_occupancy():
    source = """struct A { __device__ virtual float f(float* p); };
    __device__ float A::f(float* p) {
      float a[40], sum = 0;
      for (int i = 0; i < 40; i++) a[i] = p[i];
      if (*p) printf("%f", *p);
      for (int i = 0; i < 40; i++) sum += a[i] * p[i];
      return sum;
    }
    __global__ void make(A** a) { *a = new A; }
    __global__ void use(A* a, float* p) { *p = a->f(p); }"""
    _, before = linker.link(passed(source)[0], [], "90")
    after = cubins.build(Source(source, "k.cu"), "90").registers
    assert len(after) == 2
    assert all(resident_warps(after[name]) >= resident_warps(before[name]) for name in after)


def test_odd_names_of_files_and_directories(tmp_path, monkeypatch):
    directory = tmp_path / "größe ünd mehr"
    directory.mkdir()
    monkeypatch.chdir(directory)
    source = Source('__global__ void k() { printf("x"); }', 'my "odd" é.cu')
    assert source.filename.encode() in cubins.build(source, "90").cubin


@pytest.mark.parametrize(
    "call", ["", 'printf("%d %f", j, a[1])', "hc::print(j)", "HC_CHECK(j < 0)"]
)
def test_a_new_print_never_takes_a_kernel_past_64_registers(call):
    source = Source("#include <hostcall.cuh>\n" + near_the_limit(call), "k.cu")
    assert 48 < cubins.build(source, "90").registers["k"] <= 64


@pytest.mark.parametrize("architecture", known("75", "90", "120"))
def test_all_of_hc_links_with_the_users_lines(architecture):
    source = """#include <hostcall.cuh>
    __global__ void k(float* p, int n) {
      hc::span<float> a(p, n);
      if (hc::first(1)) hc::print("a", a[3], true), hc::print(n, *p);
      if (hc::every(2)) hc::mark("m", n);
      HC_CHECK(n > 0, "%d", n);
      *p = HC_FINITE(hc::call<float>("f", a, n).value) + hc::call_warp<int>("g").value;
      hc::call_block("h", 1.0), hc::post("h", 2.0), hc::flush();
    }"""
    assert b"__hostcall_leave" in cubins.build(Source(source, "k.cu"), architecture).cubin
    sites = sites_of(passed(source, architecture)[1])
    assert b"%d %.9g\n" in [site.format for site in sites]
    assert {(site.file, site.line) for site in sites} == {("k.cu", line) for line in range(4, 9)}


def test_ptx_that_only_declares_a_newer_version_is_served():
    text, _ = passed(EVERYTHING)
    assert ptx.within_version(text, (99, 0)) == text
    newer = re.sub(r"\.version \S+", ".version 99.1", text)
    assert b"__hostcall_printf" in linker.load(newer, [], {}, {})


def test_compilers_before_cuda_12_4_are_refused(monkeypatch):
    text = ptx.within_version(passed(EVERYTHING)[1], (8, 3))
    with pytest.raises(ValueError, match=r"CUDA 12\.4 or later"):
        linker.with_runtime(text)
    linker.require_compilers()
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 3))
    with pytest.raises(HostcallError, match=r"NVRTC 12\.3 is older than 12\.4"):
        linker.require_compilers()


def test_a_kernel_keeps_the_registers_of_the_frameworks_own_binary():
    source = NEAR_THE_LIMIT_UNLESS_LINKED
    with nvrtc._compiled(Source(source, "k.cu", ("-arch=sm_90",))) as program:
        own = nvrtc._output(program, nvrtc.nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtc.nvrtcGetCUBIN)
    plain, text = elf.registers(own), passed(source)[0]
    assert plain["k"] <= 64 < linker.link(text, [], "90")[1]["k"]
    assert elf.registers(linker.load(text, [], {}, plain))["k"] <= 64


def test_many_helpers_that_a_few_kernels_each_share():
    source = "".join(
        f"""__device__ __noinline__ void say{n}() {{ printf("{n}"); }}
        __global__ void a{n}() {{ say{n}(); }} __global__ void b{n}() {{ say{n}(); }}"""
        for n in range(200)
    )
    assert [(site.kernel, site.format) for site in sites_of(passed(source)[1])] == [
        (kernel, b"%d" % n) for n in range(200) for kernel in (f"a{n}", f"b{n}", None)
    ]


def test_compiling_leaves_the_programs_encoding_alone():
    program = (
        "import locale; from hostcall.compile import cubins\n"
        "cubins.build(cubins.Source('__global__ void k() {}', 'k.cu'), '90')\n"
        "print(locale.getencoding())"
    )
    environment = os.environ | {"LC_ALL": "C.UTF-8"}
    assert plainly(sys.executable, "-P", "-c", program, env=environment) == "UTF-8\n"


def test_the_header_compiles_with_no_option_of_ours():
    from cuda.bindings import nvrtc as bare

    source = (PROGRAMS / "with_header" / "kernels.h").read_bytes()
    _, program = bare.nvrtcCreateProgram(source, b"kernels.h", 0, [], [])
    options = [b"-arch=sm_90", b"-I" + hostcall.get_include().encode()]
    assert bare.nvrtcCompileProgram(program, len(options), options) == (0,)
    assert bare.nvrtcGetProgramLogSize(program)[1] == 1
    cubin = bytes(bare.nvrtcGetCUBINSize(program)[1])
    assert bare.nvrtcGetCUBIN(program, cubin) == (0,)
    assert b"kernels.h\0" in cubin  # a check has its file, even where other calls have none
