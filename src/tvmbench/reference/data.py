"""Generates or loads the data of one tensor."""

import zlib
from dataclasses import replace

import numpy as np

from tvmbench.model.case import NARROW_FLOATS, Tensor
from tvmbench.reference.operators.domains import Distribution
from tvmbench.reference.operators.table import Array


def make_data(tensor: Tensor, distribution: Distribution | None = None) -> Array:
    """Return the data of `tensor`. Random data is seeded from its name, dtype and shape.

    `distribution` replaces the default distribution.
    """
    dtype, shape = np.dtype(tensor.dtype), tensor.shape
    if tensor.values is not None:
        return np.array(tensor.values, dtype).reshape(shape)
    if tensor.file is not None:
        return np.asarray(np.load(tensor.file), dtype, order="C")
    if tensor.dtype in NARROW_FLOATS:
        return make_data(replace(tensor, dtype="float32"), distribution).astype(dtype)
    rng = np.random.default_rng(zlib.crc32(f"{tensor.name}:{dtype}{list(shape)}".encode()))
    if distribution:
        return distribution(rng, shape, dtype)
    if dtype.kind == "f":
        if tensor.range:
            return np.asarray(rng.uniform(*tensor.range, shape), dtype)
        if dtype == np.float64:
            return np.asarray(rng.standard_normal(shape))
        return np.asarray(rng.standard_normal(shape, np.float32), dtype)
    low, high = tensor.range or {"b": (0, 1), "u": (0, 255), "i": (-128, 127)}[dtype.kind]
    return np.asarray(rng.integers(int(low), int(high), shape, dtype, endpoint=True))
