"""The compile cache: it never serves stale or damaged code, and it keeps to its size."""

import concurrent.futures
import importlib
import os
import sys
import time
import uuid
from pathlib import Path

import pytest

import hostcall
from hostcall.compile import cache, cxx
from hostcall.compile.program import Source
from support import plainly

KERNEL = """
#define JOIN(a, b) a##b
#define NAMED(n) JOIN(k, n)
extern "C" __global__ void NAMED(V)(int* out) { *out = V; }
"""


class Compiler:
    """Tells the value that V had in the code that the cache hands out, and counts compilations."""

    def __init__(self, kind, request, monkeypatch):
        self.kind, self.runs, self.meanwhile = kind, 0, lambda: None
        self._unique = f"// {uuid.uuid4().hex}"
        self._job = None if kind == "nvrtc" else request.getfixturevalue("attach")(backend=kind)
        if kind != "cpu":
            pytest.importorskip("cuda.bindings")
            self._cubins = importlib.import_module("hostcall.compile.cubins")
        module, name = (cxx, "_build") if kind == "cpu" else (self._cubins, "build")
        build = getattr(module, name)

        def counted(*arguments):
            self.runs += 1
            built = build(*arguments)
            self.meanwhile()
            return built

        monkeypatch.setattr(module, name, counted)

    def value(self, head, *options, filename="k.cu"):
        text = head + KERNEL + self._unique
        if not self._job:
            source = Source(text, filename, options)
            built = self._cubins.compiled(source, "90", self._cubins.key(source, "90"))
            [entry] = self._cubins.decode(built.content).entries
            return int(entry.symbol[1:])
        module = self._job.compile(text, filename=filename, options=options)
        [entry], out = module._code.entries, self._job.xp.zeros(1, "i4")
        module[entry.symbol]((1,), (1,), (out,))
        self._job.synchronize()
        return int(out[0])


@pytest.fixture(params=["cpu", "nvrtc", pytest.param("cuda", marks=pytest.mark.gpu)])
def compiler(request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return Compiler(request.param, request, monkeypatch)


only_cpu = pytest.mark.parametrize("compiler", ["cpu"], indirect=True)
only_nvrtc = pytest.mark.parametrize("compiler", ["nvrtc"], indirect=True)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def define(path, value):
    write(path, f"#define V {value}\n")


def check_an_edit_is_seen(compiler, header, head, *options, **keywords):
    define(header, 1)
    assert [compiler.value(head, *options, **keywords) for _ in range(2)] == [1, 1]
    assert compiler.runs == 1
    before = os.stat(header)
    define(header, 2)
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))  # as within one tick
    assert compiler.value(head, *options, **keywords) == 2


@pytest.mark.parametrize(
    ("header", "head", "options"),
    [
        ("v.h", '/* note */ #include "v.h"', []),
        ("v.h", '#define HEADER "v.h"\n#include HEADER', []),
        ("in/v.h", "", ["-Iin", "-include", "v.h"]),
        ("a b#$é:/v.h", "#inc\\\nlude <v.h>", ["-Ia b#$é:"]),
    ],
    ids=["comment", "macro", "forced", "odd path"],
)
def test_an_edited_header_is_seen_however_it_is_reached(compiler, header, head, options):
    check_an_edit_is_seen(compiler, header, head, *options)


@only_cpu  # NVRTC refuses such a header
def test_a_header_behind_a_byte_order_mark_is_seen(compiler):
    write("marked.h", '\ufeff#include "v.h"\n')
    check_an_edit_is_seen(compiler, "v.h", '#include "marked.h"')


def test_a_header_beside_the_named_file_is_seen(compiler):
    # The host's compiler also looks in the working directory.
    header = "v.h" if compiler.kind == "cpu" else "sub/v.h"
    check_an_edit_is_seen(compiler, header, '#include "v.h"', filename="sub/k.cu")


@only_cpu
def test_a_header_found_by_iquote_is_seen(compiler):
    check_an_edit_is_seen(compiler, "in/v.h", '#include "v.h"', "-iquote", "in")


@only_cpu
def test_the_compilers_environment_counts(compiler, monkeypatch):
    monkeypatch.setenv("CPATH", "first")
    check_an_edit_is_seen(compiler, "first/v.h", "#include <v.h>")
    define("second/v.h", 3)
    monkeypatch.setenv("CPATH", "second")
    assert compiler.value("#include <v.h>") == 3


