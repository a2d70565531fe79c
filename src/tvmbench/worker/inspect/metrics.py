"""Derive findings and metrics from the loop nests of a program's kernels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvmbench.model.messages import Analysis, DataFlow, Launch, Memory, Trace
from tvmbench.model.result import PARALLEL_LAUNCH, WORKSPACE, Finding, Role
from tvmbench.worker.inspect.data_races import find_data_races
from tvmbench.worker.inspect.grids import compute_grid_metrics, iter_grids
from tvmbench.worker.inspect.indices import Buffer
from tvmbench.worker.inspect.kernel_analysis import KernelAnalysis
from tvmbench.worker.inspect.launch_limits import find_exceeded_limits
from tvmbench.worker.inspect.launch_metrics import LaunchAnalyzer, make_overwrite_finding
from tvmbench.worker.inspect.loops import KernelLoops, read_loops

# TVM allocates temporaries of this size or more from the workspace pool, not on the stack.
_MIN_WORKSPACE_BYTES = 1024


class LoopAnalyzer:
    """Derives findings and metrics from a program's kernels and their launches."""

    def __init__(self, functions: Mapping[str, Any], gpu_arch: str = "") -> None:
        """Analyze `functions`, the program's PrimFuncs after buffer flattening."""
        self._functions, self._gpu_arch = functions, gpu_arch
        self._analyses: dict[Launch, KernelAnalysis] = {}

    def _analyze_kernel(self, launch: Launch) -> KernelAnalysis:
        name = launch.name
        if name not in self._functions:  # an external library function
            return KernelAnalysis(name, KernelLoops())
        sizes = [replace(a, address=0) if isinstance(a, Memory) else a for a in launch.arguments]
        key = Launch(name, tuple(sizes))
        if key not in self._analyses:
            self._analyses[key] = KernelAnalysis(name, read_loops(self._functions[name], sizes))
        return self._analyses[key]

    def find_violations(self, launches: Sequence[Launch], threads: int) -> list[Finding]:
        """Return the first violation that static analysis proves in each of `launches`.

        Of the launch's other violations, the first of each check is added as evidence, excluding
        out-of-bounds reads.
        """
        findings = []
        for launch in launches:
            violations = self._iter_violations(launch, threads)
            if first := next(violations, None):
                additional = {f.check: f for f in [*violations][::-1] if " reads " not in f.message}
                findings.append(
                    first.add_evidence(f"also: {f.message}" for f in additional.values())
                )
        return list(dict.fromkeys(findings))

    def _iter_violations(self, launch: Launch, threads: int) -> Iterator[Finding]:
        analysis = self._analyze_kernel(launch)
        for device_launch in analysis.loops.device_launches:
            yield from find_exceeded_limits(device_launch, launch.name, self._gpu_arch)
        yield from analysis.bounds_findings
        for buffer, memory in _bind_parameters(launch, analysis).items():
            if memory.read_only and analysis.has_certain_write(buffer):
                yield make_overwrite_finding(launch.name, launch.arguments.index(memory))
        if threads > 1:
            yield from find_data_races(analysis)

    def count_operations(self, launch: Launch) -> int:
        return self._analyze_kernel(launch).operation_count

    def analyze(
        self, launches: Sequence[Launch], trace: Trace, analyzer: LaunchAnalyzer
    ) -> Analysis:
        """Return the analysis of `analyzer`, extended with the metrics that need the loop nests."""
        analyses = list(map(self._analyze_kernel, launches))
        analysis = analyzer.analyze(launches, trace, list(map(_get_data_flow, launches, analyses)))
        kernels = analysis.launches
        metrics = {
            "kernels": sum(len(kernel.grids) or 1 for kernel in kernels),
            "layout_kernels": sum(kernel.role is Role.LAYOUT for kernel in kernels),
            "constant_kernels": sum(kernel.constant for kernel in kernels),
            "bytes_read": sum(item.count_bytes(item.loads) for item in analyses),
            "bytes_written": sum(kernel.bytes_written for kernel in kernels),
            "temp_bytes": _count_temporary_bytes(trace, analyses),
            "arithmetic_ops": sum(item.arithmetic_count for item in analyses),
            "parallel_loops": sum(len(item.loops.parallel) for item in analyses),
            "vector_loops": sum(len(item.loops.vector_loops) for item in analyses),
            "intrinsics": sorted({name for item in analyses for name in item.intrinsics}),
            "geometry": [_format_parallel_extents(item.loops) for item in analyses],
        }
        if self._gpu_arch:
            metrics |= compute_grid_metrics([grid for kernel in kernels for grid in kernel.grids])
        return replace(analysis, metrics={**analysis.metrics, **metrics})


def _get_data_flow(launch: Launch, analysis: KernelAnalysis) -> DataFlow:
    memories = _bind_parameters(launch, analysis)
    return DataFlow(
        reads=tuple(memory for buffer, memory in memories.items() if analysis.loads[buffer]),
        writes=tuple(memory for buffer, memory in memories.items() if analysis.stores[buffer]),
        copied=tuple(memories[source] for source, _ in analysis.copies or ()),
        bytes_written=analysis.count_bytes(analysis.stores),
        moves_data=analysis.moves_data,
        grids=tuple(iter_grids(analysis)),
        call_counts={
            PARALLEL_LAUNCH: analysis.loops.parallel_launches,
            WORKSPACE: _count_workspace_allocations(analysis.loops),
        },
    )


def _bind_parameters(launch: Launch, analysis: KernelAnalysis) -> dict[Buffer, Memory]:
    tensors = (argument for argument in launch.arguments if isinstance(argument, Memory))
    return dict(zip(analysis.loops.parameters, tensors, strict=False))


def _count_temporary_bytes(trace: Trace, analyses: Sequence[KernelAnalysis]) -> int:
    """Return the bytes of the intermediate tensors and of the kernels' off-chip temporaries."""
    # Memory is reused, so a result is the last tensor that was allocated at its address.
    size_by_address = {memory.address: memory.size for memory in trace.allocated}
    result_addresses = {memory.address for memory in trace.results}
    result_bytes = sum(size_by_address.get(address, 0) for address in result_addresses)
    workspace_bytes = sum(
        buffer.size
        for analysis in analyses
        for buffer in set(analysis.loops.temporaries) - analysis.loops.on_chip
    )
    return sum(memory.size for memory in trace.allocated) - result_bytes + workspace_bytes


def _format_parallel_extents(loops: KernelLoops) -> str:
    return " + ".join(str(loop.extent) for loop in loops.parallel) or "serial"


def _count_workspace_allocations(loops: KernelLoops) -> int:
    """Return a kernel's number of workspace allocations, counting each loop iteration."""
    large = (buffer for buffer in loops.temporaries if buffer.size >= _MIN_WORKSPACE_BYTES)
    return sum(math.prod(loop.extent for loop in buffer.enclosing_loops) for buffer in large)
