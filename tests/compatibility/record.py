"""Records the installed hostcall as a release: `python -m compatibility.record NAME COMMIT`, in tests/."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import zstandard

from compatibility import homes, queries
from compatibility.answers import VARIES
from compatibility.installs import TODAY
from compatibility.releases import CHECKOUT, Release


def record(release, scratch):
    install = TODAY
    assert install.run("--version").stdout.decode() == f"hostcall {release.version}\n"
    # Nothing of the recorder's settings, ranks or labels may reach the record.
    path = os.environ["PATH"]
    os.environ.clear()
    os.environ.update(PATH=path, HOME=str(scratch), HOSTCALL_BACKEND="cpu")

    surface = install.exchange("surface")
    for section, facts in surface.items():
        assert facts and not facts[0].startswith("FAILED"), (section, facts)
    (release.record / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")

    archive = release.record / "home.tar.xz"
    os.environ["HOSTCALL_HOME"] = str(scratch / "home")
    homes.write(install, scratch / "home", scratch)
    homes.pack(scratch / "home", archive)
    for name, data in homes.contents(archive).items():
        data = zstandard.decompress(data) if name.endswith(".zst") else data
        for word in (scratch, CHECKOUT, Path(install.python).parent.parent, socket.gethostname()):
            assert len(str(word)) < 4 or str(word).encode() not in data, f"{name} names {word}"

    probes = [queries.call("tail", "churned"), queries.call("tail", "sim", rank=1)]
    churned, sim = _ask(install, archive, probes)
    address, moment = int(churned[0]["text"], 16), (sim[1]["time"] + sim[2]["time"]) / 2
    for name, asked in (
        ("client", queries.of_client(address, moment)),
        ("commands", queries.of_commands(address)),
    ):
        answers = _agreed(_ask(install, archive, asked), _ask(install, archive, asked))
        with (release.record / f"{name}.jsonl").open("w") as file:
            for query, answer in zip(asked, answers, strict=True):
                print(json.dumps({"query": query, "answer": answer}), file=file)


def _ask(install, archive, asked):
    with tempfile.TemporaryDirectory() as home, install.serving(homes.unpack(archive, Path(home))):
        os.environ["HOSTCALL_HOME"] = home
        return install.exchange("answers", given=asked)


def _agreed(first, second):
    """Two copies differ only in times, such as when the daemon found that a job had ended."""
    if isinstance(first, dict):
        return {key: _agreed(value, second[key]) for key, value in first.items()}
    if isinstance(first, list):
        return [_agreed(*pair) for pair in zip(first, second, strict=True)]
    assert first == second or isinstance(first, float), (first, second)
    return first if first == second else VARIES


def main(name, commit):
    release = Release(name)
    release.record.mkdir()  # a record is written once
    lookup = ["git", "-C", CHECKOUT, "rev-parse", "--verify", f"{commit}^{{commit}}"]
    (release.record / "commit").write_bytes(subprocess.check_output(lookup))
    with tempfile.TemporaryDirectory() as scratch:
        record(release, Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
