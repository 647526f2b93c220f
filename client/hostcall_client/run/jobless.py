"""The errors of processes that had no job, such as a forked child. `run` stores those itself."""

import functools
import os
import time
from collections.abc import Sequence

from hostcall.diagnosis import driver_errors
from hostcall.facts.driver_calls import CallEvent, stacks_of
from hostcall.interposer.companion import native_frames
from hostcall.source_files import sources
from hostcall.wire.jobs import notes
from hostcall.wire.layouts import texts


def notes_to_store(events: Sequence[CallEvent], status: int) -> list[notes.Note]:
    """None unless the events show an error. `status` is the run's."""
    stacks = (stack for event in events for stack in stacks_of(event))
    naming = [*native_frames.notes_of(stacks, set(), os.getpid())]
    native = {(n.library, n.address): n.frames for n in naming if isinstance(n, notes.NativeFrame)}
    ending = driver_errors.Ending(time.time(), run_status=status)
    named = functools.partial(texts.named_frames, native=native)
    if not driver_errors.errors(events, ending, named, {"job": "", "rank": None, "device": 0}):
        return []
    return [*sources.notes_of_process(os.getpid()), *naming, *events]
