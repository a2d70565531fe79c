"""Convert a flattened PrimFunc, at concrete sizes, to statements that are independent of TVM."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvmbench.model.messages import Memory
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import tirx
from tvmbench.tvm_api.tir_reading import (
    ThreadLaunch,
    get_buffer,
    get_call_operands,
    get_declared_storage,
    get_element_offset,
    get_kind,
    get_loop_kind,
    get_loop_range,
    get_operator_name,
    get_parameter_buffer,
    get_scope,
    get_storage_variable,
    get_thread_launch,
)
from tvmbench.tvm_api.traversal import UnsupportedConstruct
from tvmbench.worker.inspect.indices import (
    BINARY_OPERATORS,
    Buffer,
    Nest,
    Node,
    Variable,
    find_extrema,
    make_constant,
)

_POINTER_CALLS = ("address_of", "access_ptr")
_WRITE_ACCESS = 2  # the write bit in the last argument of `access_ptr`
_UNKNOWN = Node("unknown")
"""A value that the analysis can't evaluate."""


@dataclass(eq=False)
class DeviceLaunch:
    """The thread extents and on-chip memory of one GPU launch."""

    extents: dict[str, int] = field(default_factory=dict)
    """The extent of each thread axis, such as `blockIdx.x`."""
    shared_bytes: int = 0
    largest_static_array: int = 0
    """The size in bytes of the largest statically allocated array in shared memory."""
    largest_local_array: int = 0


@dataclass(frozen=True)
class Statement:
    """A store of `value` to `target`, or if `target` is None, an evaluation of `value`."""

    nest: Nest
    value: Node
    target: Node | None = None
    launch: DeviceLaunch | None = None


@dataclass
class KernelLoops:
    """A kernel's statements, buffers and loops, without references to TVM objects."""

    statements: list[Statement] = field(default_factory=list)
    parameters: list[Buffer] = field(default_factory=list)
    temporaries: list[Buffer] = field(default_factory=list)
    parallel: list[Variable] = field(default_factory=list)
    parallel_launches: int = 0
    """An upper bound on the number of times that a parallel loop is launched."""
    vector_loops: set[Variable] = field(default_factory=set)
    """The loops that are marked `vectorized`, or that directly contain vector code."""
    device_launches: list[DeviceLaunch] = field(default_factory=list)
    on_chip: set[Buffer] = field(default_factory=set)
    """The temporaries in a GPU's shared memory or registers."""


@functools.cache
def _parse_dtype(dtype: str) -> tuple[int, int]:
    """Return the bytes per lane and the lane count of `dtype`."""
    match = re.fullmatch(r"[a-z]+?(\d*)(?:_\w+?)?(?:x(\d+))?", dtype)
    if not match:
        raise UnsupportedConstruct(f"the dtype {dtype}")
    return math.ceil(int(match[1] or 8) / 8), int(match[2] or 1)


def read_loops(function: Any, arguments: Sequence[Memory | int | float]) -> KernelLoops:
    reader = _LoopReader()
    for parameter, argument in zip(function.params, arguments, strict=True):
        buffer = get_parameter_buffer(function, parameter)
        if isinstance(argument, Memory) and buffer is not None:
            for dim, size in zip(buffer.shape, argument.shape, strict=True):
                if isinstance(dim, tirx.Var):
                    reader.bind(dim, make_constant(size))
            # The virtual machine never passes an offset.
            if isinstance(offset := get_element_offset(buffer), tirx.Var):
                reader.bind(offset, make_constant(0))
            reader.loops.parameters.append(reader.allocate(buffer, argument.size, ()))
        elif not isinstance(argument, Memory):
            reader.bind(parameter, make_constant(argument))
    reader.visit_statement(function.body, Nest())
    return reader.loops


