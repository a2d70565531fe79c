import os

import pytest
from support import make_case_toml, run_tvmbench
from support.shapes import FAMILIES, generate_case_toml, generate_for_tensor_cores

SEEDS = range(int(os.environ.get("TVMBENCH_TEST_SEEDS", 6)) // 2)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", [*FAMILIES, generate_for_tensor_cores])
@pytest.mark.long
def test_random_shapes_match_reference(on_cuda, family, seed):
    text = generate_case_toml(family, seed)
    (result,) = on_cuda(text, threads=[(0, 64, 1024)[seed % 3]])
    assert (result.findings, result.reason) == ((), None), text
    # OpenCL runs a tensor-core kernel only in its untensorized form, which can fail but not pass.
    is_emulated = family is generate_for_tensor_cores and "values" in result.unverified
    assert "values" in result.checked or is_emulated, text


@pytest.mark.parametrize("graph", ["nn.relu(x)", "nn.softmax(x)"])
@pytest.mark.long
def test_threads_option_sets_block_size(on_cuda, graph):
    results = on_cuda(make_case_toml(graph, "24, 512"), threads=(0, 64, 1024))
    default = 1024 if "relu" in graph else 256
    assert [result.metrics["block_threads"] for result in results] == [default, 64, 1024]
    assert not any(result.findings for result in results)


def test_softmax_handles_symbolic_size(on_cuda):
    text = make_case_toml("nn.softmax(exp(x))", "n, 70", "params = [{ n = 9 }]\ndynamic = 'n'")
    (result,) = on_cuda(text)
    assert (result.findings, result.reason, "values" in result.checked) == ((), None, True)


@pytest.mark.parametrize(("arch", "uses_wmma"), [("sm_70", False), ("sm_75", True)])
@pytest.mark.long
def test_tensor_cores_need_compute_capability_7_5(arch, uses_wmma):
    options = "--target", "cuda", "--schedule", "tuned", "--target-config", f'{{"arch": "{arch}"}}'
    process = run_tvmbench("show", "-k", "hwnc_int8[small]", *options, "--stage", "cuda")
    assert (process.returncode, "wmma::mma_sync" in process.stdout) == (0, uses_wmma)


def test_inlining_handles_long_chain_with_shared_values(on_cuda):
    lines = [f"h{n + 1} = multiply(h{n}, sigmoid(h{n}))" for n in range(20)]
    (result,) = on_cuda(make_case_toml("\n".join(["h0 = exp(x)", *lines, "negative(h20)"]), "256"))
    assert (result.findings, "values" in result.checked) == ((), True)
