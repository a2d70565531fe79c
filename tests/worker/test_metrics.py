import pytest
from support import make_case_toml

from tvmbench.model.result import CUDA_METRICS, METRICS, Status


def get_kernel_counts(result):
    assert not set(result.failed) - {"copy_kernels"}, result
    return tuple(result.metrics[name] for name in ("kernels", "copy_kernels", "layout_kernels"))


@pytest.mark.parametrize(
    ("graph", "fusion", "expected"),
    [
        ("reshape(nn.softmax(x), [-1])", "on", (2, 1, 0)),
        ("nn.softmax(reshape(x, [-1]))", "on", (1, 0, 0)),
        # A copy from an argument directly to a result is unavoidable, and is not counted.
        ("reshape(x, [-1])", "on", (1, 0, 0)),
        ("permute_dims(nn.softmax(x), [2, 1, 0])", "on", (2, 0, 1)),
        # Moving an axis of size 1 changes nothing in memory.
        ("permute_dims(nn.softmax(x), [1, 0, 2])", "on", (2, 1, 0)),
        ("nn.softmax(permute_dims(permute_dims(x)))", "on", (2, 1, 0)),
        ("nn.softmax(permute_dims(permute_dims(x)))", "off", (3, 0, 2)),
        ("nn.pad(x, [0, 0, 0, 0, 1, 2])", "on", (1, 0, 1)),
        ("nn.pad(nn.softmax(x), [0, 0, 0, 0, 0, 0])", "off", (2, 1, 0)),
        ("concat([x, x], axis=2)", "on", (1, 0, 1)),
        ("strided_slice(x, [2], [1], [4])", "on", (1, 0, 1)),
        ("split(x, 2, axis=2)", "on", (1, 0, 1)),
        ("astype(x, 'int32')", "on", (1, 0, 0)),
        ("astype(greater(x, exp(x)), 'int8')", "off", (3, 0, 0)),
        ("negative(exp(x))", "on", (1, 0, 0)),
        ("negative(exp(x))", "off", (2, 0, 0)),
        ("negative(exp(x))", "plain", (2, 0, 0)),
        ("x", "on", (0, 0, 0)),
    ],
)
def test_kernels_are_classified_as_compute_copy_or_layout(check, graph, fusion, expected):
    (result,) = check(make_case_toml(graph, "3, 1, 5"), fusion)
    assert get_kernel_counts(result) == expected


def test_kernel_count_includes_repeated_launches(check):
    (result,) = check(make_case_toml("nn.softmax(nn.softmax(x))"))
    assert result.metrics["kernels"] == 2
    assert len({kernel.name for kernel in result.launches}) == 1


def test_traffic_and_arithmetic_are_exact(check):
    text = make_case_toml("nn.relu(matmul(x, w))", "3, 5", "weights.w = 'float32[5, 7]'")
    fused, unfused = (result.metrics for result in check(text, "on off"))
    assert fused.keys() == METRICS.keys() - set(CUDA_METRICS)
    assert (fused["bytes_read"], fused["bytes_written"]) == (4 * (15 + 35), 4 * 21)
    assert (unfused["bytes_read"], unfused["bytes_written"]) == (4 * (15 + 35 + 21), 4 * 42)
    assert unfused["temp_bytes"] == 4 * 21
    assert fused["arithmetic_ops"] == unfused["arithmetic_ops"] == 2 * 3 * 5 * 7 + 21


def test_dynamic_sizes_are_compiled_as_symbols_and_counted_as_values(check):
    extra = "params = [{ n = 2 }, { n = 9 }]\ndynamic = ['n']\nexpect = [{ copy_kernels = 1 }]"
    small, large = check(make_case_toml("reshape(nn.softmax(x), [n * 5])", "n, 5", extra))
    assert small.status is large.status is Status.PASS
    assert small.metrics["code_hash"] == large.metrics["code_hash"]
    assert (small.metrics["bytes_written"], large.metrics["bytes_written"]) == (80, 360)


def test_code_hash_depends_on_constants_but_not_names(check):
    graphs = {
        "a": "nn.leakyrelu(x, 0.1)",
        "b": "y = nn.leakyrelu(x, 0.1)\ny",
        "c": "nn.leakyrelu(x, 0.2)",
    }
    results = check("".join(make_case_toml(graph, name=name) for name, graph in graphs.items()))
    a, b, c = (result.metrics["code_hash"] for result in results)
    assert a == b != c
    assert results[0].metrics["code_size"] > 5


def test_constant_kernels_counts_unfolded_weight_transform(check):
    extra = "weights.w = 'float32[5, 6, 3, 3]'\nexpect = [{ constant_kernels = 0 }]"
    graph = "nn.conv2d(x, permute_dims(w, [1, 0, 2, 3]))"
    folded, unfolded = check(make_case_toml(graph, "1, 5, 6, 8", extra), "on plain")
    assert "constant_kernels" not in folded.failed
    assert "constant_kernels" in unfolded.failed


@pytest.mark.parametrize(
    "graph",
    [
        "nn.adaptive_avg_pool2d(x, [3, 4])",
        "nn.pad(x, [0, 0, 0, 0, 2, 1, 1, 3], 'reflect')",
        "nn.max_pool2d(x, 3, 2, 1, ceil_mode=True)",
    ],
)
def test_bounds_check_accepts_nonaffine_indices(check, graph):
    (result,) = check(make_case_toml(graph, "1, 2, 7, 10"))
    assert (result.status, result.checked[:4]) == ("pass", ("compile", "bounds", "run", "values"))


def test_bounds_check_detects_out_of_bounds_reflect_pad(check):
    (result,) = check(make_case_toml("nn.pad(x, [1, 1, 0, 0], 'reflect')", "1, 5"))
    assert "bounds" in result.failed


def test_case_config_is_applied_to_passes(check):
    text = make_case_toml("exp(negative(abs(x)))", extra="config.'relax.FuseOps.max_depth' = 1")
    assert check(text)[0].metrics["kernels"] == 3


def test_workspace_allocations_are_counted_per_iteration(check):
    (result,) = check(make_case_toml("nn.softmax(x)", "16, 1024"), schedule="dlight")
    assert result.runtime_calls["TVMBackendAllocWorkspace"] >= 16
    assert result.runtime_calls["TVMBackendParallelLaunch"] == 1
