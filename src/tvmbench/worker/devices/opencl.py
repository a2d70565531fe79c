"""Runs a module that was scheduled for CUDA on the host CPU, through OpenCL.

TVM generates the OpenCL source, and its host code and virtual machine issue the launches. Only
TVM's OpenCL runtime is replaced, because the published wheels don't include it.
"""

import ctypes
import functools
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm_ffi

from tvmbench.tvm_api import compat, core
from tvmbench.tvm_api.lazy_imports import import_with_fallback
from tvmbench.worker.devices.cuda_tools import find_opencl_device

# CUDA's `__dp4a` adds the dot product of two vectors of four bytes to an integer.
_DP4A = (
    "#define __dp4a(a, b, c) "
    "((c) + (a).s0 * (b).s0 + (a).s1 * (b).s1 + (a).s2 * (b).s2 + (a).s3 * (b).s3)\n"
)
# PoCL does not support `half`, but its compiler has the equivalent `_Float16`.
_OVERLOAD = "static half __attribute__((overloadable))"
_HALF = "\n".join(
    [
        "#define half _Float16",
        *(
            f"#undef convert_{name}\n#define convert_{name}(x) (({name})(x))"
            for name in ("half", "float", "double", "char", "uchar", "short", "int", "long")
        ),
        *(
            f"{_OVERLOAD} {name}(half x) {{ return {name}((float)x); }}"
            for name in ("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "fabs", "floor", "ceil")
        ),
        *(
            f"{_OVERLOAD} {name}(half a, half b) {{ return {name}((float)a, (float)b); }}"
            for name in ("min", "max", "pow")
        ),
    ]
)


class Emulator:
    """Compiles a module for OpenCL, and launches its kernels through PoCL."""

    def __init__(self) -> None:
        self._cl = import_with_fallback("pyopencl")
        self._context = self._cl.Context([find_opencl_device()])
        self._queue = self._cl.CommandQueue(self._context)
        self._generate = core.get_global_func("target.build.opencl")
        tvm_ffi.register_global_func("target.build.opencl", self._build_kernels, override=True)

    def compile(self, module: core.IRModule, cuda: Any) -> Any:
        limits = ("max_num_threads", "max_threads_per_block", "max_shared_memory_per_block")
        options = {name: int(cuda.attrs[name]) for name in limits}
        target = core.Target({"kind": "opencl", "target_device_type": 1, **options}, "llvm")
        # TVM's OpenCL backend lacks the wide half and byte vectors of its CUDA backend.
        with core.PassContext(config={"tirx.disable_vectorize": True}):
            return core.compile_module(module, target, relax_pipeline=None)

    def _build_kernels(self, kernels: core.IRModule, target: Any) -> None:
        """Compile `kernels` with PoCL, and register each as a global function for the host code."""
        source = _DP4A + self._generate(kernels, target).inspect_source()
        source, half_block_count = re.subn(r"#ifdef cl_khr_fp16.*?#endif", "", source, flags=re.S)
        if half_block_count:
            source = f"{_HALF}\n{source}"
        source = re.sub(r"(?<=\d)h\b", "f16", source)
        # PoCL names files after kernels, and crashes on the long name of a large fused kernel.
        names = {name.name_hint: f"kernel{n}" for n, name in enumerate(kernels.get_global_vars())}
        source = re.sub(r"\w+(?=\()", lambda match: names.get(match[0], match[0]), source)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = self._cl.Program(self._context, source).build(cache_dir=False)
        for name, function in kernels.functions_items():
            kernel = self._cl.Kernel(program, names[name.name_hint])
            tags = list(map(str, function.attrs["tirx.kernel_launch_params"]))
            dtypes = list(map(compat.get_dtype, function.params))
            launch = functools.partial(self._launch, kernel, dtypes, tags)
            tvm_ffi.register_global_func(name.name_hint, launch, override=True)

    def _launch(self, kernel: Any, dtypes: Sequence[str], tags: Sequence[str], *args: Any) -> None:
        extents = dict(zip(tags, args[len(dtypes) :], strict=True))
        threads = [extents.get(f"threadIdx.{axis}", 1) for axis in "xyz"]
        grid = [
            extents.get(f"blockIdx.{axis}", 1) * n for axis, n in zip("xyz", threads, strict=True)
        ]
        arguments = [
            self._wrap_address(value.value)
            if isinstance(value, ctypes.c_void_p)
            else np.dtype(t).type(value)
            for t, value in zip(dtypes, args, strict=False)
        ]
        kernel.set_args(*arguments)
        self._cl.enqueue_nd_range_kernel(self._queue, kernel, grid, threads).wait()

    def _wrap_address(self, address: Any) -> Any:
        """Wrap a host address as an OpenCL buffer. PoCL uses it in place and ignores its size."""
        memory = ctypes.c_char.from_address(address)
        return self._cl.Buffer(self._context, self._cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
