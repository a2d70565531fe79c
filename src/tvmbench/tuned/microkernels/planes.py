"""Sliding windows over NCHW planes, vectorised along the rows, without a padded copy.

Each input row is loaded once for all the output rows of a tile that read it. Padding and strides
are implemented as shuffles of the loaded vectors.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvmbench.model.tuning_choices import choose
from tvmbench.tuned.core.geometry import WindowAxis
from tvmbench.tuned.core.processor import FLOAT_BYTES, L2_CACHE_BYTES, Processor
from tvmbench.tuned.microkernels import code
from tvmbench.tvm_api.namespaces import tirx

# More rows share more loads, but their accumulators would not fit in 16 registers.
_MAX_TILE_ROWS = 8
# Keeps a tile's unrolled code within the decoded-instruction cache.
_MAX_UNROLLED_TERMS = 200
_PREFETCH_ROWS = 2 * _MAX_TILE_ROWS


@dataclass(frozen=True)
class WindowReduction:
    """A reduction over a window. `fill` is the padding value, and `scale` multiplies the result."""

    name: str
    fill: float
    step: Callable[[Any, Any, Any], Any]
    """Returns the new total, given the previous one (or None), a tap's values and its weight."""
    scale: float = 1


def iter_column_tiles(
    kernel: code.CodeBuilder, columns: WindowAxis, width: int
) -> Iterator[tuple[int, Any]]:
    """Yield each column tile's start and loop offset.

    Tiles that touch no padding share one loop.
    """
    starts = [min(start, columns.count - width) for start in range(0, columns.count, width)]
    inner = [
        start
        for start in starts
        if start % width == 0
        and columns.get_input_index(start, 0) >= 0
        and columns.get_input_index(start + width, columns.window - 1) <= columns.size
    ]
    for start in starts:
        if start not in inner[1:]:
            with kernel.emit_loop(len(inner) if start in inner else 1) as step:
                yield start, step * width


