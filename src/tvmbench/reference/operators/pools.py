"""Pooling operators in one to three dimensions."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvmbench.reference.operators.summation import compute_mean, sum_arrays
from tvmbench.reference.operators.table import Array, OperatorTable, Rounding, divide
from tvmbench.reference.operators.windows import (
    SPATIAL,
    Sizes,
    WindowAxis,
    convert_layout,
    expand_per_axis,
    iter_taps,
    make_window_axes,
)

table = OperatorTable()


def _compute_max_pool(x: Array, window_axes: Sequence[WindowAxis], count_include_pad: bool) -> Any:
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return functools.reduce(np.maximum, iter_taps(x, window_axes, lowest, lowest))


def _compute_average_pool(
    x: Array, window_axes: Sequence[WindowAxis], count_include_pad: bool
) -> Array:
    counts = sum(iter_taps(np.ones(x.shape[2:], int), window_axes, int(count_include_pad), 0))
    return divide(sum_arrays(iter_taps(x, window_axes, 0, 0)), np.maximum(counts, 1))


def _compute_equal_bin_means(x: Array, counts: Sequence[int]) -> Array:
    pairs = ((count, size // count) for size, count in zip(x.shape[2:], counts, strict=True))
    binned = x.reshape(*x.shape[:2], *itertools.chain(*pairs))
    return compute_mean(binned, range(3, binned.ndim, 2))


def _register_pools(rank: int) -> None:
    planar = f"NC{SPATIAL[rank]}"

    def make_pool(combine: Any, counts_padding: bool) -> Any:
        def pool(
            data: Array,
            pool_size: Sizes = 1,
            strides: Sizes = 1,
            padding: Sizes = 0,
            dilation: Sizes = 1,
            ceil_mode: bool = False,
            count_include_pad: bool = counts_padding,
            layout: str = planar,
            out_layout: str | None = None,
        ) -> Array:
            x = convert_layout(data, layout, planar)
            window_axes = make_window_axes(
                x.shape[2:], pool_size, strides, padding, dilation, ceil_mode
            )
            return convert_layout(
                combine(x, window_axes, count_include_pad), planar, out_layout or layout
            )

        return pool

    def count_window_elements(arguments: Mapping[str, Any]) -> float:
        return math.prod(expand_per_axis("pool_size", arguments["pool_size"], rank))

    table.add(f"nn.max_pool{rank}d")(make_pool(_compute_max_pool, False))
    # In Relax, `count_include_pad` defaults to False only for avg_pool2d.
    table.add(f"nn.avg_pool{rank}d", Rounding.RELATIVE, count_window_elements)(
        make_pool(_compute_average_pool, rank != 2)
    )

    def compute_bin_size(arguments: Mapping[str, Any]) -> float:
        image = convert_layout(arguments["data"], arguments["layout"], planar).shape[2:]
        counts = expand_per_axis("output_size", arguments["output_size"] or image, rank)
        return math.prod(image) / math.prod(counts)

    @table.add(f"nn.adaptive_avg_pool{rank}d", Rounding.RELATIVE, compute_bin_size)
    def adaptive_avg_pool(
        data: Array,
        output_size: Sizes | None = None,
        layout: str = planar,
        out_layout: str | None = None,
    ) -> Array:
        x, sizes = convert_layout(data, layout, planar), np.ones((), int)
        counts = expand_per_axis("output_size", output_size or x.shape[2:], rank)
        if all(size % count == 0 for size, count in zip(x.shape[2:], counts, strict=True)):
            return convert_layout(_compute_equal_bin_means(x, counts), planar, out_layout or layout)
        for axis, count in enumerate(counts, 2):
            size = x.shape[axis]
            bins = [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
            x = np.stack([x.take(b, axis).sum(axis, dtype=x.dtype) for b in bins], axis)
            sizes = np.multiply.outer(sizes, [len(b) for b in bins])
        return convert_layout(divide(x, sizes), planar, out_layout or layout)


for _rank in SPATIAL:
    _register_pools(_rank)
