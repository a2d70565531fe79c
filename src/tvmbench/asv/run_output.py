"""Formats the output of `asv run`: a line per case, then a summary of steps and failed checks."""

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from asv import runner
from asv.console import log

from tvmbench.analysis.steps import add_steps
from tvmbench.asv.stored import (
    Benchmark,
    StoredResults,
    iter_series,
    select_case_benchmarks,
    split_benchmark_name,
)
from tvmbench.model.saved import Commit, History, Series
from tvmbench.report import formatting, history_report

_MAX_LINES = 20
_log_default_table = runner.log_benchmark_result


class CaseLogger:
    """Replaces ASV's logger while benchmarks run, and logs one line per case instead of tables."""

    def __init__(self, benchmarks: Mapping[str, Benchmark]) -> None:
        self._case_benchmarks = select_case_benchmarks(benchmarks)
        self._last_benchmark_by_case = {
            split_benchmark_name(benchmark)[0]: name
            for name, benchmark in sorted(self._case_benchmarks.items())
        }
        self._series: list[Series] = []
        self._errors: list[str] = []
        self._log_error_once = functools.cache(log.error)

    def __getattr__(self, name: str) -> Any:
        return getattr(log, name)

    def info(self, message: str, **options: Any) -> None:
        if message not in self._case_benchmarks:
            log.info(message, **options)

    def log_result(self, results: Any, benchmark: Benchmark, show_stderr: bool = False) -> None:
        """Collect the results of `benchmark`, and log them after the last benchmark of its case."""
        if (name := benchmark["name"]) not in self._case_benchmarks:
            _log_default_table(results, benchmark, show_stderr)
            return
        row = results.get_result_value(name, benchmark["params"])
        self._series += iter_series(benchmark, [row], {})
        if error := results.stderr.get(name):
            lines = [
                line
                for line in error.splitlines()
                if line and not line.startswith("For parameters")
            ]
            self._errors.append(error if show_stderr else "\n".join(dict.fromkeys(lines[:2])))
        if self._last_benchmark_by_case[case := split_benchmark_name(benchmark)[0]] == name:
            log.info(f"{case}: {_format_ranges(self._series) or 'no values'}")
            with log.indent():
                for error in self._errors:
                    self._log_error_once(error)
            self._series, self._errors = [], []


def _format_ranges(case_series: Sequence[Series]) -> str:
    """Format each quantity's range over a case's variants. If there are times, show only those."""
    values: dict[str, list[float]] = {}
    for series in case_series:
        values.setdefault(series.quantity, []).append(series.values[0] or 0)
    times = {name: values[name] for name in ("time", "compile_time") if name in values}
    format_value = formatting.format_duration if times else "{:.12g}".format
    bounds = {
        quantity: dict.fromkeys([format_value(min(numbers)), format_value(max(numbers))])
        for quantity, numbers in (times or values).items()
    }
    return ", ".join(f"{quantity} {' to '.join(texts)}" for quantity, texts in bounds.items())


def format_summary(
    stored: StoredResults,
    tags: Mapping[str, str],
    measured_commits: Collection[str],
    commits_with_gaps: Collection[str],
) -> Iterator[str]:
    """Yield the summary of the steps and failed checks at `measured_commits`.

    `tags` maps a commit hash to its tag.
    """
    names = {commit: tags.get(commit, commit[:10]) for commit in stored.commits}
    commits = [Commit(name, None) for name in names.values()]
    indices = {index for index, commit in enumerate(stored.commits) if commit in measured_commits}
    if not indices:
        return
    all_series = [
        replace(series, steps=[step for step in series.steps if indices & {step.since, step.at}])
        for series in add_steps(stored.list_series())
    ]
    history = History("", {}, commits, all_series, {}, (), {})
    steps = [
        f"{item.status:10} {item.case}: {item.summary} "
        f"({formatting.format_variants(item.variants)})"
        for item in history_report.list_items(history, history_report.STATUSES)
    ]
    yield from _format_section("Steps", steps)

    failed_check_counts = [
        (series.case, count)
        for series in all_series
        if series.quantity == "failed_checks" and (count := series.values[max(indices)]) is not None
    ]
    if failed_check_counts:
        variant_counts = Counter(case for case, count in failed_check_counts if count)
        lines = [
            f"{case} in {formatting.format_count(count, 'variant')}"
            for case, count in variant_counts.items()
        ]
        title = f"Cases with failed checks at {commits[max(indices)].name}, known defects included"
        yield from _format_section(title, lines)
    if gap_names := [name for commit, name in names.items() if commit in commits_with_gaps]:
        yield f"Some timings at {', '.join(gap_names)} are inconclusive: the machine was too busy."
        yield "Run those commits again to fill the gaps."


def _format_section(title: str, lines: Sequence[str]) -> Iterator[str]:
    yield f"{title}:" if lines else f"{title}: none"
    yield from (f"  {line}" for line in lines[:_MAX_LINES])
    if len(lines) > _MAX_LINES:
        yield f"  and {len(lines) - _MAX_LINES} more; see tvmbench report"
