"""The rule for micro-kernels, which are already vectorised: parallelise and fuse the epilogue."""

from tvm import s_tir
from tvm_ffi import structural_equal

from tvmbench.tuned.core.blocks import (
    Block,
    get_axis_loops,
    get_blocks,
    get_extent,
    get_static_extent,
)
from tvmbench.tuned.core.processor import Processor
from tvmbench.tuned.microkernels.code import MICRO_KERNEL
from tvmbench.tuned.rules.cpu import cpu_steps
from tvmbench.tvm_api.tir_reading import get_range_start


def is_micro_kernel(block: Block) -> bool:
    return MICRO_KERNEL in block.node.annotations


def schedule_micro_kernel(schedule: s_tir.Schedule, processor: Processor) -> bool:
    blocks = get_blocks(schedule)
    if not (core := next(filter(is_micro_kernel, blocks), None)):
        return False
    loops, others = core.loops, [block for block in blocks if block is not core]
    if epilogue := _find_epilogue(core, others):
        schedule.reverse_compute_at(epilogue.handle, loops[-1], preserve_unit_loops=True)
        *rest, rows, columns = [None, *get_axis_loops(epilogue)]
        # A vector may span two rows if each load uses both of the last two axes, or neither.
        last = {len(epilogue.extents) - 2, len(epilogue.extents) - 1}
        spans = core.node.writes[0].region
        has_full_rows = rest and int(spans[-1].extent) == int(epilogue.extents[-1])
        can_fuse_rows = (
            has_full_rows
            and get_static_extent(get_extent(schedule, rows))
            and all(len(epilogue.find_axes(*x.indices) & last) in (0, 2) for x in epilogue.loads)
        )
        vector_loop = schedule.fuse(rows, columns) if can_fuse_rows else columns
        _, vector = cpu_steps.split_vector_loop(
            schedule, vector_loop, epilogue.count_lanes(processor)
        )
        schedule.vectorize(vector)
    for block in others:
        if block is not epilogue:
            cpu_steps.schedule_standalone_block(block, processor)
    work = core.iteration_count * int(core.node.annotations[MICRO_KERNEL])
    cpu_steps.parallelize_loops(schedule, loops, work + (epilogue.cost if epilogue else 0))
    return True


def _find_epilogue(core: Block, others: list[Block]) -> Block | None:
    """Return the only block in `others`, if it is an elementwise consumer of `core`."""
    if len(others) != 1 or others[0].reduced or len(core.consumers) != 1:
        return None
    (epilogue,) = others
    if not structural_equal(list(core.buffer.shape), epilogue.extents) or not _has_disjoint_writes(
        core
    ):
        return None
    is_identity = all(
        load.indices[axis].same_as(epilogue.variables[axis])
        for load in epilogue.find_loads(core)
        for axis in epilogue.output_axes
    )
    return epilogue if is_identity else None


def _has_disjoint_writes(core: Block) -> bool:
    """Return whether the instances of the block `core` write disjoint regions.

    The last extent of a region must also be static, and divide that of the output buffer.
    """
    spans = core.node.writes[0].region
    is_disjoint = core.find_axes(*map(get_range_start, spans)) == set(core.output_axes)
    row_length = get_static_extent(core.buffer.shape[-1])
    region_length = get_static_extent(spans[-1].extent)
    return is_disjoint and bool(row_length and region_length and row_length % region_length == 0)
