"""Helpers for Relax passes that replace single calls and record the rewrites that applied."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from tvm import relax

from tvmbench.model.tuned_marks import REWRITES_ATTRIBUTE, rewrites_of
from tvmbench.tuned.core.gpu import Gpu
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import ir, tirx

# Attributes for FuseOps: kOutEWiseFusable accepts an elementwise epilogue, and kOpaque never fuses.
FUSABLE, UNFUSED = {"op_pattern": 4}, {"op_pattern": 8}
Rewrite = Callable[[relax.BlockBuilder, relax.Call], Any]
"""Returns the replacement for a call, or None to keep the call."""


class Replacement(NamedTuple):
    """A rewrite's result, recorded as `name` instead of the pass's name. None records nothing."""

    name: str | None
    value: Any


def get_operator_name(expr: Any) -> str | None:
    is_operator = isinstance(expr, relax.Call) and isinstance(expr.op, ir.Op)
    return str(expr.op.name).removeprefix("relax.") if is_operator else None


def get_static_shape(expr: Any) -> tuple[int, ...] | None:
    dims = compat.get_type(expr).shape
    static = dims is not None and all(isinstance(dim, tirx.IntImm) for dim in dims)
    return tuple(map(int, dims)) if static else None


def get_tensor_dtype(expr: Any) -> str:
    return compat.get_dtype(compat.get_type(expr))


def has_elements(expr: Any, dtype: str | None = None) -> bool:
    """Return whether `expr` is a tensor of `dtype` with a known shape that has no size of 0."""
    tensor_type = compat.get_type(expr)
    if not (
        isinstance(tensor_type, compat.TensorType)
        and isinstance(tensor_type.shape, relax.ShapeExpr)
    ):
        return False
    if dtype and compat.get_dtype(tensor_type) != dtype:
        return False
    return not any(isinstance(dim, tirx.IntImm) and dim.value == 0 for dim in tensor_type.shape)


def iter_bound_values(module: ir.IRModule) -> Iterator[Any]:
    for function in module.functions.values():
        for block in function.body.blocks if isinstance(function, relax.Function) else ():
            yield from (binding.value for binding in block.bindings)


def get_producer(builder: relax.BlockBuilder, value: Any) -> Any:
    """Return the expression that is bound to a Relax variable, or None."""
    return builder.lookup_binding(value) if isinstance(value, relax.Var) else None


def find_producer_call(builder: relax.BlockBuilder, value: Any, operators: Collection[str]) -> Any:
    """Return the call to one of `operators` that defines `value`, if its operand is in scope."""
    call = get_producer(builder, value)
    if get_operator_name(call) not in operators:
        return None
    is_block_output = not isinstance(value, relax.DataflowVar)
    return None if is_block_output and isinstance(call.args[0], relax.DataflowVar) else call


def get_callee(builder: relax.BlockBuilder, call: Any) -> Any:
    """Return the PrimFunc that a `call_tir` calls, or None for any other expression."""
    return builder.get()[call.args[0]] if get_operator_name(call) == "call_tir" else None


def make_constant(array: npt.NDArray[Any]) -> Any:
    return relax.const(np.ascontiguousarray(array), array.dtype.name)


def emit_fusable(builder: relax.BlockBuilder, name: str, compute: Any, *operands: Any) -> Any:
    """Call the TE function `compute` as a kernel into which an elementwise epilogue can fuse."""
    return compat.call_te(builder, compute, *operands, name=name, attrs=FUSABLE)


def make_weight_folding_pass() -> Any:
    """Return a pass that folds constants, so that the rewrites see computed weights as constant.

    The pass skips a module with an unknown shape or `shape_to_tensor`, where FoldConstant raises.
    """

    def transform(module: ir.IRModule, _: Any) -> Any:
        types = map(compat.get_type, iter_bound_values(module))
        can_fold = all(t.shape is not None for t in types if isinstance(t, compat.TensorType))
        can_fold &= "shape_to_tensor" not in map(get_operator_name, iter_bound_values(module))
        return relax.transform.FoldConstant()(module) if can_fold else module

    return ir.transform.module_pass(transform, opt_level=0, name="tvmbench.fold_weights")


def make_rewrite_pass(
    name: str, rewrite: Rewrite, post_pass: Any = None, on_gpu: bool = True
) -> Any:
    """Return a pass that applies `rewrite` to each call, then `post_pass` if any was replaced."""

    def transform(module: ir.IRModule, _: Any) -> ir.IRModule:
        if not on_gpu and Gpu.get_current():
            return module
        applied_names = []

        class Mutator(relax.PyExprMutator):  # type: ignore[misc]
            def visit_call_(self, call: relax.Call) -> Any:
                call = self.builder_.normalize(self.visit_expr_post_order(call))
                if (result := rewrite(self.builder_, call)) is None:
                    return call
                applied_name, value = result if isinstance(result, Replacement) else (name, result)
                applied_names.append(applied_name)
                return value

        mutator = relax.expr_functor.mutator(Mutator)(module)
        for variable, function in module.functions_items():
            if isinstance(function, relax.Function):
                mutator.builder_.update_func(variable, mutator.visit_expr(function))
        if not applied_names:
            return module
        rewritten = mutator.builder_.get()
        if post_pass:
            rewritten = relax.transform.CanonicalizeBindings()(post_pass(rewritten))
        rewritten = relax.transform.DeadCodeElimination()(rewritten)
        names = {*rewrites_of(module), *filter(None, applied_names)}
        return rewritten.with_attr(REWRITES_ATTRIBUTE, sorted(names))

    return ir.transform.module_pass(transform, opt_level=0, name=f"tvmbench.{name}")
