"""`reduce` writes every file that its case and its script need into the output directory."""

import numpy as np
import onnx
from authoring.test_script_references import check_case

from tvmbench.authoring.reduce import failure_reducer
from tvmbench.case.load import load_file
from tvmbench.model.result import Finding

KERNEL = """
from tvm import te

def build(n):
    x = te.placeholder((n,), name="x")
    return te.create_prim_func([x, te.compute((n,), lambda i: x[i] + 1.0)])

def reference(x):
    return x + 2
"""


def test_external_data_keeps_its_subdirectory(worker, tmp_path):
    model = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["": 17]>
    net (float[2, 4] x) => (float[2, 4] y, float[2, 4] z) { y = Neg(x) z = Sigmoid(w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((2, 4), "f"), "w"))
    (tmp_path / "weights").mkdir()
    options = {"location": "weights/data.bin", "size_threshold": 0}
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, **options)
    (file := tmp_path / "case.toml").write_text(
        "[it]\nmodel = 'net.onnx'\ninputs.x = 'float32[2, 4]'"
    )
    (case,), output = load_file(file), tmp_path / "out/reduced.toml"
    reduced = failure_reducer.Reduction(
        case, check_case(worker, case), Finding("values", "differs")
    )
    failure_reducer.write_reduction(worker, reduced, output, "", None)
    assert "values" in check_case(worker, *load_file(output)).checked
    assert (output.parent / "weights/data.bin").read_bytes() == np.ones(8, "f").tobytes()


def test_module_without_graph_form_gets_script_and_report(worker, tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    (file := tmp_path / "case.toml").write_text(
        "[it]\nparams = [{n = 4}]\ninputs.x = 'float32[n]'\n"
        "module = 'kernel.py:build'\nreference = 'kernel.py:reference'"
    )
    (case,), output = load_file(file), tmp_path / "out/reduced.toml"
    result = check_case(worker, case)
    reduced = failure_reducer.reduce_failure(worker, case, result, *result.findings)
    script_shows_failure = failure_reducer.write_reduction(worker, reduced, output, "", None)
    assert script_shows_failure
    (case,) = load_file(output)
    assert (case.module, case.params["n"]) == (f"{output.parent}/kernel.py:build", 4)
    assert "differ from kernel.py:reference" in output.with_suffix(".md").read_text()
