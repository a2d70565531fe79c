"""Converts a bug report to a case without running it. Raises `InvalidCase` on ambiguous code."""

import ast
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmbench.authoring.script_import.issue_code_extraction import (
    RELAY_MESSAGE,
    extract_code,
    parse_python,
    uses_relay,
)
from tvmbench.authoring.script_import.static_pass_analysis import (
    StaticAnalysis,
    make_unsupported_error,
)
from tvmbench.authoring.script_import.tvmscript import (
    RUN_HINT,
    bind_arguments,
    bind_input_shape,
    translate_function,
)
from tvmbench.model.captured import EXPECTED_NAME, list_variable_names
from tvmbench.model.errors import InvalidCase
from tvmbench.model.graph import resolve
from tvmbench.model.tensor_files import is_float

_TENSOR_CONVERSION = re.compile(r"(nd\.array|runtime\.tensor|np\.as\w*array|numpy\.as\w*array)$")
_NUMPY = re.compile(r"(?:np|numpy)\.([\w.]+)")
_LITERAL_ARRAY = re.compile(r"(np|numpy|torch)\.(array|asarray|tensor)\([\[(]")
_OUTPUT_NAME = re.compile(rf"{EXPECTED_NAME.pattern}|ref|out|actual|result", re.IGNORECASE)
_FILLS = {"zeros": 0, "ones": 1}
_NON_FINITE = re.compile(
    r"(?:np|numpy|math)\.(inf|nan)|float\('([+-]?(?:inf|nan))'\)", re.IGNORECASE
)


@dataclass(frozen=True)
class StaticImport:
    table: dict[str, Any]
    selection_note: str | None
    """Says which function was selected, if the report has several."""


def _is_relax_function(node: ast.AST) -> bool:
    if not isinstance(node, ast.FunctionDef):
        return False
    decorators = " ".join(map(ast.unparse, node.decorator_list))
    is_typed = not decorators and re.search(r"\b(R|relax)\.Tensor\b", ast.unparse(node.args))
    return bool(is_typed or re.search(r"\b(R|relax)\.function\b", decorators))


def _find_definitions(node: ast.AST) -> dict[str, list[ast.FunctionDef]]:
    """Return the Relax functions below `node`, by their class's name or else by their own."""
    if isinstance(node, ast.FunctionDef) and _is_relax_function(node):
        return {node.name: [node]}
    if isinstance(node, ast.ClassDef) and any(map(_is_relax_function, node.body)):
        return {
            node.name: [
                x for x in node.body if isinstance(x, ast.FunctionDef) and _is_relax_function(x)
            ]
        }
    definitions: dict[str, list[ast.FunctionDef]] = {}
    for child in ast.iter_child_nodes(node):
        for name, functions in _find_definitions(child).items():
            definitions[name] = definitions.get(name, []) + functions
    return definitions


def read_report(text: str) -> StaticImport:
    """Convert the report `text` to a case table. `InvalidCase.line` is a line number in `text`."""
    code = extract_code(text)
    tree = parse_python(code.text)
    if not (defined := _find_definitions(tree)):
        message = f"found no Relax function in TVMScript; for a script, {RUN_HINT}"
        raise next(
            iter(code.syntax_errors), InvalidCase(RELAY_MESSAGE if uses_relay(text) else message)
        )
    analysis = StaticAnalysis(defined)
    analysis.analyze(tree)
    (module_name, passes), entry = analysis.select_program(), _find_entry_name(analysis)

    def rank_candidate(candidate: tuple[str, ast.FunctionDef]) -> tuple[bool, ...]:
        owner, function = candidate
        is_private = "private=True" in "".join(map(ast.unparse, function.decorator_list))
        is_expected = bool(EXPECTED_NAME.search(owner))
        return owner != module_name, is_expected, function.name != entry, is_private

    candidates = [
        (owner, candidate) for owner, functions in defined.items() for candidate in functions
    ]
    owner, function = min(candidates, key=rank_candidate)
    table = translate_function(function)
    _add_values(table, analysis)
    table |= {"passes": passes, "config": analysis.config, "context": analysis.context}
    name = function.name if owner == function.name else f"{owner}.{function.name}"
    selection_note = f"selected {name} at line {function.lineno}, of {len(candidates)} functions"
    return StaticImport(
        table | {"target": analysis.target}, selection_note if candidates[1:] else None
    )


def _find_entry_name(analysis: StaticAnalysis) -> str:
    """Return the name of the VM function that the report calls, or `main`."""
    description = "which VM function is called"
    keys = (call.func.slice for call in analysis.calls if isinstance(call.func, ast.Subscript))
    names = {str(analysis.evaluate_literal(key, description)) for key in keys}
    if len(names) > 1:
        raise make_unsupported_error(analysis.calls[-1], description)
    return next(iter(names), "main")


def _add_values(table: dict[str, Any], analysis: StaticAnalysis) -> None:
    """Add input data to `table`, from the report's VM calls or else from its variables."""
    names, inputs_by_call = list(table["inputs"]), []
    for call in analysis.calls:
        if len(call.args) != len(names):
            raise make_unsupported_error(call, "the input values")
        inputs_by_call.append(
            _build_inputs(table, dict(zip(names, call.args, strict=True)), analysis)
        )
        if repr(inputs_by_call[-1]) != repr(inputs_by_call[0]):
            raise make_unsupported_error(call, "which of its calls has the input values to import")
    table["inputs"] = (
        inputs_by_call[0]
        if inputs_by_call
        else _build_inputs(table, _find_variables(names, analysis), analysis)
    )


