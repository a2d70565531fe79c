"""Formats a comparison as plain text."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from tvmbench.analysis.gates import list_unverified_reasons
from tvmbench.model.change import MEASURES, Anomaly, Cause, Change, Explanation, Ratio, Verdict
from tvmbench.model.errors import Exit
from tvmbench.model.saved import SavedComparison
from tvmbench.report.formatting import (
    describe_coverage,
    format_bytes,
    format_count,
    format_duration,
    format_truncated_list,
    truncate_text,
)
from tvmbench.report.overview import Overview, group_by

_MAX_DIFF_LINES = 24
_MAX_LINE_LENGTH = 400
# With more causes than this, only those that affect the exit status are printed with evidence.
_MAX_CAUSES_WITH_EVIDENCE = 3
_MEASURE_NAMES = {"time": "time", "compile_time": "compile time", "memory": "peak memory"}


def format_report(
    comparison: SavedComparison, overview: Overview, detailed: bool, full_diff: bool
) -> str:
    """Return the output of `compare`.

    If `detailed`, it describes every variant that changed, instead of one variant per cause.
    `full_diff` implies `detailed`, and disables the truncation of diffs.
    """
    changes, causes = comparison.changes, overview.causes
    header = [f"{overview.subject}: {overview.headline}", *overview.summary_lines]
    blocks = [
        "\n".join([*header, *overview.coverage, *overview.caveats]),
        "\n".join(map(_format_cause, causes)),
    ]
    if detailed or full_diff:
        blocks += [
            _format_compile_cost_table(changes),
            "\n".join(map(format_anomaly, comparison.anomalies)),
            *format_changes(changes, full_diff),
        ]
    else:
        blocks += (
            _format_evidence(cause)
            for cause in causes
            if len(causes) <= _MAX_CAUSES_WITH_EVIDENCE
            or cause.label in ("regression", "error", "undecided")
        )
    footer = [*describe_coverage(comparison.new.results), overview.counts]
    if overview.status is Exit.INCONCLUSIVE:
        footer += (f"can't tell: {reason}" for reason in list_unverified_reasons(changes))
    return "\n\n".join(filter(None, [*blocks, "\n".join(footer)]))


def format_sides(base_header: Mapping[str, Any], new_header: Mapping[str, Any]) -> str:
    """Tabulate the TVM installations that two run headers describe."""
    base, new = base_header["tvm"], new_header["tvm"]
    rows = [
        (side, tvm["version"], tvm["commit"] or "unknown", tvm["build_hash"], tvm.get("path", ""))
        for side, tvm in (("base", base), ("new", new))
    ]
    headers = ["", "TVM", "commit", "library hash", "from"]
    table = tabulate(rows, headers, "plain", disable_numparse=True)
    is_same_build = base["build_hash"] == new["build_hash"]
    return f"{table}\nBoth sides are the same build.\n" if is_same_build else f"{table}\n"


def format_interval(ratio: Ratio) -> str:
    if ratio.value is None:
        return "not measured"
    if ratio.low is None:
        return f"{ratio.value:.3f}x in one pair"
    return f"{ratio.value:.3f}x ({ratio.low:.3f} to {ratio.high:.3f})"


def _format_verdict(measure: str, ratio: Ratio) -> str:
    labels = {Verdict.SLOWER: "more", Verdict.FASTER: "less"} if measure == "memory" else {}
    return f"{labels.get(ratio.verdict, ratio.verdict)}, {format_interval(ratio)}"


def format_measure(measure: str, ratio: Ratio) -> str:
    """Return the verdict, the interval and both sides' medians for one of `MEASURES`."""
    medians = " -> ".join(
        format_bytes(int(median)) if measure == "memory" else format_duration(median)
        for median in map(statistics.median, zip(*ratio.pairs, strict=True))
    )
    text = f"{_MEASURE_NAMES[measure]}: {_format_verdict(measure, ratio)}"
    return f"{text}, {medians}" if medians else text


def list_changed_compile_costs(change: Change) -> list[str]:
    """List which of `compile_time` and `memory` changed significantly."""
    return [n for n in MEASURES[1:] if n in change.measures and change.measures[n].changed]


def _format_compile_cost_table(changes: Sequence[Change]) -> str:
    """Tabulate the builds whose compile time or peak memory changed."""
    rows = {
        (change.case, change.variant.build): [
            change.case,
            *map(str, change.variant.build[1:]),
            *(_format_verdict(name, change.measures[name]) for name in MEASURES[1:]),
        ]
        for change in filter(list_changed_compile_costs, changes)
    }
    headers = ["case", "fusion", "schedule", *(_MEASURE_NAMES[name] for name in MEASURES[1:])]
    return tabulate(rows.values(), headers, "plain", disable_numparse=True) if rows else ""


def _format_diff(lines: Sequence[str], full_diff: bool) -> Iterator[str]:
    for line in lines if full_diff else lines[:_MAX_DIFF_LINES]:
        yield f"  {line if full_diff else truncate_text(line, _MAX_LINE_LENGTH)}"
    if not full_diff and len(lines) > _MAX_DIFF_LINES:
        yield f"  ... {format_count(len(lines) - _MAX_DIFF_LINES, 'more line')}; see --full-diff"


def format_attribution(explanation: Explanation) -> str:
    """Name the stage of TVM to which `explanation` attributes a change."""
    if not any(kernel.code_changed for kernel in explanation.kernels):
        return "the kernels' machine code is identical, so the likely cause is TVM's runtime"
    if explanation.ir_diff_error:
        return f"the pass is unknown, because {explanation.ir_diff_error}"
    if explanation.first_pass:
        return f"the IR first differs after {explanation.first_pass}"
    return "the loops are the same after every pass, so the likely cause is LLVM code generation"


