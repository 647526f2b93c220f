"""Summaries of a launch's memory, against numpy's own answers."""

import numpy as np
import pytest

from hostcall.errors import HostcallError
from hostcall.facts.contents import Bounds
from hostcall.postmortem.rerun.plan import Reading
from hostcall.postmortem.rerun.summaries import summarize
from hostcall.postmortem.views import View


def view_of(array, base, dtype=None):
    start = array.ctypes.data - base.ctypes.data
    strides = tuple(step // array.itemsize for step in array.strides)
    return View(start, dtype or array.dtype.name, array.shape, strides)


def summary(view, base, **how):
    data = base.tobytes()
    return summarize(Reading(view, **how), lambda span: bytearray(data[span.start : span.stop]))


def random_view(seed, dtype):
    chance = np.random.default_rng(seed)
    base = chance.integers(0, 120, chance.integers(1, 6, chance.integers(1, 5))).astype(dtype)
    parts = [slice(chance.integers(size), None, chance.integers(1, 3)) for size in base.shape]
    return base[tuple(parts)].transpose(chance.permutation(base.ndim)), base


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float16", "float32", "float64"])
def test_places_are_those_of_the_users_own_view(dtype):
    for seed in range(100):
        array, base = random_view(seed, dtype)
        found = summary(view_of(array, base), base, has_shape=True)
        assert (found.shape, found.min, found.max) == ([*array.shape], array.min(), array.max())
        assert found.max_at == [*np.unravel_index(array.argmax(), array.shape)]


def test_a_simplified_view_has_the_same_elements_once():
    for seed in range(300):
        array, base = random_view(seed, "int64")
        base.flat = np.arange(base.size)
        simple = view_of(np.broadcast_to(array, (3, *array.shape)), base).simplified()
        strides = [8 * step for step in simple.strides]
        elements = np.ndarray(simple.shape, "int64", base, simple.address, strides)
        assert elements.ravel().tolist() == sorted(array.flat)
        assert simple == view_of(array.T, base).simplified()


def test_nan_and_inf_are_counted_and_are_neither_least_nor_greatest():
    values = np.array([1.5, -np.inf, np.nan, -3, np.nan], "float32")
    halves = (values.view("uint32") >> 16).astype("uint16")
    found = summary(view_of(halves, halves, "bfloat16"), halves)
    assert (found.min, found.min_at, found.max, found.shape) == (-3, [3], 1.5, None)
    assert (found.nan, found.nan_at, found.inf, found.inf_at) == (2, [2], 1, [1])
    assert summary(View.flat(8, "float32", 1), values).min is None


@pytest.mark.parametrize(
    ("values", "bounds", "outliers"),
    [
        ([3, -100, 10, 0, -1], Bounds("label", 0, 9, -100), (2, 10, [2], (0, 3))),
        ([0.25, np.nan, 1.0], Bounds("probability", 0, 1), (1, "nan", [1], (0.25, 1.0))),
        (np.array([7, 200], "uint8"), Bounds("label", 0, 99, -100), (1, 200, [1], (7, 7))),
        (np.array([7, 200], "uint8"), Bounds("label", 0, 999, -100), None),
    ],
)
def test_outliers(values, bounds, outliers):
    array = np.array(values)
    found = summary(view_of(array, array), array, bounds=bounds).outliers
    assert (found and (found.count, found.value, found.at, found.others)) == outliers


def test_only_the_start_of_a_large_one_is_read():
    array = np.zeros((5, 1 << 20), "float32")
    array[3, 9], array[4, 0] = 1, 2
    found = summary(view_of(array, array), array, has_shape=True)
    assert (found.extent, found.count, found.max, found.max_at) == ("start", 4 << 20, 1, [3, 9])


@pytest.mark.parametrize("dtype", ["int64", "int32", "float32"])
def test_a_type_that_nothing_tells_is_guessed(dtype):
    array = np.random.default_rng(0).normal(0, 1000, 256).astype(dtype)
    found = summary(View.flat(0, None, array.nbytes), array)
    assert (found.dtype, found.is_guess, found.max) == (dtype, True, pytest.approx(array.max()))


def test_random_bytes_get_no_guess():
    array = np.random.default_rng(0).integers(0, 256, 4096, "uint8")
    with pytest.raises(HostcallError, match="type is not known"):
        summary(View.flat(0, None, 4096), array)
