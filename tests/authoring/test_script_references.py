"""`import --run` keeps a script's expected values and its frontend."""

import numpy as np
import pytest
from support import create_patched_tvm, run_tvmbench

from tvmbench.authoring import case_serializer
from tvmbench.authoring.script_import.dynamic_import import Importer
from tvmbench.case.load import load_file, load_table
from tvmbench.checking.case_run import CaseRun
from tvmbench.environments.installs import find_environment
from tvmbench.environments.tvm_worker import Worker
from tvmbench.model.variant import select_variants

(VARIANT,) = select_variants(fusion=["on"], schedule=["stock"], threads=[1])
# Two planted defects: code generation turns subtraction into addition at every optimisation
# level, and the nn frontend converts relu to abs.
DEFECTS = r"""
import re
import tvm
from tvm.relax.frontend import nn

original_build = tvm.tirx.build


def build_with_addition(module, *args, **kwargs):
    text = re.sub(r'"(\w+)\.Sub"', r'"\1.Add"', tvm.ir.save_json(module))
    return original_build(tvm.ir.load_json(text), *args, **kwargs)


tvm.tirx.build = build_with_addition
nn.relu = lambda x: nn.wrap_nested(tvm.relax.op.abs(x._expr), "relu")
"""
KERNEL = """
a, b = te.placeholder((2, 3), name="a"), te.placeholder((2, 3), name="b")
c = te.compute((2, 3), lambda *i: a[i] - b[i], "c")
kernel = tvm.compile(te.create_prim_func([a, b, c]), target="llvm")
x, y = np.random.rand(2, 2, 3).astype("float32")
out = tvm.runtime.tensor(np.zeros((2, 3), "float32"))
kernel(tvm.runtime.tensor(x), tvm.runtime.tensor(y), out)
actual = out.numpy()
"""
NN_FRONTEND = """
from tvm.relax.frontend import nn

class Net(nn.Module):
    def forward(self, x):
        return nn.relu(x)

module, _ = Net().export_tvm({"forward": {"x": nn.spec.Tensor(["n"], "float32")}})
x = np.array([-1, 2, -3], "float32")
vm = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
assert np.allclose(vm["forward"](tvm.runtime.tensor(x)).numpy(), np.maximum(x, 0))
"""
FX_FRONTEND = """
from tvm.relax.frontend.torch import from_fx

class Enlarge(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.interpolate(x, size=(9, 10), mode="nearest")

for has_assertion in (True, False):
    x = torch.randn(1, 2, 3, 5)
    module = from_fx(torch.fx.symbolic_trace(Enlarge()), [((1, 2, 3, 5), "float32")])
    vm = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    actual = torch.from_numpy(vm["main"](tvm.runtime.tensor(x.numpy())).numpy())
    if has_assertion:
        torch.testing.assert_close(actual, Enlarge()(x))
"""
EXP = """
@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((4,), "float32")):
        return R.exp(x)

x = np.array([0.5, 1, 2, 3], "float32")
def run(values):
    vm = relax.VirtualMachine(tvm.compile(Module, "llvm"), tvm.cpu())
    return vm["main"](tvm.runtime.tensor(values)).numpy()
"""


@pytest.fixture(scope="module")
def defective_worker(tmp_path_factory):
    directory = create_patched_tvm(tmp_path_factory.mktemp("defective"), DEFECTS)
    with Worker(find_environment(str(directory))) as worker:
        yield worker


def import_script(worker, code, directory):
    """Return the importer's result, and its cases."""
    importer = Importer(worker, code, directory, "bug.toml")
    imported, file = importer.import_cases(), importer.directory / "bug.toml"
    tables = imported.tables.items()
    return imported, [
        load_table(file, name, case_serializer.normalize_table(table)) for name, table in tables
    ]


def check_case(worker, case):
    with CaseRun(worker, case) as run:
        return run.check(VARIANT)


def assert_differs_from_script(result):
    (finding,) = result.findings
    assert finding.check == "values"
    assert finding.message.endswith("_expected.npz")


