"""Builds TIR statements, buffers and calls in the same way on every TVM version."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm_ffi

from tvmbench.tvm_api import compat
from tvmbench.tvm_api.lookup import find_optional, find_required, list_parameters
from tvmbench.tvm_api.namespaces import ir, tirx
from tvmbench.tvm_api.tir_reading import get_loop_kind, get_loop_range

SERIAL, PARALLEL, VECTORIZED = 0, 1, 2
"""Values of `ForKind`, as integers because the name of the serial kind depends on the version."""
_ANNOTATION_SUCCESSORS = {
    "pragma_loop_partition_hint": "loop_partition_hint",
    "pragma_auto_unroll_max_step": "tirx.auto_unroll_max_step",
}


def make_loop(
    variable: Any, extent: Any, body: Any, kind: int = SERIAL, start: Any = 0, step: Any = 1
) -> Any:
    """Make a loop of `variable` from `start` up to `start + extent`."""
    has_unit_step = isinstance(step, int) and step == 1
    start, extent, step = (
        tirx.const(value, compat.get_dtype(variable)) if isinstance(value, int) else value
        for value in (start, extent, step)
    )
    if "end" in list_parameters(tirx.For):
        return tirx.For(variable, start, start + extent, step, kind, body)
    return tirx.For(variable, start, extent, kind, body, step=None if has_unit_step else step)


def set_loop_kinds(function: Any, kinds: Mapping[str, int]) -> Any:
    """Set the kind of each loop from `kinds`, by its variable's name. The default is `SERIAL`."""

    def convert_loop(loop: Any) -> Any:
        variable, start, extent, step = get_loop_range(loop)
        kind = kinds.get(variable.name, SERIAL)
        if kind == SERIAL and get_loop_kind(loop) == "serial":
            return loop
        return make_loop(variable, extent, loop.body, kind, start, step)

    if transform_ir := find_optional("tirx.stmt_functor.ir_transform"):
        return function.with_body(transform_ir(function.body, None, convert_loop, ["tirx.For"]))
    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, convert_loop)))


def make_store(buffer: Any, indices: Sequence[Any], value: Any) -> Any:
    if list_parameters(tirx.BufferStore)[1] == "indices":
        return tirx.BufferStore(buffer, indices, value)
    return tirx.BufferStore(buffer, value, indices)


def make_region(buffer: Any, ranges: Sequence[Any]) -> Any:
    if "ty" in list_parameters(tirx.BufferRegion):
        return tirx.BufferRegion(buffer, ranges, ir.TensorRegionType())
    return tirx.BufferRegion(buffer, ranges)


def make_buffer(
    name: str, shape: Sequence[Any], dtype: str, scope: str = "", is_strided: bool = False
) -> Any:
    """Declare a buffer. With `is_strided`, its strides and element offset are variables."""
    strides = [tirx.Var("stride", "int32") for _ in shape] if is_strided else None
    scope_type = find_optional("runtime.MemoryScope")
    memory_scope = scope_type(scope or "global") if scope_type else scope
    if declare_buffer := find_optional("tirx.decl_buffer", "tirx.decl_tensor"):
        options = {"strides": strides, "offset_factor": int(is_strided), "scope": memory_scope}
        return declare_buffer(shape, dtype, name, layout=None, **options)
    layout = None
    if is_strided:
        offset = tirx.Var(f"{name}_offset", "int32")
        layout = tirx.TileLayout(tirx.layout.S[tuple(shape) : tuple(strides or ())] + offset)
    return tirx.Var(name, tirx.BufferType(shape, dtype, memory_scope or "global", layout=layout))


def make_allocation(buffer: Any) -> Any:
    if allocate_buffer := find_optional("tirx.AllocBuffer"):
        return allocate_buffer(buffer)
    return tirx.Bind(buffer, ir.Call("tirx.alloc_tensor", [], {}, [buffer.ty], ty=buffer.ty))


def make_pointer(buffer: Any, access: str) -> Any:
    """Return the address of a buffer's first element. `access` is `r`, `w` or `rw`."""
    if hasattr(buffer, "access_ptr"):
        return buffer.access_ptr(access)
    return buffer.ptr_to([0] * len(buffer.shape))


def make_function(parameters: Sequence[Any], body: Any) -> Any:
    """Make a PrimFunc whose body has blocks."""
    function = tirx.PrimFunc(parameters, body)
    # In TVM versions with a lowering pipeline per dialect, one of these attributes selects s_tir's.
    if hasattr(function, "is_tirx"):
        function = function.with_attr("s_tir", True)
    if find_optional("s_tir.script"):
        return function.with_attr("script.namespace", "s_tir")
    return function


def narrow_indices(module: Any) -> Any:
    """Narrow the indices in `module` to int32. Its functions may contain blocks."""
    paths = (f"{dialect}.transform.ForceNarrowIndexToInt32" for dialect in ("s_tir", "tirx"))
    return find_required(*paths)()(module)


def create_function(tensors: Sequence[Any]) -> Any:
    """Make a PrimFunc from TE's input and output `tensors`."""
    return find_required("te.create_prim_func", "te.create_function")(tensors)


def make_call(builder: Callable[..., Any], dtype: str, *args: Any) -> Any:
    """Call a TIR `builder` that takes its result type, such as `call_extern` or `reinterpret`."""
    if "ty" in list_parameters(builder)[1:]:
        return builder(*args, ty=dtype)
    return builder(dtype, *args)


def annotate_loop(schedule: Any, loop: Any, pragma: str, value: Any) -> None:
    """Annotate `loop` with `pragma`, or with its replacement key if this TVM has no pragmas."""
    has_pragmas = find_optional("tirx.AttrStmt")
    schedule.annotate(loop, pragma if has_pragmas else _ANNOTATION_SUCCESSORS[pragma], value)
