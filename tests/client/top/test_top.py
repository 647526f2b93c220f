import asyncio
import contextlib
import functools
import re
import signal
import struct
import threading
import time

import pytest

from fake_device import FREE, MALLOC, FakeDevice, text
from hostcall import HostcallWarning
from hostcall.wire.jobs import notes
from hostcall_client.top import job_feed, output_feed, plot
from hostcall_client.top.app import Top
from support import Daemon, build_hc, hostcall_command, print_numbers, serving_pid, under_run


def piloted(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


class Viewer:
    def __init__(self, pilot):
        self.pilot, self.press = pilot, pilot.press

    def screen(self):
        return "\n".join(strip.text for strip in self.pilot.app.screen._compositor.render_strips())

    async def sees(self, *patterns, without="(?!)"):
        deadline = time.monotonic() + 60
        while True:
            screen = self.screen()
            found = [re.search(pattern, screen, re.MULTILINE) for pattern in patterns]
            if all(found) and not re.search(without, screen, re.MULTILINE):
                return screen
            assert time.monotonic() < deadline, screen
            await asyncio.sleep(0.05)


@contextlib.asynccontextmanager
async def watching(*connect, size=(80, 24)):
    app = Top([str(place) for place in connect])
    async with app.run_test(size=size) as pilot:
        yield Viewer(pilot)
    for feed in app.feeds:  # or one might start a daemon after the test has stopped its own
        feed.join()


def test_without_a_terminal_it_points_to_ps():
    done = hostcall_command("top", status=2)
    assert b"hostcall ps" in done.stderr and not done.stdout


@piloted
async def test_a_job_appears_with_its_figures(daemon, attach):
    source = """#line 1
    __global__ void grow() { volatile void* block = malloc(1024); printf("grew\\n"); }
    __global__ void doubt() { HC_CHECK(threadIdx.x > 2, "too low"); }"""
    async with watching() as top:
        await top.sees("No jobs yet", "hostcall demo", "q Quit")
        job = attach("sim")
        module = build_hc(job, source)
        module["grow"]((1,), (32,))
        module["doubt"]((1,), (32,))
        await top.sees(
            rf"{job.id} +sim +running +32 +[\d.]+ +0% +0 +3 +32 KiB",
            "32 KiB live in 32 blocks",
            r"■ grow +32 KiB +32 KiB",
            "32 KiB ┐.*█",
            r"check in doubt at test.cu:2: too low \(3 threads",
            r"grow test.cu:1 b0 t\d+ \| grew",
        )
        with pytest.warns(HostcallWarning):
            job.close()
        await top.sees("sim +exited +32 +0 +3", "─ end")
        for size in ((160, 45), (20, 5), (1, 1), (80, 24)):
            await top.pilot.resize_terminal(*size)
        await top.sees("■ grow")


@piloted
async def test_launches_show_with_the_line_that_made_them(daemon, fake):
    code = "start()\nfor k in kernels(): launch(k), wait()\nlaunch(k, 'hang'), time.sleep(1.2), os.abort()"
    under_run(*fake(f"import time\n{code}"), status=-6)
    async with watching(size=(160, 40)) as top:
        await top.sees(
            "── Launches.*launch 3, shop::second.* had run for",
            r"1 +done +first +\S*fake_cuda.py:\d+",
            "2 +done +shop::second",
        )


@piloted
async def test_a_refused_launch_is_among_the_errors(daemon, fake):
    refused = "driver.cuLaunchKernel(kernels()[0], 1, 70_000, 1, 32, 1, 1, 0, None, None, None)"
    under_run(*fake(f"start()\n{refused}"))
    async with watching(size=(160, 40)) as top:
        await top.sees("── Errors", "refused the launch of first .*gridDim.y is 70,000")


@piloted
async def test_choosing_filtering_and_pausing(daemon, client):
    with FakeDevice(name="earlier") as earlier:
        earlier.print(b"old news\n")
    with FakeDevice() as device:
        device.print(b"a Quark/[1]\n")
        for number in range(600):
            device.print(b"line %d\n" % number)
        device.wait()
        async with watching() as top:
            await top.sees("line 599")
            await top.press("p")
            device.print(b"late\n", dropped=7)
            device.wait()
            await top.sees("running +602", "paused", "line 599", without=r"\| late")
            await top.press("pageup")
            await top.sees("line 580", without="line 599")
            await top.press("escape")
            await top.sees(r"\| late", "7 printf calls lost", without="paused")
            await top.press(*"/qu", "enter")
            await top.sees(r"a Quark/\[1\]", without=r"\| line")
            await top.press(*"//[", "enter")
            await top.sees('with "/\\["', "a Quark")
            await top.press("down")
            await top.sees("Output · earlier", "No line has that")
            await top.press("escape", "z")
            await top.sees("old news", without="── Jobs")
            await top.press("z")
            client.rm(earlier.id)
            await top.sees("0 ended", r"\| late", without="earlier")


@piloted
async def test_text_from_a_job_stays_text(daemon):
    hostile, shown = "[/b][red]\x1b[2J\x9b\u202e", re.escape(r"[/b][red]\x1b[2J\x9b\u202e")
    site = notes.Site(f"k{hostile}\n", f"f{hostile}", 1)
    with FakeDevice([site], name="[/b][@click=app.quit]n") as device:
        device.print(b"%s\n", text(hostile.encode() + b"\xff\r\tend"))
        device.print(b"%s\n", text("漢".encode() * 1000))
        device.blocks(MALLOC, [(0x1000, 64)])
        device.blocks(FREE, [(0x9000, 0)])
        device.wait()
        async with watching(size=(200, 45)) as top:
            screen = await top.sees(
                r"\[/b\]\[@click=app.quit\]n +running",
                r"Output · \[/b\]",
                r"■ k\[/b\]\[red\]\\x1b",
                rf"k{shown}\\n f{shown}:1 b0 t0 \| {shown}\\xff\\r +end",
                "漢 ?…",
            )
            assert screen.replace("\n", "").isprintable()


@piloted
async def test_a_flood_shows_its_newest_lines(job):
    enough = threading.Event()

    def flood():
        while not enough.wait(0.05):
            print_numbers(job, 50_000)

    print_numbers(job, 1, start=-123)
    print_numbers(job, 2 * output_feed.SEARCHED_CALLS)
    flooding = threading.Thread(target=flood)
    async with watching() as top:
        flooding.start()
        try:
            await top.sees(r"running +[\d.]+[kM] +[\d.]+[kM] ", r"\| \d+")
            await top.press(*"/-1", "enter")
            await top.sees("of the newest 100,000", "tail --grep")
            await top.press("escape")
        finally:
            enough.set()
            flooding.join()
        print_numbers(job, 1, start=-456)
        await top.sees(r"\| -456")
        assert 0 < len(top.pilot.app.feeds[-1].latest.lines) <= output_feed.KEPT_LINES


@piloted
async def test_it_outlasts_its_daemon(daemon, job, monkeypatch):
    monkeypatch.setattr(job_feed, "_SILENCE_SECONDS", 0.5)
    print_numbers(job, 1, start=111)
    async with watching() as top:
        await top.sees("running +1 ", r"\| 111")
        with daemon.stopped():
            await top.sees("daemon is away", "running +1 ", r"\| 111")
            await top.press("z")
            await top.sees(without="── Jobs")
            await top.press("z")
            daemon.kill()
        print_numbers(job, 1, start=222)
        await top.sees("running +2 ", r"\| 111", r"\| 222", without="away")
        assert serving_pid(daemon.home) not in (None, daemon.process.pid)


@piloted
async def test_a_silent_daemon_does_not_hide_another(daemon, tmp_path):
    with FakeDevice() as device:
        device.print(b"%d\n", struct.pack("<i", 42))
    with Daemon(tmp_path / "other") as other:
        other.process.send_signal(signal.SIGSTOP)
        async with watching(daemon.home, other.home) as top:
            await top.sees("HOST", "fake +exited", r"\| 42")
            other.process.send_signal(signal.SIGCONT)


def test_the_plot_keeps_a_spike_and_holds_a_level():
    steps = plot.resample([(0.0, 2, 2), (5.0, 4, 8)], 0.0, 10.0)
    rows = plot.draw(plot.stack([steps], 4), top=8, height=2)
    assert [row.plain for row in rows] == ["  █ ", "▄▄██"]


@piloted
async def test_memory_shows_the_hosts_lines_and_a_pools_total(
    daemon, fake, fake_libraries, tmp_path
):
    code = "start(); kept = Tensor(1)\nfor _ in 'abc': get('cuMemAlloc_v2', ctypes.c_size_t(1024))"
    under_run(*fake(code, tmp_path / "sim.py"), flags=["--memory=driver"])
    async with watching(size=(140, 40)) as viewer:
        await viewer.sees(r"■ sim\.py:3 +3 KiB", "64 MiB in PyTorch's pool", "█")


@piloted
async def test_a_pools_segments(fake, fake_libraries, daemon):
    code = "start(); first, second = Tensor(16 << 20), Tensor(16 << 20); del first"
    under_run(*fake(code))
    async with watching() as viewer:
        await viewer.sees(r"segments ·{15,18}[░▒]?█{16,19}[░▒]?·{33,}")
