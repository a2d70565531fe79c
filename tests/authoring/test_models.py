"""Model cases: dynamic dimensions, integer inputs, PyTorch, peers and subgraph extraction."""

import json
import tomllib

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import create_patched_tvm, history, run_tvmbench

from tvmbench.authoring.model_import.onnx_import import build_layer_tables
from tvmbench.authoring.model_import.onnx_inputs import infer_inputs
from tvmbench.authoring.model_import.onnx_subgraphs import SubgraphExtractor
from tvmbench.reference.networks import compute_outputs

STOCK = "--fusion", "on", "--schedule", "stock", "--threads", "1"


def parse_model(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> net {text}')
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in weights.items())
    return model


STRIDED = parse_model(
    """(float[1, 3, height, width] x) => (float[1, 2, h, w] y) {
        c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, k)
        y = Sigmoid(c)
    }""",
    k=np.linspace(-1, 1, 54, dtype="f").reshape(2, 3, 3, 3),
)
SPLIT = parse_model(
    """(float[2, 9] x) => (float[2, 4] y, float[2, 5] z) {
        l, r = Split<axis = 1>(x, sizes)
        y = Neg(l)
        z = Abs(r)
    }""",
    sizes=np.array([4, 5]),
)


def test_infer_inputs_gives_dynamic_dimensions_two_sizes():
    inputs = infer_inputs(STRIDED, {}, {"width": 20})
    assert inputs.sizes == [{"height": 128, "width": 20}, {"height": 97, "width": 15}]
    assert infer_inputs(STRIDED, {"x": [1, 3, 8, 8]}, {}).sizes == [{}]


def test_extract_subgraph_includes_tensors_captured_by_branches(tmp_path):
    model = parse_model(
        """(float[3] x) => (float[3] y) {
            a = Neg(x)
            b = Exp(x)
            scale = Abs(w)
            c = If(flag) <
                then_branch = t () => (float[3] p) { p = Mul(a, scale) },
                else_branch = e () => (float[3] q) { q = Add(b, w) }>
            y = Relu(c)
        }""",
        w=np.full(3, -2, "f"),
        flag=np.array(True),
    )
    x, file = np.arange(3, dtype="f"), str(tmp_path / "subgraph.onnx")
    _, arrays = SubgraphExtractor(model, [x]).extract_subgraph(2, 3, file)
    onnx.checker.check_model(file)
    assert [node.op_type for node in onnx.load(file).graph.node] == ["Abs", "If"]
    np.testing.assert_array_equal(compute_outputs(file, arrays), [-2 * x])


def test_infer_inputs_keeps_zero_dimension_static():
    model = parse_model("(float[3, 0, 2] x) => (float[3, 0, 2] y) { y = Neg(x) }")
    assert infer_inputs(model, {}, {}).tensors[0].shape == (3, 0, 2)


def test_infer_inputs_finds_integer_ranges():
    model = parse_model(
        """(int64[4] ids, int32[4] a, int32[4] b, int64[4] mask) => (y, z, m) {
            flat = Identity(ids)
            y = Gather(table, flat)
            z = Div(a, b)
            m = Cast<to = 9>(mask)
            w = Where(m, a, b)
        }""",
        table=np.ones((50, 3), "f"),
    )
    assert [t.range for t in infer_inputs(model, {}, {}).tensors] == [
        (-50, 49),
        (0, 1),
        (1, 127),
        (0, 1),
    ]


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "extra", "affected"),
    [
        (STRIDED, "", ["0.26.0"]),
        (SPLIT, "frontend.keep_params_in_input = true", ["0.25.0", "0.26.0"]),
    ],
    ids=["dynamic", "keep_params"],
)
def test_model_case_fails_compile_on_affected_releases(tmp_path, model, extra, affected):
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, size_threshold=100)
    assert run_tvmbench("import", tmp_path / "net.onnx").returncode == 0
    file = tmp_path / "net.toml"
    file.write_text(file.read_text().replace("[model]", f"[model]\n{extra}"))
    for version in ("0.25.0", "0.26.0", "0.27.0.post1"):
        completed_process = run_tvmbench("check", file, "-k", "model", "--tvm", version, *STOCK)
        assert ("compile: " in completed_process.stdout, completed_process.returncode) == (
            version in affected,
        ) * 2


