"""The domain of each restricted operator, and distributions that sample from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmbench.model.tensor_files import get_float_limits
from tvmbench.reference.operators.table import Array

Distribution = Callable[[np.random.Generator, tuple[int, ...], np.dtype[Any]], Array]
"""Samples an array of the given shape and dtype."""
Arguments = Mapping[str, Any]
"""An operator's arguments by name. The key `RESULT_DTYPE` holds the dtype of a float result."""
RESULT_DTYPE = "result dtype"
# A smaller divisor produces outliers that dominate any subsequent sum.
_MIN_DIVISOR = 1e-3


@dataclass(frozen=True)
class Domain:
    """The valid values of an operand, and a distribution over valid values."""

    contains: Callable[[Array], Any]
    """Returns whether an operand is in the domain, as one bool or as a bool array."""
    distribution: Distribution


def make_uniform(low: float, high: float) -> Distribution:
    """Return a uniform distribution on [low, high]. Integer bounds are clamped to the dtype."""

    def sample(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if dtype.kind == "f":
            return np.asarray(rng.uniform(low, high, shape), dtype)
        dtype_min, dtype_max = (
            (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        first, last = (min(max(int(np.ceil(end)), dtype_min), dtype_max) for end in (low, high))
        return np.asarray(rng.integers(first, last, shape, dtype, endpoint=True))

    return sample


def _sample_divisor(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> Array:
    magnitudes = (make_uniform(0.5, 2) if dtype.kind == "f" else make_uniform(2, 16))(
        rng, shape, dtype
    )
    return (
        np.where(rng.random(shape) < 0.5, -magnitudes, magnitudes)
        if dtype.kind in "fi"
        else magnitudes
    )


def _is_divisor(x: Array) -> Any:
    if x.dtype.kind == "f":
        return ~(np.abs(x) < _MIN_DIVISOR)
    return (x != 0) & (x != -1)  # INT_MIN / -1 overflows


def _sample_ascending(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> Array:
    bound = 2 if dtype.kind == "f" else 127
    return np.sort(make_uniform(-bound, bound)(rng, shape, dtype))


def _make_interval_domain(
    low: float, high: float, distribution: Distribution | None = None
) -> Domain:
    """Return the domain [low, high]. NaN is accepted, since an earlier operator caused it."""
    return Domain(lambda x: ~((x < low) | (x > high)), distribution or make_uniform(low, high))


def _make_index_domain(size: int, allow_negative: bool = False) -> Domain:
    return _make_interval_domain(-size if allow_negative else 0, size - 1)


def _make_distinct_index_domain(sizes: tuple[int, ...], axis: int | None) -> Domain:
    """Return the domain of scatter indices that are unique along `axis`.

    If `axis` is None, each index is a tuple of coordinates, and the tuples are unique.
    """

    def contains(indices: Array) -> Any:
        is_in_bounds = np.all((indices >= 0) & (indices < sizes))
        if axis is not None:
            return is_in_bounds and np.diff(np.sort(indices, axis), axis=axis).all()
        rows = indices.reshape(-1, len(sizes))
        return is_in_bounds and len(np.unique(rows, axis=0)) == len(rows)

    def sample(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> Array:
        order = rng.permutation(int(np.prod(sizes)))
        if axis is None:
            flat_indices = np.resize(order, max(int(np.prod(shape)) // len(sizes), 1))
            return np.resize(np.transpose(np.unravel_index(flat_indices, sizes)), shape).astype(
                dtype
            )
        starts = rng.integers(sizes[0], size=shape).take([0], axis)
        return np.asarray(order[(starts + np.indices(shape)[axis]) % sizes[0]], dtype)

    return Domain(contains, sample)


def _get_scatter_elements_domain(arguments: Arguments) -> Domain:
    size = arguments["data"].shape[arguments["axis"]]
    if arguments["reduction"] == "update":
        return _make_distinct_index_domain((size,), arguments["axis"])
    return _make_index_domain(size, allow_negative=True)


def _make_coordinate_domain(sizes: tuple[int, ...]) -> Domain:
    return Domain(lambda x: (x >= 0) & (x < sizes), make_uniform(0, min(sizes) - 1))


def _get_scatter_nd_domain(arguments: Arguments) -> Domain:
    sizes = arguments["data"].shape[: arguments["indices"].shape[-1]]
    unique = arguments["reduction"] == "update"
    return _make_distinct_index_domain(sizes, None) if unique else _make_coordinate_domain(sizes)


def _get_gather_nd_domain(arguments: Arguments) -> Domain:
    sizes = arguments["data"].shape[arguments["batch_dims"] :]
    return _make_coordinate_domain(sizes[: arguments["indices"].shape[-1]])


def _get_take_domain(arguments: Arguments) -> Domain | None:
    unchecked = arguments["mode"] == "fast"
    return _make_index_domain(arguments["x"].shape[arguments["axis"] or 0]) if unchecked else None


def _get_class_index_domain(arguments: Arguments) -> Domain:
    predictions, ignored = arguments["predictions"], arguments["ignore_index"]
    classes = _make_index_domain(predictions.shape[min(predictions.ndim - 1, 1)])
    return Domain(lambda x: classes.contains(x) | (x == ignored), classes.distribution)


def _get_power_base_domain(arguments: Arguments) -> Domain | None:
    exponent = arguments["x2"]
    return None if np.all(exponent == np.round(exponent)) else NOT_NEGATIVE


def _get_cast_domain(arguments: Arguments) -> Domain | None:
    target_dtype: np.dtype[Any] = np.dtype(arguments["dtype"])
    if arguments["x"].dtype.kind != "f" or target_dtype.kind not in "iu":
        return None
    dtype_min, dtype_max = np.iinfo(target_dtype).min, np.iinfo(target_dtype).max
    return Domain(lambda x: (x > dtype_min - 1) & (x < dtype_max + 1), make_uniform(0, 100))


def _get_shift_domain(arguments: Arguments) -> Domain:
    return _make_interval_domain(0, 8 * arguments["x2"].itemsize - 1)


def _get_exp_domain(arguments: Arguments) -> Domain:
    """Return the domain in which at most half of the results of `exp` overflow."""
    max_exponent = np.log(float(get_float_limits(arguments[RESULT_DTYPE]).max))
    return Domain(lambda x: 2 * np.count_nonzero(x > max_exponent) <= x.size, make_uniform(-1, 1))


POSITIVE = Domain(lambda x: ~(x <= 0), make_uniform(0.1, 4))
NOT_NEGATIVE = Domain(lambda x: ~(x < 0), POSITIVE.distribution)
_UNIT = _make_interval_domain(-1, 1, make_uniform(-0.95, 0.95))
_DIVISOR = Domain(_is_divisor, _sample_divisor)

DOMAINS: Mapping[str, tuple[str, Callable[[Arguments], Domain | None]]] = {
    "exp": ("x", _get_exp_domain),
    "log": ("x", lambda _: POSITIVE),
    "sqrt": ("x", lambda _: NOT_NEGATIVE),
    "rsqrt": ("x", lambda _: POSITIVE),
    "asin": ("x", lambda _: _UNIT),
    "acos": ("x", lambda _: _UNIT),
    "atanh": ("x", lambda _: _UNIT),
    "acosh": ("x", lambda _: _make_interval_domain(1, np.inf, make_uniform(1.1, 5))),
    "power": ("x1", _get_power_base_domain),
    "divide": ("x2", lambda _: _DIVISOR),
    "floor_divide": ("x2", lambda _: _DIVISOR),
    "mod": ("x2", lambda _: _DIVISOR),
    "floor_mod": ("x2", lambda _: _DIVISOR),
    "left_shift": ("x2", _get_shift_domain),
    "right_shift": ("x2", _get_shift_domain),
    "astype": ("x", _get_cast_domain),
    "quantize": ("scale", lambda _: Domain(POSITIVE.contains, make_uniform(0.02, 0.1))),
    "nn.batch_norm": ("moving_var", lambda a: None if a["training"] else NOT_NEGATIVE),
    "nn.nll_loss": ("targets", _get_class_index_domain),
    "take": ("indices", _get_take_domain),
    "gather_elements": ("indices", lambda a: _make_index_domain(a["data"].shape[a["axis"]])),
    "gather_nd": ("indices", _get_gather_nd_domain),
    "index_tensor": (
        "indices",
        lambda a: _make_index_domain(min(a["data"].shape[: len(a["indices"])]), True),
    ),
    "scatter_elements": ("indices", _get_scatter_elements_domain),
    "scatter_nd": ("indices", _get_scatter_nd_domain),
    "bucketize": ("boundaries", lambda _: Domain(lambda x: np.diff(x) >= 0, _sample_ascending)),
}
"""Maps an operator to its restricted parameter, and a function that returns its domain."""
