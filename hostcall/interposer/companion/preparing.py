"""All that follows from an image's code alone.

torch loads a hundred megabytes of cubins in a first step, and the same ones in every run. So what
is made of a library's large cubin is kept in the cache, and a later run does not even unpack it.
"""

import contextlib
import re

import msgspec
import xxhash

from hostcall.errors import HostcallError
from hostcall.instrument import capsule, elf, fatbin, trampolines
from hostcall.instrument.elf import BadImage
from hostcall.postmortem.loaded_images import Outline

_LEAST_CACHED_BYTES = 512 << 10  # a smaller one is prepared as quickly as it is found
_PTX_IMPORTS = re.compile(rb"\.extern\s+\.func[^;{]*?\b(%s)\b" % b"|".join(trampolines.SERVICES))


class Prepared(msgspec.Struct):
    """A cubin or PTX, and for a cubin that imports services its copy with trampolines."""

    outline: Outline
    is_cubin: bool
    services: frozenset[bytes]  # that it seems to import, and that are not yet hostcall's
    image: bytes = b""
    patched: trampolines.Patched | None = None
    problem: str = ""  # why it cannot have trampolines


def prepared(stored: fatbin.Stored, is_librarys: bool) -> Prepared:
    """Raises BadImage if it cannot be unpacked."""
    if not is_librarys or stored.packed_cubin_size < _LEAST_CACHED_BYTES:
        return _prepare(stored.code)
    from hostcall.compile import cache  # a short program waits for each import

    name = f"{cache.key(stored.head, xxhash.xxh3_128_digest(stored.data))}.image"
    if content := cache.find(name):
        made = msgspec.msgpack.decode(content, type=Prepared)
    else:
        made = _prepare(stored.code)
        made.image = made.image and stored.replaced_by(made.image)
        with contextlib.suppress(HostcallError):  # then each run prepares it
            cache.store(name, msgspec.msgpack.encode(made))
    if made.patched and made.patched.architecture >= capsule.FIRST_ARCHITECTURE:
        # Its fatbin still tells of the capsule.
        made.image = fatbin.code_in(made.image, made.patched.architecture)
    return made


def _prepare(code: bytes) -> Prepared:
    outline = Outline.of(code)
    made = Prepared(outline, code.startswith(elf.MAGIC), _services_of(code, outline.names or code))
    try:
        if made.is_cubin and made.services and (added := trampolines.add(code)):
            made.image, made.patched = added
    except BadImage as error:
        made.problem = str(error)
    return made


def _services_of(code: bytes, names: bytes) -> frozenset[bytes]:
    if b"__hostcall_" in names:  # an adapter or `hostcall nvcc` has had it
        return frozenset()
    if code.startswith(elf.MAGIC):
        return frozenset(name for name in trampolines.SERVICES if b"\0%s\0" % name in names)
    return frozenset(_PTX_IMPORTS.findall(code))
