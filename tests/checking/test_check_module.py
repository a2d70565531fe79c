"""The public `check_module`. These tests build TIR themselves, as its users do."""

import numpy as np
import pytest
import tvm
from tvm import relax, te

from tvmbench import CheckFailed, check_module, tuned
from tvmbench.tuned.rewrites.extern import tensorize_gemv


def make_pointwise_convolution(offset):
    """128 channels to 64 at 16x16, with the weights in panels of 16 outputs."""
    x, w = te.placeholder((1, 16, 16, 128)), te.placeholder((4, 128, 16))
    c, stride = te.reduce_axis((0, 128)), 1

    def compute_element(n, oh, ow, o):
        return te.sum(x[n, oh * stride + offset, ow * stride, c] * w[o // 16, c, o % 16], c)

    return te.create_prim_func([x, w, te.compute((1, 16, 16, 64), compute_element, "sums")])


def convolve(x, w):
    return x @ w.transpose(1, 0, 2).reshape(128, 64)


def test_check_module_passes_tensorized_convolution():
    expect = {"intrinsics": ["tvmbench_gemv_reset", "tvmbench_gemv_update"]}
    result = check_module(tensorize_gemv(make_pointwise_convolution(0)), convolve, expect=expect)
    assert result.checked[:4] == ("compile", "bounds", "run", "values")
    assert result.metrics["bytes_written"] == 16 * 16 * 64 * 4


@pytest.mark.parametrize("schedule", [lambda function: function, tensorize_gemv])
def test_check_module_fails_bounds_for_off_by_one_index(schedule):
    with pytest.raises(CheckFailed, match="bounds: kernel") as caught:
        check_module(schedule(make_pointwise_convolution(1)), convolve)
    assert "bounds" in caught.value.result.failed


def test_check_module_fails_values_for_scaled_reference():
    with pytest.raises(CheckFailed, match="values: "):
        check_module(
            tvm.IRModule({"f": make_pointwise_convolution(0)}), lambda x, w: convolve(x, w) * 1.001
        )


def test_check_module_accepts_explicit_inputs_and_multiple_outputs():
    x = te.placeholder((5,), "int32")
    results = te.compute((5,), lambda i: x[i] * 2), te.compute((5,), lambda i: x[4 - i])
    function, seen = te.create_prim_func([x, *results]), []
    data = np.arange(5, dtype="int32")
    check_module(function, lambda x: seen.append(x) or (x * 2, x[::-1]), [data], outputs=2)
    np.testing.assert_array_equal(seen[0], data)
    with pytest.raises(ValueError, match="is int32"):
        check_module(function, lambda x: x, [data.astype("int64")], outputs=2)


@pytest.mark.long
def test_check_module_checks_relax_module_built_with_tuned():
    x, builder = relax.Var("x", relax.TensorType([3, 70], "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            y = builder.emit_output(relax.op.flatten(relax.op.nn.softmax(x)))
        builder.emit_func_output(y)
    with tvm.target.Target("llvm") as target:
        module = tuned.get_pipeline(target)(builder.get())

    def softmax(x):
        return (np.exp(x) / np.exp(x).sum(1, keepdims=True)).ravel()

    check_module(module, softmax, expect={"kernels": 1, "rewrites": "vector_exp"})
    with pytest.raises(CheckFailed, match="copy_kernels"):
        check_module(builder.get(), softmax)
