"""Wrap a user's IRModule or PrimFunc in a Relax `main` that takes the case's input tensors."""

import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tvm import relax, s_tir

from tvmbench.model.case import Case, Tensor
from tvmbench.model.errors import InvalidCase
from tvmbench.model.graph import list_symbols, resolve
from tvmbench.model.messages import Signature
from tvmbench.tvm_api import compat, core
from tvmbench.tvm_api.namespaces import ir, tirx
from tvmbench.tvm_api.runtime import load_tensor
from tvmbench.tvm_api.sizes import bind_symbols, get_dimensions
from tvmbench.tvm_api.tir_reading import get_buffer, get_kind, get_parameter_buffer
from tvmbench.tvm_api.traversal import walk_statements

KERNEL_NAME = "kernel"
_INPLACE_ATTRIBUTE = "tvmbench.in_place"


def unpickled(file: str) -> Any:
    """Load a pickled module from `file`. The cases that `check_module` generates call this."""
    return pickle.loads(Path(file).read_bytes())


def as_module(value: Any) -> core.IRModule:
    if isinstance(value, s_tir.Schedule):
        return value.mod
    if isinstance(value, tirx.PrimFunc | relax.Function):
        return core.IRModule({"main": value.with_attr("global_symbol", "main")})
    if not (isinstance(value, core.IRModule) and value.functions):
        raise InvalidCase(
            f"expected an IRModule or a PrimFunc, got {type(value).__name__}", "module"
        )
    return value


def find_entry_name(module: core.IRModule) -> str:
    """Return the entry function's name. Prefer Relax functions, then `main`, then public ones."""

    def rank(item: tuple[Any, Any]) -> tuple[bool, bool, bool, str]:
        name, function = item[0].name_hint, item[1]
        is_relax = isinstance(function, relax.Function)
        return not is_relax, name != "main", "global_symbol" not in function.attrs, name

    return str(min(module.functions_items(), key=rank)[0].name_hint)


def _remove_functions(module: core.IRModule, *names: str) -> core.IRModule:
    others = {
        key: function for key, function in module.functions_items() if key.name_hint not in names
    }
    return core.IRModule(others, module.attrs, module.global_infos)


def with_entry(module: core.IRModule, name: str) -> core.IRModule:
    """Return `module` with the function `name`, which must have no callers, as public `main`."""
    if name == "main" and "global_symbol" in module[name].attrs:
        return module
    renamed = _remove_functions(module, name, "main")
    renamed["main"] = module[name].with_attr("global_symbol", "main")
    return renamed


def find_written_parameters(function: tirx.PrimFunc) -> list[bool]:
    """Return for each parameter of `function` whether a store or a block writes to it."""
    written = []
    for node in walk_statements(function.body):
        if get_kind(node) == "BufferStore":
            written.append(get_buffer(node))
        elif isinstance(node, tirx.SBlock):
            written += map(get_buffer, node.writes)
    buffers = (get_parameter_buffer(function, parameter) for parameter in function.params)
    return [buffer is not None and any(map(buffer.same_as, written)) for buffer in buffers]


