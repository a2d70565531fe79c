"""Converts an image between NCHW and a layout whose channels are contiguous."""

import math
from collections.abc import Sequence
from typing import Any

from tvmbench.tuned.core.blocks import MOVE_COST
from tvmbench.tuned.core.layouts import Layout
from tvmbench.tuned.microkernels import code
from tvmbench.tvm_api.namespaces import tirx


def _transpose_vectors(kernel: code.CodeBuilder, rows: list[Any]) -> list[Any]:
    """Transpose the square matrix `rows` with two-register shuffles.

    The first step swaps the off-diagonal halves, the second the quarters, and so on.
    """
    size = len(rows)
    for step in (2**power for power in reversed(range(size.bit_length() - 1))):
        low = [lane + size - step if lane & step else lane for lane in range(size)]
        for first in (row for row in range(size) if not row & step):
            pair = rows[first], rows[first + step]
            rows[first] = kernel.bind(code.shuffle(pair, low))
            rows[first + step] = kernel.bind(code.shuffle(pair, [lane + step for lane in low]))
    return rows


def build_layout_transpose(
    nchw: Sequence[int], dtype: str, layout: Layout, to_nchw: bool, lanes: int
) -> Any:
    """Build the PrimFunc that converts an image from NCHW to `layout`, or back with `to_nchw`."""
    batch, channels, height, width = nchw
    pixels, block = height * width, layout.block or channels
    size = code.round_down_to_power_of_two(min(lanes, pixels, block))
    planar = code.declare_buffer("planar", nchw, dtype)
    packed = code.declare_buffer("packed", layout.get_shape(nchw), dtype)
    source, target = (packed, planar) if to_nchw else (planar, packed)
    kernel = code.MicroKernel("transpose", [batch, channels // block, math.ceil(pixels / size)])
    n, group, tile = kernel.task_indices
    pixel = tirx.min(tile * size, code.to_index(pixels - size))

    # Rows are contiguous in both layouts, so `pixel` indexes row 0 and may exceed the width.
    def get_indices(buffer: Any, channel: Any, line: int) -> list[Any]:
        if buffer is planar:
            return [n, group * block + channel + line, 0, pixel]
        outer = [n, group] if layout.block else [n]
        return [*outer, 0, pixel + line, channel]

    with kernel.emit_chunk_loop(block, size) as channel:
        lines = [
            code.load(source, get_indices(source, channel, line), size) for line in range(size)
        ]
        for line, vector in enumerate(_transpose_vectors(kernel, list(map(kernel.bind, lines)))):
            kernel.store(target, get_indices(target, channel, line), vector)
    return kernel.build_function([source], target, [], MOVE_COST * block * size)
