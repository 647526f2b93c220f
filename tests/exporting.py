"""A run to export, and readers for what `hostcall export` writes."""

import contextlib
import json
from html.parser import HTMLParser

from hostcall.facts.memory import HeapHistory
from hostcall.wire.queries import control
from hostcall.wire.queries.connection import Connection
from hostcall_client import Client
from hostcall_client.daemons import Daemons
from support import Daemon, Processes

HOSTILE = '</pre><script>alert(1)</script><img src=x onerror="y">&amp;\'\x1b[2J\u202e'
SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")

SOURCE = r"""#include <hostcall.cuh>
extern "C" __global__ void leak(void** kept, const char* said) {
  kept[threadIdx.x] = malloc(100);  // <b>kept</b>
  if (threadIdx.x == 0) printf("%s\n", said);
  HC_CHECK(threadIdx.x != 1, "%s", said);
}
extern "C" __global__ void tidy() { void* volatile p = malloc(5000); free(p); printf("tidy\n"); }
"""
RANK = """
name, path, said = sys.argv[1:]
with hostcall.attach(name, echo=False) as job:
    module = job.compile(open(path).read(), filename=path)
    data = said.encode() + b"\\xff\\0"
    shared = job.shared(len(data), np.uint8)
    shared[:] = list(data)
    module["leak"]((1,), (4,), (job.xp.zeros(4, np.uint64), shared))
    job.synchronize()
    job.mark("<warm>")
    module["tidy"]((1,), (1,))
"""


def run_two_ranks(directory):
    name, source = "<i>exported</i>", directory / "a<b>.cu"
    source.write_text(SOURCE)
    with Processes() as processes:
        for rank in "01":
            labels = {"RANK": rank, "TORCHELASTIC_RUN_ID": directory.name}  # never reused
            processes.run(RANK, name, str(source), HOSTILE, **labels)
    return name


@contextlib.contextmanager
def opened(home):
    with Daemon(home), Client(home) as client:
        yield client


def history(client, job):
    with contextlib.closing(Daemons(client.status().home)) as daemons:
        return daemons.rows(None, control.GetHistory(job=job), HeapHistory)


def meddle(monkeypatch, change):
    """Each request passes through `change`, which may answer in the daemon's place."""
    real = Connection.one

    def one(self, request, *more):
        answer = change(request, lambda: real(self, request, *more))
        return real(self, request, *more) if answer is None else answer

    monkeypatch.setattr(Connection, "one", one)


def events_of(client, job, directory):
    client.export(job, "trace", directory / "trace.json")
    return json.loads((directory / "trace.json").read_bytes())["traceEvents"]


def among(events, category):
    return [event for event in events if event.get("cat") == category]


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text("utf-8"))
        self.text = "".join(data for _, data in self.texts)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, data):
        self.texts.append((self.lasttag, data))

    def all(self, name):
        return [attributes for found, attributes in self.tags if found == name]


def page_of(client, job, directory):
    client.export(job, "html", directory / "page.html")
    return Parsed(directory / "page.html")
