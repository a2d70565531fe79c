"""Chooses the size of a register tile with a cost model, and the order of the loops over tiles.

A tile is `rows` by `width` output elements, held in vector accumulators. The vector operand varies
along the width. In a product, the scalar operand varies along the rows and is broadcast.
"""

import itertools
import math
from dataclasses import dataclass

from tvmbench.model.tuning_choices import choose
from tvmbench.tuned.core.blocks import (
    Block,
    estimate_extent,
    find_largest_divisor,
    find_nodes,
    get_kernel_name,
    get_static_extent,
    list_divisors,
)
from tvmbench.tuned.core.processor import FLOAT_BYTES, L2_CACHE_BYTES, Processor
from tvmbench.tuned.rules.cpu.cpu_steps import MAX_UNROLL_FACTOR
from tvmbench.tvm_api.tir_reading import get_buffer

# The cost model counts time in multiply-add issue slots. Two pipelines with a latency of four
# cycles need this many independent accumulators, so a reduction step takes at least this long.
_MIN_ACCUMULATORS = 8
# A load mostly overlaps with the multiply-adds, so it counts as half a slot.
_LOAD_COST = 0.5
# A column beyond the last full tile is computed with scalars, at this fraction of a tile's time.
_REMAINDER_COLUMN_COST = 0.5
# Adjacent rows under a sliding window load mostly the same vectors. The model assumes this size.
_TYPICAL_WINDOW = 3

# In a reduction of at most this many terms the stores dominate, and more rows slow them down.
_MAX_SHALLOW_TERMS = 32
_SHALLOW_REGISTERS = 2 * _MIN_ACCUMULATORS
# A product needs one register for the broadcast scalar.
_BROADCAST_REGISTERS = 1
# If each row loads its own vectors, those loads need most of the registers.
_UNSHARED_REGISTER_FRACTION = 3 / 8
# LLVM unrolls a short window, and keeps the values that its taps share in the other registers.
_WINDOW_REGISTER_FRACTION, _MIN_WINDOW_REGISTERS = 5 / 8, 12

# A typical tile is two vectors wide, and needs `_MIN_EFFICIENT_ROWS` rows to fill the pipelines.
_TYPICAL_VECTORS = 2
_MIN_EFFICIENT_ROWS = _MIN_ACCUMULATORS // _TYPICAL_VECTORS
# One row of this many vectors already fills the pipelines.
_MAX_VECTORS = _MIN_ACCUMULATORS
# `tvmbench tune` measures this many of the sizes with the best estimates.
_TUNING_CANDIDATES = 6


@dataclass(frozen=True)
class Tile:
    """The shape of a register tile: `rows` by `width` output elements."""

    row_axis: int | None
    vector_axis: int
    rows: int
    width: int
    shares_vectors: bool
    """Whether all rows use the same loaded vectors, as in a matrix product."""
    repeats: int
    """The number of adjacent lanes that read one element, as with a channel multiplier."""


