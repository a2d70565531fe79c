"""Derive a kernel's memory accesses and arithmetic from its loop nests."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from tvmbench.model.result import Finding
from tvmbench.tvm_api.namespaces import llvm
from tvmbench.worker.inspect.indices import (
    BINARY_OPERATORS,
    Buffer,
    Nest,
    Node,
    Point,
    apply_mask,
    count_executions,
    estimate_bounds,
    find_extrema,
    iter_chunks,
)
from tvmbench.worker.inspect.loops import DeviceLaunch, KernelLoops

_EXTERNAL_CALLS = ("call_extern", "call_pure_extern", "call_packed", "call_cpacked")
_INTRINSIC_CALLS = ("call_llvm_intrin", "call_llvm_pure_intrin")
_GPU_INTRINSICS = {"mma_sync": "wmma", "ptx_mma": "mma"}


def _walk(node: Node, nest: Nest, is_data: bool = True) -> Iterator[tuple[Node, Nest, bool]]:
    """Yield each evaluated node, its loop nest, and whether it computes data and not an index.

    Static subexpressions are skipped, since they neither access memory nor compute on data.
    """
    if node.is_static:
        return
    yield node, nest, is_data
    if node.kind == "Select":
        condition, true_value, false_value = node.args
        yield from _walk(condition, nest, is_data)
        yield from _walk(true_value, nest.with_guard(condition), is_data)
        yield from _walk(false_value, nest.with_guard(Node("Not", (condition,))), is_data)
    elif node.kind != "named":  # a bound value is counted once, at its binding
        for arg in node.args:
            yield from _walk(arg, nest, is_data and node.kind != "load")


@functools.cache
def _is_data_movement(value: Node) -> bool:
    match value.kind, value.args:
        case "load" | "const", _:
            return True
        case "Select", (condition, true_value, false_value):
            return (
                condition.is_static
                and _is_data_movement(true_value)
                and _is_data_movement(false_value)
            )
        case "named" | "Let", (*_, inner):
            return _is_data_movement(inner)
        case "Shuffle", vectors:
            return all(map(_is_data_movement, vectors))
    return False


class KernelAnalysis:
    """The memory accesses, arithmetic and intrinsics of one kernel."""

    def __init__(self, name: str, loops: KernelLoops) -> None:
        self.name, self.loops = name, loops
        self.loads: Counter[Buffer] = Counter()
        self.stores: Counter[Buffer] = Counter()
        self.global_accesses: Counter[tuple[DeviceLaunch | None, str]] = Counter()
        """The number of `reads` and `writes` of global memory in each GPU launch."""
        self.arithmetic_count = 0
        self.intrinsics: set[str] = set()
        self.accesses: list[tuple[str, Node, Nest]] = []
        """For each access: `reads` or `writes`, the element, and the loop nest around it."""
        self._has_opaque_call = self._has_shuffle = False
        count_cached = functools.cache(count_executions)
        for statement in loops.statements:
            self._launch = statement.launch
            nodes = list(_walk(statement.value, statement.nest))
            if target := statement.target:
                nodes += _walk(target.args[0], statement.nest, is_data=False)
                self._record_access("writes", target, statement.nest, count_cached(statement.nest))
            for node, nest, is_data in nodes:
                self._record_node(node, nest, count_cached(nest), is_data)
        for written in +self.stores:
            del self.loads[written]  # loads from an output buffer are not input traffic

    def _record_access(
        self, access_kind: str, node: Node, nest: Nest, execution_count: int
    ) -> None:
        if node.kind == "load":
            (self.loads if access_kind == "reads" else self.stores)[node.detail] += execution_count
            self.accesses.append((access_kind, node, nest))
            if node.detail not in self.loops.on_chip:
                self.global_accesses[self._launch, access_kind] += execution_count

    def _record_node(self, node: Node, nest: Nest, execution_count: int, is_data: bool) -> None:
        self._record_access("reads", node, nest, execution_count)
        self._has_shuffle |= node.kind == "Shuffle"
        if node.kind == "pointer":  # passed to an opaque call, which may read all of it
            self._has_opaque_call = True
            self.loads[node.detail] += node.detail.length
        elif node.kind == "offset" and node.detail == "writes":
            self.stores.update({pointer.detail: pointer.detail.length for pointer in node.args})
        elif node.kind == "call" and node.detail in _EXTERNAL_CALLS:
            self.intrinsics.add(str(node.args[0].detail).removeprefix("__"))
        elif node.kind == "call" and node.detail in _GPU_INTRINSICS:
            self.intrinsics.add(_GPU_INTRINSICS[node.detail])
        elif node.kind == "call" and node.detail in _INTRINSIC_CALLS:
            self.intrinsics.add(name := _get_intrinsic_name(node.args[0].detail))
            is_fma = name.startswith(("llvm.fmuladd", "llvm.fma"))
            self.arithmetic_count += execution_count * (2 if is_fma else 1)
        elif is_data and (node.kind in BINARY_OPERATORS or node.kind == "call"):
            self.arithmetic_count += 0 if node.detail == "reinterpret" else execution_count

    @property
    def operation_count(self) -> int:
        """The total number of the kernel's arithmetic operations, loads and stores."""
        return self.arithmetic_count + self.loads.total() + self.stores.total()

    def has_certain_write(self, buffer: Buffer) -> bool:
        return any(
            access_kind == "writes"
            and node.detail is buffer
            and nest.is_static
            and count_executions(nest)
            for access_kind, node, nest in self.accesses
        )

    def count_bytes(self, accesses: Counter[Buffer]) -> int:
        """Return the bytes of the parameters that `accesses` cover, capped at each one's size."""
        return sum(min(accesses[b] * b.itemsize, b.size) for b in self.loops.parameters)

    @functools.cached_property
    def bounds_findings(self) -> list[Finding]:
        """A finding, with the loop values, for each access that is provably out of bounds."""
        return list(self._find_out_of_bounds())

    def _find_out_of_bounds(self) -> Iterator[Finding]:
        for access_kind, node, nest in self.accesses:
            (index,), buffer = node.args, node.detail
            low, high = estimate_bounds(index)
            if (low >= 0 and high < buffer.length) or not (index.is_static and nest.is_static):
                continue
            for extremum in find_extrema(index, nest) or ():
                if not 0 <= extremum.value < buffer.length:
                    location = ", ".join(f"{v.name}={extremum.point[v]}" for v in nest.loops)
                    message = f"{self.name} {access_kind} element {extremum.value} of {buffer.name}"
                    evidence = (f"at {location}",) if location else ()
                    yield Finding("bounds", f"{message}, which has {buffer.length}", evidence)

    @functools.cached_property
    def moves_data(self) -> bool:
        """Whether the kernel reads a parameter, and stores only loaded values or constants."""
        stores = [s for s in self.loops.statements if s.target]
        is_movement = all(s.nest.is_static and _is_data_movement(s.value) for s in stores)
        return is_movement and not self._has_opaque_call and self.count_bytes(self.loads) > 0

    @functools.cached_property
    def copies(self) -> list[tuple[Buffer, Buffer]] | None:
        """The (source, destination) pairs if every output is an exact copy of an input, or None."""
        outputs = [b for b in self.loops.parameters if self.stores[b]]
        inputs = [b for b in self.loops.parameters if self.loads[b]]
        traceable = (
            all(node.args[0].is_static for _, node, _ in self.accesses) and not self._has_shuffle
        )
        same_sizes = {b.size for b in outputs} <= {b.size for b in inputs}
        if not (self.moves_data and traceable and same_sizes):
            return None
        simulator = _CopySimulator(self.loops, inputs)
        pairs = [(a, b) for b in outputs for a in inputs if simulator.has_same_contents(a, b)]
        return pairs if len(pairs) == len(outputs) else None


