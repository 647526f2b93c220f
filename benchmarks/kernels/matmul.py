"""Triton's Hopper matmuls with a site that never fires: python benchmarks/run.py matmul"""

from __future__ import annotations

import importlib
import statistics
import sys
from collections.abc import Callable
from typing import Any

import harness
from harness import Result, require

import hostcall

SIZE = 8192
ROUNDS = 25
LAUNCHES = 10
CASES = (
    ("pipelined", "assert"),
    ("pipelined", "print"),
    ("pipelined", "check"),
    ("specialized", "assert"),
    ("specialized", "print"),
)

torch: Any = importlib.import_module("torch")


def loaded(name: str, site: str, a: Any, b: Any, c: Any) -> tuple[Callable[[], object], Any]:
    """A launch of a new copy of the kernel, and that copy. It is instrumented under a job."""
    kernels = importlib.reload(importlib.import_module("kernels.hopper_kernels"))
    c.zero_()
    tiles = ((a, [128, 64]), (b, [256, 64]), (c, [128, 256]))
    if name == "pipelined":
        describe = importlib.import_module("triton.tools.tensor_descriptor").TensorDescriptor
        operands = [describe.from_tensor(*tile) for tile in tiles]
    else:
        describe = importlib.import_module("triton.experimental.gluon.nvidia.hopper")
        layout = kernels.gl.NVMMASharedLayout.get_default_for
        operands = [
            describe.TensorDescriptor.from_tensor(x, shape, layout(shape, kernels.gl.float16))
            for x, shape in tiles[:2]
        ] + [c]
    kernel = getattr(kernels, name)[SIZE // 128, SIZE // 256]

    def launch() -> Any:
        return kernel(*operands, SIZE, site, num_warps=8, debug=True, sanitize_overflow=False)

    compiled = launch()
    require(torch.allclose(c, a @ b.T, rtol=0.01, atol=0.5), f"the product of {name} is wrong")
    return launch, compiled


def milliseconds(launch: Callable[[], object]) -> float:
    def launches() -> None:
        for _ in range(LAUNCHES):
            launch()

    return harness.kernel_ms(launches) / LAUNCHES


def both(theirs: Callable[[], object], ours: Callable[[], object]) -> tuple[float, float]:
    """Each goes first once, since the card's clock drifts as it warms."""
    first, second, third, fourth = map(milliseconds, (theirs, ours, ours, theirs))
    return (first + fourth) / 2, (second + third) / 2


def main() -> int:
    a, b, c = torch.randn(3, SIZE, SIZE, device="cuda", dtype=torch.float16)
    plain = [loaded(*case, a, b, c) for case in CASES]
    results = []
    with harness.own_daemon(), hostcall.attach("matmul") as job:
        for case, (theirs, their_kernel) in zip(CASES, plain, strict=True):
            ours, our_kernel = loaded(*case, a, b, c)
            instrumented = [
                job._device.driver.status(  # type: ignore[attr-defined]
                    "cuModuleGetGlobal_v2", bytearray(8), 0, kernel.module, b"__hostcall_sites"
                )
                == 0
                for kernel in (their_kernel, our_kernel)
            ]
            require(
                instrumented == [False, True], f"{case} is not instrumented, or its baseline is"
            )
            times = [both(theirs, ours) for _ in range(ROUNDS)]
            before, after = map(statistics.median, zip(*times, strict=True))
            change = statistics.median(second / first for first, second in times) - 1
            results.append(
                Result(
                    "{}, with {}".format(*case),
                    f"{before:.3f} ms, {their_kernel.n_regs} registers",
                    f"{after:.3f} ms, {our_kernel.n_regs} registers",
                    f"{change:+.1%}",
                    "+3%",
                    change <= 0.03,
                )
            )
    return harness.report(results, baseline="Triton's own")


if __name__ == "__main__":
    sys.exit(main())
