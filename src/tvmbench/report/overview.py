"""The format-independent summary of a report, and the functions that group its entries."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tvmbench.model.change import Cause
from tvmbench.model.errors import Exit
from tvmbench.model.result import Result
from tvmbench.model.variant import Variant
from tvmbench.report.charts import Chart


@dataclass(frozen=True)
class Item:
    """A failure, step or note that applies to one or more variants of a case."""

    status: str
    case: str
    summary: str
    variants: tuple[Variant, ...]


@dataclass(frozen=True)
class Column:
    key: str
    """The column's name in CSV files and URLs."""
    label: str
    format_value: Callable[[Any], str] = str
    description: str = ""


@dataclass(frozen=True)
class Row:
    case: str
    variant: Variant
    status: str
    values: Sequence[Any]
    """One value for each column. None is rendered as an empty cell."""
    note: str = ""
    """A remark on the values, such as the reason why they are missing."""
    magnitude: float = 1
    """The size of the change, as a factor >= 1. It orders the rows that have the same status."""


@dataclass(frozen=True)
class Figure:
    """An aggregate number that is shown next to the headline."""

    value: str
    label: str
    status: str
    """The status that determines its colour."""


@dataclass(frozen=True)
class Overview:
    """The summary of a report, from which the terminal, HTML, Markdown and CSV are rendered."""

    subject: str
    date: str
    status: Exit
    headline: str
    counts: str
    """One line with the numbers of cases, variants or commits."""
    problems: Sequence[Item]
    """The failures or regressions, most severe first."""
    notes: Sequence[Item]
    statuses: Sequence[str]
    """The statuses that a row may have, most severe first."""
    columns: Sequence[Column]
    rows: Sequence[Row]
    caveats: Sequence[str] = ()
    coverage: Sequence[str] = ()
    """Sentences that say what was measured and what was not."""
    causes: Sequence[Cause] = ()
    """A comparison's causes, most severe first. A comparison has these instead of `problems`."""
    advice: str = ""
    improvements: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    charts: Sequence[Chart] = ()

    @property
    def summary_lines(self) -> list[str]:
        """The lines of plain text that follow the headline."""
        means = ", ".join(f"{figure.label} {figure.value}" for figure in self.figures)
        lines = [
            self.advice,
            f"Improved: {'; '.join(self.improvements)}." if self.improvements else "",
            f"Geometric means: {means}." if means else "",
        ]
        return list(filter(None, lines))


def group_by[Key, Value](
    values: Iterable[Value], key: Callable[[Value], Key]
) -> dict[Key, list[Value]]:
    """Group `values` by `key`, in order of first occurrence. The input need not be sorted."""
    groups: dict[Key, list[Value]] = {}
    for value in values:
        groups.setdefault(key(value), []).append(value)
    return groups


def compute_magnitude(ratio: float | None) -> float:
    """Return the size of a change in either direction: 2 for both 2 and 0.5, and 1 for None."""
    return max(ratio, 1 / ratio) if ratio else 1


def merge_items(items: Iterable[Item]) -> list[Item]:
    """Merge the items that differ only in their variants."""
    groups = group_by(items, lambda item: (item.status, item.case, item.summary))
    return [
        Item(*key, tuple(dict.fromkeys(variant for item in group for variant in item.variants)))
        for key, group in groups.items()
    ]


def group_identical_failures(results: Iterable[Result]) -> list[list[Result]]:
    """Group the variants of a case that have the same diagnostics. Drop those that have none."""
    groups = group_by(
        results, lambda r: (r.case, r.status, (r.findings, r.stale, r.reason, r.unverified))
    )
    return [group for (_, _, diagnostics), group in groups.items() if any(diagnostics)]