def _get_intrinsic_name(identifier: Any) -> str:
    return identifier if isinstance(identifier, str) else str(llvm.get_intrinsic_name(identifier))


class _CopySimulator:
    """Simulates a data-movement kernel on element IDs, to find each output element's source."""

    def __init__(self, loops: KernelLoops, inputs: list[Buffer]) -> None:
        self._contents = {
            buffer: np.full(
                buffer.length * math.prod(v.extent for v in buffer.enclosing_loops) + 1, -1
            )
            for buffer in loops.parameters + loops.temporaries
        }
        next_id = 0
        for buffer in inputs:
            self._contents[buffer][:-1] = np.arange(next_id, next_id + buffer.length)
            next_id += buffer.length
        for statement in loops.statements:
            if (target := statement.target) and target.kind == "load":
                contents = self._contents[target.detail]
                for point, mask in iter_chunks(statement.nest.loops, statement.nest.guards):
                    positions = apply_mask(self._get_positions(target, point), mask)
                    contents[positions] = apply_mask(self._evaluate(statement.value, point), mask)
                    contents[-1] = -1  # the last element absorbs out-of-bounds accesses

    def _get_positions(self, access: Node, point: Point) -> Any:
        """Return the positions of `access` at `point`, or -1 where it is out of bounds."""
        buffer, index, instance = access.detail, access.args[0].evaluate(point), 0
        for loop in buffer.enclosing_loops:
            instance = instance * loop.extent + point[loop]
        inside = (index >= 0) & (index < buffer.length)
        return np.where(inside, instance * buffer.length + index, -1)

    def _evaluate(self, node: Node, point: Point) -> npt.ArrayLike:
        match node.kind, node.args:
            case "load", _:
                return np.asarray(self._contents[node.detail][self._get_positions(node, point)])
            case "Select", (condition, *branches):
                return np.where(
                    condition.evaluate(point), *(self._evaluate(b, point) for b in branches)
                )
            case "const", _:
                return -1
        return self._evaluate(node.args[-1], point)

    def has_same_contents(self, a: Buffer, b: Buffer) -> bool:
        return np.array_equal(self._contents[a], self._contents[b])
