"""Healthy torch programs that try what may fail, or that a stray call of the driver would spoil."""

import sys
import threading
import time

import torch


def triton_autotuner():
    from tuned_kernels import double, multiply

    a, b = (torch.randn(512, 512, device="cuda", dtype=torch.float16) for _ in range(2))
    product = torch.empty(512, 512, device="cuda")
    multiply[lambda chosen: (512 // chosen["TILE"],) * 2](a, b, product, 512)
    torch.testing.assert_close(product, a.float() @ b.float(), atol=0.1, rtol=0.01)
    doubled = torch.empty_like(product)
    double[(64,)](product, doubled, 4096)
    assert torch.equal(doubled, product * 2)
    assert multiply.best_config.kwargs["TILE"] == 32 and double.best_config.num_warps == 4


def cudnn_benchmark():
    torch.backends.cudnn.benchmark = True
    for kernel, dtype in ((3, torch.float32), (5, torch.float16)):
        layer = torch.nn.Conv2d(16, 32, kernel, device="cuda", dtype=dtype)
        for side in (17, 64):
            images = torch.randn(8, 16, side, side, device="cuda", dtype=dtype, requires_grad=True)
            layer(images).float().mean().backward()
            assert images.grad.isfinite().all()


def max_autotune():
    def layer(a, b):
        return (a @ b).relu()

    a, b = (torch.randn(64, 64, device="cuda", dtype=torch.float16) for _ in range(2))
    compiled = torch.compile(layer, mode="max-autotune")
    for _ in range(4):  # the later ones replay a graph
        torch.testing.assert_close(compiled(a, b), layer(a, b), atol=0.1, rtol=0.01)


def capture_beside_a_thread():
    ours, theirs = (torch.zeros(8, device="cuda").add_(1) for _ in range(2))
    stream, has_begun, is_done = torch.cuda.Stream(), threading.Event(), threading.Event()
    torch.cuda.synchronize()

    def keep_launching():
        with torch.cuda.stream(stream):
            while not is_done.wait(0.0002):
                theirs.add_(1)
                has_begun.set()

    (other := threading.Thread(target=keep_launching, daemon=True)).start()
    assert has_begun.wait(60)
    for _ in range(5):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="global"):
            for _ in range(10):
                ours.add_(torch.ones_like(ours))
                time.sleep(0.002)
        graph.replay()
        torch.cuda.synchronize()
    is_done.set()
    other.join()
    assert ours.tolist() == [51] * 8


def profiler():
    layer, batch = torch.nn.Linear(64, 64, device="cuda"), torch.randn(8, 64, device="cuda")
    with torch.profiler.profile(profile_memory=True, with_stack=True) as profile:
        for _ in range(20):
            layer(batch).sigmoid().sum().backward()
        torch.cuda.synchronize()
    events = profile.events()
    kernels = [each.name for each in events if each.device_type == torch.autograd.DeviceType.CUDA]
    assert any("sigmoid" in name for name in kernels), kernels
    assert any(each.device_memory_usage > 0 for each in events)


globals()[sys.argv[1]]()
torch.cuda.synchronize()
print("done")
