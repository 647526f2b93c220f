"""Quoting the source that a job ran. A job names the file, and a report is made to be passed on, so
little is read on the job's word, and nothing that has been written since the code was made."""

import functools
import linecache
import os
import pwd
from dataclasses import dataclass, field

from hostcall.facts.jobs import SourceTimes
from hostcall.facts.run import JobFacts
from hostcall.source_files.sources import NotShownError, inodes, key, read
from hostcall.wording import text

_CONTEXT = 2  # lines on each side


@dataclass
class Excerpt:
    """A few lines of source, or a note that says why there are none."""

    lines: dict[int, str] = field(default_factory=dict)  # by number
    note: str | None = None


class Sources:
    """Reads excerpts from source files, for the user's own local jobs alone."""

    def __init__(self) -> None:
        self._read = functools.lru_cache(16)(read)
        try:
            self._user = pwd.getpwuid(os.geteuid()).pw_name
        except KeyError:
            self._user = str(os.geteuid())

    def around(self, job: JobFacts, file: str | None, line: int | None) -> Excerpt:
        if not file or not line:
            return Excerpt(note="The source line is not known.")
        if isinstance(lines := self._lines(job, file), str):
            return Excerpt(note=lines)
        if not 0 < line <= len(lines):
            return Excerpt(note=f"The source was not found: the file here has no line {line}.")
        numbers = range(max(line - _CONTEXT, 1), min(line + _CONTEXT, len(lines)) + 1)
        return Excerpt({n: text.decode(lines[n - 1]) for n in numbers})

    def line(self, job: JobFacts, file: str, line: int | None) -> str:
        """Empty if it cannot be shown. The job's own process also has a notebook's cells."""
        if job.info.pid == os.getpid() and not os.path.exists(file) and file in linecache.cache:
            return linecache.getline(file, line or 0)
        return self.around(job, file, line).lines.get(line or 0, "")

    def whole(self, job: JobFacts, file: str) -> str:
        """Empty if it may not be what ran."""
        lines = self._lines(job, file)
        return "" if isinstance(lines, str) else text.decode(b"\n".join(lines))

    def _lines(self, job: JobFacts, file: str) -> list[bytes] | str:
        """Or else why they are not shown."""
        if job.host is not None or job.info.user != self._user:
            return "Source is read only for your own jobs on the local daemon."
        times = job.source_times or SourceTimes(began=job.info.started)
        path = os.path.join(times.folder or "", file)
        # A compiler's relative name is from wherever that ran.
        is_found = os.path.isabs(file) or file.endswith(".py") or key(file) in times.near
        if not is_found or not os.path.isabs(path):
            return "The source was not found: its name is relative."
        try:
            lines, about = self._read(path)
        except NotShownError as reason:
            return f"The source {reason}."
        # A copy or a move can bring an old mtime along, and a build may be older than the process.
        made = times.built.get(key(file), times.began)
        is_newer = about.st_mtime > made or about.st_ctime > max(made, times.began)
        # Moving a folder or switching a link changes no time of the file.
        if is_newer or any(times.inodes.get(at, now) != now for at, now in inodes(path).items()):
            return "The source is not shown: the file may differ from what ran."
        return lines
