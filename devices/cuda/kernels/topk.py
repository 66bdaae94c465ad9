"""The launches of topk.cu and topk_grad.cu: which of their kernels a call needs, and with how many threads."""

from __future__ import annotations

import math
from typing import Any

from minigrad.base.window import Window
from minigrad.devices.common.kernel_source import KernelLaunch, KernelSource
from minigrad.devices.common.kernels.topk import Scatter, Topk, along
from minigrad.devices.common.planned import Job
from minigrad.devices.cuda import driver
from minigrad.devices.cuda.dialect import THREADS, WARP
from minigrad.devices.cuda.launch import PIECE_BYTES, CudaKernel

HELD, TILE, DIGITS, SEARCH_BYTES = 16, 2048, 256, 2096  # as in topk.cu; the last is sizeof(Shared)
MOST_THREADS = 1024
LISTED_K = 1024  # up to here, twice k ranks fit in a block's shared memory
BUSY_BLOCKS = 256  # with fewer rows than this, a block for each leaves much of a large GPU idle
ONE_BLOCK = 1 << 18  # a block reads this many elements in about the time that it takes to queue another launch
SHARED_MEMORY = 44 << 10  # that a launch may ask for on any GPU, beside what the kernel declares
PIECE = 1 << 14  # elements, for a block that shares a row with others
SCATTER_TILE_BYTES, SCATTER_BLOCKS = 1 << 15, 128


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


class _Plan:
    def __init__(self, topk: Topk) -> None:
        self.topk, self.launches = topk, list[KernelLaunch]()
        self.shared: Window | None = None

    def add(
        self, name: str, blocks: int, threads: int, lanes: int, room: int = 0, step: tuple[int, bool] = (0, False)
    ) -> None:
        arguments = {"topk": self.topk, "lanes": lanes, "room": room, "shared": self.shared}
        arguments["distance"], arguments["mirrored"] = step
        shared_bytes = self.pick_bytes(room) if room else 0
        self.launches.append(self.topk.source.launch(f"topk_{name}", arguments, blocks, threads, shared_bytes))

    def pick_bytes(self, room: int) -> int:
        """Of shared memory: ranks, groups' numbers, and the maxima unless they are elsewhere."""
        maxima = 0 if self.topk.maxima else self.topk.groups * self.topk.itemsize
        return room * ((16 if self.topk.wide_ranks else 8) + 4) + maxima

    def in_lanes(self, name: str, tasks: int, lanes: int) -> None:
        self.add(name, -(-tasks * lanes // THREADS), THREADS, lanes)

    def in_pieces(self, name: str, pieces: int, threads: int, step: tuple[int, bool] = (0, False)) -> None:
        self.add(name, self.topk.rows * pieces, threads, pieces, step=step)

    def threads_for(self, items: int) -> int:
        """For a block that searches a row. Many rows keep the GPU busy; a few must each finish soon."""
        each, most = (4, MOST_THREADS) if self.topk.rows < BUSY_BLOCKS else (16, THREADS)
        return min(most, max(2 * WARP, _power_of_two(-(-items // each))))


def _plan(job: Job, k: int, dim: int, largest: bool) -> list[KernelLaunch]:
    n = along(job.inputs[0], dim)[0]
    is_short = n <= HELD * WARP and (k <= 16 or n <= 64)  # its work grows with n k
    topk = Topk("cuda/kernels/topk.cu", job, k, dim, largest, may_group=not is_short and k <= LISTED_K)
    made = _Plan(topk)
    if is_short:
        made.in_lanes("short", topk.rows, _power_of_two(-(-n // HELD)))
    elif k <= LISTED_K:
        _pick(job, made, k)
    else:
        _gather(job, made)
        _sort(made, k)
    return made.launches


def _pick(job: Job, made: _Plan, k: int) -> None:
    topk, room = made.topk, max(2 * WARP, _power_of_two(2 * k))
    lanes = min(WARP, (topk.itemsize << topk.group_bits) // 64) if topk.groups and not topk.across else 1
    is_slow_alone = topk.across or (topk.rows < BUSY_BLOCKS and topk.n > ONE_BLOCK)
    if topk.groups and (is_slow_alone or made.pick_bytes(room) > SHARED_MEMORY):
        topk.maxima = job.scratch(topk.rows * topk.groups * topk.itemsize)
        made.in_lanes("maxima", topk.rows * topk.groups, lanes)
    items = max(topk.groups, k << topk.group_bits) if topk.maxima else topk.n
    made.add("pick", topk.rows, made.threads_for(items), lanes, room)


def _gather(job: Job, made: _Plan) -> None:
    topk = made.topk
    if topk.n <= (4 if topk.rows < BUSY_BLOCKS else 64) * PIECE:
        made.in_pieces("gather", 1, made.threads_for(topk.n))
        return
    made.shared, pieces = job.scratch(topk.rows * SEARCH_BYTES), -(-topk.n // PIECE)
    made.in_pieces("begin", 1, DIGITS)
    for _ in range(topk.itemsize + -(-topk.n.bit_length() // 8)):  # a round for each byte; spare ones do nothing
        made.in_pieces("count", pieces, THREADS)
        made.in_pieces("narrow", 1, WARP)
    made.in_pieces("gather", pieces, THREADS)


def _sort(made: _Plan, k: int) -> None:
    tiles, run = -(-k // TILE), TILE
    made.in_pieces("sort_tiles", tiles, MOST_THREADS // 2)
    while run < k:
        distance = run
        while distance >= TILE:
            made.in_pieces("sort_step", _power_of_two(k) // 2 // THREADS, THREADS, (distance, distance == run))
            distance //= 2
        made.in_pieces("sort_tiles", tiles, MOST_THREADS // 2, (distance, False))
        run *= 2


def _plan_grad(job: Job, dim: int, **_: Any) -> list[KernelLaunch]:
    scatter = Scatter(job, dim, SCATTER_TILE_BYTES, SCATTER_BLOCKS)
    nbytes, rows = math.prod(scatter.tile) * scatter.out.dtype.itemsize, scatter.tile[0] * scatter.tile[2]
    staged = scatter.tile[2] == scatter.sizes[2] and nbytes + PIECE_BYTES <= SHARED_MEMORY
    blocks = math.prod(scatter.tiles)
    threads = THREADS if staged or blocks > 4 * SCATTER_BLOCKS else MOST_THREADS
    arguments = {"scatter": scatter, "lanes": max(1, min(scatter.k, threads // rows)), "fault": driver.fault_address()}
    source = KernelSource.of("cuda/kernels/topk_grad.cu", *scatter.types, staged=staged)
    return [source.launch("topk_grad", arguments, blocks, threads, nbytes + PIECE_BYTES if staged else 0)]


CudaKernel.register("topk", _plan)
CudaKernel.register("topk_grad", _plan_grad, indices=1)
