"""Analyses of a kernel's TIR blocks, for the schedule rules."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import s_tir

from tvmbench.tuned.core.processor import Processor
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import arith, tirx
from tvmbench.tvm_api.tir_reading import (
    get_allocated_buffers,
    get_body,
    get_buffer,
    get_kind,
    get_loop_kind,
    get_loop_range,
    get_parameter_buffer,
)
from tvmbench.tvm_api.traversal import list_operands, walk_expressions

NAME_ATTRIBUTE = "tvmbench.name"
INTRINSIC = "tvmbench.intrinsic"
"""Annotates a reduction with the intrinsic for its inner block: `outer_product` or `dot`."""
TILE_TRANSFORM = "tvmbench.tile_axes"
"""Annotates a Winograd transform with the tiled `axes` of the kernel's output, and the tile `size`.

The last axes of an intermediate stage are row, column and channel.
"""
MOVE_COST, _FUNCTION_COST = 4, 32
"""The costs of copying an element and of calling a function on it, in multiply-adds."""
# The estimate of a symbolic extent.
_TYPICAL_EXTENT = 64
# Lowering expands functions such as tanh in terms of exp, with this many copies of the argument.
_ARGUMENT_COPIES = 5
# TVM's analyses substitute `Let` variables, which copies an activation's argument about this often.
_LET_VALUE_COPIES = 64
_MAX_INLINED_NODES = 4096
_COMPARISONS = "LT", "LE", "GT", "GE", "EQ", "NE"


def get_static_extent(extent: Any) -> int | None:
    """Return a constant extent as an int, or None if it is symbolic."""
    return int(extent) if isinstance(extent, tirx.IntImm) else None


def estimate_extent(extent: Any) -> int:
    """Return a constant extent as an int, or a typical size if it is symbolic."""
    return int(extent) if isinstance(extent, tirx.IntImm) else _TYPICAL_EXTENT


def find_nodes(kinds: str | tuple[str, ...], *exprs: Any) -> list[Any]:
    """Return the nodes in `exprs` whose class name is `kinds`, or one of `kinds`."""
    kinds = (kinds,) if isinstance(kinds, str) else kinds
    return [node for expr in exprs for node in walk_expressions(expr) if get_kind(node) in kinds]


def _is_guard(call: Any) -> bool:
    return bool(call.op.name.endswith(".if_then_else"))


class Block:
    """A snapshot of a block in a schedule. An axis is an index into its iteration variables."""

    def __init__(self, schedule: s_tir.Schedule, handle: Any) -> None:
        self.schedule, self.handle = schedule, handle
        self.node = schedule.get(handle)
        self.body = get_body(self.node)
        self.variables = [iter_var.var for iter_var in self.node.iter_vars]
        self.extents = [iter_var.dom.extent for iter_var in self.node.iter_vars]
        kinds = [iter_var.iter_type for iter_var in self.node.iter_vars]
        self.spatial = [a for a, kind in enumerate(kinds) if kind == tirx.IterVar.DataPar]
        self.reduced = [a for a, kind in enumerate(kinds) if kind == tirx.IterVar.CommReduce]
        self._axis_by_handle = {
            variable.__chandle__(): a for a, variable in enumerate(self.variables)
        }
        self.output_axes = self.drop_unit_axes(self.spatial)
        """The spatial axes whose extent is not 1."""
        self.intrinsic = self.node.annotations.get(INTRINSIC)

    @property
    def is_simple_nest(self) -> bool:
        """Whether the block is one store in a perfect serial loop nest, as `te.compute` creates."""
        loops = [self.schedule.get(loop) for loop in self.loops]
        return (
            is_store(self.body)
            and len(loops) == len(self.extents) == len(self.spatial) + len(self.reduced)
            and self.spatial == list(range(len(self.spatial)))
            and not any(isinstance(get_body(loop), tirx.SeqStmt) for loop in loops)
            and all(get_loop_kind(loop) == "serial" for loop in loops)
            and all(get_static_extent(get_loop_range(loop).start) == 0 for loop in loops)
            and not any(
                self.find_axes(extent) or get_static_extent(extent) == 0 for extent in self.extents
            )
        )

    @property
    def is_annotated(self) -> bool:
        """Whether a rewrite has annotated the block for a schedule rule."""
        return any(str(key).startswith("tvmbench.") for key in self.node.annotations)

    @property
    def loops(self) -> list[Any]:
        return list(self.schedule.get_loops(self.handle))

    @property
    def iteration_count(self) -> int:
        return math.prod(map(estimate_extent, self.extents))

    @property
    def cost(self) -> int:
        """The estimated run time, in units of one multiply-add of a vectorised loop."""
        has_function = not all(map(_is_guard, find_nodes("Call", self.body.value)))
        is_product = self.reduced and len(self.loads) > 1
        return self.iteration_count * (
            _FUNCTION_COST if has_function else 1 if is_product else MOVE_COST
        )

    @property
    def reduction_size(self) -> int:
        """The number of terms that are reduced into each output element."""
        return math.prod(estimate_extent(self.extents[axis]) for axis in self.reduced)

    @property
    def buffer(self) -> Any:
        return get_buffer(self.node.writes[0])

    def count_lanes(self, processor: Processor) -> int:
        """Return how many of the block's output elements fit in a vector of `processor`."""
        bits = tvm_ffi.dtype(compat.get_dtype(self.buffer)).bits
        return processor.vector_bits // max(int(bits), 8)

    def drop_unit_axes(self, axes: Sequence[int]) -> list[int]:
        """Return `axes` without those of extent 1."""
        return [axis for axis in axes if get_static_extent(self.extents[axis]) != 1]

    def find_axes(self, *exprs: Any) -> set[int]:
        variables = (n for expr in exprs for n in walk_expressions(expr) if isinstance(n, tirx.Var))
        axes = {self._axis_by_handle.get(variable.__chandle__()) for variable in variables}
        return set(self.drop_unit_axes([axis for axis in axes if axis is not None]))

    @functools.cached_property
    def loads(self) -> list[Any]:
        """The block's loads, except those of its own accumulator."""
        loads = find_nodes("BufferLoad", self.body.value)
        return [load for load in loads if not get_buffer(load).same_as(self.buffer)]

    @property
    def load_indices(self) -> list[Any]:
        return [index for load in self.loads for index in load.indices]

    @property
    def consumers(self) -> list["Block"]:
        return [Block(self.schedule, handle) for handle in self.schedule.get_consumers(self.handle)]

    def find_loads(self, producer: "Block") -> list[Any]:
        return [load for load in self.loads if get_buffer(load).same_as(producer.buffer)]

    def find_contiguous_axes(self, load: Any) -> set[int]:
        """Return the axes in the innermost index of `load` that is not constant."""
        return next(filter(None, map(self.find_axes, reversed(list(load.indices)))), set())

    def get_stride(self, index: Any, axis: int) -> int | None:
        """Return the coefficient of `axis` in `index`, or None if it is not a constant."""
        factors = arith.detect_linear_equation(index, [self.variables[axis]])
        return get_static_extent(factors[0]) if factors else None

    @functools.cached_property
    def guard_axes(self) -> set[int]:
        """The axes in the conditions of the block's `if_then_else` calls, as in padding."""
        guards = filter(_is_guard, find_nodes("Call", self.body.value))
        return self.find_axes(*(guard.args[0] for guard in guards))

    @property
    def has_triangular_select(self) -> bool:
        """Whether a `Select` compares two of the block's axes with each other, as in `tril`."""
        selects = find_nodes("Select", self.body.value) if is_store(self.body) else []
        return any(
            len(self.find_axes(comparison)) > 1 and not find_nodes("BufferLoad", comparison)
            for comparison in find_nodes(_COMPARISONS, *(select.condition for select in selects))
        )

    @property
    def has_conditional_index(self) -> bool:
        """Whether a load's index contains a call or a `Select`, as in reflect padding."""
        return bool(find_nodes(("Call", "Select"), *self.load_indices))

    @property
    def has_contiguous_reduction(self) -> bool:
        """Whether the operands are contiguous only along reduction axes."""
        reduced_loads = (
            load for load in self.loads if self.find_axes(*load.indices) & set(self.reduced)
        )
        contiguous_axes = set().union(*map(self.find_contiguous_axes, reduced_loads))
        return bool(contiguous_axes) and contiguous_axes <= set(self.reduced)


