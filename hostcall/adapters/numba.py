"""Numba, as numba-cuda has it. Its link-time optimization leaves no PTX in the binary, but every
kernel's PTX is made anyway, so one that has something to serve is linked again from that."""

from __future__ import annotations

import importlib
from typing import Any

from hostcall.adapters import common

_NAME = "Numba"


def adapt(_: Any) -> None:
    codegen, dispatcher, driver = (
        importlib.import_module(f"numba.cuda.{name}")
        for name in ("codegen", "dispatcher", "cudadrv.driver")
    )
    if not hasattr(codegen.CUDACodeLibrary, "get_asm_strs"):
        raise TypeError("it needs numba-cuda 0.30 or later")
    replace_load = common.wrap(codegen.CUDACodeLibrary, "get_cufunc")
    replace_compile = common.wrap(dispatcher, "compile_cuda", ("debug", "lineinfo"))
    waits = [
        common.wrap(driver.Context, "synchronize"),
        common.wrap(driver.Stream, "synchronize"),
        common.wrap(driver.Event, "synchronize"),
        common.wrap(driver, "device_to_host"),
    ]

    @replace_compile
    def compile(original: Any, *arguments: Any, **keywords: Any) -> Any:
        return original(*arguments, **keywords | {"lineinfo": not keywords.get("debug")})

    @replace_load
    def load(original: Any, library: Any) -> Any:
        device, anchors = None, list[str]()
        with common.attempt(_NAME, "a kernel"):
            if (
                library._cufunc_cache
                and codegen.devices.get_context().device.id in library._cufunc_cache
            ):
                device = None  # as at every launch
            elif (texts := _ptx_of(library)) and (on := common.device()):
                binary, anchors = instrumented(driver, library, texts, library._ensure_cc(None))
                # In place of the method, whose result would be pickled into Numba's cache.
                library.get_cubin, device = lambda cc=None: binary, on
        if not device:
            return original(library)
        try:
            function = original(library)
        finally:
            del library.get_cubin
        with common.attempt(_NAME, "a kernel"):
            module = device.driver.get("cuLibraryGetModule", int(function.module.handle))
            common.adopt(_NAME, device, module, anchors)
        return function

    for wait in waits:
        wait(common.after_synchronize)


def _ptx_of(library: Any) -> list[str]:
    """Nothing, if there is nothing to serve."""
    whole = library._lto and library._linking_files  # with the C++ that it calls
    texts = [library.get_lto_ptx().rstrip("\0")] if whole else library.get_asm_strs()
    return list(texts) if common.to_serve(_NAME, "".join(texts)) else []


def instrumented(driver: Any, library: Any, texts: list[str], cc: Any) -> tuple[Any, list[str]]:
    """Its binary, and the anchors of the units in it."""
    from hostcall.backends import linker, nvrtc
    from hostcall.instrument import redirect, registers, splice

    most = library._max_registers
    files = [] if library._lto else list(library._linking_files)
    if len(texts) == 1 and not files and not library.needs_cudadevrt:
        options = ["-lineinfo", *([f"-maxrregcount={most}"] if most else [])]
        return driver.ObjectCode.from_cubin(linker.load(texts[0], options, {})), []

    theirs, anchors = driver._Linker(max_registers=most, cc=cc, lto=False), []
    for number, text in enumerate(texts):
        if passed := redirect.instrument(text, {}, relocatable=True):
            runtime = nvrtc.runtime_ptx(linker.architecture_of(text))
            text = splice.splice(passed, runtime, f"_{number}", min(most or 255, registers.FREE))
            anchors.append(splice.anchor(f"_{number}"))
        theirs.add_ptx(text.encode())
    for file in files:
        theirs.add_file_guess_ext(file)
    if library.needs_cudadevrt:
        libs = importlib.import_module("numba.cuda.cudadrv.libs")
        theirs.add_file_guess_ext(libs.get_cudalib("cudadevrt", static=True))
    return theirs.complete(), anchors
