"""Tracks the values of a script's variables symbolically, without running the script."""

import ast
import contextlib
from collections.abc import Generator, Iterator

_MUTATING_METHODS = "fill", "put", "sort", "copyfrom", "append", "extend", "insert", "update"


class Variables(dict[str, ast.expr]):
    """Maps each variable to its last assigned expression, with other variables substituted."""

    def resolve(self, node: ast.expr) -> ast.expr:
        """Return the expression that a name or a dotted name refers to, or else `node`."""
        if isinstance(node, ast.Name) and node.id in self:
            return self[node.id]
        if isinstance(node, ast.Attribute):
            return ast.copy_location(ast.Attribute(self.resolve(node.value), node.attr), node)
        return node

    def substitute(self, node: ast.expr) -> ast.expr:
        """Replace each variable in `node` by its current expression. Mutates `node`."""
        variables = self

        class Substitution(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                return variables.get(node.id, node)

        result: ast.expr = Substitution().visit(node)
        return result

    def assign(self, name: str, value: ast.expr) -> None:
        self[name] = self.substitute(value)
        if any(
            isinstance(descendant, ast.Name) and descendant.id == name
            for descendant in ast.walk(self[name])
        ):
            self.invalidate(name, value)

    def invalidate(self, name: str, cause: ast.AST) -> None:
        """Mark the value of `name` as unknown, with a node that no evaluation rule accepts."""
        self[name] = ast.copy_location(ast.Starred(ast.Constant(name)), cause)

    @contextlib.contextmanager
    def invalidate_assigned(self, statement: ast.stmt) -> Generator[None]:
        """Invalidate the variables that `statement` assigns. Restore a function's parameters."""
        is_function = isinstance(statement, ast.FunctionDef)
        names = list(_find_assigned_names(statement))
        outer = {name: self[name] for name in names if name in self}
        for name in names:
            self.invalidate(name, statement)
        yield
        if is_function:
            for name in names:
                self.pop(name, None)
            self.update(outer)


def _find_assigned_names(node: ast.AST) -> Iterator[str]:
    """Yield the variables that `node` binds or mutates, excluding its nested statements."""
    match node:
        case ast.arg(name) | ast.Name(name, ast.Store()):
            yield name
        case ast.Subscript(value, ctx=ast.Store()) | ast.Attribute(value, ctx=ast.Store()):
            yield from (
                descendant.id for descendant in ast.walk(value) if isinstance(descendant, ast.Name)
            )
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), method))) if (
            method in _MUTATING_METHODS
        ):
            yield name
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from _find_assigned_names(child)
