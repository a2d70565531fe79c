"""A depthwise convolution that is vectorised along the channels, with one output row per task."""

from collections.abc import Sequence
from typing import Any

from tvmbench.model.tuning_choices import choose
from tvmbench.tuned.core.geometry import WindowAxis
from tvmbench.tuned.core.layouts import Layout
from tvmbench.tuned.core.processor import Processor
from tvmbench.tuned.microkernels import code
from tvmbench.tuned.microkernels.planes import iter_column_tiles
from tvmbench.tvm_api.namespaces import tirx


def build_channelwise_depthwise(
    nchw: Sequence[int], window_axes: Sequence[WindowAxis], layout: Layout, processor: Processor
) -> Any:
    """Build a depthwise convolution for NHWC or NCHWc that needs no padded copy of its input.

    The weights have the shape [1, channels, window height, window width], converted to `layout`.
    """
    (batch, channels, *_), (rows, columns) = nchw, window_axes
    block = layout.block or channels
    lanes = code.round_down_to_power_of_two(min(processor.lanes, block))
    # Each pixel's accumulator, and each weight in a row of the window, needs a register.
    max_width = min(processor.registers - columns.window - 2, 14)
    balanced_width = code.balance_tile_size(columns.count, max_width)
    alternatives = (size for size in (4, 7, 8, 14) if size <= columns.count)
    width = choose(
        f"depthwise {layout} {channels} {rows} {columns}: columns", balanced_width, alternatives
    )
    image = code.declare_buffer("image", layout.get_shape(nchw))
    weights = code.declare_buffer(
        "weights", layout.get_shape([1, channels, rows.window, columns.window])
    )
    result = code.declare_buffer(
        "result", layout.get_shape([batch, channels, rows.count, columns.count])
    )
    kernel = code.MicroKernel(
        "depthwise", [batch, channels // block, rows.count] if layout.block else [batch, rows.count]
    )
    n, *group, h = kernel.task_indices
    # The range of window rows that are inside the image.
    first = tirx.max(-(rows.get_input_index(h, 0) // rows.dilation), code.to_index(0))
    end = tirx.min(
        (rows.size - 1 - rows.get_input_index(h, 0)) // rows.dilation + 1,
        code.to_index(rows.window),
    )
    totals = kernel.allocate_local("totals", [width, lanes])

    def add_row(r: Any, c: Any, start: int, shift: Any) -> None:
        factors = [
            kernel.bind(code.load(weights, [0, *group, r, s, c], lanes))
            for s in range(columns.window)
        ]
        for column, taps in columns.map_inputs_to_taps(start, width).items():
            if 0 <= column < columns.size:
                indices = [
                    n,
                    *group,
                    rows.get_input_index(h, r),
                    shift * columns.stride + column,
                    c,
                ]
                value = kernel.bind(code.load(image, indices, lanes))
                for pixel, s in taps:
                    total = code.load(totals, [pixel, 0], lanes)
                    kernel.store(totals, [pixel, 0], value * factors[s] + total)

    for start, shift in iter_column_tiles(kernel, columns, width):
        with kernel.emit_chunk_loop(block, lanes) as c:
            for pixel in range(width):
                kernel.store(totals, [pixel, 0], code.broadcast(0, lanes))
            with kernel.emit_loop(end - first) as r:
                add_row(first + r, c, start, shift)
            for pixel in range(width):
                total = code.load(totals, [pixel, 0], lanes)
                kernel.store(result, [n, *group, h, shift + start + pixel, c], total)
    spans = [(task, 1) for task in kernel.task_indices]
    work = columns.count * block * rows.window * columns.window
    return kernel.build_function([image, weights], result, spans, work)
