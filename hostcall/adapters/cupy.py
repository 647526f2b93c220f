"""CuPy. Every kind of kernel comes from one function, which returns the loaded module."""

from __future__ import annotations

import inspect
import types
from typing import Any

from hostcall.adapters import common, sources
from hostcall.core.everywhere import with_asserts
from hostcall.wire import runs

_NAME = "CuPy"
_PARAMETERS = ("source", "options", "backend", "name_expressions")


def adapt(cupy: Any) -> None:
    compiler, function = cupy.cuda.compiler, cupy.cuda.compiler.function
    replace = common.wrap(compiler, "_compile_module_with_cache", _PARAMETERS)
    signature = inspect.signature(compiler._compile_module_with_cache)
    waits = [
        common.wrap(cupy.cuda.runtime, "deviceSynchronize"),
        common.wrap(cupy.cuda.runtime, "streamSynchronize"),
        common.wrap(cupy.cuda.Device, "synchronize"),
        common.wrap(cupy.cuda.stream._BaseStream, "synchronize"),
        common.wrap(cupy.cuda.Event, "synchronize"),
        common.wrap(cupy.ndarray, "get"),
    ]

    class Module(function.Module):  # type: ignore[name-defined,misc]
        """Most of CuPy's kernels have nothing to serve, and their binary shows it."""

        image_to_serve: bytes | None = None

        def load(self, image: bytes) -> None:
            super().load(image)
            self.image_to_serve = image if common.to_serve(_NAME, image) else None

    @replace
    def compile(original: Any, *arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        call.apply_defaults()
        given = call.arguments
        given["options"] = with_asserts(given["options"])
        module = original(*call.args, **call.kwargs)
        if image := getattr(module, "image_to_serve", None):
            with common.attempt(_NAME, sources.describe(given["source"])):
                return _instrumented(compiler, function.Module(), given, image) or module
        return module

    compiler.function = types.SimpleNamespace(**vars(function) | {"Module": Module})
    for wait in waits:
        wait(common.after_synchronize)


def _instrumented(compiler: Any, module: Any, given: dict[str, Any], plain: bytes) -> Any:
    if not (device := common.device()):
        return None
    text, options = given["source"], (*given["options"], "-ftz=true")  # as CuPy adds it
    arch = given.get("arch")
    if given["backend"] == "nvcc":
        from hostcall.compile import linker

        ptx = compiler.compile_using_nvcc(text, (*options, "-lineinfo"), arch, code_type="ptx")
        assembling, counts = linker.assembler_options(options), common.registers_of(plain)
        image, lowered = linker.load(ptx.decode(), assembling, {"kern.cu": "cupy.cu"}, counts), {}
    else:
        names = given["name_expressions"] or ()
        binary = sources.build(device, text, "cupy.cu", options, names, arch, plain)
        image, lowered = binary.cubin, binary.lowered
    if not common.has_sites(image):
        runs.report(runs.Served(_NAME, 0, 0))
        return None
    module.load(image)
    if lowered:
        module._set_mapping(lowered)
    common.adopt(_NAME, device, module.ptr)
    return module
