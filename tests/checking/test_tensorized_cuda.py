"""Through OpenCL, a tensorized CUDA kernel is verified only if that kernel itself runs."""

import pytest
from support import make_case_toml

DP4A = make_case_toml(
    "nn.conv2d(x, w, out_dtype='int32')", "1, 8, 5, 5", "weights.w = 'int8[8, 8, 2, 2]'", "int8"
)
TENSOR_CORES = make_case_toml(
    "nn.conv2d(x, w, data_layout='HWNC', kernel_layout='HWOI', out_dtype='int32')",
    "2, 2, 8, 16",
    "weights.w = 'int8[1, 1, 32, 16]'",
    "int8",
)


@pytest.fixture(autouse=True)
def without_gpu(worker):
    if worker.cuda.gpu:
        pytest.skip("this machine has a GPU")


def test_dp4a_kernel_is_verified(on_cuda):
    (result,) = on_cuda(DP4A)
    assert "dp4a" in result.metrics["instructions"]
    assert (result.status, "values" in result.checked) == ("compiled", True)


def test_tensor_core_kernel_is_unverified(on_cuda):
    (result,) = on_cuda(TENSOR_CORES)
    assert "wmma.mma" in result.metrics["instructions"]
    assert (result.status, result.unverified) == ("unverified", ("values",))
    assert "ran in their form before tensorization" in result.unchecked[-1]
