"""Measure the time of each compiler pass over repeated compilations."""

import contextlib
import gc
import itertools
import statistics
import time
from collections.abc import Callable

from tvmbench.model.failures import WorkerFailure
from tvmbench.model.messages import LLVM, CompileCost
from tvmbench.worker.build.compilation import Compilation

_REPEAT_SECONDS = 0.15


def measure_warm_cost(create_compilation: Callable[..., Compilation]) -> CompileCost:
    """Return each pass's median time in repeated compilations, and LLVM's time in the first.

    Pass times exclude the first compilation, in which page faults double a short pass's time.
    """
    passes: list[str] = []
    first = create_compilation(after_pass=lambda name, _: passes.append(name))
    cold = CompileCost.combine([first.lower().cost, first.generate().cost])
    gc.disable()  # a collection would be counted as part of the pass that triggered it
    repeats, deadline = list[CompileCost](), time.process_time() + _REPEAT_SECONDS
    while time.process_time() < deadline:
        repeats.append(_measure_passes(create_compilation, len(passes)))
    stages = {
        name: statistics.median(cost.stages.get(name, seconds) for cost in repeats)
        for name, seconds in cold.stages.items()
    }
    return CompileCost(stages | {LLVM: cold.stages[LLVM]}, cold.memory)


def _measure_passes(create_compilation: Callable[..., Compilation], pass_count: int) -> CompileCost:
    """Measure a compilation that is aborted after `pass_count` passes, before LLVM runs."""
    finished = itertools.count(1)

    def stop_after_last_pass(*_: object) -> None:
        if next(finished) == pass_count:
            raise RuntimeError(f"stopped after {pass_count} passes")

    compilation = create_compilation(after_pass=stop_after_last_pass)
    with contextlib.suppress(RuntimeError, WorkerFailure):
        compilation.lower()
        compilation.build()
    return CompileCost.combine([*compilation.lowering_costs, compilation.meter.collect_cost(LLVM)])
