"""Rewrites of matrix products: `matmul`, and a standalone 1x1 convolution in NCHW."""

import math
from typing import Any

from tvm import relax, te

from tvmbench.model.tuning_choices import choose
from tvmbench.tuned.core.blocks import INTRINSIC, estimate_extent
from tvmbench.tuned.core.geometry import Convolution
from tvmbench.tuned.core.layouts import NCP
from tvmbench.tuned.core.processor import Processor
from tvmbench.tuned.core.rewriting import (
    Replacement,
    emit_fusable,
    find_producer_call,
    get_operator_name,
    has_elements,
    iter_bound_values,
    make_constant,
    make_rewrite_pass,
)
from tvmbench.tuned.microkernels import code, matrix_product
from tvmbench.tuned.microkernels.matrix_product import Operand
from tvmbench.tuned.rewrites import conversions
from tvmbench.tuned.rewrites.conversions import Image
from tvmbench.tuned.rewrites.direct import choose_panel_width, pack_panels
from tvmbench.tuned.rewrites.views import get_permutation
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import ir

_MAX_POINTWISE_CHANNELS = 160
# With fewer rows, a tile needs more vectors to have enough independent accumulators.
_MIN_TILE_ROWS = 4
# kInjective, so that FuseOps also fuses the operands' producers.
_INJECTIVE = {"op_pattern": 2}


def PointwiseConv2d() -> Any:
    """Return a pass that vectorises a 1x1 NCHW convolution along its pixels, keeping its layout.

    The pixel count must be a multiple of two vectors, and the module must have no other
    convolution: for a chain of convolutions, `BlockChannels` is faster.
    """
    rewrite = make_rewrite_pass("pointwise", _rewrite_pointwise, on_gpu=False)

    def transform(module: ir.IRModule, _: Any) -> Any:
        operators = list(map(get_operator_name, iter_bound_values(module)))
        return rewrite(module) if operators.count("nn.conv2d") == 1 else module

    return ir.transform.module_pass(transform, opt_level=0, name="tvmbench.PointwiseConv2d")


def PackMatmul() -> Any:
    """Return a pass that packs the right operand of a float32 `matmul` into column panels."""
    return make_rewrite_pass("packed_weights", _rewrite_matmul, on_gpu=False)


def _rewrite_pointwise(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    conv = Convolution.from_call(call)
    if not (conv and conv.is_float and conv.is_pointwise and conv.layout == "NCHW"):
        return None
    pixels, lanes = conv.input_shape[2:], Processor.get_current().lanes
    if (
        pixels != conv.output_shape[2:]
        or math.prod(pixels) % (2 * lanes)
        or conv.kernel_layout[:2] != "OI"
    ):
        return None

    def compute(x: te.Tensor, w: te.Tensor) -> te.Tensor:
        c = te.reduce_axis((0, x.shape[1]))
        shape, annotations = NCP.get_shape(conv.output_shape), {INTRINSIC: "outer_product"}
        return te.compute(
            shape, lambda n, k, p: te.sum(w[k, c] * x[n, c, p], c), "sums", attrs=annotations
        )

    # Channels are strided in NCHW, so this is fast only if all channels of a tile fit in cache.
    shallow = conv.input_shape[1] <= _MAX_POINTWISE_CHANNELS or not conv.has_constant_weights
    if not choose(
        f"pointwise {conv.input_shape} to {conv.output_shape}: along pixels", shallow, (True, False)
    ):
        return None
    weights = builder.emit(
        relax.op.reshape(conv.weights, [conv.output_shape[1], conv.input_shape[1]])
    )
    data = conversions.to_layout(builder, conv.data, NCP)
    image = Image(emit_fusable(builder, "pointwise", compute, data, weights), NCP)
    return conversions.make_conv_result(builder, conv, image)


def _strip_permutations(builder: relax.BlockBuilder, value: Any) -> tuple[Any, list[int]]:
    """Return the source of `value` before any `permute_dims`, and the combined permutation."""
    axes = list(range(compat.get_type(value).ndim))
    while (permute_call := find_producer_call(builder, value, ["permute_dims"])) is not None:
        value, axes = permute_call.args[0], [get_permutation(permute_call)[axis] for axis in axes]
    return value, axes


def _rewrite_matmul(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    if get_operator_name(call) != "matmul":
        return None
    (left, left_axes), (right, right_axes) = (
        _strip_permutations(builder, operand) for operand in call.args
    )
    if not all(has_elements(operand, "float32") for operand in (left, right, call)):
        return None
    if min(len(left_axes), len(right_axes)) < 2:
        return None
    left_shape, right_shape, shape = code.make_kernel_shapes(left, right, call)
    result, lanes = compat.get_type(call), Processor.get_current().lanes
    *leading, columns = map(estimate_extent, result.shape)
    a = Operand(code.declare_buffer("a", left_shape), left_shape, left_axes)
    if compat.is_constant(right) and len(right_axes) == 2 and columns >= lanes:
        has_few_rows = math.prod(leading) < _MIN_TILE_ROWS and columns >= 32 * lanes
        width = (
            Processor.get_current().registers // 4 * lanes
            if has_few_rows
            else choose_panel_width(columns, lanes)
        )
        panels = pack_panels(compat.get_constant_array(right).transpose(right_axes).T, width)
        function = matrix_product.build_prepacked_matmul(a, panels.shape, shape)
        return code.call_kernel(builder, "matmul", function, [left, make_constant(panels)], result)
    if math.prod(leading) == 1 and right_axes == [1, 0]:
        value = compat.call_te(
            builder, _compute_dot_products, call.args[0], right, name="matmul", attrs=_INJECTIVE
        )
        return Replacement("dot_products", value)
    if leading[-1] < _MIN_TILE_ROWS or 2 * columns < lanes:
        return None
    b = Operand(code.declare_buffer("b", right_shape), right_shape, right_axes)
    function = matrix_product.build_packing_matmul(a, b, shape)
    return Replacement(
        "panels", code.call_kernel(builder, "matmul", function, [left, right], result)
    )


def _compute_dot_products(x: te.Tensor, matrix: te.Tensor) -> te.Tensor:
    """Multiply the row `x` by the transpose of `matrix`, whose producers can be fused."""
    k = te.reduce_axis((0, matrix.shape[1]), "k")
    shape = *list(x.shape)[:-1], matrix.shape[0]
    return te.compute(shape, lambda *i: te.sum(x[(*i[:-1], k)] * matrix[i[-1], k], k), "sums")
