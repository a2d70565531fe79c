"""The operator registry, and helpers that the operators' NumPy functions share."""

import enum
import functools
import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from tvmbench.model.errors import InvalidCase, format_unknown_name
from tvmbench.model.graph import Call, Const, Ref
from tvmbench.model.tensor_files import is_float

Array = npt.NDArray[Any]
TermCounter = Callable[[Mapping[str, Any]], float]


class Rounding(enum.Enum):
    """The kind of rounding error that an operator introduces."""

    NONE = enum.auto()
    """The operator is exact: it only moves or selects values."""
    RELATIVE = enum.auto()
    ABSOLUTE = enum.auto()
    """The standard formula subtracts numbers near 1, so the absolute error is about epsilon."""
    LOGARITHMIC = enum.auto()
    """The operator computes log(sum), so the sum's relative error becomes an absolute error."""


@dataclass(frozen=True)
class Operator:
    """A reference operator. `function` accepts and may return floats of any width.

    For an operator that accumulates, `terms` estimates from the arguments how many terms are
    summed into each output element.
    """

    function: Callable[..., Any]
    rounding: Rounding
    terms: TermCounter | None
    multiplies: bool = False
    """Whether each term is a product."""

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def check_arguments(self, call: Call, shapes: Container[Ref] = ()) -> None:
        """Raise `InvalidCase` unless `call` matches the signature.

        `shapes` are the results of previous steps that may be passed as a list of sizes.
        """
        parameters = self.signature.parameters
        for name in call.kwargs:
            if name not in parameters:
                raise InvalidCase(f"{call.op}: {format_unknown_name('argument', name, parameters)}")
        try:
            arguments = self.signature.bind(*call.args, **call.kwargs).arguments
        except TypeError as error:
            raise InvalidCase(f"{call.op}({', '.join(parameters)}): {error}") from None
        for name, value in arguments.items():
            annotation = parameters[name].annotation
            items = value if isinstance(value, tuple) else (value,)
            tensors = [isinstance(item, Ref | Const) for item in items]
            if annotation == Array | None:
                annotation = Array if value is not None else None
            if annotation == Array and not isinstance(value, Ref | Const):
                hint = 'a number is written const(1, "float32")'
                raise InvalidCase(f"{call.op}: {name!r} must be a tensor; {hint}")
            if annotation == Sequence[Array] and not all(tensors):
                raise InvalidCase(f"{call.op}: {name!r} must be a list of tensors")
            is_shape = isinstance(value, Ref) and value in shapes
            if annotation not in (Array, Sequence[Array]) and any(tensors) and not is_shape:
                raise InvalidCase(f"{call.op}: {name!r} can't be a tensor")


class OperatorTable(dict[str, Operator]):
    """A registry of operators by name, filled by the `add` decorator."""

    def add[Function: Callable[..., Any]](
        self,
        name: str,
        rounding: Rounding = Rounding.NONE,
        terms: TermCounter | None = None,
        multiplies: bool = False,
    ) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self[name] = Operator(function, rounding, terms, multiplies)
            return function

        return register


def require_float(x: Array) -> Array:
    if x.dtype.kind != "f":
        raise ValueError(f"needs a float tensor, not {x.dtype}")
    return x


def cast_to_accumulator(x: Array, out_dtype: str | None) -> Array:
    """Cast `x` to the accumulator dtype for `out_dtype`, which is float64 for any float."""
    if not out_dtype:
        return x
    return x.astype(np.float64 if is_float(out_dtype) else out_dtype, copy=False)


def divide(x: Array, y: Any) -> Array:
    """Divide as TVM does: integer division truncates toward zero."""
    if x.dtype.kind == "f":
        return np.asarray(x / y)
    return np.asarray((x - np.fmod(x, require_nonzero(np.asarray(y)))) // y).astype(x.dtype)


def require_nonzero(divisor: Array) -> Array:
    """Return `divisor`, or raise `ValueError` if it contains an integer zero."""
    if divisor.dtype.kind != "f" and not np.all(divisor):
        raise ValueError("divides an integer by zero; give the divisor a range or values")
    return divisor


def get_option(parameter: str, name: str, options: Mapping[str, Any]) -> Any:
    """Return `options[name]`, or raise `ValueError` with the valid values of `parameter`."""
    if name not in options:
        raise ValueError(format_unknown_name(parameter, name, options))
    return options[name]
