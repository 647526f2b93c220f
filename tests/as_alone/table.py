"""The table of cases, and how a case starts its program."""

import os
import select
import subprocess

from fake_driver.fixtures import build_habits, built_once
from fake_driver.paths import IMAGES
from support import COMMAND

IMAGE = IMAGES / "nvcc13.cubin"
SIX = b"before\n" + b"x\n" * 6 + b"after\n"
BEGIN = "import signal, time; start(); first, _ = kernels()\n"
TABLE = {}


def case(expected, *variants):
    """A case is given a Way, and returns what it has seen. `expected` may take the variant."""

    def add(function):
        for given in [(variant,) for variant in variants] or [()]:
            name = "-".join([function.__name__, *(getattr(v, "name", str(v)) for v in given)])
            wanted = expected(*given) if callable(expected) else expected
            TABLE[name] = lambda way, given=given: function(way, *given), wanted

    return add


class Way:
    """Starts programs plainly, or under `run`, each in a session of its own."""

    def __init__(self, request, stack, is_watched):
        self.fixture = request.getfixturevalue
        self.python = self.fixture("fake")
        self.folder = self.fixture("tmp_path") / ("watched" if is_watched else "plain")
        self.folder.mkdir()
        self.is_watched = is_watched
        self.stack = stack

    def command(self, *words, flags=()):
        return [*map(str, [*([*COMMAND, "run", *flags, "--"] if self.is_watched else []), *words])]

    def start(self, *words, flags=(), around=(), env=None, **options):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        settings = {**streams, "bufsize": 0, "cwd": self.folder, "start_new_session": True}
        command = [*around, *self.command(*words, flags=flags)]
        process = subprocess.Popen(command, env=os.environ | (env or {}), **settings | options)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def run(self, *words, **options):
        """Its status and its output. Its standard error has nothing but hostcall's remarks."""
        process = self.start(*words, **options)
        out, err = process.communicate(timeout=60)
        assert all(line.startswith((b"hostcall: ", b"    ")) for line in err.splitlines()), err
        return process.returncode, out

    def habit(self, name):
        return built_once(self.fixture("fake_folder"), build_habits) / "habits", IMAGE, name


def line_from(process):
    assert select.select([process.stdout], [], [], 60)[0], "the program says nothing"
    return process.stdout.readline().strip().decode()


def go_on(process):
    process.stdin.write(b"\n")