def get_blocks(schedule: s_tir.Schedule) -> list[Block]:
    """Return the kernel's top-level blocks, producers first."""
    children = schedule.get_child_blocks(schedule.get_sblock("root"))
    return [Block(schedule, handle) for handle in children]


def can_inline(producer: Block) -> bool:
    return _is_small_after_inlining(producer) and not _has_divided_reversed_index(producer)


def _has_divided_reversed_index(producer: Block) -> bool:
    """Return whether inlining `producer` would divide a reversed index, as in flip(repeat(x)).

    TVM simplifies such an index incorrectly in fused loops.
    """

    def is_reversal(node: Any) -> bool:
        if isinstance(node, tirx.Mul):
            return any((get_static_extent(factor) or 0) < 0 for factor in (node.a, node.b))
        return get_static_extent(node.b) is None

    if not find_nodes("FloorDiv", *producer.load_indices):
        return False
    consumers = (consumer for consumer in producer.consumers if is_store(consumer.body))
    loads = (load for consumer in consumers for load in consumer.find_loads(producer))
    indices = (index for load in loads for index in load.indices)
    return any(map(is_reversal, find_nodes(("Mul", "Sub"), *indices)))


def _is_small_after_inlining(producer: Block) -> bool:
    """Return whether each consumer stays within `_MAX_INLINED_NODES` if `producer` is inlined.

    Without a limit, expressions can grow exponentially along a chain of blocks.
    """

    def count_nodes(node: Any, load_size: int = 0) -> int:
        kind = get_kind(node)
        if kind == "Let":
            return _LET_VALUE_COPIES * count_nodes(node.value, load_size)
        operand_size = sum(count_nodes(operand, load_size) for operand in list_operands(node))
        if kind == "BufferLoad" and get_buffer(node).same_as(producer.buffer):
            return operand_size + load_size
        is_function = kind == "Call" and not _is_guard(node)
        return 1 + operand_size * (_ARGUMENT_COPIES if is_function else 1)

    producer_size = count_nodes(producer.body.value)
    stores = (consumer.body for consumer in producer.consumers)
    return all(
        count_nodes(store, producer_size) <= _MAX_INLINED_NODES
        for store in stores
        if is_store(store)
    )


