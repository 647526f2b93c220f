"""Real daemons, jobs and commands for the tests."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from pathlib import Path

from hostcall.wire.homes import home as homes
from hostcall.wire.homes import launcher
from hostcall_client import Gap

COMMAND = [sys.executable, "-P", "-m", "hostcall_client"]

# Every wait in a test's kernel ends by itself.
DEVICE_HELPERS = """
#ifdef __CUDACC__
__device__ inline unsigned long long nanoseconds() {
  unsigned long long t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}
#else
inline unsigned long long nanoseconds() { return clock64(); }
#endif
__device__ inline void sleep_ms(int ms) {
  for (auto start = nanoseconds(); nanoseconds() - start < ms * 1000000ull;) __nanosleep(100000);
}
__device__ inline void await(volatile int* flag, int value) {
  for (auto start = nanoseconds(); *flag < value && nanoseconds() - start < 10000000000ull;)
    __nanosleep(1000);
}
#define ID int(blockIdx.x * blockDim.x + threadIdx.x)
#line 1
"""

COUNT = (
    'extern "C" __global__ void count(int from, int n) { if (ID < n) printf("%d\\n", from + ID); }'
)


def build(job, source, **options):
    return job.compile(DEVICE_HELPERS + source, filename="test.cu", **options)


def print_numbers(job, count, start=0):
    build(job, COUNT)["count"]((-(-count // 256),), (256,), (start, count))


def output(client, job, **options):
    chunks = list(client.raw(getattr(job, "id", job), **options))
    assert not [chunk for chunk in chunks if isinstance(chunk, Gap)]
    return b"".join(chunks)


def numbers(client, job, **options):
    return sorted(map(int, output(client, job, **options).split()))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.01)
    return result


def story(client, job):
    """Texts in the order stored, with each gap as a negative count."""
    return [-item.dropped if isinstance(item, Gap) else item.text for item in client.tail(job)]


def needs(present, what):
    """CI has everything, and must not skip in silence."""
    import pytest  # not at the top, since every job of the tests imports this module

    if not present:
        (pytest.fail if os.environ.get("HOSTCALL_TEST_ALL") else pytest.skip)(f"it needs {what}")
    return present


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def ended(client, job):
    return eventually(lambda: [j for j in client.ps(job) if j.state != "running"])[0]


def _hostcall(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, **options)


def _check_status(done, status):
    assert done.returncode == status, (done.stderr + done.stdout[-2000:]).decode(errors="replace")


def hostcall_command(*arguments, status=0, **options):
    done = _hostcall(*arguments, **options)
    _check_status(done, status)
    return done


def json_rows(*arguments, **options):
    done = hostcall_command(*arguments, "--json", **options)
    return [json.loads(line) for line in done.stdout.splitlines()]


TESTS = Path(__file__).parent
ROOT = TESTS.parent
PROGRAMS = TESTS / "programs"


def unique(name):
    """For a job that is asked about by name. A worker's tests share a daemon, and a worker can set
    up a module's fixture twice."""
    return f"{name}-{uuid.uuid4().hex[:8]}"


def under_run(*command, flags=(), status=0, driver_hangs=False, **options):
    """Returns its output, its remarks, and a name that means this run alone."""
    name = unique("run")
    done = _hostcall("run", "--name", name, *flags, "--", *command, **options)
    if b"and the GPU driver hangs" in done.stderr and not driver_hangs:
        _check_missed_assert(done, name)
    _check_status(done, status)
    return done.stdout.decode(), done.stderr.decode(), name


def _check_missed_assert(done, name):
    """On a shared GPU the driver misses a few asserts, as docs/reference/limits.md says. The run
    must then have ended with the assert explained, and the rest of the test has nothing to look at."""
    import pytest

    fatal = [row for row in json_rows("errors", name) if row["kind"] in ("assert", "bounds")]
    assert done.returncode and fatal and fatal[0]["line"], done.stderr
    assert f"{fatal[0]['file']}:{fatal[0]['line']}".encode() in done.stderr, done.stderr
    pytest.skip("the driver missed an assert, and hostcall explained it and ended the program")


