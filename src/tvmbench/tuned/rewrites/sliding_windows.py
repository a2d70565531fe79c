"""Rewrites depthwise convolutions and pools as micro-kernels."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax

from tvmbench.tuned.core import geometry
from tvmbench.tuned.core.geometry import Convolution, WindowAxis
from tvmbench.tuned.core.layouts import NCHW, NHWC, Layout
from tvmbench.tuned.core.processor import Processor
from tvmbench.tuned.core.rewriting import (
    get_operator_name,
    get_static_shape,
    get_tensor_dtype,
    make_constant,
    make_rewrite_pass,
)
from tvmbench.tuned.microkernels import code
from tvmbench.tuned.microkernels.channel_rows import build_channelwise_depthwise
from tvmbench.tuned.microkernels.lane_reductions import build_global_avg_pool
from tvmbench.tuned.microkernels.planes import WindowReduction, build_planar_window
from tvmbench.tuned.rewrites import conversions
from tvmbench.tuned.rewrites.conversions import Image
from tvmbench.tvm_api.namespaces import tirx

_POOLS = ("nn.max_pool2d", "nn.avg_pool2d", "nn.adaptive_avg_pool2d")
_MAX_TAPS = 81
# With this many taps (window elements) or more, weights and an NCHW tile don't fit in registers.
_MIN_TAPS_FOR_CONVERSION = 49
_MAX_SHORT_ROW = 40
_MAX_STRIDE = 4
_MAX_PADDING = 48
_MIN_CHANNELS = 4
# In larger planes, the cross-lane sum is too cheap to justify the unrolled code.
_MIN_PLANE_SIZE, _MAX_PLANE_SIZE = 4, 256


def SlideAlongRows() -> Any:
    """Return a pass that legalises float32 depthwise convolutions and NCHW pools as vector code."""
    return make_rewrite_pass("row_windows", _rewrite_call, on_gpu=False)


def _accumulate_weighted(total: Any, values: Any, weight: Any) -> Any:
    return values * weight if total is None else values * weight + total


def _accumulate_max(total: Any, values: Any, _: Any) -> Any:
    return values if total is None else tirx.max(total, values)


def _accumulate_sum(total: Any, values: Any, _: Any) -> Any:
    return values if total is None else total + values


def _can_unroll(window_axes: Sequence[WindowAxis]) -> bool:
    """Return whether the window is small enough to unroll its taps and its padded edge tiles."""
    rows, columns = window_axes
    padding = columns.span - columns.size
    small = rows.window * columns.window <= _MAX_TAPS and columns.stride <= _MAX_STRIDE
    return (
        small
        and min(columns.count, columns.size) > 1
        and max(columns.padding, padding) <= _MAX_PADDING
    )


def _rewrite_call(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    if (means := _rewrite_global_pool(builder, call)) is not None:
        return means
    if not (conv := Convolution.from_call(call)):
        return _rewrite_pool(builder, call) if get_operator_name(call) in _POOLS else None
    if conv.layout == "NHWC":
        return (image := rewrite_channelwise_depthwise(builder, conv)) and image.value
    if not (conv.is_float and conv.is_depthwise and conv.kernel_layout == "OIHW"):
        return None
    reduction = WindowReduction("depthwise", 0, _accumulate_weighted)
    return _call_planar_window(builder, call, conv.window_axes, reduction, conv.output_shape[1])


def _call_planar_window(
    builder: relax.BlockBuilder,
    call: relax.Call,
    window_axes: Sequence[WindowAxis],
    reduction: WindowReduction,
    outputs: int | None = None,
) -> Any:
    """Return a call of the NCHW window kernel for `call`, or None unless `_can_unroll`."""
    if not _can_unroll(window_axes):
        return None
    shape = get_static_shape(call.args[0]) or ()
    function = build_planar_window(shape, window_axes, reduction, outputs, Processor.get_current())
    return code.call_kernel(builder, reduction.name, function, call.args)


def _should_convert_layout(conv: Convolution, lanes: int) -> bool:
    """Return whether the window of `conv` has enough taps to amortise a conversion from NCHW.

    The threshold is lower where the NCHW kernel is slow: narrow vectors need several shuffles for
    a stride, and wide vectors have unused lanes on short rows.
    """
    is_planar_slow = conv.columns.stride > 1 if lanes < 16 else conv.columns.size <= _MAX_SHORT_ROW
    return conv.rows.window * conv.columns.window >= (
        25 if is_planar_slow else _MIN_TAPS_FOR_CONVERSION
    )


def rewrite_channelwise_depthwise(builder: relax.BlockBuilder, conv: Convolution) -> Image | None:
    """Vectorise a depthwise `conv` along its channels, or return None if that is not faster."""
    channels, lanes = conv.groups, Processor.get_current().lanes
    is_supported = (
        conv.is_float and conv.is_depthwise and conv.output_shape[1] == channels >= _MIN_CHANNELS
    )
    if not (is_supported and _can_unroll(conv.window_axes)):
        return None
    value, layout = conversions.get_conv_input(builder, conv)
    if layout == NCHW:
        if channels < lanes or not _should_convert_layout(conv, lanes):
            return None
        value, layout = conversions.get_conv_input(
            builder, conv, Layout.choose_for_channels(channels, lanes)
        )
    if conv.has_constant_weights:
        filters = conv.get_filters().swapaxes(0, 1)
        weights = make_constant(layout.convert_array(filters, filters.shape))
    elif layout == NHWC and conv.kernel_layout in ("HWIO", "HWOI"):
        shape = [1, conv.rows.window, conv.columns.window, channels]
        weights = builder.emit(relax.op.reshape(conv.weights, shape))
    else:
        return None
    function = build_channelwise_depthwise(
        conv.input_shape, conv.window_axes, layout, Processor.get_current()
    )
    return Image(code.call_kernel(builder, "depthwise", function, [value, weights]), layout)


def _rewrite_global_pool(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    name = get_operator_name(call)
    if name not in ("mean", "nn.adaptive_avg_pool2d", "nn.avg_pool2d"):
        return None
    image, result = geometry.get_sizes(call.args[0], "NCHW", "NCHW"), get_static_shape(call)
    if not (image and result) or get_tensor_dtype(call) != "float32":
        return None
    attrs = call.attrs
    if name == "mean":
        is_global = sorted(int(axis) % 4 for axis in attrs.axis or ()) == [2, 3]
    else:
        is_global = attrs.layout == attrs.out_layout == "NCHW" and result[2:] == (1, 1)
        if name == "nn.avg_pool2d":
            is_global &= list(attrs.pool_size) == image[2:] and not any(attrs.padding)
    if not is_global or not _MIN_PLANE_SIZE <= math.prod(image[2:]) <= _MAX_PLANE_SIZE:
        return None
    function = build_global_avg_pool(image, result, Processor.get_current().lanes)
    return code.call_kernel(builder, "global_pool", function, call.args)


def _rewrite_pool(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    attrs = call.attrs
    image, result = (geometry.get_sizes(value, "NCHW", "NCHW") for value in (call.args[0], call))
    planar = attrs.layout == attrs.out_layout == "NCHW"
    if not (image and result and planar) or get_tensor_dtype(call) != "float32":
        return None
    if get_operator_name(call) == "nn.adaptive_avg_pool2d":
        bins = list(zip(image[2:], result[2:], strict=True))
        window_axes = [
            WindowAxis(size, size // count, size // count, 1, 0, count) for size, count in bins
        ]
        if any(size % count for size, count in bins):
            return None
        scale = math.prod(result) / math.prod(image)
    else:
        window_axes = geometry.make_window_axes(attrs, image, list(attrs.pool_size), result)
        if get_operator_name(call) == "nn.max_pool2d":
            reduction = WindowReduction("max_pool", -math.inf, _accumulate_max)
            return _call_planar_window(builder, call, window_axes, reduction)
        is_unpadded = all(axis.is_unpadded for axis in window_axes)
        if not (is_unpadded or (attrs.count_include_pad and not attrs.ceil_mode)):
            return None  # the divisor would vary between windows
        scale = 1 / math.prod(attrs.pool_size)
    reduction = WindowReduction("avg_pool", 0, _accumulate_sum, scale)
    return _call_planar_window(builder, call, window_axes, reduction)
