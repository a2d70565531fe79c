"""Direct convolutions, vectorised along the output channels, with prepacked weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt
from tvm import relax, te

from tvmbench.tuned.core.blocks import INTRINSIC
from tvmbench.tuned.core.geometry import Convolution
from tvmbench.tuned.core.gpu import Gpu
from tvmbench.tuned.core.layouts import NCHW, NHWC, Channel, Layout
from tvmbench.tuned.core.processor import Processor
from tvmbench.tuned.core.rewriting import UNFUSED, emit_fusable, make_constant
from tvmbench.tuned.microkernels import code, cpu_intrinsics
from tvmbench.tuned.microkernels.convolution import build_dense_conv
from tvmbench.tuned.microkernels.tensor_intrinsic import DOT_DEPTH
from tvmbench.tuned.rewrites import conversions
from tvmbench.tuned.rewrites.conversions import Image
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import tirx

_NCHW4C = Layout("NCHWc", DOT_DEPTH)
_INT8_TILE_ROWS = 8
# From this many terms per sum, the micro-kernel's full tiles outweigh its slower epilogue.
_MIN_DEEP_REDUCTION = 64


def choose_panel_width(outputs: int, lanes: int) -> int:
    """Return the number of output channels per weight panel.

    The width is `2 * lanes`, or `lanes` if the extra zero padding would exceed `outputs / 12`.
    """
    return lanes * (2 if -outputs % (2 * lanes) - -outputs % lanes <= outputs / 12 else 1)


def pack_panels(weights: npt.NDArray[Any], width: int) -> npt.NDArray[Any]:
    """Split the first axis into zero-padded panels, whose `width` elements form the last axis."""
    filled = np.pad(weights, [(0, -len(weights) % width)] + [(0, 0)] * (weights.ndim - 1))
    return np.moveaxis(filled.reshape(-1, width, *weights.shape[1:]), 1, -1)


def _pad_input(
    conv: Convolution, x: te.Tensor, layout: Layout, padded_layout: Layout, convert: Any = None
) -> te.Tensor:
    """Return the padded input, or `x` itself if it needs neither padding nor conversion."""
    rows, columns = conv.window_axes
    if not convert and all(axis.is_unpadded for axis in conv.window_axes):
        return x

    def compute_element(n: Any, c: Any, h: Any, w: Any) -> Any:
        h, w = h - rows.padding, w - columns.padding
        inside = tirx.all(rows.is_in_bounds(h), columns.is_in_bounds(w))
        value = tirx.if_then_else(
            inside, x[layout.get_indices(n, c, h, w)], tirx.const(0, conv.dtypes[0])
        )
        return convert(value) if convert else value

    return padded_layout.compute(
        [*conv.input_shape[:2], rows.span, columns.span], compute_element, "padded"
    )


def _define_tiled_sums(
    conv: Convolution,
    layout: Layout,
    width: int,
    compute_element: Callable[..., Any],
    annotations: Any,
) -> Callable[..., Any]:
    """Define the sums `compute_element(n, panel, h, w, lane)`, as a TE stage.

    Return a function that maps the indices (n, c, h, w) to an element of that stage.
    """
    (n, outputs, h, _), w = conv.output_shape, conv.columns.count
    panels = math.ceil(outputs / width)
    if layout.block:
        sums = te.compute((n, panels, h, w, width), compute_element, "sums", attrs=annotations)
        return lambda *indices: sums[layout.get_indices(*indices)]

    def compute_channels_last(n: Any, h: Any, w: Any, panel: Any, lane: Any) -> Any:
        return compute_element(n, panel, h, w, lane)

    sums = te.compute((n, h, w, panels, width), compute_channels_last, "sums", attrs=annotations)
    return lambda n, c, h, w: sums[(n, h, w, *c.split(width))]


def _get_input_indices(
    conv: Convolution,
    layout: Layout,
    width: int,
    output: Sequence[Any],
    axes: Sequence[Any],
    inner_channels: int,
) -> tuple[Any, ...]:
    """Index the padded input for one term of the sum at `output`, which is (n, panel, h, w).

    The reduction `axes` are the channel group, the window's row and column, and the inner channel.
    """
    (n, panel, h, w), (channel_group, r, s, c) = output, axes
    outputs, inputs = conv.output_shape[1] // conv.groups, conv.input_shape[1] // conv.groups
    first = panel // (outputs // width) * (inputs // inner_channels) if conv.groups > 1 else 0
    h, w = conv.rows.get_padded_index(h, r), conv.columns.get_padded_index(w, s)
    return layout.get_indices(n, Channel(first + channel_group, c, inner_channels), h, w)


def _plan_layout(conv: Convolution, lanes: int) -> tuple[Layout, int] | None:
    """Return the output layout and the panel width, or None if no panel width is suitable.

    A panel is a block of output channels whose weights are packed together. It must lie within one
    convolution group, and `conv` must have at least `lanes / 2` output channels.
    """
    outputs = conv.output_shape[1]
    if conv.groups > 1 or (conv.layout == "NCHW" and outputs % lanes == 0):
        layout = Layout.choose_for_channels(outputs // conv.groups, lanes)
        return (layout if conv.layout == "NCHW" else NHWC, layout.block) if layout.block else None
    return (NHWC, choose_panel_width(outputs, lanes)) if 2 * outputs >= lanes else None


def rewrite_float_conv(builder: relax.BlockBuilder, conv: Convolution) -> Image | None:
    """Rewrite a float32 convolution with packed weights, or return None if it is unsupported."""
    lanes = Processor.get_current().lanes
    if not (plan := _plan_layout(conv, lanes)):
        return None
    (layout, width), (rows, columns) = plan, conv.window_axes
    image = conversions.get_conv_input(builder, conv)
    outputs, inputs = conv.output_shape[1] // conv.groups, conv.input_shape[1] // conv.groups
    # The innermost reduction loop covers the input channels that are contiguous in memory.
    inner_channels = math.gcd(inputs, image.layout.block or (inputs if image.layout == NHWC else 1))
    inner_channels = inputs if conv.is_pointwise and not image.layout.block else inner_channels
    filters = conv.get_filters().reshape(
        conv.output_shape[1], -1, inner_channels, rows.window, columns.window
    )
    filters = filters.transpose(0, 1, 3, 4, 2)
    if image.layout != NCHW and filters[0].size >= _MIN_DEEP_REDUCTION:
        # A tile that is one vector wide is limited by its scalar loads.
        width *= 3 if width == lanes and outputs % (3 * lanes) == 0 else 1
        panels = pack_panels(filters.reshape(len(filters), -1), width)
        conv, data = _emit_padding(builder, conv, image)
        function = build_dense_conv(conv, image.layout, layout, inner_channels, panels.shape)
        return Image(
            code.call_kernel(builder, "conv2d", function, [data, make_constant(panels)]), layout
        )
    weights = pack_panels(filters, width)

    def compute(x: te.Tensor, weights: te.Tensor) -> te.Tensor:
        x = _pad_input(conv, x, image.layout, image.layout)
        channel_group, r, s, c = axes = [te.reduce_axis((0, size)) for size in weights.shape[1:5]]

        def compute_element(n: Any, panel: Any, h: Any, w: Any, lane: Any) -> Any:
            indices = _get_input_indices(
                conv, image.layout, width, (n, panel, h, w), axes, inner_channels
            )
            return te.sum(x[indices] * weights[panel, channel_group, r, s, c, lane], axes)

        annotations = {INTRINSIC: "outer_product"} if conv.is_pointwise else None
        return layout.compute(
            conv.output_shape,
            _define_tiled_sums(conv, layout, width, compute_element, annotations),
            "result",
        )

    return Image(
        emit_fusable(builder, "conv2d", compute, image.value, make_constant(weights)), layout
    )


def _emit_padding(
    builder: relax.BlockBuilder, conv: Convolution, image: Image
) -> tuple[Convolution, Any]:
    """Pad `image` in a separate kernel, and return an unpadded convolution and the padded data."""
    if all(axis.is_unpadded for axis in conv.window_axes):
        return conv, image.value
    data = compat.emit_te(
        builder,
        lambda x: _pad_input(conv, x, image.layout, image.layout),
        image.value,
        name="pad",
        attrs=UNFUSED,
    )
    rows, columns = (replace(axis, size=axis.span, padding=0) for axis in conv.window_axes)
    padded = [*conv.input_shape[:2], rows.size, columns.size]
    return replace(conv, input_shape=padded, rows=rows, columns=columns), data


def _plan_int8_layout(conv: Convolution) -> tuple[Layout, int, Convolution, str] | None:
    """Return the layout, the panel width, `conv` rounded up to full tiles, and the data dtype."""
    if Gpu.get_current():
        layout = _NCHW4C if conv.layout == "NCHW" else NHWC
        outputs = conv.output_shape[1] // conv.groups
        return None if outputs % DOT_DEPTH else (layout, DOT_DEPTH, conv, "int8")
    processor, columns = Processor.get_current(), conv.columns
    if not (plan := _plan_layout(conv, processor.lanes)):
        return None
    # The intrinsic needs full tiles, so round the output width up to a multiple of the tile size.
    tiles = math.ceil(columns.count / _INT8_TILE_ROWS)
    padded_conv = replace(
        conv, columns=replace(columns, count=tiles * math.ceil(columns.count / tiles))
    )
    return *plan, padded_conv, cpu_intrinsics.select_dot(processor).data_dtype or conv.dtypes[0]


def rewrite_int8_conv(builder: relax.BlockBuilder, conv: Convolution) -> Image | None:
    """Rewrite an int8 convolution to read NCHW4c, where one instruction sums four channels."""
    depth, inputs = DOT_DEPTH, conv.input_shape[1] // conv.groups
    if conv.dtypes[0] not in ("int8", "uint8") or conv.dtypes[1:] != ("int8", "int32"):
        return None
    if inputs % depth or not (plan := _plan_int8_layout(conv)):
        return None
    layout, width, padded_conv, dtype = plan
    image, (rows, columns) = conversions.get_conv_input(builder, conv), conv.window_axes
    filters = conv.get_filters().reshape(
        conv.output_shape[1], -1, depth, rows.window, columns.window
    )
    weights = np.moveaxis(pack_panels(filters, width), 2, -1)
    # The instruction requires `dtype`. Adding `shift` to the data adds `correction` to each sum.
    shift = np.iinfo(dtype).min - np.iinfo(conv.dtypes[0]).min
    correction = (conv.get_filters().sum((1, 2, 3), np.int64) * shift).astype(np.int32)

    def shift_value(value: Any) -> Any:
        return value.astype(dtype) ^ tirx.const(shift, dtype) if shift else value

    def compute(x: te.Tensor, weights: te.Tensor, correction: te.Tensor) -> te.Tensor:
        x = _pad_input(padded_conv, x, image.layout, _NCHW4C, shift_value)
        extents = *weights.shape[1:4], depth
        channel_group, r, s, c = axes = [te.reduce_axis((0, size)) for size in extents]

        def compute_element(n: Any, panel: Any, h: Any, w: Any, lane: Any) -> Any:
            indices = _get_input_indices(conv, _NCHW4C, width, (n, panel, h, w), axes, depth)
            pair = x[indices], weights[panel, channel_group, r, s, lane, c]
            return te.sum(pair[0].astype("int32") * pair[1].astype("int32"), axes)

        sums = _define_tiled_sums(padded_conv, layout, width, compute_element, {INTRINSIC: "dot"})
        return layout.compute(
            conv.output_shape,
            lambda *indices: sums(*indices) - correction[indices[1].flat_index],
            "result",
        )

    operands = image.value, make_constant(weights), make_constant(correction)
    return Image(emit_fusable(builder, "conv2d_int8", compute, *operands), layout)
