"""Reading images and giving them trampolines, and the runtime behind those."""

import contextlib
import random
import struct

import pytest

from fake_driver.paths import IMAGES
from hostcall.compile import precompiled_runtime
from hostcall.instrument import cubin, fatbin, trampolines
from hostcall.instrument.cubin import Cubin
from hostcall.instrument.elf import BadImage, stack_sizes


def code_of(data, architecture=90):
    return fatbin.code_in(data, architecture)


@pytest.mark.parametrize("packing", ["plain", "lz4", "zstd"])
@pytest.mark.parametrize("nvcc", ["nvcc12", "nvcc13"])
def test_the_code_that_the_driver_would_choose(nvcc, packing):
    data = (IMAGES / f"{nvcc}-{packing}.fatbin").read_bytes()
    assert [Cubin(code_of(data, sm)).architecture for sm in (80, 89, 90)] == [80, 80, 90]
    assert b".target sm_90" in code_of(data, 120)
    assert code_of(data, 75) == b""


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("nvcc", ["nvcc12", "nvcc13"])
def test_trampolines_change_no_instruction_that_runs(nvcc, architecture):
    code = code_of((IMAGES / f"{nvcc}-plain.fatbin").read_bytes(), architecture)
    changed, patched = trampolines.add(code)
    assert patched.allocates and sorted(patched.places.values()) == [1, 2]
    before, after = Cubin(code), Cubin(changed)
    names = [before.string(before.names, section.name) for section in before.sections]
    texts = [at for at, name in enumerate(names) if name.startswith(b".text")]
    assert len(texts) == 2
    for at in texts:
        assert after.content(after.sections[at])[:-16] == before.content(before.sections[at])[:-16]
    assert stack_sizes(changed) == [size + trampolines.STACK_BYTES for size in stack_sizes(code)]


@pytest.mark.parametrize("architecture", [75, 80, 86, 90, 100, 120])
def test_the_runtime_fits_the_stack_that_trampolines_add(architecture):
    [needed] = stack_sizes(precompiled_runtime.cubin(architecture))
    assert 0 < needed <= trampolines.STACK_BYTES


def test_a_capsule_is_removed_only_from_the_end():
    code = bytearray((IMAGES / "nvcc13-blackwell.cubin").read_bytes())
    table, count = Cubin(code).header[6], len(Cubin(code).sections)
    struct.pack_into("<Q", code, table + 64 * (count - 1) + 8, 0)  # the last section's flags
    with pytest.raises(BadImage, match="not in the order"):
        trampolines.add(bytes(code))


def test_an_image_that_claims_to_be_huge_is_refused_unread():
    data = bytearray((IMAGES / "nvcc13-zstd.fatbin").read_bytes())
    at = 16
    while at < len(data):
        struct.pack_into("<Q", data, at + 56, 1 << 40)
        at += sum(struct.unpack_from("<IQ", data, at + 4))
    with pytest.raises(BadImage, match="larger than 512 MiB"):
        code_of(bytes(data))


@pytest.mark.parametrize(
    "path",
    sorted(
        [
            *IMAGES.glob("nvcc1?.cubin"),
            IMAGES / "nvcc13-blackwell.cubin",
            *IMAGES.glob("nvcc13*.fatbin"),
        ]
    ),
    ids=lambda path: path.name,
)
def test_a_damaged_image_is_refused_or_stays_a_cubin(path):
    whole, rng, refused = path.read_bytes(), random.Random(path.name), 0
    for _ in range(600):
        data = bytearray(whole[: rng.choice([len(whole)] * 9 + [rng.randrange(len(whole))])])
        for _ in range(rng.choice([1, 3, 30]) if data else 0):
            at = rng.choice([rng.randrange(len(data)), rng.randrange(min(len(data), 100))])
            data[at] = rng.choice([0, 0xFF, rng.randrange(256)])
        refused += 1
        with contextlib.suppress(BadImage):
            code = code_of(bytes(data))
            if code.startswith(b"\x7fELF") and (added := trampolines.add(code)):
                assert len(added[0]) < 50 * len(code)
                assert cubin.elf_size(lambda at, n, new=added[0]: new[at : at + n]) > len(code)
            refused -= 1
    assert 0 < refused < 600


def chosen(architecture, *entries):
    """Each entry is a kind, an architecture and flags. Returns the index of the one chosen."""
    body = b"".join(
        struct.pack("<H2xIQI8xI8xQ8xQ", kind, 64, 8, 0, its, flags, 0) + b"%-8d" % index
        for index, (kind, its, flags) in enumerate(entries)
    )
    code = code_of(struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body, architecture)
    return int(code) if code else None


def test_code_for_tegra_or_for_one_family_goes_nowhere_else():
    ptx, cubin, family = 1, 2, 0x200000
    assert [chosen(sm, (cubin, 86, 0), (cubin, 87, 0)) for sm in (86, 87, 89)] == [0, 1, 0]
    assert chosen(89, (ptx, 87, 0)) == 0
    both = (ptx, 90, 0), (ptx, 100, family)
    assert [chosen(sm, *both) for sm in (100, 103, 110, 120)] == [1, 1, 0, 0]
    assert chosen(120, (ptx, 100, family)) is None