class _Plane:
    def __init__(
        self,
        rows: WindowAxis,
        columns: WindowAxis,
        reduction: WindowReduction,
        processor: Processor,
    ) -> None:
        lanes = processor.lanes
        # If the weights don't fit in registers, process one column of the window at a time.
        self._by_columns = rows.window * columns.window > processor.registers
        self._rows, self._columns, self._reduction = rows, columns, reduction
        self._width = min(lanes, columns.count)
        # Loads and stores have power-of-two sizes. Two overlapping ones cover any other size.
        self._lanes = code.round_down_to_power_of_two(2 * self._width - 1)
        self._load_lanes = code.round_down_to_power_of_two(min(lanes, columns.size))
        max_rows = min(_MAX_TILE_ROWS, _MAX_UNROLLED_TERMS // (rows.window * columns.window))
        balanced_rows = code.balance_tile_size(rows.count, max_rows)
        alternatives = (size for size in (2, 4, 7, 14) if size <= rows.count)
        self._height = choose(
            f"{reduction.name} {rows} {columns}: rows", balanced_rows, alternatives
        )

    def emit(self, kernel: code.CodeBuilder, read: Any, store: Any, weight: Any) -> None:
        """Emit the code for a plane, which `read(row, column, lanes)` and `store(...)` access."""
        with kernel.emit_chunk_loop(self._rows.count, self._height) as top:
            for start, shift in iter_column_tiles(kernel, self._columns, self._width):
                for row, total in enumerate(
                    self._compute_tile(kernel, read, weight, top, start, shift)
                ):
                    self._store(store, top + row, shift + start, total)

    def _compute_tile(
        self, kernel: code.CodeBuilder, read: Any, weight: Any, top: Any, start: int, shift: Any
    ) -> list[Any]:
        axis, totals = self._rows, [None] * self._height
        lines, columns = axis.map_inputs_to_taps(0, self._height), range(self._columns.window)
        passes = [[column] for column in columns] if self._by_columns else [list(columns)]
        for tap_columns, (offset, taps) in itertools.product(passes, lines.items()):
            line = top * axis.stride + offset
            load_vector = functools.cache(
                functools.partial(self._load, kernel, read, line, offset, shift)
            )
            for column in tap_columns:
                values = kernel.bind(self._gather_tap(load_vector, start, column))
                for row, tap in taps:
                    factor = weight and code.broadcast(weight(tap, column), self._lanes)
                    totals[row] = self._reduction.step(totals[row], values, factor)
            for row, _ in taps:
                totals[row] = kernel.bind(totals[row])
        scale = code.broadcast(self._reduction.scale, self._lanes)
        return [total if self._reduction.scale == 1 else total * scale for total in totals]

    def _load(
        self, kernel: code.CodeBuilder, read: Any, line: Any, offset: int, shift: Any, column: int
    ) -> Any:
        axis, fill = self._rows, code.broadcast(self._reduction.fill, self._load_lanes)
        if isinstance(line, int) and not 0 <= line < axis.size:
            return fill
        value = read(line, shift * self._columns.stride + column, self._load_lanes)
        if offset < 0 or (axis.count - self._height) * axis.stride + offset >= axis.size:
            line = code.to_index(line)
            value = tirx.if_then_else(tirx.all(line >= 0, line < axis.size), value, fill)
        return kernel.bind(value)

    def _gather_tap(self, load_vector: Callable[[int], Any], start: int, tap: int) -> Any:
        axis, size = self._columns, self._load_lanes
        columns = [
            axis.get_input_index(start + min(lane, self._width - 1), tap)
            for lane in range(self._lanes)
        ]
        # With a stride, adjacent taps select different lanes of the same loaded vectors.
        base = max(columns[0] - tap * axis.dilation % axis.stride, 0)
        vector_starts = {
            column: min(base + (column - base) // size * size, axis.size - size)
            for column in columns
            if 0 <= column < axis.size
        }
        starts = sorted(set(vector_starts.values()))
        lane_indices = [
            starts.index(vector_starts[c]) * size + c - vector_starts[c]
            if c in vector_starts
            else len(starts) * size
            for c in columns
        ]
        if len(starts) == 1 and lane_indices == list(range(size)):
            return load_vector(starts[0])
        # A shuffle can't have more output lanes than input lanes, so repeat the fill vector.
        fills = [code.broadcast(self._reduction.fill, size)] * max(
            self._lanes // size - len(starts), 1
        )
        return code.shuffle([*map(load_vector, starts), *fills], lane_indices)

    def _store(self, store: Any, row: Any, column: Any, total: Any) -> None:
        size = code.round_down_to_power_of_two(self._width)
        for first in sorted({0, self._width - size}):
            part = (
                total if size == self._lanes else code.shuffle([total], range(first, first + size))
            )
            store(row, column + first, part)


def build_planar_window(
    nchw: Sequence[int],
    window_axes: Sequence[WindowAxis],
    reduction: WindowReduction,
    outputs: int | None,
    processor: Processor,
) -> Any:
    """Build a pooling kernel, or if `outputs` is set, a depthwise convolution.

    `outputs` is the output channel count. The weights are in OIHW layout.
    """
    (batch, channels, *_), (rows, columns) = nchw, window_axes
    planes, lanes = outputs or channels, processor.lanes
    image = code.declare_buffer("image", nchw)
    weights = code.declare_buffer("weights", [planes, 1, rows.window, columns.window])
    result = code.declare_buffer("result", [batch, planes, rows.count, columns.count])
    kernel = code.MicroKernel(reduction.name, [batch, planes])
    n, c = kernel.task_indices
    source = c // (planes // channels)

    def store(h: Any, w: Any, value: Any) -> None:
        kernel.store(result, [n, c, h, w], value)
        # Prefetch in software: a tile has more rows than the hardware prefetcher can track.
        if columns.size > lanes and FLOAT_BYTES * math.prod(nchw) > L2_CACHE_BYTES:
            kernel.prefetch(result, [n, c, h + _PREFETCH_ROWS, w])
            for row, column in itertools.product(range(rows.stride), range(columns.stride)):
                position = (
                    (h + _PREFETCH_ROWS) * rows.stride + row,
                    w * columns.stride + column * lanes,
                )
                kernel.prefetch(image, [n, source, *position])

    _Plane(rows, columns, reduction, processor).emit(
        kernel,
        lambda h, w, size: code.load(image, [n, source, h, w], size),
        store,
        outputs and (lambda r, s: code.load(weights, [c, 0, r, s])),
    )
    work = rows.count * columns.count * rows.window * columns.window
    inputs = [image, weights] if outputs else [image]
    return kernel.build_function(inputs, result, [(n, 1), (c, 1)], work)
