"""int8 and int4 convolutions in HWNC, laid out for tensor cores.

The rows of a fragment are batch elements. int4 values stay packed two to a byte, and only the
tensor cores unpack them.
"""

import math
import operator
from typing import Any

from tvm import relax, te

from tvmbench.tuned.core import geometry
from tvmbench.tuned.core.gpu import has_tensor_cores
from tvmbench.tuned.core.rewriting import (
    UNFUSED,
    Replacement,
    get_operator_name,
    get_tensor_dtype,
    make_constant,
    make_rewrite_pass,
)
from tvmbench.tuned.microkernels.cuda_intrinsics import FRAGMENTS, multiply_nibbles
from tvmbench.tuned.rules.cuda.tensor_cores import TENSOR_CORES
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import tirx
from tvmbench.tvm_api.runtime import as_array

_DEPTH_BYTES = 16


def TensorCoreHwnc() -> Any:
    """Return a pass that packs constant HWOI weights as HWOI32o16i (int8) or HWOI8o32i (int4)."""
    return make_rewrite_pass("hwnc", _rewrite_call)


def _rewrite_call(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    if get_operator_name(call) != "nn.conv2d" or not has_tensor_cores():
        return None
    attrs, (data, weights) = call.attrs, call.args
    kind, *others = map(get_tensor_dtype, (data, weights, call))
    layouts = tuple(map(str, (attrs.data_layout, attrs.kernel_layout, attrs.out_layout)))
    if layouts != ("HWNC", "HWOI", "HWNC") or attrs.groups != 1 or not compat.is_constant(weights):
        return None
    image, result = (geometry.get_sizes(value, "HWNC", "NCHW") for value in (data, call))
    if kind not in ("int8", "int4") or others != [kind, "int32"] or not (image and result):
        return None
    (rows, width, depth), (batch, outputs, *pixels) = FRAGMENTS[kind], result
    if image[1] % depth or outputs % width:
        return None

    filters = as_array(compat.get_constant_tensor(weights)).view("int8")
    window = list(map(int, compat.get_type(weights).shape))[:2]
    packed = filters.reshape(*window, outputs // width, width, -1, _DEPTH_BYTES).swapaxes(3, 4)
    row_axis, column_axis = geometry.make_window_axes(attrs, image, window, result)
    groups, chunk_count = math.ceil(batch / rows), packed.shape[3]
    if kind == "int4":
        as_bytes = relax.ShapeExpr([*image[2:], batch, chunk_count * _DEPTH_BYTES])
        data = builder.emit(relax.op.memory.view(data, as_bytes, "int8"))

    def compute(x: te.Tensor, w: te.Tensor) -> te.Tensor:
        def gather(y: Any, z: Any, group: Any, piece: Any, row: Any, k: Any) -> Any:
            y, z, n = y - row_axis.padding, z - column_axis.padding, group * rows + row
            inside = tirx.all(row_axis.is_in_bounds(y), column_axis.is_in_bounds(z), n < batch)
            value = x[y, z, n, piece * _DEPTH_BYTES + k]
            return tirx.if_then_else(inside, value, tirx.const(0, "int8"))

        shape = row_axis.span, column_axis.span, groups, chunk_count, rows, _DEPTH_BYTES
        padded = te.compute(shape, gather, "padded")
        r, s, piece, k = axes = [
            te.reduce_axis((0, n)) for n in (*window, chunk_count, _DEPTH_BYTES)
        ]
        product = multiply_nibbles if kind == "int4" else operator.mul

        def compute_element(y: Any, z: Any, group: Any, row: Any, panel: Any, lane: Any) -> Any:
            y, z = (row_axis.get_padded_index(y, r), column_axis.get_padded_index(z, s))
            pair = padded[y, z, group, piece, row, k], w[r, s, panel, piece, lane, k]
            return te.sum(product(*(value.astype("int32") for value in pair)), axes)

        annotation = {"kind": kind, "rows": 2, "row": 3, "columns": 4, "column": 5}
        tiles = *pixels, groups, rows, outputs // width, width
        return te.compute(tiles, compute_element, "sums", attrs={TENSOR_CORES: annotation})

    sums = compat.emit_te(
        builder, compute, data, make_constant(packed), name=f"conv2d_hwnc_{kind}", attrs=UNFUSED
    )
    output = relax.op.reshape(sums, [*pixels, groups * rows, outputs])
    if batch % rows:
        output = relax.op.strided_slice(builder.emit(output), [2], [0], [batch])
    return Replacement(f"hwoi{width}o{depth}i", output)
