import cupy
from cupyx import jit

# CuPy 14.2 cannot translate an assert without this.
jit._internal_types.Data.__radd__ = lambda data, text: text + data.code


@jit.rawkernel()
def positive(x):
    assert x[jit.threadIdx.x] > 0


positive((1,), (8,), (cupy.arange(8) - 2,))
try:
    cupy.cuda.Device().synchronize()
except cupy.cuda.runtime.CUDARuntimeError as error:
    print(error)
