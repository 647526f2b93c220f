"""The PTX pass: sends a module's calls of CUDA's services to the runtime, each with its site."""

import os
import re
from collections.abc import Mapping

import msgspec

from hostcall import _native
from hostcall.instrument import places, ptx
from hostcall.instrument.sites import REQUESTS_GLOBAL, SITES_GLOBAL, SiteTable

SERVICES = tuple(_native.ENUMS["Service"])  # of hc::

# CUDA's function, and the one in runtime.cu that takes its place.
REPLACEMENTS = {
    "vprintf": "__hostcall_printf",
    "__assertfail": "__hostcall_assert",
    "malloc": "__hostcall_malloc",
    "__cuda_syscall_aligned_malloc": "__hostcall_aligned_malloc",
    "free": "__hostcall_free",
    **{f"__hc_{name}": f"__hostcall_{name}" for name in (*SERVICES, "index")},
}

# Of each function in runtime.cu, the width in bits of its result and of its parameters.
_SIGNATURES = {
    "__hostcall_printf": (32, [64, 64, 32]),
    "__hostcall_printf_known": (32, [64, 64, 32, 32, 32]),
    "__hostcall_assert": (0, [64, 64, 32, 64, 64, 32, 32]),
    "__hostcall_malloc": (64, [64, 32]),
    "__hostcall_aligned_malloc": (64, [64, 64, 32]),
    "__hostcall_free": (0, [64, 32]),
    **{f"__hostcall_{name}": (32, [64, 64, 32]) for name in SERVICES},
    **{f"__hostcall_{name}": (32, [64, 64, 32, 32]) for name in ("bounds", "index", "request")},
    "__hostcall_leave": (0, []),
}
_RUNNING = "__hostcall_running"
_ROWS = "__hostcall_rows"
_RUNNING_SLOTS = _native.CONSTANTS["running_slots"]
_MAY_EXIT, _AT_SITE = (_native.ENUMS["FatalFlags"][name] for name in ("may_exit", "at_site"))
_SERVED = _native.CONSTANTS["requests_are_served"]
_REQUEST = re.compile(r"_ZZN2hc6detail7requestILi(\d)E")  # the format of one, by hc/services.h
# NVRTC's and nvcc's, hc::print's, Triton's and Numba's. Other arrays could change.
_LITERAL = re.compile(
    r"\$str(\$\d+)?|_ZZN2hc6detail7Literal\w+|printfFormat_\d+|\w*__conststring__[\w$]*"
)
_RETURN = re.compile(rf"((?:@!?{ptx.NAME}\s+)?)(?<![\w$.%])(?:ret|exit)\s*;")
_WAITS_FOR_OTHERS = re.compile(r"\b(?:bar|barrier|mbarrier)\.|\.(?:sync|aligned)\b")


def instrument(text: str, file_names: Mapping[str, str], relocatable: bool = False) -> str | None:
    """The module, ready to be linked with the runtime, or None if it calls none of the services.

    `file_names` gives the names under which to report files, by their paths or base names. In a
    `relocatable` module, functions may be called by kernels that it does not have.
    """
    module = ptx.Module(text)
    redirect = _Redirect(module, file_names, relocatable)
    if not redirect.kernels_of:
        return None
    for function in module.functions.values():
        redirect.rewrite(function)

    table = msgspec.msgpack.encode(redirect.table.sites)
    slots = max(len(redirect.row_of_kernel) * _RUNNING_SLOTS, 1)
    rows = [redirect.row_of_site.get(site, 0) for site in range(len(redirect.table.sites))]
    module.remove_functions("__hc_.*")
    if state := module.variables.get(REQUESTS_GLOBAL):
        state.text = re.sub(r"\s*(=[^;]*)?;", f" = {_SERVED};", state.text, count=1)
    module.items[:0] = [
        f"\n.visible .global .align 1 .b8 {SITES_GLOBAL}[{len(table)}] = ",
        "{" + ",".join(map(str, table)) + "};\n",
        f".visible .global .align 4 .b8 {_RUNNING}[{slots * 4}];\n",
        f".visible .global .align 2 .u16 {_ROWS}[{len(rows)}] = ",
        "{" + ",".join(map(str, rows)) + "};\n",
        *map(_declaration, sorted(redirect.used)),
    ]
    return str(module)