@dataclass(frozen=True)
class _CostModel:
    """Estimates the speed of each tile size for the reduction `core`."""

    core: Block
    processor: Processor
    row_count: int
    column_count: int
    shares_vectors: bool
    has_row_window: bool
    """Whether a window slides along the row axis."""

    @property
    def register_budget(self) -> int:
        """The number of registers for the tile's accumulators and shared vectors."""
        core, registers = self.core, self.processor.registers
        if not self.shares_vectors:
            return max(int(registers * _UNSHARED_REGISTER_FRACTION), _MIN_ACCUMULATORS)
        if core.reduction_size <= _MAX_SHALLOW_TERMS:
            return min(registers - _BROADCAST_REGISTERS, _SHALLOW_REGISTERS)
        window = int(core.extents[core.drop_unit_axes(core.reduced)[-1]])
        if self.has_row_window and window <= MAX_UNROLL_FACTOR:
            return max(int(registers * _WINDOW_REGISTER_FRACTION), _MIN_WINDOW_REGISTERS)
        return registers - _BROADCAST_REGISTERS

    def list_row_counts(self) -> list[int]:
        """Return the candidates for `rows`: divisors of `row_count`, unless all are too small."""
        budget = self.register_budget
        typical_limit = budget // _TYPICAL_VECTORS - 1  # reserve a row for the shared vectors
        if (
            self.shares_vectors
            and self.core.intrinsic != "dot"  # this intrinsic needs full tiles
            and find_largest_divisor(self.row_count, typical_limit)
            < min(self.row_count, _MIN_EFFICIENT_ROWS)
        ):
            return list(range(1, min(self.row_count, budget) + 1))
        return list_divisors(self.row_count, budget)

    def estimate_speed(self, rows: int, width: int) -> float:
        """Return the reciprocal of the time per reduction step, or 0 if the tile would spill."""
        lanes = self.core.count_lanes(self.processor)
        accumulator_lanes = get_accumulator_lanes(self.core, width, self.processor)
        vectors = math.ceil(width / min(accumulator_lanes, lanes))
        if (rows + self.shares_vectors) * vectors > self.register_budget:
            return 0
        # LLVM loads a partial vector in parts whose sizes are powers of two.
        row_loads = max(width // lanes + (width % lanes).bit_count(), vectors)
        if self.shares_vectors:
            loads: float = rows + row_loads
        elif self.has_row_window:
            loads = row_loads * ((rows + _TYPICAL_WINDOW - 1) / _TYPICAL_WINDOW)
        else:
            loads = row_loads * rows
        tile_time = max(rows * vectors, _MIN_ACCUMULATORS) + loads * _LOAD_COST
        full_tiles, remainder = divmod(self.column_count, width)
        column_tiles = full_tiles + remainder * _REMAINDER_COLUMN_COST
        return 1 / (tile_time * (math.ceil(self.row_count / rows) * column_tiles))


def choose_tile(core: Block, processor: Processor, in_panels: bool = False) -> Tile:
    """Return the tile with the best estimated speed, or the one that a tuning record selects.

    With `in_panels`, the last two spatial axes are (panel, column), and a tile is one panel wide.
    """
    vector_axis = core.output_axes[-1]
    row_axis, shares_vectors = _choose_row_axis(core, in_panels)
    index_axes = map(core.find_axes, core.load_indices)
    model = _CostModel(
        core,
        processor,
        row_count=1 if row_axis is None else int(core.extents[row_axis]),
        column_count=int(core.extents[vector_axis]),
        shares_vectors=shares_vectors,
        has_row_window=any(row_axis in axes and axes & set(core.reduced) for axes in index_axes),
    )
    widths, repeats = _list_widths(core, core.count_lanes(processor), in_panels)
    sizes = set(itertools.product(model.list_row_counts(), widths))
    speeds = {size: model.estimate_speed(*size) for size in sizes}
    # Of equally fast tiles, prefer the widest. If all tiles spill, prefer the narrowest.
    best, *others = sorted(
        sizes, key=lambda size: (-speeds[size], -size[1] if speeds[size] else size[1])
    )
    alternatives = filter(speeds.get, others[: _TUNING_CANDIDATES - 1])
    rows, width = choose(f"{get_kernel_name(core.schedule)}: tile", best, alternatives)
    return Tile(row_axis, vector_axis, rows, width, shares_vectors, repeats)


def _choose_row_axis(core: Block, in_panels: bool) -> tuple[int | None, bool]:
    """Return the row axis and `Tile.shares_vectors`, preferring an axis for which that is true."""
    *outer_axes, vector_axis = core.output_axes
    candidates = [
        axis
        for axis in outer_axes
        if get_static_extent(core.extents[axis]) and not (in_panels and axis == vector_axis - 1)
    ]
    load_axes = (core.find_axes(*load.indices) for load in core.loads)
    vector_operand_axes = set().union(*(axes for axes in load_axes if vector_axis in axes))
    sharing_axes = [axis for axis in candidates if axis not in vector_operand_axes]
    return max(sharing_axes or candidates, default=None), bool(sharing_axes)


def _list_widths(core: Block, lanes: int, in_panels: bool) -> tuple[list[int], int]:
    """Return the candidates for `Tile.width`, and the value of `Tile.repeats`."""
    vector_axis = core.output_axes[-1]
    extent = int(core.extents[vector_axis])
    divisors = list_divisors(extent, _MAX_VECTORS * lanes)
    widths = [extent] if in_panels else [*divisors, min(lanes, extent)]
    if core.is_annotated:  # an intrinsic needs full vectors
        widths = [width for width in widths if width % lanes == 0] or widths
    # An innermost index of the form `vector_axis // n` repeats each element in n lanes.
    variable = core.variables[vector_axis]
    divisions = find_nodes("FloorDiv", *(load.indices[-1] for load in core.loads if load.indices))
    repeats = max(
        (get_static_extent(node.b) or 1 for node in divisions if node.a.same_as(variable)),
        default=1,
    )
    # Repeating by shuffles is faster only if a row holds full vectors of distinct elements.
    shuffle_widths = [width for width in widths if width % (repeats * lanes) == 0]
    return (shuffle_widths, repeats) if repeats > 1 and shuffle_widths else (widths, 1)


def get_accumulator_lanes(core: Block, width: int, processor: Processor) -> int:
    """Return the lane count of each accumulator in a row of `width` elements.

    LLVM keeps a vector in registers across loop iterations only if its lane count is a power of
    two. A fully unrolled reduction has no loop, and so no such limit.
    """
    is_unrolled = core.reduction_size <= MAX_UNROLL_FACTOR and not core.is_annotated
    return width if is_unrolled else math.gcd(width, core.count_lanes(processor))


def choose_streamed_axes(core: Block, tile: Tile) -> set[int]:
    """Return the axes to iterate innermost: those that index only the streamed operand.

    Consecutive tiles then reuse the same slice of the other operand from cache. By default the
    scalar operand is streamed, because a tile reads less of it. The vector operand is streamed if
    the scalar operand is larger and exceeds the L2 cache.
    """
    operands: dict[bool, tuple[set[int], int]] = {True: (set(), 0), False: (set(), 0)}
    for load in core.loads:
        axes = core.find_axes(*load.indices)
        size = math.prod(map(estimate_extent, get_buffer(load).shape)) * FLOAT_BYTES
        operands[tile.vector_axis in axes] = axes, size
    (vector_axes, vector_bytes), (scalar_axes, scalar_bytes) = operands[True], operands[False]
    batch_axes = vector_axes & scalar_axes & set(core.spatial)
    batch_size = math.prod(estimate_extent(core.extents[axis]) for axis in batch_axes)
    exceeds_cache = scalar_bytes / batch_size > L2_CACHE_BYTES and scalar_bytes > vector_bytes
    name, default = get_kernel_name(core.schedule), "vectors" if exceeds_cache else "scalars"
    streamed = choose(f"{name}: streamed", default, ["vectors", "scalars"])
    return vector_axes - scalar_axes if streamed == "vectors" else scalar_axes - vector_axes
