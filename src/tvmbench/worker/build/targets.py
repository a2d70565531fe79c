"""Create and validate the target and the pipeline from `--target-config` and `--pipeline`."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tvmbench.model.messages import CudaTools, Settings
from tvmbench.tvm_api import core
from tvmbench.tvm_api.namespaces import ir, llvm
from tvmbench.worker.build.user_code import load_function

_MODULE_PARAMETER_NAMES = ("mod", "module")
_SYSTEMS = {"android": "android", "linux": "linux", "apple": "apple|darwin", "windows": "windows"}
# LLVM's other CPU features are tuning hints, or instructions that kernels never use.
_EXTENSION = re.compile(
    r"sse\d|ssse3|avx|amx|fma|f16c|bmi|lzcnt|popcnt|movbe|gfni|xop|tbm"
    r"|neon$|sve|sme|dotprod|i8mm|bf16|fullfp16|fp16fml"
)


def _get_target_options(settings: Settings, kind: str) -> Mapping[str, Any]:
    return settings.target if settings.target and settings.target["kind"] == kind else {}


def make_cpu_target(settings: Settings) -> core.Target:
    """Return the user's LLVM target. The default is the host CPU, or a generic CPU with RPC."""
    native = {} if settings.rpc else {"mcpu": core.get_system_cpu()}
    return core.Target({"kind": "llvm", **(_get_target_options(settings, "llvm") or native)})


def make_cuda_target(settings: Settings, tools: CudaTools) -> core.Target:
    """Return the CUDA target. dlight needs per-block limits; the defaults hold on every GPU."""
    limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152}
    options = _get_target_options(settings, "cuda")
    return core.Target({"kind": "cuda", "arch": tools.arch, **limits, **options})


def user_pipeline(settings: Settings, target: core.Target) -> Callable[[Any], Any] | None:
    """Load `settings.pipeline` as a callable that takes a module, or return None if it is unset.

    It may name a pass, a function of the module and optionally the target, or a function that
    optionally takes the target and returns a pass.
    """
    if not settings.pipeline:
        return None
    sys.path.append(settings.pipeline_directory)  # last, so that it can't shadow TVM
    if ".py:" in settings.pipeline:
        function: Callable[..., Any] = load_function(
            str(Path(settings.pipeline_directory, settings.pipeline))
        )
    else:
        function = pkgutil.resolve_name(settings.pipeline)
    if isinstance(function, ir.transform.Pass):
        return lambda module: function(module)
    required = [
        n for n, p in inspect.signature(function).parameters.items() if p.default is p.empty
    ]
    if len(required) == 2 or (required and required[0] in _MODULE_PARAMETER_NAMES):
        return lambda module: function(*(module, target)[: len(required)])
    pipeline: Callable[[Any], Any] = function(*[target][: len(required)])
    if not callable(pipeline):
        raise TypeError(f"the function returned {type(pipeline).__name__}, which is not a pass")
    return pipeline


def _get_triple(target: Any) -> str:
    return str(target.attrs.get("mtriple") or llvm.get_system_triple())


def _parse_triple(triple: str) -> tuple[str, str | None]:
    """Return the normalized architecture and operating system of an LLVM `triple`."""
    system = next((name for name, pattern in _SYSTEMS.items() if re.search(pattern, triple)), None)
    return triple.partition("-")[0].replace("arm64", "aarch64"), system


def _get_extensions(target: Any) -> set[str]:
    """Return the instruction set extensions that LLVM may use in a kernel for `target`."""
    return set(filter(_EXTENSION.match, map(str, llvm.get_cpu_features(target))))


def get_unsupported_reason(settings: Settings) -> str | None:
    """Return why this machine can't run code for the user's target, or None if it can."""
    if settings.rpc or not _get_target_options(settings, "llvm"):
        return None
    target, host = make_cpu_target(settings), make_cpu_target(Settings())
    if _parse_triple(_get_triple(target)) != _parse_triple(_get_triple(host)):
        return f"this machine can't run code for {_get_triple(target)}"
    if missing := sorted(_get_extensions(target) - _get_extensions(host)):
        return f"this processor lacks {', '.join(missing[:4])}"
    return None


def _make_configured_target(settings: Settings) -> core.Target:
    is_cuda = _get_target_options(settings, "cuda")
    return make_cuda_target(settings, CudaTools()) if is_cuda else make_cpu_target(settings)


def find_target_error(settings: Settings) -> str | None:
    """Return why TVM rejects `settings.target`, or None if it is valid."""
    try:
        target = _make_configured_target(settings)
        cpu = not _get_target_options(settings, "cuda") and target.attrs.get("mcpu")
        is_unknown_cpu = cpu and not llvm.is_valid_cpu(str(cpu), _get_triple(target))
    except Exception as error:
        return str(error)
    return f"LLVM has no processor {str(cpu)!r}" if is_unknown_cpu else None


def find_settings_error(settings: Settings) -> str | None:
    """Return why the target or the pipeline can't be used, or None if both can."""
    if message := find_target_error(settings):
        return f"--target-config: {message}"
    try:
        user_pipeline(settings, _make_configured_target(settings))
    except Exception as error:
        return f"--pipeline {settings.pipeline}: {type(error).__name__}: {error}"
    return None
