"""Run the generated WMMA code on a CPU emulation. OpenCL checks it only before `tensorize`."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
from support import ROOT
from support.rules_fingerprint import build_module

from tvmbench import tuned
from tvmbench.case.load import load_cases
from tvmbench.model.messages import CudaTools, Settings
from tvmbench.worker.build.targets import make_cuda_target

CASES = {case.id: case for case in load_cases([ROOT / "cases/cuda.toml"])}


def unpack_nibbles(packed):
    return np.stack([packed >> 4, packed << 4 >> 4], -1).reshape(*packed.shape[:-1], -1)


def compute_hwnc_conv(image, weights):
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (0, 1))[::2, ::2]
    return np.einsum("yzgpnkrs,rsopik->yzgnoi", windows.astype(int), weights.astype(int))


@pytest.mark.parametrize(
    ("name", "shapes", "dtype", "product"),
    [
        ("hwnc_int8", [(7, 9, 2, 3, 8, 16), (3, 3, 2, 3, 32, 16)], "int8", compute_hwnc_conv),
        (
            "hwnc_int4",
            [(7, 9, 2, 3, 8, 16), (3, 3, 3, 3, 8, 16)],
            "int8",
            lambda *operands: compute_hwnc_conv(*map(unpack_nibbles, operands)),
        ),
        (
            "winograd_float16",
            [(48, 4, 4, 32), (4, 4, 3, 32, 16)],
            "float16",
            lambda a, b: np.einsum("tijc,ijpck->tijpk", a.astype(int), b.astype(int)),
        ),
    ],
)
def test_wmma_kernel_computes_product(name, shapes, dtype, product, tmp_path):
    case, target = CASES[f"cuda/{name}[small]"], make_cuda_target(Settings(), CudaTools())
    module = build_module(case)
    built = tvm.compile(module, target, relax_pipeline=tuned.get_pipeline(target))
    source = built.mod.imports[0].imports[0].inspect_source()
    kernels = re.finditer(
        r'^extern "C".*?\((\d+)\) (\w+)\(([^\n]*)\) \{\n.*?^\}', source, re.M | re.S
    )
    wmma_kernel = next(kernel for kernel in kernels if "mma_sync" in kernel[0])
    text = wmma_kernel[0][wmma_kernel[0].rindex('extern "C"') :]
    setter = 'extern "C" void set_warp(int x, int y) { blockIdx.x = x; threadIdx.y = y; }'
    (tmp_path / "kernel.cc").write_text(f'#include "wmma.h"\n{text}\n{setter}')
    command = ["c++", "-std=c++17", "-shared", "-fPIC", f"-I{Path(__file__).parent}", "kernel.cc"]
    subprocess.run(command, cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "a.out"))

    rng = np.random.default_rng(0)
    data, weights = (rng.integers(-128, 128, shape).astype(dtype) for shape in shapes)
    expected = product(data, weights)
    output = np.full(expected.shape, -1, "int32" if dtype == "int8" else "float32")
    tensors = [tvm.runtime.tensor(array) for array in (weights, data, output)]
    threads, symbol = re.match(r".*?\((\d+)\) (\w+)", text).groups()
    warps = int(threads) // 32
    fragments = len(re.findall("store_matrix_sync", text))
    tile = fragments * {"hwnc_int4": 64}.get(name, 256)
    for index in range(expected.size // tile):
        library.set_warp(*divmod(index, warps))
        library[symbol](
            *(ctypes.c_void_p(np.from_dlpack(tensor).ctypes.data) for tensor in tensors)
        )
    np.testing.assert_array_equal(tensors[-1].numpy(), expected)
