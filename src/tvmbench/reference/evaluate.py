"""Evaluates a case's graph in NumPy."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvmbench.model.case import DTYPES, MAX_TENSOR_BYTES, Case
from tvmbench.model.errors import InvalidCase, format_unknown_name
from tvmbench.model.graph import BIND, SHAPE_OPERATORS, Call, Const, resolve
from tvmbench.model.tensor_files import is_float
from tvmbench.reference import memory
from tvmbench.reference.operators import OPERATORS
from tvmbench.reference.operators.table import Array, Operator, Rounding

Apply = Callable[[Operator, dict[str, Any], str], Any]
"""Computes one step from its operator, its arguments, and the dtype of a float result."""
Reference = Callable[[Apply | None], list[Array]]
"""Returns a program's outputs, computing each step with the given `Apply`, or exactly if None."""
OPERATOR_ERRORS = ValueError, TypeError, IndexError, ArithmeticError
"""The exceptions that an operator raises for invalid arguments."""
# An opaque computation is assumed to have the rounding error of a sum of this many terms.
_OPAQUE_TERMS = 10_000
# Parameters whose dtype may differ from that of the other operands.
_INDEPENDENT_DTYPE_PARAMETERS = (
    "condition",
    "mask",
    "indices",
    "targets",
    "zero_point",
    "value",
    "fill_value",
)


@dataclass(frozen=True)
class Value:
    """A tensor whose floats are stored in the working precision. `dtype` is its declared dtype."""

    array: Array
    dtype: str
    is_shape: bool = False


def apply_exactly(operator: Operator, arguments: dict[str, Any], dtype: str) -> Any:
    """Call the operator's NumPy function without perturbation. This is the default `Apply`."""
    return operator.function(**arguments)


def _iter_values(argument: Any) -> Iterator[Value]:
    if isinstance(argument, list):
        for item in argument:
            yield from _iter_values(item)
    elif isinstance(argument, Value):
        yield argument


def _unwrap_values(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_unwrap_values(item) for item in argument]
    if isinstance(argument, Value):
        return argument.array.tolist() if argument.is_shape else argument.array
    return argument


def _infer_result_dtype(arguments: Mapping[str, Any]) -> str:
    """Return the dtype of the operator's result, assuming that it is a float."""
    operands = [
        value for name, value in arguments.items() if name not in _INDEPENDENT_DTYPE_PARAMETERS
    ]
    dtypes = list(
        dict.fromkeys(operand.dtype for operand in _iter_values(operands) if not operand.is_shape)
    )
    # In a sort, `dtype` is that of the indices.
    is_sort = "descending" in arguments or "largest" in arguments
    if explicit_dtype := arguments.get("out_dtype") or arguments.get("dtype"):
        if explicit_dtype not in DTYPES:
            raise ValueError(format_unknown_name("dtype", str(explicit_dtype), DTYPES))
        if not is_sort:
            return str(explicit_dtype)
    if "on_value" in arguments:
        return "float64"
    if len(dtypes) > 1:
        raise ValueError(f"its operands must have one dtype, not {' and '.join(dtypes)}")
    floats = (v.dtype for v in _iter_values(list(arguments.values())) if is_float(v.dtype))
    return next(iter(dtypes), None) or next(floats, "float32")


def evaluate(
    case: Case,
    data: Mapping[str, Array],
    apply: Apply = apply_exactly,
    precision: type = np.float64,
) -> list[Array]:
    """Return the outputs in their declared dtypes. Floats are computed in `precision`."""
    try:
        scope = evaluate_steps(case, data, apply, precision)
        return to_declared_dtypes(resolve(case.graph.outputs, scope))
    except TypeError, IndexError:
        raise InvalidCase("the output names a tuple item that does not exist", "graph") from None


def to_declared_dtypes(values: Any) -> list[Array]:
    """Return the tensors in a value, or in nested lists of values, in their declared dtypes."""
    with np.errstate(all="ignore"):
        return [np.asarray(value.array, value.dtype, order="C") for value in _iter_values(values)]


def wrap_result(result: Any, dtype: str, precision: type = np.float64) -> Any:
    """Wrap an array, or each array of a list, in a `Value`. `dtype` applies only to floats."""
    if isinstance(result, list):
        return [wrap_result(item, dtype, precision) for item in result]
    array = np.asarray(result)
    if array.size * np.dtype(dtype).itemsize > MAX_TENSOR_BYTES:
        raise ValueError(memory.TOO_LARGE_MESSAGE)
    if is_float(array.dtype):
        return Value(array.astype(precision, copy=False), dtype)
    return Value(array, array.dtype.name)


