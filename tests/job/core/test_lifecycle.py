"""Attaching, closing, forking and leaving."""

import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import hostcall
from support import COUNT, build, ended, numbers, output, print_numbers


def test_a_second_attach_closes_the_first(backend, attach, client):
    first = attach("first")
    module = build(first, COUNT)
    module["count"]((1,), (8,), (0, 8))
    second = attach("second")
    module["count"]((1,), (8,), (8, 8))
    second.synchronize()
    assert client.ps(first.id)[0].state == "exited"
    assert numbers(client, first) == list(range(8))
    assert numbers(client, second) == list(range(8, 16))
    assert next(client.tail(second.id)).kernel == "count"
    with pytest.raises(hostcall.HostcallError, match="is closed"):
        first.synchronize()


def test_a_module_launched_with_no_job_behaves_as_cudas_own(backend, processes, client):
    out, _ = processes.run(r"""
    with hostcall.attach(echo=False) as job:
        source = '''__global__ void k(int n) {
          int* volatile p = new int(n); printf("native %d\\n", *p); printf("%s\\n", "too"); delete p;
        }'''
        kernel = build(job, source)["k"]
    print(job.id, flush=True)
    kernel((1,), (1,), (7,))
    hostcall.attach().close()
    """)
    job, *printed = out.splitlines()
    assert printed == ["native 7", "too"]
    assert output(client, job) == b""


@pytest.mark.gpu
def test_a_graph_outlives_its_job(processes, client):
    out, _ = processes.run(r"""
    import cupy, gc
    stream = cupy.cuda.Stream(non_blocking=True)
    with hostcall.attach(echo=False) as first:
        source = '''__device__ __noinline__ void say() { printf("replayed\\n"); }
        __global__ void a() { say(); }  __global__ void b() { say(); }'''
        module = build(first, source)
        with stream:
            stream.begin_capture()
            module["a"]((1,), (1,))
            module["b"]((1,), (1,))
            graph = stream.end_capture()
        graph.launch(stream)
    del module
    gc.collect()
    graph.launch(stream)
    stream.synchronize()
    with hostcall.attach(echo=False) as second:
        for _ in range(3):
            graph.launch(stream)
    print(first.id, second.id)
    """)
    [ids] = [line.split() for line in out.splitlines() if line != "replayed"]
    assert out.count("replayed") == 2
    assert [line.kernel for line in client.tail(ids[0])] == ["a", "b"]
    assert [line.kernel for line in client.tail(ids[1])] == ["a", "b"] * 3


def test_forked_children_leave_the_job_alone(backend, processes, client):
    parent = processes.start("""
    job = hostcall.attach()
    print_numbers(job, 1, 1)
    job.synchronize()
    for leave in (sys.exit, lambda: (job.close(), sys.exit())):
        if (child := os.fork()) == 0:
            leave()
        assert os.waitpid(child, 0)[1] == 0
    print_numbers(job, 1, 2)
    job.synchronize()
    def holds_segment():
        held = open("/proc/self/maps").read() + os.popen(f"ls -l /proc/{os.getpid()}/fd").read()
        return "memfd:hostcall" in held
    assert holds_segment()
    if os.fork() == 0:  # one that outlives its parent
        print(job.id, holds_segment(), flush=True)
        sys.stdin.read()
    os._exit(0)
    """)
    assert [parent.stdout.readline(), parent.stdout.readline()] == ["1\n", "2\n"]
    job, holds_segment = parent.stdout.readline().split()
    assert holds_segment == "False"
    assert ended(client, job).state == "lost"
    assert numbers(client, job) == [1, 2]


def test_a_forked_child_can_attach_for_itself(processes, client):
    out, _ = processes.run("""
    job = hostcall.attach(echo=False)
    if (child := os.fork()) == 0:
        with hostcall.attach() as own:
            print_numbers(own, 1, 5)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    print(job.id)
    """)
    echoed, job = out.split()
    assert (echoed, output(client, job)) == ("5", b"")


def test_leaving_the_interpreter_synchronizes_and_detaches(backend, processes, client):
    out, err = processes.run("""
    job = hostcall.attach()
    print(job.id, flush=True)
    build(job, '__global__ void k() { sleep_ms(200); printf("late\\\\n"); }')["k"]((1,), (1,))
    """)
    job, echoed = out.split()
    assert (echoed, err, client.ps(job)[0].state) == ("late", "", "exited")


