"""The cause of running out of memory, on the fake driver's card of 1 GiB."""

import pytest

import pythons
from exporting import page_of
from fake_driver.allocating import MI
from fake_driver.pooling import TORCH
from support import line_of, under_run

pytestmark = pytest.mark.usefixtures("fake_libraries")


@pytest.fixture
def run(fake, client, tmp_path):
    def run(code, status=1, **environment):
        command = fake(TORCH + code, file := tmp_path / "train.py")
        _, err, run.name = under_run(
            "env", *map("=".join, environment.items()), *command, status=status
        )
        run.line = lambda text="# here": line_of(file, text)
        why = client.why(run.name)
        assert why.verdict in err or not status
        return why

    return run


LEAKS = {
    "beside a step": "while True:\n    model(2 * MI)\n    kept.append(model(MI))  # here",
    "in a loop of one line": "while True:\n    kept.append(model(MI))  # here",
    "under a function": """
def validate():
    kept.append(model(MI))
def main():
    while True:
        model(2 * MI)
        validate()  # here
main()""",
    "at every fifth step": """
for step in range(10**6):
    model(2 * MI)
    if step % 5 == 0:
        kept.append(model(MI))  # here""",
    "beside weights that fill the card": """
model.cuda([100 * MI] * 8)
while True:
    model(2 * MI)
    kept.append(model(MI))  # here""",
}


@pytest.mark.parametrize("case", LEAKS)
def test_a_leak_has_its_outermost_line_its_steps_and_its_holder(run, case):
    why = run(LEAKS[case])
    assert why.cause == "leak" and why.source[0].line == run.line()
    assert f"train.py:{run.line()} " in why.verdict and "`kept` holds" in why.evidence[0]
    assert f"train.py:{run.line('# the layer')} " in why.evidence[1]
    assert abs(float(why.verdict.partition(", by ")[2].partition(" MiB")[0]) - 6) < 0.3


PEAKS = {
    "a first step": ("model(50 * MI, 40)", "not held this much"),
    "a second model": ("model(MI), model.cuda([50 * MI] * 40)", "not held this much"),
    "weights and a step": ("model.cuda([50 * MI] * 17), model(20 * MI)", "not held this much"),
    "weights from a loop": (
        "kept = [Tensor(50 * MI) for _ in range(17)]\nTensor(99 * MI)",
        "not held this much",
    ),
    "a long batch": (
        "for size in [MI] * 30 + [170 * MI]:\n    model(size)",
        "170 MiB now, and no more than 1 MiB",
    ),
    "a long batch and a small leak": (
        "for size in [MI] * 30 + [170 * MI]:\n    model(size)\n    kept.append(Tensor(512))",
        "170 MiB now, and no more than 1 MiB",
    ),
    "a long batch after a cache has filled": (
        """for step, size in enumerate([MI] * 60 + [100 * MI]):
    model(size)
    kept += [Tensor(10 * MI)] if step < 40 else []""",
        "100 MiB now, and no more than 1 MiB",
    ),
    "more layers than before": (
        "for layers in [6] * 9 + [999]:\n    model(9 * MI, layers)",
        "more blocks",
    ),
    "layers that a constructor makes": (
        """class Tower:
    def __init__(self):
        for _ in range(99):
            kept.append(Layer(50 * MI))
Tower()""",
        "not held this much",
    ),
    "a first step whose temporaries come and go": (
        """class Deep(Module):
    def forward(self):
        saved = []
        for _ in range(40):
            Tensor(60 * MI), saved.append(Tensor(50 * MI))
Deep()()""",
        "not held this much",
    ),
    "more than the card": ("Tensor(1 << 40)", "more than all of the"),
}


@pytest.mark.parametrize("case", PEAKS)
def test_a_peak_is_no_leak(run, case):
    why = run(PEAKS[case][0])
    assert why.cause == "peak" and PEAKS[case][1] in str(why) and "growing" not in why.verdict


def test_an_array_that_is_made_ever_larger_gets_the_facts_and_no_remedy(run):
    why = run("for size in range(10, 900, 10):\n    whole = Tensor(size * MI)")
    assert why.cause is None and why.evidence[0] == "hostcall cannot tell which cause it is"
    assert "needs 470 MiB now" in why.evidence[1] and "hostcall allocs" in why.next


