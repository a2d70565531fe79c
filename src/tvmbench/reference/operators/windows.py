"""Sliding-window geometry for convolutions and pooling. A tap is one offset within the window."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmbench.reference.operators.table import Array

Sizes = int | Sequence[int]
SPATIAL = {1: "W", 2: "HW", 3: "DHW"}


def convert_layout(x: Array, layout: str, target_layout: str) -> Array:
    """Transpose `x` from `layout` to `target_layout`, such as from NHWC to NCHW."""
    if sorted(layout) != sorted(target_layout):
        raise ValueError(f"can't convert the layout {layout!r} to {target_layout!r}")
    if x.ndim != len(layout):
        raise ValueError(f"the layout {layout!r} needs {len(layout)} dimensions, not {x.ndim}")
    return x.transpose([layout.index(axis) for axis in target_layout])


def expand_per_axis(name: str, sizes: Sizes, rank: int, minimum: int = 1) -> list[int]:
    """Validate a size or a list of sizes, and expand it to one for each spatial axis."""
    values = [sizes] if isinstance(sizes, int) else list(sizes)
    if len(values) not in (1, rank) or not all(type(v) is int and v >= minimum for v in values):
        counts = "one" if rank == 1 else f"one or {('two', 'three')[rank - 2]}"
        raise ValueError(f"{name} takes {counts} integers >= {minimum}, not {sizes}")
    return values * (rank // len(values))


def split_padding(padding: Sizes, rank: int) -> list[list[int]]:
    """Return the padding before, and the padding after, each spatial axis."""
    sides = [padding, padding]
    if isinstance(padding, Sequence) and len(padding) == 2 * rank:
        sides = [padding[:rank], padding[rank:]]
    return [expand_per_axis("padding", side, rank, minimum=0) for side in sides]


@dataclass(frozen=True)
class WindowAxis:
    """The geometry of a sliding window along one axis. `before` and `after` are the padding."""

    size: int
    window: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil_mode: bool

    @property
    def span(self) -> int:
        return self.dilation * (self.window - 1) + 1

    @property
    def count(self) -> int:
        max_offset = self.before + self.size + self.after - self.span
        if max_offset < 0:
            raise ValueError("the window is larger than the padded input")
        count = (max_offset + (self.stride - 1) * self.ceil_mode) // self.stride + 1
        # Rounding up must not add a window that starts after the data.
        return count - (self.ceil_mode and (count - 1) * self.stride >= self.before + self.size)

    def get_tap_slice(self, offset: int) -> slice:
        start = offset * self.dilation
        return slice(start, start + (self.count - 1) * self.stride + 1, self.stride)


def make_window_axes(
    image: Sequence[int], window: Sizes, strides: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> list[WindowAxis]:
    """Return a `WindowAxis` for each of the spatial sizes in `image`."""
    rank = len(image)
    columns = (
        image,
        expand_per_axis("the window", window, rank),
        expand_per_axis("strides", strides, rank),
        expand_per_axis("dilation", dilation, rank),
        *split_padding(padding, rank),
        [ceil] * rank,
    )
    return [WindowAxis(*row) for row in zip(*columns, strict=True)]


def iter_tap_indices(window_axes: Sequence[WindowAxis]) -> Iterator[tuple[Any, ...]]:
    """Yield the index of each tap into the padded image, in row-major order."""
    for offsets in np.ndindex(*(window_axis.window for window_axis in window_axes)):
        yield (
            ...,
            *(
                axis.get_tap_slice(offset)
                for axis, offset in zip(window_axes, offsets, strict=True)
            ),
        )


def iter_taps(
    x: Array, window_axes: Sequence[WindowAxis], fill: Any, overhang: Any
) -> Iterator[Array]:
    """Yield the elements of the padded `x` that each tap reads.

    `fill` is the padding value. `overhang` is the value beyond the padding, read in ceil mode.
    """
    leading_axes = [(0, 0)] * (x.ndim - len(window_axes))
    x = np.pad(x, leading_axes + [(s.before, s.after) for s in window_axes], constant_values=fill)
    if window_axes[0].ceil_mode:
        x = np.pad(x, leading_axes + [(0, s.stride) for s in window_axes], constant_values=overhang)
    return (x[index] for index in iter_tap_indices(window_axes))
