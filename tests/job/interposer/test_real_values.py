"""The bad value and the kernel's line from a first run, on a GPU."""

import shutil
import subprocess

import pytest

from real_programs import NATIVE, built, python
from support import COMMAND, PROGRAMS, line_of, needs, under_run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

LOOKUPS = PROGRAMS / "cuda/lookups.cu"
ROWS = "is out of range for an embedding table of 1,000 rows"
INDEX = "index 1234 is out of range for a dimension of size 1,000"
LABEL = "label 1000 is out of range for 1,000 classes"
IDS, LABELS = "int64[8, 64]: 1234 at [3, 17], and", "int64[8, 64]: 1000 at [3, 17], and"
CHANCES = "float32[8, 64]: 1.5 at [3, 17], and"
BAD_VALUES = {
    "embedding": (f"index 1234 {ROWS}", IDS),
    "few": (f"index -1 {ROWS}", "int64[2, 2]: -1 at [1, 0], and the others are from 1 to 3"),
    "temporary": (f"index 1235 {ROWS}", "512 x int64: 1235 at [209]"),
    **dict.fromkeys(("index", "second_index", "index_put", "index_select"), (INDEX, IDS)),
    **dict.fromkeys(("index_add", "scatter", "scatter_fill", "compiled"), (INDEX, IDS)),
    "gather": (INDEX, IDS.replace("int64", "int32")),
    **dict.fromkeys(("cross_entropy", "no_reduction", "pixels"), (LABEL, LABELS)),
    "probability": ("binary cross entropy was given 1.5 as a probability", CHANCES),
    "target": ("binary cross entropy was given 1.5 as a target", CHANCES),
    "sample": ("the probabilities to sample from have NaN in row 5, at [5, 0]", "float32[8, 1000]"),
}


@pytest.fixture(params=["default", "expandable"])
def allocator(request, monkeypatch):
    if request.param == "expandable":
        monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")


def why_of(client, program, *words):
    _, err, name = under_run(*python(f"frameworks/{program}.py", "torch"), *words, status=1)
    why = client.why(name)
    assert why.verdict in err, err
    return why


def check_bad_value(client, kind):
    why, (verdict, evidence) = why_of(client, "with_bad_values", kind), BAD_VALUES[kind]
    assert why.verdict.startswith(verdict) and evidence in why.evidence[0], str(why)


@pytest.mark.parametrize("kind", BAD_VALUES)
@pytest.mark.parametrize("allocator", ["expandable"], indirect=True)
def test_the_value_its_place_and_the_bound(client, allocator, kind):
    check_bad_value(client, kind)


@pytest.mark.alone  # another process's fault can keep the driver busy for too long
@pytest.mark.parametrize("kind", ["embedding", "sample"])
def test_the_same_with_the_default_allocator(client, kind):
    check_bad_value(client, kind)


def test_cupys_arrays_have_their_shapes(client):
    _, err, name = under_run(*python("frameworks/with_stray_loads.py", "cupy"), "cupy", status=1)
    contents = client.why(name).arguments[0].contents
    assert (contents.dtype, contents.shape, contents.max) == ("int32", [1], 0), err


BAD_ROW = "holds 2000000000 at [2, 5], which as an index into argument"


@pytest.mark.parametrize("framework", ["cupy", "numba"])
def test_a_bad_row_and_its_line_with_the_cache_cold_and_warm(
    client, tmp_path, monkeypatch, framework
):
    monkeypatch.setenv(f"{framework.upper()}_CACHE_DIR", str(tmp_path))
    command = [*python("frameworks/with_a_bad_row.py", framework), framework]
    for _ in ("cold", "warm"):
        _, err, name = under_run(*command, status=1)
        [error] = client.errors(name)
        line = line_of(command[1], f"{framework} reads")
        assert (error.file, error.line) == (str(command[1]), line) and BAD_ROW in err, err
    cached = [each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()]
    assert cached and not any(b".debug_line" in each for each in cached)


def test_the_line_of_cupys_misaligned_load(client):
    command = python("frameworks/with_a_bad_row.py", "cupy")
    _, err, name = under_run(*command, "cupy", "odd", status=1)
    [error] = client.errors(name)
    assert (error.cause, error.line) == ("misaligned_address", line_of(command[1], "cupy reads")), (
        err
    )


