"""Models that amplify rounding errors, and the case key `tolerance`."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import helper
from support import make_case_toml

from tvmbench.case.load import load_file
from tvmbench.checking.oracle import Oracle
from tvmbench.checking.recorded_runs import record_outputs
from tvmbench.model.errors import UsageError
from tvmbench.model.tensor_files import save_array
from tvmbench.model.variant import select_variants
from tvmbench.reference.perturbation import ToleranceFlags
from tvmbench.reference.tolerance import Unverified

(STOCK,) = select_variants(fusion=["on"], schedule=["stock"], threads=[1])
SHAPE = 256, 128
RNG = np.random.default_rng(0)
WEIGHTS = {
    "w": RNG.standard_normal((128, 128), np.float32) / 8,
    "gain": np.float32(30),
}
LAYERS = {
    # A last-bit difference flips a few of the quantised values, and the next layer spreads them.
    "quantised": [
        ("MatMul", "{x} w", "{y}_product"),
        ("Tanh", "{y}_product", "{y}_activation"),
        ("DynamicQuantizeLinear", "{y}_activation", "{y}_q {y}_scale {y}_zero"),
        ("DequantizeLinear", "{y}_q {y}_scale {y}_zero", "{y}"),
    ],
    "chaotic": [("Mul", "{x} gain", "{y}_product"), ("Sin", "{y}_product", "{y}")],
}


@pytest.fixture
def load_model(case_file, tmp_path):
    def load(kind, layer_count, extra=""):
        nodes = [
            helper.make_node(op, *(s.format(x=f"t{n}", y=f"t{n + 1}").split() for s in names))
            for n in range(layer_count)
            for op, *names in LAYERS[kind]
        ]
        x, y = (helper.make_tensor_value_info(f"t{n}", 1, SHAPE) for n in (0, layer_count))
        weights = [onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in WEIGHTS.items()]
        graph, opset = (
            helper.make_graph(nodes, kind, [x], [y], weights),
            helper.make_opsetid("", 17),
        )
        model = helper.make_model(graph, ir_version=9, opset_imports=[opset])
        onnx.save(model, tmp_path / "model.onnx")
        text = f"[it]\ninputs.x = 'float32{list(SHAPE)}'\nmodel = 'model.onnx'\n{extra}"
        return load_file(case_file(text))[0]

    return load


@contextlib.contextmanager
def open_check(worker, case, tmp_path):
    """Yield the output of the case's build, and a function that checks an output."""
    (output,) = record_outputs(worker, case, STOCK)
    with contextlib.closing(Oracle(case, worker)) as oracle:

        def check_output(array, built_by=(worker, STOCK)):
            files = [save_array(tmp_path / "output", array)]
            return oracle.compare_outputs(files, ToleranceFlags.NONE, built_by)

        yield output, check_output


@pytest.mark.parametrize(("kind", "layer_count"), [("quantised", 4), ("chaotic", 4)])
def test_chaotic_model_passes_only_if_layered_build_matches(
    worker, load_model, tmp_path, kind, layer_count
):
    with open_check(worker, load_model(kind, layer_count), tmp_path) as (output, check_output):
        assert "differ from ONNX Runtime" in check_output(output, built_by=None).message
        assert check_output(output) is None
        with pytest.raises(Unverified, match="each layer matches, but"):
            check_output(output * np.float32(1.001))
        assert "differ from ONNX Runtime" in check_output(-output).message


def test_layer_check_detects_fault_below_model_noise(worker, load_model, tmp_path):
    case = load_model("quantised", 4, "passes = 'Scale(\"tanh\", 1.001)'")
    with open_check(worker, case, tmp_path) as (output, check_output):
        evidence = check_output(output).evidence
    assert evidence[0].startswith("layer by layer, ")
    assert evidence[1].startswith("the tensor 't1_activation'")


@pytest.mark.parametrize(
    ("tolerance", "factor", "failed"),
    [
        ("rtol = 1e-2, atol = 1e-3", 1.005, ()),
        ("rtol = 1e-2, atol = 1e-3", 1.02, ("values",)),
        ("atol = 1e-12", 1.0, ("values",)),
    ],
)
def test_tolerance_key_replaces_calibrated_tolerance(check, tolerance, factor, failed):
    extra = f"tolerance = {{ {tolerance} }}\npasses = 'Scale(\"tanh\", {factor})'"
    (result,) = check(make_case_toml("tanh(x)", extra=extra))
    assert ("values" in result.checked, result.failed) == (True, failed)
    assert all(finding.evidence[-1].startswith("tolerance: ") for finding in result.findings)


def test_tolerance_key_keeps_digest(case_file):
    texts = (make_case_toml("exp(x)", extra=extra) for extra in ("", "tolerance = { rtol = 1 }"))
    assert len({load_file(case_file(text))[0].compute_digest() for text in texts}) == 1


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("{ rtol = -1 }", "'tolerance.rtol' should be greater than or equal to 0"),
        ("{ atol = inf }", "'tolerance.atol' should be a finite number"),
        ("{ atol = '1' }", "'tolerance.atol' should be a valid number"),
        ("{ rtl = 1 }", "did you mean 'rtol'"),
        ("{}", "needs 'rtol', 'atol' or both"),
        ("0.01", "'tolerance' should be a table"),
    ],
)
def test_invalid_tolerance_is_rejected_with_its_line(case_file, value, message):
    with pytest.raises(UsageError, match=rf"mine.toml:4: .*{message}"):
        load_file(case_file(make_case_toml("exp(x)", extra=f"tolerance = {value}")))
