"""Operators that reshape, slice or rearrange a tensor without arithmetic."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from tvmbench.reference.operators.table import Array, OperatorTable, get_option

table = OperatorTable()
_MAX_SECTIONS = 10_000
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@table.add("reshape")
def reshape(x: Array, shape: Sequence[int]) -> Array:
    # In Relax, a size of 0 copies the input's size on that axis.
    return x.reshape([x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)])


@table.add("flatten")
def flatten(x: Array) -> Array:
    return x.ravel()


@table.add("nn.batch_flatten")
def batch_flatten(data: Array) -> Array:
    return data.reshape(data.shape[0], math.prod(data.shape[1:]))


@table.add("squeeze")
def squeeze(x: Array, axis: int | Sequence[int] | None = None) -> Array:
    return np.squeeze(x, tuple(axis) if isinstance(axis, Sequence) else axis)


@table.add("expand_dims")
def expand_dims(x: Array, axis: int | Sequence[int]) -> Array:
    return np.expand_dims(x, axis if isinstance(axis, int) else tuple(axis))


@table.add("permute_dims")
def permute_dims(x: Array, axes: Sequence[int] | None = None) -> Array:
    return np.transpose(x, axes)


@table.add("broadcast_to")
def broadcast_to(x: Array, shape: Sequence[int]) -> Array:
    return np.broadcast_to(x, shape)


@table.add("concat")
def concat(tensors: Sequence[Array], axis: int | None = 0) -> Array:
    return np.concatenate(tensors, axis)


@table.add("split")
def split(x: Array, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    boundaries = indices_or_sections
    if isinstance(boundaries, int):
        if boundaries > _MAX_SECTIONS:
            raise ValueError(f"it has more than the limit of {_MAX_SECTIONS:,} sections")
        # The section size is rounded up, so the last section may be smaller.
        boundaries = [-(-x.shape[axis] // boundaries) * section for section in range(1, boundaries)]
    return np.split(x, boundaries, axis)


@table.add("strided_slice")
def strided_slice(
    x: Array,
    axes: Sequence[int],
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int] | None = None,
    assume_inbound: bool = False,
) -> Array:
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, begin, end, strides or [1] * len(axes), strict=True):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


@table.add("nn.pad")
def pad(
    data: Array, pad_width: Sequence[int], pad_mode: str = "constant", pad_value: float = 0.0
) -> Array:
    mode = get_option("pad_mode", pad_mode, _PAD_MODES)
    if np.shape(pad_width) != (2 * data.ndim,):
        raise ValueError(
            f"pad_width must be a flat list of {2 * data.ndim} sizes, two for each axis"
        )
    fill = {"constant_values": pad_value} if pad_mode == "constant" else {}
    widths = np.reshape(pad_width, (-1, 2))
    return np.asarray(np.pad(data, widths, mode, **fill))


@table.add("stack")
def stack(tensors: Sequence[Array], axis: int = 0) -> Array:
    return np.stack(tensors, axis)


@table.add("flip")
def flip(data: Array, axis: int) -> Array:
    return np.flip(data, axis)


@table.add("tile")
def tile(data: Array, repeats: int | Sequence[int]) -> Array:
    return np.tile(data, repeats)


@table.add("repeat")
def repeat(data: Array, repeats: int, axis: int | None = None) -> Array:
    return np.repeat(data, repeats, axis)


@table.add("tril")
def tril(x: Array, k: int = 0) -> Array:
    return np.tril(_require_matrices(x), k)


@table.add("triu")
def triu(x: Array, k: int = 0) -> Array:
    return np.triu(_require_matrices(x), k)


def _require_matrices(x: Array) -> Array:
    if x.ndim < 2:
        raise ValueError(f"needs a tensor of rank 2 or more, not {x.ndim}")
    return x


@table.add("meshgrid")
def meshgrid(tensors: Sequence[Array], indexing: Literal["ij", "xy"] = "ij") -> list[Array]:
    return list(np.meshgrid(*tensors, indexing=indexing))


@table.add("nn.pixel_shuffle")
def pixel_shuffle(data: Array, upscale_factor: int) -> Array:
    (*batch, _, height, width), r = data.shape, upscale_factor
    split = data.reshape(*batch, -1, r, r, height, width)
    return np.reshape(np.einsum("...abhw->...hawb", split), (*batch, -1, height * r, width * r))


@table.add("shape_of")
def shape_of(expr: Array) -> Array:
    return np.array(expr.shape, np.int64)


@table.add("shape_to_tensor")
def shape_to_tensor(expr: Sequence[int]) -> Array:
    return np.array(expr, np.int64)


@table.add("tensor_to_shape")
def tensor_to_shape(expr: Array) -> Array:
    if expr.ndim != 1 or expr.dtype.kind not in "iu":
        raise ValueError(f"needs a vector of integers, not {expr.dtype}{list(expr.shape)}")
    return expr.astype(np.int64)
