"""The launches of topk and topk_grad: which functions of the .c and .cu files a call needs, with how many threads."""

import math
from typing import Any

from minigrad.base import Shape, Window, dtypes, replaced
from minigrad.compiler.printer import memory_type
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource, bits_of, bits_type
from minigrad.devices.common.planned import Job
from minigrad.devices.cpu import runtime
from minigrad.devices.cpu.launch import CpuKernel
from minigrad.devices.cuda import driver
from minigrad.devices.cuda.dialect import THREADS, WARP
from minigrad.devices.cuda.launch import PIECE_BYTES, CudaKernel
from minigrad.devices.kernels.axes import Axes

MIN_GROUP_BITS = 6
TILE_BYTES = 1 << 15  # of topk_grad's result

# The CPU
SHORT_N, SHORT_K, STAGED_BYTES = 1024, 64, 1 << 15  # as in topk.c
SHORT_BYTES = 1 << 15  # topk_short's work for a row grows with n k

# The GPU
HELD, TILE, DIGITS, SEARCH_BYTES = 16, 2048, 256, 2096  # as in topk.cu; the last is sizeof(Shared)
MOST_THREADS = 1024
LISTED_K = 1024  # up to here, twice k ranks fit in a block's shared memory
BUSY_BLOCKS = 256  # with fewer rows than this, a block for each leaves much of a large GPU idle
ONE_BLOCK = 1 << 18  # a block reads this many elements in about the time that it takes to queue another launch
SHARED_MEMORY = 44 << 10  # that a launch may ask for on any GPU, beside what the kernel declares
PIECE = 1 << 14  # elements, for a block that shares a row with others
SCATTER_BLOCKS = 128


def _along(x: Window, dim: int) -> tuple[int, int, Shape]:
    """The size and stride of axis `dim`, and the strides of the others. A 0-d tensor is one row of one element."""
    return (x.shape[dim], x.strides[dim], replaced(x.strides, dim)) if x.shape else (1, 0, ())


