"""Listing a program's tensors does nothing to the program."""

import sys

from hostcall.system import paths
from support import plainly, under_run

PRELUDE = f"""
import gc, sys, threading, types
sys.path.insert(0, {str(paths.BOOT)!r})
from _hostcall_tensors import _listed
class Tensor:
    is_cuda, dtype, shape = True, "torch.float32", (1,)
    data_ptr, stride = lambda _: 512, lambda _: (1,)
plain = types.SimpleNamespace(_is_cow_tensor=lambda _: False)
sys.modules["torch"] = types.SimpleNamespace(Tensor=Tensor, _C=plain)
tensors = [Tensor() for _ in range(3000)]
def listed():
    return _listed().count(b"float32")
"""


def test_another_thread_goes_on_building_its_tuple():
    code = """
heap, done = [[each] for each in range(300_000)], threading.Event()
sys.setswitchinterval(1e-4)
def build():
    while not done.is_set():
        tuple(str(each) for each in range(5000))
    print("built")
threading.Thread(target=build).start()
counts = {listed() for _ in range(5)}
print(counts, flush=True), done.set()"""
    assert plainly(sys.executable, "-c", PRELUDE + code) == "{3000}\nbuilt\n"


def test_no_destructor_runs_meanwhile():
    code = """
class Cycle:
    def __del__(self):
        print("destroyed", "_layouts" in [each.name for each in traceback.extract_stack()])
import traceback
listed(), gc.collect()
cycle = Cycle(); cycle.itself = cycle; del cycle
listed(), gc.collect(), print(gc.isenabled())"""
    assert plainly(sys.executable, "-c", PRELUDE + code) == "destroyed False\nTrue\n"


def test_the_exit_waits_for_a_question_that_is_still_to_come(fake):
    code = """import threading, time, _hostcall_answers
_hostcall_answers.offer("hostcall_set_recompiler", bytes.upper)
interposer = ctypes.CDLL(None)
def ask():
    threading.main_thread().join(), time.sleep(0.2)
    interposer.hostcall_recompile(b"asked", answer := ctypes.create_string_buffer(9), 8)
    os.write(1, answer.value), interposer.hostcall_expect_questions(0)
interposer.hostcall_expect_questions(1)
threading.Thread(target=ask, daemon=True).start()"""
    assert under_run(*fake(code))[0] == "ASKED"