def apply_operator(
    operator_name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    apply: Apply,
    precision: type = np.float64,
) -> Any:
    """Call an operator whose tensors are `Value`s. Raises one of `OPERATOR_ERRORS`."""
    operator = OPERATORS[operator_name]
    bound = operator.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    for name, value in bound.arguments.items():
        if isinstance(value, list) and operator.signature.parameters[name].annotation == Array:
            raise ValueError(f"{name!r} is a tuple; pick an item, as in t[0]")
    dtype = _infer_result_dtype(bound.arguments)
    arguments = {name: _unwrap_values(value) for name, value in bound.arguments.items()}
    result = wrap_result(apply(operator, arguments, dtype), dtype, precision)
    return replace(result, is_shape=True) if operator_name in SHAPE_OPERATORS else result


def evaluate_steps(
    case: Case,
    data: Mapping[str, Array],
    apply: Apply = apply_exactly,
    precision: type = np.float64,
) -> dict[str, Any]:
    """Evaluate the graph, and return the value of every name in it."""

    def wrap_constant(const: Const) -> Any:
        return wrap_result(np.array(const.value, const.dtype), const.dtype, precision)

    def wrap_binding(value: Any) -> Any:
        is_shape = isinstance(value, list) and all(type(size) is int for size in value)
        return Value(np.array(value, np.int64), "int64", True) if is_shape else value

    def evaluate_call(call: Call) -> Any:
        try:
            args, kwargs = (
                resolve(part, scope, wrap_constant) for part in (call.args, call.kwargs)
            )
            if call.op == BIND:
                return wrap_binding(*args)
            return apply_operator(call.op, args, kwargs, apply, precision)
        except MemoryError as error:
            if not memory.is_over_tensor_limit(error):
                raise memory.OutOfMemory(f"{call.op}: {error}") from None
            cause = memory.TOO_LARGE_MESSAGE
        except OPERATOR_ERRORS as error:
            cause = str(error).replace("'Value' object is not subscriptable", "not a tuple")
        raise InvalidCase(f"{call.op}: {cause}", "graph", line=call.line)

    scope: dict[str, Any] = {
        name: wrap_result(array, array.dtype.name, precision) for name, array in data.items()
    }
    scope |= case.dynamic
    with np.errstate(all="ignore"):
        for name, call in case.graph.steps.items():
            scope[name] = evaluate_call(call)
    return scope


def make_graph_reference(case: Case, data: Mapping[str, Array]) -> Reference:
    return lambda apply: evaluate(case, data, apply or apply_exactly)


def apply_rounding(output: Array, apply: Apply, term_count: int = _OPAQUE_TERMS) -> Array:
    """Perturb the `output` of an opaque computation, relative to its mean magnitude."""
    if apply is apply_exactly or not is_float(output.dtype):
        return output
    wide = output.astype(np.float64)
    magnitudes = np.abs(wide[np.isfinite(wide)])
    scale = float(magnitudes.mean()) if magnitudes.any() else 1.0
    operator = Operator(lambda: wide / scale, Rounding.ABSOLUTE, lambda _: term_count)
    return np.asarray(np.float64(scale) * apply(operator, {}, output.dtype.name), output.dtype)


def make_output_reference(outputs: Sequence[Array]) -> Reference:
    """Return a reference for the `outputs` of another implementation."""
    return lambda apply: [apply_rounding(output, apply or apply_exactly) for output in outputs]


def make_function_reference(function: Callable[..., Any], data: Mapping[str, Array]) -> Reference:
    """Return a reference that treats the NumPy `function` as one operator.

    The program's outputs must have the dtypes that `function` returns.
    """

    def call_function(arrays: Iterable[Array]) -> list[Array]:
        result = function(*arrays)
        return list(map(np.asarray, result if isinstance(result, tuple | list) else [result]))

    native_outputs = call_function(np.array(array) for array in data.values())
    wide = {name: x.astype(np.float64) if is_float(x.dtype) else x for name, x in data.items()}
    # Estimate the number of summed terms: the longest axis, or the input-to-output size ratio.
    max_input_size = max((x.size for x in data.values()), default=1)
    ratio = max_input_size / max(min(x.size for x in native_outputs), 1)
    term_count = max(ratio, *(size for x in data.values() for size in x.shape), 1)

    def compute_output(index: int, apply: Apply) -> Array:
        operator = Operator(
            lambda **arrays: call_function(arrays.values())[index],
            Rounding.RELATIVE,
            lambda _: term_count,
        )
        copies, dtype = {name: np.array(x) for name, x in wide.items()}, native_outputs[index].dtype
        return np.asarray(apply(operator, copies, dtype.name), dtype)

    return lambda apply: [
        compute_output(index, apply or apply_exactly) for index in range(len(native_outputs))
    ]
