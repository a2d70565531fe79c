"""Finds the tools that compile and run CUDA.

Probing initializes the drivers, so call these functions only in a child process.
"""

import contextlib
import ctypes
import os
import shutil
from pathlib import Path
from typing import Any

from tvmbench.model.failures import WorkerFailure
from tvmbench.model.messages import CudaTools
from tvmbench.tvm_api import compat, core
from tvmbench.tvm_api.lazy_imports import import_with_fallback


def find_opencl_device() -> Any:
    """Return PoCL's CPU device, which reads the host's memory in place."""
    opencl = import_with_fallback("pyopencl")
    platforms = (
        platform for platform in opencl.get_platforms() if "pocl" in platform.version.lower()
    )
    devices = (device for platform in platforms for device in platform.get_devices())
    return next(device for device in devices if device.type & opencl.device_type.CPU)


def _is_present(gpu: Any) -> bool:
    with contextlib.suppress(RuntimeError):  # raised if TVM has no CUDA runtime
        return bool(gpu.exist)
    return False


def _diagnose_missing_runtime() -> str | None:
    """Return why TVM's CUDA runtime is not loaded, or None. TVM ignores the load error."""
    if core.get_global_func("device_api.cuda", allow_missing=True):
        return None
    directory = Path(compat.get_loaded_libraries()["tvm_runtime"]._name).parent
    if not (library := next(directory.glob("*tvm_runtime_cuda.*"), None)):
        return "this TVM was built without a CUDA runtime"
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        return f"TVM's CUDA runtime does not load ({str(error).replace(f'{directory}/', '')})"
    return "TVM has not loaded its CUDA runtime"


def _has_driver_gpu() -> bool:
    count = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value > 0


def find_tools(gpu: Any) -> CudaTools:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)
    if _is_present(gpu):
        if nvcc:
            arch = "sm_" + str(gpu.compute_version).replace(".", "")
            return CudaTools(nvcc, gpu=str(gpu.device_name), arch=arch)
        cause = None
    elif (cause := _diagnose_missing_runtime()) and _has_driver_gpu():
        raise WorkerFailure(
            f"this machine has a GPU, but {cause}. If a library is missing, put its directory on "
            "LD_LIBRARY_PATH; to check without the GPU, set CUDA_VISIBLE_DEVICES=''.",
            by_tvm=False,
        )
    with contextlib.suppress(Exception):  # pyopencl, PoCL or its CPU device is missing
        return CudaTools(nvcc, opencl=str(find_opencl_device().name), missing_runtime_reason=cause)
    return CudaTools(nvcc, missing_runtime_reason=cause)