def is_store(statement: Any) -> bool:
    return isinstance(statement, tirx.BufferStore)


def is_output(block: Block) -> bool:
    root = block.schedule.get(block.schedule.get_sblock("root"))
    return not any(buffer.same_as(block.buffer) for buffer in get_allocated_buffers(root))


def get_kernel_name(schedule: s_tir.Schedule) -> str:
    """Return the function name and argument shapes, which identify a kernel in tuning records."""
    return str(schedule.mod["main"].attrs.get(NAME_ATTRIBUTE, "kernel"))


def list_divisors(extent: int, limit: int) -> list[int]:
    return [size for size in range(1, min(extent, limit) + 1) if extent % size == 0]


def find_largest_divisor(extent: int, limit: int) -> int:
    """Return the largest divisor of `extent` that is at most `limit`, or 1 if there is none."""
    return max(list_divisors(extent, limit), default=1)


def split_loops(schedule: s_tir.Schedule, loops: list[Any], sizes: dict[int, int]) -> list[Any]:
    """Split `loops[axis]` by `sizes[axis]`. Store the outer loops in `loops`; return the inner."""
    inner_loops = []
    for axis, size in sizes.items():
        loops[axis], inner = schedule.split(loops[axis], [None, size])
        inner_loops.append(inner)
    return inner_loops


def list_parameter_buffers(function: tirx.PrimFunc) -> list[Any]:
    """Return the buffer of each parameter of `function`, or None for a scalar parameter."""
    return [get_parameter_buffer(function, parameter) for parameter in function.params]


def get_axis_loops(block: Block) -> list[Any]:
    """Return the innermost loops of `block`, one per axis. Its unit loops must be preserved."""
    return block.loops[len(block.loops) - len(block.extents) :]


def get_extent(schedule: s_tir.Schedule, loop: Any) -> Any:
    """Return the extent of a schedule's `loop`, as a TIR expression."""
    return get_loop_range(schedule.get(loop)).extent
