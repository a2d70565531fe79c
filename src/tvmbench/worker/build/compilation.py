"""Compile one variant in two steps: the Relax passes, then code generation.

The steps are separate so that variants which lower to the same module can share code generation.
"""

import contextlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from tvmbench.model.errors import InvalidCase
from tvmbench.model.failures import MissingApi
from tvmbench.model.messages import BETWEEN_PASSES, LLVM, BuildRequest, CompileCost, Lowered, Stage
from tvmbench.model.tuned_marks import before_tensorize, rewrites_of
from tvmbench.model.tuning_choices import tuning
from tvmbench.model.variant import Fusion, Schedule
from tvmbench.tvm_api import core
from tvmbench.tvm_api.failure_attribution import attribute_failures
from tvmbench.tvm_api.target_scope import make_pass, use_target
from tvmbench.worker.build import non_finite, variant_passes
from tvmbench.worker.build.cost_meter import CostMeter
from tvmbench.worker.build.pass_instrument import create_stage_recorder
from tvmbench.worker.build.relax_module import build_graph_module
from tvmbench.worker.build.targets import (
    get_unsupported_reason,
    make_cpu_target,
    make_cuda_target,
    user_pipeline,
)
from tvmbench.worker.build.user_code import attribute_errors_to_case


@dataclass(frozen=True)
class MachineCode:
    """A variant after code generation."""

    executable: Any
    virtual_machine: Any | None
    """The loaded program, or None if it does not run on the host CPU."""
    cost: CompileCost
    """The cost of the TIR passes and of code generation."""

    def get_source(self, stage: Stage) -> str:
        """Return the program's LLVM IR, assembly or CUDA source."""
        libraries = [lib for lib in self.executable.mod.imports if lib.kind == "llvm"]
        if stage is Stage.CUDA:
            return "\n".join(
                device_module.inspect_source() for lib in libraries for device_module in lib.imports
            )
        source_format = "ll" if stage is Stage.LLVM else "asm"
        return "\n".join(lib.inspect_source(source_format) for lib in libraries)


