"""Builds TVM's default pipeline for a target, with extension points for rewrites and schedules."""

from collections.abc import Sequence
from typing import Any

from tvmbench.tvm_api import core
from tvmbench.tvm_api.lookup import find_required
from tvmbench.tvm_api.namespaces import ir
from tvmbench.tvm_api.target_scope import make_pass, use_target

_FUSION_PASSES = ("FuseOps", "FuseTIR")
# Later versions replace `Buffer` with `Tensor` in the names of these TIR passes.
_RENAMED_PASSES = (
    "CompactBufferAllocation",
    "FlattenBuffer",
    "LowerMatchBuffer",
    "PlanAndUpdateBufferAllocationLocation",
)
RETIRED_PASSES = ("AdjustMatmulOrder",)
"""The passes that a version after 0.27 has removed without a successor."""


def list_pass_factories() -> dict[str, Any]:
    """Return TVM's pass factories by the names that a case's `passes` can use."""
    # Versions differ in which of the two TIR packages has a pass.
    prefixes = {"relax.transform": "", "tirx.transform": "tirx.", "s_tir.transform": "tirx."}
    factories = {
        prefix + name: factory
        for path, prefix in prefixes.items()
        for name, factory in vars(find_required(path)).items()
        if name[0].isupper()
    }
    for name in _RENAMED_PASSES:
        aliases = f"tirx.{name}", f"tirx.{name.replace('Buffer', 'Tensor')}"
        if factory := next(filter(None, map(factories.get, aliases)), None):
            factories |= dict.fromkeys(aliases, factory)
    return factories | {"get_pipeline": core.get_pipeline}


def list_dlight_passes(target: Any) -> list[Any]:
    """Return the passes that apply dlight's rules for a CPU."""
    dlight = find_required("s_tir.dlight")
    return [
        make_pass(dlight.ApplyDefaultSchedule, target, dlight.cpu.GEMV(), dlight.cpu.Reduction())
    ]


def build_default_pipeline(
    target: Any, rewrites: Sequence[Any] = (), schedules: Sequence[Any] = (), fusion: bool = True
) -> Any:
    """Build the default pipeline for `target`, with `rewrites` before legalisation.

    `schedules` run after legalisation and fusion. On CUDA, dlight then schedules the other kernels.
    """
    backend_name = "cuda" if target.kind.name == "cuda" else "cpu_generic"
    backend = find_required(f"relax.backend.{backend_name}.pipeline")
    steps = [
        s for s in backend.legalize_passes(target) if fusion or s.info.name not in _FUSION_PASSES
    ]
    dlight = [step for step in steps if step.info.name == "ApplyDefaultSchedule"]
    return ir.transform.Sequential(
        [
            *backend.library_dispatch_passes(target),
            *rewrites,
            *(step for step in steps if step not in dlight),
            *schedules,
            *dlight,
            *backend.dataflow_lower_passes(target),
            *backend.finalize_passes(target),
        ]
    )


def bind_passes(passes: Sequence[Any], target: Any) -> list[Any]:
    """Wrap each of `passes` to run with `target` current. If `target` is None, wrap nothing."""

    def bind_pass(inner_pass: Any) -> Any:
        def run_pass(module: Any, _: Any) -> Any:
            with use_target(target):
                return inner_pass(module)

        # tvmbench's pass instruments ignore a pass named `_pipeline`, as it only wraps others.
        return ir.transform.module_pass(run_pass, opt_level=0, name="_pipeline")

    return list(passes if target is None else map(bind_pass, passes))
