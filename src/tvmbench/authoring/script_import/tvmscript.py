"""Translates a Relax function from TVMScript to a graph, without running it.

The static importer translates the report's text. The dynamic importer translates the text that TVM
prints for a captured module.
"""

import ast
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tvmbench.case.expressions import parse_type
from tvmbench.model.captured import SYMBOLIC_SIZE
from tvmbench.model.errors import InvalidCase
from tvmbench.model.graph import Symbol

RUN_HINT = "use import --run"
_PREFIX = re.compile(r"^(tvm\.)?(R|relax)\.(op\.)?")
_WRAPPERS = {"shape", "prim_value", "str", "dtype", "emit", "Tuple", "tuple", "ShapeExpr"}
_SCALARS = re.compile(r"(T|tirx?|tvm\.tirx?)\.(u?int\d+|float\d+|bool)")
_OPERATORS: dict[Any, str] = {
    **{ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide"},
    **{ast.FloorDiv: "floor_divide", ast.Mod: "mod", ast.Pow: "power", ast.MatMult: "matmul"},
    **{ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal"},
}
_OPERATOR_ALIASES = {
    "transpose": "permute_dims",
    "cast": "astype",
    "concatenate": "concat",
    "nn.attention_bias": "nn.attention",
}


def bind_arguments(call: ast.Call, *parameters: str) -> dict[str, ast.expr]:
    """Return the arguments of `call` by name. `parameters` names the positional arguments."""
    keywords = {keyword.arg or "**": keyword.value for keyword in call.keywords}
    return dict(zip(parameters, call.args, strict=False)) | keywords


def _find_names(nodes: Iterable[ast.AST], context: type = ast.expr_context) -> set[str]:
    """Return the variables in `nodes`. `context` selects only assignments or only uses."""
    names = (child for node in nodes for child in ast.walk(node) if isinstance(child, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, context)}


def _get_name(node: ast.expr) -> str:
    """Return the dotted name `node` without a prefix such as `R.` or `relax.op.`."""
    return _PREFIX.sub("", ast.unparse(node))


class _Translator(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef, weight_names: Collection[str]) -> None:
        self.inputs: dict[str, str] = {}
        self.weights: dict[str, str] = {}
        self.sizes: dict[str, int] = {}
        self.lines: list[str] = []
        self.attrs: dict[str, Any] = {}
        self._tensors = set(weight_names)
        self._function = function
        self._dataflow: ast.With | None = None
        self._block: ast.With | str | None = "first"
        """The block of the last emitted line. None is a block outside `R.dataflow()`."""
        self._metadata_names: dict[str, str] = {}

    def format_tensor_type(self, annotation: ast.expr | None) -> str:
        match annotation:
            case ast.Call(callee) if _get_name(callee) == "Tensor":
                arguments = bind_arguments(annotation, "shape", "dtype")
            case ast.Subscript(callee, ast.Tuple(args)) if _get_name(callee) == "Tensor":
                arguments = dict(zip(("shape", "dtype"), args, strict=False))
            case _:
                arguments = {}
        shape, dtype = (
            self.visit(arguments[key]) if key in arguments else None for key in ("shape", "dtype")
        )
        if not (isinstance(shape, ast.Tuple | ast.List) and isinstance(dtype, ast.Constant)):
            actual = ast.unparse(annotation) if annotation else "no type"
            raise InvalidCase(
                f"a case needs a tensor with a shape and a dtype, not {actual}; {RUN_HINT}"
            )
        dims = [
            str(dim.value) if isinstance(dim, ast.Constant) else ast.unparse(dim)
            for dim in shape.elts
        ]
        names = re.findall(r"(?<![\w.])[A-Za-z_]\w*\b(?!\.)", " ".join(dims))
        self.sizes |= dict.fromkeys(names, SYMBOLIC_SIZE)
        return f"{dtype.value!s}[{', '.join(dims)}]"

    def translate(self) -> None:
        function = self._function
        for argument in function.args.args:
            self.inputs[argument.arg] = self.format_tensor_type(argument.annotation)
            self._tensors.add(argument.arg)
        self._translate_statements(function.body)

    def _translate_statements(self, body: list[ast.stmt]) -> None:
        for statement in body:
            try:
                self._translate_statement(statement)
            except InvalidCase as error:
                raise InvalidCase(str(error), line=error.line or statement.lineno) from None

    def _translate_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.With([ast.withitem(ast.Call(callee))]) if _get_name(callee) == "dataflow":
                self._translate_dataflow(statement)
            case ast.Expr(ast.Call(callee, [ast.Dict() as attrs])) if (
                _get_name(callee) == "func_attr"
            ):
                self._set_attrs(attrs)
            case ast.Expr(ast.Constant()) | ast.Assign([ast.Name("cls")]):
                pass  # a docstring, or `cls = Module`
            case ast.AnnAssign(ast.Name(name), callee, ast.Subscript() as value) if (
                _is_metadata_constant(value)
            ):
                weight = self._metadata_names.setdefault(ast.unparse(value), name)
                self.weights[weight] = self.format_tensor_type(callee)
                self._tensors.add(weight)
                self._bind(ast.Name(name), ast.Name(weight))
            case ast.Assign([target], value) | ast.AnnAssign(target, value=ast.expr() as value):
                if not _is_size_declaration(value):
                    self._bind(target, self.visit(value))
            case ast.Return(ast.expr() as value):
                value = self.visit(value)
                parts = value.elts if isinstance(value, ast.Tuple) else [value]
                if not all(isinstance(part, ast.Name) for part in parts):
                    self._emit_block_marker()
                self.lines.append(ast.unparse(value))
            case ast.Expr():
                raise InvalidCase(f"a graph cannot express a call without a result; {RUN_HINT}")
            case _:
                raise InvalidCase(f"a graph cannot express control flow; {RUN_HINT}")

    def _set_attrs(self, attrs: ast.Dict) -> None:
        try:
            self.attrs |= ast.literal_eval(self.visit(attrs))
        except ValueError:
            raise InvalidCase(f"the values in R.func_attr are not literals; {RUN_HINT}") from None
        self.attrs.pop("global_symbol", None)

    def _translate_dataflow(self, block: ast.With) -> None:
        """Translate `block`, splitting it so that an output used only inside it stays an output.

        In a graph, the outputs of a block are the values that are used after it. TVM merges
        adjacent dataflow blocks, and the outputs of the first remain outputs.
        """
        body, outputs = list[ast.stmt](), set[str]()
        for statement in block.body:
            match statement:
                case ast.Expr(ast.Call(callee, names)) if _get_name(callee) == "output":
                    outputs.update(map(ast.unparse, names))
                case _:
                    body.append(statement)
        following = (node for node in self._function.body if node.lineno > block.lineno)
        internal_outputs = outputs - _find_names(following)
        self._dataflow = block
        for index, statement in enumerate(body, 1):
            self._translate_statements([statement])
            if internal_outputs:
                live = _find_names(body[:index], ast.Store) & _find_names(body[index:], ast.Load)
                if live & internal_outputs and live <= outputs:
                    self.lines.append("dataflow()")
                    internal_outputs -= live
        self._dataflow = None
        for name in internal_outputs:
            message = f"a graph cannot express the output {name}, which is unused after its block"
            raise InvalidCase(f"{message}; {RUN_HINT}")

    def _emit_block_marker(self) -> None:
        if self._block is not self._dataflow and not (self._block == "first" and self._dataflow):
            self.lines.append("dataflow()" if self._dataflow else "no_dataflow()")
        self._block = self._dataflow

    def _bind(self, target: ast.expr, value: ast.expr) -> None:
        """Emit an assignment. A tensor that is not a call result needs `bind` to become a step."""
        text = ast.unparse(value)
        if self._is_tensor(value) or isinstance(value, ast.List):
            self._emit_block_marker()
            self._tensors |= _find_names([target])
            is_bound = isinstance(value, ast.Call) and not text.startswith("const(")
            if isinstance(target, ast.Name) and not is_bound:
                text = f"bind({text})"
        self.lines.append(f"{ast.unparse(target)} = {text}")

    def _is_tensor(self, node: ast.expr) -> bool:
        return any(
            (isinstance(child, ast.Call) and not ast.unparse(child.func).startswith("T."))
            or getattr(child, "id", None) in self._tensors
            for child in ast.walk(node)
        )

    def _as_call(self, node: ast.expr, operator: Any, *operands: ast.expr) -> ast.expr:
        if type(operator) in _OPERATORS and any(map(self._is_tensor, operands)):
            return ast.Call(ast.Name(_OPERATORS[type(operator)]), list(operands), [])
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        return self._as_call(node, node.op, node.left, node.right)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        return self._as_call(node, node.ops[0], node.left, node.comparators[0])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        negated = isinstance(node.op, ast.USub) and self._is_tensor(node.operand)
        return ast.Call(ast.Name("negative"), [node.operand], []) if negated else node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if _is_metadata_constant(node):
            raise InvalidCase(
                f"the text omits the shape of {ast.unparse(node)}; "
                "make it an argument, or bind it to a name with a type"
            )
        return self.generic_visit(node)

    def _translate_constant(self, node: ast.Call) -> ast.Call:
        arguments = bind_arguments(node, "value", "dtype")
        if "value" not in arguments:
            raise InvalidCase("R.const is missing its value argument")
        text = ast.unparse(arguments["value"])
        default_dtype = "bool" if re.search("True|False", text) else "int32"
        default_dtype = "float32" if re.search(r"\.\d|\de|inf|nan", text) else default_dtype
        dtype = arguments.get("dtype") or ast.Constant(
            m[2] if (m := _SCALARS.match(text)) else default_dtype
        )
        value = _convert_quoted_float(self.visit(arguments["value"]))
        return ast.Call(ast.Name("const"), [value, self.visit(dtype)], [])

    def visit_Call(self, node: ast.Call) -> Any:
        name = _get_name(node.func)
        if name.startswith(("call_", "cls.", "Module.")) or name == "match_cast":
            raise InvalidCase(f"a graph cannot express {name}; {RUN_HINT}")
        if name == "const":
            return self._translate_constant(node)
        self.generic_visit(node)
        if name in ("tuple", "Tuple") and len(node.args) != 1:
            return ast.Tuple(node.args)
        if node.args and (name in _WRAPPERS or _SCALARS.fullmatch(name) or name == "float"):
            return _convert_quoted_float(node.args[0]) if "float" in name else node.args[0]
        if name == "TupleGetItem" and len(node.args) == 2:
            return ast.Subscript(node.args[0], node.args[1])
        # Older releases print an unset dtype as "void" or "".
        unset = [
            k
            for k in node.keywords
            if "dtype" in (k.arg or "") and getattr(k.value, "value", 0) in ("void", "")
        ]
        keywords = [keyword for keyword in node.keywords if keyword not in unset]
        return ast.Call(ast.Name(_OPERATOR_ALIASES.get(name, name)), node.args, keywords)


def _convert_quoted_float(node: ast.expr) -> ast.expr:
    """Convert a quoted infinity or NaN, as TVMScript prints them, to the name `inf` or `nan`."""
    text = getattr(node, "value", None)
    return ast.Name(text.lower()) if isinstance(text, str) else node


def _is_metadata_constant(node: ast.Subscript) -> bool:
    return ast.unparse(node).startswith("metadata[")


def _is_size_declaration(node: ast.expr) -> bool:
    if isinstance(node, ast.Tuple):
        return bool(node.elts) and all(map(_is_size_declaration, node.elts))
    is_call = isinstance(node, ast.Call) and re.match(
        r"T\.(int\d+|var|SizeVar)$", _get_name(node.func)
    )
    return bool(is_call) and not any(
        type(getattr(n, "value", 0)) is int and isinstance(n, ast.Constant)
        for n in getattr(node, "args", ())
    )


def bind_input_shape(
    table: dict[str, Any], name: str, shape: Sequence[int]
) -> tuple[str, tuple[Any, ...]]:
    """Update the sizes in `table["params"]` from the `shape` of the input `name`.

    Return the dtype and the declared dimensions of that input.
    """
    sizes: dict[str, int] = next(iter(table["params"]), {})
    dtype, dims = parse_type(table["inputs"][name], {size: Symbol(size) for size in sizes})
    sizes |= {dim.name: size for dim, size in zip(dims, shape, strict=False) if type(dim) is Symbol}
    return dtype, dims


def translate_function(
    function: ast.FunctionDef, weight_names: Collection[str] = ()
) -> dict[str, Any]:
    """Return the case table for `function`. `InvalidCase.line` is a line number in its source.

    `weight_names` are free variables of `function` that the caller declares as weights.
    """
    translator = _Translator(function, weight_names)
    try:
        translator.translate()
    except InvalidCase as error:
        raise InvalidCase(str(error), line=error.line or function.lineno) from None
    return {
        "params": [translator.sizes] if translator.sizes else [],
        "dynamic": list(translator.sizes),
        "inputs": translator.inputs,
        "weights": translator.weights,
        "graph": "\n".join(translator.lines),
        "attrs": translator.attrs,
    }
