"""Numba, as numba-cuda has it. Its link-time optimization leaves no PTX in the binary, but every
kernel's PTX is made anyway, so one that prints or allocates is linked again from that."""

from __future__ import annotations

import importlib
import linecache
from typing import Any

from hostcall.adapters import connecting, images, numba_lines, patching, recompiling
from hostcall.core.attempt import attempt
from hostcall.core.run_settings import requested
from hostcall.source_files import python_files
from hostcall.wire.jobs import runs

_NAME = "Numba"


def adapt(_: Any) -> None:
    codegen, dispatcher, driver = (
        importlib.import_module(f"numba.cuda.{name}")
        for name in ("codegen", "dispatcher", "cudadrv.driver")
    )
    if not hasattr(codegen.CUDACodeLibrary, "get_asm_strs"):
        raise TypeError("it needs numba-cuda 0.30 or later")
    replace_load = patching.wrap(codegen.CUDACodeLibrary, "get_cufunc")
    replace_compile = patching.wrap(dispatcher._Kernel, "__init__", ("debug", "lineinfo"))
    replace_add = patching.wrap(dispatcher.CUDADispatcher, "add_overload")
    replace_reset = patching.wrap(driver.Device, "reset")
    waits = [
        patching.wrap(driver.Context, "synchronize"),
        patching.wrap(driver.Stream, "synchronize"),
        patching.wrap(driver.Event, "synchronize"),
        patching.wrap(driver, "device_to_host"),
    ]

    @replace_compile
    def compile(original: Any, kernel: Any, *arguments: Any, **keywords: Any) -> None:
        """Again with line numbers, if they are of use. They can break a link with other code."""
        original(kernel, *arguments, **keywords)
        with attempt(_NAME, "a kernel's line numbers"):
            library = kernel._codelibrary
            bare = not (kernel.debug or kernel.lineinfo or library._linking_files)
            if bare and (requested.exact or images.has_services(library.get_asm_str())):
                original(kernel, *arguments, **keywords | {"lineinfo": True})

    @replace_add
    def add(original: Any, owner: Any, *arguments: Any, **keywords: Any) -> Any:
        numba_lines.dispatchers.add(owner)
        return original(owner, *arguments, **keywords)

    @replace_load
    def load(original: Any, library: Any) -> Any:
        device = None
        anchors = list[str]()
        with attempt(_NAME, "a kernel"):
            loaded = library._cufunc_cache
            if not loaded or codegen.devices.get_context().device.id not in loaded:
                texts, others = inputs(driver, library)
                if any(images.has_services(other.code) for other in others):
                    why = f"{_NAME} links a precompiled object into {library.name}: link its PTX"
                    runs.report(runs.Missed(why))
                needed = images.needs_instrumenting(_NAME, "".join(texts))
                if needed and (on := connecting.device()):
                    binary, anchors = instrumented(driver, library, texts, others)
                    # In place of the method, whose result would be pickled into Numba's cache.
                    library.get_cubin = lambda cc=None: binary
                    device = on
        if not device:
            return original(library)
        try:
            function = original(library)
        finally:
            del library.get_cubin
        with attempt(_NAME, "a kernel"):
            module = device.driver.get("cuLibraryGetModule", int(function.module.handle))
            connecting.adopt(_NAME, device, module, anchors)
        return function

    @replace_reset
    def reset(original: Any, device: Any) -> None:
        """`numba.cuda.close()` comes here."""
        with attempt(_NAME, "a reset"):
            connecting.before_reset(int(device.id))
        original(device)

    for wait in waits:
        wait(connecting.after_synchronize)
    recompiling.offer(numba_lines.compile_again)
    if requested.asserts:
        _turn_on_asserts(dispatcher)


