"""Translates a Relax module into `model.relax` by reading its nodes' fields."""

from collections.abc import Sequence
from typing import Any

from tvmbench.model import relax, tir
from tvmbench.model.case import DTYPES
from tvmbench.tvm_api import compat, core
from tvmbench.tvm_api.sizes import translate_size
from tvmbench.tvm_api.tir_translation import TirTranslator
from tvmbench.tvm_api.traversal import UnsupportedConstruct, list_field_names


def to_literal(value: Any) -> Any:
    """Convert the attribute `value` to built-in Python types. An unset dtype becomes None."""
    if type(value).__name__ == "dtype":
        return None if str(value) in ("", "void") else str(value)
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Sequence):
        return tuple(map(to_literal, value))
    return translate_size(value)


def read_attributes(call: Any) -> dict[str, Any]:
    """Return the attributes of the operator `call` whose values are not None."""
    names = () if call.attrs is None else list_field_names(call.attrs)
    attributes = {name: to_literal(getattr(call.attrs, name)) for name in names}
    return {name: value for name, value in attributes.items() if value is not None}


def translate_module(module: core.IRModule) -> relax.Module:
    """Translate `main` and the functions that it calls.

    Raises `UnsupportedConstruct` for IR that `model.relax` or `model.tir` can't express.
    """
    translator, functions = _Translator(), dict[str, relax.Function | tir.Function]()
    while names := translator.function_names - functions.keys():
        function = module[name := min(names)]
        if isinstance(function, core.RelaxFunction):
            functions[name] = translator.translate_function(function)
        elif isinstance(function, core.PrimFunc):
            try:
                functions[name] = TirTranslator().translate_function(name, function)
            except UnsupportedConstruct as error:
                raise UnsupportedConstruct(f"{error} in the TIR function {name}") from None
        else:
            raise UnsupportedConstruct(f"the external function {name}")
    return relax.Module(functions, frozenset(translator.operators))


class _Translator:
    def __init__(self) -> None:
        self._scalars = TirTranslator()
        self.function_names, self.operators = {"main"}, set[str]()

    def translate_function(self, function: Any) -> relax.Function:
        parameters = tuple(
            (self._translate_variable(parameter), self._translate_type(compat.get_type(parameter)))
            for parameter in function.params
        )
        return relax.Function(parameters, self._translate(function.body))

    def _translate_variable(self, variable: Any) -> tir.Variable:
        dtype = None if compat.is_scalar(variable) else "object"
        return self._scalars.translate_variable(variable, dtype)

    def _translate_type(self, annotation: Any) -> relax.Type:
        kind = type(annotation).__name__
        if kind.startswith("Tuple"):
            return tuple(map(self._translate_type, annotation.fields))
        if isinstance(annotation, compat.TensorType):
            shape = None if annotation.shape is None else self._translate(annotation.shape)
            return relax.TensorType(shape, compat.get_dtype(annotation))
        if kind.startswith("Shape") and annotation.values is not None:
            return relax.TensorType(self._translate_shape(annotation.values), "int64")
        if kind == "PrimStructInfo" and annotation.value is not None:
            return self._scalars.translate_expression(annotation.value)
        return None

    def _translate_shape(self, dimensions: Any) -> relax.Shape:
        return relax.Shape(tuple(map(self._scalars.translate_expression, dimensions)))

    def _translate_binding(self, binding: Any) -> relax.Binding:
        is_cast = type(binding).__name__ == "MatchCast"
        pattern = self._translate_type(compat.get_type(binding)) if is_cast else None
        value = self._translate(binding.value)
        return relax.Binding(self._translate_variable(binding.var), value, pattern)

    def _translate(self, node: Any) -> relax.Expression:
        node = compat.unwrap_scalar(node)
        match kind := type(node).__name__:
            case "Var" | "DataflowVar":
                return self._translate_variable(node)
            case "GlobalVar":
                self.function_names.add(name := compat.get_name(node))
                return relax.Global(name)
            case "SeqExpr":
                bindings = (binding for block in node.blocks for binding in block.bindings)
                translated = tuple(map(self._translate_binding, bindings))
                return relax.Sequence(translated, self._translate(node.body))
            case "If" | "IfExpr":
                parts = node.cond, node.true_branch, node.false_branch
                return relax.If(*map(self._translate, parts))
            case "Tuple":
                return relax.Tuple(tuple(map(self._translate, node.fields)))
            case "TupleGetItem":
                return relax.TupleItem(self._translate(node.tuple_value), int(node.index))
            case "ShapeExpr":
                return self._translate_shape(node.values)
            case "Function":
                return self.translate_function(node)
            case "ExternFunc":
                raise UnsupportedConstruct(f"a call of the external function {node.global_symbol}")
            case "Call" if type(node.op).__name__ != "Op" or node.op.name.startswith("relax."):
                return self._translate_call(node)
        if isinstance(node, str) or kind == "StringImm":
            return relax.Literal(str(getattr(node, "value", node)))
        if compat.is_scalar(node):
            return self._scalars.translate_expression(node)
        if compat.is_constant(node):
            return self._translate_constant(compat.get_constant_tensor(node))
        raise UnsupportedConstruct(f"a {kind}")

    def _translate_constant(self, tensor: Any) -> relax.Literal:
        if not hasattr(tensor, "numpy"):
            return relax.Literal(str(tensor))  # a dtype
        if str(tensor.dtype) not in DTYPES:
            raise UnsupportedConstruct(f"a constant of {tensor.dtype}")
        return relax.Literal(tensor.numpy())

    def _translate_call(self, call: Any) -> relax.Call:
        arguments = tuple(map(self._translate, call.args))
        if type(call.op).__name__ != "Op":
            return relax.Call(self._translate(call.op), arguments, {}, None)
        self.operators.add(name := call.op.name.removeprefix("relax."))
        try:
            attributes = read_attributes(call)
        except (
            UnsupportedConstruct
        ):  # an attribute such as an index map; the call must be legalised instead
            attributes = None
        is_kernel_call = name.startswith("call_tir")
        result_type = self._translate_type(compat.get_type(call)) if is_kernel_call else None
        return relax.Call(name, arguments, attributes, result_type)
