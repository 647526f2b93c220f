"""Its argument names a function. Each but `healthy` raises."""

import multiprocessing
import sys

SOURCE = "__global__ void nothing() {}"
ROWS = 70_000


def cupy():
    import cupy

    cupy.RawKernel(f'extern "C" {SOURCE}', "nothing")((1, ROWS), (32,), ())  # cupy launches


def torch():
    import torch

    torch.zeros(1, device="cuda")
    torch.cuda._compile_kernel(SOURCE, "nothing")((1, ROWS, 1), (32, 1, 1), [])  # torch launches


def numba():
    import numpy

    numpy.row_stack = numpy.vstack  # numba-cuda 0.30 needs it, and numpy 2.5 has dropped it
    from numba import cuda

    @cuda.jit
    def nothing():
        pass

    nothing[(1, ROWS), 32]()  # numba launches


def triton():
    import torch
    from tuned_kernels import double

    ones = torch.ones(128, device="cuda")
    double.fn[(1, ROWS)](ones, ones, COUNT=128)  # triton launches


def use_cupy(_):
    return int(sys.modules["cupy"].arange(3).sum())


def fork_cupy():
    import cupy

    cupy.cuda.runtime.getDeviceCount()  # fork_cupy starts
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map_async(use_cupy, range(2)).get(60)


def use_torch():
    sys.modules["torch"].ones(3, device="cuda")


def fork_torch():
    import torch

    torch.ones(3, device="cuda")  # fork_torch starts
    (child := multiprocessing.get_context("fork").Process(target=use_torch)).start()
    child.join()
    sys.exit(child.exitcode)


def healthy():
    import torch
    from tuned_kernels import double

    torch.backends.cudnn.benchmark = True
    model = torch.nn.Conv2d(3, 8, 3).cuda()
    pictures = torch.utils.data.TensorDataset(torch.rand(8, 3, 32, 32))
    options = {"num_workers": 2, "pin_memory": True, "multiprocessing_context": "fork"}
    for (batch,) in torch.utils.data.DataLoader(pictures, 4, **options):
        model(batch.cuda()).sum().backward()
    double[(1,)](*torch.ones(2, 128, device="cuda"), COUNT=128)
    torch.cuda.synchronize()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
