"""Reductions, scans, softmax and matrix products."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tvmbench.reference.operators.summation import (
    Axes,
    compute_cumulative_sum,
    compute_einsum,
    compute_mean,
    compute_sum,
    compute_variance,
    count_terms,
    multiply_matrices,
)
from tvmbench.reference.operators.table import (
    Array,
    OperatorTable,
    Rounding,
    TermCounter,
    cast_to_accumulator,
    require_float,
)

table = OperatorTable()


def _count_reduction_terms(arguments: Mapping[str, Any]) -> float:
    return count_terms(arguments["x"], arguments["axis"])


def _count_axis_terms(arguments: Mapping[str, Any]) -> float:
    return count_terms(arguments["data"], arguments["axis"])


def _register_reduction(
    name: str, function: Callable[..., Any], terms: TermCounter | None = None
) -> None:
    @table.add(name, Rounding.RELATIVE if terms else Rounding.NONE, terms)
    def reduce_axes(x: Array, axis: Axes = None, keepdims: bool = False) -> Any:
        axes = (axis,) if isinstance(axis, int) else axis if axis is None else tuple(axis)
        return function(x, axis=axes, keepdims=keepdims)


_register_reduction("sum", compute_sum, _count_reduction_terms)
_register_reduction("mean", compute_mean, _count_reduction_terms)
_register_reduction(
    "prod", lambda x, **options: np.prod(x, dtype=x.dtype, **options), _count_reduction_terms
)
_register_reduction("max", np.max)
_register_reduction("min", np.min)


def _register_arg_reduction(name: str, function: Callable[..., Any]) -> None:
    @table.add(name)
    def find_index(x: Array, axis: int | None = None, keepdims: bool = False) -> Any:
        # NumPy accepts axis=0 for a scalar, but Relax does not.
        normalized_axis = axis if axis is None else normalize_axis_index(axis, x.ndim)
        return function(x, normalized_axis, keepdims=keepdims)


_register_arg_reduction("argmax", np.argmax)
_register_arg_reduction("argmin", np.argmin)


@table.add(
    "matmul", Rounding.RELATIVE, lambda arguments: arguments["x1"].shape[-1], multiplies=True
)
def matmul(x1: Array, x2: Array, out_dtype: str | None = None) -> Any:
    return multiply_matrices(cast_to_accumulator(x1, out_dtype), cast_to_accumulator(x2, out_dtype))


def _subtract_maximum(data: Array, axis: int) -> Any:
    return require_float(data) - data.max(axis, keepdims=True, initial=-np.inf)


@table.add("nn.softmax", Rounding.RELATIVE, _count_axis_terms)
def softmax(data: Array, axis: int = -1) -> Any:
    weights = _subtract_maximum(data, axis)
    np.exp(weights, out=weights)
    weights /= compute_sum(weights, axis, keepdims=True)
    return weights


@table.add("nn.log_softmax", Rounding.LOGARITHMIC, _count_axis_terms)
def log_softmax(data: Array, axis: int = -1) -> Any:
    shifted = _subtract_maximum(data, axis)
    shifted -= np.log(compute_sum(np.exp(shifted), axis, keepdims=True))
    return shifted


def _compute_float_variance(x: Array, **options: Any) -> Any:
    return compute_variance(require_float(x), **options)


_register_reduction("variance", _compute_float_variance, _count_reduction_terms)
_register_reduction(
    "std",
    lambda x, **options: np.sqrt(_compute_float_variance(x, **options)),
    _count_reduction_terms,
)


def _register_scan(name: str, function: Callable[..., Any], identity: int) -> None:
    @table.add(name, Rounding.RELATIVE, _count_axis_terms)
    def scan(
        data: Array, axis: int | None = None, dtype: str | None = None, exclusive: bool = False
    ) -> Any:
        x = np.moveaxis(
            cast_to_accumulator(data.ravel() if axis is None else data, dtype), axis or 0, 0
        )
        if exclusive:
            x = np.concatenate([np.full_like(x[:1], identity), x[:-1]])
        return np.moveaxis(function(x), 0, axis or 0)


_register_scan("cumsum", compute_cumulative_sum, 0)
_register_scan("cumprod", lambda x: np.cumprod(x, 0, x.dtype), 1)


@table.add(
    "collapse_sum_to", Rounding.RELATIVE, lambda a: a["data"].size / max(math.prod(a["shape"]), 1)
)
def collapse_sum_to(data: Array, shape: Sequence[int]) -> Any:
    np.broadcast_to(np.empty(shape, bool), data.shape)  # validates `shape`
    padded_shape = [1] * (data.ndim - len(shape)) + list(shape)
    return compute_sum(
        data, axis=tuple(a for a, size in enumerate(padded_shape) if size == 1)
    ).reshape(shape)


@table.add("linear", Rounding.RELATIVE, lambda a: a["data"].shape[-1], multiplies=True)
def linear(
    data: Array, weight: Array, bias: Array | None = None, out_dtype: str | None = None
) -> Any:
    return matmul(data, weight.T, out_dtype) + (0 if bias is None else bias)


@table.add("outer", Rounding.RELATIVE)
def outer(x1: Array, x2: Array) -> Any:
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"needs two tensors of rank 1, not {x1.ndim} and {x2.ndim}")
    return np.outer(x1, x2)


@table.add("einsum", Rounding.RELATIVE, lambda a: max(x.size for x in a["operands"]))
def einsum(operands: Sequence[Array], subscripts: str) -> Any:
    return compute_einsum(subscripts, operands)
