"""Our own allocator, on both backends. A heap outlives its jobs, so a test of its size or growth
has a process of its own."""

import json
import random

import numpy as np
import pytest

from hostcall import HostcallWarning
from support import build

pytestmark = pytest.mark.usefixtures("backend")

MIB = 1 << 20
SLACK = 176 * MIB  # the constant that docs/reference/heap.md states

BASIC = """__global__ void take(void** p, int n, size_t size) { if (ID < n) p[ID] = malloc(size); }
__global__ void give(void** p, int n) { if (ID < n) free(p[ID]); }
__global__ void give_at(char** p, long offset) { free(*p + offset); }
__global__ void give_together(void** p) { free(*p); }
__global__ void fill(int** p, int n) { for (int i = 0; i < n; i++) p[ID][i] = ID * n + i; }"""

PRELUDE = f"""
def start(**options):
    global job, module
    job = hostcall.attach(echo=False, **options)
    module = build(job, {BASIC!r})
def take(n, size):
    pointers = job.xp.zeros(n, np.uint64)
    module["take"]((-(-n // 256),), (256,), (pointers, n, size))
    job.synchronize()
    return pointers
def give(pointers):
    module["give"]((-(-len(pointers) // 256),), (256,), (pointers, len(pointers)))
def got(pointers):
    return int((pointers != 0).sum())
def reserved():
    return job.allocs()[0].reserved_bytes
def report(*values):
    print(json.dumps(values))
"""


@pytest.fixture
def fresh(processes):
    def fresh(code, *arguments):
        return json.loads(processes.run(PRELUDE + code.replace("\n    ", "\n"), *arguments)[0])

    return fresh


def on_host(array):
    return array.get() if hasattr(array, "get") else array


def test_the_heap_grows_past_cudas_eight_megabytes(fresh):
    served, distinct, size = fresh("""
    start()
    pointers = take(100_000, 256)
    report(got(pointers), len(set(pointers.tolist())), reserved())
    """)
    assert served == distinct == 100_000
    assert 25_600_000 <= size <= 48 * MIB


def test_a_reserve_is_there_before_any_malloc(fresh):
    assert fresh("""
    start(heap_reserve=99 << 20)
    report(got(take(1, 16)), got(take(20, 4 << 20)), reserved())
    """) == [1, 20, 100 * MIB]


def test_a_reserve_with_room_for_bursts_of_small_blocks_does_not_grow(fresh):
    assert fresh("""
    start(heap_reserve=96 << 20)
    for _ in range(4):
        give(take(48 << 10, 1024))
    report(reserved())
    """) == [96 * MIB]


def test_at_its_limit_malloc_gives_null_and_says_why(fresh):
    served, [(kind, kernel, count, message)], again = fresh("""
    start(heap_limit=8 << 20)
    first, second = take(100_000, 256), take(100_000, 256)
    groups = [(g.kind, g.kernel, g.count, g.message) for g in job.errors()]
    give(first), give(second)
    report(got(first) + got(second), groups, got(take(1, 8 << 20)))
    """)
    assert (served, kind, kernel, count) == (32_768, "out_of_memory", "take", 200_000 - 32_768)
    size, live, held, limit = (int(word) for word in message.split() if word.isdigit())
    assert (size, limit, again) == (256, 8 * MIB, 1) and 0 < live <= held <= limit


def test_freed_memory_serves_every_other_size(fresh):
    counts = fresh("""
    start(heap_limit=64 << 20)
    counts = []
    for size in (256, 32 << 10, 64 << 20, 1024, 1 << 20, 16 << 20, 64 << 10, 128):
        pointers = take((64 << 20) // size, size)
        counts.append(got(pointers) * size)
        give(pointers)
    report(*counts)
    """)
    # A few pages may be left in pieces too short for a large block.
    assert min(counts) >= 56 * MIB, counts


def test_slabs_that_are_kept_for_one_size_do_not_make_the_heap_grow_for_another(fresh, backend):
    sizes = fresh(
        """
    start()
    reserves, total = [], int(sys.argv[1])
    for size in (4096, 4096, 2048, 8192, 1024, 6144, 3072, 16384):
        pointers = take(total // size, size)
        assert got(pointers) == len(pointers)
        give(pointers)
        reserves.append(reserved())
    report(total, *reserves)
    """,
        str((512 if backend == "cuda" else 128) * MIB),
    )
    assert max(sizes[1:]) <= 2 * sizes[0] + SLACK, sizes


BY_ONE_BLOCK = """__global__ void renew(void** p, int block) {
  if (blockIdx.x == block) free(*p), *p = malloc(32 << 10);
}
__global__ void give(void** p) { free(*p); *p = nullptr; }"""


