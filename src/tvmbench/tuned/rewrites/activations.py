"""Rewrites activations and layer norm into forms that vectorise."""

import functools
import math
from collections.abc import Callable
from typing import Any

from tvm import relax, te

from tvmbench.tuned.core.rewriting import get_operator_name, has_elements, make_rewrite_pass
from tvmbench.tuned.microkernels.exponential import (
    Binder,
    compute_erf,
    compute_sigmoid,
    compute_tanh,
)
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import tirx

_ACTIVATIONS: dict[str | None, Callable[[Any, Binder], Any]] = {
    "erf": compute_erf,
    "tanh": compute_tanh,
    "sigmoid": compute_sigmoid,
    "nn.silu": lambda x, bind: x * compute_sigmoid(x, bind),
    "nn.gelu": lambda x, bind: x * (compute_erf(bind(x * 0.5**0.5), bind) * 0.5 + 0.5),
    "nn.gelu_tanh": lambda x, bind: (
        x * compute_sigmoid(bind(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)), bind)
    ),
}


def VectorActivations() -> Any:
    """Return a pass that legalises float32 erf, tanh, sigmoid, SiLU and GELU without libm."""
    return make_rewrite_pass("vector_activations", _rewrite_activation, on_gpu=False)


def LayerNormByRows() -> Any:
    """Return a pass that legalises a float32 layer norm over the last axis as two sums."""
    return make_rewrite_pass("layer_norm", _rewrite_layer_norm, on_gpu=False)


def _build_let_expression(function: Callable[[Any, Binder], Any], x: Any) -> Any:
    """Return `function(x, bind)` as one expression, with a `Let` for each value that it binds."""
    bindings = []

    def bind(value: Any) -> Any:
        bindings.append((tirx.Var("v", compat.get_dtype(value)), value))
        return bindings[-1][0]

    body = function(bind(x), bind)
    return functools.reduce(
        lambda inner, binding: tirx.Let(*binding, inner), reversed(bindings), body
    )


def _rewrite_activation(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    function = _ACTIVATIONS.get(name := get_operator_name(call))
    if not (name and function and has_elements(call, "float32")):
        return None

    def compute(x: te.Tensor) -> te.Tensor:
        return te.compute(
            x.shape, lambda *indices: _build_let_expression(function, x[indices]), "activated"
        )

    return compat.call_te(builder, compute, call.args[0], name=name.removeprefix("nn."))


def _rewrite_layer_norm(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    if get_operator_name(call) != "nn.layer_norm":
        return None
    rank, attrs = compat.get_type(call).ndim, call.attrs
    if not all(has_elements(argument, "float32") for argument in call.args):
        return None
    axes = [int(axis) % rank for axis in attrs.axes]
    if axes != [rank - 1] or not (attrs.center and attrs.scale):
        return None

    def compute(x: te.Tensor, gain: te.Tensor, bias: te.Tensor) -> te.Tensor:
        *rows, size = x.shape

        def sum_rows(term: Callable[[Any], Any], name: str) -> te.Tensor:
            k = te.reduce_axis((0, size), "k")
            return te.compute(rows, lambda *i: te.sum(term((*i, k)), k), name)

        def subtract_mean(indices: Any) -> Any:
            return x[indices] - mean[indices[:-1]]

        count, total = size.astype("float32"), sum_rows(lambda indices: x[indices], "total")
        mean = te.compute(rows, lambda *i: total[i] / count, "mean")
        squares = sum_rows(
            lambda indices: subtract_mean(indices) * subtract_mean(indices), "squares"
        )
        scale = te.compute(rows, lambda *i: te.rsqrt(squares[i] / count + attrs.epsilon), "scale")
        return te.compute(
            x.shape,
            lambda *i: subtract_mean(i) * scale[i[:-1]] * gain[i[-1]] + bias[i[-1]],
            "result",
        )

    return compat.call_te(builder, compute, *call.args, name="layer_norm")
