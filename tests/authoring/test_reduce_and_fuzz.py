import subprocess
import sys

import pytest
from support import ROOT, create_patched_tvm, history, make_case_toml, run_tvmbench

from tvmbench.authoring.fuzz.random_graphs import generate_case
from tvmbench.authoring.reduce.graph_reducer import shrink_graph
from tvmbench.case.load import load_file

STOCK = "--fusion", "on", "--schedule", "stock", "--threads", "1"
DEEP_GRAPH = """
[deep]
inputs.x = "float32[2, 6, 12, 10]"
weights.w = "float32[8, 6, 3, 3]"
weights.bias = "float32[8, 1, 1]"
weights.gamma = "float32[8]"
weights.m = "float32[30, 5]"
graph = '''
a = tanh(add(nn.conv2d(sin(x), w, padding=1), bias))
b = nn.max_pool2d(multiply(a, sigmoid(a)), 2, 2)
c = nn.instance_norm(b, gamma, gamma, 1, [2, 3], center=False)
d = matmul(reshape(add(c, b), [2, 8, 30]), m)
sum(nn.softmax(permute_dims(negative(d), [0, 2, 1])), 1)
'''
"""


def run_reduce(directory, *arguments):
    completed_process = run_tvmbench("reduce", *arguments, cwd=directory)
    assert completed_process.returncode == 0, completed_process.stdout + completed_process.stderr
    assert "does not show" not in completed_process.stdout
    script = subprocess.run(
        [sys.executable, directory / "reduced.py"], capture_output=True, text=True
    )
    assert script.returncode == 1
    assert "tvmbench" not in (directory / "reduced.py").read_text()
    assert (directory / "reduced.py").read_text() in (directory / "reduced.md").read_text()
    assert run_tvmbench("check", directory / "reduced.toml").returncode == 1
    (case,) = load_file(directory / "reduced.toml")
    return case, script.stderr


@pytest.mark.long
def test_reduce_isolates_defective_operator(case_file, tmp_path):
    case, error = run_reduce(tmp_path, case_file(DEEP_GRAPH), *STOCK)
    assert [call.op for call in case.graph.steps.values()] == ["nn.instance_norm"]
    assert max(size for tensor in case.inputs for size in tensor.shape) <= 2
    assert "Not equal to tolerance" in error


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("pool_reshape/resnet18_head", "these kernels only copy"),
        ("passes/layout_split", "global_name"),
        ("non_finite/argmax_nan", "Not equal"),
        ("empty/empty_symbolic_sum[n=0]", "Not equal"),
    ],
)
@pytest.mark.long
def test_reduce_script_reproduces_failure(tmp_path, name, error):
    assert error in run_reduce(tmp_path, ROOT / "cases", "-k", name)[1]


def test_reduce_exits_with_3_for_passing_case(case_file, tmp_path):
    completed_process = run_tvmbench(
        "reduce", case_file(make_case_toml("exp(x)")), *STOCK, cwd=tmp_path
    )
    assert (completed_process.returncode, list(tmp_path.glob("reduced*"))) == (3, [])


@pytest.mark.long
def test_fuzz_passes_on_fixed_seeds(tmp_path):
    completed_process = run_tvmbench(
        "fuzz", "--count", "40", "--seed", "1000", *STOCK, "--schedule", "tuned", cwd=tmp_path
    )
    assert completed_process.returncode == 0, completed_process.stdout + completed_process.stderr


