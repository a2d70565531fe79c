"""A Relax module as plain data. Unlike a `Graph`, it may have control flow, calls and kernels.

Variables and scalar expressions are those of `model.tir`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvmbench.model import tir


@dataclass(frozen=True)
class Literal:
    """A NumPy array, a string or a dtype's name."""

    value: Any


@dataclass(frozen=True)
class Shape:
    dimensions: tuple[tir.Expression, ...]


@dataclass(frozen=True)
class Tuple:
    fields: tuple[Expression, ...]


@dataclass(frozen=True)
class TupleItem:
    source: Expression
    index: int


@dataclass(frozen=True)
class Global:
    """A reference to a function of the module."""

    name: str


@dataclass(frozen=True)
class TensorType:
    """The type of a tensor or of a shape. `shape` is None if the type does not state it."""

    shape: Expression | None
    dtype: str


@dataclass(frozen=True)
class Call:
    """`callee` is an operator's name, without `relax.`, or an expression that is a function."""

    callee: str | Expression
    arguments: tuple[Expression, ...]
    attributes: Mapping[str, Any] | None
    """None if an attribute is not a literal."""
    result_type: Type


@dataclass(frozen=True)
class Binding:
    """Binds `variable` to `value`, and unbound symbolic sizes in `pattern` to its dimensions."""

    variable: tir.Variable
    value: Expression
    pattern: Type = None


@dataclass(frozen=True)
class Sequence:
    bindings: tuple[Binding, ...]
    result: Expression


@dataclass(frozen=True)
class If:
    condition: Expression
    true_branch: Expression
    false_branch: Expression


@dataclass(frozen=True)
class Function:
    parameters: tuple[tuple[tir.Variable, Type], ...]
    body: Expression


@dataclass(frozen=True)
class Module:
    """`main`, and the functions that it refers to, directly or not."""

    functions: Mapping[str, Function | tir.Function]
    operators: frozenset[str]
    """The names of the operators that those functions call."""


Expression = (
    tir.Expression | Literal | Shape | Tuple | TupleItem | Global | Call | Sequence | If | Function
)
Type = TensorType | tir.Expression | tuple[Any, ...] | None
"""A `TensorType`, an expression for a scalar's value, a tuple of types, or None for other types."""
