"""The part of the public surface that can be read from objects: names, flags and messages.

Each function yields facts. A fact is one line, which stays true when something is added.
"""

import contextlib
import inspect
import pkgutil
import sys
from unittest import mock

import click
import msgspec

import hostcall
import hostcall_client
from compatibility import private

_MADE_BY_HOSTCALL = ("Job", "Kernel", "Module")  # so their constructors are private
_SPECIAL_METHODS = ("__call__", "__enter__", "__exit__", "__getitem__")


def python_api(instances):
    """`instances` show the attributes that their classes do not."""
    yield f"hostcall.__version__ is a {type(hostcall.__version__).__name__}"
    instances = {type(instance): instance for instance in instances}
    for module in (hostcall, hostcall_client, _triton_module()):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path
            if inspect.isclass(value):
                yield from _class(path, value, instances.get(value, value))
            elif callable(value):
                yield from _arguments(path, value)


def _triton_module():
    """Only its signatures are read, so it does without Triton."""
    triton = mock.MagicMock()
    triton.language.core.builtin = lambda function: function
    modules = {"triton": triton, "triton.language": triton.language}
    modules["triton.language.core"] = triton.language.core
    with mock.patch.dict(sys.modules, modules):
        return pkgutil.resolve_name("hostcall.triton")


def _class(path, kind, instance):
    if issubclass(kind, BaseException):
        yield from (f"{path} is a {base.__name__}" for base in kind.__mro__[1:-1])
    if kind.__name__ not in _MADE_BY_HOSTCALL:
        with contextlib.suppress(ValueError):  # Python's own exceptions have no signature
            yield from _arguments(path, kind)
    inherited = dir(BaseException) if issubclass(kind, BaseException) else []
    for name in dir(instance):
        if name in inherited or (name.startswith("_") and name not in _SPECIAL_METHODS):
            continue
        yield f"{path}.{name}"
        member = getattr(instance, name)
        if inspect.ismethod(member) and (name == "__call__" or name not in _SPECIAL_METHODS):
            yield from _arguments(f"{path}.{name}", member)


def _arguments(path, function):
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        name, kind = parameter.name, parameter.kind
        if name.startswith("_") or kind is parameter.VAR_POSITIONAL:
            continue
        if kind is parameter.VAR_KEYWORD:
            # A Client's are a fixed few, which the recorded queries pass and which may get names.
            if not path.startswith("hostcall_client.Client."):
                yield f"{path}() takes any keyword"
            continue
        if kind is not parameter.KEYWORD_ONLY:
            yield f"{path}() takes {name} at position {position}"
        if kind is not parameter.POSITIONAL_ONLY:
            yield f"{path}() takes {name} by keyword"
        if parameter.default is parameter.empty:
            required.append(name)
        else:
            yield f"{path}() has {name}={parameter.default!r}"
    yield f"{path}() requires {sorted(required)}"


def commands():
    root = pkgutil.resolve_name(private.COMMANDS)
    context = click.Context(root, **root.context_settings)
    yield from _command("hostcall", root, context)
    for name in root.list_commands(context):
        command = root.get_command(context, name)
        yield from _command(f"hostcall {name}", command, click.Context(command, context))


def _command(path, command, context):
    required, position = [], 0
    for parameter in command.get_params(context):
        if isinstance(parameter, click.Argument):
            spellings, takes = [f"argument {position}"], "a value"
            position += 1
        else:
            spellings = [*parameter.opts, *parameter.secondary_opts]
            takes = "no value" if parameter.is_flag else "a value"
        for spelling in spellings:
            yield f"{path} {spelling} takes {takes}"
            if parameter.multiple or parameter.nargs == -1:
                yield f"{path} {spelling} may be repeated"
            if isinstance(parameter.default, str | int | float) and takes == "a value":
                yield f"{path} {spelling} is {parameter.default} by default"
            for choice in getattr(parameter.type, "choices", ()):
                yield f"{path} {spelling} may be {choice}"
        if parameter.required:
            required.append(max(spellings, key=len))
    yield f"{path} requires {sorted(required)}"


def messages():
    for name, places in private.MESSAGES.items():
        for place in places:
            yield from _wire_type(name, msgspec.inspect.type_info(pkgutil.resolve_name(place)))


def _wire_type(path, kind):
    """By what is sent: tags and the encoded names of fields, and never a class's name."""
    types = msgspec.inspect
    match kind:
        case types.Metadata():
            yield from _wire_type(path, kind.type)
        case types.UnionType():
            for member in kind.types:
                yield from _wire_type(path, member)
        case types.StructType():
            yield from _wire_struct(path, kind)
        case types.ListType():
            yield from _wire_type(f"{path}[]", kind.item_type)
        case types.TupleType():
            for index, item in enumerate(kind.item_types):
                yield from _wire_type(f"{path}[{index} of {len(kind.item_types)}]", item)
        case types.DictType():
            yield from _wire_type(f"{path}{{key}}", kind.key_type)
            yield from _wire_type(f"{path}{{value}}", kind.value_type)
        case types.LiteralType():
            yield from (f"{path} may be {value!r}" for value in kind.values)
        case _:
            yield f"{path} may be {type(kind).__name__.removesuffix('Type').lower()}"


def _wire_struct(path, struct):
    if struct.tag is not None:
        path = f"{path}<{struct.tag_field}={struct.tag}>"
    required = sorted(field.encode_name for field in struct.fields if field.required)
    yield f"{path} is {'an array' if struct.array_like else 'a map'} that requires {required}"
    for field in struct.fields:
        place = f"{path}.{field.encode_name}"
        yield from _wire_type(place, field.type)
        if field.default is not msgspec.NODEFAULT:
            yield f"{place} is {field.default!r} by default"
        elif field.default_factory is not msgspec.NODEFAULT:
            yield f"{place} is {field.default_factory()!r} by default"
