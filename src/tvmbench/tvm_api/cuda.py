"""Calls nvcc through TVM, with the default flags of the TVM under test."""

from collections.abc import Sequence

from tvmbench.tvm_api import core
from tvmbench.tvm_api.lookup import find_required, list_parameters


def compile_cubin(source: str, arch: str, options: Sequence[str]) -> bytes:
    """Compile CUDA `source` for `arch` with extra nvcc `options`. ptxas prints resource usage."""
    compile_cuda = find_required("support.nvcc.compile_cuda")
    target = core.Target({"kind": "cuda", "arch": arch})
    if "backend_config" not in list_parameters(compile_cuda):
        with target:
            options = ["-Xptxas=-v", *options]
            return bytes(compile_cuda(source, "cubin", options=options, compiler="nvcc"))
    defaults = find_required("backend.cuda.backend_config.resolve_backend_config")({}, target)
    config = {
        "compiler": "nvcc",
        "target_format": "cubin",
        "nvcc": [*defaults["nvcc"], *options],
        "ptxas": [*defaults["ptxas"], "-v"],
    }
    with target:
        return bytes(compile_cuda(source, backend_config={"cuda": config}))
