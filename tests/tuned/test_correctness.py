"""`tuned` must match the NumPy reference, on seeded random shapes and on edge cases."""

import os

import numpy as np
import pytest
import tvm
from support import make_case_toml
from support.shapes import FAMILIES, generate_case_toml
from tvm import relax

from tvmbench import tuned
from tvmbench.model.result import Status
from tvmbench.reference.operators import OPERATORS
from tvmbench.tuned.rewrites.winograd import compute_error_bound

# Set TVMBENCH_TEST_SEEDS higher for a longer search.
SEEDS = range(int(os.environ.get("TVMBENCH_TEST_SEEDS", 6)))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_random_shapes_match_reference(check, family, seed):
    text = generate_case_toml(family, seed)
    for result in check(text, "on" if seed % 3 else "off", "tuned", threads=(2,)):
        assert result.status in (Status.PASS, Status.SKIP), (text, result.findings, result.reason)


@pytest.mark.parametrize(
    "graph",
    [
        "reshape(nn.softmax(x), [-1])",
        "nn.softmax(reshape(reshape(x, [6, 4]), [4, 6]))",
        "nn.softmax(permute_dims(permute_dims(x)))",
        "squeeze(expand_dims(flatten(nn.softmax(x)), 0))",
        "y = nn.softmax(x)\nflatten(y), y",
    ],
)
@pytest.mark.parametrize("fusion", ["on", "off"])
def test_reshapes_add_no_kernel(check, graph, fusion):
    (result,) = check(make_case_toml(graph, "2, 3, 4"), fusion, "tuned")
    assert (result.status, result.metrics["kernels"]) == (Status.PASS, 1)


@pytest.mark.parametrize("shape", ["16, 7, 1000", "5, 3, 1031"])
def test_softmax_handles_partial_last_vector(check, shape):
    (result,) = check(make_case_toml("nn.softmax(x, axis=0)", shape), schedule="tuned")
    assert result.status is Status.PASS


def test_reshape_result_does_not_alias_argument(check):
    (result,) = check(make_case_toml("flatten(reshape(x, [5, 3]))"), schedule="tuned")
    assert [kernel.role for kernel in result.launches] == ["handover"]


@pytest.mark.parametrize(
    ("graph", "shape", "dtype"),
    [
        ("nn.softmax(x)", "n, 37", "float32"),
        ("nn.softmax(x)", "5, n", "float32"),
        ("flatten(nn.relu(nn.max_pool2d(x, 3, 2, 1)))", "n, 3, 9, 11", "float32"),
        ("nn.avg_pool2d(x, 3, 2, 1)", "1, 3, n, n", "float32"),
        ("nn.softmax(x)", "n, 37", "float16"),
        ("matmul(x, permute_dims(x))", "n, 37", "int64"),
        ("argmax(x, axis=0), sum(x, axis=1)", "n, 37", "int8"),
        ("split(exp(x), 2, axis=1)", "n, 38", "float64"),
    ],
)
@pytest.mark.parametrize("dynamic", [[], ["n"]])
def test_rules_handle_other_dtypes_and_symbolic_sizes(check, graph, shape, dtype, dynamic):
    text = make_case_toml(graph, shape, f"params = [{{ n = 6 }}]\ndynamic = {dynamic}", dtype)
    (result,) = check(text, schedule="tuned")
    assert (result.findings, result.reason) == ((), None)


def test_large_kernels_are_parallel_and_vectorised(check):
    stock, optimized = check(make_case_toml("nn.softmax(x)", "64, 512"), schedule="stock tuned")
    assert (stock.metrics["parallel_loops"], stock.metrics["vector_loops"]) == (0, 0)
    assert stock.metrics["geometry"] == ["serial"]
    assert optimized.metrics["geometry"] == ["16"]
    assert optimized.metrics["vector_loops"] >= 3
    assert [kernel.rule for kernel in optimized.launches] == ["micro_kernel"]


