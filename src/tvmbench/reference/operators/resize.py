"""The image resize operator, as ONNX specifies it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmbench.reference.operators.table import Array, OperatorTable, Rounding, get_option
from tvmbench.reference.operators.windows import Sizes, convert_layout, expand_per_axis

table = OperatorTable()
_ROUNDINGS = {
    "round": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def _compute_source_coordinates(input_size: int, output_size: int, mode: str) -> Array:
    """Return each output pixel's centre in input coordinates, using a single division."""
    indices = np.arange(output_size)
    half = ((2 * indices + 1) * input_size - output_size) / (2 * output_size)
    modes = {
        "half_pixel": half,
        "pytorch_half_pixel": half if output_size > 1 else np.zeros_like(half),
        "align_corners": indices * (input_size - 1) / max(output_size - 1, 1),
        "asymmetric": indices * input_size / output_size,
        "tf_half_pixel_for_nn": half + 0.5,
    }
    return np.asarray(get_option("coordinate_transformation_mode", mode, modes))


def _compute_cubic_weights(distance: Array, alpha: float) -> Any:
    near = ((alpha + 2) * distance - (alpha + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, alpha * (((distance - 5) * distance + 8) * distance - 4))


@table.add("image.resize2d", Rounding.RELATIVE, lambda a: sum(a["data"].shape) ** 2)
def resize2d(
    data: Array,
    size: Sizes,
    roi: Sequence[float] | None = None,
    layout: str = "NCHW",
    method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel",
    rounding_method: str = "round",
    cubic_alpha: float = -0.75,
    cubic_exclude: int = 0,
    extrapolation_value: float = 0.0,
    out_dtype: str | None = None,
) -> Array:
    x, mode = convert_layout(data, layout, "NCHW"), coordinate_transformation_mode
    radius = get_option("method", method, {"nearest_neighbor": 0, "linear": 1, "cubic": 2})
    if radius and x.dtype.kind != "f":
        raise ValueError(f"method {method!r} needs a float tensor, not {x.dtype}")
    for axis, output_size in enumerate(expand_per_axis("size", size, 2), start=2):
        input_size = x.shape[axis]
        coordinates = _compute_source_coordinates(input_size, output_size, mode)
        if not radius:
            rounding = rounding_method or ("round" if mode == "align_corners" else "floor")
            indices = get_option("rounding_method", rounding, _ROUNDINGS)(coordinates)
            x = x.take(indices.astype(int), axis, mode="clip")
            continue
        indices = np.floor(coordinates).astype(int)[:, None] + np.arange(1 - radius, 1 + radius)
        distance = np.abs(indices - coordinates[:, None])
        weights = 1 - distance if radius == 1 else _compute_cubic_weights(distance, cubic_alpha)
        if cubic_exclude and radius == 2:
            weights *= (indices >= 0) & (indices < input_size)
            weights /= weights.sum(1, keepdims=True)
        neighbors = np.moveaxis(x, axis, -1).take(indices, -1, mode="clip")
        x = np.moveaxis((neighbors * weights).sum(-1), -1, axis)
    return convert_layout(x.astype(out_dtype or x.dtype), "NCHW", layout)
