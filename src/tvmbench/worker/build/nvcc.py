"""Compile CUDA source with nvcc, and read its register usage and instructions."""

import functools
import importlib.util
import multiprocessing
import os
import re
import shlex
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import tvm_ffi

from tvmbench.model.failures import WorkerFailure
from tvmbench.model.messages import CudaTools
from tvmbench.tvm_api.cuda import compile_cubin

_CALLBACK_NAME = "tvm_callback_cuda_compile"
_USAGE = re.compile(
    r"Function properties for (\w+_kernel\w*)\n.*?(\d+) bytes spill stores.*?Used (\d+) registers",
    re.S,
)
_SOURCE_FILE = re.compile(r"/\S*tvm_kernels\.\w+")
_OPCODE = re.compile(r"^\s+(?:@!?%\w+ +)?([a-z]\w+(?:\.\w+)*)[ \t;]", re.M)
# The opcode suffixes kept in the `instructions` metric. Others only specify types and rounding.
_RETAINED_SUFFIXES = ("global", "shared", "local", "load", "store", "mma", "sync")


@dataclass(frozen=True)
class NvccOutput:
    """nvcc's output, with its register, spill and instruction metrics."""

    cubin: bytes = b"//"
    """The compiled binary, or without nvcc, an empty PTX program."""
    metrics: dict[str, Any] = field(default_factory=dict)
    opcodes: tuple[str, ...] = ()
    """The PTX instructions, which show the effect of TVM's compiler flags."""


def _capture_nvcc_log(nvcc: str, log: Path) -> AbstractContextManager[object]:
    """Prepend to PATH a wrapper that writes nvcc's output to `log`, since TVM discards it."""
    wrapper, path = log.with_name("nvcc"), os.environ["PATH"]
    wrapper.write_text(
        f"#!/bin/sh\nPATH={shlex.quote(path)} "
        f'exec {shlex.quote(nvcc)} "$@" >{shlex.quote(str(log))} 2>&1\n'
    )
    wrapper.chmod(0o700)
    return mock.patch.dict(os.environ, PATH=f"{log.parent}{os.pathsep}{path}")


@functools.cache
def compile_with_nvcc(source: str, nvcc: str | None, arch: str) -> NvccOutput:
    """Compile `source` for `arch` through TVM's nvcc wrapper, so that TVM's default flags apply."""
    if not (nvcc and source):
        return NvccOutput()
    with tempfile.TemporaryDirectory() as directory:
        (log := Path(directory, "nvcc.log")).touch()
        options = ["-w", "--keep", f"--keep-dir={directory}"]
        try:
            with _capture_nvcc_log(nvcc, log):
                cubin = compile_cubin(source, arch, options)
        except RuntimeError as error:
            lines = log.read_text().splitlines() or str(error).splitlines()[-1:]
            lines = [_SOURCE_FILE.sub("kernels.cu", line) for line in lines]
            # Attribute only errors in the generated source to TVM. Others come from the toolkit.
            errors = [line for line in lines if re.match(r"(kernels\.cu\(|ptxas ).*error", line)]
            message = f"nvcc: {(errors or lines)[0]}"
            raise WorkerFailure(message, lines[1:6], by_tvm=bool(errors)) from None
        opcodes = tuple(_OPCODE.findall(next(Path(directory).glob("*.ptx")).read_text()))
        usage = _USAGE.findall(log.read_text())
        metrics = {
            "registers": max(int(registers) for *_, registers in usage),
            "spill_bytes": sum(int(spilled) for _, spilled, _ in usage),
            "instructions": sorted(set(map(_normalize_opcode, opcodes))),
        }
        return NvccOutput(bytes(cubin), metrics, opcodes)


def _normalize_opcode(opcode: str) -> str:
    name, *suffixes = opcode.split(".")
    return ".".join([name, *[suffix for suffix in suffixes if suffix in _RETAINED_SUFFIXES][:1]])


def _call_tvm_compiler(*args: Any) -> bytes:
    return bytes(_get_tvm_compiler()(*args))


@functools.cache
def _get_tvm_compiler() -> Any:
    """Return TVM's original callback. The first call must precede overriding that callback."""
    return tvm_ffi.get_global_func(_CALLBACK_NAME)


def use_nvcc(tools: CudaTools, arch: str) -> None:
    """Make TVM compile with its default, NVRTC, if NVRTC and a GPU are available, or else nvcc."""
    uses_nvrtc = tools.gpu and all(map(importlib.util.find_spec, ["cuda", "cuda.bindings"]))
    _get_tvm_compiler()

    def compile_source(source: str, *args: Any) -> bytearray:
        if not uses_nvrtc:
            return bytearray(compile_with_nvcc(str(source), tools.nvcc, arch).cubin)
        # NVRTC initializes the CUDA driver, which forked children then can't use, so isolate it.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return bytearray(pool.submit(_call_tvm_compiler, *map(str, [source, *args])).result())

    tvm_ffi.register_global_func(_CALLBACK_NAME, compile_source, override=True)
