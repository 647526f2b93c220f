"""printf, assert, malloc and free of precompiled kernels, on the fake driver."""

import pytest

from support import line_of, plainly, under_run

SECOND = "shop::second<int>"


def told(client, name):
    return [(line.kernel, line.text) for line in client.tail(name)]


@pytest.mark.parametrize("nvcc", ["nvcc12", "nvcc13"])
def test_every_kind_of_image_and_every_way_to_load_it(fake, client, nvcc):
    out, err, name = under_run(
        *fake(f"""
    start()
    kept = []
    for kind in (".cubin", "-plain.fatbin", "-lz4.fatbin", "-zstd.fatbin"):
        path = bytes(IMAGES / ("{nvcc}" + kind))
        kept.append(image("{nvcc}" + kind))
        for module in (get("cuModuleLoad", path), get("cuModuleLoadData", kept[-1])):
            launch(get("cuModuleGetFunction", module, b"first"), "print " + kind)
        for way, given in (("cuLibraryLoadFromFile", path), ("cuLibraryLoadData", kept[-1])):
            library = get(way, given, None, None, 0, None, None, 0)
            launch(get("cuLibraryGetKernel", library, SECOND.encode()), "print " + kind)
    """)
    )
    kinds = (".cubin", "-plain.fatbin", "-lz4.fatbin", "-zstd.fatbin")
    wanted = [(kernel, kind) for kind in kinds for kernel in ["first"] * 2 + [SECOND] * 2]
    assert told(client, name) == wanted
    assert out.split() == [text for _, text in wanted]
    assert "recorded 16 launches: 16 printf calls, 0 errors" in err and "not instr" not in err


def test_blackwell_after_a_self_check_of_its_own(fake, client, monkeypatch, tmp_path):
    from hostcall.compile import nvrtc

    if nvrtc.version() < (12, 8):
        pytest.skip("this NVRTC does not know sm_100")
    monkeypatch.setenv("FAKE_ARCHITECTURES", "100")
    monkeypatch.setenv("FAKE_TRIALS", str(trials := tmp_path / "trials"))
    code = """
    start()
    for nvcc in ("nvcc12", "nvcc13"):
        launch(kernels(image(nvcc + "-blackwell.cubin"))[1], "malloc 8;free;print " + nvcc)"""
    _, err, name = under_run(*fake(code), flags=["--check"])
    assert told(client, name) == [(SECOND, "nvcc12"), (SECOND, "nvcc13")], err
    assert len(trials.read_text().splitlines()) == 1


def test_an_assert_is_explained_once_under_the_users_line(fake, client, tmp_path):
    script = tmp_path / "train.py"
    command = fake(
        """
    start()
    first, second = kernels()
    launch(first, "print fine"), wait()
    launch(first, "assert id < rows", blocks=10, threads=32)  # the lookup
    launch(second)
    print("the program's own report of", wait(), file=sys.stderr)
    sys.exit(3)
    """,
        script,
    )
    _, err, name = under_run(*command, status=3)
    [error] = client.errors(name)
    assert (error.kind, error.kernel, error.message) == ("assert", "first", "id < rows")
    assert (error.file, error.line, error.launch_number) == ("kernels.cu", 7, 2)
    assert 256 <= error.count <= 320
    assert (error.stack[1].file, error.stack[1].line) == (str(script), line_of(script, "lookup"))
    assert err.count("hostcall: a failed assert in first") == 1
    assert err.index("own report of 710") < err.index("assert in first")
    assert [row.state for row in client.launches(name)][:2] == ["done", "failed"]


def test_the_heap_is_recorded_by_kernel(fake, client):
    _, _, name = under_run(
        *fake("""
    start()
    first, second = kernels()
    launch(second, "malloc 64", threads=100)
    launch(first, "free", threads=70)
    """),
        flags=["--check"],
        status=1,
    )
    [leak] = client.leaks(name)
    assert (leak.kernel, leak.blocks, leak.bytes, leak.exact) == (SECOND, 30, 1920, True)


def test_a_heap_that_cuda_would_not_have_given_is_remarked_on(fake):
    code = "start(); launch(kernels()[1], 'malloc 1000000', threads=int(sys.argv[1]))"
    assert "cudaLimitMallocHeapSize" not in under_run(*fake(code), 7)[1]
    assert "they would have only 8" in under_run(*fake(code), 20)[1]


def test_echo_is_up_to_date_after_a_copy_to_the_host(fake):
    out, _, _ = under_run(
        *fake("""
    start()
    first, _ = kernels()
    word, there = ctypes.c_int(), get("cuMemAlloc_v2", 4)
    for turn in range(20):
        launch(first, f"print device {turn}")
        driver.cuMemcpyDtoH_v2(ctypes.byref(word), there, 4)
        print("host", turn, flush=True)
    """)
    )
    assert out == "".join(f"device {turn}\nhost {turn}\n" for turn in range(20))