@only_cpu
def test_options_in_a_file_count(compiler):
    for value in (1, 2):
        write("options", f"-DV={value}")
        assert compiler.value("", "@options") == value


@only_cpu
def test_a_moved_link_to_system_headers_is_seen(compiler, tmp_path):
    link = tmp_path / "current"
    for value in (1, 2):
        define(f"{value}/v.h", value)
        link.unlink(missing_ok=True)
        link.symlink_to(str(value))
        assert compiler.value("#include <v.h>", f"-isystem{link}") == value


def test_each_working_directory_has_its_own_headers(compiler, tmp_path, monkeypatch):
    define("1/in/v.h", 1)
    define("2/in/v.h", 2)
    for value in (1, 2, 1):
        monkeypatch.chdir(tmp_path / str(value))
        assert compiler.value("#include <v.h>", "-Iin") == value
    assert compiler.runs == 2


def test_a_new_header_earlier_on_the_path_is_seen(compiler):
    request = ("#include <lib/v.h>", "-Iabsent", "-Iearly", "-Ilate")
    define("late/lib/v.h", 1)
    write("early/lib/other.h", "")
    assert compiler.value(*request) == 1
    for value, header in ((2, "early/lib/v.h"), (3, "absent/lib/v.h")):
        define(header, value)
        assert compiler.value(*request) == value


def test_has_include_sees_a_header_come_and_go_and_no_other_file(compiler):
    head = "#if __has_include(OPTION)\n#define V 2\n#else\n#define V 1\n#endif"
    request = (head, "-Iin", "-DOPTION=<lib/option.h>")
    write("in/lib/other.h", "")
    assert compiler.value(*request) == 1
    write("in/lib/option.h", "")
    assert compiler.value(*request) == 2
    os.unlink("in/lib/option.h")
    write("run.log", "")
    write("in/lib/notes.txt", "")
    assert compiler.value(*request) == 1
    assert compiler.runs == 2


@pytest.mark.parametrize("edited", ["late/v.h", "early/v.h"])
def test_an_edit_while_the_compiler_runs_is_seen_next_time(compiler, edited):
    request = ("#include <v.h>", "-Iearly", "-Ilate")
    define("late/v.h", 1)
    compiler.meanwhile = lambda: define(edited, 2)
    assert compiler.value(*request) == 1
    assert compiler.value(*request) == 2


@only_nvrtc
def test_nothing_is_reused_if_nvrtc_will_not_list_headers(compiler, monkeypatch):
    monkeypatch.setattr("hostcall.compile.nvrtc._LIST_HEADERS", "--no-such-option")
    for value in (1, 2):
        define("v.h", value)
        assert compiler.value('#include "v.h"') == value


@only_nvrtc
def test_nvrtc_reports_errors_while_it_lists_headers(compiler):
    write("v.h", "\nundeclared V;")
    with pytest.raises(hostcall.CompileError, match=r"v\.h\(2\).*undeclared"):
        compiler.value('#include "v.h"')


def test_a_file_name_need_not_be_utf_8(compiler):
    head = '__device__ void say() { printf("x"); }\n__device__ void (*kept)() = say;\n#define V 1'
    assert compiler.value(head, filename=os.fsdecode(b"caf\xe9.cu")) == 1


SAY = """
with hostcall.attach() as job:
    job.compile('__global__ void k() { printf("%d", V); }', options=sys.argv[1:])["k"]((1,), (1,))
"""


def test_a_warm_compile_does_not_run_the_compiler(processes, tmp_path):
    script, log = tmp_path / "c++", tmp_path / "log"
    write(script, f'#!/bin/sh\necho >> {log}\nexec {" ".join(cxx.compiler())} "$@"\n')
    script.chmod(0o700)
    assert processes.run(SAY, CXX=f"{script} -DV=1")[0] == "1"
    log.unlink()
    assert processes.run(SAY, CXX=f"{script} -DV=1")[0] == "1"
    assert not log.exists()
    assert processes.run(SAY, CXX=f"{script} -DV=2")[0] == "2"


