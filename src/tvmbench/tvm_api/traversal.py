"""Walks TIR through TVM's reflection, so that the operands of an unknown node class are found."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import tvm_ffi

from tvmbench.tvm_api.namespaces import ir, tirx

# Fields that describe a node or name its buffer. They are not evaluated operands.
_METADATA_FIELDS = {
    "span",
    "loc",
    "ty",
    "dtype",
    "op",
    "attrs",
    "annotations",
    "ty_args",
    "buffer",
    "source",
    "dest",
}
_CHILD_FIELDS = "block", "init", "body", "then_case", "else_case"


class UnsupportedConstruct(Exception):
    """The IR contains a construct that tvmbench can't analyse."""


def list_field_names(node: Any) -> tuple[str, ...]:
    """Return the field names of the TVM object `node`, with inherited fields first."""
    return _list_class_fields(node.__class__)


@functools.cache
def _list_class_fields(node_class: Any) -> tuple[str, ...]:
    names, type_info = list[str](), node_class.__tvm_ffi_type_info__
    while type_info:
        names[:0] = (field.name for field in type_info.fields)
        type_info = type_info.parent_type_info
    return tuple(names)


def list_operands(node: Any) -> list[Any]:
    """Return the direct subexpressions of an expression or a store, in field order."""
    if isinstance(node, tirx.Var):
        return []
    operands = []
    for name in (name for name in list_field_names(node) if name not in _METADATA_FIELDS):
        value = getattr(node, name)
        is_list = isinstance(value, Sequence) and not isinstance(value, str)
        for element in value if is_list else [value]:
            if isinstance(element, ir.BaseExpr):
                operands.append(element)
            elif isinstance(element, tvm_ffi.Object) and not isinstance(element, str):
                location = f"{type(node).__name__}.{name}"
                raise UnsupportedConstruct(f"a {type(element).__name__} in {location}")
    return operands


def walk_expressions(node: Any) -> Iterator[Any]:
    """Yield `node`, an expression or a store, and all its subexpressions in preorder."""
    yield node
    for operand in list_operands(node):
        yield from walk_expressions(operand)


def walk_statements(node: Any) -> Iterator[Any]:
    """Yield `node`, a statement or a block, and all nested statements and blocks in preorder."""
    yield node
    children = (getattr(node, name, None) for name in _CHILD_FIELDS)
    for child in [*getattr(node, "seq", ()), *children]:
        if child is not None:
            yield from walk_statements(child)
