"""Reads TIR statements and buffers in the same way on every TVM version."""

from typing import Any, NamedTuple

import tvm_ffi

from tvmbench.tvm_api import compat
from tvmbench.tvm_api.lookup import find_optional
from tvmbench.tvm_api.namespaces import RENAMED_NODES, arith, tirx
from tvmbench.tvm_api.traversal import UnsupportedConstruct

_RELEASED_KINDS = {successor: name for name, successor in RENAMED_NODES.items()}
_ALLOCATION_OPERATORS = "alloc_buffer", "alloc_tensor"
_DECLARATION_OPERATORS = "decl_buffer", "decl_tensor"
_POINTER_OPERATORS = "buffer_data", "tensor_data_ptr"


class LoopRange(NamedTuple):
    variable: Any
    start: Any
    extent: Any
    """The distance from `start` to the end, which is the trip count if `step` is 1."""
    step: Any


class ThreadLaunch(NamedTuple):
    """A statement that runs its body once for each thread along the axis `tag`."""

    variable: Any
    tag: str
    extent: Any


def get_kind(node: Any) -> str:
    """Return the name that the class of `node` has in TVM 0.25."""
    name = type(node).__name__
    if name == "Bind" and type(node.value).__name__ == "Call":
        if (operator := get_operator_name(node.value)) in _ALLOCATION_OPERATORS:
            return "AllocBuffer"
        if operator in _DECLARATION_OPERATORS:
            return "DeclBuffer"
    return _RELEASED_KINDS.get(name, name)


def get_operator_name(call: Any) -> str:
    """Return the name of a call's operator, without its dialect."""
    return compat.get_name(call.op).partition(".")[2]


def get_call_operands(call: Any) -> list[Any]:
    """Return the expressions that a call evaluates.

    After 0.27 a reduction across threads takes tuples, and a lambda that combines two values.
    """
    operands = []
    for argument in call.args:
        if (kind := get_kind(argument)) == "Tuple":
            operands.extend(argument.fields)
        elif kind != "LambdaExpr":
            operands.append(argument)
    return operands


def get_body(node: Any) -> Any:
    """Return a node's body. After 0.27 even a single statement is wrapped in a sequence."""
    body = node.body
    return body.seq[0] if get_kind(body) == "SeqStmt" and len(body.seq) == 1 else body


def read_loop_fields(loop: Any) -> tuple[Any, Any, Any, Any, bool]:
    """Return a loop's variable, start, limit and step, and whether the limit is its end.

    Up to 0.27 the limit is the extent, and a step of 1 may be None.
    """
    if hasattr(loop, "loop_var"):
        return loop.loop_var, loop.min, loop.extent, loop.step, False
    return loop.var, loop.begin, loop.end, loop.step, True


def get_loop_range(loop: Any) -> LoopRange:
    variable, start, extent, step, is_end = read_loop_fields(loop)
    if is_end and not (isinstance(start, tirx.IntImm) and start.value == 0):
        extent = arith.Analyzer().simplify(extent - start)
    return LoopRange(variable, start, extent, 1 if step is None else step)


def get_loop_kind(loop: Any) -> str:
    """Return `serial`, `parallel`, `vectorized`, `unrolled` or `thread_binding`."""
    if "thread_binding" in loop.annotations:
        return "thread_binding"
    return str(tirx.ForKind(loop.kind).name).lower().replace("default", "serial")


def get_thread_launch(node: Any) -> ThreadLaunch | None:
    """Return the thread launch of an `AttrStmt` or a `RegionStmt`, or None if it has none."""
    if get_kind(node) == "AttrStmt":
        if node.attr_key not in ("thread_extent", "virtual_thread"):
            return None
        return ThreadLaunch(node.node.var, str(node.node.thread_tag), node.value)
    if get_operator_name(node) != "launch_thread":
        return None
    return ThreadLaunch(node.body_params[0], str(node.args[0].value), node.args[1])