def _format_explanation(explanation: Explanation, full_diff: bool) -> Iterator[str]:
    for kernel in explanation.kernels[:3]:
        seconds = kernel.base_seconds, kernel.new_seconds
        code_status = f"machine code {'changed' if kernel.code_changed else 'identical'}"
        if any(seconds):
            times = " -> ".join(format_duration(value) or "absent" for value in seconds)
            yield f"kernel {kernel.name}: {times}, {code_status}"
        elif kernel.code_changed:
            yield f"kernel {kernel.name}: {code_status}"
    yield format_attribution(explanation) + (":" if explanation.ir_diff else "")
    yield from _format_diff(explanation.ir_diff, full_diff)
    if explanation.assembly_diff and (full_diff or not explanation.first_pass):
        yield from ["assembly:", *_format_diff(explanation.assembly_diff, full_diff)]


def _has_time_verdict(change: Change, verdict: Verdict) -> bool:
    return "time" in change.measures and change.measures["time"].verdict is verdict


CHANGE_LABELS: Mapping[str, Callable[[Change], object]] = {
    "regression": lambda change: change.regressions,
    "error": lambda change: change.error,
    "broke": lambda change: change.newly_failed,
    "slower": lambda change: _has_time_verdict(change, Verdict.SLOWER),
    "undecided": lambda change: change.is_timing_unresolved,
    "failing": lambda change: change.evidence,
    "fixed": lambda change: change.fixed,
    "faster": lambda change: _has_time_verdict(change, Verdict.FASTER),
    "changed": lambda change: change.metrics,
    "inconclusive": lambda change: _has_time_verdict(change, Verdict.INCONCLUSIVE),
}
"""Maps each label to its predicate, most severe first. A change gets the first that applies."""


def get_label(change: Change) -> str:
    """Return the label of `change`, or an empty string if there is nothing to report."""
    return next((label for label, applies in CHANGE_LABELS.items() if applies(change)), "")


def list_details(change: Change, full_diff: bool = False) -> tuple[str, ...]:
    """Return the lines that describe `change`. Diffs are truncated unless `full_diff` is set."""
    metrics = (
        f"{n} {base} -> {new}" for n, (base, new) in change.metrics.items() if n != "code_hash"
    )
    lines = [
        change.reason,
        f"broke: {', '.join(change.newly_failed)}" if change.newly_failed else None,
        *(f"  {line}" for line in change.evidence),
        f"fixed: {', '.join(change.fixed)}" if change.fixed else None,
        *(
            format_measure(name, ratio)
            for name, ratio in change.measures.items()
            if name == "time" or name in change.regressions
        ),
        "; ".join(metrics),
        change.regrouped,
    ]
    if change.explanation:
        lines += _format_explanation(change.explanation, full_diff)
    elif change.code_changed:
        lines.append("machine code changed")
    return tuple(filter(None, lines))


def format_changes(changes: Sequence[Change], full_diff: bool = False) -> Iterator[str]:
    """Yield a text block for each distinct change. Regressions are last, so they stay on screen."""
    labelled = sorted(filter(get_label, changes), key=lambda c: (bool(c.regressions), c.error))
    groups = group_by(labelled, lambda c: (get_label(c), c.case, list_details(c, full_diff)))
    for (label, case, lines), (first, *duplicates) in groups.items():
        footer = [f"also in: {', '.join(c.variant.id for c in duplicates)}"] if duplicates else []
        yield "\n  ".join([f"{label.upper()} {case}  {first.variant}", *lines, *footer])


def _format_cause(cause: Cause) -> str:
    cases = f" [{format_truncated_list(cause.cases, 2)}]" if cause.cases else ""
    return f"{cause.label.upper():11}{truncate_text(cause.summary, _MAX_LINE_LENGTH)}{cases}"


def _format_evidence(cause: Cause) -> str:
    """Return the representative variant of `cause`, its evidence and the follow-up command."""
    subject = f"{cause.cases[0]}  {cause.variant}" if cause.variant else cause.kind
    command = [f"next: {cause.command}"] if cause.command else []
    return "\n  ".join([f"{cause.label.upper()} {subject}", *cause.evidence, *command])


def describe_anomaly(anomaly: Anomaly) -> str:
    return (
        f"{anomaly.message}: {anomaly.variant.id} takes "
        f"{format_interval(anomaly.ratio)} the time of {anomaly.baseline.id}"
    )


def format_anomaly(anomaly: Anomaly) -> str:
    return f"NOTE {anomaly.case}: {describe_anomaly(anomaly)}"


def format_counts(changes: Sequence[Change]) -> str:
    """Return one line with the numbers of variants that were compared, regressed and timed."""
    compared = [change for change in changes if change.compared]
    counts = {
        "regressed": sum(bool(change.regressions) for change in changes),
        "could not be compared": sum(change.error for change in changes),
        "with changed code": sum(change.code_changed for change in compared),
    }
    line = f"{format_count(len(compared), 'variant')} compared: " + ", ".join(
        f"{count} {label}" for label, count in counts.items() if count or label == "regressed"
    )
    verdicts = Counter(c.measures["time"].verdict for c in compared if "time" in c.measures)
    times = ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in Verdict if verdicts[verdict])
    return line + (f"; time: {times}" if times else "")
