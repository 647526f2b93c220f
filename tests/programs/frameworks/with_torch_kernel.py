import os

import torch

SOURCE = r"""
__global__ void ranked(const float* x, int rank) {
  printf("rank %d has %g\n", rank, x[threadIdx.x]);
}
"""

kernel = torch.cuda._compile_kernel(SOURCE, "ranked")
kernel((1, 1, 1), (2, 1, 1), [torch.arange(2.0, device="cuda"), int(os.environ.get("RANK", 0))])
torch.cuda.synchronize()
os.write(1, b"after\n")
