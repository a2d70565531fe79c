"""Scripts that use the API of TVM's main branch import on the releases."""

import pytest

from tvmbench.authoring import case_serializer
from tvmbench.authoring.script_import.dynamic_import import Importer
from tvmbench.case.load import load_table
from tvmbench.checking.case_run import CaseRun
from tvmbench.model.variant import select_variants

RELAX_SCRIPT = """
import tvm
import tvm_tirx
from tvm.relax import script as R


def test_shuffle_builds():
    @tvm_tirx.script.ir_module
    class Module:
        @R.function
        def main(planes: R.Tensor((1, 18, 2, 5), "float32")):
            shuffled = R.nn.pixel_shuffle(planes, 3)
            return shuffled

    with tvm_tirx.ir.transform.PassContext(opt_level=2):
        tvm.compile(Module, target="llvm")
"""
TIR_SCRIPT = """
import tvm
from tvm import relax
from tvm.relax import script as R
from tvm.s_tir import script as Ts
from tvm_tirx.script import ir as I
from tvm_tirx.script import tirx as T
from tvm_tirx.target import Target

n, m = T.dynamic("n", "int64"), T.dynamic("m")


@I.ir_module
class Module:
    @Ts.function(private=True)
    def double(a: T.Tensor((m, T.int64(4)), "float32"), b: T.Tensor((m, T.int64(4)), "float32")):
        t = Ts.sblock_alloc_tensor((m, T.int64(4)))
        for i, j in T.grid(m, T.int64(4)):
            with Ts.sblock("t"):
                vi, vj = Ts.axis.remap("SS", [i, j])
                t[vi, vj] = a[vi, vj] * T.float32(2)
        for i, j in T.grid(m, T.int64(4)):
            with Ts.sblock("b"):
                vi, vj = Ts.axis.remap("SS", [i, j])
                b[vi, vj] = t[vi, vj] + T.float32(1)

    @R.function
    def main(x: R.Tensor((n, 4), "float32")):
        y = R.call_tir(
            Module.double, (x,), ty_args=[R.Tensor((n, 4), "float32")]
        )
        return R.exp(y)


target = Target("llvm")
tvm.compile(relax.transform.LegalizeOps(target=target)(Module), target)
"""


@pytest.mark.parametrize(("script", "failed"), [(RELAX_SCRIPT, ("compile",)), (TIR_SCRIPT, ())])
def test_dynamic_import_accepts_main_branch_api(worker, tmp_path, script, failed):
    importer = Importer(worker, script, tmp_path, "bug.toml")
    (table,) = importer.import_cases().tables.values()
    case = load_table(
        importer.directory / "bug.toml", "main", case_serializer.normalize_table(table)
    )
    with CaseRun(worker, case) as run:
        result = run.check(*select_variants(fusion=["on"], schedule=["stock"], threads=[1]))
    assert (result.failed, result.reason) == (failed, None)
    assert "pixel_shuffle" in result.findings[0].message if failed else "values" in result.checked
