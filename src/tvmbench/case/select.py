"""Selects cases by id and tag, for the `-k` option."""

import ast
import contextlib
import difflib
import re
import warnings
from collections.abc import Mapping, Sequence

from tvmbench.model.case import Case
from tvmbench.model.errors import UsageError

# A term may contain parentheses inside square brackets, as in `bert[shape=(1,2)]`.
_TOKEN = re.compile(r"[()]|(?:\[[^\[\]\s]*\]|[^\s()])+")
_SYNTAX_TOKENS = "and", "or", "not", "(", ")"


def _parse_expression(expression: str) -> ast.expr:
    """Parse pytest's grammar for `-k`, which is Python's once each term is a string."""
    tokens = _TOKEN.findall(expression) or [""]
    source = " ".join(token if token in _SYNTAX_TOKENS else f"({token!r})" for token in tokens)
    with contextlib.suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source, mode="eval").body
        if not any(isinstance(node, ast.Call | ast.Tuple | ast.Compare) for node in ast.walk(tree)):
            return tree
    raise UsageError(
        f"-k {expression!r} is malformed: join terms with and, or, not and parentheses"
    )


def _matches(name: str, tags: Sequence[str], node: ast.expr) -> bool:
    match node:
        case ast.BoolOp(operator, operands):
            combine = all if isinstance(operator, ast.And) else any
            return combine(_matches(name, tags, operand) for operand in operands)
        case ast.UnaryOp(_, operand):
            return not _matches(name, tags, operand)
    term = ast.literal_eval(node)
    pattern = ".*".join(map(re.escape, term.split("*")))
    return term in tags or re.search(pattern, name, re.IGNORECASE) is not None


def select_ids(tags: Mapping[str, Sequence[str]], expressions: Sequence[str]) -> set[str]:
    """Return the ids that match any of `expressions`. `tags` maps each id to its tags.

    An expression that equals an id selects only that id.
    """
    selected = set() if expressions else set(tags)
    for expression in expressions:
        if not (matches := {expression} & tags.keys()):
            tree = _parse_expression(expression)
            matches = {name for name in tags if _matches(name, tags[name], tree)}
        if not matches:
            nearest = difflib.get_close_matches(expression, tags, n=8, cutoff=0)
            listing = "".join(f"\n  {name}" for name in nearest)
            raise UsageError(
                f"no case matches {expression!r}; the nearest are:{listing}\n"
                "see them all: tvmbench list"
            )
        selected |= matches
    return selected


def select_cases(cases: Sequence[Case], expressions: Sequence[str]) -> list[Case]:
    selected = select_ids({case.id: case.tags for case in cases}, expressions)
    return [case for case in cases if case.id in selected]
