"""Evaluate index expressions in loop nests exactly, with NumPy.

A nest can have billions of points, but each guard and each term of an index uses few variables.
The variables are therefore partitioned into groups that share no guard or term, and each group is
enumerated separately.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

_CHUNK_SIZE = 2**20


def _divide(a: Any, b: Any) -> Any:
    return a / b if np.result_type(a, b).kind == "f" else (a - np.fmod(a, b)) // b


BINARY_OPERATORS: Mapping[str, Callable[[Any, Any], Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Mod": np.fmod,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Min": np.minimum,
    "Max": np.maximum,
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "LShift": np.left_shift,
    "RShift": np.right_shift,
}
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    **BINARY_OPERATORS,
    "Not": np.logical_not,
    "BitwiseNot": np.invert,
    "Select": np.where,
    "named": lambda value: value,  # a use of a variable that a `Bind` or a `Let` defines
    "Let": lambda _, body: body,
}
_STATIC_KINDS = {"const", "var", "Cast", *_FUNCTIONS}
_CALLS: Mapping[str, Callable[..., Any]] = {
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "bitwise_not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "floor": np.floor,
    "ceil": np.ceil,
    "fabs": np.abs,
}


@dataclass(frozen=True, eq=False)
class Variable:
    """A loop variable, which counts from 0 to `extent - 1`."""

    name: str
    extent: int


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    size: int
    itemsize: int
    enclosing_loops: tuple[Variable, ...]
    """The loops around the allocation. Each iteration allocates a separate buffer."""

    @property
    def length(self) -> int:
        return self.size // self.itemsize


Point = Mapping[Variable, Any]


@dataclass(eq=False, slots=True)
class Node:
    """An expression. `detail` is its value, variable, buffer, dtype or function name."""

    kind: str
    args: tuple["Node", ...] = ()
    detail: Any = None
    variables: frozenset[Variable] = field(init=False, repr=False)
    is_static: bool = field(init=False, repr=False)
    """Whether the value depends only on loop variables, and not on data."""

    def __post_init__(self) -> None:
        self.variables = frozenset([self.detail] if self.kind == "var" else [])
        self.is_static = (
            self.detail in _CALLS if self.kind == "call" else self.kind in _STATIC_KINDS
        )
        for arg in self.args:
            self.variables |= arg.variables
            self.is_static &= arg.is_static

    def evaluate(self, point: Point) -> Any:
        values = [arg.evaluate(point) for arg in self.args]
        match self.kind:
            case "const":
                return self.detail
            case "var":
                return point[self.detail]
            case "Cast":
                return np.asarray(values[0]).astype(self.detail.partition("x")[0])
        with np.errstate(all="ignore"):
            return (_CALLS[self.detail] if self.kind == "call" else _FUNCTIONS[self.kind])(*values)


def make_constant(value: Any) -> Node:
    return Node("const", (), value)


@dataclass(frozen=True)
class Nest:
    """The loops around a statement, and the conditions under which it runs."""

    loops: tuple[Variable, ...] = ()
    guards: tuple[Node, ...] = ()

    def with_loop(self, loop: Variable) -> "Nest":
        return Nest((*self.loops, loop), self.guards)

    def with_guard(self, condition: Node) -> "Nest":
        if condition.kind == "And":
            return self.with_guard(condition.args[0]).with_guard(condition.args[1])
        return Nest(self.loops, (*self.guards, condition))

    @property
    def is_static(self) -> bool:
        """Whether all guards depend only on loop variables, and not on data."""
        return all(guard.is_static for guard in self.guards)


def iter_chunks(
    variables: Sequence[Variable], guards: Sequence[Node]
) -> Iterator[tuple[Point, npt.NDArray[np.bool_]]]:
    """Yield the points of `variables` in execution order, in chunks, with a mask from `guards`.

    A chunk's arrays broadcast to its mask, so a subexpression is only evaluated along the axes of
    the variables that it uses. The outer variables, which would make a chunk exceed
    `_CHUNK_SIZE` points, are flattened into the first axis and split across chunks.
    """
    shape = [variable.extent for variable in variables]
    if 0 in shape:
        return
    split = next(i for i in range(len(shape) + 1) if math.prod(shape[i:]) <= _CHUNK_SIZE)
    outer_shape, inner_shape = shape[:split], shape[split:]
    inner = np.indices([1, *inner_shape], sparse=True)[1:]
    outer_count, step = math.prod(outer_shape), _CHUNK_SIZE // math.prod(inner_shape)
    for start in range(0, outer_count, step):
        flat = np.arange(start, min(start + step, outer_count))
        unraveled = np.unravel_index(flat, outer_shape) if outer_shape else ()
        outer = [values.reshape(-1, *[1] * len(inner)) for values in unraveled]
        point = dict(zip(variables, [*outer, *inner], strict=True))
        yield point, evaluate_guards(guards, point, [flat.size, *inner_shape])


def evaluate_guards(
    guards: Sequence[Node], point: Point, shape: Sequence[int]
) -> npt.NDArray[np.bool_]:
    """Return a mask of `shape` that is true where all `guards` hold at `point`."""
    mask = np.ones(shape, bool)
    for guard in guards:
        mask &= np.asarray(guard.evaluate(point), bool)
    return mask


def apply_mask(values: Any, mask: npt.NDArray[np.bool_]) -> npt.NDArray[Any]:
    """Broadcast `values` to `mask`, and return the selected elements as a flat array."""
    return np.broadcast_to(values, mask.shape)[mask]


def _split_terms(node: Node, factor: int = 1) -> Iterator[Node]:
    """Yield expressions whose sum is `factor * node`."""
    match node.kind, node.args:
        case "Add" | "Sub", (a, b):
            yield from _split_terms(a, factor)
            yield from _split_terms(b, -factor if node.kind == "Sub" else factor)
        case "Mul", (a, b) if not a.variables or not b.variables:
            varying, fixed = (a, b) if a.variables else (b, a)
            yield from _split_terms(varying, factor * int(fixed.evaluate({})))
        case "named", (a,):
            yield from _split_terms(a, factor)
        case _:
            yield Node("Mul", (Node("Cast", (node,), "int64"), make_constant(factor)))


def _partition_variables(
    nest: Nest, terms: Sequence[Node]
) -> Iterator[tuple[list[Variable], list[Node], Node]]:
    """Yield each independent group's variables, its guards, and the sum of its `terms`."""
    guards = [guard for guard in nest.guards if guard.is_static]
    groups = [frozenset([loop]) for loop in nest.loops]
    for node in [*guards, *terms]:
        joined = node.variables.union(*(group for group in groups if group & node.variables))
        groups = [group for group in groups if not group & node.variables]
        groups += [joined] if joined else []
    for group in [frozenset(), *groups]:
        members = [n for n in [*guards, *terms] if n.variables & group or n.variables == group]
        group_terms = (term for term in terms if term in members)
        total = functools.reduce(lambda a, b: Node("Add", (a, b)), group_terms, make_constant(0))
        yield list(group), [guard for guard in guards if guard in members], total


