"""Finding a kernel's original image, and the variables that keep it from being run again."""

import pytest

from hostcall.errors import HostcallError
from hostcall.postmortem.loaded_images import LoadedImages, Outline
from hostcall.postmortem.rerun import variables
from support import ROOT

IMAGES = ROOT / "tests/job/interposer/images"
PLAIN, OTHER = ((IMAGES / name).read_bytes() for name in ("nvcc13.cubin", "nvcc13-lines.cubin"))
SECOND = b"_ZN4shop6secondIiEEvPPT_"


def add(images, number, code, address):
    images.add(number, Outline.of(code), address, lambda: code)


def test_a_librarys_kernel_is_found_by_name_unless_two_differ():
    images, memory = LoadedImages(), {0x1000: PLAIN}
    add(images, 1, PLAIN, 0x1000)
    add(images, 2, OTHER, None)
    assert images.of_kernel(SECOND, None, memory.get) == PLAIN
    assert images.of_kernel(b"first", 2, memory.get) == OTHER
    with pytest.raises(HostcallError, match="different kernels of that name"):
        images.of_kernel(b"first", None, memory.get)
    with pytest.raises(HostcallError, match="does not have"):
        images.of_kernel(b"firs", None, memory.get)


def test_other_code_at_an_images_address_is_not_taken_for_it():
    images = LoadedImages()
    add(images, 1, PLAIN, 0x1000)
    with pytest.raises(HostcallError, match="does not have"):
        images.of_kernel(b"first", 1, lambda _: OTHER)


def test_the_variables_that_a_program_can_write():
    assert variables.changeable(PLAIN) == []  # it has the strings of a printf and an assert
    assert {*variables.changeable((IMAGES / "nvcc13-variables.cubin").read_bytes())} == {
        *(b"counter", b"ready", b"weights")
    }
    text = b""".global .align 1 .b8 $str[3] = {104, 105};
    .global .align 4 .u32 _ZN26__nv_atomic_triv_cp_helperIiE5__valE;
    .visible .global .align 4 .u32 counter;
    .const .align 4 .b8 weights[16];
    .visible .entry first(.param .u64 .ptr .global .align 1 first_param_0) {
        ld.global.u32 %r1, [counter];
    }"""
    assert variables.changeable(text) == [b"counter", b"weights"]


def test_those_with_line_tables_are_kept_whole_even_if_nothing_is_to_run_again():
    images = LoadedImages(keeps_all=False)
    add(images, 1, PLAIN, None)
    add(images, 2, OTHER, 0x1000)
    images.add_compiled(3, b".entry first", OTHER)
    assert [images.cubins(b"first", number) for number in (1, 2, 3)] == [[], [OTHER], [OTHER]]