def test_the_last_free_slot_is_found_behind_slabs_that_have_filled_again(fresh):
    """The first job leaves pages to spare, which the limit of the second forbids. Each of eight
    blocks of threads then renews a block of its own newest slab, which stays listed as having room.
    """
    code = """
    start(heap_reserve=16 << 20)
    start(heap_limit=4 << 20)
    module, pointers = build(job, sys.argv[1]), job.xp.zeros(128, np.uint64)
    def renew(slot, block):
        module["renew"]((8,), (1,), (pointers[slot:], block))
    for slot in range(128):
        renew(slot, slot // 2 % 8)
    for hole in range(0, 112, 14):
        for slot in range(112, 128, 2):
            renew(slot, slot // 2 % 8)
        module["give"]((1,), (1,), (pointers[hole:],))
        renew(hole, hole // 14)
    job.synchronize()
    report(got(pointers), len(job.errors()))
    """
    assert fresh(code, BY_ONE_BLOCK) == [128, 0]


GROW = """__global__ void k(void** p, volatile int* flags, int pause) {
  if (!threadIdx.x) await(flags, 1), sleep_ms(pause);
  __syncthreads();
  p[ID] = malloc(1 << 20);
  __syncthreads();
  flags[1] = 1;
}"""


@pytest.mark.parametrize("busy", ["copy", "gil"])
def test_growth_needs_nothing_from_python(fresh, backend, busy):
    if (backend, busy) == ("cpu", "copy"):
        pytest.skip("only the driver has a copy that blocks")
    assert fresh(
        """
    from support import done_while_the_gil_is_held
    start(patience=3.0)
    pointers, flags = job.xp.zeros(256, np.uint64), job.shared(2, np.int32)
    build(job, sys.argv[2])["k"]((1,), (256,), (pointers, flags, 500 * (sys.argv[1] == "copy")))
    if sys.argv[1] == "gil":
        during = done_while_the_gil_is_held(flags)
    else:
        copy, flags[0] = np.zeros(256, np.uint64), 1
        begun = not flags[1]
        job.xp.cuda.runtime.memcpy(copy.ctypes.data, pointers.data.ptr, copy.nbytes, 2)
        during = begun and bool(copy.all())
    job.synchronize()
    report(during, got(pointers))
    """,
        busy,
        GROW,
    ) == [True, 256]


def test_growth_that_gets_no_answer_ends_with_null(fresh):
    """As it would if the driver made the job's call wait for the kernel."""
    assert fresh("""
    start(patience=0.5)
    job._device.heaps.stop()
    report(got(take(64, 1 << 20)), [(group.kind, group.count) for group in job.errors()])
    """) == [0, [["out_of_memory", 64]]]


CHURN = """
__device__ unsigned next(unsigned& state) { state = state * 747796405u + 2891336453u; return (state ^ state >> 15) * 2654435761u >> 4; }
// Every word of a small block, and one in each page and the last of a large one.
template <class Visit> __device__ void words(unsigned* block, unsigned size, Visit visit) {
  unsigned count = size / 4;
  for (unsigned i = 0; i < count; i += count > 2048 ? 1021 : 1) visit(block[i], i);
  if (count) visit(block[count - 1], count - 1);
}
__global__ void churn(unsigned** blocks, unsigned* sizes, int* wrong, unsigned seed, int rounds, int scale) {
  unsigned state = ID * 9781 + seed * 6271;
  for (int round = 0; round < rounds; round++) {
    unsigned slot = ID * 2 + next(state) % 2, tag = slot * 2654435761u;
    if (blocks[slot]) {
      words(blocks[slot], sizes[slot], [&](unsigned& word, unsigned i) { if (word != tag + i) *wrong = 1; });
      free(blocks[slot]);
    }
    unsigned kind = next(state), most = kind % 20000 == 0 ? 12 << 20 : kind % 200 == 0 ? 300000 : scale;
    sizes[slot] = next(state) % most;
    blocks[slot] = (unsigned*)malloc(sizes[slot]);
    words(blocks[slot], sizes[slot], [&](unsigned& word, unsigned i) { word = tag + i; });
  }
  __syncthreads();  // a lane that was left waiting for others in malloc is not let go by their exit
}"""