@pytest.mark.parametrize(
    "code",
    [
        KERNEL + "np.testing.assert_allclose(actual, x - y, rtol=1e-5)",
        KERNEL + "import tvm.testing\ntvm.testing.assert_allclose((x - y).T, actual.T)",
        KERNEL + "assert np.allclose(actual[1], x[1] - y[1])",
        KERNEL + "print('largest error', np.abs(actual - (x - y)).max())",
        NN_FRONTEND,
    ],
    ids=["np.testing", "tvm.testing", "bare assert", "printed error", "nn frontend"],
)
def test_case_fails_only_where_script_fails(worker, defective_worker, tmp_path, code):
    imported, (case,) = import_script(defective_worker, code, tmp_path)
    assert imported.script_failure
    assert "fails `values`" in imported.case_failure
    assert_differs_from_script(check_case(defective_worker, case))
    assert check_case(worker, case).status == "pass"


def test_printed_expected_values_become_reference(worker, defective_worker, tmp_path):
    code = KERNEL + "print('TVM:', actual)\nprint(f'NumPy: {x - y}')"
    _, (case,) = import_script(worker, code, tmp_path)
    assert_differs_from_script(check_case(defective_worker, case))
    assert check_case(worker, case).status == "pass"


def test_fx_script_is_checked_against_pytorch(worker, tmp_path):
    imported, cases = import_script(worker, FX_FRONTEND, tmp_path)
    assert list(imported.reference_sources.values()) == [
        "`torch.testing.assert_close(actual, Enlarge()(x))`",
        "PyTorch",
    ]
    assert all(case.module for case in cases)
    assert "AssertionError" in imported.script_failure
    assert "fails `values`" in imported.case_failure


@pytest.mark.parametrize(
    "code",
    [
        "np.testing.assert_allclose(run(x), run(x) * 1)",
        "np.testing.assert_allclose(np.sort(run(-x)), np.sort(np.exp(-x)), rtol=1e-5)",
        "np.testing.assert_allclose(run(run(-x)), np.exp(np.exp(-x)), rtol=1e-5)",
        "assert not np.allclose(run(x), x + 1)\nprint(run(x) - x, np.allclose(run(x), 0))",
    ],
    ids=["TVM's output", "sorted output", "chained calls", "diagnostics"],
)
def test_other_comparisons_are_not_recorded(worker, tmp_path, code):
    imported, cases = import_script(worker, EXP + code, tmp_path)
    assert {case.reference for case in cases} == {None}
    assert imported.script_failure is None


@pytest.mark.parametrize(
    ("assertion", "status"),
    [
        ("np.testing.assert_allclose(run(x), np.exp(x) * 1.00001, rtol=1e-6)", "fail"),
        ("assert np.abs(run(x) - np.exp(x) * 1.001).max() < 0.1", "pass"),
    ],
)
def test_case_keeps_script_tolerance(worker, tmp_path, assertion, status):
    _, (case,) = import_script(worker, EXP + assertion, tmp_path)
    assert check_case(worker, case).status == status


def test_unreproduced_failure_exits_with_3(tmp_path):
    (file := tmp_path / "bug.py").write_text(EXP + "assert run(x).sum() < 0, 'positive sum'")
    completed = run_tvmbench("import", file, "--run")
    assert completed.returncode == 3, completed.stderr
    assert "AssertionError: positive sum\nNOT REPRODUCED" in completed.stdout


def test_npz_reference_reports_shape_and_dtype(worker, tmp_path):
    (file := tmp_path / "case.toml").write_text(
        "[it]\ninputs.x = {type = 'int32[2]', values = [1, 2]}\n"
        "graph = 'negative(x)'\nreference = 'expected.npz'"
    )
    np.savez(tmp_path / "expected.npz", output0=[[-1, -2]], dtype0="int64")
    (finding,) = check_case(worker, *load_file(file)).findings
    assert "should be int64[1, 2] according to expected.npz, but is int32[2]" in finding.message
