"""Just enough of PTX's structure to find functions, calls, string literals and source lines."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from hostcall.instrument.places import Place
from hostcall.instrument.sites import unescape

NAME = r"[A-Za-z_$%][\w$]*"
VERSION = re.compile(r"^[ \t]*\.version\s+(\d+)\.(\d+)", re.M)

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:[^"\\\n]|\\.)*")', re.S)
_PREAMBLE = re.compile(r"\A.*?\.address_size\s+\d+", re.S)
_FUNCTION = re.compile(
    r"^[ \t]*(?:\.(?:visible|weak|extern)\s+)?\.(?P<kind>entry|func)\b\s*"
    rf"(?:\([^)]*\)\s*)?(?P<name>{NAME})\s*(?:\((?P<parameters>[^)]*)\))?"
    r"(?:\.pragma[^;]*;|[^;{])*(?P<end>[;{])",
    re.M,
)
_VARIABLE = re.compile(
    r"^[ \t]*(?:\.(?:visible|weak|extern|common)\s+)?\.(?:global|const)\s+"
    rf"(?:\.attribute\([^)]*\)\s*|\.align\s+\d+\s+|\.\w+\s+)+(?P<name>{NAME})[^;=]*"
    r"(?:=(?P<value>[^;]*))?;",
    re.M,
)
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"(.*?)"(?:\s*,.*)?\s*$', re.M)
_CALL = (
    rf"(?P<call>(?P<guard>@!?{NAME}\s+)?(?<![\w$.])(?P<opcode>call(?:\.uni)?)\s+"
    rf"(?P<result>\([^)]*\)\s*,\s*)?(?P<callee>{NAME})"
    rf"(?:\s*,\s*\((?P<arguments>[^)]*)\))?(?P<prototype>\s*,\s*{NAME})?\s*;)"
)
_LOC = (
    r"\.loc\s+(?P<place>\d+\s+\d+\s+\d+)"
    rf"(?:\s*,\s*function_name\s+(?P<label>{NAME}))?"
    r"(?:[^\n]*inlined_at\s+(?P<parent>\d+\s+\d+\s+\d+))?"
)
_DEBUG_STRING = re.compile(r"(\$L__info_string\d+):((?:\s*\.b8[\d, \t]+)+)")
_CALL_OR_LOC = re.compile(f"{_CALL}|{_LOC}")
# The first operand of an instruction, which is what it writes.
_DESTINATION = re.compile(r"(?<![\w$.%])([a-z][\w.:]*)\s+(%\w+|\{[^{};]*\})\s*,([^;]*);")


def version_of(text: str) -> tuple[int, int]:
    major, minor = VERSION.findall(text)[0]
    return int(major), int(minor)


def within_version(text: str, newest: tuple[int, int]) -> str:
    """Lowers the PTX's declared version to `newest`. Compilers declare the newest that they know,
    which an older assembler refuses. An instruction that really needs it is still refused."""
    return VERSION.sub(".version {}.{}".format(*min(version_of(text), newest)), text, count=1)


def architecture_of(text: str) -> str:
    return str(re.findall(r"^\s*\.target\s+sm_(\w+)", text, re.M)[0])


@dataclass(frozen=True)
class Call:
    """A call instruction in a function's body."""

    start: int  # offsets into the body
    end: int
    guard: str
    opcode: str
    result: str
    callee: str
    arguments: list[str]
    indirect: bool
    # A file's number, a line and the label of the function's name: its own, then each inliner's
    places: list[tuple[int, int, str]]


@dataclass(eq=False)
class Function:
    """A kernel or a device function. Its head and body can be edited as text."""

    name: str
    is_kernel: bool
    parameters: str
    head: str
    body: str | None  # None for a declaration

    def __str__(self) -> str:
        return self.head + (";" if self.body is None else "{" + self.body + "}")

    @property
    def is_exported(self) -> bool:
        return not self.is_kernel and self.head.lstrip().startswith((".visible", ".weak"))

    @cached_property
    def calls(self) -> list[Call]:
        calls = []
        place: tuple[int, ...] = ()
        chains: dict[tuple[int, ...], list[tuple[int, int, str]]] = {}
        for found in _CALL_OR_LOC.finditer(self.body or ""):
            if found["place"]:
                place = tuple(map(int, found["place"].split()))
                parent = tuple(map(int, (found["parent"] or "").split()))
                outer = chains.get(parent, [(parent[0], parent[1], "")]) if parent else []
                chains[place] = [(place[0], place[1], found["label"] or ""), *outer]
                continue
            calls.append(
                Call(
                    *found.span(),
                    guard=found["guard"] or "",
                    opcode=found["opcode"],
                    result=found["result"] or "",
                    callee=found["callee"],
                    arguments=(found["arguments"] or "").replace(",", " ").split(),
                    indirect=bool(found["prototype"]),
                    places=chains.get(place, []),
                )
            )
        return calls

    @cached_property
    def _definitions(self) -> dict[str, list[tuple[str, str]]]:
        definitions: dict[str, list[tuple[str, str]]] = {}
        for opcode, destinations, sources in _DESTINATION.findall(self.body or ""):
            for register in re.findall(r"%\w+", destinations):
                definitions.setdefault(register, []).append((opcode, sources.strip()))
        return definitions

    def _passed(self, call: Call, index: int) -> str:
        """The operand that is stored as that argument, or a register that nothing defines."""
        assert self.body is not None
        parameter = re.escape(call.arguments[index])
        store = re.compile(rf"st\.param\.\w+\s+\[{parameter}(?:\+0)?\]\s*,\s*([^\s;]+)\s*;")
        found = store.search(self.body, max(self.body.rfind("{", 0, call.start), 0), call.start)
        return found[1] if found else "%"

    def is_zero(self, call: Call, index: int) -> bool:
        """Whether that argument is a literal zero."""
        value = self._passed(call, index)
        return value == "0" or [source for _, source in self._definitions.get(value, ())] == ["0"]

    def symbol_passed(self, call: Call, index: int) -> str | None:
        """The variable whose address is this argument, if it is the same on every path."""
        value = self._passed(call, index)
        for _ in range(4):
            if not value.startswith("%"):
                return value
            definitions = self._definitions.get(value, [])
            if len(definitions) != 1 or not re.match(r"mov\.|cvta\.", definitions[0][0]):
                return None
            value = definitions[0][1]
        return None


