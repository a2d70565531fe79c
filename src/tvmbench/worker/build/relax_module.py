"""Build the Relax module of a case's graph. Operators are looked up in `relax.op` by name."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tvmbench.model.case import Case
from tvmbench.model.graph import BIND, Const, resolve
from tvmbench.tvm_api import compat, core, gradient_operators
from tvmbench.tvm_api.runtime import load_tensor
from tvmbench.tvm_api.sizes import make_size_scope


def _make_constant(const: Const) -> Any:
    return compat.make_constant(core.make_tensor(np.array(const.value, const.dtype)))


def _convert_bound_value(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    is_shape = all(type(item) is int or compat.is_scalar(item) for item in value)
    return (
        core.ShapeExpr(value)
        if is_shape
        else core.RelaxTuple(list(map(_convert_bound_value, value)))
    )


def _get_operator(builder: core.BlockBuilder, name: str) -> Any:
    if name in gradient_operators.OPERATORS:
        return functools.partial(gradient_operators.OPERATORS[name], builder)
    if name == BIND:
        return _convert_bound_value
    if name == "one_hot":
        return compat.make_one_hot
    return functools.reduce(getattr, name.split("."), core.operators)


def build_graph_module(case: Case, weights: Mapping[str, str]) -> core.IRModule:
    scope = make_size_scope(case.dynamic)
    for tensor in case.inputs:
        declared = compat.TensorType(resolve(tensor.dims, scope), tensor.declared_dtype)
        scope[tensor.name] = core.RelaxVar(tensor.name, declared)
    for tensor in case.weights:
        scope[tensor.name] = compat.make_constant(load_tensor(weights[tensor.name]))

    builder, graph = core.BlockBuilder(), case.graph.with_named_outputs()
    # Emit outputs directly, as users do. A second binding would hide a reshape's copy kernel.
    outputs = graph.find_block_outputs()
    with builder.function("main", [scope[t.name] for t in case.inputs], dict(case.attrs)):
        for block, steps in graph.blocks:
            with builder.dataflow() if block.is_dataflow else contextlib.nullcontext():
                for name, call in steps.items():
                    operator = _get_operator(builder, call.op)
                    arguments = resolve(call.args, scope, _make_constant)
                    expr = operator(*arguments, **resolve(call.kwargs, scope, _make_constant))
                    scope[name] = (builder.emit_output if name in outputs else builder.emit)(expr)
        builder.emit_func_output(resolve(graph.output, scope))
    return builder.get()
