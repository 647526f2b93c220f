"""Finding the variables that hold many of the GPU's arrays. It runs none of the program's code,
and this Python may have no hostcall."""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

_MANY = 3  # items of a container
_MOST_VISITS, _MOST_NODES, _MOST_HOLDERS = 200_000, 20_000, 64
_DEEPEST, _MOST_NAMED, _SAMPLES = 6, 32, 8
_SEQUENCES = (list, tuple, set, collections.deque)
_NO_DATA = (type, types.ModuleType, types.FunctionType, str, bytes, int, float)


def holders(frames: Iterable[types.FrameType]) -> list[dict[str, object]]:
    """As `Holder` of hostcall.facts.shortage. It goes level by level, so that the shortest name
    wins, and one large structure cannot use up the search."""
    waiting: collections.deque[tuple[str, str, Any, int]] = collections.deque()
    for frame in frames:
        function = frame.f_code.co_name
        for scope, names in (("<module>", frame.f_globals), (function, frame.f_locals)):
            waiting += ((name, scope, value, 0) for name, value in _named(dict(names)))
    found: list[dict[str, object]] = []
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_VISITS:
        name, function, value, depth = waiting.popleft()
        if id(value) in seen or depth > _DEEPEST:
            continue
        seen.add(id(value))
        if holder := _as_holder(value):
            found.append({"name": name[:200], "function": function[:200], **holder})
        waiting += ((name + step, function, part, depth + 1) for step, part in _parts(value))
    return found[:_MOST_HOLDERS]


def _as_holder(value: Any) -> dict[str, object] | None:
    if (nodes := _graph_size(value)) >= _MANY:
        return {"nodes": nodes}
    if len(items := _items(value)) < _MANY:
        return None
    sampled = items[len(items) // 2 :: max(len(items) // 2 // _SAMPLES, 1)][:_SAMPLES]
    arrays = [each for item in sampled for each in itertools.islice(_arrays_in(item, 3), 4)]
    addresses = [address for each in arrays if (address := _address(each))]
    has_graphs = any(map(_graph_size, arrays[:4]))
    return (
        addresses and {"items": len(items), "addresses": addresses, "has_graphs": has_graphs}
    ) or None


def _items(value: Any) -> list[Any]:
    """By the methods of the base classes, since a subclass may have its own."""
    if issubclass(type(value), dict):
        return [*dict.values(value)]
    base: Any = next((each for each in _SEQUENCES if issubclass(type(value), each)), None)
    return [*base.__iter__(value)] if base else []


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Each with what is added to the whole's name. A key is shown only if it could be a name."""
    if issubclass(type(value), _NO_DATA) or _is_array(value):
        return
    if items := _items(value):
        keys = [*dict.keys(value)] if issubclass(type(value), dict) else range(len(items))
        for key, item in zip(keys[:_MOST_NAMED], items):  # noqa: B905, as Python 3.8 has no strict
            is_plain = type(key) is int or (type(key) is str and key.isidentifier())
            yield f"[{key!r}]" if is_plain and len(keys) <= _MOST_NAMED else "[...]", item
    with contextlib.suppress(AttributeError, TypeError):
        attributes = dict(_named(object.__getattribute__(value, "__dict__")))
        if "_parameters" in attributes:  # a model's weights are no leak
            del attributes["_parameters"]
            attributes.update(_named(attributes.pop("_modules", {})))
        yield from ((f".{name}", part) for name, part in attributes.items())


def _named(names: dict[Any, Any]) -> list[tuple[str, Any]]:
    return [(k, v) for k, v in dict.items(names) if type(k) is str and not k.startswith("__")]


def _arrays_in(value: Any, depth: int) -> Iterator[Any]:
    if _is_array(value):
        yield value
    for _, part in _parts(value) if depth else ():
        yield from _arrays_in(part, depth - 1)


def _class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _is_array(value: Any) -> bool:
    kinds = ("torch", "Tensor"), ("cupy", "ndarray"), ("jax._src.array", "ArrayImpl")
    return any(type(value) is _class(*kind) for kind in kinds)


def _address(array: Any) -> int:
    """Of the whole block, since a view keeps all of it. Zero if it is not on a GPU."""
    with contextlib.suppress(Exception):
        if type(array) is _class("torch", "Tensor"):
            return int(array.is_cuda and array.untyped_storage().data_ptr())
        if type(array) is _class("cupy", "ndarray"):
            return int(array.data.mem.ptr)
        return int(array.unsafe_buffer_pointer())
    return 0


def _graph_size(value: Any) -> int:
    """The nodes of a tensor's autograd graph, up to a limit."""
    if type(value) is not _class("torch", "Tensor") or not value.is_cuda:
        return 0
    nodes = [*filter(None, [value.grad_fn])]
    known = {*map(id, nodes)}
    for node in nodes:
        for earlier, _ in node.next_functions if len(nodes) < _MOST_NODES else ():
            if earlier is not None and id(earlier) not in known:
                known.add(id(earlier))
                nodes.append(earlier)
    return len(nodes)
