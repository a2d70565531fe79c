"""Describe each GPU launch's grid, and detect grids that underuse the GPU."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tvmbench.model.result import Grid
from tvmbench.worker.inspect.kernel_analysis import KernelAnalysis
from tvmbench.worker.inspect.loops import DeviceLaunch

_WARP_SIZE = 32
# Below these sizes, launch overhead dominates a kernel's time, whatever its grid.
_MIN_THREADS = 2**15
_MIN_SERIAL_ACCESSES = 2**20


def iter_grids(analysis: KernelAnalysis) -> Iterator[Grid]:
    for launch in analysis.loops.device_launches:
        blocks, threads = (
            tuple(launch.extents.get(f"{kind}.{axis}", 1) for axis in "xyz")
            for kind in ("blockIdx", "threadIdx")
        )
        inefficiency = _find_inefficiency(analysis, launch, math.prod(blocks), math.prod(threads))
        yield Grid(blocks, threads, launch.shared_bytes, inefficiency)


def _find_inefficiency(
    analysis: KernelAnalysis, launch: DeviceLaunch, blocks: int, threads: int
) -> str | None:
    reads, writes = (
        analysis.global_accesses[launch, "reads"],
        analysis.global_accesses[launch, "writes"],
    )
    if blocks == 1 and reads + writes >= _MIN_SERIAL_ACCESSES * max(threads // _WARP_SIZE, 1):
        return "one block does all the work"
    if blocks * threads < _MIN_THREADS:
        return None
    # One block per output suits a reduction only if each thread gets several terms.
    if 0 < writes <= blocks and threads > _WARP_SIZE and reads < 8 * blocks * threads:
        return f"a block of {threads} threads for each output element"
    if 0 < 4 * (reads + writes) < blocks * threads:
        return "most threads have nothing to do"
    if 2 * threads < _WARP_SIZE:
        return f"blocks of {threads} fill less than half a warp"
    return None


def compute_grid_metrics(grids: Sequence[Grid]) -> dict[str, Any]:
    return {
        "geometry": list(map(str, grids)),
        "block_threads": max((math.prod(grid.threads) for grid in grids), default=0),
        "shared_bytes": max((grid.shared_bytes for grid in grids), default=0),
        "wasteful_launches": sum(bool(grid.inefficiency) for grid in grids),
    }
