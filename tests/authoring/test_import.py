import json
import tomllib

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import create_patched_tvm, history, run_tvmbench

from tvmbench.authoring.script_import.static_import import read_report
from tvmbench.model.errors import InvalidCase

STOCK = "--fusion", "on", "--schedule", "stock", "--threads", "1"
# The graph of apache/tvm issue 17165, as TVM prints it.
REPORT = """\
The reshape is still a kernel of its own:

```python
raise SystemExit("this must never run")
@I.ir_module
class Module:
    @R.function
    def main(image: R.Tensor((1, 512, 7, 7), dtype="float32")) -> R.Tensor((1, 512), "float32"):
        with R.dataflow():
            lv: R.Tensor((1, 512, 1, 1), dtype="float32") = R.nn.adaptive_avg_pool2d(
                image, output_size=[1, 1], layout="NCHW", out_layout="NCHW")
            gv: R.Tensor((1, 512), dtype="float32") = R.reshape(lv, R.shape([1, 512]))
            R.output(gv)
        return gv

seq = [relax.transform.LegalizeOps(enable_warning=True), relax.transform.FuseOps()]
```
"""


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.long
def test_import_pasted_report_reproduces_copy_kernel(tmp_path, ending):
    (tmp_path / "bug.md").write_text(REPORT, "utf-8-sig", newline=ending)
    assert run_tvmbench("import", tmp_path / "bug.md").returncode == 0
    completed_process = run_tvmbench("check", tmp_path / "bug.toml", *STOCK)
    assert (
        completed_process.returncode,
        "copy_kernels: expected 0, found 1" in completed_process.stdout,
    ) == (1, True)
    again = run_tvmbench("import", tmp_path / "bug.md")
    assert (again.returncode, "exists already" in again.stderr) == (2, True)


def test_import_translates_old_tvmscript_syntax(tmp_path):
    (tmp_path / "old.py").write_text(
        """
    > @R.function
    > def f(x: R.Tensor[("n", 4), "float32"], y: R.Tensor(shape=(4,), dtype="float32")):
    >     n = T.int64()
    >     R.func_attr({"num_input": 1})
    >     w: R.Tensor((4, 6), "float32") = metadata["relax.expr.Constant"][0]
    >     a = R.matmul(-x + y * R.const(2.0), w, out_dtype="void")
    >     b = R.clip(a, R.prim_value(T.float64("-inf")), R.prim_value(T.float64(1)))
    >     c = R.split(R.nn.softmax(R.reshape(b, R.shape([n * 2, 3]))), 3, axis=1)
    >     d = R.strided_slice(c[1], (R.prim_value(0),), (R.prim_value(1),), (R.prim_value(5),))
    >     return (R.concat((d, c[0])),
    >             R.transpose(b))
    mod = relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OHWI"]})(mod)
    """.replace("\n    ", "\n")
    )
    completed_process = run_tvmbench("import", tmp_path / "old.py")
    assert completed_process.returncode == 0, completed_process.stderr
    table = tomllib.loads((tmp_path / "old.toml").read_text())["main"]
    assert (table["dynamic"], table["weights"]) == (["n"], {"w": "float32[4, 6]"})
    assert table["passes"] == ["ConvertLayout({'relax.nn.conv2d': ['NHWC', 'OHWI']})"]
    run_tvmbench("check", tmp_path / "old.toml", "--fusion", "plain", "--json", tmp_path / "r.json")
    result = json.loads((tmp_path / "r.json").read_text())["results"][0]
    assert "values" in set(result["checked"]) - set(result["failed"])


@pytest.mark.parametrize(
    ("body", "message", "line"),
    [
        ("y = R.call_tir(cls.f, (x,), out_sinfo=None)", "import --run", 3),
        ("y = R.add(x, metadata['relax.expr.Constant'][0])", "omits the shape", 3),
        ("with R.dataflow(): y = R.exp(x); z = R.sin(x); R.output(y, z)", "output z", 3),
        ("if x: y = x", "control flow", 3),
        ("y = R.exp(x))", "can't read", 3),
    ],
)
def test_read_report_rejects_unsupported_statement_with_line(body, message, line):
    with pytest.raises(InvalidCase, match=message) as caught:
        read_report(
            f'@R.function\ndef main(x: R.Tensor((2,), "float32")):\n    {body}\n    return y'
        )
    assert caught.value.line == line


