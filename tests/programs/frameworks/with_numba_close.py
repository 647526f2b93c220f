import numpy
from cuda.bindings import driver
from numba import cuda

numpy.row_stack = numpy.vstack  # numba-cuda 0.30 needs it, and numpy 2.5 has dropped it

for round in range(2):

    @cuda.jit
    def say(n):
        print("round", n)

    say[1, 1](round)
    cuda.synchronize()
    cuda.close()
    print("closed", int(driver.cuCtxGetCurrent()[1]), flush=True)
    driver.cuDevicePrimaryCtxRetain(0)  # which makes the next context
