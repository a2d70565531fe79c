"""Groups the changes of a comparison into causes, each with its evidence and a follow-up command.

`_RULES` assigns each change to exactly one rule. Causes for errors and for compile costs are
built separately, so a change can also appear in one of them.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tvmbench.analysis import grouping
from tvmbench.analysis.grouping import Group, RuntimeGroup, get_time_ratio
from tvmbench.analysis.runtime_costs import PROBES
from tvmbench.model.change import MEASURES, Cause, CauseKind, Change, Ratio, Verdict
from tvmbench.model.result import CHECKS
from tvmbench.model.saved import SavedComparison
from tvmbench.report.comparison_text import format_attribution, format_measure, list_details
from tvmbench.report.formatting import (
    format_command,
    format_percent_change,
    format_range,
    format_ratio,
    format_truncated_list,
)
from tvmbench.report.overview import compute_magnitude, group_by

PROBLEM_LABELS = ("regression", "error", "broke", "undecided", "slower", "failing")
_LABELS = (*PROBLEM_LABELS, "fixed", "faster", "changed")
"""The labels of causes, most severe first."""
# Passes that each add less than this fraction to the compile time share one cause.
_MINOR_PASS_FRACTION = 0.01
_RELEASE_PATTERN = re.compile(r"\d+(\.\d+)+(rc\d+|\.post\d+)?")


def find_causes(comparison: SavedComparison) -> list[Cause]:
    """Return the causes, sorted by label, then by kind, then by decreasing magnitude."""
    # Compile time and memory regressions are reported by `_explain_compile_costs` only.
    changes = [
        replace(change, regressions=tuple(n for n in change.regressions if n not in MEASURES[1:]))
        for change in comparison.changes
    ]
    changes_by_rule = group_by(changes, _select_rule)
    causes = [*_explain_errors(comparison, changes), *_explain_compile_costs(comparison, changes)]
    for rule in _RULES:
        causes += rule.explain(comparison, changes_by_rule.get(rule, []))
    return sorted(
        causes,
        key=lambda cause: (
            _LABELS.index(cause.label),
            list(CauseKind).index(cause.kind),
            -compute_magnitude(cause.ratio),
        ),
    )


def get_compare_arguments(comparison: SavedComparison) -> Sequence[str]:
    """Return the arguments that reproduce `comparison`, or its two versions if none were saved."""
    runs = comparison.base, comparison.new
    return comparison.arguments or [run.header["tvm"]["version"] for run in runs]


def _make_cause(
    comparison: SavedComparison,
    kind: CauseKind,
    label: str,
    summary: str,
    changes: Sequence[Change],
) -> Cause:
    """Return a cause that takes its ratio, variant and evidence from the first of `changes`."""
    cause = Cause(kind, summary, Group(list(changes)).cases, label == "regression", label)
    if not changes:
        return cause
    first, time = changes[0], get_time_ratio(changes[0])
    return replace(
        cause,
        ratio=time.value if time.changed else None,
        variant=first.variant,
        evidence=list_details(first),
        command=format_command(
            *_choose_command(comparison, kind, first), first.case, first.variant
        ),
    )


def _choose_command(
    comparison: SavedComparison, kind: CauseKind, change: Change
) -> tuple[str, Sequence[str]]:
    """Return the name and arguments of the command that best investigates `change`."""
    base, new, *options = arguments = get_compare_arguments(comparison)
    if base.lower().endswith(".json") or {"--base-pipeline", "--new-pipeline"} & {*options}:
        return "compare", [*arguments, "--full-diff"]
    if change.regressions and all(map(_RELEASE_PATTERN.fullmatch, (base, new))):
        return "bisect", arguments
    if kind is CauseKind.RUNTIME:
        return "compare", [*arguments, "--time-all"]
    description = comparison.descriptions.get(change.case)
    is_graph = description and not description.is_model
    has_default_setup = change.variant.target == "cpu" and not {"--rpc", "--pipeline"} & {*options}
    if change.regressions and is_graph and has_default_setup:
        return "reduce", [*options, "--base", base, "--tvm", new]
    return "compare", [*arguments, "--full-diff"]


def _format_ratios(ratios: Iterable[Ratio]) -> str:
    return format_range([ratio.value or 1 for ratio in ratios], format_ratio)


def _describe_time_change(changes: Sequence[Change]) -> str:
    times = list(map(get_time_ratio, changes))
    if changed_times := [time for time in times if time.changed]:
        return f"takes {_format_ratios(changed_times)} the time"
    if any(change.undecided for change in changes):
        return "may be slower than the limit allows"
    is_timed = any(time.verdict is Verdict.SAME for time in times)
    return "is as fast as before" if is_timed else "was not timed"


def _get_label(changes: Sequence[Change], default: str) -> str:
    return "regression" if any(change.regressions for change in changes) else default


def _explain_errors(comparison: SavedComparison, changes: list[Change]) -> Iterator[Cause]:
    for group in grouping.group_changes((c for c in changes if c.error), grouping.get_symptom):
        summary = f"not compared: {group.changes[0].reason}".partition("\n")[0]
        yield _make_cause(comparison, CauseKind.ERROR, "error", summary, group.changes)


def _explain_broken_checks(comparison: SavedComparison, changes: list[Change]) -> Iterator[Cause]:
    for group in grouping.group_by_kernel_change(changes, grouping.index_results(comparison)):
        first = group.changes[0]
        kind = CauseKind.CHECK if set(first.newly_failed) & set(CHECKS) else CauseKind.METRIC
        symptom = next(iter(first.evidence), ", ".join(first.newly_failed))
        location = f" in {' + '.join(group.operators)}" if group.operators else ""
        attribution = f"; {format_attribution(first.explanation)}" if first.explanation else ""
        summary, label = (
            f"broke{location}: {symptom}{attribution}",
            _get_label(group.changes, "broke"),
        )
        yield _make_cause(comparison, kind, label, summary, group.changes)


def _explain_failing_checks(comparison: SavedComparison, changes: list[Change]) -> Iterator[Cause]:
    for group in grouping.group_changes(changes, grouping.get_symptom):
        first = group.changes[0]
        sides = "the new side" if first.unverified else "both sides"
        summary = f"fails on {sides}, with {first.evidence[0]}"
        yield _make_cause(comparison, CauseKind.CHECK, "failing", summary, group.changes)


def _explain_fixed_checks(comparison: SavedComparison, changes: list[Change]) -> Iterator[Cause]:
    if checks := dict.fromkeys(check for change in changes for check in change.fixed):
        summary = f"checks that failed and now pass: {', '.join(checks)}"
        yield _make_cause(comparison, CauseKind.CHECK, "fixed", summary, changes)


def _explain_changed_code(comparison: SavedComparison, changes: list[Change]) -> Iterator[Cause]:
    """Yield a cause for each kernel group. Groups whose time did not change share one cause."""
    groups = grouping.group_by_kernel_change(changes, grouping.index_results(comparison))
    benign_groups = [group for group in groups if _get_kernel_label(group) == "changed"]
    if len(benign_groups) > 1:
        groups = [group for group in groups if group not in benign_groups]
        names = dict.fromkeys(" + ".join(g.operators) or "other kernels" for g in benign_groups)
        kernels = format_truncated_list(list(names))
        summary = f"machine code changed, with no detected change in time: {kernels}"
        benign_changes = [change for group in benign_groups for change in group.changes]
        yield _make_cause(comparison, CauseKind.KERNEL, "changed", summary, benign_changes)
    for group in groups:
        first, operators = group.changes[0], " + ".join(group.operators) or "changed code"
        gated_metrics = (name for name in first.regressions if name in first.metrics)
        clauses = [
            f"{operators} {_describe_time_change(group.changes)}",
            *("{} {} -> {}".format(name, *first.metrics[name]) for name in gated_metrics),
            format_attribution(first.explanation)
            if first.explanation
            else "its machine code changed",
        ]
        yield _make_cause(
            comparison,
            CauseKind.KERNEL,
            _get_kernel_label(group),
            "; ".join(clauses),
            group.changes,
        )


def _get_kernel_label(group: Group) -> str:
    time = get_time_ratio(first := group.changes[0])
    time_label = str(time.verdict) if time.changed else "changed"
    return _get_label(group.changes, "undecided" if first.undecided else time_label)


def _explain_unresolved_times(
    comparison: SavedComparison, changes: list[Change]
) -> Iterator[Cause]:
    if changes:
        summary = "identical machine code may be slower, and its measurement is inconclusive"
        yield _make_cause(comparison, CauseKind.RUNTIME, "undecided", summary, changes)


def _explain_identical_code(comparison: SavedComparison, changes: list[Change]) -> Iterator[Cause]:
    """Yield the causes in TVM's runtime, and the metrics that changed only in the IR."""
    for runtime_group in grouping.group_by_runtime_change(comparison, changes):
        yield _make_runtime_cause(comparison, runtime_group)
    for group in grouping.group_changes((c for c in changes if c.metrics), _has_metric_regression):
        names = dict.fromkeys(name for change in group.changes for name in change.metrics)
        summary = f"{', '.join(names)} changed in the IR, but the machine code is the same"
        label = "regression" if _has_metric_regression(group.changes[0]) else "changed"
        yield _make_cause(comparison, CauseKind.METRIC, label, summary, group.changes)


