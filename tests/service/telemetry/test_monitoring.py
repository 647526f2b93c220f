"""The metrics endpoint, and forwarding to the journal."""

import fcntl
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import termios
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from fake_device import FakeDevice
from hostcall import HostcallWarning
from support import (
    Daemon,
    build_hc,
    eventually,
    free_port,
    hostcall_command,
    needs,
    print_numbers,
    under_run,
)

NAME = 'sim "x"\n\\ PRIORITY=0'
FAILING = r"""__global__ void k() {
  printf("a\nPRIORITY=0\x1b\n");
  void* volatile block = malloc(10);
  HC_CHECK(ID > 2, "thread %d", ID * 0);
}"""


def fail(job):
    build_hc(job, FAILING)["k"]((1,), (4,))
    with pytest.warns(HostcallWarning, match="check"):
        job.synchronize()


def get(port, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return direct.open(f"http://127.0.0.1:{port}{path}", timeout=30).read()
    except OSError:
        return None


def test_prometheus_scrapes_the_endpoint(home, tmp_path, processes, attach):
    ours, theirs = free_port(), free_port()
    scrape = {"job_name": "hostcall", "static_configs": [{"targets": [f"127.0.0.1:{ours}"]}]}
    settings = {"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    flags += [f"--web.listen-address=127.0.0.1:{theirs}", "--log.level=error"]
    processes.spawn([needs(shutil.which("prometheus"), "prometheus"), *flags])

    def figures():
        query = urllib.parse.quote('{__name__=~"hostcall_job.*", state!="exited", state!="lost"}')
        answer = get(theirs, f"/api/v1/query?query={query}")
        series = json.loads(answer)["data"]["result"] if answer else []
        return {s["metric"]["__name__"]: (float(s["value"][1]), s["metric"]) for s in series}

    with (
        Daemon(home, f"--metrics-address=127.0.0.1:{ours}"),
        attach(NAME, labels={"rank": 3}) as job,
    ):
        fail(job)
        wanted = {"jobs": 1, "job_lines_total": 4, "job_dropped_total": 0, "job_errors_total": 3}
        wanted |= {"job_heap_live_bytes": 40, "job_memory_live_bytes": 40, "job_ring_fill_ratio": 0}
        eventually(lambda: {name[9:]: value for name, (value, _) in figures().items()} == wanted)
        labels = figures()["hostcall_job_errors_total"][1]
        assert [labels[key] for key in ("id", "name", "rank", "kind")] == [
            job.id,
            NAME,
            "3",
            "check",
        ]
        taken = hostcall_command(
            "serve", f"--home={tmp_path}/other", f"--metrics-address=127.0.0.1:{ours}", status=2
        )
        assert b"cannot listen on metrics_address" in taken.stderr


def test_a_jobs_name_cannot_drive_the_terminal_of_whoever_reads_the_metrics(home):
    port = free_port()
    with (
        Daemon(home, f"--metrics-address=127.0.0.1:{port}"),
        FakeDevice(name="a\x1b[2J\r\x9b\u202e"),
    ):
        text = get(port, "/metrics").decode()
    assert r'name="a\\x1b[2J\\r\\x9b\\u202e"' in text
    assert text.replace("\n", "").isprintable()


def open_ports(daemon):
    process = Path(f"/proc/{daemon.process.pid}")
    with daemon.stopped():  # or its sockets come and go while we look
        held = {os.readlink(link) for link in process.glob("fd/*")}
        tables = [path.read_text() for path in process.glob("net/[tu][cd]p*")]  # TCP and UDP
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {int(row[1].split(":")[1], 16) for row in rows if f"socket:[{row[9]}]" in held}


def test_no_port_is_open_unless_asked_for(home):
    with Daemon(home) as daemon:
        assert open_ports(daemon) == set()
    port = free_port()
    with Daemon(home, f"--metrics-address=127.0.0.1:{port}") as daemon:
        assert open_ports(daemon) == {port}


@pytest.fixture
def journal(tmp_path):
    """Reads entries as journald would, up to the first with that event."""

    def until(event):
        entries = []
        while not entries or entries[-1]["HOSTCALL_EVENT"] != event:
            data, entry = listener.recv(1 << 20), {}
            while data:
                name, _, data = data.partition(b"\n")
                [size] = struct.unpack_from("<Q", data)
                assert name.decode() not in entry and data[8 + size] == 10
                entry[name.decode()], data = data[8 : 8 + size].decode(), data[9 + size :]
            entries.append(entry)
        return entries

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(str(tmp_path / "journal"))
        listener.settimeout(60)
        until.flag = f"--journal-socket={tmp_path}/journal"
        yield until


def test_errors_go_to_the_journal_with_their_fields(home, journal, attach):
    with Daemon(home, journal.flag), attach(NAME, labels={"rank": 3}) as job:
        fail(job)
        *own, error = journal("device error")
        assert [(e["HOSTCALL_EVENT"], e["PRIORITY"]) for e in own] == [
            ("serving", "6"),
            ("job attached", "6"),
        ]
        assert [error[f"HOSTCALL_{key}"] for key in ("JOB", "RANK", "KERNEL", "KIND", "NAME")] == [
            *(job.id, "3", "k", "check", NAME)
        ]
        assert error["PRIORITY"] == "3" and "check in k at test.cu:4: thread 0" in error["MESSAGE"]
        assert "\n" not in error["MESSAGE"]
        build_hc(job, FAILING)["k"]((1,), (4,))
        job.close()
        while (last := journal("device error")[-1])["HOSTCALL_COUNT"] != "6":
            assert int(last["HOSTCALL_COUNT"]) <= 3
    assert "device error" not in (home / "daemon.log").read_text()


def test_the_journal_and_the_metrics_have_the_drivers_errors(home, journal, fake):
    code = """
    start()
    launch(kernels()[0], threads=2048)
    launch(kernels()[0])
    sys.exit(driver.cuCtxSetCacheConfig(1))
    """
    with Daemon(home, journal.flag, f"--metrics-address=127.0.0.1:{(port := free_port())}"):
        under_run(*fake(code), status=1)
        refused, ended_on = (journal("device error")[-1] for _ in range(2))
        metrics = get(port, "/metrics").decode()
    assert "2,048 threads, and the limit is 1,024" in refused["MESSAGE"]
    assert (refused["HOSTCALL_KERNEL"], ended_on["HOSTCALL_KIND"]) == ("first", "driver_error")
    assert 'kind="refused_launch"' in metrics and 'kind="driver_error"' in metrics


def test_output_goes_to_the_journal_on_request_and_at_a_rate(home, journal, attach):
    with Daemon(home, journal.flag, "--forward-lines=5", "--forward-errors=no"), attach() as job:
        fail(job)
        line = journal("device output")[-1]
        assert (line["MESSAGE"], line["HOSTCALL_KERNEL"]) == (r"a\nPRIORITY=0\x1b", "k")
        print_numbers(job, 100_000)
        job.close()
        sent, skipped, turns = 1, 0, 1
        while sent + skipped < 100_004:
            *lines, last = [e for e in journal("output skipped") if "output" in e["HOSTCALL_EVENT"]]
            sent, skipped, turns = (
                sent + len(lines),
                skipped + int(last["HOSTCALL_COUNT"]),
                turns + 1,
            )
        assert sent + skipped == 100_004 and sent <= 5 * (turns + 1)


def test_in_the_foreground_they_go_to_standard_error(home, attach):
    with Daemon(home, stderr=subprocess.PIPE) as daemon, attach() as job:
        fail(job)
    entries = [json.loads(line) for line in daemon.process.communicate()[1].splitlines()]
    last = [entry for entry in entries if entry["event"] == "device error"][-1]
    assert (last["job"], last["kernel"], last["count"]) == (job.id, "k", 3)


def test_a_log_that_nobody_reads_stalls_nothing(home, client):
    with Daemon(home, "--forward-lines=1000", stderr=subprocess.PIPE) as daemon:

        def unread():
            return struct.unpack(
                "i", fcntl.ioctl(daemon.process.stderr, termios.FIONREAD, bytes(4))
            )[0]

        for _ in range(3):
            with FakeDevice() as device:
                device.flood(100)
            assert client.ps(device.id)[0].lines == 100
            eventually(lambda: unread() > 30_000)  # of the first 400,000 bytes
        assert daemon.stop() == 0
        daemon.process.stderr.close()


def test_entries_that_a_stalled_reader_leaves_no_room_for_are_counted(home):
    port = free_port()
    flags = ["--forward-lines=10000", f"--metrics-address=127.0.0.1:{port}"]
    with Daemon(home, *flags, stderr=subprocess.PIPE) as daemon:
        for _ in range(3):  # more than the queue holds
            with FakeDevice() as device:
                for _ in range(250):
                    device.print(b"line\n", *[b""] * 32)
        eventually(
            lambda: re.search(rb"(?m)^hostcall_log_entries_lost_total [1-9]", get(port, "/metrics"))
        )
        assert daemon.stop() == 0
        daemon.process.stderr.close()
