"""Two Hopper matmuls in Triton, each with a site that never fires. Both compute A times B's
transpose, and SITE says which site is compiled in."""

# mypy: ignore-errors
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from hostcall.triton import check

_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # by Triton's version


@triton.jit
def pipelined(a, b, c, size, SITE: tl.constexpr):
    rows = tl.program_id(0) * 128
    columns = tl.program_id(1) * 256
    total = tl.zeros((128, 256), tl.float32)
    for k in range(0, size, 64):
        if SITE == "assert":
            tl.device_assert(rows + k < 2 * size, "out of range")
        total = tl.dot(a.load([rows, k]), b.load([columns, k]).T, total)
    if SITE == "check":
        check(rows < size, "out of range", rows=rows)
    if SITE == "print" and rows > size:
        tl.device_print("rows", rows)
    c.store([rows, columns], total.to(tl.float16))


@gluon.jit
def _load(a, b, a_tiles, b_tiles, full, empty, size, SITE: gl.constexpr):
    rows = gl.program_id(0) * 128
    columns = gl.program_id(1) * 256
    if SITE == "loader's print" and rows > size:
        gl.device_print("rows", rows, columns)
    for step in range(size // 64):
        stage = step % 3
        mbarrier.wait(empty.index(stage), step // 3 & 1 ^ 1)
        mbarrier.expect(full.index(stage), a.block_type.nbytes + b.block_type.nbytes)
        _copy(a, [rows, step * 64], full.index(stage), a_tiles.index(stage))
        _copy(b, [columns, step * 64], full.index(stage), b_tiles.index(stage))


@gluon.jit
def _multiply(c, a_tiles, b_tiles, full, empty, size, SITE: gl.constexpr):
    rows = gl.program_id(0) * 128
    columns = gl.program_id(1) * 256
    if SITE == "assert":
        gl.device_assert(rows < size, "out of range")
    if SITE == "print" and rows > size:
        gl.device_print("rows", rows)
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 256, 16])
    total = gl.zeros((128, 256), gl.float32, layout)
    for step in range(size // 64):
        stage = step % 3
        mbarrier.wait(full.index(stage), step // 3 & 1)
        total = hopper.warpgroup_mma(
            a_tiles.index(stage), b_tiles.index(stage).permute((1, 0)), total
        )
        mbarrier.arrive(empty.index(stage))
    row = rows + gl.arange(0, 128, gl.SliceLayout(1, layout))
    column = columns + gl.arange(0, 256, gl.SliceLayout(0, layout))
    gl.store(c + row[:, None] * size + column[None, :], total.to(gl.float16))


@gluon.jit
def specialized(a, b, c, size, SITE: gl.constexpr):
    """Four warps load, and give most of their registers to the eight that multiply."""
    a_tiles = gl.allocate_shared_memory(gl.float16, [3, 128, 64], a.layout)
    b_tiles = gl.allocate_shared_memory(gl.float16, [3, 256, 64], b.layout)
    full = gl.allocate_shared_memory(gl.int64, [3, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [3, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(3):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=1)
    gl.warp_specialize(
        [
            (_multiply, (c, a_tiles, b_tiles, full, empty, size, SITE)),
            (_load, (a, b, a_tiles, b_tiles, full, empty, size, SITE)),
        ],
        [4],
        [24],
    )
