"""Gather, scatter, search and sort operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmbench.model.errors import format_unknown_name
from tvmbench.reference.operators.table import Array, OperatorTable, Rounding, get_option

table = OperatorTable()
_COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _validate_indices(indices: Array, size: int, min_index: int = 0) -> Array:
    """Return `indices`, or raise if any is outside [min_index, size). TVM does not check them."""
    if indices.dtype.kind not in "iu":
        raise ValueError(f"indices must be integers, not {indices.dtype}")
    if indices.size and not min_index <= indices.min() <= indices.max() < size:
        raise ValueError(
            f"indices must be from {min_index} to {size - 1}; give them a range or values"
        )
    return indices


@table.add("take")
def take(x: Array, indices: Array, axis: int | None = None, mode: str = "fast") -> Any:
    if axis is None and x.ndim != 1:
        raise ValueError(f"needs an axis for a tensor of rank {x.ndim}")
    size, modes = x.shape[axis or 0], ("fast", "clip", "wrap", "nan")
    if mode not in modes:
        raise ValueError(format_unknown_name("mode", mode, modes))
    if mode == "nan":
        widths = [(0, int(dimension == (axis or 0) % x.ndim)) for dimension in range(x.ndim)]
        x = np.pad(x, widths, constant_values=np.nan)
        indices = np.where((indices >= 0) & (indices < size), indices, size)
    indices = _validate_indices(indices, size) if mode == "fast" else indices
    return np.take(x, indices, axis, mode="wrap" if mode == "wrap" else "clip")


def _make_element_index(
    data: Array, indices: Array, axis: int, allow_negative: bool
) -> tuple[Any, ...]:
    index: list[Any] = list(np.indices(indices.shape))
    index[axis] = _validate_indices(
        indices, data.shape[axis], -data.shape[axis] if allow_negative else 0
    )
    return tuple(index)


@table.add("gather_elements")
def gather_elements(data: Array, indices: Array, axis: int = 0) -> Any:
    return data[_make_element_index(data, indices, axis, allow_negative=False)]


def _make_slice_index(data: Array, indices: Array, batch_dims: int = 0) -> tuple[Any, ...]:
    batch = np.indices(indices.shape[:-1])[:batch_dims]
    columns = np.moveaxis(indices, -1, 0)
    return *batch, *(
        _validate_indices(column, data.shape[batch_dims + n]) for n, column in enumerate(columns)
    )


@table.add("gather_nd")
def gather_nd(data: Array, indices: Array, batch_dims: int = 0) -> Any:
    return data[_make_slice_index(data, indices, batch_dims)]


@table.add("index_tensor")
def index_tensor(data: Array, indices: Sequence[Array]) -> Any:
    return data[
        tuple(
            _validate_indices(index, size, -size)
            for index, size in zip(indices, data.shape, strict=False)
        )
    ]


def _scatter_updates(data: Array, index: tuple[Any, ...], updates: Array, reduction: str) -> Array:
    result, update_counts = data.copy(), np.zeros(data.shape, int)
    np.add.at(update_counts, index, 1)
    if reduction in _COMBINE:
        _COMBINE[reduction].at(result, index, updates)
    elif reduction != "update":
        raise ValueError(format_unknown_name("reduction", reduction, ["update", *_COMBINE]))
    elif update_counts.max(initial=0) > 1:
        raise ValueError("two updates of one element have no defined order")
    else:
        result[index] = updates
    return result


@table.add("scatter_elements", Rounding.RELATIVE, lambda a: a["updates"].shape[a["axis"]])
def scatter_elements(
    data: Array, indices: Array, updates: Array, axis: int = 0, reduction: str = "update"
) -> Array:
    return _scatter_updates(
        data, _make_element_index(data, indices, axis, allow_negative=True), updates, reduction
    )


@table.add("scatter_nd", Rounding.RELATIVE, lambda arguments: len(arguments["indices"]))
def scatter_nd(data: Array, indices: Array, updates: Array, reduction: str = "update") -> Array:
    return _scatter_updates(data, _make_slice_index(data, indices), updates, reduction)


@table.add("slice_scatter")
def slice_scatter(
    input_tensor: Array, src: Array, start: int, end: int, step: int, axis: int = 0
) -> Array:
    result = input_tensor.copy()
    np.moveaxis(result, axis, 0)[start:end:step] = np.moveaxis(src, axis, 0)
    return result


@table.add("bucketize")
def bucketize(
    input_tensor: Array, boundaries: Array, out_int32: bool = False, right: bool = False
) -> Any:
    buckets = np.searchsorted(boundaries, input_tensor, "right" if right else "left")
    return np.asarray(buckets, "int32" if out_int32 else "int64")


@table.add("argsort")
def argsort(data: Array, axis: int = -1, descending: bool = False, dtype: str = "int32") -> Array:
    """Return a stable argsort in which NaN is the largest value."""
    if not descending:
        return np.argsort(data, axis, kind="stable").astype(dtype)
    backward = np.argsort(np.flip(data, axis), axis, kind="stable")
    return np.asarray(data.shape[axis] - 1 - np.flip(backward, axis), dtype)


@table.add("sort")
def sort(x: Array, axis: int = -1, descending: bool = False) -> Array:
    return np.take_along_axis(x, argsort(x, axis, descending), axis)


@table.add("topk")
def topk(
    data: Array,
    k: int = 1,
    axis: int = -1,
    ret_type: str = "both",
    largest: bool = True,
    dtype: str = "int32",
) -> Any:
    order = argsort(data, axis, largest, dtype).take(range(k or data.shape[axis]), axis)
    values = np.take_along_axis(data, order, axis)
    results = {"both": [values, order], "values": values, "indices": order}
    return get_option("ret_type", ret_type, results)
