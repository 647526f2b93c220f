"""Checks in Triton's kernels. Inline assembly cannot declare a function, so hostcall.triton and the
adapter of torch.compile leave a comment, which is harmless in a plain run, and the pass makes a
call of it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

_TAG = "hostcall.check"

_COMMENT = re.compile(rf"// {re.escape(_TAG)} ([0-9a-f]*) ([^\n]*)")
_INDEX = re.compile(r"// hostcall\.index ([0-9a-f]*) ([0-9a-f]*) (\d+) (\S+) (\S+)")
_DECLARATION = ".extern .func (.param .b32 r) __hc_{}(.param .b64 a, .param .b64 b);\n"
_FIRST_FILE = 9000  # a number past those of the module's own


def comment(format: str, operands: Sequence[str]) -> str:
    """A check's comment. Operands are a 32-bit condition, and 64 bits for each conversion."""
    return f"// {_TAG} {format.encode().hex()} {' '.join(operands)}\n"


def index_comment(message: str, file: str, line: int) -> str:
    """That of an assert at that line. $1 is its 32-bit condition, and $2 the index, of 64.
    It must end the assembly. It has no escape, since torch.compile puts a kernel's source in a
    string, and is no block comment, since AOTInductor puts that source in one."""
    return f"// hostcall.index {os.fsencode(message).hex()} {os.fsencode(file).hex()} {line} $1 $2"


def expand(text: str) -> str:
    """Replaces each such comment in PTX with a call of `__hc_check` or `__hc_index`."""
    files: dict[str, int] = {}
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

    def fail(found: re.Match[str]) -> str:
        message, file, line, condition, index = found.groups()
        name = formats.setdefault(message, f"hostcall_format_{len(formats)}")
        return f"""{{
        .reg .pred %hostcall_fine; .reg .b64 %hostcall_a;
        setp.ne.b32 %hostcall_fine, {condition}, 0;
        @%hostcall_fine bra $hostcall_checked;
        .loc {files.setdefault(file, _FIRST_FILE + len(files))} {line} 0
        cvta.global.u64 %hostcall_a, {name};
        {{ .param .b64 a; .param .b64 b; .param .b32 r;
        st.param.b64 [a], %hostcall_a; st.param.b64 [b], {index};
        call (r), __hc_index, (a, b); }}
        $hostcall_checked:
        }}"""

    text = _INDEX.sub(fail, _COMMENT.sub(call, text))
    if not formats:
        return text
    added = _DECLARATION.format("check") + _DECLARATION.format("index")
    for digits, number in files.items():
        escaped = re.sub(rb'["\\]|[^ -~]', lambda c: b"\\%03o" % c[0][0], bytes.fromhex(digits))
        text += f'\n.file {number} "{escaped.decode()}"\n'
    for digits, name in formats.items():
        data = bytes.fromhex(digits) + b"\0"
        added += f".global .align 1 .b8 {name}[{len(data)}] = {{{','.join(map(str, data))}}};\n"
    return re.sub(r"\.address_size\s+\d+", lambda found: f"{found[0]}\n{added}", text, count=1)
