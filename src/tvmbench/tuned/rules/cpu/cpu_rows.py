"""The CPU rule for softmax and other reductions: run every block on a row while it is in cache."""

import itertools
from collections import defaultdict

from tvm import s_tir
from tvm_ffi import structural_equal

from tvmbench.tuned.core.blocks import (
    Block,
    find_largest_divisor,
    get_axis_loops,
    get_blocks,
    get_static_extent,
    is_output,
)
from tvmbench.tuned.core.processor import Processor
from tvmbench.tuned.rules.cpu import cpu_steps

# If the reduction axis is strided, this many vectors of adjacent rows are processed together:
# enough for the hardware prefetcher, and few enough to stay in cache.
_VECTORS_PER_ROW_GROUP = 16


def schedule_row_by_row(schedule: s_tir.Schedule, processor: Processor) -> bool:
    """Merge the blocks' row loops, if each output row depends on one row of every other block."""
    *stages, output = blocks = get_blocks(schedule)
    if not any(stage.reduced for stage in stages) or any(map(is_output, stages)):
        return False
    if output.guard_axes:  # `reverse_compute_at` would omit the padding, which reads no stage
        return False
    if output.reduced or not (row_axes := _find_row_axes(blocks))[output]:
        return False

    last = row_axes[output][-1]
    size = 1
    if last == output.output_axes[-1] and (extent := get_static_extent(output.extents[last])):
        size = _choose_row_count(stages, extent, output.count_lanes(processor))
    handles = []
    for block in stages:
        loops, axes = block.loops, row_axes[block]
        outer = []
        for axis in axes:
            row, loops[axis] = schedule.split(loops[axis], [None, size if axis == axes[-1] else 1])
            outer.append(row)
        schedule.reorder(*outer, *loops)
        schedule.fuse(*outer)
        if block.has_contiguous_reduction:  # vectorising adds a loop nest, also to be merged
            handles += cpu_steps.vectorize_block(block, loops, processor)
        handles.append(block.handle)
    # Unlike compute_at, merging keeps the guards of loops that were split with a remainder.
    rows = [schedule.get_loops(handle)[0] for handle in handles]
    row = schedule.merge(*rows) if len(rows) > 1 else rows[0]
    schedule.reverse_compute_at(output.handle, row, preserve_unit_loops=True)
    # Vectorise last. Otherwise `reverse_compute_at` counts a partial vector's unused lanes as rows.
    for block in blocks:
        if not block.has_contiguous_reduction:
            cpu_steps.vectorize_block(block, get_axis_loops(block), processor)
    cpu_steps.parallelize_loops(schedule, [row], sum(block.cost for block in blocks))
    return True


def _choose_row_count(stages: list[Block], extent: int, lanes: int) -> int:
    is_contiguous = any(stage.has_contiguous_reduction for stage in stages)
    max_rows = lanes if is_contiguous else _VECTORS_PER_ROW_GROUP * lanes
    size = find_largest_divisor(extent, max_rows)
    return size if is_contiguous or 4 * size >= min(extent, max_rows) else max_rows


def _find_row_axes(blocks: list[Block]) -> dict[Block, list[int]]:
    """Map each block to its row axes: the output axes that every load uses as a plain index."""
    output = blocks[-1]
    rows = output.output_axes
    axis_by_row = {output: {row: row for row in rows}}
    for position in reversed(range(len(blocks) - 1)):
        producer, dims_by_row = blocks[position], defaultdict(set)
        for consumer in blocks[position + 1 :]:
            for load, row in itertools.product(consumer.find_loads(producer), rows):
                variable = consumer.variables[axis_by_row[consumer][row]]
                dims_by_row[row].add(
                    tuple(d for d, i in enumerate(load.indices) if i.same_as(variable))
                )
        # A row axis must index the same single dimension in every load, over its full extent.
        axis_by_row[producer] = {
            row: dims[0]
            for row in rows
            if len(dims_by_row[row]) == 1
            and len(dims := dims_by_row[row].pop()) == 1
            and dims[0] in producer.spatial
            and structural_equal(producer.extents[dims[0]], output.extents[row])
        }
        rows = list(axis_by_row[producer])
    return {block: [axis_by_row[block][row] for row in rows] for block in blocks}
