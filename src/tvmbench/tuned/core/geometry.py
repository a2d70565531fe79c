"""Layout-independent sizes of convolutions and pools."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from tvm import relax

from tvmbench.tuned.core.rewriting import get_operator_name, get_static_shape, get_tensor_dtype
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import tirx


@dataclass(frozen=True)
class WindowAxis:
    """One axis of a sliding window: `size` inputs, leading `padding`, and `count` outputs.

    A tap is a position within the window.
    """

    size: int
    window: int
    stride: int
    dilation: int
    padding: int
    count: int

    def get_input_index(self, position: Any, tap: Any) -> Any:
        return position * self.stride + tap * self.dilation - self.padding

    def get_padded_index(self, position: Any, tap: Any) -> Any:
        return self.get_input_index(position, tap) + self.padding

    @property
    def span(self) -> int:
        """The number of elements of the padded input that the windows cover."""
        return int(self.get_padded_index(self.count - 1, self.window - 1)) + 1

    @property
    def is_unpadded(self) -> bool:
        return self.padding == 0 and self.span <= self.size

    def map_inputs_to_taps(self, start: int, count: int) -> dict[int, list[tuple[int, int]]]:
        """Map each input index of `count` outputs from `start` to its (output, tap) pairs."""
        taps = defaultdict(list)
        for position, tap in itertools.product(range(count), range(self.window)):
            taps[self.get_input_index(start + position, tap)].append((position, tap))
        return dict(sorted(taps.items()))

    def is_in_bounds(self, position: Any) -> Any:
        return tirx.all(position >= 0, position < self.size)

    def __str__(self) -> str:
        return f"{self.size}/{self.window},{self.stride},{self.dilation},{self.padding}"


def get_sizes(value: Any, layout: str, axes: str) -> list[int] | None:
    """Return the sizes of `value` in the order of `axes`, or None if dynamic, blocked or empty."""
    shape = get_static_shape(value)
    if not shape or 0 in shape or sorted(layout) != sorted(axes) or len(shape) != len(axes):
        return None
    return [shape[layout.index(axis)] for axis in axes]


def make_window_axes(
    attrs: Any, input_shape: list[int], window: list[int], output_shape: list[int]
) -> list[WindowAxis]:
    """Return the row axis and the column axis of a window. Both shapes are in NCHW order."""
    padding = list(attrs.padding)[:2]
    fields = input_shape[2:], window, attrs.strides, attrs.dilation, padding, output_shape[2:]
    return [WindowAxis(*map(int, values)) for values in zip(*fields, strict=True)]


@dataclass(frozen=True)
class Convolution:
    """A 2-D convolution of static sizes, from NCHW to NCHW or from NHWC to NHWC."""

    data: Any
    weights: Any
    layout: str
    kernel_layout: str
    input_shape: list[int]
    output_shape: list[int]
    """Both shapes are in NCHW order, whatever the layout."""
    groups: int
    rows: WindowAxis
    columns: WindowAxis
    dtypes: tuple[str, ...]
    """The dtypes of the data, the weights and the result."""

    @classmethod
    def from_call(cls, call: relax.Call) -> "Convolution | None":
        if get_operator_name(call) != "nn.conv2d":
            return None
        attrs, (data, weights) = call.attrs, call.args
        layout, kernel_layout = str(attrs.data_layout), str(attrs.kernel_layout)
        input_shape, output_shape = get_sizes(data, layout, "NCHW"), get_sizes(call, layout, "NCHW")
        filters = get_sizes(weights, kernel_layout, "OIHW")
        if layout not in ("NCHW", "NHWC") or attrs.out_layout != layout:
            return None
        if not (input_shape and output_shape and filters):
            return None
        rows, columns = make_window_axes(attrs, input_shape, filters[2:], output_shape)
        dtypes = tuple(map(get_tensor_dtype, (data, weights, call)))
        groups = int(attrs.groups)
        return cls(
            data,
            weights,
            layout,
            kernel_layout,
            input_shape,
            output_shape,
            groups,
            rows,
            columns,
            dtypes,
        )

    @property
    def is_float(self) -> bool:
        return set(self.dtypes) == {"float32"}

    @property
    def has_constant_weights(self) -> bool:
        return compat.is_constant(self.weights)

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.input_shape[1] > 1

    @property
    def is_pointwise(self) -> bool:
        """Whether the convolution is 1x1, ungrouped and unpadded."""
        return self.groups == 1 and all(a.window == 1 and a.is_unpadded for a in self.window_axes)

    @property
    def window_axes(self) -> tuple[WindowAxis, WindowAxis]:
        return self.rows, self.columns

    def get_filters(self) -> npt.NDArray[Any]:
        """Return the constant weights in OIHW order."""
        order = [self.kernel_layout.index(axis) for axis in "OIHW"]
        return np.transpose(compat.get_constant_array(self.weights), order)  # type: ignore[no-any-return]
