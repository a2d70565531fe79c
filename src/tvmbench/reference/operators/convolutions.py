"""Convolutions in one to three dimensions, their transposes, and the depthwise gradients."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvmbench.reference.operators.summation import compute_einsum, multiply_matrices
from tvmbench.reference.operators.table import Array, OperatorTable, Rounding, cast_to_accumulator
from tvmbench.reference.operators.windows import (
    SPATIAL,
    Sizes,
    WindowAxis,
    convert_layout,
    expand_per_axis,
    iter_tap_indices,
    iter_taps,
    make_window_axes,
    split_padding,
)

table = OperatorTable()


def _split_groups(x: Array, w: Array, groups: int) -> tuple[Array, Array]:
    """Split channels by group: `x` as (n, g, c, ...) and `w` as (tap, g, axis 0, axis 1)."""
    if groups < 1 or x.shape[1] % groups or len(w) % groups:
        raise ValueError(f"groups = {groups} must divide the number of channels")
    by_tap = np.moveaxis(
        w.reshape(groups, len(w) // groups, w.shape[1], math.prod(w.shape[2:])), -1, 0
    )
    return x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:]), by_tap.copy()


def _compute_convolution(
    x: Array, w: Array, window_axes: Sequence[WindowAxis], groups: int
) -> Array:
    if x.shape[1] != w.shape[1] * groups or len(w) % max(groups, 1):
        raise ValueError(
            f"{x.shape[1]} channels in {groups} group(s) don't fit a weight with "
            f"{w.shape[1]} input and {len(w)} output channels"
        )
    size, (image, filters) = (
        [window_axis.count for window_axis in window_axes],
        _split_groups(x, w, groups),
    )
    total = np.zeros((len(x), groups, len(w) // groups, math.prod(size)), x.dtype)
    for tap, weights in zip(iter_taps(image, window_axes, 0, 0), filters, strict=True):
        pixels = tap.reshape(*image.shape[:3], math.prod(size))
        if w.shape[1] == 1:
            total += weights * pixels
        else:
            total = multiply_matrices(weights, pixels, total)
    return total.reshape(len(x), len(w), *size)


def _compute_transposed_convolution(
    x: Array, w: Array, window_axes: Sequence[WindowAxis], groups: int
) -> Any:
    """Compute the transpose of the convolution that has `window_axes` and the output `x`."""
    if x.shape[1] != len(w):
        raise ValueError(f"{x.shape[1]} channels don't fit a weight with {len(w)} input channels")
    image, filters = _split_groups(x, w, groups)
    padded = [
        window_axis.before + window_axis.size + window_axis.after for window_axis in window_axes
    ]
    total = np.zeros((len(x), groups, w.shape[1], *padded), x.dtype)
    for index, weights in zip(iter_tap_indices(window_axes), filters, strict=True):
        total[index] += np.einsum("ngc...,gco->ngo...", image, weights)
    inside: Any = (
        ...,
        *(
            slice(window_axis.before, window_axis.before + window_axis.size)
            for window_axis in window_axes
        ),
    )
    return total[inside].reshape(
        len(x), groups * w.shape[1], *(window_axis.size for window_axis in window_axes)
    )


def _count_convolution_terms(arguments: Mapping[str, Any]) -> float:
    weight, outputs = arguments["weight"], arguments["kernel_layout"].index("O")
    return float(weight.size / max(weight.shape[outputs], 1))


def _register_convolutions(rank: int) -> None:
    axes = SPATIAL[rank]

    @table.add(f"nn.conv{rank}d", Rounding.RELATIVE, _count_convolution_terms, multiplies=True)
    def conv(
        data: Array,
        weight: Array,
        strides: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        data_layout: str = f"NC{axes}",
        kernel_layout: str = f"OI{axes}",
        out_layout: str | None = None,
        out_dtype: str | None = None,
    ) -> Array:
        x = cast_to_accumulator(convert_layout(data, data_layout, f"NC{axes}"), out_dtype)
        w = cast_to_accumulator(convert_layout(weight, kernel_layout, f"OI{axes}"), out_dtype)
        window_axes = make_window_axes(x.shape[2:], w.shape[2:], strides, padding, dilation, False)
        return convert_layout(
            _compute_convolution(x, w, window_axes, groups), f"NC{axes}", out_layout or data_layout
        )

    @table.add(f"nn.conv{rank}d_transpose", Rounding.RELATIVE, _count_convolution_terms)
    def conv_transpose(
        data: Array,
        weight: Array,
        strides: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        data_layout: str = f"NC{axes}",
        kernel_layout: str = f"IO{axes}",
        out_layout: str | None = None,
        out_dtype: str | None = None,
    ) -> Array:
        x = cast_to_accumulator(convert_layout(data, data_layout, f"NC{axes}"), out_dtype)
        w = cast_to_accumulator(convert_layout(weight, kernel_layout, f"IO{axes}"), out_dtype)
        steps, dilations = (
            expand_per_axis("strides", strides, rank),
            expand_per_axis("dilation", dilation, rank),
        )
        extra = expand_per_axis("output_padding", output_padding, rank, minimum=0)
        extents = np.subtract(x.shape[2:], 1) * steps + np.subtract(w.shape[2:], 1) * dilations + 1
        image = extents + extra - np.sum(split_padding(padding, rank), axis=0)
        if np.greater_equal(extra, steps).any() or image.min() < 1:
            raise ValueError(
                "output_padding must be less than strides, and the output must not be empty"
            )
        window_axes = make_window_axes(
            image.tolist(), w.shape[2:], steps, padding, dilations, False
        )
        return convert_layout(
            _compute_transposed_convolution(x, w, window_axes, groups),
            f"NC{axes}",
            out_layout or data_layout,
        )


for _rank in SPATIAL:
    _register_convolutions(_rank)


def _make_depthwise_axes(
    image: Sizes, grad: Array, window: Sizes, *strides_and_padding: Sizes
) -> list[WindowAxis]:
    padding = expand_per_axis("padding", strides_and_padding[1], 2, minimum=0)
    window_axes = make_window_axes(
        expand_per_axis("the input's size", image, 2),
        window,
        strides_and_padding[0],
        padding,
        1,
        False,
    )
    if grad.ndim != 4 or [window_axis.count for window_axis in window_axes] != list(
        grad.shape[1:3]
    ):
        raise ValueError("the gradient does not have the shape of the convolution's result")
    return window_axes


@table.add(
    "nn.depthwise_conv2d_backward_input",
    Rounding.RELATIVE,
    lambda a: a["weight"][:, :, 0].size / math.prod(expand_per_axis("strides", a["strides"], 2)),
    multiplies=True,
)
def depthwise_conv2d_backward_input(
    grad: Array, weight: Array, input_size: Sizes, strides: Sizes = 1, padding: Sizes = 0
) -> Array:
    """Compute the input gradient. `grad` is NHWC, and `weight` is (H, W, channels, multiplier)."""
    height, width, channels, _ = weight.shape
    window_axes = _make_depthwise_axes(input_size, grad, (height, width), strides, padding)
    filters = convert_layout(weight.reshape(height, width, -1, 1), "HWIO", "IOHW")
    return convert_layout(
        _compute_transposed_convolution(
            convert_layout(grad, "NHWC", "NCHW"), filters, window_axes, channels
        ),
        "NCHW",
        "NHWC",
    )


@table.add(
    "nn.depthwise_conv2d_backward_weight",
    Rounding.RELATIVE,
    lambda arguments: arguments["grad"][..., 0].size,
    multiplies=True,
)
def depthwise_conv2d_backward_weight(
    data: Array, grad: Array, kernel_size: Sizes, strides: Sizes = 1, padding: Sizes = 0
) -> Array:
    image = convert_layout(data, "NHWC", "NCHW")
    window_axes = _make_depthwise_axes(image.shape[2:], grad, kernel_size, strides, padding)
    grad = grad.reshape(*grad.shape[:3], image.shape[1], -1)
    sums = [
        compute_einsum("nchw,nhwcm->cm", [tap, grad]) for tap in iter_taps(image, window_axes, 0, 0)
    ]
    return np.reshape(sums, (*(window_axis.window for window_axis in window_axes), *grad.shape[3:]))
