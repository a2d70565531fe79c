"""Rounding errors pass, and faults of a similar magnitude fail."""

import numpy as np
import pytest
from support import make_case_toml

from tvmbench.case.load import load_file
from tvmbench.model.result import Status
from tvmbench.reference.case_data import make_case_data
from tvmbench.reference.evaluate import make_graph_reference
from tvmbench.reference.perturbation import ToleranceFlags
from tvmbench.reference.tolerance import ExpectedOutputs

MASK = make_case_toml(
    "greater(nn.conv2d(nn.relu(subtract(x, const(3.0, 'float32'))), w, padding=1), "
    "const(0.0, 'float32'))",
    "1, 16, 28, 28",
    "weights.w = 'float32[16, 16, 3, 3]'",
)


def make_constant_case(graph, shape, value=0.1, extra=""):
    data = f"{{ type = 'float32[{shape}]', range = [{value}, {value}] }}"
    return f"[it]\ninputs.x = {data}\ngraph = '{graph}'\n{extra}\n"


def make_scale_pass(operator, factor):
    return f"passes = [\"Scale('{operator}', {factor})\"]"


@pytest.fixture
def make_expected(case_file):
    def make(text, flags=ToleranceFlags.NONE):
        (case,) = load_file(case_file(text))
        reference = make_graph_reference(case, data := make_case_data(case))
        return ExpectedOutputs(reference, data, flags=flags), reference(None)[0]

    return make


@pytest.mark.parametrize(
    "text",
    [
        make_case_toml(
            "mean(square(subtract(x, y)))", "4, 1000000", "inputs.y = 'float32[4, 1000000]'"
        ),
        make_constant_case("sum(x)", "1000000"),
        make_constant_case("matmul(x, permute_dims(x))", "2, 500000"),
        make_constant_case("nn.adaptive_avg_pool2d(x, 1)", "1, 2, 700, 700"),
        make_constant_case(
            "nn.layer_norm(x, g, b, axes=[-1])",
            "4, 768",
            0.7,
            "weights = { g = 'float32[768]', b = 'float32[768]' }",
        ),
        make_constant_case("variance(x, 1)", "1, 122512", 1.16),
        make_constant_case("std(x, 1)", "2, 3000", 0.37),
        MASK,
    ],
    ids=["mse", "sum", "dot", "pool", "constant_row", "variance", "std", "mask_after_winograd"],
)
def test_rounding_error_passes_values(check, text):
    results = check(text, schedule="stock tuned")
    assert [(r.status, r.findings, r.reason) for r in results] == [(Status.PASS, (), None)] * 2


@pytest.mark.parametrize("factor", [0.995, 1.005, 1.02])
def test_scaled_long_sum_fails_values(check, factor):
    (result,) = check(make_constant_case("sum(x)", "1000000", extra=make_scale_pass("sum", factor)))
    assert result.failed == ("values",)


@pytest.mark.long
def test_saturated_float32_sum_fails_values(check):
    (result,) = check(make_constant_case("sum(x)", "20000000", 1))
    assert "found 1.6777216e+07" in result.findings[0].evidence[0]


def test_winograd_flag_tolerates_noise_in_zero_windows(make_expected):
    (direct, correct), (winograd, _) = (
        make_expected(MASK),
        make_expected(MASK, ToleranceFlags.WINOGRAD),
    )
    noisy = correct.copy()
    noisy[0, :, ~correct.any((0, 1))] = True
    assert direct.compare([noisy])
    assert winograd.compare([noisy]) is None
    assert winograd.compare([np.zeros_like(correct)])


def test_fast_math_flag_tolerates_approximate_tanh(make_expected):
    text = make_case_toml("tanh(x)", "1000")
    (exact, correct), (fast, _) = make_expected(text), make_expected(text, ToleranceFlags.FAST_MATH)
    assert exact.compare([correct * np.float32(1 + 2**-11)])
    assert fast.compare([correct * np.float32(1 + 2**-11)]) is None
    assert fast.compare([correct * np.float32(1.01)])


@pytest.mark.parametrize(("rows", "depth"), [(4, 16), (32, 256), (16, 4096)])
def test_float16_bias_fails_values(check, rows, depth):
    weights = f"weights.w = 'float16[{depth}, 24]'\n"
    text = make_case_toml("matmul(x, w)", f"{rows}, {depth}", weights, "float16")
    assert check(text)[0].status is Status.PASS
    for factor in (1.04, 0.97):
        (result,) = check(text + make_scale_pass("matmul", factor))
        assert result.failed == ("values",)
