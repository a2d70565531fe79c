"""Traces one call of a program on the host, when it was compiled for another target.

The Relax virtual machine runs normally, which reveals every launch. The kernels run through OpenCL
if possible, and are otherwise replaced by empty functions.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tvmbench.model.failures import WorkerFailure
from tvmbench.model.messages import Trace
from tvmbench.tvm_api import core
from tvmbench.tvm_api.launches import LaunchFilter, get_prim_funcs, is_host_function
from tvmbench.tvm_api.namespaces import tirx
from tvmbench.worker.devices.opencl import Emulator
from tvmbench.worker.execute.checked_run import CheckedRun

_MAX_EMULATED_BYTES = 2**24
_UNTENSORIZED_MESSAGE = (
    "OpenCL can't compile the tensorized kernels, so they ran in their form before tensorization; "
    "use a GPU, or --compile-only"
)


class HostEmulation:
    """Traces a program on the host.

    `untensorized` maps the name of each tensorized kernel to its form before tensorization. If any
    kernel does not run as it was compiled, the trace has a `skip_reason`.
    """

    def __init__(
        self,
        lowered: core.IRModule,
        target: Any,
        untensorized: Mapping[str, Any],
        emulate: bool,
        guarded: bool,
    ) -> None:
        self._lowered, self._target, self._untensorized = lowered, target, untensorized
        self._emulate, self._guarded = emulate, guarded

    def run(self, inputs: Sequence[str], directory: str) -> Trace:
        if not self._emulate:
            return self._trace_without_kernels(inputs)
        if sum(Path(path).stat().st_size for path in inputs) > _MAX_EMULATED_BYTES:
            message = f"its inputs are over {_MAX_EMULATED_BYTES >> 20} MiB, too large for OpenCL"
            return replace(self._trace_without_kernels(inputs), skip_reason=message)
        emulator = Emulator()
        try:
            executable, reason = self._compile_for_opencl(emulator)
        except Exception as error:  # a limitation of TVM's OpenCL or of PoCL is not a CUDA defect
            lines = re.sub(r'ir\.Op\(.*?name="(.*?)".*', r"\1", str(error)).splitlines()
            cause = next((line for line in lines if "error:" in line), lines[0])
            reason = f"OpenCL can't express its kernels ({cause.rpartition(': ')[2].strip()[:90]})"
            return replace(self._trace_without_kernels(inputs), skip_reason=reason)
        trace = self._make_checked_run(executable).run(inputs, directory)
        return replace(trace, skip_reason=reason)

    def _compile_for_opencl(self, emulator: Emulator) -> tuple[Any, str | None]:
        """Return the executable, and a reason if its kernels are not those that CUDA would run."""
        try:
            return emulator.compile(self._lowered.clone(), self._target), None
        except Exception:
            if not self._untensorized:
                raise
        module = self._replace_functions(self._untensorized)
        return emulator.compile(module, self._target), _UNTENSORIZED_MESSAGE

    def _trace_without_kernels(self, inputs: Sequence[str]) -> Trace:
        empty = {
            name: function.with_body(tirx.Evaluate(0))
            for name, function in get_prim_funcs(self._lowered).items()
            if not is_host_function(function)
        }
        executable = core.compile_module(
            self._replace_functions(empty), "llvm", relax_pipeline=None
        )
        run = self._make_checked_run(executable)
        try:
            return run.run(inputs, None)
        except WorkerFailure as failure:
            if not run.has_launched:  # the failure does not depend on the kernels
                raise
            message = f"its launches can't be traced without running the kernels: {failure}"
            raise WorkerFailure(message, by_tvm=False) from None

    def _replace_functions(self, replacements: Mapping[str, Any]) -> core.IRModule:
        module = self._lowered.clone()
        for name, function in get_prim_funcs(module).items():
            if name in replacements:
                module[name] = replacements[name].with_attr(
                    "global_symbol", function.attrs["global_symbol"]
                )
        return module

    def _make_checked_run(self, executable: Any) -> CheckedRun:
        launches = LaunchFilter(executable, get_prim_funcs(self._lowered))
        vm = core.VirtualMachine(executable, core.get_cpu())
        return CheckedRun(vm, launches, 1, self._guarded)
