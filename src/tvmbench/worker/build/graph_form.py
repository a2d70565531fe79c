"""Convert a module's `main` to a `Graph`, which the NumPy reference can evaluate."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tvm import relax

from tvmbench.model.case import DTYPES, Tensor
from tvmbench.model.graph import BIND, KERNEL, Block, Call, Const, Graph, Ref, list_symbols
from tvmbench.model.messages import GraphForm
from tvmbench.model.tensor_files import widen_narrow_floats
from tvmbench.tvm_api import compat, core
from tvmbench.tvm_api.namespaces import ir
from tvmbench.tvm_api.relax_translation import read_attributes, to_literal
from tvmbench.tvm_api.sizes import bind_symbols, get_dimensions, translate_size
from tvmbench.tvm_api.traversal import UnsupportedConstruct


class GraphReader:
    """Converts `main`, or raises `UnsupportedConstruct`, for example on control flow."""

    def __init__(self, module: core.IRModule, directory: str) -> None:
        self._function, self._directory = module["main"], directory
        self._names: dict[Any, Ref] = {}
        self._steps: dict[str, Call] = {}
        self._weights: dict[Any, Tensor] = {}
        self._used_names: set[str] = set()

    def read(self, inputs: Sequence[Tensor]) -> GraphForm:
        """Convert `main`, taking its parameters' names, sizes and data from `inputs`."""
        function, sizes, declared = self._function, dict[str, int](), []
        for parameter, tensor in zip(function.params, inputs, strict=True):
            if (dims := get_dimensions(compat.get_type(parameter))) is None:
                raise UnsupportedConstruct("an input without a shape")
            self._names[parameter] = Ref(tensor.name)
            sizes |= bind_symbols(dims, tensor.shape)
            declared.append(replace(tensor, dims=dims))
        if any(name not in sizes for tensor in declared for name in list_symbols(tensor.dims)):
            raise UnsupportedConstruct("a size variable that is not itself a dimension of an input")
        self._used_names = {*sizes, *(tensor.name for tensor in inputs)}
        block_indices = itertools.count()
        for block in function.body.blocks:
            graph_block = Block(next(block_indices), isinstance(block, relax.DataflowBlock))
            for binding in block.bindings:
                if isinstance(binding, relax.MatchCast):
                    raise UnsupportedConstruct("match_cast")
                name = f"%{len(self._steps)}"
                self._steps[name] = replace(
                    self._convert_binding(name, binding.value), block=graph_block
                )
                self._names[binding.var] = Ref(name)
                self._record_inplace_updates(name, binding.value)
                # TVM merges adjacent dataflow blocks but keeps their outputs, so split them again.
                if graph_block.is_dataflow and _is_output_used_in_block(binding.var, block):
                    graph_block = Block(next(block_indices))
        output = self._convert_argument(function.body.body)
        if not all(isinstance(x, Ref) for x in (output if type(output) is tuple else [output])):
            raise UnsupportedConstruct("a result that is a constant, or a nested tuple")
        attrs = {str(k): to_literal(v) for k, v in function.attrs.items() if k != "global_symbol"}
        weights = tuple(self._weights.values())
        return GraphForm(Graph(self._steps, output), tuple(declared), weights, sizes, attrs)

    def _convert_binding(self, name: str, value: Any) -> Call:
        if not isinstance(value, relax.Call) or compat.is_scalar(value):
            return Call(BIND, (self._convert_argument(value),), {})
        if not isinstance(value.op, ir.Op):
            raise UnsupportedConstruct("a call of another function")
        operator = value.op.name.removeprefix("relax.")
        if operator in ("call_tir", "call_tir_inplace"):
            is_tuple = "Tuple" in type(compat.get_type(value)).__name__
            operands = tuple(
                x for x in self._convert_argument(value.args[1]) if isinstance(x, Ref | Const)
            )
            return Call(KERNEL, (name, operands, is_tuple), {})
        arguments, keywords = tuple(map(self._convert_argument, value.args)), read_attributes(value)
        return Call(operator.replace("attention_bias", "attention"), arguments, keywords)

    def _record_inplace_updates(self, name: str, value: Any) -> None:
        """Rebind each variable that `value` updates in place to the result of the step `name`."""
        if self._steps[name].op == KERNEL and value.op.name.endswith("inplace"):
            indices = list(map(int, value.attrs.inplace_indices))
            for item, index in enumerate(indices):
                if index >= 0:
                    updated = Ref(name, item if len(indices) > 1 else None)
                    self._names[value.args[1].fields[index]] = updated

    def _convert_argument(self, expr: Any) -> Any:
        expr = compat.unwrap_scalar(expr)
        if isinstance(expr, str) or type(expr).__name__ in ("StringImm", "dtype"):
            return str(getattr(expr, "value", expr))
        if compat.is_scalar(expr) or isinstance(expr, int | float):
            return translate_size(expr)
        if isinstance(expr, relax.Var):
            return self._names[expr]
        if compat.is_constant(expr):
            return self._convert_constant(expr)
        if isinstance(expr, relax.ShapeExpr):
            return tuple(map(translate_size, expr.values))
        if isinstance(expr, relax.Tuple):
            return tuple(map(self._convert_argument, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            parent = self._convert_argument(expr.tuple_value)
            if isinstance(parent, Ref) and parent.item is None:
                return Ref(parent.name, int(expr.index))
        raise UnsupportedConstruct(f"a {type(expr).__name__}")

    def _convert_constant(self, expr: Any) -> Any:
        tensor = compat.get_constant_tensor(expr)
        if not hasattr(tensor, "numpy"):
            return str(tensor)  # a dtype
        if (dtype := str(tensor.dtype)) not in DTYPES:
            raise UnsupportedConstruct(f"a constant of {dtype}")
        array = widen_narrow_floats(tensor.numpy())
        if not array.ndim:
            return Const(array.item(), dtype)
        if expr not in self._weights:
            names = (f"w{number}" for number in itertools.count(len(self._weights)))
            self._used_names.add(
                name := next(candidate for candidate in names if candidate not in self._used_names)
            )
            np.save(file := str(Path(self._directory, f"{name}.npy")), array)
            self._weights[expr] = Tensor(name, dtype, array.shape, array.shape, file=file)
        return Ref(self._weights[expr].name)


def _is_output_used_in_block(variable: Any, block: Any) -> bool:
    if isinstance(variable, relax.DataflowVar):
        return False
    values = (binding.value for binding in block.bindings)
    return any(variable.same_as(x) for value in values for x in relax.analysis.all_vars(value))
