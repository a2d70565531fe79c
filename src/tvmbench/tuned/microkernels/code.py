"""A builder for vector TIR that schedule primitives can't express: shuffles, overlapping stores."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import relax

from tvmbench.tuned.core.blocks import estimate_extent
from tvmbench.tuned.core.rewriting import FUSABLE, UNFUSED
from tvmbench.tvm_api import compat
from tvmbench.tvm_api.namespaces import arith, ir, tirx
from tvmbench.tvm_api.tir_building import (
    make_allocation,
    make_buffer,
    make_call,
    make_function,
    make_loop,
    make_region,
    make_store,
)
from tvmbench.tvm_api.tir_reading import get_parameter_buffer

MICRO_KERNEL = "tvmbench.micro_kernel"
"""Annotates a block of vector code with its operation count per task."""


def to_index(value: Any) -> Any:
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def _to_buffer_index(buffer: Any, value: Any) -> Any:
    """Convert a Python int to the index dtype of `buffer`."""
    return (
        tirx.IntImm(compat.get_dtype(buffer.shape[0]), value) if isinstance(value, int) else value
    )


def _make_vector_indices(buffer: Any, indices: Sequence[Any], lanes: int) -> list[Any]:
    *leading, last = (_to_buffer_index(buffer, value) for value in indices)
    return [*leading, tirx.Ramp(last, _to_buffer_index(buffer, 1), lanes) if lanes > 1 else last]


def load(buffer: Any, indices: Sequence[Any], lanes: int = 1) -> Any:
    return tirx.BufferLoad(buffer, _make_vector_indices(buffer, indices, lanes))


def round_down_to_power_of_two(number: int) -> int:
    """Return the largest power of two that is at most `number`."""
    return 1 << (number.bit_length() - 1)


def count_lanes(value: Any) -> int:
    return int(compat.get_dtype(value).partition("x")[2] or 1)


def broadcast(value: Any, lanes: int) -> Any:
    """Broadcast a scalar to a vector. A Python number becomes a float32."""
    scalar = tirx.const(value, "float32") if isinstance(value, int | float) else value
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def call_llvm(name: str, dtype: str, *arguments: Any) -> Any:
    return make_call(tirx.call_llvm_pure_intrin, dtype, name, *arguments)


def multiply_add(a: Any, b: Any, total: Any) -> Any:
    return call_llvm("llvm.fmuladd", compat.get_dtype(total), a, b, total)


def cast_bits(dtype: str, value: Any) -> Any:
    """Reinterpret the bits of `value` as one or more elements of the scalar type `dtype`."""
    bits = count_lanes(value) * tvm_ffi.dtype(compat.get_dtype(value)).bits
    lanes = bits // tvm_ffi.dtype(dtype).bits
    return make_call(tirx.reinterpret, f"{dtype}x{lanes}" if lanes > 1 else dtype, value)


def shuffle(vectors: Sequence[Any], lane_indices: Sequence[int]) -> Any:
    return tirx.Shuffle(list(vectors), [tirx.IntImm("int32", lane) for lane in lane_indices])


def is_static_equal(size: Any, value: int) -> bool:
    return isinstance(size, int) and size == value


def estimate_size(size: Any) -> int:
    return estimate_extent(to_index(size))


def compute_min(a: Any, b: Any) -> Any:
    """Return the smaller of `a` and `b`, as an int if both are ints."""
    return (
        min(a, b)
        if isinstance(a, int) and isinstance(b, int)
        else tirx.min(to_index(a), to_index(b))
    )


def divide_up(total: Any, size: int) -> Any:
    """Return `total / size`, rounded up. `total` may be symbolic."""
    return (total + size - 1) // size


def balance_tile_size(extent: int, limit: int) -> int:
    """Return the smallest tile size that covers `extent` in as few tiles as `limit` does."""
    return math.ceil(extent / math.ceil(extent / max(limit, 1)))


def make_kernel_shapes(*values: Any) -> list[list[Any]]:
    """Return the shapes of Relax `values` as ints, with a new variable for each symbolic size."""
    known: list[tuple[Any, Any]] = []

    def convert_dim(dim: Any) -> Any:
        if isinstance(dim, tirx.IntImm):
            return int(dim)
        known.append((dim, tirx.Var(f"size{len(known)}", "int64")))
        return next(
            variable
            for known_dim, variable in known
            if arith.Analyzer().can_prove_equal(known_dim, dim)
        )

    return [list(map(convert_dim, compat.get_type(value).shape)) for value in values]


def declare_buffer(name: str, shape: Sequence[Any], dtype: str = "float32") -> Any:
    return make_buffer(name, list(map(to_index, shape)), dtype)


def select_region(buffer: Any, leading: Sequence[tuple[Any, Any]] = ()) -> Any:
    """Return a region of `buffer`: (start, size) from `leading`, then the remaining dimensions."""
    spans = [*leading, *((0, size) for size in list(buffer.shape)[len(leading) :])]
    ranges = [
        ir.Range.from_min_extent(*(_to_buffer_index(buffer, n) for n in span)) for span in spans
    ]
    return make_region(buffer, ranges)


def make_root_block(body: Any, reads: Sequence[Any] = (), writes: Sequence[Any] = ()) -> Any:
    return tirx.SBlockRealize([], True, tirx.SBlock([], reads, writes, "root", body))


def make_loop_nest(extents: Iterable[tuple[Any, Any]], body: Any) -> Any:
    """Wrap `body` in one loop per (variable, extent) pair of `extents`, outermost first."""
    for variable, extent in reversed(list(extents)):
        body = make_loop(variable, extent, body)
    return body


class CodeBuilder:
    """Collects TIR statements in execution order."""

    def __init__(self) -> None:
        self._statements: list[Any] = []

    @property
    def body(self) -> Any:
        return tirx.SeqStmt(self._statements) if self._statements[1:] else self._statements[0]

    def bind(self, value: Any) -> Any:
        variable = tirx.Var("v", compat.get_dtype(value))
        self._statements.append(tirx.Bind(variable, value))
        return variable

    def store(self, target: Any, indices: Sequence[Any], value: Any) -> None:
        self._statements.append(
            make_store(target, _make_vector_indices(target, indices, count_lanes(value)), value)
        )

    def evaluate(self, call: Any) -> None:
        self._statements.append(tirx.Evaluate(call))

    def prefetch(self, buffer: Any, indices: Sequence[Any], nearest: bool = True) -> None:
        """Prefetch into L1 if `nearest`, and otherwise into L2. `indices` may be out of bounds."""
        address = tirx.address_of(load(buffer, indices))
        self.evaluate(
            make_call(tirx.call_intrin, "void", "tirx.prefetch", address, 0, 2 + nearest, 1)
        )

    def allocate_local(self, name: str, shape: Sequence[Any], dtype: str = "float32") -> Any:
        """Allocate a local buffer, which LLVM keeps in registers if every index is a constant."""
        self.allocate(local := declare_buffer(name, shape, dtype))
        return local

    def allocate(self, local: Any) -> None:
        self._statements.append(make_allocation(local))

    def interleave(self, write: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Call `write` for each of `items`, and interleave the statements that the calls emit.

        This keeps independent dependency chains within the CPU's out-of-order window.
        """
        outer_statements, values, sequences = self._statements, [], []
        for item in items:
            self._statements = []
            values.append(write(item))
            sequences.append(self._statements)
        self._statements = outer_statements + [
            statement for step in zip(*sequences, strict=True) for statement in step
        ]
        return values

    @contextlib.contextmanager
    def emit_if(self, condition: Any) -> Generator[None]:
        outer_statements, self._statements = self._statements, []
        yield
        if condition is True:
            outer_statements += self._statements
        elif condition is not False:
            outer_statements.append(tirx.IfThenElse(condition, self.body, None))
        self._statements = outer_statements

    @contextlib.contextmanager
    def emit_loop(self, extent: Any) -> Generator[Any]:
        if is_static_equal(extent, 1):
            yield 0
            return
        extent, outer_statements = to_index(extent), self._statements
        variable, self._statements = tirx.Var("i", compat.get_dtype(extent)), []
        yield variable
        outer_statements.append(make_loop(variable, extent, self.body))
        self._statements = outer_statements

    @contextlib.contextmanager
    def emit_loops(self, extents: Iterable[Any]) -> Generator[list[Any]]:
        """Nest one loop per element of `extents`, and yield the loop variables."""
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(self.emit_loop(extent)) for extent in extents]

    @contextlib.contextmanager
    def bind_threads(self, tag: str, count: int) -> Generator[None]:
        """Bind the statements inside the context to `count` GPU threads along the axis `tag`."""
        with self.emit_loop(tirx.const(count, "int32")) as variable:
            yield
        axis = tirx.IterVar(None, tirx.Var("thread", "int32"), tirx.IterVar.ThreadIndex, tag)
        body, bound = self._statements.pop().body, tirx.ForKind.THREAD_BINDING
        self._statements.append(tirx.For(variable, 0, count, bound, body, axis))

    @contextlib.contextmanager
    def emit_chunk_loop(self, total: int, size: int) -> Generator[Any]:
        """Loop over `total` elements in chunks of `size`, and yield the chunk's start.

        The last chunk overlaps the previous one, so that no chunk is partial.
        """
        with self.emit_loop(divide_up(total, size)) as step:
            start = step * size
            yield tirx.min(start, to_index(total - size)) if total % size else start


