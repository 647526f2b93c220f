"""Cases about signals, process groups and the terminal."""

import contextlib
import os
import pty
import signal
import sys
from pathlib import Path

from as_alone.table import BEGIN, case, line_from
from hostcall.system import processes
from support import eventually

LISTENING = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print(os.getpid(), flush=True)
while (got := signal.sigwaitinfo(signal.valid_signals())).si_signo != signal.SIGRTMAX:
    print(got.si_signo, flush=True)
"""
CAUGHT = [signal.Signals[f"SIG{name}"] for name in ["INT", "TERM", "HUP", "XCPU", "PWR", "RTMIN", "ABRT", "TSTP", "WINCH", "CHLD"]]  # fmt: skip


def in_session(leader):
    pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    found = []
    for pid in pids:
        with contextlib.suppress(OSError):
            found += [pid] * (os.getsid(pid) == leader)
    return sorted(found, key=lambda pid: pid != leader)


def named(leader, text):
    """As `pkill -f` finds them."""
    return [p for p in in_session(leader) if text in Path(f"/proc/{p}/cmdline").read_bytes()]


def heard(process, sends):
    """The last signal follows any second copy of the others, since all are passed on in order."""
    got = []
    for send in sends:
        send()
        got.append(int(line_from(process)))
        process.send_signal(signal.SIGUSR2)
        while (number := int(line_from(process))) != signal.SIGUSR2:
            got.append(number)
    process.send_signal(signal.SIGRTMAX)
    return got, process.wait(60)


@case((CAUGHT, 0), "its pid", "its group", "each process", "its name", "hostcall's name")
def signals_are_sent_to(way, whom):
    process = way.start(sys.executable, "-c", LISTENING, "the-name")
    line_from(process)
    pids = {
        "its pid": [process.pid],
        "its group": [-process.pid],
        "each process": in_session(process.pid),
        "its name": named(process.pid, b"the-name"),
        "hostcall's name": named(process.pid, b"hostcall_client") or [process.pid],
    }[whom]
    return heard(process, [lambda n=n: [os.kill(pid, n) for pid in pids] for n in CAUGHT])


@case(([signal.SIGINT], 0))
def signals_are_sent_by_the_name_of_its_interpreter(way):
    (script := way.folder / "train").write_text(f"#!{sys.executable}\n{LISTENING}")
    script.chmod(0o755)
    process = way.start(script)
    line_from(process)
    every = in_session(process.pid)
    eventually(lambda: named(process.pid, b"python") == every)
    return heard(process, [lambda: [os.kill(pid, signal.SIGINT) for pid in every]])


@case(([signal.SIGINT], 0))
def its_group_is_stopped_and_it_alone_is_continued(way):
    process = way.start(sys.executable, "-c", LISTENING)
    line_from(process)
    os.killpg(process.pid, signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    process.send_signal(signal.SIGCONT)
    assert line_from(process) == str(int(signal.SIGCONT))
    return heard(process, [lambda: os.killpg(process.pid, signal.SIGINT)])


@case(lambda whom: ([signal.SIGUSR1], 0, whom != "its pid"), "its pid", "its group", "each process")
def it_makes_a_group_for_its_worker_and_signals_are_sent_to(way, whom):
    code = """import os, signal, subprocess
