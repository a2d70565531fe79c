"""TIR's operators and intrinsics on NumPy values. Integers wrap around."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmbench.model import tir
from tvmbench.model.tensor_files import is_float
from tvmbench.reference.operators.table import Operator, Rounding
from tvmbench.reference.perturbation import Jitter
from tvmbench.reference.tir.errors import NotEvaluable
from tvmbench.reference.tir.lanes import NODE_COST, Lanes

type Function = Callable[..., Any]


def _view_unsigned(x: Any) -> Any:
    return x.view(f"u{x.itemsize}")


def _count_leading_zeros(x: Any) -> Any:
    bits = _view_unsigned(x)
    for power in range(x.itemsize.bit_length() + 2):
        bits = bits | (bits >> (1 << power))
    return np.bitwise_count(~bits)


_EXACT: dict[str, Function] = {
    **{"EQ": np.equal, "NE": np.not_equal, "LT": np.less, "LE": np.less_equal},
    **{"GT": np.greater, "GE": np.greater_equal, "Not": np.logical_not},
    **{"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor},
    **{"BitwiseNot": np.invert, "clz": _count_leading_zeros},
    **dict.fromkeys(["popcount", "ctpop"], lambda x: np.bitwise_count(_view_unsigned(x))),
    **{"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "fabs": np.abs},
    **{"round": np.rint, "nearbyint": np.rint, "copysign": np.copysign, "nextafter": np.nextafter},
    **{"isnan": np.isnan, "isinf": np.isinf, "isfinite": np.isfinite},
    **dict.fromkeys(["likely", "ignore_loop_partition"], lambda x: x),
}
_BASIC: dict[str, Function] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
_BASIC_FLOAT = _BASIC | {"Div": np.divide, "sqrt": np.sqrt}
_INTEGER_DIVISIONS: dict[str, Function] = {
    **{"Div": lambda a, b: (a - np.fmod(a, b)) // b, "Mod": np.fmod},
    **{"FloorDiv": np.floor_divide, "FloorMod": np.mod},
}
_SHIFTS: dict[str, Function] = {"LShift": np.left_shift, "RShift": np.right_shift}
_SAME_IN_NUMPY = "exp exp2 log log2 log10 log1p sin cos tan sinh cosh tanh hypot fmod pow"
_INVERSES = "asin acos atan atan2 asinh acosh atanh"
_ELEMENTARY: dict[str, Function] = {
    **{name: getattr(np, name) for name in f"{_SAME_IN_NUMPY} {_INVERSES}".split()},
    "Mod": np.fmod,
    "exp10": lambda x: 10.0**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "ldexp": lambda x, exponent: x * np.exp2(exponent),
    "fma": lambda a, b, c: a * b + c,
}
# Work units per element of a float64 function, of erf, and of a perturbed operation.
_ELEMENTARY_COST, _ERF_COST, _PERTURBED_COST = 15, 100, 40


class Arithmetic:
    """Computes TIR operations. With a `jitter`, each inexact float result is perturbed."""

    def __init__(self, lanes: Lanes, jitter: Jitter | None) -> None:
        self._lanes, self.jitter = lanes, jitter

    def compute(self, node: tir.Operation, operands: Sequence[Any]) -> Any:
        name, dtype = node.name, node.dtype
        if name.startswith("extern "):
            name = _find_math_function(name.removeprefix("extern "), dtype)
        if function := _EXACT.get(name):
            result = function(*operands)
            return result if dtype == "bool" else result.astype(dtype, copy=False)
        if name == "Cast":
            return self._cast(operands[0], dtype)
        if name in ("Min", "Max"):
            return self._select_extremum(name == "Max", *operands)
        if name in _VECTOR_OPERATIONS:
            return _VECTOR_OPERATIONS[name](self._lanes, node, *operands)
        if is_float(dtype):
            return self._compute_float(name, dtype, operands)
        return self._compute_integer(name, dtype, operands)

    def _select_extremum(self, is_maximum: bool, a: Any, b: Any) -> Any:
        """Select the minimum or maximum.

        The result for a NaN operand depends on the target, so a perturbed run swaps the operands.
        """
        if self.jitter:
            a, b = b, a
        return np.where(a > b if is_maximum else a < b, a, b)

    def _compute_integer(self, name: str, dtype: str, operands: Sequence[Any]) -> Any:
        if name in _BASIC and (dtype != "bool" or name == "Mul"):
            return _BASIC[name](*operands)
        if dtype == "bool" or not (name in _SHIFTS or name in _INTEGER_DIVISIONS):
            raise NotEvaluable(f"it has {name} with a result of {dtype}")
        a, b = operands
        if name in _SHIFTS:
            is_invalid = (b < 0) | (b >= a.itemsize * 8)
            self._lanes.check_poison(is_invalid, f"it shifts an {dtype} by more than its width")
            return _SHIFTS[name](a, b.astype(dtype))
        self._lanes.check_trap(b == 0, "it divides an integer by zero")
        if a.dtype.kind == "i" and a.itemsize >= 4 and self._lanes.is_executed(b == -1):
            overflows = (b == -1) & (a == np.iinfo(dtype).min)
            self._lanes.check_trap(overflows, f"it divides the minimum of {dtype} by -1")
        self._lanes.add_work(NODE_COST + 4 * max(a.size, b.size))
        return _INTEGER_DIVISIONS[name](a, b)

    def _compute_float(self, name: str, dtype: str, operands: Sequence[Any]) -> Any:
        if name in _BASIC_FLOAT and not self.jitter:
            result = _BASIC_FLOAT[name](*operands)
            if result.itemsize <= 2:
                self._lanes.add_work(result.size * 8)
            return result
        if name in ("FloorDiv", "FloorMod"):
            quotient = np.floor(self._compute_float("Div", dtype, operands))
            if name == "FloorDiv":
                return quotient
            product = self._compute_float("Mul", dtype, [quotient, operands[1]])
            return self._compute_float("Sub", dtype, [operands[0], product])
        if not (function := _BASIC_FLOAT.get(name) or _ELEMENTARY.get(name)):
            raise NotEvaluable(f"it has a call of {name}")
        size = np.broadcast(*operands).size
        self._lanes.add_work(NODE_COST + size * (_ERF_COST if name == "erf" else _ELEMENTARY_COST))
        return self.round_result(function, operands, dtype)

    def round_result(
        self, function: Function, operands: Sequence[Any], dtype: str, term_count: int = 0
    ) -> Any:
        """Call `function` in float64 and round to `dtype`. Pass `term_count` for a sum."""
        widened = [np.asarray(operand, np.float64) for operand in operands]
        if not self.jitter:
            return function(*widened).astype(dtype)
        terms = (lambda _: term_count) if term_count else None
        operator = Operator(lambda arrays: function(*arrays), Rounding.RELATIVE, terms)
        result = self.jitter(operator, {"arrays": widened}, dtype)
        element_count = result.size + sum(operand.size for operand in widened)
        self._lanes.add_work(_PERTURBED_COST * (NODE_COST + element_count))
        return result

    def _cast(self, value: Any, dtype: str) -> Any:
        if dtype == "bool":
            return value != 0
        if value.dtype.kind in "biu" and not is_float(dtype):
            return value.astype(dtype)
        if is_float(dtype):
            is_native = value.dtype.kind in "biuf" and dtype in ("float32", "float64")
            return (value if is_native else value.astype(np.float64)).astype(dtype)
        truncated, limits = np.trunc(value.astype(np.float64)), np.iinfo(dtype)
        is_valid = (truncated >= float(limits.min)) & (truncated < float(limits.max + 1))
        self._lanes.check_poison(~is_valid, f"it casts a float outside the range of {dtype}")
        return np.where(is_valid, truncated, 0).astype(dtype)


def _find_math_function(symbol: str, dtype: str) -> str:
    """Return the intrinsic that the C function `symbol` computes."""
    name = symbol.removesuffix("f") if dtype == "float32" else symbol
    is_known = name in (*_ELEMENTARY, "sqrt", "fabs", "floor", "ceil", "trunc", "copysign")
    if not (is_known and symbol == name + {"float32": "f", "float64": ""}.get(dtype, "?")):
        raise NotEvaluable(f"it calls the external function {symbol}")
    return name


def _expand_axes(lanes: Lanes, value: Any) -> Any:
    return value if value.ndim else lanes.align_to_axis(np.asarray(value), -1)


def _make_ramp(lanes: Lanes, node: tir.Operation, base: Any, stride: Any) -> Any:
    return base + stride * lanes.align_to_axis(np.arange(node.lane_count).astype(node.dtype), -1)


def _combine_vectors(lanes: Lanes, _: tir.Operation, *vectors: Any) -> Any:
    expanded = [_expand_axes(lanes, vector) for vector in vectors]
    shape = np.broadcast_shapes(*(vector.shape[:-1] for vector in expanded))
    return np.concatenate([np.broadcast_to(v, (*shape, v.shape[-1])) for v in expanded], axis=-1)


def _shuffle_vector(_: Lanes, node: tir.Operation, vector: Any, *indices: Any) -> Any:
    if any(index.ndim or not 0 <= index < vector.shape[-1] for index in indices):
        raise NotEvaluable("it has a Shuffle whose indices are not constant lane numbers")
    return vector[..., list(map(int, indices))]


def _reinterpret_bits(lanes: Lanes, node: tir.Operation, value: Any) -> Any:
    return np.ascontiguousarray(_expand_axes(lanes, value)).view(node.dtype)


_VECTOR_OPERATIONS: dict[str, Function] = {
    "Ramp": _make_ramp,
    "Broadcast": lambda lanes, node, x: _expand_axes(lanes, x).repeat(node.lane_count, axis=-1),
    "Shuffle": _shuffle_vector,
    "reinterpret": _reinterpret_bits,
    "vector_combine": _combine_vectors,
    "vector_low": lambda _, node, vector: vector[..., : node.lane_count],
    "vector_high": lambda _, node, vector: vector[..., node.lane_count :],
}