def test_after_a_clean_replay_the_faults_own_xids_are_no_sign_of_bad_hardware():
    _, err, _ = under_run(*python("frameworks/with_a_bad_row.py", "cupy"), "no_trace", status=1)
    assert "it gave no fault" in err and "NVML counts no uncorrected ECC error" in err, err
    assert "only the Xids of programs' own faults" in err or "are not known: /dev/kmsg" in err, err


def test_a_bad_row_of_jaxs():
    _, err, _ = under_run(*python("frameworks/with_a_bad_row.py", "jax"), "jax", status=1)
    assert BAD_ROW in err and "int32[4, 16] (a guess)" in err, err


@pytest.mark.parametrize("what", ["load", "check"])
def test_a_users_triton_kernel_under_torch_compile_is_in_the_users_file(client, what):
    command = python("frameworks/with_a_compiled_kernel.py", "torch")
    _, err, name = under_run(*command, what, status=1)
    [error] = client.errors(name)
    assert (error.file, error.line) == (str(command[1]), line_of(command[1], f"# the {what}")), err
    assert f"launched at {command[1]}:" in err, err


@pytest.mark.alone
def test_beside_torchs_profiler_a_replay_gives_the_line_and_exact_warns(client):
    command = python("frameworks/with_a_profiler.py", "torch")
    plain = subprocess.run(
        [*command, "bad"], capture_output=True
    )  # the profiler can crash its exit
    out, err, name = under_run(*command, "bad", status=plain.returncode)
    [error] = client.errors(name)
    assert (out, error.line) == ("profiled: True\n", line_of(command[1], "the load")), err
    out, err, _ = under_run(*command, flags=["--exact"])
    assert out == "profiled: True\n" and err.count("leave out --exact") == 1, err


@pytest.mark.parametrize("how", ["eager", "graph"])
def test_a_stray_load_has_its_line_and_its_index(client, allocator, how):
    why = why_of(client, "with_a_late_stray_load", how)
    line = line_of(PROGRAMS / "frameworks/with_a_late_stray_load.py", "tl.store")
    assert (why.kernel, why.source[0].role, why.source[0].line) == (
        *("fetch", "in the kernel at", line),
    ), str(why)
    assert f"(`places`) holds {1 << 38} at [0], which as an index into argument 1" in why.verdict


def test_a_block_that_another_stream_has_taken_too_soon(client, allocator):
    why = why_of(client, "with_a_stream_race")
    assert why.verdict.startswith("argument 2 (`places`) was freed and reused on another"), str(why)
    program = PROGRAMS / "frameworks/with_a_stream_race.py"
    lines = {line_of(program, comment) for comment in ("# the free", "# the next owner")}
    assert lines <= {each.line for each in why.source} and "record_stream" in why.next


@pytest.fixture(scope="module")
def lookups(tmp_path_factory):
    return built(tmp_path_factory.mktemp("lookups"), LOOKUPS, NATIVE, "-lineinfo", "-g")


@pytest.mark.parametrize("blocks", [2, 4000])
def test_a_program_of_nvccs(client, lookups, blocks):
    out, err, name = under_run(lookups, str(blocks))
    [error] = client.errors(name)
    assert (out, error.line) == ("700\n", line_of(LOOKUPS, "the load")), err
    assert error.threads[0].block == (blocks - 1, 0, 0), err
    assert f"(`rows`) holds {1 << 36} at [{256 * blocks - 9}]" in err


def test_a_saved_launch_fails_again_under_compute_sanitizer(lookups, tmp_path):
    needs(shutil.which("compute-sanitizer"), "compute-sanitizer")
    saved = str(tmp_path / "crash.launch")
    under_run(lookups, "2", flags=["--save-launch", saved, "--no-replay"])
    plain = subprocess.run([*COMMAND, "replay", saved], capture_output=True, text=True)
    assert plain.returncode == 1 and "ILLEGAL_ADDRESS, as it had" in plain.stderr, plain
    command = [*COMMAND, "replay", saved, "--", "compute-sanitizer"]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert f"lookups.cu:{line_of(LOOKUPS, 'the load')}" in checked.stdout, checked
