"""Parses the Python-like syntax of graphs, types and passes, without executing it."""

import ast
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tvmbench.model.case import DTYPES
from tvmbench.model.errors import InvalidCase, format_unknown_name
from tvmbench.model.graph import (
    ARITHMETIC,
    BIND,
    SHAPE_OPERATORS,
    Arithmetic,
    Block,
    Call,
    Const,
    Graph,
    Ref,
    Symbol,
    find_references,
)
from tvmbench.reference.operators import OPERATORS

MAX_CHARACTERS = MAX_ITEMS = 1_000_000
MAX_OPERATORS = 5000
MAX_NESTING = 200
_TOO_DEEP = f"nested more deeply than the limit of {MAX_NESTING}"
_TOO_MANY = f"this has more than the limit of {MAX_ITEMS:,} items"
NEW_OPERATOR_HINT = (
    "docs/operators.md lists the operators. To add one of relax.op, write its NumPy function in "
    "src/tvmbench/reference/operators/."
)
_BUILTIN_NAMES = {"true": True, "false": False, "inf": math.inf, "nan": math.nan}
_BINARY_OPERATORS = {
    ast.Add: ("+", "add"),
    ast.Sub: ("-", "subtract"),
    ast.Mult: ("*", "multiply"),
    ast.Div: ("/", "divide"),
    ast.FloorDiv: ("//", "floor_divide"),
    ast.Mod: ("%", "floor_mod"),
    ast.MatMult: ("@", "matmul"),
    ast.Pow: ("**", "power"),
}
# Maps TVMScript's integer functions to keys of `ARITHMETIC`.
_SIZE_FUNCTIONS = {"T.min": "T.min", "T.max": "T.max", "T.floordiv": "//", "T.floormod": "%"}
_BLOCK_MARKERS = {"dataflow": True, "no_dataflow": False}
_PREFIX = re.compile(r"^(tvm\.)?(R\.|relax\.)?(op\.|transform\.)?")


def _make_error(node: ast.AST, message: str) -> InvalidCase:
    return InvalidCase(message, line=getattr(node, "lineno", None))


def _parse_statements(text: str) -> list[ast.stmt]:
    if len(text) > MAX_CHARACTERS:
        raise InvalidCase(f"is longer than the limit of {MAX_CHARACTERS:,} characters")
    try:
        return ast.parse("\n".join(line.strip() for line in text.split("\n"))).body
    except SyntaxError as error:
        message = _TOO_DEEP if "too many nested" in error.msg else error.msg
        raise InvalidCase(message, line=error.lineno) from None
    except RecursionError, MemoryError:
        raise InvalidCase(_TOO_DEEP) from None


def _parse_expression(text: str, example: str) -> ast.expr:
    match _parse_statements(text):
        case [ast.Expr(value)]:
            return value
    raise InvalidCase(f"can't read {text!r}; write it like {example!r}")


def parse_dtype(name: Any) -> str:
    if str(name).lower() not in DTYPES:
        raise InvalidCase(format_unknown_name("dtype", str(name), DTYPES))
    return str(name).lower()


