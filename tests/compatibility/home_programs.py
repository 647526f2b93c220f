"""The programs of a recorded home that run under `hostcall run`, on the fake driver."""

import sys

from fake_driver.paths import FAKE

_START = "start(); first, second = kernels(); size = ctypes.c_size_t\n"

# Each has the flags of its run, and its text.
PROGRAMS = {
    # Launches, a replay, precompiled kernels' output and heap, and blocks of the driver and of a pool.
    "trained": (
        ["--memory=all"],
        """library("libcublas.so.13").take(size(4 << 20))
weights, stream = Tensor(1 << 20), get("cuStreamCreate", 0)
replay = graph_of(stream, (first, "print replayed"), (second, ""))
kept = []
for step in range(12):
    kept.append(Tensor(4096))
    scratch = get("cuMemAlloc_v2", size(256))
    get("cuMemAlloc_v2", size(1 << 16))
    launch(first, f"print step {step}")
    driver.cuMemFree_v2(scratch)
launch(second, "malloc 64", threads=3)
driver.cuGraphLaunch(replay, stream), wait()
driver.cuMemFree_v2(scratch)
""",
    ),
    "exhausted": (
        [],
        """block = ctypes.c_void_p()
while not driver.cuMemAlloc_v2(ctypes.byref(block), size(100 << 20)):
    launch(first)
sys.exit(1)
""",
    ),
    "faulted": ([], "launch(first, 'print fine')\nlaunch(second, 'stray')\nwait()\n"),
    "dumped": (["--exact"], "launch(second)\nlaunch(first, 'stray')\nwait()\n"),
    "stuck": (
        [],
        """import time
launch(first, "print begun"), wait()
launch(second, "hang")
launch(first)
time.sleep(1.5)
os.kill(os.getpid(), 9)
""",
    ),
}


def arguments_of(name):
    """For `hostcall`. Its stacks name no file of the recording machine."""
    flags, text = PROGRAMS[name]
    helpers = FAKE / "fake_cuda.py"
    code = (
        f"__file__ = {str(helpers)!r}\n"
        "exec(compile(open(__file__).read(), '/env/site-packages/fake_cuda.py', 'exec'))\n"
        "import sys\n"
        f"exec(compile({_START + text!r}, '/project/{name}.py', 'exec'))"
    )
    return ["run", "--name", name, "--ring-bytes=64KiB", *flags, "--", sys.executable, "-c", code]
