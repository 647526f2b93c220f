"""What the driver is given in place of an image that the program loads."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from hostcall.core.run_settings import requested
from hostcall.driver import Driver
from hostcall.errors import HostcallError
from hostcall.facts.stacks import is_library
from hostcall.instrument import fatbin, trampolines
from hostcall.instrument.elf import BadImage
from hostcall.interposer import gpus
from hostcall.interposer.companion import preparing
from hostcall.postmortem.loaded_images import LoadedImages
from hostcall.system import processes
from hostcall.wire.jobs import runs
from hostcall.wording.text import decode

if TYPE_CHECKING:
    from hostcall.interposer.self_check import Verdict
    from hostcall.wire.jobs import notes

# Tells the interposer that a module is for the companion to connect, as trampolines.VARIABLE does.
FROM_PTX = "__hostcall_from_ptx"


class Images:
    """Instruments images, and knows those that have trampolines."""

    def __init__(self, driver: Driver, pid: int) -> None:
        self.patched: dict[bytes, trampolines.Patched] = {}  # by key
        self.others_free = False  # some kernel gives blocks to CUDA's own free
        self.notes: list[notes.Note] = []  # for every job: the user's builds, and any skip
        self._unfit_targets: set[tuple[str, ...]] = set()  # of images with no code for the GPU
        self.loaded = LoadedImages(keeps_all=requested.replay or bool(requested.save_launch))
        self._numbers = itertools.count(1)
        self._driver = driver
        self._pid = pid
        self._recent: processes.Mapping | None = None  # that held the last image
        self._verdict: Verdict | None = None

    @property
    def unfit_targets(self) -> list[str]:
        """What the images that have no code for the GPU were built for, if that is one thing."""
        return [*next(iter(self._unfit_targets))] if len(self._unfit_targets) == 1 else []

    def replacement(
        self, read: fatbin.Read, position: int, path: bytes
    ) -> tuple[bytes | None, bool, int]:
        """None if the image needs none, or cannot have one, which is then reported. Also returns
        whether it calls free, and the image's number. With no `path`, the position is an address in
        the program."""
        services, number = frozenset[bytes](), next(self._numbers)
        try:
            stored = self._find(read, position)
            mapped = b"" if path else self._file_at(position)
            file = path or mapped
            is_librarys = is_library(decode(file))
            made = preparing.prepared(stored, is_librarys)
            services = made.services
            self.loaded.add(number, made.outline, position if mapped else None, lambda: stored.code)
            if file and not is_librarys:
                self._note_build(stored.code, file)
            image = None
            if services and made.is_cubin:
                image = self._with_trampolines(made)
            elif services and (image := _through_the_pass(stored.code, self._architectures)):
                self.loaded.add_compiled(number, stored.code, image)
            return image, b"free" in services, number
        except (BadImage, HostcallError) as error:
            reason = str(error).strip().partition("\n")[0]
        except ModuleNotFoundError as error:
            reason = f"{error.name} is not installed: install hostcall's cuda or nvrtc extra"
        self.skip(reason, b"free" in services)
        return None, False, number

    def originals(self, read: fatbin.Read) -> Callable[[bytes, int | None], bytes]:
        """`LoadedImages.of_kernel`, for as long as `read` reads the program's memory."""
        code_at = functools.cache(lambda address: self._find(read, address).code)
        return functools.partial(self.loaded.of_kernel, code_at=code_at)

    def self_check(self, driver: Driver) -> Verdict:
        """`driver` has the context that the program is using, if there is one. Threads do not wait
        for each other here, since one may hold a lock that another's calls need."""
        from hostcall.interposer import self_check

        if not self._verdict:
            self._verdict = self_check.verdict(driver)
        return self._verdict

    def skip(self, reason: str, frees: bool = False) -> None:
        from hostcall.wire.jobs import notes

        if (incomplete := notes.Watched(all_code=False)) not in self.notes:
            self.notes.append(incomplete)
        self.others_free |= frees
        runs.report(runs.Skipped(f"a precompiled module: {reason[:300]}"))

    @functools.cached_property
    def _architectures(self) -> list[int]:
        return gpus.architectures(self._driver)

    def _find(self, read: fatbin.Read, position: int) -> fatbin.Stored:
        if not self._architectures:
            return fatbin.Stored(b"")
        force_ptx = os.environ.get("CUDA_FORCE_PTX_JIT", "0") != "0"
        stored = fatbin.find(read, position, self._architectures[-1], force_ptx)
        if not stored.data and (targets := fatbin.targets(read, position)):
            self._unfit_targets.add(targets)
        return stored

    def _note_build(self, code: bytes, path: bytes) -> None:
        from hostcall.source_files import sources  # a short program waits for each import

        whole = os.path.join(b"/proc/%d/cwd" % self._pid, path)
        self.notes += sources.notes_of_binary(whole, sources.named_in(code), self._pid)

    def _file_at(self, address: int) -> bytes:
        """Empty for an image that the program has made or read into its memory."""
        if not (mapping := self._recent) or not mapping.path or address not in mapping.span:
            mapping = self._recent = processes.mapping_at(self._pid, address)
        return mapping.path if mapping else b""

    def _with_trampolines(self, made: preparing.Prepared) -> bytes | None:
        architecture = gpus.only(self._architectures)
        if made.problem:
            raise BadImage(made.problem)
        if not (patched := made.patched):
            return None
        patched.require_fit(architecture)
        if (verdict := self.self_check(self._driver)).state != "passed":
            raise BadImage(str(verdict))
        self.patched[patched.key] = patched
        return made.image


def _through_the_pass(code: bytes, architectures: list[int]) -> bytes | None:
    from hostcall.compile import linker
    from hostcall.instrument import ptx

    text, architecture = code.decode("latin-1"), gpus.only(architectures)
    own = ptx.architecture_of(text)
    target = own if own.startswith(str(architecture)) else str(architecture)
    marked = f"{text}\n.visible .global .align 4 .u32 {FROM_PTX};\n"
    image = linker.load(marked, [], {}, {}, target)
    return image if b"__hostcall_sites" in image else None