class _Evaluator:
    """Evaluates AST nodes to graph arguments, and appends each operator call to `steps`."""

    def __init__(self, names: Mapping[str, Any], *, allow_calls: bool = False) -> None:
        self.names = {**_BUILTIN_NAMES, **names}
        self.allow_calls = allow_calls
        self.steps: dict[str, Call] = {}
        self.block = Block()
        self._shapes: set[Ref] = set()
        self._extents: dict[int, tuple[int, int, Any]] = {}
        """Maps a value's id() to its item count, its depth, and itself (to keep the id valid)."""

    def _check_limits(self, node: ast.expr, value: Any, parts: Iterable[Any]) -> Any:
        """Return `value`, or raise if its `parts` exceed `MAX_ITEMS` or `MAX_NESTING`.

        A limit on the text is not enough: `a = [a, a]` doubles a list on every line.
        """
        extents = [self._extents.get(id(part), (1, 0)) for part in parts]
        size, depth = (
            sum(extent[0] for extent in extents),
            1 + max((extent[1] for extent in extents), default=0),
        )
        if size > MAX_ITEMS:
            raise _make_error(node, _TOO_MANY)
        if depth > MAX_NESTING:
            raise _make_error(node, _TOO_DEEP)
        self._extents[id(value)] = max(size, 1), depth, value
        return value

    def evaluate(self, node: ast.expr) -> Any:
        try:
            return self._evaluate_node(node)
        except RecursionError:
            raise _make_error(node, _TOO_DEEP) from None
        except ArithmeticError as error:
            raise _make_error(node, str(error)) from None

    def _evaluate_node(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(None | bool() | int() | float() | str() as literal):
                return literal
            case ast.Name(name):
                if name not in self.names:
                    raise _make_error(
                        node,
                        format_unknown_name(
                            "name", name, self.names.keys() - _BUILTIN_NAMES.keys()
                        ),
                    )
                return self.names[name]
            case ast.List(items) | ast.Tuple(items):
                elements = tuple(self._evaluate_items(items))
                return self._check_limits(node, elements, elements)
            case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
                pairs = zip(keys, values, strict=True)
                table = {
                    self._evaluate_node(key): self._evaluate_node(item)
                    for key, item in pairs
                    if key
                }
                return self._check_limits(node, table, table.values())
            case ast.UnaryOp(ast.USub(), operand):
                return self._evaluate_arithmetic(
                    node, ("*", "negative"), -1, self._evaluate_node(operand)
                )
            case ast.BinOp(left, operator, right) if type(operator) in _BINARY_OPERATORS:
                operands = self._evaluate_node(left), self._evaluate_node(right)
                return self._evaluate_arithmetic(node, _BINARY_OPERATORS[type(operator)], *operands)
            case ast.Subscript(source, index):
                return self.get_item(node, self._evaluate_node(source), self._evaluate_node(index))
            case ast.Call(ast.Attribute(ast.Name("T")) as function, [left, right], []):
                return self._evaluate_size_function(
                    node, ast.unparse(function), *self._evaluate_items([left, right])
                )
            case ast.Call() if self.allow_calls:
                return self._add_step(node)
        raise _make_error(node, f"{ast.unparse(node)!r} is not allowed here")

    def _evaluate_items(self, items: list[ast.expr]) -> Iterator[Any]:
        unpacked_count = 0
        for item in items:
            if not isinstance(item, ast.Starred):
                yield self._evaluate_node(item)
            elif isinstance(values := self._evaluate_node(item.value), tuple):
                if (unpacked_count := unpacked_count + len(values)) > MAX_ITEMS:
                    raise _make_error(item, _TOO_MANY)
                yield from values
            else:
                raise _make_error(item, f"{ast.unparse(item)!r} needs a list")

    def _evaluate_arithmetic(
        self, node: ast.expr, operator: tuple[str, str], left: Any, right: Any
    ) -> Any:
        symbol, function = operator
        operands = left, right
        if any(isinstance(x, Ref | Const) for x in operands):
            raise _make_error(
                node, f"{ast.unparse(node)!r} is arithmetic on tensors; use {function}()"
            )
        if symbol in ARITHMETIC and all(isinstance(x, int | float) for x in operands):
            if not abs(result := ARITHMETIC[symbol](left, right)) > 2**64 or type(result) is float:
                return result
            raise OverflowError(f"{ast.unparse(node)!r} is too large")
        is_integral = all(isinstance(x, int | Symbol | Arithmetic) for x in operands)
        if is_integral and symbol in ARITHMETIC and symbol != "/":
            return self._check_limits(node, Arithmetic(symbol, left, right), operands)
        raise _make_error(node, f"can't compute {ast.unparse(node)!r}")

    def _evaluate_size_function(self, node: ast.expr, name: str, left: Any, right: Any) -> Any:
        if name == "T.ceildiv":
            total = self._evaluate_arithmetic(node, _BINARY_OPERATORS[ast.Add], left, right)
            name, left = (
                "T.floordiv",
                self._evaluate_arithmetic(node, _BINARY_OPERATORS[ast.Sub], total, 1),
            )
        if name not in _SIZE_FUNCTIONS:
            raise _make_error(
                node,
                format_unknown_name("size function", name, [*_SIZE_FUNCTIONS, "T.ceildiv"]),
            )
        return self._evaluate_arithmetic(node, (_SIZE_FUNCTIONS[name], "an operator"), left, right)

    def start_block(self, is_dataflow: bool) -> None:
        is_used = any(call.block == self.block for call in self.steps.values())
        self.block = Block(self.block.number + is_used, is_dataflow)

    def get_item(self, node: ast.expr, source: Any, index: Any) -> Any:
        match source, index:
            case tuple(), int() if -len(source) <= index < len(source):
                return source[index]
            case Ref(name, None), int() if name in self.steps and index >= 0:
                return Ref(name, index)
        raise _make_error(node, f"{ast.unparse(node)!r} is not an item of a tuple or list")

    def parse_call(self, node: ast.Call) -> Call:
        if not all(keyword.arg for keyword in node.keywords):
            raise _make_error(node, "'**' is not allowed here")
        return Call(
            _PREFIX.sub("", ast.unparse(node.func)),
            tuple(self._evaluate_items(node.args)),
            {str(keyword.arg): self._evaluate_node(keyword.value) for keyword in node.keywords},
            node.lineno,
            self.block,
        )

    def _add_step(self, node: ast.Call) -> Ref | Const:
        call = self.parse_call(node)
        try:
            if call.op == "const":
                return _parse_constant(call)
            if call.op == BIND:
                if len(call.args) != 1 or call.kwargs:
                    raise InvalidCase("bind takes one value")
            elif call.op in OPERATORS:
                OPERATORS[call.op].check_arguments(call, self._shapes)
            else:
                raise InvalidCase(
                    f"{format_unknown_name('operator', call.op, OPERATORS)}\n  {NEW_OPERATOR_HINT}"
                )
        except InvalidCase as error:
            raise _make_error(node, str(error)) from None
        if len(self.steps) == MAX_OPERATORS:
            raise _make_error(
                node, f"the graph has more than the limit of {MAX_OPERATORS:,} operators"
            )
        name = f"%{len(self.steps)}"
        self.steps[name] = call
        if call.op in SHAPE_OPERATORS or (
            call.op == BIND and {*find_references(call)} <= self._shapes
        ):
            self._shapes.add(Ref(name))
        return Ref(name)


def _parse_constant(call: Call) -> Const:
    def is_numeric(value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(is_numeric, value))
        return isinstance(value, int | float)

    arguments = dict(zip(("value", "dtype"), call.args, strict=False)) | dict(call.kwargs)
    is_complete = arguments.keys() == {"value", "dtype"} and len(call.args) + len(call.kwargs) == 2
    if not is_complete or not is_numeric(arguments["value"]):
        raise InvalidCase('const takes a number or a list, and a dtype: const(1.5, "float32")')
    return Const(arguments["value"], parse_dtype(arguments["dtype"]))


def parse_graph(text: str, names: Mapping[str, Any]) -> Graph:
    evaluator = _Evaluator(names, allow_calls=True)
    statements = _parse_statements(text)
    if not statements:
        raise InvalidCase("the graph is empty")
    *assignments, last = statements
    for statement in assignments:
        match statement:
            case ast.Assign([ast.Name(name)], node):
                evaluator.names[name] = evaluator.evaluate(node)
            case ast.Expr(ast.Call(ast.Name(marker), [], [])) if marker in _BLOCK_MARKERS:
                evaluator.start_block(_BLOCK_MARKERS[marker])
            case ast.Assign([ast.Tuple(targets)], node) if all(
                isinstance(target, ast.Name) for target in targets
            ):
                unpacked = evaluator.evaluate(node)
                for index, target in enumerate(targets):
                    evaluator.names[ast.unparse(target)] = evaluator.get_item(node, unpacked, index)
            case _:
                raise _make_error(statement, "each line before the output must be 'name = ...'")
    if not isinstance(last, ast.Expr):
        raise _make_error(last, "the last line must be the output expression")
    graph = Graph(evaluator.steps, evaluator.evaluate(last.value))
    if not graph.outputs or not all(isinstance(output, Ref) for output in graph.outputs):
        raise _make_error(last, "the output must be a tensor or a tuple of tensors")
    return graph


def parse_type(text: str, names: Mapping[str, Any]) -> tuple[str, tuple[Any, ...]]:
    """Return the dtype and dimensions of a type such as `float32[1, c, *shape]` or `int8[]`."""
    dtype, bracket, rest = text.strip().partition("[")
    example = "float32[1, 3, 224, 224]"
    node = _parse_expression(bracket + rest, example) if bracket else None
    if not isinstance(node, ast.List):
        raise InvalidCase(f"can't read the type {text!r}; write it like {example!r}")
    packed = dtype.strip().lower() == "int4"
    return "int4" if packed else parse_dtype(dtype.strip()), _Evaluator(names).evaluate(node)


def parse_passes(text: str, names: Mapping[str, Any]) -> Iterator[Call]:
    for statement in _parse_statements(text):
        match statement:
            case ast.Expr(ast.Call() as node):
                yield _Evaluator(names).parse_call(node)
            case ast.Expr(ast.Name(name)):
                yield Call(name, (), {})
            case _:
                raise _make_error(statement, "write a pass as a call, such as 'FoldConstant()'")