def _has_metric_regression(change: Change) -> bool:
    return bool(change.metrics.keys() & change.regressions)


def _make_runtime_cause(comparison: SavedComparison, group: RuntimeGroup) -> Cause:
    ratios = {probe.name: probe.ratio for probe in comparison.probes}
    if not group.probes:
        effect = _describe_time_change(group.changes)
        summary = f"identical machine code {effect}, so the likely cause is TVM's runtime"
    elif PROBES[next(iter(group.probes))].maths:
        factors = (f"{n} takes {_format_ratios([ratios[n]])} the time" for n in group.probes)
        summary = f"the maths library: {', '.join(factors)}"
    else:
        direction = "more" if group.verdict is Verdict.SLOWER else "less"
        costs = (
            f"{abs(seconds) * 1e9:,.0f} ns {direction} per {PROBES[name].unit}"
            for name, seconds in group.probes.items()
        )
        summary = f"TVM's runtime takes {', '.join(costs)}"
    is_regression = any("time" in change.regressions for change in group.changes)
    label = "regression" if is_regression else str(group.verdict)
    cause = _make_cause(comparison, CauseKind.RUNTIME, label, summary, group.changes)
    probe_evidence = (
        f"probe of one {PROBES[name].unit}: {format_measure('time', ratios[name])}"
        for name in group.probes
    )
    return replace(cause, evidence=(*probe_evidence, *cause.evidence))