os.getpgrp() == os.getpid() or os.setpgrp()
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL).pid, flush=True)"""
    process = way.start(sys.executable, "-c", code + LISTENING)
    worker, _ = int(line_from(process)), line_from(process)
    pids = {"its pid": [process.pid], "its group": [-process.pid]}.get(whom)
    pids = pids or in_session(process.pid)
    got, status = heard(process, [lambda: [os.kill(pid, signal.SIGUSR1) for pid in pids]])
    if has_ended := whom != "its pid":
        eventually(lambda: not processes.is_alive(worker))
    elif not (has_ended := not processes.is_alive(worker)):
        os.kill(worker, signal.SIGKILL)
    return got, status, has_ended


@case((0, b"got typed\n"))
def it_reads_the_terminal_under_timeout(way):
    """As the job of an interactive shell."""
    shell = """if 1:
    import os, signal, subprocess, sys
    terminal = os.open(sys.argv[1], os.O_RDWR)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    def to_front():
        os.setpgrp(), os.tcsetpgrp(0, os.getpid()), signal.signal(signal.SIGTTOU, signal.SIG_DFL)
    sys.exit(subprocess.call(sys.argv[2:], stdin=terminal, preexec_fn=to_front))"""
    ours, theirs = pty.openpty()
    way.stack.callback(os.close, ours), way.stack.callback(os.close, theirs)
    os.write(ours, b"typed\n")
    reading = ["timeout", "50", "sh", "-c", "read line; echo got $line"]
    return way.run(*reading, around=[sys.executable, "-c", shell, os.ttyname(theirs)])


@case(([signal.SIGINT, signal.SIGHUP, signal.SIGCONT], 0))
def a_terminal_interrupts_and_hangs_up(way):
    ours, theirs = pty.openpty()
    take_it = f"os.close(os.open({os.ttyname(theirs)!r}, os.O_RDWR))"
    around = [
        sys.executable,
        "-c",
        f"import os, sys; {take_it}; os.execv(sys.argv[1], sys.argv[1:])",
    ]
    process = way.start(sys.executable, "-c", LISTENING, around=around)
    line_from(process)
    os.write(ours, b"\x03")
    got = [int(line_from(process))]
    os.close(theirs), os.close(ours)  # the kernel tells the session's leader alone
    got += sorted(int(line_from(process)) for _ in range(2))
    rest, status = heard(process, [])
    return got + rest + [*map(int, process.stdout.read().split())], status


@case((0, b"saved\n"))
def a_handler_saves_a_checkpoint(way):
    code = """if 1:
    launch(first), wait()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try: print(flush=True), time.sleep(60)
    except KeyboardInterrupt: time.sleep(0.3), print("saved")"""
    process = way.start(*way.python(BEGIN + code))
    line_from(process)
    os.killpg(process.pid, signal.SIGINT)
    return process.wait(60), process.stdout.read()


@case(
    lambda number: (-number, []),
    signal.SIGKILL,
    signal.SIGXCPU,
    signal.SIGPWR,
    signal.SIGRTMIN,
    signal.SIGABRT,
)
def it_is_ended_by(way, number):
    """It leaves no process and no file behind."""
    process = way.start(
        "sh",
        "-c",
        "echo; exec sleep 600",
        env={"TMPDIR": str(way.folder)},
        around=["prlimit", "--core=0"],
    )
    line_from(process)
    process.send_signal(number)
    status = process.wait(60)
    eventually(lambda: not any(map(processes.is_alive, in_session(process.pid))))
    return status, os.listdir(way.folder)


@case(
    lambda how: (how[0], 0, b"on\n"),
    *[
        (number, whom)
        for number in (signal.SIGTSTP, signal.SIGSTOP)
        for whom in ("started", "program")
    ],
)
def it_is_stopped_and_continued(way, how):
    number, whom = how
    process = way.start(
        "sh", "-c", "echo $$; read line; echo on", start_new_session=False, process_group=0
    )
    program = int(line_from(process))
    target = process.pid if whom == "started" else program
    os.kill(target, number)
    stopped_by = os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1])
    eventually(lambda: processes.is_stopped(program))
    os.kill(target, signal.SIGCONT)
    out, _ = process.communicate(b"\n", timeout=60)
    return stopped_by, process.returncode, out


@case((0, b"told\n"))
def it_signals_its_parent(way):
    around = ["sh", "-c", 'trap "echo told" USR1; "$@"', "sh"]
    return way.run("sh", "-c", "kill -USR1 $PPID; sleep 0.5", around=around)


@case((0, b"[] no child\n"), "adopts orphans", "does not")
def it_starts_cuda_and_waits_for_its_children(way, adopts):
    code = f"""if 1:
    import signal
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    ctypes.CDLL(None).prctl(36, ctypes.c_ulong({adopts == "adopts orphans"}))
    start(), launch(kernels()[0]), wait()
    try: os.waitpid(-1, os.WNOHANG | 0x40000000)  # of every kind
    except ChildProcessError: print([*signal.sigpending()], "no child")"""
    return way.run(*way.python(code))


@case(-signal.SIGINT)
def ctrl_c_that_nothing_catches(way):
    """Python ends by the signal only if no exit handler has called `eval`, as many imports do."""
    code = "import signal; signal.signal(2, signal.default_int_handler); signal.raise_signal(2)"
    return way.start(sys.executable, "-P", "-c", code).wait(60)
