"""A training loop for torchrun, in which one rank goes wrong at a step: BACKEND TROUBLE RANK."""

import datetime
import os
import signal
import sys
import time

backend, trouble, odd = sys.argv[1:]
rank = int(os.environ["RANK"])
is_odd = rank == int(odd)
# NCCL takes one rank for each GPU of a host, so each rank names a host of its own.
os.environ |= {"NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"}
os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "500"

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

STEP, BATCH = 6, 4
PAUSE = {"checkpoint": 20, "pause_and_error": 5}.get(trouble)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 12 * BATCH

    def __getitem__(self, index):
        if is_odd and index == STEP * BATCH and trouble in ("loader", "worker"):
            time.sleep(90)  # the data set
        return torch.full((64,), float(index))


def go_wrong():
    if trouble == "kernel":
        torch.cuda._sleep(60 * 10**9)  # the kernel
    elif trouble == "computes":
        sum(range(10**10))  # the work
    elif trouble == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif PAUSE:
        time.sleep(PAUSE)


device = torch.device("cuda", 0)
torch.cuda.set_device(device)
dist.init_process_group(backend, timeout=datetime.timedelta(seconds=60))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 8).to(device))
loader = torch.utils.data.DataLoader(Samples(), BATCH, num_workers=2 * (trouble == "worker"))
for step, batch in enumerate(loader):  # the loader
    if step == STEP - 2:
        # Only now, since starting can be slow.
        timeout = datetime.timedelta(seconds=60 if PAUSE else 9)
        dist.distributed_c10d._set_pg_timeout(timeout)
        print("ready", flush=True)
    if is_odd and step == STEP:
        go_wrong()
    if is_odd and step == STEP + 1 and trouble in ("raises", "pause_and_error"):
        raise ValueError("a bad batch")  # the error
    loss = model(batch.to(device)).mean()
    loss.backward()  # the gradients
    if not (is_odd and step == STEP and trouble == "skips"):
        dist.all_reduce(loss.detach())  # the loss
    loss.item()
dist.destroy_process_group()
