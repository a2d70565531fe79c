"""Generates ASV benchmarks from cases: one per quantity, with the variant axes as parameters."""

import functools
import hashlib
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from asv_runner.discovery import disc_benchmarks, update_sys_path

from tvmbench.asv import current
from tvmbench.asv.stored import format_series_name
from tvmbench.case.load import load_cases
from tvmbench.machine.description import count_cores
from tvmbench.measuring.history_timing import AnchoredSession
from tvmbench.model.case import Case
from tvmbench.model.failures import WorkerFailure
from tvmbench.model.outcome import Outcome
from tvmbench.model.result import CUDA_METRICS, METRICS, Result, Status
from tvmbench.model.variant import (
    AXES,
    VARIANTS,
    Fusion,
    Schedule,
    Target,
    Variant,
    select_variants,
)
from tvmbench.reference.non_finite import has_non_finite_data
from tvmbench.report.formatting import format_unverified
from tvmbench.report.terminal import format_failure
from tvmbench.storage.rules_version import get_pass_lists_version, get_rules_version

Benchmark = Callable[..., Any]
# Version 1 of these CUDA quantities was measured differently: `code_size` counted no lines, and
# `time` included the host's launch latency. A version suffix keeps that from appearing as a step.
_REVISED_ON_CUDA = "code_size", "time"


def _read_time(result: Result) -> Any:
    if not result.correct and any(not finding.known for finding in result.findings):
        raise RuntimeError(format_failure(result, ()))
    timing = result.timing
    return timing and {"samples": list(timing.samples), "number": timing.number}


def _read_compile_time(result: Result) -> Any:
    return result.compile_seconds and to_asv_value("compile_time", result.compile_seconds)


def _read_metric(name: str, result: Result) -> Any:
    return result.metrics.get(name)


# Maps a quantity to its unit and its reader. A reader returns None to skip the variant.
_QUANTITIES: dict[str, tuple[str, Callable[[Result], Any]]] = {
    "time": ("seconds", _read_time),
    "compile_time": ("seconds", _read_compile_time),
    "failed_checks": ("checks", lambda result: result.failed_check_count),
    **{
        name: ("bytes" if "bytes" in name else "count", functools.partial(_read_metric, name))
        for name, kind in METRICS.items()
        if kind is int
    },
}


def _make_slug(case: Case) -> str:
    """Convert the id of `case` to an ASV name, whose parts are dotted and contain no `-`."""
    parts = case.id.replace("=-", "m").replace("=", "").split("/", 1)
    return ".".join(re.sub(r"\W+", "_", part).strip("_") for part in parts)


def to_asv_value(quantity: str, value: float) -> Any:
    """Convert `value` to an ASV result. A time becomes equal samples, so its error is zero."""
    sample_count = {"time": current.SAMPLING_BUDGET.min_samples, "compile_time": 1}.get(quantity)
    return {"samples": [value] * sample_count, "number": 1} if sample_count else value


def _make_benchmark(
    name: str, version: str, case: Case, quantity: str, variants: Sequence[Variant]
) -> Benchmark:
    unit, read_value = _QUANTITIES[quantity]
    is_timed = quantity == "time"
    # A paired compile time needs several compilations per side, so only cases with the tag
    # `compile_time` get one.
    is_paired = is_timed or (quantity == "compile_time" and quantity in case.tags)

    def track(target: str, fusion: str, schedule: str, threads: int) -> Any:
        variant = Variant(Target(target), Fusion(fusion), Schedule(schedule), threads)
        has_too_few_cores = variant.target is Target.CPU and threads > count_cores()
        if variant not in VARIANTS or not case.only.matches(variant) or has_too_few_cores:
            return math.nan
        source = current.get_source()
        if (
            is_paired
            and isinstance(source, AnchoredSession)
            and source.get_result(case, variant).correct
        ):
            try:
                series = format_series_name(name, version, variant)
                if is_timed:
                    seconds = source.measure_run_time(
                        series, case, variant, current.SAMPLING_BUDGET
                    )
                else:
                    seconds = source.measure_compile_time(series, case, variant)
                return to_asv_value(quantity, seconds) if seconds else math.nan
            except WorkerFailure:
                # If this commit's program also fails in unpaired timing, report its result below.
                if source.get_result(case, variant, current.SAMPLING_BUDGET).timing:
                    raise
        result = source.get_result(case, variant, current.SAMPLING_BUDGET if is_timed else None)
        if result.status is Status.ERROR:
            raise RuntimeError(format_failure(result, ()))
        if (value := read_value(result)) is None:
            current.missing_causes.update(result.missing_causes)
        if result.outcome is Outcome.UNVERIFIED:
            current.missing_causes.update(result.missing_causes or [format_unverified(result)])
        return math.nan if value is None else value

    # On a CPU, the thread count affects only the run time.
    axes = [v.axes for v in variants if is_timed or v.target is Target.CUDA or v == v.baseline]
    vars(track).update(
        params=[
            [value for value in AXES[axis] if any(a[axis] == value for a in axes)] for axis in AXES
        ],
        param_names=list(AXES),
        benchmark_name=name,
        version=version,
        unit=unit,
        type="time" if is_timed else "track",
        pretty_source=case.text,
        # Applies only if ASV runs the benchmark in a subprocess. Workers have a separate timeout.
        timeout=3600,
        tvmbench_tracks=(case, quantity),
    )
    return track


