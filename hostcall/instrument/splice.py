"""The PTX pass: sends calls of CUDA's services to the runtime, and puts the runtime in the module."""

from __future__ import annotations

import re
from collections.abc import Mapping

import msgspec

from hostcall import _native
from hostcall.instrument import ptx
from hostcall.instrument.sites import SiteTable

# CUDA's function, and the one in runtime.cu that takes its place.
REPLACEMENTS = {
    "vprintf": "__hostcall_printf",
    "__assertfail": "__hostcall_assert",
    "malloc": "__hostcall_malloc",
    "__cuda_syscall_aligned_malloc": "__hostcall_aligned_malloc",
    "free": "__hostcall_free",
}
SITES_GLOBAL = "__hostcall_sites"

_RUNNING = "__hostcall_running"
_RUNNING_SLOTS = 64  # as in runtime.cu
_LOWEST_VERSION = (8, 4)  # for 16-byte stores
_COMPILER_HEADER = re.compile(r"__nv_nvrtc_builtin_header\.h$|/include/crt/")
_LITERAL = re.compile(r"\$str(\$\d+)?")  # an array of the user's could change
_WAITS_FOR_OTHERS = re.compile(r"\b(?:bar|barrier|mbarrier)\.|\.(?:sync|aligned)\b")


def instrument(
    text: str, runtime: str, file_names: Mapping[str, str], registers: Mapping[str, int]
) -> str | None:
    """The module with the runtime in it, or None if it calls none of CUDA's services.

    `runtime` is the PTX of runtime.cu. `file_names` gives the names under which to report files.
    `registers` is what each kernel may use: the runtime must not cost a kernel its occupancy, which
    can make its launch fail.
    """
    module = ptx.Module(text)
    splice = _Splice(module, file_names)
    if not splice.callers:
        return None
    for function in splice.callers:
        splice.redirect_calls(function)
    for row, kernel in enumerate(splice.sharing):
        module.functions[kernel].body = _announce(row) + (module.functions[kernel].body or "")
    for kernel in {k for kernels in splice.kernels_of.values() for k in kernels}:
        _limit_registers(module.functions[kernel], registers[kernel])

    needed = _needed_part(ptx.Module(runtime), splice.used)
    declared = {item.name for item in needed if isinstance(item, ptx.Function)}
    table = msgspec.msgpack.encode(splice.table.sites)
    module.items = [
        f"\n.visible .global .align 1 .b8 {SITES_GLOBAL}[{len(table)}] = ",
        "{" + ",".join(map(str, table)) + "};\n",
        f".global .align 4 .u32 {_RUNNING}[{max(len(splice.sharing) * _RUNNING_SLOTS, 1)}];\n",
        # Both modules have a $str.
        "\n".join(map(str, needed)).replace("$str", "$hostcall_str"),
        *(i for i in module.items if not (isinstance(i, ptx.Function) and i.name in declared)),
    ]
    module.preamble = re.sub(r"\.version\s+(\d+)\.(\d+)", _raise_version, module.preamble)
    return str(module)


