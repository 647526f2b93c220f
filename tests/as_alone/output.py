"""Cases about a program's output and descriptors."""

import contextlib
import select
import signal
import time

from as_alone.table import BEGIN, case, go_on, line_from
from full_disk import fill, on_a_small_disk
from support import Daemon


@case((0, b"\r\x1b[31mred\xff\x1b[0m\n"))
def a_kernel_prints_control_codes(way):
    code = r"""if 1:
    script = ctypes.c_char_p(b"print \r\x1b[31mred\xff\x1b[0m")
    driver.cuLaunchKernel(first, *[1] * 6, 0, None, (ctypes.c_void_p * 1)(ctypes.addressof(script)), None)
    wait()"""
    return way.run(*way.python(BEGIN + code))


FLOOD = """launch(first, "print begun"), wait(), ctypes.CDLL(None).fflush(None), input()
for turn in range(100): launch(first, f"print {turn}", threads=500), wait()
ctypes.CDLL(None).fflush(None)
"""
FLOODED = b"".join(b"%d\n" % turn * 500 for turn in range(100))


@case((0, FLOODED), "full", "stopped", "killed")
def it_prints_many_rings_full_while_the_store_is(way, state):
    home = way.fixture("home").with_name(f"home-{way.is_watched}")
    if state == "full":
        jobs = way.stack.enter_context(on_a_small_disk(home))
    else:
        daemon = way.stack.enter_context(Daemon(home, "--shared"))
    flags = ["--ring-bytes=64KiB", "--patience=0.5"]
    process = way.start(*way.python(BEGIN + FLOOD), flags=flags, env={"HOSTCALL_HOME": str(home)})
    line_from(process)
    with daemon.stopped() if state == "stopped" else contextlib.nullcontext():
        fill(jobs / "other") if state == "full" else state == "killed" and daemon.kill()
        go_on(process)
        out = b"".join(process.stdout.readline() for _ in range(50_000))
    return process.wait(60), out + process.stdout.read()


@case((0, b"begun\n" + FLOODED + b"a block\n"))
def its_companion_is_killed(way):
    code = (
        BEGIN
        + "launch(first, 'malloc 8'), wait()\n"
        + FLOOD.replace("input()", "signal_companion(9)")
    )
    code += "launch(first, 'malloc 100000000;got'), wait()"
    return way.run(*way.python(code), flags=["--ring-bytes=64KiB", "--patience=600"])


@case(lambda how: (-signal.SIGPIPE if how == "SIG_DFL" else 0, "x"), "SIG_DFL", "SIG_IGN")
def its_reader_leaves_after_one_line(way, how):
    code = f"""signal.signal(signal.SIGPIPE, signal.{how})
for _ in range(200): launch(first, "print x", threads=1000), wait()"""
    process = way.start(*way.python(BEGIN + code))
    first = line_from(process)
    process.stdout.close()
    return process.wait(60), first


@case(0)
def its_reader_leaves_and_its_gpu_thread_blocks_the_signal(way):
    code = """if 1:
    import threading
    def work():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE]), start()
        for _ in range(200): launch(first, "print x", threads=1000), wait()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    thread = threading.Thread(target=work); thread.start(), thread.join(), os._exit(0)"""
    process = way.start(*way.python(BEGIN + code))
    line_from(process)
    process.stdout.close()
    return process.wait(60)


@case((0, 15_000))
def it_forks_while_its_reader_is_slow(way):
    process = way.start(*way.habit("fork_while_printing"))
    count = 0
    while piece := process.stdout.read(4096):
        count += piece.count(b"\n")
        time.sleep(0.01)
    return process.wait(60), count


@case((0, b"on\n"))
def nobody_reads_its_standard_error(way):
    code = "signal.signal(signal.SIGPIPE, signal.SIG_DFL), input(), launch(first, 'stray'), wait(), print('on')"
    process = way.start(*way.python(BEGIN + code))
    process.stderr.close()
    go_on(process)
    return process.wait(60), process.stdout.read()


@case((0, b"one\ntwo\nthree\n[]\n"))
def it_closes_all_descriptors_and_opens_others(way):
    code = """if 1:
    launch(first, "print one"), wait(), os.closerange(3, 1000)
    files = [os.open(str(number), os.O_RDWR | os.O_CREAT) for number in range(60)]
    launch(first, "print two"), wait(), launch(kernels()[0], "print three"), wait()
    ctypes.CDLL(None).fflush(None), time.sleep(0.2)
    print([file for file in files if os.fstat(file).st_size])"""
    return way.run(*way.python(BEGIN + code), flags=["--exact"])


@case((0, b"ready\n"))
def a_server_goes_into_the_background(way):
    """Whoever reads its output sees the end of that while it lives."""
    code = """if 1:
    ready, its_end = os.pipe()
    if os.fork(): os.close(its_end), os.read(ready, 1), sys.exit()
    start(), launch(kernels()[0]), wait(), print("ready", flush=True)
    for stream in (1, 2): os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.close(its_end), sys.stdin.read()"""
    process = way.start(*way.python(code))
    for stream in (process.stderr, process.stdout):
        out = b"".join(iter(lambda s=stream: select.select([s], [], [], 60)[0][0].read(99), b""))
    return process.wait(60), out


@case(b"")
def it_closes_its_output_and_goes_on(way):
    process = way.start("sh", "-c", "exec >&-; read line")
    assert select.select([process.stdout], [], [], 60)[0]
    return process.stdout.read()


@case((0, b"x\n"), "-S", "")
def an_earlier_run_had_a_limit_on_files(way, soft):
    """With --check, which would fail if the second were not watched."""
    way.fixture("home")
    command = way.python(BEGIN + "launch(first, 'print x'), wait()")
    around = ["sh", "-c", f'ulimit {soft} -f 8; exec "$@"', "sh"]
    # Python would leave its compiled files cut short.
    limited = way.run(*command, around=around, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert limited == (0, b"x\n")
    return way.run(*command, flags=["--check"])
