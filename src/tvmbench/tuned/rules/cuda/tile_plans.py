"""Chooses how to tile a convolution or a matrix product over thread blocks and threads."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tvm_ffi

from tvmbench.model.tuning_choices import choose
from tvmbench.tuned.core.blocks import (
    Block,
    find_largest_divisor,
    find_nodes,
    get_kernel_name,
    get_static_extent,
)
from tvmbench.tuned.core.gpu import WARP_SIZE, Gpu
from tvmbench.tuned.core.processor import FLOAT_BYTES
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.tir_reading import get_buffer

_MAX_DEPTHWISE_TAPS = 81
_MIN_PRODUCT_EXTENT = 4
# A large GPU has about this many multiprocessors, and each needs a thread block.
_MIN_THREAD_BLOCKS = 128


class AxisSplit(NamedTuple):
    """How a thread block splits one axis: virtual threads, threads, and elements per thread."""

    virtual: int = 1
    threads: int = 1
    inner: int = 1


@dataclass(frozen=True)
class TilePlan:
    """The tiling of a reduction over thread blocks, threads and shared memory."""

    rule: str
    splits: Mapping[int, AxisSplit]
    """The split of each spatial axis."""
    chunks: Mapping[int, int]
    """The extent of each reduction axis that is fetched per step."""
    staged: Sequence[int]
    """The indices of the loads that are staged in shared memory."""

    @property
    def threads(self) -> int:
        return math.prod(split.threads for split in self.splits.values())

    def get_tile_extent(self, axis: int) -> int:
        return self.chunks.get(axis) or math.prod(self.splits.get(axis, ()))


def choose_plan(core: Block, gpu: Gpu) -> TilePlan | None:
    """Return a tiling of `core` within the limits of `gpu`, or None if there is none."""
    if (
        len(core.loads) != 2
        or not all(map(get_static_extent, core.extents))
        or core.has_conditional_index
    ):
        return None
    buffers = list(map(get_buffer, core.loads))
    if buffers[0].same_as(buffers[1]):
        return None
    plans = (
        _generate_depthwise_plans(core, gpu)
        if _is_depthwise(core) and core.intrinsic != "dot"
        else _generate_product_plans(core)
    )
    fitting = (
        _fit_shared_memory(core, plan, gpu) for plan in plans if plan.threads <= gpu.max_threads
    )
    options = {_format_plan(plan): plan for plan in fitting if plan}
    if not options:
        return None
    return options[choose(f"{get_kernel_name(core.schedule)}: tile", next(iter(options)), options)]


def _format_plan(plan: TilePlan) -> str:
    splits = ("x".join(map(str, split)) for _, split in sorted(plan.splits.items()))
    return f"{' '.join(splits)} by {'x'.join(map(str, plan.chunks.values()))}"


def _find_spatial_axes(core: Block, load: Any) -> set[int]:
    return core.find_axes(*load.indices) & set(core.spatial)


def _count_repeats(core: Block, load: Any, axis: int) -> int:
    """Count the consecutive steps along `axis` at which `load` reads the same element.

    In a grouped convolution, that is the number of output channels per group.
    """
    divisions = find_nodes("FloorDiv", *load.indices)
    repeat_counts = [
        get_static_extent(n.b) or 1 for n in divisions if core.find_axes(n.a) == {axis}
    ]
    return 1 if _has_constant_stride(core, load, axis) else min(repeat_counts, default=1)


def _has_constant_stride(core: Block, load: Any, axis: int) -> bool:
    return any(axis in core.find_axes(i) and core.get_stride(i, axis) for i in load.indices)


def _find_channel_axes(core: Block) -> list[int]:
    """Return the spatial axes along which the second operand has a constant stride."""
    return [axis for axis in core.spatial if _has_constant_stride(core, core.loads[1], axis)]


def _is_depthwise(core: Block) -> bool:
    data, channels = core.loads[0], _find_channel_axes(core)
    has_window = any(
        core.find_axes(index) & set(core.spatial) and core.find_axes(index) & set(core.reduced)
        for index in data.indices
    )
    is_per_channel = len(channels) == 1 and channels[0] in _find_spatial_axes(core, data)
    return (
        has_window
        and is_per_channel
        and core.reduction_size <= _MAX_DEPTHWISE_TAPS
        and _count_repeats(core, data, channels[0]) < 4
    )


def _choose_factor(extent: int, limit: int) -> int:
    """Return the largest divisor of `extent` up to `limit`.

    If it is less than half of `min(extent, limit)`, return `limit`, so the last tile is partial.
    """
    best = find_largest_divisor(extent, limit)
    return best if 2 * best >= min(extent, limit) else limit


def _split_axes(
    extents: Mapping[int, int], budget: AxisSplit, exact: Sequence[int] = ()
) -> dict[int, AxisSplit]:
    """Distribute `budget` over `extents`, innermost axis first. Axes in `exact` divide evenly."""
    splits = {}
    for axis, extent in sorted(extents.items(), reverse=True):
        factors = {}
        for level in ("threads", "inner", "virtual"):
            limit = getattr(budget, level)
            factors[level] = (
                find_largest_divisor(extent, limit)
                if axis in exact
                else _choose_factor(extent, limit)
            )
            extent = -(-extent // factors[level])
        splits[axis] = AxisSplit(**factors)
        budget = AxisSplit(
            *(available // used for available, used in zip(budget, splits[axis], strict=True))
        )
    return splits


def _get_extents(core: Block, axes: Sequence[int]) -> dict[int, int]:
    return {axis: int(core.extents[axis]) for axis in axes}


def _generate_depthwise_plans(core: Block, gpu: Gpu) -> Iterator[TilePlan]:
    (channel,), taps = _find_channel_axes(core), _get_extents(core, core.reduced)
    pixels = [axis for axis in core.output_axes if axis != channel][-2:]
    channels, repeats = int(core.extents[channel]), _count_repeats(core, core.loads[0], channel)
    if channel == core.output_axes[-1]:
        # Adjacent threads read adjacent channels, so the input needs no copy in shared memory.
        filter_bytes = (
            math.prod(map(int, get_buffer(core.loads[1]).shape)) * FLOAT_BYTES // channels
        )
        limit = min(gpu.max_threads, gpu.shared_bytes * 3 // 4 // max(filter_bytes, 1))
        threads = _choose_factor(channels, max(limit // WARP_SIZE * WARP_SIZE, 1))
        for side in (2, 1, 4):
            splits = _split_axes(_get_extents(core, pixels[:1]), AxisSplit(1, 1, side))
            splits |= _split_axes(
                _get_extents(core, pixels[1:]), AxisSplit(1, max(4 * WARP_SIZE // threads, 1), side)
            )
            yield TilePlan(
                "depthwise_nhwc", {**splits, channel: AxisSplit(1, threads, 1)}, taps, [1]
            )
        return
    for virtual, inner, rows in ((2, 2, 4), (1, 2, 8), (2, 4, 4), (1, 1, 8), (2, 1, 8), (1, 4, 2)):
        splits = _split_axes(_get_extents(core, pixels[-1:]), AxisSplit(virtual, WARP_SIZE, 1))
        splits |= _split_axes(_get_extents(core, pixels[:-1]), AxisSplit(virtual, rows, inner))
        # If an image needs fewer than four warps, a thread block covers several channels.
        channel_threads = max(
            4 * WARP_SIZE // math.prod(split.threads for split in splits.values()), 1
        )
        budget = AxisSplit(virtual if channel_threads > 1 else 1, channel_threads, 1)
        splits |= _split_axes({channel: repeats if repeats > 1 else channels}, budget, [channel])
        yield TilePlan("depthwise_nchw", splits, taps, [0, 1])


def _generate_product_plans(core: Block) -> Iterator[TilePlan]:
    """Yield the plans for a product, the default first.

    Each operand is fetched once for all the outputs that differ only in the other operand's axes.
    """
    sides = []
    for load, other in (core.loads, core.loads[::-1]):
        load_axes, other_axes = _find_spatial_axes(core, load), _find_spatial_axes(core, other)
        repeats = {axis: _count_repeats(core, other, axis) for axis in load_axes & other_axes}
        extents = _get_extents(core, sorted(load_axes - other_axes))
        extents |= {axis: count for axis, count in repeats.items() if count > 1}
        # The intrinsic needs full tiles along every axis.
        sides.append((extents, core.spatial if core.intrinsic == "dot" else list(repeats)))
    if min(math.prod(extents.values()) for extents, _ in sides) < _MIN_PRODUCT_EXTENT:
        return
    chunks = _get_extents(core, core.reduced)
    deepest = max(chunks, key=chunks.__getitem__)
    rest = core.reduction_size // chunks[deepest]
    chunks[deepest] = find_largest_divisor(chunks[deepest], max(16 // rest, 8))

    def make_plan(budget: AxisSplit) -> TilePlan:
        splits = {
            a: split
            for side, exact in sides
            for a, split in _split_axes(side, budget, exact).items()
        }
        return TilePlan("product", splits, chunks, [0, 1])

    def has_too_few_blocks(plan: TilePlan) -> bool:
        counts = (
            -(-int(core.extents[axis]) // plan.get_tile_extent(axis)) for axis in core.spatial
        )
        return math.prod(counts) < _MIN_THREAD_BLOCKS

    budgets = (
        AxisSplit(2, 16, 2),
        AxisSplit(2, 16, 1),
        AxisSplit(2, 8, 2),
        AxisSplit(1, 16, 1),
        AxisSplit(2, 16, 4),
    )
    plans = list(map(make_plan, budgets))
    first = next(
        (candidate for candidate in plans[:-1] if not has_too_few_blocks(candidate)), plans[-2]
    )
    yield from (first, *plans)


def _count_shared_bytes(core: Block, plan: TilePlan) -> int:
    def get_span(index: Any) -> int:
        offsets = (
            abs(core.get_stride(index, a) or 1) * (plan.get_tile_extent(a) - 1)
            for a in core.find_axes(index)
        )
        return 1 + sum(offsets)

    loads = [core.loads[index] for index in plan.staged]
    bits = (tvm_ffi.dtype(compat.get_dtype(get_buffer(load))).bits for load in loads)
    sizes = (math.prod(map(get_span, load.indices)) for load in loads)
    return sum(max(int(b), 8) // 8 * size for b, size in zip(bits, sizes, strict=True))


def _fit_shared_memory(core: Block, plan: TilePlan, gpu: Gpu) -> TilePlan | None:
    """Shrink the reduction chunks, outer axes first, until the plan fits in shared memory."""
    for axis in core.reduced:
        while (
            _count_shared_bytes(core, plan) > gpu.shared_bytes and (chunk := plan.chunks[axis]) > 1
        ):
            smaller = find_largest_divisor(int(core.extents[axis]), chunk - 1)
            plan = replace(plan, chunks={**plan.chunks, axis: smaller})
    return plan if _count_shared_bytes(core, plan) <= gpu.shared_bytes else None