@dataclass(eq=False)
class Variable:
    """A variable in global or constant memory, with its initializer if it has one."""

    name: str
    value: str | None
    text: str

    def __str__(self) -> str:
        return self.text


class Module:
    """A PTX file as a list of functions, variables and the text between them, less its comments."""

    def __init__(self, text: str) -> None:
        text = _COMMENT_OR_STRING.sub(lambda found: found[1] or "", text)
        preamble = _PREAMBLE.match(text)
        if not preamble:
            raise ValueError("not PTX: there is no .address_size directive")
        self.preamble = preamble[0]
        self.items = list(_split(text, preamble.end()))
        self.files = {int(number): unescape(name) for number, name in _FILE.findall(text)}
        self._strings = dict(_DEBUG_STRING.findall(text))
        self.variables = {v.name: v for v in self.items if isinstance(v, Variable)}
        self.functions = {
            f.name: f for f in self.items if isinstance(f, Function) and f.body is not None
        }
        self.kernels = [f for f in self.functions.values() if f.is_kernel]

    def __str__(self) -> str:
        return self.preamble + "".join(map(str, self.items))

    def chain(self, call: Call) -> list[Place]:
        """Where the call stands, and then each caller that it is inlined into."""

        def symbol(label: str) -> str:
            values = re.findall(r"\b\d+", self._strings.get(label, ""))
            return bytes(map(int, values)).partition(b"\0")[0].decode("latin-1")

        return [Place(self.files.get(n, ""), line, symbol(label)) for n, line, label in call.places]

    def remove_functions(self, pattern: str) -> None:
        self.items = [
            item
            for item in self.items
            if not (isinstance(item, Function) and re.fullmatch(pattern, item.name))
        ]

    def reachable(self, roots: Iterable[str]) -> set[str]:
        """The roots and every name that they mention, directly or not."""
        seen = set()
        waiting = list(roots)
        while waiting:
            name = waiting.pop()
            if name not in seen:
                seen.add(name)
                waiting += self._mentions.get(name, ())
        return seen

    @cached_property
    def address_taken(self) -> set[str]:
        """The functions that an indirect call might reach."""
        texts = [re.sub(_CALL, "", f.body or "") for f in self.functions.values()]
        texts += [v.value or "" for v in self.variables.values()]
        names = set(re.findall(NAME, " ".join(texts)))
        return {name for name, f in self.functions.items() if name in names and not f.is_kernel}

    @cached_property
    def _mentions(self) -> dict[str, set[str]]:
        known = {item.name for item in self.items if not isinstance(item, str)}
        mentions = {}
        for name, function in self.functions.items():
            mentions[name] = known.intersection(re.findall(NAME, function.body or ""))
            if any(call.indirect for call in function.calls):
                mentions[name] |= self.address_taken
        return mentions


def _split(text: str, at: int) -> Iterator[Function | Variable | str]:
    while found := _FUNCTION.search(text, at):
        yield from _split_variables(text[at : found.start()])
        at = found.end()
        body = None
        if found["end"] == "{":
            at = _after_closing_brace(text, at)
            body = text[found.end() : at - 1]
        is_kernel = found["kind"] == "entry"
        parameters = found["parameters"] or ""
        yield Function(found["name"], is_kernel, parameters, found[0][:-1], body)
    yield from _split_variables(text[at:])


def _split_variables(text: str) -> Iterator[Variable | str]:
    at = 0
    for found in _VARIABLE.finditer(text):
        yield text[at : found.start()]
        yield Variable(found["name"], found["value"], found[0])
        at = found.end()
    yield text[at:]


def _after_closing_brace(text: str, at: int) -> int:
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, at):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.end()
    raise ValueError("not PTX: a function has no closing brace")
