"""A program runs under the interposer as it would have, whatever is around it."""

import os
import sys

import pytest

from fake_driver.fixtures import compiler
from fake_driver.paths import IMAGES, LINKED
from support import COMMAND, plainly, under_run

IMAGE = IMAGES / "nvcc13.cubin"
SIX = "before\n" + "x\n" * 6 + "after\n"


def test_a_process_that_loads_no_driver_finds_none_of_its_functions():
    code = """if 1:
    import ctypes
    program = ctypes.CDLL(None)
    print(hasattr(program, "cuLaunchKernel"), hasattr(program, "cuInit"), hasattr(program, "puts"))
    print("libcuda" in open("/proc/self/maps").read())"""
    assert under_run(sys.executable, "-c", code)[0] == "False False True\nFalse\n"


def test_a_function_that_the_driver_lacks_is_not_offered(fake):
    out, _, _ = under_run(
        *fake("print([hasattr(driver, n) for n in ('cuInit', 'cuGreenCtxCreate')])")
    )
    assert out == "[True, False]\n"


@pytest.mark.parametrize("how", ["libcuda.so", "{folder}/libcuda.so.1"])
def test_the_driver_is_watched_by_any_name(fake, fake_folder, client, monkeypatch, how):
    monkeypatch.setenv("DRIVER_NAME", how.format(folder=fake_folder))
    _, _, name = under_run(*fake("start(); launch(kernels()[0], 'print x')"))
    assert client.ps(name)[0].lines == 1


def test_functions_from_get_proc_address_are_watched(fake, client):
    _, _, name = under_run(
        *fake("""
    for name in ("cuLaunchKernel", "cuModuleLoadData"):
        found = ctypes.c_void_p()
        driver.cuGetProcAddress_v2(name.encode(), ctypes.byref(found), 12000, 0, None)
        setattr(driver, name, ctypes.CFUNCTYPE(ctypes.c_int)(found.value))
    start(); launch(kernels()[0], 'print x')
    """)
    )
    assert (client.ps(name)[0].lines, len(client.launches(name))) == (1, 1)


@pytest.mark.parametrize("program", ["linked", "linked-asan"])
def test_a_driver_on_the_childs_own_library_path(fake_folder, client, program):
    own = ["env", f"LD_LIBRARY_PATH={fake_folder}", "LSAN_OPTIONS=detect_leaks=0"]
    fixed = ["setarch", "-R"] if os.system("setarch -R true") == 0 else []  # for older sanitizers
    out, _, name = under_run(*own, *fixed, fake_folder / program, IMAGE, "print x")
    assert (out, client.ps(name)[0].lines) == (SIX, 6)


def test_the_users_own_preload_stays_and_its_dlsym_finds_the_next(
    fake, fake_folder, client, tmp_path, monkeypatch
):
    source = r"""#include <dlfcn.h>
    #include <stdio.h>
    extern "C" int cuInit(int flags) { puts("mine"); return ((int (*)(int))dlsym(RTLD_NEXT, "cuInit"))(flags); }"""
    plainly("c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "mine.so", input=source)
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "mine.so"))
    out, _, name = under_run(fake_folder / "linked", IMAGE, "print x")
    assert (out, client.ps(name)[0].lines) == ("mine\n" + SIX, 6)


def test_the_driver_is_called_from_the_constructor_of_a_library(
    fake, fake_folder, client, tmp_path
):
    """The loader's lock is held all that time."""
    source = f"""#define main linked\n#include "{LINKED}"
    const char* words[] = {{"", "{IMAGE}", "print x"}};
    int status = linked(3, const_cast<char**>(words));"""
    library = tmp_path / "early.so"
    built = ["-shared", "-fPIC", fake_folder / "libcuda.so.1", "-xc++", "-", "-o", library]
    plainly(*compiler(), "-Wl,--no-as-needed", *built, input=source)
    out, err, name = under_run(sys.executable, "-c", f"import ctypes; ctypes.CDLL('{library}')")
    assert (out, client.ps(name)[0].lines) == (SIX, 6) and "not instrumented" not in err


def test_with_no_gpu(fake, fake_folder, monkeypatch):
    monkeypatch.setenv("FAKE_NO_GPU", "1")
    out, err, _ = under_run(fake_folder / "linked", IMAGE, "print x")
    assert out == "no GPU\n" and err == "hostcall: nothing was instrumented: no kernel was seen\n"


@pytest.mark.parametrize(
    ("variable", "remark"),
    [
        ("HOSTCALL_HOME=/dev/null/home", "not instrumented: a process's kernels"),
        ("HOSTCALL_PYTHON=/nowhere", "a process cannot start its companion"),
        ("HOSTCALL_PYTHON=/bin/true", "a process has lost its companion"),
        ("CUDA_INJECTION64_PATH=/some/tool.so", "that a debugger, sanitizer or profiler has"),
    ],
)
def test_what_cannot_be_watched_runs_and_is_reported(fake, fake_folder, variable, remark):
    out, err, _ = under_run("env", variable, fake_folder / "linked", IMAGE, "print x")
    assert out == SIX and remark in err


def test_trampolines_lead_to_cudas_own_services_where_there_is_no_job(fake, fake_folder):
    command = ["env", "HOSTCALL_HOME=/dev/null/home", fake_folder / "linked", IMAGE]
    _, err, _ = under_run(*command, "malloc 8;free;assert own", status=7)
    assert err.count("Assertion `own` failed") == 6


def test_no_driver_leaves_the_driver_alone(fake, fake_folder, client):
    out, err, name = under_run(fake_folder / "linked", IMAGE, "print x", flags=["--no-driver"])
    assert out == SIX and "nothing was instrumented" in err and not client.launches(name)


def test_a_daemon_that_stops_holds_the_program_no_longer_than_its_patience(fake, daemon, processes):
    command = fake("""
    start(); first, _ = kernels(); launch(first); print(flush=True); input()
    for _ in range(3): launch(first, "print x"), wait()
    print("end", flush=True)
    """)
    run = processes.spawn([*COMMAND, "run", "--patience=0.3", "--", *command])
    run.stdout.readline()
    with daemon.stopped():
        print(file=run.stdin, flush=True)
        assert [run.stdout.readline() for _ in range(4)] == ["x\n"] * 3 + ["end\n"]
    assert run.wait(60) == 0


def test_forked_children_and_waiting_for_any_child(fake, client):
    out, _, name = under_run(
        *fake("""
    start(); first, _ = kernels(); launch(first, "print one"), wait()
    if not os.fork(): sys.exit(5)
    print(os.wait()[1] >> 8, flush=True)
    try: os.wait()
    except ChildProcessError: print("no other child", flush=True)
    launch(first, "print two")
    """)
    )
    assert out == "one\n5\nno other child\ntwo\n"
    assert [job.state for job in client.ps(name)] == ["exited"]


def test_a_python_that_lacks_hostcall(fake, client):
    code = fake("start(); launch(kernels()[0], 'print x')")[-1]
    _, err, name = under_run(sys.executable, "-I", "-S", "-c", code)
    assert [line.text for line in client.tail(name)] == ["x"] and "not instr" not in err
    assert client.launches(name)[0].stack[1].file == "<string>"
