"""Translates a PrimFunc into `model.tir` by reading its nodes' fields.

It calls no pass, simplifier or analyzer, and looks up no TVM class by name.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tvmbench.model import tir
from tvmbench.model.case import DTYPES
from tvmbench.tvm_api import compat
from tvmbench.tvm_api import tir_reading as reading
from tvmbench.tvm_api.traversal import UnsupportedConstruct, list_field_names

_ZERO, _ONE = tir.Constant(0, "int64"), tir.Constant(1, "int64")
_REDUCTION_AXIS = 2  # IterVarType::kCommReduce
# Each of these is an intrinsic up to 0.26, and a node class after it.
_OPERATION_NAMES = {
    **{"shift_left": "LShift", "shift_right": "RShift", "bitwise_not": "BitwiseNot"},
    **{"bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor"},
    **{"vectorlow": "vector_low", "vectorhigh": "vector_high", "vectorcombine": "vector_combine"},
}
_JUMPS = {
    **{"Break": "break", "Continue": "continue", "Return": "return"},
    **{"break_loop": "break", "continue_loop": "continue", "ret": "return"},
}
_OPERAND_FIELDS = "a", "b", "value", "condition", "true_value", "false_value", "base", "stride"
_HINTS = "assume", "assume_aligned", "assume_always", "prefetch"
_TRANSPARENT_REGIONS = "compute_scope", "device_entry", "device_scope", "parallel_launch"


class _MatchedRegion(NamedTuple):
    source: Any
    starts: list[tir.Expression]
    shape: tuple[tir.Expression, ...]


def _parse_dtype(node: Any) -> tuple[str, int]:
    """Return the element dtype and the lane count of an expression or a buffer."""
    dtype = compat.get_dtype(node)
    match = re.fullmatch(r"(.*?)(?:x(\d+))?", dtype)
    if not match or match[1] not in DTYPES:
        raise UnsupportedConstruct(f"the dtype {dtype or 'void'}")
    return match[1], int(match[2] or 1)


def _make_index(name: str, *terms: tir.Expression) -> tir.Expression:
    widened = tuple(tir.Operation("Cast", (term,), "int64") for term in terms)
    return tir.Operation(name, widened, "int64")


def _make_conjunction(conditions: Iterable[tir.Expression]) -> tir.Expression:
    return functools.reduce(lambda a, b: tir.Operation("And", (a, b), "bool"), conditions)


class TirTranslator:
    """Translates TIR nodes. Raises `UnsupportedConstruct` for IR that `model.tir` can't express."""

    def __init__(self) -> None:
        self._variables: dict[Any, tir.Variable] = {}
        self._substitutions: dict[Any, tir.Expression] = {}
        self._buffers: dict[Any, tir.Buffer] = {}
        self._owners: dict[Any, tir.Buffer] = {}
        self._regions: dict[Any, _MatchedRegion] = {}
        self._launches_threads = False

    def translate_function(self, name: str, function: Any) -> tir.Function:
        parameters = [
            self.translate_variable(parameter)
            if (buffer := reading.get_parameter_buffer(function, parameter)) is None
            else self._declare_buffer(buffer)
            for parameter in function.params
        ]
        body = self._translate_body(function.body)
        # Shared memory makes TVM insert barriers, so the threads can't run sequentially.
        if self._launches_threads and any("shared" in reading.get_scope(b) for b in self._buffers):
            raise UnsupportedConstruct("threads that communicate through shared memory")
        return tir.Function(name, tuple(parameters), body)

    def translate_variable(self, variable: Any, dtype: str | None = None) -> tir.Variable:
        if variable not in self._variables:
            dtype = dtype or _parse_dtype(variable)[0]
            self._variables[variable] = tir.Variable(compat.get_name(variable), dtype)
        return self._variables[variable]

    def translate_expression(self, node: Any) -> tir.Expression:
        kind = reading.get_kind(node)
        if kind in ("Var", "SizeVar", "DataflowVar"):
            return self._substitutions.get(node) or self.translate_variable(node)
        if kind in ("IntImm", "FloatImm"):
            return tir.Constant(node.value, _parse_dtype(node)[0])
        if kind == "BufferLoad":
            return self._translate_access(node)
        if kind == "Let":
            value, body = self._translate_all([node.value, node.body])
            return tir.Let(self.translate_variable(node.var), value, body)
        if kind == "Shuffle":
            vectors = tir.Operation("vector_combine", self._translate_all(node.vectors), "")
            arguments = vectors, *self._translate_all(node.indices)
            return tir.Operation(kind, arguments, *_parse_dtype(node))
        if kind == "Call":
            return self._translate_call(node)
        if isinstance(node, str):
            raise UnsupportedConstruct("a string as an operand")
        dtype, lane_count = _parse_dtype(node)
        fields = (getattr(node, name) for name in list_field_names(node) if name in _OPERAND_FIELDS)
        return tir.Operation(kind, self._translate_all(fields), dtype, lane_count)

    def _translate_all(self, nodes: Iterable[Any]) -> tuple[tir.Expression, ...]:
        return tuple(map(self.translate_expression, nodes))

    def _translate_call(self, call: Any) -> tir.Expression:
        name, arguments = _get_callee_name(call), list(call.args)
        if name == "large_uint_imm":
            return tir.Constant(arguments[1].value << 32 | arguments[0].value, "uint64")
        if name in ("call_pure_extern", "call_extern"):
            name = f"extern {arguments.pop(0).value}"
        try:
            translated = self._translate_all(arguments)
            return tir.Operation(_OPERATION_NAMES.get(name, name), translated, *_parse_dtype(call))
        except UnsupportedConstruct:
            raise UnsupportedConstruct(f"a call of {name}") from None

    def _declare_buffer(self, buffer: Any, aliased: tir.Buffer | None = None) -> tir.Buffer:
        strides, offset = reading.read_strides_and_offset(buffer)
        self._buffers[buffer] = translated = tir.Buffer(
            buffer.name,
            *_parse_dtype(buffer),
            self._translate_all(buffer.shape),
            self._translate_all(strides),
            _ZERO if offset is None else self.translate_expression(offset),
            aliased,
        )
        self._owners[reading.get_pointer_key(buffer)] = translated.owner
        return translated

    def _declare_alias(self, buffer: Any, pointer: Any) -> tir.Buffer:
        if (owner := self._owners.get(reading.get_pointer_key(pointer))) is None:
            raise UnsupportedConstruct(
                f"the buffer {buffer.name}, which is declared on a computed pointer"
            )
        return self._declare_buffer(buffer, owner)

    def _translate_access(self, node: Any) -> tir.Load:
        if getattr(node, "predicate", None) is not None:
            raise UnsupportedConstruct("a predicated vector access")
        return self._resolve_access(reading.get_buffer(node), self._translate_all(node.indices))

    def _resolve_access(self, buffer: Any, indices: Sequence[tir.Expression]) -> tir.Load:
        """Return the access to `buffer` at `indices`, resolving match buffers to their source."""
        if region := self._regions.get(buffer):
            leading_count = len(region.starts) - len(indices)
            shifted = (
                _make_index("Add", start, _make_index("checked_index", index, extent))
                for start, index, extent in zip(
                    region.starts[leading_count:], indices, region.shape, strict=True
                )
            )
            return self._resolve_access(region.source, [*region.starts[:leading_count], *shifted])
        declared = self._buffers.get(buffer) or self._declare_alias(buffer, buffer)
        return tir.Load(declared, tuple(indices))

    def _define_variable(self, variable: Any, value: tir.Expression) -> Iterator[tir.Statement]:
        """Substitute `value` for `variable`. If `value` reads a buffer, yield a `Bind` instead."""
        if tir.find_accesses(value):
            yield tir.Bind(self.translate_variable(variable), value)
        else:
            self._substitutions[variable] = value

    def _match_region(self, buffer: Any, region: Any) -> Iterator[tir.Statement]:
        source, starts = reading.get_buffer(region), []
        for span in region.region:
            start = self.translate_expression(reading.get_range_start(span))
            if tir.find_accesses(start):
                yield (binding := tir.Bind(tir.Variable("start", "int64"), start))
                start = binding.variable
            starts.append(start)
        for dimension, span in zip(reversed(buffer.shape), reversed(region.region), strict=False):
            is_variable = reading.get_kind(dimension) in ("Var", "SizeVar")
            if is_variable and not (
                dimension in self._variables or dimension in self._substitutions
            ):
                yield from self._define_variable(dimension, self.translate_expression(span.extent))
        self._regions[buffer] = _MatchedRegion(source, starts, self._translate_all(buffer.shape))

    def _translate_block(self, realize: Any) -> tir.Body:
        block, body, init_conditions = realize.block, list[tir.Statement](), list[tir.Expression]()
        predicate = self.translate_expression(realize.predicate)
        values = self._translate_all(realize.iter_values)
        for axis, value in zip(block.iter_vars, values, strict=True):
            dtype = _parse_dtype(axis.var)[0]
            if getattr(value, "dtype", None) != dtype:
                value = tir.Operation("Cast", (value,), dtype)
            body += self._define_variable(axis.var, value)
            if int(axis.iter_type) == _REDUCTION_AXIS:
                pair = self._translate_all([axis.var, reading.get_range_start(axis.dom)])
                init_conditions.append(tir.Operation("EQ", pair, "bool"))
        allocated = reading.get_allocated_buffers(block)
        body += (tir.Allocate(self._declare_buffer(buffer)) for buffer in allocated)
        for buffer, region in reading.get_matched_regions(block):
            body += self._match_region(buffer, region)
        if init := self._translate_body(block.init):
            body += [tir.If(_make_conjunction(init_conditions), init)] if init_conditions else init
        body += self._translate_body(block.body)
        if isinstance(predicate, tir.Constant) and predicate.value:
            return tuple(body)
        return (tir.If(predicate, tuple(body)),)

    def _translate_body(self, node: Any) -> tir.Body:
        return () if node is None else tuple(self._translate_statement(node))

    def _translate_statement(self, node: Any) -> Iterator[tir.Statement]:
        match kind := reading.get_kind(node):
            case "SeqStmt":
                for statement in node.seq:
                    yield from self._translate_statement(statement)
            case "SBlockRealize":
                yield from self._translate_block(node)
            case "BufferStore":
                yield tir.Store(self._translate_access(node), self.translate_expression(node.value))
            case "For":
                yield self._translate_loop(node)
            case "While":
                condition = self.translate_expression(node.condition)
                yield tir.While(condition, self._translate_body(node.body))
            case "IfThenElse":
                condition = self.translate_expression(node.condition)
                yield tir.If(
                    condition, *map(self._translate_body, (node.then_case, node.else_case))
                )
            case "Bind":
                value = self.translate_expression(node.value)
                yield tir.Bind(self.translate_variable(node.var), value)
            case "AllocBuffer":
                yield tir.Allocate(self._declare_buffer(reading.get_buffer(node)))
            case "DeclBuffer":
                self._declare_alias(reading.get_buffer(node), reading.get_declared_storage(node))
            case "AssertStmt":
                yield tir.Assert(self.translate_expression(node.condition))
            case "AttrStmt" | "RegionStmt":
                yield from self._translate_region(node)
            case "Evaluate" if reading.get_kind(node.value) == "Call":
                if (name := _get_callee_name(node.value)) in _JUMPS:
                    yield tir.Jump(_JUMPS[name])
                elif name not in _HINTS:
                    yield tir.Bind(tir.Variable("unused", ""), self._translate_call(node.value))
            case "Evaluate":
                pass
            case _ if kind in _JUMPS:
                yield tir.Jump(_JUMPS[kind])
            case _:
                raise UnsupportedConstruct(f"a {kind}")

    def _translate_loop(self, loop: Any) -> tir.For:
        variable, start, limit, step, is_end = reading.read_loop_fields(loop)
        start, extent = self._translate_all([start, limit])
        if is_end:
            extent = _make_index("Sub", extent, start)
        step = _ONE if step is None else self.translate_expression(step)
        variable = self.translate_variable(variable)
        return tir.For(variable, start, extent, step, self._translate_body(loop.body))

    def _translate_region(self, node: Any) -> tir.Body:
        if launch := reading.get_thread_launch(node):
            self._launches_threads = True
            variable = self.translate_variable(launch.variable)
            extent = self.translate_expression(launch.extent)
            return (tir.For(variable, _ZERO, extent, _ONE, self._translate_body(node.body)),)
        is_attribute = reading.get_kind(node) == "AttrStmt"
        if not (is_attribute or reading.get_operator_name(node) in _TRANSPARENT_REGIONS):
            raise UnsupportedConstruct(f"a region of {reading.get_operator_name(node)}")
        return self._translate_body(node.body)


def _get_callee_name(call: Any) -> str:
    if reading.get_kind(call.op) != "Op":
        raise UnsupportedConstruct("a call of another TIR function")
    return reading.get_operator_name(call)
