"""Schedule transformations that the CUDA rules share."""

from collections.abc import Sequence
from typing import Any

from tvm import s_tir

from tvmbench.model.tuning_choices import choose
from tvmbench.model.variant import CUDA_THREADS
from tvmbench.tuned.core.blocks import (
    Block,
    can_inline,
    get_blocks,
    get_extent,
    get_kernel_name,
    get_static_extent,
    is_output,
)
from tvmbench.tuned.core.gpu import Gpu
from tvmbench.tvm_api.namespaces import tirx


def choose_threads_per_block(block: Block, gpu: Gpu, default: int) -> int:
    """Return `gpu.threads` if it is set, or else the tuning record's choice, or `default`."""
    name = f"{get_kernel_name(block.schedule)}, {block.node.name_hint}: threads per block"
    counts = [count for count in CUDA_THREADS[1:] if count <= gpu.max_threads]
    return min(gpu.threads or choose(name, default, counts), gpu.max_threads)


def inline_elementwise(schedule: s_tir.Schedule, excluded: Sequence[Any] = ()) -> None:
    """Inline the elementwise blocks not in `excluded`: recomputing is cheaper than a reload."""
    names = {schedule.get(handle).name_hint for handle in excluded}
    for handle in [block.handle for block in get_blocks(schedule)]:
        block = Block(schedule, handle)
        is_excluded = block.reduced or is_output(block) or block.node.name_hint in names
        if not is_excluded and can_inline(block):
            schedule.compute_inline(handle)


def map_producer_axes(consumer: Block, producer: Block) -> list[int] | None:
    """Return, for each non-unit axis of `producer`, the axis of `consumer` that indexes it.

    Return None unless every load has the same variables as indices, with equal extents.
    """
    candidates = set()
    for load in consumer.find_loads(producer):
        written = zip(load.indices, producer.body.indices, strict=True)
        pairs = [
            (read, producer.find_axes(write))
            for read, write in written
            if producer.find_axes(write)
        ]
        if not all(isinstance(read, tirx.Var) and consumer.find_axes(read) for read, _ in pairs):
            return None
        axes = [(*consumer.find_axes(read), *write) for read, write in pairs]
        if any(str(consumer.extents[a]) != str(producer.extents[b]) for a, b in axes):
            return None
        candidates.add(tuple(a for a, _ in axes))
    if len(candidates) != 1 or len(set(axes_read := candidates.pop())) < len(axes_read):
        return None
    return list(axes_read) if set(axes_read) <= set(consumer.spatial) else None


def accumulate_in_registers(core: Block) -> Block:
    """Give the reduction block `core` a local accumulator. Return the block that reads it."""
    schedule, consumers = core.schedule, core.consumers
    if len(consumers) == 1 and not is_output(core) and not (epilogue := consumers[0]).reduced:
        mapped_axes = map_producer_axes(epilogue, core)
        if mapped_axes == epilogue.output_axes and len(epilogue.extents) == len(core.spatial):
            schedule.set_scope(core.handle, 0, "local")
            return epilogue
    return Block(schedule, schedule.cache_write(core.handle, 0, "local"))


def bind_to_grid(
    schedule: s_tir.Schedule, loop: Any, threads: int, tag: str = "threadIdx.x"
) -> Any:
    """Split `loop` into thread blocks of `threads`, and return the loop that is bound to `tag`."""
    extent = get_static_extent(get_extent(schedule, loop))
    blocks, inner = schedule.split(loop, [None, min(threads, extent or threads)])
    schedule.bind(blocks, "blockIdx.x")
    schedule.bind(inner, tag)
    return inner
