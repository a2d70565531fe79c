"""The objects that a compiler process serves: `Compiler`, then `LoweredProgram`, then `Program`.

Methods that belong to an optional capability import its modules locally, so that the core still
works if those imports fail.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tvmbench.ipc.server import report_progress
from tvmbench.machine.clock import pin_threads
from tvmbench.model.failures import MissingApi
from tvmbench.model.messages import (
    LLVM,
    Analysis,
    BuildRequest,
    CompileCost,
    DataFlow,
    KernelSubset,
    Launch,
    Linked,
    Lowered,
    Placement,
    Stage,
    Trace,
)
from tvmbench.model.result import Finding
from tvmbench.tvm_api import core
from tvmbench.tvm_api.failure_attribution import attribute_failures
from tvmbench.tvm_api.launches import LaunchFilter, get_prim_funcs
from tvmbench.tvm_api.lazy_imports import block_slow_imports
from tvmbench.tvm_api.runtime import load_tensor, start_threads
from tvmbench.worker.build.compilation import Compilation, MachineCode
from tvmbench.worker.build.pass_instrument import list_fused_operators
from tvmbench.worker.build.pass_timing import measure_warm_cost
from tvmbench.worker.execute import memory_placement
from tvmbench.worker.execute.call_timer import CallTimer, create_kernel_subset_timer
from tvmbench.worker.execute.checked_run import CheckedRun
from tvmbench.worker.execute.copy_detection import CopyDetector
from tvmbench.worker.execute.timer import ProgramTimer
from tvmbench.worker.inspect.assembly import Assembly, hash_lines
from tvmbench.worker.inspect.cuda_source import CudaSource
from tvmbench.worker.inspect.launch_metrics import LaunchAnalyzer

if TYPE_CHECKING:
    from tvmbench.worker.build.nvcc import NvccOutput
    from tvmbench.worker.devices.device_run import DeviceRun
    from tvmbench.worker.devices.host_emulation import HostEmulation
    from tvmbench.worker.inspect.metrics import LoopAnalyzer

_PARALLEL_LAUNCH = re.compile(r"^\t[a-z].*TVMBackendParallelLaunch", re.MULTILINE)


class Compiler:
    """Compiles one variant. Each method starts a new compilation."""

    def __init__(self, request: BuildRequest, module: core.IRModule | None = None) -> None:
        self._request = request
        self._create_compilation = functools.partial(Compilation, request, module=module)
        memory_placement.shift_addresses()

    def lower(self, allow_slow_imports: bool) -> "LoweredProgram":
        compilation = self._create_compilation()
        with contextlib.nullcontext() if allow_slow_imports else block_slow_imports():
            return LoweredProgram(compilation, compilation.lower())

    def report_stages(self, stages: Sequence[Stage]) -> None:
        """Send each of `stages` as text once it is reached, in case a later stage fails."""

        def show_module(stage: Stage, module: core.IRModule) -> None:
            if stage in stages:
                report_progress((stage, module.script()))

        compilation = self._create_compilation(on_stage=show_module)
        compilation.lower()
        code = compilation.generate()
        for stage in (Stage.LLVM, Stage.ASM, Stage.CUDA):
            if stage in stages and (stage is not Stage.CUDA or self._request.tools):
                report_progress((stage, code.get_source(stage)))

    def trace_passes(self) -> list[tuple[str, str]]:
        """Return each pass's name and the canonical IR after it, up to `MakePackedAPI`."""
        from tvmbench.worker.inspect.canonical_ir import format_canonical_ir

        modules = []

        def record_module(name: str, module: core.IRModule) -> None:
            modules.append((name, module.clone()))

        compilation = self._create_compilation(after_pass=record_module)
        compilation.lower()
        compilation.generate()
        before_wrappers = itertools.takewhile(lambda entry: entry[0] != "MakePackedAPI", modules)
        return [(name, format_canonical_ir(module)) for name, module in before_wrappers]

    def measure_build_cost(self, processor: int, inputs: Sequence[str]) -> CompileCost:
        """Measure a compilation on `processor`. The peak memory includes one call on `inputs`."""
        pin_threads(1, processor)
        compilation = self._create_compilation()
        lowered, code = compilation.lower(), compilation.generate()
        if code.virtual_machine is not None:
            start_threads(1)
            with attribute_failures():
                code.virtual_machine["main"](*map(load_tensor, inputs))
        return CompileCost.combine([lowered.cost, code.cost, compilation.meter.collect_cost(LLVM)])

    def measure_warm_cost(self, processor: int) -> CompileCost:
        pin_threads(1, processor)
        return measure_warm_cost(self._create_compilation)


class LoweredProgram:
    """A variant after the Relax passes and before code generation."""

    def __init__(self, compilation: Compilation, summary: Lowered) -> None:
        self._compilation, self._summary = compilation, summary

    def get_summary(self) -> Lowered:
        return self._summary

    def build(self) -> None:
        """Run the steps of `link` that precede loading, so that forked children share them."""
        self._compilation.build()

    def link_at_new_address(self) -> "Program":
        """Like `link`, but load the code at a random address, which differs between children."""
        self._padding = memory_placement.map_random_padding()
        return self.link()

    def link(self) -> "Program":
        return Program(self._compilation, self._compilation.generate())