@pytest.mark.parametrize(
    ("shape", "weights", "layouts"),
    [
        ("1, 32, 61, 67", "48, 32, 3, 3", ""),
        ("2, 45, 70, 20", "3, 3, 20, 40", ", data_layout='NHWC', kernel_layout='HWIO'"),
    ],
)
def test_winograd_processes_large_image_in_bands(check, shape, weights, layouts):
    graph = f"nn.relu(nn.conv2d(x, w, padding=1{layouts}))"
    (result,) = check(
        make_case_toml(graph, shape, f"weights.w = 'float32[{weights}]'"), "on", "tuned", (2,)
    )
    assert result.status is Status.PASS
    assert [k.rule for k in result.launches if k.role == "compute"] == ["tile_transform"]


@pytest.mark.parametrize(("size", "m"), [(6, 2), (24, 4)])
def test_winograd_error_is_within_bound(size, m):
    """The bound is (terms + 16) * eps * growth * sum over channels of max |w| * max |x|."""
    rng, channels = np.random.default_rng(0), 32
    x, w = (
        rng.uniform(-1, 1, s).astype("float32")
        for s in ([1, channels, size, size], [16, channels, 3, 3])
    )
    data, builder = relax.Var("x", relax.TensorType(x.shape, "float32")), relax.BlockBuilder()
    with builder.function("main", [data]):
        with builder.dataflow():
            y = builder.emit_output(relax.op.nn.conv2d(data, relax.const(w), padding=1))
        builder.emit_func_output(y)
    with tuned.tuning({}) as choices:
        module = tuned.WinogradConv2d()(builder.get())
    assert next(iter(choices.values()))[0] == str(m)
    output = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"](
        tvm.runtime.tensor(x)
    )
    error = np.abs(
        output.numpy()
        - OPERATORS["nn.conv2d"].function(x.astype(float), w.astype(float), padding=1)
    ).max()
    assert 0 < error < (channels + 16) * 2**-24 * compute_error_bound(m) * channels


@pytest.mark.parametrize("name", ["nn.softmax", "nn.log_softmax"])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_handles_masks_large_scores_and_nan(check, name, axis):
    mask = ", ".join(["0", "-inf", "-1e9", "0", "3e4"][n * n % 7 % 5] for n in range(19 * 37 - 1))
    extra = f"inputs.mask = {{ type = 'float32[19, 37]', values = [{mask}, nan] }}"
    (result,) = check(
        make_case_toml(f"{name}(add(x, mask), {axis})", "19, 37", extra), "on", "tuned"
    )
    assert (result.findings, result.reason) == ((), None)


@pytest.mark.parametrize("step", ["tanh(add({}, x))", "sinh(atan({}))"])
def test_code_size_is_linear_in_chain_length(check, step):
    def get_code_size(length):
        lines = [f"h{n + 1} = {step.format(f'h{n}')}" for n in range(length)]
        graph = "\n".join(["h0 = tanh(x)", *lines, f"negative(h{length})"])
        (result,) = check(make_case_toml(graph, "256"), schedule="tuned")
        assert result.status is Status.PASS
        return result.metrics["code_size"]

    assert get_code_size(20) < 4 * get_code_size(10)


@pytest.mark.parametrize(
    ("graph", "shape"),
    [
        ("flip(repeat(x, 2, 0), 0)", "5, 5, 5"),
        ("flip(exp(repeat(x, 3, 0)), 0)", "5, 5, 5"),
        ("repeat(flip(x, 0), 2, 0)", "5, 5, 5"),
        ("tril(x)", "16, 17"),
        ("sum(tril(x), 1)", "70, 67"),
        ("nn.softmax(triu(x))", "70, 67"),
        ("triu(nn.pad(x, [0, 1, 0, 1, 1, 1]))", "1, 16, 8"),
        ("nn.pad(exp(nn.conv1d(x, x)), [0, 0, 0, 0, 0, 1])", "32, 7, 1"),
        ("min(add(max(x), x), 1, True)", "8, 16, 8, 16"),
    ],
)
def test_rules_handle_flip_triangles_padding_and_scalar_operands(check, graph, shape):
    (result,) = check(make_case_toml(graph, shape), schedule="tuned")
    assert (result.status, result.findings) == (Status.PASS, ())


