"""Derive the metrics that need no IR from a call's launches and its machine code."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tvmbench.model.messages import Analysis, DataFlow, Launch, Trace
from tvmbench.model.result import KERNEL_LAUNCH, Finding, Kernel, Role
from tvmbench.model.tuned_marks import rule_of
from tvmbench.worker.build.pass_instrument import strip_numeric_suffix
from tvmbench.worker.inspect import assembly
from tvmbench.worker.inspect.cuda_source import CudaSource


def make_overwrite_finding(kernel: str, argument: int) -> Finding:
    """Return the finding for a `kernel` that writes to a read-only `argument` (0-based)."""
    message = f"{kernel} overwrites its argument {argument + 1}, which is an input or a weight"
    return Finding("bounds", message)


class LaunchAnalyzer:
    """Describes the launches of a program, given its PrimFuncs and its fused operator `groups`."""

    def __init__(
        self,
        functions: Mapping[str, Any],
        code: assembly.Assembly | CudaSource,
        groups: Mapping[str, tuple[str, ...]],
    ) -> None:
        self._functions, self._code, self._groups = functions, code, groups

    def analyze(
        self, launches: Sequence[Launch], trace: Trace, flows: Sequence[DataFlow] | None
    ) -> Analysis:
        """Describe `launches` and compute their metrics. `copy_kernels` requires `flows`."""
        code = {launch.name: self._get_code(launch.name) for launch in launches}
        launch_flows = flows or [DataFlow()] * len(launches)
        kernels = self._describe_kernels(launches, launch_flows, code, trace)
        metrics: dict[str, Any] = {
            "code_size": sum(map(assembly.count_instructions, code.values())),
            "code_hash": assembly.hash_lines([kernel.code_hash for kernel in kernels]),
        }
        if isinstance(self._code, assembly.Assembly):  # a CUDA function may launch several kernels
            metrics["kernels"] = len(kernels)
        if flows is not None:
            metrics["copy_kernels"] = sum(kernel.role is Role.COPY for kernel in kernels)
        return Analysis(metrics, kernels, self._count_runtime_calls(launches, launch_flows, trace))

    def _get_code(self, name: str) -> list[str]:
        lines = self._code.get_kernel_code(name)
        # On a GPU, a function that only calls a library has no device kernel.
        if not lines and name in self._functions and isinstance(self._code, assembly.Assembly):
            raise ValueError(f"the assembly has no code for the kernel {name}")
        return lines

    def _count_runtime_calls(
        self, launches: Sequence[Launch], flows: Sequence[DataFlow], trace: Trace
    ) -> dict[str, int]:
        calls = Counter(trace.builtin_calls)
        for launch, flow in zip(launches, flows, strict=True):
            calls[KERNEL_LAUNCH if launch.name in self._functions else launch.name] += 1
            if isinstance(self._code, assembly.Assembly):
                callees = self._code.find_library_calls(launch.name)
                calls.update({name: flow.call_counts.get(name) or 1 for name in callees})
        return dict(sorted(calls.items()))

    def _describe_kernels(
        self,
        launches: Sequence[Launch],
        flows: Sequence[DataFlow],
        code: Mapping[str, list[str]],
        trace: Trace,
    ) -> tuple[Kernel, ...]:
        last_writer = {
            memory.address: index for index, flow in enumerate(flows) for memory in flow.writes
        }
        arguments = {memory.address for memory in trace.arguments}
        input_dependent = arguments | {memory.address for memory in trace.allocated}
        kernels = []
        for index, (launch, flow) in enumerate(zip(launches, flows, strict=True)):
            sources = {memory.address for memory in flow.reads}
            written = {memory.address for memory in flow.writes}
            is_constant = bool(sources) and not sources & input_dependent
            input_dependent = (
                input_dependent - written if is_constant else input_dependent | written
            )

            role = Role.LAYOUT if flow.moves_data else Role.COMPUTE
            if copied := {memory.address for memory in flow.copied}:
                results = {r.address for r in trace.results if last_writer.get(r.address) == index}
                role = Role.PASSTHROUGH if copied <= arguments and written <= results else Role.COPY
            kernels.append(
                Kernel(
                    name=launch.name,
                    operators=self._groups.get(launch.name, (strip_numeric_suffix(launch.name),)),
                    role=role,
                    reads=tuple(memory.shape for memory in flow.reads),
                    writes=tuple(memory.shape for memory in flow.writes),
                    bytes_written=flow.bytes_written,
                    constant=is_constant,
                    rule=rule_of(self._functions.get(launch.name)),
                    code_hash=assembly.hash_lines(code[launch.name]),
                    grids=flow.grids,
                )
            )
        return tuple(kernels)
