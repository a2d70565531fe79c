"""Infers the passes, the PassContext and the target of a script without running it.

Raises `InvalidCase` wherever the result would depend on run-time values.
"""

import ast
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tvmbench.authoring.script_import.static_variables import Variables
from tvmbench.authoring.script_import.tvmscript import RUN_HINT, bind_arguments
from tvmbench.model.captured import EXPECTED_NAME, parse_target_string
from tvmbench.model.errors import InvalidCase
from tvmbench.model.pass_tracking import AppliedPass, PassHistory, PassTracker, format_pass_call

_PASS = re.compile(r"(?:tvm(?:_tirx)?\.)?(?:(relax|tirx?|s_tir)\.)?transform\.([A-Z]\w+)")
_COMPILE_FUNCTION = re.compile(r"tvm\.(compile|build)|(tvm\.)?(relax|rx)\.(vm_build\.)?build")
_DEFAULT_PIPELINE = re.compile(r"get_default_pipeline\(|^(None|.*'default(_build)?'\)?)$")
_CONTEXT_KEYS = "opt_level", "required_pass", "disabled_pass", "instruments", "config"
# If a script also has another target, plain `llvm` is assumed to compute only reference outputs.
_GENERIC_CPU = {"kind": "llvm"}
_WHICH_CONTEXT = "which of its PassContexts applies to each program"


def make_unsupported_error(node: ast.AST, description: str) -> InvalidCase:
    line = getattr(node, "lineno", None)
    return InvalidCase(f"static analysis cannot determine {description}; {RUN_HINT}", line=line)


@dataclass(eq=False)
class _ModuleValue(PassHistory):
    """The abstract value of an expression that evaluates to a module."""

    root: str | None = None
    """The name of the class or function that defines the module, if it is known."""
    unknown_call: ast.Call | None = None
    """The unrecognised call that returned this value, and may have changed the module."""

    def is_expected(self) -> bool:
        return bool(EXPECTED_NAME.search(self.root or ""))