def test_a_long_churn_from_a_full_grid(fresh, backend):
    blocks, rounds = (1056, 8) if backend == "cuda" else (64, 5)
    wrong, gaps, live, totals, peak, size = fresh(
        """
    start()
    grid, rounds, xp = int(sys.argv[2]), int(sys.argv[3]), job.xp
    blocks, sizes, wrong = xp.zeros(grid * 512, "u8"), xp.zeros(grid * 512, "u4"), xp.zeros(1, "i4")
    for seed, scale in enumerate([100, 4000, 300, 12000, 2000, 50, 8000]):
        build(job, sys.argv[1])["churn"]((grid,), (256,), (blocks, sizes, wrong, seed, rounds, scale))
        job.synchronize(60)
    [row] = job.allocs()
    order = xp.argsort(blocks)[int((blocks == 0).sum()):]
    starts, sizes = blocks[order].astype("i8"), sizes[order].astype("i8")
    gaps = int((starts[1:] - starts[:-1] - xp.maximum(sizes[:-1], 1)).min())
    totals = [row.mallocs, row.live_blocks, row.live_bytes, row.exact, len(job.errors())]
    live = [grid * 256 * rounds * 7, len(sizes), int(sizes.sum()), True, 0]
    report(int(wrong[0]) + int((starts % 16).sum()), gaps, live, totals, row.peak_bytes, row.reserved_bytes)
    """,
        CHURN,
        str(blocks),
        str(rounds),
    )
    assert (wrong, totals) == (0, live) and gaps >= 0
    assert peak <= size <= 2 * peak + SLACK


SCRIPT = """__global__ void play(const long long* steps, int count, char** results) {
  for (int i = 0; i < count; i++, steps += 3)
    if (steps[0] < 0) results[i] = (char*)(steps[2] ? __nv_aligned_device_malloc(steps[1], steps[2]) : malloc(steps[1]));
    else free(results[steps[0]] + steps[1]);
}"""


@pytest.mark.filterwarnings("ignore::hostcall.HostcallWarning")
@pytest.mark.parametrize("heap", ["device", "host"])
@pytest.mark.parametrize("seed", range(2))
def test_the_allocator_matches_a_model(attach, seed, heap):
    rng, steps, live, bad = random.Random(seed), [], {}, 0
    for step in range(3000):
        choice = rng.random()
        if choice < 0.5 - step / 20_000 or not live:
            size = rng.choice([rng.randint(0, 300), int(2 ** rng.uniform(0, 18)), 2 ** rng.randint(4, 17) + rng.randint(-1, 1)])  # fmt: skip
            size = size if step % 100 else rng.randint(1, 20 * MIB)
            steps.append(
                (-1, size, rng.choice([0, 0, 2 ** rng.randint(0, 17 if step % 50 else 24)]))
            )
            live[step] = size
        elif choice < 0.9:
            steps.append((which := rng.choice(list(live)), 0, 0))
            del live[which]
        else:
            which = rng.choice(list(live))
            steps.append((which, rng.randint(1, max(live[which] - 1, 1)), 0))
            bad += 1

    job = attach(heap=heap)
    results = job.xp.zeros(len(steps), np.uint64)
    script = job.xp.asarray(np.array(steps, np.int64))
    build(job, SCRIPT)["play"]((1,), (1,), (script, len(steps), results))
    assert [(group.kind, group.count) for group in job.errors()] == [("invalid_free", bad)]

    held = {}
    for step, ((which, size, alignment), at) in enumerate(
        zip(steps, results.tolist(), strict=True)
    ):
        if which < 0:
            assert at and at % max(alignment, 16) == 0
            end = at + max(size, 1)
            assert all(end <= start or stop <= at for start, stop in held.values())
            held[step] = (at, end)
        elif not size:
            del held[which]
    [row] = job.allocs()
    assert (row.live_blocks, row.live_bytes) == (len(live), sum(live.values()))


