"""Triton's checks. Inline assembly cannot declare a function, so hostcall.triton leaves a comment,
which is harmless in a plain run, and the pass makes a call of it."""

from __future__ import annotations

import re
from collections.abc import Sequence

_TAG = "hostcall.check"

_COMMENT = re.compile(rf"// {re.escape(_TAG)} ([0-9a-f]*) ([^\n]*)")
_DECLARATION = ".extern .func (.param .b32 r) __hc_check(.param .b64 a, .param .b64 b);\n"


def comment(format: str, operands: Sequence[str]) -> str:
    """A check's comment. Operands are a 32-bit condition, and 64 bits for each conversion."""
    return f"// {_TAG} {format.encode().hex()} {' '.join(operands)}\n"


def expand(text: str) -> str:
    """Replaces each such comment in PTX with a call of `__hc_check`."""
    formats: dict[str, str] = {}

    def call(found: re.Match[str]) -> str:
        name = formats.setdefault(found[1], f"hostcall_format_{len(formats)}")
        condition, *values = found[2].split()
        # As hc/check.h lays them out: the line, which the site has already, the count, the values.
        stores = "".join(
            f"st.local.b64 [hostcall_values+{8 + 8 * at}], {value}; "
            for at, value in enumerate(values)
        )
        return f"""{{
        .reg .pred %hostcall_fine; .reg .b64 %hostcall_a, %hostcall_b;
        .local .align 8 .b8 hostcall_values[{8 + 8 * len(values)}];
        setp.ne.b32 %hostcall_fine, {condition}, 0;
        @%hostcall_fine bra $hostcall_checked;
        st.local.v2.b32 [hostcall_values], {{0, 1}}; {stores}
        cvta.global.u64 %hostcall_a, {name};
        cvta.local.u64 %hostcall_b, hostcall_values;
        {{ .param .b64 a; .param .b64 b; .param .b32 r;
        st.param.b64 [a], %hostcall_a; st.param.b64 [b], %hostcall_b;
        call (r), __hc_check, (a, b); }}
        $hostcall_checked:
        }}"""

    text = _COMMENT.sub(call, text)
    if not formats:
        return text
    added = _DECLARATION
    for digits, name in formats.items():
        data = bytes.fromhex(digits) + b"\0"
        added += f".global .align 1 .b8 {name}[{len(data)}] = {{{','.join(map(str, data))}}};\n"
    return re.sub(r"\.address_size\s+\d+", lambda found: f"{found[0]}\n{added}", text, count=1)
