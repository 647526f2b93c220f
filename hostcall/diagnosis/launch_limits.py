"""Which limit a launch has exceeded. The driver's own status is the same for most of them."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from hostcall.facts.driver_calls import AskedLaunch, Limits, Sizes

_WARP = 32
_PORTABLE_CLUSTER, _LARGEST_CLUSTER = 8, 16  # blocks


class Excess(NamedTuple):
    """One thing that is wrong with a launch."""

    of: Literal["grid", "block", "shared", "cluster", "residence"]
    said: str  # what was asked for, and the limit
    remedy: str


def excesses(asked: AskedLaunch, limits: Limits | None) -> list[Excess]:
    """The plainest first. There may be none, since the driver has other reasons too."""
    checks = (_empty, _grid, _block, _shared, _cluster, _residence)
    return [excess for check in checks for excess in check(asked, limits or Limits())]


def sizes_text(sizes: Sizes) -> str:
    return "x".join(map(str, sizes))


def _empty(asked: AskedLaunch, _: Limits) -> Iterator[Excess]:
    remedy = "skip the launch when there is no work, and round up when you divide for a size"
    for name, sizes in (("gridDim", asked.grid), ("blockDim", asked.block)):
        for axis, size in zip("xyz", sizes, strict=True):
            if not size:
                yield Excess("grid", f"{name}.{axis} is 0, and must be at least 1", remedy)


def _over(name: str, sizes: Sizes, most: Sizes) -> Iterator[tuple[str, str]]:
    for axis, size, limit in zip("xyz", sizes, most, strict=True):
        if size > limit > 0:
            yield axis, f"{name}.{axis} is {size:,}, and the limit is {limit:,}"


def _grid(asked: AskedLaunch, limits: Limits) -> Iterator[Excess]:
    for axis, said in _over("gridDim", asked.grid, limits.grid):
        remedy = (
            f"put the long axis in x, which takes {limits.grid[0]:,} blocks, or loop in the kernel"
        )
        if axis == "x":
            remedy = "see whether a negative number has become the size, or loop in the kernel"
        yield Excess("grid", said, remedy)


def _block(asked: AskedLaunch, limits: Limits) -> Iterator[Excess]:
    threads, most = math.prod(asked.block), limits.kernel_threads
    has = f"a block has {threads:,} threads"
    if threads > limits.threads > 0:
        shape = f" ({sizes_text(asked.block)})" * (threads != asked.block[0])
        remedy = f"use blocks of at most {most or limits.threads:,} threads, and more of them"
        yield Excess("block", f"{has}{shape}, and the limit is {limits.threads:,}", remedy)
    elif threads > most > 0 and most >= _threads_by_registers(limits) > 0:
        each = limits.kernel_registers
        yield Excess(
            "block",
            f"{has} of {each} registers each, {threads * each:,} in all, and the limit of "
            f"{limits.registers:,} registers has room for {most:,} such threads",
            f"use blocks of at most {most:,} threads, or give the kernel "
            f"__launch_bounds__({threads}) so that it is compiled with fewer registers",
        )
    elif threads > most > 0:
        yield Excess(
            "block",
            f"{has}, and the kernel's launch bounds set a limit of {most:,}",
            f"use blocks of at most {most:,} threads, or raise the kernel's __launch_bounds__",
        )
    else:
        for axis, said in _over("blockDim", asked.block, limits.block):
            yield Excess("block", said, f"make the block shorter in {axis}, and longer in x")


def _threads_by_registers(limits: Limits) -> int:
    """A thread gets registers in eights, and a warp all of its own from one quarter of them."""
    for_warp = -(-limits.kernel_registers // 8) * 8 * _WARP
    return for_warp and limits.registers // 4 // for_warp * 4 * _WARP


def _shared(asked: AskedLaunch, limits: Limits) -> Iterator[Excess]:
    dynamic, static = asked.shared_bytes, limits.kernel_static_bytes
    asks = f"a block asks for {dynamic:,} bytes of dynamic shared memory"
    asks += f" beside {static:,} of static" * bool(static)
    if dynamic + static > limits.shared_bytes > 0:
        yield Excess(
            "shared",
            f"{asks}, and this GPU's limit is {limits.shared_bytes:,}",
            "use smaller tiles or fewer stages, or keep some of that in global memory",
        )
    elif limits.kernel_dynamic_bytes is not None and dynamic > limits.kernel_dynamic_bytes:
        yield Excess(
            "shared",
            f"{asks}, and the kernel's limit is {limits.kernel_dynamic_bytes:,} until it opts in "
            "to more",
            "before the launch, call cudaFuncSetAttribute(kernel, "
            f"cudaFuncAttributeMaxDynamicSharedMemorySize, {dynamic}), or in CuPy set the "
            "kernel's max_dynamic_shared_size_bytes",
        )


def _cluster(asked: AskedLaunch, limits: Limits) -> Iterator[Excess]:
    compiled = limits.kernel_cluster if all(limits.kernel_cluster) else None
    if not (cluster := asked.cluster or compiled) or not all(cluster):
        return
    if compiled and cluster != compiled:
        yield Excess(
            "cluster",
            f"a cluster is {sizes_text(cluster)} blocks, and the kernel was compiled for "
            f"{sizes_text(compiled)}",
            "leave the cluster's size out of the launch, or change the kernel's __cluster_dims__",
        )
    most = _LARGEST_CLUSTER if limits.allows_large_clusters else _PORTABLE_CLUSTER
    if (blocks := math.prod(cluster)) > most:
        remedy = f"use clusters of at most {most} blocks"
        if blocks <= _LARGEST_CLUSTER:
            remedy += ", or set cudaFuncAttributeNonPortableClusterSizeAllowed for the kernel"
        yield Excess("cluster", f"a cluster has {blocks:,} blocks, and the limit is {most}", remedy)
    for axis, size, step in zip("xyz", asked.grid, cluster, strict=True):
        if size % step:
            said = f"gridDim.{axis} is {size:,}, and must be a multiple of the cluster's {step:,}"
            yield Excess("cluster", said, "round the grid up to whole clusters")


def _residence(asked: AskedLaunch, limits: Limits) -> Iterator[Excess]:
    if asked.is_cooperative and (blocks := math.prod(asked.grid)) > limits.resident_blocks > 0:
        yield Excess(
            "residence",
            f"a cooperative launch has {blocks:,} blocks, and the limit is the "
            f"{limits.resident_blocks:,} that this GPU can run at once",
            "size the grid with cudaOccupancyMaxActiveBlocksPerMultiprocessor, and loop in the "
            "kernel",
        )
