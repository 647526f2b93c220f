"""What is made of a library's images, and kept of that in the cache."""

import shutil

import pytest

from fake_driver.paths import IMAGES
from hostcall.instrument import fatbin, trampolines
from hostcall.interposer.companion import preparing
from support import needs, plainly


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTCALL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(preparing, "_LEAST_CACHED_BYTES", 1)
    return tmp_path / "cache"


def stored(path, architecture=90):
    data = (IMAGES / path).read_bytes()
    return fatbin.find(lambda at, size: data[at : at + size], 0, architecture)


@pytest.mark.parametrize("packing", ["lz4", "zstd"])
@pytest.mark.parametrize("nvcc", ["nvcc12", "nvcc13"])
def test_a_later_run_gets_the_same_without_unpacking(nvcc, packing):
    first, later = (stored(f"{nvcc}-{packing}.fatbin") for _ in range(2))
    made = preparing.prepared(first, is_librarys=True)
    assert (fatbin.code_in(made.image, 90), made.patched) == trampolines.add(first.code)
    assert len(made.image) < len(first.code)
    assert preparing.prepared(later, is_librarys=True) == made and "code" not in vars(later)
    assert preparing.prepared(stored(f"{nvcc}-{packing}.fatbin", 80), True).patched != made.patched


def test_the_users_own_images_stay_out_of_the_cache(cache):
    own = stored("nvcc13-zstd.fatbin")
    assert preparing.prepared(own, is_librarys=False).image == trampolines.add(own.code)[0]
    assert not cache.exists()


def test_a_cache_that_is_damaged_or_cannot_be_written_changes_nothing(cache, monkeypatch):
    made = preparing.prepared(stored("nvcc13-zstd.fatbin"), True)
    [kept] = cache.glob("*.image")
    kept.write_bytes(kept.read_bytes()[:-1])
    assert preparing.prepared(stored("nvcc13-zstd.fatbin"), True) == made
    monkeypatch.setenv("HOSTCALL_CACHE", "/dev/null/cache")
    assert preparing.prepared(stored("nvcc13-zstd.fatbin"), True) == made


def test_a_cubin_that_has_lost_its_capsule_comes_with_no_fatbin(tmp_path):
    needs(shutil.which("nvcc"), "nvcc")
    flags = "-arch=sm_100", "-fatbin", "-Xfatbin=-compress-all"
    plainly("nvcc", *flags, IMAGES / "kernels.cu", "-o", path := tmp_path / "kernels.fatbin")
    wanted = trampolines.add(stored(path, 100).code)[0]
    assert [preparing.prepared(stored(path, 100), True).image for _ in range(2)] == [wanted] * 2
