"""For Triton kernels: `from hostcall.triton import check`."""

from __future__ import annotations

from typing import Any

import triton.language as tl
from triton.language.core import builtin

from hostcall.instrument import checks

__all__ = ["check"]


@builtin  # type: ignore[untyped-decorator]
def check(
    condition: Any, message: Any = "", mask: Any = None, _semantic: Any = None, **values: Any
) -> Any:
    """Records the elements for which `condition` is false, with each keyword's value there.

    The kernel goes on, and the result is the condition, to use as a mask. Elements outside `mask`
    are not checked. It records nothing unless the kernel is instrumented.
    """
    if _semantic is None:  # under Triton's interpreter
        return condition
    text = getattr(message, "value", message)
    if not isinstance(text, str):
        raise TypeError("the message must be a string: give values as keywords, as in index=i")
    passed = fine = _semantic.cast(_semantic.to_tensor(condition), tl.int1)
    if getattr(mask, "value", mask) is not None:
        fine = _semantic.or_(fine, _semantic.not_(_semantic.to_tensor(mask)))

    operands = [_semantic.cast(fine, tl.int32)]
    constraints = ["=r", "r"]
    fields = []
    for name, given in values.items():
        value = _semantic.to_tensor(given)
        if value.dtype.is_fp8():
            value = _semantic.cast(value, tl.float16)
        kind, constraint, conversion = _widened(value.dtype)
        operands.append(_semantic.cast(value, kind))
        constraints.append(constraint)
        fields.append(f"{name}={conversion}")
    format = ": ".join(filter(None, [text.replace("%", "%%"), " ".join(fields)])) or "check failed"
    comment = checks.comment(format, [f"${at + 1}" for at in range(len(operands))])
    assembly = f"{comment}mov.b32 $0, 0;"
    tl.inline_asm_elementwise(
        assembly, ",".join(constraints), operands, tl.int32, False, 1, _semantic=_semantic
    )
    return passed


def _widened(dtype: Any) -> tuple[Any, str, str]:
    """The 64-bit type that a value is sent as, its PTX constraint, and its printf conversion."""
    if dtype.is_ptr():
        return tl.int64, "l", "%p"
    if dtype.is_floating():
        return tl.float64, "d", "%.15g" if dtype.is_fp64() else "%.7g"
    return (tl.int64, "l", "%lld") if dtype.is_int_signed() else (tl.uint64, "l", "%llu")
