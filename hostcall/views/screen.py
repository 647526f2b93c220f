"""A Finding as text: one line, or one screen."""

import msgspec

from hostcall.diagnosis.finding import Finding, Kind, ThreadStack
from hostcall.facts.accesses import Address, Argument
from hostcall.facts.stacks import Frame
from hostcall.source_files.quoting import Sources
from hostcall.wording.text import indented, one_line

_MOST_QUOTED = 200  # characters


class SourceLine(msgspec.Struct):
    """A line of the user's, with its text if the file could be read."""

    role: str  # such as "launched at"
    file: str
    line: int | None
    text: str | None
    function: str = ""


class Diagnosis(msgspec.Struct, kw_only=True):
    """A finding in words, as `hostcall why --json` has it. `str` gives it as a screen."""

    verdict: str
    kind: Kind
    cause: str | None = None
    job: str | None = None  # the one to blame
    rank: int | None = None
    device: int | None = None
    host: str | None = None
    kernel: str | None = None
    launch_number: int | None = None
    stack: list[Frame] = []  # the host's
    source: list[SourceLine] = []
    evidence: list[str] = []
    next: str = ""  # what to try
    address: Address | None = None
    arguments: list[Argument] = []
    threads: list[ThreadStack] = []

    def __str__(self) -> str:
        lines, quoted = [], set()
        for each in self.source:
            where = str(Frame(each.file, each.line, each.function))
            is_new = bool(each.text) and where not in quoted
            quoted.add(where)
            if is_new or where not in self.verdict or each is not self.source[0]:
                lines.append(f"{each.role} {where}")
            lines += [f"    {each.text}"] * is_new
        lines += (f"- {fact}" for fact in self.evidence)
        lines += [f"next: {self.next}"] * bool(self.next)
        return "\n".join([indented(self.verdict), *map(one_line, lines)])


def worded(finding: Finding, sources: Sources | None = None) -> Diagnosis:
    """It reads the user's lines. `sources` saves reading a file again for each of many findings."""
    read = (sources or Sources()).line
    quotes = (read(each.job, each.file, each.line).strip() for each in finding.places)
    extent = "" if finding.private.verdict else finding.extent
    shown = Diagnosis(
        verdict=verdict_of(finding),
        kind=finding.kind,
        cause=finding.cause,
        kernel=finding.kernel,
        launch_number=finding.launch_number,
        stack=finding.stack,
        source=[
            SourceLine(each.role, each.file, each.line, text[:_MOST_QUOTED] or None, each.function)
            for each, text in zip(finding.places, quotes, strict=True)
        ],
        evidence=[*filter(None, [extent, *evidence_of(finding)])],
        next=finding.next,
        address=finding.private.address,
        arguments=finding.private.arguments,
        threads=finding.threads,
    )
    if job := finding.job:
        shown.job, shown.rank, shown.device, shown.host = job.job, job.rank, job.device, job.host
    elif failure := finding.failure:  # it is of one of a process's GPUs
        shown.rank, shown.host = failure.rank, failure.host
    return shown


def entry(finding: Finding, sources: Sources | None = None) -> str:
    """The screen with no advice, for a list of errors or for an exception. Its lines after the
    first are indented."""
    return indented(str(msgspec.structs.replace(worded(finding, sources), next="")))


def verdict_of(finding: Finding) -> str:
    """For whoever may read the job, as is all here but `public_headline`."""
    if finding.private.verdict:
        return finding.private.verdict
    if not (finding.failure and finding.private.reason):
        return finding.verdict
    what = finding.verdict.removesuffix(f": {finding.failure.message}")
    return f"{what}: {finding.private.reason}"


def evidence_of(finding: Finding) -> list[str]:
    displaced = [public_headline(finding)] if finding.private.verdict else []
    return [*finding.private.evidence, *displaced, *map(str, finding.evidence)]


def headline(finding: Finding) -> str:
    """The verdict and its extent. It is not escaped, and reads no file."""
    return finding.private.verdict or _with_extent(verdict_of(finding), finding)


def public_headline(finding: Finding) -> str:
    """The same with nothing private, for a log that others read."""
    return _with_extent(finding.verdict, finding)


def _with_extent(verdict: str, finding: Finding) -> str:
    return f"{verdict} ({finding.extent})" if finding.extent else verdict