def check_tuned(check, text, fusion="on"):
    """Assert that the case `text` passes under `tuned`, and return its first result."""
    results = check(text, fusion, "tuned", threads=(2,))
    assert {(r.findings, r.reason) for r in results if r.status is not Status.SKIP} == {((), None)}
    return results[0]


PRODUCT_SIZES = (1, 64), (5, 19), (23, 48), (199, 75), (700, 32)


@pytest.mark.parametrize(
    ("m", "n", "dynamic", "fusion"),
    [
        *((m, n, [], "on") for m, n in PRODUCT_SIZES),
        (1, 64, ["m", "n", "b"], "on"),
        (199, 75, ["m", "n", "b"], "on off"),
        *(pytest.param(m, n, ["m"], "on off", marks=pytest.mark.long) for m, n in PRODUCT_SIZES),
    ],
)
@pytest.mark.parametrize(
    ("graph", "rewrite"),
    [
        ("nn.gelu(add(matmul(x, w), x))", "packed_weights"),
        ("linear(permute_dims(x, [1, 0, 2]), w)", "packed_weights"),
        ("matmul(nn.softmax(matmul(x, permute_dims(y, [0, 2, 1]))), y)", "vector_exp"),
    ],
)
def test_matmul_handles_static_and_symbolic_sizes(check, graph, rewrite, m, n, dynamic, fusion):
    extra = f"""
    params = [{{ b = 2, m = {m}, n = {n} }}]
    dynamic = {[name for name in dynamic if name != "n" or ", y" in graph or "(y" in graph]}
    inputs.y = "float32[1, n, {n}]"
    weights.w = "float32[{n}, {n}]"
    """
    unused = "weights.w" if "(y" in graph else "inputs.y"
    extra = "\n".join(line for line in extra.splitlines() if unused not in line)
    result = check_tuned(check, make_case_toml(graph, f"b, m, {n}", extra), fusion)
    assert rewrite in result.metrics["rewrites"]


def test_matmul_handles_symbolic_sum_as_size(check):
    graph = "y = concat([x, x], 0)\nexp(matmul(y, permute_dims(y)))"
    text = make_case_toml(graph, "n, 5", "params = [{ n = 9 }]\ndynamic = ['n']")
    assert "panels" in check_tuned(check, text, "on off").metrics["rewrites"]


def test_matrix_vector_product_fuses_dequantization(check):
    graph = "linear(x, multiply(astype(q, 'float32'), s))"
    extra = "inputs.q = 'int8[96, 256]'\ninputs.s = 'float32[96, 1]'"
    result = check_tuned(check, make_case_toml(graph, "1, 256", extra))
    assert (result.metrics["kernels"], result.metrics["temp_bytes"] < 96 * 256) == (1, True)


@pytest.mark.parametrize(
    "name", ["erf", "tanh", "sigmoid", "nn.silu", "nn.gelu", "nn.gelu_tanh", "acos(tanh"]
)
def test_activations_match_reference_over_full_range(check, name):
    sizes = np.concatenate([np.linspace(0, 12, 397), np.logspace(-30, 30, 61)])
    values = ", ".join(map(str, [*sizes, *-sizes, "nan", "inf"]))
    extra = f"inputs.y = {{ type = 'float32[918]', values = [{values}] }}"
    graph = f"x, {name}(y{')' * (name.count('(') + 1)}"
    result = check_tuned(check, make_case_toml(graph, "1", extra))
    assert "vector_activations" in result.metrics["rewrites"]


@pytest.mark.parametrize("dynamic", [[], ["n"]])
@pytest.mark.parametrize("shape", ["n, 3, 75", "n, 1", "4, n"])
def test_layer_norm_handles_large_mean(check, shape, dynamic):
    size = shape.rpartition(" ")[2]
    extra = f"params = [{{ n = 21 }}]\ndynamic = {dynamic}\ninputs.g = 'float32[{size}]'"
    graph = "nn.layer_norm(add(x, const(100, 'float32')), g, g, axes=[-1])"
    assert (
        "layer_norm" in check_tuned(check, make_case_toml(graph, shape, extra)).metrics["rewrites"]
    )