class Program:
    """A compiled variant. This process analyzes it, and only forked children run it."""

    def __init__(self, compilation: Compilation, code: MachineCode) -> None:
        self._compilation, self._code, self._stages = compilation, code, compilation.stages
        self._tools = compilation.request.tools
        self._kernels = get_prim_funcs(self._stages[Stage.LOWERED])
        self._gpu_arch = str(compilation.target.arch) if self._tools else ""

    @functools.cached_property
    def _source(self) -> str:
        return self._code.get_source(Stage.CUDA if self._tools else Stage.ASM)

    @functools.cached_property
    def _kernel_listings(self) -> Assembly | CudaSource:
        return CudaSource(self._source) if self._tools else Assembly(self._source)

    @functools.cached_property
    def _launch_analyzer(self) -> LaunchAnalyzer:
        groups = list_fused_operators(self._stages.get(Stage.GROUPED))
        return LaunchAnalyzer(self._kernels, self._kernel_listings, groups)

    @functools.cached_property
    def _loop_analyzer(self) -> "LoopAnalyzer":
        from tvmbench.worker.inspect.metrics import LoopAnalyzer

        if self._kernels and Stage.TIR not in self._stages:
            raise MissingApi("no known buffer-flattening pass was run", by_tvm=False)
        return LoopAnalyzer(
            get_prim_funcs(self._stages[Stage.TIR]) if self._kernels else {}, self._gpu_arch
        )

    @property
    def _is_inplace(self) -> bool:
        if self._compilation.request.case.is_graph:
            return False
        from tvmbench.worker.build.user_module import has_inplace_updates

        return has_inplace_updates(self._stages[Stage.RELAX])

    def _compile_with_nvcc(self) -> "NvccOutput | None":
        if not self._tools:
            return None
        from tvmbench.worker.build.nvcc import compile_with_nvcc

        return compile_with_nvcc(self._source, self._tools.nvcc, self._gpu_arch)

    def _create_launch_filter(self) -> LaunchFilter:
        return LaunchFilter(self._code.executable, self._kernels)

    def get_summary(self) -> Linked:
        self._compile_with_nvcc()  # raises if nvcc rejects the source, as a compile failure
        parallel = bool(_PARALLEL_LAUNCH.search(self._source))
        return Linked(parallel, self._code.cost, self._compilation.unsupported_reason)

    def get_kernel_code(self, name: str) -> list[str]:
        return self._kernel_listings.get_kernel_code(name)

    def find_violations(self, launches: Sequence[Launch], threads: int) -> list[Finding]:
        return self._loop_analyzer.find_violations(launches, threads)

    def count_operations(self, launch: Launch) -> int:
        return self._loop_analyzer.count_operations(launch)

    def analyze_loops(self, launches: Sequence[Launch], trace: Trace) -> Analysis:
        return self._add_nvcc_metrics(
            self._loop_analyzer.analyze(launches, trace, self._launch_analyzer)
        )

    def analyze_launches(
        self, launches: Sequence[Launch], trace: Trace, flows: Sequence[DataFlow] | None
    ) -> Analysis:
        return self._add_nvcc_metrics(self._launch_analyzer.analyze(launches, trace, flows))

    def _add_nvcc_metrics(self, analysis: Analysis) -> Analysis:
        if not ((compiled := self._compile_with_nvcc()) and compiled.opcodes):
            return analysis
        code_hash = hash_lines([analysis.metrics["code_hash"], *sorted(compiled.opcodes)])
        metrics = {**analysis.metrics, **compiled.metrics, "code_hash": code_hash}
        return replace(analysis, metrics=metrics)

    def start_copy_detector(self, threads: int) -> CopyDetector:
        return CopyDetector(self._code.virtual_machine, self._create_launch_filter(), threads)

    def start_checked_run(self, threads: int, guarded: bool) -> "CheckedRun | HostEmulation":
        if (machine := self._code.virtual_machine) is not None:
            return CheckedRun(
                machine, self._create_launch_filter(), threads, guarded, self._is_inplace
            )
        from tvmbench.worker.devices.host_emulation import HostEmulation

        lowered, target = self._stages[Stage.LOWERED], self._compilation.target
        compile_only = self._compilation.request.settings.compile_only
        emulate = bool(self._tools and self._tools.opencl) and not compile_only
        return HostEmulation(lowered, target, self._compilation.before_tensorize, emulate, guarded)

    def start_device_run(
        self, inputs: Sequence[str], placement: Placement, extra_timeout: float
    ) -> "DeviceRun":
        from tvmbench.worker.devices.device_run import DeviceRun

        request = self._compilation.request
        if rpc := request.settings.rpc:
            rpc = replace(rpc, timeout=rpc.timeout + int(extra_timeout))
        return DeviceRun(self._code.executable, request.variant.target, rpc, placement, inputs)

    def launch_start_timer(
        self, serve: Callable[[], None], _: object, placement: Placement
    ) -> None:
        """Run the server loop of `start_timer` on a new heap.

        `ipc.server` finds this hook by its name.
        """
        memory_placement.run_on_new_heap(serve, placement.seed)

    def start_timer(self, inputs: Sequence[str], placement: Placement) -> ProgramTimer:
        load = functools.partial(core.VirtualMachine, self._code.executable, core.get_cpu())
        return ProgramTimer(load, self._create_launch_filter(), inputs, placement, self._is_inplace)

    launch_start_subset_timer = launch_start_timer

    def start_subset_timer(self, kernel_subset: KernelSubset, placement: Placement) -> CallTimer:
        return create_kernel_subset_timer(
            self._create_launch_filter().library, kernel_subset, placement
        )
