"""`run --save-launch` and `replay`, on the fake driver."""

import contextlib
import io
import random
import stat
import subprocess
import zipfile

import pytest

from hostcall.errors import HostcallError
from hostcall.postmortem.rerun.launch_file import LaunchFile
from support import COMMAND, under_run

pytestmark = pytest.mark.usefixtures("fake_libraries")

PROGRAM = """start(); first, _ = kernels()
neighbour, script = Tensor(512), Tensor(512)
ctypes.memmove(neighbour.address, b"a secret", 8)
ctypes.memmove(script.address, b"stray 7000000 1\\0", 16)
launch(first, given=[script.address])
wait()
"""


@pytest.fixture
def saved(fake, monkeypatch, tmp_path):
    monkeypatch.setenv("FAKE_PARAMETERS", "8")
    monkeypatch.setenv("FAKE_SCRIPT_IS_PARAMETER", "1")
    path = tmp_path / "a crash.launch"
    _, err, _ = under_run(*fake(PROGRAM), flags=["--save-launch", str(path), "--no-replay"])
    assert f"`hostcall replay '{path}'`" in err, err
    return path


def replay(*arguments):
    done = subprocess.run(
        [*COMMAND, "replay", *map(str, arguments)], capture_output=True, text=True
    )
    return done.returncode, done.stderr


def test_it_fails_again_after_its_program_has_gone(saved):
    said = "hostcall: first has failed with CUDA_ERROR_ILLEGAL_ADDRESS, as it had in the program\n"
    assert replay(saved) == (1, said)
    assert replay(saved, "--", "sh", "-c", 'echo tool >&2; "$@"', "sh")[1].startswith(
        "tool\nhostcall"
    )


def test_it_is_its_owners_alone_and_has_no_other_tensor(saved):
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600 and b"a secret" not in saved.read_bytes()
    assert not [*saved.parent.glob(".hostcall*")]


def test_a_file_that_is_cut_short_foreign_or_newer_gets_one_line(saved):
    whole, newer = saved.read_bytes(), io.BytesIO()
    with zipfile.ZipFile(newer, "w") as archive:
        archive.writestr("hostcall-launch.json", '{"format": 2}')
    for content, said in (
        (whole[:-30], "or is damaged"),
        (whole.replace(b"stray", b"spray"), "or is damaged"),
        (b"", "is not a launch"),
        (b"print('hello')\n", "is not a launch"),
        (newer.getvalue(), "has format 2, which needs a newer hostcall"),
    ):
        saved.write_bytes(content)
        status, err = replay(saved)
        assert (status, err.count("\n")) == (2, 1) and said in err, err


def test_any_damage_is_refused_or_changes_nothing(saved):
    def read(content):
        file = LaunchFile(io.BytesIO(content), "it")
        return file.launch, file.code, [*file.memory()]

    whole, chance, refused = saved.read_bytes(), random.Random(1), 3000
    right = read(whole)
    for _ in range(refused):
        damaged = bytearray(whole)
        for _ in range(chance.randint(1, 3)):  # mostly in the headers, which are at both ends
            at = chance.choice([chance.randrange(len(whole)), *chance.sample(range(-300, 100), 2)])
            damaged[at : at + chance.choice([1, 1, 1, 9]) or None] = chance.randbytes(1)
        with contextlib.suppress(HostcallError):
            assert read(bytes(damaged)) == right
            refused -= 1
    assert refused > 2000


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["/dev/null"], "not a regular file"),
        (["/no/such/folder/file"], "cannot write in /no/such/folder"),
        (["file", "--exact"], "cannot go with"),
    ],
)
def test_a_file_that_could_not_be_written_is_refused_before_the_program_starts(flags, said):
    command = [*COMMAND, "run", "--save-launch", *flags, "--", "echo", "started"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "") and said in done.stderr
