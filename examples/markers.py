"""Three blocks wait for one that is late, and `where` shows which."""

import time

import numpy as np

import hostcall
from hostcall_client import Client

SOURCE = r"""
#include <hostcall.cuh>

__global__ void pipeline(volatile int* go) {
  if (blockIdx.x == 2) hc::mark("produce", 41);
  else hc::mark("wait_full", 42);
  for (int naps = 0; !*go && naps < 100000; naps++) __nanosleep(100000);
}
"""

with hostcall.attach("markers") as job, Client() as client:
    go = job.shared(1, np.int32)
    job.compile(SOURCE)["pipeline"]((4,), (1,), (go,))
    for _ in range(100):
        time.sleep(0.1)
        rows = client.where(job.id)
        if sum(row.warps for row in rows if row.marker != "?") == 4:
            break
    go[0] = 1
    for row in rows:
        print(row.warps, "at", row.marker, row.value)
