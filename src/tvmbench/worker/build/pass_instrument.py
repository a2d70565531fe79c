"""A pass instrument that records the module between compiler passes."""

import re
from collections.abc import Callable
from typing import Any

from tvmbench.model.messages import TVMBENCH_PASS_PREFIX, Stage
from tvmbench.tvm_api import core

_CONTAINER_PASSES = {"sequential", "_pipeline"}
# A stage is the module just before, or just after, the named pass.
_STAGE_BEFORE_PASS = {"LegalizeOps": Stage.REWRITTEN, "RewriteDataflowReshape": Stage.SCHEDULED}
_STAGE_AFTER_PASS = {
    "LegalizeOps": Stage.LEGALIZED,
    "FuseOps": Stage.GROUPED,
    "FuseTIR": Stage.FUSED,
    "AttachGlobalSymbol": Stage.LOWERED,
    "tirx.FlattenBuffer": Stage.TIR,
    "tirx.FlattenTensor": Stage.TIR,
}


def create_stage_recorder(
    on_stage: Callable[[Stage, core.IRModule], None],
    after_pass: Callable[[str, core.IRModule], None],
    record_elapsed: Callable[[str | None], None],
) -> Any:
    """Return an instrument that calls `on_stage` at each stage and `after_pass` after each pass.

    It calls `record_elapsed` with None before a pass, and with the pass's name after it. A nested
    pass counts as part of the pass that runs it.
    """
    running: list[str] = []

    def is_main_module() -> bool:
        return "FoldConstant" not in running  # FoldConstant compiles helper modules

    def is_outermost(name: str) -> bool:
        return name not in _CONTAINER_PASSES and set(running) <= _CONTAINER_PASSES

    class Recorder:
        def run_before_pass(self, module: core.IRModule, info: Any) -> None:
            if is_main_module() and info.name in _STAGE_BEFORE_PASS:
                on_stage(_STAGE_BEFORE_PASS[info.name], module.clone())
            if is_outermost(info.name):
                record_elapsed(None)
            running.append(info.name)

        def run_after_pass(self, module: core.IRModule, info: Any) -> None:
            running.pop()
            if is_outermost(info.name):
                is_tuned_pass = info.name.startswith(TVMBENCH_PASS_PREFIX)
                record_elapsed(name := info.name if is_tuned_pass else info.name.rpartition(".")[2])
                after_pass(name, module)
            if is_main_module() and info.name in _STAGE_AFTER_PASS:
                on_stage(_STAGE_AFTER_PASS[info.name], module.clone())

    return core.pass_instrument(Recorder)()


def strip_numeric_suffix(function_name: str) -> str:
    """Strip the number that TVM appends to distinguish the functions of one operator."""
    return re.sub(r"(?<=\D)\d+$", "", function_name)


def list_fused_operators(grouped: core.IRModule | None) -> dict[str, tuple[str, ...]]:
    """Return the operators in each group that FuseOps created, by the group's kernel name."""

    def list_callees(function: core.RelaxFunction) -> tuple[str, ...]:
        values = (binding.value for block in function.body.blocks for binding in block.bindings)
        first_arguments = (
            argument for value in values for argument in getattr(value, "args", ())[:1]
        )
        return tuple(
            strip_numeric_suffix(f.name_hint)
            for f in first_arguments
            if type(f).__name__ == "GlobalVar"
        )

    return {
        name.name_hint: list_callees(function)
        for name, function in (grouped.functions_items() if grouped else ())
        if isinstance(function, core.RelaxFunction) and "Primitive" in function.attrs
    }
