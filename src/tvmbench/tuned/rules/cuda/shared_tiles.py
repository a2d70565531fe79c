"""The CUDA rule for convolutions and products: operands in shared memory, sums in registers."""

from typing import Any

from tvm import s_tir

from tvmbench.model.tuning_choices import choose
from tvmbench.tuned.core.blocks import (
    Block,
    get_axis_loops,
    get_blocks,
    get_extent,
    get_kernel_name,
    get_static_extent,
)
from tvmbench.tuned.core.gpu import Gpu
from tvmbench.tuned.microkernels import cuda_intrinsics
from tvmbench.tuned.microkernels.tensor_intrinsic import DOT_DEPTH
from tvmbench.tuned.rules.cuda import cuda_steps
from tvmbench.tuned.rules.cuda.cuda_rows import schedule_block_by_block
from tvmbench.tuned.rules.cuda.tile_plans import AxisSplit, TilePlan, choose_plan
from tvmbench.tvm_api.tir_building import annotate_loop
from tvmbench.tvm_api.tir_reading import get_buffer


def schedule_shared_tiles(schedule: s_tir.Schedule, gpu: Gpu) -> str | None:
    """Tile a kernel's one reduction, and return the plan's name, or None if no plan applies."""
    cores = [block for block in get_blocks(schedule) if block.reduced]
    if len(cores) != 1 or not (plan := choose_plan(core := cores[0], gpu)):
        return None
    uses_dp4a = core.intrinsic == "dot"
    # The input of `dp4a` is repacked by a separate launch, and then loaded as 32-bit words.
    repacking_blocks = list(schedule.get_producers(core.handle)) if uses_dp4a else []
    caches = [
        schedule.cache_read(core.handle, _get_read_index(core, n), "shared") for n in plan.staged
    ]
    cuda_steps.inline_elementwise(schedule, [*repacking_blocks, *caches])
    epilogue = cuda_steps.accumulate_in_registers(core := Block(schedule, core.handle))
    scheduled_names = {
        schedule.get(handle).name_hint for handle in (*caches, core.handle, epilogue.handle)
    }
    others = [
        block for block in get_blocks(schedule) if block.node.name_hint not in scheduled_names
    ]

    thread = _bind_tile_loops(epilogue, plan)
    schedule.compute_at(core.handle, thread, preserve_unit_loops=True)
    loops = get_axis_loops(core)
    chunk_loops, inner_loops = zip(
        *(schedule.split(loops[axis], [None, plan.chunks[axis]]) for axis in core.reduced),
        strict=True,
    )
    pixels = [loops[axis] for axis in core.spatial]
    innermost = inner_loops[-1:] if uses_dp4a else ()
    schedule.reorder(
        *chunk_loops, *inner_loops[: len(inner_loops) - len(innermost)], *pixels, *innermost
    )
    for cache in caches:
        schedule.compute_at(cache, chunk_loops[-1], preserve_unit_loops=True)
        _schedule_cooperative_fetch(
            Block(schedule, cache), plan.threads, DOT_DEPTH if uses_dp4a else 1
        )
    schedule.decompose_reduction(core.handle, chunk_loops[0])
    if max_unroll_steps := choose(f"{get_kernel_name(schedule)}: unrolled steps", 512, (0, 2048)):
        annotate_loop(schedule, thread, "pragma_auto_unroll_max_step", max_unroll_steps)
    schedule_block_by_block(others, gpu)
    if uses_dp4a:
        cuda_intrinsics.use_dp4a(Block(schedule, core.handle), innermost[0])
    return plan.rule


def _get_read_index(core: Block, load: int) -> int:
    """Return the index in the block's reads of the buffer that `core.loads[load]` reads."""
    buffer = get_buffer(core.loads[load])
    return [get_buffer(region).same_as(buffer) for region in core.node.reads].index(True)


def _bind_tile_loops(epilogue: Block, plan: TilePlan) -> Any:
    schedule = epilogue.schedule
    parts = [
        schedule.split(loop, [None, *plan.splits.get(axis, AxisSplit())])
        for axis, loop in enumerate(epilogue.loops)
    ]
    levels = list(zip(*parts, strict=True))
    schedule.reorder(*(loop for level in levels for loop in level))
    for level, tag in zip(levels, ("blockIdx.x", "vthread.x", "threadIdx.x"), strict=False):
        schedule.bind(bound := schedule.fuse(*level), tag)
    return bound


def _schedule_cooperative_fetch(cache: Block, threads: int, vector: int) -> None:
    schedule, loops = cache.schedule, get_axis_loops(cache)
    extents = [get_static_extent(get_extent(schedule, loop)) for loop in loops]
    if not all(extents):  # the region's size varies between tiles, so read global memory directly
        schedule.compute_inline(cache.handle)
        return
    if vector > 1 and extents[-1] == vector:
        schedule.vectorize(loops.pop())
    schedule.bind(schedule.split(schedule.fuse(*loops), [None, threads])[1], "threadIdx.x")