@pytest.mark.parametrize("backend", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_card_that_is_too_full_gives_null(fresh, backend):
    assert fresh("""
    start()
    total = job.xp.cuda.runtime.memGetInfo()[1]
    report(got(take(64, total - (64 << 20))), got(take(64, 1000)), [g.kind for g in job.errors()])
    """) == [0, 64, ["out_of_memory"]]


def test_a_block_of_gigabytes(fresh):
    assert fresh("""
    start()
    source = "__global__ void k(char** p, size_t n, int* out) { p[0][0] = 1, p[0][n - 1] = 2; *out = p[0][0] + p[0][n - 1]; }"
    pointers, out = take(1, 5 << 30), job.xp.zeros(1, np.int32)
    build(job, source)["k"]((1,), (1,), (pointers, 5 << 30, out))
    [leak], before = job.leaks(), reserved()
    give(pointers)
    report(int(out[0]), leak.bytes, got(take(5, 1 << 30)), reserved() == before)
    """) == [3, 5 << 30, 5, True]


@pytest.mark.parametrize("size", [0, 100, 200_000, 10 * MIB])
def test_a_second_free_is_reported_and_harms_nothing(job, size):
    module, pointers = build(job, BASIC), job.xp.zeros(2, np.uint64)
    module["take"]((1,), (2,), (pointers, 2, size))
    module["give_together"]((4,), (64,), (pointers,))
    with pytest.warns(HostcallWarning, match=r"double free in give_together at test\.cu:4"):
        [group] = job.errors()
    assert (group.count, group.message) == (255, f"{int(pointers[0]):#x} is already free")

    more = job.xp.zeros(16, np.uint64)
    module["take"]((1,), (16,), (more, 16, size))
    [row] = job.allocs()
    assert (row.mallocs, row.frees, row.live_bytes, row.exact) == (18, 1, 17 * size, True)
    assert len({*more.tolist(), int(pointers[1])}) == 17
    module["give"]((1,), (16,), (more, 16))


@pytest.mark.parametrize(("size", "offset"), [(100, 16), (100, 1), (200_000, 65536), (64, 1 << 45)])
def test_an_interior_or_wild_pointer_is_an_invalid_free(job, size, offset):
    module, pointers = build(job, BASIC), job.xp.zeros(1, np.uint64)
    module["take"]((1,), (1,), (pointers, 1, size))
    module["give_at"]((1,), (1,), (pointers, offset))
    with pytest.warns(HostcallWarning, match=r"invalid free in give_at at test\.cu:3"):
        assert [leak.bytes for leak in job.leaks()] == [size]
    module["give_at"]((1,), (1,), (pointers, 0))
    assert job.leaks() == [] and len(job.errors()) == 1


def test_an_array_and_a_block_of_cudas_heap_are_left_alone(attach):
    job = attach(heap="cuda")
    module, foreign = build(job, BASIC), job.xp.zeros(2, np.uint64)
    module["take"]((1,), (1,), (foreign, 1, 400))
    job = attach()
    array = job.xp.zeros(100, np.int32)
    foreign[1] = job._device.address_of(array)
    module["give"]((1,), (2,), (foreign, 2))
    module["fill"]((1,), (2,), (foreign, 100))
    with pytest.warns(HostcallWarning, match="is not from this heap"):
        assert [(group.kind, group.count) for group in job.errors()] == [("invalid_free", 2)]
    assert array.tolist() == list(range(100, 200))

    job = attach(heap="cuda")  # where the block is still CUDA's to free
    module["give"]((1,), (1,), (foreign, 1))
    assert job.errors() == []


@pytest.mark.parametrize("backend", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_block_from_a_module_that_is_not_instrumented(job, backend, tmp_path):
    source = BASIC.replace("__global__", 'extern "C" __global__').replace("ID", "int(threadIdx.x)")
    (tmp_path / "plain.cubin").write_bytes(job.xp.cuda.compiler.compile_using_nvrtc(source)[0])
    plain = job.xp.RawModule(path=str(tmp_path / "plain.cubin"))
    pointers = job.xp.zeros(32, np.uint64)
    plain.get_function("take")((1,), (32,), (pointers, np.int32(32), np.uint64(64)))
    build(job, BASIC)["give"]((1,), (32,), (pointers, 32))
    with pytest.warns(HostcallWarning, match="is not from this heap"):
        job.synchronize()
    plain.get_function("give")((1,), (32,), (pointers, np.int32(32)))
    assert [(group.kind, group.count) for group in job.errors()] == [("invalid_free", 32)]


def test_blocks_outlive_their_job(fresh):
    assert fresh("""
    start(heap_limit=4 << 20)
    pointers = take(1, 4 << 20)
    job.close()
    give(pointers)  # with no job
    start(heap_limit=4 << 20)
    pointers = take(1, 4 << 20)
    start(heap="cuda")
    give(pointers)
    start(heap_limit=4 << 20)
    report(got(pointers), got(take(1, 4 << 20)), got(take(1, 16)))
    """) == [1, 1, 0]


def test_the_job_sees_a_block_of_the_host_heap_in_place(attach):
    job = attach(heap="host")
    source = (
        "__global__ void total(int** p, int* out) { for (int i = 0; i < 6; i++) *out += p[2][i]; }"
    )
    module, pointers, out = build(job, BASIC), job.xp.zeros(4, np.uint64), job.xp.zeros(1, np.int32)
    module["take"]((1,), (4,), (pointers, 4, 24))
    module["fill"]((1,), (4,), (pointers, 6))
    job.synchronize()
    view = job.view(on_host(pointers)[2], (2, 3), np.int32)
    assert view.tolist() == [[12, 13, 14], [15, 16, 17]]
    view[:] = 7
    build(job, source)["total"]((1,), (1,), (pointers, out))
    job.synchronize()
    assert int(out[0]) == 42
    with pytest.raises(ValueError, match="not in the host heap"):
        job.view(64, 1, np.int32)
    with pytest.raises(ValueError, match="no array of"):
        job.view(on_host(pointers)[2], 1 << 40, np.int32)
