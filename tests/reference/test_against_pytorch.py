"""The operators that are not compared with ONNX Runtime must agree with PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional as f

from tvmbench.reference.operators import OPERATORS

SEEDS = range(6)


def make_tensor(rng, kind, shape):
    """Return random data of a `kind`.

    The kinds are floats (f), floats in (-1, 1) (u), floats above 1 (p), integers (i), integers from
    1 to 3 (k), bools (b), and special floats (s).
    """
    samplers = {
        "f": lambda: rng.normal(0, 3, shape),
        "u": lambda: rng.uniform(-1, 1, shape),
        "p": lambda: rng.uniform(1, 9, shape),
        "i": lambda: rng.integers(-9, 9, shape),
        "k": lambda: rng.integers(1, 4, shape),
        "b": lambda: rng.random(shape) < 0.5,
        "s": lambda: rng.choice([np.nan, np.inf, -np.inf, 0, 0.5, 1.5, 2.5, -2.5], shape),
    }
    return np.asarray(samplers[kind]())


def assert_matches_reference(name, torch_function, *arguments, **options):
    def to_torch(value):
        if isinstance(value, list):
            return list(map(to_torch, value))
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    expected = torch_function(*map(to_torch, arguments))
    with np.errstate(all="ignore"):
        actual = OPERATORS[name].function(*arguments, **options)
    pairs = zip(actual, expected, strict=True) if isinstance(actual, list) else [(actual, expected)]
    for actual_item, expected_item in pairs:
        assert np.shape(actual_item) == tuple(expected_item.shape)
        assert np.asarray(actual_item).dtype.kind == expected_item.numpy().dtype.kind
        np.testing.assert_allclose(
            np.asarray(actual_item, float), expected_item.double(), rtol=1e-6, atol=1e-7
        )


ELEMENTWISE = {
    **dict.fromkeys(["sin", "cos", "tan", "sinh", "cosh", "atan", "asinh", "square"], "f s"),
    **dict.fromkeys(["asin", "acos", "atanh"], "u s"),
    **dict.fromkeys(["round", "trunc", "isnan", "isinf", "isfinite"], "f s"),
    **dict.fromkeys(["logical_and", "logical_or", "logical_xor"], "bb"),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], "ii bb"),
    **{"acosh": "p", "sign": "f i", "logical_not": "b", "bitwise_not": "i b", "atan2": "ff"},
    **{"left_shift": "ik", "right_shift": "ik", "log_add_exp": "ff ss", "ewise_fma": "fff iii"},
    **{"floor_divide": "ff ik", "floor_mod": "ff ik", "mod": "ff ik"},
    **{"nn.selu": "f", "nn.gelu_tanh": "f", "nn.softplus": "f s"},
    **{"maximum": "ss", "minimum": "ss", "nn.relu": "s", "exp": "s", "less_equal": "ss"},
}
TORCH_FUNCTIONS = {
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
    "floor_mod": torch.remainder,
    "mod": torch.fmod,
    "log_add_exp": torch.logaddexp,
    "ewise_fma": lambda a, b, c: torch.addcmul(c, a, b),
    "nn.gelu_tanh": lambda x: f.gelu(x, approximate="tanh"),
    **{f"nn.{name}": getattr(f, name) for name in ("selu", "softplus", "relu")},
}


@pytest.mark.parametrize("name", ELEMENTWISE)
@pytest.mark.parametrize("shape", [(), (0, 3), (7, 9)])
def test_elementwise_operator_matches_pytorch(name, shape):
    rng = np.random.default_rng(0)
    for kinds in ELEMENTWISE[name].split():
        operands = (make_tensor(rng, kind, shape) for kind in kinds)
        assert_matches_reference(name, TORCH_FUNCTIONS.get(name) or getattr(torch, name), *operands)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions_and_pools_match_pytorch(rank, seed):
    rng = np.random.default_rng(seed)
    window, strides, dilation = (rng.integers(1, n, rank).tolist() for n in (4, 4, 3))
    padding, groups = [k // 2 for k in window], seed % 3 + 1
    x = make_tensor(rng, "f", [2, 2 * groups, *rng.integers(6, 10, rank)])
    window_attributes, extra, ceil = (strides, padding), [s - 1 for s in strides], seed % 2 == 0

    def get_functions(name, torch_function=None):
        return f"nn.{name.format(rank)}", getattr(f, (torch_function or name).format(rank))

    operator_name, torch_function = get_functions("conv{}d")
    w = make_tensor(rng, "f", [3 * groups, 2, *window])
    assert_matches_reference(
        operator_name,
        lambda x, w, *a: torch_function(x, w, None, *a),
        x,
        w,
        *window_attributes,
        dilation,
        groups,
    )
    operator_name, torch_function = get_functions("conv{}d_transpose", "conv_transpose{}d")
    w = make_tensor(rng, "f", [2 * groups, 3, *window])
    assert_matches_reference(
        operator_name,
        lambda x, w, *_: torch_function(x, w, None, *window_attributes, extra, groups, dilation),
        x,
        w,
        *window_attributes,
        extra,
        dilation,
        groups,
    )
    assert_matches_reference(
        *get_functions("max_pool{}d"), x, window, *window_attributes, [1] * rank, ceil
    )
    operator_name, torch_function = get_functions("avg_pool{}d")
    assert_matches_reference(
        operator_name,
        lambda x, *_: torch_function(x, window, *window_attributes, ceil, seed < 3),
        x,
        window,
        *window_attributes,
        1,
        ceil,
        seed < 3,
    )
    assert_matches_reference(
        *get_functions("adaptive_avg_pool{}d"), x, rng.integers(1, 8, rank).tolist()
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_norms_attention_and_loss_match_pytorch(seed):
    rng = np.random.default_rng(seed)
    x, (gamma, beta, mean) = make_tensor(rng, "f", [2, 6, 4, 5]), make_tensor(rng, "f", [3, 6])
    wide, variance = make_tensor(rng, "f", [2, 4, 5]), make_tensor(rng, "p", [6])
    assert_matches_reference(
        "nn.layer_norm", lambda x, g, b, _: f.layer_norm(x, [4, 5], g, b), x, *wide, [2, 3]
    )
    assert_matches_reference(
        "nn.rms_norm", lambda x, g, _: f.rms_norm(x, [4, 5], g, 1e-5), x, wide[0], [-2, -1]
    )
    assert_matches_reference(
        "nn.group_norm",
        lambda x, g, b, n, *_: f.group_norm(x, n, g, b),
        x,
        gamma,
        beta,
        3,
        1,
        [2, 3],
    )
    assert_matches_reference(
        "nn.instance_norm",
        lambda x, g, b, *_: f.instance_norm(x, None, None, g, b),
        x,
        gamma,
        beta,
        1,
        [2, 3],
    )
    assert_matches_reference("nn.prelu", f.prelu, x, gamma)

    def compute_batch_norm(x, g, b, mean, variance, _):
        unbiased = variance.clone()
        result = f.batch_norm(x, mean, unbiased, g, b, seed < 3)
        return result, mean, unbiased - (seed < 3) * 0.1 * x.var([0, 2, 3]) / 40

    assert_matches_reference(
        "nn.batch_norm", compute_batch_norm, x, gamma, beta, mean, variance, 1, training=seed < 3
    )

    def compute_attention(*operands):
        q, k, v = (operand.transpose(1, 2) for operand in operands[:3])
        options = {"is_causal": seed < 3, "enable_gqa": True}
        return f.scaled_dot_product_attention(q, k, v, *operands[3:], **options).transpose(1, 2)

    others = [
        *make_tensor(rng, "u", [2, 2, 7, 2, 5]),
        *[make_tensor(rng, "f", [2, 4, 6, 7])] * (seed >= 3),
    ]
    assert_matches_reference(
        "nn.attention", compute_attention, x, *others, causal_mask="TopLeft" if seed < 3 else None
    )
    options = {"reduction": ["mean", "sum", "none"][seed % 3], "ignore_index": 2}
    assert_matches_reference(
        "nn.nll_loss",
        lambda *a: f.nll_loss(*a, **options),
        x,
        make_tensor(rng, "k", [2, 4, 5]),
        gamma,
        **options,
    )


@pytest.mark.parametrize("size", [[3, 11], [10, 14], [1, 7]])
@pytest.mark.parametrize("corners", [False, True])
def test_resize_matches_pytorch(size, corners):
    x = make_tensor(np.random.default_rng(0), "f", [2, 3, 5, 7])
    mode = {"coordinate_transformation_mode": "align_corners" if corners else "half_pixel"}
    for method in ("linear", "cubic"):
        options = {"mode": f"bi{method}", "align_corners": corners}
        assert_matches_reference(
            "image.resize2d",
            lambda *a, o=options: f.interpolate(*a, **o),
            x,
            size,
            method=method,
            **mode,
        )
    nearest = {"coordinate_transformation_mode": "asymmetric", "rounding_method": "floor"}
    assert_matches_reference(
        "image.resize2d", f.interpolate, x, size, method="nearest_neighbor", **nearest
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", "fi")
def test_indexing_sorting_and_shape_operators_match_pytorch(seed, kind):
    rng, axis = np.random.default_rng(seed), seed - 3
    x, y = make_tensor(rng, kind, [2, 4, 5, 6])
    at, rows, down = make_tensor(rng, "k", [4, 5, 6]), make_tensor(rng, "k", [7, 2]), seed % 2 == 0
    assert_matches_reference("take", lambda x, i, a: x.index_select(a, i), x, rows[:, 0], axis)
    assert_matches_reference("gather_elements", lambda x, i, a: x.gather(a, i), x, at, axis)
    assert_matches_reference("gather_nd", lambda x, i: x[i[:, 0], i[:, 1]], x, rows)
    assert_matches_reference("index_tensor", lambda x, i: x[tuple(i)], x, [rows[:, 0], -rows[:, 1]])
    assert_matches_reference(
        "scatter_elements", lambda x, i, u, a, _: x.scatter_add(a, i, u), x, at, y, axis, "add"
    )
    assert_matches_reference(
        "scatter_nd", lambda x, i, u, _: x.index_put(tuple(i.T), u, True), x, rows[:5], y[0], "add"
    )
    assert_matches_reference(
        "slice_scatter", lambda x, y, *_: x.slice_scatter(y, 1, 1, 5, 2), x, y[:, :2], 1, 5, 2, 1
    )
    assert_matches_reference(
        "bucketize", lambda x, b: torch.bucketize(x, b, right=down), x, np.sort(y[0, 0]), right=down
    )
    assert_matches_reference("sort", lambda x, a, d: x.sort(a, d)[0], x, axis, down)
    assert_matches_reference(
        "argsort", lambda x, a, d: x.argsort(dim=a, descending=d, stable=True), x, axis, down
    )
    distinct = rng.permutation(120).reshape(x.shape).astype(x.dtype)
    assert_matches_reference(
        "topk", lambda x, k, a, _, d: x.topk(k, a, d), distinct, 3, axis, "both", down
    )
    assert_matches_reference("cumsum", torch.cumsum, x, axis)
    assert_matches_reference("cumprod", torch.cumprod, x, axis)
    assert_matches_reference("collapse_sum_to", torch.Tensor.sum_to_size, x, [5, 1])
    assert_matches_reference("linear", f.linear, x, y[0], y[1, :, 0])
    assert_matches_reference("outer", torch.outer, x[0, 0], y[0, :, 0])
    assert_matches_reference(
        "einsum", lambda xs, text: torch.einsum(text, *xs), [x, y], "abc,adc->db"
    )
    assert_matches_reference("stack", torch.stack, [x, y], axis)
    assert_matches_reference("flip", lambda x, a: x.flip(a), x, axis)
    assert_matches_reference("tile", torch.tile, x, [2, 1, 3, 2][seed % 4 :])
    assert_matches_reference("repeat", torch.repeat_interleave, x, 3, axis)
    assert_matches_reference("tril", torch.tril, x, axis)
    assert_matches_reference("triu", torch.triu, x, axis)
    assert_matches_reference(
        "meshgrid", lambda xs, i: torch.meshgrid(*xs, indexing=i), [x[0, 0], y[0, :, 0]], "xy"
    )
    assert_matches_reference("nn.pixel_shuffle", f.pixel_shuffle, x, 2)
    assert_matches_reference("masked_fill", torch.masked_fill, x, y > 0, np.asarray(y[0, 0, 0]))
    assert_matches_reference("zeros_like", torch.zeros_like, x)
    assert_matches_reference("ones_like", torch.ones_like, x)
    assert_matches_reference("full_like", torch.full_like, x, np.asarray(y[0, 0, 0]))
    x = x.astype(float)
    assert_matches_reference("variance", lambda x, a: x.var(a, correction=0), x, axis)
    assert_matches_reference("std", lambda x, a: x.std(a, correction=0), x, axis)


def test_creation_and_quantisation_match_pytorch():
    assert_matches_reference("zeros", lambda shape, _: torch.zeros(shape), [2, 3], "float32")
    assert_matches_reference("ones", lambda shape, _: torch.ones(shape), [0, 3], "float32")
    assert_matches_reference("full", torch.full, [2, 3], np.array(1.5))
    assert_matches_reference("arange", torch.arange, 9, -2, -3)
    assert_matches_reference("arange", torch.arange, 0.5, 3, 0.75)
    assert_matches_reference("eye", torch.eye, 3, 5)
    assert_matches_reference(
        "one_hot", lambda i, *_: f.one_hot(i, 4), np.array([[0, 3], [2, 2]]), 1, 0, 4
    )
    x = make_tensor(np.random.default_rng(0), "f", [5, 3])
    scales, zeros = np.array([0.02, 0.5, 0.125]), np.array([3, -7, 0])

    def fake_quantize(x, scales, zeros):
        return torch.fake_quantize_per_channel_affine(
            x.float(), scales.float(), zeros.int(), 1, -128, 127
        )

    steps = OPERATORS["quantize"].function(x, scales, zeros)
    assert_matches_reference(
        "dequantize", lambda _, *a: fake_quantize(torch.tensor(x), *a), steps, scales, zeros
    )
