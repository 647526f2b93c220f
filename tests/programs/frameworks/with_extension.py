"""A torch extension, which PYTORCH_NVCC has built."""

import ctypes
import sys

import torch
from torch.utils import cpp_extension

cpp_extension.load("extension", [sys.argv[1]], is_python_module=False)
torch.zeros(1, device="cuda")
library = next(iter(torch.ops.loaded_libraries))
ctypes.CDLL(library).launch()
torch.cuda.synchronize()
print("after", flush=True)
