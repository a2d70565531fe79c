"""Elementwise operators."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tvmbench.reference.operators.table import (
    Array,
    OperatorTable,
    Rounding,
    divide,
    require_float,
    require_nonzero,
)

table = OperatorTable()
NONE, RELATIVE, ABSOLUTE = Rounding.NONE, Rounding.RELATIVE, Rounding.ABSOLUTE
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _compute_erf(x: Array) -> Any:
    from scipy.special import erf  # imported lazily, because the import is slow

    return erf(x)


def _compute_sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _compute_gelu_tanh(x: Array) -> Any:
    return x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


def _compute_power(x: Array, y: Array) -> Any:
    # For a scalar exponent of 0.5 NumPy calls sqrt, whose result differs at -inf.
    return np.power(*map(np.array, np.broadcast_arrays(require_float(x), y)))


def _validate_shift(bits: Array) -> Array:
    if bits.size and not 0 <= bits.min() <= bits.max() < 8 * bits.itemsize:
        raise ValueError(f"the shift must be in [0, {8 * bits.itemsize}); give it a range")
    return bits


def _register_unary(name: str, rounding: Rounding, function: Callable[[Array], Any]) -> None:
    # In Relax, the unary operators that have a rounding error accept only floats.
    def apply_unary(x: Array) -> Any:
        return function(x if rounding is NONE else require_float(x))

    def apply_activation(data: Array) -> Any:  # Relax names the operand `data` in `nn`
        return apply_unary(data)

    table.add(name, rounding)(apply_activation if name.startswith("nn.") else apply_unary)


def _register_binary(name: str, rounding: Rounding, function: Callable[..., Any]) -> None:
    # A remainder is computed by subtraction, so its operands are perturbed like those of a sum.
    @table.add(name, rounding, (lambda _: 1) if name in ("mod", "floor_mod") else None)
    def apply_binary(x1: Array, x2: Array) -> Any:
        return function(x1, x2)


def _get_ufuncs(names: str) -> dict[str, Callable[..., Any]]:
    """Return NumPy's function for each of the space-separated `names`."""
    return {name: getattr(np, name) for name in names.split()}


_UNARY: dict[Rounding, dict[str, Callable[..., Any]]] = {
    NONE: {
        **_get_ufuncs("abs negative floor ceil round trunc sign isnan isinf isfinite bitwise_not"),
        "logical_not": lambda x: np.logical_not(x).astype(x.dtype),
        "nn.relu": lambda x: np.maximum(x, x.dtype.type(0)),
        "nn.relu6": lambda x: np.clip(x, 0, 6),
    },
    RELATIVE: {
        **_get_ufuncs("exp log sqrt sin cos tan sinh cosh asin acos atan asinh acosh atanh"),
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "sigmoid": _compute_sigmoid,
        "nn.silu": lambda x: x * _compute_sigmoid(x),
    },
    ABSOLUTE: {
        **_get_ufuncs("tanh"),
        "erf": _compute_erf,
        "nn.gelu": lambda x: x * (1 + _compute_erf(x * 0.5**0.5)) / 2,
        "nn.gelu_tanh": _compute_gelu_tanh,
        "nn.selu": lambda x: _SELU_SCALE * np.where(x > 0, x, _SELU_ALPHA * np.expm1(x)),
    },
}
_BINARY: dict[Rounding, dict[str, Callable[..., Any]]] = {
    NONE: {
        **_get_ufuncs("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"),
        **_get_ufuncs("maximum minimum equal not_equal less less_equal greater greater_equal"),
        "left_shift": lambda x, y: x << _validate_shift(y),
        "right_shift": lambda x, y: x >> _validate_shift(y),
    },
    RELATIVE: {
        **_get_ufuncs("add subtract multiply"),
        "divide": divide,
        "power": _compute_power,
        "floor_divide": lambda x, y: np.floor_divide(x, require_nonzero(y)),
        "floor_mod": lambda x, y: np.mod(x, require_nonzero(y)),
        "mod": lambda x, y: np.fmod(x, require_nonzero(y)),
        "atan2": lambda x, y: np.arctan2(require_float(x), y),
    },
    ABSOLUTE: {"log_add_exp": lambda x, y: np.logaddexp(require_float(x), y)},
}
for _rounding in (NONE, RELATIVE, ABSOLUTE):
    for _name, _function in _UNARY[_rounding].items():
        _register_unary(_name, _rounding, _function)
    for _name, _function in _BINARY[_rounding].items():
        _register_binary(_name, _rounding, _function)


@table.add("square", RELATIVE)
def square(x: Array) -> Any:
    return x * x


@table.add("nn.leakyrelu", RELATIVE)
def leakyrelu(data: Array, alpha: float = 0.01) -> Array:
    return np.where(require_float(data) > 0, data, data * alpha)


@table.add("clip")
def clip(x: Array, min: float, max: float) -> Array:
    return np.maximum(np.minimum(x, max), min).astype(x.dtype)


@table.add("where")
def where(condition: Array, x1: Array, x2: Array) -> Array:
    if condition.dtype != bool:
        raise ValueError(f"the condition must be a bool tensor, not {condition.dtype}")
    return np.where(condition, x1, x2)


@table.add("astype")
def astype(x: Array, dtype: str) -> Array:
    if x.dtype.kind == "f" and np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        if not np.all((x > limits.min - 1) & (x < limits.max + 1)):
            raise ValueError(f"a float outside the range of {dtype} has no defined conversion")
    return x.astype(dtype)


@table.add("nn.softplus", ABSOLUTE)
def softplus(data: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    return np.where(
        data * beta > threshold, data, np.logaddexp(0, require_float(data) * beta) / beta
    )


@table.add("nn.prelu", RELATIVE)
def prelu(data: Array, alpha: Array, axis: int = 1) -> Array:
    slopes = _align_to_axis(alpha.ravel(), data, axis)
    return np.where(require_float(data) > 0, data, data * slopes)


@table.add("ewise_fma", RELATIVE, lambda _: 2)
def ewise_fma(x1: Array, x2: Array, x3: Array) -> Any:
    return x1 * x2 + x3


@table.add("masked_fill")
def masked_fill(x: Array, mask: Array, value: Array) -> Array:
    return where(mask, value.astype(x.dtype), x)


def _align_to_axis(values: Array, x: Array, axis: int) -> Array:
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.ndim else values


@table.add("quantize")
def quantize(
    data: Array, scale: Array, zero_point: Array, axis: int = -1, out_dtype: str = "int8"
) -> Array:
    steps = np.rint(require_float(data) / _align_to_axis(scale, data, axis))
    limits = np.iinfo(out_dtype)
    clipped = np.clip(steps + _align_to_axis(zero_point, data, axis), limits.min, limits.max)
    return np.asarray(clipped, out_dtype)


@table.add("dequantize", RELATIVE)
def dequantize(
    data: Array, scale: Array, zero_point: Array, axis: int = -1, out_dtype: str = "float32"
) -> Any:
    steps = data.astype(np.float64) - _align_to_axis(zero_point, data, axis)
    return steps * _align_to_axis(scale, data, axis)


@table.add("nn.dropout")
def dropout(data: Array, rate: float = 0.5) -> list[Array]:
    """Return `data` unchanged, as in inference, and a mask of ones."""
    return [data, np.ones_like(data)]
