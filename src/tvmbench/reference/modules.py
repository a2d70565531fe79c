"""Evaluates a Relax module in NumPy: its control flow, its operators and its TIR functions."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmbench.model import relax, tir
from tvmbench.model.case import DTYPES
from tvmbench.model.graph import resolve
from tvmbench.reference.evaluate import (
    OPERATOR_ERRORS,
    Apply,
    Reference,
    Value,
    apply_exactly,
    apply_operator,
    make_output_reference,
    to_declared_dtypes,
    wrap_result,
)
from tvmbench.reference.operators import OPERATORS
from tvmbench.reference.operators.table import Array
from tvmbench.reference.tir.errors import NotEvaluable, UndefinedBehavior, UnwrittenResult
from tvmbench.reference.tir.expressions import Evaluator
from tvmbench.reference.tir.interpreter import WORK_LIMIT, UninitialisedTensor, bind_sizes
from tvmbench.reference.tir.kernels import KernelRunner
from tvmbench.reference.tir.lanes import Lanes

type Scope = dict[tir.Variable, Any]
"""Variable values: a `Value` for a tensor or shape, a list for a tuple, or a NumPy scalar."""


class UnsupportedOperator(NotEvaluable):
    """A call of `operator` has no NumPy implementation. Its legalised TIR may be evaluable."""

    def __init__(self, operator: str) -> None:
        super().__init__(
            f"it calls the operator {operator} in a form that has no NumPy implementation"
        )
        self.operator = operator


@dataclass(frozen=True)
class _Closure:
    function: relax.Function | tir.Function
    scope: Scope


def _check_assertion(condition: Value, *_: Any) -> list[Any]:
    if not condition.array:
        raise UndefinedBehavior("one of its assertions fails")
    return []


def _find_unique(x: Value, is_sorted: Any, *options: Any) -> Value:
    if not is_sorted or any(options[:3]) or options[3:]:
        raise UnsupportedOperator("unique")
    return Value(np.unique(x.array), x.dtype)


_IDENTITIES = (
    *("builtin.stop_lift_params", "hint_on_device", "to_vdevice", "memory.ensure_zero_offset"),
    *("grad.no_grad", "grad.start_checkpoint", "grad.end_checkpoint"),
)
# Operators that case graphs can't use: no-ops, and those with a data-dependent result shape.
_BUILTINS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_IDENTITIES, lambda value: value),
    **dict.fromkeys(["print", "null_value"], lambda *_: []),
    "assert_op": _check_assertion,
    "builtin.alloc_tensor": lambda shape, dtype, *_: _allocate_tensor(shape, dtype),
    "nonzero": lambda x: wrap_result(np.array(np.nonzero(np.atleast_1d(x.array))), "int64"),
    "unique": _find_unique,
}
_KERNEL_CALLS = "call_tir", "call_tir_inplace", "call_tir_with_grad", "call_tir_packed"
_OPERATOR_ALIASES = {"nn.attention_bias": "nn.attention"}


def list_unsupported_operators(module: relax.Module) -> set[str]:
    return set(module.operators) - {*OPERATORS, *_OPERATOR_ALIASES, *_BUILTINS, *_KERNEL_CALLS}


def _allocate_tensor(shape: Value, dtype: str) -> UninitialisedTensor:
    if dtype not in DTYPES:
        raise NotEvaluable(f"it allocates a tensor of {dtype}")
    return UninitialisedTensor(tuple(shape.array.tolist()), dtype)


def _wrap_array(array: Array) -> Any:
    return wrap_result(array, array.dtype.name)


def _to_operand(value: Any) -> Any:
    """Convert a value to an argument of a NumPy operator."""
    if isinstance(value, list):
        return list(map(_to_operand, value))
    return value.item() if isinstance(value, np.generic) else value


def _flatten_result(value: Any) -> Iterator[Array]:
    if isinstance(value, list):
        for item in value:
            yield from _flatten_result(item)
    elif isinstance(value, Value):
        yield from to_declared_dtypes(value)
    elif isinstance(value, np.generic):
        yield np.array(value.item())
    elif isinstance(value, UninitialisedTensor):
        raise UnwrittenResult("it returns a tensor that it has not written")
    else:
        raise NotEvaluable("it returns a value that is not a tensor, shape or number")


def _match_type(scope: Scope, pattern: relax.Type, value: Any) -> None:
    if isinstance(pattern, tuple):
        for field, item in zip(pattern, value, strict=True):
            _match_type(scope, field, item)
    elif isinstance(pattern, tir.Variable):
        bind_sizes(scope, [pattern], [value])
    elif isinstance(pattern, relax.TensorType) and isinstance(pattern.shape, relax.Shape):
        if isinstance(value, UninitialisedTensor):
            sizes = value.shape
        else:
            sizes = value.array.tolist() if value.is_shape else value.array.shape
        bind_sizes(scope, pattern.shape.dimensions, sizes)


class _ModuleRun:
    """One evaluation of a module, with each step computed by `apply`."""

    def __init__(self, module: relax.Module, kernels: KernelRunner, apply: Apply) -> None:
        self._module, self._kernels, self._apply = module, kernels, apply
        self._scalars = Evaluator(Lanes(0, WORK_LIMIT))
        # Maps the `id` of each tensor that a kernel has overwritten to the tensor and its contents.
        self._updates: dict[int, tuple[Any, Value]] = {}

    def compute_outputs(self, inputs: Sequence[Array]) -> list[Array]:
        main = _Closure(self._module.functions["main"], {})
        try:
            with np.errstate(all="ignore"):
                result = self._call_function(main, list(map(_wrap_array, inputs)))
        except RecursionError:
            raise NotEvaluable("its calls or expressions are nested too deeply") from None
        except (*OPERATOR_ERRORS, KeyError, AttributeError) as error:  # the IR is ill-formed
            raise NotEvaluable(f"its evaluation raises {error!r}") from error
        return list(_flatten_result(self._get_latest(result)))

    def _get_latest(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._get_latest, value))
        while id(value) in self._updates:
            value = self._updates[id(value)][1]
        return value

    def _evaluate(self, node: relax.Expression, scope: Scope) -> Any:
        match node:
            case tir.Variable() if node in scope:
                return self._get_latest(scope[node])
            case relax.Literal(value):
                return value if isinstance(value, str) else _wrap_array(value)
            case relax.Shape(dimensions):
                sizes = [self._evaluate(dimension, scope) for dimension in dimensions]
                return Value(np.array(sizes, np.int64), "int64", is_shape=True)
            case relax.Tuple(fields):
                return [self._evaluate(field, scope) for field in fields]
            case relax.TupleItem(source, index):
                return self._evaluate(source, scope)[index]
            case relax.Global(name):
                return _Closure(self._module.functions[name], {})
            case relax.Function():
                return _Closure(node, scope)
            case relax.If(condition, true_branch, false_branch):
                value = self._evaluate(condition, scope)
                is_true = value.array.item() if isinstance(value, Value) else value
                return self._evaluate(true_branch if is_true else false_branch, dict(scope))
            case relax.Sequence(bindings, result):
                for binding in bindings:
                    scope[binding.variable] = value = self._evaluate(binding.value, scope)
                    _match_type(scope, binding.pattern, value)
                return self._evaluate(result, scope)
            case relax.Call():
                return self._evaluate_call(node, scope)
        self._scalars.lanes.values = scope
        return np.asarray(self._scalars.evaluate(node))[()]

    def _evaluate_call(self, call: relax.Call, scope: Scope) -> Any:
        arguments = [self._evaluate(argument, scope) for argument in call.arguments]
        if not isinstance(name := call.callee, str):
            return self._call_function(self._evaluate(name, scope), arguments)
        if name in _KERNEL_CALLS:
            return self._call_with_outputs(call, scope, *arguments)
        if name in _BUILTINS:
            return _BUILTINS[name](*arguments)
        operator = _OPERATOR_ALIASES.get(name, name)
        if operator not in OPERATORS or call.attributes is None:
            raise UnsupportedOperator(name)
        attributes = resolve(dict(call.attributes), {})
        try:
            return apply_operator(operator, _to_operand(arguments), attributes, self._apply)
        except OPERATOR_ERRORS:
            raise UnsupportedOperator(name) from None

    def _call_function(self, closure: _Closure, arguments: Sequence[Any]) -> Any:
        if isinstance(function := closure.function, tir.Function):
            return self._call_kernel(function, arguments)
        scope = dict(closure.scope)
        for (variable, pattern), argument in zip(function.parameters, arguments, strict=True):
            scope[variable] = argument
            _match_type(scope, pattern, argument)
        return self._evaluate(function.body, scope)

    def _call_kernel(self, kernel: tir.Function, arguments: Sequence[Any]) -> list[Any]:
        arrays = [to_declared_dtypes(x)[0] if isinstance(x, Value) else x for x in arguments]
        for index, result in self._kernels.run(kernel, arrays, self._apply).items():
            if sum(argument is arguments[index] for argument in arguments) > 1:
                raise NotEvaluable(f"{kernel.name} writes a tensor that is passed to it twice")
            self._updates[id(arguments[index])] = arguments[index], _wrap_array(result)
        return []

    def _call_with_outputs(
        self, call: relax.Call, scope: Scope, kernel: _Closure, inputs: list[Any], *sizes: Value
    ) -> Any:
        """Allocate the outputs that are not in-place, and pass them to `kernel` after `inputs`."""
        is_tuple = isinstance(call.result_type, tuple)
        types = call.result_type if isinstance(call.result_type, tuple) else (call.result_type,)
        attributes: Mapping[str, Any] = call.attributes or {}
        indices = attributes.get("inplace_indices", [-1] * len(types))
        outputs, arguments = [], list(inputs)
        for index, output_type in zip(indices, types, strict=True):
            if index >= 0:
                outputs.append(inputs[index])
            elif isinstance(output_type, relax.TensorType) and output_type.shape is not None:
                shape = self._evaluate(output_type.shape, scope)
                outputs.append(_allocate_tensor(shape, output_type.dtype))
                arguments.append(outputs[-1])
            else:
                raise NotEvaluable(f"it has a {call.callee} whose result has no stated shape")
        self._call_function(kernel, [*arguments, *(size for x in sizes for size in x.array)])
        return self._get_latest(outputs if is_tuple else outputs[0])


def make_module_reference(module: relax.Module, inputs: Sequence[Array]) -> Reference:
    """Evaluate `main` on `inputs`, and return its reference. Raise `NotEvaluable` on failure."""
    kernels = KernelRunner()
    exact = _ModuleRun(module, kernels, apply_exactly).compute_outputs(inputs)

    def compute_outputs(apply: Apply | None) -> list[Array]:
        if apply is None:
            return exact
        # A perturbation may change an index or a branch, and with it the results' shapes.
        with contextlib.suppress(NotEvaluable):
            outputs = _ModuleRun(module, kernels, apply).compute_outputs(inputs)
            if [output.shape for output in outputs] == [output.shape for output in exact]:
                return outputs
        return make_output_reference(exact)(apply)

    return compute_outputs
