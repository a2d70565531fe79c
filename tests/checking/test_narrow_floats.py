"""bfloat16 and float8, and the graph's shapes, blocks and bindings."""

import pytest
from support import make_case_toml


@pytest.mark.parametrize(
    ("dtype", "graph"),
    [
        ("bfloat16", "nn.relu(add(multiply(x, x), x))"),
        ("bfloat16", "matmul(x, permute_dims(x), out_dtype='float32')"),
        ("bfloat16", "matmul(x, permute_dims(x))"),
        ("float32", "astype(x, 'bfloat16')"),
        ("float32", "astype(exp(x), 'float8_e4m3fn')"),
        ("float8_e5m2", "exp(astype(x, 'float16'))"),
    ],
)
def test_narrow_float_passes_and_scaled_result_fails(check, dtype, graph):
    fault = f"passes = 'Scale(\"{graph.partition('(')[0]}\", 1.3)'"
    correct, faulty = (
        check(make_case_toml(graph, "6, 40", extra, dtype))[0] for extra in ("", fault)
    )
    assert (correct.status, faulty.failed) == ("pass", ("values",)), correct


@pytest.mark.parametrize(
    "graph",
    [
        "shape_to_tensor(shape_of(x))",
        "exp(x), shape_of(x)",
        "shape_to_tensor(tensor_to_shape(shape_to_tensor(shape_of(x))))",
        "exp(nn.dropout(x, 0.3)[0])",
        "exp(strided_slice(x, [0], [0], [T.min(n, 2)], assume_inbound=true))",
        "full([T.ceildiv(n, 2), T.max(n, 4)], sum(x))",
        "no_dataflow()\na = exp(x)\ndataflow()\nboth = bind([a, sin(a)])\nboth",
    ],
)
def test_shape_expressions_and_dataflow_blocks_pass(check, graph):
    text = make_case_toml(
        graph, "n, 5", "params = [{ n = 3 }]\ndynamic = 'n'\nexpect = { copy_kernels = '>=0' }"
    )
    assert [result.status for result in check(text, schedule="stock tuned")] == ["pass"] * 2
