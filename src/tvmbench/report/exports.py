"""Exports overviews as Markdown and CSV, with user-supplied text escaped."""

import csv
import html
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tabulate import tabulate

from tvmbench.model.variant import AXES
from tvmbench.report.formatting import (
    format_count,
    format_truncated_list,
    format_variants,
    truncate_text,
)
from tvmbench.report.overview import Item, Overview

# GitHub rejects a comment of more than 65,536 characters.
_MAX_COMMENT_LENGTH = 60_000
_MAX_TABLE_ROWS = 15
_MAX_CELL_LENGTH = 200
_MARKUP = re.compile(r"[\\`*\[\]|~$@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def _escape_markdown(text: str) -> str:
    """Escape `text` and wrap it in <code>, where GitHub creates no links, mentions or emoji."""
    line = html.escape(truncate_text(" ".join(text.split()), _MAX_CELL_LENGTH), quote=False)
    return f"<code>{_MARKUP.sub(lambda match: f'&#{ord(match[0])};', line)}</code>"


def _render_table(rows: Sequence[Sequence[str]], headers: Sequence[str]) -> str:
    """Render the first `_MAX_TABLE_ROWS` of `rows` without padding, to save characters."""
    table = tabulate(rows[:_MAX_TABLE_ROWS], headers, "github", disable_numparse=True)
    table = re.sub(r"(?<=-)-{3,}|(?<= ) +", "", table)
    omitted_count = len(rows) - _MAX_TABLE_ROWS
    return f"{table}\n\n{omitted_count} more in the report." if omitted_count > 0 else table


def _render_items(items: Sequence[Item]) -> str:
    rows = [
        (
            item.status,
            _escape_markdown(item.case),
            format_variants(item.variants),
            _escape_markdown(item.summary),
        )
        for item in items
    ]
    return _render_table(rows, ["", "case", "variant", "summary"])


def _render_paragraphs(overview: Overview) -> Iterator[str]:
    yield f"### {overview.headline}"
    yield f"{_escape_markdown(overview.subject)}: {overview.counts}."
    yield from map(_escape_markdown, overview.summary_lines)
    if overview.causes:
        rows = [
            (
                str(cause.label),
                _escape_markdown(cause.summary),
                _escape_markdown(format_truncated_list(cause.cases) or "any"),
            )
            for cause in overview.causes
        ]
        yield _render_table(rows, ["", "cause", "cases"])
    if overview.problems:
        yield _render_items(overview.problems)
    yield from map(_escape_markdown, overview.caveats)
    if coverage := "\n\n".join(map(_escape_markdown, overview.coverage)):
        yield f"<details><summary>Coverage</summary>\n\n{coverage}\n\n</details>"
    if notes := overview.notes:
        title = format_count(len(notes), "note")
        yield f"<details><summary>{title}</summary>\n\n{_render_items(notes)}\n\n</details>"


def render_markdown(overviews: Sequence[Overview]) -> str:
    """Render as many of `overviews` as fit in a pull request comment, and at least one."""
    text = ""
    for index, overview in enumerate(overviews):
        section = "\n\n".join(_render_paragraphs(overview)) + "\n\n"
        if text and len(text) + len(section) > _MAX_COMMENT_LENGTH:
            return f"{text}The site has {format_count(len(overviews) - index, 'more report')}.\n"
        text += section
    return text


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r\n]", value)
    return f"'{value}" if is_formula else value


def render_csv(overview: Overview) -> str:
    writer = csv.writer(buffer := io.StringIO())
    writer.writerow(["case", *AXES, "status", *(column.key for column in overview.columns), "note"])
    for row in overview.rows:
        cells = [row.case, *row.variant.axes.values(), row.status, *row.values, row.note]
        writer.writerow(map(_escape_formula, cells))
    return buffer.getvalue()
