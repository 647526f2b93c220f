"""Putting the runtime into a module as PTX, where there is no link of ours to add it in.

Each such *unit* has its own copy, under names with its own suffix, so that any number can be linked
together. Its *anchor* is four words: the first site's id, and then the address of the pointer to
the runtime context, the address of the site table, and the table's size. The runtime reads the
anchor, so a linker that drops unused variables keeps the rest as well. A unit that is a whole
module needs no suffix, and then has the same globals as a linked one.
"""

import re

from hostcall.instrument import ptx
from hostcall.instrument.sites import SITES_GLOBAL

_ANCHOR = "__hostcall_first_site"
_CONTEXT = "__hostcall_context"
_OLDEST = (8, 4)  # the PTX of nvrtc.OLDEST, which says why
_LOCAL_LIMITS = (8, 8)  # the first PTX that can limit a function's registers


def anchor(suffix: str) -> str:
    return _ANCHOR + suffix


def without_sites(text: str, suffix: str) -> str:
    """Adds an empty anchor, which a unit needs if it has sites on another architecture."""
    module = ptx.Module(text)
    module.items.insert(0, f"\n.visible .global .align 8 .u64 {anchor(suffix)}[4];\n")
    return str(module)


def splice(instrumented: str, runtime_text: str, suffix: str, most_registers: int | None) -> str:
    """Copies what a module from redirect.instrument needs of the runtime's PTX into it. With
    separate compilation no kernel's limit reaches the runtime, so it needs `most_registers`."""
    module = ptx.Module(instrumented)
    runtime = ptx.Module(runtime_text)
    version = max(ptx.version_of(module.preamble), ptx.version_of(runtime.preamble))
    if version < _OLDEST:
        raise ValueError("it needs the compilers of CUDA 12.4 or later")
    named = [item for item in module.items if not isinstance(item, str)]
    ours = [item for item in named if item.name.startswith("__hostcall_")]
    needed = runtime.reachable(item.name for item in ours) - {_ANCHOR}
    variables = [item for item in ours if isinstance(item, ptx.Variable)]
    needed -= {variable.name for variable in variables}
    taken = [item for item in runtime.items if not isinstance(item, str) and item.name in needed]

    size = re.findall(r"\[(\d+)\]", module.variables[SITES_GLOBAL].text)[0]
    words = f"0, generic({_CONTEXT}), generic({SITES_GLOBAL}), {size}"
    pieces = [*variables, *(item for item in taken if isinstance(item, ptx.Variable))]
    added = "\n".join(map(_private, pieces))
    added += f"\n.visible .global .align 8 .u64 {_ANCHOR}[4] = {{{words}}};\n"
    functions = [item for item in taken if isinstance(item, ptx.Function)]
    for function in functions:
        if most_registers and function.body is not None and version >= _LOCAL_LIMITS:
            function.head += f"\n.local_maxnreg {most_registers}\n"
    added += "\n".join(map(_private, functions))

    own = needed & (runtime.functions.keys() | runtime.variables.keys())
    own |= {_ANCHOR, *(item.name for item in ours)}
    # A module may define malloc itself, or have declared what the runtime declares too.
    declared = {f.name for f in functions} - own
    module.items = [
        item
        for item in module.items
        if isinstance(item, str) or not (item in ours or _repeats(item, declared))
    ]
    module.preamble = ptx.VERSION.sub(".version {}.{}".format(*version), module.preamble)
    # The runtime's literals have the same names as the module's.
    renamed = {n: n + suffix if n.startswith("__hostcall_") else f"{n}_rt{suffix}" for n in own}
    added = re.sub(ptx.NAME, lambda name: renamed.get(name[0], name[0]), added)
    rest = re.sub(
        r"\b__hostcall_\w+", lambda name: name[0] + suffix, "".join(map(str, module.items))
    )
    return f"{module.preamble}\n{added}\n{rest}"


def _repeats(item: ptx.Function | ptx.Variable, declared: set[str]) -> bool:
    if item.name not in declared:
        return False
    if isinstance(item, ptx.Variable) or item.body is not None:
        raise ValueError(f"it defines {item.name}, which the runtime takes from CUDA")
    return True


def _private(item: ptx.Function | ptx.Variable) -> str:
    """Its text, without the linkage that would show it to other units."""
    return re.sub(r"^\s*\.(?:visible|weak)\s+", "", str(item))
