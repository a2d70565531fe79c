"""A case's computation, as a sequence of named operator calls."""

import itertools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

ARITHMETIC: Mapping[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "T.min": min,
    "T.max": max,
}
BIND = "bind"
"""The operator that binds a name to its argument: a tensor, a tuple, a tuple item or a shape."""
KERNEL = "call_tir"
"""The operator that calls a TIR function of the module. It is not allowed in a case file."""
SHAPE_OPERATORS = ("shape_of", "tensor_to_shape")
"""The operators that return a shape instead of a tensor."""


@dataclass(frozen=True)
class Ref:
    """A reference to an input, a weight or a step's result. `item` indexes a tuple result."""

    name: str
    item: int | None = None


@dataclass(frozen=True)
class Const:
    value: Any
    dtype: str


@dataclass(frozen=True)
class Symbol:
    """A dynamic dimension, whose value is known only at run time."""

    name: str


@dataclass(frozen=True)
class Arithmetic:
    """A binary operation that can't be folded because an operand contains a `Symbol`."""

    op: str
    left: Any
    right: Any


class Block(NamedTuple):
    """The Relax binding block of a step. Passes such as fusion work within a dataflow block."""

    number: int = 0
    is_dataflow: bool = True


@dataclass(frozen=True)
class Call:
    """An operator call.

    An argument is a literal, `Ref`, `Const`, `Symbol` or `Arithmetic`, or a tuple or dict of these.
    """

    op: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    line: int = field(default=1, repr=False, compare=False)
    block: Block = Block()  # noqa: RUF009  (it is immutable)


@dataclass(frozen=True)
class Graph:
    steps: Mapping[str, Call]
    output: Ref | tuple[Ref, ...]

    @property
    def outputs(self) -> tuple[Ref, ...]:
        return self.output if isinstance(self.output, tuple) else (self.output,)

    @property
    def blocks(self) -> list[tuple[Block, dict[str, Call]]]:
        groups = itertools.groupby(self.steps.items(), lambda step: step[1].block)
        return [(block, dict(steps)) for block, steps in groups]

    def find_block_outputs(self) -> set[str]:
        """Return the names of the steps in dataflow blocks that are used outside their block."""
        used = {
            (ref.name, call.block) for call in self.steps.values() for ref in find_references(call)
        }
        return {
            name
            for name, block in [*used, *((ref.name, None) for ref in self.outputs)]
            if name in self.steps and self.steps[name].block.is_dataflow
            if self.steps[name].block != block
        }

    def with_named_outputs(self) -> "Graph":
        """Return a copy that has a `bind` step for each output that is a tuple item."""
        steps = dict(self.steps)

        def bind_item(ref: Ref) -> Ref:
            if ref.item is None:
                return ref
            block = next(reversed(steps.values())).block
            steps[name := f"%output{len(steps)}"] = Call(BIND, (ref,), {}, block=block)
            return Ref(name)

        return Graph(steps, map_leaves(self.output, bind_item))


def resolve(
    value: Any, scope: Mapping[str, Any], constant: Callable[[Const], Any] | None = None
) -> Any:
    """Replace the names in the argument `value` by their values in `scope`. Tuples become lists.

    `constant` converts each `Const`. An entry of `scope` may override an operator in `ARITHMETIC`.
    """
    match value:
        case Ref(name, None) | Symbol(name):
            return scope[name]
        case Ref(name, item):
            return scope[name][item]
        case Const() if constant:
            return constant(value)
        case Arithmetic(op, left, right):
            return scope.get(op, ARITHMETIC[op])(resolve(left, scope), resolve(right, scope))
        case tuple():
            return [resolve(item, scope, constant) for item in value]
        case dict():
            return {key: resolve(item, scope, constant) for key, item in value.items()}
    return value


def map_leaves(value: Any, transform: Callable[[Any], Any]) -> Any:
    """Apply `transform` to every leaf of `value`, which is a call or an argument."""
    if isinstance(value, Call):
        return replace(
            value,
            args=map_leaves(value.args, transform),
            kwargs=map_leaves(dict(value.kwargs), transform),
        )
    if isinstance(value, dict):
        return {key: map_leaves(item, transform) for key, item in value.items()}
    return (
        tuple(map_leaves(item, transform) for item in value)
        if isinstance(value, tuple)
        else transform(value)
    )


def find_references(value: Any) -> list[Ref]:
    """Return the `Ref`s in `value`, which is a call or an argument."""
    leaves: list[Any] = []
    map_leaves(value, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Ref)]


def serialize_argument(value: Any) -> Any:
    """Convert a call or an argument to JSON-compatible data. Case digests depend on this format."""
    match value:
        case Call(op, args, kwargs, block=block):
            call = {"call": [op, serialize_argument(args), serialize_argument(dict(kwargs))]}
            return call if block == Block() else {**call, "block": list(block)}
        case Ref(name, item):
            return {"ref": [name, item]}
        case Const(content, dtype):
            return {"const": [content, dtype]}
        case Symbol(name):
            return {"symbol": name}
        case Arithmetic(op, left, right):
            return {op: serialize_argument((left, right))}
        case tuple():
            return [serialize_argument(item) for item in value]
        case dict():
            return {str(key): serialize_argument(item) for key, item in value.items()}
    return value


def list_symbols(value: Any) -> list[str]:
    """Return the distinct symbol names in `value`, a dimension or a tuple of dimensions."""
    match value:
        case Symbol(name):
            return [name]
        case Arithmetic(_, left, right):
            return list_symbols((left, right))
        case tuple():
            return list(dict.fromkeys(name for item in value for name in list_symbols(item)))
    return []
