"""`import --run` finds programs in child processes and test classes, and replays old events."""

import numpy as np
import pytest
from authoring.test_script_references import EXP, check_case, import_script

from tvmbench.case.load import load_file
from tvmbench.reference.data import make_data

ATAN = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

def compile_atan():
    x, builder = relax.Var("x", relax.TensorType((3, 5), "float16")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(relax.op.atan(x)))
    tvm.compile(builder.get(), target="llvm").jit()
"""
TEST_CLASS = """
class TestReorder:
    @I.ir_module
    class Before:
        @R.function
        def main(rows: R.Tensor((5, 5), "float32"), pool: R.Tensor((5,), "float32")):
            selected = R.take(pool, R.const([4, 4, 0, 2, 1], "int64"), axis=0)
            product = R.matmul(rows, selected)
            return product

    def test_unchanged(self):
        after = relax.transform.ReorderTakeAfterMatmul()(self.Before)
        tvm.ir.assert_structural_equal(after, self.Before)
"""
TE_DTYPE = """
length = te.var("length")
signal = te.placeholder((length,), dtype="float32", name="signal")
squared = te.compute((length,), lambda i: signal[i] * signal[i], name="squared")
kernel = tvm.build(te.create_prim_func([signal, squared]), target="llvm")
argument = tvm.nd.array(np.linspace(0, 1, 300).astype(signal.dtype))
kernel(argument, tvm.nd.array(np.zeros(300, dtype=squared.dtype)))
"""


@pytest.mark.parametrize(
    "launch",
    [
        "child = multiprocessing.Process(target=compile_atan)\nchild.start()\nchild.join(60)",
        "ProcessPoolExecutor(1).submit(compile_atan).result()",
    ],
)
def test_program_in_child_process_is_imported(worker, tmp_path, launch):
    imported, (case,) = import_script(worker, ATAN + launch, tmp_path)
    (finding,) = check_case(worker, case).findings
    assert (imported.faults, finding.check, "atan" in finding.message) == ([], "compile", True)


def test_method_of_test_class_is_run(worker, tmp_path):
    imported, (case,) = import_script(worker, TEST_CLASS, tmp_path)
    assert [call.op for call in case.passes] == ["ReorderTakeAfterMatmul"]
    assert "fails `values`" in imported.case_failure


def test_te_dtype_is_accepted_by_numpy(worker, tmp_path):
    imported, (case,) = import_script(worker, TE_DTYPE, tmp_path)
    assert (imported.faults, case.params["length"]) == ([], 300)
    np.testing.assert_array_equal(make_data(case.inputs[0]), np.linspace(0, 1, 300, dtype="f"))


def test_case_from_earlier_release_is_replayed(worker, tmp_path):
    code = EXP + "tvm.compile(relax.transform.Normalize()(Module))"
    event = code.count("\n") + 1, 1
    (tmp_path / "old_code.py").write_text(code)
    (tmp_path / "old_functions.py").write_text(
        "from pathlib import Path\nfrom tvmbench.worker.capture import replay\n"
        "CODE = Path(__file__).with_name('old_code.py')\n"
        f"def main():\n    return replay.module_at(CODE, {event}, 'main')\n"
        f"def main_passes():\n    return replay.passes_at(CODE, {event})\n"
    )
    (file := tmp_path / "old.toml").write_text(
        "[main]\ninputs.x = 'float32[4]'\nmodule = 'old_functions.py:main'\n"
        "pipeline = 'old_functions.py:main_passes'"
    )
    assert check_case(worker, *load_file(file)).status == "pass"


def test_keyword_arguments_of_parametrize_and_onnxruntime_are_accepted(worker, tmp_path):
    code = """
import onnx, onnxruntime, pytest

@pytest.mark.parametrize(argnames="size", argvalues=[4])
def test_exp(size):
    text = '<ir_version: 8, opset_import: ["": 13]> g (float[4] x) => (float[4] y) { y = Exp(x) }'
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    session.run(output_names=None, input_feed={"x": np.ones(size, "f")}, run_options=None)
    tvm.compile(Module, "llvm")
"""
    imported, cases = import_script(worker, EXP + code, tmp_path)
    assert (imported.faults, len(cases)) == ([], 1)