class Compilation:
    """Compiles one variant, and passes the intermediate modules to `on_stage` and `after_pass`."""

    def __init__(
        self,
        request: BuildRequest,
        on_stage: Callable[[Stage, core.IRModule], None] = lambda stage, module: None,
        after_pass: Callable[[str, core.IRModule], None] = lambda name, module: None,
        module: core.IRModule | None = None,
    ) -> None:
        """Compile `module`, or if it is None, the graph of `request.case`."""
        self._module = module
        self.request, self._on_stage, self._after_pass = request, on_stage, after_pass
        settings, tools = request.settings, request.tools
        self.target = make_cuda_target(settings, tools) if tools else make_cpu_target(settings)
        self.unsupported_reason = None if tools else get_unsupported_reason(settings)
        self.stages: dict[Stage, core.IRModule] = {}
        """The module at each stage reached so far."""
        self.before_tensorize: dict[str, Any] = {}
        """The form of each tensorized CUDA kernel before tensorization."""
        if tools:
            from tvmbench.worker.build.nvcc import use_nvcc

            use_nvcc(tools, str(self.target.arch))
        with attribute_errors_to_case(settings.pipeline or ""):
            self._user_pipeline = user_pipeline(settings, self.target)
        self._executable: Any = None
        self.meter = CostMeter()
        self.lowering_costs: list[CompileCost] = []

    def lower(self) -> Lowered:
        case, settings = self.request.case, self.request.settings
        with attribute_failures():
            if self._module is None:
                module = build_graph_module(case, self.request.weights)
            else:
                module = self._module.clone()
        self._record_stage(Stage.RELAX, module)
        try:
            passes = variant_passes.make_case_passes(case, self.target)
        except InvalidCase as error:  # only for a bundled case: others are validated earlier
            raise MissingApi(str(error), by_tvm=False) from None
        skip_winograd = self._should_skip_winograd(module)
        records = settings.tuning.get(case.compute_digest(), {}) if settings.tuning else {}
        with (
            self._open_pass_context(),
            tuning(records) as choices,
            before_tensorize(self.before_tensorize),
        ):
            with use_target(self.target):
                for step in passes:
                    module = step(module)
            if (
                self.request.variant.fusion is Fusion.PLAIN
            ):  # `tvm.compile` lowers and builds in one call
                self._executable = core.compile_module(module, self.target)
            else:
                self.stages[Stage.LOWERED] = self._run_pipeline(module, skip_winograd)
        lowered = self.stages[Stage.LOWERED]
        rewrites = rewrites_of(lowered)
        cost = CompileCost.combine(self.lowering_costs)
        return Lowered(_hash_lowered_module(lowered), rewrites, cost, choices)

    def build(self) -> Any:
        """Build the executable, whose kernels are still LLVM IR. Call `lower` first."""
        if self._executable is None:
            with self._open_pass_context():
                lowered = self.stages[Stage.LOWERED].clone()
                self._executable = core.compile_module(lowered, self.target, relax_pipeline=None)
        return self._executable

    def generate(self) -> MachineCode:
        """Generate machine code. Call `lower` first."""
        tools, settings = self.request.tools, self.request.settings
        runs_locally = not (
            tools or settings.rpc or settings.compile_only or self.unsupported_reason
        )
        executable = self.build()
        with self._open_pass_context():
            # Loading runs the JIT compiler once here, instead of in every forked child.
            loaded = core.VirtualMachine(executable, core.get_cpu()) if runs_locally else None
        return MachineCode(executable, loaded, self.meter.collect_cost(LLVM))

    def _should_skip_winograd(self, module: core.IRModule) -> bool:
        if self.request.variant.schedule is not Schedule.TUNED:
            return False
        return self.request.has_non_finite_data or non_finite.has_non_finite_weights(module)

    def _make_variant_pipeline(self, skip_winograd: bool) -> Any:
        variant = self.request.variant
        if skip_winograd:
            fusion, threads = variant.fusion is Fusion.ON, variant.block_threads
            return non_finite.get_pipeline_without_winograd(self.target, fusion, threads)
        return variant_passes.make_variant_pipeline(variant, self.target)

    def _run_pipeline(self, module: core.IRModule, skip_winograd: bool) -> core.IRModule:
        with use_target(self.target):
            module = (self._user_pipeline or self._make_variant_pipeline(skip_winograd))(module)
            if Stage.LOWERED not in self.stages:  # the user's pipeline did not lower the module
                module = make_pass(core.get_pipeline, self.target, "default_build")(module)
        return module

    def _record_stage(self, stage: Stage, module: core.IRModule) -> None:
        if stage is Stage.TIR and stage in self.stages:  # each dialect is lowered separately
            module.update(self.stages[stage])
        self.stages[stage] = module
        if stage is Stage.LOWERED:
            self.lowering_costs.append(self.meter.collect_cost(BETWEEN_PASSES))
        self._on_stage(stage, module)

    @contextlib.contextmanager
    def _open_pass_context(self) -> Generator[None]:
        """Enter the case's `PassContext`, and measure the cost of the passes that run in it."""
        instruments = [
            create_stage_recorder(self._record_stage, self._after_pass, self.meter.record_elapsed)
        ]
        case = self.request.case
        options = {**case.context, "config": dict(case.config), "instruments": instruments}
        context = core.PassContext(**options)
        pipeline_file = (case.pipeline or "").rpartition(":")[0]
        with self.meter.measure(), attribute_failures(pipeline_file), context:
            yield


def _hash_lowered_module(lowered: core.IRModule) -> str:
    """Hash the functions and constants of `lowered`, ignoring the `op_pattern` attribute."""
    functions = {
        name: function.without_attr("op_pattern") for name, function in lowered.functions_items()
    }
    return f"{core.structural_hash(core.IRModule(functions)) % 2**64:016x}"
