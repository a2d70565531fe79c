import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T


@I.ir_module(s_tir=True)
class Module:
    @T.prim_func(s_tir=True)
    def double(x: T.Buffer((4,), "float32"), y: T.Buffer((4,), "float32")):
        for i in range(4):
            y[i] = x[i] * T.float32(2)

    @R.function
    def main(x: R.Tensor((4,), "float32")):
        return R.call_tir(Module.double, (x,), R.Tensor((4,), "float32"))


@tvm.transform.module_pass(opt_level=0)
def annotate(module, context):
    return module.with_attr("annotated", True)


executable = tvm.compile(annotate(Module), "llvm")
vm = relax.VirtualMachine(executable, tvm.cpu())
vm["main"](tvm.runtime.tensor(np.arange(4, dtype="float32")))