def _find_variables(input_names: Sequence[str], analysis: StaticAnalysis) -> dict[str, ast.expr]:
    """Return the value of each input that has a variable named after it.

    Raises `InvalidCase` if an input has no such variable and an unmatched literal array exists.
    """
    values = {
        name: analysis.variables[variable]
        for name in input_names
        for variable in reversed(list_variable_names(name))
        if variable in analysis.variables
    }
    used = {id(node) for value in values.values() for node in ast.walk(value)}
    for variable, value in analysis.variables.items() if len(values) < len(input_names) else ():
        for node in ast.walk(value) if not _OUTPUT_NAME.search(variable) else ():
            is_array = isinstance(node, ast.Call) and _LITERAL_ARRAY.match(ast.unparse(node))
            if is_array and id(node) not in used:
                raise make_unsupported_error(node, f"which input has the values of {variable}")
    return values


def _build_inputs(
    table: dict[str, Any], arguments: dict[str, ast.expr], analysis: StaticAnalysis
) -> dict[str, Any]:
    inputs = dict(table["inputs"])
    sizes: dict[str, int] = next(iter(table["params"]), {})
    for name, node in arguments.items():
        data = _evaluate_data(node, analysis, f"the values of {name}")
        dtype, dims = bind_input_shape(table, name, getattr(data, "shape", ()))
        if isinstance(data, np.ndarray):
            if data.size != math.prod(resolve(dims, sizes)):
                raise make_unsupported_error(node, f"the values of {name}")
            values = data.ravel() if is_float(dtype) else data.ravel().astype(dtype)
            data = {"values": values.tolist()}
        elif data and not is_float(dtype):
            data = {"range": list(map(int, data["range"]))}
        if data:
            inputs[name] = {"type": inputs[name], **data}
    return inputs


def _evaluate_numbers(node: ast.expr, analysis: StaticAnalysis, description: str) -> Any:
    match node := analysis.variables.resolve(node):
        case ast.List(items) | ast.Tuple(items):
            return [_evaluate_numbers(item, analysis, description) for item in items]
        case ast.UnaryOp(ast.USub(), operand) if not isinstance(operand, ast.List | ast.Tuple):
            return -_evaluate_numbers(operand, analysis, description)
    if match := _NON_FINITE.fullmatch(ast.unparse(node)):
        return float(match[1] or match[2])
    if not isinstance(number := analysis.evaluate_literal(node, description), int | float):
        raise make_unsupported_error(node, description)
    return number


def _evaluate_data(node: ast.expr, analysis: StaticAnalysis, description: str) -> Any:
    """Return a literal array, a dictionary with a `range`, or `{}` for default random values."""
    node = analysis.variables.resolve(node)
    if isinstance(node, ast.Name):
        return {}  # the report does not define this variable
    if not isinstance(node, ast.Call):
        raise make_unsupported_error(node, description)
    name, first = analysis.get_callee_name(node), node.args[:1]
    if isinstance(node.func, ast.Attribute) and node.func.attr in ("astype", "reshape"):
        data = _evaluate_data(node.func.value, analysis, description)
        return (
            _cast_data(data, first[0], analysis) if node.func.attr == "astype" and first else data
        )
    if _TENSOR_CONVERSION.search(name) and first and not isinstance(first[0], ast.List):
        return _evaluate_data(first[0], analysis, description)
    function = match[1] if (match := _NUMPY.fullmatch(name)) else name.rpartition(".")[2]
    if function in ("array", "asarray") and first:
        try:
            data = np.array(_evaluate_numbers(first[0], analysis, description))
        except ValueError:
            raise make_unsupported_error(node, description) from None
        dtypes = [*node.args[1:2], *(x.value for x in node.keywords if x.arg == "dtype")]
        return _cast_data(data, dtypes[0], analysis) if dtypes else data
    if function in _FILLS or (function == "full" and node.args[1:]):
        value = (
            _FILLS[function]
            if function in _FILLS
            else _evaluate_numbers(node.args[1], analysis, description)
        )
        if math.isfinite(value):
            return {"range": [value, value]}
    return _evaluate_random_call(function.removeprefix("random."), node, analysis, description)


def _cast_data(data: Any, dtype_node: ast.expr, analysis: StaticAnalysis) -> Any:
    """Truncate an array if `dtype_node` is an integer or boolean dtype."""
    dtype = ast.unparse(analysis.variables.resolve(dtype_node)).strip("'").rpartition(".")[2]
    is_integral = re.fullmatch(r"u?int(8|16|32|64)|int|bool", dtype)
    return data.astype(dtype) if is_integral and isinstance(data, np.ndarray) else data


def _evaluate_random_call(
    function: str, call: ast.Call, analysis: StaticAnalysis, description: str
) -> dict[str, Any]:
    arguments = bind_arguments(call, "low", "high")
    if function in ("randn", "standard_normal") or (
        function == "normal" and {*arguments} <= {"size"}
    ):
        return {}
    if function in ("rand", "random"):
        return {"range": [0, 1]}
    if function in ("uniform", "randint", "integers"):
        bounds = {
            key: _evaluate_numbers(arguments[key], analysis, description)
            for key in ("low", "high")
            if key in arguments
        }
        if function == "uniform":
            return {"range": [bounds.get("low", 0), bounds.get("high", 1)]}
        if bounds:  # the only bound of an integer distribution is the exclusive upper one
            low, high = [0, *bounds.values()][-2:]
            return {"range": [low, high - 1]}
    raise make_unsupported_error(call, description)
