"""Serializes a `Case` to graph syntax and TOML."""

import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit

from tvmbench.model.case import Case, Tensor
from tvmbench.model.graph import Arithmetic, Call, Const, Ref, Symbol
from tvmbench.model.script_trace import Array

_TABLES = "attrs", "frontend", "config", "context", "target", "tolerance"


def format_expression(value: Any, names: Mapping[str, str], const: str = "const") -> str:
    """Format `value` in graph syntax, which is also Python if `inf` and `nan` are defined.

    `names` maps step names to variable names. `const` is the function that creates a constant.
    """

    def format_item(item: Any) -> str:
        return format_expression(item, names, const)

    match value:
        case Call(op, args, kwargs):
            keywords = (f"{name}={format_item(item)}" for name, item in kwargs.items())
            return f"{op}({', '.join([*map(format_item, args), *keywords])})"
        case Ref(name, item):
            return names.get(name, name) + ("" if item is None else f"[{item}]")
        case Const(content, dtype):
            return f"{const}({format_item(content)}, {dtype!r})"
        case Symbol(name):
            return name
        case Arithmetic(op, left, right) if op.startswith("T."):
            return f"{op}({format_item(left)}, {format_item(right)})"
        case Arithmetic(op, left, right):
            return f"({format_item(left)} {op} {format_item(right)})"
        case tuple() | list():
            return f"[{', '.join(map(format_item, value))}]"
        case dict():
            return (
                "{"
                + ", ".join(
                    f"{format_item(key)}: {format_item(item)}" for key, item in value.items()
                )
                + "}"
            )
    return repr(value)


def assign_step_names(case: Case) -> dict[str, str]:
    """Return a variable name for each step, distinct from all tensor and dimension names."""
    used_names, prefix = {*case.dynamic, *(t.name for t in case.tensors)}, "v"
    while any(name.startswith(prefix) for name in used_names):
        prefix += "_"
    return {step: f"{prefix}{index}" for index, step in enumerate(case.graph.steps)}


def format_graph(case: Case) -> str:
    names = assign_step_names(case)
    lines = []
    for index, (block, steps) in enumerate(case.graph.blocks):
        if index or not block.is_dataflow:
            lines.append("dataflow()" if block.is_dataflow else "no_dataflow()")
        lines += (
            f"{names[step]} = {format_expression(call, names)}" for step, call in steps.items()
        )
    output = ", ".join(format_expression(ref, names) for ref in case.graph.outputs)
    if case.graph.output == case.graph.outputs[:1]:
        output = f"({output},)"
    if lines and lines[-1].startswith(f"{output} = "):
        return "\n".join([*lines[:-1], lines[-1].partition(" = ")[2]])
    return "\n".join([*lines, output])


def list_operators(case: Case) -> list[str]:
    """Return the operator names. For a reduced model or module, `case.text` has one per line."""
    return (
        [call.op for call in case.graph.steps.values()] if case.is_graph else case.text.split("\n")
    )


def format_program(case: Case) -> list[str]:
    return format_graph(case).splitlines() if case.is_graph else list_operators(case)


def inline_values(tensor: Tensor, array: Array) -> Tensor:
    """Return `tensor` with `array` as its explicit `values`, instead of a `range` or a `file`."""
    return replace(tensor, values=tuple(array.ravel().tolist()), range=None, file=None)


def serialize_tensor(tensor: Tensor) -> Any:
    """Return the declaration of `tensor`. Its `file` must be in the case file's directory."""
    type_text = f"{tensor.declared_dtype}{format_expression(tensor.dims, {})}"
    source = {"values": tensor.values, "range": tensor.range}
    data_keys: dict[str, Any] = {
        key: list(value) for key, value in source.items() if value is not None
    }
    if tensor.file:
        data_keys = {"file": Path(tensor.file).name}
    return {"type": type_text, **data_keys} if data_keys else type_text


def serialize_case(case: Case) -> dict[str, Any]:
    """Return the table that defines `case`, without `module`, `reference` and `pipeline`."""
    program = {"graph": format_graph(case)} if case.is_graph else {}
    program |= {"model": Path(case.model).name} if case.model else {}
    row = {k: v for k, v in case.params.items() if k != "id"} if case.module else dict(case.dynamic)
    return {
        "params": [row] if row else [],
        "dynamic": list(case.dynamic),
        "inputs": {tensor.name: serialize_tensor(tensor) for tensor in case.inputs},
        "weights": {tensor.name: serialize_tensor(tensor) for tensor in case.weights},
        **program,
        "passes": [format_expression(call, {}) for call in case.passes],
        **{key: dict(getattr(case, key) or {}) for key in _TABLES},
    }


def make_inline_value(value: Any) -> Any:
    """Convert `value` to a TOML item that uses inline tables and arrays."""
    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.update({key: make_inline_value(item) for key, item in value.items()})
        return table
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(map(make_inline_value, value))
        return array
    if isinstance(value, str) and "\n" in value:
        quoted = tomlkit.string(f"{value}\n", multiline=True).as_string()
        return tomlkit.value(f"{quoted[:3]}\n{quoted[3:]}")
    return tomlkit.item(value)


def format_toml(tables: Mapping[str, Mapping[str, Any]]) -> str:
    """Format `tables` as a case file, omitting keys with empty values."""

    def format_key(*parts: str) -> str:
        return ".".join(tomlkit.key(part).as_string() for part in parts)

    lines = []
    for name, table in tables.items():
        lines += ["", f"[{format_key(name)}]"]
        for field, value in table.items():
            if field in ("inputs", "weights"):
                lines += (
                    f"{format_key(field, n)} = {make_inline_value(t).as_string()}"
                    for n, t in value.items()
                )
                if field == "inputs" and not value:
                    lines.append("inputs = {}")
            elif value:
                lines.append(f"{field} = {make_inline_value(value).as_string()}")
    return "\n".join(lines[1:]) + "\n"


def normalize_table(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return `table` after a round trip through TOML."""
    return dict(tomllib.loads(format_toml({"case": table}))["case"])


def count_elements(case: Case) -> int:
    """Return the total element count of the inputs and weights of `case`."""
    return sum(tensor.size for tensor in case.tensors)
