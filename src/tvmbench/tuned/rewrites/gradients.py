"""The gradients of a depthwise convolution in NHWC, without TOPI's padded and dilated copies."""

import math
from typing import Any

from tvm import relax, te

from tvmbench.tuned.core.rewriting import (
    UNFUSED,
    emit_fusable,
    get_callee,
    get_static_shape,
    make_rewrite_pass,
)
from tvmbench.tvm_api import compat, gradient_operators
from tvmbench.tvm_api.namespaces import tirx


def DepthwiseGradients() -> Any:
    """Return a pass that rewrites the input and weight gradients of a depthwise convolution."""
    return make_rewrite_pass("gradient", _rewrite_call)


def _rewrite_call(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    function = get_callee(builder, call)
    for attribute, emit_gradient in (
        (gradient_operators.INPUT_GRADIENT_ATTRIBUTE, _emit_input_gradient),
        (gradient_operators.WEIGHT_GRADIENT_ATTRIBUTE, _emit_weight_gradient),
    ):
        if function is not None and attribute in function.attrs:
            operands = call.args[1].fields
            if all(map(get_static_shape, operands)):
                return emit_gradient(
                    builder, get_static_shape(call), *operands, *map(int, function.attrs[attribute])
                )
    return None


def _sum_where(condition: Any, term: Any, axes: Any) -> Any:
    return te.sum(tirx.if_then_else(condition, term, tirx.const(0, compat.get_dtype(term))), axes)


def _is_in_bounds(image: te.Tensor, y: Any, x: Any) -> Any:
    return tirx.all(y >= 0, y < image.shape[1], x >= 0, x < image.shape[2])


def _emit_input_gradient(
    builder: relax.BlockBuilder, shape: Any, grad: Any, weights: Any, *window_attributes: int
) -> Any:
    """Emit the input gradient. With a stride, each pixel sums only the taps that read it."""
    stride_h, stride_w, top, left = window_attributes

    def compute(grad: te.Tensor, weights: te.Tensor) -> te.Tensor:
        height, width, _, multiplier = map(int, weights.shape)
        extents = math.ceil(height / stride_h), math.ceil(width / stride_w), multiplier
        i, j, m = axes = [te.reduce_axis((0, extent)) for extent in extents]

        def compute_element(n: Any, h: Any, w: Any, c: Any) -> Any:
            r, s = (h + top) % stride_h + i * stride_h, (w + left) % stride_w + j * stride_w
            y, x = (h + top) // stride_h - i, (w + left) // stride_w - j
            term = grad[n, y, x, c * multiplier + m] * weights[r, s, c, m]
            return _sum_where(
                tirx.all(r < height, s < width, _is_in_bounds(grad, y, x)), term, axes
            )

        return te.compute(shape, compute_element, "sums")

    return emit_fusable(builder, "depthwise_input_gradient", compute, grad, weights)


def _emit_weight_gradient(
    builder: relax.BlockBuilder, shape: Any, data: Any, grad: Any, *window_attributes: int
) -> Any:
    """Emit the weight gradient as partial sums per image row, followed by their total.

    The partial sums read the image once, and balance the work between threads.
    """
    stride_h, stride_w, top, left = window_attributes
    height, width, _, multiplier = shape

    def sum_per_row(data: te.Tensor, grad: te.Tensor) -> te.Tensor:
        batch, rows, columns, outputs = grad.shape
        w = te.reduce_axis((0, columns))

        def compute_element(n: Any, h: Any, r: Any, s: Any, k: Any) -> Any:
            y, x = h * stride_h + r - top, w * stride_w + s - left
            term = data[n, y, x, k // multiplier] * grad[n, h, w, k]
            return _sum_where(_is_in_bounds(data, y, x), term, w)

        return te.compute((batch, rows, height, width, outputs), compute_element, "shares")

    def sum_rows(row_sums: te.Tensor) -> te.Tensor:
        n, h = axes = [te.reduce_axis((0, extent)) for extent in list(row_sums.shape)[:2]]
        return te.compute(
            shape, lambda r, s, c, m: te.sum(row_sums[n, h, r, s, c * multiplier + m], axes), "sums"
        )

    name = "depthwise_weight_shares"
    row_sums = compat.emit_te(builder, sum_per_row, data, grad, name=name, attrs=UNFUSED)
    return emit_fusable(builder, "depthwise_weight_gradient", sum_rows, row_sums)