@pytest.mark.parametrize(
    ("graph", "weights"),
    [
        ("matmul(x, w)", "19, 21"),
        ("nn.conv2d(x, w, padding=2, groups=8)", "8, 1, 5, 5"),
        ("nn.conv2d(nn.conv2d(x, w, strides=2, padding=1), w, strides=2, padding=1)", "8, 8, 3, 3"),
        ("nn.layer_norm(x, w, w, axes=[-1]), nn.avg_pool2d(x, 3, 2), mean(x, [2, 3])", "19"),
    ],
)
def test_non_finite_values_affect_only_dependent_outputs(check, graph, weights):
    values = ["0.5"] * (8 * 11 * 19)
    values[3], values[700], values[-1] = "nan", "inf", "-inf"
    text = f"""
    [it]
    inputs.x = {{ type = "float32[1, 8, 11, 19]", values = [{", ".join(values)}] }}
    weights.w = {{ type = "float32[{weights}]", range = [0.5, 1] }}
    graph = "{graph}"
    """
    check_tuned(check, text, "on off")


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("size", "outputs", "window", "attributes"),
    [
        ("7, 7", 48, "1, 1", ""),
        ("13, 29", 24, "1, 1", ""),
        ("9, 5", 19, "1, 1", "strides=2,"),
        ("11, 53", 96, "3, 2", "strides=[1, 2], padding=[1, 0, 2, 1], dilation=[2, 1],"),
        ("6, 10", 32, "3, 1", "groups=2,"),
    ],
)
def test_chained_deep_convolution_uses_micro_kernel(
    check, layout, size, outputs, window, attributes
):
    graph = f"""
    expanded = nn.conv2d(x, u, data_layout="{layout}")
    nn.silu(nn.conv2d(expanded, w, {attributes} data_layout="{layout}"))
    """.replace("    ", "")
    inputs = 32 if "groups" in attributes else 64
    extra = (
        f"weights = {{ u = 'float32[64, 3, 1, 1]', w = 'float32[{outputs}, {inputs}, {window}]' }}"
    )
    shape = f"2, 3, {size}" if layout == "NCHW" else f"2, {size}, 3"
    result = check_tuned(check, make_case_toml(graph, shape, extra))
    assert [k.rule for k in result.launches if "conv2d" in k.name][1] == "micro_kernel"


@pytest.mark.parametrize(
    "graph",
    [
        "t = tanh(x)\nmultiply(t, t)",
        "s = sigmoid(x)\nmultiply(s, subtract(const(1, 'float32'), s))",
        "square(nn.gelu(x))",
        "add(tanh(x), tanh(negative(x)))",
        "multiply(x, sigmoid(add(x, x)))",
        "nn.softmax(erf(x)), sum(nn.silu(x), 1)",
    ],
)
def test_inlining_handles_activation_with_two_uses(check, graph):
    check_tuned(check, make_case_toml(graph, "8, 75"), "on off")


def test_symbolic_size_lowers_parallel_threshold(check):
    def count_parallel_loops(dynamic):
        text = make_case_toml(
            "add(x, x)", "n, 768", f"params = [{{ n = 64 }}]\ndynamic = {dynamic}"
        )
        return check_tuned(check, text).metrics["parallel_loops"]

    assert (count_parallel_loops([]), count_parallel_loops(["n"])) == (0, 1)


def test_matmul_keeps_transpose_from_previous_dataflow_block():
    x, builder = relax.Var("x", relax.TensorType([32, 32], "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            transposed = builder.emit_output(relax.op.permute_dims(relax.op.nn.relu(x)))
        builder.emit_func_output(relax.op.matmul(x, transposed))
    assert relax.analysis.check_well_formed(tuned.PackMatmul()(builder.get()))
