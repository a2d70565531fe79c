"""Saves and loads the .npy files in which the harness and the workers exchange tensors.

The .npy format has no int4, bfloat16 or float8, so those dtypes are encoded in the file name.
"""

from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from tvmbench.model.case import NARROW_FLOATS

PACKED_SUFFIX = ".int4.npy"
"""The suffix of a file whose int8 values stand for int4."""


def is_float(dtype: Any) -> bool:
    """Return whether `dtype` is a floating-point type, including bfloat16 and float8."""
    return "float" in str(dtype)


def get_float_limits(dtype: Any) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def widen_narrow_floats(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Convert a bfloat16 or float8 `array` to float32, and return any other unchanged."""
    return array.astype(np.float32) if array.dtype.name in NARROW_FLOATS else array


def save_array(stem: str | Path, array: npt.NDArray[Any], packed: bool = False) -> str:
    """Save `array` and return its path: `stem` plus a suffix. `packed` marks int8 data as int4."""
    suffix = PACKED_SUFFIX if packed else ".npy"
    if array.dtype.name in NARROW_FLOATS:
        suffix, array = f".{array.dtype.name}.npy", array.view(f"u{array.itemsize}")
    np.save(path := f"{stem}{suffix}", array)
    return path


def load_array(path: str) -> npt.NDArray[Any]:
    """Memory-map, read-only, a file that `save_array` wrote."""
    array: npt.NDArray[Any] = np.load(path, mmap_mode="r")
    dtype_name = Path(path).with_suffix("").suffix[1:]
    return array.view(dtype_name) if dtype_name in NARROW_FLOATS else array
