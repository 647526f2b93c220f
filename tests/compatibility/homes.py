"""Having a release write a home, and keeping that in an archive."""

import contextlib
import io
import json
import os
import re
import subprocess
import tarfile

from compatibility import home_programs
from compatibility.installs import wait_until
from fake_driver import dump_files, fixtures

_PAGE = 4096
_NO_PROCESS = 2**22 + 1  # above any pid of Linux


def write(install, home, scratch):
    """HOSTCALL_HOME must be `home`. It is shared, so that no job starts a daemon of its own."""

    def run(job, **environment):
        subprocess.run(install.script("home_jobs", job), env=os.environ | environment, check=True)

    @contextlib.contextmanager
    def paused(job):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(install.script("home_jobs", job), **pipes) as process:
            assert process.stdout.readline()
            yield process

    def rows(*query):
        return [json.loads(line) for line in install.run(*query, "--json").stdout.splitlines()]

    with install.serving(home, "--shared", "--job-output-bytes=512KiB") as daemon:
        for rank in "01":
            run("sim", RANK=rank, SLURM_JOB_ID="7", SLURM_STEP_ID="0")
        for job in ("asserted", "overran", "trapped", "idle", "warps", "evicted"):
            run(job)
        wait_until(lambda: rows("ps", "evicted")[0]["evicted"])
        with paused("hung") as hung:
            wait_until(lambda: len(rows("where", "hung")) == len(rows("tail", "hung")) == 2)
            hung.kill()
        wait_until(lambda: rows("ps", "hung")[0]["state"] == "lost")
        with paused("churned"):
            folder = home / "jobs" / rows("ps", "churned")[0]["id"]
            wait_until(lambda: not (folder / f"heap.{0:016x}").exists())
        _run_programs(install, scratch)
        with paused("spooled"), paused("orphaned") as orphaned:
            daemon.kill()
            daemon.wait()
            orphaned.kill()


def _run_programs(install, folder):
    fixtures.build_driver(folder)
    fixtures.build_libraries(folder)
    warp = dump_files.Warp(
        3, 70, dump_files.address_of(dump_files.STORE), dump_files.ILLEGAL_ADDRESS
    )
    (folder / "dump").write_bytes(dump_files.dump_of(warp))
    fake = {"LD_LIBRARY_PATH": str(folder), "FAKE_DUMP": str(folder / "dump")}
    for name in home_programs.PROGRAMS:
        done = install.run(*home_programs.arguments_of(name), **fake)
        assert b"recorded" in done.stderr and b"not instrumented" not in done.stderr, done.stderr


def pack(home, archive):
    """It leaves out the daemon's log, and replaces who and which process ran each job."""
    files = [home / "store.json", *home.glob("jobs/*/*"), *home.glob("spool/*")]
    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(files):
            data = path.read_bytes()
            if path.name == "job.json":
                data = _with_fields(data, user="ada", uid=1000, pid=_NO_PROCESS)
            member = tarfile.TarInfo(str(path.relative_to(home)))
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


def unpack(archive, home):
    """The jobs become the caller's, since a spool file counts only if its job's user owns it."""
    for name, data in contents(archive).items():
        path = home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.name == "job.json":
            data = _with_fields(data, uid=os.getuid())
        _write_with_holes(path, data)
    return home


def contents(archive):
    with tarfile.open(archive) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def _with_fields(record, **fields):
    """Every other byte stays as the release wrote it."""
    for name, value in fields.items():
        pattern = rf'"{name}":(\d+|"[^"]*")'.encode()
        record, count = re.subn(pattern, f'"{name}":{json.dumps(value)}'.encode(), record)
        assert count == 1
    return record


def _write_with_holes(path, data):
    with path.open("wb") as file:
        file.truncate(len(data))
        for start in range(0, len(data), _PAGE):
            page = data[start : start + _PAGE]
            if page != bytes(len(page)):
                file.seek(start)
                file.write(page)
