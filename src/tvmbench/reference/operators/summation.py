"""Summation primitives for the reference operators, with a configurable summation order.

By default NumPy sums pairwise, here in float64. A compiled loop sums sequentially, so the rounding
errors of terms with the same sign accumulate: in float32, a million times 0.1 gives 100958.
"""

import contextlib
import math
from collections.abc import Generator, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tvmbench.reference.operators.table import Array, divide

Axes = int | Sequence[int] | None
_TERMS_PER_CHUNK = 2**20
_MAX_MATERIALIZED_TERMS = 2**25
# The terms mostly share a sign if |sum(terms)| exceeds this fraction of sum(|terms|).
_SAME_SIGN_FRACTION = 0.5


@dataclass(frozen=True)
class SummationOrder:
    """A summation order: each of `lanes` accumulators adds every `lanes`th term, left to right."""

    dtype: str
    lanes: int
    combines_sequentially: bool = False
    """Whether `compute_sum` also adds the accumulators sequentially in `dtype`."""


_ORDER: ContextVar[SummationOrder | None] = ContextVar("order", default=None)


@contextlib.contextmanager
def use_summation_order(order: SummationOrder) -> Generator[None]:
    """Make this module's float sums follow `order` inside the context."""
    token = _ORDER.set(order)
    try:
        yield
    finally:
        _ORDER.reset(token)


def _get_order(x: Array) -> SummationOrder | None:
    return _ORDER.get() if x.dtype.kind == "f" and x.size else None


def _accumulate(sums: Array, terms: Array) -> Array:
    """Add the terms to the per-lane sums. Axis 0 indexes both the terms and the lanes."""
    padding = np.zeros((-len(terms) % len(sums), *sums.shape[1:]), sums.dtype)
    rounds = np.concatenate([sums, terms, padding], dtype=sums.dtype).reshape(-1, *sums.shape)
    return np.asarray(np.cumsum(rounds, axis=0)[-1])


def compute_sum(x: Array, axis: Axes = None, keepdims: bool = False) -> Any:
    """Compute `np.sum` in the current summation order, if one is set."""
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if not (order := _get_order(x)):
        return np.sum(x, axes, x.dtype, keepdims=keepdims)  # type: ignore[call-overload]
    output_shape = [size for dimension, size in enumerate(x.shape) if dimension not in axes]
    terms = np.moveaxis(x, sorted(axes), range(len(axes))).reshape(-1, *output_shape)
    sums = _accumulate(np.zeros((order.lanes, *output_shape), order.dtype), terms)
    if order.combines_sequentially:
        sums = np.cumsum(sums, 0)[-1:]
    sums = sums.sum(0, x.dtype)
    return np.expand_dims(sums, axes) if keepdims else sums


def count_terms(x: Array, axis: Axes) -> int:
    return x.size if axis is None else math.prod(x.shape[dimension] for dimension in np.ravel(axis))


def compute_mean(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    return divide(np.asarray(compute_sum(x, axis, keepdims)), count_terms(x, axis))


def compute_variance(x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    centre = compute_mean(x, axis, keepdims=True)
    if order := _get_order(x):
        centre = centre.astype(order.dtype)
    return compute_mean((x - centre) ** 2, axis, keepdims)


def compute_cumulative_sum(x: Array) -> Array:
    """Compute the cumulative sum along axis 0."""
    order = _get_order(x)
    return np.cumsum(x, 0, order.dtype if order else x.dtype).astype(x.dtype, copy=False)


def multiply_matrices(a: Array, b: Array, start: Array | None = None) -> Any:
    """Compute `start + a @ b`, following the summation order if the terms mostly have one sign."""
    result = np.matmul(a, b) if start is None else start + np.matmul(a, b)
    order = _get_order(a)
    if not order or not np.any(
        np.abs(result) > _SAME_SIGN_FRACTION * np.matmul(np.abs(a), np.abs(b))
    ):
        return result
    rows, columns = np.atleast_2d(a), b if b.ndim > 1 else b[:, None]
    left, right = np.broadcast_arrays(rows[..., None], columns[..., None, :, :])
    left, right = np.moveaxis(left, -2, 0), np.moveaxis(right, -2, 0)
    sums = np.zeros((order.lanes, *left.shape[1:]), order.dtype)
    sums[0] = 0 if start is None else start
    step = order.lanes * max(_TERMS_PER_CHUNK // sums.size, 1)
    for first in range(0, len(left), step):
        sums = _accumulate(sums, left[first : first + step] * right[first : first + step])
    return sums.sum(0, result.dtype).reshape(result.shape)


def compute_einsum(subscripts: str, operands: Sequence[Array]) -> Any:
    """Compute `np.einsum`, in the current summation order if `subscripts` has `->` and no `...`."""
    input_subscripts, arrow, output_subscripts = subscripts.replace(" ", "").partition("->")
    sizes = {
        letter: size
        for letters, x in zip(input_subscripts.split(","), operands, strict=False)
        for letter, size in zip(letters, x.shape, strict=False)
    }
    fits = math.prod(sizes.values()) <= _MAX_MATERIALIZED_TERMS
    if not (_get_order(operands[0]) and arrow and fits) or "." in subscripts:
        return np.einsum(subscripts, *operands)
    summed = "".join(letter for letter in sizes if letter not in output_subscripts)
    return compute_sum(
        np.einsum(f"{input_subscripts}->{summed}{output_subscripts}", *operands), range(len(summed))
    )


def sum_arrays(arrays: Iterable[Array]) -> Array:
    """Add `arrays` sequentially, in the dtype of the current summation order."""
    first, *rest = arrays
    order = _get_order(first)
    sums = first.astype(order.dtype if order else first.dtype)
    for array in rest:
        sums += array
    return sums.astype(first.dtype, copy=False)
