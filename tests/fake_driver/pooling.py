"""A pool that splits its segments as torch's does, and a `torch` with tensors and a `Module`, for
programs on the fake driver."""

POOL = """
import types
start()
MI = 1 << 20
allocator = library("libc10_cuda.so")
gaps = {}  # the size of each, by its segment and address
segments = {}
no_room = ctypes.CDLL(None)._ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE
def grow(size):
    return allocator.take(ctypes.c_size_t(size))
def release():
    for address, size in [*segments.items()]:
        if gaps.get((address, address)) == size:
            del gaps[address, address], segments[address]
            driver.cuMemFree_v2(ctypes.c_void_p(address))
class Tensor:
    is_cuda, grad_fn, address = True, None, None
    def __init__(self, size):
        self.size = size
        fitting = [place for place, room in gaps.items() if room >= size]
        if not fitting and (address := grow(size) or release() or grow(size)):
            gaps[address, address], segments[address], fitting = size, size, [(address, address)]
        call = no_room, ctypes.c_int64(size), 0, 0, 1
        if fitting:
            self.segment, self.address = place = min(fitting, key=gaps.get)
            if room := gaps.pop(place) - size:
                gaps[self.segment, self.address + size] = room
            call = allocator.reuse_tensor, ctypes.c_void_p(self.address), ctypes.c_int64(size)
        call[0](*call[1:])  # from one stack, as in torch
        if not fitting:
            raise RuntimeError("CUDA out of memory")
    def __del__(self):
        if self.address:
            allocator.drop_tensor(ctypes.c_void_p(self.address), ctypes.c_int64(self.size))
            gaps[self.segment, self.address] = self.size + gaps.pop((self.segment, self.address + self.size), 0)
    def untyped_storage(self): return self
    def data_ptr(self): return self.address
"""
MODULE = """
class Module:
    def __call__(self, *given): return self._call_impl(*given)
    def _call_impl(self, *given): return self.forward(*given)
    def cuda(self, sizes):
        self.weights = [Tensor(size) for size in sizes]
        return self
class Layer(Module):
    def __init__(self, size):
        self.weight = Tensor(size)
        self.bias = Tensor(512)
"""
TORCH = f"""
exec(compile({POOL!r}, "/env/site-packages/torch/_tensor.py", "exec"))
exec(compile({MODULE!r}, "/env/site-packages/torch/nn/modules/module.py", "exec"))
sys.modules["torch"] = types.SimpleNamespace(Tensor=Tensor)
class Model(Module):
    def forward(self, size, layers=6):
        saved = []
        for _ in range(layers):
            saved.append(Tensor(size))  # the layer
        return saved
model, kept = Model(), []
"""
