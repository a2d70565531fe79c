"""Defects that need TIR or control flow, each with its right result in NumPy."""

import numpy as np
from tvm import relax, te

from tvmbench.tvm_api.compat import TensorType


def build_reversed_halving():
    x = te.placeholder((32, 4), name="x")
    y = te.compute((64, 4), lambda i, j: x[(63 - i) // 2, j], "y")
    return te.create_prim_func([x, y])


def compute_reversed_halving(x):
    return x.repeat(2, axis=0)[::-1]


def build_branches():
    """Each branch has a temporary of the same size, for which the planner reuses one storage."""
    condition = relax.Var("condition", TensorType([], "bool"))
    x, builder = relax.Var("x", TensorType([2, 3], "float32")), relax.BlockBuilder()
    branches = relax.op.exp(relax.op.negative(x)), relax.op.negative(relax.op.exp(x))
    make_if = getattr(relax, "IfExpr", None) or relax.If
    with builder.function("main", [condition, x]):
        builder.emit_func_output(builder.emit(make_if(condition, *branches)))
    return builder.get()


def compute_branches(condition, x):
    return np.exp(-x) if condition else -np.exp(x)
