"""What the tests' Python programs use the fake driver with. It needs only the standard library."""

import contextlib
import ctypes
import os
from pathlib import Path

IMAGES = Path(__file__).resolve().parents[1] / "job" / "interposer" / "images"
SECOND = "_ZN4shop6secondIiEEvPPT_"

driver = ctypes.CDLL(os.environ.get("DRIVER_NAME", "libcuda.so.1"))


def get(name, *arguments):
    """For a function whose first argument points to its result."""
    result = ctypes.c_void_p()
    status = getattr(driver, name)(ctypes.byref(result), *arguments)
    assert not status, (name, status)
    return result


def start(device=0):
    assert not driver.cuInit(0)
    context = get("cuDevicePrimaryCtxRetain", device)
    driver.cuCtxSetCurrent(context)
    return context


def image(name="nvcc13-zstd.fatbin"):
    return (IMAGES / name).read_bytes()


def kernels(content=None):
    module = get("cuModuleLoadData", content or image())
    return [get("cuModuleGetFunction", module, name.encode()) for name in ("first", SECOND)]


def library_kernel():
    path = bytes(IMAGES / "nvcc13.cubin")
    library = get("cuLibraryLoadFromFile", path, None, None, 0, None, None, 0)
    return get("cuLibraryGetKernel", library, b"first")


def launch(kernel, script="", blocks=1, threads=1, stream=None, given=()):
    """`given` has a ctypes value for each of FAKE_PARAMETERS."""
    values = [*given, ctypes.c_char_p(script.encode())]
    arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    return driver.cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, None)


def graph_of(stream, *launches):
    """Each is a kernel and its script, and then its other arguments."""
    driver.cuStreamBeginCapture_v2(stream, 0)
    for kernel, script, *given in launches:
        launch(kernel, script, stream=stream, given=given)
    graph = ctypes.c_void_p()
    driver.cuStreamEndCapture(stream, ctypes.byref(graph))
    return get("cuGraphInstantiateWithFlags", graph, 0)


def wait():
    return driver.cuCtxSynchronize()


def library(name):
    """One of those in libraries.cpp."""
    found = ctypes.CDLL(name)
    found.take.restype = found.make_tensor.restype = ctypes.c_void_p
    return found


class Tensor:
    """A block of the fake torch's pool."""

    def __init__(self, size):
        self.size, self.pool = size, library("libc10_cuda.so")
        self.address = ctypes.c_void_p(self.pool.make_tensor(ctypes.c_int64(size)))
        if not self.address:
            raise MemoryError

    def __del__(self):
        if self.address:
            self.pool.drop_tensor(self.address, ctypes.c_int64(self.size))


def companion(of=None):
    """Its pid, or None outside `hostcall run`."""
    pid = of or os.getpid()
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            name, words = (Path(path, file).read_bytes() for file in ("comm", "cmdline"))
            has_name = name.startswith((b"hc-for-", b"hostcall-spare"))
            is_starting = not has_name and words.endswith(b"interposer.companion\0%d\0" % pid)
            if is_starting or (words and name == b"hc-for-%d\n" % pid):
                return int(path.name)
    return None


def signal_companion(number):
    if pid := companion():
        os.kill(pid, number)
