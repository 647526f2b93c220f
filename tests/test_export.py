"""`hostcall export`: homes that give the same reports, traces, and pages."""

import base64
import contextlib
import hashlib
import json
import os
import struct
from html.parser import HTMLParser

import msgspec
import pytest

from fake_device import FREE, MALLOC, FakeDevice, text
from hostcall import HostcallError
from hostcall.wire import control, notes, reports
from hostcall.wire.connection import Connection
from hostcall_client import Client
from hostcall_client.export import page, trace
from hostcall_client.export.sources import Sources
from support import Daemon, Processes, eventually, hostcall_command, story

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


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The name of two ranks that have printed, failed, leaked and set a mark."""
    name, source = "<i>exported</i>", tmp_path_factory.mktemp("source") / "a<b>.cu"
    source.write_text(SOURCE)
    with Processes() as processes:
        for rank in "01":
            labels = {"RANK": rank, "TORCHELASTIC_RUN_ID": source.parent.name}  # never reused
            processes.run(RANK, name, str(source), HOSTILE, **labels)
    return name


@contextlib.contextmanager
def opened(home):
    with Daemon(home), Client(home) as client:
        yield client


def history(client, job):
    return client._daemons.rows(None, control.GetHistory(job=job), reports.HeapHistory)


def all_reports(client, job):
    ids = [found.id for found in client.ps(job)]
    rows = [*client.ps(job), *client.tail(job), *client.errors(job), *client.where(job)]
    rows += [*client.allocs(job), *client.allocs(job, launches=True), *client.leaks(job)]
    return rows + [history(client, id) for id in ids]


def churn(device, rounds):
    """Each round keeps one more byte."""
    for round in rounds:
        blocks = [(4096 + (round * 32 + lane) * 64, 1) for lane in range(32)]
        device.blocks(MALLOC, blocks)
        device.blocks(FREE, blocks[1:])
    device.wait()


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


def test_a_copied_home_gives_the_same_reports(run, client, tmp_path):
    done = hostcall_command("export", run, "--format", "home", "-o", tmp_path / "copy")
    assert done.stdout == done.stderr == b""
    with opened(tmp_path / "copy") as copy:
        assert [job.rank for job in copy.ps()] == [1, 0]
        assert all_reports(copy, run) == all_reports(client, run)
        assert [line.text for line in copy.tail(run, since="<warm>")] == ["tidy"] * 2
        assert not copy.status().problems


def test_a_running_job_is_copied_as_it_stood(client, tmp_path, monkeypatch):
    def go_on(request, _):
        if isinstance(request, control.ReadFile):
            device.print(b"later\n")
            device.blocks(FREE, [(64, 0)])
            device.wait()

    (tmp_path / "copy").mkdir()
    with FakeDevice() as device:
        device.print(b"before\n")
        device.blocks(MALLOC, [(64, 10)])
        device.wait()
        meddle(monkeypatch, go_on)
        client.export(device.id, "home", tmp_path / "copy")
    assert sorted(os.listdir(tmp_path / "copy")) == ["jobs", "store.json"]
    with opened(tmp_path / "copy") as copy:
        [job] = copy.ps()
        assert (job.state, job.lines, job.problems) == ("lost", 1, ["it was copied while it ran"])
        assert story(copy, job.id) == ["before"]
        assert [(leak.bytes, leak.exact) for leak in copy.leaks(job.id)] == [(10, True)]


@pytest.mark.serve("--job-output-bytes=512KiB")
def test_a_copy_outlasts_eviction_and_a_new_checkpoint(daemon, client, tmp_path, monkeypatch):
    def overtake(request, _):
        if isinstance(request, control.ReadFile) and (kind := request.name[:5]) in pending:
            pending.pop(kind)()
            eventually(lambda: not (directory / request.name).exists())

    with FakeDevice() as device:
        directory = daemon.home / "jobs" / device.id
        churn(device, range(1000))
        device.flood(100)
        eventually(lambda: list(directory.glob("books.*")))
        pending = {
            "books": lambda: churn(device, range(1000, 2000)),
            "print": lambda: device.flood(200),
        }
        meddle(monkeypatch, overtake)
        client.export(device.id, "home", tmp_path / "copy")
    assert not pending
    with opened(tmp_path / "copy") as copy:
        assert [(leak.bytes, leak.exact) for leak in copy.leaks(device.id)] == [(2000, True)]
        assert story(copy, device.id) == [-100]
        assert "output was evicted while it was copied" in copy.ps()[0].problems[-1]


@pytest.mark.parametrize("fate", ["kept", "gone", "rewritten"])
def test_a_copy_knows_of_later_frees_or_is_inexact(client, tmp_path, monkeypatch, fate):
    def spoil(request, ask):
        if isinstance(request, control.ReadFile) and request.name.startswith("books."):
            return {"gone": b"", "rewritten": os.urandom(len(ask()))}.get(fate)

    with FakeDevice(process=str(tmp_path)[-60:]) as first:
        first.blocks(MALLOC, [(64, 10), (128, 20)])
    with FakeDevice(process=str(tmp_path)[-60:]) as second:
        second.blocks(FREE, [(64, 0)])
    meddle(monkeypatch, spoil)
    client.export(first.id, "home", tmp_path / "copy")
    with opened(tmp_path / "copy") as copy:
        [leak] = copy.leaks(first.id)
    assert (leak.bytes, leak.exact) == ((20, True) if fate == "kept" else (30, False))


@pytest.mark.parametrize("name", ["../../../escaped", "..", "a/b", ""])
def test_a_daemon_cannot_name_a_file_outside_the_copy(run, client, tmp_path, monkeypatch, name):
    def add_file(request, ask):
        if isinstance(request, control.GetFiles):
            added = msgspec.Raw(msgspec.msgpack.encode(control.File(name, 1, b"x")))
            return control.Rows([*ask().rows, added], more=False)

    meddle(monkeypatch, add_file)
    with pytest.raises(HostcallError, match="which no store has"):
        client.export(run, "home", tmp_path / "copy")
    assert not os.listdir(tmp_path)


def test_a_daemon_serves_only_a_jobs_own_files(run, client):
    request = control.ReadFile(job=client.ps(run)[0].id, name="../../store.json")
    with pytest.raises(HostcallError, match="no file such as"):
        client._daemons.only().one(request, bytes)


def test_bad_formats_and_paths_are_refused(run, client, tmp_path):
    (tmp_path / "mine").write_text("mine")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="home, trace, html"):
        client.export(run, "pdf", tmp_path / "new")
    for format, path, reason in [
        ("home", tmp_path, "not an empty directory"),
        ("home", tmp_path / "mine", "not an empty directory"),
        ("home", tmp_path / "no" / "such", "cannot write .*such: No such file"),
        ("trace", tmp_path / "mine" / "below", "cannot write .*below: Not a directory"),
        ("trace", tmp_path / "pipe", "not a regular file"),
        ("html", tmp_path, "not a regular file"),
    ]:
        with pytest.raises(HostcallError, match=reason):
            client.export(run, format, path)
    done = hostcall_command("export", run, "--format", "home", "-o", tmp_path, status=2)
    assert done.stderr.count(b"\n") == 1
    assert sorted(os.listdir(tmp_path)) == ["mine", "pipe"]


@pytest.mark.parametrize("format", ["home", "trace", "html"])
def test_a_failure_leaves_what_was_there(run, client, tmp_path, monkeypatch, format):
    def fail(request, _):
        if isinstance(request, control.ReadFile | control.GetMarks) and request.job == last:
            raise HostcallError("it has gone")

    last = client.ps(run)[0].id
    (tmp_path / "old").write_text("old")
    meddle(monkeypatch, fail)
    with pytest.raises(HostcallError, match="it has gone"):
        client.export(run, format, tmp_path / ("new" if format == "home" else "old"))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old", "old")]


def test_a_trace_has_everything_on_one_timeline(run, client, tmp_path):
    events = events_of(client, run, tmp_path)
    jobs = client.ps(run)[::-1]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    ids = [tid or pid for pid, tid in names]
    assert len(set(ids)) == len(ids)
    for pid, job in enumerate(jobs, 1):
        own = [event for event in events if event["pid"] == pid]
        assert names[pid, None] == f"{run} {job.id} rank {job.rank} cpu:0"
        said, tidy = lines = among(own, "lines")
        assert [(names[pid, line["tid"]], line["name"]) for line in lines] == [
            ("kernel leak", SHOWN + "\\xff"),
            ("kernel tidy", "tidy"),
        ]
        times = [round((line.time - jobs[0].started) * 1e6) for line in client.tail(job.id)]
        assert [said["ts"], tidy["ts"]] == times
        [error], [mark] = among(own, "errors"), among(own, "marks")
        assert (error["args"]["kind"], error["args"]["message"]) == ("check", SHOWN + "\\xff")
        assert mark["name"] == "<warm>"
        sizes = [(event["name"], event["args"]["bytes"]) for event in among(own, "heap")]
        assert sizes[-3:] == [("heap leak", 400), ("heap tidy", 5000), ("heap tidy", 0)]
        assert not among(own, "gaps") and not among(own, "caveats")


def test_a_trace_of_a_running_job_shows_its_gaps(client, tmp_path):
    with FakeDevice() as device:
        device.print("😀\n".encode())
        device.print(b"%s\n", text(b"x" * 3000), dropped=7)
        device.wait()
        events = events_of(client, device.id, tmp_path)
    assert [event["name"] for event in among(events, "lines")] == ["😀", "x" * 1000 + "[cut]"]
    assert [event["name"] for event in among(events, "gaps")] == ["7 printf calls lost"]
    assert "it was still running" in [event["name"] for event in among(events, "caveats")]
    assert [event["ts"] for event in among(events, "lines")] == [0, 0.001]
    assert "😀".encode() in (tmp_path / "trace.json").read_bytes()  # as Perfetto needs it


@pytest.mark.parametrize("formats", [[b"%d\n"], [b"%d", b"", b"\n"], [b"\n\n%d\n"]])
def test_a_trace_keeps_the_newest_lines(client, tmp_path, monkeypatch, capsys, formats):
    monkeypatch.setattr(trace, "MOST_LINES", 20)
    with FakeDevice(name=tmp_path.name) as loud, FakeDevice(name=tmp_path.name) as quiet:
        quiet.print(b"a\nb\nc\n")
        for number in range(100):
            for format in formats:
                loud.print(format, struct.pack("<i", number))
    events = events_of(client, tmp_path.name, tmp_path)
    lines = [event["name"] for event in among(events, "lines")]
    assert lines == ["a", "b", "c", *story(client, loud.id)[-17:]]
    [gap] = among(events, "gaps")
    assert "before the newest 17: a trace holds 20 lines at most" in gap["name"]
    assert capsys.readouterr().err == f"hostcall: job {loud.id}: {gap['name']}\n"


def test_a_page_is_self_contained_and_text_stays_text(run, tmp_path):
    hostcall_command("export", run, "--format", "html", "-o", tmp_path / "page.html")
    parsed = Parsed(tmp_path / "page.html")
    assert not {name for name, _ in parsed.tags} & {"script", "img", "i", "link", "a", "warm"}
    assert not {key for _, each in parsed.tags for key in each} & {"src", "href", "style"}
    style = next(data for name, data in parsed.texts if name == "style")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = parsed.all("meta")[1]["content"]
    assert policy.startswith(f"default-src 'none'; style-src 'sha256-{digest}'")
    assert "url(" not in style and "@import" not in style
    assert parsed.text.count(SHOWN) == 2
    assert len(parsed.all("article")) == len(parsed.all("mark")) == len(parsed.all("path")) == 4
    assert "// <b>kept</b>" in parsed.text and "4 blocks of 100 bytes" in parsed.text
    assert "rank 1 (peak 4.883 KiB, last 0 B)" in parsed.text
    assert not parsed.all("aside")


def test_a_page_says_what_it_cannot_know(client, processes, tmp_path):
    # In a process of its own, since a job also serves the modules that earlier ones loaded.
    idle = processes.start("print(hostcall.attach().id, flush=True); input()")
    shown = page_of(client, idle.stdout.readline().strip(), tmp_path).text
    assert "nothing in it was instrumented; it was still running" in shown
    assert "No errors" not in shown
    with FakeDevice([notes.Site(HOSTILE, f"/no/{HOSTILE}.cu", 1)]) as device:
        device.blocks(MALLOC, [(64, 10)], dropped=3)
    parsed = page_of(client, device.id, tmp_path)
    assert "its books are not exact" in parsed.text and "The source was not found." in parsed.text
    assert f"{SHOWN} (peak 10 B" in parsed.text and not parsed.all("script")


def test_a_page_says_what_it_leaves_out(client, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_SITES", 3)
    with FakeDevice([notes.Site(f"k{n}", "k.cu", 1) for n in range(10)]) as device:
        for n in range(10):
            device.blocks(MALLOC, [(64 + 64 * n, 1 + n)], site=n)
    parsed = page_of(client, device.id, tmp_path)
    assert "Not shown: 7 more sites" in parsed.text and "Not drawn: 2 more" in parsed.text
    assert "10 B in k9" in parsed.text


def test_a_run_on_two_daemons_is_one_export(run, client, tmp_path):
    homes = [str(tmp_path / rank) for rank in "01"]
    for rank, home in enumerate(homes):
        client.export(run, "home", home, rank=rank)
    with Daemon(homes[0]), Daemon(homes[1]), Client(connect=homes) as both:
        both.export(run, "home", tmp_path / "both")
        assert len(among(events_of(both, run, tmp_path), "lines")) == 4
        shown = page_of(both, run, tmp_path).text
    assert sorted(os.listdir(tmp_path / "both/jobs")) == sorted(job.id for job in client.ps(run))
    assert "only for your own jobs on the local daemon" in shown and "malloc(100)" not in shown


def test_sources_give_the_same_lines_however_they_are_written(run, client, tmp_path):
    job = client.ps(run)[0]
    for content in (b"a\n\x0c\xff\nc", b"\xef\xbb\xbfa\r\n\x0c\xff\r\nc\r\n"):
        (tmp_path / "k.cu").write_bytes(content)
        excerpt = Sources().around(job, str(tmp_path / "k.cu"), 2)
        assert excerpt.lines == {1: "a", 2: "\x0c\\xff", 3: "c"}
        assert "newer than the job" in excerpt.note
    assert "no line 4" in Sources().around(job, str(tmp_path / "k.cu"), 4).note


def test_only_ones_own_source_files_are_read(run, client, tmp_path):
    job = client.ps(run)[0]
    for name in ("secret", "k.cu"):
        (tmp_path / name).write_text("secret")
    (tmp_path / "link.cu").symlink_to("secret")
    (tmp_path / "large.cu").write_bytes(bytes(5 << 20))
    (tmp_path / "folder.cu").mkdir()
    os.mkfifo(tmp_path / "pipe.cu")
    for name in ("secret", "link.cu", "large.cu", "folder.cu", "pipe.cu", "nul\0.cu", "x" * 999):
        excerpt = Sources().around(job, f"{tmp_path}/{name}", 1)
        assert not excerpt.lines and excerpt.note
    others = msgspec.structs.replace(job, user="someone else")
    assert not Sources().around(others, str(tmp_path / "k.cu"), 1).lines


@pytest.mark.serve("--job-output-bytes=512KiB")
def test_heap_history_is_bounded_and_outlives_its_frames(daemon, client, attach, tmp_path):
    source = """extern "C" __global__ void k(void** kept) {
      for (int i = 0; i < 20000; i++) {
        if (i % 20 == 0) kept[i] = malloc(16);
        void* volatile passing = malloc(i == 777 ? 1000000 : 1);
        free(passing);
      }
    }"""
    with attach() as job:
        job.compile(source)["k"]((1,), (1,), (job.xp.zeros(20000, "u8"),))
    directory = daemon.home / "jobs" / job.id
    eventually(lambda: not (directory / f"heap.{0:016x}").exists())
    [before] = history(client, job.id)
    times, lives, peaks = zip(*before.points, strict=True)
    assert 2 < len(times) <= 512 and list(times) == sorted(times)
    assert lives[-1] == 16 * 1000 and all(map(int.__ge__, peaks, lives))
    assert max(peaks) == client.allocs(job.id)[0].peak_bytes == 1_000_000 + 16 * 39
    kept = [live // 16 for live in lives if live < 1_000_000]
    assert kept == sorted(kept)

    client.export(job.id, "home", tmp_path / "copy")
    with opened(tmp_path / "copy") as copy:
        assert history(copy, job.id) == [before]
        sizes = [e["args"]["bytes"] for e in among(events_of(copy, job.id, tmp_path), "heap")]
    assert (max(sizes), sizes[-1]) == (max(peaks), lives[-1])
