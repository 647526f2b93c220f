"""Prints the public surface of the installed hostcall, as facts by section, in JSON.

declarations.py reads what objects show. The functions here find the rest by trying it.
"""

import contextlib
import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
import warnings
from pathlib import Path
from unittest import mock

import hostcall
from compatibility import declarations
from compatibility.installs import TODAY, free_address, tcp_settings
from hostcall_client import Client

_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
_STUB_FUNCTIONS = ("add", "remove", "launching", "synchronized", "resetting")


def attach():
    return hostcall.attach("surface", echo=False, ring_bytes=64 << 10)


def use_device_api(job):
    """Returns the module."""
    job.function("int32(int32)", name="twice")(lambda n: 2 * n)
    job.function("void(float32[])", name="take")(lambda values: None)
    signed = "bool, int8, int16, int32, int64, float32, float64"
    job.function(f"float64({signed})", name="add")(lambda *values: float(sum(values)))
    job.function("bool(uint8, uint16, uint32, uint64)", name="any")(lambda *values: any(values))
    module = job.compile(Path(__file__).with_name("device_api.cu").read_text())
    module["use"]((1,), (1,), (job.shared(2, "float32"),))
    with warnings.catch_warnings(action="ignore"):  # of the check that fails
        job.synchronize()
    return module


def metrics(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = direct.open(f"http://{address}/metrics", timeout=30).read().decode()
    for name, kind in re.findall(r"^# TYPE (hostcall_\w+) (\w+)", text, re.M):
        yield f"{name} is a {kind}"
    for name, labels in re.findall(r"^(hostcall_\w+)\{(.*)\}", text, re.M):
        yield from (f"{name} has the label {label}" for label in re.findall(r'(\w+)="', labels))


def json_keys():
    """Of the commands whose values no record can hold."""
    for command in ("status", "doctor", "logs"):
        rows = map(json.loads, TODAY.run(command, "--json").stdout.splitlines())
        keys = [{f"{key}: {type(value).__name__}" for key, value in row.items()} for row in rows]
        yield from (f"{command} has {key}" for key in set.intersection(*keys))


def log_events(path):
    for entry in map(json.loads, path.read_text().splitlines()):
        if entry["event"] in ("device error", "device output"):
            yield from (f"{entry['event']} has {key}" for key in entry)


def settings(scratch):
    help = TODAY.run("serve", "--help").stdout.decode()
    for flag, value in re.findall(r"^  (?:-\w, )?(--[\w-]+)( \S)?", help, re.M):
        yield f"serve {flag} takes {'a value' if value else 'no value'}"
    TODAY.run("install", "--root", scratch)
    sample = (scratch / "etc/hostcall/hostcall.toml").read_text()
    for name, value in tomllib.loads(re.sub(r"(?m)^#(?=\w+ =)", "", sample)).items():
        yield f"{name} is {value!r} by default"


def variables(scratch, tcp_address, keys):
    """Each fact is what setting the variable did."""

    def labels(name):
        with mock.patch.dict(os.environ, {name: "4"}), attach() as job, Client() as client:
            return client.ps(job.id)[0].labels

    def status(*arguments, **environment):
        return TODAY.run(*arguments, **environment).returncode

    for name in (*_RANKS, "SLURM_JOB_ID"):
        yield from (
            f"{name}=4 gives the label {key}={value}" for key, value in labels(name).items()
        )
    with Client() as client:
        yield f"HOSTCALL_HOME is the home: {client.status().home == os.environ['HOSTCALL_HOME']}"
    yield f"HOSTCALL_CACHE is filled: {any((scratch / 'cache').rglob('*'))}"
    with mock.patch.dict(os.environ, HOSTCALL_BACKEND="none"):
        try:
            attach().close()
        except ValueError:
            yield "HOSTCALL_BACKEND=none is a ValueError"
    with mock.patch.dict(os.environ, CXX="false"), attach() as job:
        try:
            job.compile("// in no cache")
        except hostcall.HostcallError:
            yield "CXX=false is a HostcallError"
    remote = TODAY.run("ps", "--json", HOSTCALL_CONNECT=tcp_address, **keys).stdout
    yield f"HOSTCALL_CONNECT, with {sorted(keys)}, connects: {tcp_address.encode() in remote}"
    for name in ("HOSTCALL_CONFIG", "HOSTCALL_SERVE_USER_JOBS"):
        wrong = {name: str(scratch / "nothing")}
        yield f"a wrong {name} makes serve --check exit {status('serve', '--check', **wrong)}"
    (nvcc := scratch / "cuda/bin/nvcc").parent.mkdir(parents=True)
    nvcc.write_text("#!/bin/sh\nexit 42\n")
    nvcc.chmod(0o755)
    toolkit = {"CUDA_HOME": str(scratch / "cuda"), "PATH": str(scratch)}
    yield f"an nvcc in CUDA_HOME that exits 42 gives {status('nvcc', '--version', **toolkit)}"
    typed = {"_HOSTCALL_COMPLETE": "bash_complete", "COMP_WORDS": "hostcall lea", "COMP_CWORD": "1"}
    yield f"_HOSTCALL_COMPLETE completes lea: {TODAY.run(**typed).stdout}"


def exit_statuses():
    """Those that need no job. The recorded home's answers have the rest."""
    for arguments in (
        ["--version"],
        ["nonsense"],
        ["ps", "--nonsense"],
        ["top"],
        ["serve"],  # in a home that is served already
        ["run", "--", "sh", "-c", "exit 9"],
        ["run", "--", "sh", "-c", "kill -TERM $$"],
        ["run", "--", "no-such-program"],
        ["run", "--check", "--", "true"],
        ["run", "--check", "--allow-empty", "--on-full=drop", "--heap=host", "--", "true"],
    ):
        yield f"hostcall {' '.join(arguments)} exits {TODAY.run(*arguments).returncode}"


def pytest_plugin(scratch):
    """What pytest offers with the plugin, and not without it."""

    def offered(*flags):
        command = [sys.executable, "-P", "-m", "pytest", *flags]
        shown = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=True)
        return set(re.findall(r"^  (--hostcall\S*)|^(@pytest\.mark\.[^:]+)", shown.stdout, re.M))

    markers = offered("--markers") - offered("--markers", "-p", "no:hostcall")
    return map("".join, offered("--help") | markers)


