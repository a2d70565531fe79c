"""Graph evaluation and operator-attribute helpers that the peer backends share."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmbench.model.case import Case
from tvmbench.model.failures import Unsupported
from tvmbench.model.graph import BIND, Const, resolve
from tvmbench.reference.operators import OPERATORS
from tvmbench.reference.operators.table import Array


@dataclass(frozen=True)
class PeerConfig:
    """One configuration of a peer. `call` is timed, and `compute_outputs` is checked."""

    name: str
    call: Callable[[], object]
    compute_outputs: Callable[[], Sequence[Array]]


def evaluate_graph(
    case: Case,
    tensors: Mapping[str, Any],
    make_constant: Callable[[Array], Any],
    operators: Mapping[str, Callable[..., Any]],
) -> list[Any]:
    """Evaluate the graph of `case` on `tensors` with a peer's `operators`, and return the outputs.

    Each operator receives all of its arguments positionally, in the order of `relax.op`.
    """

    def convert_literal(const: Const) -> Any:
        return make_constant(np.array(const.value, const.dtype))

    scope = {**tensors, **case.dynamic}
    resolve_value = functools.partial(resolve, scope=scope, constant=convert_literal)
    for name, call in case.graph.steps.items():
        if call.op == BIND:
            scope[name] = resolve_value(call.args[0])
            continue
        if call.op not in operators:
            raise Unsupported(f"tvmbench can't translate {call.op} for this library")
        bound = OPERATORS[call.op].signature.bind(
            *resolve_value(call.args), **resolve_value(dict(call.kwargs))
        )
        bound.apply_defaults()
        scope[name] = operators[call.op](*bound.args)
    return list(resolve_value(case.graph.outputs))


def get_permutation(layout: str, target_layout: str) -> list[int]:
    """Return the permutation of axes that converts `layout` to `target_layout`."""
    return [layout.index(axis) for axis in target_layout]


def expand_to_pair(sizes: int | Sequence[int]) -> list[int]:
    return [int(size) for size in np.resize(sizes, 2)]


def expand_padding(padding: int | Sequence[int]) -> list[int]:
    """Expand padding to top, left, bottom and right."""
    return [int(size) for size in np.resize(padding, 4)]


def has_integer_convolution(case: Case) -> bool:
    """Return whether `case` has a convolution with int32 output.

    Without VNNI, both peers' fastest integer kernels saturate, so a second configuration is needed.
    """
    calls = case.graph.steps.values()
    return any(c.op == "nn.conv2d" and "int32" in (*c.args, *c.kwargs.values()) for c in calls)


def is_single_integer_convolution(case: Case) -> bool:
    """Return whether `case` is just one integer convolution.

    A peer then uses its native input and output dtypes, so that no cast is timed.
    """
    is_single_operator = len(case.graph.steps) == len(case.inputs) == 1 and not case.model
    return is_single_operator and has_integer_convolution(case)


def to_unsigned(array: Array) -> Array:
    """Convert int8 data to uint8 with a zero point of 128. Return other dtypes unchanged."""
    return array.view(np.uint8) ^ 128 if array.dtype == np.int8 else array
