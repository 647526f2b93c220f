"""Asking the installed hostcall, and comparing what it says with a record.

As a script, it reads queries and prints their answers. An argument is a daemon to connect to.
"""

import collections
import json
import sys
import tempfile
from pathlib import Path

from compatibility.installs import TODAY
from hostcall import HostcallError
from hostcall_client import Client

VARIES = "<varies>"  # in a record, for a value that depends on when or where it is asked


def ask_again(install, record, *host):
    """Puts the queries of a record's file to an install, and returns how its answers differ."""
    entries = [json.loads(line) for line in record.read_text().splitlines()]
    assert entries
    found = install.exchange("answers", *host, given=[entry["query"] for entry in entries])
    return [
        f"{entry['query']}: {difference}"
        for entry, answer in zip(entries, found, strict=True)
        for difference in differences(entry["answer"], answer)
    ]


def differences(recorded, found, place="answer"):
    """An object may have more keys than it had. Everything else must be equal."""
    if recorded == VARIES:
        return
    if isinstance(recorded, dict) and isinstance(found, dict):
        for key, value in recorded.items():
            if key in found:
                yield from differences(value, found[key], f"{place}.{key}")
            else:
                yield f"{place}.{key} is gone"
    elif isinstance(recorded, list) and isinstance(found, list) and len(recorded) == len(found):
        for index, pair in enumerate(zip(recorded, found, strict=True)):
            yield from differences(*pair, f"{place}[{index}]")
    elif recorded != found or type(recorded) is not type(found):
        yield f"{place} was {recorded!r:.300}, and is {found!r:.300}"


def _plain(value, host):
    """As JSON can hold it. A row that names `host` looks as a local daemon's does."""
    if isinstance(value, bytes):
        return {"bytes": value.decode("latin-1")}
    if isinstance(value, list | tuple):
        return [_plain(item, host) for item in value]
    if isinstance(value, dict):
        fields = {key: _plain(item, host) for key, item in value.items()}
        if host and "host" in fields:
            fields["host"] = None if fields["host"] == host else f"not {host}"
        return fields
    if value is None or isinstance(value, str | int | float):
        return value
    names = [name for name in dir(value) if not name.startswith("_")]
    fields = {name: getattr(value, name) for name in names if not callable(getattr(value, name))}
    return _plain({"class": type(value).__name__, **fields}, host)


def _joined(chunks):
    """Where `raw` ends a chunk is no promise."""
    joined = []
    for chunk in chunks:
        if isinstance(chunk, bytes) and joined and isinstance(joined[-1], bytes):
            joined[-1] += chunk
        else:
            joined.append(chunk)
    return joined


def _exported(client, job, format):
    """What an export holds, less its wording."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "export")
        client.export(job, format, path)
        if format == "trace":
            events = json.loads(path.read_bytes())["traceEvents"]
            counts = collections.Counter(event.get("cat") for event in events)
            return {kind: counts[kind] for kind in ("lines", "errors", "marks", "gaps", "heap")}
        if format == "home":
            return sorted(record.parent.name for record in path.glob("jobs/*/job.json"))
        return job in path.read_text()


def _call(client, method, arguments, keywords):
    if method == "export":
        return _exported(client, *arguments)
    result = getattr(client, method)(*arguments, **keywords)
    if method == "why":
        kept = ("kind", "job", "rank", "kernel", "launch_number", "stack")
        return {name: getattr(result, name) for name in kept}
    if method == "status":
        return {name: getattr(result, name) for name in ("jobs", "running", "problems")}
    return _joined(result) if method in ("tail", "raw") else result


def _command(arguments, host):
    done = TODAY.run(*arguments, *(["--connect", host] if host else []))
    if "--json" in arguments:
        return {"status": done.returncode, "rows": [*map(json.loads, done.stdout.splitlines())]}
    return {"status": done.returncode, "output": done.stdout}


def _answer(client, query, host):
    if "command" in query:
        return _command(query["command"], host)
    try:
        return _call(client, **query)
    except HostcallError:
        return {"raises": "HostcallError"}
    except ValueError:
        return {"raises": "ValueError"}


def main(host=None):
    with Client(connect=[host] if host else []) as client:
        answers = [_answer(client, query, host) for query in json.load(sys.stdin)]
    json.dump(_plain(answers, host), sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