def installed_units(scratch):
    """Units outlive an upgrade, and a job whose daemon dies starts whichever is installed now."""
    home, config = os.environ["HOSTCALL_HOME"], scratch / "etc/hostcall/hostcall.toml"
    for flags in ("--system --check", "--home={} --check", "--home={}", "--home={} --on-demand"):
        arguments = [flag.format(home) for flag in flags.split()]
        command = [sys.executable, "-P", "-m", "hostcall_service", f"--config={config}", *arguments]
        status = subprocess.run(command, capture_output=True).returncode
        yield f"python -m hostcall_service {flags.format('SERVED')} exits {status}"
    for unit in (scratch / "etc/systemd/system").glob("hostcall*"):
        yield f"there is a {unit.name}"
        places = r"^(?:Listen\w+|User|StateDirectory)=.*"
        yield from (f"a unit has {line}" for line in re.findall(places, unit.read_text(), re.M))


def nvcc_programs():
    """Does what a program from `hostcall nvcc` does, up to where it needs a GPU."""
    path = TODAY.run("run", "--quiet", "--", "printenv", "HOSTCALL_STUB").stdout.decode().strip()
    if not path:
        return
    stub, facts = ctypes.CDLL(path), []
    yield "hostcall run sets HOSTCALL_STUB"
    exported = [name for name in _STUB_FUNCTIONS if hasattr(stub, f"hostcall_{name}")]
    yield from (f"the stub exports hostcall_{name}" for name in exported)
    if len(exported) < len(_STUB_FUNCTIONS):
        return

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int))
    def current_device(device):
        facts.append("a launch calls the unit's third word for the device")
        device[0] = 0
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    def locate(_, anchor):
        facts.append(f"a launch calls the unit's fourth word with its second: {anchor == 0xA2C402}")
        return 1  # as for a unit that the link has dropped

    functions = [ctypes.cast(function, ctypes.c_void_p) for function in (current_device, locate)]
    unit = (ctypes.c_void_p * 4)(1, 0xA2C402, *functions)
    stub.hostcall_add(unit)
    stub.hostcall_launching()
    stub.hostcall_synchronized(0)
    stub.hostcall_remove(unit)
    yield from facts


def describe(scratch):
    surface = {}

    def add(section, facts):
        """A section that cannot be read fails alone, and the comparison shows why."""
        try:
            surface[section] = sorted(set(facts()))
        except Exception as error:
            surface[section] = [f"FAILED: {error!r}"]

    def device_api():
        module = use_device_api(job)
        instances.extend([module, module["use"]])
        return [line.text for line in client.tail(job.id)]

    os.environ["HOSTCALL_HOME"] = home = str(scratch / "home")
    os.environ["HOSTCALL_CACHE"] = str(scratch / "cache")
    metrics_address, log = free_address(), scratch / "log"
    tcp_address, flags, keys = tcp_settings(TODAY, scratch)
    flags += [f"--metrics-address={metrics_address}", "--forward-lines=100"]
    with log.open("w") as stderr, TODAY.serving(home, *flags, stderr=stderr):
        with attach() as job, Client() as client:
            instances = [job, client, hostcall.CompileError(""), hostcall.KernelError("")]
            add("device API", device_api)
            add("Python API", lambda: declarations.python_api(instances))
            add("metrics", lambda: metrics(metrics_address))
        add("commands", declarations.commands)
        add("wire messages", declarations.messages)
        add("JSON keys", json_keys)
        add("settings", lambda: settings(scratch))
        add("installed units", lambda: installed_units(scratch))
        add("variables", lambda: variables(scratch, tcp_address, keys))
        add("exit statuses", exit_statuses)
        add("pytest plugin", lambda: pytest_plugin(scratch))
        add("nvcc programs", nvcc_programs)
    add("log events", lambda: log_events(log))
    return surface


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        described = describe(Path(folder))
    json.dump(described, sys.stdout)
