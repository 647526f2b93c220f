"""A program that any version can run. It waits for a line when half of its output is stored."""

import sys
import warnings

import hostcall

SOURCE = r"""#include <hostcall.cuh>
__global__ void work(int from) {
  int n = from + blockIdx.x * blockDim.x + threadIdx.x;
  printf("%d\n", n);
  void* volatile block = malloc(24);
  if (n % 1000) free(block);
  if (n % 5000 == 0) HC_CHECK(hc::call<int>("twice", n).value != 2 * n, "planted");
}"""

warnings.simplefilter("ignore", hostcall.HostcallWarning)
with hostcall.attach(ring_bytes=64 << 10, patience=60.0) as job:
    job.function("int32(int32)", name="twice")(lambda n: 2 * n)
    work = job.compile(SOURCE, filename="peer.cu")["work"]
    work((50,), (100,), (0,))
    job.mark("half")
    assert [leak.blocks for leak in job.leaks()] == [5]
    print("half", job.id, file=sys.stderr, flush=True)
    sys.stdin.readline()

    work((50,), (100,), (5000,))  # more than the rings hold
    print("launched", job.id, file=sys.stderr, flush=True)
    assert [group.count for group in job.errors()] == [2]
    assert [row.mallocs for row in job.allocs()] == [10_000]
