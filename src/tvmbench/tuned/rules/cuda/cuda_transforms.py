"""The CUDA rule for Winograd's transforms: one thread per channel of a tile, fully unrolled."""

from tvm import s_tir

from tvmbench.model.tuning_choices import choose
from tvmbench.tuned.core.blocks import (
    TILE_TRANSFORM,
    get_axis_loops,
    get_blocks,
    get_kernel_name,
    split_loops,
)
from tvmbench.tuned.core.gpu import Gpu
from tvmbench.tuned.rules.cuda import cuda_steps

# Each thread holds two tiles, so a larger thread block would run out of registers.
_THREADS = 128


def schedule_tile_transform(schedule: s_tir.Schedule, gpu: Gpu) -> bool:
    blocks = get_blocks(schedule)
    annotated = [index for index, b in enumerate(blocks) if TILE_TRANSFORM in b.node.annotations]
    if not annotated:
        return False
    annotation = blocks[annotated[0]].node.annotations[TILE_TRANSFORM]
    cuda_steps.inline_elementwise(schedule, [block.handle for block in blocks[: annotated[0] + 1]])
    *stages, output = get_blocks(schedule)
    loops = output.loops
    inner = split_loops(
        schedule, loops, {int(axis): int(annotation["size"]) for axis in annotation["axes"]}
    )
    schedule.reorder(*loops, *inner)
    threads = choose(f"{get_kernel_name(schedule)}: threads per block", _THREADS, (64, 256))
    thread = cuda_steps.bind_to_grid(schedule, schedule.fuse(*loops), min(threads, gpu.max_threads))
    for stage in reversed(stages):
        schedule.compute_at(stage.handle, thread, preserve_unit_loops=True)
        inner += get_axis_loops(stage)[-3:-1]
    for stage in stages:
        schedule.set_scope(stage.handle, 0, "local")
    for loop in inner:
        schedule.unroll(loop)
    return True