def benchmarks_for(paths: Sequence[Path], target: str = "cpu") -> dict[str, type]:
    """Return the benchmarks of the case files and directories `paths`, as module globals."""
    members = {
        name: staticmethod(benchmark) for name, benchmark in _make_benchmarks(paths, target).items()
    }
    # For each benchmark, ASV searches every attribute of its module and instance for `setup`.
    # One class with an empty `__dir__` keeps that search from taking quadratic time.
    benchmark_class = type("Cases", (), {**members, "__dir__": lambda self: []})
    return {f"{target} cases in {list(paths)}": benchmark_class}


def discover_case_benchmarks(directory: str, ignore_import_errors: bool = False) -> dict[str, Any]:
    """Import the modules in `directory`, and return ASV's objects for the case benchmarks."""
    update_sys_path(directory)
    return {
        benchmark.name: benchmark
        for benchmark in disc_benchmarks(directory, ignore_import_errors=ignore_import_errors)
        if hasattr(benchmark.func, "tvmbench_tracks")
    }


def _can_skip_winograd(case: Case) -> bool:
    """Return whether `tuned` may avoid Winograd for `case` because it has non-finite data."""
    if case.is_graph:
        may_convolve = any(call.op == "nn.conv2d" for call in case.graph.steps.values())
    else:
        may_convolve = any(len(tensor.shape) == 4 for tensor in case.tensors)
    return may_convolve and has_non_finite_data(case)


def _make_benchmarks(paths: Sequence[Path], target: str) -> dict[str, Benchmark]:
    """Return the benchmarks of the cases in `paths` for `target`, by name.

    When TVM's commits are measured, a change to tvmbench's pass lists or schedule rules changes a
    benchmark's version, which restarts its history. The rules change more often, so `tuned` has
    separate benchmarks.
    """
    is_tvm_timeline = not os.environ.get(current.SELF_TIMELINE_VARIABLE)
    groups = {
        "": ([Schedule.STOCK, Schedule.DLIGHT], is_tvm_timeline and get_pass_lists_version()),
        "tuned_": ([Schedule.TUNED], is_tvm_timeline and get_rules_version(target)),
    }
    quantities = [name for name in _QUANTITIES if target == Target.CUDA or name not in CUDA_METRICS]
    benchmarks: dict[str, Benchmark] = {}
    slugs: set[str] = set()
    for case in load_cases(paths):
        if (slug := _make_slug(case)) in slugs:
            slug += f"_{hashlib.sha256(case.id.encode()).hexdigest()[:6]}"
        slugs.add(slug)
        digest = case.compute_digest()
        for prefix, (schedules, code_version) in groups.items():
            variants = select_variants(target=[target], schedule=schedules)
            if not any(map(case.only.matches, variants)):
                continue
            group_version = f"{digest}-{code_version}" if code_version else digest
            if code_version and Schedule.TUNED in schedules and _can_skip_winograd(case):
                group_version += "-direct"
            for quantity in quantities:
                name = f"{slug}.track_{prefix}{quantity}"
                is_revised = target == Target.CUDA and quantity in _REVISED_ON_CUDA
                version = f"{group_version}-2" if is_revised else group_version
                benchmarks[name] = _make_benchmark(name, version, case, quantity, variants)
    return benchmarks
