"""Every operator's NumPy function must agree with ONNX Runtime, on seeded random arguments."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from tvmbench.reference.operators import OPERATORS

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
size = st.integers(1, 6)
shapes = st.lists(size, min_size=1, max_size=4)


def make_pair_strategy(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


def make_random(shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def make_ints(*values):
    return np.array(values, np.int64)


def run_onnx(op, *inputs, outputs=1, **attributes):
    names, results = [f"i{n}" for n in range(len(inputs))], [f"o{n}" for n in range(outputs)]
    feeds = dict(zip(names, map(np.asarray, inputs), strict=True))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    node = helper.make_node(op, names, results, **attributes)
    graph = helper.make_graph(
        [node], op, declared, map(helper.make_empty_tensor_value_info, results)
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    actual = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    return actual[0] if outputs == 1 else actual


def assert_matches_reference(name, expected, *arguments, **options):
    actual = np.asarray(OPERATORS[name].function(*arguments, **options))
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype or actual.dtype.kind == expected.dtype.kind == "f"
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=2e-5, atol=2e-5)


def to_channels_last(x):
    return run_onnx("Transpose", x, perm=[0, 2, 3, 1])


def make_onnx_function(op):
    return lambda *inputs: run_onnx(op, *inputs)


UNARY = {
    **{
        name: make_onnx_function(name.title())
        for name in ["abs", "floor", "ceil", "exp", "log", "sqrt"]
    },
    **{name: make_onnx_function(name.title()) for name in ["sigmoid", "tanh", "erf"]},
    "negative": make_onnx_function("Neg"),
    "rsqrt": lambda x: run_onnx("Reciprocal", run_onnx("Sqrt", x)),
    "nn.relu": make_onnx_function("Relu"),
    "nn.relu6": lambda x: run_onnx("Clip", x, np.float32(0), np.float32(6)),
    "nn.leakyrelu": make_onnx_function("LeakyRelu"),
    "nn.silu": lambda x: run_onnx("Mul", x, run_onnx("Sigmoid", x)),
    "nn.gelu": make_onnx_function("Gelu"),
    "flatten": lambda x: run_onnx("Reshape", x, make_ints(-1)),
    "nn.batch_flatten": make_onnx_function("Flatten"),
}
BINARY = {
    "add": make_onnx_function("Add"),
    "subtract": make_onnx_function("Sub"),
    "multiply": make_onnx_function("Mul"),
    "divide": make_onnx_function("Div"),
    "maximum": make_onnx_function("Max"),
    "minimum": make_onnx_function("Min"),
    "equal": make_onnx_function("Equal"),
    "not_equal": lambda a, b: run_onnx("Not", run_onnx("Equal", a, b)),
    "less": make_onnx_function("Less"),
    "less_equal": make_onnx_function("LessOrEqual"),
    "greater": make_onnx_function("Greater"),
    "greater_equal": make_onnx_function("GreaterOrEqual"),
}
REDUCTIONS = ["sum", "mean", "prod", "max", "min"]


def test_every_operator_has_a_test():
    source = "".join(file.read_text() for file in Path(__file__).parent.glob("test_against_*"))
    spellings = {name: (name, re.sub(r"\dd", "{}d", name[3:])) for name in OPERATORS}
    assert [
        name
        for name, alternatives in spellings.items()
        if not any(f'"{w}"' in source for w in alternatives)
    ] == []


@pytest.mark.parametrize("name", UNARY)
@pytest.mark.filterwarnings("ignore:invalid value")
@settings(seeded, max_examples=10)
@given(shapes)
def test_unary_operator_matches_onnx(name, shape):
    x = make_random(shape) * 4
    assert_matches_reference(name, UNARY[name](x), x)


@settings(seeded, max_examples=5)
@given(shapes)
def test_shape_operators_and_dropout_match_onnx(shape):
    x = make_random(shape)
    assert_matches_reference("shape_of", sizes := run_onnx("Shape", x), x)
    assert_matches_reference("shape_to_tensor", sizes, shape)
    assert_matches_reference("tensor_to_shape", sizes, sizes)
    output, mask = OPERATORS["nn.dropout"].function(x)
    assert (np.array_equal(output, run_onnx("Dropout", x)), mask.all()) == (True, True)


@pytest.mark.parametrize("name", BINARY)
@settings(seeded, max_examples=12)
@given(shapes, st.sampled_from(["float32", "int32"]), st.integers(0, 4))
def test_binary_operator_broadcasts_like_onnx(name, shape, dtype, dropped):
    a, b = (
        np.round(make_random(s, n) * 3).astype(dtype)
        for n, s in enumerate([shape, shape[dropped:]])
    )
    b = np.where(b == 0, 2, b).astype(dtype)
    assert_matches_reference(name, BINARY[name](a, b), a, b)


@seeded
@given(shapes)
def test_power_clip_where_and_astype_match_onnx(shape):
    a, b = make_random(shape) * 3, make_random(shape, 1)
    assert_matches_reference("power", run_onnx("Pow", abs(a), b), abs(a), b)
    assert_matches_reference("clip", run_onnx("Clip", a, np.float32(-1), np.float32(2)), a, -1, 2)
    assert_matches_reference("where", run_onnx("Where", a > b, a, b), a > b, a, b)
    assert_matches_reference("astype", run_onnx("Cast", a, to=TensorProto.INT32), a, "int32")


@seeded
@given(shapes, st.booleans(), st.data())
def test_reductions_and_softmax_match_onnx(shape, keep, data):
    x, rank = make_random(shape), len(shape)
    axes = data.draw(st.lists(st.integers(-rank, -1), min_size=1, unique=True))
    for name in REDUCTIONS:
        assert_matches_reference(
            name,
            run_onnx(f"Reduce{name.title()}", x, make_ints(*axes), keepdims=keep),
            x,
            axes,
            keep,
        )
    axis = axes[0]
    assert_matches_reference(
        "argmax", run_onnx("ArgMax", x, axis=axis, keepdims=keep), x, axis, keep
    )
    assert_matches_reference(
        "argmin", run_onnx("ArgMin", x, axis=axis, keepdims=keep), x, axis, keep
    )
    assert_matches_reference("nn.softmax", run_onnx("Softmax", x * 50, axis=axis), x * 50, axis)
    assert_matches_reference(
        "nn.log_softmax", run_onnx("LogSoftmax", x * 50, axis=axis), x * 50, axis
    )


@seeded
@given(st.lists(size, max_size=2), size, size, size)
def test_matmul_matches_onnx(batch, rows, inner, columns):
    a, b = make_random([*batch, rows, inner]), make_random([inner, columns], 1)
    assert_matches_reference("matmul", run_onnx("MatMul", a, b), a, b)
    a, b = (a * 30).astype("int8"), (b * 30).astype("int8")
    assert_matches_reference("matmul", run_onnx("MatMulInteger", a, b), a, b, out_dtype="int32")


@seeded
@given(shapes, st.data())
def test_data_movement_operators_match_onnx(shape, data):
    x, rank = make_random(shape), len(shape)
    axis = data.draw(st.integers(0, rank - 1))
    order = data.draw(st.permutations(range(rank)))
    assert_matches_reference("permute_dims", run_onnx("Transpose", x, perm=order), x, order)
    assert_matches_reference("reshape", run_onnx("Reshape", x, make_ints(0, -1)), x, [0, -1])
    assert_matches_reference("expand_dims", run_onnx("Unsqueeze", x, make_ints(axis)), x, axis)
    assert_matches_reference("squeeze", run_onnx("Squeeze", x), x)
    assert_matches_reference(
        "broadcast_to", run_onnx("Expand", x, make_ints(2, *shape)), x, [2, *shape]
    )
    assert_matches_reference("concat", run_onnx("Concat", x, -x, axis=axis), [x, -x], axis)
    begin, end = data.draw(make_pair_strategy(-7, 7))
    step = data.draw(st.sampled_from([1, 2, 3]))
    sliced = run_onnx(
        "Slice", x, make_ints(begin), make_ints(end), make_ints(axis), make_ints(step)
    )
    assert_matches_reference("strided_slice", sliced, x, [axis], [begin], [end], [step])
    if shape[axis] > 1:
        halves = run_onnx("Split", x, outputs=2, num_outputs=2, axis=axis)
        for actual, expected in zip(OPERATORS["split"].function(x, 2, axis), halves, strict=True):
            np.testing.assert_array_equal(actual, expected)


@seeded
@given(shapes, st.sampled_from(["constant", "reflect", "replicate", "circular"]), st.data())
def test_pad_matches_onnx(shape, mode, data):
    x, widths = (
        make_random(shape),
        np.array([data.draw(make_pair_strategy(0, n - 1)) for n in shape]),
    )
    onnx_mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    expected = run_onnx("Pad", x, widths.T.ravel(), np.float32(1.5), mode=onnx_mode)
    assert_matches_reference("nn.pad", expected, x, list(widths.ravel()), mode, 1.5)


@st.composite
def generate_windows(draw):
    window, strides, dilations = (
        draw(make_pair_strategy(1, 4)),
        draw(make_pair_strategy(1, 3)),
        draw(make_pair_strategy(1, 2)),
    )
    pads = [draw(st.integers(0, k - 1)) for k in window * 2]
    image = [
        d * (k - 1) + 1 + draw(st.integers(0, 8)) for k, d in zip(window, dilations, strict=True)
    ]
    return image, window, {"strides": strides, "pads": pads, "dilations": dilations}


@settings(seeded, max_examples=200)
@given(
    generate_windows(), st.integers(1, 2), st.integers(1, 4), st.integers(1, 3), st.integers(1, 3)
)
def test_conv2d_matches_onnx(geometry, batch, groups, inputs, multiplier):
    image, window, window_attributes = geometry
    x = make_random([batch, groups * inputs, *image])
    w = make_random([groups * multiplier, inputs, *window], 1)
    expected = run_onnx("Conv", x, w, group=groups, **window_attributes)
    assert_matches_reference("nn.conv2d", expected, x, w, *window_attributes.values(), groups)
    last = to_channels_last(x), run_onnx("Transpose", w, perm=[2, 3, 1, 0])
    assert_matches_reference(
        "nn.conv2d",
        to_channels_last(expected),
        *last,
        *window_attributes.values(),
        groups,
        "NHWC",
        "HWIO",
    )


@settings(seeded, max_examples=200)
@given(generate_windows(), st.booleans(), st.booleans())
def test_pooling_matches_onnx(geometry, ceil, count_pad):
    image, window, window_attributes = geometry
    # A dilated window may cover only padding, where implementations differ.
    assume(not ceil or window_attributes["dilations"] == [1, 1])
    x, arguments = (
        make_random([2, 3, *image]),
        (window, *window_attributes.values(), ceil, count_pad),
    )
    attributes = {"kernel_shape": window, "ceil_mode": ceil, **window_attributes}
    assert_matches_reference("nn.max_pool2d", run_onnx("MaxPool", x, **attributes), x, *arguments)
    average = run_onnx("AveragePool", x, count_include_pad=count_pad, **attributes)
    assert_matches_reference("nn.avg_pool2d", average, x, *arguments)
    assert_matches_reference(
        "nn.avg_pool2d", to_channels_last(average), to_channels_last(x), *arguments, "NHWC"
    )


@seeded
@given(make_pair_strategy(1, 4), make_pair_strategy(1, 4))
def test_adaptive_pooling_with_equal_bins_matches_onnx(bins, window):
    x = make_random([2, 3, *np.multiply(bins, window)])
    expected = run_onnx("AveragePool", x, kernel_shape=window, strides=window)
    assert_matches_reference("nn.adaptive_avg_pool2d", expected, x, bins)


def test_adaptive_pooling_averages_overlapping_bins():
    """ONNX has no such operator. These are the values of apache/tvm issue 20105."""
    x = np.arange(10, 22, dtype="float32").reshape(1, 1, 3, 4)
    assert_matches_reference(
        "nn.adaptive_avg_pool2d", np.float32([[[[12.5, 14.5], [16.5, 18.5]]]]), x, 2
    )


@seeded
@given(generate_windows(), st.integers(1, 3), st.integers(1, 2))
def test_depthwise_gradients_match_pytorch_autograd(geometry, channels, multiplier):
    image, window, window_attributes = geometry
    window_attributes = window_attributes["strides"], window_attributes["pads"][:2]
    x, w = make_random([2, *image, channels]), make_random([*window, channels, multiplier], 1)
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, w)]
    filters = leaves[1].flatten(2).permute(2, 0, 1).unsqueeze(1)
    y = torch.conv2d(leaves[0].permute(0, 3, 1, 2), filters, None, *window_attributes, 1, channels)
    grad = make_random([2, *y.shape[2:], y.shape[1]], 2)
    y.permute(0, 2, 3, 1).backward(torch.tensor(grad))
    assert_matches_reference(
        "nn.depthwise_conv2d_backward_input",
        leaves[0].grad.numpy(),
        grad,
        w,
        image,
        *window_attributes,
    )
    assert_matches_reference(
        "nn.depthwise_conv2d_backward_weight",
        leaves[1].grad.numpy(),
        x,
        grad,
        window,
        *window_attributes,
    )