SPIN = r"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
with hostcall.attach(echo=False) as job:
    build(job, '__global__ void k() { printf("in\\n"); sleep_ms(30000); }')["k"]((1,), (1,))
    print(job.id, flush=True)
    job.synchronize(json.loads(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("timeout", "error"), [("null", "KeyboardInterrupt"), ("0.5", "still busy")]
)
def test_a_kernel_that_will_not_end_can_be_left(backend, processes, client, timeout, error):
    process = processes.start(SPIN, timeout)
    job = process.stdout.readline().strip()
    assert next(client.tail(job, follow=True)).text == "in"
    if timeout == "null":
        process.send_signal(signal.SIGINT)
    _, err = process.communicate()
    assert error in err and "closed while a kernel runs" in err
    info = ended(client, job)
    assert (info.state, info.errors_complete, info.heap_complete) == ("exited", False, False)


def test_launches_after_closing_under_a_kernel_are_cudas_own(backend, processes):
    out, _ = processes.run(r"""
    try:
        with hostcall.attach() as job:
            module = build(job, '__global__ void k(int ms) { sleep_ms(ms); if (!ms) printf("own"); }')
            module["k"]((1,), (1,), (2500,))
            job.synchronize(0.01)
    except TimeoutError:
        module["k"]((1,), (1,), (0,))
    hostcall.attach().close()
    """)
    assert out == "own"


def test_a_stdout_that_blocks_does_not_keep_an_interrupted_job(processes):
    _, err = processes.run("""
    import threading, types
    sys.stdout = types.SimpleNamespace(write=lambda _: threading.Event().wait(), flush=lambda: None)
    try:
        with hostcall.attach() as job:
            print_numbers(job, 1)
            job.synchronize(1.0)
    except TimeoutError:
        pass
    """)
    assert "closing before all output is echoed" in err


def test_threads_may_synchronize_while_others_launch(backend, attach, client):
    job = attach(ring_bytes=64 << 10, on_full="drop", patience=5.0)
    kernel = build(job, COUNT)["count"]

    def work(_):
        for _ in range(40):
            kernel((40,), (256,), (0, 10_000))
            job.synchronize()

    with (
        warnings.catch_warnings(record=True, action="always") as warned,
        ThreadPoolExecutor() as pool,
    ):
        list(pool.map(work, range(3)))
        job.close()
    assert [str(w.message) for w in warned if "dropped, because" not in str(w.message)] == []
    [info] = client.ps(job.id)
    assert info.lines > 0 and info.lines + info.dropped == 3 * 40 * 10_000


def test_a_job_that_closes_as_its_daemon_dies_has_exited(daemon, job, client):
    job.synchronize()
    daemon.kill()
    job.close()
    assert client.ps(job.id)[0].state == "exited"


def test_names_and_labels_come_from_the_environment(processes, client):
    code = "print(hostcall.attach(labels={'try': 3}).id)"
    out, _ = processes.run(code, SLURM_PROCID="5", SLURM_JOB_ID="77")
    [info] = client.ps(out.strip())
    assert info.labels == {"rank": "5", "slurm_job": "77", "try": "3"}
    assert (info.name, info.rank, info.instrumented) == ("python", 5, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ring_bytes": 1024}, "from 64 KiB to 1 GiB"),
        ({"ring_bytes": 1 << 40}, "from 64 KiB to 1 GiB"),
        ({"on_full": "block"}, "'wait' or 'drop'"),
        ({"patience": float("nan")}, "patience"),
        ({"heap": "stack"}, "heap must be"),
        ({"heap_limit": 100}, "64 KiB or more"),
        ({"heap_limit": 1 << 20, "heap_reserve": 1 << 21}, "heap_reserve"),
        ({"backend": "rocm"}, "auto, cuda or cpu"),
        ({"device": 99}, "device"),
        ({"name": ""}, "1 to 256"),
        ({"labels": {"k": "v" * 300}}, "256 characters"),
    ],
)
def test_bad_options_leave_the_open_job_alone(job, client, options, message):
    with pytest.raises(ValueError, match=message):
        hostcall.attach(**options)
    print_numbers(job, 1)
    job.synchronize()
    assert numbers(client, job) == [0]


def test_with_no_gpu_auto_says_why_and_cuda_raises(processes):
    out, err = processes.run(
        """
        print(hostcall.attach().backend, hostcall.attach().backend)
        try:
            hostcall.attach(backend="cuda")
        except hostcall.HostcallError as error:
            print(error)
        """,
        CUDA_VISIBLE_DEVICES="",
        HOSTCALL_BACKEND=" Auto\r\n",
    )
    assert out.startswith("cpu cpu\ncannot use CUDA: ")
    assert err.startswith("hostcall: using the CPU backend: ") and err.count("\n") == 1
