import sys
import threading

import torch
import torch._inductor.config

STATIC = "static" in sys.argv


@torch.compile(options={"use_static_cuda_launcher": True} if STATIC else None)
def look_up(table, indices):
    return table[indices] * 2


def main():
    table, indices = torch.ones(100, device="cuda"), torch.arange(512, device="cuda") % 100
    indices[: int(sys.argv[1]) * 100 : 100] = 100
    try:
        print(look_up(table, indices).sum().item())
    except RuntimeError as error:
        print(str(error).splitlines()[0])


if STATIC:
    (thread := threading.Thread(target=main)).start()
    thread.join()
else:
    main()
