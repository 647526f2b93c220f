"""What a release is asked about its recorded home. The record keeps each query by its answer."""

import shlex

JOBS = ["sim", "asserted", "overran", "trapped", "idle", "warps", "evicted", "hung", "churned"]
JOBS += ["spooled", "orphaned"]
RUNS = ["trained", "exhausted", "faulted", "dumped", "stuck"]


def call(method, *arguments, **keywords):
    return {"method": method, "arguments": arguments, "keywords": keywords}


def of_client(address, moment):
    """`address` is that of a block of the job `churned`, and `moment` lies within the job `sim`."""
    queries = [call("ps"), call("ps", "sim", rank=1), call("ps", device=5), call("status")]
    for job in JOBS:
        queries.append(call("tail", job, collapse=job == "evicted"))
        queries += [call(method, job) for method in ("raw", "errors", "allocs", "leaks", "where")]
        queries.append(call("allocs", job, launches=True))
        queries += [call("export", job, format) for format in ("home", "trace", "html")]
    for run in RUNS:
        queries += [call(method, run) for method in ("tail", "holdings", "why")]
        queries += [call(method, run, memory="all") for method in ("errors", "allocs", "leaks")]
        queries += [call("launches", run, n=99), call("where", run, launches=True)]
        queries += [call("export", run, format) for format in ("home", "trace", "html")]
    for option in (
        {"n": 2},
        {"follow": True, "n": 1},
        {"kernel": "odd"},
        {"kernel": "odd", "collapse": True},
        {"block": 1, "thread": [1, 0]},
        {"grep": "step [03] block 1", "sort": True},
        {"rank": 1, "device": 0, "n": 1},
    ):
        queries.append(call("tail", "sim", **option))
    for since in ("by the job", "by a client", moment):
        queries += [call(method, "sim", since=since, rank=1) for method in ("raw", "leaks")]
    return [
        *queries,
        call("tail"),
        call("leaks", "churned", since="after the checkpoint"),
        call("blocks_at", "churned", address + 1),
        call("blocks_at", "warps", 8192 + (4 << 30)),
        call("blocks_at", "warps", 4096),
        call("errors", "nobody"),
        call("leaks", "sim", since="no such mark"),
        call("tail", "sim", n=-1),
        call("logs", 0),
        # These change the home.
        call("mark", "churned", "new"),
        call("leaks", "churned", since="new"),
        call("rm", "trapped"),
        call("ps", "trapped"),
    ]


def of_commands(address):
    lines = f"""
        ps --json
        ps sim --rank 1 --device 0 --all --json
        tail sim --json --rank 0 --since 'by a client' --sort
        tail sim --json --kernel odd --collapse --block 0 --thread 0,0 --grep same -n 1 -f
        tail warps --json
        tail sim --raw --kernel odd
        tail sim --bare --kernel odd
        tail sim --raw --json
        errors sim --json --check
        errors churned --json --check
        errors hung --json --check
        errors idle --json --check
        errors idle --json --check --allow-empty
        errors asserted --json
        allocs sim --json --sizes
        allocs spooled --json --launches
        allocs churned --json --address {address:#x}
        allocs churned --json --address 8
        leaks sim --json --check --since 'by the job'
        leaks asserted --json --check
        leaks idle --json --check
        leaks orphaned --json --check
        where hung --json
        where stuck --json
        launches trained --json --kernel first -n 3
        errors dumped --json --check
        errors trained --json --check --memory driver
        leaks trained --json --check --memory pool
        mark hung new
        mark hung 5m
        rm overran
        rm overran
    """
    return [{"command": shlex.split(line)} for line in lines.strip().splitlines()]