@pytest.fixture
def model(tmp_path):
    """Two equal layers, an unsupported operator, and a final copy kernel."""
    net = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["": 17]>
    net (float[N, 4, 9, 7] image) => (float[N, 4] out) {
        c1 = Conv<pads = [1, 1, 1, 1]>(image, w1, b)
        r1 = Relu(c1)
        c2 = Conv<auto_pad = "SAME_UPPER", kernel_shape = [3, 3]>(r1, w2, b)
        r2 = Relu(c2)
        h = ReduceL2<axes = [3]>(r2)
        p = GlobalAveragePool(h)
        out = Flatten(p)
    }""")
    rng = np.random.default_rng(0)
    for name, shape in {"w1": (4, 4, 3, 3), "w2": (4, 4, 3, 3), "b": (4,)}.items():
        net.graph.initializer.append(
            numpy_helper.from_array(rng.normal(size=shape).astype("f"), name)
        )
    onnx.save(net, tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


@pytest.mark.long
def test_import_onnx_writes_passing_model_and_layer_cases(model):
    completed_process = run_tvmbench("import", model, "--shape", "image=2,4,9,7")
    assert completed_process.returncode == 0, completed_process.stdout + completed_process.stderr
    assert "no case covers it: ReduceL2 (1)" in completed_process.stdout
    tables = tomllib.loads((cases := model.with_suffix(".toml")).read_text())
    assert list(tables) == ["model", "01_conv_relu", "02_global_average_pool"]
    assert tables["01_conv_relu"]["about"] == "2 in net.onnx."
    assert "<=1" in [row["copy_kernels"] for row in tables["model"]["expect"]]
    assert run_tvmbench("check", cases).returncode == 0
    completed_process = run_tvmbench(
        "compare", "0.26.0", "0.27.0.post1", cases, "--no-time", *STOCK
    )
    assert (completed_process.returncode, "3 variants compared" in completed_process.stdout) == (
        0,
        True,
    ), completed_process.stdout


def test_model_case_fails_values_with_defective_kernel(model, tmp_path_factory):
    model.with_suffix(".toml").write_text(
        "[it]\nmodel = 'net.onnx'\ninputs.x = 'float32[1, 4, 9, 7]'"
    )
    defective_tvm = create_patched_tvm(tmp_path_factory.mktemp("defective"), history.WRONG_VALUES)
    completed_process = run_tvmbench(
        "check", model.with_suffix(".toml"), "--tvm", defective_tvm, *STOCK
    )
    assert (completed_process.returncode, "values: " in completed_process.stdout) == (1, True)


@pytest.mark.parametrize(
    ("name", "message"), [("../net.onnx", "outside"), ("no.onnx", "is not an")]
)
def test_model_path_must_exist_in_case_directory(case_file, name, message):
    completed_process = run_tvmbench(
        "check", case_file(f"[it]\nmodel = '{name}'\ninputs.x = 'float32[1]'")
    )
    assert (completed_process.returncode, message in completed_process.stderr) == (2, True)


def test_read_report_selects_public_function_and_ignores_prose():
    imported = read_report("""
Without relax.transform.ToMixedPrecision() it works.
@R.function(private=True)
def helper(x: R.Tensor((2,), "float32")):
    return R.exp(x)
@R.function
def forward(x: R.Tensor((2,), "float32")):
    a: R.Tensor((2,), "float32") = metadata["relax.expr.Constant"][0]
    b: R.Tensor((2,), "float32") = metadata["relax.expr.Constant"][0]
    return R.where(R.const(True), a - b, R.const(value=float("nan")))
mod = transform.CanonicalizeBindings()(mod)
mod = relax.transform.CanonicalizeBindings()(mod)
""")
    table = imported.table
    assert (list(table["weights"]), table["passes"]) == (["a"], ["CanonicalizeBindings()"] * 2)
    assert table["graph"].endswith(
        "where(const(True, 'bool'), subtract(a, b), const(nan, 'float32'))"
    )
    assert imported.selection_note == "selected forward at line 7, of 2 functions"
