"""The CPU rule for Winograd's tile transforms: unrolled, and vectorised along the channels."""

from collections.abc import Sequence
from typing import Any

from tvm import s_tir

from tvmbench.tuned.core.blocks import (
    TILE_TRANSFORM,
    Block,
    find_largest_divisor,
    get_axis_loops,
    get_blocks,
    split_loops,
)
from tvmbench.tuned.core.processor import Processor
from tvmbench.tuned.rules.cpu import cpu_steps
from tvmbench.tuned.rules.cpu.register_tile import tile_nested_product


def schedule_tile_transform(schedule: s_tir.Schedule, processor: Processor) -> bool:
    """Schedule one tile transform, or two with a product between them.

    Two transforms process one row of tiles at a time, so that their intermediates stay in cache.
    """
    blocks = get_blocks(schedule)
    if not any(TILE_TRANSFORM in block.node.annotations for block in blocks):
        return False
    split = next((index for index, block in enumerate(blocks) if block.reduced), -1)
    loops = _schedule_transform(blocks[split + 1 :], processor)
    work = sum(block.cost for block in blocks)
    if split < 0:
        cpu_steps.parallelize_loops(schedule, loops[:-1], work)
        return True
    *input_stages, product = blocks[: split + 1]
    band = cpu_steps.parallelize_loops(schedule, loops[:2], work)
    store_block = schedule.cache_write(product.handle, 0, "global")
    for handle in (store_block, product.handle, input_stages[-1].handle):
        schedule.compute_at(handle, band, preserve_unit_loops=True)
    _schedule_transform(input_stages, processor)
    tile_nested_product(Block(schedule, product.handle), store_block, processor)
    return True


def _schedule_transform(blocks: Sequence[Block], processor: Processor) -> list[Any]:
    """Schedule one transform, and return its loops over images, tiles and vectors, in order."""
    *stages, output = blocks
    schedule, loops = output.schedule, get_axis_loops(output)
    (annotation,) = (b.node.annotations[TILE_TRANSFORM] for b in blocks if b.is_annotated)
    width = find_largest_divisor(int(output.extents[-1]), processor.lanes)
    axes = [int(axis) % len(loops) for axis in annotation["axes"]]
    inner = split_loops(schedule, loops, dict.fromkeys(axes, int(annotation["size"])) | {-1: width})
    if annotation["blocked"]:  # in NCHWc, move the loop over channel blocks inside the tile loops
        loops.insert(3, loops.pop(1))
    schedule.reorder(*loops, *inner)
    inner_loop_nests = [inner]
    for stage in reversed(stages):
        schedule.compute_at(stage.handle, loops[-1], preserve_unit_loops=True)
        inner_loop_nests.append(get_axis_loops(stage)[-3:])
    for *unrolled, vector in inner_loop_nests:
        schedule.vectorize(vector)
        cpu_steps.unroll_loops(schedule, unrolled)
    return loops
