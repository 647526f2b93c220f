"""The names and types of a launch's arguments. A name that is not sure is left out."""

import struct

import pytest

from hostcall import _native
from hostcall.interposer.companion.after_fault import signatures
from hostcall.source_files import declarations
from hostcall.source_files.declarations import Declaration, Parameter


def named(source, sizes, symbol="k"):
    of_symbol = declarations.of_symbol(_native.demangle(symbol))
    declared = [each for each in declarations.in_source(source) if each.kernel == of_symbol.kernel]
    return [(each.name, each.type) for each in signatures.slots(sizes, of_symbol, declared)]


@pytest.mark.parametrize(
    ("text", "name", "type"),
    [
        ("const float * __restrict__ in", "in", "const float*"),
        ("float *RESTRICT out", "out", "float*"),
        ("unsigned long long n /* , int m */", "n", "unsigned long long"),
        ("double rows[]", "rows", "double*"),
        ("const __grid_constant__ ns::Box<float, 2> box", "box", "const __grid_constant__ ns::Box<float, 2>"),
        ("long n = f(1, 2)", "n", "long"),
        ("unsigned long", None, None),
        ("const Box", None, None),
        ("ns::Box", None, None),
        ("float* const", None, None),
        ("long n UNUSED", None, None),
        ("ARGUMENT(n)", None, None),
        ("void (*callback)(int, int)", None, None),
    ],
)  # fmt: skip
def test_a_parameter_in_source(text, name, type):
    source = f'extern "C" __global__ void __launch_bounds__(32, 2)\nk({text}, int last) {{}}'
    assert named(source, [8, 4]) == [(name, type), ("last", "int")]


@pytest.mark.parametrize(
    "source",
    [
        "__global__ void k(float* a, MORE) {}",
        "__global__ void k(float* a, long b, int c) {}",
        "__global__ void k(float* a,\n#if A\nint b,\n#endif\nint c) {}",
        "__global__ void k(float* a, int b, int c);",
        "// __global__ void k(float* a, int b, int c) {}",
        "__global__ void other(float* a, int b, int c) {}",
    ],
)
def test_source_that_does_not_fit_gives_no_name(source):
    assert named(source, [8, 4, 4]) == [(None, None)] * 3


def test_kernels_of_one_name_give_what_they_agree_on():
    source = """__global__ void k(float* a, int b) {} __global__ void k(double* a, int c) {}
                __global__ void k(int* d, long e) {}"""
    assert named(source, [8, 4]) == [("a", None), (None, "int")]
    assert named(source, [8, 8]) == [("d", "int*"), ("e", "long")]


def test_a_mangled_symbol_gives_types_and_its_source_names():
    symbol = "_ZN4shop4fillIfLi2EEEvPT_NS_3BoxIS1_XT0_EEES1_"
    types = ["float*", "shop::Box<float, 2>", "float"]
    assert named("", [8, 16, 4], symbol) == [(None, each) for each in types]
    source = "template <class T, int N> __global__ void fill(T* p, Box<T, N> box, T value) {}"
    assert named(source, [8, 16, 4], symbol) == [*zip(["p", "box", "value"], types, strict=True)]
    assert named("", [8] * 7, symbol) == [(None, None)] * 7  # as when Numba spreads an array


def test_what_a_compiler_appends_is_left_out():
    declared = [Declaration("k", [Parameter(1, "p", "*fp32"), Parameter(3, "n", "i32")], 2)]
    slots = signatures.slots([8, 4, 8, 8], Declaration("k", None), declared)
    assert [(s.index, s.name, s.is_pointer) for s in slots] == [(1, "p", True), (3, "n", False)]


@pytest.mark.parametrize(
    ("type", "data", "value"),
    [
        ("const float", struct.pack("f", 0.1), 0.1),
        ("float", struct.pack("f", 3.4028234e38), 3.4028235e38),
        ("unsigned int", b"\xff" * 4, 2**32 - 1),
        ("i64", b"\xff" * 8, -1),
        ("bf16", b"\xc0\x3f", 1.5),
        ("c10::Half", struct.pack("e", 65504), 65500),
        ("bool", b"\1", True),
        ("int", bytes(8), None),
        ("Mode", bytes(4), None),
    ],
)
def test_a_scalar(type, data, value):
    assert signatures.scalar(type, data) == value


def test_the_alignment_of_what_is_pointed_to():
    types = ("const float4*", "float2 const*", "*fp16", "*kfp64", "int**", "void*", "float3*")
    assert [*map(signatures.alignment, types)] == [16, 8, 2, 8, 8, 1, 1]
