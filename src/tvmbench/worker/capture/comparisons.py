"""Records the arrays that a script compares, subtracts or prints as expected values."""

import ast
import contextlib
import functools
import operator
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from tvmbench.model.script_trace import Array, Comparison, ComparisonKind, Site, Tolerance
from tvmbench.model.tensor_files import is_float
from tvmbench.worker.capture.module_tracking import get_script_line
from tvmbench.worker.exported import to_numpy_array

RECORDER_NAME = "__comparison_recorder__"
"""The global variable through which instrumented code calls the recorder."""
# A reference that is computed in a Python loop may subtract arrays millions of times.
_MAX_COMPARISONS_PER_LINE = 64
_OPERATORS = {
    **{"Sub": operator.sub, "Eq": operator.eq, "NotEq": operator.ne},
    **{"Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt, "GtE": operator.ge},
}
_REFERENCE_LABEL = re.compile(
    r"(?<![a-z])(expect|want|golden|desired|correct|truth|oracle|(py)?torch|eager|onnx|tensorflow"
    r"|tflite|litert|keras|jax|(ref|reference|ort|tf|pt)(?![a-z]))|(?<![a-z.])numpy(?![a-z])",
    re.IGNORECASE,
)
_OPERAND_KEYWORDS = "actual", "desired", "expected", "a", "b", "a1", "a2", "input", "other"
# The defaults of torch.testing.assert_close.
_TORCH_TOLERANCES = {
    **{"float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5)},
    **{"float32": (1.3e-6, 1e-5), "float64": (1e-7, 1e-7)},
}


@dataclass(frozen=True)
class _ComparisonFunction:
    """A function that compares its first two arguments."""

    module: str
    names: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The parameters after the two operands, in order, with their default values."""

    @property
    def is_assertion(self) -> bool:
        return self.module.endswith("testing")


_FUNCTIONS = (
    _ComparisonFunction("numpy.testing", "assert_allclose", {"rtol": 1e-7, "atol": 0}),
    _ComparisonFunction("numpy.testing", "assert_equal assert_array_equal"),
    _ComparisonFunction("numpy.testing", "assert_almost_equal", {"decimal": 7}),
    _ComparisonFunction("numpy.testing", "assert_array_almost_equal", {"decimal": 6}),
    _ComparisonFunction("numpy", "allclose isclose", {"rtol": 1e-5, "atol": 1e-8}),
    _ComparisonFunction("numpy", "array_equal array_equiv"),
    _ComparisonFunction("tvm.testing", "assert_allclose", {"rtol": 1e-7, "atol": 1e-7}),
    _ComparisonFunction("tvm_tirx.testing", "assert_allclose", {"rtol": 1e-7, "atol": 1e-7}),
    _ComparisonFunction(
        "torch.testing", "assert_close", {"rtol": None, "atol": None, "check_dtype": True}
    ),
    _ComparisonFunction("torch.testing", "assert_allclose", {"rtol": 1e-4, "atol": 1e-5}),
    _ComparisonFunction("torch", "allclose isclose", {"rtol": 1e-5, "atol": 1e-8}),
    _ComparisonFunction("torch", "equal"),
)
_PREDICATE_NAMES = {
    name for function in _FUNCTIONS if not function.is_assertion for name in function.names.split()
}


def _is_tracing() -> bool:
    """Return whether PyTorch is exporting a model, whose graph must not include the recorder."""
    return "torch" in sys.modules and bool(sys.modules["torch"].compiler.is_compiling())


def _is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) or hasattr(type(value), "__dlpack__")


def convert_to_arrays(value: Any) -> list[Array]:
    """Return copies of the tensors in `value`. A number or a list of numbers becomes one array."""
    if hasattr(type(value), "detach"):
        return [to_numpy_array(value)]
    if _is_tensor(value):
        return [np.array(value.numpy() if hasattr(value, "numpy") else value)]
    if isinstance(value, Sequence) and any(map(_is_tensor, value)):
        return [array for item in value for array in convert_to_arrays(item)]
    if isinstance(value, list | tuple | int | float | np.generic):
        return [np.array(value)]
    return []


def _get_tolerance(options: Mapping[str, Any], dtype: str) -> Tolerance:
    if "decimal" in options:
        return 0.0, 1.5 * 10.0 ** -options["decimal"]
    if options.get("rtol", 0) is None:
        return _TORCH_TOLERANCES.get(dtype, (0.0, 0.0))
    return float(options.get("rtol", 0)), float(options.get("atol", 0))


def _is_inequality_test(test: ast.expr | None) -> bool:
    """Return whether `test` has the form `not allclose(a, b)` or `(a != b).any()`."""
    match test:
        case ast.UnaryOp(ast.Not()) | ast.Call(ast.Attribute(ast.Compare(ops=[ast.NotEq()]))):
            return True
    return False


class ComparisonRecorder(contextlib.ExitStack):
    """A context manager that records the comparisons of the files in the directory of `script`.

    `calls` is the growing collection of the script's calls of compiled programs.
    """

    def __init__(self, script: str, calls: Sized, enables_assertions: bool) -> None:
        super().__init__()
        self.comparisons: dict[Site, Comparison] = {}
        self._script, self._calls, self._enables_assertions = script, calls, enables_assertions
        self._directory = str(Path(script).parent)
        self._counts: Counter[int] = Counter()
        tree = ast.parse(Path(script).read_text(encoding="utf-8"))
        self._assertions = {
            line: node.test
            for node in ast.walk(tree)
            if isinstance(node, ast.Assert)
            for line in range(node.lineno, (node.test.end_lineno or node.lineno) + 1)
        }
        self._predicates: dict[int, Any] = {}
        for function in _FUNCTIONS:
            module = sys.modules.get(function.module)
            for name in function.names.split():
                if original := getattr(module, name, None):
                    hook = functools.partial(self._call_function, function, original)
                    if function.is_assertion:
                        self.enter_context(mock.patch.object(module, name, hook))
                    else:  # not patched, because PyTorch's tracers look these up by identity
                        self._predicates[id(original)] = hook

    def wrap_predicate(self, function: Any) -> Any:
        return function if _is_tracing() else self._predicates.get(id(function), function)

    def _call_function(
        self, function: _ComparisonFunction, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        is_assertion = function.is_assertion
        if sys._getframe(1).f_code.co_filename.startswith(self._directory):
            operands = [*args, *(kwargs[key] for key in _OPERAND_KEYWORDS if key in kwargs)][:2]
            options = {**function.defaults, **dict(zip(function.defaults, args[2:], strict=False))}
            kind = ComparisonKind.ASSERTION if is_assertion else ComparisonKind.PREDICATE
            self._record(kind, operands, options | kwargs)
        return None if is_assertion and not self._enables_assertions else original(*args, **kwargs)

    def apply_operator(self, name: str, left: Any, right: Any) -> Any:
        if _is_tracing():
            return _OPERATORS[name](left, right)
        if name not in ("Sub", "Eq", "NotEq"):
            self._record_threshold(left, right)
        elif type(right).__name__.startswith("Approx"):  # pytest.approx
            options = {"rtol": right.rel or 1e-6, "atol": right.abs or 1e-12}
            self._record(ComparisonKind.PREDICATE, [left, right.expected], options)
        elif all(_is_tensor(operand) or isinstance(operand, list) for operand in (left, right)):
            self._record(ComparisonKind.OPERATOR, [left, right], None if name == "Sub" else {})
        return _OPERATORS[name](left, right)

    def record_print(self, value: Any) -> Any:
        if _is_tensor(value) or isinstance(value, list | tuple):
            self._record(ComparisonKind.PRINT, [value], None)
        return value

    def _record(
        self, kind: ComparisonKind, operands: Sequence[Any], options: Mapping[str, Any] | None
    ) -> None:
        line = get_script_line(self._script)
        assertion = self._assertions.get(line)
        if _is_inequality_test(assertion) or self._counts[line] >= _MAX_COMPARISONS_PER_LINE:
            return
        self._counts[line] += 1
        is_asserted = kind is ComparisonKind.ASSERTION or assertion is not None
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # ragged or symbolic
            for index, arrays in enumerate(zip(*map(convert_to_arrays, operands), strict=True)):
                if all(array.dtype.kind in "biu" or is_float(array.dtype) for array in arrays):
                    comparison = Comparison(kind, arrays, len(self._calls), is_asserted)
                    if options is not None:
                        comparison = replace(
                            comparison,
                            tolerance=_get_tolerance(options, arrays[-1].dtype.name),
                            checks_dtype=bool(options.get("strict") or options.get("check_dtype")),
                        )
                    self.comparisons[line, self._counts[line] - 1, index] = comparison

    def _record_threshold(self, left: Any, right: Any) -> None:
        """Take `threshold` in `abs(a - b).max() < threshold` as the tolerance of `a - b`.

        If the error is not an absolute difference, `threshold` becomes both `rtol` and `atol`.
        """
        threshold, error = (right, left) if type(right) is float else (left, right)
        if type(threshold) is not float or not 0 < threshold < 1 or not self.comparisons:
            return
        site, comparison = next(reversed(self.comparisons.items()))
        if comparison.kind is ComparisonKind.OPERATOR and comparison.tolerance is None:
            with (
                contextlib.suppress(TypeError, ValueError, RuntimeError),
                np.errstate(all="ignore"),
            ):
                (errors,) = convert_to_arrays(error)
                difference = np.abs(np.subtract(*comparison.operands, dtype=np.float64))
                is_absolute = abs(errors.max() - difference.max()) <= 0.01 * difference.max()
                tolerance = 0.0 if is_absolute else threshold, threshold
                self.comparisons[site] = replace(comparison, tolerance=tolerance)


def _call_recorder(method: str, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(RECORDER_NAME, ast.Load()), method, ast.Load())
    return ast.Call(function, list(arguments), [])


class Instrumentation(ast.NodeTransformer):
    """Routes operators and printed values through the recorder. Line numbers are preserved."""

    def _wrap_operator(
        self, node: ast.BinOp | ast.Compare, operation: ast.AST, right: ast.expr
    ) -> ast.AST:
        if (name := type(operation).__name__) not in _OPERATORS:
            return node
        call = _call_recorder("apply_operator", ast.Constant(name), node.left, right)
        return ast.copy_location(call, node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return self._wrap_operator(node, node.op, node.right)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        return node if node.ops[1:] else self._wrap_operator(node, node.ops[0], node.comparators[0])

    def visit_MatchValue(self, node: ast.MatchValue) -> ast.AST:
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return node if node.name == "forward" else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id == "print":
            node.args = _wrap_printed(node.args)
        self.generic_visit(node)
        if getattr(node.func, "attr", getattr(node.func, "id", None)) in _PREDICATE_NAMES:
            node.func = _call_recorder("wrap_predicate", node.func)
        return node


def _wrap_printed(parts: Sequence[ast.expr]) -> list[ast.expr]:
    """Wrap the arguments of `print`, or the parts of an f-string, that are labelled as expected."""
    wrapped, label = [], ""
    for part in parts:
        if isinstance(part, ast.Constant):
            label = str(part.value)
        elif isinstance(part, ast.JoinedStr):
            part.values = _wrap_printed(part.values)
        elif isinstance(part, ast.FormattedValue):
            part.value, label = _wrap_expression(part.value, label), ""
        elif not isinstance(part, ast.Starred):
            part, label = _wrap_expression(part, label), ""
        wrapped.append(part)
    return wrapped


def _wrap_expression(node: ast.expr, label: str) -> ast.expr:
    """Wrap `node`, and also the variable `expected` in `expected[0].flatten()`."""
    if not _REFERENCE_LABEL.search(f"{label} {ast.unparse(node)}"):
        return node
    parent: Any = node
    while isinstance(parent, ast.Call | ast.Attribute | ast.Subscript):
        child = parent.func if isinstance(parent, ast.Call) else parent.value
        if isinstance(child, ast.Name) and not isinstance(parent, ast.Call):
            parent.value = _call_recorder("record_print", child)
        parent = child
    return ast.copy_location(_call_recorder("record_print", node), node)