def _explain_compile_costs(comparison: SavedComparison, changes: list[Change]) -> Iterator[Cause]:
    """Yield the causes for compile time, for peak memory, and for the passes that are slower."""
    overall = comparison.compile_change
    for kind, resource, ratio, pass_causes in (
        (
            CauseKind.COMPILE_TIME,
            "time",
            overall and overall.time,
            list(_explain_passes(comparison)),
        ),
        (CauseKind.MEMORY, "memory", overall and overall.memory, []),
    ):
        if regressed := [change for change in comparison.changes if kind in change.regressions]:
            regressed.sort(key=lambda change: -(change.measures[kind].value or 0))
            ratios = [change.measures[kind] for change in regressed]
            summary = f"compiling takes {_format_ratios(ratios)} the {resource}"
            if pass_causes:  # the pass that adds the most time is reported with the regression
                summary += f"; {pass_causes.pop(0).summary}"
            yield replace(
                _make_cause(comparison, kind, "regression", summary, regressed),
                ratio=ratios[0].value,
                command=_format_gated_command(comparison, kind, regressed[0].case),
            )
        elif ratio and ratio.changed and not (pass_causes and ratio.verdict is Verdict.SLOWER):
            summary = f"compiling takes {format_percent_change(ratio.value or 1)} {resource}"
            evidence = (format_measure(kind, ratio),)
            yield Cause(kind, summary, (), False, ratio.verdict, ratio.value, evidence=evidence)
        if unmeasured := [change for change in changes if kind in change.unmeasured]:
            summary = f"{kind} is gated, and its measurement is inconclusive"
            yield _make_cause(comparison, kind, "undecided", summary, unmeasured)
        yield from pass_causes


