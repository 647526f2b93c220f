"""Asserts and faults. They end a CUDA context, so each job has a process of its own."""

import json

import pytest

from support import ended, output

pytestmark = pytest.mark.usefixtures("backend")

JOB = """
job = hostcall.attach(echo=False)
module = build(job, sys.argv[1])
flags = job.xp.zeros(4, np.int32)
report = {"job": job.id}
try:
    for name, blocks, threads in json.loads(sys.argv[2]):
        report["at"] = name
        module[name]((blocks,), (threads,), (flags,))
        time.sleep(float(sys.argv[3]))
    report["at"] = "synchronize"
    job.synchronize()
except hostcall.KernelError as error:
    report |= vars(error) | {"text": str(error)}
if job.backend == "cuda":
    try:
        job.xp.cuda.runtime.deviceSynchronize()
    except job.xp.cuda.runtime.CUDARuntimeError as error:
        report["cuda"] = str(error)
print(json.dumps(report))
"""


@pytest.fixture
def fail(processes):
    def fail(source, *launches, pause=0):
        out, err = processes.run(JOB, source, json.dumps(launches), str(pause))
        return json.loads(out.splitlines()[-1]) | {"printed": out + err}

    return fail


def test_an_assert_names_kernel_line_and_thread(fail, client, backend):
    source = r"""__global__ void gather(int*) {
      if (ID == 777) printf("about to fail\n");
      assert(ID != 777 && "out of range");
    }"""
    report = fail(source, ("gather", 8, 128))
    wanted = {"kind": "assert", "kernel": "gather", "file": "test.cu", "line": 3, "count": 1}
    assert report.items() >= (wanted | {"block": [6, 0, 0], "thread": [9, 0, 0]}).items()
    assert report["text"].startswith("a failed assert in gather at test.cu:3: ")
    [group] = client.errors(report["job"])
    assert group.message.endswith('!= 777 && "out of range"')
    assert output(client, report["job"]) == b"about to fail\n"
    assert ended(client, report["job"]).state == "exited"
    if backend == "cuda":
        assert "cudaErrorAssert" in report["cuda"]


def test_a_flood_does_not_crowd_out_a_lone_failure(fail, client):
    source = """__global__ void k(int*) {
      assert(ID >= 50000);
      assert(ID != 50001);
    }"""
    report = fail(source, ("k", 200, 256))
    groups = sorted(client.errors(report["job"]), key=lambda group: group.line)
    assert [(group.line, group.count) for group in groups] == [(2, 50_000), (3, 1)]
    assert len(groups[0].threads) == 8
    assert (groups[1].threads[0].block, groups[1].threads[0].thread) == ((195, 0, 0), (81, 0, 0))


def test_a_million_failures_are_counted_and_not_printed(fail, backend):
    report = fail("__global__ void k(int* flags) { assert(flags[0]); }", ("k", 4096, 256))
    # A GPU may end the kernel before the last blocks have started.
    assert (1 << 20 if backend == "cpu" else 50_000) <= report["count"] <= 1 << 20
    assert report["printed"].count("Assertion") <= 1


def test_failing_threads_release_no_barrier(fail, client):
    source = r"""__global__ void k(int*) {
      assert(threadIdx.x >= 40);
      __syncthreads();
      printf("ran on\n");
    }"""
    report = fail(source, ("k", 4, 128))
    assert report["count"] == 160
    assert output(client, report["job"]) == b""


def test_an_error_that_surfaces_at_a_later_launch_names_the_first_kernel(fail):
    source = """__global__ void a(int* flags) { assert(flags[0] == 1); }
    __global__ void b(int* flags) { flags[1] = 1; }"""
    report = fail(source, ("a", 1, 1), *[("b", 1, 1)] * 200, pause=0.1)
    assert (report["at"], report["kernel"], report["line"]) == ("b", "a", 1)


def test_a_trap_is_a_fault_of_the_only_kernel_launched(fail, client):
    report = fail('__global__ void k(int*) { printf("last words\\n"); __trap(); }', ("k", 1, 1))
    assert (report["kind"], report["kernel"], report["line"]) == ("fault", "k", None)
    assert [group.kind for group in client.errors(report["job"])] == ["fault"]
    assert output(client, report["job"]) == b"last words\n"


def test_a_fault_among_several_kernels_lists_them(fail):
    source = "__global__ void a(int*) {}  __global__ void b(int*) { __trap(); }"
    report = fail(source, ("a", 1, 1), ("b", 1, 1))
    assert report["kernel"] is None
    assert report["text"].endswith("launched since the last synchronize: a, b")


def test_leaving_the_block_raises_and_leaving_the_interpreter_says_so(processes):
    code = """
    job = hostcall.attach()
    build(job, "__global__ void k(int n) { assert(n); }")["k"]((1,), (1,), (0,))
    if sys.argv[1] == "block":
        with job:
            pass
    """
    _, err = processes.run(code, "block", status=1)
    assert "KernelError: a failed assert in k at test.cu:1" in err
    _, err = processes.run(code, "interpreter")
    assert "hostcall: a failed assert in k at test.cu:1" in err


@pytest.mark.parametrize("waiting", ["job.synchronize()", "job.synchronize(30)", "pass"])
def test_a_timeout_of_the_users_own_stays_theirs(processes, waiting):
    out, _ = processes.run(f"""
    import signal
    def ring(*_):
        raise TimeoutError("mine")
    signal.signal(signal.SIGALRM, ring)
    try:
        with hostcall.attach() as job:
            build(job, "__global__ void k() {{ sleep_ms(1500); }}")["k"]((1,), (1,))
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            {waiting}
    except TimeoutError as error:
        print(error)
    """)
    assert out == "mine\n"