FRAGMENTED = """
scratch = [Tensor(100 * MI) for _ in range(8)]
scratch.clear()
for _ in range(8):
    scratch.append(Tensor(96 * MI))
    kept.append(Tensor(4 * MI))  # here
scratch.clear()
try:
    Tensor(300 * MI)
finally:
    kept.clear()
"""


def test_fragmentation_has_its_gap_and_its_line_as_they_were(run, client, tmp_path):
    why = run(FRAGMENTED)
    assert (why.cause, why.source[0].line) == ("fragmentation", run.line())
    assert "768 MiB unused, but its largest gap is 96 MiB" in why.verdict
    assert "expandable_segments" in why.next
    segments = client.segments(run.name)
    pieces = [(p.offset, p.bytes, p.line.line) for each in segments for p in each.pieces]
    assert pieces == [(96 * MI, 4 * MI, run.line())] * 8 and segments[0].is_at_failure
    assert "8 segments, when memory ran out" in page_of(client, run.name, tmp_path).text


def test_graphs_have_the_line_that_began_each_capture_and_their_sizes(run):
    why = run("""
stream = get("cuStreamCreate", 0)
for size in range(30, 99, 10):
    driver.cuStreamBeginCapture_v2(stream, 0)  # here
    kept.append(Tensor(MI)), model(size * MI, 4)
    driver.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))
    gaps.clear()  # they are the graph's own""")
    assert (why.cause, why.source[0].line) == ("graph_pools", run.line()) and "pool=" in why.next
    assert why.evidence[0].endswith("took 121 MiB, 161 MiB, 201 MiB, 241 MiB and 141 MiB")


@pytest.mark.parametrize(
    ("code", "cause"), [("model(30 * MI)", "other_process"), (LEAKS["beside a step"], "leak")]
)
def test_another_process_is_the_cause_unless_this_one_leaks(run, code, cause):
    why = run(code, FAKE_OTHERS_MIB="900")
    assert why.cause == cause and ("about 900 MiB" in why.verdict) == (cause == "other_process")


HEALTHY = {
    "halves on another line": """
try: model(50 * MI, 40)
except RuntimeError: model(MI)""",
    "takes what there is for a cache": """
try:
    while True: kept.append(Tensor(16 * MI))
except RuntimeError: kernel = kernels()[0]
for _ in kept: launch(kernel)""",
    "fills a cache": """
for step in range(100):
    model(MI)
    kept += [Tensor(8 * MI)] if step < 70 else []""",
    "keeps the last results": """
for step in range(100):
    model(MI)
    kept = [*kept, Tensor(8 * MI)][-70:]""",
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_program_has_no_finding(run, case):
    assert run(HEALTHY[case], status=0).kind in ("none", "unwatched")


def test_only_the_bytes_that_grow_are_called_growing(run):
    why = run("model.cuda([70 * MI])\nfor _ in range(60):\n    kept.append(Tensor(512))", status=0)
    assert why.kind == "leak" and ", now 30 KiB, keeps growing" in why.verdict


HIDDEN = """
class Proxy:
    @property
    def __dict__(self): print("its code has run")
    def __getattr__(self, name): print("its code has run")
class Slots:
    __slots__ = ("results",)
class Tracker:
    seen = []
def recorder():
    outputs = []
    return lambda result: outputs.append(result)
proxy, slots, record, users = Proxy(), Slots(), recorder(), {"token_SECRET": []}
slots.results = []
while True:
    model(2 * MI)
"""


@pytest.mark.parametrize(
    ("keep", "name"),
    [
        ("slots.results.append", "slots.results"),
        ("Tracker.seen.append", "Tracker.seen"),
        ("record", "record's outputs"),
        ("users['token_SECRET'].append", "users[...]"),
    ],
)
def test_a_holder_is_found_without_running_the_programs_code_or_telling_its_data(fake, keep, name):
    out, err, _ = under_run(*fake(f"{TORCH}{HIDDEN}    {keep}(model(MI))"), status=1)
    assert f"`{name}` holds" in err and not out and "SECRET" not in err.partition("hostcall: ")[2]


def test_weights_from_a_loop_that_has_ended_are_no_leak_in_a_later_python(fake, client, tmp_path):
    code = """with open(os.devnull):
    for _ in range(17):
        kept.append(Tensor(50 * MI))
Tensor(99 * MI)"""
    name = under_run(pythons.python("3.12"), fake(TORCH + code, tmp_path / "a.py")[-1], status=1)[2]
    assert client.why(name).cause == "peak"