def plainly(*command, status=0, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    return done.stdout


def line_of(path, text):
    """The number of the one line that has the text."""
    [number] = [n for n, line in enumerate(path.read_text().splitlines(), 1) if text in line]
    return number


def serving_pid(home):
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as s:
        with contextlib.closing(homes.SocketDirectory(homes.find(home))) as directory:
            s.connect(directory.address(homes.ATTACH_SOCKET))
        return struct.unpack("iII", s.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    return None


class Daemon:
    """`hostcall serve` in a home."""

    def __init__(self, home, *flags, stderr=subprocess.DEVNULL, under=(), **environment):
        self.home, self._stderr = home, stderr
        self._command = [*under, *launcher.daemon_command(*map(str, flags))]
        self._environment = {**os.environ, "HOSTCALL_HOME": str(home), **environment}
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, env=self._environment, stderr=self._stderr)
        eventually(lambda: serving_pid(self.home) or self.process.poll() is not None)
        assert self.process.returncode is None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGCONT)
        self.stop()

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    @staticmethod
    def stop_whoever_serves(home):
        """For a daemon that the test started on demand."""
        if pid := serving_pid(home):
            os.kill(pid, signal.SIGTERM)
            eventually(lambda: serving_pid(home) != pid)


class Processes:
    """Jobs in processes of their own, as a test needs whose kernel ends the CUDA context."""

    PRELUDE = (
        f"import sys; sys.path.append({os.path.dirname(__file__)!r})\n"
        "import json, os, time, numpy as np, hostcall\n"
        "from support import build, print_numbers\n"
    )

    def __init__(self):
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.communicate()

    def spawn(self, command, **environment):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(command, env={**os.environ, **environment}, text=True, **pipes)
        self._started.append(process)
        return process

    def start(self, code, *arguments, **environment):
        program = self.PRELUDE + textwrap.dedent(code)
        return self.spawn([sys.executable, "-P", "-c", program, *arguments], **environment)

    def run(self, code, *arguments, status=0, **environment):
        """Returns its standard output and standard error."""
        process = self.start(code, *arguments, **environment)
        streams = process.communicate(timeout=120)
        self._started.remove(process)
        assert process.returncode == status, streams[1]
        return streams


def build_hc(job, source):
    return job.compile(f"#include <hostcall.cuh>\n{DEVICE_HELPERS}{source}", filename="test.cu")


def near_the_limit(call):
    """A kernel that needs nearly the 64 registers that a block of 1,024 threads allows."""
    return f"""extern "C" __global__ void k(float* p, int n) {{
      float a[50];
      for (int i = 0; i < 50; i++) a[i] = p[i];
      #pragma unroll 1
      for (int j = 0; j < n; j++) {{
        for (int i = 0; i < 50; i++) a[i] = a[i] * a[(i + 1) % 50] + j + 1;
        if (a[0] == -123.f) {{ {call}; }}
      }}
      for (int i = 0; i < 50; i++) p[i] = a[i];
    }}"""


def trading_registers(small="", large=""):
    """A Hopper kernel for 384 threads, with a statement for the warps that give up registers and
    one for those that take them."""
    return f"""extern "C" __global__ void __launch_bounds__(384, 1) k(float* p, int n) {{
      if (threadIdx.x < 128) {{
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        {small};
      }} else {{
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        p[threadIdx.x] = n;
        {large};
      }}
    }}"""


# A function that is not inlined costs more registers in a link than in a whole program.
NEAR_THE_LIMIT_UNLESS_LINKED = f"""
__device__ __noinline__ float apart(float x, float* p) {{ return x / *p; }}
{near_the_limit("a[1] = apart(a[2], p)").replace("50", "46")}
extern "C" __global__ void other() {{ printf("other\\n"); }}"""

_HANDSHAKE = """#include <unistd.h>
extern "C" int handshake(volatile int* flags) {
  int done_before = flags[1];
  flags[0] = 1;
  for (int waited = 0; !flags[1] && waited < 20000; waited++) usleep(1000);
  return !done_before && flags[1];
}"""


def done_while_the_gil_is_held(flags):
    """Sets flags[0] for a kernel that awaits it, and says whether that then set flags[1], all in one
    call that keeps the GIL."""
    with tempfile.TemporaryDirectory() as scratch:
        plainly("c++", "-shared", "-fPIC", "-xc++", "-", "-o", f"{scratch}/c.so", input=_HANDSHAKE)
        return bool(ctypes.PyDLL(f"{scratch}/c.so").handshake(ctypes.c_void_p(flags.ctypes.data)))
