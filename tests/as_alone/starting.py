"""Cases about how a program starts, loads its code and ends."""

import os
import sys

import pythons
from as_alone.table import BEGIN, IMAGE, SIX, case
from fake_driver.dump_files import ENTRY, ILLEGAL_ADDRESS, Warp, dump_of
from fake_driver.fixtures import compiler
from fake_driver.paths import LINKED
from support import plainly


@case((0, SIX))
def a_library_calls_the_driver_in_its_constructor(way):
    source = f"""#define main linked\n#include "{LINKED}"
    const char* words[] = {{"", "{IMAGE}", "print x"}};
    CUdeviceptr block;
    CUmemAllocationProp on_card{{.location = {{CU_MEM_LOCATION_TYPE_DEVICE}}}};
    int status = linked(3, const_cast<char**>(words)) | cuMemAlloc(&block, 8) | cuMemCreate(&block, 8, &on_card, 0);"""
    library, program = way.folder / "early.so", way.folder / "program"
    driver = way.fixture("fake_folder") / "libcuda.so.1"
    shared = ["-Wl,--no-as-needed", "-shared", "-fPIC", driver, "-xc++", "-", "-o", library]
    plainly(*compiler(), *shared, input=source)
    main = "extern int status; int main() { return status; }"
    plainly("c++", "-xc++", "-", "-xnone", library, "-o", program, input=main)
    return way.run(program, flags=["--exact"])


@case({(3, b"begun\n")})
def exit_is_called_in_a_signal_handler(way):
    return {way.run(*way.habit("exit_in_handler")) for _ in range(10)}


@case((0, b"before\nafter\n"))
def there_is_no_memory_for_hostcall(way):
    return way.run(*way.habit("no_memory"))


@case((0, b"leaving\n"))
def it_exits_while_eight_gpus_are_busy(way):
    """One wait for a GPU would outlast the test."""
    code = "for gpu in range(8): start(gpu), launch(kernels()[0], 'hang')\nprint('leaving')"
    return way.run(*way.python(code), flags=["--patience=600"], env={"FAKE_DEVICES": "8"})


@case((0, b"old\nold\nnew\n"))
def a_thread_goes_on_while_another_waits_for_the_companion(way):
    code = """if 1:
    import threading
    launch(first, "print old"), wait(), signal_companion(signal.SIGSTOP)
    may_launch = threading.Event()
    def new(): start(1), may_launch.wait(), launch(kernels()[0], "print new"), wait()
    def allocate(): start(1), get("cuMemAlloc_v2", 8)
    threads = [threading.Thread(target=work) for work in (new, allocate)]
    for thread in threads: thread.start()
    time.sleep(0.3)
    driver.cuMemFree_v2(get("cuMemAlloc_v2", 8)), launch(first, "print old"), wait()
    signal_companion(signal.SIGCONT), may_launch.set()"""
    return way.run(*way.python(BEGIN + code), env={"FAKE_DEVICES": "2"})


@case((0, b"freed\n"))
def a_destructor_launches_a_kernel_that_frees(way):
    return way.run(*way.habit("free_at_exit"))


@case((0, b"0 0\n"), "signal_companion(9)", "os.closerange(3, 256)")
def a_kernel_frees_a_block_after(way, loss):
    code = f"""other, _ = kernels(); launch(first, "malloc 64"), wait(), {loss}, time.sleep(0.3)
print(launch(other, "free"), wait())"""
    return way.run(*way.python(BEGIN + code))


@case((0, b"closed\n"))
def a_destructor_closes_all_descriptors(way):
    return way.run(*way.habit("close_at_exit"))


@case((0, b"x\nloaded\n"))
def a_thread_loads_a_library_that_allocates_during_the_first_launch(way):
    source = """#include <cuda.h>
    #include <unistd.h>
    CUcontext context;
    CUdeviceptr block;
    int status = (write(99, "", 1), usleep(50'000), cuDevicePrimaryCtxRetain(&context, 0),
                  cuCtxSetCurrent(context), cuMemAlloc(&block, 8));"""
    driver = way.fixture("fake_folder") / "libcuda.so.1"
    built = ["-Wl,--no-as-needed", "-shared", "-fPIC", driver, "-xc++", "-", "-o", "allocates.so"]
    plainly(*compiler(), *built, input=source, cwd=way.folder)
    return way.run(*way.habit("launch_during_load"))