def get_buffer(node: Any) -> Any:
    """Return the buffer of a load, a store, a region, an allocation or a declaration."""
    field_name = next((name for name in ("source", "dest", "var") if hasattr(node, name)), "buffer")
    return getattr(node, field_name)


def get_allocated_buffers(block: Any) -> list[Any]:
    return list(block.alloc_buffers if hasattr(block, "alloc_buffers") else block.alloc_tensors)


def get_matched_regions(block: Any) -> list[tuple[Any, Any]]:
    """Return each match buffer of `block`, with its source region."""
    if hasattr(block, "match_buffers"):
        return [(match.buffer, match.source) for match in block.match_buffers]
    return [(match.tensor, match.source) for match in block.match_tensors]


def get_range_start(span: Any) -> Any:
    return span.begin if hasattr(span, "begin") else span.min


def get_parameter_buffer(function: Any, parameter: Any) -> Any | None:
    """Return the buffer that is bound to `parameter` of `function`, or None for a scalar."""
    if hasattr(function, "buffer_map"):
        return function.buffer_map.get(parameter)
    return parameter if isinstance(parameter.ty, tirx.BufferType) else None


def get_storage_variable(buffer: Any) -> Any:
    """Return the variable that names a buffer's memory in expressions."""
    return buffer if isinstance(buffer, tirx.Var) else buffer.data


def get_declared_storage(declaration: Any) -> Any:
    """Return the pointer expression that a `DeclBuffer` views."""
    if hasattr(declaration, "var"):
        return declaration.value.args[0]
    return declaration.data if hasattr(declaration, "data") else declaration.buffer.data


def get_pointer_key(pointer: Any) -> Any:
    """Return a key that a buffer shares with the expression for its data pointer."""
    if get_kind(pointer) == "Call" and get_operator_name(pointer) in _POINTER_OPERATORS:
        return pointer.args[0]
    return pointer.data if get_kind(pointer) == "Buffer" else pointer


def read_strides_and_offset(buffer: Any) -> tuple[list[Any], Any | None]:
    """Return a buffer's strides, which are empty if it is row-major, and its element offset.

    This calls no TVM analysis. It raises `UnsupportedConstruct` for a tiled layout.
    """
    fields = buffer if get_kind(buffer) == "Buffer" else buffer.ty
    strides, offset = list(getattr(fields, "strides", ())), getattr(fields, "elem_offset", None)
    if (layout := fields.layout) is None:
        return strides, offset
    if get_kind(layout) == "TileLayout" and not layout.replica:
        shards, offsets = list(layout.shard), list(layout.offset.items())
        axes = {str(axis.name) for axis in [*(s.axis for s in shards), *(a for a, _ in offsets)]}
        has_one_offset = not offsets or offset is None or getattr(offset, "value", None) == 0
        if axes <= {"m"} and has_one_offset:
            offset = offsets[0][1] if offsets else offset
            if strides or (len(shards) == 1 and getattr(shards[0].stride, "value", None) == 1):
                return strides, offset
            if tvm_ffi.structural_equal([shard.extent for shard in shards], fields.shape):
                return [shard.stride for shard in shards], offset
    raise UnsupportedConstruct(f"the layout of {buffer.name}")


def get_element_offset(buffer: Any) -> Any:
    match_pattern = find_optional("s_tir.match_shape_stride_pattern")
    return (match_pattern(buffer.ty) if match_pattern else buffer).elem_offset


def get_scope(buffer: Any) -> str:
    """Return a buffer's storage scope, such as `global` or `shared`."""
    return str(buffer.scope())


def make_bounded_analyzer(variable: Any, domain: Any) -> Any:
    """Return an arithmetic analyzer in which `variable` is bound to the range `domain`."""
    analyzer = arith.Analyzer()
    if hasattr(analyzer, "bind"):
        analyzer.bind(variable, domain)
    else:
        context = arith.ConstraintContext()
        context.append(arith.RangeConstraint(variable, domain))
        analyzer.sync_constraint_context(context)
    return analyzer
