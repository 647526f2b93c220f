"""CuPy. Every kind of kernel comes from one function, which returns the loaded module."""

from __future__ import annotations

import inspect
import types
from typing import Any

from hostcall.adapters import connecting, cupy_lines, images, patching, recompiling, sources
from hostcall.core.attempt import attempt
from hostcall.wire.jobs import runs

_NAME = "CuPy"
_PARAMETERS = ("source", "options", "backend", "name_expressions")


def adapt(cupy: Any) -> None:
    compiler = cupy.cuda.compiler
    function = compiler.function
    replace = patching.wrap(compiler, "_compile_module_with_cache", _PARAMETERS)
    signature = inspect.signature(compiler._compile_module_with_cache)
    waits = [
        patching.wrap(cupy.cuda.runtime, "deviceSynchronize"),
        patching.wrap(cupy.cuda.runtime, "streamSynchronize"),
        patching.wrap(cupy.cuda.Device, "synchronize"),
        patching.wrap(cupy.cuda.stream._BaseStream, "synchronize"),
        patching.wrap(cupy.cuda.Event, "synchronize"),
        patching.wrap(cupy.ndarray, "get"),
    ]

    class Module(function.Module):  # type: ignore[name-defined,misc]
        """CuPy's module, which keeps its binary until that has been looked at."""

        def load(self, image: bytes) -> None:
            super().load(image)
            self.loaded_image = image

    @replace
    def compile(original: Any, *arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        call.apply_defaults()
        given = call.arguments
        text = given["source"]
        given["options"] = sources.options_for(text, given["options"])
        given["source"] = sources.located(text, "cupy.cu")
        module = original(*call.args, **call.kwargs)
        given["source"] = text
        sources.declare(text)
        if image := getattr(module, "__dict__", {}).pop("loaded_image", None):
            with attempt(_NAME, sources.describe(text)):
                cupy_lines.remember(
                    image, given | {"arch": given.get("arch") or compiler._get_arch()}
                )
                if images.needs_instrumenting(_NAME, image):
                    return _instrumented(compiler, function.Module(), given, image) or module
        return module

    compiler.function = types.SimpleNamespace(**vars(function) | {"Module": Module})
    for wait in waits:
        wait(connecting.after_synchronize)
    recompiling.offer(cupy_lines.compile_again)


def _instrumented(compiler: Any, module: Any, given: dict[str, Any], plain: bytes) -> Any:
    if not (device := connecting.device()):
        return None
    text = given["source"]
    options = (*given["options"], "-ftz=true")  # as CuPy adds it
    if given.get("use_bundled_headers"):  # before CuPy 14.3, those are among the options
        options = compiler._core.add_cupy_include_dirs(options)
    arch = given.get("arch")
    if given["backend"] == "nvcc":
        from hostcall.compile import linker

        ptx = compiler.compile_using_nvcc(text, (*options, "-lineinfo"), arch, code_type="ptx")
        assembling = linker.assembler_options(options)
        counts = images.registers_of(plain)
        image = linker.load(ptx.decode(), assembling, {"kern.cu": "cupy.cu"}, counts)
        lowered = {}
    else:
        names = given["name_expressions"] or ()
        binary = sources.build(device, text, "cupy.cu", options, names, arch, plain)
        image = binary.cubin
        lowered = binary.lowered
    if not images.has_sites(image):
        runs.report(runs.Served(_NAME, 0, 0))
        return None
    module.load(image)
    if lowered:
        module._set_mapping(lowered)
    connecting.adopt(_NAME, device, module.ptr)
    return module
