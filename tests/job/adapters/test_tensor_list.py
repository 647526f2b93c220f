"""Listing a program's tensors does nothing to the program."""

import sys

from hostcall.system import paths
from support import plainly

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
