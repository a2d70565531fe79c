"""`ExpectedOutputs` accepts rounding errors, and rejects larger errors."""

import numpy as np
import pytest
from support import make_case_toml

from tvmbench.case.load import load_file
from tvmbench.reference.data import make_data
from tvmbench.reference.evaluate import evaluate, make_graph_reference, make_output_reference
from tvmbench.reference.tolerance import ExpectedOutputs, Undecidable


@pytest.fixture
def make_expected(case_file):
    def make(text):
        (case,) = load_file(case_file(text))
        data = {tensor.name: make_data(tensor) for tensor in case.inputs + case.weights}
        return ExpectedOutputs(make_graph_reference(case, data), data), evaluate(case, data)[0]

    return make


@pytest.mark.parametrize(
    ("text", "precision"),
    [
        (make_case_toml("nn.softmax(x)", "3, 50000"), 1e-3),
        (make_case_toml("nn.softmax(multiply(x, const(10, 'float32')))", "40, 128"), 1e-3),
        (make_case_toml("exp(x)"), 1e-5),
        (make_case_toml("permute_dims(x)"), 2e-7),
        (make_case_toml("nn.softmax(x)", "4, 4096", dtype="float16"), 0.2),
    ],
)
def test_compare_detects_error_in_smallest_element(make_expected, text, precision):
    expected, correct = make_expected(text)
    assert expected.compare([correct]) is None
    assert expected.compare([correct * 0])
    assert expected.compare([correct * 2])
    visible = np.where(abs(correct) > 100 * np.finfo(correct.dtype).tiny / 10, abs(correct), np.inf)
    correct.flat[visible.argmin()] *= 1 + precision
    assert expected.compare([correct]).message.startswith("1 of")


def test_compare_checks_shape_dtype_and_output_count(make_expected):
    expected, correct = make_expected(make_case_toml("exp(x)"))
    assert (
        "float32[3, 5], but is float32[5, 3]" in expected.compare([correct.reshape(5, 3)]).message
    )
    assert "but is float64[3, 5]" in expected.compare([correct.astype(float)]).message
    assert expected.compare([correct, correct]).message == "expected 1 outputs, found 2"


def test_compare_requires_matching_nan_and_infinity(make_expected):
    text = '[it]\ninputs.x = {type = "float32[3]", values = [nan, inf, 1]}\ngraph = "nn.relu(x)"'
    expected, correct = make_expected(text)
    assert expected.compare([correct]) is None
    for incorrect in ([0, np.inf, 1], [np.nan, 3e38, 1], [np.nan, np.inf, np.nan]):
        assert expected.compare([np.float32(incorrect)])


def test_compare_wraps_integers_exactly(make_expected):
    text = '[it]\ninputs.x = {type = "int8[2]", values = [100, 100]}\ngraph = "sum(x)"'
    expected, correct = make_expected(text)
    assert correct == -56
    assert expected.compare([correct]) is None
    assert expected.compare([np.array(-55, "int8")])


def test_compare_accepts_both_sides_of_near_tie(make_expected):
    text = '[it]\ninputs.x = {type = "float32[3]", values = [1, 11, 12]}\ngraph = "argmax(tanh(x))"'
    expected, _ = make_expected(text)
    assert [expected.compare([np.array(index)]) is None for index in range(3)] == [
        False,
        True,
        True,
    ]


def test_compare_raises_when_noise_dominates(make_expected):
    graph = "big = const(1e9, 'float32')\nsubtract(add(x, big), big)"
    expected, correct = make_expected(make_case_toml(graph))
    with pytest.raises(Undecidable):
        expected.compare([correct])


@pytest.mark.parametrize(
    "text",
    [
        make_case_toml("sum(x)", "100000"),
        make_case_toml("mean(exp(x), axis=1)", "3, 40000"),
        make_case_toml("nn.gelu(multiply(x, const(3, 'float32')))", "5000"),
        make_case_toml("tanh(multiply(x, const(1e-3, 'float32')))", "5000"),
        make_case_toml("log(abs(matmul(x, permute_dims(x))))", "300, 200"),
        make_case_toml(
            "nn.layer_norm(where(greater(mean(x, 2, True), x), x, mean(x, 0, True)), g, g, 0)",
            "9, 3, 1",
            "weights.g = 'float32[9]'",
        ),
        make_case_toml("floor(matmul(x, permute_dims(x)))", "500, 300"),
        make_case_toml("subtract(multiply(x, x), abs(x))", "100000"),
        make_case_toml("argmax(tanh(multiply(x, const(9, 'float32'))), axis=1)", "50, 20"),
        make_case_toml("matmul(x, permute_dims(x))", "9, 64", dtype="float16"),
        make_case_toml(
            "nn.log_softmax(multiply(x, const(30, 'float64')))", "9, 64", dtype="float64"
        ),
    ],
)
def test_correct_program_passes_in_every_variant(check, text):
    results = check(text, "on off", "stock tuned")
    assert [(r.findings, r.reason) for r in results] == [((), None)] * 4


def test_saturated_float16_softmax_fails_values(check):
    text = '[it]\ninputs.x = {type = "float16[1, 4096]", range = [0, 0]}\ngraph = "nn.softmax(x)"'
    assert check(text)[0].failed == ("values",)


def test_finding_counts_mismatches_in_every_output():
    correct = np.arange(1, 9, dtype="float32")
    expected = ExpectedOutputs(lambda _: [correct, correct], {})
    finding = expected.compare([np.where(correct == 3, 4, correct), correct + 100])
    assert (finding.mismatch_counts, finding.max_error) == ((1, 8), 100)


def test_zeros_do_not_widen_relative_tolerance_of_opaque_reference():
    correct = np.maximum(np.random.default_rng(0).normal(size=2000) - 0.2, 0).astype("float32")
    expected = ExpectedOutputs(make_output_reference([correct]), {})
    assert expected.compare([correct + np.float32(1e-6)]) is None
    assert expected.compare([correct * 1.001]).check == "values"
