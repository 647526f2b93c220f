"""launching.py cupy|torch|extension: launches `uses` of kernels.h, as main.cu does."""

import ctypes
import sys
from pathlib import Path

import hostcall

HERE = Path(__file__).parent
SOURCE = f'#include "{HERE}/kernels.h"\n'

if sys.argv[1] == "cupy":
    import cupy

    out = cupy.zeros(34, "i")
    kernel = cupy.RawKernel(SOURCE, "uses", (f"-I{hostcall.get_include()}",))
    kernel((1,), (32,), (out, cupy.int32(30)))
else:
    import torch
    from torch.utils import cpp_extension

    out = torch.zeros(34, dtype=torch.int32, device="cuda")
    included = [hostcall.get_include()]
    if sys.argv[1] == "torch":
        source = (HERE / "kernels.h").read_text()
        kernel = torch.cuda._compile_kernel(source, "uses", cuda_include_dirs=included)
        kernel((1, 1, 1), (32, 1, 1), [out, 30])
    else:
        file = Path("extension.cu")
        file.write_text(SOURCE + 'extern "C" void launch(int* p) { uses<<<1, 32>>>(p, 30); }')
        cpp_extension.load(
            "uses", [str(file)], extra_include_paths=included, is_python_module=False
        )
        ctypes.CDLL(next(iter(torch.ops.loaded_libraries))).launch(ctypes.c_void_p(out.data_ptr()))
print(*out.tolist()[31:])
