"""Statically find iterations of a parallel loop that access the same element.

Every reported race is real, but large loops are sampled, so a race can be missed. A write-write
conflict is reported only if the index does not depend on the parallel loop. Other such conflicts
are left to `CheckedRun`, because overlapping tiles may legitimately store equal values.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tvmbench.model.result import Fault, Finding
from tvmbench.worker.inspect.indices import (
    Buffer,
    Nest,
    Node,
    Variable,
    apply_mask,
    evaluate_guards,
)
from tvmbench.worker.inspect.kernel_analysis import KernelAnalysis

Access = tuple[Node, Nest]
"""An index, and the loops and guards around it."""
AccessedElements = tuple[npt.NDArray[Any], npt.NDArray[Any]]
"""The accessed elements, and the parallel iteration that makes each access."""
_MAX_POINTS = 2**14


def find_data_races(analysis: KernelAnalysis) -> Iterator[Finding]:
    """Yield a finding for each buffer on which a parallel loop has a data race."""
    for loop in analysis.loops.parallel:
        accesses: dict[Buffer, dict[str, list[Access]]] = {}
        for access_kind, node, nest in analysis.accesses:
            (index,), buffer = node.args, node.detail
            if (
                loop in nest.loops
                and loop not in buffer.enclosing_loops
                and index.is_static
                and nest.is_static
            ):
                by_kind = accesses.setdefault(buffer, {"reads": [], "writes": []})
                by_kind[access_kind].append((index, nest))
        for buffer, by_kind in accesses.items():
            if by_kind["writes"] and (conflict := _find_conflict(loop, **by_kind)):
                element, first, second = conflict
                message = f"{analysis.name} has a race: threads share an element of {buffer.name}"
                evidence = (
                    f"iteration {first} of the parallel loop {loop.name} writes element "
                    f"{element}, which iteration {second} also uses"
                )
                yield Finding("values", message, (evidence,), kind=Fault.NONDETERMINISTIC)


def _find_conflict(
    loop: Variable, reads: Sequence[Access], writes: Sequence[Access]
) -> tuple[int, int, int] | None:
    """Return an element, an iteration of `loop` that writes it, and another that accesses it."""
    n = loop.extent
    others = [*reads, *((index, nest) for index, nest in writes if loop not in index.variables)]
    key_iterations = np.unique(np.clip([0, 1, 2, n // 2 - 1, n // 2, n - 1], 0, max(n - 1, 0)))
    # First search a few iterations thoroughly, and then many iterations sparsely.
    for iterations in (key_iterations, np.arange(min(n, _MAX_POINTS))) if n > 1 and others else ():
        elements, writers = _list_accessed_elements(loop, iterations, writes)
        written, first_positions = np.unique(elements, return_index=True)
        if not written.size:
            continue
        accessed, accessors = _list_accessed_elements(loop, iterations, others)
        positions = np.minimum(np.searchsorted(written, accessed), written.size - 1)
        first_writers = writers[first_positions[positions]]
        is_conflict = (written[positions] == accessed) & (first_writers != accessors)
        for i in np.flatnonzero(is_conflict)[:1]:
            return int(accessed[i]), int(first_writers[i]), int(accessors[i])
    return None


def _list_accessed_elements(
    loop: Variable, iterations: npt.NDArray[Any], accesses: Sequence[Access]
) -> AccessedElements:
    """Return the elements that `iterations` of `loop` access, with outer loop variables at 0."""
    results = [(np.zeros(0, int), np.zeros(0, int))]
    for index, nest in accesses:
        relevant = index.variables.union(*(guard.variables for guard in nest.guards))
        inner = nest.loops[nest.loops.index(loop) + 1 :]
        if not all(variable.extent for variable in nest.loops):
            continue
        varied = [variable for variable in dict.fromkeys(inner) if variable in relevant]
        shape = [variable.extent for variable in varied]
        positions = _sample_positions(math.prod(shape), max(_MAX_POINTS // len(iterations), 2))
        point: dict[Variable, Any] = dict.fromkeys(relevant, 0)
        point |= zip(varied, np.unravel_index(positions, shape) if varied else (), strict=True)
        point[loop] = iterations[:, None]
        mask = evaluate_guards(nest.guards, point, (len(iterations), len(positions)))
        results.append((apply_mask(index.evaluate(point), mask), apply_mask(point[loop], mask)))
    elements, accessors = map(np.concatenate, zip(*results, strict=True))
    return elements, accessors


def _sample_positions(total: int, max_count: int) -> npt.NDArray[Any]:
    """Return up to `max_count` positions in `range(total)`, taken from both ends.

    The ends are where adjacent iterations of a parallel loop are most likely to overlap.
    """
    if total <= max_count:
        return np.arange(total)
    return np.concatenate([np.arange(max_count // 2), np.arange(total - max_count // 2, total)])
