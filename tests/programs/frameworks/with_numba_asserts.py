"""with_numba_asserts.py VALUE: a kernel that asserts and raises, with no debug=True."""

import sys

import numpy

numpy.row_stack = numpy.vstack  # which numba-cuda 0.30 needs, and numpy 2.5 lacks
from numba import cuda  # noqa: E402


@cuda.jit(cache=True)
def invert(x):
    i = cuda.grid(1)
    assert x[i] != 0, "cannot invert zero"
    if x[i] < 0:
        raise ValueError("below zero")
    x[i] = 1 / x[i]


values = numpy.full(32, 4.0)
values[11] = float(sys.argv[1])
on_device = cuda.to_device(values)
invert[1, 32](on_device)
print(on_device.copy_to_host()[0])