class _Redirect:
    """The pass over one module: which kernels reach each call, and the sites given out so far."""

    def __init__(
        self, module: ptx.Module, file_names: Mapping[str, str], relocatable: bool
    ) -> None:
        self.module = module
        self.file_names = file_names
        self.table = SiteTable()
        self.used: set[str] = set()
        self.row_of_site: dict[int, int] = {}  # its kernel's, in the table of running kernels

        reach = {k.name: module.reachable([k.name]) for k in module.kernels}
        # For each function with a site, the kernels that may run it.
        self.kernels_of = {
            f.name: [f.name] if f.is_kernel else [k for k in reach if f.name in reach[k]]
            for f in module.functions.values()
            if any(map(self._is_service, f.calls))
        }
        exported = [n for n, f in module.functions.items() if relocatable and f.is_exported]
        reached = module.reachable([*exported, *(module.address_taken if relocatable else ())])
        self.shared = {
            n for n, kernels in self.kernels_of.items() if len(kernels) > 1 or n in reached
        }
        sharing = sorted({kernel for name in self.shared for kernel in self.kernels_of[name]})
        self.row_of_kernel = {kernel: row for row, kernel in enumerate(sharing)}
        self.kernels_with_markers = {
            kernel
            for kernel, names in reach.items()
            if "__hc_mark" in names or "__hc_mark" in map(_service_of, names)
        }
        waiting = {n for n, f in module.functions.items() if _WAITS_FOR_OTHERS.search(f.body or "")}
        self.may_exit = {kernel: not (names & waiting) for kernel, names in reach.items()}
        if relocatable:  # what it calls elsewhere may wait
            self.may_exit = dict.fromkeys(reach, False)

    def rewrite(self, function: ptx.Function) -> None:
        assert function.body is not None
        pieces = []
        at = 0
        for call in function.calls:
            if self._is_service(call):
                pieces += [function.body[at : call.start], self._replacement(function, call)]
                at = call.end
            elif function.name in self.row_of_kernel and self._may_reach_shared_site(call):
                row = self.row_of_kernel[function.name]
                pieces += [function.body[at : call.start], _record_running_kernel(row)]
                at = call.start
        function.body = "".join(pieces) + function.body[at:]
        if function.name in self.kernels_with_markers:  # a warp that has ended must not look stuck
            self.used.add("__hostcall_leave")
            function.body = _RETURN.sub(r"\1call __hostcall_leave, (); \g<0>", function.body)

    def _is_service(self, call: ptx.Call) -> bool:
        return call.callee in REPLACEMENTS and call.callee not in self.module.functions

    def _may_reach_shared_site(self, call: ptx.Call) -> bool:
        callees = self.module.address_taken if call.indirect else [call.callee]
        return bool(self.shared & self.module.reachable(callees))

    def _replacement(self, function: ptx.Function, call: ptx.Call) -> str:
        kernels = self.kernels_of[function.name]
        callee = REPLACEMENTS[call.callee]
        format = None
        after = ""
        extra: list[int] = []
        service = call.callee
        symbol = function.symbol_passed(call, 0) if service == "vprintf" else None
        ending = _MAY_EXIT * (bool(kernels) and all(self.may_exit[k] for k in kernels))
        place, is_moved = self._place(function, call)
        if asked := _service_of(symbol or ""):
            service, callee, extra = asked, "__hostcall_request", [ending]
        elif service == "vprintf":
            literal = self._literal(symbol)
            if literal is not None and (shape := _native.known_format(literal)):
                callee = "__hostcall_printf_known"
                format = literal
                extra = list(shape)
        elif service in ("__assertfail", "__hc_bounds", "__hc_index"):
            extra = [ending | _AT_SITE * is_moved]
            # Otherwise the lanes that passed would wait here for those that failed, and never
            # reach an assert of their own.
            after = f"{call.guard}trap;"

        shared = function.name in self.shared
        owners: list[str | None] = [*kernels, None] if shared else [*kernels]
        site = self.table.add(service, owners or [None], *place, format)
        if shared:
            self.row_of_site.update(
                enumerate((self.row_of_kernel[kernel] for kernel in kernels), site)
            )
            site |= len(kernels) << 16

        self.used.add(callee)
        names = [f"hostcall_{i}" for i in range(1 + len(extra))]
        stores = "".join(
            f".param .b32 {name}; st.param.b32 [{name}], {value}; "
            for name, value in zip(names, [site, *extra], strict=True)
        )
        invocation = f"{call.opcode} {call.result}{callee}, ({', '.join(call.arguments + names)})"
        return f"{{ {stores}{call.guard}{invocation}; }}{after}"

    def _place(
        self, function: ptx.Function, call: ptx.Call
    ) -> tuple[tuple[str | None, int | None], bool]:
        """The site's file and line, and whether those are of a caller. A check brings its line."""
        chain = self.module.chain(call)
        place = own = places.innermost(chain)
        is_assert = call.callee == "__assertfail"
        allocates = call.callee.endswith(("malloc", "free"))
        if is_assert or allocates:
            place = places.users(chain, allocates, is_assert and function.is_zero(call, 2))
        if not place:
            return (None, None), False
        names = self.file_names
        file = names.get(place.file) or names.get(os.path.basename(place.file), place.file)
        return (file, place.line), place != own

    def _literal(self, symbol: str | None) -> bytes | None:
        if not symbol or not _LITERAL.fullmatch(symbol) or symbol not in self.module.variables:
            return None
        values = re.findall(r"\d+", self.module.variables[symbol].value or "")
        return bytes(map(int, values)).partition(b"\0")[0]


def _service_of(symbol: str) -> str | None:
    """If it is the format of a request."""
    found = _REQUEST.search(symbol)
    return found and f"__hc_{SERVICES[int(found[1])]}"


def _declaration(name: str) -> str:
    result, widths = _SIGNATURES[name]
    returned = f"(.param .b{result} result) " if result else ""
    parameters = ", ".join(f".param .b{width} p{i}" for i, width in enumerate(widths))
    return f".extern .func {returned}{name}({parameters});\n"


def _record_running_kernel(row: int) -> str:
    """Code that tells shared sites which kernel this launch is. After the first warps it only
    reads, from the first-level cache."""
    slot = f"[%hostcall_at+{row * _RUNNING_SLOTS * 4}]"
    return f"""{{
    .reg .b64 %hostcall_at, %hostcall_table;
    .reg .b32 %hostcall_id, %hostcall_seen;
    .reg .pred %hostcall_new;
    mov.u64 %hostcall_at, %gridid;
    cvt.u32.u64 %hostcall_id, %hostcall_at;
    add.u32 %hostcall_id, %hostcall_id, 1;
    and.b64 %hostcall_at, %hostcall_at, {_RUNNING_SLOTS - 1};
    mov.u64 %hostcall_table, {_RUNNING};
    mad.lo.u64 %hostcall_at, %hostcall_at, 4, %hostcall_table;
    ld.global.u32 %hostcall_seen, {slot};
    setp.ne.u32 %hostcall_new, %hostcall_seen, %hostcall_id;
    @%hostcall_new st.global.u32 {slot}, %hostcall_id;
    }}
    """