@dataclass
class StaticAnalysis:
    """Interprets statements in source order, and reports pass applications to a `PassTracker`."""

    defined: Mapping[str, object]
    """The modules and functions in TVMScript, by name."""
    config: dict[str, Any] = field(default_factory=dict)
    context: dict[str, Any] = field(default_factory=dict)
    target: dict[str, Any] | None = None
    variables: Variables = field(default_factory=Variables)
    calls: list[ast.Call] = field(default_factory=list)
    """The calls of a virtual machine's functions."""
    _tracker: PassTracker[_ModuleValue] = field(default_factory=PassTracker)
    _modules: dict[str, _ModuleValue] = field(default_factory=dict)
    _unapplied_passes: dict[ast.AST, str] = field(default_factory=dict)
    """The calls that create a pass for which no application has been found."""
    _classes: set[str] = field(default_factory=set)
    _is_conditional: bool = False
    _has_context: bool = False
    _is_in_context: bool = False
    _compiles_in_context: set[bool] = field(default_factory=set)

    def analyze(self, code: ast.Module) -> None:
        kinds = ast.ClassDef, ast.FunctionDef
        self._classes = {node.name for node in ast.walk(code) if isinstance(node, kinds)}
        self._visit_statements(code.body)
        for node, text in self._unapplied_passes.items():
            if not re.match("Legalize|AnnotateTIR|Fuse(Ops|TIR)\\(|FoldConstant", text):
                raise make_unsupported_error(node, f"where {text} is applied")

    def _visit_statements(self, body: list[ast.stmt]) -> None:
        for statement in body:
            match statement:
                case ast.ClassDef(name) | ast.FunctionDef(name) if name in self.defined:
                    self._modules[name] = _ModuleValue(name)
                case ast.Import(names) | ast.ImportFrom(names=names):
                    self._import(getattr(statement, "module", None), names)
                case ast.Assign([ast.Name(name)], value):
                    self._assign(name, value)
                case ast.Assign([ast.Tuple([ast.Name(name), *_])], value):
                    with self.variables.invalidate_assigned(statement):
                        self._assign(name, value)
                    self.variables.invalidate(name, statement)
                case ast.AnnAssign(ast.Name(name), value=ast.expr() as value):
                    self._assign(name, value)
                case ast.If(test) if "__name__" in ast.unparse(test):
                    self._visit_statements(statement.body)
                case _:
                    self._visit_block(statement)

    def _visit_block(self, statement: ast.stmt) -> None:
        outer = self._is_conditional, self._is_in_context
        self._is_conditional |= isinstance(statement, ast.If | ast.For | ast.While)
        if isinstance(statement, ast.With):
            self._is_in_context |= "PassContext" in "".join(map(ast.unparse, statement.items))
        with self.variables.invalidate_assigned(statement):
            self._visit_children(statement)
        self._is_conditional, self._is_in_context = outer

    def _visit_children(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                self._visit_statements([child])
            elif isinstance(child, ast.expr):
                self._evaluate(child)
            else:
                self._visit_children(child)

    def _import(self, module: str | None, names: list[ast.alias]) -> None:
        for alias in names:
            qualified_name = ".".join(filter(None, [module, alias.name]))
            if (alias.asname or module) and alias.name != "*":
                self.variables[alias.asname or alias.name] = ast.parse(
                    qualified_name, mode="eval"
                ).body

    def _assign(self, name: str, value: ast.expr) -> None:
        module = self._evaluate(value)
        self._modules.pop(name, None)
        if module:
            self._modules[name] = module
        if module or (self._is_conditional and name in self.variables):
            self.variables.invalidate(name, value)
        else:
            self.variables.assign(name, value)

    def get_callee_name(self, call: ast.Call) -> str:
        return ast.unparse(self.variables.resolve(call.func))

    def evaluate_literal(self, node: ast.expr, description: str) -> Any:
        match resolved := self.variables.resolve(node):
            case ast.Dict(keys, values) if all(keys):
                pairs = zip(filter(None, keys), values, strict=True)
                evaluate = functools.partial(self.evaluate_literal, description=description)
                return {evaluate(key): evaluate(item) for key, item in pairs}
        try:
            return ast.literal_eval(resolved)
        except ValueError, TypeError:
            raise make_unsupported_error(node, description) from None

    def _evaluate(self, node: ast.expr) -> _ModuleValue | None:
        """Record the effects of `node`, and return its value if that is a module."""
        if isinstance(node, ast.Name):
            return self._modules.get(node.id)
        if not isinstance(node, ast.Call):
            parts = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
            modules = list(filter(None, map(self._evaluate, parts)))
            return modules[0] if modules and isinstance(node, ast.Dict | ast.Subscript) else None
        is_method = isinstance(node.func, ast.Attribute)
        owner = self._evaluate(getattr(node.func, "value", node.func) if is_method else node.func)
        operands = [*node.args, *(keyword.value for keyword in node.keywords)]
        operand_modules = list(map(self._evaluate, operands))
        name, module = self.get_callee_name(node), next(iter(operand_modules), None)
        if (passes := self._resolve_passes(self.variables.resolve(node.func))) is not None:
            return self._apply_passes(node, module, passes)
        if _COMPILE_FUNCTION.fullmatch(name):
            self._compile(node, module)
        elif name.endswith("PassContext"):
            self._set_context(node)
        elif re.search(r"\bTarget$", name):
            self._set_target(node)
        elif isinstance(node.func, ast.Subscript):
            node.args = list(map(self.variables.substitute, node.args))
            self.calls.append(node)
        elif name.endswith(("IRModule", "from_expr", "detach_params", ".clone")):
            return module or owner
        elif text := self._format_pass(node):
            self._unapplied_passes[node] = text
        elif module and (
            isinstance(self.variables.resolve(node.func), ast.Call) or "Schedule" in name
        ):
            raise make_unsupported_error(node, f"what {ast.unparse(node.func)} does")
        elif argument := next(filter(None, [owner, *operand_modules]), None):
            return replace(argument, unknown_call=node)
        return None

    def _format_pass(self, call: ast.Call, is_applied: bool = False) -> str | None:
        name = self.get_callee_name(call)
        if match := _PASS.fullmatch(name):
            name = match[2] if match[1] in (None, "relax") else f"tirx.{match[2]}"
        elif name.endswith("relax.get_pipeline"):
            name = "get_pipeline"
        elif not (is_applied and re.fullmatch(r"[A-Z]\w+", name) and name not in self._classes):
            return None
        if name in ("Sequential", "PassContext"):
            return None
        description = f"the arguments of {name}"
        args = [self.evaluate_literal(argument, description) for argument in call.args]
        kwargs = {
            key: self.evaluate_literal(value, description)
            for key, value in bind_arguments(call).items()
        }
        return format_pass_call(name, args, kwargs)

    def _resolve_passes(self, node: ast.expr) -> list[AppliedPass] | None:
        """Return the passes that `node` evaluates to, or None if it is not a recognised pass."""
        if not isinstance(node, ast.Call):
            return None
        if self.get_callee_name(node).endswith("Sequential"):
            return list(self._expand_sequential(node))
        self._unapplied_passes.pop(node, None)
        if _DEFAULT_PIPELINE.search(ast.unparse(node)):
            return [AppliedPass(None, is_default_pipeline=True)]
        return [AppliedPass(text)] if (text := self._format_pass(node, is_applied=True)) else None

    def _expand_sequential(self, sequence: ast.Call) -> Iterator[AppliedPass]:
        operands = [*sequence.args, *(keyword.value for keyword in sequence.keywords)]
        members = self.variables.resolve(operands[0]) if operands else sequence
        for member in members.elts if isinstance(members, ast.List | ast.Tuple) else [members]:
            if (passes := self._resolve_passes(self.variables.resolve(member))) is None:
                raise make_unsupported_error(member, f"what {ast.unparse(member)} does")
            yield from passes

    def _apply_passes(
        self, node: ast.Call, module: _ModuleValue | None, passes: list[AppliedPass]
    ) -> _ModuleValue:
        if self._is_conditional and (text := next((x.text for x in passes if x.text), None)):
            raise make_unsupported_error(node, f"whether {text} is applied")
        if module and (call := module.unknown_call):
            raise make_unsupported_error(call, f"what {ast.unparse(call.func)} does")
        return self._tracker.add_successor(module or _ModuleValue(), passes)

    def _resolve_pipeline(self, node: ast.expr) -> list[AppliedPass] | None:
        """Return the passes of the `relax_pipeline` argument `node`, or None if it is unknown."""
        pipeline = self.variables.resolve(node)
        if _DEFAULT_PIPELINE.search(text := ast.unparse(pipeline)):
            return []
        if isinstance(pipeline, ast.Constant):
            return [AppliedPass(f"get_pipeline({text})")]
        return self._resolve_passes(pipeline)

    def _compile(self, call: ast.Call, module: _ModuleValue | None) -> None:
        arguments = bind_arguments(call, "mod", "target")
        passes = self._resolve_pipeline(arguments.get("relax_pipeline", ast.Constant(None)))
        if passes is None:
            raise make_unsupported_error(call, "what relax_pipeline does")
        for name in arguments.keys() - {"mod", "target", "relax_pipeline", "params"}:
            raise make_unsupported_error(call, f"what {name} does")
        self._apply_passes(call, module, passes)
        self._compiles_in_context.add(self._is_in_context)
        if len(self._compiles_in_context) > 1:
            raise make_unsupported_error(call, _WHICH_CONTEXT)
        if "target" in arguments:
            self._set_target(arguments["target"])

    def _set_context(self, call: ast.Call) -> None:
        arguments = bind_arguments(call, *_CONTEXT_KEYS)
        arguments.pop("instruments", None)
        options = {
            key: self.evaluate_literal(value, f"the PassContext's {key}")
            for key, value in arguments.items()
        }
        config = options.pop("config", None) or {}
        context = {key: value for key, value in options.items() if value is not None}
        if self._has_context and (config, context) != (self.config, self.context):
            raise make_unsupported_error(call, _WHICH_CONTEXT)
        self.config, self.context, self._has_context = config, context, True

    def _set_target(self, node: ast.expr) -> None:
        while isinstance(node := self.variables.resolve(node), ast.Call) and node.args:
            if not self.get_callee_name(node).endswith("Target"):
                break
            node = node.args[0]
        if isinstance(node, ast.Name):
            return  # the report does not define this variable
        literal = self.evaluate_literal(node, "the target")
        target = literal if isinstance(literal, dict) else parse_target_string(str(literal) or "?")
        if target.get("kind") not in ("llvm", "cuda"):
            raise make_unsupported_error(
                node, f"whether {target.get('kind')} is an llvm or a cuda target"
            )
        if self.target in (None, _GENERIC_CPU):
            self.target = target
        elif target not in (self.target, _GENERIC_CPU):
            raise make_unsupported_error(node, "which of its targets applies to each program")

    def select_program(self) -> tuple[str | None, list[str]]:
        """Return the name of the module that the script builds, if known, and its passes.

        Raises `InvalidCase` if the script builds several modules, or uses pass lists that are not
        all prefixes of the longest one.
        """
        states = self._tracker.list_final_states(_ModuleValue.is_expected)
        pass_lists = [passes for x in states if (passes := x.format_passes()) is not None]
        if len(pass_lists) < len(states):
            raise InvalidCase(f"'passes' cannot express the lowering in this report; {RUN_HINT}")
        longest = max(pass_lists, key=len, default=[])
        roots = {state.root for state in states if state.root}
        if len(roots) > 1 or any(passes != longest[: len(passes)] for passes in pass_lists):
            raise InvalidCase(f"the report builds several programs; {RUN_HINT}")
        return next(iter(roots), None), longest
