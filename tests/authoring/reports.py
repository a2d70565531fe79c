"""Bug reports as people paste them, and the expected check result of each imported case."""

from typing import NamedTuple

ALL_RELEASES = "0.25.0", "0.26.0", "0.27.0.post1"
BEFORE_27 = ALL_RELEASES[:2]


class Report(NamedTuple):
    text: str
    form: str
    """The case key that defines the program."""
    needs_run: bool = False
    failed_check: str | None = None
    releases: tuple[str, ...] = ALL_RELEASES
    kernels: int | None = None
    """The expected kernel count with fusion on."""
    case_fragment: str = ""
    """Text that the case file must contain."""


def _make_report(body, signature, after="", name="Module"):
    lines = "\n".join(f"            {line}" for line in body.split("; "))
    return f"""Some prose, with `code` in it.
```python
@I.ir_module
class {name}:
    @R.function
    def main({signature}):
        with R.dataflow():
{lines}
            R.output(y)
        return y

{after}
```
"""


def _format_parameters(dtype="float32", **shapes):
    return ", ".join(f'{name}: R.Tensor({shape}, "{dtype}")' for name, shape in shapes.items())


REPORTS = {
    "blocks": Report(
        """
@R.function
def main(col: R.Tensor((64, 1), "float32"), grid: R.Tensor((64, 48), "float32")):
    with R.dataflow():
        small = R.tanh(R.sin(col))
        R.output(small)
    with R.dataflow():
        big = R.multiply(grid, small)
        R.output(big)
    return big
""",
        "graph",
        kernels=2,
    ),
    "no_dataflow": Report(
        """
@R.function
def main(x: R.Tensor((4, 3), "float32"), w: R.Tensor((3,), "float32")):
    R.func_attr({"num_input": 1})
    y = R.exp(R.add(x, w))
    return y
""",
        "graph",
        kernels=2,
        case_fragment="num_input = 1",
    ),
    "data": Report(
        _make_report(
            "y = R.argmax(scores, axis=1)",
            _format_parameters(scores=(2, 3)),
            'scores = np.array([[-np.inf, -np.inf, -np.inf], [0.5, 2.0, 1.0]], dtype="float32")\n'
            'print(vm["main"](tvm.runtime.tensor(scores)))',
        ),
        "graph",
        failed_check="values",
        case_fragment="[-inf, -inf, -inf, 0.5, 2.0, 1.0]",
    ),
    "expected_module": Report(
        _make_report("y = R.matmul(x, w)", _format_parameters(x=(2, 4), w=(4, 3)), name="Wanted")
        + _make_report(
            "shifted = R.add(w, row); y = R.matmul(x, shifted)",
            _format_parameters(x=(2, 4), w=(4, 3), row=(3,)),
            "after = relax.transform.ExpandMatmulOfSum()(Before)",
            name="Before",
        ),
        "graph",
        failed_check="compile",
        case_fragment="inputs.row",
    ),
    "shapes": Report(
        _make_report(
            "sizes = R.shape_of(x); y = R.shape_to_tensor(sizes)", _format_parameters(x=("n", 3))
        ),
        "graph",
        case_fragment="n = 7",
    ),
    "options": Report(
        _make_report(
            "a = R.sin(x); b = R.exp(a); c = R.sqrt(b); y = R.tanh(c)",
            _format_parameters(x=(8, 8)),
            'with tvm.transform.PassContext(config={"relax.FuseOps.max_depth": 2}):\n'
            "    tvm.compile(Module, target, relax_pipeline=relax.get_default_pipeline(target))",
        ),
        "graph",
        kernels=2,
    ),
    "pass_spelling": Report(
        _make_report(
            'both = R.add(w, d); y = R.matmul(x, both, out_dtype="float32")',
            _format_parameters("float16", x=(3, 4), w=(4, 5), d=(4, 5)),
            "from tvm.relax.transform import ExpandMatmulOfSum as Expand\nmod = Expand()(Module)",
        ),
        "graph",
        failed_check="values",
        case_fragment="ExpandMatmulOfSum()",
    ),
    "target": Report(
        _make_report(
            'y = R.matmul(a, b, out_dtype="int32")',
            _format_parameters("int8", a=(256, 256), b=(256, 256)),
            'tvm.compile(Module, target=tvm.target.Target({"kind": "cuda", "arch": "sm_90"}))',
        ),
        "graph",
        failed_check="compile",
        releases=ALL_RELEASES[1:],
        case_fragment='arch = "sm_90"',
    ),
    "undecorated": Report(
        """The function that gets built:
```
class Module:
    def main(img: R.Tensor((1, 2, 5, 4), dtype="float32")):
        with R.dataflow():
            gv = R.nn.adaptive_avg_pool2d(img, output_size=[2, 2])
            R.output(gv)
        return gv
```
""",
        "graph",
        failed_check="values",
        releases=BEFORE_27,
    ),
    "builder": Report(
        """Pooling a small map gives numbers that are too low.

    import tvm
    from tvm import relax

    b = relax.BlockBuilder()
    img = relax.Var("img", relax.TensorStructInfo((1, 2, 5, 4), "float32"))
    with b.function("main", [img]):
        with b.dataflow():
            res = b.emit_output(-relax.op.nn.adaptive_avg_pool2d(img, output_size=(2, 2)))
        b.emit_func_output(res)
    relax.build(b.finalize(), target="llvm")

Traceback (most recent call last):
  File "pool.py", line 12, in <module>
    mod = relax.transform.FuseTIR()(mod)
AssertionError
""",
        "graph",
        True,
        "values",
        BEFORE_27,
    ),
    "call_tir": Report(
        """
from tvm.script import ir as I, relax as R, tir as T

@I.ir_module
class Net:
    @T.prim_func(private=True)
    def affine(src: T.Buffer((T.int64(6),), "float32"), dst: T.Buffer((T.int64(6),), "float32")):
        for r in range(T.int64(6)):
            with T.block("affine"):
                vr = T.axis.remap("S", [r])
                dst[vr] = src[vr] * T.float32(2) + T.float32(1)

    @R.function
    def main(x: R.Tensor((6,), "float32")):
        with R.dataflow():
            a = R.call_tir(Net.affine, (x,), out_sinfo=R.Tensor((6,), "float32"))
            y = R.nn.relu(a)
            R.output(y)
        return y
""",
        "module",
        True,
        kernels=1,
    ),
    "tir_schedule": Report(
        """
import tvm
from tvm.script import tirx as T

@T.prim_func(s_tir=True)
def row_sums(M: T.Buffer((6, 20), "float32"), S: T.Buffer((6,), "float32")):
    for r, c in T.grid(6, 20):
        with T.sblock("total"):
            vr, vc = T.axis.remap("SR", [r, c])
            with T.init():
                S[vr] = T.float32(0)
            S[vr] = S[vr] + M[vr, vc]

def test_it():
    sch = tvm.s_tir.Schedule(row_sums)
    _, c = sch.get_loops(sch.get_sblock("total"))
    sch.rfactor(sch.split(c, factors=[None, 8])[1], 0)
    tvm.compile(sch.mod, target="llvm")
""",
        "module",
        True,
    ),
    "own_pass": Report(
        _make_report(
            "y = R.exp(R.sin(x))",
            _format_parameters(x=(4,)),
            "@tvm.transform.module_pass(opt_level=0)\n"
            "def swap(mod, _):\n"
            "    cos = lambda builder, call: relax.op.cos(call.args[0])\n"
            '    return relax.transform.LegalizeOps({"relax.sin": cos})(mod)\n'
            'relax.build(swap(Module), "llvm")',
        ),
        "pipeline",
        True,
        "values",
    ),
    "onnx_script": Report(
        """
import numpy as np
from onnx import TensorProto, helper
from tvm.relax.frontend.onnx import from_onnx

typed = helper.make_tensor_value_info
graph = helper.make_graph(
    [helper.make_node("GatherElements", ["grid", "where"], ["picked"], axis=1)], "pick",
    [typed("grid", TensorProto.FLOAT, [2, 5]), typed("where", TensorProto.INT64, [2, 2])],
    [typed("picked", TensorProto.FLOAT, [2, 2])])
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
feeds = {"grid": np.arange(1, 11, dtype="float32").reshape(2, 5),
         "where": np.array([[-2, 2], [1, -1]], dtype="int64")}
mod = from_onnx(model)
""",
        "model",
        True,
        "values",
        BEFORE_27,
        case_fragment="[-2, 2, 1, -1]",
    ),
    "torch_script": Report(
        """
import torch
from tvm.relax.frontend.torch import from_exported_program

class Halves(torch.nn.Module):
    def forward(self, t):
        left, right = torch.split(t, 5, dim=1)
        return left.relu(), right.neg()

program = torch.export.export(Halves(), (torch.randn(2, 7),))
mod = from_exported_program(program, run_ep_decomposition=False)
""",
        "model",
        True,
        "compile",
        BEFORE_27,
        case_fragment="run_ep_decomposition = false",
    ),
}