def test_a_truncated_module_is_rebuilt(backend, processes, tmp_path):
    assert processes.run(SAY, "-DV=1", HOSTCALL_CACHE=str(tmp_path))[0] == "1"
    files = [file for file in tmp_path.iterdir() if file.suffix != ".index"]
    assert {"cpu": ".so", "cuda": ".cuda"}[backend] in {file.suffix for file in files}
    for file in files:
        os.truncate(file, file.stat().st_size // 4)
    assert processes.run(SAY, "-DV=1", HOSTCALL_CACHE=str(tmp_path))[0] == "1"


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTCALL_CACHE", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("pattern", ["*.ptx", "*.index"])
@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"]
)
def test_a_damaged_file_is_rebuilt(directory, pattern, damage):
    cached("a.ptx", lambda: b"first")
    [file] = directory.glob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    assert cached("a.ptx", lambda: b"second").read_bytes() == b"second"
    assert cached("a.ptx", lambda: b"third").read_bytes() == b"second"


def cached(name, build):
    return cache.compiled(name, lambda _: build()).path


def let_time_pass(directory, seconds):
    for file in directory.iterdir():
        os.utime(file, (file.stat().st_mtime - seconds,) * 2)


def test_what_was_used_longest_ago_goes_first(directory, monkeypatch):
    monkeypatch.setenv("HOSTCALL_CACHE_BYTES", "350 KB")
    paths = {}
    for name in "abcad":
        paths[name] = cached(f"{name}.o", lambda: bytes(100_000))
        let_time_pass(directory, 100)
    assert [name for name, path in paths.items() if path.exists()] == ["a", "c", "d"]
    assert sum(file.stat().st_size for file in directory.iterdir()) <= 350_000


def test_only_our_own_files_are_deleted(directory, monkeypatch):
    others = [directory / "hostcall-notes.txt", directory / f"{'d' * 40}.so"]
    left_by_a_crash = directory / f"hostcall-{'c' * 40}.draft_x1"
    for file in (*others, left_by_a_crash):
        file.write_bytes(b"content")
    let_time_pass(directory, 100)
    monkeypatch.setenv("HOSTCALL_CACHE_BYTES", "0")
    assert cached("new.o", lambda: b"new").read_bytes() == b"new"
    assert all(file.exists() for file in others) and not left_by_a_crash.exists()


def test_processes_that_trim_at_once_keep_what_the_others_were_given(directory, monkeypatch):
    for number in range(300):
        cached(f"{number}.o", lambda number=number: b"%d" % number)
    let_time_pass(directory, 100)
    monkeypatch.setenv("HOSTCALL_CACHE_BYTES", "0")
    program = """if True:
        import sys, time
        from hostcall.compile import cache
        first, start = int(sys.argv[1]), float(sys.argv[2])
        time.sleep(max(start - time.time(), 0))
        numbers = range(first, first + 20)
        paths = [cache.compiled(f"{n}.o", lambda _: b"%d" % n).path for n in numbers]
        print(*(path.read_text() for path in paths))
    """
    start, firsts = time.time() + 1, (280, 290, 300)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        outputs = pool.map(lambda n: plainly(sys.executable, "-Pc", program, n, start), firsts)
    for first, output in zip(firsts, outputs, strict=True):
        assert [*map(int, output.split())] == [*range(first, first + 20)]
    assert len(list(directory.glob("*.o"))) == 40


def test_a_limit_that_is_no_size_is_refused(directory, monkeypatch):
    monkeypatch.setenv("HOSTCALL_CACHE_BYTES", "plenty")
    with pytest.raises(hostcall.HostcallError, match="HOSTCALL_CACHE_BYTES must be a size"):
        cached("a.o", lambda: b"")


@pytest.mark.parametrize("name", ["text.py", "compile/cxx.py", "include/hostcall/nvrtc/cassert"])
def test_a_change_to_hostcall_itself_changes_every_key(name, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "PACKAGE", tmp_path)
    monkeypatch.setattr(cache, "INCLUDE", tmp_path / "include")
    monkeypatch.setattr(cache, "_own_code", cache._own_code.__wrapped__)
    write(tmp_path / name, "before")
    before = cache.key()
    assert cache.key() == before
    write(tmp_path / name, "after")
    assert cache.key() != before
