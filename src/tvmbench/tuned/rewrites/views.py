"""Rewrites that remove the copies of reshapes."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax

from tvmbench.tuned.core.rewriting import (
    find_producer_call,
    get_callee,
    get_operator_name,
    get_producer,
    has_elements,
    make_rewrite_pass,
)
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import arith, tirx

_RESHAPES = ("reshape", "flatten", "nn.batch_flatten", "squeeze", "expand_dims")


def MergeReshapes() -> Any:
    """Return a pass that merges each chain of reshapes, or of transposes, into one call.

    Otherwise the chain is fused into one kernel, which TVM doesn't recognise as a reshape.
    """
    return make_rewrite_pass("merge_reshapes", _merge_reshapes)


def ReshapeToView() -> Any:
    """Return a pass that replaces each reshape kernel by a view, including at function outputs."""
    return make_rewrite_pass("reshape_view", _replace_with_view)


def get_permutation(call: relax.Call) -> list[int]:
    rank = compat.get_type(call).ndim
    axes = call.attrs.axes
    return list(reversed(range(rank))) if axes is None else [int(axis) % rank for axis in axes]


def _is_order_preserving(source: Any, axes: Sequence[int]) -> bool:
    dims = compat.get_type(source).shape
    moved = [a for a in axes if not (isinstance(dims[a], tirx.IntImm) and dims[a].value == 1)]
    return moved == sorted(moved)


def _merge_reshapes(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    name = get_operator_name(call)
    if name not in (*_RESHAPES, "permute_dims") or (shape := compat.get_type(call).shape) is None:
        return None
    if any(isinstance(dim, tirx.IntImm) and dim.value == 0 for dim in shape):
        return None  # `reshape` interprets a size of 0 as "copy this dimension"
    source = call.args[0]
    if name == "permute_dims":
        axes = get_permutation(call)
        if (source_expr := find_producer_call(builder, source, ["permute_dims"])) is not None:
            source, axes = (
                source_expr.args[0],
                [get_permutation(source_expr)[axis] for axis in axes],
            )
        if not _is_order_preserving(source, axes):
            return None if source.same_as(call.args[0]) else relax.op.permute_dims(source, axes)
    while (source_expr := find_producer_call(builder, source, _RESHAPES)) is not None:
        source = source_expr.args[0]
    if name in _RESHAPES and source.same_as(call.args[0]):
        return None
    return relax.op.reshape(source, shape)


def _is_argument_alias(builder: relax.BlockBuilder, value: Any) -> bool:
    """Return whether `value` is an argument of the function, or a view of one."""
    source_expr = get_producer(builder, value) if isinstance(value, relax.Var) else value
    if get_operator_name(source_expr) == "reshape":
        return _is_argument_alias(builder, source_expr.args[0])
    if isinstance(source_expr, relax.TupleGetItem):
        return _is_argument_alias(builder, source_expr.tuple_value)
    if isinstance(source_expr, relax.Tuple):
        return any(_is_argument_alias(builder, field) for field in source_expr.fields)
    return (
        _is_argument_alias(builder, source_expr)
        if isinstance(source_expr, relax.Var)
        else not isinstance(source_expr, relax.Call)
    )


def _replace_with_view(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    if get_operator_name(call) != "call_tir" or len(call.args[1].fields) != 1:
        return None
    (source,), result = call.args[1].fields, compat.get_type(call)
    source_type = compat.get_type(source)
    if not all(map(has_elements, (source, call))):
        return None
    if not relax.analysis.has_reshape_pattern(get_callee(builder, call)):
        return None
    # `has_reshape_pattern` also matches a partial copy, so compare sizes. A result must not be a
    # view of an argument, which the caller may overwrite. Reshapes of arguments are left to TVM.
    is_same_size = arith.Analyzer().can_prove_equal(
        _count_elements(source_type), _count_elements(result)
    )
    if not is_same_size or source_type.dtype != result.dtype or _is_argument_alias(builder, source):
        return None
    return relax.op.reshape(source, result.shape)


def _count_elements(tensor_type: Any) -> Any:
    return math.prod(tensor_type.shape, start=tirx.IntImm("int64", 1))