def _format_gated_command(comparison: SavedComparison, measure: str, case: str) -> str:
    return format_command(
        "compare", [*get_compare_arguments(comparison), "--fail-on", measure], case
    )


def _explain_passes(comparison: SavedComparison) -> Iterator[Cause]:
    """Yield the causes for slower passes, in decreasing order of the compile time that they add."""
    # A pass can have a suite-wide entry and a later, case-specific one. Keep the later entry.
    entries = comparison.compile_change.slower_passes if comparison.compile_change else ()
    passes = sorted({p.name: p for p in entries}.values(), key=lambda p: -p.added_share)
    groups = group_by(passes, lambda p: p.name if p.added_share >= _MINOR_PASS_FRACTION else None)
    for group in groups.values():
        first, fraction = group[0], sum(p.added_share for p in group)
        factors = [f"{p.name} takes {_format_ratios([p.ratio])} the time" for p in group]
        summary = f"in compiling, {format_truncated_list(factors)}"
        if first.other_cases_ratio and len(group) == 1:
            summary += f" here, compared with {format_ratio(first.other_cases_ratio)} in most cases"
        percentage = f"{fraction:.1%}" if fraction >= 0.001 else "under 0.1%"
        yield Cause(
            CauseKind.COMPILE_TIME,
            f"{summary}, which adds {percentage} to the compile time",
            tuple(dict.fromkeys(case for p in group for case in p.cases)),
            regression=False,
            label="slower",
            ratio=first.ratio.value,
            evidence=tuple(f"{p.name}: {format_measure('compile_time', p.ratio)}" for p in group),
            command=_format_gated_command(comparison, "compile_time", first.cases[0]),
        )


def _is_fixed_without_slowdown(change: Change) -> bool:
    is_slower = change.is_timing_unresolved or get_time_ratio(change).verdict is Verdict.SLOWER
    return bool(change.fixed) and not (change.regressions or is_slower)


class _Rule(NamedTuple):
    priority: int
    """Of the rules that match a change, the one with the highest priority explains it."""
    matches: Callable[[Change], object]
    explain: Callable[[SavedComparison, list[Change]], Iterable[Cause]]
    """Builds the causes for the changes that were assigned to this rule, which may be none."""


_RULES = (
    _Rule(5, lambda change: change.newly_failed, _explain_broken_checks),
    _Rule(4, lambda change: change.evidence and not change.regressions, _explain_failing_checks),
    _Rule(3, _is_fixed_without_slowdown, _explain_fixed_checks),
    _Rule(2, lambda change: change.code_changed, _explain_changed_code),
    _Rule(
        1,
        lambda change: change.is_timing_unresolved and not get_time_ratio(change).changed,
        _explain_unresolved_times,
    ),
    _Rule(0, lambda change: True, _explain_identical_code),
)


def _select_rule(change: Change) -> _Rule:
    return max((rule for rule in _RULES if rule.matches(change)), key=lambda rule: rule.priority)
