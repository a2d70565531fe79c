"""Static dependence analysis of loops. What it can't rule out is checked at run time."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from tvmbench.model import tir

COMBINERS: dict[str, np.ufunc] = {
    **{"Add": np.add, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum},
    **{"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor},
    **{"And": np.logical_and, "Or": np.logical_or},
}


@dataclass(frozen=True)
class Update:
    """A store of the form `target = combiner(target, term)`."""

    target: tir.Load
    combiner: str
    term: tir.Expression


@dataclass(frozen=True)
class Reduction:
    """A rectangular loop nest around `if guards: (if is_first: init); update`.

    `reduced` are the loops whose variables don't index the target, and include the outermost loop.
    """

    loops: tuple[tir.For, ...]
    reduced: tuple[tir.For, ...]
    guards: tuple[tir.Expression, ...]
    init: tir.If | None
    update: Update


@dataclass(frozen=True)
class LoopProperties:
    axis: int
    """The loop's nesting depth, which is the array axis of its iterations."""
    tracked: frozenset[tir.Buffer]
    """The buffers through which an iteration may depend on another."""
    accumulated: frozenset[tir.Buffer]
    """The buffers whose only access in the loop is one `Update`."""
    privatizable: frozenset[tir.Buffer]
    """The temporaries that are allocated outside the loop, and accessed only inside it."""
    reduction: Reduction | None
    has_jump: bool


def _accesses_buffer(owner: tir.Buffer, *nodes: tir.Expression) -> bool:
    return any(access.buffer.owner is owner for access in tir.find_accesses(*nodes))


def match_update(store: tir.Store) -> Update | None:
    value, target = store.value, store.target
    if not (isinstance(value, tir.Operation) and value.name in COMBINERS):
        return None
    if target not in value.operands or (value.dtype == "bool" and value.name == "Add"):
        return None
    term = value.operands[1 - value.operands.index(target)]
    is_lazy = value.name in ("And", "Or") and value.operands[0] != target
    if value.lane_count > 1 or is_lazy:
        return None
    if _accesses_buffer(target.buffer.owner, term, *target.indices):
        return None
    return Update(target, value.name, term)


def _match_reduction(head: tir.For) -> Reduction | None:
    loops, guards, body = [head], list[tir.Expression](), head.body
    while len(body) == 1 and isinstance(body[0], tir.For):
        loops.append(body[0])
        body = body[0].body
    while len(body) == 1 and isinstance(body[0], tir.If) and not body[0].else_body:
        guards.append(body[0].condition)
        body = body[0].body
    match body:
        case (tir.Store() as store,):
            init, conditions = None, guards
        case (tir.If(_, (tir.Store(target),), ()) as init, tir.Store() as store) if (
            target == store.target
        ):
            conditions = [*guards, init.condition]
        case _:
            return None
    index_variables = tir.find_variables(store.target)
    if head.variable in index_variables or not (update := match_update(store)):
        return None
    bounds = [node for loop in loops[1:] for node in (loop.start, loop.extent, loop.step)]
    if tir.find_variables(*bounds) & {loop.variable for loop in loops}:
        return None
    if _accesses_buffer(store.target.buffer.owner, *conditions, *bounds):
        return None
    reduced = tuple(loop for loop in loops if loop.variable not in index_variables)
    return Reduction(tuple(loops), reduced, tuple(guards), init, update)


def _is_partitioned(variable: tir.Variable, accesses: list[tir.Load]) -> bool:
    """Return whether there is an axis that all `accesses` index with exactly `variable`."""
    if any(access.buffer.aliased for access in accesses):
        return False
    axes = zip(*(access.indices for access in accesses), strict=True)
    return any(all(index is variable for index in indices) for indices in axes)


def _analyze_loop(loop: tir.For, axis: int, temporaries: Counter[tir.Buffer]) -> LoopProperties:
    accesses, stores = defaultdict(list), defaultdict(list)
    allocated = set()
    for node in tir.walk_nodes(*loop.body):
        if isinstance(node, tir.Load):
            accesses[node.buffer.owner].append(node)
        elif isinstance(node, tir.Store):
            stores[node.target.buffer.owner].append(node)
        elif isinstance(node, tir.Allocate):
            allocated.add(node.buffer)
    shared = {
        owner
        for owner in stores.keys() - allocated
        if not _is_partitioned(loop.variable, accesses[owner])
    }
    accumulated = frozenset(
        owner for owner in shared if len(accesses[owner]) == 2 and match_update(stores[owner][0])
    )
    privatizable = frozenset(b for b in shared if temporaries[b] == len(accesses[b]))
    tracked = frozenset(shared - accumulated)
    has_jump = any(isinstance(node, tir.Jump) for node in tir.walk_nodes(loop))
    reduction = _match_reduction(loop)
    return LoopProperties(axis, tracked, accumulated, privatizable, reduction, has_jump)


def analyze_loops(function: tir.Function) -> dict[tir.For, LoopProperties]:
    owners = (access.buffer.owner for access in tir.find_accesses(*function.body))
    temporaries = Counter(owner for owner in owners if owner not in function.parameters)
    properties = {}

    def visit_body(body: tir.Body, axis: int) -> None:
        for statement in body:
            if isinstance(statement, tir.For):
                properties[statement] = _analyze_loop(statement, axis, temporaries)
                visit_body(statement.body, axis + 1)
            elif isinstance(statement, tir.If):
                visit_body(statement.body + statement.else_body, axis)
            elif isinstance(statement, tir.While):
                visit_body(statement.body, axis)

    visit_body(function.body, 0)
    return properties
