"""A dense convolution as a matrix product whose rows are pixels."""

import math
from collections.abc import Sequence
from typing import Any

from tvmbench.tuned.core.blocks import find_largest_divisor
from tvmbench.tuned.core.geometry import Convolution
from tvmbench.tuned.core.layouts import Channel, Layout
from tvmbench.tuned.microkernels import code
from tvmbench.tuned.microkernels.panel_product import PanelProduct, count_panel_columns

# A task computes complete output rows, so that a register tile can span two of them.
_MAX_TASK_PIXELS = 200
# A row of at least this many pixels nearly fills its register tiles without other rows.
_MIN_LONG_ROW = 24


def build_dense_conv(
    conv: Convolution,
    input_layout: Layout,
    output_layout: Layout,
    inner_channels: int,
    panels: Sequence[int],
) -> Any:
    """Build a convolution of an input that is already padded.

    A panel's reduction axes are: channel group, window row, window column, `inner_channels`.
    """
    (batch, outputs, height, length), (rows, columns) = conv.output_shape, conv.window_axes
    (count, _, width), inputs = panels, conv.input_shape[1] // conv.groups
    image = code.declare_buffer("image", input_layout.get_shape(conv.input_shape))
    weights = code.declare_buffer("panels", panels)
    result = code.declare_buffer("result", output_layout.get_shape(conv.output_shape))
    is_flat = columns.stride == rows.stride == 1 and length == columns.size
    task_rows = 1
    if is_flat or length < _MIN_LONG_ROW:
        task_rows = find_largest_divisor(height, _MAX_TASK_PIXELS // length)
    # The outer loop iterates over the larger operand, so that only the smaller one is reread.
    step = -1 if math.prod(panels) > math.prod(conv.input_shape[1:]) else 1
    kernel = code.MicroKernel("conv2d", [batch, *[height // task_rows, count][::step]])
    n, (band, panel) = kernel.task_indices[0], kernel.task_indices[1:][::step]
    top, block = band * task_rows, output_layout.block or width

    def load_scalar(pixel: Any, term: Sequence[Any]) -> Any:
        channel_group, r, s, c = term
        h, w = (0, pixel) if is_flat or task_rows == 1 else (pixel // length, pixel % length)
        first = (
            panel // (count // conv.groups) * (inputs // inner_channels) if conv.groups > 1 else 0
        )
        indices = input_layout.get_indices(
            n,
            Channel(first + channel_group, c, inner_channels),
            rows.get_input_index(top + h, r),
            columns.get_input_index(w, s),
        )
        return code.load(image, indices)

    def store(pixel: Any, column: Any, value: Any) -> None:
        channel = Channel(panel * (width // block) + column // block, column % block, block)
        kernel.store(result, output_layout.get_indices(n, channel, top, pixel), value)

    depth = inputs // inner_channels, rows.window, columns.window, inner_channels
    column_count = count_panel_columns(panel, width, outputs)
    product = PanelProduct(
        kernel, task_rows * length, width, column_count, depth, load_scalar, store
    )
    product.emit(weights, panel)
    spans = [(n, 1), (top, task_rows), (0, length), (panel * width, width)]
    if output_layout.block:
        spans = [(n, 1), (panel * (width // block), width // block), (top, task_rows)]
    return kernel.build_function([image, weights], result, spans, product.work)
