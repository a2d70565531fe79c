"""Vectorisable approximations of exp, log, erf and tanh. LLVM would call libm for each lane."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from tvmbench.tuned.core.processor import Processor
from tvmbench.tuned.microkernels.code import broadcast, call_llvm, cast_bits, count_lanes
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import tirx

Binder = Callable[[Any], Any]
"""A function that may bind a value to a variable, for values that are used more than once."""
_MANTISSA_BITS = 23
# Adding this rounds a float32 to an integer n, and leaves n + 127 (the exponent bias) in the low
# mantissa bits.
_ROUNDER = 1.5 * 2**23 + 127
# At this argument the biased exponent is 0, which makes the result 0.
_UNDERFLOW = -127 * math.log(2)
_ROOT_HALF_BITS = 0x3F3504F3  # sqrt(1/2) as a float32
# Immediate operands of the AVX-512 intrinsics.
_ROUND_DOWN, _CURRENT_ROUNDING = 9, 4


def _skip_binding(value: Any) -> Any:
    return value


def _broadcast_like(x: Any, value: float, dtype: str = "float32") -> Any:
    return broadcast(tirx.const(value, dtype), count_lanes(x))


def _build_polynomial(
    x: Any, function: Any, degree: int, domain: tuple[float, float], first: int, bind: Binder
) -> Any:
    """Approximate `function` over `domain` by a polynomial in `x` that is exactly `first` at 0."""
    slope = Chebyshev.interpolate(lambda t: (function(t) - first) / t, degree - 1, domain)
    terms = [
        _broadcast_like(x, float(term))
        for term in (*slope.convert(kind=Polynomial).coef[::-1], first)
    ]
    return functools.reduce(lambda total, term: bind(total * x + term), terms)


def compute_nonpositive_exp(x: Any, bind: Binder = _skip_binding) -> Any:
    """Return e**x for x <= 0, as 2**n * 2**f. NaN stays NaN, and -inf gives 0.

    The relative error is 3e-7, plus the effect of the rounding error in `x`.
    """
    x = bind(tirx.Select(x < _broadcast_like(x, _UNDERFLOW), _broadcast_like(x, _UNDERFLOW), x))
    t, rounder = x * _broadcast_like(x, 1 / math.log(2)), _broadcast_like(x, _ROUNDER)
    bits = bind(cast_bits("int32", t + rounder))
    fraction = bind(t + (rounder - cast_bits("float32", bits)))
    power = cast_bits("float32", bits << _broadcast_like(x, _MANTISSA_BITS, "int32"))
    return _build_polynomial(fraction, np.exp2, 5, (-0.5, 0.501), 1, bind) * power


def compute_vector_exp(x: Any, bind: Binder, processor: Processor) -> Any:
    """Return e**x for x <= 0, with AVX-512's `vreduceps` and `vscalefps` where available."""
    if count_lanes(x) != 16 or "avx512dq" not in processor.features:
        return compute_nonpositive_exp(x, bind)

    def call_avx512(mnemonic: str, *operands: Any) -> Any:
        unmasked = t, tirx.const(-1, "int16"), _CURRENT_ROUNDING
        intrinsic = f"llvm.x86.avx512.mask.{mnemonic}.ps.512"
        return call_llvm(intrinsic, "float32x16", *operands, *unmasked)

    t = bind(x * _broadcast_like(x, 1 / math.log(2)))
    fraction = bind(call_avx512("reduce", t, _ROUND_DOWN))
    return call_avx512("scalef", _build_polynomial(fraction, np.exp2, 5, (0, 1), 1, bind), t)


def compute_log(x: Any, bind: Binder = _skip_binding) -> Any:
    """Return log(x) for x >= 1 or NaN, as n log(2) + log(m) with sqrt(1/2) <= m < sqrt(2)."""
    bits, shift = bind(cast_bits("int32", x)), _broadcast_like(x, _MANTISSA_BITS, "int32")
    n = bind((bits - _broadcast_like(x, _ROOT_HALF_BITS, "int32")) >> shift)
    m = cast_bits("float32", bits - (n << shift))
    series = _build_polynomial(
        bind(m - _broadcast_like(x, 1)), np.log1p, 9, (0.5**0.5 - 1, 2**0.5 - 1), 0, bind
    )
    result = n.astype(compat.get_dtype(x)) * _broadcast_like(x, math.log(2)) + series
    return tirx.Select(x < _broadcast_like(x, math.inf), result, x)


def _build_odd_rational(
    x: Any, function: Any, limit: float, degrees: tuple[int, int], bind: Binder
) -> Any:
    """Approximate an odd `function` by x P(x**2) / Q(x**2), and by sign(x) beyond `limit`."""
    t = limit * np.cos(np.linspace(0, np.pi / 2, 256, endpoint=False))
    targets, squares = np.vectorize(function)(t) / t, (t / limit) ** 2
    numerator_basis, denominator_basis = (
        np.vander(squares, degree + 1, increasing=True) for degree in degrees
    )
    system, divisor = (
        np.hstack([numerator_basis / targets[:, None], -denominator_basis[:, 1:]]),
        np.ones_like(t),
    )
    for _ in range(3):  # reweighted least squares, which minimises the relative error
        result = np.linalg.lstsq(system / divisor[:, None], 1 / divisor)[0]
        parts = result[: degrees[0] + 1], np.array([1, *result[degrees[0] + 1 :]])
        divisor = denominator_basis @ parts[1]
    square = bind(x * x)
    p, q = (
        functools.reduce(
            lambda total, term: total * square + term,
            [_broadcast_like(x, float(c / limit ** (2 * n))) for n, c in enumerate(part)][::-1],
        )
        for part in parts
    )
    sign = tirx.Select(x < _broadcast_like(x, 0), _broadcast_like(x, -1), _broadcast_like(x, 1))
    ratio = bind(x * p / q)
    is_saturated = tirx.any(
        square > _broadcast_like(x, limit**2), tirx.abs(ratio) > _broadcast_like(x, 1)
    )
    return tirx.Select(is_saturated, sign, ratio)


def compute_erf(x: Any, bind: Binder) -> Any:
    return _build_odd_rational(x, math.erf, 3.85, (5, 5), bind)


def compute_tanh(x: Any, bind: Binder) -> Any:
    return _build_odd_rational(x, math.tanh, 9, (4, 4), bind)


def compute_sigmoid(x: Any, bind: Binder) -> Any:
    exponential, one = bind(compute_nonpositive_exp(-tirx.abs(x), bind)), _broadcast_like(x, 1)
    return tirx.Select(x < _broadcast_like(x, 0), exponential, one) / (one + exponential)
