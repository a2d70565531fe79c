"""The functions that the cases in test_source_reference.py name."""

from tvm import relax, te

from tvmbench.tvm_api.compat import TensorType
from tvmbench.tvm_api.namespaces import tirx
from tvmbench.tvm_api.tir_building import make_call


def _make_kernel(compute):
    x = te.placeholder((32, 4), name="x")
    return te.create_prim_func([x, te.compute((32, 4), lambda i, j: compute(x, i, j), "y")])


def subtract_rows():
    return _make_kernel(lambda x, i, j: x[i, j] - x[0, j])


def halve_reversed_index():
    return _make_kernel(lambda x, i, j: x[(31 - i) // 2, j])


def overrun_rows():
    return _make_kernel(lambda x, i, j: x[0, j + 1])


def call_external():
    return _make_kernel(
        lambda x, i, j: make_call(tirx.call_pure_extern, "float32", "cbrtf", x[i, j])
    )


def quantise_tanh():
    """TVM's `tanh` differs from NumPy's in the last bits, and so some integers differ too."""
    return _make_kernel(lambda x, i, j: (te.tanh(x[i, j] + 4.0) * 2.0**23).astype("int32"))


def _emit_function(builder, name, compute):
    x = relax.Var("x", TensorType([32, 4], "float32"))
    with builder.function(name, [x]):
        return builder.emit_func_output(builder.emit(compute(x)))


def call_in_branch():
    builder, op = relax.BlockBuilder(), relax.op
    callee = _emit_function(
        builder, "callee", lambda x: relax.Tuple([x, op.subtract(x, op.exp(x))])
    )
    make_if = getattr(relax, "IfExpr", None) or relax.If

    def compute(x):
        is_positive = op.greater(op.sum(op.abs(x)), relax.const(0.0))
        return make_if(is_positive, relax.TupleGetItem(callee(x), 1), op.sin(x))

    _emit_function(builder, "main", compute)
    return builder.get()


def use_operator_without_numpy_form():
    builder = relax.BlockBuilder()
    _emit_function(builder, "main", lambda x: relax.op.nn.cross_entropy_with_logits(x, x + x))
    return builder.get()