class MicroKernel(CodeBuilder):
    """Builds a PrimFunc of independent tasks, which the rule `micro_kernel` parallelises."""

    def __init__(self, name: str, tasks: Sequence[Any]) -> None:
        super().__init__()
        self._name, self._extents = name, list(map(to_index, tasks))
        self.task_indices = [tirx.Var(f"task{axis}", "int64") for axis in range(len(tasks))]

    def build_function(
        self, inputs: Sequence[Any], output: Any, spans: Sequence[tuple[Any, Any]], work: int
    ) -> Any:
        """Return the PrimFunc.

        Each task writes `select_region(output, spans)`. `work` is the operation count per task.
        """
        axes = [
            tirx.IterVar(ir.Range(to_index(0), extent), variable, tirx.IterVar.DataPar)
            for extent, variable in zip(self._extents, self.task_indices, strict=True)
        ]
        reads, writes = list(map(select_region, inputs)), [select_region(output, spans)]
        block = tirx.SBlock(
            axes, reads, writes, self._name, self.body, annotations={MICRO_KERNEL: work}
        )
        counters = [tirx.Var(f"i{axis}", "int64") for axis in range(len(axes))]
        nest = make_loop_nest(
            zip(counters, self._extents, strict=True), tirx.SBlockRealize(counters, True, block)
        )
        return make_function([*inputs, output], make_root_block(nest)).with_attr(
            "tirx.noalias", True
        )


def call_kernel(
    builder: relax.BlockBuilder,
    name: str,
    function: Any,
    arguments: Sequence[Any],
    result: Any = None,
    attrs: Mapping[str, Any] = FUSABLE,
) -> Any:
    """Call `function`, whose output is its last parameter. `result` is the output's type."""
    output = get_parameter_buffer(function, function.params[-1])
    assert output is not None
    if result is None:
        result = compat.TensorType(list(output.shape), compat.get_dtype(output))
    types = [result, *map(compat.get_type, arguments)]
    if not all(
        isinstance(dim, tirx.IntImm | tirx.Var)
        for tensor_type in types
        for dim in tensor_type.shape
    ):
        attrs = {**attrs, **UNFUSED}  # FuseTIR can't match a variable with `n + 1`
    return compat.call_kernel(
        builder.add_func(function.with_attr(dict(attrs)), name), arguments, result
    )