class Topk:
    def __init__(self, file: str, job: Job, k: int, dim: int, largest: bool, *, may_group: bool) -> None:
        (self.x,), (self.values, self.indices), dtype = job.inputs, job.outputs, job.inputs[0].dtype
        (n, self.stride, x_rows), (_, self.step, value_rows) = _along(self.x, dim), _along(self.values, dim)
        self.n, self.k, self.rows, self.smallest, self.index_bits = n, k, self.x.numel // n, not largest, n.bit_length()
        self.axes, self.itemsize = Axes(replaced(self.x.shape, dim), x_rows, value_rows), dtype.itemsize
        self.across = 0 < abs(self.axes.at[0].strides[0]) < abs(self.stride)
        self.wide_ranks = dtype.itemsize > 4 or n >= 2**32 - 1  # a key and an index need more than 64 bits
        self.maxima: Window | None = None

        # The groups and the elements of the best k of them are both searched, so sqrt(n / k) is the best size.
        self.group_bits = max(MIN_GROUP_BITS, (n // k).bit_length() // 2)
        self.groups = -(-n >> self.group_bits)
        if not (may_group and self.groups >= 2 * k and self.groups > 4):
            self.group_bits = self.groups = 0
        infinity = bits_of(math.inf, dtype) if dtype.is_floating_point else 0
        flags = {"infinity_bits": infinity, "is_signed": dtype is not dtypes.uint8, "wide_ranks": self.wide_ranks}
        self.source = KernelSource.of(file, bits_type("T", dtype.itemsize), **flags)


def _plan_cpu(job: Job, k: int, dim: int, largest: bool) -> list[KernelLaunch]:
    x = job.inputs[0]
    n, itemsize = _along(x, dim)[0], x.dtype.itemsize
    is_short = n <= SHORT_N and k <= SHORT_K and n * k * max(itemsize, 4) <= SHORT_BYTES
    topk = Topk("topk.c", job, k, dim, largest, may_group=not is_short)
    if is_short:
        return [topk.source.launch("topk_short", topk)]
    launches, pick = [], dict[str, Any](a=topk, chosen=None, keys=None, room=0, threads=0)
    if topk.groups:
        topk.maxima, pick["chosen"] = job.scratch(topk.rows * topk.groups * itemsize), job.scratch(topk.rows * k * 8)
        launches.append(topk.source.launch("topk_maxima", topk))
    keys, threads = (k << topk.group_bits if topk.groups else n), runtime.thread_count()
    if keys * itemsize > STAGED_BYTES and keys * threads <= x.numel // 16:
        pick.update(keys=job.scratch(threads * keys * itemsize), room=keys, threads=threads)
    return [*launches, topk.source.launch("topk_pick", pick)]


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class _CudaTopk(Topk):
    """The struct, and the `launches` of topk.cu that fill its results."""

    def __init__(self, job: Job, k: int, dim: int, largest: bool) -> None:
        n = _along(job.inputs[0], dim)[0]
        is_short = n <= HELD * WARP and (k <= 16 or n <= 64)  # its work grows with n k
        super().__init__("topk.cu", job, k, dim, largest, may_group=not is_short and k <= LISTED_K)
        self.launches: list[KernelLaunch] = []
        self.shared: Window | None = None
        if is_short:
            self.in_lanes("short", self.rows, _power_of_two(-(-n // HELD)))
        elif k <= LISTED_K:
            self.pick(job)
        else:
            self.gather(job)
            self.sort()

    def add(self, name: str, blocks: int, threads: int, lanes: int, room: int = 0, **step: int) -> None:
        """`step` has the `distance` of a step of the sort, and whether it is `mirrored`."""
        fields = {"topk": self, "lanes": lanes, "room": room, "shared": self.shared, "distance": 0, "mirrored": 0}
        shared_bytes = self.pick_bytes(room) if room else 0
        self.launches.append(self.source.launch(f"topk_{name}", fields | step, blocks, threads, shared_bytes))

    def pick_bytes(self, room: int) -> int:
        """Of shared memory: ranks, groups' numbers, and the maxima unless they are elsewhere."""
        maxima = 0 if self.maxima else self.groups * self.itemsize
        return room * ((16 if self.wide_ranks else 8) + 4) + maxima

    def in_lanes(self, name: str, tasks: int, lanes: int) -> None:
        self.add(name, -(-tasks * lanes // THREADS), THREADS, lanes)

    def in_pieces(self, name: str, pieces: int, threads: int, **step: int) -> None:
        self.add(name, self.rows * pieces, threads, pieces, **step)

    def threads_for(self, items: int) -> int:
        """For a block that searches a row. Many rows keep the GPU busy; a few must each finish soon."""
        each, most = (4, MOST_THREADS) if self.rows < BUSY_BLOCKS else (16, THREADS)
        return min(most, max(2 * WARP, _power_of_two(-(-items // each))))

    def pick(self, job: Job) -> None:
        room = max(2 * WARP, _power_of_two(2 * self.k))
        lanes = min(WARP, (self.itemsize << self.group_bits) // 64) if self.groups and not self.across else 1
        is_slow_alone = self.across or (self.rows < BUSY_BLOCKS and self.n > ONE_BLOCK)
        if self.groups and (is_slow_alone or self.pick_bytes(room) > SHARED_MEMORY):
            self.maxima = job.scratch(self.rows * self.groups * self.itemsize)
            self.in_lanes("maxima", self.rows * self.groups, lanes)
        items = max(self.groups, self.k << self.group_bits) if self.maxima else self.n
        self.add("pick", self.rows, self.threads_for(items), lanes, room)

    def gather(self, job: Job) -> None:
        if self.n <= (4 if self.rows < BUSY_BLOCKS else 64) * PIECE:
            self.in_pieces("gather", 1, self.threads_for(self.n))
            return
        self.shared, pieces = job.scratch(self.rows * SEARCH_BYTES), -(-self.n // PIECE)
        self.in_pieces("begin", 1, DIGITS)
        for _ in range(self.itemsize + -(-self.n.bit_length() // 8)):  # a round for each byte; spare ones do nothing
            self.in_pieces("count", pieces, THREADS)
            self.in_pieces("narrow", 1, WARP)
        self.in_pieces("gather", pieces, THREADS)

    def sort(self) -> None:
        tiles, blocks, run = -(-self.k // TILE), _power_of_two(self.k) // 2 // THREADS, TILE
        self.in_pieces("sort_tiles", tiles, MOST_THREADS // 2)
        while run < self.k:
            distance = run
            while distance >= TILE:
                self.in_pieces("sort_step", blocks, THREADS, distance=distance, mirrored=distance == run)
                distance //= 2
            self.in_pieces("sort_tiles", tiles, MOST_THREADS // 2, distance=distance)
            run *= 2


class Scatter:
    """For topk_grad. Tiles have about TILE_BYTES, unless k is large; then there are about `workers` of them."""

    def __init__(self, job: Job, dim: int, workers: int) -> None:
        (self.g, self.indices), (self.out,), shape = job.inputs, job.outputs, job.outputs[0].shape
        (self.k, g_stride, g_rows), (_, index_stride, index_rows) = _along(self.g, dim), _along(self.indices, dim)
        self.strides, self.axes = (g_stride, index_stride), Axes(replaced(self.g.shape, dim), g_rows, index_rows)
        self.sizes = outer, n, inner = math.prod(shape[:dim]), _along(self.out, dim)[0], math.prod(shape[dim + 1 :])
        room = TILE_BYTES // self.out.dtype.itemsize
        wide = min(inner, max(128, room // n))
        # Every tile reads all k indices of its rows, so rows are cut the less the larger k is.
        needed = -(-workers // (outer * -(-inner // wide)))
        pieces = min(-(-n * wide // room), max(n // (8 * self.k), needed))
        self.tile = max(1, min(outer, room // (n * inner))), -(-n // pieces), wide
        self.tiles = [-(-size // part) for size, part in zip(self.sizes, self.tile, strict=True)]
        self.types = bits_type("T", self.out.dtype.itemsize), f"typedef {memory_type(self.indices.dtype)} Id;"
        job.bad_index = f"topk_grad: an index is out of range: it must be in [0, {n - 1}]"


def _plan_grad_cpu(job: Job, dim: int, **_: Any) -> list[KernelLaunch]:
    scatter = Scatter(job, dim, workers=runtime.thread_count())
    return [KernelSource.of("topk_grad.c", *scatter.types).launch("topk_grad", scatter)]


def _plan_grad_cuda(job: Job, dim: int, **_: Any) -> list[KernelLaunch]:
    scatter = Scatter(job, dim, SCATTER_BLOCKS)
    nbytes, rows = math.prod(scatter.tile) * scatter.out.dtype.itemsize, scatter.tile[0] * scatter.tile[2]
    staged = scatter.tile[2] == scatter.sizes[2] and nbytes + PIECE_BYTES <= SHARED_MEMORY
    blocks = math.prod(scatter.tiles)
    threads = THREADS if staged or blocks > 4 * SCATTER_BLOCKS else MOST_THREADS
    arguments = {"scatter": scatter, "lanes": max(1, min(scatter.k, threads // rows)), "fault": driver.fault_address()}
    source = KernelSource.of("topk_grad.cu", *scatter.types, staged=staged)
    return [source.launch("topk_grad", arguments, blocks, threads, nbytes + PIECE_BYTES if staged else 0)]


CpuKernel.register("topk", _plan_cpu)
CpuKernel.register("topk_grad", _plan_grad_cpu, indices=1)
CudaKernel.register("topk", lambda job, **attrs: _CudaTopk(job, **attrs).launches)
CudaKernel.register("topk_grad", _plan_grad_cuda, indices=1)
