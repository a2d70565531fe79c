"""A TIR function as plain data, which is the same for every TVM version and needs no TVM.

Blocks and matched regions are already resolved into conditions, allocations and indices.
Variables, buffers and statements compare by identity, and other expressions by structure.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    dtype: str


@dataclass(frozen=True)
class Constant:
    value: int | float
    dtype: str

    @functools.cached_property
    def scalar(self) -> Any:
        return np.dtype(self.dtype).type(self.value)


@dataclass(frozen=True)
class Operation:
    """An operator or an intrinsic, whose result has `lane_count` lanes of the scalar `dtype`."""

    name: str
    operands: tuple[Expression, ...]
    dtype: str
    lane_count: int = 1


@dataclass(frozen=True, eq=False)
class Buffer:
    """`strides` is empty for a row-major buffer. `aliased` is the buffer that owns the memory."""

    name: str
    dtype: str
    lane_count: int
    shape: tuple[Expression, ...]
    strides: tuple[Expression, ...]
    offset: Expression
    aliased: Buffer | None = None

    @property
    def owner(self) -> Buffer:
        return self.aliased or self


@dataclass(frozen=True)
class Load:
    buffer: Buffer
    indices: tuple[Expression, ...]


@dataclass(frozen=True)
class Let:
    variable: Variable
    value: Expression
    body: Expression


@dataclass(frozen=True, eq=False)
class Store:
    target: Load
    value: Expression


@dataclass(frozen=True, eq=False)
class Bind:
    variable: Variable
    value: Expression


@dataclass(frozen=True, eq=False)
class Allocate:
    buffer: Buffer


@dataclass(frozen=True, eq=False)
class Assert:
    condition: Expression


@dataclass(frozen=True, eq=False)
class Jump:
    kind: str
    """`break`, `continue` or `return`."""


@dataclass(frozen=True, eq=False)
class If:
    condition: Expression
    body: Body
    else_body: Body = ()


@dataclass(frozen=True, eq=False)
class For:
    variable: Variable
    start: Expression
    extent: Expression
    """The distance from `start` to the end, which is the trip count if `step` is 1."""
    step: Expression
    body: Body


@dataclass(frozen=True, eq=False)
class While:
    condition: Expression
    body: Body


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    parameters: tuple[Buffer | Variable, ...]
    body: Body


Expression = Variable | Constant | Operation | Load | Let
Statement = Store | Bind | Allocate | Assert | Jump | If | For | While
Body = tuple[Statement, ...]


def _list_children(node: Expression | Statement) -> tuple[Expression | Statement, ...]:
    match node:
        case Operation():
            return node.operands
        case Load(buffer) if buffer.aliased:
            return (*node.indices, *buffer.shape, *buffer.strides, buffer.offset)
        case Load():
            return node.indices
        case Let():
            return node.value, node.body
        case Store():
            return node.target, node.value
        case Bind():
            return (node.value,)
        case Allocate():
            return node.buffer.shape
        case Assert():
            return (node.condition,)
        case If():
            return (node.condition, *node.body, *node.else_body)
        case For():
            return (node.start, node.extent, node.step, *node.body)
        case While():
            return (node.condition, *node.body)
    return ()


def walk_nodes(*roots: Expression | Statement) -> Iterator[Expression | Statement]:
    """Yield the `roots` and every node inside them. A store's target is yielded as a `Load`."""
    pending = list(roots)
    while pending:
        yield (node := pending.pop())
        pending += _list_children(node)


def find_variables(*roots: Expression | Statement) -> set[Variable]:
    return {node for node in walk_nodes(*roots) if isinstance(node, Variable)}


def find_accesses(*roots: Expression | Statement) -> list[Load]:
    """Return every load, and the target of every store."""
    return [node for node in walk_nodes(*roots) if isinstance(node, Load)]
