"""Operators that create a tensor from a shape and scalar arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmbench.reference.operators.table import Array, OperatorTable, Rounding

table = OperatorTable()


def _register_constant(name: str, value: int) -> None:
    @table.add(name)
    def fill(shape: Sequence[int], dtype: str) -> Array:
        return np.broadcast_to(np.array(value, dtype), shape)

    @table.add(f"{name}_like")
    def fill_like(x: Array, dtype: str | None = None) -> Array:
        return np.full_like(x, value, dtype)


_register_constant("zeros", 0)
_register_constant("ones", 1)


@table.add("full")
def full(shape: Sequence[int], fill_value: Array, dtype: str | None = None) -> Array:
    return np.broadcast_to(fill_value.astype(dtype or fill_value.dtype), shape)


@table.add("full_like")
def full_like(x: Array, fill_value: Array, dtype: str | None = None) -> Array:
    return np.full_like(x, fill_value, dtype)


@table.add("arange", Rounding.ABSOLUTE)
def arange(
    start: float, end: float | None = None, step: float = 1, dtype: str | None = None
) -> Any:
    numbers = (0, start, step) if end is None else (start, end, step)
    has_floats = any(isinstance(number, float) for number in numbers)
    return np.arange(*numbers).astype(dtype or ("float32" if has_floats else "int64"))


@table.add("eye")
def eye(n: int, m: int | None = None, k: int = 0, dtype: str = "float32") -> Array:
    return np.eye(n, m, k, dtype)


@table.add("one_hot")
def one_hot(indices: Array, on_value: float, off_value: float, depth: int, axis: int = -1) -> Array:
    """One-hot encode. Relax treats a Python number as a float64 or an int64."""
    hot = np.where(indices[..., None] == np.arange(depth), on_value, off_value)
    return np.moveaxis(hot, -1, axis)
