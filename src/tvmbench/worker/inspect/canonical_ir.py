"""Print a module in a format that is the same for every TVM release.

TVMScript's syntax changes between releases. This format keeps loops, conditions and computed
values, and omits declarations, index widths and annotations.
"""

import re
from collections.abc import Iterator
from typing import Any

from tvmbench.tvm_api import compat, core
from tvmbench.tvm_api.namespaces import tirx
from tvmbench.tvm_api.tir_reading import (
    get_allocated_buffers,
    get_buffer,
    get_kind,
    get_loop_kind,
    get_loop_range,
    get_operator_name,
)
from tvmbench.tvm_api.traversal import list_operands

_INFIX_OPERATORS = {
    **{"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "FloorDiv": "//", "FloorMod": "%"},
    **{"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="},
    **{"And": "and", "Or": "or"},
}
# These are node classes in some releases and calls in others.
_CALL_NAMES = {
    **{"LShift": "shift_left", "RShift": "shift_right", "BitwiseAnd": "bitwise_and"},
    **{"BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor", "BitwiseNot": "bitwise_not"},
}
_INDEX_DTYPES = "int32", "int64"
_OMITTED_STATEMENTS = ("DeclBuffer", "AssertStmt")


def _format_list(nodes: Any) -> str:
    return ", ".join(map(_format_expression, nodes))


def _format_subscript(buffer: Any, indices: Any) -> str:
    return f"{buffer.name}[{_format_list(indices)}]"


def _format_expression(node: Any, nested: bool = False) -> str:
    kind = get_kind(node)
    if isinstance(node, tirx.Var):
        return str(node.name)
    if kind in ("IntImm", "FloatImm", "StringImm"):
        return f"{node.value:.9g}" if kind == "FloatImm" else str(node.value)
    if kind == "BufferLoad":
        return _format_subscript(get_buffer(node), node.indices)
    if kind in _INFIX_OPERATORS:
        left, right = (_format_expression(operand, nested=True) for operand in (node.a, node.b))
        text = f"{left} {_INFIX_OPERATORS[kind]} {right}"
        return f"({text})" if nested else text
    if kind == "Call":
        name = get_operator_name(node).rpartition(".")[2]
        return (
            _format_list(node.args)
            if name in ("buffer_data", "tensor_data_ptr")
            else f"{name}({_format_list(node.args)})"
        )
    if kind == "Cast":
        dtype, source_dtype = compat.get_dtype(node), compat.get_dtype(node.value)
        is_index_cast = dtype.startswith(_INDEX_DTYPES) and source_dtype.startswith(_INDEX_DTYPES)
        return (
            _format_expression(node.value, nested)
            if is_index_cast
            else f"{dtype}({_format_list(list_operands(node))})"
        )
    return f"{_CALL_NAMES.get(kind, kind.lower())}({_format_list(list_operands(node))})"


def _format_body(node: Any) -> Iterator[str]:
    return ("  " + line for line in _format_statement(node))


def _format_statement(node: Any) -> Iterator[str]:
    match kind := get_kind(node):
        case "SeqStmt":
            for part in node.seq:
                yield from _format_statement(part)
        case "For":
            variable, start, extent, _ = get_loop_range(node)
            yield f"for {variable.name} in {get_loop_kind(node)}({_format_list([start, extent])}):"
            yield from _format_body(node.body)
        case "IfThenElse" | "While":
            yield f"{'while' if kind == 'While' else 'if'} {_format_expression(node.condition)}:"
            yield from _format_body(node.body if kind == "While" else node.then_case)
            if getattr(node, "else_case", None) is not None:
                yield "else:"
                yield from _format_body(node.else_case)
        case "SBlockRealize":
            yield from _format_block(node)
        case "BufferStore":
            target = _format_subscript(get_buffer(node), node.indices)
            yield f"{target} = {_format_expression(node.value)}"
        case "AllocBuffer":
            yield f"allocate {_format_subscript(get_buffer(node), get_buffer(node).shape)}"
        case "Bind":
            yield f"{node.var.name} = {_format_expression(node.value)}"
        case "Evaluate":
            yield _format_expression(node.value)
        case "AttrStmt" | "RegionStmt":
            yield from _format_statement(node.body)
        case _ if kind not in _OMITTED_STATEMENTS:
            yield kind


def _format_block(realize: Any) -> Iterator[str]:
    block = realize.block
    for axis, value in zip(block.iter_vars, realize.iter_values, strict=True):
        if axis.var.name.removeprefix("v").removeprefix("_") != (text := _format_expression(value)):
            yield f"{axis.var.name} = {text}"
    if not isinstance(realize.predicate, tirx.IntImm):
        yield f"where {_format_expression(realize.predicate)}"
    for buffer in get_allocated_buffers(block):
        yield f"allocate {_format_subscript(buffer, buffer.shape)}"
    if block.init is not None:
        yield from (f"first: {line}" for line in _format_statement(block.init))
    yield from _format_statement(block.body)


def _format_relax_calls(function: Any) -> Iterator[str]:
    """Yield the operators and kernels that a Relax `function` calls, in order."""
    for line in function.script().splitlines():
        call = line.partition(" = ")[2].strip()
        if name := re.match(r"(?:R\.call_tir\w*\()?(?:R|cls)\.([\w.]+)[(,]", call):
            yield f"  {name[1]}"


def format_canonical_ir(module: core.IRModule) -> str:
    lines = []
    for name, function in sorted(module.functions_items(), key=lambda item: item[0].name_hint):
        lines.append(f"def {name.name_hint}:")
        lines += (
            _format_body(function.body)
            if isinstance(function, tirx.PrimFunc)
            else _format_relax_calls(function)
        )
    return "\n".join(lines)