@pytest.fixture(scope="module")
def defective_relu_tvm(tmp_path_factory):
    return create_patched_tvm(tmp_path_factory.mktemp("defective"), history.WRONG_VALUES)


def test_reduce_extracts_failing_onnx_layer(tmp_path, defective_relu_tvm):
    steps = "a = Neg(x) b = Exp(a) c = Sub(b, x) d = Relu(c) e = Sin(d) y = Add(e, a)"
    onnx.save(
        parse_model(f"(float[n, 5] x) => (float[n, 5] y) {{ {steps} }}"), tmp_path / "net.onnx"
    )
    table = "params = { n = 6 }\ndynamic = 'n'\nmodel = 'net.onnx'\ninputs.x = 'float32[n, 5]'"
    (tmp_path / "net.toml").write_text(f"[it]\n{table}")
    completed_process = run_tvmbench(
        "reduce", "net.toml", "--tvm", defective_relu_tvm, *STOCK, cwd=tmp_path
    )
    assert "does not show" not in completed_process.stdout
    assert [node.op_type for node in onnx.load(tmp_path / "reduced.onnx").graph.node] == ["Relu"]
    assert tomllib.loads((tmp_path / "reduced.toml").read_text())["reduced"]["dynamic"]
    assert (
        run_tvmbench("check", "reduced.toml", "--tvm", defective_relu_tvm, cwd=tmp_path).returncode
        == 1
    )


@pytest.mark.long
def test_dynamic_pytorch_model_is_imported_timed_and_reduced(tmp_path, defective_relu_tvm):
    import torch

    layers = (
        torch.nn.Embedding(40, 8),
        torch.nn.Linear(8, 8),
        torch.nn.ReLU(),
        torch.nn.Linear(8, 3),
    )
    shapes = ({1: torch.export.Dim("length", max=64)},)
    example = (torch.zeros(1, 12, dtype=torch.int64),)
    program = torch.export.export(torch.nn.Sequential(*layers), example, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "net.pt2")
    completed_process = run_tvmbench("import", "net.pt2", cwd=tmp_path)
    assert completed_process.returncode == 0, completed_process.stdout + completed_process.stderr
    table = tomllib.loads((tmp_path / "net.toml").read_text())["model"]
    assert [list(row.values()) for row in table["params"]] == [[12], [9]]
    assert table["inputs"]["input"]["range"] == [0, 39]

    one = "net.toml", "-k", "=12]", *STOCK
    run_tvmbench("run", *one, "--peers", "--json", "r.json", "--html", "r.html", cwd=tmp_path)
    (peer_timing,) = json.loads((tmp_path / "r.json").read_text())["races"]
    assert [bool(peer["samples"]) for peer in peer_timing["peers"]] == [False, True], peer_timing
    completed_process = run_tvmbench("reduce", *one, "--tvm", defective_relu_tvm, cwd=tmp_path)
    assert "to 1 operator" in completed_process.stdout, (
        completed_process.stdout + completed_process.stderr
    )
    assert (
        "aten.relu" in completed_process.stdout,
        "does not show" in completed_process.stdout,
    ) == (True, False)


def test_cubic_resize_layer_keeps_its_coefficient(tmp_path):
    model = parse_model(
        """(float[1, 1, 4, 4] x) => (float[1, 1, 8, 8] y) {
            y = Resize<mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1>(x, , scales)
        }""",
        scales=np.array([1, 1, 2, 2], "f"),
    )
    inputs = infer_inputs(model, {}, {})
    tables, _ = build_layer_tables(model, inputs, tmp_path / "net.onnx", tmp_path / "net.toml")
    (table,) = tables.values()
    assert "cubic_alpha=-0.5, cubic_exclude=1" in table["graph"]
