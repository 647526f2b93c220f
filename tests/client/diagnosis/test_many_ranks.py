"""A hang of 64 ranks on two daemons, on the fake driver."""

import contextlib

import pytest

from hostcall_client import Client
from support import COMMAND, Daemon, eventually, hostcall_command, line_of

ODD = 41
RANKS = f"""
import threading, time
def train(rank):
    os.environ["RANK"] = str(rank)
    start()
    module = get("cuModuleLoadData", b".version 7.0")
    collective = get("cuModuleGetFunction", module, b"ncclDevKernel_AllReduce_Sum_f32_RING_LL")
    def watchdog():
        os.read(abort, 1), driver.fakeEndHangs(), time.sleep(1), os.abort()
    for step in range(5):
        if (rank, step) == ({ODD}, 4):
            os.write(1, b"ready\\n"), time.sleep(170)  # the loader
        if step == 4:
            threading.Thread(target=watchdog).start(), os.write(1, b"ready\\n")
        launch(collective, "hang" * (step == 4))  # the gradients
        wait()
    time.sleep(170)
import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
abort, aborting = os.pipe()
first = int(os.environ["FIRST"])
ranks = {{pid: rank for rank in range(first, first + 32) if (pid := os.fork() or train(rank))}}
input()
os.write(aborting, bytes(32))
for _ in range(31): del ranks[os.wait()[0]]
time.sleep(0.2)
for pid in ranks: os.kill(pid, 15), os.waitpid(pid, 0)
sys.exit(1)
"""


@pytest.mark.usefixtures("fake_libraries")
def test_the_odd_one_of_64_ranks_while_they_hang_and_after_their_watchdogs(
    fake, processes, tmp_path
):
    command = [
        *COMMAND,
        "run",
        "--name=train",
        "--ring-bytes=65536",
        "--",
        *fake(RANKS, file := tmp_path / "train.py"),
    ]
    homes = [str(tmp_path / "a"), str(tmp_path / "b")]
    with contextlib.ExitStack() as stack:
        for home in homes:
            stack.enter_context(Daemon(tmp_path / home))
        client = stack.enter_context(Client(connect=homes))
        runs = [
            processes.spawn(command, HOSTCALL_HOME=home, FIRST=str(32 * at), WORLD_SIZE="64")
            for at, home in enumerate(homes)
        ]
        assert [run.stdout.readline() for run in runs for _ in range(32)] == ["ready\n"] * 64
        eventually(lambda: all(row.age > 4 and row.host_stack for row in client.where("train")))

        def check():
            why = client.why("train")
            assert (why.kind, why.cause, why.rank, why.host) == (
                "hang",
                "host_stuck",
                ODD,
                homes[1],
            )
            assert why.stack[0].line == line_of(file, "# the loader") and len(why.threads) == 64
            assert "and ranks 0 to 40 and 42 to 63 ha" in why.verdict
            assert f"train.py:{line_of(file, '# the gradients')}" in str(why)
            assert "5 collectives begun" in str(why) and len(str(why).splitlines()) < 20

        check()
        shown = hostcall_command("where", "train", *(f"--connect={home}" for home in homes))
        assert shown.stdout.decode().splitlines()[-1].startswith(f"rank {ODD} (GPU 0 of")
        for run in runs:
            run.stdin.write("\n"), run.stdin.flush()
        alone, with_odd = (run.communicate(timeout=100)[1] for run in runs)
        check()
        assert "there is no job of rank 32 to 63" in alone and "--connect" in alone
        assert f"hostcall: rank {ODD} (GPU 0) waited at" in with_odd
