"""Asking GCC or Clang where it looks for headers, and which it has read."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hostcall.compile.dependencies import Recording
from hostcall.system import paths

_INSTALLED = (str(paths.INCLUDE), "/usr/include", "/usr/lib")
_SEARCH_LIST = re.compile(r"search starts here:\n(.*)^End of search list", re.M | re.S)
_LEFT_OUT = re.compile(r'^ignoring \w+ directory "(.*)"$', re.M)  # it may be made later
_RULE_WORD = re.compile(r"(?:\\[ \t]|[^ \t])+")
_RULE_ESCAPE = re.compile(r"\\([ \t#])|\$(\$)")


def record_search(command: list[str], recording: Recording) -> list[str]:
    """Records the directories that the command searches. Returns options to compile with."""
    done = subprocess.run(
        [*command, "-E", "-v", "-xc++", os.devnull],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=os.environ | {"LC_ALL": "C"},
    )
    said = os.fsdecode(done.stderr)
    if found := _SEARCH_LIST.search(said):
        listed = [line[1:] for line in found[1].split("\n") if line.startswith(" ")]
        recording.add_directories([".", *listed, *_LEFT_OUT.findall(said)], _INSTALLED)
    else:
        recording.mark_incomplete()
    recording.add_files(option[1:] for option in command if option.startswith("@"))  # more options
    if "\ngcc version " in said:  # it would name a link's target, and the link may be moved
        return ["-fno-canonical-system-headers"]
    return []


@contextlib.contextmanager
def record_files(recording: Recording) -> Iterator[list[str]]:
    """Gives the options that make a compilation list its headers, and then records those."""
    with tempfile.TemporaryDirectory() as scratch:
        rule = Path(scratch, "rule")
        yield ["-MD", "-MF", str(rule)]
        text = os.fsdecode(rule.read_bytes()) if rule.exists() else ""
    prerequisites = text.replace("\\\n", " ").partition("\n")[0].partition(": ")[2]
    files = [_RULE_ESCAPE.sub(r"\1\2", word) for word in _RULE_WORD.findall(prerequisites)]
    if not any(file.endswith("/stdio.h") for file in files):  # cpu/prelude.h includes it
        recording.mark_incomplete()
    recording.add_files(files)
