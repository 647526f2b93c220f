"""Pictures and tables of the memory that the host allocates."""

import json
import urllib.request

import pytest

from exporting import among, events_of, page_of
from fake_driver.fixtures import FAKE
from support import COMMAND, Daemon, free_port, json_rows, line_of, needs, print_numbers, under_run

pytestmark = pytest.mark.usefixtures("fake_libraries")

LEAKING = FAKE / "leaking.cpp"
SITE = f"leaking.cpp:{line_of(LEAKING, '(&kept')}"


def test_the_page_the_trace_and_the_flame_graph(fake, fake_folder, client, tmp_path):
    _, _, name = under_run(fake_folder / "leaking")
    text = page_of(client, name, tmp_path).text
    assert f"{SITE} in frame() (driver, peak 200 MiB, last 200 MiB)" in text
    assert "cuMemAlloc(&kept" in text and "held by hostcall" in text
    counts = [
        e["args"]["bytes"]
        for e in among(events_of(client, name, tmp_path), "heap")
        if SITE in e["name"]
    ]
    assert counts == sorted(counts) and counts[-1] == 200 << 20

    client.export(name, "speedscope", tmp_path / "flames.json")
    document = json.loads((tmp_path / "flames.json").read_bytes())
    [profile] = document["profiles"]
    assert (profile["type"], profile["unit"], profile["weights"]) == (
        "sampled",
        "bytes",
        [200 << 20],
    )
    names = [document["shared"]["frames"][index]["name"] for index in profile["samples"][0]]
    assert names[-1] == f"frame() {SITE}" and names[-2].startswith("main ")


def test_prometheus_has_live_bytes_by_kind(fake, home, processes):
    code = """start(); kept = Tensor(1000); get("cuMemAlloc_v2", ctypes.c_size_t(7))
library("libcublas.so.13").take(ctypes.c_size_t(9)); print(flush=True); input()"""
    with Daemon(home, f"--metrics-address=127.0.0.1:{(port := free_port())}"):
        processes.spawn([*COMMAND, "run", "--memory=all", *fake(code)]).stdout.readline()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = direct.open(f"http://127.0.0.1:{port}/metrics", timeout=30).read().decode()
    series = [line for line in text.splitlines() if line.startswith("hostcall_job_memory_live")]
    found = {line.split('kind="')[1].split('"')[0]: float(line.split()[-1]) for line in series}
    assert found.pop("hostcall") > 0
    assert found == {
        "heap": 0,
        "driver": 7,
        "pool": 1000,
        "library": 9,
        "pool_spare": (64 << 20) - 1000,
    }


def test_a_data_frame_has_a_column_for_each_key(fake, fake_folder, client, job):
    import importlib.util

    needs(importlib.util.find_spec("pandas"), "pandas")
    import pandas

    _, _, name = under_run(fake_folder / "leaking")
    print_numbers(job, 3)
    job.synchronize()
    for rows, command in (
        (client.leaks(name, memory="all"), ("leaks", name, "--memory=all")),
        (client.allocs(name, memory="all"), ("allocs", name, "--memory=all")),
        (client.ps(name), ("ps", name)),
        (client.tail(job.id), ("tail", job.id)),
    ):
        frame, printed = pandas.DataFrame(rows), json_rows(*command)
        assert [*frame.columns] == [*printed[0]] and len(frame) == len(printed)
    assert sorted(frame.text) == ["0", "1", "2"]
