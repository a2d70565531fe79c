"""Collects the kernel times and the IR that explain a variant's change."""

from collections.abc import Sequence

from tvmbench.analysis import explain
from tvmbench.checking.case_run import CaseRun
from tvmbench.measuring.paired_timing import map_concurrently
from tvmbench.model.capabilities import Capability
from tvmbench.model.change import Explanation, Ratio
from tvmbench.model.errors import SetupError
from tvmbench.model.failures import MissingApi
from tvmbench.model.messages import Placement
from tvmbench.model.result import Kernel, Result
from tvmbench.model.variant import Variant


def explain_change(
    runs: Sequence[CaseRun], results: Sequence[Result], time: Ratio | None
) -> Explanation:
    """Find the changed kernel and pass. If `time` is given, apportion it to the kernels."""
    variant = results[1].variant
    totals: list[float | None] = [None, None]
    if time and time.base and not runs[0].worker.has_device(variant.target):
        totals = [time.base, time.base + time.added]
    kernels = explain.compare_kernels(
        *map(_measure_kernel_times, runs, results, totals, strict=True)
    )
    changed_kernel = next((kernel.name for kernel in kernels if kernel.code_changed), None)
    if changed_kernel is None:
        return Explanation(kernels)
    code = [
        run.builds.get_build(variant).program.call.get_kernel_code(changed_kernel) for run in runs
    ]
    try:
        for run in runs:
            run.worker.require_capability(Capability.IR_DIFFS)
        passes = map_concurrently(lambda run: _get_passes(run, variant), runs)
    except (SetupError, MissingApi) as error:
        return Explanation(
            kernels, assembly_diff=explain.compute_diff(*code), ir_diff_error=str(error)
        )
    return Explanation(
        kernels, *explain.find_first_difference(*passes), explain.compute_diff(*code)
    )


def _measure_kernel_times(
    run: CaseRun, result: Result, total: float | None
) -> list[tuple[Kernel, float | None]]:
    """Divide the paired time `total` among the launches, in proportion to their unpaired times."""
    if not total:
        return [(kernel, None) for kernel in result.launches]
    with run.builds.start_host_timer(result.variant, Placement(result.variant.threads, 0)) as timer:
        seconds = timer.call.measure_kernel_seconds()
    parts = (total * kernel_seconds / sum(seconds) for kernel_seconds in seconds)
    return list(zip(result.launches, parts, strict=True))


def _get_passes(run: CaseRun, variant: Variant) -> list[tuple[str, str]]:
    with run.builds.start_compiler(variant) as compiler:
        return compiler.call.trace_passes()