def register_tier(registers: int) -> int:
    """The most registers that leave a kernel as many resident warps as this many do.

    A quarter of a multiprocessor has 512 registers for each lane, given out in eights, and holds
    at most 16 warps.
    """
    warps = min(512 // (-(-max(registers, 1) // 8) * 8), 16)
    return min(512 // warps // 8 * 8, 255)


class _Splice:
    def __init__(self, module: ptx.Module, file_names: Mapping[str, str]) -> None:
        self.module = module
        self.files = {n: file_names.get(name, name) for n, name in module.files.items()}
        self.table = SiteTable()
        self.used: set[str] = set()
        self.callers = [f for f in module.functions.values() if any(map(self._ours, f.calls))]

        reach = {k.name: module.reachable([k.name]) for k in module.kernels}
        self.kernels_of = {
            f.name: [f.name] if f.is_kernel else [k for k in reach if f.name in reach[k]]
            for f in self.callers
        }
        self.sharing = sorted({k for ks in self.kernels_of.values() if len(ks) > 1 for k in ks})
        waiting = {n for n, f in module.functions.items() if _WAITS_FOR_OTHERS.search(f.body or "")}
        self.may_exit = {kernel: not (names & waiting) for kernel, names in reach.items()}

    def _ours(self, call: ptx.Call) -> bool:
        return call.callee in REPLACEMENTS and call.callee not in self.module.functions

    def redirect_calls(self, function: ptx.Function) -> None:
        assert function.body is not None
        pieces, at = [], 0
        for call in filter(self._ours, function.calls):
            pieces += [function.body[at : call.start], self._replacement(function, call)]
            at = call.end
        function.body = "".join(pieces) + function.body[at:]

    def _replacement(self, function: ptx.Function, call: ptx.Call) -> str:
        kernels = self.kernels_of[function.name]
        callee, format, after = REPLACEMENTS[call.callee], None, ""
        extra: list[int] = []
        if call.callee == "vprintf":
            literal = self._literal(function.symbol_passed(call, 0))
            if literal is not None and (shape := _native.known_format(literal)):
                callee, format, extra = "__hostcall_printf_known", literal, list(shape)
        elif call.callee == "__assertfail":
            extra = [int(bool(kernels) and all(self.may_exit[k] for k in kernels))]
            # Otherwise the lanes that passed would wait here for those that failed, and never
            # reach an assert of their own.
            after = f"{call.guard}trap;"

        owners: list[str | None] = [*self.sharing, None] if len(kernels) > 1 else [*kernels]
        site = self.table.add(call.callee, owners or [None], *self._place(call), format)
        if len(kernels) > 1:
            site |= len(self.sharing) << 16

        self.used.add(callee)
        names = [f"hostcall_{i}" for i in range(1 + len(extra))]
        stores = "".join(
            f".param .b32 {name}; st.param.b32 [{name}], {value}; "
            for name, value in zip(names, [site, *extra], strict=True)
        )
        arguments = ", ".join(call.arguments + names)
        return (
            f"{{ {stores}{call.guard}{call.opcode} {call.result}{callee}, ({arguments}); }}{after}"
        )

    def _place(self, call: ptx.Call) -> tuple[str | None, int | None]:
        for number, line in call.places:
            file = self.files.get(number)
            if file and not _COMPILER_HEADER.search(file):
                return file, line
        return None, None

    def _literal(self, symbol: str | None) -> bytes | None:
        if not symbol or not _LITERAL.fullmatch(symbol) or symbol not in self.module.variables:
            return None
        values = re.findall(r"\d+", self.module.variables[symbol].value or "")
        return bytes(map(int, values)).partition(b"\0")[0]


def _announce(row: int) -> str:
    """Code that tells shared sites which kernel this launch is. After the first warps it only
    reads, from the first-level cache."""
    return f"""
    {{
    .reg .b64 %hostcall_at, %hostcall_row;
    .reg .b32 %hostcall_id, %hostcall_seen;
    .reg .pred %hostcall_new;
    mov.u64 %hostcall_at, %gridid;
    cvt.u32.u64 %hostcall_id, %hostcall_at;
    add.u32 %hostcall_id, %hostcall_id, 1;
    and.b64 %hostcall_at, %hostcall_at, {_RUNNING_SLOTS - 1};
    mov.u64 %hostcall_row, {_RUNNING};
    mad.lo.u64 %hostcall_at, %hostcall_at, 4, %hostcall_row;
    ld.global.u32 %hostcall_seen, [%hostcall_at+{row * _RUNNING_SLOTS * 4}];
    setp.ne.u32 %hostcall_new, %hostcall_seen, %hostcall_id;
    @%hostcall_new st.global.u32 [%hostcall_at+{row * _RUNNING_SLOTS * 4}], %hostcall_id;
    }}"""


def _limit_registers(kernel: ptx.Function, limit: int) -> None:
    if ".maxnreg" not in kernel.head:
        kernel.head += f"\n.maxnreg {limit}\n"


def _needed_part(runtime: ptx.Module, used: set[str]) -> list[ptx.Function | ptx.Variable]:
    """Only what the module calls: a mention of malloc alone would make CUDA set up its heap."""
    names = runtime.reachable(used) - {_RUNNING}
    needed = [i for i in runtime.items if not isinstance(i, str) and i.name in names]
    for item in needed:
        if isinstance(item, ptx.Function):
            item.head = item.head.replace(".visible ", "")
    return needed


def _raise_version(found: re.Match[str]) -> str:
    major, minor = max((int(found[1]), int(found[2])), _LOWEST_VERSION)
    return f".version {major}.{minor}"