@case((0, b"700\n"))
def a_thread_with_no_context_waits_for_a_fault(way):
    code = """stream = get("cuStreamCreate", 0); launch(first, stream=stream), wait()
driver.cuCtxSetCurrent(None), launch(first, "stray", stream=stream)
print(driver.cuStreamSynchronize(stream))"""
    (dump := way.folder / "dump").write_bytes(dump_of(Warp(0, 0, ENTRY, ILLEGAL_ADDRESS)))
    return way.run(*way.python(BEGIN + code), flags=["--exact"], env={"FAKE_DUMP": str(dump)})


@case((4, b"bare\n"))
def a_script_has_no_interpreter_line(way):
    (script := way.folder / "script").write_text("echo $1; exit 4\n")
    script.chmod(0o755)
    return way.run(script, "bare", around=["sh", "-c", '"$@"', "sh"])


@case(
    {"nowhere": 127, "./missing": 127, "/etc/passwd": 126}.get,
    "nowhere",
    "./missing",
    "/etc/passwd",
)
def the_command_cannot_be_run(way, command):
    return way.start(command, around=["sh", "-c", '"$@"', "sh"]).wait(60)


@case((0, b"own\n"), "zmq", "msgspec", "click", "numpy", "xxhash")
def its_path_has_a_package_of_another_python(way, package):
    (way.folder / f"{package}.py").write_text("raise ImportError('built for another Python')")
    command = way.python(BEGIN + "launch(first, 'print own'), wait()")
    way.fixture("home")  # so that the daemon is started with that path too
    path = os.pathsep.join(filter(None, [str(way.folder), os.environ.get("PYTHONPATH")]))
    return way.run(*command, flags=["--check"], env={"PYTHONPATH": path})


@case((0, b"theirs\n"), "2.7", "3.7")
def an_old_python_has_a_sitecustomize(way, version):
    (way.folder / "sitecustomize.py").write_text("import sys; sys.whose = 'theirs'")
    path = os.pathsep.join(filter(None, [str(way.folder), os.environ.get("PYTHONPATH")]))
    return way.run(
        pythons.python(version), "-c", "import sys; print(sys.whose)", env={"PYTHONPATH": path}
    )


WEAK = """extern "C" int cuInit(unsigned) __attribute__((weak));
extern "C" int puts(const char*);
int said = puts(cuInit ? "a driver" : "no driver");
int main() {}"""


@case(
    lambda how: (0, b"a driver\n" if how == "linked" else b"no driver\n"),
    "program",
    "library",
    "linked",
)
def it_has_a_weak_reference_to_the_driver(way, how):
    driver = ["-Wl,--no-as-needed", way.fixture("fake_folder") / "libcuda.so.1"]
    flags = {"program": [], "library": ["-shared"], "linked": driver}[how]
    plainly(
        "c++", "-fPIC", "-Wl,-z,now", *flags, "-xc++", "-", "-o", way.folder / "weak", input=WEAK
    )
    loading = [sys.executable, "-c", "import ctypes; ctypes.CDLL('./weak')"]
    return way.run(*(loading if how == "library" else ["./weak"]))


@case((0, b"none\n"))
def it_has_no_locale(way):
    code = "echo ${LC_CTYPE-none}"
    return way.run("sh", "-c", code, around=["env", "-u", "LC_CTYPE", "-u", "LC_ALL", "LANG=C"])


@case((0, b"ran\n"), "loaded", "architecture", "function")
def the_driver_refuses_the_instrumented_image(way, when):
    code = "start(); sys.exit(launch(library_kernel(), 'print ran') or wait())"
    return way.run(*way.python(code), env={"FAKE_REFUSES_TRAMPOLINES": when})


@case((0, b"ran\n"))
def the_driver_refuses_it_during_a_capture(way):
    code = """start(); stream, graph = get("cuStreamCreate", 0), ctypes.c_void_p()
driver.cuStreamBeginCapture_v2(stream, 0), launch(library_kernel(), "print ran", stream=stream)
assert not driver.cuStreamEndCapture(stream, ctypes.byref(graph))
driver.cuGraphLaunch(get("cuGraphInstantiateWithFlags", graph, 0), stream), wait()"""
    return way.run(*way.python(code), env={"FAKE_REFUSES_TRAMPOLINES": "architecture"})
