"""Formats the output of `bisect`, `tune`, `reduce` and `doctor` as plain text."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tabulate import tabulate

from tvmbench.model.change import Change, Ratio
from tvmbench.report.comparison_text import format_changes, format_interval
from tvmbench.report.formatting import format_count


def format_bisection_target(changes: Sequence[Change], symptom: str, is_fix: bool) -> str:
    """Describe `changes`, and name the `symptom` whose appearance or fix will be bisected."""
    target = f"the fix of {symptom}" if is_fix else symptom
    return "\n\n".join([*format_changes(changes), f"bisecting: {target}"])


def format_bisection_step(version: str, verdict: str, reason: str) -> str:
    return f"  {verdict:8} {version}" + (f": {reason}" if reason else "")


def format_bisection_result(candidates: Sequence[str], is_fix: bool) -> str:
    """Name the first good or bad version, or list the `candidates` if there are several."""
    label = "first good" if is_fix else "first bad"
    if len(candidates) == 1:
        return f"{label}: {candidates[0]}"
    heading = f"only a range: the {label} version is one of these {len(candidates)}:"
    return "\n  ".join([heading, *candidates])


def format_tuning_result(
    case: str, candidate_count: int, ratio: Ratio | None, winners: Mapping[str, object]
) -> str:
    """Describe the search of `case`. `ratio` is the time with `winners` over the default time."""
    outcome = (
        f"{format_interval(ratio)} the default's time"
        if winners and ratio
        else "none faster than the default"
    )
    heading = f"{case}: {format_count(candidate_count, 'candidate')}, {outcome}"
    return "\n  ".join([heading, *(f"{name} = {value}" for name, value in winners.items())])


def format_graph_size(operator_count: int, element_count: int) -> str:
    return f"{format_count(operator_count, 'operator')} on {format_count(element_count, 'element')}"


def format_reduction(
    summary: Sequence[str],
    sizes: tuple[str, str] | None,
    program: Sequence[str],
    file: Path,
    is_reproduced: bool,
) -> str:
    """Describe a reduced case, and list the files that were written next to `file`.

    `summary` has the lines that describe the failure. `sizes` describes the program before and
    after the reduction, and is None for a module that could not be reduced. `is_reproduced` says
    whether the standalone script reproduces the failure.
    """
    lines = [
        *summary,
        "from {} to {}:".format(*sizes)
        if sizes
        else "not reduced, because the module cannot be written as a graph:",
        *(f"  {line}" for line in program),
        f"case: {file}",
        f"script: {file.with_suffix('.py')}"
        + ("" if is_reproduced else ", which does not show the failure"),
        f"bug report: {file.with_suffix('.md')}",
    ]
    return "\n  ".join(lines)


def format_capabilities(rows: Sequence[tuple[str, str, str, object]]) -> str:
    """Tabulate `rows` of name, status, purpose and cause, with each cause on a separate line."""
    lines = tabulate([row[:3] for row in rows], tablefmt="plain").splitlines()
    return "\n".join(
        f"{line}\n  cause: {cause}" if cause else line
        for line, (*_, cause) in zip(lines, rows, strict=True)
    )
