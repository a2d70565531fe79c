"""Softmax with an exponential that vectorises."""

from typing import Any

from tvm import relax, te

from tvmbench.tuned.core.processor import Processor
from tvmbench.tuned.core.rewriting import (
    get_operator_name,
    get_static_shape,
    has_elements,
    make_rewrite_pass,
)
from tvmbench.tuned.microkernels import code
from tvmbench.tuned.microkernels.exponential import compute_log, compute_nonpositive_exp
from tvmbench.tuned.microkernels.vector_softmax import (
    build_dynamic_softmax,
    build_inner_axis_softmax,
    build_last_axis_softmax,
)
from tvmbench.tvm_api import compat

_MIN_ROW_LENGTH = 8
# If the softmax axis is longer than this, a chunk of the input does not stay in cache.
_MAX_INNER_AXIS_SIZE = 2048


def VectorSoftmax() -> Any:
    """Return a pass that legalises float32 softmax and log_softmax with a polynomial exp."""
    return make_rewrite_pass("vector_exp", _rewrite_call, on_gpu=False)


def _compute_softmax(x: te.Tensor, axis: int, log: bool) -> te.Tensor:
    rows = [*x.shape[:axis], *x.shape[axis + 1 :]]

    def drop_axis(index: tuple[Any, ...]) -> tuple[Any, ...]:
        return index[:axis] + index[axis + 1 :]

    def reduce(combine: Any, values: te.Tensor, name: str) -> te.Tensor:
        k = te.reduce_axis((0, x.shape[axis]), "k")
        return te.compute(rows, lambda *i: combine(values[(*i[:axis], k, *i[axis:])], k), name)

    largest = reduce(te.max, x, "largest")
    weights = te.compute(
        x.shape, lambda *i: compute_nonpositive_exp(x[i] - largest[drop_axis(i)]), "weights"
    )
    total = reduce(te.sum, weights, "total")
    if log:
        offset = te.compute(rows, lambda *i: compute_log(total[i]), "offset")
        return te.compute(
            x.shape, lambda *i: x[i] - largest[drop_axis(i)] - offset[drop_axis(i)], "result"
        )
    scale = te.compute(rows, lambda *i: 1 / total[i], "scale")
    return te.compute(x.shape, lambda *i: weights[i] * scale[drop_axis(i)], "result")


def _rewrite_call(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    name = get_operator_name(call)
    if name not in ("nn.softmax", "nn.log_softmax") or not has_elements(call, "float32"):
        return None
    result, log = compat.get_type(call), name == "nn.log_softmax"
    (shape,), processor = code.make_kernel_shapes(call), Processor.get_current()
    axis = int(call.attrs.axis) % result.ndim
    is_last, function = axis == result.ndim - 1, None
    if not isinstance(shape[-1], int):
        function = build_dynamic_softmax(shape, log, processor) if is_last else None
    elif shape[-1] >= _MIN_ROW_LENGTH and is_last:
        function = build_last_axis_softmax(shape, log, processor)
    elif (
        shape[-1] >= _MIN_ROW_LENGTH
        and get_static_shape(call)
        and shape[axis] <= _MAX_INNER_AXIS_SIZE
    ):
        function = build_inner_axis_softmax(shape, axis, log, processor)
    if function is not None:
        return code.call_kernel(builder, name[3:], function, call.args, result)
    return compat.call_te(builder, _compute_softmax, call.args[0], axis, log, name=name[3:])
