"""Facts made up for the tests of rules, which need no daemon and no GPU."""

import msgspec

from hostcall import diagnosis
from hostcall.facts.accesses import PointedBlock
from hostcall.facts.failures import KernelFailure
from hostcall.facts.jobs import JobInfo
from hostcall.facts.progress import Stream
from hostcall.facts.run import JobFacts, Run
from hostcall.facts.stacks import Frame

WHO = {"job": "", "rank": None, "device": 0}  # which `job` fills in


def line(number):
    return [Frame("train.py", number, "step")]


AT = 0x7F0000000000
NOWHERE = dict.fromkeys(("kernel", "file", "line", "launch", "block", "thread"))
BLOCK = PointedBlock(
    **WHO, **NOWHERE, address=AT, bytes=8192, time=1.0, memory="pool", stack=line(3)
)


def failure(kind, **fields):
    given = {"message": "said", "count": 1, "time": 5.0, "kernel": "k"} | fields
    return KernelFailure(**WHO, kind=kind, **given)


def stream(state, kernel="k", at=1, number=5):
    fields = {"stream": 0, "age": 9.0, "launch_number": number, "stack": line(at)}
    fields["is_collective"] = kernel.startswith("nccl")
    return Stream(**WHO, state=state, kernel=kernel, **fields)


def job(rank=None, device=0, info=(), **facts):
    """One that has ended well, unless `info` or `facts` say otherwise."""
    who = {"job": f"id{rank}{device}", "rank": rank, "device": device}
    known = {"id": who["job"], "name": "train", "pid": 7, "user": "nobody", "backend": "cuda"}
    known |= {"started": 1.0, "ended": 9.0, "state": "exited", "labels": {}, "problems": []}
    known |= dict.fromkeys(("lines", "evicted", "dropped", "torn", "reserved_bytes"), 0)
    known |= dict.fromkeys(
        ("instrumented", "dropped_exact", "errors_complete", "heap_complete"), True
    )
    for name in {"failures", "streams", "holdings", "warps"} & facts.keys():
        facts[name] = [msgspec.structs.replace(row, **who) for row in facts[name]]
    facts.setdefault("time", 9.0)
    return JobFacts(**who, info=JobInfo(**who, **known | dict(info)), **facts)


def finding_of(*jobs):
    return diagnosis.diagnose(Run.of(jobs))
