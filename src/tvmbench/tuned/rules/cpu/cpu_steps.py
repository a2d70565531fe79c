"""Schedule transformations that the CPU rules share."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from tvm import s_tir
from tvm_ffi import structural_equal

from tvmbench.model.tuning_choices import choose
from tvmbench.tuned.core.blocks import (
    Block,
    can_inline,
    estimate_extent,
    find_largest_divisor,
    find_nodes,
    get_blocks,
    get_extent,
    get_kernel_name,
    get_static_extent,
    is_output,
    list_parameter_buffers,
)
from tvmbench.tuned.core.processor import Processor
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.tir_building import annotate_loop
from tvmbench.tvm_api.tir_reading import get_loop_range

# A parallel launch costs about 3 us, so a second thread is faster from about 7 us of work, which is
# this many vectorised multiply-adds.
_MIN_PARALLEL_WORK = 2**18
_MIN_TASKS = 32
MAX_UNROLL_FACTOR = 9


def inline_cheap_producers(schedule: s_tir.Schedule) -> None:
    """Inline each block whose elements are used once, so that nothing is computed twice."""
    # Two passes: in x * sigmoid(x), the producer of x has one consumer only after the first pass.
    handles = (block.handle for _ in range(2) for block in get_blocks(schedule))
    for handle in handles:
        block = Block(schedule, handle)
        if block.reduced or len(block.consumers) != 1 or is_output(block) or block.is_annotated:
            continue
        (consumer,) = block.consumers
        loads = consumer.find_loads(block)
        every_axis = set(consumer.drop_unit_axes(range(len(consumer.extents))))
        is_one_load = loads and all(structural_equal(load, loads[0]) for load in loads)
        used_once = is_one_load and consumer.find_axes(*loads[0].indices) == every_axis
        if (
            used_once
            # TVM can't vectorise an expression with two copies of one `Let`.
            and not (loads[1:] and find_nodes("Let", block.body.value))
            and not (consumer.is_annotated and consumer.reduced)  # an intrinsic needs direct loads
            and consumer.iteration_count <= block.iteration_count
            and not (block.guard_axes and consumer.reduced)
            and can_inline(block)
        ):
            schedule.compute_inline(handle)


def _get_min_parallel_work(schedule: s_tir.Schedule) -> int:
    """Return the minimum work for which a loop is parallelised.

    A symbolic size may be far larger than its estimate, so it lowers the threshold.
    """
    buffers = (b for b in list_parameter_buffers(schedule.mod["main"]) if b is not None)
    is_static = all(get_static_extent(size) for buffer in buffers for size in buffer.shape)
    return _MIN_PARALLEL_WORK if is_static else _MIN_PARALLEL_WORK // 8


def parallelize_loops(schedule: s_tir.Schedule, loops: Sequence[Any], work: int) -> Any:
    """Parallelise `loops` if `work` amortises the launch, and return the innermost loop."""
    extents = [get_static_extent(get_extent(schedule, loop)) for loop in loops]
    if (first := next((i for i, extent in enumerate(extents) if extent != 1), None)) is None:
        return schedule.fuse(*loops)
    thread_counts = (count for count in (2, 4) if (extents[first] or 1) % count == 0)
    default = "all" if work >= _get_min_parallel_work(schedule) else 1
    threads = choose(f"{get_kernel_name(schedule)}: threads", default, ["all", 1, *thread_counts])
    if threads == 1:
        return loops[-1]
    if threads == "all":
        schedule.parallel(fused := schedule.fuse(*loops))
        return fused
    thread_loop, chunk_loop = schedule.split(loops[first], [threads, None])
    schedule.parallel(thread_loop)
    return schedule.fuse(chunk_loop, *loops[first + 1 :])


def partition_loop(schedule: s_tir.Schedule, loop: Any) -> None:
    """Have TVM peel the iterations of `loop` that fail a guard, so that the rest need no guard."""
    # With an int64 loop variable, lowering either drops the partition hint or fails.
    if compat.get_dtype(get_loop_range(schedule.get(loop)).variable) != "int32":
        return
    # TVM would also partition the loop at a triangular `Select`, and then drop the last guard.
    if not any(
        Block(schedule, handle).has_triangular_select for handle in schedule.get_child_blocks(loop)
    ):
        annotate_loop(schedule, loop, "pragma_loop_partition_hint", 1)


def split_vector_loop(schedule: s_tir.Schedule, loop: Any, lanes: int) -> tuple[Any, Any]:
    """Split `loop`, of static extent, into an outer loop and a loop of at most `lanes`."""
    extent = int(get_extent(schedule, loop))
    width = extent if extent <= lanes else find_largest_divisor(extent, lanes)
    if extent > 4 * lanes or 3 * width < min(extent, lanes):
        width = lanes
    outer, inner = schedule.split(loop, [None, width])
    if extent % width:
        partition_loop(schedule, outer)
    return outer, inner


def vectorize_block(block: Block, loops: Sequence[Any], processor: Processor) -> list[Any]:
    """Vectorise `block` along its contiguous axis. `loops` has one loop per axis.

    Return the blocks that `rfactor` inserted before `block`, each in its own loop nest.
    """
    schedule, lanes = block.schedule, block.count_lanes(processor)
    extents = [get_static_extent(get_extent(schedule, loop)) for loop in loops]
    last = [axis for axis in block.spatial if extents[axis] != 1][-1:]
    reduced = [loops[axis] for axis in block.reduced]
    if not all(extents[axis] for axis in block.reduced):
        return []
    if block.has_contiguous_reduction:
        return _vectorize_reduction(block, schedule.fuse(*reduced), lanes)
    if block.has_conditional_index:
        return []  # TVM would load lane by lane
    if last and last[0] in block.guard_axes:
        partition_loop(schedule, loops[last[0]])  # LLVM vectorises the unguarded iterations
    elif last and extents[last[0]]:
        outer, vector = split_vector_loop(schedule, loops[last[0]], lanes)
        schedule.vectorize(vector)
        if reduced:
            schedule.reorder(*reduced, outer, vector)
    return []


def _vectorize_reduction(block: Block, loop: Any, lanes: int) -> list[Any]:
    """Vectorise the reduction `loop` with one partial result per lane.

    LLVM does not do this itself, because reassociation changes the rounding.
    """
    schedule = block.schedule
    # An index `k // n` repeats each element n times. A vector of over n lanes would need a gather.
    repeats = (
        get_static_extent(node.b) or 0 for node in find_nodes("FloorDiv", *block.load_indices)
    )
    lanes = min([lanes, *(count for count in repeats if count >= 4 and lanes % count == 0)])
    if int(get_extent(schedule, loop)) < 2 * lanes:
        return []
    _, vector = split_vector_loop(schedule, loop, lanes)
    partial = schedule.rfactor(vector, factor_axis=len(block.spatial))
    schedule.vectorize(schedule.get_loops(partial)[-1])
    return [partial]


def schedule_standalone_block(block: Block, processor: Processor) -> None:
    """Parallelise and vectorise a block that stays at the kernel's top level."""
    schedule, loops = block.schedule, block.loops
    axes = block.output_axes
    count = axes[-1] + block.has_contiguous_reduction if axes else 0
    if block.has_conditional_index:  # LLVM can hoist a condition only out of an unfused loop
        count = min(count, axes[0] + 1) if axes else 0
    outer = count_parallel_loops(block.extents[:count])
    for handle in [*vectorize_block(block, loops, processor), block.handle]:
        if outer:
            parallelize_loops(schedule, schedule.get_loops(handle)[:outer], block.cost)


def count_parallel_loops(extents: Sequence[Any]) -> int:
    """Return how many leading `extents` must be fused for at least `_MIN_TASKS` iterations.

    Fusing more loops would add divisions to the index computation.
    """
    totals = itertools.accumulate(map(estimate_extent, extents), operator.mul)
    return next((i + 1 for i, total in enumerate(totals) if total >= _MIN_TASKS), len(extents))


def unroll_loops(schedule: s_tir.Schedule, loops: Sequence[Any]) -> None:
    for loop in loops:
        schedule.unroll(loop)


def unroll_short_loops(schedule: s_tir.Schedule, loops: Sequence[Any]) -> None:
    """Unroll `loops` from the innermost outward, up to a total of `MAX_UNROLL_FACTOR`."""
    copies = 1
    for loop in reversed(loops):
        copies *= int(get_extent(schedule, loop))
        if copies > MAX_UNROLL_FACTOR:
            return
        schedule.unroll(loop)