@pytest.mark.long
def test_fuzz_reports_only_failures_absent_from_base(tmp_path):
    defective_tvm = create_patched_tvm(tmp_path / "tvm", history.WRONG_VALUES)
    seed = next(
        n
        for n in range(999)
        if "nn.relu(x)" in (c := generate_case(n, 2)).text.splitlines()[-2]
        and c.inputs[0].dtype == "float32"
        and c.inputs[0].shape[-1] > 8
    )
    options = (
        "fuzz",
        "--seed",
        seed,
        "--count",
        "2",
        "--operators",
        "2",
        "--tvm",
        defective_tvm,
        *STOCK,
    )
    completed_process = run_tvmbench(*options, "--base", sys.executable, cwd=tmp_path)
    assert completed_process.returncode == 1, completed_process.stdout + completed_process.stderr
    (case,) = load_file(tmp_path / f"fuzz/seed{seed}.toml")
    assert [call.op for call in case.graph.steps.values()] == ["nn.relu"]
    assert (
        "1 failed on the base too"
        in run_tvmbench(*options, "--base", defective_tvm, cwd=tmp_path).stdout
    )


def run_reduce_with_base(tmp_path, case_file, patch, *options):
    new = create_patched_tvm(tmp_path / "new", patch)
    text = make_case_toml("sum(negative(nn.relu(add(x, x))), 1)", "32, 128")
    arguments = "--base", "0.27.0.post1", "--tvm", new, *STOCK, *options
    completed_process = run_tvmbench("reduce", case_file(text), *arguments, cwd=tmp_path)
    assert completed_process.returncode == 0, completed_process.stdout + completed_process.stderr
    assert "does not show" not in completed_process.stdout
    assert "tvmbench" not in (tmp_path / "reduced.py").read_text()
    (case,) = load_file(tmp_path / "reduced.toml")
    return [call.op for call in case.graph.steps.values()], (tmp_path / "reduced.md").read_text()


@pytest.mark.alone
@pytest.mark.long
def test_reduce_reports_slowdown(tmp_path, case_file):
    operators, report = run_reduce_with_base(tmp_path, case_file, history.SLOW)
    assert operators == ["nn.relu"]
    for part in (
        "time: slower",
        "the IR first differs after LegalizeOps",
        "sin(",
        " cores",
        "LLVM",
    ):
        assert part in report


@pytest.mark.long
def test_reduce_reports_metric_increase(tmp_path, case_file):
    operators, report = run_reduce_with_base(
        tmp_path, case_file, history.UNFUSED, "--fail-on", "kernels"
    )
    assert (len(operators), "nn.relu" in operators) == (2, True)
    assert "kernels: 1 -> 2" in report


def test_shrink_graph_preserves_tied_dimensions(case_file):
    (case,) = load_file(
        case_file("""
        [gqa]
        inputs.q = "float32[1, 16, 8, 32]"
        inputs.k = "float32[1, 48, 2, 32]"
        inputs.v = "float32[1, 48, 2, 32]"
        graph = "nn.attention(q, k, v)"
        """)
    )
    tried = []

    def has_groups(candidate):
        tried.append({tensor.name: tensor.shape for tensor in candidate.inputs})
        return tried[-1]["q"][2] > tried[-1]["k"][2]

    shrink_graph(case, has_groups, 1)
    assert len(tried) > 5
    assert all(shapes["k"][:3] == shapes["v"][:3] for shapes in tried)


def test_reduce_converts_module_to_graph_and_preserves_pipeline(case_file, tmp_path):
    (tmp_path / "program.py").write_text("""
from tvm import relax

def build():
    x, builder = relax.Var("x", relax.TensorType([8, 8], "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.exp(relax.op.sin(-x)))
    return builder.get()

def get_pass():
    return relax.transform.LegalizeOps({"relax.sin": lambda _, call: relax.op.cos(call.args[0])})
""")
    keys = (
        "inputs.x = 'float32[8, 8]'\nmodule = 'program.py:build'\npipeline = 'program.py:get_pass'"
    )
    completed_process = run_tvmbench(
        "reduce", case_file(f"[it]\n{keys}"), "--threads", "1", cwd=tmp_path
    )
    assert (
        "to 1 operator" in completed_process.stdout,
        "does not show" in completed_process.stdout,
    ) == (True, False), completed_process
    assert 'pipeline = "program.py:get_pass"' in (tmp_path / "reduced.toml").read_text()
