"""Default data is within each operator's domain, and a non-finite reference is an error."""

import numpy as np
import pytest
from support import make_case_toml

from tvmbench.case.load import load_file
from tvmbench.model.result import Status
from tvmbench.reference.case_data import choose_distributions, make_case_data
from tvmbench.reference.evaluate import evaluate

NORM = """
inputs.x = "float32[1, 8, 8, 8]"
weights = { g = "float32[8]", b = "float32[8]", mean = "float32[8]", var = "float32[8]", w = "float32[8, 8, 3, 3]" }
"""  # noqa: E501
BATCH_NORM = "nn.batch_norm({}, g, b, mean, var, axis=1, training=False)[0]"
FAULTY_NEGATIVE = "passes = [\"Scale('negative', -1)\"]"


@pytest.mark.parametrize(
    ("graph", "y"),
    [
        *((f"{name}(y)", "float32[40]") for name in "log sqrt rsqrt asin acos atanh acosh".split()),  # noqa: SIM905
        ("log(matmul(x, y))", "float32[7, 9]"),
        ("log(negative(y))", "float32[40]"),
        ("sqrt(subtract(x, y))", "float32[6, 7]"),
        ("log(subtract(const(1, 'float32'), y))", "float32[40]"),
        ("log(log(y))", "float32[40]"),
        ("power(y, x)", "float32[6, 7]"),
        ("divide(x, nn.relu(y))", "float32[6, 7]"),
        ("floor_divide(y, flip(y, 0))", "int8[4000]"),
        ("left_shift(y, y)", "int32[40]"),
        ("astype(y, 'uint8')", "float32[400]"),
        ("take(x, y, 1)", "int64[30]"),
        ("take(x, reshape(y, [5, 6]), 0)", "int32[30]"),
        ("gather_elements(x, y, 1)", "int64[6, 3]"),
        ("gather_nd(x, y)", "int64[9, 2]"),
        ("index_tensor(x, [y, y])", "int64[9]"),
        ("scatter_elements(x, y, x, 1)", "int64[6, 7]"),
        ("scatter_nd(x, y, x)", "int64[6, 1]"),
        ("nn.nll_loss(x, y)", "int64[6]"),
        ("bucketize(x, y)", "float32[9]"),
    ],
)
def test_default_data_is_within_operator_domain(case_file, graph, y):
    (case,) = load_file(case_file(make_case_toml(graph, "6, 7", f"inputs.y = '{y}'")))
    (output,) = evaluate(case, make_case_data(case))
    assert "y" in choose_distributions(case)
    assert np.isfinite(output).all()
    assert output.size == 1 or len(np.unique(output)) > 1


@pytest.mark.parametrize("graph", ["sqrt(square(x))", "log(nn.softmax(x))", "divide(x, exp(x))"])
def test_default_distribution_is_used_when_valid(case_file, graph):
    (case,) = load_file(case_file(make_case_toml(graph)))
    assert make_case_data(case)["x"].min() < 0


def test_divisor_data_has_both_signs(case_file):
    (case,) = load_file(case_file(make_case_toml("floor_mod(x, x)", "4000", dtype="int32")))
    assert set(np.sign(make_case_data(case)["x"])) == {-1, 1}


@pytest.mark.parametrize(
    "text",
    [
        f"[it]{NORM}graph = 'negative(nn.conv2d({BATCH_NORM.format('x')}, w))'\n",
        make_case_toml("negative(mean(log(x), axis=1))", "16, 100"),
    ],
)
def test_faulty_operator_after_restricted_operator_fails_values(check, text):
    assert check(text)[0].status is Status.PASS
    assert check(text + FAULTY_NEGATIVE)[0].failed == ("values",)


def test_batch_norm_with_relu_passes_under_every_schedule(check):
    text = f"[it]{NORM}graph = 'nn.relu({BATCH_NORM.format('nn.conv2d(x, w)')})'"
    assert {result.status for result in check(text, schedule="stock dlight tuned")} == {Status.PASS}


@pytest.mark.parametrize(
    ("graph", "data"),
    [
        ("negative(log(x))", "{ type = 'float32[9]', range = [-2, -1] }"),
        ("exp(x)", "{ type = 'float32[9]', range = [100, 200] }"),
        ("exp(x), sqrt(negative(exp(x)))", "'float32[9]'"),
    ],
)
def test_non_finite_reference_output_is_error(check, graph, data):
    (result,) = check(f"[it]\ninputs.x = {data}\ngraph = '{graph}'")
    assert result.status is Status.ERROR
    assert "is NaN or infinite, so wrong values would pass; give x a range" in result.reason


def test_nan_from_explicit_values_is_checked(check):
    (result,) = check("[it]\ninputs.x = { type = 'float32[1]', values = [-1] }\ngraph = 'sqrt(x)'")
    assert result.status is Status.PASS
