"""The notes that tell what was behind a job's fatal failure."""

from dataclasses import dataclass, field

from hostcall.wire.jobs import notes

_MOST_COPIED = 32

FaultNote = (
    notes.Dumped
    | notes.Instruction
    | notes.Implicated
    | notes.Rerun
    | notes.Retried
    | notes.Inspected
    | notes.Copied
    | notes.Accessed
    | notes.Given
    | notes.Held
    | notes.Input
    | notes.Unread
    | notes.Overtaken
)


@dataclass
class FaultNotes:
    """However many a job writes, it keeps only a few."""

    dumped: notes.Dumped | None = None
    instruction: notes.Instruction | None = None
    implicated: notes.Implicated | None = None
    rerun: notes.Rerun | None = None
    retried: notes.Retried | None = None
    inspected: notes.Inspected | None = None
    originals: dict[tuple[str, int | None], tuple[str, int]] = field(default_factory=dict)
    accessed: notes.Accessed | None = None
    given: list[notes.Given] = field(default_factory=list)
    held: list[notes.Held] = field(default_factory=list)
    inputs: list[notes.Input] = field(default_factory=list)
    unread: str | None = None
    overtaken: notes.Overtaken | None = None

    def take(self, note: FaultNote) -> None:
        match note:
            case notes.Dumped():
                self.dumped = self.dumped or note
            case notes.Instruction():
                self.instruction = self.instruction or note
            case notes.Implicated():
                self.implicated = self.implicated or note
            case notes.Rerun():
                self.rerun = note
            case notes.Retried():
                self.retried = note
            case notes.Inspected():
                self.inspected = note
            case notes.Copied() if len(self.originals) < _MOST_COPIED:
                if max(len(note.copy[0]), len(note.original[0])) <= notes.MAX_NAME_BYTES:
                    self.originals[note.copy] = note.original
            case notes.Accessed():
                self.accessed = note
            case notes.Given():
                self.given += [note] * (len(self.given) < notes.MAX_ARGUMENTS)
            case notes.Held():
                self.held += [note] * (len(self.held) < notes.MAX_ARGUMENTS)
            case notes.Input():
                self.inputs += [note] * (len(self.inputs) < notes.MAX_INPUTS)
            case notes.Unread():
                self.unread = note.reason
            case notes.Overtaken():
                self.overtaken = self.overtaken or note