class _LoopReader:
    def __init__(self) -> None:
        self.loops = KernelLoops()
        self._bindings: dict[int, Node] = {}
        self._element_offsets: dict[int, Any] = {}
        self._lanes: dict[int, Variable] = {}
        self._launch: DeviceLaunch | None = None
        self._thread_axes: set[Variable] = set()

    def bind(self, variable: Any, value: Node) -> None:
        self._bindings[variable.__chandle__()] = value

    def allocate(self, buffer: Any, size: int, enclosing_loops: tuple[Variable, ...]) -> Buffer:
        memory = Buffer(
            buffer.name, size, _parse_dtype(compat.get_dtype(buffer))[0], enclosing_loops
        )
        self.bind(get_storage_variable(buffer), Node("pointer", (), memory))
        return memory

    def visit_statement(self, node: Any, nest: Nest) -> None:
        match get_kind(node):
            case "SeqStmt":
                for part in node.seq:
                    self.visit_statement(part, nest)
            case "For":
                self._visit_loop(node, nest)
            case "While":
                self._emit(nest, self.convert_expression(node.condition))
                self.visit_statement(node.body, nest.with_guard(_UNKNOWN))
            case "IfThenElse":
                condition = self.convert_expression(node.condition)
                self._emit(nest, condition)
                self.visit_statement(node.then_case, nest.with_guard(condition))
                if node.else_case is not None:
                    self.visit_statement(node.else_case, nest.with_guard(Node("Not", (condition,))))
            case "BufferStore":
                value = self.convert_expression(node.value)
                self._emit(nest, value, self._convert_access(node), typed=node.value)
            case "AllocBuffer":
                self._allocate_temporary(get_buffer(node), nest)
            case "DeclBuffer":
                viewed = self.convert_expression(get_declared_storage(node))
                self.bind(get_storage_variable(get_buffer(node)), viewed)
            case "Bind":
                self._emit(nest, value := self.convert_expression(node.value), typed=node.value)
                self.bind(node.var, Node("named", (value,)))
            case "Evaluate":
                self._emit(nest, self.convert_expression(node.value))
            case "AttrStmt" | "RegionStmt" if launch := get_thread_launch(node):
                self._visit_thread_axis(launch, node.body, nest)
            case "AttrStmt" | "RegionStmt":
                self.visit_statement(node.body, nest)
            case "AssertStmt" | "Return" | "Break" | "Continue":
                pass
            case other:
                raise UnsupportedConstruct(f"the statement {other}")

    def _emit(self, nest: Nest, value: Node, target: Node | None = None, typed: Any = None) -> None:
        lanes = 1 if typed is None else _parse_dtype(compat.get_dtype(typed))[1]
        if lanes > 1:
            self.loops.vector_loops.update(nest.loops[-1:])
            nest = nest.with_loop(self._get_lane_variable(lanes))
        self.loops.statements.append(Statement(nest, value, target, self._launch))

    def _get_lane_variable(self, lanes: int) -> Variable:
        return self._lanes.setdefault(lanes, Variable("lane", lanes))

    def _find_maximum(self, value: Node, nest: Nest) -> int | None:
        # A loop whose variable is not in `value` affects the result only if its extent is 0.
        loops = tuple(loop for loop in nest.loops if loop in value.variables or not loop.extent)
        extrema = find_extrema(value, Nest(loops)) if value.is_static else None
        return extrema[1].value if extrema else None

    def _visit_loop(self, node: Any, nest: Nest) -> None:
        variable, *bounds = get_loop_range(node)
        start, extent, step = self._convert_all(*bounds)
        trip_count = Node(
            "FloorDiv", (Node("Add", (extent, Node("Sub", (step, make_constant(1))))), step)
        )
        max_trip_count = self._find_maximum(trip_count, nest)
        counter = Variable(variable.name, 1 if max_trip_count is None else max(max_trip_count, 0))
        iteration = Node("var", (), counter)
        self.bind(variable, Node("Add", (start, Node("Mul", (iteration, step)))))
        nest = nest.with_loop(counter)
        if trip_count.variables or not trip_count.is_static:
            nest = nest.with_guard(Node("LT", (iteration, trip_count)))
        if (kind := get_loop_kind(node)) == "parallel":
            self.loops.parallel.append(counter)
            self.loops.parallel_launches += math.prod(outer.extent for outer in nest.loops[:-1])
        if kind == "vectorized":
            self.loops.vector_loops.add(counter)
        self.visit_statement(node.body, nest)

    def _visit_thread_axis(self, launch: ThreadLaunch, body: Any, nest: Nest) -> None:
        """Read a thread axis as an ordinary loop, and record its extent in the launch."""
        outer, tag, extent = self._launch, launch.tag, self.convert_expression(launch.extent)
        if not outer:
            self.loops.device_launches.append(DeviceLaunch())
        self._launch = self.loops.device_launches[-1]
        counter = Variable(tag, max(self._find_maximum(extent, nest) or 0, 0))
        self._launch.extents[tag] = counter.extent
        if not tag.startswith("blockIdx"):
            self._thread_axes.add(counter)
        self.bind(launch.variable, position := Node("var", (), counter))
        nest = nest.with_loop(counter)
        if extent.variables or not extent.is_static:
            nest = nest.with_guard(Node("LT", (position, extent)))
        self.visit_statement(body, nest)
        self._launch = outer

    def _allocate_temporary(self, buffer: Any, nest: Nest) -> None:
        dims = [self._find_maximum(self.convert_expression(dim), nest) for dim in buffer.shape]
        size = math.prod(dim or 0 for dim in dims) * math.prod(
            _parse_dtype(compat.get_dtype(buffer))
        )
        shared = get_scope(buffer).startswith("shared")
        enclosing_loops = tuple(v for v in nest.loops if not (shared and v in self._thread_axes))
        self.loops.temporaries.append(memory := self.allocate(buffer, size, enclosing_loops))
        if self._launch:
            if shared:
                self._launch.shared_bytes += size
            elif get_scope(buffer) == "local":
                self._launch.largest_local_array = max(self._launch.largest_local_array, size)
            if get_scope(buffer) == "shared":
                self._launch.largest_static_array = max(self._launch.largest_static_array, size)
            self.loops.on_chip.add(memory)
        if None in dims:  # the size depends on data, so its bounds can't be checked
            self.bind(get_storage_variable(buffer), _UNKNOWN)

    def _convert_access(self, node: Any) -> Node:
        """Convert a load or store to a `load` node, indexed in elements of the allocation."""
        buffer = get_buffer(node)
        (index,) = map(self.convert_expression, node.indices)
        pointer = self.convert_expression(get_storage_variable(buffer))
        if pointer.kind != "pointer":
            return Node("unknown", (index,))
        if (handle := buffer.__chandle__()) not in self._element_offsets:  # the lookup is slow
            self._element_offsets[handle] = get_element_offset(buffer)
        index = Node("Add", (index, self.convert_expression(self._element_offsets[handle])))
        size, lanes = _parse_dtype(compat.get_dtype(buffer))
        if lanes > 1:
            lane = Node("var", (), self._get_lane_variable(lanes))
            index = Node("Add", (Node("Mul", (index, make_constant(lanes))), lane))
        if size != pointer.detail.itemsize:
            in_bytes = Node("Mul", (index, make_constant(size)))
            index = Node("FloorDiv", (in_bytes, make_constant(pointer.detail.itemsize)))
        return Node("load", (index,), pointer.detail)

    def _convert_all(self, *nodes: Any) -> tuple[Node, ...]:
        return tuple(map(self.convert_expression, nodes))

    def convert_expression(self, node: Any) -> Node:
        if isinstance(node, int):
            return make_constant(node)
        if isinstance(node, tirx.Var):
            return self._bindings.get(node.__chandle__(), _UNKNOWN)
        match kind := get_kind(node):
            case "IntImm" | "FloatImm" | "StringImm":
                return make_constant(node.value)
            case "BufferLoad":
                return self._convert_access(node)
            case _ if kind in BINARY_OPERATORS:
                return Node(kind, self._convert_all(node.a, node.b))
            case "Not" | "BitwiseNot":
                return Node(kind, self._convert_all(node.a))
            case "Cast":
                return Node(kind, self._convert_all(node.value), compat.get_dtype(node))
            case "Select":
                return Node(
                    kind, self._convert_all(node.condition, node.true_value, node.false_value)
                )
            case "Broadcast":
                return self.convert_expression(node.value)
            case "Ramp":
                base, stride = self._convert_all(node.base, node.stride)
                lane = Node("var", (), self._get_lane_variable(int(node.lanes)))
                return Node("Add", (base, Node("Mul", (lane, stride))))
            case "Shuffle":
                return Node(kind, self._convert_all(*node.vectors))
            case "Let":
                value = self.convert_expression(node.value)
                self.bind(node.var, Node("named", (value,)))
                return Node("Let", (value, self.convert_expression(node.body)))
            case "Call":
                return self._convert_call(node)
        raise UnsupportedConstruct(f"the expression {kind}")

    def _convert_call(self, node: Any) -> Node:
        name = get_operator_name(node).removeprefix("tvm_")
        if name == "prefetch":  # a prefetch may legally be out of bounds
            return make_constant(0)
        arguments = self._convert_all(*get_call_operands(node))
        if name == "if_then_else":
            return Node("Select", arguments)
        if name in ("likely", "buffer_data", "tensor_data_ptr"):
            return arguments[0]
        if name in _POINTER_CALLS:
            writes = name == "access_ptr" and arguments[-1].detail & _WRITE_ACCESS
            return Node("offset", tuple(_iter_pointers(arguments)), "writes" if writes else "reads")
        return Node("call", arguments, name)


def _iter_pointers(arguments: Sequence[Node]) -> Iterator[Node]:
    for argument in arguments:
        if argument.kind in ("load", "pointer"):
            yield Node("pointer", (), argument.detail)