def count_executions(nest: Nest) -> int:
    """Return how often a statement in `nest` runs. Data-dependent guards are assumed true."""
    return math.prod(
        sum(int(np.count_nonzero(mask)) for _, mask in iter_chunks(variables, guards))
        if guards
        else math.prod(variable.extent for variable in variables)
        for variables, guards, _ in _partition_variables(nest, ())
    )


@dataclass(frozen=True)
class Extremum:
    """The minimum or maximum of an index, with the loop values at which it occurs."""

    value: int
    point: Point


def estimate_bounds(index: Node) -> tuple[float, float]:
    """Bound `index` by interval arithmetic, ignoring guards. This is fast but can be loose."""
    if index.kind == "var":
        return 0, index.detail.extent - 1
    if index.kind == "const" and isinstance(index.detail, int):
        return index.detail, index.detail
    bounds = list(map(estimate_bounds, index.args))
    if all(max(-low, high) < 2**31 for low, high in bounds):  # larger values may overflow int32
        match index.kind, bounds:
            case "Add", [(a, b), (c, d)]:
                return a + c, b + d
            case "Sub", [(a, b), (c, d)]:
                return a - d, b - c
            case "Mul", [(a, b), (c, d)]:
                return min(corners := (a * c, a * d, b * c, b * d)), max(corners)
            case "FloorDiv", [(a, b), (c, d)] if c == d > 0:
                return a // c, b // c
            case "FloorMod", [_, (c, d)] if c > 0:
                return 0, d - 1
            case "named", [operand_bounds]:
                return operand_bounds
            case "Cast", [operand_bounds] if index.detail.startswith(("int32", "int64")):
                return operand_bounds
    return -math.inf, math.inf


def find_extrema(index: Node, nest: Nest) -> tuple[Extremum, Extremum] | None:
    """Return the minimum and maximum of a static `index`, or None if `nest` never executes."""
    extrema = [Extremum(0, {}), Extremum(0, {})]
    for variables, guards, total in _partition_variables(nest, list(_split_terms(index))):
        candidates = []
        for point, mask in iter_chunks(variables, guards):
            values, positions = apply_mask(total.evaluate(point), mask), np.flatnonzero(mask)
            for i in (values.argmin(), values.argmax()) if values.size else ():
                location = {
                    variable: int(np.broadcast_to(point[variable], mask.shape).flat[positions[i]])
                    for variable in variables
                }
                candidates.append(Extremum(int(values[i]), location))
        if not candidates:
            return None
        candidates.sort(key=lambda extremum: extremum.value)
        extrema = [
            Extremum(previous.value + part.value, {**previous.point, **part.point})
            for previous, part in zip(extrema, (candidates[0], candidates[-1]), strict=True)
        ]
    return extrema[0], extrema[1]
