"""A 1x1 convolution whose inner block is a call of an external matrix-vector routine."""

import functools
from typing import Any

from tvm import relax, s_tir, te

from tvmbench.model.failures import RetiredFeature
from tvmbench.tuned.core.blocks import Block
from tvmbench.tuned.core.geometry import Convolution
from tvmbench.tuned.core.layouts import NHWC
from tvmbench.tuned.core.rewriting import UNFUSED, make_constant, make_rewrite_pass
from tvmbench.tuned.microkernels import code
from tvmbench.tuned.microkernels.tensor_intrinsic import Operand, register_intrinsic
from tvmbench.tuned.rewrites import conversions
from tvmbench.tuned.rewrites.conversions import Image
from tvmbench.tuned.rewrites.direct import pack_panels
from tvmbench.tuned.rules.cpu import cpu_steps
from tvmbench.tvm_api.lookup import find_optional
from tvmbench.tvm_api.namespaces import ir, tirx
from tvmbench.tvm_api.tir_building import create_function, make_call, make_pointer, narrow_indices

OUTPUTS, DEPTH = 16, 128
_V = f"<{OUTPUTS} x float>"
# As LLVM IR, the routines need no C compiler and work on every CPU.
_ROUTINES = f"""
define i32 @tvmbench_gemv_reset(ptr %c) {{
  store {_V} zeroinitializer, ptr %c, align 4
  ret i32 0
}}
define i32 @tvmbench_gemv_update(ptr %c, ptr %a, ptr %b) {{
entry:
  %before = load {_V}, ptr %c, align 4
  br label %loop
loop:
  %k = phi i64 [0, %entry], [%next, %loop]
  %total = phi {_V} [%before, %entry], [%after, %loop]
  %a.at = getelementptr float, ptr %a, i64 %k
  %b.at = getelementptr {_V}, ptr %b, i64 %k
  %one = load <1 x float>, ptr %a.at, align 4
  %each = shufflevector <1 x float> %one, <1 x float> poison, <{OUTPUTS} x i32> zeroinitializer
  %row = load {_V}, ptr %b.at, align 4
  %term = fmul contract {_V} %each, %row
  %after = fadd contract {_V} %total, %term
  %next = add i64 %k, 1
  %more = icmp ult i64 %next, {DEPTH}
  br i1 %more, label %loop, label %done
done:
  store {_V} %after, ptr %c, align 4
  ret i32 0
}}
"""


def ExternGemv() -> Any:
    """Return a pass that rewrites float32 1x1 convolutions with constant weights.

    The input and output channel counts must be multiples of `DEPTH` and `OUTPUTS` respectively.
    The pass tests `tensorize` with external calls, and is not part of the `tuned` pipeline.
    """
    return make_rewrite_pass("extern_gemv", _rewrite_call, on_gpu=False)


def _emit_call(routine: str, kernel: code.CodeBuilder, *buffers: Any) -> None:
    pointers = [make_pointer(b, "r" if index else "rw") for index, b in enumerate(buffers)]
    kernel.evaluate(make_call(tirx.call_extern, "int32", f"tvmbench_gemv_{routine}", *pointers))


def tensorize_gemv(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Tensorize `sums[n, h, w, o] += x[n, h * sh, w * sw, c] * weights[o // 16, c, o % 16]`.

    `sh` and `sw` are the convolution's strides.
    """
    schedule = s_tir.Schedule(narrow_indices(ir.IRModule({"main": function})))
    core = Block(schedule, schedule.get_sblock("sums"))
    *pixels, outputs, channels = core.loops
    panels, column = schedule.split(outputs, [None, OUTPUTS])
    chunks, k = schedule.split(channels, [None, DEPTH])
    schedule.reorder(panels, chunks, k, column)
    rows = cpu_steps.parallelize_loops(schedule, pixels, core.iteration_count)
    reset = schedule.decompose_reduction(core.handle, chunks)
    vector = Operand("float32", (("column", 1),))
    matrix = Operand("float32", (("k", 1), ("column", 1)))
    row = Operand("float32", (("k", 1),))
    for loop, extents, operands, routine in (
        (schedule.get_loops(reset)[-1], {"column": OUTPUTS}, [vector], "reset"),
        (k, {"k": DEPTH, "column": OUTPUTS}, [vector, row, matrix], "update"),
    ):
        name = register_intrinsic(extents, operands, functools.partial(_emit_call, routine))
        schedule.tensorize(loop, name, preserve_unit_iters=False)
    schedule.annotate(rows, "pragma_import_llvm", _ROUTINES)
    return schedule.mod["main"].with_attr("tirx.is_scheduled", True)


def _rewrite_call(builder: relax.BlockBuilder, call: relax.Call) -> Any:
    conv = Convolution.from_call(call)
    if not (conv and conv.is_float and conv.is_pointwise and conv.has_constant_weights):
        return None
    if conv.input_shape[1] % DEPTH or conv.output_shape[1] % OUTPUTS:
        return None
    if not find_optional("tirx.AttrStmt"):
        message = "this TVM has retired pragma_import_llvm, through which ExternGemv links its code"
        raise RetiredFeature(message)
    panels = pack_panels(conv.get_filters()[..., 0, 0], OUTPUTS)
    x, weights = te.placeholder(NHWC.get_shape(conv.input_shape)), te.placeholder(panels.shape)
    c = te.reduce_axis((0, conv.input_shape[1]))

    def compute_element(n: Any, h: Any, w: Any, o: Any) -> Any:
        value = x[n, h * conv.rows.stride, w * conv.columns.stride, c]
        return te.sum(value * weights[o // OUTPUTS, c, o % OUTPUTS], c)

    sums = te.compute(NHWC.get_shape(conv.output_shape), compute_element, "sums")
    function = tensorize_gemv(create_function([x, weights, sums])).without_attr("global_symbol")
    data = conversions.get_conv_input(builder, conv, NHWC).value
    result = code.call_kernel(
        builder, "gemv", function, [data, make_constant(panels)], attrs=UNFUSED
    )
    return conversions.make_conv_result(builder, conv, Image(result, NHWC))
