"""Simulates the rounding errors of a correct implementation in the graph's declared dtypes."""

import enum
import math
from typing import Any

import numpy as np

from tvmbench.model.case import NARROW_FLOATS
from tvmbench.model.tensor_files import get_float_limits, is_float
from tvmbench.reference.operators import OPERATORS
from tvmbench.reference.operators.summation import SummationOrder, use_summation_order
from tvmbench.reference.operators.table import Array, Operator, Rounding

# The period of the noise, in elements. It is prime, so that different rows get different noise.
_PERIOD = 65521
# Without this limit, a float16 sum of thousands of terms would get an unbounded tolerance.
_MAX_AMPLITUDE = 0.01
# Under --use_fast_math, CUDA's guide bounds the error of tanh by 2**-11, and that of the other
# functions by about 2**-21 near 0 and 1, growing with the argument.
_FAST_MATH_ERRORS = {
    **dict.fromkeys(["tanh", "nn.gelu_tanh"], 2**-11),
    **dict.fromkeys(["exp", "sigmoid", "nn.silu", "power"], 2**-20),
    **dict.fromkeys(["log", "sin", "cos", "tan", "nn.softplus", "log_add_exp"], 2**-20),
}
_RELATIVE_UNDER_FAST_MATH = ("exp", "sigmoid", "nn.silu", "power")


class ToleranceFlags(enum.Flag):
    """Additional sources of error, tolerated only in the programs that have them."""

    NONE = 0
    WINOGRAD = enum.auto()
    """Winograd's transforms spread rounding error over a tile, including its all-zero windows."""
    FAST_MATH = enum.auto()
    """CUDA's approximate math functions, which TVM always enables."""


class Jitter:
    """An `Apply` that perturbs each result by an amount comparable to its rounding error.

    Two instances with the same `seed` and opposite `sign` perturb each element in opposite
    directions, and so cover both sides of a near-tie. With `sign` 0, results are only rounded.
    """

    def __init__(self, seed: int, sign: int, flags: ToleranceFlags = ToleranceFlags.NONE) -> None:
        self._rng = np.random.default_rng(seed)
        self.seed, self.sign, self._flags = seed, sign, flags
        self.max_term_count = 0.0
        """The largest number of terms in any sum so far."""

    def _sample_noise(self, like: Array, amplitude: float) -> Array:
        noise = self._rng.uniform(-0.5, 0.5, min(like.size, _PERIOD))
        noise = (noise + np.copysign(0.5, noise)) * amplitude * self.sign
        return np.resize(noise, like.shape)

    def _perturb(self, value: Any, amplitude: float) -> Any:
        if isinstance(value, list):
            return [self._perturb(item, amplitude) for item in value]
        if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
            return value
        factor = self._sample_noise(value, amplitude)
        factor += 1
        factor *= value
        return factor

    def _add_fast_math_error(self, operator: Operator, result: Any) -> Any:
        for name, error in _FAST_MATH_ERRORS.items():
            if operator is OPERATORS[name]:
                result = self._perturb(np.asarray(result), error)
                if name not in _RELATIVE_UNDER_FAST_MATH:
                    result = result + self._sample_noise(np.asarray(result), error)
        return result

    def __call__(self, operator: Operator, arguments: dict[str, Any], dtype: str) -> Any:
        if operator.rounding is Rounding.NONE or not is_float(dtype):
            return operator.function(**arguments)
        # Float8 is only ever computed in a wider type, and then rounded.
        eps = float(get_float_limits("float16" if "float8" in dtype else dtype).eps)
        if operator.terms:
            # Model a different summation order by perturbing the operands (backward error).
            term_count = operator.terms(arguments)
            self.max_term_count = max(self.max_term_count, term_count)
            amplitude = min(eps * (2 + math.sqrt(term_count)), _MAX_AMPLITUDE)
            operands = {name: self._perturb(value, amplitude) for name, value in arguments.items()}
            if ToleranceFlags.WINOGRAD in self._flags and operator is OPERATORS["nn.conv2d"]:
                data = operands["data"]
                operands["data"] = data + self._sample_noise(
                    data, amplitude
                ) * _compute_mean_magnitude(data)
            output = operator.function(**operands)
        else:
            amplitude, output = 2 * eps, operator.function(**arguments)
            if ToleranceFlags.FAST_MATH in self._flags and dtype != "float64":
                output = self._add_fast_math_error(operator, output)

        def round_result(result: Array) -> Array:
            if result.dtype.kind != "f":
                return result
            # If `dtype` represents a single operation's result exactly, it has no rounding error.
            is_exact = not operator.terms and dtype != "float64" and result.astype(dtype) == result
            relative = 2 * eps if operator.rounding is Rounding.LOGARITHMIC else amplitude
            perturbed = np.where(is_exact, result, self._perturb(result, relative))
            if operator.rounding is not Rounding.RELATIVE:
                perturbed += self._sample_noise(result, amplitude)
            return perturbed.astype(dtype)

        items = [
            round_result(np.asarray(item))
            for item in (output if type(output) is list else [output])
        ]
        return items if type(output) is list else items[0]


def _compute_mean_magnitude(x: Array) -> float:
    magnitudes = np.abs(x[np.isfinite(x) & (x != 0)])
    return float(magnitudes.mean()) if magnitudes.size else 0.0


class SequentialSummation:
    """An `Apply` that sums sequentially in `lanes` accumulators, as a vectorized loop does.

    An accumulator has the result's dtype, or `min_dtype` if that is wider.
    """

    def __init__(self, lanes: int, min_dtype: str, combines_sequentially: bool = False) -> None:
        self._lanes, self._min_dtype, self._combines_sequentially = (
            lanes,
            min_dtype,
            combines_sequentially,
        )
        self._rounding = Jitter(seed=0, sign=0)

    def __call__(self, operator: Operator, arguments: dict[str, Any], dtype: str) -> Any:
        if dtype in NARROW_FLOATS:
            accumulator = dtype if self._min_dtype == "float16" else self._min_dtype
        else:
            accumulator = np.promote_types(dtype, self._min_dtype).name
        with use_summation_order(
            SummationOrder(accumulator, self._lanes, self._combines_sequentially)
        ):
            return self._rounding(operator, arguments, dtype)