def test_one_library_in_two_contexts_and_after_a_reset(fake, client):
    out, _, name = under_run(
        *fake("""
    primary = start()
    content = image()
    library = get("cuLibraryLoadData", content, None, None, 0, None, None, 0)
    kernel = get("cuLibraryGetKernel", library, b"first")
    launch(kernel, "print one")
    other = get("cuCtxCreate_v4", None, 0, 0)
    launch(kernel, "print two")
    driver.cuCtxSetCurrent(primary)
    launch(kernel, "print one again")
    driver.cuCtxDestroy_v2(other)
    driver.cuDevicePrimaryCtxReset_v2(0)
    start()
    launch(kernel, "print three")
    """)
    )
    jobs = client.ps(name)
    assert sorted([line.text for line in client.tail(job.id)] for job in jobs) == [
        ["one", "one again"],
        ["three"],
        ["two"],
    ]
    assert {job.state for job in jobs} == {"exited"} and len(out.splitlines()) == 4


def test_a_fault_that_the_program_never_hears_of_is_no_clean_run(fake):
    """The stream is stuck before the fault, so nobody can have heard of that."""
    code = (
        "start(); first, _ = kernels(); launch(first, 'hang'), launch(first, 'stray'); os.abort()"
    )
    _, err, _ = under_run(*fake(code), status=-6)
    assert "0 errors" not in err and "a last GPU error may be missing" in err
    code = "start(); launch(kernels()[0], 'assert late'); os.abort()"
    _, err, _ = under_run(*fake(code), status=-6)
    assert "assert in first" in err and "launched at" in err and "1 error" in err


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("image()[:16] + bytes(9000)", "its table of architectures is damaged"),
        ("image()[:4] + b'\\7' + image()[5:]", "a fatbin of version 7"),
        ("image('nvcc13-blackwell.cubin')", "its code is for sm_100, and the GPU is sm_90"),
        ("b'no image at all'", "it is no cubin, fatbin or PTX"),
    ],
)
def test_an_image_that_is_not_understood_runs_as_it_is(fake, client, content, why):
    command = fake(f"start(); launch(kernels({content})[0], 'print own'); wait()")
    out, err, name = under_run(*command, flags=["--check", "--allow-empty"])
    assert out == plainly(*command) == "own\n"
    assert "not instrumented: a precompiled module: " in err and why in err
    assert not told(client, name) and len(client.launches(name)) == 1


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("image()", ""),
        ("image()[:600]", "it is cut short"),
        ("b'x' * 9000 + bytes(1)", "it is no cubin"),
    ],
)
def test_an_image_that_ends_where_readable_memory_does(fake, client, content, why):
    out, err, name = under_run(
        *fake(f"""
    import mmap
    start()
    content, end = {content}, 1 << 20
    pages = mmap.mmap(-1, 2 * end)
    pages[end - len(content) : end] = content
    edge = ctypes.addressof(ctypes.c_char.from_buffer(pages, end))
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(edge), end, 0)
    launch(kernels(ctypes.c_void_p(edge - len(content)))[0], "print own"), wait()
    """)
    )
    assert out == "own\n" and why in err and ("not instrumented" in err) == bool(why), err
    assert told(client, name) == [("first", "own")] * (not why)


def test_the_segments_pages_are_made_with_the_context_and_not_before(fake):
    out, _, _ = under_run(
        *fake("""
    import time
    def made():
        for each in Path(f"/proc/{companion()}/fd").iterdir():
            with contextlib.suppress(OSError):
                if "memfd:hostcall " in os.readlink(each) and (it := each.stat()).st_size:
                    return it.st_blocks * 512 >= it.st_size and str(it.st_ino)
    driver.cuInit(0), get("cuLibraryLoadData", image(), None, None, 0, None, None, 0)
    print(made())
    start()
    deadline = time.monotonic() + 30
    while not (inode := made()) and time.monotonic() < deadline:
        time.sleep(0.01)
    launch(kernels()[0], "print own"), wait()
    print({each.split()[4] for each in open("/proc/self/maps") if "memfd:hostcall " in each} == {inode})
    """)
    )
    assert out.split() == ["None", "own", "True"]


@pytest.mark.parametrize("when", ["loaded", "architecture", "function"])
@pytest.mark.parametrize("loaded", ["kernels()[0]", "library_kernel()"])
def test_an_image_that_the_driver_refuses_with_trampolines_runs_without(
    fake, monkeypatch, when, loaded
):
    monkeypatch.setenv("FAKE_REFUSES_TRAMPOLINES", when)
    out, err, _ = under_run(*fake(f"start(); assert not launch({loaded}, 'print own')"))
    assert out == "own\n" and "the driver does not take it instrumented (error " in err


def test_no_block_of_hostcalls_is_given_to_cudas_free(fake):
    _, err, _ = under_run(
        *fake("""
    start()
    untouched, instrumented = kernels(image("nvcc13-blackwell.cubin"))[1], kernels()[1]
    launch(instrumented, "malloc 64", threads=9)
    launch(untouched, "free", threads=9)  # the C library's, which would abort
    """)
    )
    assert "a module that is not instrumented calls free: new blocks come from CUDA's" in err