def _flatten_parameter(name: str, kind: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and type of each non-tuple field of a Relax parameter, recursively."""
    if "Tuple" not in type(kind).__name__:
        yield name, kind
        return
    for index, field in enumerate(kind.fields):
        yield from _flatten_parameter(f"{name}_{index}", field)


def list_parameters(function: Any) -> list[tuple[str, Any, bool]]:
    """Return each parameter's name, its type and whether it is a tensor. Tuples are flattened."""
    if isinstance(function, tirx.PrimFunc):
        pairs = (
            (parameter, get_parameter_buffer(function, parameter)) for parameter in function.params
        )
        return [(p.name, p, False) if b is None else (b.name, b, True) for p, b in pairs]
    parts = (
        x
        for p in function.params
        for x in _flatten_parameter(compat.get_name(p), compat.get_type(p))
    )
    return [(name, kind, isinstance(kind, compat.TensorType)) for name, kind in parts]


def get_signature(module: core.IRModule) -> Signature:
    """Return the entry function's tensor parameters, including a PrimFunc's output buffers."""
    parameters = list_parameters(module[find_entry_name(module)])
    return [
        (name, compat.get_dtype(kind), get_dimensions(kind))
        for name, kind, is_tensor in parameters
        if is_tensor
    ]


def _match_tensors(case: Case, signature: Signature, all_are_inputs: bool) -> dict[int, Tensor]:
    """Map indices in `signature` to the case's tensors.

    They are matched by name if every name matches, and otherwise by position.
    """
    names, case_names = [name for name, _, _ in signature], [tensor.name for tensor in case.tensors]
    if len(case_names) > len(names) or (all_are_inputs and len(case_names) < len(names)):
        message = f"takes {', '.join(names) or 'no tensors'}, and the case has {len(case_names)}"
        raise InvalidCase(f"the module {message}", "inputs")
    by_name = not case.model and all(names.count(name) == 1 for name in case_names)
    indices = map(names.index, case_names) if by_name else range(len(case_names))
    return dict(zip(indices, case.tensors, strict=True))


def _bind_sizes(case: Case, signature: Signature, tensors: Mapping[int, Tensor]) -> dict[str, Any]:
    """Validate `tensors` against `signature`, and return the values of its size variables."""
    sizes = dict(case.params)
    for index, tensor in tensors.items():
        sizes |= bind_symbols(signature[index][2] or (), tensor.shape)
    for index, tensor in tensors.items():
        name, dtype, dims = signature[index]
        is_known = dims is not None and set(list_symbols(dims)) <= sizes.keys()
        shape = resolve(dims, sizes) if is_known else list(tensor.shape)
        if shape != list(tensor.shape) or dtype not in (tensor.declared_dtype, "", "void", "None"):
            message = f"{tensor.name} is {tensor.declared_dtype}{list(tensor.shape)}"
            raise InvalidCase(f"{message}, but the module's {name} is {dtype}{shape}", "inputs")
        for case_dim, module_dim in zip(tensor.dims, dims or (), strict=False):
            if list_symbols(case_dim) and not list_symbols(module_dim):
                message = (
                    f"{list_symbols(case_dim)[0]!r} is dynamic, but the module fixes it in {name}"
                )
                raise InvalidCase(message, "dynamic")
    return sizes


def _get_parameter_value(name: str, sizes: Mapping[str, Any]) -> Any:
    if name not in sizes:
        raise InvalidCase(f"the module needs a value for {name!r}: put it in 'params'", "params")
    return sizes[name]


def _make_scalar(name: str, kind: Any, sizes: Mapping[str, Any]) -> Any:
    return compat.wrap_scalar(tirx.const(_get_parameter_value(name, sizes), compat.get_dtype(kind)))


def _make_variables(case: Case, weights: Mapping[str, str]) -> dict[str, Any]:
    inputs = {
        t.name: relax.Var(t.name, compat.TensorType(t.shape, t.declared_dtype)) for t in case.inputs
    }
    return inputs | {
        t.name: compat.make_constant(load_tensor(weights[t.name])) for t in case.weights
    }


def _wrap_prim_func(module: core.IRModule, case: Case, weights: Mapping[str, str]) -> core.IRModule:
    """Wrap a PrimFunc in a `main` that returns its non-input buffers and the inputs it writes."""
    signature, function = get_signature(module), module["main"]
    tensors = _match_tensors(case, signature, all_are_inputs=False)
    sizes, variables = _bind_sizes(case, signature, tensors), _make_variables(case, weights)
    builder, arguments, results = relax.BlockBuilder(_remove_functions(module, "main")), [], []
    kernel = builder.add_func(function.without_attr("global_symbol"), KERNEL_NAME)
    indices, is_inplace = iter(range(len(signature))), False
    with builder.function("main", [variables[t.name] for t in case.inputs], pure=False):
        parameters = zip(list_parameters(function), find_written_parameters(function), strict=True)
        for (name, kind, is_tensor), is_written in parameters:
            if not is_tensor:
                arguments.append(_make_scalar(name, kind, sizes))
            elif (index := next(indices)) in tensors:
                arguments.append(variables[tensors[index].name])
                if is_written and tensors[index] in case.weights:
                    raise InvalidCase(
                        f"the function writes to {name}, which is a weight", "weights"
                    )
                results += arguments[-1:] if is_written else []
                is_inplace |= is_written
            else:
                _, dtype, dims = signature[index]
                shape = resolve(
                    dims,
                    {symbol: _get_parameter_value(symbol, sizes) for symbol in list_symbols(dims)},
                )
                allocation = relax.op.builtin.alloc_tensor(relax.ShapeExpr(shape), dtype, 0)
                arguments.append(builder.emit(allocation))
                results.append(arguments[-1])
        if not results:
            raise InvalidCase(
                "the function has no output: every buffer is an input, and none is written",
                "inputs",
            )
        builder.emit(compat.call_kernel_directly(kernel, arguments))
        builder.emit_func_output(results)
    program = builder.get()
    program["main"] = program["main"].with_attr(_INPLACE_ATTRIBUTE, is_inplace)
    return program


def _wrap_relax_function(
    module: core.IRModule, case: Case, weights: Mapping[str, str]
) -> core.IRModule:
    """Make `main` take exactly the case's inputs, by binding its weights or by wrapping it."""
    signature, function = get_signature(module), module["main"]
    tensors = _match_tensors(case, signature, all_are_inputs=True)
    sizes, variables = _bind_sizes(case, signature, tensors), _make_variables(case, weights)
    ordered = [tensors[index] for index in range(len(signature))]
    are_tensors = all(isinstance(compat.get_type(p), compat.TensorType) for p in function.params)
    if are_tensors and [t for t in ordered if t in case.inputs] == list(case.inputs):
        pairs = zip(function.params, ordered, strict=True)
        if constants := {p: variables[t.name] for p, t in pairs if t in case.weights}:
            module = module.clone()
            module["main"] = function.bind_params(constants)
        return module
    operands = (variables[tensor.name] for tensor in ordered)

    def make_argument(name: str, kind: Any) -> Any:
        if isinstance(kind, compat.TensorType):
            return next(operands)
        if "Tuple" in type(kind).__name__:
            return relax.Tuple([make_argument(f"{name}_{n}", x) for n, x in enumerate(kind.fields)])
        if "Shape" in type(kind).__name__:
            return relax.ShapeExpr(_get_parameter_value(name, sizes))
        return _make_scalar(name, kind, sizes)

    builder = relax.BlockBuilder(_remove_functions(module, "main"))
    entry = builder.add_func(function.without_attr("global_symbol"), "entry")
    with builder.function("main", [variables[t.name] for t in case.inputs], pure=False):
        arguments = [make_argument(compat.get_name(p), compat.get_type(p)) for p in function.params]
        builder.emit_func_output(builder.emit(relax.Call(entry, arguments)))
    return builder.get()


def as_program(module: core.IRModule, case: Case, weights: Mapping[str, str]) -> core.IRModule:
    """Return `module` with a Relax `main` that takes the inputs of `case`.

    Raise `InvalidCase` if the case's tensors or `params` do not match the entry function.
    """
    module = with_entry(module, find_entry_name(module))
    is_kernel = isinstance(module["main"], tirx.PrimFunc)
    return (_wrap_prim_func if is_kernel else _wrap_relax_function)(module, case, weights)


def has_inplace_updates(module: core.IRModule) -> bool:
    """Return whether the source `module` writes to an input or calls an in-place operator."""
    operators = set()

    def record_operator(node: Any) -> None:
        if isinstance(node, relax.Call) and isinstance(node.op, ir.Op):
            operators.add(node.op.name)

    for function in module.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, record_operator)
    is_declared = bool(module["main"].attrs.get(_INPLACE_ATTRIBUTE, False))
    return is_declared or any("inplace" in name for name in operators)
