"""Running the steps that nvcc would, as `--dryrun` lists them."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_DEPENDENCIES = "-- Filter Dependencies -- > "
_LINE_MARKER = re.compile(rb'^# \d+ "((?:[^"\\\n<]|\\.)+)"([ \d]*)$', re.M)


@dataclass
class Step:
    """One command of nvcc's."""

    text: str  # for a shell

    @property
    def words(self) -> list[str]:
        return shlex.split(self.text)

    @property
    def tool(self) -> str:
        return os.path.basename(self.words[0])

    def value(self, option: str) -> str:
        return self.words[self.words.index(option) + 1]


class Plan:
    """The commands that nvcc would run for some arguments, and their environment."""

    def __init__(self, compiler: str, arguments: Sequence[str], scratch: str) -> None:
        self._arguments = arguments
        self.environment = {**os.environ, "TMPDIR": scratch}
        self.steps: list[Step] = []
        self._preprocessed: list[Path] = []
        command = [compiler, "--dryrun", *arguments]
        listed = subprocess.run(command, env=self.environment, capture_output=True)
        self.remarks = ""
        for line in os.fsdecode(listed.stderr).splitlines() if not listed.returncode else ():
            if found := re.fullmatch(r"#\$ (\w+)=(.*)", line):
                self.environment[found[1]] = found[2]
            elif line.startswith("#$ "):
                self.steps.append(Step(line[3:]))
            else:
                self.remarks += f"{line}\n"

    def run(self, step: Step) -> None:
        if step.text.startswith(_DEPENDENCIES):
            return self._write_dependencies(Path(step.text.removeprefix(_DEPENDENCIES).strip('" ')))
        if step.text.startswith("rm "):  # of files that may not have been made
            return Path(step.text[3:].strip('" ')).unlink(missing_ok=True)
        if "-E" in step.words and "-o" in step.words:
            self._preprocessed.append(Path(step.value("-o")))
        sys.stderr.flush()
        subprocess.run(step.text, shell=True, env=self.environment, check=True)

    def option(self, *names: str) -> str | None:
        """The value of one of nvcc's options."""
        for word, following in zip(self._arguments, [*self._arguments[1:], ""], strict=True):
            name, equals, value = word.partition("=")
            if name in names:
                return value if equals else following
        return None

    def _write_dependencies(self, path: Path) -> None:
        """nvcc does this step itself, from the line markers in what it has preprocessed."""
        own_only = self.option("-MMD", "--generate-nonsystem-dependencies-with-compile") is not None
        files: dict[str, bool] = {}
        while self._preprocessed:
            for name, is_system in included_in(self._preprocessed.pop(0)).items():
                files.setdefault(name, is_system)
        wanted = [
            _for_make(name)
            for name, is_system in files.items()
            if not (own_only and is_system) and os.path.isfile(name)
        ]
        target = self.option("-MT", "--dependency-target-name") or _for_make(
            self.option("-o", "--output-file") or f"{Path(next(iter(files))).stem}.o"
        )
        text = f"{target} : " + " \\\n    ".join(wanted) + "\n"
        if self.option("-MP", "--generate-dependency-targets") is not None:
            text += "".join(f"\n{name}:\n" for name in wanted[1:])
        path.write_bytes(os.fsencode(text))


def included_in(preprocessed: Path) -> dict[str, bool]:
    """Its files, and whether each is a system header."""
    files: dict[str, bool] = {}
    for name, flags in _LINE_MARKER.findall(preprocessed.read_bytes()):
        files.setdefault(os.fsdecode(re.sub(rb"\\(.)", rb"\1", name)), b"3" in flags.split())
    return files


def _for_make(name: str) -> str:
    return re.sub(r"[ #]", r"\\\g<0>", name).replace("$", "$$")
