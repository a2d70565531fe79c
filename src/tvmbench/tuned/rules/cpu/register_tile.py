"""The CPU rule for convolutions, pools and matrix products: accumulate a tile in registers.

The core is the kernel's reduction block. The epilogue is the elementwise block after the core.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from tvm import s_tir

from tvmbench.tuned.core.blocks import (
    Block,
    get_axis_loops,
    get_blocks,
    get_extent,
    get_static_extent,
    is_output,
)
from tvmbench.tuned.core.processor import FLOAT_BYTES, L2_CACHE_BYTES, Processor
from tvmbench.tuned.microkernels import cpu_intrinsics
from tvmbench.tuned.microkernels.tensor_intrinsic import DOT_DEPTH, Operand, describe_operands
from tvmbench.tuned.rules.cpu import cpu_steps
from tvmbench.tuned.rules.cpu.tile_size import (
    Tile,
    choose_streamed_axes,
    choose_tile,
    get_accumulator_lanes,
)
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import tirx
from tvmbench.tvm_api.tir_reading import get_buffer, make_bounded_analyzer

# With this many terms in each sum, the scalar stores of a partial tile are negligible.
_MIN_DEEP_REDUCTION = 256


def schedule_register_tile(schedule: s_tir.Schedule, processor: Processor) -> bool:
    """Schedule a kernel that has one reduction, with optional producers and an epilogue."""
    blocks = get_blocks(schedule)
    reductions = [index for index, block in enumerate(blocks) if block.reduced]
    if len(reductions) != 1:
        return False
    producers, (core, *epilogue) = blocks[: reductions[0]], blocks[reductions[0] :]
    axes = core.output_axes
    is_contiguous = core.has_contiguous_reduction and not core.is_annotated
    if not axes or is_contiguous or not _is_elementwise_epilogue(core, epilogue):
        return False
    if not all(get_static_extent(core.extents[axis]) for axis in [axes[-1], *core.reduced]):
        return False

    tile = choose_tile(
        core, processor, bool(epilogue) and len(epilogue[0].extents) < len(core.spatial)
    )
    if get_accumulator_lanes(core, tile.width, processor) == 1 and not core.is_annotated:
        return False  # for an odd width, scalar accumulators are slower than a vector in memory
    per_plane = _schedule_producers(core, producers, tile, processor)
    output = epilogue[0].handle if epilogue else schedule.cache_write(core.handle, 0, "global")
    outer, inner, peeled = _tile_output(Block(schedule, core.handle), output, tile)

    unpeeled = list(itertools.takewhile(lambda loop: not any(map(loop.same_as, peeled)), outer))
    parallel_count = cpu_steps.count_parallel_loops(
        [get_extent(schedule, loop) for loop in unpeeled]
    )
    if leading := unpeeled[: min(per_plane.values(), default=parallel_count)]:
        plane = cpu_steps.parallelize_loops(
            schedule, leading, core.cost + sum(b.cost for b in epilogue)
        )
        for producer in per_plane:
            schedule.compute_at(producer.handle, plane, preserve_unit_loops=True)
            _schedule_producer(core, producer, get_axis_loops(producer), tile, processor)
    _schedule_accumulation(core, tile, inner, processor)
    return True


def tile_nested_product(core: Block, output: Any, processor: Processor) -> None:
    """Tile `core`, which another rule has moved into a loop. `output` stores its result."""
    tile = choose_tile(core, processor)
    _, inner, _ = _tile_output(core, output, tile)
    _schedule_accumulation(core, tile, inner, processor)


def _schedule_accumulation(
    core: Block, tile: Tile, stores: Sequence[Any], processor: Processor
) -> None:
    schedule = core.schedule
    loops = get_axis_loops(core)
    reduced = [loops[axis] for axis in core.reduced]
    accumulators = [loops[axis] for axis in (tile.row_axis, tile.vector_axis) if axis is not None]
    unit_loops = [
        loops[axis] for axis in core.spatial if axis not in (tile.row_axis, tile.vector_axis)
    ]
    schedule.reorder(*unit_loops, *reduced, *accumulators)
    accumulator_lanes = get_accumulator_lanes(core, tile.width, processor)
    _unroll_and_vectorize(schedule, stores, accumulator_lanes)
    if intrinsic := _select_tensorizer(core, tile, processor):
        init_block = schedule.decompose_reduction(core.handle, reduced[0])
        _unroll_and_vectorize(
            schedule, schedule.get_loops(init_block)[-len(accumulators) :], accumulator_lanes
        )
        intrinsic(reduced, accumulators)
        return
    if tile.repeats == 1:
        _unroll_and_vectorize(schedule, accumulators, accumulator_lanes)
    else:  # TVM would load lane by lane; LLVM vectorises this loop with shuffles
        schedule.unroll(schedule.split(accumulators[-1], [None, tile.repeats])[1])
    schedule.decompose_reduction(core.handle, reduced[0])
    if not tile.shares_vectors and tile.repeats == 1:
        cpu_steps.unroll_short_loops(schedule, reduced)


def _select_tensorizer(core: Block, tile: Tile, processor: Processor) -> Any:
    """Return a function that tensorizes the update, if `core` is annotated and has full vectors."""
    schedule, kind = core.schedule, core.intrinsic
    depth, lanes = int(core.extents[core.reduced[-1]]), processor.lanes
    axes = {"k": core.reduced[-1], "column": tile.vector_axis}

    def tensorize_dot(reduced: Sequence[Any], accumulators: Sequence[Any]) -> None:
        outer, vector = schedule.split(accumulators[-1], [None, lanes])
        schedule.reorder(*accumulators[:-1], outer, vector, reduced[-1])
        cpu_steps.unroll_loops(schedule, [*accumulators[:-1], outer])
        name = cpu_intrinsics.register_dot(describe_operands(core, axes), processor)
        schedule.tensorize(vector, name, preserve_unit_iters=False)

    def tensorize_outer_product(reduced: Sequence[Any], _: object) -> None:
        operands = describe_operands(core, {**axes, "row": tile.row_axis or 0})
        loops = {"k": depth, "row": tile.rows, "column": tile.width}
        name = cpu_intrinsics.register_outer_product(
            loops, operands, lanes, _plan_prefetch(core, tile, operands[1])
        )
        schedule.tensorize(reduced[-1], name, preserve_unit_iters=False)

    def tensorize_multiply_add(_: object, accumulators: Sequence[Any]) -> None:
        outer, vector = schedule.split(accumulators[-1], [None, lanes])
        cpu_steps.unroll_loops(schedule, [*accumulators[:-1], outer])
        name = cpu_intrinsics.register_multiply_add(
            describe_operands(core, {"column": tile.vector_axis}), lanes
        )
        # `tensorize` rejects a predicated block, so move the predicate to an enclosing block.
        schedule.blockize(vector, preserve_unit_iters=False)
        schedule.tensorize(vector, name, preserve_unit_iters=False)

    if tile.width % lanes or int(core.extents[tile.vector_axis]) % tile.width:
        return None
    has_full_tiles = tile.rows > 1 and int(core.extents[tile.row_axis or 0]) % tile.rows == 0
    if kind == "outer_product" and tile.shares_vectors and tile.rows > 1 and depth > 1:
        return tensorize_outer_product if has_full_tiles else tensorize_multiply_add
    return tensorize_dot if kind == "dot" else None


def _plan_prefetch(
    core: Block, tile: Tile, scalars: Operand
) -> cpu_intrinsics.PrefetchOffset | None:
    """Locate the next panel to prefetch, or return None if the vector operand fits in cache."""
    first, second = ([int(n) for n in get_buffer(load).shape] for load in core.loads)
    if FLOAT_BYTES * math.prod(second) <= L2_CACHE_BYTES:
        return None
    next_offset = (core.reduction_size, 0) if second[-1] == tile.width else (0, tile.width)
    row = sum(n * math.prod(first[d + 1 :]) for d, n in enumerate(scalars.get_indices(row=1, k=0)))
    shared = core.iteration_count // math.prod(second) > tile.rows
    return cpu_intrinsics.PrefetchOffset(*next_offset, shared, row * tile.rows)


def _unroll_and_vectorize(schedule: s_tir.Schedule, loops: Sequence[Any], lanes: int) -> None:
    outer, vector = schedule.split(loops[-1], [None, lanes])
    schedule.vectorize(vector)
    cpu_steps.unroll_loops(schedule, [*loops[:-1], outer])


def _is_elementwise_epilogue(core: Block, epilogue: Sequence[Block]) -> bool:
    """Return whether `epilogue` is empty or one elementwise consumer of `core`.

    That block may also merge the core's last two axes, and crop padding that an intrinsic needed.
    """
    if not epilogue:
        return True
    last, *more = epilogue
    loads, axes = last.find_loads(core), core.spatial
    merges_axes = len(last.extents) == len(axes) - 1
    if more or is_output(core) or not loads or not (merges_axes or len(last.extents) == len(axes)):
        return False
    variables, preserved_axes = last.variables, axes[:-2] if merges_axes else axes
    sizes = [
        (get_static_extent(last.extents[axis]), get_static_extent(core.extents[axis]))
        for axis in preserved_axes
    ]
    if not all(
        epilogue_extent == core_extent or (epilogue_extent and core_extent and core.is_annotated)
        for epilogue_extent, core_extent in sizes
    ):
        return False

    def is_identity_load(load: Any) -> bool:
        if merges_axes:
            flat_index = load.indices[-2] * core.extents[axes[-1]] + load.indices[-1]
            analyzer = make_bounded_analyzer(variables[-1], last.node.iter_vars[-1].dom)
            if not analyzer.can_prove_equal(flat_index, variables[-1]):
                return False
        return all(
            load.indices[axis].same_as(variables[axis])
            for axis in core.drop_unit_axes(preserved_axes)
        )

    return all(map(is_identity_load, loads))


def _tile_output(core: Block, output: Any, tile: Tile) -> tuple[list[Any], list[Any], list[Any]]:
    """Split the loops of `output` into tiles, and compute `core` once per tile.

    Return the loops over tiles, the loops within a tile, and the loops over tiles that are peeled.
    """
    schedule = core.schedule
    loops, inner, peeled = dict(enumerate(get_axis_loops(Block(schedule, output)))), [], []
    last = min(tile.vector_axis, len(loops) - 1)
    for axis, size in ((tile.row_axis, tile.rows), (last, tile.width)):
        if axis is not None:
            remainder = int(get_extent(schedule, loops[axis])) % size
            loops[axis], loop = schedule.split(loops[axis], [None, size])
            inner.append(loop)
            cropped = (
                axis != tile.row_axis
                and last < tile.vector_axis
                and core.reduction_size >= _MIN_DEEP_REDUCTION
            )
            if (remainder and not cropped) or (axis != last and axis in core.guard_axes):
                peeled.append(loops[axis])
    streamed = choose_streamed_axes(core, tile) if tile.shares_vectors else set()

    def get_sort_key(axis: int) -> tuple[bool, bool]:
        """Put peeled loops innermost, because only the loops outside them can be parallel."""
        is_peeled = tile.shares_vectors and any(map(loops[axis].same_as, peeled))
        return is_peeled, (tile.vector_axis if axis == last else axis) in streamed

    order = sorted(loops, key=get_sort_key)
    outer = [loops[axis] for axis in order]
    schedule.reorder(*outer, *inner)
    schedule.compute_at(core.handle, outer[-1], preserve_unit_loops=True)
    for loop in peeled:
        cpu_steps.partition_loop(schedule, loop)
    return outer, inner, peeled


def _schedule_producers(
    core: Block, producers: Sequence[Block], tile: Tile, processor: Processor
) -> dict[Block, int]:
    """Schedule `producers`, except those that the caller computes per plane for cache locality.

    A plane is the slice of a producer's output at fixed values of the leading axes of `core`.
    Return a map from each unscheduled producer to the number of those leading axes.
    """
    schedule, per_plane = core.schedule, {}
    for producer in producers:
        loads = core.find_loads(producer)
        private = len(loads) == len(producer.consumers) == 1 and not is_output(producer)
        guards, movable = producer.guard_axes, not (tile.shares_vectors or core.is_annotated)
        if not private:
            cpu_steps.schedule_standalone_block(producer, processor)
        elif movable and tile.repeats == 1 and guards and max(guards) < tile.vector_axis:
            schedule.compute_inline(producer.handle)  # the guard is evaluated once per vector
        elif movable and (leading := _count_plane_axes(core, loads[0], tile)):
            per_plane[producer] = leading
        else:
            loops = producer.loops
            _schedule_producer(core, producer, loops, tile, processor)
            outside = min([len(loops) - 2, *producer.output_axes[-1:]])
            if count := cpu_steps.count_parallel_loops(producer.extents[: max(outside, 0)]):
                cpu_steps.parallelize_loops(schedule, loops[:count], producer.cost)
    return per_plane


def _count_plane_axes(core: Block, load: Any, tile: Tile) -> int:
    """Count the leading dimensions of `load` that are each indexed by one core axis only."""
    leading = 0
    for axis, index in enumerate(load.indices[: tile.row_axis or 0]):
        if core.find_axes(index) != set(core.drop_unit_axes([axis])):
            break
        leading += 1
    return leading if core.drop_unit_axes(range(leading)) else 0


def _schedule_producer(
    core: Block, producer: Block, loops: Sequence[Any], tile: Tile, processor: Processor
) -> None:
    """Vectorise `producer`, and lay out its result so that the core's vectors are contiguous."""
    schedule = core.schedule
    stride = core.get_stride(core.find_loads(producer)[0].indices[-1], tile.vector_axis) or 1
    contiguous_axes = set().union(*map(producer.find_contiguous_axes, producer.loads))
    if get_static_extent(producer.extents[-1]) == DOT_DEPTH and contiguous_axes == {len(loops) - 2}:
        schedule.unroll(loops[-1])  # as in NCHW4c: LLVM interleaves full vectors of each channel
        cpu_steps.partition_loop(schedule, loops[-2])
        return
    if stride <= 1 or not get_static_extent(producer.extents[-1]):
        cpu_steps.vectorize_block(producer, loops, processor)
        return
    by_phase = tirx.IndexMap.from_func(
        lambda *i: (*i[:-1], i[-1] % stride, i[-1] // stride),
        ndim=len(loops),
        index_dtype=compat.get_dtype(producer.extents[-1]),
    )
    schedule.transform_layout(
        producer.handle, ("write", 0), by_phase, assume_injective_transform=True
    )
    outer, phase = schedule.split(loops[-1], [None, stride])
    schedule.unroll(phase)
    cpu_steps.partition_loop(schedule, outer)
