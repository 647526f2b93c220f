"""Storing what the interposer tells of failed calls, with the limits that a refused launch had."""

import math
from typing import cast

import msgspec

from hostcall import _native
from hostcall.driver import Argument, Driver
from hostcall.facts.driver_calls import (
    AskedLaunch,
    CallEvent,
    CallFailed,
    Limits,
    Raised,
    Sizes,
    stacks_of,
)
from hostcall.interposer.companion.context_job import ContextJob
from hostcall.interposer.companion.images import Images

_decode = msgspec.json.Decoder(CallEvent).decode


def store(text: bytes, function: int, job: ContextJob, images: Images) -> None:
    """`function` is the kernel of a launch."""
    event, link, collector = _decode(text), job.core.link, job.core.collector
    job.frames.add(stacks_of(event))
    is_awaited = isinstance(event, Raised)  # by pytest, which asks for errors at once
    if isinstance(event, CallFailed):
        if event.status == _native.CUDA_ERROR_NO_BINARY_FOR_GPU:
            event.built_for = images.unfit_targets
        if event.spans:
            from hostcall.interposer.companion import refused_copies  # which few programs need

            event.misfit, event.spans = refused_copies.misfit_of(event.spans, job), []
        if event.launch:
            is_awaited = True
            event.limits = _limits(job.driver, job.device.index, function, event.launch)
    link.notes.write(event)
    if is_awaited and not collector.daemon_stalled:
        collector.daemon_stalled = not link.wait_until_stored(math.inf)


def _limits(driver: Driver, device: int, function: int, asked: AskedLaunch) -> Limits:
    def ask(name: str, *arguments: Argument) -> int | None:
        result = bytearray(8)
        return None if driver.status(name, result, *arguments) else int.from_bytes(result, "little")

    if not ask("cuFuncGetModule", function):  # it is a library's kernel, for any context
        function = ask("cuKernelGetFunction", function) or 0

    def of_gpu(attribute: int) -> int:
        return ask("cuDeviceGetAttribute", attribute, device) or 0

    def of_kernel(attribute: int) -> int | None:
        return ask("cuFuncGetAttribute", attribute, function) if function else None

    def axes(first: int, is_kernels: bool = False) -> Sizes:
        attributes = range(first, first + 3)
        return cast(
            "Sizes", tuple((of_kernel if is_kernels else of_gpu)(a) or 0 for a in attributes)
        )

    limits = Limits(
        grid=axes(_native.CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X),
        block=axes(_native.CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X),
        threads=of_gpu(_native.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
        registers=of_gpu(_native.CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK),
        shared_bytes=of_gpu(_native.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        kernel_threads=of_kernel(_native.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) or 0,
        kernel_registers=of_kernel(_native.CU_FUNC_ATTRIBUTE_NUM_REGS) or 0,
        kernel_static_bytes=of_kernel(_native.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) or 0,
        kernel_dynamic_bytes=of_kernel(_native.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES),
        kernel_cluster=axes(_native.CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, is_kernels=True),
        allows_large_clusters=bool(
            of_kernel(_native.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)
        ),
    )
    if asked.is_cooperative and 0 < (threads := math.prod(asked.block)) <= limits.kernel_threads:
        name = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        each = ask(name, function, threads, asked.shared_bytes) or 0
        limits.resident_blocks = each * of_gpu(_native.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    return limits