def _turn_on_asserts(dispatcher: Any) -> None:
    """Without debug=True, a failed assert or a raise only ends its thread. Each becomes an assert
    of CUDA's. Numba's cache does not know of that, so it is neither read nor written."""
    from llvmlite import ir

    callconv = importlib.import_module("numba.cuda.core.callconv")
    cgutils = importlib.import_module("numba.cuda.cgutils")
    replace_caching = patching.wrap(dispatcher.CUDADispatcher, "enable_caching")
    replace_raise = patching.wrap(callconv.CUDACallConv, "return_user_exc", ("exc_args", "loc"))
    text, line, size = ir.IntType(8).as_pointer(), ir.IntType(32), ir.IntType(64)
    prototype = ir.FunctionType(ir.VoidType(), [text, text, line, text, size])
    replace_caching(lambda *_: None)

    @replace_raise
    def leave(
        original: Any,
        self: Any,
        builder: Any,
        exc: Any,
        exc_args: Any = None,
        loc: Any = None,
        func_name: Any = None,
    ) -> None:
        if not isinstance(
            self.context.error_model, callconv.PythonErrorModel
        ):  # as with debug=True
            file, number = getattr(loc, "filename", None) or "", getattr(loc, "line", None) or 0
            said = ", ".join(map(str, exc_args or ())) or linecache.getline(file, number).strip()
            name = getattr(exc, "__name__", "raise")
            message = said if said and exc is AssertionError else f"{name}: {said}".rstrip(": ")
            first, second, third = (
                self.context.insert_string_const_addrspace(builder, each)
                for each in (message, python_files.shown(file), func_name or "")
            )
            fail = cgutils.get_or_insert_function(builder.module, prototype, "__assertfail")
            builder.call(fail, [first, second, line(number), third, size(1)])
        original(self, builder, exc, exc_args, loc, func_name)


def inputs(driver: Any, library: Any) -> tuple[list[str], list[Any]]:
    """The PTX that it is linked from, with that of the C++ that it calls, and the other objects."""
    if library._lto and library._linking_files:
        kinds = {code.code_type for code in _objects(driver, library, lto=True)}
        if not kinds & {"ptx", "cubin", "library"}:  # which the optimizer's PTX would leave out
            return [library.get_lto_ptx().rstrip("\0")], []
    objects = _objects(driver, library, lto=False)
    texts = [_text(code.code) for code in objects if code.code_type == "ptx"]
    return texts, [code for code in objects if code.code_type != "ptx"]


def _objects(driver: Any, library: Any, lto: bool) -> list[Any]:
    gathering = driver._Linker(cc=library._ensure_cc(None), lto=lto)
    library._link_all(gathering, library._ensure_cc(None))
    return list(gathering._object_codes)


def _text(code: bytes | str) -> str:
    return (code if isinstance(code, str) else code.decode()).rstrip("\0")


def instrumented(
    driver: Any, library: Any, texts: list[str], others: list[Any]
) -> tuple[Any, list[str]]:
    """Its binary, and the anchors of the units in it."""
    from hostcall.compile import linker, nvrtc
    from hostcall.instrument import ptx, redirect, registers, splice

    most = library._max_registers
    plain = images.registers_of(library.get_cubin().code)
    if len(texts) == 1 and not others and not library.needs_cudadevrt:
        options = ["-lineinfo", *([f"-maxrregcount={most}"] if most else [])]
        image = linker.load(texts[0], options, python_files.renamed_in(texts[0]), plain)
        return driver.ObjectCode.from_cubin(image), []

    most = most or registers.tier(plain[library._entry_name])
    theirs = driver._Linker(max_registers=most, cc=library._ensure_cc(None), lto=False)
    anchors = []
    for number, text in enumerate(texts):
        if passed := redirect.instrument(text, python_files.renamed_in(text), relocatable=True):
            runtime = nvrtc.runtime_ptx(ptx.architecture_of(text))
            text = splice.splice(passed, runtime, f"_{number}", min(most, registers.FREE))
            anchors.append(splice.anchor(f"_{number}"))
        theirs.add_ptx(text.encode())
    theirs._object_codes += others
    theirs._has_ltoir = any(other.code_type == "ltoir" for other in others)
    return theirs.complete(), anchors
