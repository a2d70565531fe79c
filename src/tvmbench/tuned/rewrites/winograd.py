"""Rewrites 3x3 convolutions as Winograd's F(m, 3), with vectors of channels.

Each tile of (m + 2) x (m + 2) inputs is transformed, multiplied by transformed weights in one
matrix product per position in the tile, and transformed back into m x m outputs.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt
from tvm import relax, te

from tvmbench.model.tuning_choices import choose
from tvmbench.tuned.core.blocks import INTRINSIC, TILE_TRANSFORM
from tvmbench.tuned.core.geometry import Convolution
from tvmbench.tuned.core.gpu import Gpu, has_tensor_cores
from tvmbench.tuned.core.layouts import NCHW, Channel, Layout
from tvmbench.tuned.core.processor import FLOAT_BYTES, L2_CACHE_BYTES, Processor
from tvmbench.tuned.core.rewriting import (
    UNFUSED,
    emit_fusable,
    get_static_shape,
    make_constant,
    make_rewrite_pass,
)
from tvmbench.tuned.microkernels import code
from tvmbench.tuned.microkernels.cuda_intrinsics import FRAGMENTS
from tvmbench.tuned.microkernels.matrix_product import build_winograd_product
from tvmbench.tuned.rewrites import conversions
from tvmbench.tuned.rewrites.conversions import Image
from tvmbench.tuned.rewrites.direct import choose_panel_width, pack_panels
from tvmbench.tuned.rules.cuda.tensor_cores import TENSOR_CORES
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import tirx

Matrix = npt.NDArray[np.float64]
# Interpolation points, by m. Those for m = 4 have less error than the standard +-1 and +-2, and
# give coefficients that float32 holds exactly.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# With fewer channels, the transforms cost more than the product saves.
_MIN_CHANNELS = 4
# Reading the weights from memory takes about as long as the products of this many tiles.
_TILES_PER_WEIGHT_READ = 12
_TILES_PER_REGISTER_TILE = 8
_FRAGMENT = FRAGMENTS["float16"][0]


def WinogradConv2d() -> Any:
    """Return a pass for dense float32 3x3 convolutions with constant weights.

    Strides and dilations must be 1. With tensor cores the pass also accepts float16 in NHWC, which
    it transforms and sums in float32. The output must then be float16, because the transformed
    tiles are rounded to float16.
    """
    return make_rewrite_pass("winograd", _rewrite_call)


def compute_error_bound(m: int) -> float:
    """Return the factor by which F(m, 3) can amplify rounding errors.

    The factor is max(|A^T| @ (row_sums(|G|) * row_sums(|B^T|))) ** 2, where B^T, G and A^T are the
    input, weight and output transforms. The factor of a direct convolution is 9.
    """
    data, weights, output = map(np.abs, _compute_transforms(m))
    return float((output @ (weights.sum(1) * data.sum(1))).max() ** 2)


def _compute_transforms(m: int) -> tuple[Matrix, Matrix, Matrix]:
    """Return the input, weight and output transforms: Cook-Toom, with a point at infinity."""
    points = np.array(_POINTS[m], float)
    others = [np.delete(points, index) for index in range(len(points))]
    data = [[*np.poly(rest)[::-1], 0] for rest in others] + [list(np.poly(points)[::-1])]
    scales = [np.prod(point - rest) for point, rest in zip(points, others, strict=True)]

    def build_vandermonde(count: int) -> Matrix:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return (
        np.array(data),
        build_vandermonde(3) / np.array([*scales, 1])[:, None],
        build_vandermonde(m).T,
    )


def _multiply_row(matrix: Matrix, row: Any, value: Callable[[int], Any]) -> Any:
    """Return `matrix[row] @ value`, as `Select`s that fold away when `row` is unrolled."""

    def compute_dot(weights: Matrix) -> Any:
        terms = (value(j) if w == 1 else value(j) * float(w) for j, w in enumerate(weights) if w)
        return functools.reduce(operator.add, terms)

    result = compute_dot(matrix[-1])
    for index in reversed(range(len(matrix) - 1)):
        result = tirx.Select(row == index, compute_dot(matrix[index]), result)
    return result


@dataclass(frozen=True)
class _Tiling:
    conv: Convolution
    m: int
    banded: bool = False
    """Whether tiles are indexed by image, row and column, instead of by one flat index."""

    @property
    def on_tensor_cores(self) -> bool:
        return not self.conv.is_float

    @property
    def span(self) -> int:
        return self.m + 2

    @property
    def counts(self) -> tuple[int, int, int]:
        """The number of images, of tile rows, and of tile columns."""
        batch, _, height, width = self.conv.output_shape
        return batch, math.ceil(height / self.m), math.ceil(width / self.m)

    @property
    def tiles(self) -> tuple[int, ...]:
        """The leading dimensions of every stage, padded to full register tiles or fragments."""
        batch, tile_rows, tile_columns = self.counts
        if self.on_tensor_cores:
            return (math.ceil(batch * tile_rows * tile_columns / _FRAGMENT) * _FRAGMENT,)
        groups = math.ceil(tile_columns / _TILES_PER_REGISTER_TILE)
        return (
            (batch, tile_rows, groups * math.ceil(tile_columns / groups))
            if self.banded
            else (batch * tile_rows * tile_columns,)
        )

    @property
    def cost(self) -> int:
        return self.span**2 * max(math.prod(self.counts), _TILES_PER_WEIGHT_READ)

    @property
    def benefits_from_bands(self) -> bool:
        """Whether to process one row of tiles (a band) at a time.

        Bands keep the transformed tiles in cache, but read the weights once per band.
        """
        inputs, outputs = self.conv.input_shape[1], self.conv.output_shape[1]
        intermediate_bytes = (
            FLOAT_BYTES * self.span**2 * math.prod(self.counts) * (inputs + outputs)
        )
        weights, tile_columns = FLOAT_BYTES * self.span**2 * inputs * outputs, self.counts[2]
        is_wide_enough = tile_columns >= (
            4 if weights <= 2 * L2_CACHE_BYTES else 2 * _TILES_PER_WEIGHT_READ
        )
        return is_wide_enough and intermediate_bytes > 2 * L2_CACHE_BYTES

    def _define_stage(
        self, name: str, rest: Sequence[int], compute_element: Any, annotation: Any = None
    ) -> te.Tensor:
        """Return a `te.compute` of `compute_element(tile_indices, *other_indices)`."""
        count = len(self.tiles)
        shape, annotations = (*self.tiles, *rest), annotation and {TILE_TRANSFORM: annotation}
        return te.compute(
            shape,
            lambda *indices: compute_element(indices[:count], *indices[count:]),
            name,
            attrs=annotations,
        )

    def transform_input(self, x: te.Tensor, layout: Layout) -> te.Tensor:
        matrix, (rows, columns) = _compute_transforms(self.m)[0], self.conv.window_axes
        batch, tile_rows, tile_columns = self.counts
        shape = (self.span, self.span, self.conv.input_shape[1])

        def gather(t: Any, i: Any, j: Any, c: Any) -> Any:
            n, y, z = (
                t
                if self.banded
                else (
                    t[0] // tile_columns // tile_rows,
                    t[0] // tile_columns % tile_rows,
                    t[0] % tile_columns,
                )
            )
            h, w = rows.get_input_index(y * self.m, i), columns.get_input_index(z * self.m, j)
            inside = tirx.all(rows.is_in_bounds(h), columns.is_in_bounds(w))
            if self.on_tensor_cores:  # mask the tiles that pad the last fragment
                inside = tirx.all(inside, n < batch)
            value = x[layout.get_indices(n, Channel(c, 0, 1), h, w)].astype("float32")
            return tirx.if_then_else(inside, value, 0.0)

        tiles = self._define_stage("tiles", shape, gather)
        half = self._define_stage(
            "half",
            shape,
            lambda t, i, j, c: _multiply_row(matrix, i, lambda a: tiles[(*t, a, j, c)]),
        )
        annotation = {"axes": [-3, -2], "size": self.span, "blocked": False}
        return self._define_stage(
            "transformed",
            shape,
            lambda t, i, j, c: _multiply_row(matrix, j, lambda b: half[(*t, i, b, c)]).astype(
                self.conv.dtypes[0]
            ),
            annotation,
        )

    def transform_weights(self, width: int) -> npt.NDArray[Any]:
        """Transform the weights to (i, j, panel, input, output in panel), rounding once."""
        matrix = _compute_transforms(self.m)[1]
        transformed = np.tensordot(
            self.conv.get_filters(), np.kron(matrix, matrix).reshape(-1, 3, 3), ((2, 3), (1, 2))
        )
        transformed = transformed.astype(self.conv.dtypes[1]).reshape(
            *transformed.shape[:2], self.span, self.span
        )
        return pack_panels(transformed, width).transpose(2, 3, 0, 1, 4)

    def multiply(self, tiles: te.Tensor, weights: te.Tensor) -> te.Tensor:
        span, _, panels, channels, width = weights.shape
        c = te.reduce_axis((0, channels), "c")

        def compute_element(*indices: Any) -> Any:
            *t, i, j, panel, k = indices
            pair = tiles[(*t, i, j, c)], weights[i, j, panel, c, k]
            return te.sum(pair[0].astype("float32") * pair[1].astype("float32"), c)

        shape = (*self.tiles, span, span, panels, width)
        fragments = {TENSOR_CORES: {"kind": "float16", "row": 0, "columns": 3, "column": 4}}
        annotations = fragments if self.on_tensor_cores else {INTRINSIC: "outer_product"}
        return te.compute(shape, compute_element, "product", attrs=annotations)

    def transform_output(self, product: te.Tensor, layout: Layout) -> te.Tensor:
        m, (_, tile_rows, tile_columns) = self.m, self.counts
        matrix = _compute_transforms(m)[2]
        width, channels = product.shape[-1], self.conv.output_shape[1]

        def transform_columns(t: Any, i: Any, j: Any, k: Any) -> Any:
            return _multiply_row(matrix, i, lambda a: product[(*t, a, j, k // width, k % width)])

        half = self._define_stage("rows", (m, self.span, channels), transform_columns)
        axes = [-2, -1] if layout == NCHW else [-3, -2]
        annotation = {"axes": axes, "size": m, "blocked": bool(layout.block)}
        output_tiles = self._define_stage(
            "whole",
            (m, m, channels),
            lambda t, i, j, k: _multiply_row(matrix, j, lambda b: half[(*t, i, b, k)]),
            annotation,
        )

        def compute_pixel(n: Any, k: Channel, h: Any, w: Any) -> Any:
            t = (
                (n, h // m, w // m)
                if self.banded
                else ((n * tile_rows + h // m) * tile_columns + w // m,)
            )
            return output_tiles[(*t, h % m, w % m, k.flat_index)].astype(self.conv.dtypes[2])

        return layout.compute(self.conv.output_shape, compute_pixel, "image")


def _is_supported(conv: Convolution) -> bool:
    is_3x3 = all(
        (axis.window, axis.stride, axis.dilation) == (3, 1, 1) for axis in conv.window_axes
    )
    wide = min(conv.input_shape[1], conv.output_shape[1]) >= _MIN_CHANNELS
    is_float16 = set(conv.dtypes) == {"float16"} and conv.layout == "NHWC"
    has_full_fragments = not (conv.input_shape[1] % _FRAGMENT or conv.output_shape[1] % _FRAGMENT)
    has_supported_dtypes = conv.is_float or (
        is_float16 and has_full_fragments and has_tensor_cores()
    )
    return (
        is_3x3 and wide and conv.groups == 1 and has_supported_dtypes and conv.has_constant_weights
    )


def _choose_tiling(conv: Convolution) -> _Tiling:
    if not conv.is_float:  # F(4,3) would amplify float16's rounding too much
        return _Tiling(conv, 2)
    cheapest = min(_POINTS, key=lambda m: _Tiling(conv, m).cost)
    name = f"winograd {conv.input_shape} to {conv.output_shape}"
    tiling = _Tiling(conv, choose(f"{name}: tile", cheapest, _POINTS))
    if min(tiling.counts[1:]) == 1 or Gpu.get_current():
        return tiling
    return replace(
        tiling, banded=choose(f"{name}: bands", tiling.benefits_from_bands, (False, True))
    )


def _choose_layout(conv: Convolution, channels: int) -> Layout:
    """Return a blocked layout for NCHW on a CPU, and otherwise the layout of `conv`."""
    if conv.layout == "NHWC" or Gpu.get_current():
        return Layout(conv.layout)
    return Layout.choose_for_channels(channels, Processor.get_current().lanes)


def _rewrite_call(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    if not ((conv := Convolution.from_call(call)) and _is_supported(conv)):
        return None
    tiling, layout = _choose_tiling(conv), _choose_layout(conv, conv.output_shape[1])
    data = conversions.get_conv_input(builder, conv, _choose_layout(conv, conv.input_shape[1]))
    width = (
        _FRAGMENT
        if Gpu.get_current()
        else choose_panel_width(conv.output_shape[1], Processor.get_current().lanes)
    )
    weights = tiling.transform_weights(width)
    transform_input = functools.partial(tiling.transform_input, layout=data.layout)
    transform_output = functools.partial(tiling.transform_output, layout=layout)

    def emit_stage(name: str, compute: Callable[..., te.Tensor], *arguments: Any) -> Any:
        # Tiles overlap, so a fused producer would be computed more than once.
        return compat.emit_te(builder, compute, *arguments, name=f"winograd_{name}", attrs=UNFUSED)

    if tiling.banded:
        operands = data.value, make_constant(weights)
        image = emit_fusable(
            builder,
            "winograd",
            lambda x, w: transform_output(tiling.multiply(transform_input(x), w)),
            *operands,
        )
    else:
        tiles = emit_stage("input", transform_input, data.value)
        if Gpu.get_current():
            product = emit_stage("product", tiling.multiply, tiles, make_constant(weights))
        else:
            panels = weights.reshape(-1, conv.input_shape[1], width)
            function = build_winograd_product(get_static_shape(tiles) or (), panels.shape)
            product = builder.emit(
                code.call_kernel(
                    builder,
                    "winograd_product",
                    function,
                    [tiles, make_constant(panels)],
                    attrs=UNFUSED,
                )
            )
        image = emit_fusable(builder, "winograd_output", transform_output, product)
    return conversions.make_conv_result(builder, conv, Image(image, layout))
