"""The CUDA rule for elementwise kernels and for reductions such as softmax and pools."""

import math
from collections.abc import Sequence

from tvm import s_tir

from tvmbench.tuned.core.blocks import Block, estimate_extent, get_axis_loops, get_blocks, is_output
from tvmbench.tuned.core.gpu import WARP_SIZE, Gpu
from tvmbench.tuned.microkernels.code import round_down_to_power_of_two
from tvmbench.tuned.rules.cuda import cuda_steps

_REDUCTION_THREADS = 256  # as in dlight
# With this many rows, one thread per row saturates a GPU.
_SATURATING_ROW_COUNT = 2**14
_MIN_CROSS_THREAD_TERMS = 32


def schedule_row_by_row(schedule: s_tir.Schedule, gpu: Gpu) -> None:
    """Schedule one launch if all reductions have the same row axes, or else one per TIR block.

    A reduction's row axes are the axes of the output that index its result.
    """
    cuda_steps.inline_elementwise(schedule)
    *reductions, output = blocks = get_blocks(schedule)
    only_reductions = all(block.reduced and not is_output(block) for block in reductions)
    rows = (
        _find_common_row_axes(reductions, output)
        if only_reductions and not output.reduced
        else None
    )
    if rows is None:
        schedule_block_by_block(blocks, gpu)
    else:
        _schedule_rows(reductions, output, rows, gpu)


def schedule_block_by_block(blocks: Sequence[Block], gpu: Gpu) -> None:
    """Schedule each of `blocks` as a separate launch."""
    for block in blocks:
        if block.reduced:
            output = Block(block.schedule, block.schedule.cache_write(block.handle, 0, "global"))
            _schedule_rows([block], output, output.output_axes, gpu)
        else:
            _schedule_rows([], block, block.spatial, gpu)


def _find_common_row_axes(reductions: Sequence[Block], output: Block) -> list[int] | None:
    """Return the axes of `output` that index every reduction's result, or None if they differ."""
    row_axes: dict[str, list[int]] = {}
    for index, producer in reversed(list(enumerate(reductions))):
        candidates = set()
        for consumer in (c for c in (*reductions[index + 1 :], output) if c.find_loads(producer)):
            if (axes := cuda_steps.map_producer_axes(consumer, producer)) is None:
                return None
            if consumer is not output:
                consumer_rows = row_axes[consumer.node.name_hint]
                axes = [consumer_rows[consumer.output_axes.index(axis)] for axis in axes]
            candidates.add(tuple(axes))
        if len(candidates) != 1:
            return None
        row_axes[producer.node.name_hint] = list(candidates.pop())
    distinct = {tuple(sorted(axes)) for axes in row_axes.values()} or {tuple(output.spatial)}
    return list(distinct.pop()) if len(distinct) == 1 else None


def _choose_threads_per_row(
    reductions: Sequence[Block], rows: int, threads: int, is_contiguous: bool
) -> int:
    """Return the number of threads that reduce one row together.

    For coalescing, adjacent threads must read adjacent elements, of one row or of several.
    """
    terms = max((block.reduction_size for block in reductions), default=0)
    if terms < _MIN_CROSS_THREAD_TERMS or (not is_contiguous and rows >= _SATURATING_ROW_COUNT):
        return 1
    # Each thread reduces four terms, or fewer if there are too few rows to fill a thread block.
    return min(
        max(terms // 4, min(threads // rows, terms)),
        threads if is_contiguous else max(threads // min(WARP_SIZE, rows), 1),
    )


def _schedule_rows(
    reductions: Sequence[Block], output: Block, rows: Sequence[int], gpu: Gpu
) -> None:
    schedule, loops = output.schedule, output.loops
    default = _REDUCTION_THREADS if reductions else gpu.max_threads
    threads = cuda_steps.choose_threads_per_block(output, gpu, default)
    is_contiguous = any(block.has_contiguous_reduction for block in reductions)
    row_count = math.prod(estimate_extent(output.extents[axis]) for axis in rows)
    lanes = round_down_to_power_of_two(
        _choose_threads_per_row(reductions, row_count, threads, is_contiguous)
    )
    lane_tag, row_tag = ("threadIdx.x", "threadIdx.y")[:: 1 if is_contiguous and lanes > 1 else -1]

    columns = [loop for axis, loop in enumerate(loops) if axis not in rows]
    outer = [loops[axis] for axis in rows] or [schedule.add_unit_loop([*loops, output.handle][0])]
    schedule.reorder(*outer, *columns)
    # Fuse the row loops last, because `compute_at` can't infer bounds from fused indices.
    for block in reversed(reductions):
        schedule.compute_at(block.handle, outer[-1], preserve_unit_loops=True)
    reduction_loops = [
        [get_axis_loops(block)[axis] for axis in block.reduced] for block in reductions
    ]
    if lanes > 1:
        for group in [*reduction_loops, columns or [schedule.add_unit_loop(output.handle)]]:
            serial_loop, lane = schedule.split(schedule.fuse(*group), [None, lanes])
            schedule.reorder(lane, serial_loop)
            schedule.bind(lane, lane_tag)
    cuda_steps.bind_to_grid(schedule, schedule.fuse(*outer), threads // lanes, row_tag)
    for block in reductions:
        schedule.set_scope(block.handle, 0, "local")
